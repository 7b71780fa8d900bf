//! Each type of tensor.

use std::collections::BTreeMap;
use std::fs;

use samebits::Isa;
use samebits::ops::{BlockType, Elements};
use tempfile::TempDir;

use super::file::{Gguf, TYPES, seeded_bytes};
use super::save;
use crate::{assert_refused, json_lines, run, samebits};

/// tests/gguf/test_weights.py holds PyPI's `gguf` to the same digests.
#[test]
fn any_bytes_decode_to_the_weights_that_the_gguf_package_gives() {
    let digest = |kind: BlockType| {
        let mut weights = vec![0.0; 1024 * kind.weights()];
        Elements::Blocks(kind, &seeded_bytes(kind.name(), 1024 * kind.bytes())).widen(0, &mut weights);
        // The sign of a zero and the bits of a NaN never matter.
        weights.iter_mut().for_each(|weight| *weight = if weight.is_nan() { f32::MAX } else { *weight + 0.0 });
        (kind.name(), blake3::hash(bytemuck::cast_slice(&weights)).to_hex()[..16].to_owned())
    };
    let expected = fs::read_to_string("tests/fixtures/gguf-weights.json").unwrap();
    assert_eq!(BTreeMap::from(BlockType::ALL.map(digest)), serde_json::from_str(&expected).unwrap());
}

#[test]
fn a_random_model_takes_a_tag_and_keeps_its_logits_in_range() {
    for tag in BlockType::ALL.map(BlockType::name).into_iter().chain(["q4_k_m"]) {
        let score = format!("score --json --text Hello --device cpu --model random:tiny-256:{tag}");
        let logprobs = json_lines(&run(&mut samebits(&score), 0).stdout).remove(0)["logprobs"].take();
        let logprobs: Vec<f64> = serde_json::from_value(logprobs).unwrap();
        assert!(logprobs.iter().all(|&logprob| (-12.0..-1.0).contains(&logprob)), "{tag}: {logprobs:?}");
        assert!(logprobs.iter().any(|logprob| (logprob - logprobs[0]).abs() > 0.1), "{tag}: {logprobs:?}");
    }
    assert_refused(&mut samebits("score --text Hi --model random:tiny:Q9"), "these exist: Q4_K_M, Q8_0");
}

#[test]
fn each_type_and_a_mix_of_all_have_one_digest_on_every_instruction_set_and_thread_count() {
    let (folder, names) = (TempDir::new().unwrap(), TYPES.map(|known| known.0));
    let ids = save(&folder, "ids.json", format!("{:?}", (0..70).map(|id| id * 3).collect::<Vec<_>>()).as_bytes());
    let mut digests = Vec::new();
    for types in names.chunks(1).chain([&names[..]]) {
        let model = save(&folder, "m.gguf", &Gguf::llama(types).bytes());
        let digest = |isa: Isa, flags: &str| {
            let score = format!("score --json --token-ids {ids} --model {model} --device cpu --isa {isa} {flags}");
            json_lines(&run(&mut samebits(&score), 0).stdout)[0]["digest"].as_str().unwrap()[..16].to_owned()
        };
        let expected = digest(Isa::Scalar, "--threads 1");
        for isa in Isa::available().into_iter().filter(|&isa| isa != Isa::Scalar) {
            for flags in ["--threads 1", "--threads 3 --chunk 5"] {
                assert_eq!(digest(isa, flags), expected, "{types:?} on {isa} with {flags}");
            }
        }
        assert!(!digests.contains(&expected), "{types:?}");
        digests.push(expected);
    }
}
