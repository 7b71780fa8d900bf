//! From an entry of the input to a job for each of its outputs.

use std::collections::BTreeSet;
use std::ops::Range;

use super::seeds::Seeds;
use super::{Asked, Entry, Origin, Stated};
use crate::checkpoint::Checkpoint;
use crate::engine::{Engine, Request};
use crate::receipt::{Job, LogprobOptions, Parameters, Settings};
use crate::text::{Framing, Prompt, Tokenizer};
use crate::{Error, Result};

/// The most samples of one prompt.
pub const MAX_SAMPLES: u64 = 1 << 20;
/// `max_tokens`, unless the prompt, the job or the model says otherwise.
pub const DEFAULT_TOKENS: usize = 512;

/// What applies to all the prompts of a job.
pub struct Batch {
    pub(super) framing: Framing,
    /// The job's own settings, then the model's, then the last resort.
    pub(super) defaults: Settings,
    pub(super) samples: u64,
    pub(super) seeds: Seeds,
    lists: LogprobOptions,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
}

/// A prompt that has been read, but not yet tokenized.
pub struct Task {
    /// Which prompt it is.
    pub origin: Origin,
    pub(super) work: Result<Work>,
    /// The samples that an earlier run made.
    pub(super) done: BTreeSet<u64>,
}

/// What a prompt asks for.
pub(super) struct Work {
    pub prompt: Prompt,
    pub parameters: Parameters,
    /// Whether the seed in `parameters` only stands in for one from the job.
    pub needs_seed: bool,
    pub samples: u64,
    pub lists: LogprobOptions,
}

/// One output to make, or why its prompt can't be run.
pub struct Output {
    /// Which prompt it is for.
    pub origin: Origin,
    /// Which of the prompt's samples it is.
    pub sample: u64,
    /// What to compute.
    pub job: Result<Job>,
    /// The lists of log-probabilities that its record has.
    pub lists: LogprobOptions,
    pub(super) tokenizer: Tokenizer,
}

/// The outputs of one prompt: each sample that is left, or one error.
pub struct Outputs {
    origin: Origin,
    job: Result<Job>,
    lists: LogprobOptions,
    tokenizer: Tokenizer,
    samples: Range<u64>,
    done: BTreeSet<u64>,
}

impl Batch {
    /// A job on this engine's model. Prompts that sample and state no seed get theirs from `drawn_seed`.
    pub fn new(engine: &Engine, framing: Framing, settings: Settings, samples: u64, drawn_seed: u64) -> Result<Self> {
        let (checkpoint, tokenizer) = (engine.model().checkpoint().clone(), engine.tokenizer().clone());
        let last_resort = Settings { max_tokens: Some(DEFAULT_TOKENS), ..Settings::default() };
        let defaults = settings.or(Settings::recommended(&checkpoint)?).or(last_resort);
        Ok(Self {
            framing,
            defaults,
            samples,
            seeds: Seeds::new(drawn_seed),
            lists: LogprobOptions::default(),
            checkpoint,
            tokenizer,
        })
    }

    /// The same job, with these lists of log-probabilities for the prompts that don't say.
    #[must_use]
    pub fn with_lists(self, lists: LogprobOptions) -> Self {
        Self { lists, ..self }
    }

    /// The parameters of a first prompt that has none of its own.
    pub fn default_parameters(&self) -> Result<Parameters> {
        self.resolve(self.defaults.clone())
    }

    /// Reads the entry at this place in the input. A fault is the task's own.
    pub fn read(&self, index: usize, entry: &Entry) -> Task {
        let Asked { origin, request } = Asked::read(index, entry, &self.framing, Some(&self.tokenizer));
        let work = request.and_then(|Stated { prompt, settings, samples, lists }| {
            Ok(Work { lists: lists.or(self.lists), ..self.work(prompt, settings.or(self.defaults.clone()), samples)? })
        });
        Task { origin, work, done: BTreeSet::new() }
    }

    /// Gives a task its seed, and tokenizes it.
    pub fn start(&mut self, Task { origin, work, done }: Task) -> Outputs {
        let (samples, lists) = work.as_ref().map_or((1, self.lists), |work| (work.samples, work.lists));
        let job = work.and_then(|Work { prompt, mut parameters, needs_seed, .. }| {
            if needs_seed {
                parameters.seed = self.seeds.draw(origin.index, &prompt);
            }
            Job::new(prompt, parameters, &self.tokenizer)
        });
        // The one error follows any samples that there are.
        let samples = if job.is_ok() { 0..samples } else { MAX_SAMPLES..MAX_SAMPLES + 1 };
        Outputs { origin, job, lists, tokenizer: self.tokenizer.clone(), samples, done }
    }

    pub(super) fn work(&self, prompt: Prompt, settings: Settings, samples: Option<u64>) -> Result<Work> {
        let (needs_seed, samples) = (settings.needs_seed(), samples.unwrap_or(self.samples));
        Ok(Work { prompt, parameters: self.resolve(settings)?, needs_seed, samples, lists: self.lists })
    }

    fn resolve(&self, settings: Settings) -> Result<Parameters> {
        let seed = if settings.needs_seed() { Some(self.seeds.job()) } else { settings.seed };
        let config = self.checkpoint.config();
        Settings { seed, ..settings }.or_neutral(config.context, config.vocabulary)
    }
}

impl Task {
    /// Whether it samples and states no seed, so that its job draws one.
    pub fn needs_seed(&self) -> bool {
        self.work.as_ref().is_ok_and(|work| work.needs_seed)
    }
}

impl Outputs {
    /// Why the prompt can't be run, if it can't.
    pub fn error(&self) -> Option<&Error> {
        self.job.as_ref().err()
    }
}

impl Iterator for Outputs {
    type Item = Output;

    fn next(&mut self) -> Option<Output> {
        let sample = self.samples.find(|sample| !self.done.contains(sample))?;
        let job = self.job.as_ref().map(|job| job.sample(sample)).map_err(Error::clone);
        Some(Output { origin: self.origin.clone(), sample, job, lists: self.lists, tokenizer: self.tokenizer.clone() })
    }
}

impl Output {
    /// The engine's request, with the digests that a receipt needs.
    pub fn request(&self) -> Result<Request> {
        self.job.as_ref().map(|job| self.lists.add_to(job.request())).map_err(Error::clone)
    }
}
