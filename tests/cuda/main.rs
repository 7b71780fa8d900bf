//! The CUDA back end and `samebits doctor`. `scripts/cuda-ci` runs the ignored tests, which use the simulator.

#![cfg(all(feature = "cli", feature = "cuda"))]

mod doctor;
mod simulated;

use std::process::{Command, Output};

use serde_json::Value;

const BINARY: &str = env!("CARGO_BIN_EXE_samebits");

/// `program` with the arguments in `words`, in the repository's root.
fn command(program: &str, words: &str) -> Command {
    let mut command = Command::new(program);
    command.args(words.split_whitespace()).current_dir(env!("CARGO_MANIFEST_DIR"));
    command
}

fn samebits(words: &str) -> Command {
    command(BINARY, words)
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// Runs a command that must end with `status`.
#[track_caller]
fn exits(command: &mut Command, status: i32) -> Output {
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(status), "{command:?}\n{}{}", text(&output.stdout), text(&output.stderr));
    output
}

/// The JSON lines of a command that must succeed.
#[track_caller]
fn json(command: &mut Command) -> Vec<Value> {
    text(&exits(command.arg("--json"), 0).stdout).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Checks that a command exits 2, with one line of error that holds `cause`.
#[track_caller]
fn refuses(command: &mut Command, cause: &str) {
    let errors = text(&exits(command, 2).stderr);
    let lines: Vec<&str> = errors.lines().filter(|line| !line.starts_with("cuda-sim: building")).collect();
    assert!(matches!(lines[..], [line] if line.contains(cause)), "{errors}");
}
