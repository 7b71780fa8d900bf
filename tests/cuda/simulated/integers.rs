//! The `int8` profile and GGUF's types of block.

use samebits::ops::BlockType;

use super::faults::{Fault, Planted, are_caught, divergence, fault};
use super::kernels::launched;
use super::wgmma::INTEGERS;
use super::{simulated, trace, traced};
use crate::{exits, refuses, samebits, text};

const DOCTOR: &str = "doctor --device cuda --numerics int8";

#[test]
#[ignore = "uses the simulator"]
fn each_card_takes_the_tiles_that_fit_it() {
    for (gpu, roomy) in [("a100", true), ("rtx5090", false)] {
        let mut doctor = simulated(&format!("{DOCTOR} --quick --op matmul"));
        let launched = launched(&trace(doctor.env("CUDA_SIM_GPU", gpu)));
        assert_eq!(launched.contains("matmul_imma_rotated_128x128"), roomy, "{gpu}");
        assert!(["matmul_imma_rotated_64x128", "matmul_imma_blocks_64x64"].iter().all(|&name| launched.contains(name)));
    }
}

#[test]
#[ignore = "uses the simulator"]
fn a_model_in_each_type_of_block_has_the_cpu_s_receipt() {
    let cards = ["h100", "a100", "ada", "b200", "rtx5090"].into_iter().cycle();
    for (kind, gpu) in BlockType::ALL.map(BlockType::name).into_iter().chain(["Q4_K_M"]).zip(cards) {
        let generate =
            format!("generate --model random:tiny-256:{kind} --numerics int8 --raw --prompt abcdefghijklmnopq");
        let generate = format!("{generate} --max-tokens 3 --ignore-eos --seed 0 --json --device");
        let (receipt, trace) = traced(simulated(&generate).arg("cuda").env("CUDA_SIM_GPU", gpu));
        assert_eq!(receipt, text(&exits(samebits(&generate).arg("cpu"), 0).stdout), "{kind} on {gpu}");
        assert!(receipt.contains("digest") && trace.contains("replay"), "{receipt}");
    }
}

#[test]
#[ignore = "uses the simulator"]
fn a_gpu_whose_integer_instructions_are_wrong_is_refused_before_any_other_kernel_runs() {
    let planted = Planted::new("probe.cu", "mma_unsigned(", "mma(");
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut generate = planted.samebits("generate --device cuda --numerics int8 --model random:tiny --prompt a");
    refuses(generate.env("CUDA_SIM_TRACE", file.path()), "mma.m16n8k32.u8.s8 gives lane 0");
    assert_eq!(Vec::from_iter(launched(&std::fs::read_to_string(file).unwrap())), ["probe"]);
}

#[test]
#[ignore = "uses the simulator"]
fn a_matmul_that_misses_a_barrier_or_a_wait_or_takes_bytes_for_unsigned_is_caught() {
    let faults = [
        divergence("__syncthreads();\n            const u32 steps", "if (!$) __syncthreads(); const u32 steps"),
        fault(
            "wait_copies<STAGES - 2>()",
            "($ ? wait_copies<STAGES - 1>() : wait_copies<STAGES - 2>())",
            "without waiting",
        ),
        divergence("mma(c[0], a, b[0], b[1])", "$ ? mma_unsigned(c[0], a, b[0], b[1]) : mma(c[0], a, b[0], b[1])"),
    ];
    are_caught("matmul_imma.cu", &format!("{DOCTOR} --op matmul"), &faults);
}

#[test]
#[ignore = "uses the simulator"]
fn a_wgmma_matmul_that_misses_a_wait_a_fence_or_a_byte_is_caught() {
    let faults = [
        fault("fence_proxy();", "if (!$) fence_proxy();", "no proxy fence"),
        fault("fence_products();", "if (!$) fence_products();", "no fence since its registers were used"),
        fault("cursor.wait_until_full();", "if (!$) cursor.wait_until_full();", "a wgmma reads"),
        fault("wait_products<0>();", "if (!$) wait_products<0>();", "wgmma"),
        fault("(cursor.full(), bytes)", "(cursor.full(), bytes + 16 * $)", "deadlock"),
    ];
    let faults = faults.map(|fault| Fault { candidates: INTEGERS, ..fault });
    are_caught("matmul_integer_wgmma.cu", &format!("{DOCTOR} --op matmul"), &faults);
}
