//! An audit's report, and the rule that gives its verdict.

use serde::{Deserialize, Serialize};

use super::{BatchTally, Divergence, Evidence, Findings, Setup, counted, grouped};

/// What an audit concludes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// Every planned run finished and equals the first run of its request, and the control, if any, was caught.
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

/// How the control fared: the same kind of workload, on kernels that aren't batch-invariant. A server has none.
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
    /// The reason for it, in a sentence.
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
}

impl Report {
    pub(crate) fn new(setup: Setup, planned_runs: usize, findings: Findings, control: ControlFindings) -> Self {
        let (verdict, summary) = judge(&findings, planned_runs, &control);
        Self { version: 1, verdict, summary, planned_runs, findings, control, setup, command: None }
    }
}

fn judge(findings: &Findings, planned_runs: usize, control: &ControlFindings) -> (Verdict, String) {
    let Findings { runs, diverged_runs, evidence, .. } = *findings;
    let failed: usize = findings.failures.iter().map(|failure| failure.count).sum();
    let first_runs = findings.requests.iter().filter(|request| !request.outputs.is_empty()).count();
    let all = counted(runs, "run");
    if diverged_runs > 0 {
        let in_text: usize = findings.by_batch_size.iter().map(|batch| batch.other_output).sum();
        let (diverged, in_text) = (grouped(diverged_runs), grouped(in_text));
        let summary = format!("{diverged} of {all} differed from the first; the output changed in {in_text} of them.");
        return (Verdict::Diverged, summary);
    }
    let doubt = if runs + failed < planned_runs && failed > 0 {
        format!(
            "the audit stopped after {} of {}, with {} failed",
            grouped(runs + failed),
            counted(planned_runs, "run"),
            grouped(failed)
        )
    } else if runs < planned_runs && failed == 0 {
        format!("the audit was interrupted after {} of {}", grouped(runs), counted(planned_runs, "run"))
    } else if failed > 0 {
        format!("{} of {} failed", grouped(failed), counted(planned_runs, "run"))
    } else if runs == first_runs {
        "no request ran twice".into()
    } else if control.distinct_digests == Some(1) {
        "the control, which is not batch-invariant, passed too, so this workload can't catch a fault".into()
    } else {
        let summary = match evidence {
            Evidence::Logits => format!("Every logit of every step was the same, bit for bit, in all {all}."),
            Evidence::Logprobs => format!("All {all} gave the same text and log-probabilities for the same request."),
            Evidence::Text => {
                format!("All {all} gave the same text for the same request. Only text could be compared.")
            }
        };
        return (Verdict::Identical, summary);
    };
    (Verdict::Inconclusive, format!("No run differed, but {doubt}."))
}
