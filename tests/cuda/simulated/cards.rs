//! GPUs other than the H100: their tensor cores, and their shared memory, which the simulator enforces.

use std::fs;
use std::process::Command;

use super::{simulated, trace};
use crate::{exits, json, refuses, samebits, text};

const TINY: &str = "tests/fixtures/reference/tiny";

fn on(gpu: &str, words: &str) -> Command {
    let mut command = simulated(words);
    command.env("CUDA_SIM_GPU", gpu);
    command
}

#[test]
#[ignore = "uses the simulator"]
fn doctor_runs_each_profile_of_a_card_and_names_the_one_to_use_for_the_other() {
    let report = json(&mut on("ada", "doctor --device cuda --quick --op rope")).remove(0);
    let [portable, hopper, ampere, int8] = &report["back_ends"].as_array().unwrap()[..] else { panic!("{report}") };
    assert!([portable, ampere, int8].iter().all(|ran| ran["cases"].as_u64().unwrap() > 0), "{report}");
    assert!(hopper["unavailable"].as_str().unwrap().contains("use --numerics ampere"), "{hopper}");
}

#[test]
#[ignore = "uses the simulator"]
fn each_card_passes_the_quick_cases_with_the_tiles_that_fit_it() {
    for (gpu, numerics, roomy) in [("a100", "ampere", false), ("b200", "hopper", true), ("rtx5090", "hopper", false)] {
        let trace = trace(&mut on(gpu, &format!("doctor --device cuda --quick --numerics {numerics}")));
        let launched = |kernel: &str| trace.lines().any(|line| line.strip_prefix("launch ") == Some(kernel));
        assert_eq!(launched("matmul_mma_128x256"), roomy, "{gpu}");
        assert!(launched("matmul_mma_128x128") && launched("decode_mma_256_lean"), "{gpu}");
        assert!(!launched("prefill_mma_256") && !launched("decode_mma_256"), "{gpu}");
    }
}

#[test]
#[ignore = "uses the simulator"]
fn ampere_passes_the_audit_with_the_digest_of_a_receipt_that_verifies_on_the_cpu() {
    let request = format!("--device cuda --model {TINY}/qwen3_moe --numerics ampere --max-tokens 8 --seed 7");
    let request = format!("{request} --temperature 0.9 --prompt Hi");
    let audit = json(&mut on("ada", &format!("audit --runs 30 --max-batch 20 {request}"))).remove(0);
    let receipt = json(&mut on("a100", &format!("generate {request}"))).remove(0);
    assert_eq!((&audit["verdict"], &audit["digest"]), (&"identical".into(), &receipt["digest"]));
    assert!(audit["control"]["distinct_digests"].as_u64().unwrap() > 1, "{audit}");
    assert_eq!(receipt["numerics"]["profile"], "ampere");

    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, receipt.to_string()).unwrap();
    exits(samebits("verify --device cpu").arg(file.path()), 0);
}

#[test]
#[ignore = "uses the simulator"]
fn a_blackwell_earns_hopper_only_by_passing_the_edge_cases() {
    let generate = |numerics| {
        format!("generate --model random:tiny --prompt a --max-tokens 2 --seed 0 --numerics {numerics} --device")
    };
    let digest = |command: &mut Command| json(command).remove(0)["digest"].as_str().unwrap().to_owned();
    for (gpu, numerics) in [("rtx5090", "hopper"), ("saturating", "portable")] {
        let generate = generate(numerics);
        assert_eq!(digest(on(gpu, &generate).arg("cuda")), digest(samebits(&generate).arg("cpu")));
    }
    refuses(on("saturating", &generate("hopper")).arg("cuda"), "don't compute the hopper profile");
    let doctor = exits(&mut on("saturating", "doctor --device cuda --numerics hopper --op tensor_core"), 1);
    assert!(text(&doctor.stdout).contains("tensor_core overflow"));
}

#[test]
#[ignore = "uses the simulator"]
fn portable_names_a_faster_profile_only_where_it_could_be_used() {
    let generate = |flags: &str| format!("generate --prompt a --max-tokens 1 --model {TINY}/{flags}");
    let receipt = tempfile::NamedTempFile::new().unwrap();
    fs::write(&receipt, include_str!("../../fixtures/receipts/v1-portable.jsonl").lines().next().unwrap()).unwrap();
    for (gpu, words, expected) in [
        ("h100", generate("llama"), &["--numerics hopper"][..]),
        ("ada", generate("llama"), &["--numerics ampere"]),
        ("ada", generate("llama --numerics ampere"), &[]),
        ("saturating", generate("llama"), &[]),
        ("h100", generate("gpt2 --raw"), &[]),
        ("h100", format!("verify {}", receipt.path().display()), &[]),
    ] {
        let errors = text(&exits(on(gpu, &words).args(["--device", "cuda"]), 0).stderr);
        let hints: Vec<&str> = errors.lines().filter_map(|line| Some(line.split_once(" would be faster")?.0)).collect();
        assert_eq!(hints, expected, "{words} on {gpu}");
    }
}
