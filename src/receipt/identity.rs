//! Everything outside a request that its result depends on.

use serde::{Deserialize, Serialize};

use crate::checkpoint::digest_of;
use crate::engine::Engine;
use crate::model::Control;
use crate::numerics::digest::Digest;
use crate::text::Tokenizer;
use crate::{Error, Result};

/// What follows the profile's name when the control varies its order.
const CONTROL: &str = "-control";

/// A model and the arithmetic that it runs with. No device is part of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    /// The arithmetic.
    pub numerics: NumericsIdentity,
    /// The model.
    pub model: ModelIdentity,
}

/// A receipt's `numerics`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NumericsIdentity {
    /// `portable`, `hopper`, `ampere` or `int8`, followed by `-control` if the result is the control's.
    pub profile: String,
    /// The version of the profile.
    pub version: u32,
    /// `bf16` or `f32`.
    pub operand: String,
}

impl NumericsIdentity {
    /// Refuses a result of the control's, which depends on load and so can't be recomputed.
    pub fn check_reproducible(&self) -> Result<()> {
        if self.profile.ends_with(CONTROL) {
            return Err(Error::Request(
                "it is the control's, whose results depend on load and can't be verified".into(),
            ));
        }
        Ok(())
    }
}

/// A receipt's `model`. The name and the revision only help to find it; the rest identifies it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelIdentity {
    /// The hub id or the folder.
    pub name: String,
    /// The commit, for a model from the hub.
    pub revision: Option<String>,
    /// The hash of the tensors.
    pub weights: String,
    /// The hash of config.json.
    pub config: String,
    /// The hash of tokenizer.json.
    pub tokenizer: String,
    /// The hash of the chat template, if there is one.
    pub template: Option<String>,
    /// The tokens that end an output.
    pub end_tokens: Vec<u32>,
}

impl Identity {
    /// The identity of what `engine` runs. The first call for a checkpoint hashes its weights.
    pub fn of(engine: &Engine) -> Result<Self> {
        Self::with_tokenizer(engine, engine.tokenizer())
    }

    pub(super) fn with_tokenizer(engine: &Engine, tokenizer: &Tokenizer) -> Result<Self> {
        let model = engine.model();
        let control = if model.control() == Control::Off { "" } else { CONTROL };
        let (checkpoint, numerics) = (model.checkpoint(), model.device().numerics());
        Ok(Self {
            numerics: NumericsIdentity {
                profile: format!("{}{control}", numerics.name()),
                version: numerics.version(),
                operand: model.operand().name().into(),
            },
            model: ModelIdentity {
                name: checkpoint.name().into(),
                revision: checkpoint.revision().map(String::from),
                weights: checkpoint.weights_digest()?.to_string(),
                config: checkpoint.config_digest().to_string(),
                tokenizer: tokenizer.digest().to_string(),
                template: tokenizer.template_digest().map(|digest| digest.to_string()),
                end_tokens: tokenizer.end_tokens().to_vec(),
            },
        })
    }

    /// One hash of all of it but the model's name and revision. Equal fingerprints answer a request with equal bits.
    pub fn fingerprint(&self) -> Digest {
        let NumericsIdentity { profile, version, operand } = &self.numerics;
        let ModelIdentity { weights, config, tokenizer, template, end_tokens, .. } = &self.model;
        let template = template.as_deref().unwrap_or("-");
        digest_of(&format!("{profile} {version} {operand} {weights} {config} {tokenizer} {template} {end_tokens:?}"))
    }
}
