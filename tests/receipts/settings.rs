//! The request, then generation_config.json, then neutral values.

use std::fs;

use samebits::checkpoint::Checkpoint;
use samebits::ops::Sampling;
use samebits::receipt::{Parameters, Settings};
use serde_json::{Value, json};

fn recommending(generation: &Value) -> Checkpoint {
    let folder = tempfile::tempdir().unwrap();
    fs::copy("tests/fixtures/reference/tiny/llama/config.json", folder.path().join("config.json")).unwrap();
    fs::write(folder.path().join("generation_config.json"), generation.to_string()).unwrap();
    Checkpoint::open(folder.path().to_str().unwrap()).unwrap()
}

fn resolve(request: Value, generation: &Value) -> Parameters {
    serde_json::from_value::<Settings>(request).unwrap().resolve(&recommending(generation)).unwrap()
}

#[test]
fn the_request_comes_before_the_checkpoint_and_that_before_neutral_values() {
    let qwen = json!({"do_sample": true, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "max_new_tokens": 9});
    let parameters = resolve(json!({"top_p": 0.5, "seed": 3}), &qwen);
    assert_eq!(
        parameters.sampling(),
        Sampling { temperature: 0.6, top_k: 20, top_p: 0.5, seed: 3, ..Sampling::default() }
    );
    assert_eq!(parameters.to_string(), "temperature 0.6, top_k 20, top_p 0.5, seed 3, max_tokens 9");
}

#[test]
fn a_checkpoint_is_read_as_transformers_reads_it() {
    let greedy = resolve(json!({}), &json!({"temperature": 0.7, "repetition_penalty": 1.05}));
    assert_eq!(greedy.sampling(), Sampling { repetition_penalty: 1.05, ..Sampling::greedy() });
    assert_eq!(greedy.max_tokens, 2048);
    let top_k = |generation| resolve(json!({"temperature": 1}), &generation).top_k;
    assert_eq!(
        [json!({"do_sample": true}), json!({"do_sample": true, "top_k": null}), json!({})].map(top_k),
        [50, 0, 0]
    );
}

#[test]
fn recommendations_that_cannot_be_followed_are_named() {
    let generation = json!({"num_beams": 4, "typical_p": 1.0, "suppress_tokens": [], "bad_words_ids": [[1]]});
    assert_eq!(Settings::unsupported(&recommending(&generation)), ["bad_words_ids", "num_beams"]);
}

#[test]
fn an_unset_seed_is_random_and_is_written_as_a_string() {
    let [first, second] = [(); 2].map(|()| resolve(json!({"temperature": 1}), &json!({})));
    assert_ne!(first.seed, second.seed);
    assert_eq!(serde_json::to_value(&first).unwrap()["seed"], first.seed.to_string());
}
