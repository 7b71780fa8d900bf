//! Matmul. A task is one panel of weights times a band of rows.
//!
//! Each block of the panel is expanded once into the first-level cache, and every tile of rows runs over it while the
//! next block arrives from memory. The same code serves one row and a thousand.

use std::ops::Range;

use super::Cpu;
use super::activation::glu;
use super::dot::{Dot, Finish, Product, Strip, depth};
use super::integer::{self, Records};
use super::isa::vectorize;
use super::layout::{Encoding, Layout, Sink};
use super::memory::with_scratch;
use super::simd::*;
use super::weights::{BLOCK_WORDS, Geometry, InPlace, PANEL, Packed, SPARE_WORDS, STRIPS};
use crate::numerics::{Operand, Order, SEGMENT};
use crate::ops::{Epilogue, Tensor, Weights};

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
        let bands = self.bands(groups, x_layout, panels);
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
                Some(integer::Product::new(&self.integers, records, packed, self.order.integer_segment()))
            }
            _ => None,
        };
        self.team.run(bands.len() * panels, |task| {
            let (band, panel) = (&bands[task / panels], task % panels);
            with_scratch([scratch, band.rows.len() * PANEL], |[block, sums]| {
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

    /// Cuts groups into bands that suit the cache, and finer if the threads would otherwise run out of tasks.
    fn bands(&self, groups: &[Band], x: Layout, panels: usize) -> Vec<Band> {
        let row_bytes = match x.encoding {
            Some(Encoding::Quantised(_)) => x.cols.div_ceil(SEGMENT) * Records::BYTES_READ,
            floats => 4 * floats.map_or(0, |encoding| encoding.words(x.cols)),
        };
        let for_cache = (BAND_BYTES / row_bytes.max(1)).clamp(BAND_ROWS.start, BAND_ROWS.end);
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
        let depth = depth(self.dot.encoding.operand());
        let piece = self.segment.min(SEGMENT);
        assert!(band.rows.end <= self.x_layout.capacity && self.x_layout.words() <= self.x.len());
        // Only `portable` has whole segments.
        if let (Right::Integers(weights), 1, SEGMENT) = (self.weights, rows, self.segment) {
            let mut totals = [splat(simd, 0.0); STRIPS];
            for block in self.geometry.blocks(band.group * self.geometry.panels + panel) {
                for (col, x) in block.inputs.clone().step_by(WIDTH).zip(scratch.as_chunks_mut().0) {
                    self.x_layout.load(simd, self.x, band.rows.start, col).store_array(x);
                }
                let [first, second] = weights.portable_chains(simd, &block, scratch);
                totals = [totals[0] + first, totals[1] + second];
            }
            return sums.copy_from_slice(bytemuck::cast_slice(&[totals[0].to_array(), totals[1].to_array()]));
        }
        let mut finish = Finish::Store;
        for block in self.geometry.blocks(band.group * self.geometry.panels + panel) {
            let (words, ahead, ahead_bytes) = match self.weights {
                Right::Packed(weights) => {
                    // With few rows, expanding takes a good part of the time, and memory mustn't stand idle during it.
                    let bytes = 4 * block.words.len();
                    let early = if weights.is_compact() && rows <= 8 { bytes / 3 } else { 0 };
                    let words = weights.strips(simd, &block, scratch, PREFETCH_DISTANCE..PREFETCH_DISTANCE + early);
                    let ahead = weights.address(block.words.start).cast::<u8>().wrapping_add(PREFETCH_DISTANCE + early);
                    (words, ahead, (bytes - early) / STRIPS)
                }
                Right::InPlace(weights) => {
                    let (words, ahead, bytes) = weights.strips(simd, &block, scratch);
                    (words, ahead, bytes / STRIPS)
                }
                Right::Integers(weights) => weights.bf16_strips(simd, &block, scratch),
            };
            let piece_bytes = ahead_bytes.div_ceil(block.inputs.len().div_ceil(piece));
            for start in (0..block.inputs.len()).step_by(piece) {
                let strips: [Strip; STRIPS] = std::array::from_fn(|strip| Strip {
                    words: &raw const words[(strip * block.steps + start / depth) * WIDTH],
                    ahead: ahead.wrapping_add(strip * ahead_bytes + start / piece * piece_bytes),
                });
                let product = Product {
                    x: self.x[self.x_layout.offset(band.rows.start, block.inputs.start + start)..].as_ptr(),
                    rows,
                    w: strips.as_ptr(),
                    strips: STRIPS,
                    runs: 1,
                    steps: piece.min(block.inputs.len() - start) / depth,
                    ahead: piece_bytes,
                    out: sums.as_mut_ptr(),
                    out_stride: PANEL,
                    finish,
                };
                // SAFETY: the rows are in `x`, which is padded to whole segments; the steps are in the block; and
                // `sums` has a panel for each row.
                unsafe { self.dot.multiply(&product) };
                finish = if self.segment == Order::UNCUT { Finish::Continue } else { Finish::Add };
            }
        }
        if finish == Finish::Store {
            sums.fill(0.0);
        }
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
        if self.out.records().is_some() {
            for row in band.rows.clone() {
                // SAFETY: each row and panel has one task.
                unsafe { self.out.written(simd, row, panel * width..cols.min((panel + 1) * width)) };
            }
        }
    }
}
