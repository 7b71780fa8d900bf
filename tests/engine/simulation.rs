//! One seed drives arrivals, cancellations, preemptions, suspensions, limits and cache pressure.

use std::collections::BTreeMap;
use std::fs;

use rayon::prelude::*;
use samebits::Numerics;
use samebits::device::cases::Random;
use samebits::engine::{Completion, Counters, Engine, Limits, Request, RequestId, Slot};
use samebits::model::Model;
use samebits::ops::{PAGE, Sampling};

use crate::support::{assert_same, checkpoint, cpu_in, engine, families, fixture, solo, tokens};

/// The pages of the cache, beside those that two windows take.
const PAGES: usize = 24;
/// The longest output of a request.
const MAX_TOKENS: usize = 60;

/// What one simulation exercised.
struct Run {
    counters: Counters,
    slots: Vec<Slot>,
}

fn window_of(family: &str) -> Option<usize> {
    let config = fs::read(fixture(family).join("config.json")).unwrap();
    let config: serde_json::Value = serde_json::from_slice(&config).unwrap();
    config.get("text_config").unwrap_or(&config)["sliding_window"].as_u64().map(|window| window as usize)
}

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
fn request(random: &mut Random, alone: &mut Engine, window: Option<usize>, longest: usize) -> (Request, Completion) {
    let mut lengths = vec![1, 15, 16, 17, 32, 49, 70, 130];
    lengths.extend(window.iter().flat_map(|window| [window - 10, *window, window + 1, window + 40, window + 41]));
    let length = if random.below(40) == 0 { longest } else { one_of(random, &lengths) };
    let mut prompt = tokens(one_of(random, &["a", "b", "c"]), length.min(longest));
    prompt.extend((0..one_of(random, &[0, 0, 1, 20])).map(|_| random.below(256) as u32));
    let mut request = Request {
        sample: random.below(2) as u64,
        ignore_eos: random.below(2) == 0,
        stop: one_of(random, &[vec![], vec![], vec!["ABBA".into(), "BBB".into()]]),
        top_logprobs: random.below(3),
        processed_logprobs: prompt.len().is_multiple_of(2),
        digests: true,
        score_prompt: random.below(5) == 0,
        prefix_cache: random.below(4) > 0,
        speculation: random.below(4) > 0,
        ..Request::new(prompt, sampling(random), one_of(random, &[0, 1, 2, 16, 30, MAX_TOKENS]))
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

fn simulate(family: &str, numerics: Numerics, seed: u32, requests: usize, run_ahead: bool) -> Run {
    let name = format!("{family}, seed {seed}");
    let random = &mut Random::named(&name);
    let window = window_of(family);
    let [model, alone] = [(); 2].map(|()| Model::load(&checkpoint(&fixture(family)), cpu_in(numerics)).unwrap());
    // A cache of no positions has two recurrent states, if the model has any.
    let (pages, pairs_of_states) = (PAGES + 2 * window.unwrap_or(0) / PAGE, [4, 1, 12][seed as usize % 3]);
    let memory = pages * model.cache_shape(1).page_bytes() + pairs_of_states * model.cache_bytes(0);
    let (mut engine, mut alone) = (engine(model, Some(memory)), engine(alone, None));
    // A request this long may need the cache to be divided anew.
    let longest = engine.capacity().min(pages * PAGE) - MAX_TOKENS - 21;
    engine.set_run_ahead(run_ahead);
    let mut open = BTreeMap::<RequestId, (Completion, Completion)>::new();
    let (mut submitted, mut steps, mut slots) = (0, 0, Vec::new());
    while submitted < requests || !open.is_empty() {
        for _ in 0..one_of(random, &[0, 0, 0, 0, 0, 0, 1, 4]).min(requests - submitted) {
            let (request, expected) = request(random, &mut alone, window, longest);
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
            (10, Some(id)) => {
                if let Some(suspended) = engine.suspend(id) {
                    let completions = open.remove(&id).unwrap();
                    open.insert(engine.resume(suspended), completions);
                }
            }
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
        assert!(engine.counters().cache_bytes <= memory, "{name}");
        slots.extend(engine.last_batch());
        steps += 1;
        assert!(steps < 1000 * requests, "{name} hangs");
    }
    assert!(engine.is_idle(), "{name}");
    assert_eq!(engine.counters().cache_bytes_in_use, 0, "{name} leaks pages or states");
    // Every page can be had again.
    let whole_cache = Request::new(tokens("all", (pages * PAGE).min(engine.capacity() - 1)), Sampling::greedy(), 1);
    assert_eq!(engine.complete(whole_cache).unwrap().steps.len(), 1, "{name}");
    Run { counters: engine.counters(), slots }
}

/// Returns whether the family has a window.
fn simulate_family(family: &str) -> bool {
    let (seeds, seeds_ahead) = if family == "llama" { (12, 3) } else { (2, 1) };
    let runs: Vec<Run> =
        (0..seeds + seeds_ahead).map(|seed| simulate(family, Numerics::Portable, seed, 50, seed >= seeds)).collect();
    let total = |count: fn(&Counters) -> u64| runs.iter().map(|run| count(&run.counters)).sum::<u64>();
    assert!(total(|run| run.preemptions) > 0 && total(|run| run.cached_tokens) > 0, "{family}");
    assert!((1..total(|run| run.drafted_tokens)).contains(&total(|run| run.accepted_tokens)), "{family}");

    let slots = || runs.iter().flat_map(|run| &run.slots);
    assert!(slots().any(|slot| slot.resumed && slot.cached > 0), "{family} never resumed from its own prefix");

    let Some(window) = window_of(family) else { return false };
    // The last row of these had lost sight of the first position.
    let past_window = || slots().filter(|slot| slot.start + slot.rows > window);
    assert!(past_window().any(|slot| slot.resumed), "{family} never resumed past its window");
    assert!(past_window().any(|slot| slot.cached > window), "{family} never shared more than its window");
    assert!(past_window().any(|slot| slot.drafts > 0), "{family} never drafted past its window");
    assert!(past_window().any(|slot| slot.start < window), "{family} never crossed its window in a chunk");
    true
}

#[test]
fn every_request_equals_its_solo_run_and_no_page_leaks() {
    let families = families();
    let with_a_window = families.par_iter().filter(|family| simulate_family(family)).count();
    assert!(with_a_window >= 3, "{families:?}");
}

#[test]
fn each_kind_of_state_passes_the_simulation_in_int8() {
    ["gemma4", "qwen3_5"].into_par_iter().for_each(|family| {
        assert!(simulate(family, Numerics::Int8, 0, 50, true).counters.cached_tokens > 0, "{family}");
    });
}
