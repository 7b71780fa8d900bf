//! What `/metrics` reports, in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::engine::Counters;

/// The upper bounds of a histogram's buckets, in seconds.
const BOUNDS: [f64; 15] = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0];

#[derive(Clone, Default)]
pub(super) struct Metrics {
    pub engine: Counters,
    /// Responses by their HTTP status.
    pub responses: BTreeMap<u16, u64>,
    pub cancelled: u64,
    pub first_token: Histogram,
    pub step: Histogram,
}

impl Metrics {
    pub fn lock(metrics: &Mutex<Self>) -> MutexGuard<'_, Self> {
        metrics.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Clone, Default)]
pub(super) struct Histogram {
    /// The observations at or below each bound.
    buckets: [u64; BOUNDS.len()],
    count: u64,
    seconds: f64,
}

impl Histogram {
    pub fn observe(&mut self, time: Duration) {
        let seconds = time.as_secs_f64();
        self.buckets.iter_mut().zip(BOUNDS).for_each(|(bucket, bound)| *bucket += u64::from(seconds <= bound));
        self.count += 1;
        self.seconds += seconds;
    }

    fn write(&self, f: &mut fmt::Formatter<'_>, name: &str, help: &str) -> fmt::Result {
        describe(f, name, "histogram", help)?;
        for (bound, count) in BOUNDS.iter().zip(self.buckets) {
            writeln!(f, "samebits_{name}_bucket{{le=\"{bound}\"}} {count}")?;
        }
        writeln!(f, "samebits_{name}_bucket{{le=\"+Inf\"}} {}", self.count)?;
        writeln!(f, "samebits_{name}_sum {}\nsamebits_{name}_count {}", self.seconds, self.count)
    }
}

fn describe(f: &mut fmt::Formatter<'_>, name: &str, kind: &str, help: &str) -> fmt::Result {
    writeln!(f, "# HELP samebits_{name} {help}\n# TYPE samebits_{name} {kind}")
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let engine = &self.engine;
        let values = [
            ("choices_running", engine.running as u64, "Choices that are being computed."),
            ("choices_waiting", engine.waiting as u64, "Choices that wait for a place in the batch."),
            ("cache_pages", engine.pages as u64, "Pages in the KV cache."),
            ("cache_pages_in_use", engine.pages_in_use as u64, "Pages that running choices hold."),
            ("cache_pages_idle", engine.pages_idle as u64, "Pages that only the prefix cache holds."),
            ("choices_cancelled_total", self.cancelled, "Choices that were dropped because their client had gone."),
            ("prompt_tokens_total", engine.prompt_tokens, "Prompt tokens, counted for each choice."),
            ("cached_tokens_total", engine.cached_tokens, "Positions that came from the prefix cache."),
            ("output_tokens_total", engine.output_tokens, "Generated tokens."),
            ("drafted_tokens_total", engine.drafted_tokens, "Tokens that speculation guessed."),
            ("accepted_tokens_total", engine.accepted_tokens, "Guesses that were right."),
            ("preemptions_total", engine.preemptions, "Times that a choice gave up its pages."),
            ("rows_total", engine.rows, "Rows in all forward passes."),
        ];
        for (name, value, help) in values {
            describe(f, name, if name.ends_with("_total") { "counter" } else { "gauge" }, help)?;
            writeln!(f, "samebits_{name} {value}")?;
        }
        describe(f, "responses_total", "counter", "HTTP responses, by status.")?;
        for (status, count) in &self.responses {
            writeln!(f, "samebits_responses_total{{status=\"{status}\"}} {count}")?;
        }
        self.first_token.write(
            f,
            "time_to_first_token_seconds",
            "From a request's arrival to a choice's first token.",
        )?;
        self.step.write(f, "step_seconds", "One forward pass, which is the time between a stream's tokens.")
    }
}
