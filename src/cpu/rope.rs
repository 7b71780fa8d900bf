//! Rotary position embedding.

use super::Cpu;
use super::isa::vectorize;
use super::memory::with_scratch;
use super::simd::*;
use crate::ops::Tensor;

/// [`reference::rope`](crate::reference::rope) in place, except that a NaN keeps any payload.
#[inline(always)]
pub(super) fn rotate<S: Simd>(simd: S, head: &mut [f32], rotation: &[f32]) {
    let half = head.len() / 2;
    let ((low, high), (cos, sin)) = (head.split_at_mut(half), rotation.split_at(half));
    for i in (0..half).step_by(WIDTH) {
        let (x, y) = (load(simd, low, i, 0.0), load(simd, high, i, 0.0));
        let (cos, sin) = (load(simd, cos, i, 0.0), load(simd, sin, i, 0.0));
        store(x.mul_add_precise(cos, -(y * sin)), low, i);
        store(y.mul_add_precise(cos, x * sin), high, i);
    }
}

impl Cpu {
    pub(super) fn rotate_rows(&mut self, x: &Tensor, rotation: &Tensor, out: &mut Tensor) {
        let (vectors, cols, out) = (self.vectors, x.shape.cols, self.sink(out));
        self.team.for_rows(x.shape.rows, cols, |rows| {
            with_scratch([cols], |[heads]| {
                vectorize!(vectors, simd => for row in rows {
                    heads.copy_from_slice(x.row(row));
                    for head in heads.chunks_exact_mut(rotation.shape.cols) {
                        rotate(simd, head, rotation.row(row));
                    }
                    // SAFETY: only this task has the row.
                    unsafe { out.store_row(row, 0..cols, #[inline(always)] |col| load(simd, heads, col, 0.0)) };
                });
            });
        });
    }
}
