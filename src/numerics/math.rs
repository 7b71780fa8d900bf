//! Elementary functions built from IEEE operations alone, so that they round the same way everywhere.
//!
//! Each polynomial is a minimax fit of the relative error on its reduced range. Coefficients are listed from the
//! highest power down, as Horner's rule uses them.

use std::f32::consts::{LN_2, LOG2_E};

use super::Operand;

/// 1.5 * 2^23. Adding it rounds a small number to an integer, which lands in the low bits of the sum.
pub(crate) const ROUNDER: f32 = 12_582_912.0;
/// ln 2 minus its nearest f32.
pub(crate) const LN_2_REST: f32 = -1.904_654_2e-9;
/// Below this `exp` is 0, so it is never subnormal.
pub(crate) const EXP_LOWEST: f32 = -87.0;
/// Above this `exp` overflows.
pub(crate) const EXP_HIGHEST: f32 = 88.72283;
/// e^r for |r| <= ln(2) / 2.
pub(crate) const EXP_POLYNOMIAL: [f32; 7] =
    [0.001_381_455_9, 0.008_368_735, 0.041_668_39, 0.166_665_21, 0.499_999_94, 1.0, 1.0];
/// 2^f for |f| <= 1/2, to 1.1e-4: a twentieth of a bf16's rounding error.
#[allow(clippy::approx_constant, reason = "a fitted coefficient, not ln 2")]
pub(crate) const EXP2_POLYNOMIAL: [f32; 4] = [0.055_008_93, 0.242_210_95, 0.693_282_9, 1.0];
/// Below this a bf16 attention weight would fall under the operand floor.
pub(crate) const EXP2_LOWEST: f32 = -56.0;
/// (ln(1 + f) - f) / f^2 for 1 + f between sqrt(1/2) and sqrt(2).
const LOG_POLYNOMIAL: [f32; 8] =
    [0.087_367_214, -0.143_096_21, 0.149_182_63, -0.165_702_64, 0.199_620_25, -0.250_017_64, 0.333_339_5, -0.499_999_9];
/// GELU's -2 sqrt(2 / pi) (0.044715 x^2 + 1), as a polynomial in x^2.
pub(crate) const GELU_POLYNOMIAL: [f32; 2] = [-0.071_354_814, -1.595_769_2];

#[inline]
fn horner(coefficients: &[f32], x: f32) -> f32 {
    coefficients[1..].iter().fold(coefficients[0], |sum, &coefficient| sum.mul_add(x, coefficient))
}

/// e^x, within 1 ulp. It is 0 below -87.
///
/// With n the integer nearest x / ln 2 and r = x - n ln 2, e^x is 2^n e^r.
#[inline]
pub fn exp(x: f32) -> f32 {
    if x.is_nan() {
        return x;
    } else if x < EXP_LOWEST {
        return 0.0;
    } else if x > EXP_HIGHEST {
        return f32::INFINITY;
    }
    let n = x.mul_add(LOG2_E, ROUNDER) - ROUNDER;
    let r = n.mul_add(-LN_2_REST, n.mul_add(-LN_2, x));
    f32::from_bits(horner(&EXP_POLYNOMIAL, r).to_bits().wrapping_add_signed((n as i32) << 23))
}

/// The natural logarithm of a positive normal number, within 1.5 ulp. NaN stays NaN.
///
/// With x = 2^e m and m between sqrt(1/2) and sqrt(2), ln x is e ln 2 + ln m.
#[inline]
pub fn log(x: f32) -> f32 {
    if x.is_nan() {
        return x;
    }
    let e = (x.to_bits() as i32 - std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let m = f32::from_bits(x.to_bits().wrapping_add_signed(-(e << 23)));
    (e as f32).mul_add(LN_2, log_near_one(m - 1.0))
}

/// ln(1 + f) for -0.293 <= f <= 0.415, without the loss that forming 1 + f would bring.
#[inline]
pub(crate) fn log_near_one(f: f32) -> f32 {
    (f * f).mul_add(horner(&LOG_POLYNOMIAL, f), f)
}

/// 2^n for an integer n <= 0, and 0 where that would be subnormal.
#[inline]
pub(crate) fn power_of_two(n: f32) -> f32 {
    if n >= -126.0 { f32::from_bits(((n as i32 + 127) as u32) << 23) } else { 0.0 }
}

/// The attention weight 2^t for t <= 0, as an operand. In `int8` it is quantised later, with its tile.
#[inline]
pub(crate) fn attention_weight(t: f32, operand: Operand) -> f32 {
    match operand {
        Operand::F32 => exp(t * LN_2),
        Operand::Bf16 | Operand::Int8 if t < EXP2_LOWEST => 0.0,
        Operand::Bf16 | Operand::Int8 => {
            let n = t.round_ties_even();
            operand.round(horner(&EXP2_POLYNOMIAL, t - n) * power_of_two(n))
        }
    }
}

/// The scale of a tile's 8-bit weights, and the factor that turns them into integers from 0 to 255.
#[inline]
pub(crate) fn weight_scales(largest: f32) -> (f32, f32) {
    if largest >= super::integer::SMALLEST { (largest * 0.003_921_569, 255.0 / largest) } else { (0.0, 0.0) }
}

/// What a sink adds to the total of attention weights that are scaled by 2^-max.
#[inline]
pub(crate) fn sink_weight(sink: f32, max: f32) -> f32 {
    exp((sink * LOG2_E - max) * LN_2)
}

/// cap * tanh(x / cap), to about an ulp of `cap`.
#[inline]
pub fn soft_cap(x: f32, cap: f32) -> f32 {
    cap - (cap + cap) / (1.0 + exp((x + x) / cap))
}

/// x / (1 + e^-x).
#[inline]
pub fn silu(x: f32) -> f32 {
    x / (1.0 + exp(-x))
}

/// GELU in its tanh form, written as a sigmoid.
#[inline]
pub fn gelu(x: f32) -> f32 {
    x / (1.0 + exp(x * horner(&GELU_POLYNOMIAL, x * x)))
}

/// The bound on the gate and on up in gpt-oss's SwiGLU.
pub(crate) const SWIGLU_LIMIT: f32 = 7.0;
/// The slope of its sigmoid.
pub(crate) const SWIGLU_ALPHA: f32 = 1.702;
