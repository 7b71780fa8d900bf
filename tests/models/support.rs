//! Fixtures, and the plainest way to run a model.

use std::fs;
use std::path::{Path, PathBuf};

use samebits::Device;
use samebits::checkpoint::Checkpoint;
use samebits::model::{Model, Step};
use samebits::numerics::digest::Digest;
use samebits::ops::{Outcome, PAGE, Pick, Readout, Sequence};
use serde_json::Value;
use tempfile::TempDir;

pub const TINY: [&str; 9] = ["llama", "llama3", "mistral", "ministral", "qwen2", "yarn", "qwen3", "qwen3_moe", "gpt2"];

pub fn reference(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/reference").join(name)
}

pub fn tiny(name: &str) -> PathBuf {
    reference("tiny").join(name)
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// A copy of a tiny model, to be changed.
pub fn copy_of(name: &str) -> TempDir {
    let copy = TempDir::new().unwrap();
    for entry in fs::read_dir(tiny(name)).unwrap().map(Result::unwrap) {
        fs::write(copy.path().join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
    copy
}

/// Sets the keys of `changes` in one of a model's JSON files.
pub fn patch(model: &TempDir, file: &str, changes: Value) {
    let path = model.path().join(file);
    let mut json = read_json(&path);
    json.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    fs::write(path, json.to_string()).unwrap();
}

pub fn open(folder: &Path) -> samebits::Result<Checkpoint> {
    Checkpoint::open(folder.to_str().unwrap())
}

pub fn load_on(folder: &Path, device: Device) -> samebits::Result<Model> {
    Model::load(&open(folder)?, device)
}

/// The tokens of a reference file.
pub fn token_ids(expected: &Path) -> Vec<u32> {
    serde_json::from_value(read_json(expected)["token_ids"].take()).unwrap()
}

/// One digest of all the logits of these outcomes.
pub fn digest(ids: &[u32], outcomes: &[Outcome]) -> Digest {
    outcomes.iter().fold(Digest::of_prompt(&ids[..1]), |chain, step| chain.chain(step.digest.unwrap(), step.token))
}

pub fn load(folder: &Path) -> samebits::Result<Model> {
    load_on(folder, Device::cpu()?)
}

/// The outcome of each token after the first, computed `chunk` rows at a time.
pub fn score(model: &mut Model, ids: &[u32], chunk: usize) -> Vec<Outcome> {
    let pages: Vec<u32> = (0..ids.len().div_ceil(PAGE) as u32).collect();
    let mut cache = model.cache(pages.len(), 1).unwrap();
    let mut outcomes = Vec::new();
    for tokens in ids[..ids.len() - 1].chunks(chunk) {
        let (start, rows) = (outcomes.len(), tokens.len());
        let readout = |&next| Readout { pick: Pick::Given(next), top_logprobs: 0, digest: true };
        let step = Step {
            tokens,
            sequences: vec![Sequence { start, rows, pages: pages.clone() }],
            outputs: &(0..rows as u32).collect::<Vec<_>>(),
            readouts: &ids[start + 1..][..rows].iter().map(readout).collect::<Vec<_>>(),
        };
        outcomes.extend(model.step_in(step, &mut cache).unwrap().into_iter().map(Result::unwrap));
    }
    outcomes
}
