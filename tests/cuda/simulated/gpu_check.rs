//! `scripts/gpu-check` on the simulator.

use std::collections::BTreeSet;
use std::fs;

use serde_json::Value;

use super::{SIMULATOR, simulated};
use crate::{BINARY, command, exits, text};

#[test]
#[ignore = "uses the simulator"]
fn gpu_check_runs_every_stage_that_needs_no_hardware_and_tries_every_candidate() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("report.json");
    let mut check = command(SIMULATOR, "scripts/gpu-check --small --trained tests/fixtures/reference/tiny/qwen3_moe");
    exits(check.args([BINARY, "all", "--json"]).arg(&path), 0);
    let report: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    assert_eq!(report["simulated"], true);
    let names = |list: &str, keep: fn(&Value) -> bool| -> Vec<&str> {
        let items = report[list].as_array().unwrap().iter();
        items.filter(|item| keep(item)).map(|item| item["name"].as_str().unwrap()).collect()
    };

    // `python` runs too, if this Python has the package.
    let skipped = names("stages", |stage| stage["status"] != "passed" && stage["name"] != "python");
    let need_hardware = ["peers", "memcheck", "racecheck", "tensors", "compiled", "batch-invariant", "policy"];
    assert_eq!(skipped, need_hardware, "{report}");
    let unmeasured = names("targets", |target| target["figure"].is_null());
    let needs_torch =
        |name: &&str| ["Triton", "flash", "in f32", "transformers"].iter().any(|peer| name.contains(peer));
    assert!(unmeasured.iter().all(needs_torch), "{unmeasured:?}");

    let listed = text(&exits(&mut simulated("doctor --device cuda --list-candidates"), 0).stdout);
    let trials = report["candidates"].as_array().unwrap();
    let tried: BTreeSet<&str> = trials.iter().map(|trial| trial["setup"]["candidates"][0].as_str().unwrap()).collect();
    assert_eq!(tried, listed.lines().map(|line| line.split(' ').next().unwrap()).collect());
    assert!(trials.iter().all(|trial| !trial["speedups"].as_object().unwrap().is_empty()), "{trials:?}");
}
