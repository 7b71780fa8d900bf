//! Softmax and log-softmax.

use super::Cpu;
use super::isa::vectorize;
use super::reduce::{max, sum_with};
use super::simd::*;
use crate::numerics::math::log;
use crate::ops::{Softmax, Tensor};

/// The sum of e^(x - max).
#[inline(always)]
pub(super) fn total<S: Simd>(simd: S, x: &[f32], max: f32) -> f32 {
    sum_with(
        simd,
        x,
        f32::NEG_INFINITY,
        #[inline(always)]
        |lanes, x| lanes + exp(x - max),
    )
}

impl Cpu {
    pub(super) fn softmax_rows(&mut self, x: &Tensor, form: Softmax, out: &mut Tensor) {
        let (vectors, cols, out) = (self.vectors, x.shape.cols, self.sink(out));
        self.team.for_rows(x.shape.rows, cols, |rows| {
            vectorize!(vectors, simd => for row in rows {
                let x = x.row(row);
                let max = max(simd, x);
                let total = total(simd, x, max);
                let log_total = log(total);
                // SAFETY: only this task has the row.
                unsafe {
                    out.store_row(row, 0..cols, #[inline(always)] |col| {
                        let shifted = load(simd, x, col, max) - max;
                        if form == Softmax::Log { shifted - log_total } else { exp(shifted) / total }
                    });
                }
            });
        });
    }
}
