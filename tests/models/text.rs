//! Tokenizing, and output text with its stop strings.

mod version_1;

use std::collections::HashSet;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use samebits::Device;
use samebits::checkpoint::Checkpoint;
use samebits::engine::{Engine, Finish, Request};
use samebits::ops::Sampling;
use samebits::text::{Chat, Offsets, Prompt, TextStream, Tokenizer};
use serde_json::{Value, json};

use crate::support::{copy_of, open, patch};

/// Token i is the byte i.
fn bytes() -> Tokenizer {
    Tokenizer::load(&Checkpoint::open("random:tiny").unwrap()).unwrap()
}

/// A tokenizer in the form of Llama 2's, which adds a start token.
fn sentencepiece(settings: Value) -> Tokenizer {
    let pieces = ["<unk>", "<s>", "▁", "a", "b", "▁a", "ab", "<0xE6>", "<0x95>", "<0xA3>"];
    let vocab: serde_json::Map<_, _> =
        pieces.into_iter().zip(0..).map(|(piece, id)| (piece.into(), json!(id))).collect();
    let text = json!({"Sequence": {"id": "A", "type_id": 0}});
    let template = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, text]);
    let file = json!({
        "added_tokens": [{
            "id": 1, "content": "<s>", "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        }],
        "normalizer": {"type": "Sequence", "normalizers": [
            {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ]},
        "pre_tokenizer": null,
        "post_processor": {
            "type": "TemplateProcessing", "single": template, "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"},
            {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]},
        "model": {"type": "BPE", "unk_token": "<unk>", "vocab": vocab, "merges": [["▁", "a"], ["a", "b"]]},
    });
    let model = copy_of("llama");
    patch(&model, "tokenizer.json", file);
    patch(&model, "tokenizer_config.json", json!({"bos_token": {"content": "<s>"}, "eos_token": null}));
    patch(&model, "tokenizer_config.json", settings);
    std::fs::write(model.path().join("chat_template.jinja"), "{{ bos_token }}{{ messages[0].content }}").unwrap();
    Tokenizer::load(&open(model.path()).unwrap()).unwrap()
}

/// The pieces of the text, the last from `finish`, and the stop string that was reached.
fn stream(tokenizer: &Tokenizer, tokens: &[u32], stops: &[&str]) -> (Vec<String>, Option<String>) {
    let mut stream = TextStream::new(tokenizer, &stops.iter().map(|&stop| stop.into()).collect::<Vec<_>>()).unwrap();
    let mut pieces: Vec<String> = tokens.iter().map(|&token| stream.push(token)).collect();
    pieces.push(stream.finish());
    (pieces, stream.stop().map(String::from))
}

#[test]
fn the_start_token_is_never_doubled() {
    let tokenizer = sentencepiece(json!({}));
    assert_eq!(tokenizer.encode("a").unwrap(), [1, 5]);
    assert_eq!(tokenizer.encode("<s>a").unwrap(), [1, 5]);
    assert_eq!(tokenizer.encode_prompt(&Prompt::Chat(Chat::user("a"))).unwrap(), [1, 5]);
}

#[test]
fn the_llama_tokenizer_class_decides_where_a_space_is_prepended() {
    let ids = |key: &str, value: bool| {
        sentencepiece(json!({"tokenizer_class": "LlamaTokenizer", key: value})).encode("a<s>a").unwrap()
    };
    assert_eq!(ids("legacy", true), [1, 5, 1, 5]);
    assert_eq!(ids("legacy", false), [1, 5, 1, 3]);
    assert_eq!(ids("add_prefix_space", false), [1, 3, 1, 3]);
}

#[test]
fn a_character_split_over_tokens_comes_out_whole_and_an_unfinished_one_is_not_lost() {
    for (tokenizer, tokens) in [(bytes(), [0xe6, 0x95, 0xa3]), (sentencepiece(json!({})), [7, 8, 9])] {
        assert_eq!(stream(&tokenizer, &tokens, &[]).0, ["", "", "散", ""]);
        assert_eq!(stream(&tokenizer, &tokens[..2], &[]).0, ["", "", "\u{fffd}"]);
    }
}

#[test]
fn special_tokens_and_ids_that_pad_the_vocabulary_add_no_text() {
    assert_eq!(bytes().decode(&[72, 257, 5000, 105]), "Hi");
    assert_eq!((bytes().token_bytes(258), bytes().token_bytes(5000)), (b"<|im_end|>".to_vec(), vec![]));
}

#[test]
fn the_stop_string_that_completes_first_ends_the_text() {
    // " a", "ab", "ab", "b": stops fall within tokens and across them.
    let (tokenizer, tokens) = (sentencepiece(json!({})), [5, 6, 6, 4]);
    let cases: [(&[&str], &str, Option<&str>); 5] = [
        (&["aabab", "ba"], " aa", Some("ba")),
        (&["b", "aab"], " ", Some("aab")),
        (&["ab", "aa"], " ", Some("aa")),
        (&["abb"], " aab", Some("abb")),
        (&["abbb"], " aababb", None),
    ];
    for (stops, text, stop) in cases {
        let (pieces, reached) = stream(&tokenizer, &tokens, stops);
        assert_eq!((pieces.concat().as_str(), reached.as_deref()), (text, stop), "{stops:?}");
    }
}

#[test]
fn a_stop_string_matches_whole_special_tokens_and_across_those_it_leaves_out() {
    let tokenizer = bytes();
    let tokens = tokenizer.encode("a<|im_start|><|im_start|>b<|endoftext|>c").unwrap();
    let cases = [
        ("<|im_start|>", Some("a")),
        ("<|endoftext|>", Some("ab")),
        ("a<|im_start|>", Some("")),
        ("<|im_start|>b", Some("a")),
        ("b<|endoftext|>c", Some("a")),
        ("bc", Some("a")),
        ("ab<|endoftext|>", Some("")),
        ("im_start", None),
        ("a<|im", None),
        ("|>b", None),
        ("a<|endoftext|>", None),
    ];
    for (stop, text) in cases {
        let (pieces, reached) = stream(&tokenizer, &tokens, &[stop]);
        assert_eq!((&*pieces.concat(), reached.is_some()), (text.unwrap_or("abc"), text.is_some()), "{stop}");
    }
}

#[test]
fn an_end_token_completes_a_stop_string() {
    let mut stream = TextStream::new(&bytes(), &["b<|im_end|>".into()]).unwrap();
    let text = stream.push(97) + &stream.push(98);
    stream.push_end_token(258);
    assert_eq!((text + &stream.finish(), stream.stopped()), ("a".into(), true));
}

#[test]
fn the_tokenizers_own_end_token_ends_an_output() {
    let model = copy_of("llama");
    patch(&model, "tokenizer_config.json", json!({"eos_token": "<|im_start|>"}));
    let mut engine = Engine::load(&open(model.path()).unwrap(), Device::cpu().unwrap()).unwrap();
    assert_eq!(engine.tokenizer().end_tokens(), [258, 257]);
    let sampling = Sampling { logit_bias: [(257, 100.0)].into(), ..Sampling::default() };
    let completion = engine.complete(Request::new(vec![1], sampling, 8)).unwrap();
    assert_eq!((completion.token_ids(), completion.finish), (vec![257], Some(Finish::EndToken)));
}

#[test]
fn only_a_new_message_loses_the_space_before_its_first_word() {
    let text = |mut stream: TextStream| [1, 5, 5].map(|token| stream.push(token)).concat();
    let stream = |settings| TextStream::new(&sentencepiece(settings), &[]).unwrap();
    assert_eq!(text(stream(json!({}))), " a a");
    assert_eq!(text(stream(json!({})).starting_message()), "a a");
    let without_prefix = json!({"tokenizer_class": "LlamaTokenizer", "add_prefix_space": false});
    assert_eq!(text(stream(without_prefix).starting_message()), " a a");
    assert_eq!(TextStream::new(&bytes(), &[]).unwrap().starting_message().push(32), " ");
}

#[test]
fn the_tokens_of_one_character_share_its_offset() {
    assert_eq!(bytes().offsets("é散<|im_end|>a").unwrap(), [0, 0, 1, 1, 1, 2, 12]);
    // Neither the start token nor the first space is in the text.
    assert_eq!(sentencepiece(json!({})).offsets(" a b").unwrap(), [0, 0, 0, 2, 3]);

    let (tokenizer, mut offsets) = (bytes(), Offsets::default());
    let output = [0xe6, 0x95, 0xa3, 257, 0xe6, 97, 0xff, 98];
    assert_eq!(tokenizer.decode(&output), "散\u{fffd}a\u{fffd}b");
    assert_eq!(output.map(|id| offsets.push(&tokenizer.output_bytes(id))), [0, 0, 0, 1, 1, 2, 3, 4]);
}

#[test]
fn every_file_that_changes_ids_or_text_changes_a_digest() {
    let digests = |file: &str, text: &str| {
        let model = copy_of("llama");
        std::fs::create_dir(model.path().join("additional_chat_templates")).unwrap();
        std::fs::write(model.path().join(file), text).unwrap();
        let tokenizer = Tokenizer::load(&open(model.path()).unwrap()).unwrap();
        (tokenizer.digest().to_string(), tokenizer.template_digest().unwrap().to_string())
    };
    let settings = [
        "{}",
        r#"{"tokenizer_class": "GPT2Tokenizer"}"#,
        r#"{"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": true}"#,
        r#"{"split_special_tokens": true}"#,
        r#"{"bos_token": "<|im_end|>"}"#,
        r#"{"turn_token": "<|im_end|>"}"#,
        r#"{"added_tokens_decoder": {"259": {"content": "Hi"}}}"#,
        r#"{"added_tokens_decoder": {"259": {"content": "Hi", "lstrip": true}}}"#,
    ];
    let mut tokenizers = settings.map(|settings| digests("tokenizer_config.json", settings).0).to_vec();
    tokenizers.push(digests("added_tokens.json", r#"{"Ho": 259}"#).0);
    tokenizers.push(digests("special_tokens_map.json", r#"{"pad_token": "<pad>"}"#).0);
    assert_eq!(tokenizers.iter().collect::<HashSet<_>>().len(), tokenizers.len());

    let (plain, with_tools) = (digests("notes.txt", "a"), digests("additional_chat_templates/tool_use.jinja", "a"));
    assert!(plain.0 == with_tools.0 && plain.1 != with_tools.1);
}

#[test]
fn text_is_held_back_only_while_it_may_begin_a_stop_string() {
    assert_eq!(stream(&bytes(), &bytes().encode("xENxE").unwrap(), &["END"]).0, ["x", "", "", "ENx", "", "E"]);
    assert!(TextStream::new(&bytes(), &[String::new()]).is_err());
}

#[test]
fn a_stream_gives_the_decoded_text_up_to_its_first_stop() {
    let tokenizer = bytes();
    let config =
        ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(2000) };
    let token = prop::sample::select(vec![97_u32, 98, 0xe6, 0x95, 0xa3, 0xff, 257]);
    proptest!(config, |(tokens in prop::collection::vec(token, 0..20), stops in prop::collection::vec("[ab散\u{fffd}]{1,4}", 0..8))| {
        let whole = tokenizer.decode(&tokens);
        let first = stops.iter().filter_map(|stop| whole.find(stop).map(|start| (start + stop.len(), start))).min();
        let (pieces, reached) = stream(&tokenizer, &tokens, &stops.iter().map(String::as_str).collect::<Vec<_>>());
        prop_assert_eq!(pieces.concat(), &whole[..first.map_or(whole.len(), |(_, start)| start)]);
        prop_assert_eq!(reached.is_some(), first.is_some());
    });
}

#[cfg(feature = "hub")]
#[test]
#[ignore = "downloads a model"]
fn smollm2_gets_the_ids_that_transformers_gives() {
    let tokenizer = Tokenizer::load(&Checkpoint::open(samebits::checkpoint::DEFAULT_MODEL).unwrap()).unwrap();
    assert_eq!(tokenizer.encode("  1 world  ").unwrap(), [216, 216, 33, 905, 256]);
    let chat = tokenizer.encode_prompt(&Prompt::Chat(Chat::user("Hi"))).unwrap();
    assert_eq!((chat.len(), &chat[..2], &chat[24..]), (31, &[1, 9690][..], &[26843, 2, 198, 1, 520, 9531, 198][..]));
}
