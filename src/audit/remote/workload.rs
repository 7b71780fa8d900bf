//! What a remote audit sends, and in which order. Each wave varies one thing.
//!
//! No request can ask a server to empty its prefix cache, and what the cache holds may change every later run. So a
//! factor is judged against the last run that its request had alone, and only `WARM` runs find another cache than that.

use crate::audit::compare::Factor;

const MORE_RUNS: &str = "it needs more runs";
const MORE_LOAD: &str = "it needs more runs, or the server answered no other request at the same time";

const fn factor(name: &'static str, meaning: &'static str, if_missing: &'static str) -> Factor {
    Factor { name, meaning, if_missing }
}

const REPETITION: Factor = factor("repetition", "sent again, alone", MORE_RUNS);
const WARM: Factor = factor("warm prefix", "sent after itself, other traffic or a prompt that starts alike", MORE_RUNS);
pub(super) const CONCURRENCY: Factor = factor("concurrency", "among copies of itself; in flight:", MORE_LOAD);
pub(super) const NEIGHBOURS: Factor = factor("neighbours", "among other prompts; in flight:", MORE_LOAD);
pub(super) const LENGTH: Factor = factor("prompt length", "a new prompt sent again, alone; tokens:", MORE_RUNS);
pub(super) const LOADED_LENGTH: Factor = factor("length under load", "that prompt among others; tokens:", MORE_LOAD);
pub(super) const SEED: Factor = factor("seed", "at a positive temperature with one seed, alone", MORE_RUNS);
pub(super) const LOADED_SEED: Factor = factor("seed under load", "the same among other prompts; in flight:", MORE_LOAD);

/// Not a factor: the run is there for the next to be judged against.
const BASELINE: Factor = factor("baseline", "", "");

pub(super) const FACTORS: [Factor; 8] =
    [REPETITION, WARM, CONCURRENCY, NEIGHBOURS, LENGTH, LOADED_LENGTH, SEED, LOADED_SEED];

/// The factors that take requests of the audit's own making.
pub(super) const FILLER_FACTORS: [Factor; 4] = [LENGTH, LOADED_LENGTH, SEED, LOADED_SEED];

/// Prompt lengths in tokens, on both sides of the sizes at which engines often change kernels or cut a prefill.
const LENGTHS: [usize; 4] = [56, 80, 480, 560];

/// The requests in flight that even a short audit reaches. Kernels often treat up to 4 rows as they treat one.
const OPENING_LOAD: usize = 8;

/// A request whose runs are compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Case {
    /// One of the user's, by its index.
    Own(usize),
    /// The user's, sampled with a seed.
    Seeded,
    /// A prompt of about this many tokens.
    Long(usize),
}

impl Case {
    /// The first of the user's.
    pub const MAIN: Self = Self::Own(0);

    /// What a report calls it.
    pub fn name(self, prompt_tokens: Option<usize>) -> String {
        match (self, prompt_tokens) {
            (Self::Own(_), _) => "the prompt".into(),
            (Self::Seeded, _) => "the prompt with a seed".into(),
            (Self::Long(_), Some(tokens)) => format!("a prompt of {tokens} tokens"),
            (Self::Long(tokens), None) => format!("a prompt of about {tokens} tokens"),
        }
    }
}

/// A request in a wave. Only a run's answer is compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PlannedRequest {
    Run(Case),
    /// The first half of the prompt of this length, with another end.
    SharedPrefix(usize),
    /// Other traffic.
    Neighbour,
}

/// Requests that are in flight together. The next wave starts when all have ended.
#[derive(Clone, Debug)]
pub(super) struct Wave {
    pub factor: Factor,
    pub requests: Vec<PlannedRequest>,
}

impl Wave {
    /// Whether its factor is one that needs other requests in flight.
    pub fn is_loaded(&self) -> bool {
        [CONCURRENCY, NEIGHBOURS, LOADED_LENGTH, LOADED_SEED].contains(&self.factor)
    }
}

impl PlannedRequest {
    pub fn is_run(self) -> bool {
        matches!(self, Self::Run(_))
    }
}

/// The waves of an audit of exactly `runs` runs. The first is the user's request alone.
pub(super) fn waves(runs: usize, max_in_flight: usize) -> impl Iterator<Item = Wave> {
    let sizes = sizes(runs, max_in_flight);
    let rounds = sizes.into_iter().cycle().zip(LENGTHS.into_iter().cycle());
    let later = rounds.flat_map(|(size, length)| round(size, length));
    up_to(runs, opening(sizes[0], max_in_flight).into_iter().chain(later))
}

/// The waves of an audit of the user's `count` prompts. Each is sent alone, and then in every round among the others.
pub(super) fn waves_of_prompts(count: usize, runs: usize, max_in_flight: usize) -> impl Iterator<Item = Wave> {
    let each_alone = move |factor| (0..count).map(move |index| alone(factor, Case::Own(index)));
    // If there are runs to spare, what a prefix cache changes is told apart from what a load does.
    let warm = each_alone(WARM).filter(move |_| runs >= 5 * count + 8);
    let round = move |(size, turn): (usize, usize)| {
        let cases: Vec<Case> = (0..count).map(|index| Case::Own((turn + index) % count)).collect();
        let among_others = |cases: &[Case]| {
            let neighbours = size.max(max_in_flight.min(OPENING_LOAD)) - cases.len();
            together(NEIGHBOURS, cases, cases.len(), neighbours)
        };
        let mut waves: Vec<_> = cases.chunks((size * 3 / 4).max(1)).map(among_others).collect();
        waves.extend([together(CONCURRENCY, &cases[..1], size.min(OPENING_LOAD / 2), 0), alone(REPETITION, cases[0])]);
        waves
    };
    let rounds = sizes(runs, max_in_flight).into_iter().cycle().zip(0..).flat_map(round);
    up_to(runs, each_alone(BASELINE).chain(warm).chain(rounds))
}

/// The requests in flight in each round, the most first. No one wave may use up a short audit's runs.
fn sizes(runs: usize, max_in_flight: usize) -> [usize; 8] {
    let most = max_in_flight.min((runs / 3).max(2));
    [most, 2, most / 2, 3, most / 4, most * 3 / 4, 5, most / 8].map(|size| size.max(2).min(most))
}

/// The waves that hold `runs` runs. The last loses the runs that are too many, and keeps its neighbours.
fn up_to(runs: usize, waves: impl Iterator<Item = Option<Wave>>) -> impl Iterator<Item = Wave> {
    waves.flatten().scan(runs, |runs_left, mut wave| {
        if *runs_left == 0 {
            return None;
        }
        wave.requests.retain(|planned| {
            let is_kept = !planned.is_run() || *runs_left > 0;
            *runs_left -= usize::from(is_kept && planned.is_run());
            is_kept
        });
        Some(wave)
    })
}

/// Every factor once, in 29 runs.
fn opening(most: usize, max_in_flight: usize) -> Vec<Option<Wave>> {
    let long = LENGTHS.map(Case::Long);
    let lengths = long.into_iter().flat_map(|case| settled(LENGTH, case));
    let mut waves: Vec<_> = own_prompt(most.min(4)).chain(lengths).collect();
    waves.push(mixed(LOADED_LENGTH, &long, most.min(OPENING_LOAD)));
    // Neighbours use up no runs, so they fill these waves.
    for wave in waves.iter_mut().flatten().filter(|wave| wave.requests.contains(&PlannedRequest::Neighbour)) {
        wave.requests.resize(max_in_flight.min(OPENING_LOAD), PlannedRequest::Neighbour);
    }
    waves
}

/// Every factor again, at one size and one length.
fn round(size: usize, length: usize) -> impl Iterator<Item = Option<Wave>> {
    let (long, half) =
        (Case::Long(length), Wave { factor: WARM, requests: vec![PlannedRequest::SharedPrefix(length)] });
    own_prompt(size).chain([Some(half)]).chain(settled(LENGTH, long)).chain([mixed(
        LOADED_LENGTH,
        &[long],
        size.min(8),
    )])
}

fn own_prompt(size: usize) -> impl Iterator<Item = Option<Wave>> {
    settled(REPETITION, Case::MAIN).into_iter().chain([
        alone(BASELINE, Case::Seeded),
        alone(SEED, Case::Seeded),
        together(CONCURRENCY, &[Case::MAIN], size, 0),
        mixed(NEIGHBOURS, &[Case::MAIN], size),
        mixed(LOADED_SEED, &[Case::Seeded], size.min(16)),
    ])
}

/// The first run finds whatever the cache holds, and the second a full hit. Only the third finds the same as the last.
fn settled(factor: Factor, case: Case) -> [Option<Wave>; 3] {
    [alone(WARM, case), alone(WARM, case), alone(factor, case)]
}

fn alone(factor: Factor, case: Case) -> Option<Wave> {
    Some(Wave { factor, requests: vec![PlannedRequest::Run(case)] })
}

/// Half runs, half neighbours.
fn mixed(factor: Factor, cases: &[Case], size: usize) -> Option<Wave> {
    together(factor, cases, size / 2, size - size / 2)
}

/// Neighbours and runs in turn. `None` if that makes only one request.
fn together(factor: Factor, cases: &[Case], runs: usize, neighbours: usize) -> Option<Wave> {
    let pair = |index: usize| {
        let run = PlannedRequest::Run(cases[index % cases.len()]);
        [(index < neighbours).then_some(PlannedRequest::Neighbour), (index < runs).then_some(run)]
    };
    let requests: Vec<PlannedRequest> = (0..runs.max(neighbours)).flat_map(pair).flatten().collect();
    (requests.len() > 1).then_some(Wave { factor, requests })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_has_exactly_its_runs_and_keeps_to_the_limit_in_flight() {
        for (runs, limit) in (1..120).chain([1000]).flat_map(|runs| [1, 2, 3, 7, 64].map(|limit| (runs, limit))) {
            let waves: Vec<Wave> = waves(runs, limit).collect();
            assert_eq!(waves.iter().flat_map(|wave| &wave.requests).filter(|planned| planned.is_run()).count(), runs);
            let most = waves.iter().map(|wave| wave.requests.len()).max().unwrap();
            assert!(most <= limit && (runs < 1000 || most == limit), "{runs} runs, {most} of {limit}");
            let has_all = FACTORS.iter().all(|&factor| waves.iter().any(|wave| wave.factor == factor));
            assert!(has_all || runs < 29 || limit == 1, "{runs} runs, {limit} in flight");
        }
    }
}
