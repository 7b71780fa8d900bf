//! Expanding a packed block into what the kernels read.

use fearless_simd::{u8x64, u16x16};

use super::STEP;
use super::pack::{BLOCK_STEPS, byte_mask, low_bits};
use super::plan::{Method, Plan};
use super::quantise::BLOCKS;
use crate::cpu::memory::{Purpose, prefetch};
use crate::cpu::simd::*;
use crate::cpu::weights::STRIPS;
use crate::numerics::SEGMENT;
use crate::numerics::integer::BLOCK;
use crate::ops::{Levels, SUB_BLOCK, ScaleType};

pub(super) type Vector = [u32; WIDTH];

const STEPS: usize = SEGMENT / STEP;

/// One block. See [`Tile`](super::tile::Tile) for the parts.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Expanded {
    pub starts: [Vector; BLOCKS],
    pub sub_scales: [Vector; SEGMENT / SUB_BLOCK],
    pub sub_offsets: [Vector; BLOCKS],
    pub scales: [[Vector; 2]; BLOCKS],
    pub steps: [Vector; STEPS],
    pub wide_steps: [[Vector; 2]; STEPS],
}

impl Expanded {
    /// One for each strip. The scratch memory for a block of floats is enough.
    #[cfg_attr(optimised, inline(always))]
    pub fn in_scratch(scratch: &mut [f32]) -> &mut [Self; STRIPS] {
        // SAFETY: the slice has the size, and any bits are valid words.
        unsafe { &mut *scratch[..size_of::<[Self; STRIPS]>() / 4].as_mut_ptr().cast() }
    }
}

/// Expands the parts of a block of `len` inputs, and returns its steps.
#[cfg_attr(optimised, inline(always))]
pub(super) fn expand<S: Simd>(
    simd: S,
    plan: &Plan,
    ([scales, subs, codes], len): ([&[Vector]; 3], usize),
    out: &mut Expanded,
    ahead: &mut Ahead,
) -> *const u32 {
    expand_scales(simd, plan, scales, len, out);
    u32x16::splat(simd, bytemuck::cast([-i16::from(plan.zero); 2])).store_array(&mut out.starts[0]);
    let has_bytes = plan.is_direct || (plan.coding.bits == 8 && plan.method != Method::Wide);
    if has_bytes && plan.coding.sub_width.is_none() && !plan.coding.has_offsets {
        return codes.as_ptr().cast();
    }
    expand_integers(simd, plan, subs, codes, out, ahead)
}

#[inline(never)]
fn expand_integers<S: Simd>(
    simd: S,
    plan: &Plan,
    subs: &[Vector],
    codes: &[Vector],
    out: &mut Expanded,
    ahead: &mut Ahead,
) -> *const u32 {
    simd.vectorize(
        #[inline(always)]
        || {
            match (plan.coding.sub_width, plan.coding.sub_bits, plan.coding.has_offsets) {
                (None, _, false) => {}
                (None, _, true) => out.sub_offsets = [[0x1_0001; WIDTH]; _],
                (Some(SUB_BLOCK), 4, _) => expand_subs::<S, 16, 4, true>(simd, plan, subs, out),
                (Some(SUB_BLOCK), 6, _) => expand_subs::<S, 16, 6, false>(simd, plan, subs, out),
                (Some(SUB_BLOCK), ..) => expand_subs::<S, 16, 8, false>(simd, plan, subs, out),
                (Some(_), _, true) => expand_subs::<S, 8, 6, true>(simd, plan, subs, out),
                (Some(_), _, false) => expand_subs::<S, 8, 6, false>(simd, plan, subs, out),
            }

            let steps = &mut out.steps;
            let bytes = match (plan.coding.bits, plan.coding.levels) {
                _ if plan.is_direct => codes,
                (_, Levels::Table(_)) => {
                    expand_codes::<S, 4>(simd, codes, Some(u32x16::load_array(simd, plan.table)), steps, ahead)
                }
                (2, _) => expand_codes::<S, 2>(simd, codes, None, steps, ahead),
                (3, _) => expand_codes::<S, 3>(simd, codes, None, steps, ahead),
                (4, _) => expand_codes::<S, 4>(simd, codes, None, steps, ahead),
                (5, _) => expand_codes::<S, 5>(simd, codes, None, steps, ahead),
                (6, _) => expand_codes::<S, 6>(simd, codes, None, steps, ahead),
                _ => codes,
            };
            #[cfg(target_arch = "x86_64")]
            if plan.method == Method::Wide {
                // SAFETY: every vector instruction set of x86 here includes AVX2.
                unsafe { super::x86::widen(bytes, plan.run / STEP, &mut out.wide_steps, &mut out.starts) };
                return out.wide_steps.as_ptr().cast();
            }
            bytes.as_ptr().cast()
        },
    )
}

/// Where the prefetching of weights has got to.
pub(super) struct Ahead(pub *const u8);

/// Repeats a statement with a constant, so that every shift and index that follows from it is one too.
macro_rules! unrolled {
    ($index:ident in [$($value:literal)*] => $body:expr) => {
        $({
            let $index: usize = $value;
            $body;
        })*
    };
}

/// The bytes of one step, from the codes of 32 inputs.
#[cfg_attr(optimised, inline(always))]
pub(super) fn step_of<S: Simd, const BITS: usize>(
    simd: S,
    codes: &[Vector; BITS],
    step: usize,
    table: Option<u32x16<S>>,
) -> u32x16<S> {
    let (low, high) = const { (low_bits(BITS), BITS - low_bits(BITS)) };
    let mut bytes = (u32x16::load_array_ref(simd, &codes[step * low / 8]) >> (step * low % 8) as u32) & byte_mask(low);
    if high > 0 {
        let (part, at) = (u32x16::load_array_ref(simd, &codes[low + step * high / 8]), step * high % 8);
        let moved = if at > low { part >> (at - low) as u32 } else { part << (low - at) as u32 };
        bytes |= moved & (byte_mask(high) << low);
    }
    match table {
        Some(table) => table.swizzle_dyn_within_blocks(bytes.bitcast::<u8x64<S>>()),
        None => bytes,
    }
}

/// It prefetches a line for each 32 inputs, and leaves the rest to the kernel.
#[cfg_attr(optimised, inline(always))]
fn expand_codes<'a, S: Simd, const BITS: usize>(
    simd: S,
    codes: &[Vector],
    table: Option<u32x16<S>>,
    out: &'a mut [Vector; STEPS],
    ahead: &mut Ahead,
) -> &'a [Vector] {
    let (codes, mut line) = (codes.as_chunks::<BITS>().0, ahead.0);
    for (codes, out) in codes.iter().zip(out.as_chunks_mut::<BLOCK_STEPS>().0) {
        unrolled!(step in [0 1 2 3 4 5 6 7] => step_of(simd, codes, step, table).store_array(&mut out[step]));
        prefetch(line, Purpose::Soon);
        line = line.wrapping_add(64);
    }
    ahead.0 = line;
    &out[..codes.len() * BLOCK_STEPS]
}

#[cfg_attr(optimised, inline(always))]
fn expand_scales<S: Simd>(simd: S, plan: &Plan, words: &[Vector], len: usize, out: &mut Expanded) {
    let coding = plan.coding;
    let count = if coding.scale_width == BLOCK { len / BLOCK } else { 1 };
    let (scales, halves) = (&mut out.scales[..count], bytemuck::cast_slice::<_, [u16; WIDTH]>(words));
    if coding.has_offsets {
        for (scales, [scale, offset_scale]) in scales.iter_mut().zip(halves.as_chunks().0) {
            *scales = [from_f16(simd, scale), from_f16(simd, offset_scale)];
        }
    } else if coding.scale_type == ScaleType::F16 {
        for ([scale, _], bits) in scales.iter_mut().zip(halves) {
            *scale = from_f16(simd, bits);
        }
    } else if coding.scale_type == ScaleType::Exponent {
        for (index, [scale, _]) in scales.iter_mut().enumerate() {
            let exponent = exponent(simd, words, index);
            let subnormal = (exponent + 1) << 21;
            exponent.simd_lt(2).select(subnormal, (exponent - 1) << 23).store_array(scale);
        }
    } else {
        for ([scale, _], bits) in scales.iter_mut().zip(halves) {
            (to_words(simd, bits) << 16u32).store_array(scale);
        }
    }
    if plan.group < coding.scale_width {
        let first = out.scales[0];
        out.scales[1..].fill(first);
    }
}

/// The scale of some 32 inputs of MXFP4, as it is stored.
#[cfg_attr(optimised, inline(always))]
pub(super) fn exponent<S: Simd>(simd: S, words: &[Vector], index: usize) -> u32x16<S> {
    (u32x16::load_array_ref(simd, &words[index / 4]) >> (index % 4 * 8) as u32) & 0xff
}

#[cfg_attr(optimised, inline(always))]
fn to_words<S: Simd>(simd: S, halves: &[u16; WIDTH]) -> u32x16<S> {
    let (low, high) = simd.widen_u16x16(u16x16::load_array_ref(simd, halves));
    low.combine(high)
}

/// The bits of the f32 that equals each f16.
#[cfg_attr(optimised, inline(always))]
#[cfg_attr(target_arch = "x86_64", expect(unused_variables, reason = "x86 has an instruction"))]
fn from_f16<S: Simd>(simd: S, halves: &[u16; WIDTH]) -> Vector {
    #[cfg(target_arch = "x86_64")]
    return super::x86::from_f16(halves);
    #[cfg(target_arch = "aarch64")]
    {
        let words = to_words(simd, halves);
        // Shifted into place, its exponent lacks 112 of the bias. Arm multiplies subnormals at full speed.
        let magnitude = (f32x16::from_words((words & 0x7fff) << 13) * f32::from_bits((127 + 112) << 23)).to_words();
        let magnitude = (words & 0x7c00).simd_eq(0x7c00).select(magnitude | f32::INFINITY.to_bits(), magnitude);
        (magnitude | (words & 0x8000) << 16).to_array()
    }
}

/// Field `index` of a stream of `BITS` each, with its sign if `signed`.
#[cfg_attr(optimised, inline(always))]
fn field<S: Simd, const BITS: usize>(simd: S, stream: &[Vector], index: usize, signed: bool) -> u32x16<S> {
    let (word, at) = (index * BITS / 32, (index * BITS % 32) as u32);
    let bits = u32x16::load_array_ref(simd, &stream[word]);
    let top = match (at + BITS as u32).checked_sub(32) {
        None | Some(0) => bits << (32 - BITS as u32 - at),
        Some(over) => u32x16::load_array_ref(simd, &stream[word + 1]) << (32 - over) | bits >> over,
    };
    if signed { (top.bitcast::<i32x16<S>>() >> (32 - BITS as u32)).bitcast() } else { top >> (32 - BITS as u32) }
}

/// A stream of `COUNT` sub-scales, and as many sub-offsets if there are any.
#[cfg_attr(optimised, inline(always))]
fn expand_subs<S: Simd, const COUNT: usize, const BITS: usize, const OFFSETS: bool>(
    simd: S,
    plan: &Plan,
    stream: &[Vector],
    out: &mut Expanded,
) {
    let stream = &stream[..((COUNT << usize::from(OFFSETS)) * BITS).div_ceil(32)];
    let (as_pairs, has_two_runs) = (plan.method == Method::Small, COUNT == BLOCKS && plan.run == SUB_BLOCK);
    unrolled!(index in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] => if index < COUNT {
        let mut sub_scale = field::<S, BITS>(simd, stream, index, !OFFSETS);
        if as_pairs {
            sub_scale = if OFFSETS { sub_scale } else { sub_scale & 0xffff } | sub_scale << 16;
        }
        if has_two_runs {
            out.sub_scales[2 * index % 16..][..2].fill(sub_scale.to_array());
        } else {
            sub_scale.store_array(&mut out.sub_scales[index]);
        }
    });
    let has_one_each = COUNT == BLOCKS && plan.pair == BLOCK;
    unrolled!(pair in [0 1 2 3 4 5 6 7] => if OFFSETS && 2 * pair < COUNT {
        let first = field::<S, BITS>(simd, stream, COUNT + 2 * pair, false);
        let second = field::<S, BITS>(simd, stream, COUNT + 2 * pair + 1, false);
        if has_one_each {
            (first | first << 16).store_array(&mut out.sub_offsets[2 * pair % BLOCKS]);
            (second | second << 16).store_array(&mut out.sub_offsets[(2 * pair + 1) % BLOCKS]);
        } else {
            (first | second << 16).store_array(&mut out.sub_offsets[pair]);
        }
    });
}
