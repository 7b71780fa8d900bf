//! A prompt with its parameters, before and after it is computed.

use super::format::step_digests;
use super::{Identity, Parameters, Receipt, VERSION};
use crate::engine::{Completion, Request};
use crate::text::{Prompt, Tokenizer};
use crate::{Error, Result};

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
    /// Tokenizes the prompt.
    pub fn new(prompt: Prompt, parameters: Parameters, tokenizer: &Tokenizer) -> Result<Self> {
        Ok(Self { prompt_token_ids: tokenizer.encode_prompt(&prompt)?, prompt, parameters })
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
        Request { digests: true, ..self.parameters.request(self.prompt_token_ids.clone()) }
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
        })
    }
}
