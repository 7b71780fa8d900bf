//! One seed drives arrivals, cancellations, preemptions, limits and cache pressure.

use std::collections::BTreeMap;

use samebits::device::cases::Random;
use samebits::engine::{Completion, Counters, Engine, Limits, Request, RequestId};
use samebits::ops::{PAGE, Sampling};

use crate::support::{FAMILIES, assert_same, fixture, open, solo, tiny, tokens};

const PAGES: usize = 24;

fn one_of<T: Clone>(random: &mut Random, choices: &[T]) -> T {
    choices[random.below(choices.len())].clone()
}

fn sampling(random: &mut Random) -> Sampling {
    Sampling {
        temperature: one_of(random, &[0.0, 0.0, 0.3, 1.0]),
        top_k: one_of(random, &[0, 0, 3]),
        top_p: one_of(random, &[1.0, 0.9]),
        min_p: one_of(random, &[0.0, 0.1]),
        repetition_penalty: one_of(random, &[1.0, 1.0, 1.2]),
        frequency_penalty: one_of(random, &[0.0, 0.0, 0.1]),
        // Outputs over a few tokens repeat themselves, so drafts are made, and are often wrong.
        logit_bias: one_of(random, &[vec![], vec![(65, 9.0), (66, 9.0)], vec![(258, 2.0)]]).into_iter().collect(),
        seed: random.below(4) as u64,
        ..Sampling::default()
    }
}

/// A request that shares some of its prompt with others, and its result when run alone.
fn request(random: &mut Random, alone: &mut Engine) -> (Request, Completion) {
    let mut prompt = tokens(one_of(random, &["a", "b", "c"]), one_of(random, &[1, 15, 16, 17, 32, 49, 70, 130]));
    prompt.extend((0..one_of(random, &[0, 0, 1, 20])).map(|_| random.below(256) as u32));
    let mut request = Request {
        sample: random.below(2) as u64,
        ignore_eos: random.below(2) == 0,
        stop: one_of(random, &[vec![], vec![], vec!["ABBA".into(), "BBB".into()]]),
        top_logprobs: random.below(3),
        digests: true,
        score_prompt: random.below(5) == 0,
        prefix_cache: random.below(4) > 0,
        speculation: random.below(4) > 0,
        ..Request::new(prompt, sampling(random), one_of(random, &[0, 1, 2, 16, 30, 60]))
    };
    let expected = solo(alone, &request);
    if random.below(4) == 0 {
        request.expected = expected.token_ids();
        request.expected.truncate(random.below(60));
        request.expected.extend(tokens("wrong", random.below(20)));
    }
    (request, expected)
}

fn limits(random: &mut Random) -> Limits {
    Limits {
        max_batch: one_of(random, &[1, 3, 8, 64]),
        chunk: one_of(random, &[1, 7, 16, 50, 512]),
        mixed_chunk: one_of(random, &[1, 9, 128]),
        draft_rows: one_of(random, &[0, 12, 100]),
        cache_positions: one_of(random, &[0, 10 * PAGE, usize::MAX, usize::MAX]),
        idle_positions: one_of(random, &[0, usize::MAX]),
    }
}

fn simulate(family: &str, seed: u32, requests: usize) -> Counters {
    let name = format!("{family}, seed {seed}");
    let random = &mut Random::named(&name);
    let (mut engine, mut alone) = (open(&fixture(family), Some(PAGES)), tiny(family));
    let mut open = BTreeMap::<RequestId, (Completion, Completion)>::new();
    let (mut submitted, mut steps) = (0, 0);
    while submitted < requests || !open.is_empty() {
        for _ in 0..one_of(random, &[0, 0, 0, 0, 0, 0, 1, 4]).min(requests - submitted) {
            let (request, expected) = request(random, &mut alone);
            open.insert(engine.submit(request).unwrap(), (Completion::default(), expected));
            submitted += 1;
        }
        let victim = open.keys().nth(random.below(open.len().min(8))).copied();
        match (random.below(50), victim) {
            (0, Some(id)) => {
                assert!(engine.cancel(id), "{name}");
                let (partial, expected) = open.remove(&id).unwrap();
                assert!(expected.steps.starts_with(&partial.steps), "{name}");
            }
            (1..=2, Some(id)) => drop(engine.preempt(id)),
            (3..=8, _) => engine.set_limits(limits(random)).unwrap(),
            (9, None) => engine.clear_prefix_cache(),
            _ => {}
        }
        for (id, event) in engine.step().unwrap() {
            let (completion, _) = open.get_mut(&id).expect("an ended request gives no event");
            if completion.push(event).unwrap() {
                let (completion, expected) = open.remove(&id).unwrap();
                assert_same(&completion, &expected, &name);
            }
        }
        assert!(engine.last_batch().len() <= engine.limits().max_batch, "{name}");
        steps += 1;
        assert!(steps < 1000 * requests, "{name} hangs");
    }
    assert!(engine.is_idle(), "{name}");
    assert_eq!(engine.counters().pages_in_use, 0, "{name} leaks pages");
    // Every page can be had again.
    let whole_cache = Request::new(tokens("all", PAGES * PAGE), Sampling::greedy(), 1);
    assert_eq!(engine.complete(whole_cache).unwrap().steps.len(), 1, "{name}");
    engine.counters()
}

#[test]
fn every_request_equals_its_solo_run_and_no_page_leaks() {
    for family in FAMILIES {
        let seeds = if family == "llama" { 12 } else { 3 };
        let runs: Vec<Counters> = (0..seeds).map(|seed| simulate(family, seed, 50)).collect();
        let total = |count: fn(&Counters) -> u64| runs.iter().map(count).sum::<u64>();
        assert!(total(|run| run.preemptions) > 0 && total(|run| run.cached_tokens) > 0, "{family}");
        assert!((1..total(|run| run.drafted_tokens)).contains(&total(|run| run.accepted_tokens)), "{family}");
    }
}
