//! Reductions of a row to one number.

use super::sample::rank;
use crate::numerics::{CHUNK, LANES, canonical};

/// The sum of a row.
pub fn sum(x: &[f32]) -> f32 {
    reduce(x, |lane, x| lane + x)
}

/// The sum of a row's squares, each added with one rounding.
pub fn sum_of_squares(x: &[f32]) -> f32 {
    reduce(x, |lane, x| x.mul_add(x, lane))
}

/// The sum divided by the length.
pub fn mean(x: &[f32]) -> f32 {
    canonical(sum(x) / x.len() as f32)
}

/// The largest element: NaN if there is one, +0 for either zero, and -inf for an empty row.
pub fn max(x: &[f32]) -> f32 {
    argmax(x).map_or(f32::NEG_INFINITY, |index| canonical(x[index] + 0.0))
}

/// The index of the first NaN, or else of the first largest element.
pub fn argmax(x: &[f32]) -> Option<usize> {
    (0..x.len()).min_by_key(|&index| rank(x[index], index))
}

/// Element i of a chunk goes to lane i mod 256, the lanes fold by halving, and the chunks combine in a tree.
fn reduce(x: &[f32], accumulate: impl Fn(f32, f32) -> f32) -> f32 {
    let chunk_sum = |chunk: &[f32]| {
        let mut lanes = [0.0; LANES];
        for (index, &x) in chunk.iter().enumerate() {
            lanes[index % LANES] = accumulate(lanes[index % LANES], x);
        }
        for half in (0..LANES.ilog2()).rev().map(|level| 1 << level) {
            for lane in 0..half {
                lanes[lane] += lanes[lane + half];
            }
        }
        lanes[0]
    };
    canonical(tree(&x.chunks(CHUNK).map(chunk_sum).collect::<Vec<_>>()))
}

/// Adds adjacent pairs until one number is left; an odd one out moves up unchanged.
pub(crate) fn tree(sums: &[f32]) -> f32 {
    match sums {
        [] => 0.0,
        [sum] => *sum,
        _ => {
            let (left, right) = sums.split_at(sums.len().next_power_of_two() / 2);
            tree(left) + tree(right)
        }
    }
}
