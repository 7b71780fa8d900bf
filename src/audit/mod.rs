//! Audits of reproducibility, and sweeps over temperature.
//!
//! An audit runs one request many times under changing conditions, and compares each run with the first. The
//! comparison and the reports know nothing of where a run was computed, so they serve a server as well as an engine.

mod compare;
mod findings;
mod local;
mod plan;
#[cfg(feature = "openai")]
mod remote;
mod report;
mod setup;
mod stage;
mod sweep;
mod trace;
#[cfg(feature = "html")]
mod view;

pub use findings::{
    BatchTally, Branch, Condition, Divergence, Evidence, Failure, Findings, Operation, Output, Subject, Untested,
};
pub use local::Audit;
#[cfg(feature = "openai")]
pub use remote::{Remote, RemoteAudit, RemoteSweep};
pub use report::{ControlFindings, Report, Verdict};
pub use setup::Setup;
pub use sweep::{Answer, FirstToken, Reshaping, Sweep, SweepReport, TemperatureRuns};

#[cfg(feature = "html")]
pub use crate::html::Table;
use crate::text::Tokenizer;
use crate::{Error, Result};

/// The length of each run of an audit or a sweep, unless the user sets one.
pub const DEFAULT_TOKENS: usize = 100;
/// The most runs that an audit or a sweep takes.
const MAX_RUNS: usize = 10_000_000;

/// How far a long job has come. A callback that is given this may break, and the job then reports what it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    /// The runs that have ended.
    pub done: usize,
    /// The runs that are planned.
    pub total: usize,
}

fn check_count(name: &'static str, count: usize, most: usize) -> Result<()> {
    if (1..=most).contains(&count) {
        return Ok(());
    }
    Err(Error::Parameter { name, problem: format!("must be from 1 to {most}, not {count}") })
}

fn token_text(tokenizer: &Tokenizer, token: u32) -> String {
    String::from_utf8_lossy(&tokenizer.token_bytes(token)).into_owned()
}

/// A count with its noun, as in "1 run" and "1,000 runs".
fn counted(count: usize, noun: &str) -> String {
    format!("{} {noun}{}", grouped(count), if count == 1 { "" } else { "s" })
}

/// A number with commas between its thousands.
fn grouped(number: usize) -> String {
    if number < 1000 { number.to_string() } else { format!("{},{:03}", grouped(number / 1000), number % 1000) }
}
