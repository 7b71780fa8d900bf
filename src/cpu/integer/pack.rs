//! Packed integer weights.
//!
//! A panel holds, for each segment, a *block* of each of its strips. A block is vectors with a word for each output:
//! the scales, the sub-scales and sub-offsets as one stream of bits, and the codes. The codes of 32 inputs take as many
//! vectors as a code has bits: first their low bits and then their high bits, with each step above the one before.
//! Scales of 16 bits are the exception: 16 outputs' fill half a vector, and the next scales or the offsets' the other half.

use std::ops::Range;

use fearless_simd::u16x32;

use super::expand::Vector;
use super::quantise::quantise;
use super::{Kernels, STEP};
use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::isa::vectorize;
use crate::cpu::memory::{Purpose, Region, prefetch};
use crate::cpu::simd::*;
use crate::cpu::weights::{Geometry, PANEL, STRIPS};
use crate::numerics::integer::{BLOCK, Grouping};
use crate::numerics::{Operand, SEGMENT};
use crate::ops::{Coding, Decoded, Elements, SUB_BLOCK, ScaleType, WeightsSource};

/// Steps in 32 inputs.
pub(super) const BLOCK_STEPS: usize = BLOCK / STEP;

pub(in crate::cpu) struct Packed {
    /// That of bf16 weights of this shape, which is what MXFP4 expands to.
    pub geometry: Geometry,
    /// Inputs, with padding.
    pub(super) len: usize,
    pub(super) codings: Vec<Coding>,
    pub(super) strips: Vec<Strip>,
    pub(super) panels: Vec<Panel>,
    words: Region,
    capacity: usize,
    pub bias: Option<Vec<[f32; PANEL]>>,
}

/// Those of 16 outputs that have one coding, which is nearly always all. Its other lanes hold weights of zero.
#[derive(Clone, Copy)]
pub(super) struct Strip {
    /// The first column in the panel.
    pub column: usize,
    /// A bit for each lane that is its own.
    pub lanes: u16,
    /// An index into [`Packed::codings`].
    pub coding: usize,
}

pub(super) struct Panel {
    pub strips: Range<usize>,
    pub words: Range<usize>,
}

/// The vectors in each part of a block of `len` inputs: the scales, the sub-scales and the codes.
#[cfg_attr(optimised, inline(always))]
pub(super) fn block_vectors(coding: Coding, len: usize) -> [usize; 3] {
    let scales = if coding.scale_width == BLOCK { len / BLOCK } else { 1 };
    [
        (scales * scale_bits(coding)).div_ceil(32),
        (sub_fields(coding) * coding.sub_bits).div_ceil(32),
        len / BLOCK * coding.bits,
    ]
}

#[cfg_attr(optimised, inline(always))]
pub(super) fn block_words(coding: Coding, len: usize) -> usize {
    block_vectors(coding, len).iter().sum::<usize>() * WIDTH
}

/// The bits of a scale, with that of the offsets above it.
#[cfg_attr(optimised, inline(always))]
fn scale_bits(coding: Coding) -> usize {
    if coding.scale_type == ScaleType::Exponent { 8 } else { 16 << usize::from(coding.has_offsets) }
}

/// The sub-scales of a block, and then its sub-offsets.
#[cfg_attr(optimised, inline(always))]
fn sub_fields(coding: Coding) -> usize {
    let sub_scales = match coding.sub_width {
        None => 0,
        Some(SUB_BLOCK) => SEGMENT / SUB_BLOCK,
        Some(_) => SEGMENT / BLOCK,
    };
    sub_scales << usize::from(coding.has_offsets)
}

/// How many of a code's bits are its low ones.
#[cfg_attr(optimised, inline(always))]
pub(super) const fn low_bits(bits: usize) -> usize {
    1 << bits.ilog2()
}

/// The length of each segment of a padded row.
#[cfg_attr(optimised, inline(always))]
pub(super) fn segments(len: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..len.div_ceil(SEGMENT)).map(move |segment| (segment, SEGMENT.min(len - segment * SEGMENT)))
}

/// Takes the next block from a panel's vectors, as the parts that [`block_vectors`] gave the sizes of.
#[cfg_attr(optimised, inline(always))]
pub(super) fn take_block<'a>(vectors: &mut &'a [Vector], [scales, subs, codes]: [usize; 3]) -> [&'a [Vector]; 3] {
    let block = vectors.split_off(..scales + subs + codes).expect("a panel holds its blocks");
    [&block[..scales], &block[scales..scales + subs], &block[scales + subs..]]
}

impl Packed {
    #[cfg_attr(optimised, inline(always))]
    pub(super) fn vectors_of(&self, panel: &Panel) -> &[Vector] {
        self.words_of(panel).as_chunks().0
    }

    #[cfg_attr(optimised, inline(always))]
    pub(super) fn words_of(&self, panel: &Panel) -> &[u32] {
        // SAFETY: the panel lies in the region, which is written only through `&mut self`.
        unsafe { std::slice::from_raw_parts(self.words.as_ptr().add(panel.words.start), panel.words.len()) }
    }
}

/// The codings, strips and panels of a source.
fn arrange(source: &WeightsSource, geometry: Geometry, len: usize) -> (Vec<Coding>, Vec<Strip>, Vec<Panel>) {
    let (mut codings, mut strips, mut panels) = (Vec::new(), Vec::<Strip>::new(), Vec::new());
    let (mut words, mut strip_words) = (0, Vec::new());
    for panel in 0..geometry.panels * source.groups {
        let (first_strip, first_word) = (strips.len(), words);
        for place in 0..PANEL {
            let Some(row) = geometry.source_row(panel, place) else { continue };
            let (own, column) = (source.coding(row), place / WIDTH * WIDTH);
            let coding = codings.iter().position(|&known| known == own).unwrap_or_else(|| {
                strip_words.push(segments(len).map(|(_, len)| block_words(own, len)).sum::<usize>());
                codings.push(own);
                codings.len() - 1
            });
            let lanes = 1 << (place % WIDTH);
            match strips[first_strip..].iter_mut().find(|strip| (strip.column, strip.coding) == (column, coding)) {
                Some(strip) => strip.lanes |= lanes,
                None => {
                    strips.push(Strip { column, lanes, coding });
                    words += strip_words[coding];
                }
            }
        }
        panels.push(Panel { strips: first_strip..strips.len(), words: first_word..words });
    }
    (codings, strips, panels)
}

impl Cpu {
    /// Takes over the memory of `old`, if that is enough.
    pub(in crate::cpu) fn pack_integers(&mut self, source: &WeightsSource, old: Option<&Packed>) -> Result<Packed> {
        let (geometry, len) = (Geometry::of(source, Operand::Bf16), source.group_shape().cols.next_multiple_of(BLOCK));
        let (codings, strips, panels) = arrange(source, geometry, len);
        let needed = panels.last().map_or(0, |panel| panel.words.end);
        let (words, capacity) = match old.filter(|old| needed <= old.capacity) {
            Some(old) => (old.words.clone(), old.capacity),
            None => (self.arena.take(needed, "weights")?, needed),
        };
        let packed = Packed { geometry, len, codings, strips, panels, words, capacity, bias: geometry.bias(source) };
        let (vectors, kernels) = (self.vectors, self.integers);
        self.team.for_rows(packed.panels.len(), len * STRIPS, |panels| {
            vectorize!(vectors, simd => for panel in panels {
                let words = &packed.panels[panel].words;
                // SAFETY: each task has its own panels of the region, which nothing reads meanwhile.
                let out = unsafe { std::slice::from_raw_parts_mut(packed.words.as_ptr().add(words.start), words.len()) };
                pack_panel(simd, source, (&packed, &kernels), panel, out.as_chunks_mut().0);
            });
        });
        Ok(packed)
    }
}

#[cfg_attr(optimised, inline(always))]
fn pack_panel<S: Simd>(
    simd: S,
    source: &WeightsSource,
    (packed, kernels): (&Packed, &Kernels),
    panel: usize,
    mut out: &mut [[u32; WIDTH]],
) {
    let rows: [_; PANEL] =
        std::array::from_fn(|place| packed.geometry.source_row(panel, place).map(|row| source.locate(row)));
    let (cols, mut lanes) = (source.parts[0].shape.cols, [Decoded::default(); WIDTH]);
    let mut values = [0.0; SEGMENT];
    for (segment, len) in segments(packed.len) {
        let (first, count) = (segment * SEGMENT, len.min(cols - segment * SEGMENT));
        for strip in &packed.strips[packed.panels[panel].strips.clone()] {
            for (lane, decoded) in lanes.iter_mut().enumerate() {
                // Memory can't follow 16 rows at once, so each is fetched a few lanes ahead of its turn.
                let later = strip.column + lane + 8;
                if let Some((elements, start)) = rows[later % PANEL] {
                    prefetch_segment(elements, start + first + later / PANEL * SEGMENT);
                }
                match rows[strip.column + lane].filter(|_| strip.lanes >> lane & 1 == 1) {
                    None => *decoded = Decoded::default(),
                    Some((blocks, start)) if blocks.block_type().is_some() => {
                        blocks.decode(start + first, count, decoded)
                    }
                    Some((floats, start)) => {
                        values[count..].fill(0.0);
                        widen(simd, floats, start + first, &mut values[..count]);
                        quantise_weights(simd, &values, len, source.float_grouping(), decoded);
                    }
                }
            }
            let coding = packed.codings[strip.coding];
            let [scales, subs, codes] = block_vectors(coding, len)
                .map(|vectors| out.split_off_mut(..vectors).expect("a panel holds its blocks"));
            for (lane, decoded) in lanes.iter().enumerate() {
                pack_scales(coding, decoded, lane, scales);
                pack_sub_scales(coding, decoded, lane, subs);
            }
            let mut steps = [u32x16::splat(simd, 0); SEGMENT / STEP];
            for (square, steps) in steps.as_chunks_mut::<WIDTH>().0.iter_mut().enumerate().take(len.div_ceil(64)) {
                for (words, decoded) in steps.iter_mut().zip(&lanes) {
                    *words = u32x16::load_array(simd, bytemuck::cast(decoded.codes.as_chunks::<64>().0[square]));
                }
                transpose(steps);
            }
            // Codes of 8 bits are kept as the kernels read them.
            let flip = u32::from_ne_bytes([128 - kernels.zero(coding); 4]);
            match coding.bits {
                2 => pack_codes::<S, 2>(&steps, 0, codes),
                3 => pack_codes::<S, 3>(&steps, 0, codes),
                4 => pack_codes::<S, 4>(&steps, 0, codes),
                5 => pack_codes::<S, 5>(&steps, 0, codes),
                6 => pack_codes::<S, 6>(&steps, 0, codes),
                _ => pack_codes::<S, 8>(&steps, flip, codes),
            }
        }
    }
}

#[cfg_attr(optimised, inline(always))]
fn prefetch_segment(elements: Elements, start: usize) {
    let (first, bytes): (*const u8, usize) = match elements {
        Elements::Blocks(kind, bytes) => {
            (bytes.as_ptr(), kind.bytes() << (SEGMENT.ilog2() - kind.weights().trailing_zeros()))
        }
        Elements::Mxfp4 { codes, .. } => (codes.as_ptr(), SEGMENT / 2),
        Elements::Bf16(values) => (values.as_ptr().cast(), 2 * SEGMENT),
        Elements::F16(values) => (values.as_ptr().cast(), 2 * SEGMENT),
        Elements::F32(values) => (values.as_ptr().cast(), 4 * SEGMENT),
    };
    let first = first.wrapping_add(start * bytes / SEGMENT);
    (0..bytes.div_ceil(64)).for_each(|line| prefetch(first.wrapping_add(64 * line), Purpose::Soon));
}

/// [`Elements::widen`], except that bf16 is shifted in vectors, and a NaN's payload may differ.
#[cfg_attr(optimised, inline(always))]
fn widen<S: Simd>(simd: S, floats: Elements, start: usize, out: &mut [f32]) {
    let Elements::Bf16(values) = floats else { return floats.widen(start, out) };
    let values: &[u16] = bytemuck::cast_slice(&values[start..][..out.len()]);
    let ((lines, rest), (out_lines, out_rest)) = (values.as_chunks::<32>(), out.as_chunks_mut::<32>());
    for (line, out) in lines.iter().zip(out_lines) {
        let (low, high) = u16x32::splat(simd, 0).interleave(u16x32::load_array_ref(simd, line));
        *out = bytemuck::cast([low.to_array(), high.to_array()]);
    }
    rest.iter().zip(out_rest).for_each(|(&bits, out)| *out = f32::from_bits(u32::from(bits) << 16));
}

#[cfg_attr(optimised, inline(always))]
fn quantise_weights<S: Simd>(simd: S, values: &[f32; SEGMENT], len: usize, grouping: Grouping, out: &mut Decoded) {
    let (bytes, scales) = quantise(simd, values, len, grouping, true);
    for (codes, bytes) in out.codes.as_chunks_mut::<64>().0.iter_mut().zip(bytes) {
        *codes = bytemuck::cast((bytes ^ 0x8080_8080).to_array());
    }
    out.scales = scales.map(|scale| (scale.to_bits() >> 16) as u16);
}

#[cfg_attr(optimised, inline(always))]
fn pack_scales(coding: Coding, Decoded { scales, offset_scales, .. }: &Decoded, lane: usize, out: &mut [[u32; WIDTH]]) {
    for (index, vector) in out.iter_mut().enumerate() {
        let [first, second] = match scale_bits(coding) {
            8 => {
                vector[lane] = u32::from_le_bytes(scales.as_chunks::<4>().0[index].map(|scale| scale as u8));
                continue;
            }
            16 => scales.as_chunks::<2>().0[index],
            _ => [scales[index], offset_scales[index]],
        };
        let halves: &mut [[u16; WIDTH]; 2] = bytemuck::cast_mut(vector);
        (halves[0][lane], halves[1][lane]) = (first, second);
    }
}

#[cfg_attr(optimised, inline(always))]
fn pack_sub_scales(coding: Coding, decoded: &Decoded, lane: usize, out: &mut [[u32; WIDTH]]) {
    /// Every `STRIDE`th byte's low `BITS`, side by side.
    #[cfg_attr(optimised, inline(always))]
    fn fields<const STRIDE: usize, const BITS: usize>(bytes: [u8; 16]) -> u128 {
        let field = |index: usize| u128::from(bytes[index * STRIDE] & (u8::MAX >> (8 - BITS))) << (index * BITS);
        (0..16 / STRIDE).fold(0, |stream, index| stream | field(index))
    }
    let (scales, offsets) = (bytemuck::cast(decoded.sub_scales), decoded.sub_offsets);
    // Without offsets, the second half of a stream lies past the block's vectors, or is zero.
    let stream = match (coding.sub_width, coding.sub_bits) {
        (None, _) => return,
        (Some(SUB_BLOCK), 4) => fields::<1, 4>(scales) | fields::<1, 4>(offsets) << 64,
        (Some(SUB_BLOCK), 6) => fields::<1, 6>(scales),
        (Some(SUB_BLOCK), _) => u128::from_le_bytes(scales),
        (Some(_), _) => fields::<2, 6>(scales) | fields::<2, 6>(offsets) << 48,
    };
    out.iter_mut().zip(bytemuck::cast::<_, [u32; 4]>(stream)).for_each(|(vector, word)| vector[lane] = word);
}

/// `bits` ones in each byte.
#[cfg_attr(optimised, inline(always))]
pub(super) const fn byte_mask(bits: usize) -> u32 {
    u32::from_ne_bytes([((1u16 << bits) - 1) as u8; 4])
}

#[cfg_attr(optimised, inline(always))]
fn pack_codes<S: Simd, const BITS: usize>(steps: &[u32x16<S>], flip: u32, out: &mut [[u32; WIDTH]]) {
    let (low, high) = const { (low_bits(BITS), BITS - low_bits(BITS)) };
    for (steps, out) in steps.as_chunks::<BLOCK_STEPS>().0.iter().zip(out.as_chunks_mut::<BITS>().0) {
        let mut vectors = [u32x16::splat(steps[0].simd, 0); BITS];
        for (step, &codes) in steps.iter().enumerate() {
            vectors[step * low / 8] |= ((codes ^ flip) & byte_mask(low)) << (step * low % 8) as u32;
            if high > 0 {
                vectors[low + step * high / 8] |= ((codes >> low as u32) & byte_mask(high)) << (step * high % 8) as u32;
            }
        }
        for (vector, out) in vectors.iter().zip(out) {
            vector.store_array(out);
        }
    }
}
