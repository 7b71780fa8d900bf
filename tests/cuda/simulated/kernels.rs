//! The table of cases, under every schedule.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use serde_json::Value;

use super::{simulated, trace, traced};

/// Those that an H100 runs. `cards` tests the lean one.
pub fn kernels_in_the_sources() -> BTreeSet<String> {
    let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels")).unwrap();
    let sources: String = files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()).collect();
    let names = sources.lines().filter_map(|line| Some(line.strip_prefix("KERNEL(")?.split_once(',')?.0));
    names
        .filter(|name| !name.ends_with("_lean") && !super::step::CANDIDATE_KERNELS.contains(name))
        .map(String::from)
        .collect()
}

/// Those that need no candidate.
fn default_kernels() -> BTreeSet<String> {
    kernels_in_the_sources().into_iter().filter(|name| !name.contains("wgmma")).collect()
}

pub fn launched(trace: &str) -> BTreeSet<String> {
    trace.lines().filter_map(|line| Some(line.strip_prefix("launch ")?.into())).collect()
}

/// Runs `doctor` on several GPUs, each with its schedule. That way they share the reference, which is half of the work.
pub fn all_equal_the_reference(doctor: &mut Command, gpus: &[(&str, &str)]) -> BTreeSet<String> {
    let (cards, schedules): (Vec<&str>, Vec<&str>) = gpus.iter().copied().unzip();
    let (report, trace) =
        traced(doctor.arg("--json").env("CUDA_SIM_GPU", cards.join(",")).env("CUDA_SIM_SCHEDULE", schedules.join(",")));
    let report: Value = serde_json::from_str(&report).unwrap();
    let ran = |back_end: &&Value| back_end["isa"].is_null() && back_end["cases"].as_u64().unwrap() > 0;
    assert_eq!(report["back_ends"].as_array().unwrap().iter().filter(ran).count(), gpus.len(), "{report}");
    launched(&trace)
}

pub const EVERY_SCHEDULE: [(&str, &str); 3] = [("h100", "forward"), ("h100", "reverse"), ("h100", "shuffled")];
/// The card with the least shared memory.
const ADA: (&str, &str) = ("ada", "shuffled");

#[test]
#[ignore = "uses the simulator"]
fn the_quick_cases_reach_every_kernel() {
    let trace = trace(&mut simulated("doctor --device cuda --quick"));
    assert_eq!(launched(&trace), default_kernels());
    assert!(trace.contains("replay"));
}

#[test]
#[ignore = "uses the simulator"]
fn every_case_of_portable_holds_under_every_schedule_and_with_the_least_shared_memory() {
    let [forward, reverse, shuffled] = EVERY_SCHEDULE;
    all_equal_the_reference(&mut simulated("doctor --numerics portable"), &[forward, reverse, shuffled, ADA]);
}

#[test]
#[ignore = "uses the simulator"]
fn every_case_of_hopper_holds_under_every_schedule() {
    all_equal_the_reference(&mut simulated("doctor --numerics hopper"), &EVERY_SCHEDULE);
}

/// Its other ops are `hopper`'s.
#[test]
#[ignore = "uses the simulator"]
fn the_products_of_ampere_hold_with_the_least_shared_memory() {
    all_equal_the_reference(&mut simulated("doctor --numerics ampere --op matmul,experts,attend,tensor_core"), &[ADA]);
}

/// The first three cards have the same tiles.
#[test]
#[ignore = "uses the simulator"]
fn every_case_of_int8_holds_on_every_card_and_under_every_schedule() {
    let cards =
        [("h100", "shuffled"), ("b200", "forward"), ("a100", "reverse"), ("ada", "shuffled"), ("rtx5090", "forward")];
    all_equal_the_reference(&mut simulated("doctor --numerics int8"), &cards);
}

/// Each of the case's five products follows a refill. The first is issued, the second recorded, and the rest replayed.
#[test]
#[ignore = "uses the simulator"]
fn a_refill_keeps_a_recorded_graph() {
    let trace = trace(&mut simulated("doctor --device cuda --numerics hopper --quick --op refill"));
    assert_eq!(["capture", "replay"].map(|event| trace.matches(event).count()), [1, 4], "{trace}");
}
