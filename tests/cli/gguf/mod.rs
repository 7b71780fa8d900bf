//! GGUF files on disk. `tests/gguf` compares with llama.cpp's converter and its vocabularies.

pub mod file;
mod types;

use std::fs;

use samebits::checkpoint::Checkpoint;
use samebits::text::{Chat, Prompt, TextStream, Tokenizer};
use serde_json::{Value, json};
use tempfile::TempDir;

use self::file::{Gguf, Tensor};
use crate::{assert_refused, json_lines, run, samebits, text};

/// Writes a file, and returns its path.
fn save(folder: &TempDir, name: &str, bytes: &[u8]) -> String {
    let path = folder.path().join(name);
    fs::write(&path, bytes).unwrap();
    path.display().to_string()
}

fn generate(path: &str) -> assert_cmd::Command {
    samebits(&format!("generate --prompt Hi --max-tokens 4 --json --device cpu --model {path}"))
}

fn receipt(path: &str) -> Value {
    json_lines(&run(&mut generate(path), 0).stdout).remove(0)
}

#[test]
fn a_quantised_file_runs_in_int8_alone_and_its_receipts_verify_only_with_it() {
    let (folder, model) = (TempDir::new().unwrap(), Gguf::llama(&["Q6_K", "Q4_K", "Q5_0"]));
    // Ollama's files have no extension.
    let path = save(&folder, "sha256-1234", &model.bytes());
    let made = receipt(&path);
    assert_eq!(made["numerics"]["profile"], "int8");
    assert_refused(generate(&path).arg("--numerics=portable"), "runs only in int8");

    let receipts = save(&folder, "receipts.jsonl", made.to_string().as_bytes());
    run(&mut samebits(&format!("verify {receipts} --device cpu")), 0);
    let mut other_weight = model.clone();
    other_weight.tensors.get_mut("blk.1.ffn_down.weight").unwrap().data[20] ^= 1;
    for (field, other) in [
        ("weights", other_weight),
        ("config", model.clone().with(json!({"llama.rope.freq_base": 2e4}))),
        ("tokenizer", model.clone().with(json!({"tokenizer.ggml.add_space_prefix": false}))),
        ("template", model.with(json!({"tokenizer.chat_template": "{{ messages[0].content }}"}))),
    ] {
        let other = save(&folder, "other.gguf", &other.bytes());
        assert_ne!(receipt(&other)["model"][field], made["model"][field]);
        let output = samebits(&format!("verify {receipts} --device cpu --model {other}")).assert().failure();
        let output = output.get_output();
        assert!([&output.stdout, &output.stderr].iter().any(|printed| text(printed).contains(field)), "{field}");
    }
}

#[test]
fn a_split_model_is_the_same_model_from_any_of_its_parts() {
    let (folder, model) = (TempDir::new().unwrap(), Gguf::llama(&["BF16"]));
    let mut whole = receipt(&save(&folder, "whole.gguf", &model.bytes()));
    let paths: Vec<_> = model.split("m", 3).iter().map(|(name, bytes)| save(&folder, name, bytes)).collect();
    for path in &paths[..2] {
        whole["model"]["name"] = path.as_str().into();
        assert_eq!(receipt(path), whole);
    }
    let renamed = save(&folder, "renamed.gguf", &fs::read(&paths[0]).unwrap());
    assert_refused(&mut generate(&renamed), "is part 1 of 3");
    fs::remove_file(&paths[2]).unwrap();
    assert_refused(&mut generate(&paths[0]), "\"m-00003-of-00003.gguf\" is missing");
    assert_refused(&mut generate(folder.path().to_str().unwrap()), "m-00001-of-00003.gguf, renamed.gguf, whole.gguf");
}

#[test]
fn a_small_f32_matrix_does_not_widen_a_bf16_model() {
    let folder = TempDir::new().unwrap();
    let runs_in_hopper = |model: &Gguf| {
        let path = save(&folder, "m.gguf", &model.bytes());
        (generate(&path).arg("--numerics=hopper").ok().is_ok(), receipt(&path)["digest"].clone())
    };
    let mut model = Gguf::llama(&["BF16"]);
    let (_, narrow) = runs_in_hopper(&model);
    let widened = model.tensors.get_mut("blk.0.attn_k.weight").unwrap();
    (widened.type_id, widened.data) = (0, widened.data.chunks(2).flat_map(|bf16| [0, 0, bf16[0], bf16[1]]).collect());
    assert_eq!(runs_in_hopper(&model), (true, narrow));
    // One number that needs f32 keeps its matrix so.
    model.tensors.get_mut("blk.0.attn_k.weight").unwrap().data[0] = 1;
    assert!(!runs_in_hopper(&model).0);
}

#[test]
fn what_is_damaged_or_unsupported_is_refused_by_name_on_opening() {
    let (folder, model) = (TempDir::new().unwrap(), Gguf::llama(&["Q8_0"]));
    let whole = model.bytes();
    let with = |changes| model.clone().with(changes).bytes();
    let with_tensor = |name: &str, tensor: Option<Tensor>| {
        let mut model = model.clone();
        model.tensors.remove(name);
        model.tensors.extend(tensor.map(|tensor| (name.into(), tensor)));
        model.bytes()
    };
    let (up, matrix) = ("blk.1.ffn_up.weight", Tensor::seeded("", "Q8_0", &[256, 256]));
    let patched = |at: usize, bytes: &[u8]| [&whole[..at], bytes, &whole[at + bytes.len()..]].concat();
    for (bytes, cause) in [
        (Vec::new(), "ends inside its header"),
        (whole[..2000].into(), "ends inside its header"),
        (whole[..whole.len() - 100].into(), "is truncated: it has"),
        (b"version https://git-lfs.github.com/spec/v1".into(), "Git LFS pointer"),
        (patched(0, b"GGML"), "is not a GGUF"),
        (patched(4, &[1]), "version 1"),
        (patched(4, &[0, 0, 0, 3]), "big-endian"),
        (patched(8, &[255; 8]), "tensors, and the most is"),
        (patched(24, &[255; 8]), "ends inside its header"),
        (with(json!({"general.architecture": "mamba"})), "\"mamba\" is not supported"),
        (with(json!({"general.type": "adapter"})), "adapter"),
        (with(json!({"general.alignment": 0})), "general.alignment"),
        (with(json!({"llama.block_count": null})), "llama.block_count is missing"),
        (with(json!({"llama.block_count": 1})), "\"blk.1.attn_k.weight\" is unexpected"),
        (with(json!({"llama.attention.causal": false})), "llama.attention.causal"),
        (with(json!({"llama.rope.scaling.type": "ntk"})), "\"ntk\" is not supported"),
        (with(json!({"llama.feed_forward_length": 512})), "implies [512, 256]"),
        (with_tensor(up, None), "\"blk.1.ffn_up.weight\" is missing"),
        (
            with_tensor(up, Some(Tensor { type_id: 16, ..matrix.clone() })),
            "of the type IQ2_XXS, which is not supported",
        ),
        (with_tensor(up, Some(Tensor { type_id: 999, ..matrix.clone() })), "of the type 999"),
        (with_tensor(up, Some(Tensor { shape: vec![4096, 16], ..matrix.clone() })), "can't have the shape"),
        (with_tensor(up, Some(Tensor { shape: vec![512, 256], ..matrix })), "overlaps another"),
    ] {
        let error = Checkpoint::open(&save(&folder, "m.gguf", &bytes)).err().expect(cause).to_string();
        assert!(error.contains(cause) && error.lines().count() == 1, "{cause}: {error}");
    }
    for (changes, cause) in [
        (json!({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "novel"}), "pre = \"novel\" is not supported"),
        (json!({"tokenizer.ggml.model": "bert"}), "model = \"bert\" is not supported"),
        (json!({"tokenizer.ggml.scores": [1.5]}), "tokenizer.ggml.scores"),
    ] {
        assert_refused(&mut generate(&save(&folder, "m.gguf", &with(changes))), cause);
    }
    assert_refused(&mut generate("absent.gguf"), "there is no file");
}

#[test]
fn text_templates_end_tokens_and_settings_come_from_the_metadata() {
    const SPACE: u32 = 261;
    const HI: u32 = 264;
    const SPACE_HI: u32 = 265;
    let folder = TempDir::new().unwrap();
    // The files beside a GGUF are another model's.
    save(&folder, "chat_template.jinja", b"other");
    save(&folder, "adapter_config.json", b"{}");
    let model = |changes| save(&folder, "m.gguf", &Gguf::llama(&["BF16"]).with(changes).bytes());
    let load = |changes| Tokenizer::load(&Checkpoint::open(&model(changes)).unwrap()).unwrap();

    let tokenizer = load(json!({}));
    let ids = tokenizer.encode("HiHi<tool>é<|im_end|>").unwrap();
    assert_eq!(ids, [1, SPACE_HI, HI, 260, SPACE, 3 + 0xc3, 3 + 0xa9, 259]);
    assert_eq!(tokenizer.offsets("HiHi<tool>é<|im_end|>").unwrap(), [0, 0, 2, 4, 10, 10, 10, 11]);
    assert_eq!(tokenizer.decode(&ids), " HiHi<tool> é");
    assert_eq!(TextStream::new(&tokenizer, &[]).unwrap().starting_message().push(SPACE_HI), "Hi");
    assert_eq!(tokenizer.end_tokens(), [2, 259]);
    assert_eq!(tokenizer.encode("<s>Hi").unwrap(), [1, SPACE_HI]);

    // A conversation gets one start token, whether or not its template writes one.
    let chat = |tokenizer: Tokenizer| tokenizer.encode_prompt(&Prompt::Chat(Chat::user("Hi"))).unwrap();
    assert_eq!(chat(tokenizer), [1, SPACE_HI, 2]);
    assert_eq!(chat(load(json!({"tokenizer.chat_template": "{{ bos_token }}Hi"}))), [1, SPACE_HI]);
    assert_eq!(
        chat(load(json!({"tokenizer.ggml.add_bos_token": false, "tokenizer.ggml.add_space_prefix": false}))),
        [HI, 2]
    );
    assert_eq!(load(json!({"general.name": "Phi 3"})).encode("<tool> Hi").unwrap(), [1, 260, SPACE, SPACE_HI]);
    assert_eq!(load(json!({"general.name": "Phi3"})).encode("<tool> Hi").unwrap(), [1, 260, SPACE_HI]);

    let sampled = receipt(&model(json!({"general.sampling.temp": 0.6, "general.sampling.top_p": 0.95})));
    let settings = ["temperature", "top_p", "top_k"].map(|name| sampled["sampling"][name].as_f64().unwrap());
    assert_eq!(settings, [0.6, 0.95, 0.0]);
    assert_eq!(receipt(&model(json!({})))["sampling"]["temperature"], 0.0);
}
