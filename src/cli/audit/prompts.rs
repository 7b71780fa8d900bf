//! The user's own prompts, for an audit here or of a server.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use samebits::audit::{MAX_PROMPTS, OwnPrompt, case_name};
use samebits::batch::{Asked, Batch, Entry};
use samebits::receipt::Job;
use samebits::text::Framing;

use crate::cli::input::Entries;

/// The entries of a file, each after its line.
pub struct Prompts(Vec<(usize, Entry)>);

impl Prompts {
    pub fn read(path: &Path) -> Result<Self> {
        let mut all = Vec::new();
        Entries::prompts(path)?.for_each(|line, entry| {
            all.push((line, entry));
            ensure!(all.len() <= MAX_PROMPTS, "an audit takes at most {MAX_PROMPTS} prompts");
            Ok(())
        })?;
        ensure!(!all.is_empty(), "{} has no prompts", path.display());
        Ok(Self(all))
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The name and the job of each prompt.
    pub fn jobs(&self, mut batch: Batch) -> Result<Vec<(String, Job)>> {
        let mut jobs = Vec::new();
        for (index, (line, entry)) in self.0.iter().enumerate() {
            for output in batch.start(batch.read(index, entry)) {
                ensure!(output.sample == 0, "line {line}: n must be 1 in an audit");
                let job = output.job.with_context(|| format!("line {line}"))?;
                jobs.push((case_name(*line, &output.origin, Some(&job.prompt)), job));
            }
        }
        Ok(jobs)
    }

    pub fn for_server(&self, framing: &Framing) -> Result<Vec<OwnPrompt>> {
        let own = |(line, entry): &(usize, Entry)| {
            let Asked { origin, request } = Asked::read(0, entry, framing, None);
            let request = request.with_context(|| format!("line {line}"))?;
            ensure!(request.samples.is_none_or(|samples| samples == 1), "line {line}: n must be 1 in an audit");
            let name = case_name(*line, &origin, Some(&request.prompt));
            Ok(OwnPrompt { name, prompt: request.prompt, settings: request.settings })
        };
        self.0.iter().map(own).collect()
    }
}
