//! Sampling settings, and the per-step form of them that a back end takes.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::TokenMask;
use crate::numerics::digest::Digest;
use crate::numerics::noise::NoiseKey;
use crate::{Error, Result};

/// The longest row of logits that can be sampled. The weights of a longer one could overflow a u64.
pub const MAX_VOCABULARY: usize = (1 << 24) - 1;
/// The weight of the likeliest token, 2^40.
pub(crate) const WEIGHT_ONE: u64 = 1 << 40;

/// How to choose tokens. The default is neutral: the model's own distribution, with seed 0.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// 0 takes the likeliest token. Any finite positive value divides the logits.
    pub temperature: f64,
    /// Keeps this many tokens; 0 keeps all.
    pub top_k: u32,
    /// Keeps the fewest tokens whose probability reaches this, from 0 to 1.
    pub top_p: f64,
    /// Keeps tokens at least this likely relative to the likeliest, from 0 to 1.
    pub min_p: f64,
    /// Shrinks the logits of tokens in the prompt or the output; 1 is neutral.
    pub repetition_penalty: f32,
    /// Taken from a logit for each time that its token is in the output.
    pub frequency_penalty: f32,
    /// Taken from a logit if its token is in the output.
    pub presence_penalty: f32,
    /// Added to the logits of these tokens.
    pub logit_bias: BTreeMap<u32, f32>,
    /// Tokens that are never chosen.
    pub suppress_tokens: Vec<u32>,
    /// With the prompt and the sample's index, this fixes the noise.
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            logit_bias: BTreeMap::new(),
            suppress_tokens: Vec::new(),
            seed: 0,
        }
    }
}

impl Sampling {
    /// Temperature 0, and otherwise neutral.
    pub fn greedy() -> Self {
        Self { temperature: 0.0, ..Self::default() }
    }

    /// Checks every setting, for rows of `vocabulary` logits.
    pub fn validate(&self, vocabulary: usize) -> Result<()> {
        fn check(name: &'static str, value: impl Into<f64> + ToString + Copy, ok: bool, range: &str) -> Result<()> {
            if ok && value.into().is_finite() {
                return Ok(());
            }
            Err(Error::Parameter { name, problem: format!("must be {range}, not {}", value.to_string()) })
        }
        check("temperature", self.temperature, self.temperature >= 0.0, "a finite number, 0 or more")?;
        check("top_p", self.top_p, (0.0..=1.0).contains(&self.top_p), "from 0 to 1")?;
        check("min_p", self.min_p, (0.0..=1.0).contains(&self.min_p), "from 0 to 1")?;
        check("repetition_penalty", self.repetition_penalty, self.repetition_penalty > 0.0, "finite and positive")?;
        check("frequency_penalty", self.frequency_penalty, self.frequency_penalty.abs() <= 2.0, "from -2 to 2")?;
        check("presence_penalty", self.presence_penalty, self.presence_penalty.abs() <= 2.0, "from -2 to 2")?;
        self.logit_bias.values().try_for_each(|&bias| check("logit_bias", bias, true, "finite"))?;
        check_tokens("logit_bias", self.logit_bias.keys(), vocabulary)?;
        check_tokens("suppress_tokens", &self.suppress_tokens, vocabulary)
    }
}

/// Checks that the setting `name` has only tokens of the vocabulary.
pub(crate) fn check_tokens<'a>(
    name: &'static str,
    tokens: impl IntoIterator<Item = &'a u32>,
    vocabulary: usize,
) -> Result<()> {
    let Some(token) = tokens.into_iter().find(|&&token| token as usize >= vocabulary) else { return Ok(()) };
    Err(Error::Parameter { name, problem: format!("names token {token}, but the vocabulary has {vocabulary} tokens") })
}

/// What the bias and the penalties need to know of one token.
#[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Adjustment {
    /// The token.
    pub token: u32,
    /// Its bias, which is -infinity if it is suppressed.
    pub bias: f32,
    /// 1 if the token is in the prompt, else 0.
    pub in_prompt: u32,
    /// Times that the token is in the output.
    pub count: u32,
}

/// Everything that decides one token, apart from the logits. [`Sampler::draw`] makes it.
#[derive(Clone, Debug, PartialEq)]
pub struct Draw {
    pub(crate) temperature: f64,
    /// 0 keeps all.
    pub(crate) top_k: u32,
    /// floor(top_p * 2^32).
    pub(crate) top_p: u64,
    /// The least weight that survives min-p. It is at least 1, so a token of weight 0 never survives.
    pub(crate) min_weight: u64,
    pub(crate) repetition_penalty: f32,
    pub(crate) frequency_penalty: f32,
    pub(crate) presence_penalty: f32,
    /// In ascending order of token, each token once.
    pub(crate) adjustments: Vec<Adjustment>,
    /// The only tokens that may be chosen.
    pub(crate) mask: Option<Arc<TokenMask>>,
    pub(crate) key: NoiseKey,
    /// How many tokens were output before this one.
    pub(crate) position: u64,
}

impl Draw {
    /// `top_p` when it keeps everything.
    pub(crate) const ALL: u64 = 1 << 32;

    /// The same draw among only the tokens of a mask, as if every other had a logit of -infinity.
    #[must_use]
    pub fn within(self, mask: Option<Arc<TokenMask>>) -> Self {
        Self { mask, ..self }
    }

    /// What divides the logits; 0 takes the likeliest token.
    pub fn temperature(&self) -> f64 {
        self.temperature
    }

    /// [`Sampling::repetition_penalty`].
    pub fn repetition_penalty(&self) -> f32 {
        self.repetition_penalty
    }

    /// [`Sampling::frequency_penalty`].
    pub fn frequency_penalty(&self) -> f32 {
        self.frequency_penalty
    }

    /// [`Sampling::presence_penalty`].
    pub fn presence_penalty(&self) -> f32 {
        self.presence_penalty
    }

    /// The tokens whose logits a bias or a penalty may change, in ascending order.
    pub fn adjustments(&self) -> &[Adjustment] {
        &self.adjustments
    }

    /// The only tokens that may be chosen; `None` for any.
    pub fn mask(&self) -> Option<&TokenMask> {
        self.mask.as_deref()
    }

    /// Whether it chooses from other logits than the model's own.
    pub(crate) fn changes_logits(&self) -> bool {
        self.mask.is_some() || !self.adjustments.is_empty()
    }

    /// The weight that a prefix must reach under top-p, out of `total`.
    pub(crate) fn top_p_weight(&self, total: u64) -> u64 {
        (u128::from(total) * u128::from(self.top_p)).div_ceil(u128::from(Self::ALL)) as u64
    }
}

/// The sampling state of one output: its settings and the tokens so far. It holds no generator, so it can be rebuilt
/// at any position.
#[derive(Clone, Debug)]
pub struct Sampler(Draw);

impl Sampler {
    /// The sampler of sample number `sample` of a prompt, over rows of `vocabulary` logits.
    pub fn new(sampling: &Sampling, vocabulary: usize, prompt: &[u32], sample: u64) -> Result<Self> {
        sampling.validate(vocabulary)?;
        let fixed_point = |p: f64| (p * Draw::ALL as f64) as u64;
        let mut adjustments = BTreeMap::<u32, Adjustment>::new();
        for (&token, &bias) in &sampling.logit_bias {
            adjustments.entry(token).or_default().bias = bias;
        }
        for &token in &sampling.suppress_tokens {
            adjustments.entry(token).or_default().bias = f32::NEG_INFINITY;
        }
        if sampling.repetition_penalty != 1.0 {
            for &token in prompt {
                adjustments.entry(token).or_default().in_prompt = 1;
            }
        }
        Ok(Self(Draw {
            temperature: sampling.temperature,
            top_k: sampling.top_k,
            top_p: fixed_point(sampling.top_p),
            min_weight: (fixed_point(sampling.min_p) * (WEIGHT_ONE / Draw::ALL)).max(1),
            repetition_penalty: sampling.repetition_penalty,
            frequency_penalty: sampling.frequency_penalty,
            presence_penalty: sampling.presence_penalty,
            adjustments: adjustments.into_iter().map(|(token, rest)| Adjustment { token, ..rest }).collect(),
            mask: None,
            key: NoiseKey::new(sampling.seed, sample, prompt),
            position: 0,
        }))
    }

    /// What decides the next token.
    pub fn draw(&self) -> Draw {
        self.0.clone()
    }

    /// Moves on by one token of output.
    pub fn accept(&mut self, token: u32) {
        let draw = &mut self.0;
        draw.position += 1;
        if draw.repetition_penalty != 1.0 || draw.frequency_penalty != 0.0 || draw.presence_penalty != 0.0 {
            match draw.adjustments.binary_search_by_key(&token, |adjustment| adjustment.token) {
                Ok(index) => draw.adjustments[index].count += 1,
                Err(index) => draw.adjustments.insert(index, Adjustment { token, count: 1, ..Adjustment::default() }),
            }
        }
    }
}

/// Which token follows a row of logits.
#[derive(Clone, Debug, PartialEq)]
pub enum Pick {
    /// The sampler chooses it.
    Sample(Draw),
    /// It is known, and only its log-probability is wanted.
    Given(u32),
    /// The outcome also describes the distribution that the sampler draws from.
    Processed {
        /// What makes that distribution.
        draw: Draw,
        /// The token, if it is known. Otherwise the sampler chooses it.
        given: Option<u32>,
    },
}

impl Pick {
    /// Its draw, if it has one.
    pub(crate) fn draw(&self) -> Option<&Draw> {
        match self {
            Self::Sample(draw) | Self::Processed { draw, .. } => Some(draw),
            Self::Given(_) => None,
        }
    }

    /// Its token, if that is known.
    pub(crate) fn given(&self) -> Option<u32> {
        match *self {
            Self::Sample(_) => None,
            Self::Given(token) => Some(token),
            Self::Processed { given, .. } => given,
        }
    }
}

/// What to read from one row of logits.
#[derive(Clone, Debug, PartialEq)]
pub struct Readout {
    /// Which token follows.
    pub pick: Pick,
    /// How many of the likeliest tokens to report.
    pub top_logprobs: usize,
    /// Whether to hash the row.
    pub digest: bool,
}

/// What was read from one row of logits. Log-probabilities are the model's own, before any bias or penalty.
#[derive(Clone, Debug, PartialEq)]
pub struct Outcome {
    /// The token that follows.
    pub token: u32,
    /// Its log-probability.
    pub logprob: f32,
    /// The likeliest tokens with their log-probabilities, in rank order.
    pub top_logprobs: Vec<(u32, f32)>,
    /// The row's digest, if it was asked for.
    pub digest: Option<Digest>,
    /// What [`Pick::Processed`] asks for.
    pub processed: Option<Box<Processed>>,
}

/// The distribution that a draw samples: after the bias, the penalties, the mask, the temperature and the filters.
#[derive(Clone, Debug, PartialEq)]
pub struct Processed {
    /// The log-probability of the outcome's token. It is -infinity for a given token that the draw can't give.
    pub logprob: f32,
    /// The survivors among the [`Readout::top_logprobs`] first tokens, by the rank of their adjusted logits.
    pub top_logprobs: Vec<(u32, f32)>,
    /// The last survivor in that order.
    pub last_survivor: u32,
}
