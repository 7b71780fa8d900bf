//! Comparing runs, wherever they were computed. Memory grows with the distinct results, not with the runs.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::findings::{
    AuditedRequest, BatchTally, Branch, Condition, Divergence, Evidence, FailureCounts, Findings, Output, Untested,
};
use crate::numerics::digest::Digest;

/// Something that an audit means to vary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Factor {
    pub name: &'static str,
    /// What happens to a run that has it, and what its values are.
    pub meaning: &'static str,
    /// Why no run may have had it.
    pub if_missing: &'static str,
}

/// One generated token of a run.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RunStep {
    /// Anything that tells tokens apart: an id, or a server's text for it.
    pub token: String,
    pub logprob: f64,
    /// A hash of all the numbers that the step is judged by.
    pub numbers: Digest,
}

/// What one run gave.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Run {
    pub evidence: Evidence,
    pub text: String,
    /// Empty if the run gave no numbers.
    pub steps: Vec<RunStep>,
    /// Present if the evidence is logits.
    pub digest: Option<Digest>,
}

/// What one run went through.
#[derive(Clone, Debug, Default)]
pub(crate) struct RunConditions {
    /// The largest batch that it was in.
    pub batch_size: usize,
    /// Each factor that it had, with the values that the factor took.
    pub factors: BTreeMap<Factor, BTreeSet<usize>>,
    /// Whether the factors of its request's later runs are judged against it, until another takes its place.
    pub is_baseline: bool,
}

impl RunConditions {
    pub fn note(&mut self, factor: Factor, values: impl IntoIterator<Item = usize>) {
        self.factors.entry(factor).or_default().extend(values);
    }
}

/// The runs of one request.
struct RequestRuns {
    audited: AuditedRequest,
    first: Option<Run>,
    baseline: Option<Run>,
    /// The index of each output, by its text and by where its tokens leave the first run's while its text doesn't.
    outputs: HashMap<(String, Option<usize>), usize>,
    digests: HashSet<Digest>,
}

#[derive(Default)]
struct FactorTally {
    values: BTreeSet<usize>,
    runs: usize,
    diverged: usize,
}

/// Gathers runs into [`Findings`]. The first run of each request is the one that its others are compared with.
#[derive(Default)]
pub(crate) struct Comparison {
    requests: Vec<RequestRuns>,
    evidence: Option<Evidence>,
    runs: usize,
    first_divergence: Option<Divergence>,
    factors: BTreeMap<Factor, FactorTally>,
    batches: BTreeMap<usize, BatchTally>,
    failures: FailureCounts,
}

impl Comparison {
    /// Adds a request that has no outputs yet, and returns its index.
    pub fn add_request(&mut self, audited: AuditedRequest) -> usize {
        self.requests.push(RequestRuns {
            audited,
            first: None,
            baseline: None,
            outputs: HashMap::new(),
            digests: HashSet::new(),
        });
        self.requests.len() - 1
    }

    /// Adds a run that gave an error.
    pub fn fail(&mut self, error: String) {
        self.failures.add(error);
    }

    /// Whether some run differs from the first of its request.
    #[cfg(feature = "openai")]
    pub fn has_diverged(&self) -> bool {
        self.first_divergence.is_some()
    }

    /// Adds a run of request number `request`, and returns whether it differs from that request's first.
    pub fn record(&mut self, request: usize, run: &Run, conditions: &RunConditions) -> bool {
        let RunConditions { batch_size, ref factors, is_baseline } = *conditions;
        let group = &mut self.requests[request];
        let is_first = group.first.is_none();
        let first = group.first.get_or_insert_with(|| run.clone());
        let step = first_other_step(first, run);
        let branch = branch(first, run);
        let diverged = step.is_some() || branch.is_some();

        if diverged && self.first_divergence.is_none() {
            let pair = step.and_then(|step| first.steps.get(step).zip(run.steps.get(step)));
            self.first_divergence = Some(Divergence {
                request,
                run: self.runs,
                batch_size,
                factors: factors.keys().map(|factor| factor.name.into()).collect(),
                step,
                logprob_difference: pair
                    .filter(|(a, b)| a.token == b.token)
                    .map(|(a, b)| (a.logprob - b.logprob).abs()),
                branch,
                operation: None,
            });
        }
        // The same text in other tokens is another output.
        let respelled = branch.and_then(|branch| branch.tokens).filter(|_| first.text == run.text);
        let outputs = &mut group.audited.outputs;
        let output = *group.outputs.entry((run.text.clone(), respelled)).or_insert_with(|| {
            outputs.push(Output { text: run.text.clone(), count: 0, branch });
            outputs.len() - 1
        });
        outputs[output].count += 1;
        group.audited.diverged_runs = group.audited.diverged_runs.map(|runs| runs + usize::from(diverged));
        group.digests.extend(run.digest);

        let batch = self.batches.entry(batch_size).or_insert(BatchTally { batch_size, ..BatchTally::default() });
        match (branch, step) {
            (Some(_), _) => batch.other_output += 1,
            (None, Some(_)) => batch.other_numbers += 1,
            (None, None) => batch.identical += 1,
        }
        let blamed = group.baseline.as_ref().map_or(diverged, |baseline| differ(baseline, run));
        if is_baseline {
            group.baseline = Some(run.clone());
        }
        for (&factor, values) in factors.iter().filter(|_| !is_first) {
            let tally = self.factors.entry(factor).or_default();
            tally.values.extend(values);
            tally.runs += 1;
            tally.diverged += usize::from(blamed);
        }
        self.evidence = Some(self.evidence.map_or(run.evidence, |evidence| evidence.min(run.evidence)));
        self.runs += 1;
        diverged
    }

    /// What was found. Those of `planned` that no run had are listed as not tested.
    pub fn findings(mut self, planned: &[Factor]) -> Findings {
        let (mut conditions, mut not_tested) = (Vec::new(), Vec::new());
        for factor in planned {
            let name = factor.name.into();
            match self.factors.remove(factor) {
                Some(FactorTally { values, runs, diverged }) => {
                    let (meaning, values) = (factor.meaning.into(), values.into_iter().collect());
                    conditions.push(Condition { factor: name, meaning, values, runs, diverged });
                }
                None => not_tested.push(Untested { factor: name, reason: factor.if_missing.into() }),
            }
        }
        Findings {
            evidence: self.evidence.unwrap_or_default(),
            runs: self.runs,
            diverged_runs: self.batches.values().map(|batch| batch.other_numbers + batch.other_output).sum(),
            distinct_outputs: self.requests.iter().map(|group| group.outputs.len()).max().unwrap_or(0),
            distinct_digests: self.requests.iter().map(|group| group.digests.len()).max().filter(|&count| count > 0),
            digest: self
                .requests
                .first()
                .and_then(|group| group.first.as_ref()?.digest)
                .map(|digest| digest.to_string()),
            batch_sizes: None,
            first_divergence: self.first_divergence,
            conditions,
            not_tested,
            by_batch_size: self.batches.into_values().collect(),
            requests: self.requests.into_iter().map(|group| group.audited).collect(),
            failures: self.failures.into(),
            neighbour_failures: Vec::new(),
            long_context: None,
        }
    }
}

/// The first step that isn't `same` in both runs, or that one lacks. `None` too if either has only text.
fn first_difference(a: &Run, b: &Run, same: impl Fn(&RunStep, &RunStep) -> bool) -> Option<usize> {
    let shared = a.steps.iter().zip(&b.steps).take_while(|(a, b)| same(a, b)).count();
    let both_have_steps = !a.steps.is_empty() && !b.steps.is_empty();
    (both_have_steps && shared < a.steps.len().max(b.steps.len())).then_some(shared)
}

fn first_other_step(a: &Run, b: &Run) -> Option<usize> {
    first_difference(a, b, |a, b| a.token == b.token && a.numbers == b.numbers)
}

fn differ(a: &Run, b: &Run) -> bool {
    a.text != b.text || first_other_step(a, b).is_some()
}

fn branch(a: &Run, b: &Run) -> Option<Branch> {
    let tokens = first_difference(a, b, |a, b| a.token == b.token);
    let characters = a.text.chars().zip(b.text.chars()).take_while(|(a, b)| a == b).count();
    (tokens.is_some() || a.text != b.text).then_some(Branch { tokens, characters })
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOAD: Factor = Factor { name: "load", meaning: "", if_missing: "" };
    const SEED: Factor = Factor { name: "seed", ..LOAD };

    fn run(steps: &[(&str, f32)]) -> Run {
        let step = |&(token, logprob): &(&str, f32)| RunStep {
            token: token.into(),
            logprob: logprob.into(),
            numbers: Digest::of_logits(&[logprob]),
        };
        let text = steps.iter().map(|step| step.0).collect();
        Run { evidence: Evidence::Logprobs, text, steps: steps.iter().map(step).collect(), digest: None }
    }

    fn compare(requests: &[&[Run]]) -> Findings {
        let mut comparison = Comparison::default();
        let mut conditions = RunConditions::default();
        conditions.note(LOAD, [4]);
        for runs in requests {
            let prompt = crate::text::Prompt::TokenIds(Vec::new());
            let request = comparison.add_request(AuditedRequest::new(String::new(), prompt, None, Default::default()));
            for run in *runs {
                comparison.record(request, run, &conditions);
            }
        }
        comparison.fail("timed out".into());
        comparison.findings(&[LOAD, SEED])
    }

    #[test]
    fn runs_are_compared_only_within_a_request_and_a_failure_with_nothing() {
        let (a, b) = (run(&[("a", -1.0)]), run(&[("b", -2.0)]));
        let findings = compare(&[&[a.clone(), a], &[b.clone(), b]]);
        assert_eq!((findings.runs, findings.diverged_runs, findings.distinct_outputs), (4, 0, 1));
        assert_eq!((findings.conditions[0].runs, findings.failures[0].count), (2, 1));
        assert_eq!(findings.not_tested[0].factor, "seed");
    }

    #[test]
    fn the_same_text_from_other_numbers_is_a_divergence() {
        let findings = compare(&[&[run(&[("a", -1.0), ("b", -1.0)]), run(&[("a", -1.0), ("b", -1.5)])]]);
        let divergence = findings.first_divergence.unwrap();
        assert_eq!((divergence.step, divergence.logprob_difference, divergence.branch), (Some(1), Some(0.5), None));
        assert_eq!((findings.distinct_outputs, findings.by_batch_size[0].other_numbers), (1, 1));
    }

    #[test]
    fn an_output_that_is_cut_short_or_spelled_in_other_tokens_branches() {
        let first = run(&[("é", -1.0), ("b", -1.0), ("c", -1.0)]);
        let findings = compare(&[&[first, run(&[("é", -1.0)]), run(&[("é", -1.0), ("bc", -1.0)])]]);
        let branches: Vec<_> = findings.requests[0].outputs.iter().map(|output| output.branch).collect();
        let branch = |characters| Some(Branch { tokens: Some(1), characters });
        assert_eq!(branches, [None, branch(1), branch(3)]);
    }

    #[test]
    fn a_run_with_only_text_is_compared_by_text_and_weakens_the_evidence() {
        let findings = compare(&[&[run(&[("a", -1.0)]), Run { text: "a".into(), ..Run::default() }]]);
        assert_eq!((findings.evidence, findings.diverged_runs), (Evidence::Text, 0));
    }
}
