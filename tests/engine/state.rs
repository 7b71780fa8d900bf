//! Windows and recurrent states: what they cost, and what is shared of them.

use std::fs;

use rayon::prelude::*;
use samebits::engine::{Engine, Limits, Request};
use samebits::model::Step;
use samebits::ops::{PAGE, Pick, Readout, Sampling, Sequence};

use crate::support::{
    assert_same, copy_of, drain, engine, families, fixture, greedy, model, seeded, solo, tiny, together, tokens,
};

#[test]
fn the_least_cache_gives_the_bits_of_one_step_that_frees_nothing() {
    const PROMPT: usize = 350;
    const ROWS: usize = 400;
    families().par_iter().for_each(|family| {
        let model = model(&fixture(family));
        let memory = model.cache_bytes(ROWS);
        let mut engine = engine(model, Some(memory));
        let request = Request { score_prompt: true, ..seeded(tokens("least", PROMPT), ROWS + 1 - PROMPT) };
        let completion = engine.complete(request.clone()).unwrap();
        let text = [request.prompt, completion.token_ids()].concat();

        let readout = |&next| Readout { pick: Pick::Given(next), top_logprobs: 0, digest: true };
        let step = Step {
            tokens: &text[..ROWS],
            sequences: vec![Sequence { start: 0, rows: ROWS, pages: (0..(ROWS / PAGE) as u32).collect() }],
            outputs: &(0..ROWS as u32).collect::<Vec<_>>(),
            readouts: &text[1..].iter().map(readout).collect::<Vec<_>>(),
        };
        let mut cache = engine.model_mut().cache(ROWS / PAGE, 1).unwrap();
        let outcomes = engine.model_mut().step_in(step, &mut cache).unwrap();
        let digests = completion.prompt.iter().chain(&completion.steps).map(|outcome| outcome.digest);
        assert!(digests.eq(outcomes.into_iter().map(|outcome| outcome.unwrap().digest)), "{family}");
    });
}

/// A tiny checkpoint with a context of 32,768.
fn with_long_context(family: &str, memory: usize) -> Engine {
    let folder = copy_of(family);
    let config = folder.path().join("config.json");
    let text = fs::read_to_string(&config).unwrap();
    fs::write(config, text.replace("\"max_position_embeddings\": 2048", "\"max_position_embeddings\": 32768")).unwrap();
    engine(model(folder.path()), Some(memory))
}

#[test]
fn a_cache_of_32000_positions_takes_its_full_attention_plus_the_windows_and_states() {
    const POSITIONS: usize = 32_000;
    // The keys and values of one position in one layer, in bf16.
    let kv = |heads: usize, padded_head: usize| 2 * heads * padded_head * 2;
    // For each value head a matrix, and three past inputs of the convolution for its q, k and v: padded to 32, in f32.
    let state = 4 * (32 * 32 + 3 * 3 * 32) * 4;
    let cases = [
        // Its last two layers borrow the caches of the first two.
        ("gemma4", POSITIONS * kv(1, 32), 4 * PAGE * kv(1, 16)),
        ("qwen3_5", POSITIONS * kv(1, 32), 2 * 2 * state),
    ];
    cases.into_par_iter().for_each(|(family, full, rest)| {
        let [mut least, mut short] = [0, 1].map(|less| with_long_context(family, full + rest - less));
        assert_eq!(least.model().cache_bytes(POSITIONS), full + rest, "{family}");
        assert!(least.capacity() >= POSITIONS && short.capacity() < POSITIONS, "{family}");

        let request = greedy(tokens("long", POSITIONS), 1);
        assert!(short.submit(request.clone()).unwrap_err().to_string().contains("needs 32000 positions"));
        assert_eq!(least.complete(request).unwrap().steps.len(), 1, "{family}");
        assert_eq!(least.counters().cache_bytes_touched, full + rest, "{family}");
    });
}

#[test]
fn a_large_budget_spends_on_a_window_only_a_chunk_and_the_idle_positions() {
    let mut engine = with_long_context("mistral", 1 << 30);
    let Limits { chunk, idle_positions, .. } = engine.limits();
    engine.complete(greedy(tokens("long", 6000), 1)).unwrap();
    assert_eq!(engine.model().cache_bytes(32_000), engine.model().cache_bytes(100 + PAGE));
    let most = 100 + chunk + idle_positions + 3 * PAGE;
    assert!((idle_positions..=most).contains(&(engine.counters().pages_touched * PAGE)), "{:?}", engine.counters());
}

#[test]
fn a_long_request_borrows_the_memory_of_windows_and_states_and_a_crowd_gets_it_back() {
    for family in ["ministral", "qwen3_5"] {
        let model = model(&fixture(family));
        let memory = model.cache_bytes(2000);
        let (mut engine, mut alone) = (engine(model, Some(memory)), tiny(family));
        let usual = engine.counters().pages;
        // Its prompt fits the usual division, and its output doesn't.
        let long = Request { speculation: false, ..seeded(tokens("long", 950), 1000) };
        assert_same(&engine.complete(long.clone()).unwrap(), &solo(&mut alone, &long), family);
        assert!(engine.counters().preemptions > 0 && engine.counters().cache_bytes <= memory, "{family}");

        let crowd: Vec<_> = (0..12).map(|index| seeded(tokens(&index.to_string(), 20), 20)).collect();
        let ids: Vec<_> = crowd.iter().map(|request| engine.submit(request.clone()).unwrap()).collect();
        let events = [engine.step().unwrap(), engine.step().unwrap()].concat();
        assert!(engine.last_batch().len() >= 3 && engine.counters().pages == usual, "{family}");
        let completions = drain(&mut engine, events);
        ids.iter()
            .zip(&crowd)
            .for_each(|(id, request)| assert_same(&completions[id], &solo(&mut alone, request), family));
    }
}

/// How many positions of a request's prompt come from the prefix cache.
fn cached(engine: &mut Engine, request: Request) -> usize {
    let (alone, before) = (solo(engine, &request), engine.counters().cached_tokens);
    assert_same(&engine.complete(request).unwrap(), &alone, "after a prefix");
    (engine.counters().cached_tokens - before) as usize
}

#[test]
fn a_prefix_is_shared_from_any_page_under_a_window_and_from_snapshots_of_a_recurrent_state() {
    for (family, expected) in [("ministral", [0, 288, 272, 192, 192, 336]), ("qwen3_5", [0, 288, 256, 128, 192, 336])] {
        let mut engine = tiny(family);
        engine.set_limits(Limits { idle_positions: usize::MAX, ..engine.limits() }).unwrap();
        let first = greedy(tokens("first", 300), 45);
        let fork = |shared: usize, rest: &str| greedy([&first.prompt[..shared], &tokens(rest, 30)].concat(), 2);
        let next_turn = [first.prompt.clone(), solo(&mut engine, &first).token_ids(), tokens("turn", 9)].concat();
        let requests = [
            first.clone(),
            first.clone(),
            fork(285, "edit"),
            fork(200, "second"),
            fork(200, "third"),
            greedy(next_turn, 2),
        ];
        assert_eq!(requests.map(|request| cached(&mut engine, request)), expected, "{family}");
    }
}

#[test]
fn prompts_that_arrive_together_compute_their_common_prefix_at_most_twice() {
    for (family, expected) in [("mistral", 7 * 192), ("ministral", 7 * 192), ("qwen3_5", 128 + 6 * 192)] {
        let mut engine = tiny(family);
        let prompt = |index: usize| [tokens("common", 200), tokens(&index.to_string(), 70)].concat();
        together(&mut engine, (0..8).map(|index| greedy(prompt(index), 2)));
        assert_eq!(engine.counters().cached_tokens, expected, "{family}");
    }
}

#[test]
fn a_preempted_request_goes_on_from_its_last_full_page_and_keeps_few_states() {
    for family in ["mistral", "qwen3_5"] {
        let mut engine = tiny(family);
        let request = Request { speculation: false, ..seeded(tokens("preempt", 5), 200) };
        let id = engine.submit(request.clone()).unwrap();
        let mut events: Vec<_> = (0..160).flat_map(|_| engine.step().unwrap()).collect();
        assert!(engine.preempt(id));
        events.extend(engine.step().unwrap());
        assert_eq!((engine.last_batch()[0].start, engine.last_batch()[0].rows), (160, 5), "{family}");
        let (counters, page_bytes) = (engine.counters(), engine.model().cache_shape(1).page_bytes());
        let states = counters.cache_bytes_touched - counters.pages_touched * page_bytes;
        assert!(states <= engine.model().cache_bytes(0), "{family} used more than two states");
        assert_same(&drain(&mut engine, events)[&id], &solo(&mut engine, &request), family);
    }
}

#[test]
fn an_expected_output_takes_one_step_and_one_that_goes_wrong_changes_nothing() {
    for family in ["mistral", "gemma4", "qwen3_5"] {
        let mut engine = tiny(family);
        let request = Request { speculation: false, ..seeded(tokens("replay", 30), 300) };
        let generated = solo(&mut engine, &request);
        for (right, steps) in [(300, 1), (250, 50)] {
            let mut expected = generated.token_ids();
            expected.iter_mut().skip(right).for_each(|token| *token = (*token + 1) % 256);
            let before = engine.counters().steps;
            assert_same(&engine.complete(Request { expected, ..request.clone() }).unwrap(), &generated, family);
            assert_eq!(engine.counters().steps - before, steps, "{family}");
        }
    }
}

#[test]
fn a_guess_that_was_partly_right_is_followed_by_another_at_once() {
    let mut engine = tiny("qwen3_5");
    let mut request = Request { prefix_cache: false, ..seeded(tokens("loop", 10), 300) };
    // Whatever the model says, about one token in eight is the second of these.
    request.sampling =
        Sampling { temperature: 20.0, logit_bias: [(65, 400.0), (66, 360.0)].into(), ..request.sampling };
    let id = engine.submit(request.clone()).unwrap();
    let (mut events, mut slots) = (Vec::new(), Vec::new());
    while !engine.is_idle() {
        events.extend(engine.step().unwrap());
        slots.extend_from_slice(engine.last_batch());
    }
    assert!(slots[1..].iter().any(|slot| slot.rows > slot.drafts + 1 && slot.drafts > 0), "{slots:?}");
    assert_same(&drain(&mut engine, events)[&id], &solo(&mut engine, &request), "with guesses");
}

#[test]
fn a_pass_that_ran_ahead_can_be_dropped_without_harm_to_a_recurrent_state() {
    let mut engine = tiny("qwen3_5");
    engine.set_run_ahead(true);
    let request = Request { speculation: false, ..seeded(tokens("ahead", 14), 20) };
    let id = engine.submit(request.clone()).unwrap();
    let events = engine.step().unwrap();
    let (in_use, page) = (engine.counters().cache_bytes_in_use, engine.model().cache_shape(1).page_bytes());
    assert_eq!(in_use, page + engine.model().cache_bytes(0), "the pass under way has a state of its own");
    engine.model_mut();
    assert_same(&drain(&mut engine, events)[&id], &solo(&mut engine, &request), "after a dropped pass");
}

#[test]
fn a_lone_kv_cache_is_refused_for_a_recurrent_model() {
    let mut model = model(&fixture("qwen3_5"));
    let shape = model.cache_shape(1);
    let mut cache = model.device_mut().kv_cache(shape).unwrap();
    let sequences = vec![Sequence { start: 0, rows: 1, pages: vec![0] }];
    let error = model.step(Step { tokens: &[1], sequences, outputs: &[], readouts: &[] }, &mut cache).unwrap_err();
    assert!(error.to_string().contains("step_in"), "{error}");
}
