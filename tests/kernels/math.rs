//! The error bounds of our own elementary functions.

use approx::assert_abs_diff_eq;
use samebits::Operand;
use samebits::numerics::noise::gumbel;
use samebits::numerics::{OPERAND_FLOOR, math, tables};

/// The worst error in units of the last place, over every `stride`th float for which `applies` holds.
fn worst_ulps(stride: usize, applies: fn(f32) -> bool, ours: fn(f32) -> f32, exact: fn(f64) -> f64) -> f64 {
    let error = |x: f32| {
        let exact = exact(x.into());
        let ulp = f64::from(f32::from_bits((exact as f32).to_bits() & 0x7f80_0000)) * f64::from(f32::EPSILON);
        if f64::from(ours(x)) == exact { 0.0 } else { (f64::from(ours(x)) - exact).abs() / ulp }
    };
    (0..=u32::MAX)
        .step_by(stride)
        .map(f32::from_bits)
        .filter(|&x| applies(x))
        .map(error)
        .max_by(f64::total_cmp)
        .unwrap()
}

fn check_bounds(stride: usize) {
    let exp = worst_ulps(stride, |x| (-87.0..=88.72283).contains(&x), math::exp, f64::exp);
    let log = worst_ulps(stride, |x| x > 0.0 && x.is_normal(), math::log, f64::ln);
    assert!(exp <= 1.0 && log <= 1.5, "exp is off by {exp} ulp, and log by {log}");
}

#[test]
fn exp_and_log_keep_their_bounds() {
    check_bounds(997);
}

#[test]
#[ignore = "tries every float, which takes a minute"]
fn exp_and_log_keep_their_bounds_on_every_float() {
    check_bounds(1);
}

#[test]
fn exp_is_exact_at_its_edges() {
    let edges = [0.0, -0.0, -87.1, f32::NEG_INFINITY, 88.8, f32::INFINITY];
    assert_eq!(edges.map(math::exp), [1.0, 1.0, 0.0, 0.0, f32::INFINITY, f32::INFINITY]);
    assert!(math::exp(f32::NAN).is_nan() && math::exp(-87.0).is_normal() && math::exp(88.72283).is_finite());
}

#[test]
fn gumbel_noise_is_accurate_and_tells_apart_the_words_that_win() {
    for word in (0..1 << 31).step_by(100_003).chain(0..1000) {
        let uniform = (f64::from(word) + 0.5) / 2f64.powi(32);
        assert_abs_diff_eq!(f64::from(gumbel(word)), -(-(-uniform).ln_1p()).ln(), epsilon = 2e-6);
    }
    assert!((0..100_000).all(|word| gumbel(word) > gumbel(word + 1)));
}

#[test]
fn the_series_for_rope_agree_with_the_platform() {
    for x in (1..2000).map(|i| f64::from(i) * 0.37) {
        assert_abs_diff_eq!(tables::ln(x * x * x), 3.0 * x.ln(), epsilon = 1e-14);
        assert_abs_diff_eq!(tables::exp(-x / 20.0) / (-x / 20.0).exp(), 1.0, epsilon = 1e-14);
        let (cos, sin) = tables::cos_sin(x * x);
        assert_abs_diff_eq!([cos, sin][..], [(x * x).cos(), (x * x).sin()][..], epsilon = 2e-10);
    }
}

#[test]
fn bf16_operands_round_to_even_and_vanish_under_the_floor() {
    let round = |bits: u32| Operand::Bf16.round(f32::from_bits(bits)).to_bits();
    assert_eq!([0x3f80_8000, 0x3f81_8000, 0x3f80_8001].map(round), [0x3f80_0000, 0x3f82_0000, 0x3f81_0000]);
    let floor = OPERAND_FLOOR.to_bits();
    assert_eq!([floor, floor - 1, floor - 0x8001, 0x8000_0001].map(round), [floor, floor, 0, 0]);
    assert_eq!([0xffff_ffff, 0x7f80_0001, 0x7f7f_ffff].map(round), [0x7fc0_0000, 0x7fc0_0000, 0x7f80_0000]);
}
