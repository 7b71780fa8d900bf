//! The free text that a model may write before its constrained answer.

use llguidance::toktrie::SimpleVob;
use serde::{Deserialize, Serialize};

use super::{Trie, refuse};
use crate::Result;
use crate::text::Tokenizer;

const MAX_MARKER_BYTES: usize = 64;

/// The markers of a model's reasoning.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reasoning {
    /// The model reasons only if its output begins with this text's first token. Without it, the prompt has opened
    /// the reasoning.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start: Option<String>,
    /// The text that ends the reasoning. It may spell out special tokens.
    pub end: String,
}

impl Reasoning {
    /// Checks the markers, and returns the token that opens the reasoning.
    pub(super) fn check(&self, tokenizer: &Tokenizer) -> Result<Option<u32>> {
        if !self.start.iter().chain([&self.end]).all(|marker| (1..=MAX_MARKER_BYTES).contains(&marker.len())) {
            return Err(refuse(format_args!("must have markers of reasoning of 1 to {MAX_MARKER_BYTES} bytes")));
        }
        let Some(start) = &self.start else { return Ok(None) };
        Ok(tokenizer.0.vocabulary.ids(start, false)?.first().copied())
    }
}

/// Looks for the end of the reasoning in a stream of tokens.
#[derive(Clone)]
pub(super) struct EndMarker {
    marker: Vec<u8>,
    /// How many of its bytes the output ends with.
    matched: usize,
    /// The tokens that are allowed at each value of `matched`, once it has occurred.
    masks: Vec<Option<SimpleVob>>,
}

impl EndMarker {
    pub fn new(marker: &str) -> Self {
        Self { marker: marker.into(), matched: 0, masks: vec![None; marker.len()] }
    }

    /// Adds a token's bytes, and returns whether they complete the marker.
    pub fn push(&mut self, bytes: &[u8]) -> bool {
        self.after(bytes).map(|matched| self.matched = matched).is_err()
    }

    /// Every token but those that would end the marker and begin the answer too, which the grammar couldn't check.
    pub fn mask(&mut self, trie: &Trie) -> SimpleVob {
        if let Some(mask) = &self.masks[self.matched] {
            return mask.clone();
        }
        let mut mask = trie.tokens().alloc_token_set();
        for token in 0..trie.end() {
            let overruns = self.after(trie.spelling(token)).is_err_and(|rest| !rest.trim_ascii().is_empty());
            mask.set(token as usize, !overruns);
        }
        self.masks[self.matched].insert(mask).clone()
    }

    /// How much of the marker is matched after `bytes`; or, if they complete it, the bytes that follow it.
    fn after<'a>(&self, bytes: &'a [u8]) -> Result<usize, &'a [u8]> {
        let (marker, mut matched) = (&self.marker, self.matched);
        for (index, &byte) in bytes.iter().enumerate() {
            let continues = |&length: &usize| marker[length] == byte && marker[..matched].ends_with(&marker[..length]);
            matched = (0..=matched).rev().find(continues).map_or(0, |length| length + 1);
            if matched == marker.len() {
                return Err(&bytes[index + 1..]);
            }
        }
        Ok(matched)
    }
}
