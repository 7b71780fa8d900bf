//! RMSNorm and LayerNorm.

use super::Cpu;
use super::isa::vectorize;
use super::memory::{Purpose, prefetch};
use super::reduce::{sum, sum_with};
use super::simd::*;
use crate::ops::{Norm, Tensor};

/// 1 / sqrt(mean((x - centre)^2) + epsilon). Subtracting a centre of 0 changes no bit.
#[inline(always)]
pub(super) fn inverse_rms<S: Simd>(simd: S, x: &[f32], centre: f32, epsilon: f32) -> f32 {
    let squares = sum_with(
        simd,
        x,
        centre,
        #[inline(always)]
        |lanes, x| (x - centre).mul_add_precise(x - centre, lanes),
    );
    1.0 / (squares / x.len() as f32 + epsilon).sqrt()
}

impl Cpu {
    pub(super) fn normalise(&mut self, x: &Tensor, norm: Norm, out: &mut Tensor) {
        let (vectors, cols, out) = (self.vectors, x.shape.cols, self.sink(out).write_only());
        let (gain, bias) = (norm.gain.row(0), norm.bias.map(|bias| bias.row(0)));
        self.team.for_rows(x.shape.rows, cols, |rows| {
            vectorize!(vectors, simd => for row in rows {
                let x = x.row(row);
                let centre = if bias.is_some() { sum(simd, x) / cols as f32 } else { 0.0 };
                let scale = inverse_rms(simd, x, centre, norm.epsilon);
                // SAFETY: only this task has the row.
                unsafe {
                    out.store_row(row, 0..cols, #[inline(always)] |col| {
                        // The next row arrives while this one is written.
                        prefetch(x.as_ptr().wrapping_add(cols + col), Purpose::Soon);
                        let (scaled, gain) = ((load(simd, x, col, 0.0) - centre) * scale, load(simd, gain, col, 0.0));
                        match bias {
                            None => scaled * gain,
                            Some(bias) => scaled.mul_add_precise(gain, load(simd, bias, col, 0.0)),
                        }
                    });
                }
            });
        });
    }
}
