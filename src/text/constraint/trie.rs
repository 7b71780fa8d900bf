//! A vocabulary in the form that llguidance searches.

use std::sync::Arc;

use llguidance::ParserFactory;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};

use super::refuse;
use crate::Result;
use crate::text::lexicon::Lexicon;

/// Each state takes up to 2 kB, for as long as its request runs.
const MAX_LEXER_STATES: usize = 50_000;

pub(crate) struct Trie {
    pub(super) factory: ParserFactory,
    /// The tokens that are nothing but white space.
    pub(super) spaces: Vec<u32>,
}

impl Trie {
    pub fn new(vocabulary: &dyn Lexicon) -> Result<Self> {
        let spell = |token| match vocabulary.output_bytes(token) {
            text if !text.is_empty() => text,
            _ => special(&vocabulary.token_bytes(token)),
        };
        let mut words: Vec<Vec<u8>> = (0..vocabulary.len()).map(spell).collect();
        let is_space = |word: &[u8]| !word.is_empty() && word.trim_ascii().is_empty();
        let spaces = (0..).zip(&words).filter(|(_, word)| is_space(word)).map(|(token, _)| token).collect();

        // Each request has its own end tokens. llguidance is given one that stands for them all.
        words.push(special(b"<the end>"));
        let size = words.len() as u32;
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(TokTrie::from(&TokRxInfo::new(size, size - 1), &words)));
        let mut factory = ParserFactory::new_simple(&tokens)
            .map_err(|error| refuse(format_args!("can't be used with this model's vocabulary: {error}")))?;
        let limits = factory.quiet().limits_mut();
        (limits.max_lexer_states, limits.verbose_errors) = (MAX_LEXER_STATES, false);
        Ok(Self { factory, spaces })
    }

    pub(super) fn tokens(&self) -> &TokTrie {
        self.factory.tok_env().tok_trie()
    }

    /// The token that stands for every end token.
    pub(super) fn end(&self) -> u32 {
        self.tokens().eos_token()
    }

    /// The bytes of a token, special or not.
    pub(super) fn spelling(&self, token: u32) -> &[u8] {
        let bytes = self.tokens().token(token);
        bytes.strip_prefix(&[TokTrie::SPECIAL_TOKEN_MARKER]).filter(|name| !name.is_empty()).unwrap_or(bytes)
    }
}

/// An id that has no token stays empty, and is never allowed.
fn special(name: &[u8]) -> Vec<u8> {
    if name.is_empty() { Vec::new() } else { [&[TokTrie::SPECIAL_TOKEN_MARKER], name].concat() }
}
