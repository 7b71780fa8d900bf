//! Lossless storage of bf16 weights in 12 bits, because a small batch waits on memory, not arithmetic.
//!
//! A weight's low byte is stored as it is. Its high byte is its sign and seven bits of its exponent, which are nearly
//! always within 7 of the largest in its column of a block. So that byte is stored as a *code*: the sign, and three bits
//! above the column's *base*. The few weights that don't fit are patched in afterwards.
//!
//! A block is a vector of bases, a vector of patches, and then three vectors for every four of its expanded form: two
//! of low bytes, and one with the codes for both. Bytes lie in the order that [`zip`] takes them in.

use std::ops::Range;

use fearless_simd::{u8x64, u16x32};

use super::STRIPS;
use crate::cpu::memory::{Purpose, prefetch};
use crate::cpu::simd::*;

/// Patches beyond those in the headers of a panel's blocks. A patch is a half-word's index in its strip, above its value.
pub(super) type Spill = Vec<u32>;

const HEADER: usize = 2 * WIDTH;
/// A strip's half of the patch vector holds this many patches, and then where its others start and end in the spill.
const INLINE_PATCHES: usize = WIDTH / STRIPS - 2;
const SIGN: u8 = 0x80;
/// The bits of the first code in a byte. The second lies between them, with its sign on top.
const FIRST_CODE: u8 = SIGN | 7;
const SECOND_CODES: [u8; 16] = [0, 1, 2, 3, 4, 5, 6, 7, 0x80, 0x81, 0x82, 0x83, 0x84, 0x85, 0x86, 0x87];

/// The stored size of a block of `expanded` words.
pub(super) fn words(expanded: usize) -> usize {
    HEADER + expanded / 4 * 3
}

/// Whether this form is faster than plain bf16. Patching a hundredth of the weights costs about what it saves.
pub(super) fn pays(spilled: usize, weights: usize) -> bool {
    spilled * 100 < weights
}

#[inline(always)]
fn bytes<S: Simd>(simd: S, words: &[u32; WIDTH]) -> u8x64<S> {
    u32x16::load_array_ref(simd, words).bitcast()
}

#[inline(always)]
fn store_bytes<S: Simd>(bytes: u8x64<S>, words: &mut [u32; WIDTH]) {
    bytes.bitcast::<u32x16<S>>().store_array(words);
}

/// For each 16 bytes, the indices of eight of them from `first` on, twice over.
const fn twice(first: usize, stride: usize) -> [u8; 64] {
    let (mut indices, mut at) = ([0; 64], 0);
    while at < 64 {
        indices[at] = (first + at % 8 * stride) as u8;
        at += 1;
    }
    indices
}

/// Of each 16 bytes, the first eight of `a` and the last eight of `b`.
#[inline(always)]
fn join<S: Simd>(a: u8x64<S>, b: u8x64<S>) -> u8x64<S> {
    let first = u8x64::load_array(a.simd, bytemuck::cast([[u64::MAX, 0]; 4]));
    (a & first) | (b & !first)
}

/// Makes half-words of low and high bytes. Of each 16, the first eight go to one vector and the rest to the other.
/// That takes one instruction for each register, where an interleaving of whole vectors takes more.
#[inline(always)]
fn zip<S: Simd>(low: u8x64<S>, high: u8x64<S>, out: &mut [[u32; WIDTH]; 2]) {
    macro_rules! by_registers {
        ($count:literal, $first:ident, $second:ident) => {
            // SAFETY: the vectors prove the instruction set, and any bytes are a valid register.
            unsafe {
                let low = std::mem::transmute::<[u8; 64], [_; $count]>(low.to_array());
                let high = std::mem::transmute::<[u8; 64], [_; $count]>(high.to_array());
                let mut both = [low; 2];
                for index in 0..$count {
                    (both[0][index], both[1][index]) =
                        ($first(low[index], high[index]), $second(low[index], high[index]));
                }
                *out = std::mem::transmute::<[[_; $count]; 2], [[u32; WIDTH]; 2]>(both);
            }
        };
    }
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::*;
        if is_avx2::<S>() {
            by_registers!(2, _mm256_unpacklo_epi8, _mm256_unpackhi_epi8);
        } else {
            by_registers!(1, _mm512_unpacklo_epi8, _mm512_unpackhi_epi8);
        }
    }
    #[cfg(target_arch = "aarch64")]
    {
        use std::arch::aarch64::*;
        by_registers!(4, vzip1q_u8, vzip2q_u8);
    }
}

/// The low bytes and the high bytes that [`zip`] makes two vectors from.
#[inline(always)]
fn unzip<S: Simd>(simd: S, [a, b]: &[[u32; WIDTH]; 2]) -> [u8x64<S>; 2] {
    let (a, b, [low, high]) = (bytes(simd, a), bytes(simd, b), const { [twice(0, 2), twice(1, 2)] });
    [
        join(a.swizzle_dyn_within_blocks(low), b.swizzle_dyn_within_blocks(low)),
        join(a.swizzle_dyn_within_blocks(high), b.swizzle_dyn_within_blocks(high)),
    ]
}

#[inline(always)]
pub(super) fn compress<S: Simd>(simd: S, expanded: &[u32], stored: &mut [u32], spill: &mut Spill) {
    let ([bases, patches], body) = stored.as_chunks_mut::<WIDTH>().0.split_first_chunk_mut().expect("it has a header");
    let (mut triples, mut strip_bases) = (body.as_chunks_mut::<3>().0.iter_mut(), [u8x64::splat(simd, 0); STRIPS]);
    let patches = patches.as_chunks_mut::<{ WIDTH / STRIPS }>().0;
    for ((words, base), patches) in expanded.chunks_exact(expanded.len() / STRIPS).zip(&mut strip_bases).zip(patches) {
        let (strip, weights) = (words.as_chunks::<WIDTH>().0, bytemuck::cast_slice::<_, u16>(words));
        let mut largest = u8x64::splat(simd, 0);
        for words in strip {
            largest = largest.max(bytes(simd, words) & !SIGN);
        }
        let least = largest.saturating_sub(7);
        *base = least.swizzle_dyn_within_blocks(const { twice(1, 2) });

        let (first_patch, least) = (spill.len(), least.bitcast::<u16x32<S>>() & 0x7f00);
        for (vector, words) in strip.iter().enumerate() {
            let mut too_small = (bytes(simd, words).bitcast::<u16x32<S>>() & 0x7fff).simd_lt(least).to_bitmask();
            while too_small != 0 {
                let index = vector * 2 * WIDTH + too_small.trailing_zeros() as usize;
                spill.push((index as u32) << 16 | u32::from(weights[index]));
                too_small &= too_small - 1;
            }
        }
        // Spare places patch the first weight with itself, so that expanding needn't count them.
        for patch in &mut patches[..INLINE_PATCHES] {
            *patch = if spill.len() > first_patch { spill.pop() } else { None }.unwrap_or(weights[0].into());
        }
        patches[INLINE_PATCHES..].copy_from_slice(&[first_patch as u32, spill.len() as u32]);

        for ([a, b], triple) in strip.as_chunks::<2>().0.as_chunks::<2>().0.iter().zip(&mut triples) {
            let ([a_low, a_high], [b_low, b_high]) = (unzip(simd, a), unzip(simd, b));
            let first = (a_high & SIGN) | (a_high & !SIGN).saturating_sub(*base);
            let second = (b_high & SIGN) >> 1 | (b_high & !SIGN).saturating_sub(*base) << 3;
            store_bytes(a_low, &mut triple[0]);
            store_bytes(b_low, &mut triple[1]);
            store_bytes(first | second, &mut triple[2]);
        }
    }
    store_bytes(join(strip_bases[0], strip_bases[1]), bases);
}

/// The inverse of [`compress`], for one strip. Along the way it prefetches the bytes `ahead` of the block's start.
#[inline(always)]
pub(super) fn expand<S: Simd>(
    simd: S,
    stored: &[u32],
    spill: &Spill,
    strip: usize,
    out: &mut [u32],
    ahead: Range<usize>,
) {
    let ([bases, patches], body) = stored.as_chunks::<WIDTH>().0.split_first_chunk().expect("it has a header");
    let quads = out.as_chunks_mut::<WIDTH>().0.as_chunks_mut::<2>().0.as_chunks_mut::<2>().0;
    let ahead_step = (ahead.len() as u32).div_ceil(quads.len() as u32) as usize;
    let mut ahead = stored.as_ptr().cast::<u8>().wrapping_add(ahead.start);
    let base = bytes(simd, bases).swizzle_dyn_within_blocks(const { [twice(0, 1), twice(8, 1)] }[strip]);
    let second_codes = u8x64::load_array(simd, bytemuck::cast([SECOND_CODES; 4]));
    for ([a, b, codes], [first, second]) in body.as_chunks::<3>().0[strip * quads.len()..].iter().zip(quads) {
        let codes = bytes(simd, codes);
        zip(bytes(simd, a), (codes & FIRST_CODE) + base, first);
        let between = (codes.bitcast::<u32x16<S>>() >> 3u32).bitcast::<u8x64<S>>() & 0xf;
        zip(bytes(simd, b), second_codes.swizzle_dyn_within_blocks(between) + base, second);
        prefetch(ahead, Purpose::Soon);
        ahead = ahead.wrapping_add(ahead_step);
    }

    let weights: &mut [u16] = bytemuck::cast_slice_mut(out);
    let mut apply = |patches: &[u32]| patches.iter().for_each(|&patch| weights[(patch >> 16) as usize] = patch as u16);
    let [inline @ .., start, end] = &patches.as_chunks::<{ WIDTH / STRIPS }>().0[strip];
    apply(inline);
    if start < end {
        apply(&spill[*start as usize..*end as usize]);
    }
}
