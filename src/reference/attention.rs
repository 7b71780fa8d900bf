//! Attention of one query head. Prefill and decode are this one function of the keys' absolute positions.

use std::ops::Range;

use super::{dot, sum};
use crate::numerics::math::{attention_weight, power_of_two, sink_weight, soft_cap};
use crate::numerics::{CANONICAL_NAN, Numerics, Operand, Order, TILE, canonical};

/// How one query head's dots become scores, which are in base 2.
#[derive(Clone, Copy, Debug)]
pub struct Scoring {
    /// The usual scale times log2(e).
    pub scale: f32,
    /// The soft cap times log2(e).
    pub cap: Option<f32>,
    /// The head's sink, as the model has it.
    pub sink: Option<f32>,
}

impl Scoring {
    /// With no cap and no sink.
    pub fn new(scale: f32) -> Self {
        Self { scale, cap: None, sink: None }
    }

    fn score(self, dot: f32) -> f32 {
        self.cap.map_or(dot * self.scale, |cap| soft_cap(dot * self.scale, cap))
    }
}

/// A softmax over some of the keys, scaled by 2^-max and not yet divided by its total.
pub(super) struct Partial {
    /// An integer no less than any score so far. Being an integer, it makes every rescaling exact.
    pub max: f32,
    pub total: f32,
    pub output: Vec<f32>,
}

impl Partial {
    fn empty(head_dim: usize) -> Self {
        Self { max: f32::MIN, total: 0.0, output: vec![0.0; head_dim] }
    }

    /// Adds the keys of `later`, which follow this one's.
    fn merge(&mut self, later: &Self) {
        let max = self.max.max(later.max);
        let (own_scale, later_scale) = (power_of_two(self.max - max), power_of_two(later.max - max));
        self.max = max;
        self.total = self.total.mul_add(own_scale, later.total * later_scale);
        for (own, later) in self.output.iter_mut().zip(&later.output) {
            *own = own.mul_add(own_scale, later * later_scale);
        }
    }
}

/// The output of one query head over the positions `visible`, where `cached(position)` is a key and its value.
///
/// All three hold operands. A key or value that isn't finite makes the whole output NaN.
pub fn attend<'a>(
    query: &[f32],
    cached: impl Fn(usize) -> (&'a [f32], &'a [f32]),
    visible: Range<usize>,
    scoring: Scoring,
    (numerics, operand, order): (Numerics, Operand, Order),
) -> Vec<f32> {
    if visible.clone().map(&cached).any(|(key, value)| key.iter().chain(value).any(|x| !x.is_finite())) {
        return vec![CANONICAL_NAN; query.len()];
    }
    let dot = |x: &[f32], w: &[f32]| dot(x, w, numerics, numerics.order());

    // A masked position has the value 0.
    let tile = |start: usize, max_so_far: f32| {
        let slots: Vec<_> = (start..start + TILE).map(|at| visible.contains(&at).then(|| cached(at))).collect();
        let dots = slots.iter().map(|slot| slot.map(|(key, _)| dot(query, key)));
        let (max, weights) = weigh(dots, max_so_far, scoring, operand);
        let column = |i: usize| slots.iter().map(|slot| slot.map_or(0.0, |(_, value)| value[i])).collect::<Vec<_>>();
        Partial { max, total: sum(&weights), output: (0..query.len()).map(|i| dot(&weights, &column(i))).collect() }
    };

    // Adding 0 turns -0 into +0, so a kernel may also run tiles and spans that are wholly masked.
    softmax(visible.clone(), query.len(), scoring, order, tile).iter().map(|y| canonical(y + 0.0)).collect()
}

/// A tile's new maximum, and its weights. A masked position has no dot, the score -inf, and so the weight +0.
pub(super) fn weigh(
    dots: impl Iterator<Item = Option<f32>>,
    max_so_far: f32,
    scoring: Scoring,
    operand: Operand,
) -> (f32, Vec<f32>) {
    let scores: Vec<f32> = dots.map(|dot| dot.map_or(f32::NEG_INFINITY, |dot| scoring.score(dot))).collect();
    let max = scores.iter().fold(max_so_far, |max, score| max.max(score.ceil()));
    (max, scores.iter().map(|score| attention_weight(score - max, operand)).collect())
}

/// Merges `tile(start, max_so_far)` of each tile into its span and the spans into one, and divides by the total.
pub(super) fn softmax(
    visible: Range<usize>,
    width: usize,
    scoring: Scoring,
    order: Order,
    tile: impl Fn(usize, f32) -> Partial,
) -> Vec<f32> {
    let mut all = Partial::empty(width);
    for positions in aligned_pieces(visible, order.span) {
        let mut span = Partial::empty(width);
        for positions in aligned_pieces(positions, TILE) {
            span.merge(&tile(positions.start / TILE * TILE, span.max));
        }
        all.merge(&span);
    }
    let total = scoring.sink.map_or(all.total, |sink| all.total + sink_weight(sink, all.max));
    all.output.iter().map(|x| x / total).collect()
}

/// Cuts a range at the multiples of `size`.
fn aligned_pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    (range.start / size..range.end.div_ceil(size))
        .map(move |i| range.start.max(i * size)..range.end.min((i + 1) * size))
}
