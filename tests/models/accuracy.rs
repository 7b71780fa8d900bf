//! Log-probabilities against those of transformers in f32, and the digests that are pinned because they pass.

use std::path::Path;

use samebits::model::Model;
use samebits::{Device, DeviceOptions, Isa, Numerics, Operand, Target};

use crate::support::{TINY, digest, load_on, read_json, score, tiny, token_ids};

/// The start of `samebits score`'s digest of each model's expected.json. A change here is a new profile version.
const GOLDEN: [(&str, Numerics, &str); 23] = [
    ("llama", Numerics::Portable, "3a89cdf3fd9db017"),
    ("llama", Numerics::Hopper, "a36f3a6896c36386"),
    ("llama", Numerics::Ampere, "0204085a010d0364"),
    ("llama3", Numerics::Portable, "f80445b5c45660b6"),
    ("llama3", Numerics::Hopper, "f00428747e4c4457"),
    ("llama3", Numerics::Ampere, "a14fc69e4def5f05"),
    ("mistral", Numerics::Portable, "6f6621a01936eef6"),
    ("mistral", Numerics::Hopper, "0c3d5e3006b1e92e"),
    ("mistral", Numerics::Ampere, "5b12703bc1ae048b"),
    ("ministral", Numerics::Portable, "8da112a690899125"),
    ("ministral", Numerics::Hopper, "2f4d2b707b749dfa"),
    ("ministral", Numerics::Ampere, "946cbbff309c5d59"),
    ("qwen2", Numerics::Portable, "b8a90360ada04a74"),
    ("yarn", Numerics::Portable, "52217ae8294f6b09"),
    ("yarn", Numerics::Hopper, "4ff4edf53ecb0e62"),
    ("yarn", Numerics::Ampere, "e8acb04dc89c5580"),
    ("qwen3", Numerics::Portable, "dd7b18c32758f993"),
    ("qwen3", Numerics::Hopper, "9aa0b55fb50706e7"),
    ("qwen3", Numerics::Ampere, "3a9cd9a7cfe1196a"),
    ("qwen3_moe", Numerics::Portable, "538e8ea07a4f7a8d"),
    ("qwen3_moe", Numerics::Hopper, "8ea2c05b70578af1"),
    ("qwen3_moe", Numerics::Ampere, "c1cfd8a0f293288c"),
    ("gpt2", Numerics::Portable, "402393a5136ac7cf"),
];

pub fn cpu(isa: Isa, numerics: Numerics) -> Device {
    Device::open(DeviceOptions { target: Target::Cpu, isa: Some(isa), threads: None, numerics }).unwrap()
}

/// The mean error of a model's log-probabilities, the most that it may be, and the start of the run's digest.
pub fn error_and_bar(model: &mut Model, expected: &Path) -> (f64, f64, String) {
    let (reference, ids) = (read_json(expected), token_ids(expected));
    let logprobs: Vec<f64> = serde_json::from_value(reference["logprobs"].clone()).unwrap();
    let outcomes = score(model, &ids, 512);
    assert_eq!(outcomes.len(), logprobs.len());
    let errors = outcomes.iter().zip(&logprobs).map(|(outcome, exact)| (f64::from(outcome.logprob) - exact).abs());
    let error = errors.sum::<f64>() / logprobs.len() as f64;
    let bar = match model.operand() {
        Operand::Bf16 => 0.8 * reference["transformers_bf16_mean_abs_error"].as_f64().unwrap(),
        Operand::F32 => 0.0005,
        // Eight bits keep about as much of the largest value in a group as a bf16 does, and less of the others.
        Operand::Int8 => 0.1,
    };
    (error, bar, format!("{:.16}", digest(&ids, &outcomes)))
}

/// Checks the accuracy bar, and returns the start of the run's digest.
pub fn accurate_digest(mut model: Model, expected: &Path) -> String {
    let (error, bar, digest) = error_and_bar(&mut model, expected);
    println!("{}, {}: mean error {error:.6}, bar {bar:.6}", model.checkpoint().name(), model.device().numerics());
    assert!(error <= bar, "{}: the mean error {error} is above {bar}", expected.display());
    digest
}

fn assert_golden(profile: Numerics) {
    for (name, numerics, golden) in GOLDEN.into_iter().filter(|&(_, numerics, _)| numerics == profile) {
        // The scalar reference takes most of the time, and differs from `hopper`'s only in three numbers.
        let spared = |&isa: &Isa| isa == Isa::Scalar && numerics == Numerics::Ampere && name != "llama";
        for isa in Isa::available().into_iter().filter(|isa| !spared(isa)) {
            let model = load_on(&tiny(name), cpu(isa, numerics)).unwrap();
            assert_eq!(accurate_digest(model, &tiny(name).join("expected.json")), golden, "{name} on {isa}");
        }
    }
}

#[test]
fn every_family_is_accurate_and_has_its_portable_digest_on_every_instruction_set() {
    assert!(TINY.iter().all(|name| GOLDEN.iter().any(|(pinned, ..)| pinned == name)));
    assert_golden(Numerics::Portable);
}

#[test]
fn every_bf16_family_is_accurate_and_has_its_hopper_digest_on_every_instruction_set() {
    assert_golden(Numerics::Hopper);
}

#[test]
fn every_bf16_family_is_accurate_and_has_its_ampere_digest_on_every_vector_instruction_set() {
    assert_golden(Numerics::Ampere);
}

#[test]
fn every_family_is_accurate_in_int8_and_has_one_digest_on_every_instruction_set() {
    // One each of bf16, f16 and f32 weights, and a mixture.
    let pinned = [
        ("llama", "49bbe4f6da60da04"),
        ("qwen2", "093aa00f97efe707"),
        ("gpt2", "266aa1de0c44f00f"),
        ("qwen3_moe", "86ea2a75ca2aac6f"),
    ];
    for name in TINY {
        let golden = pinned.iter().find(|(pinned, _)| *pinned == name).map(|(_, golden)| golden.to_string());
        let isas = Isa::available().into_iter().filter(|&isa| isa != Isa::Scalar || golden.is_some());
        let on = |isa| {
            accurate_digest(load_on(&tiny(name), cpu(isa, Numerics::Int8)).unwrap(), &tiny(name).join("expected.json"))
        };
        let digests: Vec<String> = isas.map(on).collect();
        let expected = golden.as_ref().unwrap_or(&digests[0]);
        assert!(digests.iter().all(|digest| digest == expected), "{name}: {digests:?}");
    }
}

#[cfg(feature = "hub")]
fn assert_real_model(id: &str, revision: &str, expected: &str, golden: &str) {
    use samebits::checkpoint::{Checkpoint, OpenOptions};

    let options = OpenOptions { revision: Some(revision.into()), on_download: None };
    let checkpoint = Checkpoint::open_with(id, &options).unwrap();
    for isa in Isa::available().into_iter().filter(|&isa| isa != Isa::Scalar) {
        let model = Model::load(&checkpoint, cpu(isa, Numerics::Portable)).unwrap();
        assert_eq!(accurate_digest(model, &crate::support::reference(expected)), golden, "{isa}");
    }
}

#[cfg(feature = "hub")]
#[test]
#[ignore = "downloads a model"]
fn smollm2_is_accurate_and_has_its_digest_on_every_vector_instruction_set() {
    let revision = "12fd25f77366fa6b3b4b768ec3050bf629380bac";
    assert_real_model(samebits::checkpoint::DEFAULT_MODEL, revision, "SmolLM2-135M-Instruct.json", "33e428d8704fe774");
}

#[cfg(feature = "hub")]
#[test]
#[ignore = "downloads a model"]
fn gpt2_is_accurate_and_has_its_digest_on_every_vector_instruction_set() {
    assert_real_model(
        "openai-community/gpt2",
        "607a30d783dfa663caf39e06633721c8d4cfcd7e",
        "gpt2.json",
        "31e0e94d1c5b2b3b",
    );
}

#[cfg(feature = "hub")]
#[test]
#[ignore = "downloads a model"]
fn granite_is_accurate_and_has_its_digest_on_every_vector_instruction_set() {
    let revision = "bd8a1497065c0d6ba1ef19af6b0d2b14bacf71c2";
    assert_real_model("ibm-granite/granite-4.0-350m", revision, "granite-4.0-350m.json", "2885940ecffb5458");
}
