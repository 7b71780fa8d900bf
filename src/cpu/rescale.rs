//! Norms of branches, factors, gates and soft caps.

use super::Cpu;
use super::isa::vectorize;
use super::memory::with_scratch;
use super::norm::inverse_rms;
use super::simd::*;
use crate::ops::{GateForm, Rescale, Tensor};

impl Cpu {
    pub(super) fn rescale_rows(&mut self, x: Option<&Tensor>, rescale: Rescale, out: &mut Tensor) {
        let (vectors, shape, out) = (self.vectors, out.shape, self.sink(out));
        let cols = shape.cols;
        self.team.for_rows(shape.rows, cols, |rows| {
            with_scratch([cols], |[values]| {
                vectorize!(vectors, simd => for row in rows {
                    values.copy_from_slice(match x {
                        Some(x) => x.row(row),
                        // SAFETY: with no input the output is plain, and only this task has the row.
                        None => unsafe { std::slice::from_raw_parts(out.address(row, 0), cols) },
                    });
                    rescale_row(simd, values, row, rescale);
                    // SAFETY: only this task has the row.
                    unsafe {
                        if rescale.add {
                            for col in (0..cols).step_by(WIDTH) {
                                out.add(row, col, load(simd, values, col, 0.0));
                            }
                        } else {
                            out.store_row(row, 0..cols, #[inline(always)] |col| load(simd, values, col, 0.0));
                        }
                    }
                });
            });
        });
    }
}

/// Takes each step in turn over a row that lies in the cache.
#[inline(always)]
fn rescale_row<S: Simd>(simd: S, values: &mut [f32], row: usize, rescale: Rescale) {
    let Rescale { norm, factor, gate, soft_cap: cap, .. } = rescale;
    /// Sets each vector `$x` of a slice, which starts at `$col`, to `$y`.
    macro_rules! update {
        ($values:expr, |$x:ident, $col:ident| $y:expr) => {
            for $col in (0..$values.len()).step_by(WIDTH) {
                let $x = load(simd, &$values, $col, 0.0);
                store($y, &mut $values[..], $col);
            }
        };
    }
    if let Some((gain, epsilon)) = norm {
        let gain = gain.row(0);
        for run in values.chunks_exact_mut(gain.len()) {
            let scale = inverse_rms(simd, run, 0.0, epsilon);
            update!(*run, |x, col| x * scale * load(simd, gain, col, 0.0));
        }
    }
    if factor != 1.0 {
        update!(*values, |x, col| x * factor);
    }
    if let Some(gate) = gate {
        let gates = gate.row(row);
        match gate.form {
            GateForm::Columns { first } => update!(*values, |x, col| x * load(simd, gates, first + col, 0.0)),
            GateForm::Scalar { cols } => update!(values[..cols], |x, col| x * gates[0]),
            GateForm::Sigmoid => {
                let sigmoid = super::simd::gate(splat(simd, 1.0), splat(simd, -gates[0]));
                update!(*values, |x, col| x * sigmoid);
            }
        }
    }
    if let Some(cap) = cap {
        update!(*values, |x, col| soft_cap(x, cap));
    }
}
