//! Packed weights.
//!
//! A *panel* is 32 outputs: two strips, or for gated weights a strip of gates and the strip of their ups. A panel is cut
//! along the sum into *blocks* of one segment. Blocks lie in the order in which a matmul reads them.

mod arrange;
mod compact;
mod in_place;

use std::ops::Range;

pub(super) use self::arrange::SPARE_WORDS;
pub(super) use self::in_place::InPlace;

use super::Cpu;
use super::dot::depth;
use super::isa::{Vectors, vectorize};
use super::memory::{Region, with_scratch};
use super::simd::*;
use crate::Result;
use crate::numerics::{Operand, SEGMENT};
use crate::ops::{Shape, Storage, WeightsSource};

pub(super) const STRIPS: usize = 2;
pub(super) const PANEL: usize = STRIPS * WIDTH;
/// Words in the largest block, once it is expanded.
pub(super) const BLOCK_WORDS: usize = SEGMENT * PANEL;
/// Panels that are tried to see whether a matrix suits the compact form.
const TRIAL_PANELS: usize = 4;

pub(super) struct Packed {
    pub geometry: Geometry,
    words: Region,
    /// The words in that region, which a refill may not all need.
    capacity: usize,
    /// For each panel, the patches that its blocks' headers had no room for. Empty unless the blocks are compact.
    spills: Vec<compact::Spill>,
    /// The bias of each panel's outputs.
    pub bias: Option<Vec<[f32; PANEL]>>,
}

#[derive(Clone, Copy)]
pub(super) struct Geometry {
    pub operand: Operand,
    compact: bool,
    gated: bool,
    /// Rows of one group in the source, and their length.
    rows: usize,
    inputs: usize,
    /// Panels in one group.
    pub panels: usize,
}

/// One segment of one panel.
pub(super) struct Block {
    pub panel: usize,
    /// The inputs that it covers, with padding to a multiple of 16.
    pub inputs: Range<usize>,
    pub steps: usize,
    /// Its stored words.
    pub words: Range<usize>,
}

impl Geometry {
    /// Of one ungated group of plain blocks.
    fn plain(operand: Operand, shape: Shape) -> Self {
        Self {
            operand,
            compact: false,
            gated: false,
            rows: shape.rows,
            inputs: shape.cols,
            panels: shape.rows.div_ceil(PANEL),
        }
    }

    /// Of plain blocks.
    pub fn of(source: &WeightsSource, operand: Operand) -> Self {
        Self { gated: source.gated, ..Self::plain(operand, source.group_shape()) }
    }

    /// The bias of each panel's outputs.
    pub fn bias(self, source: &WeightsSource) -> Option<Vec<[f32; PANEL]>> {
        let bias = source.bias?;
        let of = |panel, column| self.source_row(panel, column).map_or(0.0, |row| bias[row]);
        Some((0..self.panels * source.groups).map(|panel| std::array::from_fn(|column| of(panel, column))).collect())
    }

    fn block_words(self, inputs: usize) -> usize {
        let expanded = inputs / depth(self.operand) * PANEL;
        if self.compact && inputs > 0 { compact::words(expanded) } else { expanded }
    }

    fn panel_words(self) -> usize {
        let padded = self.inputs.next_multiple_of(WIDTH);
        padded / SEGMENT * self.block_words(SEGMENT) + self.block_words(padded % SEGMENT)
    }

    fn words(self, groups: usize) -> usize {
        groups * self.panels * self.panel_words()
    }

    /// The blocks of a panel, counting panels over all groups.
    #[inline(always)]
    pub fn blocks(self, panel: usize) -> impl Iterator<Item = Block> {
        let (padded, mut offset) = (self.inputs.next_multiple_of(WIDTH), panel * self.panel_words());
        (0..padded).step_by(SEGMENT).map(move |start| {
            let inputs = start..padded.min(start + SEGMENT);
            let words = offset..offset + self.block_words(inputs.len());
            offset = words.end;
            Block { panel, steps: inputs.len() / depth(self.operand), inputs, words }
        })
    }

    /// The row of the source behind a column of a panel, unless that column is padding.
    pub fn source_row(self, panel: usize, column: usize) -> Option<usize> {
        let (group, panel) = (panel / self.panels, panel % self.panels);
        let (first, height, row) = match self.gated {
            true => (column / WIDTH * (self.rows / 2), self.rows / 2, panel * WIDTH + column % WIDTH),
            false => (0, self.rows, panel * PANEL + column),
        };
        (row < height).then_some(group * self.rows + first + row)
    }
}

impl Packed {
    pub fn address(&self, word: usize) -> *const u32 {
        self.words.as_ptr().wrapping_add(word)
    }

    pub fn is_compact(&self) -> bool {
        self.geometry.compact
    }

    /// One strip of a block: in place, or expanded into `scratch`. Expanding prefetches `ahead.len()` bytes, which start
    /// `ahead.start` bytes after the block does.
    #[inline(always)]
    pub fn strip<'a, S: Simd>(
        &'a self,
        simd: S,
        (block, strip): (&Block, usize),
        scratch: &'a mut [f32],
        ahead: Range<usize>,
    ) -> &'a [u32] {
        // SAFETY: the block lies in the region, which is written only through `&mut self`.
        let stored = unsafe { std::slice::from_raw_parts(self.address(block.words.start), block.words.len()) };
        let words = block.steps * WIDTH;
        if !self.geometry.compact {
            return &stored[strip * words..][..words];
        }
        let expanded = bytemuck::cast_slice_mut(&mut scratch[..words]);
        compact::expand(simd, stored, &self.spills[block.panel], strip, expanded, ahead);
        expanded
    }
}

impl Cpu {
    pub(super) fn pack_weights(&mut self, source: &WeightsSource) -> Result<Packed> {
        let geometry = self.choose_geometry(source);
        let mut packed = self.allocate_weights(geometry, source.groups)?;
        self.fill_weights(source, &mut packed);
        Ok(packed)
    }

    /// Keeps the memory, unless compact weights are replaced by some that don't suit that form.
    pub(super) fn refill_weights(&mut self, source: &WeightsSource, packed: &mut Packed) -> Result<()> {
        let geometry = self.choose_geometry(source);
        if geometry.words(source.groups) <= packed.capacity {
            packed.geometry = geometry;
        } else {
            *packed = self.allocate_weights(geometry, source.groups)?;
        }
        self.fill_weights(source, packed);
        Ok(())
    }

    /// Blocks of bf16 are compact if a few panels show that to pay.
    fn choose_geometry(&self, source: &WeightsSource) -> Geometry {
        let shape = source.group_shape();
        let plain = Geometry::of(source, source.storage.operand());
        match source.storage {
            Storage::Int8 | Storage::Blocks(_) => unreachable!("integers are packed apart"),
            Storage::F32 => plain,
            Storage::Bf16 => {
                let (tried, all_panels) = (Geometry { compact: true, ..plain }, plain.panels * source.groups);
                let (trials, mut out) = (TRIAL_PANELS.min(all_panels), vec![0; tried.panel_words()]);
                let spill =
                    |trial| pack_panel(self.vectors, source, tried, trial * all_panels / trials, &mut out).len();
                let spilled = (0..trials).map(spill).sum();
                if compact::pays(spilled, trials * PANEL * shape.cols) { tried } else { plain }
            }
        }
    }

    fn allocate_weights(&mut self, geometry: Geometry, groups: usize) -> Result<Packed> {
        let capacity = geometry.words(groups);
        Ok(Packed { geometry, words: self.arena.take(capacity, "weights")?, capacity, spills: Vec::new(), bias: None })
    }

    fn fill_weights(&mut self, source: &WeightsSource, packed: &mut Packed) {
        let (vectors, geometry, words) = (self.vectors, packed.geometry, &packed.words);
        let (all_panels, panel_words) = (geometry.panels * source.groups, geometry.panel_words());
        assert!(geometry.words(source.groups) <= packed.capacity);
        packed.spills = self.team.map(all_panels, panel_words, |panel| {
            // SAFETY: each task has its own panel of the region, which holds them all and is borrowed mutably.
            let out = unsafe { std::slice::from_raw_parts_mut(words.as_ptr().add(panel * panel_words), panel_words) };
            pack_panel(vectors, source, geometry, panel, out)
        });
        packed.bias = geometry.bias(source);
    }
}

fn pack_panel(
    vectors: Vectors,
    source: &WeightsSource,
    geometry: Geometry,
    panel: usize,
    out: &mut [u32],
) -> compact::Spill {
    with_scratch([BLOCK_WORDS, SPARE_WORDS], |[block, rows]| {
        let (block, rows) = (bytemuck::cast_slice_mut(block), bytemuck::cast_slice_mut(rows));
        vectorize!(vectors, simd => pack_blocks(simd, source, geometry, panel, [block, rows], out))
    })
}

#[inline(always)]
fn pack_blocks<S: Simd>(
    simd: S,
    source: &WeightsSource,
    geometry: Geometry,
    panel: usize,
    [expanded, rows]: [&mut [u32]; 2],
    mut out: &mut [u32],
) -> compact::Spill {
    let sources: [_; PANEL] =
        std::array::from_fn(|column| geometry.source_row(panel, column).map(|row| source.locate(row)));
    let mut spill = compact::Spill::new();
    for block in geometry.blocks(panel) {
        let expanded = &mut expanded[..block.steps * PANEL];
        arrange::from_rows(
            simd,
            |column| sources[column],
            (geometry.operand, geometry.inputs),
            &block,
            None,
            [expanded, rows],
        );
        let stored = out.split_off_mut(..block.words.len()).expect("a panel holds its blocks");
        if geometry.compact {
            compact::compress(simd, expanded, stored, &mut spill);
        } else {
            stored.copy_from_slice(expanded);
        }
    }
    spill
}
