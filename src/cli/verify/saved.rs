//! Finding the receipts in what people save: records of `generate`, and a server's responses, whole or streamed.

use std::collections::{HashMap, VecDeque};

use anyhow::Result;
use samebits::Error;
use samebits::batch::Entry;
use samebits::receipt::{Receipt, Verdict};
use samebits::request::json::{self, MAX_VALUES};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::response::Shown;
use crate::cli::input::Entries;

const NO_RECEIPT: &str = "the response has no receipt; ask for one with \"receipt\": true";

/// One thing to report on.
pub enum Found {
    /// A receipt, with what the response around it showed, if there was one.
    Receipt(Box<Receipt>, Shown),
    /// What needs no model to be judged.
    Judged(Verdict),
    /// The record of a prompt that `generate` couldn't run.
    FailedPrompt,
}

/// The keys that tell what an object is, if it isn't a receipt.
#[derive(Deserialize)]
struct Outline {
    choices: Option<IgnoredAny>,
    usage: Option<IgnoredAny>,
    output: Option<IgnoredAny>,
    receipt: Option<IgnoredAny>,
    /// An event of `/v1/responses` has one.
    sequence_number: Option<IgnoredAny>,
    error: Option<String>,
    text: Option<IgnoredAny>,
    token_ids: Option<IgnoredAny>,
    digest: Option<IgnoredAny>,
}

pub struct Saved {
    entries: Entries,
    found: VecDeque<(usize, Found)>,
    /// What each unfinished choice of a stream has shown, by the response's id and the choice's index.
    streams: HashMap<String, Shown>,
    line: usize,
}

impl Saved {
    pub fn new(entries: Entries) -> Self {
        Self { entries, found: VecDeque::new(), streams: HashMap::new(), line: 0 }
    }

    /// The next find, after its line; `None` as for [`Entries::next`].
    pub fn next(&mut self, wait: bool) -> Result<Option<(usize, Found)>> {
        while self.found.is_empty() {
            match self.entries.next(wait) {
                Ok(Some((line, entry))) => {
                    self.line = line;
                    self.read(entry).unwrap_or_else(|error| self.add(Found::Judged(Verdict::Failed(error))));
                }
                Ok(None) if self.entries.has_ended() && !self.streams.is_empty() => {
                    self.streams.clear();
                    self.add(failed("the stream ends before its last receipt"));
                }
                Ok(None) => break,
                Err(error) if self.line == 0 => return Err(error),
                // What came before still gets its verdicts.
                Err(error) => self.add(failed(&format!("{error:#}"))),
            }
        }
        Ok(self.found.pop_front())
    }

    /// Makes a find the next one again.
    pub fn put_back(&mut self, line: usize, found: Found) {
        self.found.push_front((line, found));
    }

    pub fn has_ended(&self) -> bool {
        self.found.is_empty() && self.streams.is_empty() && self.entries.has_ended()
    }

    fn add(&mut self, found: Found) {
        self.found.push_back((self.line, found));
    }

    fn read(&mut self, entry: Entry) -> samebits::Result<()> {
        let text = match entry {
            Entry::Json(text) | Entry::Text(text) => text,
            Entry::Unreadable(cause) => return Err(Error::Request(cause)),
        };
        let json = text.strip_prefix("data:").unwrap_or(&text);
        if json.trim() == "[DONE]" || text.starts_with("event:") {
            return Ok(());
        }
        // A receipt has up to three values for each token.
        json::check_size(json.as_bytes(), 4 * MAX_VALUES)?;
        if let Ok(receipt) = Receipt::parse(json) {
            self.add(Found::Receipt(receipt.into(), message_beside(json)));
            return Ok(());
        }
        // A response ends in no line end, so `curl >>` puts several on one line.
        match serde_json::Deserializer::from_str(json).into_iter().collect::<Result<Vec<&RawValue>, _>>() {
            Ok(values) if values.len() > 1 => values.iter().try_for_each(|value| self.read_value(value.get())),
            _ => self.read_value(json),
        }
    }

    fn read_value(&mut self, json: &str) -> samebits::Result<()> {
        let value = || serde_json::from_str::<Value>(json).unwrap_or_default();
        match serde_json::from_str(json) {
            Ok(Outline { choices: Some(_), usage, token_ids: None, digest: None, .. }) => {
                let response = value();
                match response["choices"].as_array() {
                    // A stream's last chunk may have only the usage.
                    Some(choices) if !choices.is_empty() || usage.is_some() => {
                        choices.iter().for_each(|choice| self.read_choice(&response["id"], choice));
                    }
                    _ => self.add(failed("the response has no choices")),
                }
            }
            // The last event repeats all that the others have built.
            Ok(Outline { sequence_number: Some(_), .. }) => match value() {
                event if event["type"] == "response.created" => {
                    _ = self.streams.insert(event["response"]["id"].to_string(), Shown::default())
                }
                event if !event["response"]["usage"].is_null() => {
                    self.streams.remove(&event["response"]["id"].to_string());
                    self.read_value(&event["response"].to_string())?;
                }
                _ => {}
            },
            Ok(Outline { output: Some(_), receipt: None, token_ids: None, .. }) => self.add(failed(NO_RECEIPT)),
            Ok(Outline { receipt: Some(_), .. }) => self.read_choice(&Value::Null, &value()),
            Ok(Outline { error: Some(_), text: None, token_ids: None, digest: None, .. }) => {
                self.add(Found::FailedPrompt)
            }
            _ => self.add(Found::Receipt(Receipt::parse(json)?.into(), message_beside(json))),
        }
        Ok(())
    }

    fn read_choice(&mut self, id: &Value, choice: &Value) {
        let key = format!("{id} {}", choice["index"]);
        let mut shown = self.streams.remove(&key).unwrap_or_default();
        shown.add(choice);
        if !choice["receipt"].is_null() {
            self.add(match Receipt::parse(&choice["receipt"].to_string()) {
                Ok(receipt) => Found::Receipt(receipt.into(), shown),
                Err(error) => Found::Judged(Verdict::Failed(error)),
            });
        } else if choice["finish_reason"].is_null() {
            self.streams.insert(key, shown);
        } else {
            self.add(failed(NO_RECEIPT));
        }
    }
}

/// The answer in its parts, which `generate` and a server's file have beside a receipt's own keys.
fn message_beside(receipt: &str) -> Shown {
    #[derive(Deserialize)]
    struct Beside {
        message: Value,
    }
    let mut shown = Shown::default();
    if let Ok(Beside { message }) = serde_json::from_str(receipt)
        && message["role"] == "assistant"
    {
        shown.add(&json!({"message": message}));
    }
    shown
}

fn failed(cause: &str) -> Found {
    Found::Judged(Verdict::Failed(Error::Request(cause.into())))
}
