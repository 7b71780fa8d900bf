//! How tensors lie in memory, and writing to one from many threads.
//!
//! Operands are stored segment by segment: all rows' first 256 columns, then all rows' next 256. A kernel then reaches
//! a dozen rows at constant offsets from one pointer, and reads the tensor front to back.

use std::marker::PhantomData;
use std::ops::Range;

use super::integer::Records;
use super::memory::{Purpose, prefetch, stream};
use super::simd::*;
use crate::numerics::integer::Grouping;
use crate::numerics::{Operand, SEGMENT};
use crate::ops::Format;

const STREAMING_BYTES: usize = 8 << 20;

/// The form of the operands that a dot kernel reads from its left side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Encoding {
    /// One rounded f32 to a word.
    Wide(Operand),
    /// Two bf16 to a word, the earlier in the high half, because `vdpbf16ps` takes that half first.
    Paired,
    /// Unrounded f32, followed by the [`Records`] that are made of them.
    Quantised(Grouping),
}

impl Encoding {
    #[inline(always)]
    pub fn operand(self) -> Operand {
        match self {
            Self::Wide(operand) => operand,
            Self::Paired => Operand::Bf16,
            Self::Quantised(_) => Operand::F32,
        }
    }

    /// The words that `cols` operands take.
    #[inline(always)]
    pub const fn words(self, cols: usize) -> usize {
        if matches!(self, Self::Paired) { cols / 2 } else { cols }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    /// Absent for a plain, row-major tensor.
    pub encoding: Option<Encoding>,
    pub capacity: usize,
    pub cols: usize,
}

impl Layout {
    /// `bf16` is the encoding of bf16 operands on this instruction set.
    pub fn new(format: Format, bf16: Encoding, capacity: usize, cols: usize) -> Self {
        let encoding = match format {
            Format::Plain => None,
            Format::Operand(Operand::Bf16) => Some(bf16),
            Format::Operand(operand) => Some(Encoding::Wide(operand)),
            Format::Quantised(grouping) => Some(Encoding::Quantised(grouping)),
        };
        Self { encoding, capacity, cols }
    }

    /// Words in the whole tensor. The padding of operands is zero from the start, and is never written.
    pub fn words(self) -> usize {
        match self.encoding {
            None => self.capacity * self.cols,
            Some(Encoding::Quantised(_)) => {
                self.capacity * self.cols.div_ceil(SEGMENT) * Records::WORDS + Records::SPARE_WORDS
            }
            Some(encoding) => self.capacity * encoding.words(self.cols.next_multiple_of(SEGMENT)),
        }
    }

    /// The records of a tensor that starts at `words`, if it is quantised.
    #[inline(always)]
    pub fn records(self, words: *const f32) -> Option<Records> {
        let Some(Encoding::Quantised(grouping)) = self.encoding else { return None };
        Some(Records::new(words, self.capacity, self.cols, grouping))
    }

    /// The word that holds an element.
    #[inline(always)]
    pub fn offset(self, row: usize, col: usize) -> usize {
        match self.encoding {
            None => row * self.cols + col,
            Some(encoding) => encoding.words((col / SEGMENT * self.capacity + row) * SEGMENT + col % SEGMENT),
        }
    }

    /// The 16 values of a row from `col`, a multiple of 16, with zeros past its end.
    #[inline(always)]
    pub fn load<S: Simd>(self, simd: S, words: &[f32], row: usize, col: usize) -> f32x16<S> {
        let offset = self.offset(row, col);
        match self.encoding {
            None => load(simd, &words[..(row + 1) * self.cols], offset, 0.0),
            Some(Encoding::Wide(_) | Encoding::Quantised(_)) => load(simd, words, offset, 0.0),
            Some(Encoding::Paired) => {
                let [even, odd] = unpair(load(simd, words, offset, 0.0).to_bits());
                even.zip_low(odd)
            }
        }
    }
}

/// An output that the tasks of an op write side by side, each to its own elements.
#[derive(Clone, Copy)]
pub(super) struct Sink<'a> {
    words: *mut f32,
    rows: usize,
    layout: Layout,
    /// Whether whole vectors are stored past the caches.
    streams: bool,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: the methods that touch memory are unsafe, and leave it to their callers to keep threads apart.
unsafe impl Sync for Sink<'_> {}

impl<'a> Sink<'a> {
    pub fn new(words: &'a mut [f32], rows: usize, layout: Layout) -> Self {
        assert!(rows <= layout.capacity && layout.words() <= words.len());
        Self { words: words.as_mut_ptr(), rows, layout, streams: false, borrow: PhantomData }
    }

    /// For an op whose tasks store each element once and never read it. A plain output too large for the caches then
    /// goes straight to memory.
    pub fn write_only(self) -> Self {
        let lines = self.layout.encoding.is_none()
            && self.layout.cols.is_multiple_of(WIDTH)
            && self.words.align_offset(64) == 0;
        Self { streams: lines && 4 * self.rows * self.layout.cols >= STREAMING_BYTES, ..self }
    }

    /// Starts to fetch a line that is about to be written.
    #[inline(always)]
    pub fn prefetch(self, row: usize, col: usize) {
        if !self.streams {
            prefetch(self.address(row, col), Purpose::Write);
        }
    }

    #[inline(always)]
    pub fn records(self) -> Option<Records> {
        self.layout.records(self.words)
    }

    pub fn cols(self) -> usize {
        self.layout.cols
    }

    #[inline(always)]
    pub fn address(self, row: usize, col: usize) -> *mut f32 {
        self.words.wrapping_add(self.layout.offset(row, col))
    }

    /// Runs a copy of `work` that is compiled for this sink's format, so that its loops don't ask at each store.
    #[inline(always)]
    pub fn specialised(self, mut work: impl FnMut(Self)) {
        let known = |encoding| Self { layout: Layout { encoding, ..self.layout }, ..self };
        match self.layout.encoding {
            None => work(known(None)),
            Some(Encoding::Paired) => work(known(Some(Encoding::Paired))),
            Some(wide) => work(known(Some(Encoding::Wide(wide.operand())))),
        }
    }

    /// Writes the columns `cols` of a row. `values(i)` gives the 16 that start `i` after the first.
    ///
    /// # Safety
    /// As for [`store`](Self::store) and [`written`](Self::written).
    #[inline(always)]
    pub unsafe fn store_row<S: Simd>(self, row: usize, cols: Range<usize>, values: impl Fn(usize) -> f32x16<S>) {
        let mut token = None;
        self.specialised(
            #[inline(always)]
            |out| {
                for index in (0..cols.len().div_ceil(WIDTH)).map(|vector| vector * WIDTH) {
                    let x = values(index);
                    token = Some(x.simd);
                    // SAFETY: the caller's promise.
                    unsafe { out.store(row, cols.start + index, cols.end, x) };
                }
            },
        );
        if let Some(simd) = token {
            // SAFETY: the caller's promise.
            unsafe { self.written(simd, row..row + 1, cols) };
        }
    }

    /// Must follow the [`store`](Self::store)s to some columns of some rows, if the output may be quantised.
    ///
    /// # Safety
    /// An op must report each column of a row exactly once, and always among the same rows. There must be some.
    #[inline(always)]
    pub unsafe fn written<S: Simd>(self, simd: S, rows: Range<usize>, cols: Range<usize>) {
        if let Some(records) = self.records() {
            assert!(rows.start < rows.end && rows.end <= self.rows && cols.end <= self.layout.cols);
            // SAFETY: they are in bounds by the assertion, and the rest is the caller's promise.
            unsafe { records.written(simd, rows, cols) };
        }
    }

    /// Writes `x` to a row from `col` on, stopping before the column `end`, rounded as the format requires.
    ///
    /// # Safety
    /// No other thread may use those elements during the op.
    #[inline(always)]
    pub unsafe fn store<S: Simd>(self, row: usize, col: usize, end: usize, x: f32x16<S>) {
        assert!(row < self.rows && end <= self.layout.cols);
        let x = round(x, self.layout.encoding.map_or(Operand::F32, Encoding::operand));
        let address = self.address(row, col);
        // SAFETY: the elements are in bounds by the assertion, and this thread's by the caller's promise. Aligned
        // vectors never straddle a segment.
        unsafe {
            if col + WIDTH > end || (self.layout.encoding.is_some() && !col.is_multiple_of(WIDTH)) {
                self.store_lanes(row, col..end, x.to_array());
            } else if self.layout.encoding == Some(Encoding::Paired) {
                *address.cast() = pair(x, x).split().0.to_array();
            } else if self.streams && col.is_multiple_of(WIDTH) {
                stream(address.cast(), x.to_array());
            } else {
                *address.cast() = x.to_array();
            }
        }
    }

    /// Adds `x` to a row of a plain tensor from `col` on.
    ///
    /// # Safety
    /// As for [`store`](Self::store).
    #[inline(always)]
    pub unsafe fn add<S: Simd>(self, row: usize, col: usize, x: f32x16<S>) {
        assert!(row < self.rows && col < self.layout.cols && self.layout.encoding.is_none());
        let len = WIDTH.min(self.layout.cols - col);
        // SAFETY: the elements are in bounds by the assertion, and this thread's by the caller's promise.
        let values = unsafe { std::slice::from_raw_parts_mut(self.address(row, col), len) };
        store(canonical(load(x.simd, values, 0, 0.0) + x), values, 0);
    }

    #[cold]
    unsafe fn store_lanes(self, row: usize, cols: Range<usize>, lanes: [f32; WIDTH]) {
        for (col, x) in cols.zip(lanes) {
            let address = self.address(row, col);
            // SAFETY: as in `store`. Only the element's own half of a paired word is written.
            unsafe {
                match self.layout.encoding {
                    Some(Encoding::Paired) => *address.cast::<u16>().add(1 - col % 2) = (x.to_bits() >> 16) as u16,
                    _ => *address = x,
                }
            }
        }
    }
}
