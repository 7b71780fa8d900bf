//! The audit of an engine in this process.

use std::ops::ControlFlow;

use super::factors::BATCH_SIZE;
use super::long;
use super::recorder::{OnProgress, Recorder};
use super::workload::Workload;
use crate::Result;
use crate::audit::findings::{Findings, Untested};
use crate::audit::limits::{MAX_AUDIT_RUNS, MAX_BATCH, MAX_PROMPTS, check_count};
use crate::audit::progress::Progress;
use crate::audit::report::{ControlFindings, Report};
use crate::audit::setup::Setup;
use crate::audit::words::counted;
use crate::engine::{Engine, Request};
use crate::model::Control;
use crate::receipt::Job;

/// The runs, largest batch and tokens of the control that goes with an audit, and of a second try if the first passes.
/// A real model's logits differ from the first step, but a small one's rounding to bf16 can hide it for a while.
const CONTROLS: [(usize, usize, usize); 2] = [(12, 20, 8), (100, 64, 256)];

const INTERRUPTED: &str = "the audit was interrupted";

/// One request or several, to be run many times while everything around them changes.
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
    /// What the report calls it.
    pub name: String,
    /// Further requests, each after its name.
    pub others: Vec<(String, Job)>,
    /// How many runs to spread over the requests.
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
        Self {
            job,
            name: "the prompt".into(),
            others: Vec::new(),
            runs: 1000,
            max_batch: 64,
            speculation: true,
            control: Control::Off,
        }
    }

    /// Runs the audit on an idle engine. `progress` is called after each step.
    pub fn run(&self, engine: &mut Engine, mut progress: impl FnMut(Progress) -> ControlFlow<()>) -> Result<Report> {
        check_count("runs", self.runs, MAX_AUDIT_RUNS)?;
        check_count("max_batch", self.max_batch, MAX_BATCH)?;
        check_count("max_tokens", self.job.parameters.max_tokens, usize::MAX)?;
        check_count("the number of prompts", 1 + self.others.len(), MAX_PROMPTS)?;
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
        let findings = self.with_control(engine, |engine| {
            let mut findings = self.run_workload(engine, &mut progress)?;
            self.add_long_context(engine, &mut findings, &mut |_| progress(self.runs))?;
            let elsewhere = "repeat the audit on another machine, device or instruction set, and compare the digests";
            findings.not_tested.push(untested("other hardware", elsewhere));
            Ok(findings)
        })?;
        let control = ControlFindings::from(control.as_ref().unwrap_or(&findings));
        let doubt = doubt(&findings, &control);
        Ok(Report::new(setup, self.runs, findings, control, doubt))
    }

    fn run_control(&self, engine: &mut Engine, progress: OnProgress) -> Result<Findings> {
        let mut findings = Findings::default();
        for (runs, max_batch, max_tokens) in CONTROLS {
            let (runs, max_batch) = (self.runs.min(runs), self.max_batch.min(max_batch));
            let (speculation, control) = (self.speculation, Control::All);
            let mut control = Self { runs, max_batch, speculation, control, ..Self::new(self.job.clone()) };
            control.job.parameters.max_tokens = self.job.parameters.max_tokens.min(max_tokens);
            findings = control.with_control(engine, |engine| control.run_workload(engine, progress))?;
            if findings.diverged_runs > 0 || findings.runs < runs {
                break;
            }
        }
        Ok(findings)
    }

    /// Sets the model's control for as long as `find` takes.
    fn with_control(
        &self,
        engine: &mut Engine,
        find: impl FnOnce(&mut Engine) -> Result<Findings>,
    ) -> Result<Findings> {
        let usual = engine.model().control();
        engine.model_mut().set_control(self.control);
        let findings = find(engine);
        engine.model_mut().set_control(usual);
        findings
    }

    fn run_workload(&self, engine: &mut Engine, progress: OnProgress) -> Result<Findings> {
        let mut recorder = Recorder::default();
        self.jobs().for_each(|(name, job)| recorder.add(name, job));
        let requests: Vec<Request> = self.jobs().map(|(_, job)| self.request(job)).collect();
        let workload = self.workload(engine, &requests);
        recorder.record(engine, workload.first_waves(), progress)?;
        let lengths = recorder.lengths();
        if lengths.len() == requests.len() {
            recorder.record(engine, workload.later_waves(&lengths), progress)?;
        }
        let mut findings = recorder.into_findings(engine)?;
        if lengths.iter().max() == Some(&1) {
            let reason = "the output ended at its first token, so only the prompt was computed";
            findings.not_tested.push(untested("decoding", reason));
        }
        Ok(findings)
    }

    /// Runs the long request, or notes why it shows nothing. `progress` breaks at once if it has broken before.
    fn add_long_context(&self, engine: &mut Engine, findings: &mut Findings, progress: OnProgress) -> Result<()> {
        let long = match long::job(self.runs, engine.capacity(), engine.model().config().vocabulary) {
            Ok(_) if progress(0).is_break() => Err(INTERRUPTED.into()),
            Ok(job) => self.run_long(engine, &job, progress)?,
            Err(reason) => Err(reason),
        };
        match long {
            Ok(long) => findings.add_long_context(long),
            Err(reason) => findings.not_tested.push(untested("long contexts", &reason)),
        }
        Ok(())
    }

    /// What the long request's runs show, or why they show nothing.
    fn run_long(&self, engine: &mut Engine, job: &Job, progress: OnProgress) -> Result<Result<Findings, String>> {
        let (requests, mut recorder) = ([self.request(job)], Recorder::default());
        recorder.add(&format!("a prompt of {}", counted(job.prompt_token_ids.len(), "random token")), job);
        let workload = self.workload(engine, &requests);
        recorder.record(engine, workload.first_waves().chain(workload.long_waves(long::OUTPUT_TOKENS)), progress)?;
        let is_interrupted = recorder.is_interrupted;
        let findings = recorder.into_findings(engine)?;
        Ok(match findings.failures.first() {
            _ if findings.diverged_runs > 0 => Ok(findings),
            _ if is_interrupted => Err(INTERRUPTED.into()),
            Some(failure) => Err(format!("a run failed: {}", failure.error)),
            None => Ok(findings),
        })
    }

    fn jobs(&self) -> impl Iterator<Item = (&str, &Job)> {
        [(&*self.name, &self.job)].into_iter().chain(self.others.iter().map(|(name, job)| (&**name, job)))
    }

    fn request(&self, job: &Job) -> Request {
        Request { speculation: self.speculation, ..job.request() }
    }

    fn workload<'a>(&self, engine: &Engine, requests: &'a [Request]) -> Workload<'a> {
        let model = engine.model();
        Workload {
            requests,
            runs: self.runs,
            max_batch: self.max_batch,
            vocabulary: model.config().vocabulary,
            context: engine.capacity(),
            threads: model.device().threads(),
        }
    }
}

fn untested(factor: &str, reason: &str) -> Untested {
    Untested { factor: factor.into(), reason: reason.into() }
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
