//! Matmul. A task is one panel of weights times a band of rows.
//!
//! Each block of the panel is expanded once into the first-level cache, and every tile of rows runs over it while the
//! next block arrives from memory. The same code serves one row and a thousand.

use std::ops::Range;

use super::Cpu;
use super::activation::glu;
use super::dot::{Dot, Finish, Product, Strip, depth};
use super::integer;
use super::isa::{Isa, vectorize};
use super::layout::{Layout, Sink};
use super::memory::with_scratch;
use super::simd::*;
use super::weights::{BLOCK_WORDS, Block, Geometry, InPlace, PANEL, Packed, SPARE_WORDS, STRIPS};
use crate::numerics::{Operand, Order, SEGMENT};
use crate::ops::{Epilogue, Format, Tensor, Weights};

/// A band's operands should stay in the second-level cache while the panels pass.
const BAND_BYTES: usize = 384 << 10;
/// But a band must be tall enough to repay expanding the weights, and its sums should stay small.
const BAND_ROWS: Range<usize> = 96..264;
/// The tallest tile of floats. Bands are multiples of it.
const TILE_ROWS: usize = 12;
/// How many bytes ahead of its reading a thread prefetches weights.
const PREFETCH_DISTANCE: usize = 16 << 10;

/// Consecutive rows that meet one group of the weights.
#[derive(Clone)]
pub(super) struct Band {
    pub group: usize,
    pub rows: Range<usize>,
}

/// The right side of a matmul.
#[derive(Clone, Copy)]
pub(super) enum Right<'a> {
    Packed(&'a Packed),
    InPlace(&'a InPlace<'a>),
    /// Times floats these can only be MXFP4.
    Integers(&'a integer::Packed),
}

impl<'a> From<&'a Weights> for Right<'a> {
    fn from(weights: &'a Weights) -> Self {
        match weights.storage.operand() {
            Operand::Int8 => Self::Integers(weights.data.get()),
            Operand::Bf16 | Operand::F32 => Self::Packed(weights.data.get()),
        }
    }
}

struct Matmul<'a> {
    dot: &'a Dot,
    x: &'a [f32],
    x_layout: Layout,
    weights: Right<'a>,
    geometry: Geometry,
    segment: usize,
    epilogue: Epilogue,
    out: Sink<'a>,
}

impl Cpu {
    /// Multiplies each of `groups`, which must not share rows.
    pub(super) fn multiply(
        &mut self,
        x: &Tensor,
        groups: &[Band],
        weights: Right,
        epilogue: Epilogue,
        out: &mut Tensor,
    ) {
        let (geometry, scratch) = match weights {
            Right::Packed(packed) => (packed.geometry, BLOCK_WORDS),
            Right::InPlace(matrix) => (matrix.geometry(), BLOCK_WORDS + SPARE_WORDS),
            Right::Integers(packed) => (packed.geometry, BLOCK_WORDS),
        };
        let (panels, x_layout) = (geometry.panels, self.layout(x));
        // Arranging a block costs more than rows from the last cache do. AVX2 is slow enough never to wait for those, and
        // rows of integers are short enough.
        let is_tall =
            self.isa == Isa::Avx2 || matches!(weights, Right::InPlace(_)) || matches!(x.format(), Format::Quantised(_));
        let bands = self.bands(groups, x_layout, panels, is_tall);
        let (vectors, out) = (self.vectors, self.sink(out));
        let out = if epilogue == Epilogue::Add { out } else { out.write_only() };
        let dot = self.dots.of(geometry.operand);
        let matmul =
            Matmul { dot, x: x.host(), x_layout, weights, geometry, segment: self.order.segment, epilogue, out };
        let integers = match (weights, x_layout.records(x.host().as_ptr())) {
            (Right::Integers(packed), Some(records)) => {
                assert!(
                    bands.iter().all(|band| band.rows.end <= x_layout.capacity) && x_layout.words() <= x.host().len()
                );
                let heights = bands.iter().map(|band| band.rows.len());
                Some(integer::Product::new(&self.integers, records, packed, self.order.integer_segment(), heights))
            }
            _ => None,
        };
        self.team.run(bands.len() * panels, |task| {
            let (band, panel) = (&bands[task / panels], task % panels);
            with_scratch([scratch, (band.rows.len() + 1) * PANEL], |[block, sums]| {
                vectorize!(vectors, simd => {
                    match &integers {
                        // SAFETY: the rows are in `x` by the assertion, and `Device` has checked its columns.
                        Some(product) => unsafe { product.sum(simd, band.rows.clone(), band.group * panels + panel, block, sums) },
                        None => matmul.sum(simd, band, panel, block, sums),
                    }
                    matmul.finish(simd, band, panel, sums);
                });
            });
        });
    }

    /// Cuts groups into bands that suit the cache, or the tallest, and finer if the threads would otherwise run out of tasks.
    fn bands(&self, groups: &[Band], x: Layout, panels: usize, is_tall: bool) -> Vec<Band> {
        let row_bytes = 4 * x.encoding.map_or(0, |encoding| encoding.words(x.cols));
        let for_cache =
            if is_tall { BAND_ROWS.end } else { (BAND_BYTES / row_bytes.max(1)).clamp(BAND_ROWS.start, BAND_ROWS.end) };
        let for_threads = (4 * self.team.threads()).div_ceil((panels * groups.len()).max(1));
        let cut = |Band { group, rows }: Band| {
            let count = rows.len().div_ceil(for_cache).max(for_threads);
            let height = rows.len().div_ceil(count).next_multiple_of(TILE_ROWS).max(TILE_ROWS);
            rows.clone().step_by(height).map(move |start| Band { group, rows: start..rows.end.min(start + height) })
        };
        groups.iter().cloned().flat_map(cut).collect()
    }
}

impl Matmul<'_> {
    /// Sets `sums` to the dots of a band's rows with a panel's outputs.
    #[inline(always)]
    fn sum<S: Simd>(&self, simd: S, band: &Band, panel: usize, scratch: &mut [f32], sums: &mut [f32]) {
        let rows = band.rows.len();
        assert!(band.rows.end <= self.x_layout.capacity && self.x_layout.words() <= self.x.len());
        if self.x_layout.cols == 0 {
            return sums.fill(0.0);
        }
        // A whole expanded block would not stay in a first-level cache of 32 KiB, beside the weights that are arriving.
        let together = if let Right::Packed(_) = self.weights { self.dot.strips_in_tile(rows, STRIPS) } else { STRIPS };
        for block in self.geometry.blocks(band.group * self.geometry.panels + panel) {
            // Only `portable` has whole segments.
            if let (Right::Integers(weights), 1, SEGMENT) = (self.weights, rows, self.segment)
                && self.add_from_codes(simd, weights, (band, &block), sums)
            {
                continue;
            }
            for first in [0, 1].into_iter().filter(|&first| first + together <= STRIPS) {
                let (strips, ahead_bytes) = self.strips(simd, (&block, first..first + together), rows, scratch);
                // SAFETY: the rows are in `x` by the assertion, and `sums` has a panel for each.
                unsafe { self.add_block(band, &block, (&strips[..together], ahead_bytes), &mut sums[first * WIDTH..]) };
            }
        }
    }

    /// Makes some strips of a block ready for the dot, which should prefetch the returned bytes for each.
    #[inline(always)]
    fn strips<S: Simd>(
        &self,
        simd: S,
        (block, wanted): (&Block, Range<usize>),
        rows: usize,
        scratch: &mut [f32],
    ) -> ([Strip; STRIPS], usize) {
        let strip_words = block.steps * WIDTH;
        let (words, ahead, bytes) = match self.weights {
            Right::Packed(weights) => {
                // With few rows, expanding takes a good part of the time, and memory mustn't stand idle during it.
                let bytes = 4 * block.words.len() / STRIPS;
                let early = if weights.is_compact() && rows <= 8 { bytes / 3 } else { 0 };
                let start = PREFETCH_DISTANCE + wanted.start * bytes;
                let late = weights.address(block.words.start).cast::<u8>().wrapping_add(start + wanted.len() * early);
                let mut strips = [Strip { words: std::ptr::null(), ahead: late }; STRIPS];
                for (index, strip) in wanted.enumerate() {
                    let ahead = start + index * early..start + (index + 1) * early;
                    let words =
                        weights.strip(simd, (block, strip), &mut scratch[index * strip_words..], ahead).as_ptr();
                    strips[index] = Strip { words, ahead: late.wrapping_add(index * (bytes - early)) };
                }
                return (strips, bytes - early);
            }
            Right::InPlace(weights) => {
                let (words, ahead, bytes) = weights.strips(simd, block, scratch);
                (words, ahead, bytes / STRIPS)
            }
            Right::Integers(weights) => weights.bf16_strips(simd, block, scratch),
        };
        let strip =
            |index| Strip { words: words[index * strip_words..].as_ptr(), ahead: ahead.wrapping_add(index * bytes) };
        ([strip(0), strip(1)], bytes)
    }

    /// Takes the chains of some strips through a block.
    ///
    /// # Safety
    /// The rows must be in `x`, the strips must hold the block's steps, and `sums` must have a panel for each row.
    #[inline(always)]
    unsafe fn add_block(&self, band: &Band, block: &Block, (strips, ahead_bytes): (&[Strip], usize), sums: &mut [f32]) {
        let later = if self.segment == Order::UNCUT { Finish::Continue } else { Finish::Add };
        let whole = Product {
            x: self.x[self.x_layout.offset(band.rows.start, block.inputs.start)..].as_ptr(),
            rows: band.rows.len(),
            w: strips.as_ptr(),
            strips: strips.len(),
            runs: 1,
            steps: block.steps,
            ahead: ahead_bytes,
            out: sums.as_mut_ptr(),
            out_stride: PANEL,
            finish: if block.inputs.start == 0 { Finish::Store } else { later },
        };
        if self.segment >= SEGMENT {
            // SAFETY: the caller's promise, and `x` is padded to whole segments.
            return unsafe { self.dot.multiply(&whole) };
        }
        // The control cuts the block into pieces.
        let (depth, ahead) =
            (depth(self.dot.encoding.operand()), ahead_bytes.div_ceil(block.inputs.len().div_ceil(self.segment)));
        for (index, start) in (0..block.inputs.len()).step_by(self.segment).enumerate() {
            let pieces = [strips[0], strips[strips.len() - 1]].map(|strip| Strip {
                words: strip.words.wrapping_add(start / depth * WIDTH),
                ahead: strip.ahead.wrapping_add(index * ahead),
            });
            let piece = Product {
                x: whole.x.wrapping_add(self.dot.encoding.words(start)),
                w: pieces.as_ptr(),
                steps: self.segment.min(block.inputs.len() - start) / depth,
                ahead,
                finish: if index == 0 { whole.finish } else { later },
                ..whole
            };
            // SAFETY: as above.
            unsafe { self.dot.multiply(&piece) };
        }
    }

    /// Adds a block of MXFP4 for a single row, which would not repay expanding it. Returns false, and changes nothing, if
    /// that way doesn't suit its values.
    #[inline(always)]
    fn add_from_codes<S: Simd>(
        &self,
        simd: S,
        weights: &integer::Packed,
        (band, block): (&Band, &Block),
        sums: &mut [f32],
    ) -> bool {
        let x = &self.x[self.x_layout.offset(band.rows.start, block.inputs.start)..];
        let Some(chains) = weights.portable_chains(simd, block, (x, self.dot.encoding)) else { return false };
        for (chain, sums) in chains.into_iter().zip(sums.as_chunks_mut().0) {
            let before = if block.inputs.start == 0 { splat(simd, 0.0) } else { f32x16::load_array_ref(simd, sums) };
            (before + chain).store_array(sums);
        }
        true
    }

    /// Adds the bias and runs the epilogue.
    #[inline(always)]
    fn finish<S: Simd>(&self, simd: S, band: &Band, panel: usize, sums: &[f32]) {
        let (cols, sums) = (self.out.cols(), sums.as_chunks::<PANEL>().0);
        let bias = match self.weights {
            Right::Packed(Packed { bias, .. }) | Right::Integers(integer::Packed { bias, .. }) => {
                bias.as_ref().map(|bias| &bias[band.group * self.geometry.panels + panel][..])
            }
            Right::InPlace(matrix) => matrix.bias.map(|bias| &bias[panel * PANEL..]),
        };
        let gated = self.epilogue.is_gated();
        let width = if gated { WIDTH } else { PANEL };
        for (strip, col) in (panel * width..cols.min((panel + 1) * width)).step_by(WIDTH).enumerate() {
            self.out.specialised(
                #[inline(always)]
                |out| {
                    for (row, sums) in band.rows.clone().zip(sums) {
                        let (mut y, mut up) = (load(simd, sums, strip * WIDTH, 0.0), load(simd, sums, WIDTH, 0.0));
                        if let Some(bias) = bias {
                            y += load(simd, bias, strip * WIDTH, 0.0);
                            if gated {
                                up += load(simd, bias, WIDTH, 0.0);
                            }
                        }
                        // The next panel's outputs are likely this thread's too, and rows lie too far apart for the
                        // hardware to foresee them.
                        out.prefetch(row, col + width);
                        // SAFETY: only this task has these rows and this panel.
                        unsafe {
                            match self.epilogue {
                                Epilogue::Store => out.store(row, col, cols, y),
                                Epilogue::Add => out.add(row, col, y),
                                Epilogue::Gelu => out.store(row, col, cols, gelu(y)),
                                gated => out.store(row, col, cols, glu(gated, y, up)),
                            }
                        }
                    }
                },
            );
        }
        // SAFETY: each band and panel has one task.
        unsafe { self.out.written(simd, band.rows.clone(), panel * width..cols.min((panel + 1) * width)) };
    }
}
