//! A model's layers over several simulated GPUs and the CPU.

use super::{simulated, traced};
use crate::{exits, json, refuses, samebits, text};

const TINY: &str = "tests/fixtures/reference/tiny";
const TWO_GPUS: (&str, &str) = ("CUDA_SIM_GPU", "h100,ada");

#[test]
#[ignore = "uses the simulator"]
fn a_model_over_gpus_and_the_cpu_says_how_and_gives_the_output_of_one_device() {
    for (family, lists) in [
        ("llama", &["cuda:0,cuda:1", "cuda:1,cpu", "cpu,cuda:0"][..]),
        ("gemma3", &["cuda:1,cuda:0"]),
        ("qwen3_5", &["cuda:0,cuda:1,cpu"]),
    ] {
        let generate = format!(
            "generate --model {TINY}/{family} --prompt {} --raw --n 2 --seed 7 --temperature 0.9 --max-tokens 20 \
             --ignore-eos --json --device",
            "ab".repeat(25)
        );
        let expected = exits(samebits(&generate).arg("cpu"), 0).stdout;
        for list in lists {
            let output = exits(simulated(&generate).arg(list).envs([TWO_GPUS]), 0);
            assert_eq!(text(&output.stdout), text(&expected), "{family} on {list}");
            let notes = text(&output.stderr);
            let placement = notes.lines().find(|line| line.contains(" for layer")).expect(&notes);
            assert!(list.split(',').all(|device| placement.contains(&format!("{device} ("))), "{placement}");
        }
    }
}

#[test]
#[ignore = "uses the simulator"]
fn an_audit_over_several_devices_passes_and_names_them() {
    let audit = format!("audit --model {TINY}/llama --max-tokens 4 --runs 12 --max-batch 4 --device cuda:0,cpu");
    let report = json(&mut simulated(&audit)).remove(0);
    assert_eq!(report["verdict"], "identical");
    assert!(report.to_string().contains(") for layer 0, cpu ("), "{report}");
}

#[test]
#[ignore = "uses the simulator"]
fn a_decode_step_is_one_graph_on_each_gpu_whatever_its_kinds_of_state() {
    const STEPS: usize = 8;
    for (family, devices, graphs) in [("ministral", "cuda:0", 1), ("qwen3_5", "cuda:0,cuda:1", 2)] {
        let [short, long] = [5, 5 + STEPS].map(|tokens| {
            let flags = format!("--device {devices} --model {TINY}/{family} --max-tokens {tokens} --temperature 0");
            let generate = format!("generate {flags} --raw --prompt a --ignore-eos --no-speculation --json");
            traced(simulated(&generate).envs([TWO_GPUS])).1.matches("replay").count()
        });
        assert_eq!(long - short, graphs * STEPS, "{family} on {devices}");
    }
}

#[test]
#[ignore = "uses the simulator"]
fn a_model_too_large_for_its_gpus_names_each_and_what_would_help() {
    let mut generate = simulated("generate --model random:qwen3-0.6b --prompt a --device cuda:0,cuda:1");
    generate.envs([TWO_GPUS, ("CUDA_SIM_MEMORY_MIB", "600,200")]);
    refuses(
        &mut generate,
        "0.2 GiB free. Divide it over more devices, as in --device cuda:0,cuda:1,cpu, or use --numerics int8",
    );
}
