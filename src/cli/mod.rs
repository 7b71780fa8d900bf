//! Argument parsing and printing. The work itself is in the library.

mod audit;
mod bench;
mod doctor;
mod generate;
mod options;
mod output;
mod score;
mod serve;
mod sweep;
mod verify;

use std::process::ExitCode;

use clap::Parser;

/// Deterministic LLM inference: the same logits, bit for bit, at any batch size, on any CPU or GPU.
#[derive(Parser)]
#[command(name = "samebits", version)]
enum Command {
    Audit(audit::Args),
    Generate(generate::Args),
    Score(score::Args),
    Verify(verify::Args),
    Sweep(sweep::Args),
    Bench(bench::Args),
    Serve(serve::Args),
    Doctor(doctor::Args),
}

pub fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Audit(args) => audit::run(args),
        Command::Generate(args) => generate::run(args),
        Command::Score(args) => score::run(args),
        Command::Verify(args) => verify::run(args),
        Command::Sweep(args) => sweep::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Serve(args) => serve::run(args),
        Command::Doctor(args) => doctor::run(args),
    };
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::from(2)
    })
}
