//! Replacing an engine's weights in place.

use std::fs;
use std::path::Path;

use samebits::checkpoint::{Checkpoint, HostTensor};
use samebits::engine::{Engine, Event, Request};
use samebits::model::Model;
use samebits::ops::Elements;
use samebits::receipt::Identity;
use samebits::{Numerics, bf16};
use tempfile::TempDir;

use crate::new_weights::NewWeights;
use crate::support::{
    assert_same, checkpoint, copy_of, cpu, cpu_in, drain, engine, families, fixture, greedy, seeded, solo, tiny, tokens,
};

/// It is longer than a page, so it leaves a prefix in the cache.
fn request() -> Request {
    seeded(tokens("weights", 70), 3)
}

/// Gives `updated` new weights after it has cached a prefix, and compares it with the folder that it saves.
fn check_update(mut updated: Engine, context: &str) {
    let (folder, numerics) = (TempDir::new().unwrap(), updated.model().device().numerics());
    let (before, old) = (updated.complete(request()).unwrap(), updated.model().checkpoint().clone());
    updated.load_weights(&NewWeights::of(&old, "first").tensors(), Some(folder.path())).unwrap();
    let mut reloaded = engine(Model::load(&checkpoint(folder.path()), cpu_in(numerics)).unwrap(), None);
    let after = updated.complete(request()).unwrap();
    assert_same(&after, &solo(&mut reloaded, &request()), context);
    assert_ne!(after.digest, before.digest, "{context}");
    assert_eq!(Identity::of(&updated), Identity::of(&reloaded), "{context}");
    assert_eq!(reloaded.model().checkpoint().stored_tensors(), old.stored_tensors(), "{context}");

    let second = NewWeights::of(&old, "second");
    for engine in [&mut updated, &mut reloaded] {
        engine.load_weights(&second.tensors(), None).unwrap();
    }
    assert_same(&updated.complete(request()).unwrap(), &solo(&mut reloaded, &request()), context);
}

#[test]
fn new_weights_give_the_bits_and_the_identity_of_their_saved_folder_in_every_family() {
    families().iter().for_each(|family| check_update(tiny(family), family));
    check_update(Engine::load(&Checkpoint::open("random:tiny").unwrap(), cpu()).unwrap(), "random");
}

#[test]
fn new_weights_reach_every_device_in_every_profile() {
    for numerics in [Numerics::Portable, Numerics::Hopper, Numerics::Ampere, Numerics::Int8] {
        for family in ["llama", "gpt_oss_mxfp4", "qwen3_5"] {
            let devices = vec![cpu_in(numerics), cpu_in(numerics)];
            let mut divided = engine(Model::load_over(&checkpoint(&fixture(family)), devices, None).unwrap(), None);
            divided.set_run_ahead(true);
            check_update(divided, &format!("{family} in {numerics}"));
        }
    }
}

#[test]
fn a_set_that_does_not_fit_is_refused_by_name_and_changes_nothing() {
    let (mut engine, parent) = (tiny("llama"), TempDir::new().unwrap());
    let (before, identity) = (engine.complete(request()).unwrap(), Identity::of(&engine));
    let weights = NewWeights::of(engine.model().checkpoint(), "unused");
    let mut others = weights.tensors();
    let last = others.pop().unwrap();
    let (floats, short, shape) = (vec![0.0; last.shape[0]], [bf16::ONE], [1, last.shape[0]]);
    let cases = [
        (vec![], "is missing"),
        (vec![last, last], "is given twice"),
        (vec![last, HostTensor { name: "model.norm.bias", ..last }], "is not in the model"),
        (vec![HostTensor { shape: &shape, ..last }], "has the shape [1, "),
        (vec![HostTensor { elements: Elements::F32(&floats), ..last }], "has the type F32"),
        (vec![HostTensor { elements: Elements::Bf16(&short), ..last }], "has 1 numbers"),
        (vec![HostTensor { elements: Elements::Mxfp4 { codes: &[], scales: &[] }, ..last }], "is not of floats"),
    ];
    for (end, cause) in cases {
        let tensors = [others.clone(), end].concat();
        let error = engine.load_weights(&tensors, Some(&parent.path().join("new"))).unwrap_err().to_string();
        assert!(error.contains(cause) && error.contains("model.norm."), "{error}");
    }
    assert_eq!((Identity::of(&engine), names_in(parent.path())), (identity, vec![]));
    assert_same(&engine.complete(request()).unwrap(), &before, "after the refusals");
    assert!(engine.counters().cached_tokens > 0);
}

fn names_in(folder: &Path) -> Vec<String> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn a_folder_is_saved_whole_or_not_at_all() {
    let (files, parent) = (copy_of("llama"), TempDir::new().unwrap());
    let mut engine = Engine::load(&checkpoint(files.path()), cpu()).unwrap();
    let (weights, identity) = (NewWeights::of(engine.model().checkpoint(), "unsaved"), Identity::of(&engine));
    let mut error = |folder: &Path| engine.load_weights(&weights.tensors(), Some(folder)).unwrap_err().to_string();
    fs::write(parent.path().join("notes"), "mine").unwrap();
    assert!(error(parent.path()).contains("not empty"));
    assert!(error(&parent.path().join("notes")).contains("can't save"));
    fs::write(files.path().join("chat_template.jinja"), "another").unwrap();
    assert!(error(&parent.path().join("new")).contains("has changed since it was loaded"));
    assert_eq!((Identity::of(&engine), names_in(parent.path())), (identity, vec!["notes".into()]));
    assert_eq!(fs::read(parent.path().join("notes")).unwrap(), b"mine");
}

#[test]
fn nothing_reads_the_old_tensors_again() {
    let files = copy_of("gpt_oss_mxfp4");
    let mut engine = Engine::load(&checkpoint(files.path()), cpu()).unwrap();
    fs::write(files.path().join("model.safetensors"), "").unwrap();
    engine.load_weights(&NewWeights::of(engine.model().checkpoint(), "only").tensors(), None).unwrap();
    assert!(Identity::of(&engine).is_ok() && engine.complete(request()).is_ok());
    let error = Model::load(engine.model().checkpoint(), cpu()).err().unwrap().to_string();
    assert!(error.contains("were replaced"), "{error}");
}

#[test]
fn no_request_runs_on_two_sets_of_weights() {
    let mut engine = tiny("llama");
    let (weights, alone) = (NewWeights::of(engine.model().checkpoint(), "later"), solo(&mut engine, &request()));
    let id = engine.submit(request()).unwrap();
    let events = engine.step().unwrap();
    assert!(engine.load_weights(&weights.tensors(), None).unwrap_err().to_string().contains("busy"));
    assert_same(&drain(&mut engine, events)[&id], &alone, "after the refusal");

    let id = engine.submit(greedy(tokens("suspended", 5), 9)).unwrap();
    engine.step().unwrap();
    let suspended = engine.suspend(id).unwrap();
    engine.load_weights(&weights.tensors(), None).unwrap();
    let id = engine.resume(suspended);
    assert!(matches!(&engine.step().unwrap()[..], [(failed, Event::Failed(_))] if *failed == id));
}

#[test]
fn a_model_with_the_blocks_of_a_gguf_is_refused() {
    let quantised = Checkpoint::open("random:tiny:Q8_0").unwrap();
    let mut engine = Engine::load(&quantised, cpu_in(Numerics::Int8)).unwrap();
    assert!(engine.load_weights(&[], None).unwrap_err().to_string().contains("GGUF"));
}
