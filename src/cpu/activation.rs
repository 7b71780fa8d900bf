//! Activations: in a matmul's epilogue, where a model has them, and on their own.

use super::Cpu;
use super::isa::vectorize;
use super::simd::*;
use crate::numerics::math::{SWIGLU_ALPHA, SWIGLU_LIMIT};
use crate::ops::{Epilogue, Tensor};

/// [`reference::glu`](crate::reference::glu).
#[inline(always)]
pub(super) fn glu<S: Simd>(epilogue: Epilogue, x: f32x16<S>, up: f32x16<S>) -> f32x16<S> {
    match epilogue {
        Epilogue::GeGlu => gelu(x) * up,
        Epilogue::ClampedSwiGlu => {
            // Comparisons keep a NaN, which `min` and `max` don't on every instruction set.
            let limit = splat(x.simd, SWIGLU_LIMIT);
            let x = x.simd_gt(limit).select(limit, x);
            let up = up.simd_gt(limit).select(limit, up.simd_lt(-limit).select(-limit, up));
            gate(x, x * -SWIGLU_ALPHA) * (up + 1.0)
        }
        _ => silu(x) * up,
    }
}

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
