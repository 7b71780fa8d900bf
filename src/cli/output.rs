//! What every command needs to print, to save a file and to be interrupted.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use clap::builder::{PathBufValueParser, TypedValueParser};
use samebits::html::PageFile;
use serde::Serialize;

/// How a command ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Success = 0,
    Diverged = 1,
    Error = 2,
    Inconclusive = 3,
    /// 128 + SIGINT, as a shell reports it.
    Interrupted = 130,
    /// 128 + SIGPIPE.
    ClosedPipe = 141,
}

/// Writes to standard output at once. Unlike `print!`, it returns an error for a closed pipe or a full disk.
pub fn print(text: impl Display) -> Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(text.to_string().as_bytes()).and_then(|()| out.flush()).context("can't write to standard output")
}

/// [`print`], with a line end.
pub fn print_line(text: impl Display) -> Result<()> {
    print(format_args!("{text}\n"))
}

/// Prints `value` as one line of JSON.
pub fn print_json(value: &impl Serialize) -> Result<()> {
    print_line(serde_json::to_string(value)?)
}

/// Prints text of a model's or a user's: as it is to a file or a pipe, and [`harmless`] to a terminal.
pub fn print_text(text: &str) -> Result<()> {
    if io::stdout().is_terminal() { print(harmless(text)) } else { print(text) }
}

/// Writes a [`harmless`] line to standard error. If that is closed, there is nobody to tell.
pub fn note(text: impl Display) {
    let _ = io::stderr().write_all(format!("{}\n", harmless(&text.to_string())).as_bytes());
}

/// `text` with its control characters spelt out, so that it can't command a terminal. Newlines and tabs stay.
pub fn harmless(text: &str) -> Cow<'_, str> {
    let commands = |c: char| c.is_control() && c != '\n' && c != '\t';
    if !text.contains(commands) {
        return text.into();
    }
    text.chars().map(|c| if commands(c) { c.escape_default().to_string() } else { c.into() }).collect()
}

/// `text` as one [`harmless`] line.
pub fn one_line(text: impl Display) -> String {
    harmless(&text.to_string().lines().map(str::trim).collect::<Vec<_>>().join(" ")).into_owned()
}

/// The parser of `--html`.
pub fn page_file() -> impl TypedValueParser<Value = PageFile> {
    PathBufValueParser::new().try_map(PageFile::new)
}

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// From now on Ctrl-C only sets [`interrupted`], and a second one ends the process.
pub fn catch_interrupts() {
    // This fails only if a handler is set already, or can't be: Ctrl-C then keeps the effect that it had.
    let _ = ctrlc::set_handler(|| {
        if INTERRUPTED.swap(true, Ordering::Relaxed) {
            std::process::exit(Status::Interrupted as i32);
        }
    });
}

/// Whether Ctrl-C was pressed since [`catch_interrupts`].
pub fn interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}
