//! What bounds a step, and what the engine reports of its work.

use super::RequestId;
use crate::{Device, Error, Result};

/// How much work goes into a step. Limits may change between steps, and change no request's events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The most requests in a step.
    pub max_batch: usize,
    /// The most rows of prefill in a step.
    pub chunk: usize,
    /// The most rows of prefill in a step in which some request decodes, which keeps running streams smooth.
    pub mixed_chunk: usize,
    /// Speculation fills a step up to this many rows, and stays out of a larger one.
    pub draft_rows: usize,
    /// Running requests hold at most this many positions of the cache, except that the oldest may hold all of it.
    pub cache_positions: usize,
    /// Prefixes that no request uses are kept up to this many positions, or up to the most that running requests
    /// have ever held if that is more. Past that they are overwritten before untouched memory is. A snapshot of
    /// recurrent state counts as 512.
    pub idle_positions: usize,
}

impl Limits {
    /// The limits that an engine on `device` starts with.
    pub fn for_device(device: &Device) -> Self {
        let all = usize::MAX;
        let cpu = Self {
            max_batch: 64,
            chunk: 512,
            mixed_chunk: 128,
            draft_rows: 12,
            cache_positions: all,
            idle_positions: 4096,
        };
        // A GPU's cache takes its memory whether or not it is used.
        let gpu = Self { max_batch: 256, chunk: 2048, mixed_chunk: 512, draft_rows: 16, idle_positions: all, ..cpu };
        if device.is_cpu() { cpu } else { gpu }
    }

    pub(super) fn validate(&self) -> Result<()> {
        let counts = [("max_batch", self.max_batch), ("chunk", self.chunk), ("mixed_chunk", self.mixed_chunk)];
        match counts.into_iter().find(|&(_, count)| count == 0) {
            Some((name, _)) => Err(Error::Parameter { name, problem: "must be at least 1, not 0".into() }),
            None => Ok(()),
        }
    }
}

/// One request's share of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot {
    /// The request.
    pub id: RequestId,
    /// The position of its first row.
    pub start: usize,
    /// Its rows, drafts included.
    pub rows: usize,
    /// How many of those, at the end, were guessed or expected tokens.
    pub drafts: usize,
    /// The positions that it took from the prefix cache on joining this step.
    pub cached: usize,
    /// Whether it came back in this step after a preemption.
    pub resumed: bool,
}

/// The engine's present load, and totals since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Requests that hold pages now.
    pub running: usize,
    /// Requests that wait now.
    pub waiting: usize,
    /// The pages of the cache. Layers with a window have pages of their own, which count too.
    pub pages: usize,
    /// Pages that running requests hold now.
    pub pages_in_use: usize,
    /// Pages that only the prefix cache holds now.
    pub pages_idle: usize,
    /// Pages that have ever been handed out. On a CPU only these take memory.
    pub pages_touched: usize,
    /// The memory of all the pages and recurrent states.
    pub cache_bytes: usize,
    /// The memory of those that running requests hold now.
    pub cache_bytes_in_use: usize,
    /// The memory of those that have been handed out, which is all that the cache takes on a CPU.
    pub cache_bytes_touched: usize,
    /// Forward passes.
    pub steps: u64,
    /// Rows in those passes.
    pub rows: u64,
    /// Prompt tokens submitted.
    pub prompt_tokens: u64,
    /// Positions that came from the prefix cache.
    pub cached_tokens: u64,
    /// Tokens generated.
    pub output_tokens: u64,
    /// Guessed or expected tokens that were given a row.
    pub drafted_tokens: u64,
    /// Those of them that were right.
    pub accepted_tokens: u64,
    /// Times that a request gave up its pages.
    pub preemptions: u64,
}
