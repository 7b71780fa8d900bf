//! The integer kernel for both strips of a panel at once, which takes the 32 registers of AVX-512.
//!
//! A tile of one strip reads an input for each multiplication, and so waits on its loads. Here each input serves two, and
//! every sum stays in a register. It takes the usual shapes, and [`multiply`](super::tile::multiply) takes the rest.

use super::expand::Expanded;
use super::pack::BLOCK_STEPS;
use super::quantise::BLOCKS;
use super::tile::{Step, Tile, add_term, broadcast, prefetch_spread, read_step, shape, to_floats};
use crate::cpu::memory::{Purpose, prefetch};
use crate::cpu::simd::*;
use crate::cpu::weights::{PANEL, STRIPS};
use crate::ops::SUB_BLOCK;

/// Runs `tiles` tiles of `ROWS` rows, one below the other. `tile` describes the first strip, and the constants are as
/// for one strip.
///
/// # Safety
/// As for one strip. The second strip's [`Expanded`] must follow the first's.
#[cfg_attr(optimised, inline(always))]
pub(super) unsafe fn multiply<
    S: Simd,
    T: Step<S>,
    const ROWS: usize,
    const SHAPE: u8,
    const RUN: usize,
    const BITS: usize,
    const TABLE: bool,
>(
    simd: S,
    tile: &Tile,
    tiles: usize,
) {
    /// Repeats a statement for each row of each strip.
    macro_rules! for_sums {
        ($row:ident, $strip:ident => $body:expr) => {
            for_rows!(@ $row, ROWS, for_rows!(@ $strip, STRIPS, $body, 0 1), 0 1 2 3 4 5)
        };
    }
    let (zeros, mut ahead) = ([[u32x16::splat(simd, 0); STRIPS]; ROWS], tile.ahead);
    for first in (0..tiles).map(|index| index.wrapping_mul(ROWS)) {
        let (down, out) = (first.wrapping_mul(T::ROW_WORDS), tile.out.wrapping_add(first.wrapping_mul(PANEL)));
        let (mut x, mut w, mut run) = (tile.x.wrapping_add(down), [tile.w, tile.second_w], 0usize);
        let mut next_x = x.wrapping_add(ROWS * T::ROW_WORDS);
        // `totals` are the chains of plain groups, or else the group's sums.
        let (mut sums, mut totals) = (zeros, zeros);
        // SAFETY: the caller's promise.
        unsafe {
            /// A row's word of a list in its record.
            macro_rules! of_row {
                ($list:expr, $index:expr, $row:expr) => {
                    broadcast(simd, $list.wrapping_add(down).wrapping_add($index).wrapping_add($row * T::ROW_WORDS))
                };
            }
            /// A strip's vector of a list in its expanded block.
            macro_rules! of_strip {
                ($list:expr, $index:expr, $strip:expr) => {
                    read(
                        simd,
                        $list
                            .wrapping_add(WIDTH.wrapping_mul($index))
                            .wrapping_byte_add($strip * size_of::<Expanded>()),
                    )
                };
            }
            macro_rules! chain {
                ($row:expr, $strip:expr) => {
                    out.wrapping_add($row * PANEL + $strip * WIDTH)
                };
            }
            macro_rules! begin {
                () => {
                    sums = zeros;
                    if SHAPE != shape::OFFSETS {
                        for_rows!(row in ROWS => {
                            sums[row] = [T::start(of_row!(tile.x_starts, run, row), read(simd, tile.w_starts)); STRIPS]
                        });
                    }
                };
            }
            macro_rules! steps {
                ($($step:literal)*) => {{
                    $(
                        let weights = [
                            read_step::<S, T, BITS, TABLE>(simd, tile, w[0], $step),
                            read_step::<S, T, BITS, TABLE>(simd, tile, w[1], $step),
                        ];
                        for_sums!(row, strip => {
                            sums[row][strip] = T::step(sums[row][strip], weights[strip], x.wrapping_add(row * T::ROW_WORDS + $step))
                        });
                        if ROWS > 4 && $step < (ROWS * T::ROW_WORDS / WIDTH).div_ceil(BLOCKS) {
                            prefetch(next_x, Purpose::Soon);
                            next_x = next_x.wrapping_add(WIDTH);
                        }
                    )*
                    prefetch_spread(&mut ahead, tile.ahead_bytes);
                }};
            }
            macro_rules! end {
                () => {
                    for_sums!(row, strip => totals[row][strip] = if SHAPE == shape::PLAIN {
                        let term = to_floats(sums[row][strip]) * f32x16::from_words(of_strip!(tile.w_scales, run.wrapping_mul(2), strip));
                        add_term(term, of_row!(tile.x_scales, run, row), totals[row][strip])
                    } else {
                        totals[row][strip] + T::finish(sums[row][strip], Some(of_strip!(tile.sub_scales, run, strip)))
                    });
                    run = run.wrapping_add(1);
                };
            }

            match SHAPE {
                shape::PLAIN => for_sums!(row, strip => totals[row][strip] = read(simd, chain!(row, strip))),
                shape::WHOLE => {
                    begin!();
                }
                _ => {}
            }
            for _ in 0..tile.groups.wrapping_mul(tile.blocks) {
                if SHAPE != shape::WHOLE {
                    begin!();
                }
                steps!(0 1 2 3);
                if RUN == SUB_BLOCK {
                    end!();
                    begin!();
                }
                steps!(4 5 6 7);
                if SHAPE != shape::WHOLE {
                    end!();
                }
                x = x.wrapping_add(BLOCK_STEPS);
                w = [w[0].wrapping_add(BITS * WIDTH), w[1].wrapping_add(BITS * WIDTH)];
            }
            if SHAPE == shape::PLAIN {
                for_sums!(row, strip => write(totals[row][strip], chain!(row, strip)));
                continue;
            }

            let (products, mut offsets) = (if SHAPE == shape::WHOLE { sums } else { totals }, zeros);
            for pair in 0..if SHAPE == shape::OFFSETS { tile.pairs } else { 0 } {
                for_sums!(row, strip => {
                    offsets[row][strip] += T::dot_of_pairs(of_row!(tile.x_sums, pair, row), of_strip!(tile.sub_offsets, pair, strip))
                });
            }
            for_sums!(row, strip => {
                let mut term = to_floats(products[row][strip]) * f32x16::from_words(of_strip!(tile.w_scales, 0, strip));
                if SHAPE == shape::OFFSETS {
                    term = to_floats(offsets[row][strip]).mul_add_precise(f32x16::from_words(of_strip!(tile.w_scales, 1, strip)), term);
                }
                write(add_term(term, of_row!(tile.x_scales, 0, row), read(simd, chain!(row, strip))), chain!(row, strip))
            });
        }
    }
}

/// A list of kernels of `$step`, each with its [`Key`](super::tile::Key).
macro_rules! panel_kernels {
    ($simd:ty, $step:ty, $features:literal, $(($shape:ident, $run:literal, $bits:literal, $table:literal, [$($rows:literal)*]))*) => {{
        use super::tile::{Tile, shape::*};

        #[target_feature(enable = $features)]
        unsafe fn kernel<const ROWS: usize, const SHAPE: u8, const RUN: usize, const BITS: usize, const TABLE: bool>(
            tile: &Tile,
            tiles: usize,
        ) {
            // SAFETY: this function has the features, and its caller passes a valid tile.
            unsafe {
                super::panel::multiply::<$simd, $step, ROWS, SHAPE, RUN, BITS, TABLE>(<$simd>::assume_supported(), tile, tiles)
            }
        }
        &[$((($shape, $run, $bits, $table), &[$(($rows, kernel::<$rows, $shape, $run, $bits, $table>)),*])),*]
    }};
}
pub(super) use panel_kernels;
