//! The real host code and kernel sources on the simulator.

mod bench;
mod cards;
mod commands;
mod devices;
mod faults;
mod gpu_check;
mod integers;
mod kernels;
mod library;
mod step;
mod weights;
mod wgmma;

use std::process::Command;

use crate::{BINARY, command, exits, text};

const SIMULATOR: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/cuda-sim");
/// Whether this build was made with nvcc.
const HAS_KERNELS: bool = !include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin")).is_empty();

/// `samebits` with the arguments in `words`, on the simulator.
fn simulated(words: &str) -> Command {
    let mut command = command(SIMULATOR, "");
    command.arg(BINARY).args(words.split_whitespace());
    command
}

/// What a command that must succeed asks of the driver, one event to a line.
fn trace(command: &mut Command) -> String {
    traced(command).1
}

/// Its output, and that trace.
fn traced(command: &mut Command) -> (String, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let output = exits(command.env("CUDA_SIM_TRACE", file.path()), 0);
    (text(&output.stdout), text(&std::fs::read(file.path()).unwrap()))
}
