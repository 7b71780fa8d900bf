//! Arranging one block of a plain matrix as two strips. Packing does this once; a matmul on unpacked weights does it
//! as it goes.

use std::ops::Range;

use fearless_simd::{u8x64, u16x32};

use super::{Block, PANEL};
use crate::cpu::dot::depth;
use crate::cpu::memory::{Purpose, prefetch};
use crate::cpu::simd::*;
use crate::numerics::{OPERAND_FLOOR, Operand, SEGMENT};
use crate::ops::Elements;

/// Scratch words that arranging needs.
pub(in crate::cpu) const SPARE_WORDS: usize = WIDTH * SEGMENT;

/// Some of `elements` as operands, followed by zeros up to `bytes`: in place if they are stored so, or else in `spare`.
#[inline(always)]
fn operands<'a>(
    elements: Elements<'a>,
    range: Range<usize>,
    operand: Operand,
    bytes: usize,
    spare: &'a mut [u32],
) -> &'a [u8] {
    let stored: Option<&[u8]> = match (elements, operand) {
        (Elements::Bf16(values), Operand::Bf16) => Some(bytemuck::cast_slice(&values[range.clone()])),
        (Elements::F32(values), _) => Some(bytemuck::cast_slice(&values[range.clone()])),
        _ => None,
    };
    if let Some(stored) = stored.filter(|stored| stored.len() == bytes) {
        return stored;
    }
    let spare = &mut spare[..bytes / 4];
    spare[range.len() / depth(operand)..].fill(0);
    match stored {
        Some(stored) => bytemuck::cast_slice_mut(spare)[..stored.len()].copy_from_slice(stored),
        None => elements.widen(range.start, &mut bytemuck::cast_slice_mut(spare)[..range.len()]),
    }
    bytemuck::cast_slice(spare)
}

#[inline(always)]
fn floored<S: Simd>(weights: u16x32<S>) -> u16x32<S> {
    let small = (weights & 0x7fff).simd_lt((OPERAND_FLOOR.to_bits() >> 16) as u16);
    small.select(u16x32::splat(weights.simd, 0), weights)
}

/// From a matrix with a row for each output. `row(column)` is where that column's weights start, unless it is padding.
///
/// It prefetches half a block's bytes from `stream` on, or without that the same place in the next panel.
#[inline(always)]
pub(super) fn from_rows<'a, S: Simd>(
    simd: S,
    row: impl Fn(usize) -> Option<(Elements<'a>, usize)>,
    (operand, inputs): (Operand, usize),
    block: &Block,
    mut stream: Option<*const u8>,
    [out, spare]: [&mut [u32]; 2],
) {
    let bytes = 4 * block.steps.next_multiple_of(WIDTH);
    // In a dense matrix, the same place in the next panel.
    let ahead = PANEL * inputs * operand.size();
    for (first, strip) in [0, WIDTH].into_iter().zip(out.chunks_exact_mut(block.steps * WIDTH)) {
        let mut rows: [&[[u8; 64]]; WIDTH] = [&[]; WIDTH];
        for ((column, words), spare) in (first..).zip(&mut rows).zip(spare.chunks_exact_mut(SEGMENT)) {
            let (elements, range) = match row(column) {
                Some((elements, start)) => (elements, start + block.inputs.start..start + inputs.min(block.inputs.end)),
                None => (Elements::F32(&[]), 0..0),
            };
            *words = operands(elements, range, operand, bytes, spare).as_chunks().0;
        }
        for (index, square) in strip.chunks_mut(WIDTH * WIDTH).enumerate() {
            let mut vectors = [u32x16::splat(simd, 0); WIDTH];
            if let Some(next) = &mut stream {
                (0..WIDTH / 2).for_each(|line| prefetch(next.wrapping_add(64 * line), Purpose::Later));
                *next = next.wrapping_add(64 * WIDTH / 2);
            } else {
                rows.iter().for_each(|row| prefetch(row[index].as_ptr().wrapping_add(ahead), Purpose::Later));
            }
            for (words, row) in vectors.iter_mut().zip(rows) {
                *words = u8x64::load_array_ref(simd, &row[index]).bitcast();
                if operand == Operand::Bf16 {
                    *words = floored(((*words << 16) | (*words >> 16)).bitcast::<u16x32<S>>()).bitcast();
                }
            }
            transpose(&mut vectors);
            for (words, step) in vectors.iter().zip(square.as_chunks_mut().0) {
                words.store_array(step);
            }
        }
    }
}

/// From a matrix with a row for each input. `row(input)` is the panel's part of that row, which is empty for padding.
/// Rows lie `row_bytes` apart.
#[inline(always)]
pub(super) fn from_columns<'a, S: Simd>(
    simd: S,
    row: impl Fn(usize) -> Elements<'a>,
    (operand, row_bytes): (Operand, usize),
    block: &Block,
    [out, spare]: [&mut [u32]; 2],
) {
    let (left, right) = out.as_chunks_mut::<WIDTH>().0.split_at_mut(block.steps);
    let bytes = PANEL * operand.size();
    for ((input, left), right) in block.inputs.clone().step_by(depth(operand)).zip(left).zip(right) {
        let mut vectors = [u32x16::splat(simd, 0); 2];
        for (index, words) in vectors.iter_mut().enumerate() {
            // Two rows of bf16, or the two halves of a row of f32.
            let (input, half) = if operand == Operand::Bf16 { (input + index, 0) } else { (input, index) };
            let elements = row(input);
            let line = &operands(elements, 0..elements.len(), operand, bytes, spare).as_chunks().0[half];
            // Rows far apart share a few sets of each cache, so the next panel's line may be lost again before its turn.
            prefetch(line.as_ptr().wrapping_add(bytes), Purpose::Later);
            prefetch(line.as_ptr().wrapping_add(WIDTH * row_bytes), Purpose::Soon);
            *words = u8x64::load_array_ref(simd, line).bitcast();
        }
        if operand == Operand::Bf16 {
            let (low, high) =
                floored(vectors[1].bitcast::<u16x32<S>>()).interleave(floored(vectors[0].bitcast::<u16x32<S>>()));
            vectors = [low.bitcast(), high.bitcast()];
        }
        vectors[0].store_array(left);
        vectors[1].store_array(right);
    }
}
