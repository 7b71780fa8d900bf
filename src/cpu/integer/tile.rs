//! The one integer kernel: a few rows times a block of one strip. An instruction set supplies only its [`Step`].
//!
//! A *run* is steps whose products add up in one register: 16 or 32 inputs, or a whole segment. Runs, each times its
//! sub-scale, add up to a group. Each group then takes one turn of the f32 chain.

use super::input::Record;
use crate::cpu::memory::{Purpose, prefetch};
use crate::cpu::simd::*;
use crate::cpu::weights::PANEL;

/// Steps in the shortest run.
pub(super) const QUAD: usize = 4;

pub(super) type Kernel = unsafe fn(&Tile, usize);

/// One strip times some rows, over part or all of a segment. Pointers into a record are into the first row's.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    /// For each step, a word of the record.
    pub x: *const u32,
    /// For each step, [`Step::VECTORS`] vectors.
    pub w: *const u32,
    pub groups: usize,
    /// In a group.
    pub runs: usize,
    /// In a run.
    pub quads: usize,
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
    /// Memory that will be wanted soon, and how many lines of it to prefetch in each quad.
    pub ahead: *const u8,
    pub lines: usize,
}

/// How an instruction set multiplies. Every method needs a CPU that has it.
pub(super) trait Step<S: Simd> {
    /// Words from one row's record to the next.
    const ROW_WORDS: usize = size_of::<Record>() / 4;
    /// Vectors of weights in a step.
    const VECTORS: usize = 1;

    /// The weights of a step, in the form that [`step`](Self::step) wants.
    #[inline(always)]
    unsafe fn weights(simd: S, address: *const u32) -> [u32x16<S>; 2] {
        // SAFETY: the caller passes a step of its tile.
        [unsafe { read(simd, address) }; 2]
    }

    /// Adds the products of a step to `sum`. `x` points to the row's word.
    unsafe fn step(sum: u32x16<S>, w: [u32x16<S>; 2], x: *const u32) -> u32x16<S>;

    /// What a run starts from, so that adding the zero to each weight has no effect. `w` is pairs of minus that zero.
    #[inline(always)]
    unsafe fn start(halves: u32x16<S>, w: u32x16<S>) -> u32x16<S> {
        // SAFETY: the caller's promise.
        unsafe { Self::dot_of_pairs(halves, w) }
    }

    /// A run's sum as an i32, times its sub-scale if there is one.
    #[inline(always)]
    unsafe fn finish(sum: u32x16<S>, sub_scale: Option<u32x16<S>>) -> u32x16<S> {
        match sub_scale {
            Some(sub_scale) => sum * sub_scale,
            None => sum,
        }
    }

    /// In each word, the dot product of two pairs of i16.
    #[inline(always)]
    unsafe fn dot_of_pairs(a: u32x16<S>, b: u32x16<S>) -> u32x16<S> {
        let (a, b) = (a.bitcast::<i32x16<S>>(), b.bitcast::<i32x16<S>>());
        (((a << 16) >> 16) * ((b << 16) >> 16) + (a >> 16) * (b >> 16)).bitcast()
    }
}

/// # Safety
/// The word must be readable.
#[inline(always)]
pub(super) unsafe fn broadcast<S: Simd>(simd: S, address: *const u32) -> u32x16<S> {
    // SAFETY: the caller's promise. Read as bytes, it needs no check of its alignment in a dev build.
    u32x16::splat(simd, u32::from_ne_bytes(unsafe { *address.cast() }))
}

#[inline(always)]
fn to_floats<S: Simd>(integers: u32x16<S>) -> f32x16<S> {
    integers.bitcast::<i32x16<S>>().to_float()
}

/// Repeats a statement for each row. The compiler keeps sums in registers only if it sees every index.
macro_rules! for_rows {
    ($row:ident in $rows:ident => $body:expr) => {
        for_rows!(@ $row, $rows, $body, 0 1 2 3 4 5 6 7 8 9 10 11)
    };
    (@ $row:ident, $rows:ident, $body:expr, $($index:literal)*) => {{
        $(if const { $index < $rows } {
            let $row: usize = const { $index % $rows };
            $body;
        })*
    }};
}

/// Runs `tiles` tiles of `ROWS` rows, one below the other.
///
/// # Safety
/// The CPU must have `T`'s instructions, all that `tile` describes must be readable, and its output this thread's.
#[inline(always)]
pub(super) unsafe fn multiply<S: Simd, T: Step<S>, const ROWS: usize>(simd: S, tile: &Tile, tiles: usize) {
    let (zero, mut ahead) = (u32x16::splat(simd, 0), tile.ahead);
    // Sums that wait while the registers hold a run.
    let mut waiting = [std::mem::MaybeUninit::<u32x16<S>>::uninit(); 24];
    let waiting = std::hint::black_box(waiting.as_mut_ptr());
    let (products, offsets) = (waiting, waiting.wrapping_add(ROWS));
    let of_row = |word: *const u32, row: usize| word.wrapping_add(row * T::ROW_WORDS);

    for first in (0..tiles).map(|index| index.wrapping_mul(ROWS)) {
        let down = first.wrapping_mul(T::ROW_WORDS);
        let (mut x, mut w, mut run) = (tile.x.wrapping_add(down), tile.w, 0usize);
        let out = tile.out.wrapping_add(first.wrapping_mul(PANEL));
        for group in 0..tile.groups {
            let mut sums = [zero; ROWS];
            // SAFETY: the caller's promise. A waiting sum is written before it is read.
            unsafe {
                if tile.pairs > 0 {
                    let first_pair = group.wrapping_mul(tile.pairs);
                    for pair in first_pair..first_pair.wrapping_add(tile.pairs) {
                        let w = read(simd, tile.sub_offsets.wrapping_add(pair.wrapping_mul(WIDTH)));
                        let x = tile.x_sums.wrapping_add(down).wrapping_add(pair);
                        for_rows!(row in ROWS => sums[row] += T::dot_of_pairs(broadcast(simd, of_row(x, row)), w));
                    }
                    for_rows!(row in ROWS => write(sums[row], offsets.wrapping_add(row).cast()));
                }

                let (first_run, last_run) = (run, run.wrapping_add(tile.runs).wrapping_sub(1));
                loop {
                    /// Takes the steps at these places in a quad.
                    macro_rules! steps {
                        ($($step:literal)*) => {$(
                            let weights = T::weights(simd, w.wrapping_add($step * T::VECTORS * WIDTH));
                            for_rows!(row in ROWS => {
                                sums[row] = T::step(sums[row], weights, of_row(x.wrapping_add($step), row))
                            });
                        )*};
                    }
                    // The first step is apart, so that it adds nothing to a start of 0.
                    if tile.x_starts.is_null() {
                        sums = [zero; ROWS];
                        steps!(0);
                    } else {
                        let w_start = tile.w_starts.wrapping_add(run.wrapping_mul((T::VECTORS - 1) * WIDTH));
                        let (x_start, w_start) =
                            (tile.x_starts.wrapping_add(down).wrapping_add(run), read(simd, w_start));
                        for_rows!(row in ROWS => sums[row] = T::start(broadcast(simd, of_row(x_start, row)), w_start));
                        steps!(0);
                    }
                    let mut quads = tile.quads;
                    loop {
                        steps!(1 2 3);
                        (x, w) = (x.wrapping_add(QUAD), w.wrapping_add(QUAD * T::VECTORS * WIDTH));
                        for _ in 0..tile.lines {
                            prefetch(ahead, Purpose::Soon);
                            ahead = std::hint::black_box(ahead.wrapping_add(64));
                        }
                        quads = quads.wrapping_sub(1);
                        if quads == 0 {
                            break;
                        }
                        steps!(0);
                    }

                    if tile.sub_scales.is_null() {
                        for_rows!(row in ROWS => sums[row] = T::finish(sums[row], None));
                    } else {
                        let sub_scale = read(simd, tile.sub_scales.wrapping_add(run.wrapping_mul(WIDTH)));
                        for_rows!(row in ROWS => sums[row] = T::finish(sums[row], Some(sub_scale)));
                    }
                    if run != first_run {
                        for_rows!(row in ROWS => sums[row] += read(simd, products.wrapping_add(row).cast()));
                    }
                    run = run.wrapping_add(1);
                    if run > last_run {
                        break;
                    }
                    for_rows!(row in ROWS => write(sums[row], products.wrapping_add(row).cast()));
                }

                let w_scales = tile.w_scales.wrapping_add(group.wrapping_mul(2 * WIDTH));
                let (mut terms, scale) = ([splat(simd, 0.0); ROWS], f32x16::from_words(read(simd, w_scales)));
                for_rows!(row in ROWS => terms[row] = to_floats(sums[row]) * scale);
                if tile.pairs > 0 {
                    let scale = f32x16::from_words(read(simd, w_scales.wrapping_add(WIDTH)));
                    for_rows!(row in ROWS => {
                        let offset = to_floats(read(simd, offsets.wrapping_add(row).cast()));
                        terms[row] = offset.mul_add_precise(scale, terms[row])
                    });
                }
                let x_scale = tile.x_scales.wrapping_add(down).wrapping_add(group);
                for_rows!(row in ROWS => {
                    let (scale, out) = (broadcast(simd, of_row(x_scale, row)), out.wrapping_add(row * PANEL));
                    let total = terms[row].mul_add_precise(f32x16::from_words(scale), f32x16::from_words(read(simd, out)));
                    write(total.to_words(), out)
                });
            }
        }
    }
}

/// A list of kernels for `$step`, one for each count of rows. The features must include all those of the token, or
/// its operations aren't inlined.
macro_rules! kernels {
    ($simd:ty, $step:ty, $features:literal, [$($rows:literal)*]) => {{
        #[target_feature(enable = $features)]
        unsafe fn kernel<const ROWS: usize>(tile: &super::tile::Tile, tiles: usize) {
            // SAFETY: this function has the features, and its caller passes a valid tile.
            unsafe { super::tile::multiply::<$simd, $step, ROWS>(<$simd>::assume_supported(), tile, tiles) }
        }
        &[$(kernel::<$rows>),*]
    }};
}
pub(super) use kernels;
