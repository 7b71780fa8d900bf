//! A set of tokens that the sampler may choose from.

/// One bit for each token, 32 to a word and the lowest first. A token past its end is not in it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TokenMask(Vec<u32>);

impl TokenMask {
    /// The tokens whose bits are set.
    pub fn from_words(words: Vec<u32>) -> Self {
        Self(words)
    }

    /// Every token of a vocabulary.
    pub fn all(vocabulary: usize) -> Self {
        Self(vec![u32::MAX; vocabulary.div_ceil(32)])
    }

    /// Whether it has this token.
    pub fn allows(&self, token: u32) -> bool {
        self.word(token as usize / 32) >> (token % 32) & 1 == 1
    }

    /// Whether it has no token.
    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|&word| word == 0)
    }

    /// Adds a token, or takes it out.
    pub fn set(&mut self, token: u32, is_allowed: bool) {
        let index = token as usize / 32;
        self.0.resize(self.0.len().max(index + 1), 0);
        self.0[index] = self.0[index] & !(1 << (token % 32)) | u32::from(is_allowed) << (token % 32);
    }

    /// The bits of 32 tokens.
    #[inline]
    pub fn word(&self, index: usize) -> u32 {
        self.0.get(index).copied().unwrap_or(0)
    }
}
