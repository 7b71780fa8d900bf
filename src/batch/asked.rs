//! Reading one entry of the input, whoever is to answer it.

use serde::{Deserialize, Serialize};

use super::MAX_SAMPLES;
use super::origin::{self, Origin};
use crate::receipt::Settings;
use crate::request::{Cause, Fields, Input, Member, PROMPT_KEYS, Refusal};
use crate::text::{Framing, Prompt, Tokenizer};
use crate::{Error, Result};

/// One prompt of the input.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Entry {
    /// Its text.
    Text(String),
    /// A JSON object with the prompt and its settings, or a line of OpenAI's Batch form.
    Json(String),
    /// Why it can't be read.
    Unreadable(String),
}

/// An entry that has been read.
pub struct Asked {
    /// Which prompt it is.
    pub origin: Origin,
    /// What it asks for, or why that can't be read.
    pub request: Result<Stated>,
}

/// What an entry states, with no defaults filled in.
pub struct Stated {
    /// The prompt.
    pub prompt: Prompt,
    /// Its own parameters.
    pub settings: Settings,
    /// Its `n`.
    pub samples: Option<u64>,
    /// How many of the likeliest tokens it wants at each token of the prompt.
    pub prompt_logprobs: Option<usize>,
}

impl Asked {
    /// Reads the entry at this place in the input. Without a tokenizer it is for a server, which takes conversations.
    pub fn read(index: usize, entry: &Entry, framing: &Framing, tokenizer: Option<&Tokenizer>) -> Self {
        let mut origin = Origin { index, ..Origin::default() };
        let alone = |prompt| Stated { prompt, settings: Settings::default(), samples: None, prompt_logprobs: None };
        let request = match entry {
            Entry::Text(text) => Input::Text(text.clone()).framed(framing, tokenizer).map(alone),
            Entry::Json(json) => read_json(json, framing, tokenizer, &mut origin),
            Entry::Unreadable(cause) => Err(Error::Request(cause.clone())),
        };
        Self { origin, request }
    }
}

