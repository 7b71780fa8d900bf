//! LoRA adapters, alone and beside the weights. `python/tests/test_adapters.py` holds them to PEFT.

use std::fs;
use std::path::Path;

use assert_cmd::Command;
use safetensors::Dtype;
use samebits::checkpoint::Checkpoint;
use samebits::reference::dot;
use samebits::text::Tokenizer;
use samebits::{Numerics, bf16};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::checkpoints::{Stored, assert_refused, bits, serialized, with_tensors};
use crate::support::{copy_of, open, patch, tiny};

const CONFIG: &str = "adapter_config.json";
const MODULE: &str = "model.layers.1.mlp.up_proj";
const RANK: usize = 3;

fn samebits(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_samebits"));
    command.args(arguments).args(["--device", "cpu"]);
    command
}

fn numbers(count: usize) -> Vec<f32> {
    (0..count).map(|index| (index * 37 % 101) as f32 / 303.0 - 0.17).collect()
}

fn tensor(shape: &[usize]) -> (Dtype, Vec<usize>, Vec<u8>) {
    (Dtype::F32, shape.into(), bytemuck::cast_slice(&numbers(shape.iter().product())).into())
}

fn factor(letter: char) -> String {
    format!("base_model.model.{MODULE}.lora_{letter}.weight")
}

/// Saves a LoRA on one of the matrices of `base`, after `change` has had its tensors.
fn save_adapter(folder: &Path, base: &str, change: impl FnOnce(&mut Stored)) {
    let stored = Checkpoint::open(base).unwrap().stored_tensors().unwrap();
    let shape = &stored.iter().find(|tensor| tensor.name.starts_with(MODULE)).unwrap().shape;
    let mut tensors =
        Stored::from([(factor('A'), tensor(&[RANK, shape[1]])), (factor('B'), tensor(&[shape[0], RANK]))]);
    change(&mut tensors);
    fs::write(folder.join("adapter_model.safetensors"), serialized(&tensors)).unwrap();
    let config = json!({
        "peft_type": "LORA", "base_model_name_or_path": base, "r": RANK, "lora_alpha": 7, "target_modules": ["up_proj"],
    });
    fs::write(folder.join(CONFIG), config.to_string()).unwrap();
}

fn adapter_with(changes: Value, change: impl FnOnce(&mut Stored)) -> TempDir {
    let folder = TempDir::new().unwrap();
    save_adapter(folder.path(), tiny("llama").to_str().unwrap(), change);
    patch(&folder, CONFIG, changes);
    folder
}

fn adapter_beside_the_weights() -> TempDir {
    let model = copy_of("llama");
    save_adapter(model.path(), tiny("llama").to_str().unwrap(), |_| {});
    patch(&model, CONFIG, json!({"base_model_name_or_path": "/elsewhere"}));
    model
}

#[test]
fn an_adapter_alone_or_beside_the_weights_is_the_checkpoint_that_the_merge_defines() {
    let merged = with_tensors("llama", |all| {
        let (_, shape, data) = all.get_mut(&format!("{MODULE}.weight")).unwrap();
        let (a, b, inputs) = (numbers(RANK * shape[1]), numbers(shape[0] * RANK), shape[1]);
        for (index, bytes) in data.as_chunks_mut().0.iter_mut().enumerate() {
            let column: Vec<f32> = a[index % inputs..].iter().step_by(inputs).copied().collect();
            let delta =
                dot(&b[index / inputs * RANK..][..RANK], &column, Numerics::Portable, Numerics::Portable.order());
            *bytes =
                bf16::from_f32(bf16::from_le_bytes(*bytes).to_f32() + delta * (7.0 / 3.0_f64) as f32).to_le_bytes();
        }
    });
    let identify = |model: &TempDir| (bits(model), open(model.path()).unwrap().weights_digest().unwrap());
    assert_ne!(bits(&merged), bits(&copy_of("llama")));
    assert_eq!(identify(&adapter_with(json!({}), |_| {})), identify(&merged));
    assert_eq!(identify(&adapter_beside_the_weights()), identify(&merged));
}

#[test]
fn an_adapters_own_tokenizer_is_used_in_place_of_the_bases() {
    let template = |folder: &Path| Tokenizer::load(&open(folder).unwrap()).unwrap().template_digest();
    let (adapter, own) = (adapter_with(json!({}), |_| {}), copy_of("llama"));
    fs::write(own.path().join("chat_template.jinja"), "{{ messages }}").unwrap();
    fs::remove_file(own.path().join("tokenizer_config.json")).unwrap();
    for (file, source) in [("chat_template.jinja", &tiny("llama")), ("tokenizer.json", &own.path().into())] {
        fs::copy(own.path().join(file), adapter.path().join(file)).unwrap();
        assert_eq!(template(adapter.path()), template(source), "{file}");
    }
}

#[test]
fn a_config_that_cannot_be_obeyed_is_refused_by_name() {
    let adapted = adapter_beside_the_weights();
    let cases = [
        (json!({"peft_type": null}), "peft_type is missing"),
        (json!({"task_type": "SEQ_CLS"}), "task_type"),
        (json!({"use_next_years_variant": true}), "use_next_years_variant"),
        (json!({"init_lora_weights": "pissa_niter_4"}), "init_lora_weights"),
        (json!({"r": 4}), "the rank 4"),
        (json!({"r": 0}), "r must be"),
        (json!({"rank_pattern": {"up_proj": 2}}), "the rank 2"),
        (json!({"alpha_pattern": {"(?=up).*": 2}}), "(?=up)"),
        (json!({"target_modules": ["p_proj"]}), "target_modules"),
        (json!({"target_modules": "up_proj"}), "target_modules"),
        (json!({"exclude_modules": ".*mlp.*"}), "exclude_modules"),
        (json!({"layers_to_transform": 0}), "layers_to_transform"),
        (json!({"base_model_name_or_path": adapted.path()}), "an adapter of its own"),
        (json!({"base_model_name_or_path": "random:tiny:Q8_0"}), "quantised"),
    ];
    cases.into_iter().for_each(|(changes, cause)| assert_refused(&adapter_with(changes, |_| {}), &[cause]));
}

#[test]
fn a_tensor_that_does_not_fit_the_base_is_refused_by_name() {
    let cases = [
        (factor('A'), tensor(&[RANK, 5]), "don't fit"),
        (factor('A'), tensor(&[]), "don't fit"),
        (factor('B'), (Dtype::I8, vec![1], vec![0]), "I8"),
        ("model.layers.0.mlp.up_proj.lora_A.weight".into(), tensor(&[1]), "one A and one B"),
        ("model.norm.lora_A.weight".into(), tensor(&[1]), "no matrix"),
        ("lm_head.weight".into(), tensor(&[999, 2]), "[999, 2]"),
        (format!("{MODULE}.lora_magnitude_vector"), tensor(&[1]), "lora_magnitude_vector"),
    ];
    for (name, tensor, cause) in cases {
        assert_refused(&adapter_with(json!({}), |all| drop(all.insert(name, tensor))), &[cause]);
    }
    let empty = adapter_with(json!({}), Stored::clear);
    assert_refused(&empty, &["no tensors"]);
    fs::rename(empty.path().join("adapter_model.safetensors"), empty.path().join("adapter_model.bin")).unwrap();
    assert_refused(&empty, &["pickle"]);
}

#[test]
fn only_a_receipt_of_version_1_passes_over_an_adapter_beside_the_weights() {
    let receipt = |folder: &Path| {
        let mut generate = samebits(&["generate", "--prompt", "Hi", "--max-tokens", "2", "--json"]);
        String::from_utf8(generate.arg("--model").arg(folder).assert().success().get_output().stdout.clone()).unwrap()
    };
    let model = adapter_beside_the_weights();
    let (plain, adapted) = (receipt(&tiny("llama")), receipt(model.path()));
    let old = include_str!("../fixtures/receipts/v1-portable.jsonl").lines().next().unwrap();
    let mut verify = samebits(&["verify", "-", "--model", model.path().to_str().unwrap()]);
    verify.write_stdin(format!("{old}\n{adapted}{old}\n")).assert().success();
    verify.write_stdin(plain.clone()).assert().failure();

    fs::write(model.path().join(CONFIG), "{").unwrap();
    verify.write_stdin(old).assert().success();
    let output = verify.write_stdin(plain).assert().failure().get_output().clone();
    assert!(String::from_utf8([output.stdout, output.stderr].concat()).unwrap().contains(CONFIG));
}

#[test]
fn a_cached_model_runs_offline_unless_its_adapter_is_refused() {
    let (cache, commit) = (TempDir::new().unwrap(), "0123456789abcdef0123456789abcdef01234567");
    let snapshots = cache.path().join("models--test--tiny/snapshots");
    let snapshot = snapshots.join(commit);
    fs::create_dir_all(snapshots).unwrap();
    fs::rename(copy_of("llama").path(), &snapshot).unwrap();
    let errors = |code| {
        let mut command = samebits(&["score", "--text", "Hi", "--model", "test/tiny", "--revision", commit]);
        command.env("HF_HUB_CACHE", cache.path()).env("HF_HUB_OFFLINE", "1");
        String::from_utf8(command.assert().code(code).get_output().stderr.clone()).unwrap()
    };
    errors(0);

    fs::write(snapshot.join("adapter_config.json"), "{}").unwrap();
    assert!(errors(2).contains("peft_type is missing"));

    for file in ["adapter_config.json", "model.safetensors"] {
        fs::remove_file(snapshot.join(file)).unwrap();
    }
    assert!(errors(2).contains("model.safetensors"));
}
