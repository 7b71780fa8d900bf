//! An audit's report, and the rule that gives its verdict.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::findings::{BatchTally, Divergence, Evidence, Findings, LongContext};
use super::setup::Setup;
use super::words::{counted, grouped};

/// What an audit concludes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// Every planned run finished and equals the first run of its request, under a load that could have shown a
    /// difference.
    Identical,
    /// Some run differs from the first run of its request.
    Diverged,
    /// No run differs, but that proves too little.
    Inconclusive,
}

impl Verdict {
    /// The word that reports use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Identical => "identical",
            Self::Diverged => "diverged",
            Self::Inconclusive => "inconclusive",
        }
    }
}

/// How the control fared: the same kind of workload, with an order of summation that follows the batch on purpose.
/// A server has none.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ControlFindings {
    /// Its runs.
    pub runs: usize,
    /// Its distinct outputs.
    pub distinct_outputs: Option<usize>,
    /// Its distinct digests. With only one, the audit is inconclusive.
    pub distinct_digests: Option<usize>,
    /// Its earliest run that differs.
    pub first_divergence: Option<Divergence>,
    /// Its runs, by the largest batch that each was in.
    pub by_batch_size: Vec<BatchTally>,
}

impl From<&Findings> for ControlFindings {
    fn from(findings: &Findings) -> Self {
        Self {
            runs: findings.runs,
            distinct_outputs: Some(findings.distinct_outputs),
            distinct_digests: findings.distinct_digests,
            first_divergence: findings.first_divergence.clone(),
            by_batch_size: findings.by_batch_size.clone(),
        }
    }
}

/// All that an audit found, in the form that `audit --json` writes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// The version of this format, now 1. Later releases may add fields to it, but change none.
    pub version: u32,
    /// The conclusion.
    pub verdict: Verdict,
    /// The reason for it, in a sentence. Another follows if a server answered as a model that wasn't asked for.
    pub summary: String,
    /// The runs that were to be made. If more than finished and failed, the audit was interrupted.
    pub planned_runs: usize,
    /// The evidence.
    #[serde(flatten)]
    pub findings: Findings,
    /// The evidence that the audit could have failed.
    pub control: ControlFindings,
    /// What was audited.
    pub setup: Setup,
    /// A shell command that repeats the audit, if a command made it.
    pub command: Option<String>,
    /// When it ended, for the page. The JSON leaves it out, so that the same audit gives the same bytes.
    #[serde(skip)]
    pub ended: Option<SystemTime>,
}

impl Report {
    /// `doubt` is why this workload proves too little even if all of its runs finished and agree.
    pub(super) fn new(
        setup: Setup,
        planned_runs: usize,
        findings: Findings,
        control: ControlFindings,
        doubt: Option<String>,
    ) -> Self {
        let doubt = missing_runs(&findings, planned_runs).or(doubt).or_else(|| setup.change_of_server());
        let (verdict, mut summary) = match doubt {
            _ if findings.first_divergence.is_some() => (Verdict::Diverged, disagreement(&findings, &setup)),
            Some(doubt) => (Verdict::Inconclusive, format!("No run differed, but {doubt}.")),
            None => (Verdict::Identical, agreement(&findings)),
        };
        if let Some(other_model) = setup.other_model() {
            summary = format!("{summary} {other_model}");
        }
        Self {
            version: 1,
            verdict,
            summary,
            planned_runs,
            findings,
            control,
            setup,
            command: None,
            ended: Some(SystemTime::now()),
        }
    }
}

/// What kept the planned runs from being compared, if anything did.
fn missing_runs(findings: &Findings, planned_runs: usize) -> Option<String> {
    let failed: usize = findings.failures.iter().map(|failure| failure.count).sum();
    let (ended, planned) = (findings.runs + failed, counted(planned_runs, "run"));
    let first_runs = findings.counted_requests().iter().filter(|request| request.runs() > 0).count();
    let unrepeated = findings.own_requests().filter(|request| request.runs() < 2).count();
    match (ended < planned_runs, failed > 0) {
        (true, true) => {
            Some(format!("the audit stopped after {} of {planned}, with {} failed", grouped(ended), grouped(failed)))
        }
        (true, false) => Some(format!("the audit was interrupted after {} of {planned}", grouped(ended))),
        (false, true) => Some(format!("{} of {planned} failed", grouped(failed))),
        (false, false) if findings.runs == first_runs => Some("no request ran twice".into()),
        (false, false) => (unrepeated > 0).then(|| format!("{} of the prompts didn't run twice", grouped(unrepeated))),
    }
}

fn disagreement(findings: &Findings, setup: &Setup) -> String {
    if let Some(LongContext { prompt_tokens, runs, diverged_runs }) = findings.long_context
        && findings.diverged_runs == 0
    {
        let (short, long) = (counted(findings.runs, "run"), counted(prompt_tokens, "token"));
        return format!("{short} agreed, but {diverged_runs} of {runs} further runs, of a prompt of {long}, differed.");
    }
    let (prompts, varying) =
        (findings.own_requests().count(), findings.own_requests().filter(|own| own.varies()).count());
    let share = (prompts > 1).then(|| format!(" {} of {} varied.", grouped(varying), counted(prompts, "prompt")));
    let in_output: usize = findings.by_batch_size.iter().map(|batch| batch.other_output).sum();
    let change = setup.change_of_server().map(|change| format!(", and {change}"));
    format!(
        "{} of {} differed from the first; the output changed in {} of them{}.{}",
        grouped(findings.diverged_runs),
        counted(findings.runs, "run"),
        grouped(in_output),
        change.unwrap_or_default(),
        share.unwrap_or_default()
    )
}

fn agreement(findings: &Findings) -> String {
    let runs = counted(findings.runs, "run");
    let scope = format!("for the same request, with up to {} in flight", grouped(findings.largest_batch()));
    match findings.evidence {
        Evidence::Logits => format!("Every logit of every step was the same, bit for bit, in all {runs}."),
        Evidence::Logprobs => format!("All {runs} gave the same text and log-probabilities {scope}."),
        Evidence::Text => format!("All {runs} gave the same text {scope}. Only text could be compared."),
    }
}
