//! One prompt across temperatures: how many answers it has, and what the sampler does to its first token.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::mpsc;

use serde::{Deserialize, Serialize};

use super::setup::fields_of;
use super::{Failure, Progress, Setup, check_count, token_text};
use crate::Result;
use crate::engine::{Completion, Engine, Request};
use crate::model::{Op, Probed};
use crate::ops::{Sampler, Sampling};
use crate::receipt::Job;
use crate::reference::distribution;
use crate::text::Prompt;

const MAX_RUNS: usize = 100_000;
const MAX_TEMPERATURES: usize = 100;
/// The requests that are queued at once. Each holds a copy of the prompt.
const QUEUED: usize = 4096;
/// The first tokens that are followed through the sampler.
const SHOWN: usize = 6;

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

/// All that a sweep found, in the form that `sweep --json` writes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SweepReport {
    /// The version of this format, now 1. Later releases may add fields to it, but change none.
    pub version: u32,
    /// The prompt as it was given.
    pub prompt: Prompt,
    /// The settings that all runs share.
    pub parameters: serde_json::Map<String, serde_json::Value>,
    /// The runs that were to be made at each temperature.
    pub planned_runs: usize,
    /// The model's likeliest first tokens, if they can be known.
    pub first_tokens: Vec<FirstToken>,
    /// How many tokens the distributions are over: the vocabulary, or the few that a server reports.
    pub known_tokens: usize,
    /// The results at each temperature.
    pub temperatures: Vec<TemperatureRuns>,
    /// Runs that gave an error.
    pub failures: Vec<Failure>,
    /// What was sampled.
    pub setup: Setup,
    /// A shell command that repeats the sweep, if a command made it.
    pub command: Option<String>,
}

/// A token that the answer may start with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FirstToken {
    /// Its text.
    pub token: String,
    /// The model's own probability for it.
    pub probability: f64,
}

/// The runs at one temperature.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TemperatureRuns {
    /// The temperature.
    pub temperature: f64,
    /// The runs that finished.
    pub runs: usize,
    /// How many different texts they gave.
    pub distinct_answers: usize,
    /// Those texts, commonest first, and the likelier first among equals.
    pub answers: Vec<Answer>,
    /// The index of the answer with the lowest log-probability, or of the rarest if there are none.
    pub least_likely: Option<usize>,
    /// The first token's distribution after each stage of the sampler.
    pub first_token: Vec<Reshaping>,
}

/// One distinct text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    /// The text.
    pub text: String,
    /// The runs that gave it.
    pub count: usize,
    /// The sum of its tokens' log-probabilities under the model itself, if they are known.
    pub logprob: Option<f64>,
}

/// The first token's distribution after one stage of the sampler.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reshaping {
    /// `temperature`, `top_k`, `top_p` or `min_p`.
    pub stage: String,
    /// Its setting.
    pub value: f64,
    /// False if the sweep had this filter off. The figures then show what a usual setting would have done.
    pub applied: bool,
    /// The tokens that can still be drawn.
    pub tokens_kept: usize,
    /// The probability of each of [`SweepReport::first_tokens`].
    pub probabilities: Vec<f64>,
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
        self.validate(engine.model().config().vocabulary)?;
        let logits = first_logits(engine, &self.job.prompt_token_ids)?;
        let setup = Setup::of(engine, engine.model().control())?;
        let mut report = self.start(setup, &logits, |token| token_text(engine.tokenizer(), token))?;

        let total = self.temperatures.len() * self.runs;
        let request = |index: usize| Request {
            sampling: self.sampling(self.temperatures[index / self.runs]),
            sample: (index % self.runs) as u64,
            speculation: self.speculation,
            digests: false,
            ..self.job.request()
        };
        let mut answers = vec![Vec::new(); self.temperatures.len()];
        let mut flow = ControlFlow::Continue(());
        for start in (0..total).step_by(QUEUED) {
            let results = engine.complete_all((start..total).take(QUEUED).map(request), |ended| {
                flow = progress(Progress { done: start + ended, total });
                flow
            })?;
            for (index, result) in (start..).zip(results) {
                let Completion { text, steps, finish, .. } = result?;
                let logprob = steps.iter().map(|step| f64::from(step.logprob)).sum();
                answers[index / self.runs].extend(finish.map(|_| (text, Some(logprob))));
            }
            if flow.is_break() {
                break;
            }
        }
        report.temperatures.iter_mut().zip(answers).for_each(|(at, answers)| at.set_answers(answers));
        Ok(report)
    }

    pub(crate) fn validate(&self, vocabulary: usize) -> Result<()> {
        check_count("runs", self.runs, MAX_RUNS)?;
        check_count("the number of temperatures", self.temperatures.len(), MAX_TEMPERATURES)?;
        check_count("max_tokens", self.job.parameters.max_tokens, usize::MAX)?;
        self.temperatures.iter().try_for_each(|&temperature| self.sampling(temperature).validate(vocabulary))
    }

    pub(crate) fn sampling(&self, temperature: f64) -> Sampling {
        Sampling { temperature, ..self.job.parameters.sampling() }
    }

    /// A report that has no answers yet. `logits` are the first token's: all, some or none, each with a `name`.
    pub(crate) fn start(&self, setup: Setup, logits: &[f32], name: impl Fn(u32) -> String) -> Result<SweepReport> {
        let mut shown = Vec::new();
        if !logits.is_empty() {
            shown = self.distribution(logits, &Sampling::default())?;
            shown.truncate(SHOWN);
        }
        let runs = |&temperature: &f64| {
            let first_token = if shown.is_empty() { Vec::new() } else { self.reshape(logits, temperature, &shown)? };
            let (runs, distinct_answers, answers, least_likely) = Default::default();
            Ok(TemperatureRuns { temperature, runs, distinct_answers, answers, least_likely, first_token })
        };
        let mut parameters = fields_of(&self.job.parameters);
        parameters.retain(|name, _| name != "temperature" && name != "sample");
        Ok(SweepReport {
            version: 1,
            prompt: self.job.prompt.clone(),
            parameters,
            planned_runs: self.runs,
            first_tokens: shown.iter().map(|&(id, probability)| FirstToken { token: name(id), probability }).collect(),
            known_tokens: logits.len(),
            temperatures: self.temperatures.iter().map(runs).collect::<Result<_>>()?,
            failures: Vec::new(),
            setup,
            command: None,
        })
    }

    /// Turns the stages of the sampler on one by one, in its own order.
    fn reshape(&self, logits: &[f32], temperature: f64, shown: &[(u32, f64)]) -> Result<Vec<Reshaping>> {
        type Set = fn(&mut Sampling, f64);
        let own = self.sampling(temperature);
        let on = |value: f64, off: f64| Some(value).filter(|&value| value != off);
        let stages: [(&str, Option<f64>, f64, Set); 4] = [
            ("temperature", Some(temperature), 1.0, |sampling, value| sampling.temperature = value),
            ("top_k", on(own.top_k.into(), 0.0), 40.0, |sampling, value| sampling.top_k = value as u32),
            ("top_p", on(own.top_p, 1.0), 0.9, |sampling, value| sampling.top_p = value),
            ("min_p", on(own.min_p, 0.0), 0.05, |sampling, value| sampling.min_p = value),
        ];
        let mut so_far = Sampling { top_k: 0, top_p: 1.0, min_p: 0.0, ..own };
        let mut reshapings = Vec::new();
        for (stage, setting, usual, set) in stages {
            let (mut sampling, value, applied) = (so_far.clone(), setting.unwrap_or(usual), setting.is_some());
            set(&mut sampling, value);
            let kept: HashMap<u32, f64> = self.distribution(logits, &sampling)?.into_iter().collect();
            let probabilities = shown.iter().map(|(token, _)| kept.get(token).copied().unwrap_or(0.0)).collect();
            reshapings.push(Reshaping { stage: stage.into(), value, applied, tokens_kept: kept.len(), probabilities });
            if applied {
                so_far = sampling;
            }
        }
        Ok(reshapings)
    }

    fn distribution(&self, logits: &[f32], sampling: &Sampling) -> Result<Vec<(u32, f64)>> {
        distribution(logits, &Sampler::new(sampling, logits.len(), &self.job.prompt_token_ids, 0)?.draw())
    }
}

impl SweepReport {
    /// Whether every planned run finished.
    pub fn is_complete(&self) -> bool {
        self.temperatures.iter().all(|at| at.runs == self.planned_runs)
    }
}

impl TemperatureRuns {
    /// Counts the runs, each a text with its log-probability if that is known.
    pub(crate) fn set_answers(&mut self, runs: impl IntoIterator<Item = (String, Option<f64>)>) {
        let (mut answers, mut index_of) = (Vec::new(), HashMap::new());
        for (text, logprob) in runs {
            let index = *index_of.entry(text.clone()).or_insert_with(|| {
                answers.push(Answer { text, count: 0, logprob });
                answers.len() - 1
            });
            answers[index].count += 1;
        }
        let likelihood = |answer: &Answer| answer.logprob.unwrap_or(0.0);
        answers.sort_by(|a, b| likelihood(b).total_cmp(&likelihood(a)));
        answers.sort_by_key(|answer| Reverse(answer.count));
        self.least_likely =
            (0..answers.len()).rev().min_by(|&a, &b| likelihood(&answers[a]).total_cmp(&likelihood(&answers[b])));
        (self.runs, self.distinct_answers) = (answers.iter().map(|answer| answer.count).sum(), answers.len());
        self.answers = answers;
    }
}

fn first_logits(engine: &mut Engine, prompt: &[u32]) -> Result<Vec<f32>> {
    let (sender, receiver) = mpsc::channel();
    engine.model_mut().set_probe(Some(Box::new(move |probed: Probed| {
        if probed.op == Op::Logits {
            sender.send(probed.values.to_vec()).expect("the receiver outlives the probe");
        }
    })));
    let completed = engine.complete(Request::new(prompt.into(), Sampling::greedy(), 1));
    engine.model_mut().set_probe(None);
    completed.map(|_| receiver.try_iter().last().unwrap_or_default())
}
