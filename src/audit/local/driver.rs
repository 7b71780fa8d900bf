//! Running one wave on an engine, and noting what really happened to each request.
//!
//! This steps the engine itself, and not through a queue, because it changes the limits and the threads between steps,
//! preempts requests, and reads which rows each one had.

use std::collections::{BTreeSet, HashMap};
use std::ops::{ControlFlow, Range};

use super::factors::{RunInStep, StepConditions};
use super::workload::Wave;
use crate::Result;
use crate::audit::compare::RunConditions;
use crate::engine::{Completion, Engine, Event, Limits, RequestId, Slot};

/// The rows of one step that held a request's real tokens, as opposed to wrong guesses.
#[derive(Clone)]
pub(super) struct StepRows {
    pub step: usize,
    pub first_row: usize,
    pub positions: Range<usize>,
}

/// What became of one request of a wave.
#[derive(Default)]
pub(super) struct RequestOutcome {
    pub completion: Completion,
    pub error: Option<crate::Error>,
    pub conditions: RunConditions,
    /// Its rows in each step that it was in.
    pub rows: Vec<StepRows>,
    /// The longest prefix that it took from the cache.
    pub cached: usize,
}

impl RequestOutcome {
    pub fn has_ended(&self) -> bool {
        self.completion.finish.is_some() || self.error.is_some()
    }
}

/// What became of a wave.
pub(super) struct WaveOutcome {
    /// In the order of the wave's requests.
    pub requests: Vec<RequestOutcome>,
    pub batch_sizes: BTreeSet<usize>,
}

/// Runs `wave` until its runs have ended or `after_step` breaks.
///
/// The engine must be idle. It is left idle, with its limits and threads as they were and an empty prefix cache.
pub(super) fn run_wave(
    engine: &mut Engine,
    wave: &Wave,
    after_step: impl FnMut(&[RequestOutcome]) -> ControlFlow<()>,
) -> Result<WaveOutcome> {
    let (limits, usual_threads) = (engine.limits(), engine.model().threads().unwrap_or(1));
    engine.clear_prefix_cache();
    let mut driver = Driver {
        engine,
        wave,
        usual_threads,
        index_of: HashMap::new(),
        preempt_after: wave.requests.iter().map(|planned| planned.preempt_after).collect(),
        outcome: WaveOutcome {
            requests: wave.requests.iter().map(|_| RequestOutcome::default()).collect(),
            batch_sizes: BTreeSet::new(),
        },
    };
    let outcome = driver.run(after_step).map(|()| driver.outcome);
    engine.cancel_all();
    engine.clear_prefix_cache();
    engine.set_limits(limits)?;
    set_threads(engine, usual_threads)?;
    outcome
}

struct Driver<'a> {
    engine: &'a mut Engine,
    wave: &'a Wave,
    usual_threads: usize,
    /// The index in the wave of each request that has been submitted.
    index_of: HashMap<RequestId, usize>,
    /// For each request, the preemption that is still to come.
    preempt_after: Vec<Option<usize>>,
    outcome: WaveOutcome,
}

impl Driver<'_> {
    fn run(&mut self, mut after_step: impl FnMut(&[RequestOutcome]) -> ControlFlow<()>) -> Result<()> {
        let (wave, size) = (self.wave, self.wave.requests.len());
        // Guesses get rows in large batches too, though the engine would not usually find that worthwhile.
        let limits = Limits { max_batch: size, draft_rows: size + 12, ..self.engine.limits() };
        for step in 0.. {
            self.submit_arrivals(step)?;
            let chunk = wave.chunks[step % wave.chunks.len()];
            self.engine.set_limits(Limits { chunk, mixed_chunk: chunk, ..limits })?;
            let threads = set_threads(self.engine, wave.threads.get(&step).copied().unwrap_or(self.usual_threads))?;
            let events = self.engine.step()?;

            let batch: Vec<_> = self.engine.last_batch().iter().map(|slot| (self.index_of[&slot.id], *slot)).collect();
            self.note_factors(step, &batch, threads);
            self.advance(step, &batch, events);
            if after_step(&self.outcome.requests).is_break() || self.have_all_runs_ended() {
                break;
            }
        }
        Ok(())
    }

    fn have_all_runs_ended(&self) -> bool {
        let mut requests = self.wave.requests.iter().zip(&self.outcome.requests);
        requests.all(|(planned, outcome)| planned.run_of.is_none() || outcome.has_ended())
    }

    /// Submits the requests that are due, and the next one early if the engine has nothing to do.
    fn submit_arrivals(&mut self, step: usize) -> Result<()> {
        for (index, planned) in self.wave.requests.iter().enumerate().skip(self.index_of.len()) {
            if planned.arrival > step && !self.engine.is_idle() {
                break;
            }
            self.index_of.insert(self.engine.submit(planned.request.clone())?, index);
        }
        Ok(())
    }

    /// `batch` pairs each slot of the step with the index of its request.
    fn note_factors(&mut self, step: usize, batch: &[(usize, Slot)], threads: usize) {
        let (planned, outcomes) = (&self.wave.requests, &mut self.outcome.requests);
        let neighbours = batch.iter().map(|&(index, _)| &planned[index]).filter(|planned| planned.run_of.is_none());
        let shared = StepConditions {
            step,
            batch_size: batch.len(),
            neighbour_lengths: neighbours.map(|neighbour| neighbour.request.prompt.len()).collect(),
            is_under_way: batch.iter().any(|&(index, _)| !outcomes[index].rows.is_empty()),
            other_threads: Some(threads).filter(|&threads| threads != self.usual_threads),
        };
        for (place, &(index, slot)) in
            batch.iter().enumerate().filter(|(_, (index, _))| planned[*index].run_of.is_some())
        {
            let outcome = &mut outcomes[index];
            let run = RunInStep {
                place,
                slot,
                prompt_len: planned[index].request.prompt.len(),
                generated: outcome.completion.steps.len(),
                is_first_step: outcome.rows.is_empty(),
            };
            shared.note(&run, &mut outcome.conditions);
        }
        self.outcome.batch_sizes.insert(batch.len());
    }

    /// Gives each request its events and its rows, and preempts those whose time has come.
    fn advance(&mut self, step: usize, batch: &[(usize, Slot)], events: Vec<(RequestId, Event)>) {
        let outcomes = &mut self.outcome.requests;
        let mut new_tokens = vec![0_usize; outcomes.len()];
        for (id, event) in events {
            let index = self.index_of[&id];
            new_tokens[index] += usize::from(matches!(event, Event::Token(_)));
            outcomes[index].error = outcomes[index].completion.push(event).err();
        }
        let mut first_row = 0;
        for &(index, slot) in batch {
            let outcome = &mut outcomes[index];
            let right_guesses = new_tokens[index].saturating_sub(1);
            let positions = slot.start..slot.start + slot.rows - slot.drafts + right_guesses;
            outcome.rows.push(StepRows { step, first_row, positions });
            outcome.cached = outcome.cached.max(slot.cached);
            first_row += slot.rows;
            if self.preempt_after[index].is_some_and(|tokens| outcome.completion.steps.len() >= tokens) {
                self.preempt_after[index] = None;
                self.engine.preempt(slot.id);
            }
        }
    }
}

/// Returns the count that the device then has, since some devices ignore the request.
fn set_threads(engine: &mut Engine, threads: usize) -> Result<usize> {
    let model = engine.model_mut();
    if model.threads().is_some_and(|present| present != threads) {
        model.set_threads(threads)?;
    }
    Ok(model.threads().unwrap_or(1))
}
