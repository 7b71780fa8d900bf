//! The audit of an engine in this process.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use super::compare::{Comparison, Run, RunStep};
use super::plan::{Plan, Wave};
use super::setup::fields_of;
use super::stage::{FACTORS, perform};
use super::trace::{Take, first_operation};
use super::{Evidence, Findings, MAX_RUNS, Progress, Report, Setup, Subject, Untested, check_count};
use crate::Result;
use crate::engine::{Completion, Engine, Request};
use crate::model::Control;
use crate::ops::PAGE;
use crate::receipt::Job;

const MAX_BATCH: usize = 4096;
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
        check_count("runs", self.runs, MAX_RUNS)?;
        check_count("max_batch", self.max_batch, MAX_BATCH)?;
        check_count("max_tokens", self.job.parameters.max_tokens, usize::MAX)?;
        engine.check_idle()?;
        let setup = Setup::of(engine, self.control)?;
        let mut flow = ControlFlow::Continue(());
        let mut progress = |done| {
            flow?;
            flow = progress(Progress { done, total: self.runs });
            flow
        };
        // The control goes first, so that an interrupted audit has one.
        let control = (self.control == Control::Off).then(|| self.run_control(engine, &mut |_| progress(0)));
        let control = control.transpose()?;
        let findings = self.find(engine, &mut progress)?;
        let control = control.as_ref().unwrap_or(&findings).into();
        Ok(Report::new(setup, self.runs, findings, control))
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

    fn find(&self, engine: &mut Engine, progress: &mut dyn FnMut(usize) -> ControlFlow<()>) -> Result<Findings> {
        let usual = engine.model().control();
        engine.model_mut().set_control(self.control);
        let mut session = Session { engine, progress, runs: Runs::default() };
        let findings = session.audit(self);
        engine.model_mut().set_control(usual);
        findings
    }
}

#[derive(Default)]
struct Runs {
    comparison: Comparison,
    batch_sizes: BTreeSet<usize>,
    ended: usize,
    interrupted: bool,
    first: Option<Take>,
    first_diverged: Option<Take>,
}

struct Session<'a> {
    engine: &'a mut Engine,
    progress: &'a mut dyn FnMut(usize) -> ControlFlow<()>,
    runs: Runs,
}

impl Session<'_> {
    fn audit(&mut self, audit: &Audit) -> Result<Findings> {
        let request = Request { speculation: audit.speculation, ..audit.job.request() };
        self.runs.comparison.add_request(Subject {
            name: "the prompt".into(),
            prompt: audit.job.prompt.clone(),
            prompt_tokens: Some(request.prompt.len()),
            parameters: fields_of(&audit.job.parameters),
            outputs: Vec::new(),
        });
        let model = self.engine.model();
        let plan = Plan {
            request: &request,
            runs: audit.runs,
            max_batch: audit.max_batch,
            vocabulary: model.config().vocabulary,
            context: model.config().context.min(self.engine.counters().pages * PAGE),
            threads: model.device().threads(),
        };
        self.play(plan.first_wave())?;
        let length = self.runs.first.as_ref().map_or(1, Take::output_len);
        for wave in plan.later_waves(length) {
            if self.runs.interrupted {
                break;
            }
            self.play(wave)?;
        }
        self.conclude()
    }

    fn play(&mut self, wave: Wave) -> Result<()> {
        let Self { engine, progress, runs } = self;
        let performance = perform(engine, &wave, |parts| {
            let ended = wave.members.iter().zip(parts).filter(|(member, part)| member.is_run && part.has_ended());
            let flow = progress(runs.ended + ended.count());
            runs.interrupted |= flow.is_break();
            flow
        })?;
        runs.batch_sizes.extend(performance.batch_sizes);
        let mut worth_keeping = None;
        for (member, part) in performance.parts.iter().enumerate() {
            if !(wave.members[member].is_run && part.has_ended()) {
                continue;
            }
            runs.ended += 1;
            match &part.error {
                Some(error) if runs.first.is_none() => return Err(error.clone()),
                Some(error) => runs.comparison.fail(error.to_string()),
                None if runs.comparison.record(0, &run(&part.completion), &part.circumstances) || runs.ended == 1 => {
                    worth_keeping.get_or_insert(member);
                }
                None => {}
            }
        }
        if let Some(member) = worth_keeping {
            let place = if runs.first.is_none() { &mut runs.first } else { &mut runs.first_diverged };
            place.get_or_insert_with(|| Take::new(wave, &performance.parts, member));
        }
        Ok(())
    }

    fn conclude(&mut self) -> Result<Findings> {
        let Runs { comparison, batch_sizes, first, first_diverged, .. } = std::mem::take(&mut self.runs);
        let mut findings = comparison.findings(&FACTORS);
        findings.evidence = Evidence::Logits;
        findings.batch_sizes = Some(batch_sizes.into_iter().collect());
        findings.not_tested.push(Untested {
            factor: "other hardware".into(),
            reason: "repeat the audit on another machine, device or instruction set, and compare the digests".into(),
        });
        if let (Some(divergence), Some(first), Some(other)) = (&mut findings.first_divergence, first, first_diverged)
            && let Some(step) = divergence.step
        {
            divergence.operation = first_operation(self.engine, &first, &other, step)?;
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
