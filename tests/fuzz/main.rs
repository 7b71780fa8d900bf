//! Every parser, given seeded mutations of valid inputs. None may panic, abort or hang.
//!
//! `cargo test` tries a fixed few hundred inputs for each. `SAMEBITS_FUZZ_SECONDS=120` goes on for that long, and
//! `SAMEBITS_FUZZ_SEED` chooses other inputs. Under `ulimit -v`, a huge allocation is a failure too.
#![cfg(feature = "cli")]

mod checkpoints;
mod files;
mod gguf;
mod mutate;
mod network;

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use mutate::Mutator;
use samebits::checkpoint::Checkpoint;
use samebits::engine::Engine;
use samebits::{Device, DeviceOptions, Target};
use serde_json::Value;
use tempfile::TempDir;

/// An input that takes this long has hung.
const PATIENCE: Duration = Duration::from_secs(120);

/// Gives `check` the inputs that `make` makes. It says whether an input was accepted, and some must be and some not,
/// or the inputs don't reach the code that they are meant for. The latest one is kept in a file, in case of an abort.
fn fuzz(
    name: &'static str,
    cases: usize,
    mut make: impl FnMut(&mut Mutator) -> Vec<u8>,
    mut check: impl FnMut(&[u8]) -> bool + Send + 'static,
) {
    let seconds = env::var("SAMEBITS_FUZZ_SECONDS").map_or(0, |seconds| seconds.parse().unwrap());
    let end = Instant::now() + Duration::from_secs(seconds);
    let mut mutator = Mutator::new(&(env::var("SAMEBITS_FUZZ_SEED").unwrap_or_default() + name));
    let latest = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("fuzz-{name}"));
    let ((inputs, inbox), (outbox, answers)) = (mpsc::channel::<Vec<u8>>(), mpsc::channel());
    let checker = thread::spawn(move || inbox.iter().try_for_each(|input| outbox.send(check(&input))));
    let (mut tried, mut accepted) = (0, 0);
    while tried < cases || Instant::now() < end {
        let input = make(&mut mutator);
        fs::write(&latest, &input).unwrap();
        inputs.send(input).unwrap();
        match answers.recv_timeout(PATIENCE) {
            Ok(answer) => (tried, accepted) = (tried + 1, accepted + usize::from(answer)),
            Err(RecvTimeoutError::Timeout) => panic!("{} hangs", latest.display()),
            Err(RecvTimeoutError::Disconnected) => panic!("{} fails", latest.display()),
        }
    }
    drop(inputs);
    checker.join().unwrap().unwrap();
    println!("{name}: {accepted} of {tried} inputs were accepted");
    assert!(0 < accepted && accepted < tried);
}

fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(path)
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// A copy of a tiny model, to be changed.
fn copy_of(name: &str) -> TempDir {
    let copy = TempDir::new().unwrap();
    for entry in fs::read_dir(fixture("reference/tiny").join(name)).unwrap().map(Result::unwrap) {
        fs::write(copy.path().join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
    copy
}

/// The tiny Llama with a context so short that a request with no limit ends soon.
fn short_llama() -> TempDir {
    let model = copy_of("llama");
    let path = model.path().join("config.json");
    let mut config = read_json(&path);
    config["max_position_embeddings"] = 64.into();
    fs::write(path, config.to_string()).unwrap();
    model
}

fn load(folder: &Path) -> samebits::Result<Engine> {
    let checkpoint = Checkpoint::open(folder.to_str().unwrap())?;
    let numerics = checkpoint.default_numerics();
    Engine::load(
        &checkpoint,
        Device::open(DeviceOptions { target: Target::Cpu, isa: None, threads: Some(1), numerics })?,
    )
}
