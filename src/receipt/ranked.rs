//! A token and the likeliest at its position, in vLLM's form.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize, Serializer};

use crate::ops::Outcome;
use crate::text::Tokenizer;

/// The most of the likeliest tokens that may be listed at one position.
pub const MAX_TOP_LOGPROBS: usize = 20;

/// In JSON, a map from token ids to their `logprob`, `rank` and `decoded_token`. Clients take the first key for the
/// position's own token, whose `rank` is null if it isn't among the likeliest.
#[derive(Clone, Deserialize)]
#[serde(from = "BTreeMap<u32, Listed>")]
pub struct Ranked(Vec<(u32, Listed)>);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Listed {
    /// `None` for -infinity, which JSON lacks.
    logprob: Option<f32>,
    rank: Option<usize>,
    decoded_token: String,
}

impl Ranked {
    /// An outcome's token and its `top` likeliest, in the model's own distribution.
    pub fn own(outcome: &Outcome, top: usize, tokenizer: &Tokenizer) -> Self {
        Self::new((outcome.token, outcome.logprob), &outcome.top_logprobs, top, tokenizer)
    }

    /// The same in the distribution that was sampled, if the outcome has it.
    pub fn processed(outcome: &Outcome, top: usize, tokenizer: &Tokenizer) -> Option<Self> {
        let processed = outcome.processed.as_ref()?;
        Some(Self::new((outcome.token, processed.logprob), &processed.top_logprobs, top, tokenizer))
    }

    fn new(own: (u32, f32), likeliest: &[(u32, f32)], top: usize, tokenizer: &Tokenizer) -> Self {
        let likeliest = &likeliest[..top.min(likeliest.len())];
        let list = |(token, logprob): (u32, f32)| {
            let rank = likeliest.iter().position(|&(other, _)| other == token).map(|place| place + 1);
            let logprob = logprob.is_finite().then_some(logprob);
            (token, Listed { logprob, rank, decoded_token: tokenizer.spell(&[token]) })
        };
        let others = likeliest.iter().copied().filter(|&(token, _)| token != own.0);
        Self([own].into_iter().chain(others).map(list).collect())
    }

    /// How many of the likeliest tokens it has.
    pub(super) fn top(&self) -> usize {
        self.0.iter().filter(|(_, listed)| listed.rank.is_some()).count()
    }

    /// The first token that it lists and `other` doesn't list alike.
    pub(super) fn first_not_in(&self, other: &Self) -> Option<u32> {
        self.0.iter().find(|entry| !other.0.contains(entry)).map(|&(token, _)| token)
    }

    /// Only what it lists for this token.
    pub(super) fn only(&self, token: u32) -> Self {
        Self(self.0.iter().filter(|&&(other, _)| other == token).cloned().collect())
    }
}

/// A program that stores JSON may sort its keys.
impl PartialEq for Ranked {
    fn eq(&self, other: &Self) -> bool {
        self.0.len() == other.0.len() && self.first_not_in(other).is_none()
    }
}

impl From<BTreeMap<u32, Listed>> for Ranked {
    fn from(map: BTreeMap<u32, Listed>) -> Self {
        Self(map.into_iter().collect())
    }
}

impl Serialize for Ranked {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(token, listed)| (token, listed)))
    }
}

/// Short enough for a message.
impl fmt::Debug for Ranked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut map = f.debug_map();
        for (token, Listed { logprob, rank, decoded_token }) in &self.0 {
            let logprob = logprob.unwrap_or(f32::NEG_INFINITY);
            let rank = rank.map_or("no rank".into(), |rank| format!("rank {rank}"));
            map.entry(token, &format_args!("{logprob:?}, {rank}, {decoded_token:?}"));
        }
        map.finish()
    }
}

/// A list with an item for each token of a prompt, made as it is written. The first is null, and each other is [`Ranked`].
pub struct PromptLogprobs<'a> {
    /// It spells the tokens.
    pub tokenizer: &'a Tokenizer,
    /// The scores of the tokens after the first.
    pub scores: &'a [Outcome],
    /// How many of the likeliest tokens to list.
    pub top: usize,
}

impl Serialize for PromptLogprobs<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let ranked = self.scores.iter().map(|score| Some(Ranked::own(score, self.top, self.tokenizer)));
        serializer.collect_seq([None].into_iter().chain(ranked))
    }
}
