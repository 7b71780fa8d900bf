//! The general integer kernel: a few rows times a block of one strip. An instruction set supplies only its [`Step`].
//!
//! A *run* is steps whose products add up in one register: 16 or 32 inputs, or a whole segment. Runs, each times its
//! sub-scale, add up to a group. Each group then takes one turn of the f32 chain.

use std::mem::MaybeUninit;

use super::expand::step_of;
use super::input::Record;
use super::pack::BLOCK_STEPS;
use super::quantise::BLOCKS;
use crate::cpu::memory::{Purpose, prefetch};
use crate::cpu::simd::*;
use crate::cpu::weights::PANEL;
use crate::ops::SUB_BLOCK;

pub(super) type Kernel = unsafe fn(&Tile, usize);

/// One strip times some rows, over part or all of a segment. Pointers into a record are into the first row's.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    /// For each step, a word of the record.
    pub x: *const u32,
    /// For each step, [`Step::VECTORS`] vectors; or for a direct kernel, the packed codes.
    pub w: *const u32,
    /// For a kernel of two strips, the same for the second.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only AVX-512 has such kernels"))]
    pub second_w: *const u32,
    /// For a direct kernel whose codes need one, the byte that each stands for.
    pub table: *const u32,
    pub groups: usize,
    /// Blocks of 32 inputs in a group.
    pub blocks: usize,
    /// For each run, the word of the record that it starts from. Null if runs start from 0.
    pub x_starts: *const u32,
    /// The vector that goes with that word: for each run in the wide kernels, or else one for all.
    pub w_starts: *const u32,
    /// For each run, a vector. Null if there are no sub-scales.
    pub sub_scales: *const u32,
    /// Pairs of sub-offsets in a group, or 0.
    pub pairs: usize,
    /// For each of those, a word of the record and a vector.
    pub x_sums: *const u32,
    pub sub_offsets: *const u32,
    /// For each group, a word of the record; and two vectors, the scales and the offsets' scales.
    pub x_scales: *const u32,
    pub w_scales: *const u32,
    /// The first row's chains. Rows lie a panel apart.
    pub out: *mut u32,
    /// Memory that will be wanted soon, and how many bytes of it to prefetch in each block.
    pub ahead: *const u8,
    pub ahead_bytes: usize,
}

/// How an instruction set multiplies. Every method needs a CPU that has it.
pub(super) trait Step<S: Simd> {
    /// Words from one row's record to the next.
    const ROW_WORDS: usize = size_of::<Record>() / 4;
    /// Vectors of weights in a step.
    const VECTORS: usize = 1;

    /// The weights of a step, in the form that [`step`](Self::step) wants. `address` is where they were read.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn weights(w: u32x16<S>, _address: *const u32) -> [u32x16<S>; 2] {
        [w; 2]
    }

    /// Adds the products of a step to `sum`. `x` points to the row's word.
    unsafe fn step(sum: u32x16<S>, w: [u32x16<S>; 2], x: *const u32) -> u32x16<S>;

    /// The products of a step alone.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn first_step(w: [u32x16<S>; 2], x: *const u32) -> u32x16<S> {
        // SAFETY: the caller's promise.
        unsafe { Self::step(u32x16::splat(w[0].simd, 0), w, x) }
    }

    /// What a run starts from, so that adding the zero to each weight has no effect. `w` is pairs of minus that zero.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn start(halves: u32x16<S>, w: u32x16<S>) -> u32x16<S> {
        // SAFETY: the caller's promise.
        unsafe { Self::dot_of_pairs(halves, w) }
    }

    /// A sum of the [`PLAIN`](shape::PLAIN) shape as f32. `x_start` points to the row's word for the start of its run.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn plain_floats(sum: u32x16<S>, _x_start: *const u32) -> f32x16<S> {
        to_floats(sum)
    }

    /// A run's sum as an i32, times its sub-scale if there is one.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn finish(sum: u32x16<S>, sub_scale: Option<u32x16<S>>) -> u32x16<S> {
        match sub_scale {
            Some(sub_scale) => sum * sub_scale,
            None => sum,
        }
    }

    /// In each word, the dot product of two pairs of i16.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn dot_of_pairs(a: u32x16<S>, b: u32x16<S>) -> u32x16<S> {
        let (a, b) = (a.bitcast::<i32x16<S>>(), b.bitcast::<i32x16<S>>());
        (((a << 16) >> 16) * ((b << 16) >> 16) + (a >> 16) * (b >> 16)).bitcast()
    }
}

/// # Safety
/// The word must be readable.
#[cfg_attr(optimised, inline(always))]
pub(super) unsafe fn broadcast<S: Simd>(simd: S, address: *const u32) -> u32x16<S> {
    // SAFETY: the caller's promise. Read as bytes, it needs no check of its alignment in a dev build.
    u32x16::splat(simd, u32::from_ne_bytes(unsafe { *address.cast() }))
}

#[cfg_attr(optimised, inline(always))]
pub(super) fn to_floats<S: Simd>(integers: u32x16<S>) -> f32x16<S> {
    integers.bitcast::<i32x16<S>>().to_float()
}

/// One turn of the f32 chain.
#[cfg_attr(optimised, inline(always))]
pub(super) fn add_term<S: Simd>(term: f32x16<S>, x_scale: u32x16<S>, total: u32x16<S>) -> u32x16<S> {
    term.mul_add_precise(f32x16::from_words(x_scale), f32x16::from_words(total)).to_words()
}

/// What a kernel takes for granted about its tiles. A shape spares it the branches of `ANY`.
pub(super) mod shape {
    pub const ANY: u8 = 0;
    /// Groups of 32, with no sub-scales or offsets.
    pub const PLAIN: u8 = 1;
    /// One group that is one run, with no sub-scales or offsets.
    pub const WHOLE: u8 = 2;
    /// One group, with sub-scales.
    pub const NESTED: u8 = 3;
    /// For two strips, [`NESTED`] has no sub-offsets. This has them, and so its weights have no zero.
    pub const OFFSETS: u8 = 4;
}

/// Runs `tiles` tiles of `ROWS` rows, one below the other.
///
/// `RUN` is 16 for runs of that many inputs, or else 32. With `BITS` below 8 the kernel is *direct*: it reads packed
/// codes, through a table if `TABLE`. That is for too few rows to repay the stores of an expansion.
///
/// # Safety
/// The CPU must have `T`'s instructions, all that `tile` describes must be readable, and its output this thread's.
#[cfg_attr(optimised, inline(always))]
pub(super) unsafe fn multiply<
    S,
    T,
    const ROWS: usize,
    const SHAPE: u8,
    const RUN: usize,
    const BITS: usize,
    const TABLE: bool,
>(
    simd: S,
    tile: &Tile,
    tiles: usize,
) where
    S: Simd,
    T: Step<S>,
{
    let (groups, blocks, pairs, has_sub_scales, is_one_run) = match SHAPE {
        shape::PLAIN => (tile.groups, 1, 0, false, false),
        shape::WHOLE => (1, tile.blocks, 0, false, true),
        shape::NESTED => (1, tile.blocks, tile.pairs, true, false),
        _ => (tile.groups, tile.blocks, tile.pairs, !tile.sub_scales.is_null(), false),
    };
    // Two sums for each row wait here while the registers hold a run. With few rows they may be in registers too.
    let mut waiting = MaybeUninit::<[[u32x16<S>; ROWS]; 2]>::uninit();
    let waiting = if ROWS > 2 { std::hint::black_box(waiting.as_mut_ptr()) } else { waiting.as_mut_ptr() };
    let (products, offsets) = (waiting.cast::<u32>(), waiting.cast::<u32>().wrapping_add(ROWS * WIDTH));
    // Plain groups are short, and their turns of the chain would hold up the steps that follow. So their sums wait here,
    // and a second pass keeps the chains in registers.
    let (is_wide, mut plain_sums) = (T::VECTORS == 2, MaybeUninit::<[[u32x16<S>; ROWS]; BLOCKS]>::uninit());
    let has_second_pass = SHAPE == shape::PLAIN && (ROWS > 2 || is_wide);
    let plain_sums = plain_sums.as_mut_ptr().cast::<u32>();
    let (zero, mut ahead) = (u32x16::splat(simd, 0), tile.ahead);
    let of_row = |word: *const u32, row: usize| word.wrapping_add(row * T::ROW_WORDS);

    for first in (0..tiles).map(|index| index.wrapping_mul(ROWS)) {
        let down = first.wrapping_mul(T::ROW_WORDS);
        let (mut x, mut w, mut run) = (tile.x.wrapping_add(down), tile.w, 0usize);
        let (out, mut next_x) = (tile.out.wrapping_add(first.wrapping_mul(PANEL)), of_row(x, ROWS).cast::<u8>());
        for group in 0..groups {
            let mut sums = [zero; ROWS];
            // SAFETY: the caller's promise. A waiting sum is written before it is read.
            unsafe {
                /// Takes the steps at these places in a block.
                macro_rules! steps {
                    ($($step:literal)*) => {$(
                        let weights = read_step::<S, T, BITS, TABLE>(simd, tile, w, $step);
                        for_rows!(row in ROWS => sums[row] = T::step(sums[row], weights, of_row(x.wrapping_add($step), row)));
                        // The next tile's records, a share in each of a segment's 8 blocks. A burst would hold up the steps.
                        if ROWS > 3 && (1..=(ROWS * T::ROW_WORDS / WIDTH).div_ceil(BLOCKS)).contains(&$step) {
                            prefetch(next_x, Purpose::Soon);
                            next_x = next_x.wrapping_add(64);
                        }
                    )*};
                }
                /// Begins a run with the step at this place.
                macro_rules! begin {
                    ($step:literal) => {
                        if !is_wide && tile.x_starts.is_null() {
                            let weights = read_step::<S, T, BITS, TABLE>(simd, tile, w, $step);
                            for_rows!(row in ROWS => sums[row] = T::first_step(weights, of_row(x.wrapping_add($step), row)));
                        } else {
                            let w_start = read(simd, tile.w_starts.wrapping_add(run.wrapping_mul((T::VECTORS - 1) * WIDTH)));
                            let x_start = tile.x_starts.wrapping_add(down).wrapping_add(run);
                            if is_wide && has_second_pass {
                                sums = [w_start; ROWS];
                            } else {
                                for_rows!(row in ROWS => sums[row] = T::start(broadcast(simd, of_row(x_start, row)), w_start));
                            }
                            steps!($step);
                        }
                    };
                }
                /// Ends a run, and leaves the group's sums so far in `sums`.
                macro_rules! end {
                    ($is_first:expr) => {
                        if !has_sub_scales {
                            for_rows!(row in ROWS => sums[row] = T::finish(sums[row], None));
                        } else {
                            let sub_scale = read(simd, tile.sub_scales.wrapping_add(run.wrapping_mul(WIDTH)));
                            for_rows!(row in ROWS => sums[row] = T::finish(sums[row], Some(sub_scale)));
                        }
                        if !$is_first {
                            for_rows!(row in ROWS => sums[row] += read(simd, products.wrapping_add(row * WIDTH)));
                        }
                        run = run.wrapping_add(1);
                    };
                }
                macro_rules! set_aside {
                    ($place:ident) => {
                        for_rows!(row in ROWS => write(sums[row], $place.wrapping_add(row * WIDTH)))
                    };
                }

                if pairs > 0 {
                    let first_pair = group.wrapping_mul(pairs);
                    for pair in first_pair..first_pair.wrapping_add(pairs) {
                        let w = read(simd, tile.sub_offsets.wrapping_add(pair.wrapping_mul(WIDTH)));
                        let x = tile.x_sums.wrapping_add(down).wrapping_add(pair);
                        for_rows!(row in ROWS => sums[row] += T::dot_of_pairs(broadcast(simd, of_row(x, row)), w));
                    }
                    set_aside!(offsets);
                }

                let mut block = 0usize;
                begin!(0);
                loop {
                    steps!(1 2 3);
                    if RUN == SUB_BLOCK {
                        end!(block == 0);
                        set_aside!(products);
                        begin!(4);
                    } else {
                        steps!(4);
                    }
                    steps!(5 6 7);
                    (x, w) = (x.wrapping_add(BLOCK_STEPS), w.wrapping_add(BITS * T::VECTORS * WIDTH));
                    prefetch_spread(&mut ahead, tile.ahead_bytes);

                    block = block.wrapping_add(1);
                    if is_one_run && block < blocks {
                        steps!(0);
                        continue;
                    }
                    end!(is_one_run || (block == 1 && RUN != SUB_BLOCK));
                    if block == blocks {
                        break;
                    }
                    set_aside!(products);
                    begin!(0);
                }

                if has_second_pass {
                    let place = plain_sums.wrapping_add(group.wrapping_mul(ROWS * WIDTH));
                    set_aside!(place);
                    continue;
                }
                let w_scales = tile.w_scales.wrapping_add(group.wrapping_mul(2 * WIDTH));
                let (mut terms, scale) = ([splat(simd, 0.0); ROWS], f32x16::from_words(read(simd, w_scales)));
                for_rows!(row in ROWS => terms[row] = to_floats(sums[row]) * scale);
                if pairs > 0 {
                    let scale = f32x16::from_words(read(simd, w_scales.wrapping_add(WIDTH)));
                    for_rows!(row in ROWS => {
                        let offset = to_floats(read(simd, offsets.wrapping_add(row * WIDTH)));
                        terms[row] = offset.mul_add_precise(scale, terms[row])
                    });
                }
                let x_scale = tile.x_scales.wrapping_add(down).wrapping_add(group);
                for_rows!(row in ROWS => {
                    let (scale, out) = (broadcast(simd, of_row(x_scale, row)), out.wrapping_add(row * PANEL));
                    write(add_term(terms[row], scale, read(simd, out)), out)
                });
            }
        }
        if !has_second_pass {
            continue;
        }
        let mut totals = [zero; ROWS];
        // SAFETY: the caller's promise. Each group's sums have been written.
        unsafe {
            for_rows!(row in ROWS => totals[row] = read(simd, out.wrapping_add(row * PANEL)));
            for group in 0..groups {
                let scale = f32x16::from_words(read(simd, tile.w_scales.wrapping_add(group.wrapping_mul(2 * WIDTH))));
                let sums = plain_sums.wrapping_add(group.wrapping_mul(ROWS * WIDTH));
                let word = down.wrapping_add(group);
                let (x_start, x_scale) = (tile.x_starts.wrapping_add(word), tile.x_scales.wrapping_add(word));
                for_rows!(row in ROWS => {
                    let term = T::plain_floats(read(simd, sums.wrapping_add(row * WIDTH)), of_row(x_start, row)) * scale;
                    totals[row] = add_term(term, broadcast(simd, of_row(x_scale, row)), totals[row])
                });
            }
            for_rows!(row in ROWS => write(totals[row], out.wrapping_add(row * PANEL)));
        }
    }
}

/// # Safety
/// `block` must be one of the tile's.
#[cfg_attr(optimised, inline(always))]
pub(super) unsafe fn read_step<S: Simd, T: Step<S>, const BITS: usize, const TABLE: bool>(
    simd: S,
    tile: &Tile,
    block: *const u32,
    step: usize,
) -> [u32x16<S>; 2] {
    let address = block.wrapping_add(step * T::VECTORS * WIDTH);
    // SAFETY: the caller's promise.
    unsafe {
        let table = if TABLE { Some(read(simd, tile.table)) } else { None };
        T::weights(
            if BITS == 8 { read(simd, address) } else { step_of::<S, BITS>(simd, &*block.cast(), step, table) },
            address,
        )
    }
}

/// Prefetches the next `bytes`, which are at most 9 lines.
#[cfg_attr(optimised, inline(always))]
pub(super) fn prefetch_spread(ahead: &mut *const u8, bytes: usize) {
    macro_rules! lines {
        ($($line:literal)*) => {{ $(prefetch(ahead.wrapping_add(64 * $line), Purpose::Soon);)* }};
    }
    lines!(0);
    if bytes > 64 {
        lines!(1 2);
        if bytes > 3 * 64 {
            lines!(3 4 5);
            if bytes > 6 * 64 {
                lines!(6 7 8);
            }
        }
    }
    *ahead = ahead.wrapping_add(bytes);
}

/// A kernel's `SHAPE`, `RUN`, `BITS` and `TABLE`.
pub(super) type Key = (u8, usize, usize, bool);

/// Kernels with their `ROWS`, from the most that fit the registers down to 1. Each costs compile time, so there are few.
pub(super) type Heights = &'static [(usize, Kernel)];

/// The kernels of one [`Step`].
#[derive(Clone, Copy)]
pub(super) struct Family {
    pub kernels: &'static [(Key, Heights)],
    pub bare: super::ceiling::BareLoop,
}

/// The [`Family`] of `$step`, whose tallest tile has `$most` sums. The first list has tiles with their heights, and the
/// second has direct kernels. The features must include all those of the token, or its operations aren't inlined.
macro_rules! family {
    ($simd:ty, $step:ty, $features:literal, $most:literal, every $rows:tt) => {
        family!($simd, $step, $features, $most, [(ANY, 32, $rows) (ANY, 16, $rows) (WHOLE, 32, $rows)], direct)
    };
    ($simd:ty, $step:ty, $features:literal, $most:literal, $tiles:tt, direct) => {
        family!($simd, $step, $features, $most, $tiles, [
            (PLAIN, 32, 4, false) (PLAIN, 32, 4, true) (PLAIN, 32, 5, false)
            (NESTED, 32, 4, false) (NESTED, 16, 5, false) (NESTED, 16, 6, false)
        ])
    };
    (
        $simd:ty, $step:ty, $features:literal, $most:literal, [$(($shape:ident, $run:literal, [$($rows:literal)*]))*],
        [$(($direct_shape:ident, $direct_run:literal, $bits:literal, $table:literal))*]
    ) => {{
        use super::tile::{Family, Tile, multiply, shape::*};

        #[target_feature(enable = $features)]
        unsafe fn kernel<const ROWS: usize, const SHAPE: u8, const RUN: usize, const BITS: usize, const TABLE: bool>(
            tile: &Tile,
            tiles: usize,
        ) {
            // SAFETY: this function has the features, and its caller passes a valid tile.
            unsafe { multiply::<$simd, $step, ROWS, SHAPE, RUN, BITS, TABLE>(<$simd>::assume_supported(), tile, tiles) }
        }
        #[target_feature(enable = $features)]
        unsafe fn bare(run: usize) -> usize {
            // SAFETY: as above.
            unsafe { super::ceiling::bare_loop::<$simd, $step, $most>(<$simd>::assume_supported(), run) }
        }
        Family {
            kernels: &[
                $((($shape, $run, 8, false), &[$(($rows, kernel::<$rows, $shape, $run, 8, false>)),*]),)*
                $((
                    ($direct_shape, $direct_run, $bits, $table),
                    &[(1, kernel::<1, $direct_shape, $direct_run, $bits, $table>)],
                ),)*
            ],
            bare,
        }
    }};
}
pub(super) use family;
