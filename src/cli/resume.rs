//! The output file of a batch job, which a later run goes on with.
//!
//! Lines are written in input order, one `write` each, so the file is its own record of progress. A kill can only
//! leave the last line unfinished.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use samebits::receipt::{Identity, Receipt};
use serde_json::Value;

use super::prompts::{Task, Tasks};

/// How every line starts.
const OPENING: &[u8] = br#"{"index":"#;
/// Far more than a receipt takes, and a bound on what another kind of file costs to refuse.
const MAX_LINE_BYTES: u64 = 256 << 20;

pub struct OutputFile {
    file: File,
    path: PathBuf,
}

/// The lines that earlier runs wrote.
#[derive(Default)]
pub struct Kept {
    pub lines: usize,
    pub failed: usize,
}

impl OutputFile {
    /// Opens or creates the file, and keeps other runs out of it.
    pub fn open(path: &Path) -> Result<Self> {
        let is_file = path.is_file() || !path.exists();
        let file = File::options().read(is_file).append(true).create(true).open(path);
        let file = file.with_context(|| format!("can't write {}", path.display()))?;
        // A file system without locks gives another error, which is no reason to stop.
        if is_file && matches!(file.try_lock(), Err(std::fs::TryLockError::WouldBlock)) {
            bail!("another run is writing {}", path.display());
        }
        Ok(Self { file, path: path.into() })
    }

    /// Takes the tasks that the file has answers for out of `tasks`. A file of another job is refused and untouched.
    pub fn resume(&mut self, tasks: &mut Tasks, identity: &Identity) -> Result<Kept> {
        let (mut kept, mut length) = (Kept::default(), 0);
        if !self.file.metadata()?.is_file() {
            return Ok(kept);
        }
        let (mut reader, mut line) = (BufReader::new(&self.file), Vec::new());
        let mut is_open = false;
        while reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? > 0 {
            is_open = !line.ends_with(b"\n");
            // A whole line that lacks only its line end is kept.
            let begins_well = line.iter().zip(OPENING).all(|(found, expected)| found == expected);
            if is_open && begins_well && serde_json::from_slice::<Value>(&line).is_err() {
                self.file.set_len(length).with_context(|| format!("can't write {}", self.path.display()))?;
                return Ok(kept);
            }
            if !line.trim_ascii().is_empty() {
                kept.lines += 1;
                let task = tasks.next(true)?.context("it is past the end of the input");
                let failed = task.and_then(|task| check(&line, task, tasks, identity)).with_context(|| {
                    let name = self.path.display();
                    format!("{name} is not this job's output, so it was left as it is: line {}", kept.lines)
                })?;
                kept.failed += usize::from(failed);
            }
            length += line.len() as u64;
            line.clear();
        }
        if is_open {
            self.write_line("")?;
        }
        Ok(kept)
    }

    /// Adds a line. If only a part of it fits on the disk, that part is taken back.
    pub fn write_line(&mut self, line: &str) -> Result<()> {
        let length = self.file.metadata()?.len();
        let written = self.file.write_all(format!("{line}\n").as_bytes());
        written
            .inspect_err(|_| _ = self.file.set_len(length))
            .with_context(|| format!("can't write {}", self.path.display()))
    }
}

/// Checks that `line` answers `task`, and returns whether it records a failure.
fn check(line: &[u8], task: Task, tasks: &mut Tasks, identity: &Identity) -> Result<bool> {
    let text = str::from_utf8(line).unwrap_or_default().trim_start_matches('\u{feff}');
    let fields: Value = serde_json::from_str(text).ok().context("it is not a receipt")?;
    ensure!(
        fields["index"] == task.origin.index && fields.get("id") == task.origin.id.as_ref(),
        "it is for another prompt"
    );
    if fields["error"].is_string() {
        return Ok(true);
    }
    let receipt = Receipt::parse(text)?;
    let mut job = task.job.ok().filter(|job| job.prompt == receipt.prompt).context("it is for another prompt")?;
    if task.drawn_seed {
        // The job goes on with the seed that its first run drew.
        tasks.defaults.drawn_seed = receipt.sampling.seed;
        job.parameters.seed = receipt.sampling.seed;
    }
    ensure!(job.parameters == receipt.sampling, "it has other settings ({})", receipt.sampling);
    ensure!(receipt.identity().fingerprint() == identity.fingerprint(), "it is from another model or other numerics");
    Ok(false)
}
