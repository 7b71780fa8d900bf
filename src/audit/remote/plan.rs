//! What a remote audit sends, and in which order. Each wave varies one thing.
//!
//! No request can ask a server to empty its prefix cache, and what the cache holds may change every later run. So a
//! factor is judged against the last run that its request had alone, and only `WARM` runs find another cache than that.

use crate::audit::compare::Factor;

const MORE_RUNS: &str = "it needs more runs";
const MORE_LOAD: &str = "it needs more runs, and at least two requests in flight";

const fn factor(name: &'static str, meaning: &'static str, if_missing: &'static str) -> Factor {
    Factor { name, meaning, if_missing }
}

const REPETITION: Factor = factor("repetition", "sent again, alone", MORE_RUNS);
const WARM: Factor = factor("warm prefix", "sent after itself, other traffic or a prompt that starts alike", MORE_RUNS);
const CONCURRENCY: Factor = factor("concurrency", "among copies of itself; in flight:", MORE_LOAD);
const NEIGHBOURS: Factor = factor("neighbours", "among other prompts; in flight:", MORE_LOAD);
pub(super) const LENGTH: Factor = factor("prompt length", "a new prompt sent again, alone; tokens:", MORE_RUNS);
pub(super) const LOADED_LENGTH: Factor = factor("length under load", "that prompt among others; tokens:", MORE_LOAD);
pub(super) const SEED: Factor = factor("seed", "at a positive temperature with one seed, alone", MORE_RUNS);
pub(super) const LOADED_SEED: Factor = factor("seed under load", "the same among other prompts; in flight:", MORE_LOAD);

/// Not a factor: the run is there for the next to be judged against.
const BASELINE: Factor = factor("baseline", "", "");

pub(super) const FACTORS: [Factor; 8] =
    [REPETITION, WARM, CONCURRENCY, NEIGHBOURS, LENGTH, LOADED_LENGTH, SEED, LOADED_SEED];

/// Prompt lengths in tokens, on both sides of the sizes at which engines often change kernels or cut a prefill.
const LENGTHS: [usize; 4] = [56, 80, 480, 560];

/// A request whose runs are compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Probe {
    /// The user's.
    Main,
    /// The user's, sampled with a seed.
    Seeded,
    /// A prompt of about this many tokens.
    Long(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Member {
    Run(Probe),
    /// The first half of the prompt of this length, with another end.
    Sibling(usize),
    /// Other traffic.
    Neighbour,
}

/// Requests that are in flight together. The next wave starts when all have ended.
#[derive(Clone, Debug)]
pub(super) struct Wave {
    pub factor: Factor,
    pub members: Vec<Member>,
}

impl Wave {
    /// Whether its factor is one that needs other requests in flight.
    pub fn is_loaded(&self) -> bool {
        [CONCURRENCY, NEIGHBOURS, LOADED_LENGTH, LOADED_SEED].contains(&self.factor)
    }
}

impl Member {
    pub fn is_run(self) -> bool {
        matches!(self, Self::Run(_))
    }
}

/// The waves of an audit of exactly `runs` runs. The first is the user's request alone.
pub(super) fn waves(runs: usize, max_in_flight: usize) -> impl Iterator<Item = Wave> {
    // No one wave may use up a short audit's runs.
    let most = max_in_flight.min((runs / 3).max(2));
    let sizes = [most, 2, most / 2, 3, most / 4, most * 3 / 4, 5, most / 8].map(|size| size.max(2).min(most));
    let rounds = sizes.into_iter().cycle().zip(LENGTHS.into_iter().cycle());
    let all = opening(most).into_iter().chain(rounds.flat_map(|(size, length)| round(size, length))).flatten();
    all.scan(runs, |left, mut wave| {
        if *left == 0 {
            return None;
        }
        wave.members.retain(|member| !member.is_run() || left.checked_sub(1).map(|rest| *left = rest).is_some());
        Some(wave)
    })
}

/// Every factor once, in 29 runs.
fn opening(most: usize) -> Vec<Option<Wave>> {
    let long = LENGTHS.map(Probe::Long);
    let lengths = long.into_iter().flat_map(|probe| settled(LENGTH, probe));
    own_prompt(most.min(4)).chain(lengths).chain([mixed(LOADED_LENGTH, &long, most.min(8))]).collect()
}

/// Every factor again, at one size and one length.
fn round(size: usize, length: usize) -> impl Iterator<Item = Option<Wave>> {
    let (long, sibling) = (Probe::Long(length), Wave { factor: WARM, members: vec![Member::Sibling(length)] });
    own_prompt(size).chain([Some(sibling)]).chain(settled(LENGTH, long)).chain([mixed(
        LOADED_LENGTH,
        &[long],
        size.min(8),
    )])
}

fn own_prompt(size: usize) -> impl Iterator<Item = Option<Wave>> {
    settled(REPETITION, Probe::Main).into_iter().chain([
        alone(BASELINE, Probe::Seeded),
        alone(SEED, Probe::Seeded),
        crowd(CONCURRENCY, &[Probe::Main], size, 0),
        mixed(NEIGHBOURS, &[Probe::Main], size),
        mixed(LOADED_SEED, &[Probe::Seeded], size.min(16)),
    ])
}

/// The first run finds whatever the cache holds, and the second a full hit. Only the third finds the same as the last.
fn settled(factor: Factor, probe: Probe) -> [Option<Wave>; 3] {
    [alone(WARM, probe), alone(WARM, probe), alone(factor, probe)]
}

fn alone(factor: Factor, probe: Probe) -> Option<Wave> {
    Some(Wave { factor, members: vec![Member::Run(probe)] })
}

/// Half runs, half neighbours.
fn mixed(factor: Factor, probes: &[Probe], size: usize) -> Option<Wave> {
    crowd(factor, probes, size / 2, size - size / 2)
}

fn crowd(factor: Factor, probes: &[Probe], runs: usize, neighbours: usize) -> Option<Wave> {
    let pair = |index: usize| {
        let run = Member::Run(probes[index % probes.len()]);
        [(index < neighbours).then_some(Member::Neighbour), (index < runs).then_some(run)]
    };
    let members: Vec<Member> = (0..runs.max(neighbours)).flat_map(pair).flatten().collect();
    (members.len() > 1).then_some(Wave { factor, members })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_has_exactly_its_runs_and_keeps_to_the_limit_in_flight() {
        for (runs, limit) in (1..120).chain([1000]).flat_map(|runs| [1, 2, 3, 7, 64].map(|limit| (runs, limit))) {
            let waves: Vec<Wave> = waves(runs, limit).collect();
            assert_eq!(waves.iter().flat_map(|wave| &wave.members).filter(|member| member.is_run()).count(), runs);
            let most = waves.iter().map(|wave| wave.members.len()).max().unwrap();
            assert!(most <= limit && (runs < 1000 || most == limit), "{runs} runs, {most} of {limit}");
            let has_all = FACTORS.iter().all(|&factor| waves.iter().any(|wave| wave.factor == factor));
            assert!(has_all || runs < 29 || limit == 1, "{runs} runs, {limit} in flight");
        }
    }
}
