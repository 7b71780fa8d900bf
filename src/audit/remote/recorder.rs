//! Turning a server's replies into a report: which are runs, what load each really had, and what that proves.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use super::traffic::Traffic;
use super::workload::{
    CONCURRENCY, Case, FACTORS, LENGTH, LOADED_LENGTH, LOADED_SEED, NEIGHBOURS, PlannedRequest, SEED, Wave,
};
use crate::audit::compare::{Comparison, Run, RunConditions, RunStep};
use crate::audit::findings::{AuditedRequest, Evidence, FailureCounts, Findings, Untested};
use crate::audit::report::{ControlFindings, Report};
use crate::audit::setup::Setup;
use crate::checkpoint::digest_of;
use crate::openai::{Reply, RequestError};

/// With fewer copies of a request in flight than this, a server that depends on its load often passes.
const LEAST_COPIES: usize = 4;
const UNCONFIRMED: &str = "it differed only in ways that the chunks of a stream can explain";

/// The requests of a wave that have ended, in the wave's order.
pub(super) type WaveResults = Vec<(PlannedRequest, Result<Reply, RequestError>)>;

/// What the waves so far have shown.
pub(super) struct Recorder {
    pub setup: Setup,
    comparison: Comparison,
    /// For each case that has run, its index in the comparison and its first reply.
    first_runs: BTreeMap<Case, (usize, Reply)>,
    /// The cases that the server gives no answer to, with its reason.
    refused: BTreeMap<Case, String>,
    neighbour_failures: FailureCounts,
    ids: ResponseIds,
    has_unconfirmed_difference: bool,
}

/// Whether the ids of responses show that a cache replays the first answer to the user's request.
#[derive(Default)]
struct ResponseIds {
    /// Some neighbour had another id than that answer, so the server does tell responses apart.
    tell_requests_apart: bool,
    /// Some run of that request had another id, or some neighbour had the same.
    rule_out_a_cache: bool,
}

impl Recorder {
    pub fn new(setup: Setup) -> Self {
        let no_seed = setup.not_applied.iter().find(|refused| refused.setting == "seed");
        Self {
            refused: no_seed.map(|refused| (Case::Seeded, refused.reason.clone())).into_iter().collect(),
            setup,
            comparison: Comparison::default(),
            first_runs: BTreeMap::new(),
            neighbour_failures: FailureCounts::default(),
            ids: ResponseIds::default(),
            has_unconfirmed_difference: false,
        }
    }

    pub fn is_refused(&self, case: Case) -> bool {
        self.refused.contains_key(&case)
    }

    /// Whether runs have differed, but only in ways that streaming can explain.
    pub fn needs_confirmation(&self) -> bool {
        self.has_unconfirmed_difference && !self.comparison.has_diverged()
    }

    /// If `results` show that the server has no answer to one of the audit's own cases, notes that and returns true.
    /// A prompt that is too long for a server, for example, says nothing of its determinism.
    pub fn note_refusal(&mut self, results: &WaveResults) -> bool {
        let [(PlannedRequest::Run(case), result)] = &results[..] else { return false };
        if matches!(case, Case::Own(_)) || self.first_runs.contains_key(case) {
            return false;
        }
        let reason = match result {
            Err(error) if error.is_refusal() => &error.message,
            Ok(reply) if reply.is_empty() => Reply::EMPTY,
            _ => return false,
        };
        self.refused.insert(*case, reason.into());
        true
    }

    /// Compares the runs of a wave, and returns how many of them had an answer.
    pub fn record(&mut self, wave: &Wave, results: WaveResults, traffic: &Traffic) -> usize {
        let load = Load::of(&results);
        let mut answered = 0;
        for (planned, result) in results {
            match (planned, result) {
                (PlannedRequest::Run(_), Err(error)) => self.comparison.fail(error.message),
                (PlannedRequest::Run(_), Ok(reply)) if reply.is_empty() => self.comparison.fail(Reply::EMPTY.into()),
                (PlannedRequest::Run(case), Ok(reply)) => {
                    answered += 1;
                    self.note_id(planned, &reply);
                    self.record_run(wave, case, reply, &load, traffic);
                }
                (_, Err(error)) => self.neighbour_failures.add(error.message),
                (_, Ok(reply)) => self.note_id(planned, &reply),
            }
        }
        answered
    }

    fn note_id(&mut self, planned: PlannedRequest, reply: &Reply) {
        let Some((_, first)) = self.first_runs.get(&Case::MAIN) else { return };
        let is_same = first.id == reply.id;
        match planned {
            PlannedRequest::Run(Case::MAIN) => self.ids.rule_out_a_cache |= !is_same,
            PlannedRequest::Neighbour if is_same => self.ids.rule_out_a_cache = true,
            PlannedRequest::Neighbour => self.ids.tell_requests_apart = true,
            _ => {}
        }
    }

    fn record_run(&mut self, wave: &Wave, case: Case, reply: Reply, load: &Load, traffic: &Traffic) {
        self.setup.note_source(&reply);
        let (index, first) = self.first_runs.entry(case).or_insert_with(|| {
            let ((parameters, prompt), prompt_tokens) = (traffic.request(case), reply.prompt_tokens);
            let request = AuditedRequest::new(traffic.name(case, prompt_tokens), prompt, prompt_tokens, parameters);
            let request = AuditedRequest { is_filler: !matches!(case, Case::Own(_)), ..request };
            (self.comparison.add_request(request), reply.clone())
        });
        if may_differ_by_chunks_alone(first, &reply) {
            self.has_unconfirmed_difference = true;
            self.comparison.fail(UNCONFIRMED.into());
            return;
        }
        let in_flight = load.most_during(&reply.in_flight);
        let mut conditions =
            RunConditions { batch_size: in_flight, is_baseline: !wave.is_loaded(), ..Default::default() };
        let had_factor = match wave.factor {
            CONCURRENCY => in_flight > 1,
            _ => !wave.is_loaded() || load.has_neighbour_during(&reply.in_flight),
        };
        if had_factor {
            let value = match (wave.factor, case) {
                (LENGTH | LOADED_LENGTH, Case::Long(aim)) => Some(first.prompt_tokens.unwrap_or(aim)),
                _ => wave.is_loaded().then_some(in_flight),
            };
            conditions.note(wave.factor, value);
        }
        self.comparison.record(*index, &run(reply), &conditions);
    }

    pub fn into_report(self, planned_runs: usize) -> Report {
        let mut findings = self.comparison.findings(&FACTORS);
        findings.neighbour_failures = self.neighbour_failures.into();
        for (case, reason) in self.refused {
            if case == Case::Seeded {
                findings.not_tested.retain(|untested| ![SEED.name, LOADED_SEED.name].contains(&&*untested.factor));
            }
            findings.not_tested.push(Untested { factor: case.name(None), reason });
        }
        let is_replayed = self.ids.tell_requests_apart && !self.ids.rule_out_a_cache;
        let replayed = "every answer to the prompt had the same id, so a cache may have replayed the first";
        let doubt = lack_of_load(&findings).or(is_replayed.then(|| replayed.into()));
        Report::new(self.setup, planned_runs, findings, ControlFindings::default(), doubt)
    }
}

/// A server has no control to show that a workload can catch a fault, so it is held to a least load.
fn lack_of_load(findings: &Findings) -> Option<String> {
    let concurrency = findings.conditions.iter().find(|condition| condition.factor == CONCURRENCY.name);
    let lack = match concurrency.and_then(|condition| condition.values.last()) {
        None if findings.largest_batch() <= 1 => "no load was tested".into(),
        None => "no run was in flight with a copy of itself".into(),
        Some(&copies) if copies < LEAST_COPIES => format!("only {copies} copies of the request were in flight at once"),
        Some(_) if findings.has_tested(NEIGHBOURS.name) => return None,
        Some(_) => return Some("no run was in flight with another prompt that the server answered".into()),
    };
    // A wave takes at most a third of the runs.
    Some(format!("{lack}: a pass takes at least {} runs, with {LEAST_COPIES} answered at once", 3 * LEAST_COPIES))
}

/// When the requests of a wave were in flight. Only those that were answered put a load on the server.
struct Load {
    /// The time at which each request was sent, with the number that were then in flight.
    levels: Vec<(Instant, usize)>,
    neighbours: Vec<Range<Instant>>,
}

impl Load {
    fn of(results: &WaveResults) -> Self {
        let answered =
            results.iter().filter_map(|(planned, result)| Some((*planned, &result.as_ref().ok()?.in_flight)));
        let in_flight_at = |time| answered.clone().filter(|(_, span)| span.contains(&time)).count();
        let neighbours = answered.clone().filter(|&(planned, _)| planned == PlannedRequest::Neighbour);
        Self {
            levels: answered.clone().map(|(_, span)| (span.start, in_flight_at(span.start))).collect(),
            neighbours: neighbours.map(|(_, span)| span.clone()).collect(),
        }
    }

    /// The most requests in flight during one of them, itself included.
    fn most_during(&self, span: &Range<Instant>) -> usize {
        self.levels.iter().filter(|(time, _)| span.contains(time)).map(|&(_, level)| level).max().unwrap_or(1)
    }

    fn has_neighbour_during(&self, span: &Range<Instant>) -> bool {
        self.neighbours.iter().any(|neighbour| neighbour.start < span.end && span.start < neighbour.end)
    }
}

/// Whether two replies differ in a way that a server can bring about by merging or omitting chunks of a stream, while
/// it computes the same. Another number for the same token of the same text is never that.
fn may_differ_by_chunks_alone(a: &Reply, b: &Reply) -> bool {
    if a.chunks.or(b.chunks).is_none() || a.steps.is_empty() || b.steps.is_empty() {
        return false;
    }
    let is_cut_otherwise = a.chunks != b.chunks;
    if a.text != b.text {
        // A character that is split between two chunks can be lost.
        return is_cut_otherwise && a.steps == b.steps;
    }
    let same_tokens = a.steps.iter().map(|step| &step.token).eq(b.steps.iter().map(|step| &step.token));
    let same_logprobs = a.steps.iter().map(|step| step.logprob).eq(b.steps.iter().map(|step| step.logprob));
    !same_tokens || (same_logprobs && is_cut_otherwise && a.steps != b.steps)
}

fn run(reply: Reply) -> Run {
    let evidence = if reply.has_numbers() { Evidence::Logprobs } else { Evidence::Text };
    let steps = reply.steps.into_iter().map(|step| RunStep {
        // A float prints with every digit that tells it from its neighbours.
        numbers: digest_of(&format!("{:?} {:?}", step.logprob, step.top)),
        token: step.token,
        logprob: step.logprob,
    });
    Run { evidence, text: reply.text, steps: steps.collect(), digest: None }
}
