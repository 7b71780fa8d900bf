//! Finding the op in which two runs first differ, by replaying their waves with a probe on every op.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use super::driver::{RequestOutcome, StepRows, run_wave};
use super::workload::Wave;
use crate::Result;
use crate::audit::findings::Operation;
use crate::audit::words::token_text;
use crate::engine::Engine;
use crate::model::{Op, Probed};
use crate::numerics::digest::Digest;
use crate::reference::sample::ranking;

/// A run with all that it takes to replay it.
pub(super) struct RecordedRun {
    wave: Wave,
    /// Its index among the wave's requests.
    index: usize,
    /// Its prompt and output.
    tokens: Vec<u32>,
    /// The rows that its result rests on, in order of step.
    rows: Vec<StepRows>,
}

impl RecordedRun {
    pub fn new(wave: Wave, outcomes: &[RequestOutcome], index: usize) -> Self {
        let tokens_of =
            |index: usize| [&wave.requests[index].request.prompt[..], &outcomes[index].completion.token_ids()].concat();
        let tokens = tokens_of(index);
        let mut rows = outcomes[index].rows.clone();
        // What it took from the prefix cache was computed by others, and a difference may have arisen there.
        let cached = tokens.iter().take(outcomes[index].cached);
        for other in (0..outcomes.len()).filter(|&other| other != index && wave.requests[other].request.prefix_cache) {
            let shared = cached.clone().zip(tokens_of(other)).take_while(|(ours, theirs)| *ours == theirs).count();
            let within = |theirs: &StepRows| StepRows {
                positions: theirs.positions.start..theirs.positions.end.min(shared),
                ..*theirs
            };
            rows.extend(outcomes[other].rows.iter().map(within).filter(|rows| !rows.positions.is_empty()));
        }
        rows.sort_by_key(|rows| rows.step);
        Self { wave, index, tokens, rows }
    }

    /// The tokens that it generated.
    pub fn output_len(&self) -> usize {
        self.tokens.len() - self.prompt_len()
    }

    fn prompt_len(&self) -> usize {
        self.wave.requests[self.index].request.prompt.len()
    }
}

/// One op's output for one token. An output depends only on outputs at sites that sort before its own, so the first
/// site that differs had the same inputs in both runs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Site {
    position: u32,
    /// The op's place in the forward pass.
    index: usize,
}

/// What a replay shows of one site.
struct SiteOutput<'a> {
    site: Site,
    layer: Option<usize>,
    op: Op,
    row: &'a [f32],
}

/// A run's output at the first site that differs.
struct Origin {
    site: Site,
    layer: Option<usize>,
    op: Op,
    row: Vec<f32>,
}

/// What is kept of a replay.
#[derive(Default)]
struct KeptRows {
    origin: Option<Origin>,
    /// The logits of the step that differs.
    logits: Vec<f32>,
}

/// The op behind the first difference of `other` from `first`, which is in generated step number `step`. `None` if
/// the difference doesn't recur.
pub(super) fn first_operation(
    engine: &mut Engine,
    first: &RecordedRun,
    other: &RecordedRun,
    step: usize,
) -> Result<Option<Operation>> {
    let last_position = (first.prompt_len() - 1 + step) as u32;
    // Keeping every row would take gigabytes for a long prompt, so the first run is replayed twice.
    let digests = replay(engine, first, step, |digests: &mut BTreeMap<Site, [u8; 8]>, output| {
        digests.insert(output.site, short_digest(output.row));
    })?;
    let keep = move |kept: &mut KeptRows, SiteOutput { site, layer, op, row }: SiteOutput, is_origin: bool| {
        if is_origin {
            kept.origin = Some(Origin { site, layer, op, row: row.to_vec() });
        }
        if op.makes_logits() && site.position == last_position {
            kept.logits = row.to_vec();
        }
    };
    let theirs = replay(engine, other, step, move |kept: &mut KeptRows, output| {
        let site = output.site;
        let is_earlier = site.position <= last_position && kept.origin.as_ref().is_none_or(|origin| site < origin.site);
        let is_origin = is_earlier && digests.get(&site).is_some_and(|&digest| digest != short_digest(output.row));
        keep(kept, output, is_origin);
    })?;
    let Some(Origin { site, layer, op, row: their_row }) = theirs.origin else { return Ok(None) };
    let ours = replay(engine, first, step, move |kept: &mut KeptRows, output| {
        let is_origin = output.site == site;
        keep(kept, output, is_origin);
    })?;
    let Some(Origin { row: our_row, .. }) = ours.origin else { return Ok(None) };

    let position = site.position as usize;
    let ranked: Vec<f64> = ranking(&ours.logits).into_iter().take(2).map(|id| ours.logits[id].into()).collect();
    Ok(Some(Operation {
        position,
        token: token_text(engine.tokenizer(), first.tokens[position]),
        layer,
        op: op.name().into(),
        elements: our_row.len(),
        differing: differences(&our_row, &their_row).count(),
        largest_difference: differences(&our_row, &their_row).fold(0.0, f64::max),
        largest_logit_difference: differences(&ours.logits, &theirs.logits).fold(0.0, f64::max),
        margin: if let [top, second] = ranked[..] { top - second } else { 0.0 },
    }))
}

fn short_digest(row: &[f32]) -> [u8; 8] {
    *Digest::of_logits(row).0.first_chunk().expect("a digest has 32 bytes")
}

fn differences(a: &[f32], b: &[f32]) -> impl Iterator<Item = f64> {
    a.iter().zip(b).filter(|(a, b)| a.to_bits() != b.to_bits()).map(|(&a, &b)| (f64::from(a) - f64::from(b)).abs())
}

/// Runs the wave of `run` until `run` has generated step number `step`, and shows `see` each of its rows.
fn replay<State: Default + Send + 'static>(
    engine: &mut Engine,
    run: &RecordedRun,
    step: usize,
    see: impl Fn(&mut State, SiteOutput) + Send + 'static,
) -> Result<State> {
    let state = Arc::new(Mutex::new(State::default()));
    let (shared, rows, mut passes) = (state.clone(), run.rows.clone(), 0);
    engine.model_mut().set_probe(Some(Box::new(move |probed: Probed| {
        // Each step of the engine is one forward pass.
        passes += usize::from(probed.index == 0);
        let mut state = shared.lock().expect("only this probe takes the lock");
        let from_now = &rows[rows.partition_point(|rows| rows.step + 1 < passes)..];
        let now = from_now.iter().take_while(|rows| rows.step + 1 == passes);
        for (row, position) in now.flat_map(|rows| (rows.first_row as u32..).zip(rows.positions.clone())) {
            if let Some(values) = probed.row(row) {
                let site = Site { position: position as u32, index: probed.index };
                see(&mut state, SiteOutput { site, layer: probed.layer, op: probed.op, row: values });
            }
        }
    })));
    let replayed = run_wave(engine, &run.wave, |outcomes| {
        let has_step = outcomes[run.index].completion.steps.len() > step;
        if has_step { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    engine.model_mut().set_probe(None);
    replayed.map(|_| std::mem::take(&mut *state.lock().expect("the probe is gone")))
}
