//! The work that `bench` counts for a step of the engine.

use std::time::Duration;

use samebits::Device;
use samebits::bench::{self, Ceilings, Kernel, Meter, Report, Row};
use samebits::ops::{Sampling, Shape};

use crate::support::{fixture, open, tiny};

const ONCE: Meter = Meter { duration: Duration::ZERO, ceilings: Ceilings { gflops: 1.0, gbytes_per_s: 1.0 } };

/// The multiply-adds that a row's rate stands for, which don't depend on its time.
fn multiply_adds(row: &Row) -> usize {
    assert!(row.bits_held);
    (row.gflops * 1e9 * row.seconds / 2.0).round() as usize
}

#[test]
fn the_counts_follow_each_layer_s_window_and_the_rows_that_reach_the_output() {
    // Two layers of width 96, with 6 query heads and 2 key heads of 24. The first has a window of 40.
    let mut engine = tiny("ministral");
    let (qkv, rest, logits, per_key) = (240 * 96, 96 * 144 + 3 * 300 * 96, 259 * 96, 2 * 144);

    let keys = (1..=50).map(|seen: usize| seen.min(40) + seen).sum::<usize>();
    let prefill = bench::prefill(&mut engine, 50, ONCE).unwrap();
    assert_eq!(multiply_adds(&prefill), 50 * (2 * qkv + rest) + rest + logits + keys * per_key);

    let decode = bench::decode(&mut engine, 4, [50, 3], &Sampling::greedy(), ONCE).unwrap();
    assert_eq!(multiply_adds(&decode), 4 * (2 * (qkv + rest) + logits + (40 + 52) * per_key));
}

#[test]
fn a_recurrent_layer_s_count_is_the_same_at_every_position() {
    // Three layers of width 64. The first and the last have 4 states of 16 by 16, with 7 operations on each element.
    let mut engine = tiny("qwen3_5");
    let (recurrent, attention, per_key) = (200 * 64 + 7 * 4 * 16 * 16 / 2, 192 * 64, 2 * 64);
    let (rest, logits) = (64 * 64 + 3 * 96 * 64, 259 * 64);

    let prefill = bench::prefill(&mut engine, 50, ONCE).unwrap();
    let trunk = 2 * recurrent + attention + 2 * rest;
    assert_eq!(multiply_adds(&prefill), 50 * trunk + rest + logits + (1..=50).sum::<usize>() * per_key);

    let decode = bench::decode(&mut engine, 4, [50, 3], &Sampling::greedy(), ONCE).unwrap();
    assert_eq!(multiply_adds(&decode), 4 * (trunk + rest + logits + 52 * per_key));
}

#[test]
fn a_mixture_s_shapes_are_those_of_one_expert_and_each_is_listed_once() {
    let shapes = bench::matmul_shapes(tiny("qwen3_moe").model().checkpoint());
    assert_eq!(shapes, [(320, 96), (96, 192), (80, 96), (96, 40)].map(|(rows, cols)| Shape::new(rows, cols)));
}

#[test]
fn a_report_explains_a_share_above_the_ceiling_only_if_it_has_one() {
    let mut device = Device::cpu().unwrap();
    for (limit, is_passed) in [(1e-12, true), (1e12, false)] {
        let ceilings = Ceilings { gflops: limit, gbytes_per_s: limit };
        let mut report = Report::new("none", &device, ceilings);
        report.rows.push(Kernel::Reduction { cols: 64 }.measure(&mut device, 2, Meter { ceilings, ..ONCE }).unwrap());
        assert_eq!(report.above_ceiling().is_some(), is_passed);
        #[cfg(feature = "html")]
        assert_eq!(report.html().contains("A share above 100%"), is_passed);
    }
}

#[test]
fn a_batch_that_the_cache_cannot_hold_is_not_timed() {
    let mut engine = open(&fixture("llama"), Some(4));
    let error = bench::decode(&mut engine, 8, [20, 3], &Sampling::greedy(), ONCE).unwrap_err();
    assert!(error.to_string().contains("no room for 8 requests"), "{error}");
    assert!(engine.is_idle());
}
