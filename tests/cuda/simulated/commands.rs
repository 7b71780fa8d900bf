//! Whole commands with `--device cuda`.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use serde_json::json;

use super::{HAS_KERNELS, simulated, trace};
use crate::{exits, json, refuses, samebits};

const TINY: &str = "tests/fixtures/reference/tiny";
const SEEDED: &str = "--temperature 0.9 --top-k 40 --top-p 0.95 --min-p 0.01 --repetition-penalty 1.1 --seed 7";

/// Each tiny checkpoint in `int8`, whose ops write other formats, and in one float profile. The float profiles differ
/// only in kernels that the table of cases covers.
fn models() -> Vec<String> {
    let folders = fs::read_dir(format!("{}/{TINY}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let folders: BTreeSet<PathBuf> = folders.map(|entry| entry.unwrap().path()).collect();
    let mut models = Vec::new();
    for (index, folder) in folders.iter().enumerate() {
        let is_bf16 = fs::read_to_string(folder.join("config.json")).unwrap().contains("bfloat16");
        let model =
            |numerics| format!("--model {TINY}/{} --numerics {numerics}", folder.file_name().unwrap().display());
        models.extend([if is_bf16 && index % 2 == 1 { "hopper" } else { "portable" }, "int8"].map(model));
    }
    assert!(models.len() >= 18 && models.iter().any(|model| model.ends_with("hopper")), "{models:?}");
    models
}

#[test]
#[ignore = "uses the simulator"]
fn every_tiny_model_gives_the_cpu_s_receipts_and_they_verify_on_the_cpu() {
    let folder = tempfile::tempdir().unwrap();
    let (prompts, receipts) = (folder.path().join("prompts.jsonl"), folder.path().join("receipts"));
    let requests = [json!({"prompt": "Hi", "temperature": 0}), json!({"prompt": "Past one tile. ".repeat(5)})];
    fs::write(&prompts, requests.map(|request| format!("{request}\n")).concat()).unwrap();
    let mut lines = String::new();
    for model in models() {
        let generate = format!("generate {model} {SEEDED} --raw --max-tokens 6 --ignore-eos --device");
        let gpu = json(simulated(&generate).args(["cuda", "--prompts"]).arg(&prompts));
        assert!(gpu.len() == 2 && gpu.iter().all(|receipt| receipt["digest"].is_string()), "{gpu:?}");
        assert_eq!(gpu, json(samebits(&generate).args(["cpu", "--prompts"]).arg(&prompts)), "{generate}");
        lines.extend(gpu.iter().map(|receipt| format!("{receipt}\n")));
    }
    fs::write(&receipts, lines).unwrap();
    exits(samebits("verify --device cpu").arg(&receipts), 0);
}

#[test]
#[ignore = "uses the simulator"]
fn the_audit_passes_with_the_cpu_s_digest_and_its_control_diverges() {
    for numerics in ["portable", "hopper", "int8"] {
        let request = format!("--model {TINY}/llama --numerics {numerics} --max-tokens 8 {SEEDED}");
        let audit = json(&mut simulated(&format!("audit --device cuda --runs 40 --max-batch 20 {request}"))).remove(0);
        let mut generate = samebits(&format!("generate --device cpu {request}"));
        let receipt = json(generate.args(["--prompt", "Tell me about Richard Feynman"])).remove(0);
        assert_eq!((&audit["verdict"], &audit["digest"]), (&"identical".into(), &receipt["digest"]));
        assert!(audit["control"]["distinct_digests"].as_u64().unwrap() > 1, "{audit}");
    }
}

#[test]
#[ignore = "uses the simulator"]
fn a_steady_decode_step_is_one_graph_one_synchronisation_and_no_allocation() {
    const STEPS: usize = 12;
    for (model, numerics) in [("llama", "portable"), ("qwen3_moe", "hopper"), ("qwen3_moe", "int8")] {
        let [short, long] = [10, 10 + STEPS].map(|tokens| {
            let flags = format!("--model {TINY}/{model} --numerics {numerics} --max-tokens {tokens} {SEEDED}");
            trace(&mut simulated(&format!(
                "generate --device cuda {flags} --n 3 --prompt a --ignore-eos --no-speculation --json"
            )))
        });
        let more = |event: &str| long.matches(event).count() - short.matches(event).count();
        assert_eq!(["replay", "synchronize", "launch sample"].map(more), [STEPS; 3]);
        assert_eq!(["allocate", "free", "capture", "launch matmul"].map(more), [0; 4]);
    }
}

#[test]
#[ignore = "uses the simulator"]
fn a_spoiled_capture_changes_no_result() {
    let generate = format!("generate --device cuda --model {TINY}/llama --max-tokens 8 {SEEDED} --prompt a --json");
    let spoiled = exits(simulated(&generate).env("CUDA_SIM_SPOIL_CAPTURES", "1"), 0);
    assert_eq!(spoiled.stdout, exits(&mut simulated(&generate), 0).stdout);
}

#[test]
#[ignore = "uses the simulator"]
fn a_gpu_that_cannot_serve_says_why_and_auto_takes_the_cpu() {
    let generate = "generate --model random:tiny --prompt a --max-tokens 2";
    for (gpu, flags, cause) in [
        ("ada", "--numerics hopper", "compute capability 8.9, but the hopper profile"),
        ("h100", "--numerics ampere", "ampere profile is the arithmetic of other tensor cores; use --numerics hopper"),
        ("t4", "", "need 8.0 or later"),
        ("none", "", "no CUDA-capable device"),
    ] {
        refuses(simulated(&format!("{generate} {flags} --device cuda")).env("CUDA_SIM_GPU", gpu), cause);
        assert!(!trace(simulated(&format!("{generate} {flags}")).env("CUDA_SIM_GPU", gpu)).contains("launch"));
    }
    refuses(&mut simulated(&format!("{generate} --device cuda:1")), "there is no cuda:1");
    assert!(!trace(&mut simulated(&format!("{generate} --isa scalar"))).contains("launch"));
}

#[test]
#[ignore = "uses the simulator"]
fn auto_takes_the_gpu_when_the_build_has_kernels() {
    let trace = trace(&mut simulated("generate --model random:tiny --prompt a --max-tokens 2"));
    assert_eq!(trace.contains("launch"), HAS_KERNELS);
}

#[test]
#[ignore = "uses the simulator"]
fn a_model_or_a_cache_too_large_for_the_gpu_is_a_clear_error() {
    let generate = |flags: &str| simulated(&format!("generate --device cuda --prompt a {flags}"));
    refuses(generate("--model random:qwen3-0.6b").env("CUDA_SIM_MEMORY_MIB", "64"), "too large for memory");
    refuses(
        generate("--model random:tiny --cache-memory 1024").env("CUDA_SIM_MEMORY_MIB", "64"),
        "KV cache on the GPU",
    );
}
