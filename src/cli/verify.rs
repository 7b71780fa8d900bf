//! `samebits verify`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use samebits::engine::Engine;
use samebits::receipt::{Mismatch, Receipt, Verdict, Verifier};
use serde::Serialize;
use serde_json::Value;

use super::lines::{Line, Lines, MAX_VALUES, bounded};
use super::options::{DeviceArgs, EngineArgs, ModelArgs};
use super::output::{self, Status};

/// The most problems that `--json` lists, which keeps memory bounded. All are counted.
const MAX_LISTED: usize = 1000;

/// Recompute stored receipts, on any device
#[derive(clap::Args)]
// Each receipt names its own profile.
#[command(mut_arg("numerics", |arg| arg.hide(true).conflicts_with("file")))]
pub struct Args {
    /// One receipt a line, as `generate --json` writes them. `-` is standard input
    file: PathBuf,
    /// A Hugging Face id or a folder [default: the one that each receipt names]
    #[arg(long)]
    model: Option<String>,
    /// A branch, tag or commit [default: each receipt's]
    #[arg(long)]
    revision: Option<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

/// What has to be loaded for a receipt.
#[derive(PartialEq)]
struct Setup {
    model: String,
    revision: Option<String>,
    profile: String,
}

impl Args {
    fn setup(&self, receipt: &Receipt) -> Setup {
        let model = self.model.as_ref().unwrap_or(&receipt.model.name);
        let recorded = receipt.model.revision.clone().filter(|_| *model == receipt.model.name);
        Setup {
            model: model.clone(),
            revision: self.revision.clone().or(recorded),
            profile: receipt.numerics.profile.clone(),
        }
    }

    fn load(&self, Setup { model, revision, profile }: &Setup) -> Result<Engine> {
        let device = DeviceArgs { numerics: profile.parse().context("numerics.profile")?, ..self.device.clone() };
        let checkpoint = ModelArgs { model: model.clone(), revision: revision.clone() }.checkpoint();
        let hint = "can't open the receipt's model, which --model can point to";
        self.engine.engine(&if self.model.is_some() { checkpoint } else { checkpoint.context(hint) }?, &device)
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut lines = Lines::open(&args.file)?;
    let mut report = Report::new(args.json);
    // The first receipt of the next stretch that one engine serves.
    let mut first = None;
    // The latest setup that couldn't be loaded, which isn't tried again for each of its receipts.
    let mut unloadable: Option<(Setup, Verdict)> = None;
    while !output::interrupted() {
        match first.take() {
            Some((line, receipt)) => {
                let setup = args.setup(&receipt);
                if let Some((_, verdict)) = unloadable.as_ref().filter(|(known, _)| *known == setup) {
                    report.add(line, verdict.clone())?;
                    continue;
                }
                let mut engine = match args.load(&setup) {
                    Ok(engine) => engine,
                    Err(error) if report.receipts == 0 => return Err(error.context(format!("line {line}"))),
                    // Giving up now would lose what has been found.
                    Err(error) => {
                        unloadable = Some((setup, Verdict::Failed(samebits::Error::Model(format!("{error:#}")))));
                        first = Some((line, receipt));
                        continue;
                    }
                };
                let mut verifier = Verifier::new(&mut engine)?;
                output::catch_interrupts();
                verifier.push(line, receipt);
                first = stretch(&mut verifier, &mut lines, &mut report, |receipt| args.setup(receipt) == setup)?;
            }
            None => {
                let Some(line) = lines.next(true)? else { break };
                match read(&line) {
                    Ok(Some(receipt)) => first = Some((line.number, receipt)),
                    Ok(None) => report.skipped += 1,
                    Err(error) => report.add(line.number, Verdict::Failed(error))?,
                }
            }
        }
    }
    report.finish().map(ExitCode::from)
}

/// Verifies receipts until the input ends or one needs another engine, and returns that one.
fn stretch(
    verifier: &mut Verifier<usize>,
    lines: &mut Lines,
    report: &mut Report,
    fits: impl Fn(&Receipt) -> bool,
) -> Result<Option<(usize, Receipt)>> {
    let mut misfit = None;
    while !output::interrupted() && !(verifier.is_empty() && (misfit.is_some() || lines.ended())) {
        while misfit.is_none()
            && verifier.has_room()
            && let Some(line) = lines.next(verifier.is_empty())?
        {
            match read(&line) {
                Ok(Some(receipt)) if fits(&receipt) => verifier.push(line.number, receipt),
                Ok(Some(receipt)) => misfit = Some((line.number, receipt)),
                Ok(None) => report.skipped += 1,
                Err(error) => verifier.push_verdict(line.number, Verdict::Failed(error)),
            }
        }
        verifier.step()?;
        while let Some((line, verdict)) = verifier.pop() {
            report.add(line, verdict)?;
        }
    }
    Ok(misfit)
}

/// `None` for the record of a prompt that `generate` couldn't run, which claims nothing.
fn read(line: &Line) -> samebits::Result<Option<Receipt>> {
    // A receipt has up to three values for each token.
    let text = line
        .text()
        .and_then(|text| bounded(text, 4 * MAX_VALUES))
        .map_err(|error| samebits::Error::Request(error.to_string()))?;
    Receipt::parse(text).map(Some).or_else(|error| {
        let fields: Value = serde_json::from_str(text).unwrap_or_default();
        let claims = ["text", "token_ids", "digest"].iter().any(|key| fields.get(key).is_some());
        if fields["error"].is_string() && !claims { Ok(None) } else { Err(error) }
    })
}

#[derive(Serialize)]
struct Report {
    verdict: &'static str,
    receipts: usize,
    verified: usize,
    diverged: usize,
    other_model: usize,
    errors: usize,
    skipped: usize,
    problems: Vec<Problem>,
    #[serde(skip)]
    json: bool,
    #[serde(skip)]
    bar: ProgressBar,
}

#[derive(Serialize)]
struct Problem {
    line: usize,
    kind: &'static str,
    #[serde(flatten)]
    mismatch: Option<Mismatch>,
    message: String,
}

impl Report {
    fn new(json: bool) -> Self {
        let (bar, problems) = (output::progress_bar(None, "receipts"), Vec::new());
        Self {
            verdict: "",
            receipts: 0,
            verified: 0,
            diverged: 0,
            other_model: 0,
            errors: 0,
            skipped: 0,
            problems,
            json,
            bar,
        }
    }

    fn add(&mut self, line: usize, verdict: Verdict) -> Result<()> {
        self.receipts += 1;
        self.bar.inc(1);
        let (count, kind, message, mismatch) = match verdict {
            Verdict::Verified => {
                self.verified += 1;
                return Ok(());
            }
            Verdict::Diverged(found) => (&mut self.diverged, "diverged", format!("diverged in {found}"), Some(found)),
            Verdict::OtherModel(found) => {
                let what = found.field.strip_prefix("model.").unwrap_or("numerics");
                (&mut self.other_model, "other_model", format!("made with other {what}; {found}"), Some(found))
            }
            Verdict::Failed(error) => (&mut self.errors, "error", output::one_line(error), None),
        };
        *count += 1;
        if !self.json {
            self.bar.suspend(|| output::print_line(format_args!("line {line}: {message}")))?;
        } else if self.problems.len() < MAX_LISTED {
            self.problems.push(Problem { line, kind, mismatch, message });
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Status> {
        self.bar.finish_and_clear();
        ensure!(self.receipts > 0 || output::interrupted(), "the input has no receipts");
        let status;
        (self.verdict, status) = if self.diverged > 0 {
            ("diverged", Status::Diverged)
        } else if output::interrupted() {
            ("interrupted", Status::Interrupted)
        } else if self.verified < self.receipts {
            ("error", Status::Error)
        } else {
            ("identical", Status::Success)
        };
        if self.json { output::print_json(&self) } else { output::print_line(self.summary()) }?;
        let unchecked = self.other_model + self.errors;
        let cause = if self.errors == 0 { "are from other weights, files or numerics" } else { "could not be checked" };
        ensure!(status != Status::Error, "{unchecked} of {} receipts {cause}", self.receipts);
        Ok(status)
    }

    fn summary(&self) -> String {
        let others = [
            (self.diverged, "diverged"),
            (self.other_model, "from another model"),
            (self.errors, "not checked"),
            (self.skipped, "skipped (their prompts had failed)"),
        ];
        let others: String =
            others.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!(", {count} {what}")).collect();
        let interrupted = if output::interrupted() { "; interrupted before the end" } else { "" };
        format!("{} of {} receipts verified{others}{interrupted}", self.verified, self.receipts)
    }
}
