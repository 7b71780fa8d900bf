//! The one rule for parameters: the request, then the checkpoint's generation_config.json, then neutral values.

use serde::{Deserialize, Deserializer, de};
use serde_json::{Map, Value};

use super::{Parameters, Settings};
use crate::checkpoint::Checkpoint;
use crate::ops::check_tokens;
use crate::{Error, Result};

/// transformers' `top_k` for a model that samples and doesn't state one.
const TRANSFORMERS_TOP_K: u32 = 50;

/// The settings of transformers' that apply here, each with its name here.
const RECOMMENDABLE: [(&str, &str); 8] = [
    ("temperature", "temperature"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("repetition_penalty", "repetition_penalty"),
    ("suppress_tokens", "suppress_tokens"),
    ("max_new_tokens", "max_tokens"),
    ("stop_strings", "stop"),
];

/// Settings of transformers' that change its output and have no counterpart here, each with its neutral value.
pub(crate) const TRANSFORMERS_ONLY: [(&str, f64); 23] = [
    ("bad_words_ids", 0.0),
    ("begin_suppress_tokens", 0.0),
    ("dola_layers", 0.0),
    ("encoder_no_repeat_ngram_size", 0.0),
    ("encoder_repetition_penalty", 1.0),
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("exponential_decay_length_penalty", 0.0),
    ("force_words_ids", 0.0),
    ("forced_bos_token_id", -1.0),
    ("forced_eos_token_id", -1.0),
    ("guidance_scale", 1.0),
    ("max_time", 0.0),
    ("min_length", 0.0),
    ("min_new_tokens", 0.0),
    ("no_repeat_ngram_size", 0.0),
    ("num_beams", 1.0),
    ("penalty_alpha", 0.0),
    ("sequence_bias", 0.0),
    ("token_healing", 0.0),
    ("top_h", 0.0),
    ("typical_p", 1.0),
    ("watermarking_config", 0.0),
];

impl Settings {
    /// What a checkpoint recommends. As in transformers, a model decodes greedily unless it sets `do_sample`.
    pub fn recommended(checkpoint: &Checkpoint) -> Result<Self> {
        let (fields, mut settings) = (checkpoint.generation(), Self::default());
        for (key, name) in RECOMMENDABLE {
            if let Some(value) = fields.value(key) {
                settings.set(name, value).map_err(|error| fields.error(format_args!("{key}: {error}")))?;
            }
        }
        if !fields.or("do_sample", false)? {
            settings.temperature = Some(0.0);
        } else if !fields.mentions("top_k") {
            settings.top_k = Some(TRANSFORMERS_TOP_K);
        }
        // transformers passes over tokens that the model lacks.
        if let Some(tokens) = &mut settings.suppress_tokens {
            tokens.retain(|&token| (token as usize) < checkpoint.config().vocabulary);
        }
        Ok(settings)
    }

    /// The names of a checkpoint's recommendations that can't be followed, such as `num_beams`.
    pub fn unsupported(checkpoint: &Checkpoint) -> Vec<&'static str> {
        let in_force = |&(name, neutral): &(&str, f64)| {
            let is_neutral = |value: &Value| {
                value.as_f64() == Some(neutral) || *value == false || value.as_array().is_some_and(Vec::is_empty)
            };
            checkpoint.generation().value(name).is_some_and(|value| !is_neutral(value))
        };
        TRANSFORMERS_ONLY.into_iter().filter(in_force).map(|(name, _)| name).collect()
    }

    /// Fills what is unset from the checkpoint's recommendations and then with neutral values, and checks the result.
    ///
    /// The neutral `max_tokens` is the model's context. An unset seed is drawn at random, except at temperature 0,
    /// where it has no effect and is 0.
    pub fn resolve(self, checkpoint: &Checkpoint) -> Result<Parameters> {
        let config = checkpoint.config();
        self.or(Self::recommended(checkpoint)?).or_neutral(config.context, config.vocabulary)
    }

    /// Whether these settings sample and have no seed.
    pub fn needs_seed(&self) -> bool {
        self.seed.is_none() && self.temperature != Some(0.0)
    }

    /// The part of [`resolve`](Self::resolve) that needs no checkpoint.
    pub(crate) fn or_neutral(self, context: usize, vocabulary: usize) -> Result<Parameters> {
        let seed = self.needs_seed().then(Self::random_seed).transpose()?;
        let parameters = self.or(Self { seed, max_tokens: Some(context), ..Self::default() }).with_neutral_values();
        parameters.sampling().validate(vocabulary)?;
        crate::text::check_stops(&parameters.stop)?;
        check_tokens("stop_token_ids", &parameters.stop_token_ids, vocabulary)?;
        if parameters.max_tokens == 0 {
            return Err(Error::Parameter { name: "max_tokens", problem: "must be at least 1, not 0".into() });
        }
        if parameters.min_tokens > parameters.max_tokens {
            let problem =
                format!("must be at most max_tokens, {}, not {}", parameters.max_tokens, parameters.min_tokens);
            return Err(Error::Parameter { name: "min_tokens", problem });
        }
        Ok(parameters)
    }

    /// A seed from the system's entropy. It is below 2^53, so that it survives as a number in any JSON reader.
    pub fn random_seed() -> Result<u64> {
        getrandom::u64().map(|bits| bits >> 11).map_err(|error| Error::Request(format!("can't draw a seed: {error}")))
    }
}

/// An object of parameters. A null is unset, and any other key is refused.
impl<'de> Deserialize<'de> for Settings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut settings = Self::default();
        for (name, value) in Map::deserialize(deserializer)?.iter().filter(|(_, value)| !value.is_null()) {
            settings.set(name, value).map_err(de::Error::custom)?;
        }
        Ok(settings)
    }
}
