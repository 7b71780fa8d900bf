//! `samebits check` and `samebits diff`.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::builder::{PathBufValueParser, TypedValueParser};
use samebits::audit::Remote;
use samebits::batch::{Asked, Batch, DEFAULT_TOKENS};
use samebits::check::{Check, Prompts, Report, Snapshot};
use samebits::html::PageFile;
use samebits::receipt::Settings;
use samebits::text::Prompt;

use super::audit::args::Subject;
use super::audit::command_line::CommandLine;
use super::input::Entries;
use super::output::{self, Status};
use super::progress;

/// The most requests in flight to a server, unless the user sets that. A load can make a server vary.
const IN_FLIGHT: usize = 4;

/// Answer a file of prompts again, and compare the answers with a snapshot
///
/// The exit status is 0 if nothing changed or the snapshot was updated, 1 if something changed, and 2 for an error.
#[derive(clap::Args)]
pub struct Args {
    /// The prompts, in any form that `generate --prompts` takes. `-` is standard input
    prompts: PathBuf,
    /// The file of receipts to compare with
    #[arg(long, value_name = "FILE")]
    snapshot: PathBuf,
    /// Write the new answers to the snapshot, or create it
    #[arg(long)]
    update: bool,
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    subject: Subject,
}

/// Compare two files of receipts, such as those of two models
///
/// The exit status is 0 if nothing changed, 1 if something did, and 2 for an error.
#[derive(clap::Args)]
pub struct DiffArgs {
    /// The earlier answers, as `generate --json` or `check --update` writes them
    old: PathBuf,
    /// The later ones. `-` is standard input
    new: PathBuf,
    #[command(flatten)]
    report: ReportArgs,
}

#[derive(clap::Args)]
struct ReportArgs {
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Also write the report as one self-contained page
    #[arg(long, value_name = "FILE", value_parser = output::page_file())]
    html: Option<PageFile>,
    /// Also write it as JUnit XML, with a test for each case
    #[arg(long, value_name = "FILE", value_parser = PathBufValueParser::new().try_map(PageFile::junit))]
    junit: Option<PageFile>,
}

pub fn run(args: Args) -> Result<Status> {
    let check = Check::new(args.read_snapshot()?)?;
    let (mut prompts, mut first_prompt, framing) = (Prompts::new()?, None, args.subject.chat.framing());
    Entries::prompts(&args.prompts)?.for_each(|line, entry| {
        if first_prompt.is_none() {
            first_prompt = Asked::read(0, &entry, &framing, None).request.ok().map(|request| request.prompt);
        }
        Ok(prompts.push(line, entry)?)
    })?;
    ensure!(prompts.count() > 0, "{} has no prompts", args.prompts.display());

    let report = match args.remote(first_prompt)? {
        Some(remote) => check.run_remote(&remote, &framing, &prompts, &mut progress::callback("prompts")),
        None => {
            let settings = args.subject.sampling.settings();
            let mut engine = args.subject.load(&settings)?;
            let batch = Batch::new(&engine, framing, settings, 1, Settings::random_seed()?)?;
            check.run(&mut engine, batch, &prompts, progress::callback("prompts"))
        }
    };
    if output::interrupted() {
        output::note("interrupted; the snapshot is as it was");
        return Ok(Status::Interrupted);
    }
    let report = report?;
    // The snapshot comes first, so that a closed pipe can't lose the work.
    let updated = args.update.then(|| report.update(&args.snapshot)).transpose();
    args.report.publish(&report)?;
    updated?;
    match (report.change_count(), args.update) {
        (0, _) => {}
        (_, true) => output::note(format_args!("updated {}", args.snapshot.display())),
        (_, false) => output::note("to accept the changes, run this again with --update"),
    }
    status(&report, args.update)
}

pub fn diff(DiffArgs { old, new, report: args }: DiffArgs) -> Result<Status> {
    ensure!(old != Path::new("-") || new != Path::new("-"), "only one of the files can be standard input");
    let [old, new] = [old, new].map(|path| {
        let answers = read_answers(&path)?;
        ensure!(!answers.is_empty(), "{} has no receipts", path.display());
        Ok(answers)
    });
    let report = Check::new(old?)?.diff(&new?)?;
    args.publish(&report)?;
    status(&report, false)
}

impl Args {
    fn read_snapshot(&self) -> Result<Snapshot> {
        let (path, name) = (&self.snapshot, self.snapshot.display());
        ensure!(path != Path::new("-"), "the snapshot must be a file, and not standard input");
        if path.try_exists().with_context(|| format!("can't read {name}"))? {
            ensure!(!self.update || path.is_file(), "can't update {name}: it is not a file");
            return read_answers(path);
        }
        ensure!(self.update, "the snapshot {name} doesn't exist; create it with --update");
        let has_folder = std::path::absolute(path)?.parent().is_some_and(Path::is_dir);
        ensure!(has_folder, "can't write {name}: its folder doesn't exist");
        Ok(Snapshot::new()?)
    }

    fn remote(&self, first_prompt: Option<Prompt>) -> Result<Option<Remote>> {
        let (command_line, settings) = (CommandLine::read::<Self>("check")?, self.subject.sampling.settings());
        let settings = settings.or(Settings { max_tokens: Some(DEFAULT_TOKENS), ..Settings::default() });
        let prompt =
            || first_prompt.with_context(|| format!("{} has no prompt that can be read", self.prompts.display()));
        self.subject.remote(&command_line, prompt, settings, IN_FLIGHT)
    }
}

fn read_answers(path: &Path) -> Result<Snapshot> {
    let mut answers = Snapshot::new()?;
    Entries::receipts(path)?.for_each(|line, entry| Ok(answers.push(line, entry)?))?;
    Ok(answers)
}

fn status(report: &Report, is_updated: bool) -> Result<Status> {
    if let Some(case) = report.errors().next().transpose()? {
        let (count, error) = (report.error_count(), case.error.unwrap_or_default());
        bail!("{count} of {} cases have no answer; line {}: {error}", report.case_count(), case.line);
    }
    Ok(if is_updated || report.change_count() == 0 { Status::Success } else { Status::Diverged })
}

impl ReportArgs {
    /// Prints a report and writes its files. If one of them fails, the others are still done.
    fn publish(&self, report: &Report) -> Result<()> {
        let html = self.html.as_ref().map(|page| anyhow::Ok(page.write(&report.to_html()?)?)).transpose();
        let junit = self.junit.as_ref().map(|file| file.write_with(|out| report.write_junit(out))).transpose();
        let mut out = BufWriter::new(io::stdout().lock());
        if self.json {
            report.write_json(&mut out)?;
        } else {
            for paragraph in report.paragraphs() {
                writeln!(out, "{}\n", output::harmless(&paragraph?))?;
            }
            writeln!(out, "{}", report.summary())?;
        }
        out.flush()?;
        html.and(Ok(junit.map(drop)?))
    }
}
