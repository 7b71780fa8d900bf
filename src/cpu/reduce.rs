//! Reductions. Sixteen vectors are the reference's 256 lanes.

use super::Cpu;
use super::isa::vectorize;
use super::memory::{Purpose, prefetch};
use super::simd::*;
use crate::numerics::{CANONICAL_NAN, CHUNK, LANES, canonical};
use crate::ops::{Reduction, Tensor};
use crate::reference::{self, tree};

/// A long row is shared out in pieces of this size. A power of two of chunks is a whole subtree of the sum.
const PIECE: usize = 64 * CHUNK;

/// Sums a row in the reference's order, with `accumulate(lanes, values)` as the step of each lane. That step must
/// leave a lane unchanged by `padding`.
#[inline(always)]
pub(super) fn sum_with<S: Simd>(
    simd: S,
    x: &[f32],
    padding: f32,
    accumulate: impl Fn(f32x16<S>, f32x16<S>) -> f32x16<S>,
) -> f32 {
    // The sums of whole subtrees, largest first: one for each set bit in the count of chunks so far.
    let (mut subtrees, mut depth) = ([0.0; 64], 0);
    for (index, chunk) in x.chunks(CHUNK).enumerate() {
        let mut lanes = [splat(simd, 0.0); LANES / WIDTH];
        let (rounds, rest) = chunk.as_chunks::<LANES>();
        for round in rounds {
            for (lanes, values) in lanes.iter_mut().zip(round.as_chunks().0) {
                // The hardware's own prefetching stops at the end of each small page.
                prefetch(values.as_ptr().wrapping_add(1024), Purpose::Soon);
                *lanes = accumulate(*lanes, f32x16::load_array_ref(simd, values));
            }
        }
        for (vector, lanes) in lanes.iter_mut().enumerate() {
            if vector * WIDTH < rest.len() {
                *lanes = accumulate(*lanes, load(simd, rest, vector * WIDTH, padding));
            }
        }
        let mut sum = fold(halve(
            &lanes,
            #[inline(always)]
            |a, b| a + b,
        ));
        for _ in 0..index.trailing_ones() {
            depth -= 1;
            sum += subtrees[depth];
        }
        subtrees[depth] = sum;
        depth += 1;
    }
    subtrees[..depth].iter().rev().fold(0.0, |right, left| left + right)
}

#[inline(always)]
pub(super) fn sum<S: Simd>(simd: S, x: &[f32]) -> f32 {
    sum_with(
        simd,
        x,
        0.0,
        #[inline(always)]
        |lanes, x| lanes + x,
    )
}

/// [`reference::max`].
#[inline(always)]
pub(super) fn max<S: Simd>(simd: S, x: &[f32]) -> f32 {
    let mut largest = [splat(simd, f32::NEG_INFINITY); 2];
    let mut ordered = mask32x16::splat(simd, true);
    for start in (0..x.len()).step_by(WIDTH) {
        let values = load(simd, x, start, f32::NEG_INFINITY);
        ordered &= values.simd_eq(values);
        largest = [largest[1], largest[0].max(values)];
    }
    if ordered.all_true() { largest[0].max(largest[1]).reduce_max() + 0.0 } else { CANONICAL_NAN }
}

/// The first index of a row's maximum, which [`max`] gave.
#[inline(always)]
pub(super) fn position<S: Simd>(simd: S, x: &[f32], max: f32) -> usize {
    for start in (0..x.len()).step_by(WIDTH) {
        let values = load(simd, x, start, f32::NEG_INFINITY);
        if let Some(index) = set_lanes(values.simd_eq(max) | !values.simd_eq(values), start).next() {
            return index;
        }
    }
    unreachable!("a row holds its maximum")
}

impl Cpu {
    pub(super) fn reduce_rows(&mut self, x: &Tensor, reduction: Reduction, out: &mut Tensor) {
        let (vectors, cols) = (self.vectors, x.shape.cols);
        let pieces = cols.div_ceil(PIECE).max(1);
        let partials = self.team.map(x.shape.rows * pieces, cols.min(PIECE), |task| {
            let piece = x.row(task / pieces).chunks(PIECE).nth(task % pieces).unwrap_or_default();
            vectorize!(vectors, simd => if reduction == Reduction::Max { max(simd, piece) } else { sum(simd, piece) })
        });
        for (out, partials) in out.host_mut().iter_mut().zip(partials.chunks(pieces)) {
            *out = canonical(match reduction {
                Reduction::Sum => tree(partials),
                Reduction::Mean => tree(partials) / cols as f32,
                Reduction::Max => reference::max(partials),
            });
        }
    }

    pub(super) fn argmax_rows(&mut self, x: &Tensor) -> Vec<usize> {
        let vectors = self.vectors;
        self.team.map(
            x.shape.rows,
            x.shape.cols,
            |row| vectorize!(vectors, simd => position(simd, x.row(row), max(simd, x.row(row)))),
        )
    }
}
