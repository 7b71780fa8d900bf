//! The f64 functions behind RoPE's tables.
//!
//! Math libraries disagree in the last place, and now and then that survives rounding to f32. These are plain series
//! of IEEE additions, multiplications and divisions, which give the same bits in any language.

use std::f64::consts::{LN_2, TAU};

/// Terms in each series: enough for the last one to vanish in f64.
const TERMS: u32 = 20;

/// The natural logarithm of a positive normal number: with x = 2^e m and m in [1, 2), it is
/// e ln 2 + 2 atanh((m - 1) / (m + 1)).
pub fn ln(x: f64) -> f64 {
    let e = (x.to_bits() >> 52) as i64 - 1023;
    let m = x / power_of_two(e);
    let s = (m - 1.0) / (m + 1.0);
    let series = (0..TERMS).rev().fold(0.0, |sum, k| sum * (s * s) + 1.0 / f64::from(2 * k + 1));
    e as f64 * LN_2 + 2.0 * s * series
}

/// e^x for |x| < 700: 2^n e^r, with n the integer nearest x / ln 2.
pub fn exp(x: f64) -> f64 {
    let n = (x / LN_2).round_ties_even();
    let r = x - n * LN_2;
    (1..=TERMS).rev().fold(1.0, |sum, k| 1.0 + sum * r / f64::from(k)) * power_of_two(n as i64)
}

/// The cosine and sine of an angle in radians, by Taylor series after removing whole turns.
#[inline]
pub fn cos_sin(angle: f64) -> (f64, f64) {
    let turns = angle / TAU;
    let x = (turns - turns.round_ties_even()) * TAU;
    let series = |first: u32| {
        (0..TERMS).rev().fold(1.0, |sum, k| {
            let low = 2 * k + first;
            1.0 - sum * (x * x * (1.0 / f64::from(low * (low + 1))))
        })
    };
    (series(1), x * series(2))
}

fn power_of_two(n: i64) -> f64 {
    f64::from_bits(((n + 1023) as u64) << 52)
}
