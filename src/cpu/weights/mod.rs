//! Packed weights.
//!
//! A *panel* is 32 outputs: two strips, or for gated weights a strip of gates and the strip of their ups. A panel is cut
//! along the sum into *blocks* of one segment. Blocks lie in the order in which a matmul reads them.

mod compact;

use std::ops::Range;

use fearless_simd::u16x32;

use super::Cpu;
use super::dot::depth;
use super::isa::vectorize;
use super::memory::{Region, with_scratch};
use super::simd::*;
use crate::Result;
use crate::numerics::{OPERAND_FLOOR, Operand, SEGMENT};
use crate::ops::{Elements, WeightsSource};

pub(super) const STRIPS: usize = 2;
pub(super) const PANEL: usize = STRIPS * WIDTH;
/// Words in the largest block, once it is expanded.
pub(super) const BLOCK_WORDS: usize = SEGMENT * PANEL;
/// Panels that are tried to see whether a matrix suits the compact form.
const TRIAL_PANELS: usize = 4;

pub(super) struct Packed {
    pub geometry: Geometry,
    words: Region,
    /// For each panel, the patches that its blocks' headers had no room for. Empty unless the blocks are compact.
    spills: Vec<compact::Spill>,
    /// The bias of each panel's outputs.
    pub bias: Option<Vec<[f32; PANEL]>>,
}

#[derive(Clone, Copy)]
pub(super) struct Geometry {
    operand: Operand,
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
    panel: usize,
    /// The inputs that it covers, with padding to a multiple of 16.
    pub inputs: Range<usize>,
    pub steps: usize,
    /// Its stored words.
    pub words: Range<usize>,
}

impl Geometry {
    fn block_words(self, inputs: usize) -> usize {
        let expanded = inputs / depth(self.operand) * PANEL;
        if self.compact && inputs > 0 { compact::words(expanded) } else { expanded }
    }

    fn panel_words(self) -> usize {
        let padded = self.inputs.next_multiple_of(WIDTH);
        padded / SEGMENT * self.block_words(SEGMENT) + self.block_words(padded % SEGMENT)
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
    fn source_row(self, panel: usize, column: usize) -> Option<usize> {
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

    /// A block as two strips, one after the other: in place, or expanded into `scratch`. Expanding prefetches
    /// `ahead.len()` bytes, which start `ahead.start` bytes after the block does.
    #[inline(always)]
    pub fn strips<'a, S: Simd>(
        &'a self,
        simd: S,
        block: &Block,
        scratch: &'a mut [f32],
        ahead: Range<usize>,
    ) -> &'a [u32] {
        // SAFETY: the block lies in the region, which nothing writes once it is packed.
        let stored = unsafe { std::slice::from_raw_parts(self.address(block.words.start), block.words.len()) };
        if !self.geometry.compact {
            return stored;
        }
        let expanded = bytemuck::cast_slice_mut(&mut scratch[..block.steps * PANEL]);
        compact::expand(simd, stored, &self.spills[block.panel], expanded, ahead);
        expanded
    }
}

impl Cpu {
    pub(super) fn pack_weights(&mut self, source: &WeightsSource) -> Result<Packed> {
        let (vectors, shape) = (self.vectors, source.group_shape());
        let (operand, gated, panels) = (source.operand, source.gated, shape.rows.div_ceil(PANEL));
        let mut geometry = Geometry {
            operand,
            compact: operand == Operand::Bf16,
            gated,
            rows: shape.rows,
            inputs: shape.cols,
            panels,
        };
        let all_panels = panels * source.groups;
        let pack = |geometry: Geometry, panel: usize, out: &mut [u32]| {
            with_scratch([BLOCK_WORDS, WIDTH * SEGMENT], |[block, rows]| {
                let (block, rows) = (bytemuck::cast_slice_mut(block), bytemuck::cast_slice_mut(rows));
                vectorize!(vectors, simd => pack_panel(simd, source, geometry, panel, [block, rows], out))
            })
        };

        if geometry.compact {
            let trials = TRIAL_PANELS.min(all_panels);
            let mut out = vec![0; geometry.panel_words()];
            let spilled: usize =
                (0..trials).map(|trial| pack(geometry, trial * all_panels / trials, &mut out).len()).sum();
            geometry.compact = compact::pays(spilled, trials * PANEL * shape.cols);
        }

        let panel_words = geometry.panel_words();
        let words = self.arena.take(all_panels * panel_words, "weights")?;
        let spills = self.team.map(all_panels, panel_words, |panel| {
            // SAFETY: each task has its own panel of the new region.
            let out = unsafe { std::slice::from_raw_parts_mut(words.as_ptr().add(panel * panel_words), panel_words) };
            pack(geometry, panel, out)
        });
        let bias = source.bias.map(|bias| {
            let of = |panel, column| geometry.source_row(panel, column).map_or(0.0, |row| bias[row]);
            (0..all_panels).map(|panel| std::array::from_fn(|column| of(panel, column))).collect()
        });
        Ok(Packed { geometry, words, spills, bias })
    }
}

#[inline(always)]
fn pack_panel<S: Simd>(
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
        let inputs = block.inputs.start..geometry.inputs.min(block.inputs.end);
        for (strip, sources) in expanded.chunks_exact_mut(block.steps * WIDTH).zip(sources.chunks_exact(WIDTH)) {
            for (row, source) in rows.chunks_exact_mut(SEGMENT).zip(sources) {
                copy_row(*source, inputs.clone(), geometry.operand, &mut row[..block.steps]);
            }
            rows_to_strip(simd, rows, geometry.operand, strip);
        }
        let stored = out.split_off_mut(..block.words.len()).expect("a panel holds its blocks");
        if geometry.compact {
            compact::compress(simd, expanded, stored, &mut spill);
        } else {
            stored.copy_from_slice(expanded);
        }
    }
    spill
}

/// Copies `inputs` of a source row to `words`, two to a word if they are bf16, with zeros after them.
fn copy_row(source: Option<(Elements, usize)>, inputs: Range<usize>, operand: Operand, words: &mut [u32]) {
    let Some((elements, start)) = source else { return words.fill(0) };
    words[inputs.len() / depth(operand)..].fill(0);
    match elements {
        Elements::Bf16(values) if operand == Operand::Bf16 => {
            bytemuck::cast_slice_mut(words)[..inputs.len()].copy_from_slice(&values[start..][inputs]);
        }
        _ => elements.widen(start + inputs.start, &mut bytemuck::cast_slice_mut(words)[..inputs.len()]),
    }
}

/// Transposes 16 rows of words. bf16 weights get the operand floor, and each pair is swapped into a kernel's order.
#[inline(always)]
fn rows_to_strip<S: Simd>(simd: S, rows: &[u32], operand: Operand, strip: &mut [u32]) {
    for (index, square) in strip.chunks_mut(WIDTH * WIDTH).enumerate() {
        let mut vectors = [u32x16::splat(simd, 0); WIDTH];
        for (row, words) in vectors.iter_mut().enumerate() {
            *words = u32x16::from_slice(simd, &rows[row * SEGMENT + index * WIDTH..][..WIDTH]);
            if operand == Operand::Bf16 {
                let halves: u16x32<S> = ((*words << 16) | (*words >> 16)).bitcast();
                let small = (halves & 0x7fff).simd_lt((OPERAND_FLOOR.to_bits() >> 16) as u16);
                *words = small.select(u16x32::splat(simd, 0), halves).bitcast();
            }
        }
        transpose(&mut vectors);
        for (words, step) in vectors.iter().zip(square.chunks_exact_mut(WIDTH)) {
            words.store_slice(step);
        }
    }
}
