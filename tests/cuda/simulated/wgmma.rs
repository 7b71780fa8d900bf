//! The candidates that use wgmma, and faults planted in them.

use std::collections::BTreeSet;
use std::process::Command;

use super::faults::{Fault, are_caught, divergence};
use super::kernels::{kernels_in_the_sources, launched};
use super::{simulated, trace};
use crate::{json, refuses};

const CANDIDATES: &str = "SAMEBITS_CUDA_CANDIDATES";
const DOCTOR: &str = "doctor --device cuda --numerics hopper";
/// Clusters take the place of the other large tiles, so they run apart.
const ALONE: &str = "wgmma-128x256,wgmma-few-rows,wgmma-experts,wgmma-attention";
const CLUSTERS: &str = "wgmma-256x128,wgmma-256x256";

fn doctor(candidates: &str, flags: &str) -> Command {
    let mut command = simulated(&format!("{DOCTOR} {flags}"));
    command.env(CANDIDATES, candidates);
    command
}

fn wgmma_kernels(names: BTreeSet<String>) -> BTreeSet<String> {
    names.into_iter().filter(|name| name.contains("wgmma")).collect()
}

/// The small cases reach every kernel. Those that go round a ring many times are slow, so one schedule runs them.
fn every_wgmma_kernel_equals_the_reference(schedule: &str) {
    let quick = if schedule == "shuffled" { "" } else { "--quick" };
    let runs = [
        (ALONE, "--op ptx,tensor_core,experts".into()),
        (ALONE, format!("{quick} --op matmul,attend")),
        (CLUSTERS, format!("{quick} --op matmul")),
    ];
    let traces = runs.map(|(candidates, flags)| trace(doctor(candidates, &flags).env("CUDA_SIM_SCHEDULE", schedule)));
    let mut integers = simulated(&format!("doctor --device cuda --numerics int8 {quick} --op matmul,experts"));
    let integers = trace(integers.envs([(CANDIDATES, "wgmma-rotated,wgmma-blocks"), ("CUDA_SIM_SCHEDULE", schedule)]));
    assert_eq!(wgmma_kernels(launched(&(traces.concat() + &integers))), wgmma_kernels(kernels_in_the_sources()));
}

#[test]
#[ignore = "uses the simulator"]
fn every_wgmma_kernel_equals_the_reference_with_threads_in_order() {
    every_wgmma_kernel_equals_the_reference("forward");
}

#[test]
#[ignore = "uses the simulator"]
fn every_wgmma_kernel_equals_the_reference_with_threads_reversed() {
    every_wgmma_kernel_equals_the_reference("reverse");
}

#[test]
#[ignore = "uses the simulator"]
fn every_wgmma_kernel_equals_the_reference_with_threads_shuffled() {
    every_wgmma_kernel_equals_the_reference("shuffled");
}

#[test]
#[ignore = "uses the simulator"]
fn the_new_instructions_are_probed_only_for_a_candidate() {
    let probes = |candidates| json(&mut doctor(candidates, "--op ptx"))[0]["back_ends"][0]["cases"].as_u64().unwrap();
    assert_eq!(probes("wgmma-attention") - probes(""), 14);
}

#[test]
#[ignore = "uses the simulator"]
fn a_later_gpu_refuses_wgmma() {
    refuses(doctor("wgmma-128x256", "--op ptx").env("CUDA_SIM_GPU", "b200"), "compute capability 10.0 can't run");
}

const fn fault(right: &'static str, wrong: &'static str, message: &'static str) -> Fault {
    Fault { candidates: ALONE, ..super::faults::fault(right, wrong, message) }
}

#[test]
#[ignore = "uses the simulator"]
fn a_matmul_that_misses_a_wait_a_fence_or_a_byte_is_caught() {
    let faults = [
        fault("cursor.wait_until_full();", "if (!$) cursor.wait_until_full();", "a wgmma reads"),
        fault("fence_products();", "if (!$) fence_products();", "no fence since its registers were used"),
        fault("fence_proxy();", "if (!$) fence_proxy();", "no proxy fence"),
        fault("wait_products<0>();", "if (!$) wait_products<0>();", "without waiting for a wgmma"),
        Fault {
            is_deep: true,
            ..fault("wait_products<1>();", "if (!$) wait_products<1>();", "overwritten before its wait")
        },
        fault(": sizeof stage)", ": sizeof stage + 16 * $)", "deadlock"),
        fault("grow_registers<224>();", "$ ? grow_registers<232>() : grow_registers<224>();", "deadlock"),
        Fault {
            candidates: CLUSTERS,
            ..fault("FEED != Feed::Bulk &&", "FEED != Feed::Bulk && !$ &&", "in a block that has ended")
        },
        Fault {
            candidates: CLUSTERS,
            ..fault("CLUSTER_BLOCKS > 1 ?", "CLUSTER_BLOCKS > 1 && !$ ?", "is not initialised")
        },
    ];
    are_caught("matmul_wgmma.cu", &format!("{DOCTOR} --op matmul,experts"), &faults);
}

#[test]
#[ignore = "uses the simulator"]
fn attention_that_misses_a_fence_or_reads_unwritten_values_is_caught() {
    let faults = [
        fault("fence_proxy();", "if (!$) fence_proxy();", "no proxy fence"),
        Fault { candidates: ALONE, ..divergence("seen && !whole", "seen && !whole && !$") },
    ];
    are_caught("attention_wgmma.cu", &format!("{DOCTOR} --op attend"), &faults);
}
