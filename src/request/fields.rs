//! A request's keys, taken one by one, so that what is left can be refused or carried.

use std::collections::HashSet;
use std::fmt;
use std::ops::RangeInclusive;

use serde::de::{DeserializeOwned, Error as _, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

use super::{Cause, Refusal, json, names};
use crate::receipt::values::{complaint, whole};
use crate::receipt::{LogprobOptions, MAX_TOP_LOGPROBS, PARAMETERS, Settings};

const MAX_KEYS: usize = 4096;

type Result<T> = std::result::Result<T, Refusal>;

/// A key with its value as it was written, so that a long number keeps its digits.
pub type Member = (String, Box<RawValue>);

/// The keys of a request that haven't been read yet. A parameter that is null was never set.
#[derive(Clone, Debug, Default)]
pub struct Fields(Vec<Member>);

impl Fields {
    /// Reads one JSON object.
    pub fn parse(json: &[u8]) -> Result<Self> {
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        json::check_size(json, json::MAX_VALUES)?;
        serde_json::from_slice(json).map_err(|error| {
            // A request is one line of a file, in which "line 1" would mislead.
            Refusal::json(format!("not a JSON object: {}", error.to_string().replace("line 1 column", "column")))
        })
    }

    /// Whether a key is there, and not null.
    pub fn has(&self, name: &str) -> bool {
        self.0.iter().any(|(key, value)| key == name && value.get() != "null")
    }

    /// Takes a value as it was written, even if it is null.
    pub fn take_raw(&mut self, name: &str) -> Option<Box<RawValue>> {
        let position = self.0.iter().position(|(key, _)| key == name)?;
        Some(self.0.remove(position).1)
    }

    /// Adds a parameter that a request had under another name or in another form.
    pub fn put(&mut self, name: &str, value: &Value) {
        self.0.push((name.into(), serde_json::value::to_raw_value(value).expect("a value is JSON")));
    }

    /// Takes a parameter of any type.
    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let Some(value) = self.take_raw(name) else { return Ok(None) };
        serde_json::from_str(value.get()).map_err(|error| {
            // The position would be within the value.
            let message = error.to_string();
            let problem = message.rsplit_once(" at line ").map_or(&*message, |(problem, _)| problem);
            Refusal::new(Cause::Value, name, format_args!("can't be read: {problem:.200}"))
        })
    }

    /// Takes a parameter that must be there.
    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.ok_or_else(|| Refusal::new(Cause::Missing, name, "is required"))
    }

    /// Takes a parameter that is false unless it is set.
    pub fn switch(&mut self, name: &str) -> Result<bool> {
        Ok(self.take(name)?.unwrap_or(false))
    }

    /// Takes a whole number, which may be written like 5.0.
    pub fn count(&mut self, name: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        let Some(value) = self.take::<Value>(name)? else { return Ok(None) };
        let count = whole(&value).and_then(|count| count.try_into().ok()).filter(|count| range.contains(count));
        let rule = || format!("a whole number from {} to {}", range.start(), range.end());
        count.map(Some).ok_or_else(|| Refusal::new(Cause::Value, name, complaint(&rule(), &value)))
    }

    /// Takes `prompt_logprobs`: how many of the likeliest tokens to list at each of the prompt's.
    pub fn prompt_logprobs(&mut self) -> Result<Option<usize>> {
        self.count("prompt_logprobs", 0..=MAX_TOP_LOGPROBS)
    }

    /// Takes `logprobs` in a chat's form: true, with the count of the likeliest tokens in `top_logprobs`.
    pub fn chat_logprobs(&mut self) -> Result<Option<usize>> {
        match (self.switch("logprobs")?, self.count("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0)) {
            (false, 1..) => Err(Refusal::new(Cause::Value, "top_logprobs", "needs logprobs to be true")),
            (wanted, top) => Ok(wanted.then_some(top)),
        }
    }

    /// Takes the keys that ask for lists of log-probabilities. `logprobs` is a count, or has a chat's form.
    pub fn logprob_options(&mut self) -> Result<LogprobOptions> {
        let written = self.0.iter().find(|(key, _)| key == "logprobs").map_or("null", |(_, value)| value.get());
        let logprobs = match written {
            "true" | "false" | "null" => self.chat_logprobs(),
            // A data set's own column.
            _ if written.starts_with(['[', '{']) => Ok(None),
            _ => self.count("logprobs", 0..=MAX_TOP_LOGPROBS),
        };
        let (prompt_logprobs, processed_logprobs) = (self.prompt_logprobs(), self.take("processed_logprobs"));
        Ok(LogprobOptions {
            prompt_logprobs: prompt_logprobs?,
            logprobs: logprobs?,
            processed_logprobs: processed_logprobs?,
        })
    }

    /// Takes every sampling parameter.
    pub fn settings(&mut self) -> Result<Settings> {
        let mut settings = Settings::default();
        for parameter in PARAMETERS {
            if let Some(value) = self.take(parameter.name)? {
                settings.set(parameter.name, &value)?;
            }
        }
        settings.structured_outputs = self.constraint(settings.structured_outputs.flatten())?.map(Some);
        match (settings.max_tokens, self.count("max_completion_tokens", 0..=u32::MAX as usize)?) {
            (Some(old), Some(new)) if old != new => {
                Err(Refusal::new(Cause::Value, "max_tokens", "contradicts max_completion_tokens"))
            }
            (old, new) => Ok(Settings { max_tokens: new.or(old), ..settings }),
        }
    }

    /// Ends the reading of a request that has nowhere to carry other keys. Only those that change no answer may be left.
    pub fn refuse_the_rest(self) -> Result<()> {
        let Some((key, value)) = self.0.iter().find(|(key, value)| !names::is_inert(key, value.get())) else {
            return Ok(());
        };
        names::check_unread(key, value.get()).and(Err(names::unsupported(key)))
    }

    /// Refuses a parameter that is left, and so can't be applied, and a near spelling of any parameter.
    pub fn check_rest(&self) -> Result<()> {
        self.0.iter().try_for_each(|(key, value)| names::check_unread(key, value.get()))
    }

    /// The keys that are left and are the user's own, such as a data set's columns.
    pub fn own_keys(&self) -> impl Iterator<Item = Member> {
        let is_free = |key: &str| !names::is_key(key) || key == "logprobs";
        let is_own = move |(key, value): &&Member| is_free(key) && names::check_unread(key, value.get()).is_ok();
        self.0.iter().filter(is_own).cloned()
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(key, _)| key.as_str())
    }
}

impl<'de> Deserialize<'de> for Fields {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        deserializer.deserialize_map(FieldsVisitor)
    }
}

struct FieldsVisitor;

impl<'de> Visitor<'de> for FieldsVisitor {
    type Value = Fields;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> std::result::Result<Fields, A::Error> {
        let (mut members, mut keys) = (Vec::<Member>::new(), HashSet::new());
        while let Some((key, value)) = map.next_entry::<String, _>()? {
            if !keys.insert(key.clone()) {
                return Err(A::Error::custom(format_args!("the key {key:.100} is there twice")));
            } else if members.len() == MAX_KEYS {
                return Err(A::Error::custom(format_args!("it has more than {MAX_KEYS} keys")));
            }
            members.push((key, value));
        }
        Ok(Fields(members))
    }
}
