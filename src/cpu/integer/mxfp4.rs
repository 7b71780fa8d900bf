//! MXFP4 in the profiles of floats: each block is expanded to bf16, which is exact, for their own dot kernels.

use fearless_simd::{i16x32, u8x64};

use super::expand::{Vector, exponent};
use super::matmul::PREFETCH_DISTANCE;
use super::pack::{Packed, block_vectors, block_words, byte_mask};
use crate::cpu::layout::{Encoding, Layout};
use crate::cpu::memory::{Purpose, prefetch};
use crate::cpu::simd::*;
use crate::cpu::weights::{Block, STRIPS};
use crate::numerics::integer::BLOCK;
use crate::numerics::{OPERAND_FLOOR, SEGMENT};
use crate::ops::{BlockType, Levels};

/// For each code, its sign above four bits: 1 more than the exponent of its doubled value, and one bit of fraction.
const FIELDS: [u8; 16] = [0, 2, 4, 5, 6, 7, 8, 9, 0, 0x82, 0x84, 0x85, 0x86, 0x87, 0x88, 0x89];
/// For each code, its doubled value.
const LEVELS: [i8; 16] = {
    let Levels::Table(levels) = BlockType::Mxfp4.coding().levels else { panic!("MXFP4 has a table") };
    *levels
};
/// With scales from 2^-RANGE to 2^RANGE, and inputs no larger, a segment's sums that aren't 0 lie between 2^-99 and
/// 2^126, scaled or not.
const RANGE: u32 = 30;
/// The bits of these two as a bf16.
const FLOOR: i16 = (OPERAND_FLOOR.to_bits() >> 16) as i16;
const INFINITY: i16 = (f32::INFINITY.to_bits() >> 16) as i16;

/// Bytes `first` and `first + 1` of each word, as the upper bytes of its high half and its low half.
const fn pair_of(first: usize) -> [u8; 64] {
    let (mut bytes, mut at) = ([0; 64], 0);
    while at < 64 {
        bytes[at] = (at % 16 / 4 * 4 + first + 1 - at % 4 / 2) as u8;
        at += 1;
    }
    bytes
}

/// Byte `index` of each word, as its top byte. The other three are 0 on x86 and Arm alike.
const fn top_byte(index: usize) -> [u8; 64] {
    let (mut bytes, mut at) = ([0x80; 64], 3);
    while at < 64 {
        bytes[at] = (at % 16 - 3 + index) as u8;
        at += 4;
    }
    bytes
}

impl Packed {
    /// The stored words of a block, for each strip that isn't all padding.
    #[cfg_attr(optimised, inline(always))]
    fn stored(&self, block: &Block) -> std::slice::ChunksExact<'_, u32> {
        let (panel, coding) = (&self.panels[block.panel], self.codings[0]);
        let (first, words) =
            (block.inputs.start / SEGMENT * block_words(coding, SEGMENT), block_words(coding, block.inputs.len()));
        self.words_of(panel)[first * panel.strips.len()..][..words * panel.strips.len()].chunks_exact(words)
    }

    /// The chains of `portable` for one block and a single row's segment `x`. Each weight goes straight from its code to
    /// a register.
    ///
    /// Scales are powers of two, so it scales the sums in place of the weights. That changes no bit while nothing nears
    /// the floor or the ends of f32's range. `None` if something might.
    #[inline(never)]
    pub fn portable_chains<S: Simd>(
        &self,
        simd: S,
        block: &Block,
        x: (&[f32], Encoding),
    ) -> Option<[f32x16<S>; STRIPS]> {
        simd.vectorize(
            #[inline(always)]
            || self.scaled_chains(simd, block, x),
        )
    }

    #[cfg_attr(optimised, inline(always))]
    fn scaled_chains<S: Simd>(
        &self,
        simd: S,
        block: &Block,
        (x, encoding): (&[f32], Encoding),
    ) -> Option<[f32x16<S>; STRIPS]> {
        let (coding, mut stored) = (self.codings[0], self.stored(block));
        let first = stored.next().expect("a panel has a strip");
        let header = block_vectors(coding, block.inputs.len())[0];
        let strips = [first, stored.next().unwrap_or(first)].map(|words| words.as_chunks::<WIDTH>().0.split_at(header));
        let (layout, mut values) =
            (Layout { encoding: Some(encoding), capacity: 1, cols: SEGMENT }, [[0.0; WIDTH]; SEGMENT / WIDTH]);
        let (count, mut largest) = (block.inputs.len() / BLOCK, u32x16::splat(simd, 0));
        for (index, values) in values[..2 * count].iter_mut().enumerate() {
            let x = layout.load(simd, x, 0, index * WIDTH);
            largest = largest.max(x.abs().to_words());
            x.store_array(values);
        }
        // What takes the sums from each scale to the next.
        let mut factors = [[splat(simd, 0.0); STRIPS]; SEGMENT / BLOCK];
        let (mut exponents, mut farthest) = ([u32x16::splat(simd, 128); STRIPS], u32x16::splat(simd, 0));
        for (index, factors) in factors[..count].iter_mut().enumerate() {
            for strip in 0..STRIPS {
                let next = exponent(simd, strips[strip].0, index);
                factors[strip] = f32x16::from_words((exponents[strip] - next + 127) << 23);
                (exponents[strip], farthest) = (next, farthest.max(next - (128 - RANGE)));
            }
        }
        if (largest.simd_gt((127 + RANGE) << 23) | farthest.simd_gt(2 * RANGE)).any_true() {
            return None;
        }

        let levels = u8x64::load_array(simd, bytemuck::cast([LEVELS; 4]));
        let (mut sums, mut ahead) = ([splat(simd, 0.0); STRIPS], first.as_ptr().wrapping_byte_add(PREFETCH_DISTANCE));
        for (index, x) in values.as_flattened().as_chunks().0[..count].iter().enumerate() {
            sums = [sums[0] * factors[index][0], sums[1] * factors[index][1]];
            let codes: [&[Vector; 4]; STRIPS] = [&strips[0].1.as_chunks().0[index], &strips[1].1.as_chunks().0[index]];
            add_block(&mut sums, x, codes, levels, ahead);
            ahead = ahead.wrapping_byte_add(STRIPS * WIDTH * BlockType::Mxfp4.bytes());
        }
        // An integer in the top byte is 2^24 too large.
        Some([
            sums[0] * f32x16::from_words((exponents[0] - 25) << 23),
            sums[1] * f32x16::from_words((exponents[1] - 25) << 23),
        ])
    }

    /// A block as two strips of bf16, in `scratch`. It also returns where the dot should prefetch, and how many bytes
    /// for each strip.
    #[cfg_attr(optimised, inline(always))]
    pub fn bf16_strips<'a, S: Simd>(
        &'a self,
        simd: S,
        block: &Block,
        scratch: &'a mut [f32],
    ) -> (&'a [u32], *const u8, usize) {
        let (coding, len) = (self.codings[0], block.inputs.len());
        let out: &mut [u32] = bytemuck::cast_slice_mut(scratch);
        let fields = u8x64::load_array(simd, bytemuck::cast([FIELDS; 4]));
        // A panel's second strip may be all padding. Its sums are never used, so it may hold anything.
        for (stored, out) in self.stored(block).zip(out.chunks_exact_mut(len / 2 * WIDTH)) {
            let (scales, codes) = stored.as_chunks::<WIDTH>().0.split_at(block_vectors(coding, len)[0]);
            let out = out.as_chunks_mut::<WIDTH>().0.as_chunks_mut::<{ BLOCK / 2 }>().0;
            for (index, (codes, out)) in codes.as_chunks::<4>().0.iter().zip(out).enumerate() {
                // A weight's bits are its field plus this base, kept from overflowing and flushed below the floor.
                let exponent = exponent(simd, scales, index);
                let base = ((exponent | exponent << 16).bitcast::<i16x32<S>>() - 2) << 7;
                let (most, too_small) = ((-base).saturating_add(INFINITY), (-base + (FLOOR - 1)).max(0));
                for (codes, out) in codes.iter().zip(out.as_chunks_mut::<4>().0) {
                    let codes = u32x16::load_array_ref(simd, codes);
                    for (codes, out) in [codes, codes >> 4].into_iter().zip(out.as_chunks_mut::<2>().0) {
                        let step = fields.swizzle_dyn_within_blocks((codes & byte_mask(4)).bitcast::<u8x64<S>>());
                        for (pair, out) in const { [pair_of(0), pair_of(2)] }.into_iter().zip(out) {
                            let halves: i16x32<S> = step.swizzle_dyn_within_blocks(pair).bitcast();
                            let field = (halves >> 2) & 0x03c0;
                            let weights = (field.min(most) + base) | (halves & i16::MIN);
                            let weights = field.simd_gt(too_small).select(weights, i16x32::splat(simd, 0));
                            weights.bitcast::<u32x16<S>>().store_array(out);
                        }
                    }
                }
            }
        }
        let first = self.stored(block).next().expect("a panel has a strip");
        (out, first.as_ptr().cast::<u8>().wrapping_add(PREFETCH_DISTANCE), size_of_val(first))
    }
}

/// Continues both strips' chains over 32 inputs, with each integer in the top byte of an i32 and no scale.
#[cfg_attr(optimised, inline(always))]
fn add_block<S: Simd>(
    sums: &mut [f32x16<S>; STRIPS],
    x: &[f32; BLOCK],
    codes: [&[Vector; 4]; STRIPS],
    levels: u8x64<S>,
    ahead: *const u32,
) {
    let simd = levels.simd;
    prefetch(ahead.wrapping_add(8 * WIDTH), Purpose::Soon);
    for (vector, x) in x.as_chunks::<8>().0.iter().enumerate() {
        (0..2).for_each(|line| prefetch(ahead.wrapping_add((2 * vector + line) * WIDTH), Purpose::Soon));
        /// The four inputs from `$first` on, whose codes are `$shift` bits up in each byte.
        macro_rules! step {
            ($first:literal, $shift:literal, $($index:literal)*) => {
                let mut bytes = [levels; STRIPS];
                for (bytes, codes) in bytes.iter_mut().zip(codes) {
                    let codes = (u32x16::load_array_ref(simd, &codes[vector]) >> $shift) & byte_mask(4);
                    *bytes = levels.swizzle_dyn_within_blocks(codes.bitcast::<u8x64<S>>());
                }
                $(for strip in 0..STRIPS {
                    let integers: i32x16<S> = bytes[strip].swizzle_dyn_within_blocks(const { top_byte($index) }).bitcast();
                    sums[strip] = integers.to_float::<f32x16<S>>().mul_add_precise(x[$first + $index], sums[strip]);
                })*
            };
        }
        step!(0, 0, 0 1 2 3);
        step!(4, 4, 0 1 2 3);
    }
}
