//! What decides a request's next token: its sampler, within what its constraint and `min_tokens` allow.

use std::sync::Arc;

use super::Request;
use crate::ops::{Draw, Sampler, TokenMask, check_tokens};
use crate::text::{Follower, Tokenizer};
use crate::{Error, Result};

#[derive(Clone)]
pub(crate) struct Chooser {
    sampler: Sampler,
    follower: Option<Follower>,
    /// The tokens that end the output.
    end_tokens: Vec<u32>,
    /// How many more tokens must come before one of those.
    tokens_owed: usize,
    vocabulary: usize,
    /// What may come next; `None` for anything.
    mask: Option<Arc<TokenMask>>,
}

impl Chooser {
    pub fn new(request: &Request, tokenizer: &Tokenizer, vocabulary: usize) -> Result<Self> {
        Self::with_end_tokens(request, tokenizer.end_tokens(), Some(tokenizer), vocabulary)
    }

    /// For a model with these end tokens. Only a constraint needs its tokenizer.
    pub fn with_end_tokens(
        request: &Request,
        of_model: &[u32],
        tokenizer: Option<&Tokenizer>,
        vocabulary: usize,
    ) -> Result<Self> {
        check_tokens("stop_token_ids", &request.stop_token_ids, vocabulary)?;
        let end_tokens = request.end_tokens(of_model);
        if request.structured_outputs.is_some() && end_tokens.is_empty() {
            let problem = "needs a token that ends the output, so it can't go with ignore_eos".into();
            return Err(Error::Parameter { name: "structured_outputs", problem });
        }
        let follower = match (&request.structured_outputs, tokenizer) {
            (None, _) => None,
            (Some(constraint), Some(tokenizer)) => Some(constraint.follow(tokenizer)?),
            (Some(_), None) => {
                return Err(Error::Parameter {
                    name: "structured_outputs",
                    problem: "needs the model's tokenizer".into(),
                });
            }
        };
        let mut chooser = Self {
            sampler: Sampler::new(&request.sampling, vocabulary, &request.prompt, request.sample)?,
            follower,
            end_tokens,
            tokens_owed: request.min_tokens,
            vocabulary,
            mask: None,
        };
        chooser.update_mask().map(|()| chooser)
    }

    pub fn draw(&self) -> Draw {
        self.sampler.draw().within(self.mask.clone())
    }

    pub fn is_end(&self, token: u32) -> bool {
        self.end_tokens.contains(&token)
    }

    /// Whether the next token could be this one, and the output go on after it.
    pub fn may_continue_with(&self, token: u32) -> bool {
        !self.is_end(token) && self.mask.as_ref().is_none_or(|mask| mask.allows(token))
    }

    /// Whether the next token is one of the first `min_tokens`.
    pub fn owes_tokens(&self) -> bool {
        self.tokens_owed > 0
    }

    /// Moves on by a token that it [may continue with](Self::may_continue_with).
    pub fn accept(&mut self, token: u32) -> Result<()> {
        self.sampler.accept(token);
        self.tokens_owed = self.tokens_owed.saturating_sub(1);
        self.follower.iter_mut().try_for_each(|follower| follower.accept(token))?;
        self.update_mask()
    }

    fn update_mask(&mut self) -> Result<()> {
        let (mut mask, is_complete) = match &mut self.follower {
            Some(follower) => follower.next()?,
            None if self.tokens_owed > 0 => (TokenMask::all(self.vocabulary), true),
            None => {
                self.mask = None;
                return Ok(());
            }
        };
        self.end_tokens.iter().for_each(|&token| mask.set(token, false));
        // A grammar that can't go on outranks `min_tokens`.
        if is_complete && (self.tokens_owed == 0 || mask.is_empty()) {
            self.end_tokens.iter().for_each(|&token| mask.set(token, true));
        }
        self.mask = Some(Arc::new(mask));
        Ok(())
    }
}
