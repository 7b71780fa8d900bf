//! The sampler's noise: a pure function of the request, the output position and the token.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::SeedableRng;

use super::math::{log, log_near_one};

/// The ChaCha8 key of one sample of one prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NoiseKey(pub(crate) [u8; 32]);

impl NoiseKey {
    /// BLAKE3 of the seed and the sample index as little-endian u64s, then the prompt's ids as little-endian u32s.
    pub fn new(seed: u64, sample: u64, prompt: &[u32]) -> Self {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&seed.to_le_bytes()).update(&sample.to_le_bytes()).update(bytemuck::cast_slice(prompt));
        Self(hasher.finalize().into())
    }

    /// The stream of one output position. Its word `i` belongs to token `i`.
    pub(crate) fn words(self, position: u64) -> ChaCha8Rng {
        let mut words = ChaCha8Rng::from_seed(self.0);
        words.set_stream(position);
        words
    }
}

/// A standard Gumbel variate, -ln(-ln(1 - v)), from the uniform v = (word + 1/2) / 2^32.
///
/// Small words win. They convert to f32 exactly, and the logarithm takes v itself, so none of their bits is lost.
#[inline]
pub fn gumbel(word: u32) -> f32 {
    const BELOW_ONE: f32 = 1.0 - f32::EPSILON / 2.0;
    let v = ((word as f32 + 0.5) / 4_294_967_296.0).min(BELOW_ONE);
    let log_u = if v < 0.25 { log_near_one(-v) } else { log(1.0 - v) };
    -log(-log_u)
}
