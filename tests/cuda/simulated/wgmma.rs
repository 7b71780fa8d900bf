//! The candidates that use wgmma, and faults planted in them.

use std::collections::BTreeSet;
use std::process::Command;

use super::faults::{Fault, are_caught, divergence};
use super::kernels::{EVERY_SCHEDULE, all_equal_the_reference, kernels_in_the_sources};
use super::simulated;
use crate::{json, refuses};

const CANDIDATES: &str = "SAMEBITS_CUDA_CANDIDATES";
const DOCTOR: &str = "doctor --device cuda --numerics hopper";
/// Clusters take the place of the other large tiles, so they run apart.
const ALONE: &str = "wgmma-128x256,wgmma-few-rows,wgmma-experts,wgmma-attention";
const CLUSTERS: &str = "wgmma-256x128,wgmma-256x256";
pub const INTEGERS: &str = "wgmma-rotated,wgmma-blocks";

fn doctor(candidates: &str, flags: &str) -> Command {
    let mut command = simulated(&format!("{DOCTOR} {flags}"));
    command.env(CANDIDATES, candidates);
    command
}

fn wgmma_kernels(names: BTreeSet<String>) -> BTreeSet<String> {
    names.into_iter().filter(|name| name.contains("wgmma")).collect()
}

/// The small cases reach every kernel. Those that go round a ring many times are slow, so one schedule runs them.
#[test]
#[ignore = "uses the simulator"]
fn every_wgmma_kernel_equals_the_reference_under_every_schedule() {
    let [forward, reverse, shuffled] = EVERY_SCHEDULE;
    let mut reached = BTreeSet::new();
    for (candidates, flags, gpus) in [
        (ALONE, "hopper --op ptx,tensor_core,experts", &EVERY_SCHEDULE[..]),
        (ALONE, "hopper --op matmul,attend --quick", &[forward, reverse]),
        (ALONE, "hopper --op matmul,attend", &[shuffled]),
        (CLUSTERS, "hopper --op matmul --quick", &[forward, reverse]),
        (CLUSTERS, "hopper --op matmul", &[shuffled]),
        (INTEGERS, "int8 --op matmul,experts", &EVERY_SCHEDULE),
    ] {
        let mut doctor = simulated(&format!("doctor --numerics {flags}"));
        let launched = all_equal_the_reference(doctor.env(CANDIDATES, candidates), gpus);
        reached.extend(launched.into_iter().filter(|_| gpus.contains(&forward)));
    }
    assert_eq!(wgmma_kernels(reached), wgmma_kernels(kernels_in_the_sources()));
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
