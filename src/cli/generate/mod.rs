//! `samebits generate`.

mod printer;
mod source;

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use samebits::batch::{Batch, MAX_SAMPLES, OutputFile};
use samebits::engine::{Engine, Queue, Request};
use samebits::receipt::{Identity, LogprobOptions, MAX_TOP_LOGPROBS, Settings};

use self::printer::Printer;
use self::source::{Prompts, Source};
use super::input::{self, Entries};
use super::options::{ChatArgs, DeviceArgs, EngineArgs, ModelArgs};
use super::output::{self, Status};
use super::progress::Bar;
use super::sampling::{SamplingArgs, note_unapplied};

/// Complete one prompt or a file of them
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("input").required(true))]
#[command(group = clap::ArgGroup::new("records").multiple(true))]
pub struct Args {
    /// The prompt, as --prompt takes it
    #[arg(value_name = "TEXT", group = "input")]
    text: Option<String>,
    /// The prompt. `-` reads it from standard input
    #[arg(long, value_name = "TEXT", group = "input", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Lines of text or JSON, a JSON array, or CSV or TSV with a `prompt` column. `-` is standard input
    #[arg(long, value_name = "FILE", group = "input")]
    prompts: Option<PathBuf>,
    /// Samples of each prompt
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..=MAX_SAMPLES))]
    n: u64,
    /// Print one receipt a line, which `samebits verify` can recompute
    #[arg(long, group = "records")]
    json: bool,
    /// Write the receipts to this file, and do only what an earlier run of the same job left undone
    #[arg(long, value_name = "FILE", group = "records")]
    output: Option<PathBuf>,
    /// Add to each receipt this many of the likeliest tokens at each step
    #[arg(long, value_name = "K", requires = "records", value_parser = clap::value_parser!(u8).range(..=MAX_TOP_LOGPROBS as i64))]
    logprobs: Option<u8>,
    /// Add to each receipt the log-probabilities after penalties, temperature and filters
    #[arg(long, requires = "records")]
    processed_logprobs: bool,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    chat: ChatArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(args: Args) -> Result<Status> {
    let prompts = match &args.prompts {
        Some(path) => Prompts::File(Entries::prompts(path)?),
        None => Prompts::One(args.text.as_ref().or(args.prompt.as_ref()).map(|text| input::text(text)).transpose()?),
    };
    // Whatever can be refused without the weights is refused before them.
    let (checkpoint, settings) = (args.model.checkpoint()?, args.sampling.settings());
    settings.clone().resolve(&checkpoint)?;
    let mut file = args.output.as_deref().map(OutputFile::open).transpose()?;
    let mut engine = args.engine.engine(&checkpoint, &args.device)?;

    let batch = Batch::new(&engine, args.chat.framing(), settings, args.n, Settings::random_seed()?)?;
    let lists = LogprobOptions {
        prompt_logprobs: None,
        logprobs: args.logprobs.map(usize::from),
        processed_logprobs: Some(args.processed_logprobs),
    };
    let mut source = Source::new(batch.with_lists(lists), prompts);
    if let Some(file) = &mut file {
        source.resume(file, &engine)?;
        if file.kept() > 0 {
            output::note(format_args!("resuming after {} receipts", file.kept()));
        }
    }
    let identity = (args.json || file.is_some()).then(|| Identity::of(&engine)).transpose()?;
    // Results on the terminal are their own progress.
    let has_bar = args.prompts.is_some() && (file.is_some() || !io::stdout().is_terminal());
    let bar = if has_bar { Bar::new(None, "outputs") } else { Bar::hidden() };
    let mut printer = Printer::new(identity, file, bar);

    output::catch_interrupts();
    let is_complete = complete(&mut engine, &mut source, &mut printer, !args.engine.no_speculation)?;
    printer.end_text()?;
    printer.bar.end();
    if !is_complete {
        output::note(format_args!("interrupted after {} outputs", printer.outputs));
        return Ok(Status::Interrupted);
    }
    source.read_error.map_or(Ok(()), Err)?;
    ensure!(source.count > 0, "the input has no prompts");
    printer.file.map(OutputFile::finish).transpose()?;
    ensure!(printer.failed == 0, "{} of {} outputs failed", printer.failed, printer.outputs);
    Ok(Status::Success)
}

/// Makes every output, and prints the results in order. False if it was interrupted.
fn complete(engine: &mut Engine, source: &mut Source, printer: &mut Printer, speculation: bool) -> Result<bool> {
    let (mut queue, mut has_announced) = (Queue::default(), false);
    while !(queue.is_empty() && source.has_ended()) {
        if output::interrupted() {
            return Ok(false);
        }
        while queue.has_room(engine)
            && let Some((line, output)) = source.next(queue.is_empty())
        {
            let digests = printer.identity.is_some();
            let request = output.request().map(|request| Request { digests, speculation, ..request });
            queue.push(engine, (line, output), request);
        }
        // Only once a prompt is accepted, so that a refusal is the only line.
        if !engine.is_idle() && !has_announced {
            printer.bar.suspend(|| announce(engine, &source.batch))?;
            has_announced = true;
        }
        queue.step(engine, |_, _| true)?;
        while let Some(((line, output), result)) = queue.pop() {
            printer.finish(line, output, result)?;
        }
        if let Some((_, completion)) = queue.front() {
            printer.stream(&completion.text)?;
        }
    }
    Ok(true)
}

/// Shows the settings in force.
fn announce(engine: &Engine, batch: &Batch) -> Result<()> {
    let (checkpoint, devices) = (engine.model().checkpoint(), engine.model().device_names());
    let (model, parameters) = (checkpoint.name(), batch.default_parameters()?);
    let numerics = engine.model().device().numerics();
    output::note(format_args!("{model} on {devices}, {numerics} numerics; {parameters}"));
    note_unapplied(checkpoint);
    Ok(())
}
