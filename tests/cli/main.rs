//! `generate`, `score` and `verify`, as a user runs them.
#![cfg(feature = "cli")]

mod batch;
mod check;
mod commands;
mod files;
mod gguf;
mod habits;
mod hub;
mod int8;
#[cfg(target_os = "linux")]
mod limits;
mod readme;
mod resume;
mod samples;
mod verify;

use std::fs;
use std::process::Output;

use assert_cmd::Command;
use serde_json::Value;

const LLAMA: &str = "tests/fixtures/reference/tiny/llama";
const BINARY: &str = env!("CARGO_BIN_EXE_samebits");

/// The command with these arguments, which are parted by spaces.
fn samebits(arguments: &str) -> Command {
    let mut command = Command::new(BINARY);
    command.args(arguments.split(' '));
    command
}

fn generate(arguments: &str) -> Command {
    samebits(&format!("generate --model {LLAMA} --device cpu {arguments}"))
}

/// A copy of the tiny Llama with this generation_config.json.
fn llama_with(generation: &Value) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    for file in fs::read_dir(LLAMA).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
    }
    fs::write(copy.path().join("generation_config.json"), generation.to_string()).unwrap();
    copy
}

/// Runs a command that must end with this status.
#[track_caller]
fn run(command: &mut Command, status: i32) -> Output {
    command.assert().code(status).get_output().clone()
}

fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap()
}

fn json_lines(bytes: &[u8]) -> Vec<Value> {
    text(bytes).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[track_caller]
fn assert_refused(command: &mut Command, cause: &str) {
    let output = run(command, 2);
    let error = text(&output.stderr);
    assert!(error.starts_with("error: ") && error.contains(cause) && error.lines().count() == 1, "{cause}: {error}");
    assert_eq!(text(&output.stdout), "");
}
