//! What `verify` found, and its verdict.

use anyhow::{Result, ensure};
use samebits::receipt::{Mismatch, ModelIdentity, Verdict};
use serde::Serialize;

use super::saved::Place;
use crate::cli::output::{self, Status};
use crate::cli::progress::Bar;

/// The most problems that `--json` lists, which keeps memory bounded. All are counted.
const MAX_LISTED: usize = 1000;

pub struct Report {
    findings: Findings,
    is_json: bool,
    bar: Bar,
}

#[derive(Default, Serialize)]
struct Findings {
    verdict: &'static str,
    receipts: usize,
    verified: usize,
    diverged: usize,
    other_model: usize,
    errors: usize,
    skipped: usize,
    /// The models that verified a receipt.
    models: Vec<Model>,
    problems: Vec<Problem>,
}

#[derive(PartialEq, Serialize)]
struct Model {
    name: String,
    revision: Option<String>,
    weights: String,
}

#[derive(Serialize)]
struct Problem {
    #[serde(flatten)]
    place: Place,
    kind: &'static str,
    #[serde(flatten)]
    mismatch: Option<Mismatch>,
    message: String,
}

impl Report {
    pub fn new(is_json: bool) -> Self {
        Self { findings: Findings::default(), is_json, bar: Bar::new(None, "receipts") }
    }

    /// Counts the record of a prompt that failed.
    pub fn skip(&mut self) {
        self.findings.skipped += 1;
    }

    /// Names a model that has verified a receipt. The receipt chose it, so a pass means little without its name.
    pub fn credit(&mut self, ModelIdentity { name, revision, weights, .. }: &ModelIdentity) {
        let model = Model { name: name.clone(), revision: revision.clone(), weights: weights.clone() };
        if !self.findings.models.contains(&model) {
            self.findings.models.push(model);
        }
    }

    pub fn add(&mut self, place: Place, verdict: Verdict) -> Result<()> {
        let findings = &mut self.findings;
        findings.receipts += 1;
        self.bar.inc(1);
        let (count, kind, message, mismatch) = match verdict {
            Verdict::Verified => {
                findings.verified += 1;
                return Ok(());
            }
            Verdict::Diverged(found) => {
                (&mut findings.diverged, "diverged", format!("diverged in {found}"), Some(found))
            }
            Verdict::OtherModel(found) => {
                let what = found.field.strip_prefix("model.").unwrap_or("numerics");
                (&mut findings.other_model, "other_model", format!("made with other {what}; {found}"), Some(found))
            }
            Verdict::Failed(error) => (&mut findings.errors, "error", output::one_line(error), None),
        };
        *count += 1;
        if !self.is_json {
            self.bar.suspend(|| output::print_line(format_args!("{place}: {message}")))?;
        }
        if findings.problems.len() < MAX_LISTED {
            findings.problems.push(Problem { place, kind, mismatch, message });
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Status> {
        self.bar.end();
        let mut findings = self.findings;
        ensure!(findings.receipts > 0 || output::interrupted(), "the input has no receipts");
        let status;
        (findings.verdict, status) = if findings.diverged > 0 {
            ("diverged", Status::Diverged)
        } else if output::interrupted() {
            ("interrupted", Status::Interrupted)
        } else if findings.verified < findings.receipts {
            ("error", Status::Error)
        } else if findings.skipped > 0 {
            ("inconclusive", Status::Inconclusive)
        } else {
            ("identical", Status::Success)
        };
        if self.is_json { output::print_json(&findings) } else { output::print_line(findings.summary()) }?;
        if let Some(first) = findings.problems.first().filter(|_| status == Status::Error) {
            let (unchecked, receipts) = (findings.other_model + findings.errors, findings.receipts);
            anyhow::bail!(
                "{unchecked} of {receipts} receipts could not be checked; {}: {}",
                first.place,
                first.message
            );
        }
        Ok(status)
    }
}

impl Findings {
    fn summary(&self) -> String {
        let mut text = String::new();
        for Model { name, revision, weights } in &self.models {
            let revision = revision.as_ref().map(|commit| format!(" at {commit}")).unwrap_or_default();
            text += &format!("model {}{revision}, weights {weights}\n", output::one_line(name));
        }
        text += &format!("{} of {} receipts verified", self.verified, self.receipts);
        let others = [
            (self.diverged, "diverged"),
            (self.other_model, "from another model"),
            (self.errors, "not checked"),
            (self.skipped, "skipped (their prompts had failed)"),
        ];
        text.extend(others.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!(", {count} {what}")));
        if output::interrupted() {
            text += "; interrupted before the end";
        }
        text
    }
}
