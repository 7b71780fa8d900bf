//! The engine. Prompts, receipts and reports cross as JSON, in the forms that the command reads and writes.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Mutex;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use samebits::audit::{Audit, DEFAULT_TOKENS, Progress};
use samebits::batch::{Batch, Entry, Output, Record};
use samebits::check::{Check, Prompts, Snapshot};
use samebits::checkpoint::{Checkpoint, OpenOptions};
use samebits::engine::{self, Limits, Queue};
use samebits::html::PageFile;
use samebits::model::{Control, Model};
use samebits::receipt::{Identity, Job, Receipt, Score, Settings, Verdict, Verifier};
use samebits::request::Input;
use samebits::text::{Framing, Prompt, Tokenizer};
use samebits::{Device, DeviceOptions, Error, Numerics};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::interrupt::Signals;
use crate::settings::settings;
use crate::{Raised, Result, weights};

#[pyclass(frozen, module = "samebits._native")]
pub struct Engine {
    engine: Mutex<engine::Engine>,
    /// The device's name, or how the layers are divided.
    #[pyo3(get)]
    device: String,
    /// What the user should know of this model on this machine.
    #[pyo3(get)]
    warnings: Vec<String>,
    /// A profile in which this GPU would run the model faster.
    #[pyo3(get)]
    faster_profile: Option<&'static str>,
}

#[pymethods]
impl Engine {
    #[new]
    fn new(
        py: Python<'_>,
        name: String,
        revision: Option<String>,
        device: (String, Option<String>, Option<usize>),
        limits: (Option<usize>, Option<usize>),
    ) -> Result<Self> {
        let ((device, numerics, threads), (max_batch, cache_memory)) = (device, limits);
        let (targets, numerics) = (device.parse()?, numerics.map(|name| name.parse()).transpose()?);
        let load = move || -> samebits::Result<_> {
            let checkpoint = Checkpoint::open_with(&name, &OpenOptions { revision, on_download: None })?;
            let numerics = numerics.unwrap_or(checkpoint.default_numerics());
            let devices = Device::open_all(&targets, DeviceOptions { threads, numerics, ..DeviceOptions::default() })?;
            let (tokenizer, model) = (Tokenizer::load(&checkpoint)?, Model::load_over(&checkpoint, devices, None)?);
            let mut engine =
                engine::Engine::new(model, tokenizer, cache_memory.map(|mib| mib.saturating_mul(1 << 20)))?;
            let limits = engine.limits();
            engine.set_limits(Limits { max_batch: max_batch.unwrap_or(limits.max_batch), ..limits })?;
            // The weights are hashed now, while the files are still those that were loaded.
            Identity::of(&engine).map(|_| engine)
        };
        let engine = py.detach(|| Signals::new().wait_for(load))??;
        let (device, faster_profile) =
            (engine.model().placement(), engine.model().faster_profile().map(Numerics::name));
        Ok(Self { device, warnings: warnings(&engine), faster_profile, engine: engine.into() })
    }

    /// Each request is a line of a file of prompts, and the first has the index `first`. With `keep_going`, one that
    /// fails gets a record of its error.
    fn generate(
        &self,
        py: Python<'_>,
        requests: Vec<String>,
        framing: &str,
        keep_going: bool,
        drawn_seed: u64,
        first: usize,
    ) -> Result<Vec<String>> {
        let framing = parse_framing(framing)?;
        self.with(py, |engine, signals| {
            let mut batch = Batch::new(engine, framing, Settings::default(), 1, drawn_seed)?;
            let (identity, mut prompts, mut records) = (Identity::of(engine)?, Vec::new(), Vec::new());
            for (index, request) in (first..).zip(requests) {
                let outputs = batch.start(batch.read(index, &Entry::Json(request)));
                if let Some(error) = outputs.error().filter(|_| !keep_going) {
                    return Err(of_prompt(index, error.clone()).into());
                }
                prompts.push(outputs);
                signals.check()?;
            }
            let requests = prompts.into_iter().flatten().map(|output| {
                let request = output.request();
                (output, request)
            });
            let finish = |output: Output, result| match result {
                Err(error) if !keep_going => Err(of_prompt(output.origin.index, error).into()),
                result => {
                    records.push(to_json(&Record::new(output, &identity, result)));
                    Ok(())
                }
            };
            Queue::run(engine, requests, finish, |_| signals.check().map_err(Raised::from))?;
            Ok(records)
        })
    }

    /// Compares the answers to `requests` with the lines of a snapshot, and writes the new one to `update`. Returns the
    /// report as JSON and as text.
    fn check(
        &self,
        py: Python<'_>,
        requests: Vec<String>,
        framing: &str,
        snapshot: Vec<String>,
        update: Option<PathBuf>,
    ) -> Result<(String, String)> {
        let framing = parse_framing(framing)?;
        self.with(py, |engine, signals| {
            let (mut prompts, mut old) = (Prompts::new()?, Snapshot::new()?);
            (1..).zip(requests).try_for_each(|(line, request)| prompts.push(line, Entry::Json(request)))?;
            let mut records = (1..).zip(snapshot).filter(|(_, record)| !record.is_empty());
            records.try_for_each(|(line, record)| old.push(line, Entry::Json(record)))?;
            let batch = Batch::new(engine, framing, Settings::default(), 1, Settings::random_seed()?)?;
            let report = interruptible(signals, |progress| Check::new(old)?.run(engine, batch, &prompts, progress))?;
            if let Some(case) = report.errors().next().transpose()? {
                return Err(of_prompt(case.line - 1, Error::Request(case.error.unwrap_or_default())).into());
            }
            update.map(|path| report.update(&path)).transpose()?;
            let mut json = Vec::new();
            report.write_json(&mut json).map_err(PyErr::from)?;
            let text = report.paragraphs().chain([Ok(report.summary())]).collect::<samebits::Result<Vec<_>>>()?;
            Ok((String::from_utf8_lossy(&json).into_owned(), text.join("\n\n")))
        })
    }

    fn stored_tensors(&self, py: Python<'_>) -> Result<weights::Listing> {
        self.with(py, |engine, _| Ok(weights::list(engine.model().checkpoint())?))
    }

    /// Replaces the weights with contiguous arrays on the CPU, and may `save` the model in a new folder.
    #[pyo3(signature = (tensors, save = None))]
    fn load_weights(&self, tensors: &Bound<'_, PyDict>, save: Option<PathBuf>) -> Result<()> {
        let py = tensors.py();
        weights::with_tensors(tensors, |tensors| {
            self.with(py, |engine, _| Ok(engine.load_weights(tensors, save.as_deref())?))
        })
    }

    fn own_name(&self, py: Python<'_>, name: &str) -> Result<Option<String>> {
        self.with(py, |engine, _| Ok(engine.model().checkpoint().own_name(name)))
    }

    fn score(&self, py: Python<'_>, prompts: Vec<String>) -> Result<Vec<String>> {
        let framing = Framing { raw: true, ..Framing::default() };
        self.with(py, |engine, signals| {
            let (tokenizer, mut reports) = (engine.tokenizer().clone(), Vec::new());
            let requests = prompts.iter().map(|prompt| {
                let ids =
                    parse_prompt(prompt, &framing, &tokenizer).and_then(|prompt| tokenizer.encode_prompt(&prompt));
                (ids.clone().unwrap_or_default(), ids.map(Score::request))
            });
            let finish = |token_ids: Vec<u32>, result: samebits::Result<_>| {
                let completion = result.map_err(|error| of_prompt(reports.len(), error))?;
                reports.push(to_json(&Score::new(&token_ids, &completion)));
                Ok(())
            };
            Queue::run(engine, requests, finish, |_| signals.check().map_err(Raised::from))?;
            Ok(reports)
        })
    }

    fn verify(&self, py: Python<'_>, receipts: Vec<String>) -> Result<Vec<String>> {
        self.with(py, |engine, signals| {
            let (mut verifier, mut waiting, mut verdicts) =
                (Verifier::new(engine)?, VecDeque::from(receipts), Vec::new());
            while !(waiting.is_empty() && verifier.is_empty()) {
                while verifier.has_room()
                    && let Some(receipt) = waiting.pop_front()
                {
                    match Receipt::parse(&receipt) {
                        Ok(receipt) => verifier.push((), receipt),
                        Err(error) => verifier.push_verdict((), Verdict::Failed(error)),
                    }
                }
                verifier.step()?;
                verdicts
                    .extend(std::iter::from_fn(|| verifier.pop()).map(|((), verdict)| describe(verdict).to_string()));
                signals.check()?;
            }
            Ok(verdicts)
        })
    }

    /// The report as JSON. It is also saved as a page, if `html` names a file.
    fn audit(
        &self,
        prompt: &str,
        params: &Bound<'_, PyAny>,
        framing: &str,
        plan: (usize, usize, bool),
        html: Option<PathBuf>,
    ) -> Result<String> {
        let page = html.map(PageFile::new).transpose().map_err(PyErr::from)?;
        let (runs, max_batch, control) = plan;
        let defaults = Settings { temperature: Some(0.0), max_tokens: Some(DEFAULT_TOKENS), ..Settings::default() };
        let (settings, framing) = (settings(params)?.0.or(defaults), parse_framing(framing)?);
        self.with(params.py(), |engine, signals| {
            let prompt = parse_prompt(prompt, &framing, engine.tokenizer())?;
            let job = Job::new(prompt, settings.resolve(engine.model().checkpoint())?, engine.tokenizer())?;
            let control = if control { Control::All } else { Control::Off };
            let audit = Audit { runs, max_batch, control, ..Audit::new(job) };
            let report = interruptible(signals, |progress| audit.run(engine, progress))?;
            page.map(|page| page.write(&report.to_html())).transpose().map_err(PyErr::from)?;
            Ok(to_json(&report))
        })
    }
}

impl Engine {
    /// Runs `work` without the GIL, one call at a time, and leaves the engine idle however it ends.
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut engine::Engine, &mut Signals) -> Result<T> + Send,
    ) -> Result<T> {
        py.detach(|| {
            let mut signals = Signals::new();
            let mut engine = signals.lock(&self.engine)?;
            let result = work(&mut engine, &mut signals);
            engine.cancel_all();
            result
        })
    }
}

/// Runs a job whose callback for progress stops it on Ctrl-C.
fn interruptible<T>(
    signals: &mut Signals,
    job: impl FnOnce(&mut dyn FnMut(Progress) -> ControlFlow<()>) -> samebits::Result<T>,
) -> Result<T> {
    let mut interruption = None;
    let result = job(&mut |_| {
        interruption = signals.check().err();
        if interruption.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    interruption.map_or(Ok(()), Err)?;
    Ok(result?)
}

fn warnings(engine: &engine::Engine) -> Vec<String> {
    let unsupported = Settings::unsupported(engine.model().checkpoint()).join(", ");
    let unapplied =
        (!unsupported.is_empty()).then(|| format!("not applied from generation_config.json: {unsupported}"));
    let fallback = engine.model().device().fallback_reason().map(|reason| format!("using the CPU: {reason}"));
    fallback.into_iter().chain(unapplied).collect()
}

fn parse_prompt(json: &str, framing: &Framing, tokenizer: &Tokenizer) -> samebits::Result<Prompt> {
    let value = serde_json::from_str(json).map_err(|error| Error::Request(format!("prompt can't be read: {error}")))?;
    Input::read("prompt", value)?.framed(framing, Some(tokenizer))
}

fn parse_framing(json: &str) -> samebits::Result<Framing> {
    let (raw, system, arguments, date): (_, _, Map<_, _>, _) = serde_json::from_str(json)
        .map_err(|error| Error::Request(format!("raw, system, chat_template_kwargs or date is wrong: {error}")))?;
    Ok(Framing { raw, system, arguments, date })
}

fn of_prompt(index: usize, error: Error) -> Error {
    match error {
        Error::Device(_) | Error::OutOfMemory { .. } => error,
        _ => Error::Request(format!("prompt {index}: {error}")),
    }
}

/// The fields of Python's `Verdict`.
fn describe(verdict: Verdict) -> Value {
    let (kind, found) = match verdict {
        Verdict::Verified => return json!({"kind": "verified"}),
        Verdict::Failed(error) => return json!({"kind": "error", "message": error.to_string()}),
        Verdict::Diverged(found) => ("diverged", found),
        Verdict::OtherModel(found) => ("other_model", found),
    };
    json!({"kind": kind, "message": found.to_string(), "field": found.field, "step": found.step})
}

fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("receipts and reports are JSON")
}
