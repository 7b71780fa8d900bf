//! Attention of one query head in `int8`. It has the tiles and spans of the other profiles, with integer products.

use std::ops::Range;

use super::attention::{Partial, Scoring, softmax, weigh};
use super::sum;
use crate::numerics::integer::{BLOCK, quantise, rotate, unrotate};
use crate::numerics::math::{ROUNDER, weight_scales};
use crate::numerics::{CANONICAL_NAN, Operand, Order, TILE, canonical};

/// A query, key or value: padded, rotated, and rounded to integers with one scale.
#[derive(Clone, Debug, PartialEq)]
pub struct IntegerHead {
    integers: Vec<i8>,
    scale: f32,
}

impl IntegerHead {
    /// `head` has been through any norm and RoPE.
    pub fn new(head: &[f32]) -> Self {
        let mut padded = head.to_vec();
        padded.resize(head.len().next_multiple_of(BLOCK), 0.0);
        rotate(&mut padded);
        let mut integers = vec![0; padded.len()];
        Self { scale: quantise(&padded, &mut integers), integers }
    }

    fn dot(&self, other: &Self) -> i32 {
        self.integers.iter().zip(&other.integers).map(|(&a, &b)| i32::from(a) * i32::from(b)).sum()
    }
}

/// [`attend`](super::attend) in `int8`.
pub fn attend_integers<'a>(
    query: &[f32],
    cached: impl Fn(usize) -> (&'a IntegerHead, &'a IntegerHead),
    visible: Range<usize>,
    scoring: Scoring,
    order: Order,
) -> Vec<f32> {
    if visible.clone().map(&cached).any(|(key, value)| key.scale.is_nan() || value.scale.is_nan()) {
        return vec![CANONICAL_NAN; query.len()];
    }
    let (head_dim, query) = (query.len(), IntegerHead::new(query));
    let (width, scoring) = (query.integers.len(), Scoring { scale: query.scale * scoring.scale, ..scoring });

    let tile = |start: usize, max_so_far: f32| {
        let slots: Vec<_> = (start..start + TILE).map(|at| visible.contains(&at).then(|| cached(at))).collect();
        let dots = slots.iter().map(|slot| slot.map(|(key, _)| query.dot(key) as f32 * key.scale));
        let (max, weights) = weigh(dots, max_so_far, scoring, Operand::Int8);

        // A value's scale moves into its weight, and the tile's weights then share one scale of their own.
        let seen = weights.iter().zip(&slots).filter_map(|(weight, slot)| slot.map(|(_, v)| (weight * v.scale, v)));
        let (scale, inverse) = weight_scales(seen.clone().fold(0.0, |largest, (weight, _)| weight.max(largest)));
        let mut sums = vec![0; width];
        for (weight, value) in seen {
            let weight = (weight.mul_add(inverse, ROUNDER) - ROUNDER) as i32;
            sums.iter_mut().zip(&value.integers).for_each(|(sum, &integer)| *sum += weight * i32::from(integer));
        }
        Partial { max, total: sum(&weights), output: sums.into_iter().map(|sum| sum as f32 * scale).collect() }
    };

    let mut output = softmax(visible.clone(), width, scoring, order, tile);
    unrotate(&mut output);
    output[..head_dim].iter().map(|y| canonical(y + 0.0)).collect()
}
