//! Running the kernels over a panel, and looking up one of its rows.

use std::mem::offset_of;
use std::ops::Range;
use std::ptr::null;

use super::expand::{Ahead, Expanded, expand};
use super::input::{Record, Records, WideRecord};
use super::pack::{Packed, block_words, segments};
use super::plan::{Method, Plan, Rows};
use super::tile::Tile;
use super::{Kernels, STEP};
use crate::cpu::simd::*;
use crate::cpu::weights::PANEL;
use crate::numerics::SEGMENT;
use crate::numerics::integer::{BLOCK, Grouping, unrotate};
use crate::ops::{Format, SUB_BLOCK};

/// How many bytes ahead of its reading a thread prefetches weights.
pub(super) const PREFETCH_DISTANCE: usize = 4 << 10;

/// One integer matmul.
pub(in crate::cpu) struct Product<'a> {
    weights: &'a Packed,
    x: Records,
    /// Inputs in a chain, if the control cuts them.
    cut: Option<usize>,
    /// For each coding, the plan for each kind of [`Rows`].
    plans: Vec<[Plan; 3]>,
}

impl<'a> Product<'a> {
    pub fn new(kernels: &Kernels, x: Records, weights: &'a Packed, segment: usize) -> Self {
        let cut = (segment < SEGMENT).then_some(segment);
        let plans = |&coding| Rows::ALL.map(|rows| Plan::new(kernels, coding, x.grouping, rows, cut.is_some()));
        Self { weights, x, cut, plans: weights.codings.iter().map(plans).collect() }
    }

    /// Sets `sums` to the dots of some rows with a panel's outputs.
    ///
    /// # Safety
    /// The rows must be in the input, which must have the weights' columns.
    #[cfg_attr(optimised, inline(always))]
    pub unsafe fn sum<S: Simd>(
        &self,
        simd: S,
        rows: Range<usize>,
        panel: usize,
        scratch: &mut [f32],
        sums: &mut [f32],
    ) {
        let (expanded, sums) = (Expanded::in_scratch(scratch), &mut sums[..rows.len() * PANEL]);
        let (panel, height) = (&self.weights.panels[panel], Rows::of(rows.len()));
        let mut words = self.weights.words_of(panel);
        sums.fill(0.0);
        for (segment, len) in segments(self.weights.len) {
            for strip in &self.weights.strips[panel.strips.clone()] {
                let plan = &self.plans[strip.coding][height as usize];
                let block = words.split_off(..block_words(plan.coding, len)).expect("a panel holds its blocks");
                let mut ahead = Ahead(block.as_ptr().cast::<u8>().wrapping_add(PREFETCH_DISTANCE));
                let end = ahead.0.addr() + size_of_val(block);
                let steps = expand(simd, plan, (block, len), expanded, &mut ahead);
                let operands = Operands { plan, x: self.x, row: rows.start, segment, steps, expanded };
                // SAFETY: the caller's promise, and `sums` has a panel for each row.
                unsafe {
                    match self.cut {
                        None => {
                            let tile = Tile { ahead: ahead.0, ..operands.tile(0..len, &mut sums[strip.column..]) };
                            run(plan, tile, rows.len(), end - ahead.0.addr());
                        }
                        Some(cut) => operands.add_pieces(len, cut, strip.column, sums),
                    }
                }
            }
        }
        for sums in sums.as_chunks_mut().0 {
            (f32x16::load_array_ref(simd, sums) + 0.0).store_array(sums);
        }
    }
}

/// An expanded block, and the records that it meets.
struct Operands<'a> {
    plan: &'a Plan,
    x: Records,
    row: usize,
    segment: usize,
    steps: *const u32,
    expanded: &'a Expanded,
}

impl Operands<'_> {
    /// The tile for some of the segment's inputs. It prefetches nothing.
    #[cfg_attr(optimised, inline(always))]
    fn tile(&self, inputs: Range<usize>, out: &mut [f32]) -> Tile {
        let (&Plan { coding, method, zero, .. }, expanded, first) = (self.plan, self.expanded, inputs.start);
        // Every whole length is a power of two.
        let count = |inputs: usize, whole: usize| inputs.wrapping_add(whole - 1) >> whole.trailing_zeros();
        let group = self.plan.group.min(inputs.len());
        let [first_group, first_run, first_pair] =
            [self.plan.group, self.plan.run, self.plan.pair].map(|whole| first >> whole.trailing_zeros());
        let (record, starts, scales) = if method == Method::Wide {
            let record = self.x.wide_record(self.row, self.segment).cast::<u32>();
            (record, offset_of!(WideRecord, corrections), offset_of!(WideRecord, scales))
        } else {
            let starts = match self.plan.run {
                SUB_BLOCK => offset_of!(Record, halves_of_16),
                BLOCK => offset_of!(Record, halves_of_32),
                _ => offset_of!(Record, sum),
            };
            (self.x.record(self.row, self.segment).cast(), starts, offset_of!(Record, scales))
        };
        let sums =
            if self.plan.pair == BLOCK { offset_of!(Record, sums_of_16) } else { offset_of!(Record, sums_of_32) };
        let word = |field: usize, index: usize| record.wrapping_byte_add(field).wrapping_add(index).cast_const();
        Tile {
            x: word(0, first / STEP),
            w: self.steps.wrapping_add(first / STEP * WIDTH),
            groups: count(inputs.len(), self.plan.group),
            blocks: group / BLOCK,
            table: self.plan.table.as_ptr(),
            x_starts: if zero > 0 || method == Method::Wide { word(starts, first_run) } else { null() },
            w_starts: expanded.starts.as_ptr().cast(),
            sub_scales: coding.sub_width.map_or(null(), |_| expanded.sub_scales[first_run..].as_ptr().cast()),
            pairs: if coding.has_offsets { count(group, self.plan.pair) } else { 0 },
            x_sums: word(sums, first_pair),
            sub_offsets: expanded.sub_offsets[first_pair..].as_ptr().cast(),
            x_scales: word(scales, first_group),
            w_scales: expanded.scales[first_group..].as_ptr().cast(),
            out: out.as_mut_ptr().cast(),
            ahead: null(),
            ahead_bytes: 0,
        }
    }

    /// The control: each `cut` inputs are a chain of their own, which is then added to `sums`.
    ///
    /// # Safety
    /// There must be a record for each row of `sums`.
    #[inline(never)]
    unsafe fn add_pieces(&self, len: usize, cut: usize, column: usize, sums: &mut [f32]) {
        const ROWS: usize = 4;
        for (index, sums) in sums.chunks_mut(ROWS * PANEL).enumerate() {
            let operands = Self { row: self.row + index * ROWS, ..*self };
            for first in (0..len).step_by(cut) {
                let mut chains = [0.0; ROWS * PANEL];
                let tile = operands.tile(first..len.min(first + cut), &mut chains[column..]);
                // SAFETY: the caller's promise.
                unsafe { run(self.plan, tile, sums.len() / PANEL, 0) };
                sums.iter_mut().zip(chains).for_each(|(sum, chain)| *sum += chain);
            }
        }
    }
}

/// Runs `rows` rows in the tallest tiles that fit. Between them they prefetch `bytes`.
///
/// # Safety
/// All that `tile` describes must be readable for that many rows, and their output this thread's.
#[cfg_attr(optimised, inline(always))]
unsafe fn run(plan: &Plan, mut tile: Tile, mut rows: usize, bytes: usize) {
    let (tallest, blocks) = (plan.kernels[0].0 as u32, (tile.groups * tile.blocks) as u32);
    tile.ahead_bytes = (bytes as u32).div_ceil(blocks * (rows as u32).div_ceil(tallest)) as usize;
    let row_bytes = if plan.method == Method::Wide { size_of::<WideRecord>() } else { size_of::<Record>() };
    for &(height, kernel) in plan.kernels {
        if rows < height {
            continue;
        }
        let count = if rows < 2 * height { 1 } else { (rows as u32 / height as u32) as usize };
        // SAFETY: the caller's promise, and holding a kernel proves that the CPU can run it.
        unsafe { kernel(&tile, count) };
        rows -= height * count;
        if rows == 0 {
            return;
        }
        for word in [&mut tile.x, &mut tile.x_starts, &mut tile.x_sums, &mut tile.x_scales] {
            if !word.is_null() {
                *word = word.wrapping_byte_add(height * count * row_bytes);
            }
        }
        tile.out = tile.out.wrapping_add(height * count * PANEL);
        tile.ahead = tile.ahead.wrapping_add(tile.ahead_bytes * count * blocks as usize);
    }
}

impl Packed {
    /// Sets `values`, which has room for the padding, to a row of a table whose matmul takes `format`.
    pub fn look_up<S: Simd>(
        &self,
        simd: S,
        kernels: &Kernels,
        (row, format): (usize, Format),
        memory: [&mut [f32]; 2],
    ) {
        let [scratch, values] = memory;
        let (panel, column, lane) = (&self.panels[row / PANEL], row % PANEL / WIDTH * WIDTH, row % WIDTH);
        let (mut words, expanded) = (self.words_of(panel), Expanded::in_scratch(scratch));
        for ((_, len), values) in segments(self.len).zip(values.chunks_mut(SEGMENT)) {
            for strip in &self.strips[panel.strips.clone()] {
                let coding = self.codings[strip.coding];
                let block = words.split_off(..block_words(coding, len)).expect("a panel holds its blocks");
                if strip.column != column || strip.lanes >> lane & 1 == 0 {
                    continue;
                }
                // With this there is a scale and a pair of sub-offsets for each 32.
                let plan = Plan::new(kernels, coding, Grouping::By32, Rows::Few, false);
                let steps = expand(simd, &plan, (block, len), expanded, &mut Ahead(block.as_ptr().cast()));
                for (step, values) in values[..len].chunks_mut(STEP).enumerate() {
                    let (block, half) = (step * STEP / BLOCK, step * STEP / SUB_BLOCK % 2);
                    let [scale, offset_scale] = expanded.scales[block].map(|scales| f32::from_bits(scales[lane]));
                    let sub_scale = coding.sub_width.map_or(1, |_| expanded.sub_scales[step * STEP / plan.run][lane]);
                    let sub_offset = (expanded.sub_offsets[block][lane] >> (16 * half)) as u16;
                    // SAFETY: the step is in the block.
                    let bytes = unsafe { *steps.add(step * WIDTH + lane) }.to_le_bytes();
                    for (value, byte) in values.iter_mut().zip(bytes) {
                        *value = scale * f32::from(sub_scale as i16) * f32::from(byte.wrapping_sub(plan.zero) as i8);
                        if coding.has_offsets {
                            *value += offset_scale * f32::from(sub_offset);
                        }
                    }
                }
            }
        }
        match format {
            Format::Quantised(Grouping::Rotated) => unrotate(&mut values[..self.len]),
            _ => values.iter_mut().for_each(|value| *value = format.round(*value)),
        }
    }
}
