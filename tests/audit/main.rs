//! Local audits, sweeps and their reports, on the tiny checkpoints.
#![cfg(feature = "cli")]

mod command;
mod local;
mod pages;
mod reach;
mod stored;
mod sweep;

use std::ops::ControlFlow;

use samebits::audit::{Audit, Progress, Report};
use samebits::checkpoint::Checkpoint;
use samebits::engine::Engine;
use samebits::receipt::{Job, Settings};
use samebits::text::Prompt;
use samebits::{Device, DeviceOptions, Target};

const PROMPT: &str = "Tell me about Richard Feynman, and about Richard Feynman's drums";

fn fixture(family: &str) -> String {
    format!("{}/tests/fixtures/reference/tiny/{family}", env!("CARGO_MANIFEST_DIR"))
}

/// It has one thread, since the tests already run side by side.
fn tiny(family: &str) -> Engine {
    let device = Device::open(DeviceOptions { target: Target::Cpu, threads: Some(1), ..DeviceOptions::default() });
    Engine::load(&Checkpoint::open(&fixture(family)).unwrap(), device.unwrap()).unwrap()
}

/// `PROMPT` with these settings, which are greedy unless they say otherwise.
fn job(engine: &Engine, settings: Settings, max_tokens: usize) -> Job {
    let settings = Settings { ignore_eos: Some(true), max_tokens: Some(max_tokens), ..settings };
    let parameters = settings.resolve(engine.model().checkpoint()).unwrap();
    Job::new(Prompt::Text(PROMPT.into()), parameters, engine.tokenizer()).unwrap()
}

/// A greedy audit of `runs` runs of 12 tokens.
fn short(engine: &Engine, runs: usize) -> Audit {
    Audit { runs, max_batch: 20, ..Audit::new(job(engine, Settings::default(), 12)) }
}

fn go_on(_: Progress) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

fn run(audit: Audit, engine: &mut Engine) -> Report {
    audit.run(engine, go_on).unwrap()
}
