//! Playing one wave on an engine, and noting what really happened to each run.

use std::collections::{BTreeSet, HashMap};
use std::ops::{ControlFlow, Range};

use super::compare::{Circumstances, Factor};
use super::plan::Wave;
use crate::Result;
use crate::engine::{Completion, Engine, Event, Limits, Slot};

const TOO_FEW: &str = "there were too few runs, or the batches were too small";

const BATCH_SIZE: Factor = Factor { name: "batch size", meaning: "shared steps, in batches of", if_missing: TOO_FEW };
const SLOT: Factor = Factor { name: "slot", meaning: "had other places in the batch:", if_missing: TOO_FEW };
const NEIGHBOURS: Factor =
    Factor { name: "neighbours", meaning: "ran beside other prompts, of length", if_missing: TOO_FEW };
const ARRIVAL: Factor = Factor { name: "arrival", meaning: "joined a running batch, at step", if_missing: TOO_FEW };
const CHUNK_SIZE: Factor = Factor {
    name: "chunk size",
    meaning: "had the prompt cut into chunks of",
    if_missing: "the prompt was too short to cut, or there were too few runs",
};
const CACHE_HIT: Factor = Factor {
    name: "cache hit",
    meaning: "reused a cached prefix of length",
    if_missing: "the prompt fills no page of the cache, or there were too few runs",
};
const PREEMPTION: Factor = Factor {
    name: "preemption",
    meaning: "was evicted and resumed, at token",
    if_missing: "the output was too short to interrupt, or there were too few runs",
};
const THREADS: Factor = Factor {
    name: "threads",
    meaning: "had steps on other thread counts:",
    if_missing: "the device has no threads to vary, or there were too few runs",
};
const SPECULATION: Factor = Factor {
    name: "speculation",
    meaning: "had guesses checked, of length",
    if_missing: "it was off, or the output never repeated enough of its context for a guess",
};
pub(super) const FACTORS: [Factor; 9] =
    [BATCH_SIZE, SLOT, NEIGHBOURS, ARRIVAL, CHUNK_SIZE, CACHE_HIT, PREEMPTION, THREADS, SPECULATION];

/// The rows of one step that held a member's real tokens, as opposed to wrong guesses.
#[derive(Clone)]
pub(super) struct Appearance {
    pub step: usize,
    pub first_row: usize,
    pub positions: Range<usize>,
}

/// What became of one member of a wave.
#[derive(Default)]
pub(super) struct Part {
    pub completion: Completion,
    pub error: Option<crate::Error>,
    pub circumstances: Circumstances,
    pub appearances: Vec<Appearance>,
    /// The longest prefix that it took from the cache.
    pub cached: usize,
}

impl Part {
    pub fn has_ended(&self) -> bool {
        self.completion.finish.is_some() || self.error.is_some()
    }
}

/// A wave as it was played.
pub(super) struct Performance {
    /// One for each member.
    pub parts: Vec<Part>,
    pub batch_sizes: BTreeSet<usize>,
}

/// Plays `wave` until its runs have ended or `watch`, which is called after each step, breaks.
///
/// The engine must be idle. It is left idle, with its limits and threads as they were and an empty prefix cache.
pub(super) fn perform(
    engine: &mut Engine,
    wave: &Wave,
    watch: impl FnMut(&[Part]) -> ControlFlow<()>,
) -> Result<Performance> {
    let (limits, threads) = (engine.limits(), engine.model().device().threads());
    engine.clear_prefix_cache();
    let performance = play(engine, wave, watch);
    engine.cancel_all();
    engine.clear_prefix_cache();
    engine.set_limits(limits)?;
    set_threads(engine, threads)?;
    performance
}

fn play(engine: &mut Engine, wave: &Wave, mut watch: impl FnMut(&[Part]) -> ControlFlow<()>) -> Result<Performance> {
    let members = &wave.members;
    let mut parts: Vec<Part> = members.iter().map(|_| Part::default()).collect();
    let (mut batch_sizes, mut index_of) = (BTreeSet::new(), HashMap::new());
    let mut preempt_after: Vec<_> = members.iter().map(|member| member.preempt_after).collect();
    let usual_threads = engine.model().device().threads();
    // Guesses get rows in large batches too, though the engine would not usually find that worthwhile.
    let limits = Limits { max_batch: members.len(), draft_rows: members.len() + 12, ..engine.limits() };

    let mut step = 0;
    while members.iter().zip(&parts).any(|(member, part)| member.is_run && !part.has_ended()) {
        while let Some(member) = members.get(index_of.len()).filter(|next| next.arrival <= step || engine.is_idle()) {
            index_of.insert(engine.submit(member.request.clone())?, index_of.len());
        }
        let chunk = wave.chunks[step % wave.chunks.len()];
        engine.set_limits(Limits { chunk, mixed_chunk: chunk, ..limits })?;
        let threads = set_threads(engine, wave.threads.get(&step).copied().unwrap_or(usual_threads))?;
        let events = engine.step()?;

        let batch: Vec<(usize, Slot)> = engine.last_batch().iter().map(|slot| (index_of[&slot.id], *slot)).collect();
        batch_sizes.insert(batch.len());
        note(wave, step, &batch, Some(threads).filter(|&threads| threads != usual_threads), &mut parts);
        let mut tokens = vec![0_usize; members.len()];
        for (id, event) in events {
            let index = index_of[&id];
            tokens[index] += usize::from(matches!(event, Event::Token(_)));
            parts[index].error = parts[index].completion.push(event).err();
        }
        let mut first_row = 0;
        for (index, slot) in batch {
            let positions = slot.start..slot.start + slot.rows - slot.drafts + tokens[index].saturating_sub(1);
            parts[index].appearances.push(Appearance { step, first_row, positions });
            parts[index].cached = parts[index].cached.max(slot.cached);
            first_row += slot.rows;
            if preempt_after[index].take_if(|&mut after| parts[index].completion.steps.len() >= after).is_some() {
                engine.preempt(slot.id);
            }
        }
        if watch(&parts).is_break() {
            break;
        }
        step += 1;
    }
    Ok(Performance { parts, batch_sizes })
}

/// Returns the count that the device then has, since some devices ignore the request.
fn set_threads(engine: &mut Engine, threads: usize) -> Result<usize> {
    let device = engine.model_mut().device_mut();
    if device.threads() != threads {
        device.set_threads(threads)?;
    }
    Ok(device.threads())
}

/// Notes the factors that each run had in one step. `batch` pairs a member's index with its slot.
fn note(wave: &Wave, step: usize, batch: &[(usize, Slot)], other_threads: Option<usize>, parts: &mut [Part]) {
    let neighbours = batch.iter().map(|&(index, _)| &wave.members[index]).filter(|member| !member.is_run);
    let neighbours: BTreeSet<usize> = neighbours.map(|member| member.request.prompt.len()).collect();
    let under_way = batch.iter().any(|&(index, _)| !parts[index].appearances.is_empty());
    for (place, &(index, slot)) in batch.iter().enumerate().filter(|(_, (index, _))| wave.members[*index].is_run) {
        let Part { completion, circumstances, appearances, .. } = &mut parts[index];
        let (prompt_len, known) = (wave.members[index].request.prompt.len(), slot.rows - slot.drafts);
        let is_chunk = slot.start < prompt_len && (slot.start > slot.cached || slot.start + known < prompt_len);
        let factors = [
            (BATCH_SIZE, batch.len() > 1, batch.len()),
            (SLOT, place > 0, place),
            (ARRIVAL, under_way && appearances.is_empty(), step),
            (CHUNK_SIZE, is_chunk, known),
            (CACHE_HIT, slot.cached > 0, slot.cached),
            (PREEMPTION, slot.resumed, completion.steps.len()),
            (THREADS, other_threads.is_some(), other_threads.unwrap_or(0)),
            (SPECULATION, slot.drafts > 0, slot.drafts),
        ];
        let factors = factors.into_iter().chain(neighbours.iter().map(|&tokens| (NEIGHBOURS, true, tokens)));
        for (factor, _, value) in factors.filter(|&(_, applies, _)| applies) {
            circumstances.note(factor, [value]);
        }
        circumstances.batch_size = circumstances.batch_size.max(batch.len());
    }
}
