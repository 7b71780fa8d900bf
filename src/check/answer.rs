//! A receipt or a server's answer, in the one form that is compared.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::Token;
use crate::audit::fields_of;
use crate::receipt::Receipt;
use crate::text::Prompt;
use crate::{Error, Result};

/// The version of [`ServerAnswer`] that this release writes.
pub(super) const SERVER_VERSION: u32 = 1;

/// What a snapshot keeps of a server's answer. Every later release must read it.
#[derive(Serialize, Deserialize)]
pub(super) struct ServerAnswer {
    pub version: u32,
    /// The `model` that was asked for, and the `served_model` and `fingerprint` that answered.
    pub server: Map<String, Value>,
    pub prompt: Prompt,
    /// The settings that were sent, and the `sample`.
    pub sampling: Map<String, Value>,
    /// Any reasoning, the content and any calls.
    pub text: String,
    /// The bytes of it that are a chat's content.
    pub content_bytes: usize,
    pub finish_reason: Option<String>,
    /// Both are empty if the server gave no log-probabilities.
    pub tokens: Vec<String>,
    pub logprobs: Vec<f64>,
}

#[derive(Clone, PartialEq)]
pub(super) struct Answer {
    pub prompt: Prompt,
    /// Empty for a server's answer.
    pub prompt_token_ids: Vec<u32>,
    pub settings: Map<String, Value>,
    pub model: Map<String, Value>,
    /// The hashes of the tokenizer and the template, and the end tokens. Each version of receipt has its own rule
    /// for them.
    pub text_rules: Option<(u32, Map<String, Value>)>,
    pub text: String,
    pub tokens: Vec<Token>,
    /// What else tells two results apart, and is shown if it does.
    pub evidence: Map<String, Value>,
    /// A receipt's ids, the bits of its log-probabilities and its digests, whatever their lengths.
    pub steps: (Vec<u32>, Vec<u32>, Vec<String>),
}

/// A line of a snapshot.
pub(super) enum Stored {
    Receipt(Box<Receipt>),
    Server(Box<ServerAnswer>),
}

impl Stored {
    pub fn parse(record: &str) -> Result<Self> {
        Receipt::parse(record).map(|receipt| Self::Receipt(receipt.into())).or_else(
            |error| match serde_json::from_str::<ServerAnswer>(record) {
                Ok(answer) if answer.version == SERVER_VERSION => Ok(Self::Server(answer.into())),
                Ok(_) => Err(Error::Request("it is a server's answer in a later version of the format".into())),
                Err(_) => Err(error),
            },
        )
    }

    pub fn prompt_and_sample(&self) -> (&Prompt, u64) {
        match self {
            Self::Receipt(receipt) => (&receipt.prompt, receipt.sampling.sample),
            Self::Server(answer) => {
                (&answer.prompt, answer.sampling.get("sample").and_then(Value::as_u64).unwrap_or(0))
            }
        }
    }

    pub fn seed(&self) -> Option<u64> {
        match self {
            Self::Receipt(receipt) => Some(receipt.sampling.seed),
            Self::Server(answer) => answer.sampling.get("seed")?.as_u64(),
        }
    }

    /// Its output, unless a server gave it.
    pub fn token_ids(&self) -> &[u32] {
        match self {
            Self::Receipt(receipt) => &receipt.token_ids,
            Self::Server(_) => &[],
        }
    }

    /// Whether it is this very receipt. That is the usual case, and far quicker to tell than how two answers differ.
    pub fn is(&self, new: &Receipt) -> bool {
        let Self::Receipt(old) = self else { return false };
        **old == *new && is_same_prompt(&old.prompt, &new.prompt) && bits(&old.logprobs) == bits(&new.logprobs)
    }

    pub fn answer(&self) -> Answer {
        match self {
            Self::Receipt(receipt) => Answer::from(&**receipt),
            Self::Server(answer) => Answer::from(&**answer),
        }
    }
}

impl Answer {
    /// Whether a token means the same in both.
    pub fn has_vocabulary_of(&self, other: &Self) -> bool {
        let tokenizer = |answer: &Self| answer.text_rules.as_ref().map(|(_, rules)| rules["tokenizer"].clone());
        self.prompt_token_ids == other.prompt_token_ids || tokenizer(self) == tokenizer(other)
    }
}

/// A template writes a tool's keys in their order, so that counts too.
pub(super) fn is_same_prompt(a: &Prompt, b: &Prompt) -> bool {
    let tools = |prompt: &Prompt| match prompt {
        Prompt::Chat(chat) => chat.arguments.get("tools").map(Value::to_string),
        _ => None,
    };
    a == b && tools(a) == tools(b)
}

fn bits(logprobs: &[f32]) -> Vec<u32> {
    logprobs.iter().map(|logprob| logprob.to_bits()).collect()
}

impl From<&Receipt> for Answer {
    fn from(receipt: &Receipt) -> Self {
        let Receipt { numerics, model, .. } = receipt;
        let template = model.template.as_ref().filter(|_| matches!(receipt.prompt, Prompt::Chat(_)));
        let token = |(&id, &logprob): (&u32, &f32)| Token { id: Some(id), text: None, logprob: logprob.into() };
        let mut settings = fields_of(&receipt.sampling);
        // As text, since the order of a schema's properties counts.
        if let Some(constraint) = settings.get_mut("structured_outputs") {
            *constraint = constraint.to_string().into();
        }
        Self {
            prompt: receipt.prompt.clone(),
            prompt_token_ids: receipt.prompt_token_ids.clone(),
            settings,
            model: members([
                ("numerics", format!("{} {} {}", numerics.profile, numerics.version, numerics.operand).into()),
                ("weights", json!(model.weights)),
                ("config", json!(model.config)),
            ]),
            text_rules: Some((
                receipt.version,
                members([
                    ("tokenizer", json!(model.tokenizer)),
                    ("template", json!(template)),
                    ("end_tokens", json!(model.end_tokens)),
                ]),
            )),
            text: receipt.text.clone(),
            tokens: receipt.token_ids.iter().zip(&receipt.logprobs).map(token).collect(),
            evidence: members([("finish_reason", json!(receipt.finish_reason)), ("digest", json!(receipt.digest))]),
            steps: (receipt.token_ids.clone(), bits(&receipt.logprobs), receipt.step_digests.clone()),
        }
    }
}

impl From<&ServerAnswer> for Answer {
    fn from(answer: &ServerAnswer) -> Self {
        let token = |(text, &logprob): (&String, &f64)| Token { id: None, text: Some(text.clone()), logprob };
        Self {
            prompt: answer.prompt.clone(),
            prompt_token_ids: Vec::new(),
            settings: answer.sampling.clone(),
            model: answer.server.clone(),
            text_rules: None,
            text: answer.text.clone(),
            tokens: answer.tokens.iter().zip(&answer.logprobs).map(token).collect(),
            evidence: members([
                ("finish_reason", json!(answer.finish_reason)),
                ("content_bytes", json!(answer.content_bytes)),
            ]),
            steps: Default::default(),
        }
    }
}

pub(super) fn members<const N: usize>(pairs: [(&str, Value); N]) -> Map<String, Value> {
    pairs.into_iter().map(|(name, value)| (name.into(), value)).collect()
}
