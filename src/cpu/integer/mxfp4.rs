//! MXFP4 in the profiles of floats: each block is expanded to bf16, which is exact, for their own dot kernels.

use fearless_simd::{i16x32, u8x64};

use super::expand::exponent;
use super::pack::{Packed, block_vectors, block_words, byte_mask};
use crate::cpu::simd::*;
use crate::cpu::weights::Block;
use crate::numerics::integer::BLOCK;
use crate::numerics::{OPERAND_FLOOR, SEGMENT};

/// For each code, its sign above four bits: 1 more than the exponent of its doubled value, and one bit of fraction.
const FIELDS: [u8; 16] = [0, 2, 4, 5, 6, 7, 8, 9, 0, 0x82, 0x84, 0x85, 0x86, 0x87, 0x88, 0x89];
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

impl Packed {
    /// A block as two strips of bf16, in `scratch`. It also returns the bytes that it was expanded from.
    #[inline(always)]
    pub fn bf16_strips<'a, S: Simd>(
        &'a self,
        simd: S,
        block: &Block,
        scratch: &'a mut [f32],
    ) -> (&'a [u32], &'a [u32]) {
        let (panel, coding, len) = (&self.panels[block.panel], self.codings[0], block.inputs.len());
        let first = block.inputs.start / SEGMENT * panel.strips.len() * block_words(coding, SEGMENT);
        let stored = &self.words_of(panel)[first..][..panel.strips.len() * block_words(coding, len)];
        let out: &mut [u32] = bytemuck::cast_slice_mut(scratch);
        let fields = u8x64::load_array(simd, bytemuck::cast([FIELDS; 4]));
        // A panel's second strip may be all padding. Its sums are never used, so it may hold anything.
        for (stored, out) in stored.chunks_exact(block_words(coding, len)).zip(out.chunks_exact_mut(len / 2 * WIDTH)) {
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
        (out, stored)
    }
}
