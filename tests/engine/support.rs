//! Engines on the tiny checkpoints, and ways to run and compare requests.

use std::collections::BTreeMap;
use std::fs;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use samebits::checkpoint::Checkpoint;
use samebits::device::cases::Random;
use samebits::engine::{Completion, Engine, Event, Request, RequestId};
use samebits::model::Model;
use samebits::ops::Sampling;
use samebits::text::Tokenizer;
use samebits::{Device, DeviceOptions, Numerics, Result, Target};

pub fn fixture(family: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/reference/tiny").join(family)
}

/// The name of every tiny checkpoint.
pub fn families() -> Vec<String> {
    fs::read_dir(fixture("")).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

/// A copy of a tiny checkpoint, to change.
pub fn copy_of(family: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for file in fs::read_dir(fixture(family)).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    folder
}

pub fn checkpoint(folder: &Path) -> Checkpoint {
    Checkpoint::open(folder.to_str().unwrap()).unwrap()
}

/// It has one thread, since the tests already run side by side.
pub fn cpu_in(numerics: Numerics) -> Device {
    Device::open(DeviceOptions { target: Target::Cpu, isa: None, threads: Some(1), numerics }).unwrap()
}

pub fn cpu() -> Device {
    cpu_in(Numerics::Portable)
}

pub fn model(folder: &Path) -> Model {
    Model::load(&checkpoint(folder), cpu()).unwrap()
}

pub fn engine(model: Model, memory: Option<usize>) -> Engine {
    let tokenizer = Tokenizer::load(model.checkpoint()).unwrap();
    Engine::new(model, tokenizer, memory).unwrap()
}

/// An engine with the memory of `pages` pages in every layer.
pub fn open(folder: &Path, pages: Option<usize>) -> Engine {
    let model = model(folder);
    let memory = pages.map(|pages| pages * model.cache_shape(1).page_bytes());
    engine(model, memory)
}

pub fn tiny(family: &str) -> Engine {
    open(&fixture(family), None)
}

/// The first `len` tokens of the endless text called `name`.
pub fn tokens(name: &str, len: usize) -> Vec<u32> {
    let mut random = Random::named(name);
    (0..len).map(|_| random.below(256) as u32).collect()
}

pub fn greedy(prompt: Vec<u32>, max_tokens: usize) -> Request {
    Request { digests: true, ignore_eos: true, ..Request::new(prompt, Sampling::greedy(), max_tokens) }
}

pub fn seeded(prompt: Vec<u32>, max_tokens: usize) -> Request {
    Request { sampling: Sampling { seed: 7, ..Sampling::default() }, ..greedy(prompt, max_tokens) }
}

/// The request alone, a token at a time, from a cold cache.
pub fn solo(engine: &mut Engine, request: &Request) -> Completion {
    let plain = Request { prefix_cache: false, speculation: false, expected: Vec::new(), ..request.clone() };
    engine.complete(plain).unwrap()
}

pub fn together(engine: &mut Engine, requests: impl IntoIterator<Item = Request>) -> Vec<Result<Completion>> {
    engine.complete_all(requests, |_| ControlFlow::Continue(())).unwrap()
}

/// Steps until the engine is idle, and gathers those events after `events`.
pub fn drain(engine: &mut Engine, mut events: Vec<(RequestId, Event)>) -> BTreeMap<RequestId, Completion> {
    while !engine.is_idle() {
        events.extend(engine.step().unwrap());
    }
    let mut completions = BTreeMap::<_, Completion>::new();
    for (id, event) in events {
        completions.entry(id).or_default().push(event).unwrap();
    }
    completions
}

/// Equality of everything, the digest of each step's logits included.
#[track_caller]
pub fn assert_same(actual: &Completion, expected: &Completion, context: &str) {
    assert!(expected.digest.is_some(), "{context}: only digests compare every bit");
    assert_eq!(actual, expected, "{context}");
}
