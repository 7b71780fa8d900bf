//! The sweep of an engine in this process.

use std::ops::ControlFlow;
use std::sync::mpsc;

use crate::Result;
use crate::audit::findings::FailureCounts;
use crate::audit::first_token::FirstLogits;
use crate::audit::limits::{check_count, check_sweep};
use crate::audit::progress::Progress;
use crate::audit::setup::{Setup, fields_of};
use crate::audit::sweep_report::{Sample, SweepReport, TemperatureRuns};
use crate::audit::words::token_text;
use crate::engine::{Completion, Engine, Request};
use crate::model::Probed;
use crate::ops::Sampling;
use crate::receipt::Job;

/// The requests that are queued at once. Each holds a copy of the prompt.
const QUEUED: usize = 4096;

/// One request, to be sampled several times at each of several temperatures.
///
/// ```
/// use samebits::audit::Sweep;
/// use samebits::checkpoint::Checkpoint;
/// use samebits::engine::Engine;
/// use samebits::receipt::{Job, Settings};
/// use samebits::text::Prompt;
///
/// let checkpoint = Checkpoint::open("random:tiny")?;
/// let mut engine = Engine::load(&checkpoint, samebits::Device::cpu()?)?;
/// let parameters = Settings { max_tokens: Some(4), ..Settings::default() }.resolve(&checkpoint)?;
/// let job = Job::new(Prompt::Text("Hello".into()), parameters, engine.tokenizer())?;
/// let report = Sweep::new(job).run(&mut engine, |_| std::ops::ControlFlow::Continue(()))?;
/// assert!(report.temperatures[2].distinct_answers > 1);
/// # Ok::<(), samebits::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Sweep {
    /// The prompt and its parameters. Only the temperature and the sample index change.
    pub job: Job,
    /// The temperatures, up to 100 of them.
    pub temperatures: Vec<f64>,
    /// The samples at each, up to 100,000.
    pub runs: usize,
    /// Whether the engine may use speculation, which changes no answer.
    pub speculation: bool,
}

impl Sweep {
    /// The default temperatures.
    pub const TEMPERATURES: [f64; 3] = [0.2, 0.8, 1.4];
    /// The default count of samples at each.
    pub const RUNS: usize = 20;

    /// A sweep with the defaults.
    pub fn new(job: Job) -> Self {
        Self { job, temperatures: Self::TEMPERATURES.into(), runs: Self::RUNS, speculation: true }
    }

    /// Runs the sweep on an idle engine. `progress` is called after each step.
    pub fn run(
        &self,
        engine: &mut Engine,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<SweepReport> {
        let request = Request { speculation: self.speculation, digests: false, ..self.job.request() };
        check_sweep(&self.temperatures, self.runs)?;
        check_count("max_tokens", request.max_tokens, usize::MAX)?;
        let sampling = |temperature| Sampling { temperature, ..request.sampling.clone() };
        let first = FirstLogits::new(first_logits(engine, &request.prompt)?, &request.prompt)?;
        let stages = self.temperatures.iter().map(|&temperature| first.stages(sampling(temperature)));
        let stages = stages.collect::<Result<Vec<_>>>()?;

        let total = self.temperatures.len() * self.runs;
        let nth_request = |index: usize| Request {
            sampling: sampling(self.temperatures[index / self.runs]),
            sample: (index % self.runs) as u64,
            ..request.clone()
        };
        let mut samples = vec![Vec::new(); self.temperatures.len()];
        let mut failures = FailureCounts::default();
        let mut flow = ControlFlow::Continue(());
        for start in (0..total).step_by(QUEUED) {
            let results = engine.complete_all((start..total).take(QUEUED).map(nth_request), |ended| {
                flow = progress(Progress { done: start + ended, total });
                flow
            })?;
            for (index, result) in (start..).zip(results) {
                match result {
                    Ok(completion) => samples[index / self.runs].extend(sample_if_finished(completion)),
                    Err(error) => failures.add(error.to_string()),
                }
            }
            if flow.is_break() {
                break;
            }
        }

        let mut parameters = fields_of(&self.job.parameters);
        parameters.retain(|name, _| name != "temperature" && name != "sample");
        let temperatures = self.temperatures.iter().zip(samples).zip(stages);
        Ok(SweepReport {
            version: SweepReport::VERSION,
            prompt: self.job.prompt.clone(),
            parameters,
            planned_runs: self.runs,
            first_tokens: first.likeliest(|token| token_text(engine.tokenizer(), token)),
            known_tokens: first.known_tokens(),
            temperatures: temperatures
                .map(|((&at, samples), stages)| TemperatureRuns::new(at, samples, stages))
                .collect(),
            failures: failures.into(),
            setup: Setup::of(engine, engine.model().control())?,
            command: None,
        })
    }
}

fn sample_if_finished(Completion { text, steps, finish, .. }: Completion) -> Option<Sample> {
    finish.map(|_| Sample { text, logprob: Some(steps.iter().map(|step| f64::from(step.logprob)).sum()) })
}

fn first_logits(engine: &mut Engine, prompt: &[u32]) -> Result<Vec<f32>> {
    let (sender, receiver) = mpsc::channel();
    engine.model_mut().set_probe(Some(Box::new(move |probed: Probed| {
        if probed.op.makes_logits() {
            sender.send(probed.values.to_vec()).expect("the receiver outlives the probe");
        }
    })));
    let completed = engine.complete(Request::new(prompt.into(), Sampling::greedy(), 1));
    engine.model_mut().set_probe(None);
    completed.map(|_| receiver.try_iter().last().unwrap_or_default())
}
