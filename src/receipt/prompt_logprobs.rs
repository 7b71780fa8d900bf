//! The scores of a prompt's tokens, in vLLM's form.

use serde::{Serialize, Serializer};

use crate::ops::Outcome;
use crate::text::Tokenizer;

/// The most of the likeliest tokens that may be listed at one position.
pub const MAX_TOP_LOGPROBS: usize = 20;

/// A list with an item for each token of a prompt. The first is null. Each other maps the ids of that token and of the
/// likeliest there to their `logprob`, `rank` and `decoded_token`.
pub struct PromptLogprobs<'a> {
    /// It spells the tokens.
    pub tokenizer: &'a Tokenizer,
    /// The scores of the tokens after the first.
    pub scores: &'a [Outcome],
    /// How many of the likeliest tokens to list. The prompt's own has a null `rank` if it isn't among them.
    pub top: usize,
}

struct Position<'a>(&'a PromptLogprobs<'a>, &'a Outcome);

#[derive(Serialize)]
struct Listed {
    logprob: f32,
    rank: Option<usize>,
    decoded_token: String,
}

impl Serialize for PromptLogprobs<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq([None].into_iter().chain(self.scores.iter().map(|score| Some(Position(self, score)))))
    }
}

impl Serialize for Position<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(PromptLogprobs { tokenizer, top, .. }, score) = self;
        let ranked =
            score.top_logprobs.iter().take(*top).zip(1..).map(|(&(token, logprob), rank)| (token, logprob, Some(rank)));
        // Clients take the first key for the prompt's own token.
        let own =
            ranked.clone().find(|&(token, ..)| token == score.token).unwrap_or((score.token, score.logprob, None));
        let listed = [own].into_iter().chain(ranked.filter(|&(token, ..)| token != score.token));
        serializer.collect_map(
            listed.map(|(token, logprob, rank)| {
                (token, Listed { logprob, rank, decoded_token: tokenizer.spell(&[token]) })
            }),
        )
    }
}
