//! A model's files. One that loads must also run.

use std::fs;
use std::path::Path;

use samebits::receipt::{Identity, Job, Settings};
use samebits::text::{Chat, Prompt};
use serde_json::{Value, json};

use crate::{Mutator, copy_of, fuzz, load, read_json};

pub fn run(folder: &Path) -> samebits::Result<()> {
    let mut engine = load(folder)?;
    let parameters = Settings { max_tokens: Some(2), ..Settings::default() }.resolve(engine.model().checkpoint())?;
    let job = Job::new(Prompt::Chat(Chat::user("Hé")), parameters, engine.tokenizer())?;
    let completion = engine.complete(job.request())?;
    job.receipt(&Identity::of(&engine)?, &completion).map(drop)
}

/// Mutates one JSON file of a model, after giving it the keys of `more`.
fn fuzz_file(name: &'static str, cases: usize, model: &str, file: &str, more: Value) {
    let model = copy_of(model);
    let path = model.path().join(file);
    let mut json = read_json(&path);
    json.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    let check = move |input: &[u8]| {
        fs::write(&path, input).unwrap();
        run(model.path()).is_ok()
    };
    fuzz(name, cases, |mutator| mutator.mutate(&json), check);
}

#[test]
fn any_config_is_run_or_refused() {
    let models = ["llama3", "mistral", "ministral", "qwen2", "yarn", "qwen3_moe", "gpt2"].map(copy_of);
    let configs: Vec<(u8, Value)> =
        (b'0'..).zip(&models).map(|(i, m)| (i, read_json(&m.path().join("config.json")))).collect();
    // An input is the digit of its model, and then the file.
    let make = |mutator: &mut Mutator| {
        let (digit, config) = mutator.pick(&configs);
        [vec![*digit], mutator.mutate(config)].concat()
    };
    fuzz("config", 300, make, move |input| {
        let folder = models[usize::from(input[0] - b'0')].path();
        fs::write(folder.join("config.json"), &input[1..]).unwrap();
        run(folder).is_ok()
    });
}

#[test]
fn any_generation_config_is_run_or_refused() {
    let more = json!({
        "do_sample": true, "temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.1,
        "eos_token_id": [256, 258], "stop_strings": ["a"],
    });
    fuzz_file("generation-config", 100, "llama", "generation_config.json", more);
}

#[test]
fn any_tokenizer_is_run_or_refused() {
    fuzz_file("tokenizer", 200, "llama", "tokenizer.json", json!({}));
}

#[test]
fn a_huge_token_id_is_refused_before_a_table_is_made_for_it() {
    let model = copy_of("llama");
    let path = model.path().join("tokenizer.json");
    let mut tokenizer = read_json(&path);
    tokenizer["model"]["vocab"]["a"] = (1_u32 << 31).into();
    fs::write(path, tokenizer.to_string()).unwrap();
    assert!(run(model.path()).unwrap_err().to_string().ends_with("not 2147483648"));
}

#[test]
fn any_index_of_shards_is_run_or_refused() {
    fuzz_file("index", 100, "llama3", "model.safetensors.index.json", json!({}));
}

#[test]
fn any_safetensors_header_is_run_or_refused() {
    let model = copy_of("llama");
    let path = model.path().join("model.safetensors");
    let file = fs::read(&path).unwrap();
    let (length, rest) = file.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    let (header, data): (Value, _) = (serde_json::from_slice(header).unwrap(), data.to_vec());
    let make = |mutator: &mut Mutator| {
        let header = mutator.mutate(&header);
        let mut length = (header.len() as u64).to_le_bytes().to_vec();
        if *mutator.pick(&[true, false, false, false, false, false]) {
            mutator.change_bytes(&mut length);
        }
        [length, header].concat()
    };
    fuzz("safetensors", 300, make, move |input| {
        fs::write(&path, [input, &data].concat()).unwrap();
        run(model.path()).is_ok()
    });
}
