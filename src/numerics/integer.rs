//! Rotating and quantising: how the `int8` profile turns rows of floats into integers.
//!
//! A row is padded with zeros to a multiple of [`BLOCK`], and cut into segments of [`SEGMENT`]; the last may be shorter.

use super::math::ROUNDER;
use super::{CANONICAL_NAN, SEGMENT, canonical};

/// The fewest values that share a scale.
pub const BLOCK: usize = 32;
/// 1 / 127.
pub(crate) const STEP: f32 = 0.007_874_016;
/// 2^-100. A group whose values are all smaller is zero, so that the inverse of a scale is always finite.
pub(crate) const SMALLEST: f32 = f32::from_bits((127 - 100) << 23);

/// Which values of a matmul's input share a scale, and whether they are rotated first. The weights decide it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Grouping {
    /// Each segment is rotated, and has one scale. For weights that were floats.
    Rotated,
    /// Each segment has one scale. For a GGUF's K-quants.
    By256,
    /// Each 32 values have one scale. For a GGUF's other types.
    By32,
}

impl Grouping {
    /// Every grouping.
    pub const ALL: [Self; 3] = [Self::Rotated, Self::By256, Self::By32];

    /// Values in a whole group.
    #[inline]
    pub fn width(self) -> usize {
        if self == Self::By32 { BLOCK } else { SEGMENT }
    }
}

/// What element `index` of a segment of `len` is multiplied by when it is rotated.
///
/// The size makes the transform orthogonal. The sign follows a bent function, whose own transform is flat, so that a
/// mean is spread out like everything else.
#[inline]
pub(crate) const fn rotation_factor(index: usize, len: usize) -> f32 {
    // The blocks are the powers of two that add up to `len`. The highest bit in which `index` differs names its own.
    let size: f32 = match (index ^ len).ilog2() {
        8 => 0.0625,
        7 => 0.088_388_346,
        6 => 0.125,
        _ => 0.176_776_69,
    };
    if (index & (index >> 1) & 0x55).count_ones() % 2 == 1 { -size } else { size }
}

/// The Walsh-Hadamard transform, unscaled, of each block of a segment.
#[inline]
pub fn butterflies(segment: &mut [f32]) {
    for stride in (0..segment.len().max(1).ilog2()).map(|level| 1 << level) {
        for pair in segment.chunks_exact_mut(2 * stride) {
            let (low, high) = pair.split_at_mut(stride);
            low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
    }
}

fn multiply_by_factors(segment: &mut [f32]) {
    let len = segment.len();
    segment.iter_mut().enumerate().for_each(|(index, x)| *x *= rotation_factor(index, len));
}

/// Rotates each segment of a padded row. This spreads outliers over their neighbours, and keeps dot products.
pub fn rotate(row: &mut [f32]) {
    for segment in row.chunks_mut(SEGMENT) {
        multiply_by_factors(segment);
        butterflies(segment);
    }
}

/// The inverse of [`rotate`], up to rounding.
pub fn unrotate(row: &mut [f32]) {
    for segment in row.chunks_mut(SEGMENT) {
        butterflies(segment);
        multiply_by_factors(segment);
    }
}

/// The scale of a group whose largest magnitude has these bits: 0 for a group of zeros, and NaN unless all are finite.
#[inline(always)]
pub(crate) fn scale_of(largest: u32) -> f32 {
    match f32::from_bits(largest) {
        largest if !largest.is_finite() => CANONICAL_NAN,
        largest if largest < SMALLEST => 0.0,
        largest => largest * STEP,
    }
}

/// The least bf16 that is no smaller than a scale. That is the form in which weights keep theirs.
#[inline]
pub(crate) fn round_up(scale: f32) -> f32 {
    f32::from_bits((scale.to_bits() + 0xffff) & 0xffff_0000)
}

/// Rounds a group to integers from -127 to 127, and returns their scale.
pub fn quantise(group: &[f32], integers: &mut [i8]) -> f32 {
    quantise_with(group, integers, |scale| scale)
}

/// The same for a group of weights.
pub fn quantise_weights(group: &[f32], integers: &mut [i8]) -> f32 {
    quantise_with(group, integers, round_up)
}

#[inline]
fn quantise_with(group: &[f32], integers: &mut [i8], keep: fn(f32) -> f32) -> f32 {
    // As integers, the bits of magnitudes rank infinity and NaN above every finite number.
    let scale = keep(scale_of(group.iter().map(|x| x.abs().to_bits()).max().unwrap_or(0)));
    let inverse = 1.0 / scale;
    for (integer, x) in integers.iter_mut().zip(group) {
        *integer = if scale > 0.0 { (x * inverse + ROUNDER).to_bits() as i8 } else { 0 };
    }
    scale
}

/// One row of a matmul's input.
#[derive(Clone, Debug, PartialEq)]
pub struct Quantised {
    /// One for each value of the padded row.
    pub integers: Vec<i8>,
    /// One for each group.
    pub scales: Vec<f32>,
}

impl Quantised {
    /// Pads `row`, rotates it if the grouping says so, and quantises each group.
    pub fn new(row: &[f32], grouping: Grouping) -> Self {
        let mut values = row.to_vec();
        values.resize(row.len().next_multiple_of(BLOCK), 0.0);
        if grouping == Grouping::Rotated {
            rotate(&mut values);
        }
        let mut integers = vec![0; values.len()];
        let groups = values.chunks(grouping.width()).zip(integers.chunks_mut(grouping.width()));
        let scales = groups.map(|(group, integers)| quantise(group, integers)).collect();
        Self { integers, scales }
    }

    /// The `cols` values that it stands for.
    pub fn restore(&self, grouping: Grouping, cols: usize) -> Vec<f32> {
        let value = |(index, &integer)| f32::from(integer) * self.scales[index / grouping.width()];
        let mut values: Vec<f32> = self.integers.iter().enumerate().map(value).collect();
        if grouping == Grouping::Rotated {
            unrotate(&mut values);
        }
        values.into_iter().take(cols).map(canonical).collect()
    }
}
