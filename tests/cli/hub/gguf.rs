//! `OWNER/REPO:TAG`.

use std::fs;

use serde_json::{Value, json};

use super::stand_in::{COMMIT, Fault, Hub};
use crate::gguf::file::Gguf;
use crate::{assert_refused, json_lines, run};

/// A hub with a repository in the manner of those who publish GGUFs.
fn hub() -> Hub {
    let (hub, model) = (Hub::start(), Gguf::llama(&["BF16"]));
    let mut foreign = Gguf::llama(&["Q4_K"]);
    foreign.tensors.get_mut("blk.0.ffn_up.weight").unwrap().type_id = 16;
    let single = [
        ("README.md", Vec::new()),
        ("mmproj-Tiny-F16.gguf", Vec::new()),
        ("../outside-Q3_K.gguf", Vec::new()),
        ("Tiny-Q4_K_M.gguf", Gguf::llama(&["Q4_K", "Q6_K"]).bytes()),
        ("Tiny-UD-Q4_K_M.gguf", Gguf::llama(&["Q4_K"]).bytes()),
        ("Tiny-IQ2_XXS.gguf", foreign.bytes()),
        ("Tiny-Q2_K.gguf", model.clone().with(json!({"tokenizer.ggml.model": "rwkv"})).bytes()),
        ("tiny.f16.gguf", Gguf::llama(&["F16"]).bytes()),
    ];
    hub.publish_ggufs(
        single.map(|(name, bytes)| (name.into(), bytes)).into_iter().chain(model.split("BF16/Tiny-BF16", 2)),
    );
    hub
}

fn receipt(hub: &Hub, tag: &str) -> Value {
    json_lines(&run(&mut hub.generate(&format!("--model test/ggufs:{tag}")), 0).stdout).remove(0)
}

fn blobs(hub: &Hub) -> usize {
    fs::read_dir(hub.cache.path().join("hub/models--test--ggufs/blobs")).map_or(0, Iterator::count)
}

#[test]
fn a_tag_downloads_only_its_parts_and_then_needs_no_hub() {
    let hub = hub();
    let made = receipt(&hub, "bf16");
    assert_eq!((&made["model"]["name"], &made["model"]["revision"]), (&json!("test/ggufs:bf16"), &json!(COMMIT)));
    let is_needed = |request: &String| request.contains("/api/") || request.contains("Tiny-BF16-0000");
    assert!(hub.take_requests().iter().all(is_needed));
    assert_eq!(blobs(&hub), 2);

    assert_eq!(receipt(&hub, "bf16"), made);
    run(hub.command("verify - --device cpu").write_stdin(made.to_string()), 0);
    assert_eq!(hub.take_requests(), [""; 0]);

    // As in a cache that another client has filled.
    fs::remove_dir_all(hub.cache.path().join("hub/models--test--ggufs/.samebits")).unwrap();
    run(hub.generate("--model test/ggufs:BF16").env("HF_HUB_OFFLINE", "1"), 0);
    assert_refused(hub.generate("--model test/ggufs:F16").env("HF_HUB_OFFLINE", "1"), "HF_HUB_OFFLINE");
}

#[test]
fn a_tag_is_a_whole_word_of_the_first_file_that_has_it_or_a_files_name() {
    let hub = hub();
    let weights = |tag| receipt(&hub, tag)["model"]["weights"].clone();
    // A cached file that also has the word doesn't take the place of the first.
    let dynamic = weights("UD-Q4_K_M");
    assert_ne!(weights("q4_k_m"), dynamic);
    assert_eq!(weights("Q4_K_M"), weights("Tiny-Q4_K_M.gguf"));
    assert_eq!(weights("F16"), weights("tiny.f16.gguf"));
}

#[test]
fn a_missing_or_unknown_tag_lists_the_choices() {
    for model in ["test/ggufs", "test/ggufs:", "test/ggufs:Q4_K", "test/ggufs:Q3_K"] {
        let hub = hub();
        let choices = "BF16, IQ2_XXS, Q2_K, Q4_K_M, Tiny-UD-Q4_K_M.gguf, f16\n";
        assert_refused(&mut hub.generate(&format!("--model {model}")), choices);
        assert_eq!(blobs(&hub), 0);
    }
}

#[test]
fn an_unsupported_file_is_refused_before_its_download_and_a_damaged_one_is_not_kept() {
    let hub = hub();
    assert_refused(&mut hub.generate("--model test/ggufs:IQ2_XXS"), "of the type IQ2_XXS");
    assert_refused(&mut hub.generate("--model test/ggufs:Q2_K"), "rwkv");
    assert_refused(&mut hub.generate("--model test/ggufs:Q4_K_M --numerics hopper"), "only in int8");
    hub.set_fault(Some(("tiny.f16.gguf", Fault::WrongByte)));
    assert_refused(&mut hub.generate("--model test/ggufs:F16"), "hash");
    assert_eq!(blobs(&hub), 0);
}
