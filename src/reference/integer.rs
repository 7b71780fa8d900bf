//! The dot product of the `int8` profile: exact sums of integers, scaled and added in order.

use crate::numerics::integer::{BLOCK, Grouping, Quantised, unrotate};
use crate::numerics::{Order, SEGMENT, canonical};
use crate::ops::{Coding, Decoded, SUB_BLOCK, WeightsSource};

/// One row of quantised weights.
pub(super) struct IntegerRow {
    coding: Coding,
    segments: Vec<Decoded>,
    cols: usize,
}

impl IntegerRow {
    pub fn new(source: &WeightsSource, row: usize) -> Self {
        let cols = source.group_shape().cols;
        let mut segments = vec![Decoded::default(); cols.div_ceil(SEGMENT)];
        segments.iter_mut().enumerate().for_each(|(segment, out)| source.decode(row, segment, out));
        Self { coding: source.coding(row), segments, cols }
    }

    /// The weights as floats, which is what an embedding looks up.
    pub fn values(&self, grouping: Grouping) -> Vec<f32> {
        let mut values = vec![0.0; self.cols.next_multiple_of(BLOCK)];
        self.segments
            .iter()
            .zip(values.chunks_mut(SEGMENT))
            .for_each(|(segment, out)| segment.values(self.coding, out));
        if grouping == Grouping::Rotated {
            unrotate(&mut values);
        }
        values.truncate(self.cols);
        values
    }

    /// One chain from +0, with a term for each group of `x`. Only the audit's control cuts it into several.
    pub fn dot(&self, x: &Quantised, grouping: Grouping, order: Order) -> f32 {
        let (len, cut) = (x.integers.len(), order.integer_segment());
        let width = grouping.width().min(cut);
        let chain = |start: usize| {
            (start..len.min(start + cut)).step_by(width).fold(0.0, |total, first| {
                let term = self.term(&x.integers[first..len.min(first + width)], first);
                term.mul_add(x.scales[first / grouping.width()], total)
            })
        };
        canonical((0..len).step_by(cut).fold(0.0, |total, start| total + chain(start)))
    }

    /// The dot of some integers and the weights from `first` on, which all have one scale.
    fn term(&self, x: &[i8], first: usize) -> f32 {
        let (weights, first) = (&self.segments[first / SEGMENT], first % SEGMENT);
        let (mut products, mut offsets) = (0, 0);
        for (index, &x) in (first..).zip(x) {
            let (x, q) = (i32::from(x), i32::from(self.coding.integer(weights.codes[index])));
            products += x * i32::from(weights.sub_scales[index / SUB_BLOCK]) * q;
            offsets += x * i32::from(weights.sub_offsets[index / SUB_BLOCK]);
        }
        let of_block = |scales: [u16; _]| self.coding.scale_type.value(scales[first / BLOCK]);
        let term = products as f32 * of_block(weights.scales);
        if self.coding.has_offsets { (offsets as f32).mul_add(of_block(weights.offset_scales), term) } else { term }
    }
}
