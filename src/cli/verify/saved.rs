//! Finding the receipts in what people save: records of `generate`, and a server's responses, whole or streamed.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::path::PathBuf;
use std::vec;

use anyhow::{Result, ensure};
use samebits::Error;
use samebits::batch::Entry;
use samebits::receipt::{Receipt, Verdict};
use samebits::request::json::{self, MAX_VALUES};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::response::Shown;
use crate::cli::input::Entries;
use crate::cli::output;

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

/// The keys that tell what an object is.
#[derive(Deserialize)]
struct Outline {
    choices: Option<IgnoredAny>,
    usage: Option<IgnoredAny>,
    output: Option<IgnoredAny>,
    receipt: Option<IgnoredAny>,
    /// An event of `/v1/responses` has one.
    sequence_number: Option<IgnoredAny>,
    error: Option<Value>,
    /// The answer in its parts, which `generate` and a server's file have beside a receipt's own keys.
    message: Option<Value>,
    text: Option<IgnoredAny>,
    token_ids: Option<IgnoredAny>,
    digest: Option<IgnoredAny>,
}

/// Where something was found.
#[derive(Clone, Default, Serialize)]
pub struct Place {
    /// The file, if there are several.
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<String>,
    line: usize,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.file.iter().try_for_each(|file| write!(f, "{}, ", output::one_line(file)))?;
        write!(f, "line {}", self.line)
    }
}

pub struct Saved {
    entries: Entries,
    later_files: vec::IntoIter<PathBuf>,
    found: VecDeque<(Place, Found)>,
    /// What each unfinished choice of a stream has shown, by the response's id and the choice's index.
    streams: HashMap<String, Shown>,
    place: Place,
}

impl Saved {
    /// Reads one file or more, in turn.
    pub fn open(files: Vec<PathBuf>) -> Result<Self> {
        for file in &files[1..] {
            ensure!(file.exists() || file.as_os_str() == "-", "can't read {}: it doesn't exist", file.display());
        }
        let mut later_files = files.into_iter();
        let first = later_files.next().expect("clap requires a file");
        let place = Place { file: (later_files.len() > 0).then(|| first.display().to_string()), line: 0 };
        Ok(Self {
            entries: Entries::receipts(&first)?,
            later_files,
            found: VecDeque::new(),
            streams: HashMap::new(),
            place,
        })
    }

    /// The next find, after its place; `None` as for [`Entries::next`].
    pub fn next(&mut self, wait: bool) -> Result<Option<(Place, Found)>> {
        while self.found.is_empty() {
            match self.entries.next(wait) {
                Ok(Some((line, entry))) => {
                    self.place.line = line;
                    self.read(entry).unwrap_or_else(|error| self.add(Found::Judged(Verdict::Failed(error))));
                }
                Ok(None) if self.entries.has_ended() && !self.streams.is_empty() => {
                    self.streams.clear();
                    self.add(failed("the stream ends before its last receipt"));
                }
                Ok(None) if self.entries.has_ended() && self.is_empty_among_others() => {
                    self.place.line = 1;
                    self.add(failed("the file has no receipts"));
                }
                Ok(None) if self.entries.has_ended() => {
                    let Some(file) = self.later_files.next() else { break };
                    self.place = Place { file: Some(file.display().to_string()), line: 0 };
                    self.entries = Entries::receipts(&file)?;
                }
                Ok(None) => break,
                Err(error) if self.place.line == 0 => return Err(error),
                // What came before still gets its verdicts.
                Err(error) => self.add(failed(&format!("{error:#}"))),
            }
        }
        Ok(self.found.pop_front())
    }

    /// Makes a find the next one again.
    pub fn put_back(&mut self, place: Place, found: Found) {
        self.found.push_front((place, found));
    }

    pub fn has_ended(&self) -> bool {
        self.found.is_empty() && self.streams.is_empty() && self.entries.has_ended() && self.later_files.len() == 0
    }

    fn is_empty_among_others(&self) -> bool {
        self.place.file.is_some() && self.place.line == 0
    }

    fn add(&mut self, found: Found) {
        self.found.push_back((self.place.clone(), found));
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
        let outline = serde_json::from_str(json);
        // A response ends in no line end, so `curl >>` puts several on one line.
        if outline.is_err()
            && let Ok(values) =
                serde_json::Deserializer::from_str(json).into_iter().collect::<Result<Vec<&RawValue>, _>>()
            && values.len() > 1
        {
            return values.iter().try_for_each(|value| self.read_value(value.get()));
        }
        self.read_outlined(json, outline)
    }

    fn read_value(&mut self, json: &str) -> samebits::Result<()> {
        self.read_outlined(json, serde_json::from_str(json))
    }

    fn read_outlined(&mut self, json: &str, outline: serde_json::Result<Outline>) -> samebits::Result<()> {
        let value = || serde_json::from_str::<Value>(json).unwrap_or_default();
        match outline {
            Ok(Outline { token_ids: Some(_), digest: Some(_), message, .. }) => {
                let mut shown = Shown::default();
                if let Some(message) = message.filter(|message| message["role"] == "assistant") {
                    shown.add(&json!({"message": message}));
                }
                self.add(Found::Receipt(Receipt::parse(json)?.into(), shown));
            }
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
            Ok(Outline { error: Some(Value::String(_)), text: None, token_ids: None, digest: None, .. }) => {
                self.add(Found::FailedPrompt)
            }
            _ => {
                Receipt::parse(json)?;
                // Readers would disagree on which of the two counts.
                self.add(failed("a key beside the receipt is there twice"));
            }
        }
        Ok(())
    }

    fn read_choice(&mut self, id: &Value, choice: &Value) {
        let key = format!("{id} {}", choice["index"]);
        let mut shown = self.streams.remove(&key).unwrap_or_default();
        shown.add(choice);
        if !choice["receipt"].is_null() {
            self.add(
                match Receipt::parse(&choice["receipt"].to_string()).and_then(|receipt| shown.add_lists(receipt)) {
                    Ok(receipt) => Found::Receipt(receipt.into(), shown),
                    Err(error) => Found::Judged(Verdict::Failed(error)),
                },
            );
        } else if choice["finish_reason"].is_null() {
            self.streams.insert(key, shown);
        } else {
            self.add(failed(NO_RECEIPT));
        }
    }
}

fn failed(cause: &str) -> Found {
    Found::Judged(Verdict::Failed(Error::Request(cause.into())))
}
