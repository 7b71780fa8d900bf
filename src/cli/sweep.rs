//! `samebits sweep`.

use anyhow::Result;
use samebits::audit::{RemoteSweep, Sweep, SweepReport};
use samebits::receipt::Settings;

use super::audit::args::SharedArgs;
use super::audit::command_line::CommandLine;
use super::audit::terminal;
use super::output::Status;
use super::progress;

/// The characters of an answer that the terminal shows.
const EXCERPT: usize = 300;

/// Sample one prompt at several temperatures, and show how its answers and its first token change
///
/// By default it generates 100 tokens with seed 0, so the same command gives the same sweep.
#[derive(clap::Args)]
pub struct Args {
    /// The temperatures, with commas between
    #[arg(long, value_name = "T,...", value_delimiter = ',', default_values_t = Sweep::TEMPERATURES)]
    #[arg(conflicts_with = "temperature")]
    temperatures: Vec<f64>,
    /// Samples at each temperature
    #[arg(long, visible_alias = "n", value_name = "N", default_value_t = Sweep::RUNS)]
    runs: usize,
    #[command(flatten)]
    shared: SharedArgs,
}

pub fn run(Args { temperatures, runs, shared }: Args) -> Result<Status> {
    let (command_line, shared) = (CommandLine::read::<Args>("sweep")?, shared.with_prompt_read()?);
    let stated = shared.subject.sampling.settings();
    let seed = stated.seed.unwrap_or(0);
    let temperatures = stated.temperature.map_or(temperatures, |only| vec![only]);
    let mut report = if let Some(remote) = shared.remote(&command_line, None)? {
        let sweep = RemoteSweep { remote, temperatures, runs };
        terminal::announce(&sweep.remote, sweep.requests()?);
        sweep.run(progress::callback("runs"))?
    } else {
        let (mut engine, job) = shared.load(Settings { seed: Some(seed), ..Settings::default() })?;
        let sweep = Sweep { job, temperatures, runs, speculation: !shared.subject.engine.no_speculation };
        sweep.run(&mut engine, progress::callback("runs"))?
    };
    report.command = Some(command_line.to_repeat(&report.setup, seed, &shared.prompt));
    shared.publish(&report, text, SweepReport::to_html)?;
    Ok(if report.doubt().is_none() { Status::Success } else { Status::Inconclusive })
}

fn text(report: &SweepReport) -> Vec<String> {
    let mut paragraphs = vec![report.setup.describe(), terminal::table(&report.diversity())];
    for at in &report.temperatures {
        let mut lines = vec![format!("At temperature {}", at.temperature)];
        for (caption, answer) in at.extremes() {
            let excerpt: String = answer.chars().take(EXCERPT).collect();
            lines.push(format!(
                "  {caption}:\n    {excerpt:?}{}",
                if excerpt.len() < answer.len() { "..." } else { "" }
            ));
        }
        paragraphs.push(lines.join("\n"));
    }
    paragraphs.extend([report.first_token_table(), report.unapplied_table()].iter().flatten().map(terminal::table));
    paragraphs.extend(report.notes());
    let warning = |(headline, sentence): (&str, String)| format!("{}: {sentence}", headline.to_uppercase());
    paragraphs.extend(report.warnings().into_iter().map(warning));
    paragraphs
}
