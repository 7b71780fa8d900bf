//! The JSON of a response. Log-probabilities are spelt out as they are written, since a tree of them would take many
//! times the memory of their text.

use std::collections::BTreeMap;

use serde::ser::SerializeStruct;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::ops::Outcome;
use crate::receipt::{PromptLogprobs, Ranked, Receipt};
use crate::text::{Answer, Tokenizer, ToolCall};

/// The fields that start a response, and each chunk of a stream.
#[derive(Serialize)]
pub(super) struct Head<'a> {
    pub id: &'a str,
    pub object: &'a str,
    pub created: u64,
    pub model: &'a str,
    pub system_fingerprint: &'a str,
    pub seed: u64,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    pub unapplied_settings: &'a [&'a str],
}

/// A choice, or in a stream a piece of one.
#[derive(Serialize)]
pub(super) struct Choice<'a> {
    pub index: usize,
    #[serde(flatten)]
    pub content: Content<'a>,
    pub logprobs: Option<Logprobs<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_logprobs: Option<PromptLogprobs<'a>>,
    #[serde(flatten)]
    pub processed: Option<ProcessedLogprobs<'a>>,
    pub finish_reason: Option<&'a str>,
    /// Its own, if it isn't the response's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seed: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub receipt: Option<Receipt>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Content<'a> {
    /// A chat's whole answer.
    Message(Message<'a>),
    /// A piece of a chat's answer.
    Delta(Message<'a>),
    /// A plain completion, or a piece of one.
    Text(&'a str),
}

#[derive(Serialize)]
pub(super) struct Message<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'a str>,
    content: Option<&'a str>,
    #[serde(skip_serializing_if = "str::is_empty")]
    reasoning_content: &'a str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Value>,
    refusal: (),
}

impl<'a> Message<'a> {
    /// A piece of a stream has the count of the calls before it.
    pub fn new(answer: &'a Answer, is_first: bool, earlier_calls: Option<usize>) -> Self {
        let call = |(index, call): (usize, &ToolCall)| {
            let mut call = call.to_json();
            earlier_calls.into_iter().for_each(|earlier| call["index"] = (earlier + index).into());
            call
        };
        Self {
            role: is_first.then_some("assistant"),
            content: answer.content_or_null(),
            reasoning_content: &answer.reasoning,
            tool_calls: answer.tool_calls.iter().enumerate().map(call).collect(),
            refusal: (),
        }
    }
}

#[derive(Serialize)]
pub(super) struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    completion_tokens_details: Option<Value>,
}

impl Usage {
    pub fn new(prompt_tokens: usize, completion_tokens: usize, reasoning_tokens: usize) -> Self {
        let completion_tokens_details = (reasoning_tokens > 0).then(|| json!({"reasoning_tokens": reasoning_tokens}));
        Self {
            prompt_tokens,
            completion_tokens,
            total_tokens: prompt_tokens + completion_tokens,
            completion_tokens_details,
        }
    }
}

/// The distribution that was sampled, under the keys that a record has.
pub(super) struct ProcessedLogprobs<'a> {
    pub tokenizer: &'a Tokenizer,
    pub steps: &'a [Outcome],
    /// How many of the likeliest tokens to list, if any list is wanted.
    pub top: Option<usize>,
}

impl Serialize for ProcessedLogprobs<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_struct("ProcessedLogprobs", 2)?;
        let logprobs = self.steps.iter().filter_map(|step| Some(step.processed.as_ref()?.logprob));
        object.serialize_field("processed_logprobs", &List(logprobs))?;
        if let Some(top) = self.top {
            let ranked = self.steps.iter().filter_map(|step| Ranked::processed(step, top, self.tokenizer));
            object.serialize_field("processed_top_logprobs", &List(ranked))?;
        }
        object.end()
    }
}

pub(super) struct Logprobs<'a> {
    pub tokenizer: &'a Tokenizer,
    /// Those of an echoed prompt, and those of the output.
    pub scores: [&'a [Outcome]; 2],
    /// How many of the likeliest tokens to list.
    pub top: usize,
    pub form: Form,
}

pub(super) enum Form {
    /// An object for each token.
    Chat,
    /// A list for each property. An echoed prompt's first token has no score.
    Completions { unscored: Option<u32>, text_offset: Vec<usize> },
}

/// A token in the chat's form. Those inside `top_logprobs` have none of their own.
#[derive(Serialize)]
struct ChatToken {
    token: String,
    logprob: f32,
    bytes: Vec<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<ChatToken>>,
}

impl Serialize for Logprobs<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (scores, mut object) = (self.scores.into_iter().flatten(), serializer.serialize_struct("Logprobs", 4)?);
        match &self.form {
            Form::Chat => {
                object.serialize_field("content", &List(scores.map(|score| self.chat_token(score))))?;
                object.serialize_field("refusal", &())?;
            }
            Form::Completions { unscored, text_offset } => {
                let tokens = unscored.iter().copied().chain(scores.clone().map(|score| score.token));
                let scores = unscored.iter().map(|_| None).chain(scores.map(Some));
                let logprobs = scores.clone().map(|score| score.map(|score| score.logprob));
                object.serialize_field("tokens", &List(tokens.map(|token| self.spell(token))))?;
                object.serialize_field("token_logprobs", &List(logprobs))?;
                object.serialize_field("top_logprobs", &List(scores.map(|score| Some(self.likeliest(score?)))))?;
                object.serialize_field("text_offset", text_offset)?;
            }
        }
        object.end()
    }
}

impl Logprobs<'_> {
    fn spell(&self, token: u32) -> String {
        spelling(&self.tokenizer.token_bytes(token))
    }

    fn chat_token(&self, score: &Outcome) -> ChatToken {
        let plain = |&(token, logprob): &(u32, f32)| {
            let bytes = self.tokenizer.token_bytes(token);
            ChatToken { token: spelling(&bytes), logprob, bytes, top_logprobs: None }
        };
        let top_logprobs = Some(score.top_logprobs.iter().take(self.top).map(plain).collect());
        ChatToken { top_logprobs, ..plain(&(score.token, score.logprob)) }
    }

    /// The token itself is always listed. Of two that are spelt alike, the later, likelier one stays.
    fn likeliest(&self, score: &Outcome) -> BTreeMap<String, f32> {
        let listed =
            [(score.token, score.logprob)].into_iter().chain(score.top_logprobs.iter().take(self.top).rev().copied());
        listed.map(|(token, logprob)| (self.spell(token), logprob)).collect()
    }
}

/// A token's text. One that holds part of a character is spelt like `bytes:\xe2\x80`, so that no two look the same.
pub(super) fn spelling(bytes: &[u8]) -> String {
    let escaped = |_| bytes.iter().fold("bytes:".into(), |text: String, byte| text + &format!("\\x{byte:02x}"));
    str::from_utf8(bytes).map_or_else(escaped, String::from)
}

/// A JSON list whose items are made one at a time.
pub(super) struct List<I>(pub I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for List<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}
