//! Quantised tensors.
//!
//! An op stores its f32 results in such a tensor as it would f32 operands, and reports each range of columns that it
//! has written. The task that completes a segment of a row, while that is still in its cache, quantises it into a
//! *record*. So tasks may divide a row in any way. Records lie after the floats, and in the same order.

use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use fearless_simd::i16x32;

use super::quantise::{BLOCKS, quantise};
use crate::cpu::memory::{Purpose, prefetch};
use crate::cpu::simd::*;
use crate::numerics::SEGMENT;
use crate::numerics::integer::{BLOCK, Grouping, Quantised};
use crate::numerics::math::ROUNDER;

/// One segment of one row, with the sums that offsets and unsigned weights call for. A *pair* is two i16 in a word.
#[repr(C, align(64))]
pub(super) struct Record {
    integers: [[u32; WIDTH]; 4],
    /// For each 16 integers, a pair: the sum of the first two of each step, and that of the other two.
    pub halves_of_16: [u32; 16],
    pub halves_of_32: [u32; 8],
    pub scales: [f32; BLOCKS],
    /// The sum of each 16 integers, in pairs.
    pub sums_of_16: [u32; 8],
    pub sums_of_32: [u32; 4],
    /// A pair: the sum of them all, and 0.
    pub sum: u32,
    /// How many of the segment's floats the present op has written.
    written: u32,
}

/// The same segment in 16 bits, for AVX2's wide kernels.
#[repr(C, align(64))]
pub(super) struct WideRecord {
    /// For each step, a pair of its first and third integers.
    even: [[u32; WIDTH]; 4],
    /// And of its second and fourth.
    pub odd: [[u32; WIDTH]; 4],
    pub scales: [f32; BLOCKS],
    /// For each group, minus the dot product of its even and odd integers: an i32, or for groups of 32 an f32 that is
    /// also less [`ROUNDER`].
    pub corrections: [u32; BLOCKS],
}

/// The records of one tensor.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Records {
    floats: *mut [f32; SEGMENT],
    capacity: usize,
    cols: usize,
    pub(super) grouping: Grouping,
}

// SAFETY: the methods that touch memory are unsafe, and leave it to their callers to keep threads apart.
unsafe impl Sync for Records {}

impl Records {
    const WIDE_BYTES: usize = if cfg!(target_arch = "x86_64") { size_of::<WideRecord>() } else { 0 };
    /// The words that a segment of a row takes, with its floats.
    pub const WORDS: usize = SEGMENT + (size_of::<Record>() + Self::WIDE_BYTES) / 4;
    /// A kernel may read one record past the last, so each kind ends with a spare one.
    pub const SPARE_WORDS: usize = Self::WORDS - SEGMENT;

    /// `words` is the start of the tensor, on a cache line.
    #[cfg_attr(optimised, inline(always))]
    pub fn new(words: *const f32, capacity: usize, cols: usize, grouping: Grouping) -> Self {
        Self { floats: words.cast_mut().cast(), capacity, cols, grouping }
    }

    #[cfg_attr(optimised, inline(always))]
    fn count(self) -> usize {
        self.capacity * self.cols.div_ceil(SEGMENT)
    }

    #[cfg_attr(optimised, inline(always))]
    pub(super) fn record(self, row: usize, segment: usize) -> *mut Record {
        self.floats.wrapping_add(self.count()).cast::<Record>().wrapping_add(segment * self.capacity + row)
    }

    #[cfg_attr(optimised, inline(always))]
    pub(super) fn wide_record(self, row: usize, segment: usize) -> *mut WideRecord {
        self.record(self.count() + 1, 0).cast::<WideRecord>().wrapping_add(segment * self.capacity + row)
    }

    /// Only AVX2 reads them, and never with K-quants.
    #[cfg_attr(optimised, inline(always))]
    fn has_wide_records<S: Simd>(self) -> bool {
        is_avx2::<S>() && self.grouping != Grouping::By256
    }

    /// Notes that the floats in `cols` of some rows are written, and quantises each segment that is now complete.
    ///
    /// # Safety
    /// They must be in the tensor. An op must report each column of a row exactly once, and always among the same rows,
    /// because the first of them keeps the count for all.
    #[inline(never)]
    pub unsafe fn written<S: Simd>(self, simd: S, rows: Range<usize>, cols: Range<usize>) {
        for segment in cols.start / SEGMENT..cols.end.div_ceil(SEGMENT) {
            let whole = segment * SEGMENT..self.cols.min((segment + 1) * SEGMENT);
            let count = cols.end.min(whole.end) - cols.start.max(whole.start);
            // SAFETY: the count is only ever used atomically during an op. Whoever brings it to the segment's length
            // has seen every other task's floats, and is the only one left to use them and the record.
            unsafe {
                if count < whole.len() {
                    let written = AtomicU32::from_ptr(&raw mut (*self.record(rows.start, segment)).written);
                    if count == 0 || written.fetch_add(count as u32, Ordering::AcqRel) as usize + count < whole.len() {
                        continue;
                    }
                    written.store(0, Ordering::Relaxed);
                }
                simd.vectorize(
                    #[inline(always)]
                    || {
                        for row in rows.clone() {
                            self.fill(simd, row, segment, whole.len().next_multiple_of(BLOCK));
                        }
                    },
                );
            }
        }
    }

    /// # Safety
    /// The segment must be this thread's.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn fill<S: Simd>(self, simd: S, row: usize, segment: usize, len: usize) {
        // SAFETY: the caller's promise.
        let (floats, record) =
            unsafe { (&*self.floats.add(segment * self.capacity + row), &mut *self.record(row, segment)) };
        // Other cores have read the old records, and must give them up.
        let wide_bytes = if self.has_wide_records::<S>() { size_of::<WideRecord>() } else { 0 };
        for line in 0..size_of::<Record>() / 64 {
            prefetch(self.record(row, segment).wrapping_byte_add(64 * line), Purpose::Write);
        }
        for line in 0..wide_bytes / 64 {
            prefetch(self.wide_record(row, segment).wrapping_byte_add(64 * line), Purpose::Write);
        }
        let (bytes, scales) = quantise(simd, floats, len, self.grouping, false);
        let (mut halves, mut products) = (bytes, bytes);
        for (index, bytes) in bytes.into_iter().enumerate() {
            bytes.store_array(&mut record.integers[index]);
            let [even, odd] = even_and_odd(bytes);
            halves[index] = (even + odd).bitcast();
            products[index] = add_halves(even * odd).bitcast();
        }
        record.scales = scales;
        let of_16 = add_pairs(add_pairs(halves[0], halves[1]), add_pairs(halves[2], halves[3]));
        record.halves_of_16 = of_16.to_array();
        record.halves_of_32 = add_pairs(of_16, of_16).split().0.to_array();
        let sums_of_16 = add_neighbours(of_16.bitcast());
        record.sums_of_16 = sums_of_16.bitcast::<u32x16<S>>().split().0.to_array();
        record.sums_of_32 = add_neighbours(sums_of_16).bitcast::<u32x16<S>>().split().0.split().0.to_array();
        record.sum = bytemuck::cast::<_, [u16; 8]>(record.sums_of_32).into_iter().fold(0, u16::wrapping_add).into();
        if !self.has_wide_records::<S>() {
            return;
        }

        // SAFETY: the caller's promise.
        let wide = unsafe { &mut *self.wide_record(row, segment) };
        for (index, bytes) in bytes.into_iter().enumerate() {
            let [even, odd] = even_and_odd(bytes);
            even.bitcast::<u32x16<S>>().store_array(&mut wide.even[index]);
            odd.bitcast::<u32x16<S>>().store_array(&mut wide.odd[index]);
        }
        let of_16 = add_words(add_words(products[0], products[1]), add_words(products[2], products[3]));
        let corrections = -add_words(of_16, of_16).bitcast::<i32x16<S>>();
        if self.grouping == Grouping::By32 {
            wide.corrections = (corrections.to_float::<f32x16<S>>() - ROUNDER).to_words().split().0.to_array();
        } else {
            wide.corrections[0] = corrections.split().0.to_array().iter().sum::<i32>() as u32;
        }
        wide.scales = scales;
    }

    /// Copies a row of `from`, which has the same columns and grouping.
    ///
    /// # Safety
    /// Both rows must exist. No other thread may use this one, or write that one.
    #[cfg_attr(optimised, inline(always))]
    pub unsafe fn copy_row<S: Simd>(self, _: S, row: usize, from: Self, from_row: usize) {
        for segment in 0..self.cols.div_ceil(SEGMENT) {
            // SAFETY: the caller's promise.
            unsafe {
                self.record(row, segment).copy_from(from.record(from_row, segment), 1);
                if self.has_wide_records::<S>() {
                    self.wide_record(row, segment).copy_from(from.wide_record(from_row, segment), 1);
                }
            }
        }
    }

    /// The values that a row stands for.
    ///
    /// # Safety
    /// The row must exist, and no thread may write it.
    pub unsafe fn restore(self, row: usize) -> Vec<f32> {
        let mut quantised = Quantised { integers: Vec::new(), scales: Vec::new() };
        for segment in 0..self.cols.div_ceil(SEGMENT) {
            // SAFETY: the caller's promise.
            let record = unsafe { &*self.record(row, segment) };
            quantised.integers.extend_from_slice(bytemuck::cast_slice(&record.integers));
            quantised.scales.extend_from_slice(&record.scales[..SEGMENT / self.grouping.width()]);
        }
        quantised.integers.truncate(self.cols.next_multiple_of(BLOCK));
        quantised.restore(self.grouping, self.cols)
    }
}

const _: () = assert!(offset_of!(Record, integers) == 0 && offset_of!(WideRecord, even) == 0);

/// The first and third signed byte of each word as a pair, and the second and fourth.
#[cfg_attr(optimised, inline(always))]
pub(super) fn even_and_odd<S: Simd>(bytes: u32x16<S>) -> [i16x32<S>; 2] {
    let pairs = bytes.bitcast::<i16x32<S>>();
    [(pairs << 8) >> 8, pairs >> 8]
}

/// The sum of each pair.
#[cfg_attr(optimised, inline(always))]
fn add_halves<S: Simd>(pairs: i16x32<S>) -> i32x16<S> {
    let words = pairs.bitcast::<i32x16<S>>();
    ((words << 16) >> 16) + (words >> 16)
}

/// The sums of neighbouring words: those of `a`, then those of `b`.
#[cfg_attr(optimised, inline(always))]
fn add_words<S: Simd>(a: u32x16<S>, b: u32x16<S>) -> u32x16<S> {
    a.unzip_low(b) + a.unzip_high(b)
}

/// The same for words that are pairs.
#[cfg_attr(optimised, inline(always))]
fn add_pairs<S: Simd>(a: u32x16<S>, b: u32x16<S>) -> u32x16<S> {
    (a.unzip_low(b).bitcast::<i16x32<S>>() + a.unzip_high(b).bitcast::<i16x32<S>>()).bitcast()
}

#[cfg_attr(optimised, inline(always))]
fn add_neighbours<S: Simd>(x: i16x32<S>) -> i16x32<S> {
    x.unzip_low(x) + x.unzip_high(x)
}
