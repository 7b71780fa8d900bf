//! The sampler's noise, for any 16 vectors of tokens at once. One ChaCha block is one vector's words.

use super::simd::*;
use crate::numerics::noise::NoiseKey;

/// The words of [`NoiseKey::words`] for each of the vectors numbered `vectors`.
#[inline(always)]
pub(super) fn words<S: Simd>(key: NoiseKey, position: u64, vectors: u32x16<S>) -> [u32x16<S>; WIDTH] {
    let (simd, vectors) = (vectors.simd, vectors.to_array());
    let mut input = [0; WIDTH];
    bytemuck::cast_slice_mut(&mut input[..4]).copy_from_slice(b"expand 32-byte k");
    bytemuck::cast_slice_mut(&mut input[4..12]).copy_from_slice(&key.0);
    input[14..].copy_from_slice(&[position as u32, (position >> 32) as u32]);

    // One register's width at a time, so that the blocks' states stay in registers.
    let (lanes, mut output) = (size_of::<S::u32s>() / 4, [[0; WIDTH]; WIDTH]);
    for first in (0..WIDTH).step_by(lanes) {
        let mut start = [S::u32s::from_slice(simd, &vectors[first..first + lanes]); WIDTH];
        for word in (0..WIDTH).filter(|&word| word != 12) {
            start[word] = S::u32s::splat(simd, input[word]);
        }
        let mixed = rounds::<S>(start);
        for word in 0..WIDTH {
            (mixed[word] + start[word]).store_slice(&mut output[word][first..first + lanes]);
        }
    }
    let mut words = [u32x16::splat(simd, 0); WIDTH];
    for word in 0..WIDTH {
        words[word] = u32x16::load_array_ref(simd, &output[word]);
    }
    transpose(&mut words);
    words
}

#[inline(always)]
fn rounds<S: Simd>(mut x: [S::u32s; WIDTH]) -> [S::u32s; WIDTH] {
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
    x
}
