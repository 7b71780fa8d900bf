//! The audit of an engine in this process.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use super::driver::run_wave;
use super::factors::{BATCH_SIZE, FACTORS};
use super::trace::{RecordedRun, first_operation};
use super::workload::{Wave, Workload};
use crate::Result;
use crate::audit::compare::{Comparison, Run, RunStep};
use crate::audit::findings::{AuditedRequest, Evidence, Findings, Untested};
use crate::audit::limits::{MAX_AUDIT_RUNS, MAX_BATCH, check_count};
use crate::audit::progress::Progress;
use crate::audit::report::{ControlFindings, Report};
use crate::audit::setup::{Setup, fields_of};
use crate::engine::{Completion, Engine, Request};
use crate::model::Control;
use crate::receipt::Job;

/// The runs, largest batch and tokens of the control that goes with an audit, and of a second try if the first passes.
/// A real model's logits differ from the first step, but a small one's rounding to bf16 can hide it for a while.
const CONTROLS: [(usize, usize, usize); 2] = [(12, 20, 8), (100, 64, 256)];

/// One request, to be run many times while everything around it changes.
///
/// ```
/// use samebits::audit::{Audit, Verdict};
/// use samebits::checkpoint::Checkpoint;
/// use samebits::engine::Engine;
/// use samebits::receipt::{Job, Settings};
/// use samebits::text::Prompt;
///
/// let checkpoint = Checkpoint::open("random:tiny")?;
/// let mut engine = Engine::load(&checkpoint, samebits::Device::cpu()?)?;
/// let parameters = Settings { max_tokens: Some(20), ..Settings::default() }.resolve(&checkpoint)?;
/// let job = Job::new(Prompt::Text("Hello".into()), parameters, engine.tokenizer())?;
/// let audit = Audit { runs: 50, ..Audit::new(job) };
/// let report = audit.run(&mut engine, |_| std::ops::ControlFlow::Continue(()))?;
/// assert_eq!(report.verdict, Verdict::Identical);
/// # Ok::<(), samebits::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Audit {
    /// The prompt and its parameters.
    pub job: Job,
    /// How many times to run it.
    pub runs: usize,
    /// The most requests in a step, up to 4,096.
    pub max_batch: usize,
    /// Whether some of the runs use speculation.
    pub speculation: bool,
    /// The ops that are not to be batch-invariant. With none, a short control runs beside the audit.
    pub control: Control,
}

impl Audit {
    /// 1,000 runs in batches of up to 64.
    pub fn new(job: Job) -> Self {
        Self { job, runs: 1000, max_batch: 64, speculation: true, control: Control::Off }
    }

    /// Runs the audit on an idle engine. `progress` is called after each step.
    pub fn run(&self, engine: &mut Engine, mut progress: impl FnMut(Progress) -> ControlFlow<()>) -> Result<Report> {
        check_count("runs", self.runs, MAX_AUDIT_RUNS)?;
        check_count("max_batch", self.max_batch, MAX_BATCH)?;
        check_count("max_tokens", self.job.parameters.max_tokens, usize::MAX)?;
        engine.check_idle()?;
        let setup = Setup::of(engine, self.control)?;
        // Once the caller has said stop, it isn't asked again.
        let mut flow = ControlFlow::Continue(());
        let mut progress = |done| {
            flow?;
            flow = progress(Progress { done, total: self.runs });
            flow
        };
        // The control goes first, so that an interrupted audit has one.
        let control = match self.control {
            Control::Off => Some(self.run_control(engine, &mut |_| progress(0))?),
            _ => None,
        };
        let findings = self.find(engine, &mut progress)?;
        let control = ControlFindings::from(control.as_ref().unwrap_or(&findings));
        let doubt = doubt(&findings, &control);
        Ok(Report::new(setup, self.runs, findings, control, doubt))
    }

    fn run_control(&self, engine: &mut Engine, progress: &mut dyn FnMut(usize) -> ControlFlow<()>) -> Result<Findings> {
        let mut findings = Findings::default();
        for (runs, max_batch, max_tokens) in CONTROLS {
            let (runs, max_batch) = (self.runs.min(runs), self.max_batch.min(max_batch));
            let mut control = Self { runs, max_batch, control: Control::All, ..self.clone() };
            control.job.parameters.max_tokens = self.job.parameters.max_tokens.min(max_tokens);
            findings = control.find(engine, progress)?;
            if findings.diverged_runs > 0 || findings.runs < runs {
                break;
            }
        }
        Ok(findings)
    }

    /// Runs the workload, with the model's control set for as long as that takes.
    fn find(&self, engine: &mut Engine, progress: &mut dyn FnMut(usize) -> ControlFlow<()>) -> Result<Findings> {
        let usual = engine.model().control();
        engine.model_mut().set_control(self.control);
        let findings = self.run_workload(engine, progress);
        engine.model_mut().set_control(usual);
        findings
    }

    fn run_workload(
        &self,
        engine: &mut Engine,
        progress: &mut dyn FnMut(usize) -> ControlFlow<()>,
    ) -> Result<Findings> {
        let request = Request { speculation: self.speculation, ..self.job.request() };
        let mut recorder = Recorder::default();
        recorder.comparison.add_request(AuditedRequest {
            name: "the prompt".into(),
            prompt: self.job.prompt.clone(),
            prompt_tokens: Some(request.prompt.len()),
            parameters: fields_of(&self.job.parameters),
            outputs: Vec::new(),
        });
        let model = engine.model();
        let workload = Workload {
            request: &request,
            runs: self.runs,
            max_batch: self.max_batch,
            vocabulary: model.config().vocabulary,
            context: engine.capacity(),
            threads: model.threads().unwrap_or(1),
        };
        recorder.record(engine, workload.first_wave(), progress)?;
        let length = recorder.first.as_ref().map_or(1, RecordedRun::output_len);
        for wave in workload.later_waves(length) {
            if recorder.interrupted {
                break;
            }
            recorder.record(engine, wave, progress)?;
        }
        recorder.into_findings(engine)
    }
}

/// Why runs that all finished and agree would still prove too little.
fn doubt(findings: &Findings, control: &ControlFindings) -> Option<String> {
    if control.first_divergence.is_none() {
        Some("the control, which is not batch-invariant, passed too, so this workload can't catch a fault".into())
    } else if !findings.has_tested(BATCH_SIZE.name) {
        // The control can fail by chunks of the prompt alone.
        Some("no run shared a batch with another request, so batching was not tested".into())
    } else {
        None
    }
}

/// What the waves so far have shown.
#[derive(Default)]
struct Recorder {
    comparison: Comparison,
    batch_sizes: BTreeSet<usize>,
    ended_runs: usize,
    interrupted: bool,
    first: Option<RecordedRun>,
    first_diverged: Option<RecordedRun>,
}

impl Recorder {
    /// Runs a wave and compares its runs.
    fn record(
        &mut self,
        engine: &mut Engine,
        wave: Wave,
        progress: &mut dyn FnMut(usize) -> ControlFlow<()>,
    ) -> Result<()> {
        let runs: Vec<usize> = (0..wave.requests.len()).filter(|&index| wave.requests[index].is_run).collect();
        let outcome = run_wave(engine, &wave, |outcomes| {
            let flow = progress(self.ended_runs + runs.iter().filter(|&&index| outcomes[index].has_ended()).count());
            self.interrupted |= flow.is_break();
            flow
        })?;
        self.batch_sizes.extend(outcome.batch_sizes);

        let mut to_replay = None;
        for index in runs.into_iter().filter(|&index| outcome.requests[index].has_ended()) {
            let ended = &outcome.requests[index];
            self.ended_runs += 1;
            match &ended.error {
                Some(error) if self.first.is_none() => return Err(error.clone()),
                Some(error) => self.comparison.fail(error.to_string()),
                None => {
                    let diverged = self.comparison.record(0, &run(&ended.completion), &ended.conditions);
                    if diverged || self.first.is_none() {
                        to_replay.get_or_insert(index);
                    }
                }
            }
        }
        if let Some(index) = to_replay {
            let place = if self.first.is_none() { &mut self.first } else { &mut self.first_diverged };
            place.get_or_insert_with(|| RecordedRun::new(wave, &outcome.requests, index));
        }
        Ok(())
    }

    fn into_findings(self, engine: &mut Engine) -> Result<Findings> {
        let mut findings = self.comparison.findings(&FACTORS);
        findings.evidence = Evidence::Logits;
        findings.batch_sizes = Some(self.batch_sizes.into_iter().collect());
        if self.first.as_ref().is_some_and(|first| first.output_len() == 1) {
            findings.not_tested.push(Untested {
                factor: "decoding".into(),
                reason: "the output ended at its first token, so only the prompt was computed".into(),
            });
        }
        findings.not_tested.push(Untested {
            factor: "other hardware".into(),
            reason: "repeat the audit on another machine, device or instruction set, and compare the digests".into(),
        });
        if let (Some(first), Some(other)) = (self.first, self.first_diverged)
            && let Some(divergence) = &mut findings.first_divergence
            && let Some(step) = divergence.step
        {
            divergence.operation = first_operation(engine, &first, &other, step)?;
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
