//! One step of an H100's tensor core on bf16 operands: the primitive of the `hopper` profile.

use super::CANONICAL_NAN;

/// Products that are added in one step.
pub const BLOCK: usize = 16;
/// Bits that each term keeps below the largest exponent.
pub(crate) const FRACTION_BITS: i32 = 25;
/// The least value of the largest exponent.
const LOWEST_EXPONENT: i32 = -133;

/// `c` plus the dot product of up to [`BLOCK`] pairs of bf16 values.
///
/// Products are exact and not renormalised. Every term is truncated to 25 bits below the largest exponent among
/// them, the terms are added exactly, and the sum is truncated to f32.
pub fn block(a: &[f32], b: &[f32], c: f32) -> f32 {
    assert!(a.len() == b.len() && a.len() <= BLOCK, "a block is at most {BLOCK} pairs");
    let products = a.iter().zip(b).map(|(&a, &b)| (f64::from(a) * f64::from(b), exponent(a) + exponent(b)));
    let terms = products.chain([(f64::from(c), exponent(c))]).filter(|&(value, _)| value != 0.0);

    // Finite terms can't overflow an f64, so this sum is NaN or infinite exactly when the hardware's is.
    let special: f64 = terms.clone().map(|(value, _)| value).sum();
    if !special.is_finite() {
        return if special.is_nan() { CANONICAL_NAN } else { special as f32 };
    }

    let largest = terms.clone().map(|(_, exponent)| exponent).fold(LOWEST_EXPONENT, i32::max);
    let unit = f64::from_bits(((largest - FRACTION_BITS + 1023) as u64) << 52);
    let units: i64 = terms.map(|(value, _)| (value / unit) as i64).sum();
    truncate(units as f64 * unit)
}

/// The exponent field without its bias. Subnormals share the lowest normal exponent.
fn exponent(x: f32) -> i32 {
    ((x.to_bits() >> 23) & 0xff).max(1) as i32 - 127
}

/// Rounds toward zero, except that 2^128 and above is infinite and zero is +0.
fn truncate(exact: f64) -> f32 {
    const OVERFLOW: f64 = f64::from_bits((1023 + 128) << 52);
    let nearest = exact as f32;
    let rounded_up = f64::from(nearest).abs() > exact.abs() && exact.abs() < OVERFLOW;
    f32::from_bits(nearest.to_bits() - u32::from(rounded_up)) + 0.0
}
