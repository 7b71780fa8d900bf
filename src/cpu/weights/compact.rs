//! Lossless storage of bf16 weights in 12 bits, because a small batch waits on memory, not arithmetic.
//!
//! Nearly every weight lies within 16 binades of the largest in its column of a block. It is stored as its sign, its 7
//! fraction bits and a 4-bit exponent above that column's base. Three vectors hold their own weights that way and, in
//! the four spare bits of each, those of a fourth. The few weights that don't fit are patched in afterwards.
//!
//! A block is a vector of bases (a byte for each strip, in each half-word), a vector of patches, and then three vectors
//! for every four of its expanded form.

use std::ops::Range;

use fearless_simd::u16x32;

use crate::cpu::memory::{Purpose, prefetch};
use crate::cpu::simd::*;

/// Patches beyond those in the headers of a panel's blocks. A patch is a half-word's index above its value.
pub(super) type Spill = Vec<u32>;

const HEADER: usize = 2 * WIDTH;
/// The patch vector holds the count, the place of the rest in the spill, and this many patches.
const INLINE_PATCHES: usize = WIDTH - 2;
const SIGN: u16 = 0x8000;
/// The sign, and the exponent and fraction of a stored weight.
const OWN_BITS: u16 = 0x87ff;

/// The stored size of a block of `expanded` words.
pub(super) fn words(expanded: usize) -> usize {
    HEADER + expanded / 4 * 3
}

/// Whether this form is faster than plain bf16. Patching a hundredth of the weights costs about what it saves.
pub(super) fn pays(spilled: usize, weights: usize) -> bool {
    spilled * 100 < weights
}

#[inline(always)]
fn halves<S: Simd>(simd: S, words: &[u32; WIDTH]) -> u16x32<S> {
    u32x16::load_array_ref(simd, words).bitcast()
}

#[inline(always)]
fn store_halves<S: Simd>(halves: u16x32<S>, words: &mut [u32; WIDTH]) {
    halves.bitcast::<u32x16<S>>().store_array(words);
}

#[inline(always)]
pub(super) fn compress<S: Simd>(simd: S, expanded: &[u32], stored: &mut [u32], spill: &mut Spill) {
    let ([bases, patches], body) = stored.as_chunks_mut::<WIDTH>().0.split_first_chunk_mut().expect("it has a header");
    let mut triples = body.as_chunks_mut::<3>().0.iter_mut();
    let (first_patch, mut both_bases, mut index) = (spill.len(), u16x32::splat(simd, 0), 0);
    for (number, strip) in expanded.as_chunks::<WIDTH>().0.chunks_exact(expanded.len() / WIDTH / 2).enumerate() {
        let mut largest = u16x32::splat(simd, 0);
        for words in strip {
            largest = largest.max(halves(simd, words) & !SIGN);
        }
        let base = (largest >> 7).saturating_sub(15);
        both_bases |= base << (8 * number as u32);

        for (quad, triple) in strip.as_chunks::<4>().0.iter().zip(&mut triples) {
            let mut codes = [base; 4];
            for (code, words) in codes.iter_mut().zip(quad) {
                let weights = halves(simd, words);
                let mut too_small = (weights & !SIGN).simd_lt(base << 7).to_bitmask();
                while too_small != 0 {
                    let lane = too_small.trailing_zeros() as usize;
                    spill.push(((index + lane) as u32) << 16 | u32::from(bytemuck::cast_slice::<_, u16>(words)[lane]));
                    too_small &= too_small - 1;
                }
                *code = (weights & SIGN) | (weights & !SIGN).saturating_sub(base << 7);
                index += 2 * WIDTH;
            }
            let [a, b, c, d] = codes;
            store_halves(a | (d & 0xf) << 11, &mut triple[0]);
            store_halves(b | (d & 0xf0) << 7, &mut triple[1]);
            store_halves(c | (d & 0x700) << 3 | (d & SIGN) >> 1, &mut triple[2]);
        }
    }
    store_halves(both_bases, bases);
    let count = spill.len() - first_patch;
    (patches[0], patches[1]) = (count as u32, first_patch as u32);
    let inline = spill.drain(spill.len() - count.min(INLINE_PATCHES)..);
    patches[2..].iter_mut().zip(inline).for_each(|(slot, patch)| *slot = patch);
}

/// The inverse of [`compress`]. Along the way it prefetches the bytes `ahead` of the block's start.
#[inline(always)]
pub(super) fn expand<S: Simd>(simd: S, stored: &[u32], spill: &Spill, expanded: &mut [u32], ahead: Range<usize>) {
    let ([bases, patches], body) = stored.as_chunks::<WIDTH>().0.split_first_chunk().expect("it has a header");
    let (triples, quads) = (body.as_chunks::<3>().0, expanded.as_chunks_mut::<WIDTH>().0.as_chunks_mut::<4>().0);
    let ahead_step = ahead.len().div_ceil(triples.len());
    let mut ahead = stored.as_ptr().cast::<u8>().wrapping_add(ahead.start);
    let bases = halves(simd, bases);
    let per_strip = triples.len() / 2;
    for (first, base) in [(0, (bases & 0xff) << 7), (per_strip, (bases >> 8) << 7)] {
        for (triple, quad) in triples[first..][..per_strip].iter().zip(&mut quads[first..]) {
            let (a, b, c) = (halves(simd, &triple[0]), halves(simd, &triple[1]), halves(simd, &triple[2]));
            let d = (a >> 11) & 0xf | (b >> 7) & 0xf0 | (c >> 3) & 0x700 | (c << 1) & SIGN;
            store_halves((a & OWN_BITS) + base, &mut quad[0]);
            store_halves((b & OWN_BITS) + base, &mut quad[1]);
            store_halves((c & OWN_BITS) + base, &mut quad[2]);
            store_halves(d + base, &mut quad[3]);
            prefetch(ahead, Purpose::Soon);
            ahead = ahead.wrapping_add(ahead_step);
        }
    }

    let expanded: &mut [u16] = bytemuck::cast_slice_mut(expanded);
    let mut apply = |patches: &[u32]| patches.iter().for_each(|&patch| expanded[(patch >> 16) as usize] = patch as u16);
    let count = patches[0] as usize;
    apply(&patches[2..][..count.min(INLINE_PATCHES)]);
    if count > INLINE_PATCHES {
        apply(&spill[patches[1] as usize..][..count - INLINE_PATCHES]);
    }
}
