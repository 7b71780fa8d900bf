//! What the engine is asked, and what it answers.

use crate::numerics::digest::Digest;
use crate::ops::{Outcome, Sampling};
use crate::text::{Constraint, TextStream, Tokenizer};
use crate::{Error, Result};

/// Names a request for as long as its engine lives. Ids rise in order of submission.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(pub(super) u64);

/// One completion to compute. Its events depend on these fields, the model and the numerics profile alone.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    /// The prompt's token ids.
    pub prompt: Vec<u32>,
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// The index among several samples of one prompt and seed. Each index has its own noise.
    pub sample: u64,
    /// The most tokens to generate. The end of the model's context comes first; 0 only scores the prompt.
    pub max_tokens: usize,
    /// The first this many tokens are neither end tokens nor part of a stop string, unless a constraint allows no other.
    pub min_tokens: usize,
    /// The form that the output must have. An end token comes only once it is complete.
    pub structured_outputs: Option<Constraint>,
    /// Whether to go on past the model's end tokens.
    pub ignore_eos: bool,
    /// The text ends before the first of these strings.
    pub stop: Vec<String>,
    /// Further tokens that end the output, even with `ignore_eos`. Like an end token, they add no text.
    pub stop_token_ids: Vec<u32>,
    /// Whether the output is a new message, and not the rest of a text. SentencePiece's word marker at its start is
    /// then no space.
    pub starts_message: bool,
    /// How many of the likeliest tokens each step reports.
    pub top_logprobs: usize,
    /// Whether each generated token also reports the distribution that it was drawn from, in [`Outcome::processed`].
    pub processed_logprobs: bool,
    /// Whether to hash each step's logits, and chain the hashes into the run's digest.
    pub digests: bool,
    /// Whether to report the log-probability of each prompt token after the first.
    pub score_prompt: bool,
    /// The output that is expected. While it is right, its steps are computed together, at the speed of a prefill.
    /// It changes no event.
    pub expected: Vec<u32>,
    /// Whether to share computed prefixes with other requests. It changes no event.
    pub prefix_cache: bool,
    /// Only requests with the same scope share prefixes. It changes no event.
    pub cache_scope: [u8; 32],
    /// Whether to guess the next tokens from the request's own context. It changes no event.
    pub speculation: bool,
}

impl Request {
    /// A request that ends at an end token, reports no digests, and uses the prefix cache and speculation.
    pub fn new(prompt: Vec<u32>, sampling: Sampling, max_tokens: usize) -> Self {
        Self {
            prompt,
            sampling,
            sample: 0,
            max_tokens,
            min_tokens: 0,
            structured_outputs: None,
            ignore_eos: false,
            stop: Vec::new(),
            stop_token_ids: Vec::new(),
            starts_message: false,
            top_logprobs: 0,
            processed_logprobs: false,
            digests: false,
            score_prompt: false,
            expected: Vec::new(),
            prefix_cache: true,
            cache_scope: [0; 32],
            speculation: true,
        }
    }

    /// The tokens that end its output, on a model with these end tokens.
    pub(crate) fn end_tokens(&self, of_model: &[u32]) -> Vec<u32> {
        [if self.ignore_eos { &[] } else { of_model }, &self.stop_token_ids].concat()
    }

    /// What turns its output into text.
    pub(crate) fn text_stream(&self, tokenizer: &Tokenizer) -> Result<TextStream> {
        let text = TextStream::new(tokenizer, &self.stop)?;
        // A constraint counts every byte, so no space may be dropped from its text.
        Ok(if self.starts_message && self.structured_outputs.is_none() { text.starting_message() } else { text })
    }
}

/// Why a completion ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The model chose an end token, or one of `stop_token_ids`. That token is the last step, and adds no text.
    EndToken,
    /// The text reached a stop string.
    Stop,
    /// It reached `max_tokens` or the end of the context.
    Length,
}

impl Finish {
    /// The reason as the OpenAI protocol spells it: `stop` or `length`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::EndToken | Self::Stop => "stop",
            Self::Length => "length",
        }
    }
}

/// One piece of a request's result. Unless it is cancelled, a request ends with one `Finished` or one `Failed`.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The score of the next prompt token, from the second on, if the request asked for it.
    Prompt(Outcome),
    /// A generated token.
    Token(Outcome),
    /// Text that the tokens so far have settled: whole characters, and no part of a stop string.
    Text(String),
    /// The request is complete.
    Finished {
        /// Why it ended.
        reason: Finish,
        /// The prompt's digest chained with each generated step, if the request asked for digests.
        digest: Option<Digest>,
    },
    /// The request can't go on. No other request is affected.
    Failed(Error),
}

/// A request's events, gathered.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Completion {
    /// The scores of the prompt's tokens after the first, if they were asked for.
    pub prompt: Vec<Outcome>,
    /// The generated tokens.
    pub steps: Vec<Outcome>,
    /// Their text.
    pub text: String,
    /// Why it ended; `None` until it has.
    pub finish: Option<Finish>,
    /// The run's digest, once it has ended, if digests were asked for.
    pub digest: Option<Digest>,
}

impl Completion {
    /// Adds the request's next event, and returns whether that completes it. A `Failed` event comes back as the error.
    pub fn push(&mut self, event: Event) -> Result<bool> {
        match event {
            Event::Prompt(outcome) => self.prompt.push(outcome),
            Event::Token(outcome) => self.steps.push(outcome),
            Event::Text(text) => self.text += &text,
            Event::Finished { reason, digest } => (self.finish, self.digest) = (Some(reason), digest),
            Event::Failed(error) => return Err(error),
        }
        Ok(self.finish.is_some())
    }

    /// The ids of the generated tokens.
    pub fn token_ids(&self) -> Vec<u32> {
        self.steps.iter().map(|step| step.token).collect()
    }
}
