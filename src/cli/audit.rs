//! `samebits audit`.

pub mod args;
pub mod command_line;
mod prompts;
pub mod terminal;

use std::path::PathBuf;

use anyhow::Result;
use samebits::audit::{Audit, RemoteAudit, Report, Verdict};
use samebits::batch::Batch;
use samebits::model::Control;
use samebits::receipt::Settings;

use self::args::SharedArgs;
use self::command_line::CommandLine;
use self::prompts::Prompts;
use super::output::Status;
use super::progress;

/// The default of `--runs`, and the runs that it then has at least for each prompt.
const RUNS: usize = 1000;
const RUNS_OF_EACH: usize = 4;

/// Run a prompt many times in changing batches, and compare every logit
///
/// By default it generates 100 tokens at temperature 0, in batches of 1 to 64. The exit status is 0 if all runs were
/// identical, 1 if any diverged, 2 for an error and 3 if the audit was inconclusive.
#[derive(clap::Args)]
pub struct Args {
    /// How many runs to make [default: 1000, or 4 for each prompt if that is more]
    #[arg(long, value_name = "N")]
    runs: Option<usize>,
    /// Spread the runs over these prompts, in any form that `generate --prompts` takes
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    prompts: Option<PathBuf>,
    /// Audit the control alone: the same kernels, made to vary their order of summation with the batch
    #[arg(long, conflicts_with = "url")]
    control: bool,
    #[command(flatten)]
    shared: SharedArgs,
}

pub fn run(Args { runs, prompts, control, shared }: Args) -> Result<Status> {
    let (command_line, shared) = (CommandLine::read::<Args>("audit")?, shared.with_prompt_read()?);
    let prompts = prompts.as_deref().map(Prompts::read).transpose()?;
    let runs = runs.unwrap_or(RUNS.max(RUNS_OF_EACH * prompts.as_ref().map_or(1, Prompts::count)));
    let for_server = match &prompts {
        Some(prompts) if shared.subject.is_server() => prompts.for_server(&shared.subject.chat.framing())?,
        _ => Vec::new(),
    };
    let (mut report, seed) = match shared.remote(&command_line, for_server.first().map(|own| own.prompt.clone()))? {
        Some(remote) => {
            let audit = RemoteAudit { remote, runs };
            terminal::announce(&audit.remote, audit.requests_for(&for_server)?);
            (audit.run_prompts(&for_server, &mut progress::callback("runs"))?, audit.remote.settings.seed.unwrap_or(0))
        }
        None => local(&shared, prompts, runs, control)?,
    };
    report.command = Some(command_line.to_repeat(&report.setup, seed, &shared.prompt));
    shared.publish(&report, text, Report::to_html)?;
    Ok(match report.verdict {
        Verdict::Identical => Status::Success,
        Verdict::Diverged => Status::Diverged,
        Verdict::Inconclusive => Status::Inconclusive,
    })
}

/// The report of an audit in this process, and its seed.
fn local(shared: &SharedArgs, prompts: Option<Prompts>, runs: usize, control: bool) -> Result<(Report, u64)> {
    let greedy = Settings { temperature: Some(0.0), ..Settings::default() };
    let (mut engine, seed, usual) = match prompts {
        None => shared.load(greedy).map(|(engine, job)| (engine, job.parameters.seed, Audit::new(job)))?,
        Some(prompts) => {
            let settings = shared.settings(Settings { seed: Some(0), ..greedy });
            let (engine, seed) = (shared.subject.load(&settings)?, settings.seed.unwrap_or(0));
            let mut others = prompts.jobs(Batch::new(&engine, shared.subject.chat.framing(), settings, 1, seed)?)?;
            let (name, job) = others.remove(0);
            (engine, seed, Audit { name, others, ..Audit::new(job) })
        }
    };
    let audit = Audit {
        runs,
        max_batch: shared.subject.engine.max_batch.unwrap_or(usual.max_batch),
        speculation: !shared.subject.engine.no_speculation,
        control: if control { Control::All } else { Control::Off },
        ..usual
    };
    Ok((audit.run(&mut engine, progress::callback("runs"))?, seed))
}

/// The paragraphs for a terminal. The verdict comes last, where the eye lands.
fn text(report: &Report) -> Vec<String> {
    let findings = &report.findings;
    let figures: Vec<String> = report.figures().iter().map(|(number, caption)| format!("{number} {caption}")).collect();
    let untested: Vec<&str> = findings.not_tested.iter().map(|untested| untested.factor.as_str()).collect();

    let mut paragraphs = vec![report.setup.describe()];
    paragraphs.extend((!findings.conditions.is_empty()).then(|| terminal::table(&report.conditions())));
    paragraphs.extend(report.prompts().as_ref().map(terminal::table));
    paragraphs.extend((!untested.is_empty()).then(|| format!("Not tested: {}.", untested.join(", "))));
    paragraphs.extend(report.notes());
    let digest = findings.digest.as_ref().map(|digest| format!("\ndigest {digest}"));
    paragraphs.push(figures.join(", ") + digest.as_deref().unwrap_or_default());
    paragraphs.push(format!("{}: {}", report.verdict.name().to_uppercase(), report.summary));
    paragraphs
}
