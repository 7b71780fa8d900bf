//! SwiGLU and GELU on their own. A model has them in a matmul's epilogue.

use super::Cpu;
use super::isa::vectorize;
use super::simd::*;
use crate::ops::Tensor;

impl Cpu {
    pub(super) fn activate_rows(&mut self, x: &Tensor, up: Option<&Tensor>, out: &mut Tensor) {
        let (vectors, cols, out) = (self.vectors, x.shape.cols, self.sink(out));
        self.team.for_rows(x.shape.rows, cols, |rows| {
            vectorize!(vectors, simd => for row in rows {
                let (x, up) = (x.row(row), up.map(|up| up.row(row)));
                // SAFETY: only this task has the row.
                unsafe {
                    out.store_row(row, 0..cols, #[inline(always)] |col| match up {
                        Some(up) => silu(load(simd, x, col, 0.0)) * load(simd, up, col, 0.0),
                        None => gelu(load(simd, x, col, 0.0)),
                    });
                }
            });
        });
    }
}
