//! Rotating and quantising one segment: the vector forms of [`numerics::integer`](crate::numerics::integer).

use fearless_simd::{f32x8, u8x64, u16x32, u32x8};

use crate::cpu::simd::*;
use crate::numerics::SEGMENT;
use crate::numerics::integer::{BLOCK, Grouping, rotation_factor, round_up, scale_of};
use crate::numerics::math::ROUNDER;

const VECTORS: usize = SEGMENT / WIDTH;
pub(super) const BLOCKS: usize = SEGMENT / BLOCK;

/// For each length of a segment.
static FACTORS: [[f32; SEGMENT]; BLOCKS] = {
    let (mut factors, mut at) = ([[0.0; SEGMENT]; BLOCKS], 0);
    while at < BLOCKS * SEGMENT {
        let (index, len) = (at % SEGMENT, (at / SEGMENT + 1) * BLOCK);
        if index < len {
            factors[at / SEGMENT][index] = rotation_factor(index, len);
        }
        at += 1;
    }
    factors
};

/// The first `len` of `values` as signed bytes, followed by zeros, and the scale of each 32. Those of one
/// group are equal.
#[cfg_attr(optimised, inline(always))]
pub(super) fn quantise<S: Simd>(
    simd: S,
    values: &[f32; SEGMENT],
    len: usize,
    grouping: Grouping,
    are_weights: bool,
) -> ([u32x16<S>; 4], [f32; BLOCKS]) {
    let mut all = [splat(simd, 0.0); VECTORS];
    let (vectors, values) = (&mut all[..len / WIDTH], values.as_chunks::<WIDTH>().0);
    if grouping == Grouping::Rotated {
        for ((x, values), factors) in vectors.iter_mut().zip(values).zip(FACTORS[len / BLOCK - 1].as_chunks().0) {
            *x = butterflies_within(f32x16::load_array_ref(simd, values) * f32x16::load_array_ref(simd, factors));
        }
        butterflies_across::<S, 1>(vectors);
        butterflies_across::<S, 2>(vectors);
        butterflies_across::<S, 4>(vectors);
        butterflies_across::<S, 8>(vectors);
    } else {
        for (x, values) in vectors.iter_mut().zip(values) {
            *x = f32x16::load_array_ref(simd, values);
        }
    }

    // As unsigned integers, magnitudes keep their order, and NaN lies above them all.
    let mut blocks = [u32x8::splat(simd, 0); BLOCKS];
    for (block, [a, b]) in blocks.iter_mut().zip(all.as_chunks::<2>().0) {
        let (low, high) = a.abs().to_words().max(b.abs().to_words()).split();
        *block = low.max(high);
    }
    for count in [4, 2, 1] {
        for index in 0..count {
            let (a, b) = (blocks[2 * index], blocks[2 * index + 1]);
            blocks[index] = a.unzip_low(b).max(a.unzip_high(b));
        }
    }
    let largest = if grouping == Grouping::By32 { blocks[0] } else { u32x8::splat(simd, blocks[0].reduce_max()) };

    let (mut scales, mut inverses, mut kept) = ([0.0; BLOCKS], [0.0; BLOCKS], [0; BLOCKS]);
    for (block, largest) in largest.to_array().into_iter().enumerate() {
        let scale = if are_weights { round_up(scale_of(largest)) } else { scale_of(largest) };
        (scales[block], inverses[block], kept[block]) = (scale, 1.0 / scale, if scale > 0.0 { u32::MAX } else { 0 });
    }
    // This leaves each value's integer in the low byte of its word.
    for (index, x) in all.iter_mut().enumerate() {
        *x = f32x16::from_words((*x * inverses[index / 2] + ROUNDER).to_words() & kept[index / 2]);
    }
    let mut bytes = [u32x16::splat(simd, 0); 4];
    for (bytes, [a, b, c, d]) in bytes.iter_mut().zip(all.as_chunks::<4>().0) {
        let first = a.bitcast::<u16x32<S>>().unzip_low(b.bitcast::<u16x32<S>>());
        let second = c.bitcast::<u16x32<S>>().unzip_low(d.bitcast::<u16x32<S>>());
        *bytes = first.bitcast::<u8x64<S>>().unzip_low(second.bitcast::<u8x64<S>>()).bitcast();
    }
    (bytes, scales)
}

/// [`integer::rotate`](crate::numerics::integer::rotate).
#[cfg_attr(optimised, inline(always))]
pub(in crate::cpu) fn rotate<S: Simd>(simd: S, row: &mut [f32]) {
    for segment in row.chunks_mut(SEGMENT) {
        multiply_by_factors(simd, segment);
        butterflies(simd, segment);
    }
}

/// [`integer::unrotate`](crate::numerics::integer::unrotate).
#[cfg_attr(optimised, inline(always))]
pub(in crate::cpu) fn unrotate<S: Simd>(simd: S, row: &mut [f32]) {
    for segment in row.chunks_mut(SEGMENT) {
        butterflies(simd, segment);
        multiply_by_factors(simd, segment);
    }
}

#[cfg_attr(optimised, inline(always))]
fn multiply_by_factors<S: Simd>(simd: S, segment: &mut [f32]) {
    let factors = FACTORS[segment.len() / BLOCK - 1].as_chunks().0;
    for (x, factors) in segment.as_chunks_mut().0.iter_mut().zip(factors) {
        (f32x16::load_array_ref(simd, x) * f32x16::load_array_ref(simd, factors)).store_array(x);
    }
}

/// In place, which suits a segment as short as a head.
#[cfg_attr(optimised, inline(always))]
fn butterflies<S: Simd>(simd: S, segment: &mut [f32]) {
    let vectors = segment.as_chunks_mut::<WIDTH>().0;
    let (fours, rest) = vectors.as_chunks_mut::<4>();
    for four in fours {
        let mut x = [splat(simd, 0.0); 4];
        for index in 0..4 {
            x[index] = butterflies_within(f32x16::load_array_ref(simd, &four[index]));
        }
        let [a, b, c, d] = [x[0] + x[1], x[0] - x[1], x[2] + x[3], x[2] - x[3]];
        *four = [(a + c).to_array(), (b + d).to_array(), (a - c).to_array(), (b - d).to_array()];
    }
    if let [first, second] = rest {
        let a = butterflies_within(f32x16::load_array_ref(simd, first));
        let b = butterflies_within(f32x16::load_array_ref(simd, second));
        (*first, *second) = ((a + b).to_array(), (a - b).to_array());
    }
    for stride in (2..vectors.len().ilog2()).map(|level| 1 << level) {
        for low in (0..vectors.len() & !(2 * stride - 1)).filter(|index| index & stride == 0) {
            let (a, b) =
                (f32x16::load_array_ref(simd, &vectors[low]), f32x16::load_array_ref(simd, &vectors[low + stride]));
            (a + b).store_array(&mut vectors[low]);
            (a - b).store_array(&mut vectors[low + stride]);
        }
    }
}

/// Strides of 1, 2, 4 and 8.
#[cfg_attr(optimised, inline(always))]
fn butterflies_within<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    let (low, high) = butterflies_in_quarters::<S, 2>(butterflies_in_quarters::<S, 1>(x)).split();
    let (low, high) = (butterflies_of_quarters(low), butterflies_of_quarters(high));
    (low + high).combine(low - high)
}

#[cfg_attr(optimised, inline(always))]
fn butterflies_of_quarters<S: Simd>(x: f32x8<S>) -> f32x8<S> {
    let signs = f32x8::load_array(x.simd, [1.0, 1.0, 1.0, 1.0, -1.0, -1.0, -1.0, -1.0]);
    let (low, high) = x.split();
    x.mul_add_precise(signs, high.combine(low))
}

/// Each lane becomes its partner plus or minus itself.
#[cfg_attr(optimised, inline(always))]
fn butterflies_in_quarters<S: Simd, const STRIDE: usize>(x: f32x16<S>) -> f32x16<S> {
    let (partners, signs) = const {
        let (mut partners, mut signs, mut byte) = ([0; 64], [0.0; WIDTH], 0);
        while byte < 64 {
            partners[byte] = ((byte % 16) ^ (4 * STRIDE)) as u8;
            signs[byte / 4] = if (byte / 4) & STRIDE == 0 { 1.0 } else { -1.0 };
            byte += 1;
        }
        (partners, signs)
    };
    x.mul_add_precise(f32x16::load_array(x.simd, signs), x.swizzle_dyn_within_blocks(partners))
}

#[cfg_attr(optimised, inline(always))]
fn butterflies_across<S: Simd, const STRIDE: usize>(vectors: &mut [f32x16<S>]) {
    for [low, high] in vectors.as_chunks_mut::<STRIDE>().0.as_chunks_mut::<2>().0 {
        for (a, b) in low.iter_mut().zip(high) {
            (*a, *b) = (*a + *b, *a - *b);
        }
    }
}
