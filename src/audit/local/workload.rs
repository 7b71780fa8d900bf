//! The workload of a local audit. Runs go in waves, each of which starts on an idle engine and can be replayed.
//!
//! A step costs about the same for 1 row as for 12, and a neighbour's rows prove nothing, so there are a few small
//! waves, then large ones with few neighbours. Arrivals and departures take those through the sizes in between.

use std::collections::BTreeMap;

use crate::device::cases::Random;
use crate::engine::Request;
use crate::ops::{PAGE, Sampling};

/// What a wave varies besides its size and its neighbours.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Variation {
    Arrival,
    Chunks,
    Cache,
    Preemption,
    Threads,
    Speculation,
}
use Variation::*;

/// The sizes and variations of the waves that follow the first run. Even a few runs meet every variation.
const OPENING: [(usize, &[Variation]); 9] = [
    (3, &[Arrival, Chunks, Cache, Preemption, Threads, Speculation]),
    (usize::MAX, &[]),
    (1, &[Chunks, Speculation]),
    (2, &[Preemption, Threads]),
    (5, &[Arrival, Cache]),
    (8, &[Arrival, Chunks, Threads, Speculation]),
    (13, &[Arrival, Preemption]),
    (17, &[Cache, Speculation]),
    (33, &[Arrival, Chunks]),
];
/// The variations of the large waves, in turn.
const CYCLE: [&[Variation]; 4] = [
    &[Arrival, Cache],
    &[Arrival, Chunks, Preemption],
    &[Arrival, Threads, Speculation],
    &[Arrival, Chunks, Cache, Preemption],
];

/// The runs and the variations of the long request's waves. A run that shares its prompt through the cache costs little.
const LONG: [(usize, &[Variation]); 2] = [(1, &[Arrival, Chunks, Preemption, Threads]), (18, &[Cache])];

/// The steps of a wave that run on other numbers of threads. They are few, since one thread is slow.
const THREADED_STEPS: usize = 9;
const LARGEST_CHUNK: usize = 2048;

/// A request in a wave.
pub(super) struct PlannedRequest {
    pub request: Request,
    /// The step before which it is submitted.
    pub arrival: usize,
    /// The index of the audited request that it is a run of; `None` for a neighbour, whose result is thrown away.
    pub run_of: Option<usize>,
    /// It is preempted once it has this many tokens.
    pub preempt_after: Option<usize>,
}

/// Requests that share steps, in order of arrival.
pub(super) struct Wave {
    pub requests: Vec<PlannedRequest>,
    /// The rows of prefill in each step, in a cycle.
    pub chunks: Vec<usize>,
    /// The steps that don't use the usual number of threads, and what they use.
    pub threads: BTreeMap<usize, usize>,
}

/// What a workload is made from. The same values give the same waves.
#[derive(Clone, Copy)]
pub(super) struct Workload<'a> {
    pub requests: &'a [Request],
    pub runs: usize,
    pub max_batch: usize,
    pub vocabulary: usize,
    /// The longest sequence that the model and the cache take.
    pub context: usize,
    pub threads: usize,
}

impl Workload<'_> {
    /// The first run of each request, alone and plain, which its others are compared with.
    pub fn first_waves(self) -> impl Iterator<Item = Wave> {
        self.requests.iter().take(self.runs).enumerate().map(|(index, request)| {
            let request = Request { prefix_cache: false, speculation: false, ..request.clone() };
            let planned = PlannedRequest { request, arrival: 0, run_of: Some(index), preempt_after: None };
            Wave { requests: vec![planned], chunks: vec![LARGEST_CHUNK], threads: BTreeMap::new() }
        })
    }

    /// The other runs of one long request, which generates `length` tokens: as prefill and as decode, in a small batch
    /// and in a large one.
    pub fn long_waves(self, length: usize) -> impl Iterator<Item = Wave> {
        LONG.into_iter().map(move |(runs, variations)| {
            let neighbours = (self.max_batch / 2).min(2);
            let runs = vec![0; runs.min(self.max_batch - neighbours)];
            self.wave(&mut Random::named("long wave"), &runs, neighbours, variations, &[length])
        })
    }

    /// The other runs, which take the requests in turn. `lengths` are the tokens that the first runs generated.
    pub fn later_waves(self, lengths: &[usize]) -> impl Iterator<Item = Wave> {
        let (mut left, mut turns) = (self.runs - lengths.len(), (0..lengths.len()).cycle());
        (0..).map_while(move |index: usize| {
            let random = &mut Random::named(&format!("wave {index}"));
            // No one opening wave may use up a short audit's runs.
            let (size, variations, most_runs) = match OPENING.get(index) {
                Some(&(size, variations)) => (size.min(self.max_batch), variations, self.runs.div_ceil(8)),
                None => (self.max_batch - random.below(self.max_batch / 3 + 1), CYCLE[index % CYCLE.len()], left),
            };
            let fewest_neighbours = size.div_ceil(20);
            let runs = (size - fewest_neighbours).max(1).min(most_runs).min(left);
            left -= runs;
            // Neighbours fill an opening wave, so that a short audit also reaches the largest batch.
            let size = if index < OPENING.len() { size } else { size.min(runs + runs.div_ceil(16)) };
            let turns: Vec<usize> = turns.by_ref().take(runs).collect();
            (runs > 0).then(|| self.wave(random, &turns, size - runs, variations, lengths))
        })
    }

    /// `runs` has the index of each run's request.
    fn wave(
        &self,
        random: &mut Random,
        runs: &[usize],
        neighbours: usize,
        variations: &[Variation],
        lengths: &[usize],
    ) -> Wave {
        let has = |variation| variations.contains(&variation);
        let length = runs.iter().map(|&index| lengths[index]).sum::<usize>().div_ceil(runs.len());
        let at_once = |request, run_of| PlannedRequest { request, arrival: 0, run_of, preempt_after: None };
        let run = |&index: &usize| {
            let request = &self.requests[index];
            let speculation = has(Speculation) && request.speculation;
            at_once(Request { prefix_cache: has(Cache), speculation, ..request.clone() }, Some(index))
        };
        let mut requests: Vec<PlannedRequest> = runs.iter().map(run).collect();
        for (planned, &index) in requests.iter_mut().zip(runs).step_by(16) {
            planned.preempt_after =
                (has(Preemption) && lengths[index] > 1).then(|| 1 + random.below(lengths[index] - 1));
        }
        let own = &self.requests[runs[0]].prompt;
        for index in 0..neighbours {
            let place = if index == 0 { 0 } else { 1 + random.below(requests.len()) };
            requests.insert(place, at_once(self.neighbour(random, own, index, has(Cache), length), None));
        }

        // The steps within which all requests arrive, so that the last shares steps with the first.
        let window = length.div_ceil(3);
        if has(Arrival) {
            let mut arrivals: Vec<usize> = requests.iter().map(|_| 1 + random.below(window)).collect();
            arrivals.sort_unstable();
            requests.iter_mut().zip(arrivals).skip(1).for_each(|(planned, arrival)| planned.arrival = arrival);
        }
        // Chunks are as small as they can be while all prompts still get in before the first run ends.
        let prompt_rows: usize = requests.iter().map(|planned| planned.request.prompt.len()).sum();
        let largest = (2 * prompt_rows).div_ceil(window).min(LARGEST_CHUNK);
        let mut chunks = vec![LARGEST_CHUNK];
        if has(Chunks) {
            chunks = (0..window.max(8)).map(|_| 1 + random.below(largest)).collect();
            chunks[0] = 1;
        }
        let thread_counts = [self.threads.div_ceil(2), (self.threads + 1).min(1024), 1].into_iter().cycle();
        let steps = (0..).step_by(length.div_ceil(THREADED_STEPS)).take(if has(Threads) { THREADED_STEPS } else { 0 });
        Wave { requests, chunks, threads: steps.zip(thread_counts).collect() }
    }

    /// Another prompt, with other settings. Identical neighbours would hide rows that are mixed up.
    fn neighbour(&self, random: &mut Random, own: &[u32], index: usize, cache: bool, length: usize) -> Request {
        // The first one starts as the runs do, which gives the first of them a partial hit.
        let shared = if index == 0 && cache { own.len().min(PAGE.max(own.len() / 2)) } else { 0 };
        let longest = if index == 0 { 130 } else { 8 };
        let other: Vec<u32> = (0..=random.below(longest)).map(|_| random.below(self.vocabulary) as u32).collect();
        let mut prompt = [&own[..shared], &other].concat();
        prompt.truncate(self.context - 1);

        let seed = random.below(1 << 30) as u64;
        let sampling = match random.below(4) {
            0 => Sampling::greedy(),
            1 => Sampling { seed, ..Sampling::default() },
            2 => Sampling { seed, temperature: 0.7, top_k: 40, top_p: 0.9, ..Sampling::default() },
            _ => Sampling { seed, temperature: 1.3, min_p: 0.05, repetition_penalty: 1.2, ..Sampling::default() },
        };
        let max_tokens = length.div_ceil(3) + 1 + random.below(length.div_ceil(3));
        Request { ignore_eos: true, prefix_cache: shared > 0, ..Request::new(prompt, sampling, max_tokens) }
    }
}
