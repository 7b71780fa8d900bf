//! What makes two answers the same case: their id, or their prompt where there is none.

use std::collections::HashMap;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use crate::batch::Origin;
use crate::text::Prompt;
use crate::{Error, Result};

/// The start of a hash of a case's id or prompt, its sample, and how often those came before.
pub(super) type Key = [u8; 16];

/// What names a line of prompts or of answers. Reading it only skims the rest.
#[derive(Default, Deserialize)]
pub(super) struct Ids {
    id: Option<Box<RawValue>>,
    custom_id: Option<Box<RawValue>>,
    system_fingerprint: Option<IgnoredAny>,
}

impl Ids {
    /// A line that can't be read has none.
    pub fn read(json: &str) -> Self {
        serde_json::from_str(json).unwrap_or_default()
    }

    pub fn into_prompt_origin(self) -> Origin {
        Origin { id: self.id, custom_id: self.custom_id, ..Origin::default() }
    }

    /// In a line of `serve --receipts`, `id` is the response's, and names no prompt.
    pub fn into_answer_origin(self) -> Origin {
        if self.system_fingerprint.is_some() { Origin::default() } else { self.into_prompt_origin() }
    }
}

/// Gives the cases of one file their keys.
#[derive(Default)]
pub(super) struct Keys {
    /// The line of each id.
    lines: HashMap<Key, usize>,
    /// How often each prompt without an id has come.
    counts: HashMap<Key, usize>,
}

impl Keys {
    /// The key of the next case. Equal prompts without ids are told apart by their order.
    pub fn next(&mut self, line: usize, origin: &Origin, prompt: &Prompt, sample: u64) -> Result<Key> {
        if let Some(id) = origin.name() {
            return self.of_id(line, &id, sample);
        }
        let mut prompt = serde_json::to_value(prompt).expect("a prompt is plain data");
        prompt.sort_all_objects();
        let first = hash(&format!("prompt {sample} {prompt}"));
        let count = self.counts.entry(first).or_default();
        *count += 1;
        Ok(hash(&format!("{first:?} {count}")))
    }

    /// The key of an id, unless that came before.
    pub fn of_id(&mut self, line: usize, id: &str, sample: u64) -> Result<Key> {
        let key = hash(&format!("id {sample} {id}"));
        match self.lines.insert(key, line) {
            Some(earlier) => Err(Error::Request(format!("duplicate id {id:?}, on lines {earlier} and {line}"))),
            None => Ok(key),
        }
    }
}

fn hash(text: &str) -> Key {
    *blake3::hash(text.as_bytes()).as_bytes().first_chunk().expect("a hash has 32 bytes")
}
