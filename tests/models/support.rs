//! Fixtures, and the plainest way to run a model.

use std::fs;
use std::path::{Path, PathBuf};

use samebits::Device;
use samebits::checkpoint::Checkpoint;
use samebits::model::{Model, Step};
use samebits::ops::{Outcome, PAGE, Pick, Readout, Sequence};
use serde_json::Value;

pub const TINY: [&str; 6] = ["llama", "llama3", "qwen2", "qwen3", "qwen3_moe", "gpt2"];

pub fn reference(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/reference").join(name)
}

pub fn tiny(name: &str) -> PathBuf {
    reference("tiny").join(name)
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn load_on(folder: &Path, device: Device) -> samebits::Result<Model> {
    Model::load(&Checkpoint::open(folder.to_str().unwrap())?, device)
}

pub fn load(folder: &Path) -> samebits::Result<Model> {
    load_on(folder, Device::cpu()?)
}

/// The outcome of each token after the first, computed `chunk` rows at a time.
pub fn score(model: &mut Model, ids: &[u32], chunk: usize) -> Vec<Outcome> {
    let pages: Vec<u32> = (0..ids.len().div_ceil(PAGE) as u32).collect();
    let shape = model.cache_shape(pages.len());
    let mut cache = model.device_mut().kv_cache(shape).unwrap();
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
        outcomes.extend(model.step(step, &mut cache).unwrap().into_iter().map(Result::unwrap));
    }
    outcomes
}
