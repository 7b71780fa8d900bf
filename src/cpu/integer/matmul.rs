//! Running the kernels over a panel, and looking up one of its rows.

use std::mem::offset_of;
use std::ops::Range;
use std::ptr::null;

use super::expand::{Ahead, Expanded, Vector, expand};
use super::input::{Record, Records, WideRecord};
use super::pack::{Packed, Strip, block_vectors, segments, take_block};
use super::plan::{Method, Plan, Rows};
use super::tile::Tile;
use super::{Kernels, STEP};
use crate::cpu::simd::*;
use crate::cpu::weights::{PANEL, STRIPS};
use crate::numerics::SEGMENT;
use crate::numerics::integer::{BLOCK, Grouping, unrotate};
use crate::ops::{Format, SUB_BLOCK};

/// How many bytes ahead of its reading a thread prefetches weights.
pub(super) const PREFETCH_DISTANCE: usize = 4 << 10;
/// The same when it reads two blocks side by side. That must reach past both.
const PANEL_PREFETCH_DISTANCE: usize = 12 << 10;

/// One integer matmul.
pub(in crate::cpu) struct Product<'a> {
    weights: &'a Packed,
    x: Records,
    /// Inputs in a chain, if the control cuts them.
    cut: Option<usize>,
    /// For each coding, and each kind of [`Rows`] that some band has.
    passes: Vec<[Option<Passes>; Rows::ALL.len()]>,
}

/// The ways through the blocks of one coding.
struct Passes {
    of_strip: Pass,
    /// For a panel whose two strips have this coding.
    of_panel: Option<Pass>,
}

/// All that is the same for each block of one coding. With few rows, working it out would take as long as the kernel.
struct Pass {
    plan: Plan,
    /// For a whole segment, and for the last.
    blocks: [([usize; 3], Places); 2],
}

impl<'a> Product<'a> {
    /// `heights` are the rows in each band.
    pub fn new(
        kernels: &Kernels,
        x: Records,
        weights: &'a Packed,
        segment: usize,
        heights: impl Iterator<Item = usize>,
    ) -> Self {
        let (cut, mut is_used) = ((segment < SEGMENT).then_some(segment), [false; Rows::ALL.len()]);
        heights.for_each(|rows| is_used[Rows::of(rows) as usize] = true);
        let lens = [SEGMENT, segments(weights.len).last().map_or(SEGMENT, |(_, len)| len)];
        let pass = |plan: Plan| Pass {
            plan,
            blocks: lens.map(|len| (block_vectors(plan.coding, len), Places::new(&plan, 0..len))),
        };
        let both = |coding, rows| {
            let plan = Plan::new(kernels, coding, x.grouping, rows, cut.is_some());
            Passes { of_strip: pass(plan), of_panel: plan.for_panel(kernels, rows).filter(|_| cut.is_none()).map(pass) }
        };
        let passes = |&coding| Rows::ALL.map(|rows| is_used[rows as usize].then(|| both(coding, rows)));
        Self { weights, x, cut, passes: weights.codings.iter().map(passes).collect() }
    }

    /// Sets `sums` to the dots of a band's rows with a panel's outputs. It must have room for one row more.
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
        let (expanded, sums) = (Expanded::in_scratch(scratch), &mut sums[..(rows.len() + 1) * PANEL]);
        let (panel, height) = (&self.weights.panels[panel], Rows::of(rows.len()));
        let (mut vectors, strips) = (self.weights.vectors_of(panel), &self.weights.strips[panel.strips.clone()]);
        let passes = |strip: &Strip| self.passes[strip.coding][height as usize].as_ref().expect("a band has it");
        let of_panel = match strips {
            [first, second] if first.coding == second.coding && first.column == 0 => passes(first).of_panel.as_ref(),
            _ => None,
        };
        sums.fill(0.0);
        for (segment, len) in segments(self.weights.len) {
            let records = [self.x.record(rows.start, segment).cast(), self.x.wide_record(rows.start, segment).cast()];
            for strip in if of_panel.is_some() { &strips[..1] } else { strips } {
                let Pass { plan, blocks } = of_panel.unwrap_or_else(|| &passes(strip).of_strip);
                let (sizes, places) = &blocks[usize::from(len < SEGMENT)];
                let distance = if of_panel.is_some() { PANEL_PREFETCH_DISTANCE } else { PREFETCH_DISTANCE };
                let mut ahead = Ahead(vectors.as_ptr().cast::<u8>().wrapping_add(distance));
                let steps = expand(simd, plan, (take_block(&mut vectors, *sizes), len), &mut expanded[0], &mut ahead);
                let second_w = match of_panel {
                    Some(_) => {
                        expand(simd, plan, (take_block(&mut vectors, *sizes), len), &mut expanded[1], &mut ahead)
                    }
                    None => null(),
                };
                let bytes = vectors.as_ptr().addr() + distance - ahead.0.addr();
                let operands =
                    Operands { plan, record: records[usize::from(plan.method == Method::Wide)], steps, expanded };
                // SAFETY: the caller's promise, and `sums` has a panel for each row.
                unsafe {
                    match self.cut {
                        None => {
                            let mut tile =
                                Tile { ahead: ahead.0, second_w, ..operands.tile(places, &mut sums[strip.column..]) };
                            run(plan, &mut tile, rows.len(), bytes);
                        }
                        Some(cut) => operands.add_pieces(len, cut, strip.column, &mut sums[..rows.len() * PANEL]),
                    }
                }
            }
        }
        for sums in sums.as_chunks_mut().0 {
            (f32x16::load_array_ref(simd, sums) + 0.0).store_array(sums);
        }
    }
}

/// A [`Tile`] for some of a segment's inputs, with offsets in bytes for its pointers: into a record, the steps, or an
/// [`Expanded`] block.
struct Places {
    x: usize,
    w: usize,
    groups: usize,
    blocks: usize,
    x_starts: Option<usize>,
    sub_scales: Option<usize>,
    pairs: usize,
    x_sums: usize,
    sub_offsets: usize,
    x_scales: usize,
    w_scales: usize,
}

impl Places {
    fn new(plan: &Plan, inputs: Range<usize>) -> Self {
        let (Plan { coding, method, zero, .. }, group) = (*plan, plan.group.min(inputs.len()));
        // Every whole length is a power of two.
        let count = |inputs: usize, whole: usize| inputs.wrapping_add(whole - 1) >> whole.trailing_zeros();
        let [first_step, first_group, first_run, first_pair] =
            [STEP, plan.group, plan.run, plan.pair].map(|whole| inputs.start >> whole.trailing_zeros());
        let (starts, scales) = match plan.run {
            _ if method == Method::Wide => (offset_of!(WideRecord, corrections), offset_of!(WideRecord, scales)),
            SUB_BLOCK => (offset_of!(Record, halves_of_16), offset_of!(Record, scales)),
            BLOCK => (offset_of!(Record, halves_of_32), offset_of!(Record, scales)),
            _ => (offset_of!(Record, sum), offset_of!(Record, scales)),
        };
        let sums = if plan.pair == BLOCK { offset_of!(Record, sums_of_16) } else { offset_of!(Record, sums_of_32) };
        let (word, vector) = (size_of::<u32>(), size_of::<Vector>());
        Self {
            x: first_step * word,
            w: first_step * vector,
            groups: count(inputs.len(), plan.group),
            blocks: group / BLOCK,
            x_starts: (zero > 0 || method == Method::Wide).then_some(starts + first_run * word),
            sub_scales: coding.sub_width.map(|_| offset_of!(Expanded, sub_scales) + first_run * vector),
            pairs: if coding.has_offsets { count(group, plan.pair) } else { 0 },
            x_sums: sums + first_pair * word,
            sub_offsets: offset_of!(Expanded, sub_offsets) + first_pair * vector,
            x_scales: scales + first_group * word,
            w_scales: offset_of!(Expanded, scales) + first_group * 2 * vector,
        }
    }
}

/// An expanded block or two, and the first of the records that it meets.
#[derive(Clone, Copy)]
struct Operands<'a> {
    plan: &'a Plan,
    record: *const u32,
    steps: *const u32,
    expanded: &'a [Expanded; STRIPS],
}

impl Operands<'_> {
    /// It prefetches nothing.
    #[cfg_attr(optimised, inline(always))]
    fn tile(self, places: &Places, out: &mut [f32]) -> Tile {
        let (record, expanded) = (self.record, std::ptr::from_ref(self.expanded).cast::<u32>());
        Tile {
            x: record.wrapping_byte_add(places.x),
            w: self.steps.wrapping_byte_add(places.w),
            second_w: null(),
            groups: places.groups,
            blocks: places.blocks,
            table: self.plan.table.as_ptr(),
            x_starts: places.x_starts.map_or(null(), |place| record.wrapping_byte_add(place)),
            w_starts: self.expanded[0].starts.as_ptr().cast(),
            sub_scales: places.sub_scales.map_or(null(), |place| expanded.wrapping_byte_add(place)),
            pairs: places.pairs,
            x_sums: record.wrapping_byte_add(places.x_sums),
            sub_offsets: expanded.wrapping_byte_add(places.sub_offsets),
            x_scales: record.wrapping_byte_add(places.x_scales),
            w_scales: expanded.wrapping_byte_add(places.w_scales),
            out: out.as_mut_ptr().cast(),
            ahead: null(),
            ahead_bytes: 0,
        }
    }

    /// The control: each `cut` inputs are a chain of their own, which is then added to `sums`.
    ///
    /// # Safety
    /// There must be a record for each row of `sums`, and they must not be wide ones.
    #[inline(never)]
    unsafe fn add_pieces(self, len: usize, cut: usize, column: usize, sums: &mut [f32]) {
        const ROWS: usize = 4;
        for first in (0..len).step_by(cut) {
            let places = Places::new(self.plan, first..len.min(first + cut));
            for (index, sums) in sums.chunks_mut(ROWS * PANEL).enumerate() {
                let record = self.record.wrapping_byte_add(index * ROWS * size_of::<Record>());
                let mut chains = [0.0; (ROWS + 1) * PANEL];
                let mut tile = Self { record, ..self }.tile(&places, &mut chains[column..]);
                // SAFETY: the caller's promise.
                unsafe { run(self.plan, &mut tile, sums.len() / PANEL, 0) };
                sums.iter_mut().zip(chains).for_each(|(sum, chain)| *sum += chain);
            }
        }
    }
}

/// Runs `rows` rows in the tallest tiles that fit. Between them they prefetch `bytes`.
///
/// One tile with a row to spare is quicker than several small ones. That row's record is any, and its sums are not used.
///
/// # Safety
/// All that `tile` describes must be readable for that many rows and one more, and their output this thread's.
#[cfg_attr(optimised, inline(always))]
unsafe fn run(plan: &Plan, tile: &mut Tile, mut rows: usize, bytes: usize) {
    let (tallest, blocks) = (plan.kernels[0].0 as u32, (plan.strips * tile.groups * tile.blocks) as u32);
    let turns = if rows as u32 <= tallest { blocks } else { blocks * (rows as u32).div_ceil(tallest) };
    tile.ahead_bytes = (bytes as u32).div_ceil(turns) as usize;
    let row_bytes = if plan.method == Method::Wide { size_of::<WideRecord>() } else { size_of::<Record>() };
    for &(height, kernel) in plan.kernels {
        let padded = rows + usize::from(height > 2);
        if padded < height {
            continue;
        }
        let mut count = if padded < 2 * height { 1 } else { (padded as u32 / height as u32) as usize };
        // Two rows of a panel are too few to hide the latency of their steps, so 8 are 4 and 4.
        if plan.strips > 1 && height == 6 && (1..=2).contains(&rows.saturating_sub(height * count)) {
            count -= 1;
        }
        // SAFETY: the caller's promise, and holding a kernel proves that the CPU can run it.
        unsafe { kernel(tile, count) };
        rows = rows.saturating_sub(height * count);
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
        let (mut vectors, [expanded, _]) = (self.vectors_of(panel), Expanded::in_scratch(scratch));
        for ((_, len), values) in segments(self.len).zip(values.chunks_mut(SEGMENT)) {
            for strip in &self.strips[panel.strips.clone()] {
                let coding = self.codings[strip.coding];
                let block = take_block(&mut vectors, block_vectors(coding, len));
                if strip.column != column || strip.lanes >> lane & 1 == 0 {
                    continue;
                }
                // With this there is a scale and a pair of sub-offsets for each 32.
                let plan = Plan::new(kernels, coding, Grouping::By32, Rows::UpTo24, false);
                let steps = expand(simd, &plan, (block, len), expanded, &mut Ahead(vectors.as_ptr().cast()));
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
