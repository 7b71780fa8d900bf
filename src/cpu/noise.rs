//! The sampler's noise, for any 16 vectors of tokens at once. One ChaCha block is one vector's words.

use super::simd::*;
use crate::numerics::noise::NoiseKey;

/// The words of [`NoiseKey::words`] for each of the vectors numbered `vectors`.
#[inline(always)]
pub(super) fn words<S: Simd>(key: NoiseKey, position: u64, vectors: u32x16<S>) -> [u32x16<S>; WIDTH] {
    let mut input = [0; WIDTH];
    bytemuck::cast_slice_mut(&mut input[..4]).copy_from_slice(b"expand 32-byte k");
    bytemuck::cast_slice_mut(&mut input[4..12]).copy_from_slice(&key.0);
    input[14..].copy_from_slice(&[position as u32, (position >> 32) as u32]);
    let mut start = [vectors; WIDTH];
    for word in (0..WIDTH).filter(|&word| word != 12) {
        start[word] = u32x16::splat(vectors.simd, input[word]);
    }

    let mut x = start;
    macro_rules! quarter_rounds {
        ($([$a:literal $b:literal $c:literal $d:literal])*) => { $(
            quarter_rounds!($a += $b, $d, 16);
            quarter_rounds!($c += $d, $b, 12);
            quarter_rounds!($a += $b, $d, 8);
            quarter_rounds!($c += $d, $b, 7);
        )* };
        ($sum:literal += $addend:literal, $mixed:literal, $bits:literal) => {
            x[$sum] += x[$addend];
            x[$mixed] ^= x[$sum];
            x[$mixed] = x[$mixed] << $bits | x[$mixed] >> (32 - $bits);
        };
    }
    for _ in 0..4 {
        quarter_rounds!([0 4 8 12] [1 5 9 13] [2 6 10 14] [3 7 11 15]);
        quarter_rounds!([0 5 10 15] [1 6 11 12] [2 7 8 13] [3 4 9 14]);
    }
    for word in 0..WIDTH {
        x[word] += start[word];
    }
    transpose(&mut x);
    x
}
