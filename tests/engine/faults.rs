//! Kinds of fault that inference engines have shipped.

use std::fs;

use samebits::Error;
use samebits::engine::{Completion, Engine, Event, Finish, Limits, Request};
use samebits::ops::{Outcome, PAGE, Sampling};

use crate::support::{assert_same, copy_of, drain, greedy, open, seeded, solo, tiny, together, tokens};

/// A request whose output is `bytes`, which must all differ: each has a large bias until it has been used.
fn scripted(engine: &Engine, bytes: &[u8]) -> Request {
    let id = |byte: u8| (0..256).find(|&id| engine.tokenizer().token_bytes(id) == [byte]).unwrap();
    let logit_bias = bytes.iter().rev().zip(1u8..).map(|(&byte, rank)| (id(byte), 1000.0 * f32::from(rank))).collect();
    Request::new(vec![256], Sampling { logit_bias, repetition_penalty: 1e6, ..Sampling::greedy() }, bytes.len())
}

/// The token whose embedding is NaN in [`poisoned`].
const POISON: u32 = 257;

fn poisoned(pages: usize) -> Engine {
    let folder = copy_of("llama3");
    let name = "model.embed_tokens.weight";
    let index = fs::read(folder.path().join("model.safetensors.index.json")).unwrap();
    let index: serde_json::Value = serde_json::from_slice(&index).unwrap();
    let path = folder.path().join(index["weight_map"][name].as_str().unwrap());
    let mut bytes = fs::read(&path).unwrap();
    let (header, tensors) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    let table = tensors.info(name).unwrap();
    let row = 2 * table.shape[1];
    bytes[8 + header + table.data_offsets.0 + POISON as usize * row..][..row].fill(0xff);
    fs::write(path, bytes).unwrap();
    open(folder.path(), Some(pages))
}

#[test]
fn decode_is_unchanged_beside_prefills_of_9_10_and_129_tokens() {
    let mut engine = tiny("llama");
    let request = Request { speculation: false, ..greedy(tokens("decode", 20), 8) };
    let alone = solo(&mut engine, &request);
    engine.set_limits(Limits { mixed_chunk: 512, ..engine.limits() }).unwrap();
    let id = engine.submit(request).unwrap();
    let mut events = engine.step().unwrap();
    for length in [9, 10, 129] {
        engine.submit(greedy(tokens(&format!("prefill {length}"), length), 1)).unwrap();
        events.extend(engine.step().unwrap());
        assert_eq!(engine.last_batch().iter().map(|slot| slot.rows).collect::<Vec<_>>(), [1, length]);
    }
    assert_same(&drain(&mut engine, events)[&id], &alone, "beside prefills");
}

#[test]
fn every_split_of_a_prompt_across_a_tile_and_a_span_gives_the_same_bits() {
    let mut engine = tiny("llama");
    let request = Request { prefix_cache: false, ..greedy(tokens("split", 515), 2) };
    let limits = Limits { chunk: 1024, ..engine.limits() };
    engine.set_limits(limits).unwrap();
    let whole = solo(&mut engine, &request);
    for first in 1..request.prompt.len() {
        engine.set_limits(Limits { chunk: first, ..limits }).unwrap();
        let id = engine.submit(request.clone()).unwrap();
        let events = engine.step().unwrap();
        assert_eq!(engine.last_batch()[0].rows, first);
        engine.set_limits(limits).unwrap();
        assert_same(&drain(&mut engine, events)[&id], &whole, &format!("split at {first}"));
    }
    engine.set_limits(Limits { chunk: 1, ..limits }).unwrap();
    assert_same(&engine.complete(request).unwrap(), &whole, "chunks of 1");
}

#[test]
fn scoring_a_text_that_was_generated_past_two_spans_gives_the_same_bits() {
    let mut engine = tiny("llama");
    let request = seeded(tokens("long", 5), 1100);
    let generated = solo(&mut engine, &request);
    let text = [request.prompt, generated.token_ids()].concat();
    let scored = engine.complete(Request { score_prompt: true, ..greedy(text, 0) }).unwrap();
    let bits = |steps: &[Outcome]| steps.iter().map(|s| (s.token, s.logprob.to_bits(), s.digest)).collect::<Vec<_>>();
    assert_eq!(bits(&scored.prompt[4..]), bits(&generated.steps));
}

#[test]
fn a_cold_cache_a_full_hit_and_a_partial_hit_give_the_same_bits() {
    let mut engine = tiny("llama");
    let first = greedy(tokens("cache", 5 * PAGE), 6);
    let fork = greedy([&first.prompt[..2 * PAGE + 3], &tokens("fork", 40)].concat(), 6);
    let longer = greedy([&first.prompt[..], &[7]].concat(), 6);
    // The last row of a prompt is always computed, since its logits are wanted.
    for (request, cached) in [(&first, 0), (&first, 4 * PAGE), (&fork, 2 * PAGE), (&longer, 5 * PAGE)] {
        let alone = solo(&mut engine, request);
        let before = engine.counters().cached_tokens;
        assert_same(&engine.complete(request.clone()).unwrap(), &alone, &format!("{cached} cached"));
        assert_eq!(engine.counters().cached_tokens - before, cached as u64);
    }
}

#[test]
fn one_token_is_unchanged_when_the_rest_of_the_cache_is_nan() {
    let request = greedy(vec![5], 3);
    let mut engine = poisoned(4);
    let clean = solo(&mut engine, &request);
    assert_eq!(engine.complete(greedy(vec![POISON; 4 * PAGE], 1)), Err(Error::Logits));
    assert_same(&engine.complete(request).unwrap(), &clean, "in a cache of NaN");
}

#[test]
fn a_request_with_nothing_to_pick_fails_alone_and_is_never_cached() {
    let mut engine = poisoned(64);
    let good = Request { prefix_cache: false, ..greedy(tokens("good", 30), 5) };
    let alone = solo(&mut engine, &good);
    let bad = greedy([tokens("bad", 40), vec![POISON], tokens("rest", 40)].concat(), 5);
    engine.set_limits(Limits { chunk: 20, ..engine.limits() }).unwrap();
    let results = together(&mut engine, [bad.clone(), good, Request { score_prompt: true, ..bad }]);
    assert_eq!([&results[0], &results[2]], [&Err(Error::Logits); 2]);
    assert_same(results[1].as_ref().unwrap(), &alone, "beside NaN");
    assert_eq!((engine.counters().pages_in_use, engine.counters().pages_idle), (0, 0));
}

#[test]
fn a_wrong_draft_whose_row_is_nan_does_no_harm() {
    let mut engine = poisoned(64);
    let request = greedy(tokens("draft", 10), 12);
    let alone = solo(&mut engine, &request);
    let expected = [&alone.token_ids()[..3], &[POISON; 8]].concat();
    assert_same(&engine.complete(Request { expected, ..request }).unwrap(), &alone, "after a NaN draft");
}

#[test]
fn a_neighbours_settings_do_not_leak() {
    let mut engine = tiny("llama");
    let unfiltered = seeded(tokens("leak", 9), 30);
    let mut filtered = unfiltered.clone();
    filtered.sampling = Sampling { top_k: 2, top_p: 0.5, presence_penalty: 2.0, ..filtered.sampling };
    let requests = [greedy(unfiltered.prompt.clone(), 30), unfiltered, filtered];
    for (request, result) in requests.iter().zip(together(&mut engine, requests.clone())) {
        assert_same(&result.unwrap(), &solo(&mut engine, request), "beside other settings");
    }
}

#[test]
fn a_request_evicted_after_two_tokens_resumes_with_the_same_tokens() {
    let mut engine = tiny("llama");
    let mut request = Request { prefix_cache: false, speculation: false, ..seeded(tokens("evict", 20), 20) };
    request.sampling.frequency_penalty = 0.5;
    let alone = solo(&mut engine, &request);
    let id = engine.submit(request).unwrap();
    let mut events = [engine.step().unwrap(), engine.step().unwrap()].concat();
    assert!(engine.preempt(id));
    events.extend(engine.step().unwrap());
    let slot = engine.last_batch()[0];
    assert_eq!((slot.start, slot.rows, slot.resumed), (0, 22, true));
    assert_same(&drain(&mut engine, events)[&id], &alone, "after preemption");
}

#[test]
fn nan_and_infinity_are_refused_in_each_parameter_by_name() {
    let mut engine = tiny("llama");
    for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        let cases = [
            ("temperature", Sampling { temperature: bad.into(), ..Sampling::default() }),
            ("top_p", Sampling { top_p: bad.into(), ..Sampling::default() }),
            ("min_p", Sampling { min_p: bad.into(), ..Sampling::default() }),
            ("repetition_penalty", Sampling { repetition_penalty: bad, ..Sampling::default() }),
            ("frequency_penalty", Sampling { frequency_penalty: bad, ..Sampling::default() }),
            ("presence_penalty", Sampling { presence_penalty: bad, ..Sampling::default() }),
            ("logit_bias", Sampling { logit_bias: [(1, bad)].into(), ..Sampling::default() }),
        ];
        for (name, sampling) in cases {
            let error = engine.submit(Request::new(vec![1], sampling, 1)).unwrap_err();
            assert!(error.to_string().starts_with(name), "{error}");
        }
    }
    assert!(engine.is_idle());
}

#[test]
fn only_the_repetition_penalty_counts_the_prompt() {
    let mut engine = tiny("llama");
    let prompt = vec![65, 65];
    let first = engine.complete(Request { top_logprobs: 259, ..greedy(prompt.clone(), 1) }).unwrap().steps.remove(0);
    // This bias puts the prompt's token ahead by 1, which a penalty of 2 would undo.
    let behind = first.logprob - first.top_logprobs.iter().find(|(token, _)| *token == 65).unwrap().1;
    let biased = Sampling { logit_bias: [(65, behind + 1.0)].into(), ..Sampling::greedy() };
    let mut next = |sampling| engine.complete(Request::new(prompt.clone(), sampling, 1)).unwrap().steps[0].token;
    assert_eq!(next(Sampling { frequency_penalty: 2.0, presence_penalty: 2.0, ..biased.clone() }), 65);
    assert_ne!(next(Sampling { repetition_penalty: 1e6, ..biased }), 65);
}

#[test]
fn the_stop_string_that_completes_first_ends_the_text_and_is_never_emitted() {
    let mut engine = tiny("llama");
    let stop = ["bcdef", "cd", "abx"].map(String::from).to_vec();
    let request = Request { stop, ..scripted(&engine, b"zabcdefg") };
    // With the whole output expected, rows past the stop are computed, and must be thrown away.
    let expected = engine.complete(scripted(&engine, b"zabcdefg")).unwrap().token_ids();
    for request in [request.clone(), Request { expected, ..request }] {
        let Completion { text, steps, finish, .. } = engine.complete(request).unwrap();
        assert_eq!((text.as_str(), steps.len(), finish), ("zab", 5, Some(Finish::Stop)));
    }
    let held_back = Request { stop: vec!["bcx".into()], ..scripted(&engine, b"abc") };
    assert_eq!(engine.complete(held_back).unwrap().text, "abc");
}

#[test]
fn a_character_split_over_tokens_comes_whole_and_an_unfinished_one_is_not_lost() {
    let mut engine = tiny("llama");
    for (bytes, expected) in [(&b"\xe6\x95\xa3"[..], "\u{6563}"), (b"\xe6\x95", "\u{fffd}")] {
        engine.submit(scripted(&engine, bytes)).unwrap();
        let events = (0..bytes.len()).flat_map(|_| engine.step().unwrap());
        let texts: Vec<Event> = events.map(|(_, event)| event).filter(|e| matches!(e, Event::Text(_))).collect();
        assert_eq!(texts, [Event::Text(expected.into())]);
    }
}
