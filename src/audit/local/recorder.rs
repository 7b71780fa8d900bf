//! Running a workload's waves, and comparing their runs.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;

use super::driver::run_wave;
use super::factors::FACTORS;
use super::trace::{RecordedRun, first_operation};
use super::workload::Wave;
use crate::Result;
use crate::audit::compare::{Comparison, Run, RunStep};
use crate::audit::findings::{AuditedRequest, Evidence, Findings};
use crate::audit::setup::fields_of;
use crate::engine::{Completion, Engine};
use crate::receipt::Job;

/// Is told how many runs have ended.
pub(super) type OnProgress<'a> = &'a mut dyn FnMut(usize) -> ControlFlow<()>;

/// What the waves so far have shown.
#[derive(Default)]
pub(super) struct Recorder {
    comparison: Comparison,
    batch_sizes: BTreeSet<usize>,
    ended_runs: usize,
    pub is_interrupted: bool,
    /// The first run of each request.
    first_runs: BTreeMap<usize, RecordedRun>,
    first_diverged: Option<RecordedRun>,
}

impl Recorder {
    /// Adds the next request.
    pub fn add(&mut self, name: &str, job: &Job) {
        let (name, prompt, tokens) = (name.into(), job.prompt.clone(), Some(job.prompt_token_ids.len()));
        self.comparison.add_request(AuditedRequest::new(name, prompt, tokens, fields_of(&job.parameters)));
    }

    /// The tokens that the first run of each request generated.
    pub fn lengths(&self) -> Vec<usize> {
        self.first_runs.values().map(RecordedRun::output_len).collect()
    }

    /// Runs waves, until they end or `progress` breaks.
    pub fn record(
        &mut self,
        engine: &mut Engine,
        waves: impl Iterator<Item = Wave>,
        progress: OnProgress,
    ) -> Result<()> {
        for wave in waves {
            if self.is_interrupted {
                break;
            }
            self.record_wave(engine, wave, progress)?;
        }
        Ok(())
    }

    fn record_wave(&mut self, engine: &mut Engine, wave: Wave, progress: OnProgress) -> Result<()> {
        let runs: Vec<(usize, usize)> =
            wave.requests.iter().enumerate().filter_map(|(index, planned)| Some((index, planned.run_of?))).collect();
        let outcome = run_wave(engine, &wave, |outcomes| {
            let flow =
                progress(self.ended_runs + runs.iter().filter(|&&(index, _)| outcomes[index].has_ended()).count());
            self.is_interrupted |= flow.is_break();
            flow
        })?;
        self.batch_sizes.extend(outcome.batch_sizes);

        let mut to_replay = None;
        for (index, request) in runs.into_iter().filter(|&(index, _)| outcome.requests[index].has_ended()) {
            let (ended, is_first) = (&outcome.requests[index], !self.first_runs.contains_key(&request));
            self.ended_runs += 1;
            match &ended.error {
                Some(error) if is_first => return Err(error.clone()),
                Some(error) => self.comparison.fail(error.to_string()),
                None => {
                    if self.comparison.record(request, &run(&ended.completion), &ended.conditions) || is_first {
                        to_replay.get_or_insert((index, request));
                    }
                }
            }
        }
        // A first run has a wave to itself.
        match to_replay {
            Some((index, request)) if !self.first_runs.contains_key(&request) => {
                self.first_runs.insert(request, RecordedRun::new(wave, &outcome.requests, index));
            }
            Some((index, _)) => {
                _ = self.first_diverged.get_or_insert_with(|| RecordedRun::new(wave, &outcome.requests, index))
            }
            None => {}
        }
        Ok(())
    }

    /// What was found. The earliest difference is replayed, to find its op.
    pub fn into_findings(self, engine: &mut Engine) -> Result<Findings> {
        let mut findings = self.comparison.findings(&FACTORS);
        findings.evidence = Evidence::Logits;
        findings.batch_sizes = Some(self.batch_sizes.into_iter().collect());
        if let Some(other) = self.first_diverged
            && let Some(divergence) = &mut findings.first_divergence
            && let Some(step) = divergence.step
        {
            divergence.operation = first_operation(engine, &self.first_runs[&divergence.request], &other, step)?;
        }
        Ok(findings)
    }
}

fn run(completion: &Completion) -> Run {
    let steps = completion.steps.iter().map(|step| RunStep {
        token: step.token.to_string(),
        logprob: step.logprob.into(),
        numbers: step.digest.expect("a run asks for digests"),
    });
    Run { evidence: Evidence::Logits, text: completion.text.clone(), steps: steps.collect(), digest: completion.digest }
}
