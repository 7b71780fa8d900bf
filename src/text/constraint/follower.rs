//! Following one output through its reasoning and its grammar.

use llguidance::toktrie::SimpleVob;

use super::Reasoning;
use super::grammar::{Compiled, unenforceable};
use super::reasoning::EndMarker;
use crate::Result;
use crate::ops::TokenMask;
use crate::text::Tokenizer;

/// The tokens of white space that may part the reasoning from the answer.
const SPACES_BEFORE_ANSWER: usize = 2;

#[derive(Clone)]
pub(crate) struct Follower {
    grammar: Compiled,
    part: Part,
}

/// Where in its output a model is.
#[derive(Clone)]
enum Part {
    /// At the start, where `opening` begins a reasoning and any other token the answer.
    Undecided {
        opening: u32,
        end: EndMarker,
    },
    Reasoning(EndMarker),
    BeforeAnswer {
        spaces_left: usize,
    },
    Answer,
}

impl Follower {
    pub(super) fn new(grammar: Compiled, reasoning: Option<&Reasoning>, tokenizer: &Tokenizer) -> Result<Self> {
        let part = match reasoning {
            None => Part::BeforeAnswer { spaces_left: 0 },
            Some(reasoning) => match (reasoning.check(tokenizer)?, EndMarker::new(&reasoning.end)) {
                (Some(opening), end) => Part::Undecided { opening, end },
                (None, end) => Part::Reasoning(end),
            },
        };
        Ok(Self { grammar, part })
    }

    /// The tokens that may come next, and whether the output may end instead.
    pub fn next(&mut self) -> Result<(TokenMask, bool)> {
        let Compiled { trie, matcher, first } = &mut self.grammar;
        let first_or = |others: &[u32]| -> SimpleVob {
            let mut tokens = first.clone();
            others.iter().for_each(|&token| tokens.allow_token(token));
            tokens
        };
        let mut tokens = match &mut self.part {
            Part::Undecided { opening, .. } => first_or(&[*opening]),
            Part::Reasoning(end) => end.mask(trie),
            Part::BeforeAnswer { spaces_left: 0 } => first_or(&[]),
            Part::BeforeAnswer { .. } => first_or(&trie.spaces),
            Part::Answer => matcher.compute_mask_or_eos().map_err(unenforceable)?,
        };
        let may_end = tokens.is_allowed(trie.end());
        tokens.disallow_token(trie.end());
        Ok((TokenMask::from_words(tokens.as_slice().to_vec()), may_end))
    }

    /// Moves on by a token that [`next`](Self::next) allowed.
    pub fn accept(&mut self, token: u32) -> Result<()> {
        let Compiled { trie, matcher, first } = &mut self.grammar;
        match &mut self.part {
            Part::Undecided { opening, end } if *opening == token => self.part = Part::Reasoning(end.clone()),
            Part::Reasoning(end) => {
                if end.push(trie.spelling(token)) {
                    self.part = Part::BeforeAnswer { spaces_left: SPACES_BEFORE_ANSWER };
                }
            }
            Part::BeforeAnswer { spaces_left } if !first.is_allowed(token) => *spaces_left -= 1,
            Part::Undecided { .. } | Part::BeforeAnswer { .. } | Part::Answer => {
                matcher.consume_token(token).map_err(unenforceable)?;
                self.part = Part::Answer;
            }
        }
        Ok(())
    }
}
