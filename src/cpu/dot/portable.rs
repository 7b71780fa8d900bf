//! The `portable` chain, with the accumulators of a whole tile in registers.

use std::sync::atomic::{Ordering, compiler_fence};

use super::tile::{Kernel, Product, Strip, Tile, Token, table};
use crate::cpu::isa::Vectors;
use crate::cpu::memory::{Purpose, prefetch};
use crate::cpu::simd::*;
use crate::numerics::SEGMENT;

pub(super) type Sums<S, const ROWS: usize, const STRIPS: usize> = [[f32x16<S>; STRIPS]; ROWS];

/// One step of every chain of a tile.
pub(super) trait Step<S: Simd> {
    /// Words of a row of `x` in one step.
    const X_STEP: usize;

    /// # Safety
    /// `x` must hold this step of `ROWS` rows, `w` that of each strip, and the CPU must have the instructions.
    unsafe fn step<const ROWS: usize, const STRIPS: usize>(
        sums: &mut Sums<S, ROWS, STRIPS>,
        x: *const f32,
        w: [*const u32; STRIPS],
    );
}

/// Whether a tile's sums leave only the four registers that a step needs.
const fn is_full<S: Simd>(rows: usize, strips: usize) -> bool {
    is_avx2::<S>() && rows * strips == 6
}

/// How many strips are widened at once. With few rows it is one, or the tile wouldn't fit 16 registers.
const fn strips_together<S: Simd>(rows: usize, strips: usize) -> usize {
    if rows <= 2 || is_full::<S>(rows, strips) { 1 } else { strips }
}

/// Steps of f32 fused multiply-adds, on pairs of bf16 weights that it widens, or on f32 weights.
struct Fma<const PAIRS: bool>;

impl<S: Simd, const PAIRS: bool> Step<S> for Fma<PAIRS> {
    const X_STEP: usize = 1 + PAIRS as usize;

    #[inline(always)]
    unsafe fn step<const ROWS: usize, const STRIPS: usize>(
        sums: &mut Sums<S, ROWS, STRIPS>,
        x: *const f32,
        w: [*const u32; STRIPS],
    ) {
        let (simd, together) = (sums[0][0].simd, const { strips_together::<S>(ROWS, STRIPS) });
        /// Operand `$k` of the step, for the strips from `$first` on. A dev build wouldn't unroll a loop over these.
        macro_rules! take {
            ($(($first:literal, $k:literal)),*) => {$(
                if const { $first < STRIPS / strips_together::<S>(ROWS, STRIPS) && (PAIRS || $k == 0) } {
                    if const { is_full::<S>(ROWS, STRIPS) } {
                        // No register is left to keep an operand for later. This makes the compiler read it again.
                        compiler_fence(Ordering::SeqCst);
                    }
                    let mut weights = [splat(simd, 0.0); STRIPS];
                    for strip in $first..$first + together {
                        // SAFETY: the caller's promise.
                        let words = unsafe { read(simd, w[strip]) };
                        weights[strip] = if PAIRS { unpair(words)[$k] } else { f32x16::from_words(words) };
                    }
                    for_rows!(row in ROWS => {
                        // SAFETY: the caller's promise. Only this operand is read, and in a way that a dev build checks once.
                        let x = splat(simd, f32::from_ne_bytes(unsafe { (*x.cast::<[[[u8; 4]; SEGMENT]; ROWS]>())[row][$k] }));
                        for strip in $first..$first + together {
                            sums[row][strip] = x.mul_add_precise(weights[strip], sums[row][strip]);
                        }
                    });
                }
            )*};
        }
        take!((0, 0), (0, 1), (1, 0), (1, 1), (2, 0), (2, 1), (3, 0), (3, 1));
    }
}

/// Tiles fill up to 24 of 32 registers with accumulators, or 12 of AVX2's 16.
pub(super) fn kernels<const PAIRS: bool>(vectors: Vectors) -> [Vec<Kernel>; 3] {
    match vectors {
        #[cfg(target_arch = "x86_64")]
        Vectors::Avx512(_) => {
            use fearless_simd::x86::Avx512;
            table!(kernel[Avx512, PAIRS]; 1: [1 2 3 4 5 6 7 8], 2: [1 2 3 4 5 6 7 8 9 10 11 12], 4: [1 2 3 4 5 6])
        }
        #[cfg(target_arch = "x86_64")]
        Vectors::Avx2(_) => {
            use fearless_simd::x86::Avx2;
            table!(kernel[Avx2, PAIRS]; 1: [1 2 3 4 5 6], 2: [1 2 3], 4: [1])
        }
        #[cfg(target_arch = "aarch64")]
        Vectors::Neon(_) => {
            use fearless_simd::aarch64::Neon;
            table!(kernel[Neon, PAIRS]; 1: [1 2 3 4 5], 2: [1 2], 4: [1])
        }
    }
}

unsafe fn kernel<S: Token, const PAIRS: bool, const ROWS: usize, const STRIPS: usize>(tile: &Tile) {
    // SAFETY: `kernels` had the token, and `Dot::multiply` passes a valid tile.
    unsafe {
        let simd = S::assume();
        simd.vectorize(
            #[inline(always)]
            || chains::<S, Fma<PAIRS>, ROWS, STRIPS>(simd, tile),
        );
    }
}

/// # Safety
/// The tile must be valid for `ROWS` rows and `STRIPS` strips, and the CPU must have the step's instructions.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "in a dev build an iterator would take the sums out of their registers")]
pub(super) unsafe fn chains<S: Simd, T: Step<S>, const ROWS: usize, const STRIPS: usize>(simd: S, tile: &Tile) {
    let Product { mut x, w, strips, runs, steps, out, out_stride, finish, .. } = tile.product;
    let (mut sums, mut next_x) = ([[splat(simd, 0.0); STRIPS]; ROWS], x.wrapping_add(ROWS * SEGMENT));
    // SAFETY: every address is inside the tile.
    unsafe {
        for run in 0..runs {
            let strips: [Strip; STRIPS] = *w.add(run * strips).cast();
            let mut ahead = tile.ahead_start;
            for step in 0..steps {
                for strip in &strips {
                    prefetch(strip.ahead.wrapping_add(ahead), if ROWS <= 4 { Purpose::Soon } else { Purpose::Later });
                }
                if ROWS > 4 && is_avx2::<S>() {
                    // The next tile's rows. The hardware is slow to take up so many short runs.
                    prefetch(next_x, Purpose::Soon);
                    next_x = next_x.wrapping_add(ROWS * T::X_STEP);
                }
                let mut words = [std::ptr::null(); STRIPS];
                for strip in 0..STRIPS {
                    words[strip] = strips[strip].words.wrapping_add(step.wrapping_mul(WIDTH));
                }
                T::step(&mut sums, x, words);
                x = x.wrapping_add(T::X_STEP);
                ahead = ahead.wrapping_add(tile.ahead_step);
            }
        }
        for_rows!(row in ROWS => for strip in 0..STRIPS {
            finish.write(sums[row][strip], row, out.wrapping_add(row * out_stride + strip * WIDTH));
        });
    }
}
