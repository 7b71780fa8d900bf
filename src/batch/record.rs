//! One line of a batch job's output.

use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};

use super::{Origin, Output};
use crate::engine::Completion;
use crate::receipt::{Identity, Job, PromptLogprobs, Receipt};
use crate::text::Answer;

/// A receipt, or the reason that there is none, after its origin.
#[derive(Debug, Serialize)]
pub struct Record {
    /// The prompt that it answers.
    #[serde(flatten)]
    pub origin: Origin,
    /// The result, unless the prompt failed.
    #[serde(flatten)]
    pub receipt: Option<Receipt>,
    /// The output as reasoning, content and calls, if it can be more than its text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<Answer>,
    /// The JSON of [`PromptLogprobs`], if the prompt asked for them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_logprobs: Option<Box<RawValue>>,
    /// Why the prompt failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl Record {
    /// The record of what an engine of this identity made of an output's request.
    pub fn new(output: Output, identity: &Identity, result: crate::Result<Completion>) -> Self {
        let Output { origin, job, prompt_logprobs, tokenizer, .. } = output;
        let mut record = Self { origin, receipt: None, message: None, prompt_logprobs: None, error: None };
        let fill = |job: Job| {
            let completion = result?;
            let receipt = job.receipt(identity, &completion)?;
            (record.message, record.receipt) = (receipt.answer(&tokenizer)?, Some(receipt));
            let list =
                prompt_logprobs.map(|top| PromptLogprobs { tokenizer: &tokenizer, scores: &completion.prompt, top });
            record.prompt_logprobs = list.map(|list| to_raw_value(&list).expect("scores are plain data"));
            Ok(())
        };
        let error = job.and_then(fill).err().map(|error| error.to_string());
        Self { error, ..record }
    }
}
