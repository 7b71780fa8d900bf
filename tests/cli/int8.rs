//! `--numerics int8` on float checkpoints, in the commands that take a profile.

use serde_json::{Value, json};

use crate::{LLAMA, generate, run, samebits};

fn report(arguments: &str, status: i32) -> Value {
    let output = run(&mut samebits(&format!("{arguments} --device cpu --numerics int8 --json")), status);
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn a_receipt_names_the_profile_and_verifies_without_being_told_it() {
    let made = run(&mut generate("--numerics int8 --prompt Hi --max-tokens 8 --json"), 0).stdout;
    let receipt: Value = serde_json::from_slice(&made).unwrap();
    assert_eq!(receipt["numerics"], json!({"profile": "int8", "version": 1, "operand": "int8"}));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, made).unwrap();
    run(samebits(&format!("verify --device cpu --model {LLAMA}")).arg(file.path()), 0);
}

#[test]
fn the_audit_passes_and_its_control_fails() {
    for family in ["llama", "qwen3_moe", "gpt2"] {
        let audit = format!("audit --model tests/fixtures/reference/tiny/{family} --raw --runs 30 --max-tokens 12");
        assert_eq!(report(&audit, 0)["verdict"], "identical", "{family}");
        assert_eq!(report(&format!("{audit} --control"), 1)["verdict"], "diverged", "{family}");
    }
}

#[test]
fn bench_times_integers_and_reports_their_ceilings() {
    let bench =
        report(&format!("bench matmul attention decode --model {LLAMA} --batch 3 --max-tokens 2 --milliseconds 1"), 0);
    assert!(["bits_8", "bits_6", "bits_4"].iter().all(|width| bench["integer_ceilings"][width].as_f64() > Some(0.0)));
    let matmul = &bench["rows"][0];
    assert!(matmul["shape"].as_str().unwrap().ends_with("int8"));
    assert!((0.001..0.02).contains(&matmul["error_against_f64"].as_f64().unwrap()), "{matmul}");
}
