//! The stored form of a receipt. `docs/receipts.md` describes it; every later release must read it.

use serde::{Deserialize, Serialize};

use super::{Identity, LogprobLists, ModelIdentity, NumericsIdentity, Parameters, v1};
use crate::engine::Completion;
use crate::text::Prompt;
use crate::{Error, Result};

/// The version of the format that this release writes.
pub const VERSION: u32 = 2;

/// One completion, with all that it depends on.
///
/// Hashes are kept as the text that was read, so that a changed one is a mismatch with a name and not a parse error.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    /// The version of the format.
    pub version: u32,
    /// The arithmetic.
    pub numerics: NumericsIdentity,
    /// The model.
    pub model: ModelIdentity,
    /// The prompt as it was given.
    pub prompt: Prompt,
    /// The prompt as the model saw it.
    pub prompt_token_ids: Vec<u32>,
    /// Every parameter.
    pub sampling: Parameters,
    /// The output, with the end token if there was one.
    pub token_ids: Vec<u32>,
    /// The output's text.
    pub text: String,
    /// `stop` or `length`.
    pub finish_reason: String,
    /// The model's own log-probability of each token.
    pub logprobs: Vec<f32>,
    /// The first 16 digits of each step's digest.
    pub step_digests: Vec<String>,
    /// The prompt's digest, chained with each step's full digest and token.
    pub digest: String,
    /// What its record listed beside it, for verification to check too. Writing a receipt leaves these out.
    #[serde(skip)]
    pub lists: LogprobLists,
}

impl Receipt {
    /// Reads one receipt. Keys that the format doesn't define are ignored at the top level, and only there.
    pub fn parse(json: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let parsed = serde_json::from_str::<Self>(json);
        let version = parsed.as_ref().map(|receipt| receipt.version);
        match version.or_else(|_| serde_json::from_str(json).map(|Versioned { version }| version)) {
            Ok(version) if !(1..=VERSION).contains(&version) => Err(Error::Request(format!(
                "the receipt's version is {version}, and this release reads only versions 1 to {VERSION}"
            ))),
            _ => parsed.map_err(not_a_receipt)?.with_lists(json),
        }
    }

    /// Takes its [`lists`](Self::lists) from a JSON object. Beside a receipt of version 1, such keys are the user's own.
    pub fn with_lists(self, json: &str) -> Result<Self> {
        if self.version == v1::VERSION {
            return Ok(self);
        }
        Ok(Self { lists: serde_json::from_str(json).map_err(not_a_receipt)?, ..self })
    }

    /// What it says that it was made with.
    pub fn identity(&self) -> Identity {
        Identity { numerics: self.numerics.clone(), model: self.model.clone() }
    }
}

/// A receipt is one line of a file, in which serde_json's "line 1" would mislead.
fn not_a_receipt(error: serde_json::Error) -> Error {
    Error::Request(format!("not a receipt: {}", error.to_string().replace(" at line 1 column ", " at column ")))
}

pub(super) fn step_digests(completion: &Completion) -> Vec<String> {
    completion.steps.iter().map(|step| format!("{:.16}", step.digest.unwrap_or_default())).collect()
}
