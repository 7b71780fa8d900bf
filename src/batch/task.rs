//! From an entry of the input to a job for each of its outputs.

use std::collections::BTreeSet;
use std::ops::Range;

use super::origin::{self, Origin};
use super::seeds::Seeds;
use crate::checkpoint::Checkpoint;
use crate::engine::{Engine, Request};
use crate::receipt::{Job, Parameters, Settings};
use crate::request::{Cause, Fields, Member, PROMPT_KEYS, Refusal};
use crate::text::{Framing, Prompt, Tokenizer};
use crate::{Error, Result};

/// The most samples of one prompt.
pub const MAX_SAMPLES: u64 = 1 << 20;
/// `max_tokens`, unless the prompt, the job or the model says otherwise.
const DEFAULT_TOKENS: usize = 512;

/// One prompt of the input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    /// Its text.
    Text(String),
    /// A JSON object with the prompt and its settings, or a line of OpenAI's Batch form.
    Json(String),
    /// Why it can't be read.
    Unreadable(String),
}

/// What applies to all the prompts of a job.
pub struct Batch {
    pub(super) framing: Framing,
    /// The job's own settings, then the model's, then the last resort.
    pub(super) defaults: Settings,
    pub(super) samples: u64,
    pub(super) seeds: Seeds,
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
    pub prompt_logprobs: Option<usize>,
}

/// One output to make, or why its prompt can't be run.
pub struct Output {
    /// Which prompt it is for.
    pub origin: Origin,
    /// Which of the prompt's samples it is.
    pub sample: u64,
    /// What to compute.
    pub job: Result<Job>,
    /// How many of the likeliest tokens its record lists at each token of the prompt, if it scores the prompt.
    pub prompt_logprobs: Option<usize>,
    pub(super) tokenizer: Tokenizer,
}

/// The outputs of one prompt: each sample that is left, or one error.
pub struct Outputs {
    origin: Origin,
    job: Result<Job>,
    prompt_logprobs: Option<usize>,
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
        Ok(Self { framing, defaults, samples, seeds: Seeds::new(drawn_seed), checkpoint, tokenizer })
    }

    /// The parameters of a first prompt that has none of its own.
    pub fn default_parameters(&self) -> Result<Parameters> {
        self.resolve(self.defaults.clone())
    }

    /// Reads the entry at this place in the input. A fault is the task's own.
    pub fn read(&self, index: usize, entry: &Entry) -> Task {
        let mut origin = Origin { index, ..Origin::default() };
        let work = match entry {
            Entry::Text(text) => self
                .framing
                .text(text, &self.tokenizer)
                .and_then(|prompt| self.work(prompt, self.defaults.clone(), None)),
            Entry::Json(json) => self.read_json(json, &mut origin),
            Entry::Unreadable(cause) => Err(Error::Request(cause.clone())),
        };
        Task { origin, work, done: BTreeSet::new() }
    }

    /// Gives a task its seed, and tokenizes it.
    pub fn start(&mut self, Task { origin, work, done }: Task) -> Outputs {
        let (samples, prompt_logprobs) = work.as_ref().map_or((1, None), |work| (work.samples, work.prompt_logprobs));
        let job = work.and_then(|Work { prompt, mut parameters, needs_seed, .. }| {
            if needs_seed {
                parameters.seed = self.seeds.draw(origin.index, &prompt);
            }
            Job::new(prompt, parameters, &self.tokenizer)
        });
        // The one error follows any samples that there are.
        let samples = if job.is_ok() { 0..samples } else { MAX_SAMPLES..MAX_SAMPLES + 1 };
        Outputs { origin, job, prompt_logprobs, tokenizer: self.tokenizer.clone(), samples, done }
    }

    fn read_json(&self, json: &str, origin: &mut Origin) -> Result<Work> {
        let mut line = Fields::parse(json.as_bytes())?;
        origin.id = line.take_raw("id").as_deref().map(origin::one_line);
        origin.custom_id = line.take_raw("custom_id").as_deref().map(origin::one_line);
        let mut extra = Vec::new();
        let (mut fields, framing) =
            if line.has("body") && line.has("url") && !PROMPT_KEYS.iter().any(|key| line.has(key)) {
                self.open_batch_line(line, &mut extra)?
            } else {
                (line, self.framing.clone())
            };
        // Each part is taken before any is judged, so that a line that fails still carries its other keys.
        let prompt = fields.prompt(&framing, &self.tokenizer);
        let (settings, samples) = (fields.settings(), fields.count("n", 1..=MAX_SAMPLES as usize));
        let prompt_logprobs = fields.prompt_logprobs();
        for (key, value) in fields.own_keys() {
            // A Batch line may have one key both beside its body and in it.
            let is_taken = extra.iter().any(|(outer, _)| *outer == key);
            extra.push((if is_taken { format!("body.{key}") } else { key }, value));
        }
        origin.extra = origin::object(&extra);
        let (prompt, settings, samples, prompt_logprobs) = (prompt?, settings?, samples?, prompt_logprobs?);
        fields.check_rest()?;
        let work = self.work(prompt, settings.or(self.defaults.clone()), samples.map(|samples| samples as u64))?;
        Ok(Work { prompt_logprobs, ..work })
    }

    /// The request inside a line of OpenAI's Batch form, and the framing that a server would give it.
    fn open_batch_line(&self, mut line: Fields, extra: &mut Vec<Member>) -> Result<(Fields, Framing), Refusal> {
        line.take_raw("method");
        let framing = match line.require::<String>("url")?.as_str() {
            "/v1/chat/completions" => self.framing.clone(),
            "/v1/completions" => Framing { raw: true, ..Framing::default() },
            _ => return Err(Refusal::new(Cause::Value, "url", "must be /v1/chat/completions or /v1/completions")),
        };
        let mut body: Fields = line.require("body")?;
        // As on the server, any name is answered. The receipt names the real model, and always has log-probabilities.
        for key in ["model", "stream", "stream_options", "logprobs"] {
            body.take_raw(key);
        }
        extra.extend(line.own_keys());
        line.check_rest().map(|()| (body, framing))
    }

    pub(super) fn work(&self, prompt: Prompt, settings: Settings, samples: Option<u64>) -> Result<Work> {
        let (needs_seed, samples) = (settings.needs_seed(), samples.unwrap_or(self.samples));
        Ok(Work { prompt, parameters: self.resolve(settings)?, needs_seed, samples, prompt_logprobs: None })
    }

    fn resolve(&self, settings: Settings) -> Result<Parameters> {
        let seed = if settings.needs_seed() { Some(self.seeds.job()) } else { settings.seed };
        let config = self.checkpoint.config();
        Settings { seed, ..settings }.or_neutral(config.context, config.vocabulary)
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
        Some(Output {
            origin: self.origin.clone(),
            sample,
            job,
            prompt_logprobs: self.prompt_logprobs,
            tokenizer: self.tokenizer.clone(),
        })
    }
}

impl Output {
    /// The engine's request, with the digests that a receipt needs.
    pub fn request(&self) -> Result<Request> {
        let request = self.job.as_ref().map(Job::request).map_err(Error::clone)?;
        Ok(Request {
            score_prompt: self.prompt_logprobs.is_some(),
            top_logprobs: self.prompt_logprobs.unwrap_or(0),
            ..request
        })
    }
}
