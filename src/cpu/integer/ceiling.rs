//! The integer ceiling: an instruction set's step in a bare loop, on operands in the first-level cache.

use std::hint::black_box;

use super::tile::Step;
use super::{Kernels, STEP};
use crate::cpu::simd::*;
use crate::numerics::SEGMENT;

/// Steps in one call.
const STEPS: usize = 1 << 18;

/// Takes runs of this many steps, and returns the operations that it did.
pub(super) type BareLoop = unsafe fn(usize) -> usize;

impl Kernels {
    /// Runs the best exact loop for weights of `bits` for a while, and returns the operations that it did.
    pub fn run_bare(&self, bits: usize) -> usize {
        let (family, run) = match (bits, self.small) {
            (..=5, Some(small)) => (small, 8),
            (6, Some(small)) => (small, 4),
            _ => (self.wide.unwrap_or(self.bytes), SEGMENT / STEP),
        };
        // SAFETY: holding a family proves that the CPU can run it.
        unsafe { (family.bare)(run) }
    }
}

/// It has no scales and no offsets. It only widens each run's sums and adds them up, as exactness demands.
///
/// # Safety
/// The CPU must have `T`'s instructions, and `run` must be a multiple of 4 that divides a segment's steps.
#[cfg_attr(optimised, inline(always))]
pub(super) unsafe fn bare_loop<S: Simd, T: Step<S>, const SUMS: usize>(simd: S, run: usize) -> usize {
    // AVX-512 has the registers for each input to serve two strips.
    let (zero, strips) = (u32x16::splat(simd, 0), if is_avx512::<S>() { 2 } else { 1 });
    // Enough for a segment of weights, and for the rows' records.
    let (operands, mut totals) = ([zero + 0x0102_0304; 2 * SEGMENT / STEP], [zero; SUMS]);
    let (operands, totals) = black_box((operands.as_ptr().cast::<u32>(), totals.as_mut_ptr().cast::<u32>()));
    for _ in 0..STEPS / run {
        let (mut x, mut w, mut sums) = (black_box(operands), operands, [zero; SUMS]);
        // SAFETY: the caller's promise, and every address is in the arrays above.
        unsafe {
            macro_rules! weights {
                ($step:literal) => {{
                    let first = w.wrapping_add($step * T::VECTORS * WIDTH);
                    let last = first.wrapping_add((strips - 1) * SEGMENT / STEP * WIDTH);
                    [T::weights(read(simd, first), first), T::weights(read(simd, last), last)]
                }};
            }
            macro_rules! steps {
                ($($step:literal)*) => {$(
                    let weights = weights!($step);
                    for_rows!(sum in SUMS => {
                        sums[sum] = T::step(sums[sum], weights[sum % strips], x.wrapping_add(sum / strips * T::ROW_WORDS + $step))
                    });
                )*};
            }
            let weights = weights!(0);
            for_rows!(sum in SUMS => sums[sum] = T::first_step(weights[sum % strips], x.wrapping_add(sum / strips * T::ROW_WORDS)));
            steps!(1 2 3);
            for _ in 1..run / 4 {
                (x, w) = (x.wrapping_add(4), w.wrapping_add(4 * T::VECTORS * WIDTH));
                steps!(0 1 2 3);
            }
            for_rows!(sum in SUMS => {
                let total = totals.wrapping_add(sum * WIDTH);
                write(read(simd, total) + T::finish(sums[sum], None), total)
            });
        }
    }
    2 * STEPS * STEP * WIDTH * SUMS
}
