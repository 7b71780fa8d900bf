//! Sixteen lanes at a time: loads and stores, and the vector forms of `numerics`.
//!
//! Every kernel uses 16 lanes, whatever the width of the registers, so one source serves each instruction set.

use std::f32::consts::{LN_2, LOG2_E};

pub(super) use fearless_simd::prelude::*;
pub(super) use fearless_simd::{f32x16, i32x16, mask32x16, u32x16};

use crate::numerics::math::{
    EXP_HIGHEST, EXP_LOWEST, EXP_POLYNOMIAL, EXP2_LOWEST, EXP2_POLYNOMIAL, GELU_POLYNOMIAL, LN_2_REST, ROUNDER,
};
use crate::numerics::{CANONICAL_NAN, OPERAND_FLOOR, Operand};

/// Lanes in a vector.
pub(super) const WIDTH: usize = 16;
/// The upper half of a word, where a bf16 lies in its f32.
pub(super) const HIGH_HALF: u32 = 0xffff_0000;

/// `to_bits` and `from_bits` for inner loops. The library's are not marked inline, so they are calls in a dev build.
pub(super) trait Words<S: Simd> {
    fn to_words(self) -> u32x16<S>;
    fn from_words(words: u32x16<S>) -> Self;
}

impl<S: Simd> Words<S> for f32x16<S> {
    #[inline(always)]
    fn to_words(self) -> u32x16<S> {
        self.bitcast()
    }

    #[inline(always)]
    fn from_words(words: u32x16<S>) -> Self {
        words.bitcast()
    }
}

/// Repeats a statement for each of up to 12 rows. The compiler keeps sums in registers only if it sees every index.
macro_rules! for_rows {
    ($row:ident in $rows:ident => $body:expr) => {
        for_rows!(@ $row, $rows, $body, 0 1 2 3 4 5 6 7 8 9 10 11)
    };
    (@ $row:ident, $rows:ident, $body:expr, $($index:literal)*) => {{
        $(if const { $index < $rows } {
            let $row: usize = const { $index % $rows };
            $body;
        })*
    }};
}
pub(super) use for_rows;

/// No other instruction set here has registers of 32 bytes.
#[inline(always)]
pub(super) const fn is_avx2<S: Simd>() -> bool {
    size_of::<S::u32s>() == 32
}

#[inline(always)]
pub(super) const fn is_avx512<S: Simd>() -> bool {
    size_of::<S::u32s>() == 64
}

#[inline(always)]
pub(super) fn splat<S: Simd>(simd: S, x: f32) -> f32x16<S> {
    f32x16::splat(simd, x)
}

/// The 16 values from `start` on, with `padding` in the lanes past the end of the slice.
#[inline(always)]
pub(super) fn load<S: Simd>(simd: S, values: &[f32], start: usize, padding: f32) -> f32x16<S> {
    #[cold]
    fn padded(rest: &[f32], padding: f32) -> [f32; WIDTH] {
        let mut lanes = [padding; WIDTH];
        lanes[..rest.len()].copy_from_slice(rest);
        lanes
    }
    match values[start..].first_chunk() {
        Some(lanes) => f32x16::load_array_ref(simd, lanes),
        None => f32x16::load_array(simd, padded(&values[start..], padding)),
    }
}

/// Stores the lanes that fit, from `start` on.
#[inline(always)]
pub(super) fn store<S: Simd>(x: f32x16<S>, values: &mut [f32], start: usize) {
    let rest = &mut values[start..];
    match rest.first_chunk_mut() {
        Some(lanes) => x.store_array(lanes),
        None => rest.copy_from_slice(&x.to_array()[..rest.len()]),
    }
}

/// # Safety
/// Sixteen words at `address` must be readable.
#[inline(always)]
pub(super) unsafe fn read<S: Simd>(_: S, address: *const u32) -> u32x16<S> {
    const { assert!(size_of::<u32x16<S>>() == 4 * WIDTH) };
    // SAFETY: the caller's promise. A vector is only its words, and the token proves the instruction set.
    unsafe { (*address.cast::<Unaligned<u32x16<S>>>()).0 }
}

/// # Safety
/// Sixteen words at `address` must be this thread's to write.
#[inline(always)]
pub(super) unsafe fn write<S: Simd>(words: u32x16<S>, address: *mut u32) {
    // SAFETY: the caller's promise.
    unsafe { *address.cast() = Unaligned(words) };
}

/// A vector at any address. The library's loads and stores check their addresses in a dev build, which sends every
/// vector through the stack.
#[repr(C, packed)]
struct Unaligned<T>(T);

/// `first`, `first + 1` and so on.
#[inline(always)]
pub(super) fn count_from<S: Simd>(simd: S, first: usize) -> i32x16<S> {
    i32x16::load_array(simd, [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]) + first as i32
}

/// The indices of the set lanes, for a vector that starts at `first`.
#[inline(always)]
pub(super) fn set_lanes<S: Simd>(mask: mask32x16<S>, first: usize) -> impl Iterator<Item = usize> {
    let mut bits = mask.to_bitmask();
    std::iter::from_fn(move || {
        let lane = (bits != 0).then_some(first + bits.trailing_zeros() as usize);
        bits &= bits.wrapping_sub(1);
        lane
    })
}

/// Adds the lanes by halving: lane i takes lane i + 8, then i + 4, and so on.
#[inline(always)]
pub(super) fn fold<S: Simd>(x: f32x16<S>) -> f32 {
    let (low, high) = x.split();
    let (low, high) = (low + high).split();
    let [a, b, c, d] = (low + high).to_array();
    (a + c) + (b + d)
}

/// Combines 16 vectors by halving: vector i takes vector i + 8, then i + 4, and so on.
#[inline(always)]
pub(super) fn halve<S: Simd>(x: &[f32x16<S>; WIDTH], combine: impl Fn(f32x16<S>, f32x16<S>) -> f32x16<S>) -> f32x16<S> {
    let mut x = *x;
    // Separate loops, because the compiler unrolls only those whose length it sees.
    macro_rules! levels {
        ($($half:literal)*) => { $(for i in 0..$half { x[i] = combine(x[i], x[i + $half]); })* };
    }
    levels!(8 4 2 1);
    x[0]
}

/// Folds the lanes of each of 16 vectors by halving, all at once. Lane i of the result belongs to vector i.
#[inline(always)]
pub(super) fn fold_each<S: Simd>(
    rows: &[f32x16<S>; WIDTH],
    combine: impl Fn(f32x16<S>, f32x16<S>) -> f32x16<S>,
) -> f32x16<S> {
    halve(
        rows,
        #[inline(always)]
        |a, b| {
            let (low, high) = a.interleave(b);
            combine(low, high)
        },
    )
}

/// Swaps rows and columns.
#[inline(always)]
pub(super) fn transpose<S: Simd>(rows: &mut [u32x16<S>; WIDTH]) {
    #[cfg(target_arch = "x86_64")]
    if is_avx2::<S>() {
        // SAFETY: the vectors prove AVX2, and a row is two of its registers.
        return unsafe { transpose_in_quarters(&mut *std::ptr::from_mut(rows).cast()) };
    }
    for _ in 0..WIDTH.ilog2() {
        let old = *rows;
        for i in 0..WIDTH / 2 {
            (rows[2 * i], rows[2 * i + 1]) = old[i].interleave(old[i + WIDTH / 2]);
        }
    }
}

/// AVX2 crosses the middle of a register slowly, so it does that once, in four squares of 8 by 8.
///
/// # Safety
/// The CPU must have AVX2.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn transpose_in_quarters(rows: &mut [[std::arch::x86_64::__m256i; 2]; WIDTH]) {
    use std::arch::x86_64::*;
    let old = *rows;
    for (top, half) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        // SAFETY: the caller's promise.
        unsafe {
            let mut fours = [[_mm256_setzero_si256(); 4]; 2];
            for (index, four) in fours.iter_mut().enumerate() {
                let first = 8 * top + 4 * index;
                let [a, b, c, d] = [old[first][half], old[first + 1][half], old[first + 2][half], old[first + 3][half]];
                let (low, high) = (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
                let (next_low, next_high) = (_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d));
                *four = [
                    _mm256_unpacklo_epi64(low, next_low),
                    _mm256_unpackhi_epi64(low, next_low),
                    _mm256_unpacklo_epi64(high, next_high),
                    _mm256_unpackhi_epi64(high, next_high),
                ];
            }
            for column in 0..4 {
                rows[8 * half + column][top] = _mm256_permute2x128_si256::<0x20>(fours[0][column], fours[1][column]);
                rows[8 * half + column + 4][top] =
                    _mm256_permute2x128_si256::<0x31>(fours[0][column], fours[1][column]);
            }
        }
    }
}

#[inline(always)]
pub(super) fn canonical<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    x.simd_eq(x).select(x, splat(x.simd, CANONICAL_NAN))
}

/// [`Operand::round`].
#[inline(always)]
pub(super) fn round<S: Simd>(x: f32x16<S>, operand: Operand) -> f32x16<S> {
    if operand == Operand::F32 {
        return canonical(x);
    }
    let bits = canonical(x).to_words();
    let rounded = f32x16::from_words((bits + 0x7fff + ((bits >> 16) & 1)) & HIGH_HALF);
    rounded.abs().simd_lt(OPERAND_FLOOR).select(splat(x.simd, 0.0), rounded)
}

/// Packs 32 bf16 values two to a word, the earlier of each pair in the high half.
#[inline(always)]
pub(super) fn pair<S: Simd>(first: f32x16<S>, second: f32x16<S>) -> u32x16<S> {
    // The high half of value i is bytes 4i + 2 and 4i + 3.
    const BYTES: [u8; 64] = {
        let (mut bytes, mut i) = ([0; 64], 0);
        while i < 64 {
            bytes[i] = (((i / 2) ^ 1) * 4 + 2 + i % 2) as u8;
            i += 1;
        }
        bytes
    };
    first.to_words().concat_swizzle_dyn(second.to_words(), BYTES)
}

/// The earlier and the later value of each pair.
#[inline(always)]
pub(super) fn unpair<S: Simd>(pairs: u32x16<S>) -> [f32x16<S>; 2] {
    [f32x16::from_words(pairs & HIGH_HALF), f32x16::from_words(pairs << 16)]
}

#[inline(always)]
fn horner<S: Simd>(coefficients: &[f32], x: f32x16<S>) -> f32x16<S> {
    let mut sum = splat(x.simd, coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add_precise(x, coefficient);
    }
    sum
}

/// [`math::exp`](crate::numerics::math::exp), for x that is NaN or no more than `EXP_HIGHEST`.
#[inline(always)]
pub(super) fn exp<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    let shifted = x.mul_add_precise(LOG2_E, ROUNDER);
    let n = shifted - ROUNDER;
    let r = n.mul_add_precise(-LN_2_REST, n.mul_add_precise(-LN_2, x));
    let scaled = f32x16::from_words(horner(&EXP_POLYNOMIAL, r).to_words() + (shifted.to_words() << 23));
    x.simd_ge(EXP_LOWEST).select(scaled, x.simd_eq(x).select(splat(x.simd, 0.0), x))
}

/// x / (1 + e^y).
#[inline(always)]
pub(super) fn gate<S: Simd>(x: f32x16<S>, y: f32x16<S>) -> f32x16<S> {
    x / y.simd_gt(EXP_HIGHEST).select(splat(x.simd, f32::INFINITY), exp(y) + 1.0)
}

/// [`math::soft_cap`](crate::numerics::math::soft_cap).
#[inline(always)]
pub(super) fn soft_cap<S: Simd>(x: f32x16<S>, cap: f32) -> f32x16<S> {
    splat(x.simd, cap) - gate(splat(x.simd, cap + cap), (x + x) / cap)
}

#[inline(always)]
pub(super) fn silu<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    gate(x, -x)
}

#[inline(always)]
pub(super) fn gelu<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    gate(x, x * horner(&GELU_POLYNOMIAL, x * x))
}

/// [`math::attention_weight`](crate::numerics::math::attention_weight).
#[inline(always)]
pub(super) fn attention_weight<S: Simd>(t: f32x16<S>, operand: Operand) -> f32x16<S> {
    if operand == Operand::F32 {
        return exp(t * LN_2);
    }
    // With 128 more, the low bits of the sum are the exponent field of 2^(n + 1), and ties still round to an even n.
    let shifted = t + (ROUNDER + 128.0);
    let fraction = t - (shifted - (ROUNDER + 128.0));
    let exact = horner(&EXP2_POLYNOMIAL.map(|c| c / 2.0), fraction) * f32x16::from_words(shifted.to_words() << 23);
    // Veltkamp's splitting rounds to 8 bits, ties to even, in fewer steps than integer arithmetic takes.
    let split = exact * 65537.0;
    let weight = if operand == Operand::Bf16 { split - (split - exact) } else { exact };
    t.simd_lt(EXP2_LOWEST).select(splat(t.simd, 0.0), weight)
}

/// [`math::power_of_two`](crate::numerics::math::power_of_two).
#[inline(always)]
pub(super) fn power_of_two<S: Simd>(n: f32x16<S>) -> f32x16<S> {
    n.simd_ge(-126.0).select(f32x16::from_words((n + (ROUNDER + 127.0)).to_words() << 23), splat(n.simd, 0.0))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::isa::{Isa, Vectors, vectorize};
    use crate::numerics::{canonical, math};

    #[test]
    fn vector_functions_equal_the_scalar_ones_across_all_floats() {
        for vectors in Isa::ALL.into_iter().filter_map(Vectors::new) {
            for first in (0..=u32::MAX).step_by(1021 * WIDTH) {
                let x: [f32; WIDTH] =
                    std::array::from_fn(|i| canonical(f32::from_bits(first.wrapping_add(1021 * i as u32))));
                let got = vectorize!(vectors, simd => {
                    let x = f32x16::load_array(simd, x);
                    [silu(x), gelu(x), round(x, Operand::Bf16), attention_weight(-x.abs(), Operand::Bf16)].map(SimdBase::to_array)
                });
                for (lane, x) in x.into_iter().enumerate() {
                    let weight = math::attention_weight(-x.abs(), Operand::Bf16);
                    let expected = [math::silu(x), math::gelu(x), Operand::Bf16.round(x), weight];
                    let bits = |x| canonical(x).to_bits();
                    assert_eq!(got.map(|got| bits(got[lane])), expected.map(bits), "{x:e} on {vectors:?}");
                }
            }
        }
    }
}
