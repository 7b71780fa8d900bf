//! The sizes that audits and sweeps take.

use crate::ops::Sampling;
use crate::{Error, Result};

/// The length of each run of an audit or a sweep, unless the user sets one.
pub const DEFAULT_TOKENS: usize = 100;
/// The most prompts that one audit spreads its runs over.
pub const MAX_PROMPTS: usize = 10_000;
pub(super) const MAX_AUDIT_RUNS: usize = 10_000_000;
/// The most requests in an engine's step, or in flight to a server.
pub(super) const MAX_BATCH: usize = 4096;
const MAX_RUNS_PER_TEMPERATURE: usize = 100_000;
const MAX_TEMPERATURES: usize = 100;

pub(super) fn check_count(name: &'static str, count: usize, most: usize) -> Result<()> {
    if (1..=most).contains(&count) {
        return Ok(());
    }
    Err(Error::Parameter { name, problem: format!("must be from 1 to {most}, not {count}") })
}

pub(super) fn check_sweep(temperatures: &[f64], runs: usize) -> Result<()> {
    check_count("runs", runs, MAX_RUNS_PER_TEMPERATURE)?;
    check_count("the number of temperatures", temperatures.len(), MAX_TEMPERATURES)?;
    temperatures.iter().try_for_each(|&temperature| Sampling { temperature, ..Sampling::default() }.validate(1))
}
