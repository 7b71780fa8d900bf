//! What a whole step asks of the driver, and the candidates that shorten it.

use std::process::Command;

use super::kernels::{EVERY_SCHEDULE, all_equal_the_reference};
use super::{simulated, trace, traced};
use crate::{exits, refuses, samebits, text};

/// The kernels that only these candidates launch.
pub const CANDIDATE_KERNELS: [&str; 2] = ["matmul_bf16_8_staged", "prepare_and_prefetch"];

const GENERATE: &str = "generate --prompt a --ignore-eos --no-speculation --json --temperature 0.9 --seed 7 \
                        --repetition-penalty 1.1 --model tests/fixtures/reference/tiny";

fn with(candidates: &str, words: &str) -> Command {
    let mut command = simulated(words);
    command.env("SAMEBITS_CUDA_CANDIDATES", candidates);
    command
}

/// The driver's calls in each of 20 decode steps of three requests, once their graph has been recorded.
fn steady_steps(candidates: &str) -> Vec<Vec<String>> {
    let trace = trace(&mut with(candidates, &format!("{GENERATE}/llama --n 3 --max-tokens 30 --device cuda")));
    let steps: Vec<&str> = trace.rsplit("replay \n").skip(2).take(20).collect();
    assert_eq!(steps.len(), 20);
    steps.into_iter().map(|step| step.lines().map(String::from).collect()).collect()
}

fn sizes(step: &[String], event: &str) -> Vec<usize> {
    step.iter().filter_map(|line| line.strip_prefix(event)?.trim().parse().ok()).collect()
}

#[test]
#[ignore = "uses the simulator"]
fn a_step_uploads_no_rotations_and_only_40_bytes_of_a_row_come_back() {
    for step in steady_steps("") {
        assert_eq!(sizes(&step, "download"), [3 * (8 + 32)], "{step:?}");
        // The sampler's settings, the tokens, their positions, and the batch.
        assert!(matches!(sizes(&step, "upload")[..], [_, 12, 12, _]), "{step:?}");
    }
}

#[test]
#[ignore = "uses the simulator"]
fn with_run_ahead_the_gpu_has_the_next_step_to_do_whenever_the_host_goes_on() {
    for step in steady_steps("run-ahead") {
        assert_eq!(step[0], "wait busy", "{step:?}");
        let stalls = |line: &String| ["wait", "synchronize", "allocate"].iter().any(|event| line.starts_with(event));
        assert!(!step[1..].iter().any(stalls), "{step:?}");
    }
}

#[test]
#[ignore = "uses the simulator"]
fn the_flags_for_limits_change_the_steps_and_no_receipt() {
    let generate = "generate --device cuda --model random:tiny --raw --prompt abababababab --n 2 --temperature 0 \
                    --seed 0 --max-tokens 24 --ignore-eos --json";
    let [usual, others @ ..] = ["", "--chunk 3", "--mixed-chunk 1 --chunk 12", "--draft-rows 0"].map(|flags| {
        let (receipts, trace) = traced(&mut simulated(&format!("{generate} {flags}")));
        (receipts, trace.matches("synchronize").count())
    });
    for (receipts, steps) in others {
        assert!(receipts == usual.0 && steps > usual.1, "{steps} against {}", usual.1);
    }
}

#[test]
#[ignore = "uses the simulator"]
fn whole_jobs_with_the_candidates_give_the_cpu_s_receipts() {
    for (model, candidates) in [
        ("llama --n 6", "early-launch,run-ahead,warm-cache,staged-inputs"),
        ("qwen3_moe --numerics hopper", "early-launch,run-ahead,warm-cache"),
        ("qwen3_moe --numerics int8", "early-launch,run-ahead"),
        ("gpt2", "early-launch,run-ahead"),
    ] {
        let generate = format!("{GENERATE}/{model} --max-tokens 8 --device");
        let (cpu, mut gpu) = (format!("{generate} cpu"), with(candidates, &format!("{generate} cuda")));
        let (receipts, trace) = traced(&mut gpu);
        assert_eq!(receipts, text(&exits(&mut samebits(&cpu), 0).stdout));
        assert!(receipts.contains("digest"), "{receipts}");
        assert!(["early issued", "early recorded", "wait busy"].iter().all(|event| trace.contains(event)));
    }
}

#[test]
#[ignore = "uses the simulator"]
fn the_candidates_kernels_equal_the_reference_under_every_schedule() {
    let mut doctor = with("staged-inputs,warm-cache", "doctor --numerics portable --op matmul,experts,replay");
    let launched = all_equal_the_reference(&mut doctor, &EVERY_SCHEDULE);
    assert!(CANDIDATE_KERNELS.iter().all(|&kernel| launched.contains(kernel)));
}

/// `bench` fails unless the batch's last row has the bits that it has alone, where its spans are merged.
#[test]
#[ignore = "uses the simulator"]
fn one_even_wave_of_decodes_needs_no_merge_and_keeps_its_bits() {
    let bench = "bench attention --device cuda --batch 50 --heads 8,8,8 --depth 520 --milliseconds 1";
    let [usual, whole] = ["", "whole-decodes"].map(|candidates| {
        let trace = trace(&mut with(candidates, bench));
        trace.matches("launch decode_bf16").count() - trace.matches("launch merge_spans").count()
    });
    assert!(whole > usual, "{whole} and {usual} launches had no merge");
}

#[test]
#[ignore = "uses the simulator"]
fn every_kernel_waits_for_the_one_ahead_in_an_early_launch() {
    let trace = trace(&mut with("early-launch", "doctor --device cuda --quick"));
    assert_eq!(trace.matches("early ").count(), trace.matches("launch ").count());
    assert!(trace.contains("launch matmul_mma"));
}

#[test]
#[ignore = "uses the simulator"]
fn candidates_are_listed_by_gpu_and_one_that_cannot_run_is_refused() {
    let list = |gpu| text(&exits(simulated("doctor --list-candidates").env("CUDA_SIM_GPU", gpu), 0).stdout);
    let (h100, ada) = (list("h100"), list("ada"));
    assert!(h100.contains("early-launch hopper decode\n") && !h100.contains("staged-inputs hopper"), "{h100}");
    assert!(ada.contains("staged-inputs portable matmul\n") && !ada.contains("early-launch"), "{ada}");

    let generate = "generate --model random:tiny --prompt a --device cuda";
    refuses(&mut with("run-ahead,fast", generate), "not \"fast\"");
    refuses(with("early-launch", generate).env("CUDA_SIM_GPU", "ada"), "compute capability 8.9 can't run");
    refuses(with("staged-inputs", generate).args(["--numerics", "hopper"]), "not for the hopper profile");
}
