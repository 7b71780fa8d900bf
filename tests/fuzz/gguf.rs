//! A GGUF's header. A file that loads must also run.

#[allow(dead_code, reason = "the command's tests use the rest")]
#[path = "../cli/gguf/file.rs"]
mod file;

use std::fs;

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use self::file::Gguf;
use crate::checkpoints::run;
use crate::{Mutator, fuzz};

/// A model with most of the keys that are read, for each kind of vocabulary.
fn models() -> [Gguf; 2] {
    let model = Gguf::llama(&["Q4_K", "Q8_0", "F16"]).with(json!({
        "general.alignment": 32, "general.sampling.temp": 0.5, "split.count": 0, "llama.rope.dimension_count": 64,
        "llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 2.0, "llama.expert_count": 0,
        "llama.rope.scaling.original_context_length": 128, "llama.attention.key_length": 64,
        "llama.nextn_predict_layers": 0, "tokenizer.ggml.bos_token_id": 1, "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "H", "Ã", "©", "Ã©", "<0x48>"],
        "tokenizer.ggml.token_type": [2, 3, 3, 1, 1, 1, 1, 6], "tokenizer.ggml.scores": vec![0.5; 8],
    }));
    let bpe =
        json!({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "llama-bpe", "tokenizer.ggml.merges": ["Ã ©"]});
    [model.clone().with(bpe), model]
}

fn fuzz_header(name: &'static str, cases: usize, mut make: impl FnMut(&mut Mutator, Gguf) -> Vec<u8>) {
    let (models, file) = (models(), NamedTempFile::new().unwrap());
    let data = models[0].bytes().split_off(models[0].header().len());
    let make = |mutator: &mut Mutator| {
        let model = mutator.pick(&models).clone();
        make(mutator, model)
    };
    fuzz(name, cases, make, move |header| {
        fs::write(&file, [header, &data].concat()).unwrap();
        run(file.path()).is_ok()
    });
}

#[test]
fn any_bytes_in_a_ggufs_header_are_run_or_refused() {
    fuzz_header("gguf-bytes", 600, |mutator, model| {
        let (original, mut header) = (model.header(), model.header());
        mutator.change_bytes(&mut header);
        // A change of length spoils all that follows it, so most inputs have one byte changed in its place.
        if *mutator.pick(&[true, true, true, false]) {
            header = original;
            let at = *mutator.pick(&(0..header.len()).collect::<Vec<_>>());
            header[at] = *mutator.pick(&[0, 1, 2, 8, 9, 12, 30, 0x7f, 0x80, 0xff, header[at] ^ 1]);
        }
        header
    });
}

#[test]
fn any_metadata_of_a_gguf_is_run_or_refused() {
    let architectures = [
        "llama",
        "llama",
        "llama",
        "llama",
        "llama",
        "mistral3",
        "smollm3",
        "granite",
        "qwen2",
        "qwen3",
        "qwen3moe",
        "qwen3next",
        "qwen35",
        "qwen35moe",
        "gemma3",
        "gemma4",
        "gpt-oss",
        "phi3",
        "olmo2",
        "gpt2",
    ];
    fuzz_header("gguf-metadata", 300, |mutator, model| {
        let architecture = mutator.pick(&architectures);
        let renamed = model.metadata.to_string().replace("\"llama.", &format!("\"{architecture}."));
        let mut metadata: Value = serde_json::from_str(&renamed).unwrap();
        metadata["general.architecture"] = (*architecture).into();
        let mutated = serde_json::from_slice(&mutator.mutate(&metadata)).ok().filter(Value::is_object);
        Gguf { metadata: mutated.unwrap_or(metadata), ..model }.header()
    });
}
