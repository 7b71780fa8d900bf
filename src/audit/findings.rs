//! What comparing runs found. These types are stored in reports: a field may be added, but none may change.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::text::Prompt;

/// What runs were compared by, weakest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Evidence {
    /// The text alone, which hides most differences in the arithmetic.
    #[default]
    Text,
    /// The text, and the log-probabilities that a server reports.
    Logprobs,
    /// Every bit of every logit.
    Logits,
}

/// The result of comparing each run with the first run of the same request.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Findings {
    /// The weakest evidence that any run gave.
    pub evidence: Evidence,
    /// The runs that finished.
    pub runs: usize,
    /// Those that differ from the first run of their request.
    pub diverged_runs: usize,
    /// The most distinct outputs that any one request had.
    pub distinct_outputs: usize,
    /// The most distinct digests that any one request had, if the evidence is logits.
    pub distinct_digests: Option<usize>,
    /// The digest of the first run, if the evidence is logits. `generate` gives the same for the same request.
    pub digest: Option<String>,
    /// The numbers of requests that were really computed together, if they can be known.
    pub batch_sizes: Option<Vec<usize>>,
    /// The earliest run that differs.
    pub first_divergence: Option<Divergence>,
    /// What was varied.
    pub conditions: Vec<Condition>,
    /// What wasn't.
    pub not_tested: Vec<Untested>,
    /// The runs, by the largest batch that each was in. For a server, by the requests in flight.
    pub by_batch_size: Vec<BatchTally>,
    /// Each distinct request, with its outputs.
    pub requests: Vec<AuditedRequest>,
    /// Runs that gave an error. They count neither as a match nor as a divergence.
    pub failures: Vec<Failure>,
    /// Requests to a server that were only there to load it, and gave an error. They count as no load.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub neighbour_failures: Vec<Failure>,
    /// The further runs of an audit in this process. No other count includes them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub long_context: Option<LongContext>,
}

/// The runs of a request that crosses several spans of attention. It is the last of [`Findings::requests`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LongContext {
    /// The length of its prompt.
    pub prompt_tokens: usize,
    /// Its runs.
    pub runs: usize,
    /// Those that differ from its first.
    pub diverged_runs: usize,
}

impl Findings {
    /// The requests that are the user's. In a report of release 0.1.0, that is the first.
    pub(super) fn own_requests(&self) -> impl Iterator<Item = &AuditedRequest> {
        let is_own = |request: &&AuditedRequest| !request.is_filler && request.diverged_runs.is_some();
        self.requests.iter().take(1).chain(self.requests.iter().skip(1).filter(is_own))
    }

    /// The requests that [`runs`](Self::runs) counts.
    pub(super) fn counted_requests(&self) -> &[AuditedRequest] {
        &self.requests[..self.requests.len().saturating_sub(self.long_context.is_some().into())]
    }

    /// Adds what the runs of the long request showed.
    pub(super) fn add_long_context(&mut self, mut long: Self) {
        let request = AuditedRequest { is_filler: true, ..long.requests.remove(0) };
        let (prompt_tokens, index) = (request.prompt_tokens.unwrap_or_default(), self.requests.len());
        let divergence =
            long.first_divergence.map(|first| Divergence { request: index, run: self.runs + first.run, ..first });
        self.first_divergence = self.first_divergence.take().or(divergence);
        self.long_context = Some(LongContext { prompt_tokens, runs: long.runs, diverged_runs: long.diverged_runs });
        self.requests.push(request);
    }

    /// Whether some run that was compared with a first run had the factor of this name.
    pub(super) fn has_tested(&self, factor: &str) -> bool {
        self.conditions.iter().any(|condition| condition.factor == factor)
    }

    /// The largest batch that a run was in. For a server, the most requests in flight.
    pub(super) fn largest_batch(&self) -> usize {
        self.by_batch_size.iter().map(|tally| tally.batch_size).max().unwrap_or(0)
    }
}

/// Where a run parts from the first run of its request. Steps count generated tokens from 0.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Divergence {
    /// The index of the request in [`Findings::requests`].
    pub request: usize,
    /// The run's number among all that finished, from 0.
    pub run: usize,
    /// The largest batch that it was in.
    pub batch_size: usize,
    /// What was varied for it.
    pub factors: Vec<String>,
    /// The first step that differs in any way, if the runs have steps.
    pub step: Option<usize>,
    /// How far apart the log-probabilities of that step's token are, if both runs chose the same one.
    pub logprob_difference: Option<f64>,
    /// Where the outputs part, if they do.
    pub branch: Option<Branch>,
    /// The op in which the difference arose, if a replay found it.
    pub operation: Option<Operation>,
}

/// Where an output parts from the first run's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Branch {
    /// The tokens that they share, if the runs have steps.
    pub tokens: Option<usize>,
    /// The characters that they share.
    pub characters: usize,
}

/// The first op that gave two runs different bits from the same inputs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Operation {
    /// The position of the token whose row differs, from 0 at the start of the prompt.
    pub position: usize,
    /// That token.
    pub token: String,
    /// The layer, from 0, unless the op comes before or after the layers.
    pub layer: Option<usize>,
    /// The op.
    pub op: String,
    /// The elements in the op's row of output.
    pub elements: usize,
    /// How many of them differ.
    pub differing: usize,
    /// The largest difference among them.
    pub largest_difference: f64,
    /// The largest difference among the logits of the first step that differs.
    pub largest_logit_difference: f64,
    /// How far the top token's logit is above the second's at that step, in the first run.
    pub margin: f64,
}

/// One thing that was varied.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Condition {
    /// Its name.
    pub factor: String,
    /// What happened to a run that had it, in words that its values follow.
    pub meaning: String,
    /// The values that it took, in ascending order, if it has values.
    pub values: Vec<usize>,
    /// The runs that had it and were compared with a first run.
    pub runs: usize,
    /// How many of them differ. A server's runs are judged here against the last run that their request had alone.
    pub diverged: usize,
}

/// One thing that wasn't varied.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Untested {
    /// Its name.
    pub factor: String,
    /// Why not, or how to test it.
    pub reason: String,
}

/// How the runs at one batch size compare with the first run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BatchTally {
    /// The batch size.
    pub batch_size: usize,
    /// Runs that don't differ.
    pub identical: usize,
    /// Runs with the same output from other logits or log-probabilities.
    pub other_numbers: usize,
    /// Runs with another output.
    pub other_output: usize,
}

/// One request that was run many times.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AuditedRequest {
    /// What it is for, in a few words.
    pub name: String,
    /// The prompt as it was given.
    pub prompt: Prompt,
    /// The prompt's length as the model saw it, if that is known.
    pub prompt_tokens: Option<usize>,
    /// Every setting that can change its result.
    pub parameters: Map<String, Value>,
    /// Its distinct outputs, in order of first appearance.
    pub outputs: Vec<Output>,
    /// Its runs that differ from its first. Reports of release 0.1.0 lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub diverged_runs: Option<usize>,
    /// Whether the audit made it up.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_filler: bool,
}

impl AuditedRequest {
    pub(super) fn new(
        name: String,
        prompt: Prompt,
        prompt_tokens: Option<usize>,
        parameters: Map<String, Value>,
    ) -> Self {
        Self { name, prompt, prompt_tokens, parameters, outputs: Vec::new(), diverged_runs: Some(0), is_filler: false }
    }

    /// Its runs that finished.
    pub fn runs(&self) -> usize {
        self.outputs.iter().map(|output| output.count).sum()
    }

    /// Whether any of them differs from its first.
    pub fn varies(&self) -> bool {
        self.outputs.len() > 1 || self.diverged_runs.is_some_and(|runs| runs > 0)
    }
}

/// One distinct output of a request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Output {
    /// Its text.
    pub text: String,
    /// The runs that gave it.
    pub count: usize,
    /// Where it parts from the first output; `None` for that one.
    pub branch: Option<Branch>,
}

/// An error that runs ended with.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    /// Its message.
    pub error: String,
    /// The runs that ended with it.
    pub count: usize,
}

/// Counts errors by their message.
#[derive(Default)]
pub(super) struct FailureCounts(BTreeMap<String, usize>);

impl FailureCounts {
    pub fn add(&mut self, error: String) {
        *self.0.entry(error).or_default() += 1;
    }
}

impl From<FailureCounts> for Vec<Failure> {
    fn from(counts: FailureCounts) -> Self {
        counts.0.into_iter().map(|(error, count)| Failure { error, count }).collect()
    }
}
