//! Argument parsing and printing. The work itself is in the library.

mod audit;
mod bench;
mod check;
mod doctor;
mod generate;
mod input;
mod options;
mod output;
mod progress;
mod sampling;
mod score;
mod serve;
mod sweep;
mod verify;

use std::ffi::OsString;
use std::sync::OnceLock;
use std::{io, panic, process};

use anyhow::{Result, bail};
use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches, Parser};

use output::Status;

/// Deterministic LLM inference: the same logits, bit for bit, at any batch size, on a CPU or a GPU.
#[derive(Parser)]
#[command(name = "samebits", version)]
enum Command {
    Audit(audit::Args),
    Check(check::Args),
    Diff(check::DiffArgs),
    Generate(generate::Args),
    Score(score::Args),
    Verify(verify::Args),
    Sweep(sweep::Args),
    Bench(bench::Args),
    Serve(serve::Args),
    Doctor(doctor::Args),
    /// Print a shell's completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

static ARGUMENTS: OnceLock<Vec<OsString>> = OnceLock::new();

/// Runs the command, and ends the process with its status. The first argument is the program's name.
///
/// The binary and the Python package's command are both this function, which is why it is in the library.
pub fn main(arguments: Vec<OsString>) -> ! {
    /// Rust's own. Python would end with 1, which means a divergence.
    const PANIC_STATUS: i32 = 101;
    ARGUMENTS.set(arguments).expect("a process runs one command");
    let status = panic::catch_unwind(|| run().unwrap_or_else(|error| report(&error)));
    process::exit(status.map_or(PANIC_STATUS, |status| status as i32))
}

/// What [`main`] was given. Under Python, the process's own arguments begin with the interpreter's.
fn arguments() -> &'static [OsString] {
    ARGUMENTS.get().expect("main has set them")
}

fn report(error: &anyhow::Error) -> Status {
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return Status::ClosedPipe;
    }
    output::note(output::one_line(format_args!("error: {error:#}")));
    Status::Error
}

fn run() -> Result<Status> {
    // A negative number is a value, so that its own parser can accept it or say what is wrong with it.
    let values = |arg: clap::Arg| {
        let takes_values = arg.get_action().takes_values();
        arg.allow_negative_numbers(takes_values)
    };
    let parser = Command::command().mut_subcommands(|command| command.mut_args(values));
    match parser.try_get_matches_from(arguments()).and_then(|matches| Command::from_arg_matches(&matches)) {
        Ok(Command::Audit(args)) => audit::run(args),
        Ok(Command::Check(args)) => check::run(args),
        Ok(Command::Diff(args)) => check::diff(args),
        Ok(Command::Generate(args)) => generate::run(args),
        Ok(Command::Score(args)) => score::run(args),
        Ok(Command::Verify(args)) => verify::run(args),
        Ok(Command::Sweep(args)) => sweep::run(args),
        Ok(Command::Bench(args)) => bench::run(args),
        Ok(Command::Serve(args)) => serve::run(args),
        Ok(Command::Doctor(args)) => doctor::run(args),
        Ok(Command::Completions { shell }) => completions(shell),
        Err(error) => usage(&error),
    }
}

fn completions(shell: clap_complete::Shell) -> Result<Status> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "samebits", &mut script);
    output::print(String::from_utf8(script)?).map(|()| Status::Success)
}

/// Prints help, or makes one line of clap's message and its hints.
fn usage(error: &clap::Error) -> Result<Status> {
    let text = error.to_string();
    match error.kind() {
        ErrorKind::DisplayHelp | ErrorKind::DisplayVersion => output::print(text).map(|()| Status::Success),
        ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            output::note(text.trim_end());
            Ok(Status::Error)
        }
        _ => {
            let is_advice = |part: &&str| part.starts_with("Usage:") || part.starts_with("For more information");
            let parts: Vec<&str> = text.split("\n\n").take_while(|part| !is_advice(part)).map(str::trim).collect();
            bail!("{}", parts.join("; ").trim_start_matches("error: "))
        }
    }
}
