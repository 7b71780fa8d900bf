//! Reading one entry of the input, whoever is to answer it.

use serde::{Deserialize, Serialize};

use super::MAX_SAMPLES;
use super::origin::{self, Origin};
use crate::receipt::{LogprobOptions, Settings};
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
    /// The lists of log-probabilities that it wants.
    pub lists: LogprobOptions,
}

impl Asked {
    /// Reads the entry at this place in the input. Without a tokenizer it is for a server, which takes conversations.
    pub fn read(index: usize, entry: &Entry, framing: &Framing, tokenizer: Option<&Tokenizer>) -> Self {
        let mut origin = Origin { index, ..Origin::default() };
        let alone =
            |prompt| Stated { prompt, settings: Settings::default(), samples: None, lists: LogprobOptions::default() };
        let request = match entry {
            Entry::Text(text) => Input::Text(text.clone()).framed(framing, tokenizer).map(alone),
            Entry::Json(json) => read_json(json, framing, tokenizer, &mut origin),
            Entry::Unreadable(cause) => Err(Error::Request(cause.clone())),
        };
        Self { origin, request }
    }
}

fn read_json(json: &str, framing: &Framing, tokenizer: Option<&Tokenizer>, origin: &mut Origin) -> Result<Stated> {
    let mut line = Fields::parse(json.as_bytes())?;
    origin.id = line.take_raw("id").as_deref().map(origin::one_line);
    origin.custom_id = line.take_raw("custom_id").as_deref().map(origin::one_line);
    let mut extra = Vec::new();
    let (mut fields, framing) = if line.has("body") && line.has("url") && !PROMPT_KEYS.iter().any(|key| line.has(key)) {
        open_batch_line(line, framing, &mut extra)?
    } else {
        (line, framing.clone())
    };
    // Each part is taken before any is judged, so that a line that fails still carries its other keys.
    let prompt = fields.prompt(&framing, tokenizer);
    let (settings, samples) = (fields.settings(), fields.count("n", 1..=MAX_SAMPLES as usize));
    let lists = fields.logprob_options();
    for (key, value) in fields.own_keys() {
        // A Batch line may have one key both beside its body and in it.
        let is_taken = extra.iter().any(|(outer, _)| *outer == key);
        extra.push((if is_taken { format!("body.{key}") } else { key }, value));
    }
    origin.extra = origin::object(&extra);
    let (prompt, settings, samples, lists) = (prompt?, settings?, samples?, lists?);
    fields.check_rest()?;
    Ok(Stated { prompt, settings, samples: samples.map(|samples| samples as u64), lists })
}

/// The request inside a line of OpenAI's Batch form, and the framing that a server would give it.
fn open_batch_line(mut line: Fields, framing: &Framing, extra: &mut Vec<Member>) -> Result<(Fields, Framing), Refusal> {
    line.take_raw("method");
    let framing = match line.require::<String>("url")?.as_str() {
        "/v1/chat/completions" => framing.clone(),
        "/v1/completions" => Framing { raw: true, ..Framing::default() },
        _ => return Err(Refusal::new(Cause::Value, "url", "must be /v1/chat/completions or /v1/completions")),
    };
    let mut body: Fields = line.require("body")?;
    // As on the server, any name is answered. The receipt names the real model.
    for key in ["model", "stream", "stream_options"] {
        body.take_raw(key);
    }
    extra.extend(line.own_keys());
    line.check_rest().map(|()| (body, framing))
}
