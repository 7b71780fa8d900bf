//! What a tokenizer does with its vocabulary, whether that comes from tokenizer.json or from a GGUF.

use crate::checkpoint::Checkpoint;
use crate::{Error, Result};

pub(crate) trait Lexicon: Send + Sync {
    /// One more than the highest id.
    fn len(&self) -> u32;

    /// With `framed`, the ids include those that the tokenizer puts around every text, such as a start token.
    fn ids(&self, text: &str, framed: bool) -> Result<Vec<u32>>;

    /// The ids of what a chat template has written.
    fn chat_ids(&self, text: &str) -> Result<Vec<u32>>;

    /// The character at which each of [`ids`](Self::ids) starts.
    fn offsets(&self, text: &str, framed: bool) -> Result<Vec<usize>>;

    /// The bytes of a token, special or not.
    fn token_bytes(&self, id: u32) -> Vec<u8>;

    /// The bytes of a token, or none for a special one.
    fn output_bytes(&self, id: u32) -> Vec<u8>;

    /// [`output_bytes`](Self::output_bytes) at the start of a text, where SentencePiece may drop a space.
    fn opening_bytes(&self, id: u32) -> Vec<u8>;
}

/// The longest text that is tokenized. That takes up to 50 times a text's memory, so a text that no real tokens could
/// fit in the context is refused.
#[derive(Clone, Copy)]
pub(super) struct SizeLimit(usize);

impl SizeLimit {
    const BYTES_PER_POSITION: usize = 64;

    pub fn of(checkpoint: &Checkpoint) -> Self {
        Self((checkpoint.config().context * Self::BYTES_PER_POSITION).clamp(4 << 20, 16 << 20))
    }

    pub fn check(self, text: &str) -> Result<()> {
        match self.0 {
            most if text.len() > most => {
                Err(Error::Request(format!("the prompt has {} bytes; the most is {most}", text.len())))
            }
            _ => Ok(()),
        }
    }
}
