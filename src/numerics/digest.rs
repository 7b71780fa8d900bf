//! Digests of logits, by which runs are compared.

use std::fmt;

const _: () = assert!(cfg!(target_endian = "little"), "digests and checkpoints are read as little-endian");

/// A BLAKE3 hash. It prints as 64 hexadecimal digits; a precision, as in `{:.16}`, shortens it.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    /// The digest of one step: the hash of its little-endian f32 logits.
    pub fn of_logits(logits: &[f32]) -> Self {
        Self(blake3::hash(bytemuck::cast_slice(logits)).into())
    }

    /// The start of a run's chain: the hash of the prompt's ids as little-endian u32s.
    pub fn of_prompt(token_ids: &[u32]) -> Self {
        Self(blake3::hash(bytemuck::cast_slice(token_ids)).into())
    }

    /// The chain one step later: the hash of this digest, the step's digest and the token that followed.
    #[must_use]
    pub fn chain(self, step: Self, token: u32) -> Self {
        Self(blake3::Hasher::new().update(&self.0).update(&step.0).update(&token.to_le_bytes()).finalize().into())
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&blake3::Hash::from(self.0).to_hex())
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
