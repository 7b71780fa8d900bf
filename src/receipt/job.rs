//! A prompt with its parameters, before and after it is computed.

use serde_json::Value;

use super::format::step_digests;
use super::{Identity, LogprobLists, Parameters, Receipt, VERSION, fitted};
use crate::engine::{Completion, Request};
use crate::text::{Constraint, ConstraintForm, Prompt, Tokenizer};
use crate::{Error, Result};

/// Readers of JSON stop at 128 levels, and a receipt in a response holds its conversation several levels down.
const MAX_DEPTH: usize = 64;

/// All that is asked for one output.
#[derive(Clone, Debug, PartialEq)]
pub struct Job {
    /// The prompt as it was given.
    pub prompt: Prompt,
    /// Its ids.
    pub prompt_token_ids: Vec<u32>,
    /// The parameters in force.
    pub parameters: Parameters,
}

impl Job {
    /// Tokenizes the prompt, adds to the parameters what its tools and its reasoning need, and compiles any constraint.
    pub fn new(prompt: Prompt, parameters: Parameters, tokenizer: &Tokenizer) -> Result<Self> {
        let asked = parameters.structured_outputs.clone();
        let job = Self::uncompiled(prompt, parameters, tokenizer)?;
        job.compile(asked.as_ref(), tokenizer).map(|()| job)
    }

    /// All of [`new`](Self::new) but compiling, which can take far longer than the rest.
    pub(crate) fn uncompiled(prompt: Prompt, mut parameters: Parameters, tokenizer: &Tokenizer) -> Result<Self> {
        if let Prompt::Chat(chat) = &prompt
            && chat.messages.iter().chain(chat.arguments.values()).any(|value| is_deeper(value, MAX_DEPTH))
        {
            return Err(Error::Request(format!("the conversation is nested more than {MAX_DEPTH} levels deep")));
        }
        let form = parameters.structured_outputs.as_ref().map(Constraint::form);
        if matches!(form, Some(ConstraintForm::Json(schema)) if is_deeper(schema, MAX_DEPTH)) {
            let problem = format!("is too large: its schema is nested more than {MAX_DEPTH} levels deep");
            return Err(Error::Parameter { name: "structured_outputs", problem });
        }
        let prompt = fitted(prompt, tokenizer)?;
        let prompt_token_ids = tokenizer.encode_prompt(&prompt)?;
        parameters.steer(&prompt, &prompt_token_ids, tokenizer)?;
        Ok(Self { prompt, prompt_token_ids, parameters })
    }

    /// Another sample of the same prompt and seed.
    #[must_use]
    pub fn sample(&self, sample: u64) -> Self {
        let mut job = self.clone();
        job.parameters.sample = sample;
        job
    }

    /// The engine's request, with the digests that a receipt needs.
    pub fn request(&self) -> Request {
        Request { digests: true, ..request(&self.prompt, self.prompt_token_ids.clone(), &self.parameters) }
    }

    /// The receipt for what [`request`](Self::request) gave on an engine of this identity.
    pub fn receipt(self, identity: &Identity, completion: &Completion) -> Result<Receipt> {
        let (Some(finish), Some(digest)) = (&completion.finish, completion.digest) else {
            return Err(Error::Request("a receipt needs a finished completion with digests".into()));
        };
        Ok(Receipt {
            version: VERSION,
            numerics: identity.numerics.clone(),
            model: identity.model.clone(),
            prompt: self.prompt,
            prompt_token_ids: self.prompt_token_ids,
            sampling: self.parameters,
            token_ids: completion.token_ids(),
            text: completion.text.clone(),
            finish_reason: finish.name().into(),
            logprobs: completion.steps.iter().map(|step| step.logprob).collect(),
            step_digests: step_digests(completion),
            digest: digest.to_string(),
            lists: LogprobLists::default(),
        })
    }
}

/// The engine's request for a prompt, without digests.
pub(super) fn request(prompt: &Prompt, prompt_token_ids: Vec<u32>, parameters: &Parameters) -> Request {
    let starts_message = matches!(prompt, Prompt::Chat(chat) if !chat.continues_message());
    Request { starts_message, ..parameters.request(prompt_token_ids) }
}

fn is_deeper(value: &Value, levels: usize) -> bool {
    match value {
        Value::Array(items) => levels == 0 || items.iter().any(|item| is_deeper(item, levels - 1)),
        Value::Object(members) => levels == 0 || members.values().any(|member| is_deeper(member, levels - 1)),
        _ => false,
    }
}
