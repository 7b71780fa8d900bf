//! One line of a batch job's output.

use serde::Serialize;

use super::{Origin, Output};
use crate::engine::Completion;
use crate::receipt::{Identity, Job, LogprobLists, Receipt};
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
    /// The lists of log-probabilities that the prompt asked for.
    #[serde(flatten)]
    pub lists: LogprobLists,
    /// Why the prompt failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl Record {
    /// The record of what an engine of this identity made of an output's request.
    pub fn new(output: Output, identity: &Identity, result: crate::Result<Completion>) -> Self {
        let Output { origin, job, lists, tokenizer, .. } = output;
        let mut record = Self { origin, receipt: None, message: None, lists: LogprobLists::default(), error: None };
        let fill = |job: Job| {
            let completion = result?;
            let receipt = job.receipt(identity, &completion)?;
            (record.message, record.receipt) = (receipt.answer(&tokenizer)?, Some(receipt));
            record.lists = LogprobLists::new(lists, &completion, &tokenizer);
            Ok(())
        };
        let error = job.and_then(fill).err().map(|error| error.to_string());
        Self { error, ..record }
    }
}
