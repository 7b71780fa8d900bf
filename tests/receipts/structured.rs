//! Structured output and `min_tokens`. `tests/prompts/test_schemas.py` validates outputs against seeded schemas.

use std::ops::ControlFlow;

use samebits::checkpoint::Checkpoint;
use samebits::engine::{Completion, Engine, Finish, Request};
use samebits::receipt::{Identity, Job, Receipt, Verdict, verify};
use samebits::request::Fields;
use samebits::text::Prompt;
use samebits::{Device, Result};
use serde_json::{Value, json};

const END: u32 = 258;

fn engine() -> Engine {
    Engine::load(&Checkpoint::open("random:tiny").unwrap(), Device::cpu().unwrap()).unwrap()
}

fn job(engine: &Engine, mut request: Value, seed: u64) -> Result<Job> {
    for (name, default) in [("temperature", 1), ("max_tokens", 300), ("seed", seed)] {
        request.as_object_mut().unwrap().entry(name).or_insert(default.into());
    }
    let parameters = Fields::parse(request.to_string().as_bytes())?.settings()?.resolve(engine.model().checkpoint())?;
    Job::new(Prompt::Text("ab ab ab ab: ".into()), parameters, engine.tokenizer())
}

/// One output for each of 12 seeds.
fn outputs(request: &Value) -> Vec<Completion> {
    let mut engine = engine();
    let requests: Vec<Request> = (0..12).map(|seed| job(&engine, request.clone(), seed).unwrap().request()).collect();
    engine.complete_all(requests, |_| ControlFlow::Continue(())).unwrap().into_iter().map(Result::unwrap).collect()
}

/// The different texts of those outputs, which must all finish.
fn texts(request: Value) -> Vec<String> {
    let outputs = outputs(&request);
    assert!(outputs.iter().all(|output| output.finish == Some(Finish::EndToken)), "{request}");
    let mut texts: Vec<String> = outputs.into_iter().map(|output| output.text).collect();
    texts.sort();
    texts.dedup();
    texts
}

fn refusal(request: Value) -> String {
    let mut engine = engine();
    let error =
        job(&engine, request, 0).and_then(|job| engine.complete(job.request())).map(drop).unwrap_err().to_string();
    assert!(!error.contains('\n') && error.len() < 600, "{error}");
    error
}

#[test]
fn each_form_gives_only_its_own_texts_in_every_spelling() {
    let choice = json!(["", "a\"/\\\n", "né"]);
    assert_eq!(json!(texts(json!({"structured_outputs": {"choice": choice}}))), choice);
    assert_eq!(texts(json!({"guided_choice": ["a", "ab"]})), ["a", "ab"]);
    assert_eq!(texts(json!({"guided_regex": "^x/[12]|y$"})), ["x/1", "x/2", "y"]);
    assert_eq!(texts(json!({"guided_grammar": "start: \"a\" (\"b\" | <|im_start|> \"c\")"})), ["ab", "ac"]);
    let schema = json!({"name": "n", "schema": {"enum": [true, "b"]}});
    assert_eq!(texts(json!({"response_format": {"type": "json_schema", "json_schema": schema}})), ["\"b\"", "true"]);
    let closing = json!({"response_format": {"type": "json_object"}, "logit_bias": {"34": 6, "125": 6}});
    assert!(texts(closing).iter().all(|text| serde_json::from_str::<Value>(text).unwrap().is_object()));
}

#[test]
fn an_exclusive_bound_is_never_reached() {
    let ranges = [
        json!({"exclusiveMinimum": 0, "maximum": 0.5}),
        json!({"minimum": -0.5, "exclusiveMaximum": 0}),
        json!({"allOf": [{"exclusiveMinimum": 0}, {"maximum": 0.5}]}),
        json!({"exclusiveMaximum": 0, "anyOf": [{"minimum": -0.5}]}),
        json!({"$ref": "#/$defs/positive", "maximum": 0.5, "$defs": {"positive": {"exclusiveMinimum": 0}}}),
    ];
    for mut schema in ranges {
        schema["type"] = "number".into();
        for text in texts(json!({"guided_json": schema, "logit_bias": {"258": 20}})) {
            assert!((1e-9..=0.5).contains(&text.parse::<f64>().unwrap().abs()), "{text}");
        }
    }
}

#[test]
fn a_choice_may_have_thousands_of_texts_and_any_characters() {
    let labels: Vec<String> = (0..15_000).map(|label| format!("label {label}")).collect();
    let chosen = texts(json!({"guided_choice": labels}));
    assert!(chosen.len() > 6 && chosen.iter().all(|text| labels.contains(text)), "{chosen:?}");
    let signs: String = (0..128).map(char::from).chain("€\u{2028}😀".chars()).collect();
    assert_eq!(texts(json!({"guided_choice": [signs]})), [signs]);
}

#[test]
fn each_request_gets_its_own_constraint_whatever_was_compiled_before() {
    let mut engine = engine();
    let mut answer = |constraint: Value| {
        let request = job(&engine, json!({"structured_outputs": constraint}), 0).unwrap().request();
        engine.complete(request).unwrap().text.replace(char::is_whitespace, "")
    };
    for label in (0..20).chain((0..20).rev()).map(|label: u8| label.to_string()) {
        assert_eq!(answer(json!({"choice": [label]})), label);
    }
    for [first, second] in [["a", "b"], ["b", "a"], ["a", "b"]] {
        let properties = json!({first: {"const": 1}, second: {"const": 1}});
        let schema =
            json!({"type": "object", "properties": properties, "required": ["a", "b"], "additionalProperties": false});
        assert_eq!(answer(json!({"json": schema})), json!({first: 1, second: 1}).to_string());
    }
}

#[test]
fn a_grammar_may_be_gbnf() {
    let flat = "# A comment.\nroot ::= Sign-x ( [0-1] | \"\\x41\\\"\" ){1} # Another.\n\nSign-x ::=\n  [\\]] | \"\"\n";
    let all = ["0", "1", "A\"", "]0", "]1", "]A\""];
    let found = texts(json!({"grammar": flat}));
    assert!(found.len() > 3 && found.iter().all(|text| all.contains(&text.as_str())), "{found:?}");

    let nested = texts(json!({"grammar": "root ::= \"(\" root \")\" | [^\\x00-w\\x79-\\U0010ffff] |"}));
    for text in &nested {
        let (opened, closed) = (text.matches('(').count(), text.matches(')').count());
        assert!(opened == closed && ["", "x"].contains(&&text[opened..text.len() - closed]), "{text}");
    }
    assert!(nested.iter().any(|text| text.starts_with('(')));
}

#[test]
fn what_cannot_be_enforced_is_refused_by_name() {
    let properties: serde_json::Map<_, _> = (0..30_000).map(|index| (format!("p{index}"), json!({}))).collect();
    let cases = [
        (json!({"json": {"type": "array", "uniqueItems": true}}), "uniqueItems"),
        (json!({"json": {"type": "array", "uniqueItems": true, "x-guidance": {"lenient": true}}}), "uniqueItems"),
        (json!({"json": {"properties": {"a": {"not": {"type": "string"}}}}}), "\"not\""),
        (json!({"json": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}), "oneOf"),
        (json!({"json": {"type": "string", "format": "shoe-size"}}), "format"),
        (json!({"json": {"type": "string", "pattern": "(?<=a)b"}}), "look-"),
        (json!({"json": {"type": "integer", "minimum": 3, "maximum": 2}}), "minimum"),
        (json!({"json": {"$ref": "other.json"}}), "other.json"),
        (json!({"json": {"properties": properties}}), "too large"),
        (json!({"json": {"type": "integer", "multipleOf": 86_400_000}}), "multipleOf"),
        (
            json!({"json": {"allOf": [{"multipleOf": 9973}, {"$ref": "#/$defs/a"}], "$defs": {"a": {"multipleOf": 99.67}}}}),
            "multipleOf",
        ),
        (json!({"json": {"enum": [9_007_199_254_740_993_u64]}}), "enum"),
        (json!({"json": 3}), "a JSON schema"),
        (json!({"regex": "("}), "unclosed group"),
        (json!({"choice": []}), "one or more"),
        (json!({"grammar": "root ::= other"}), "other is not defined"),
        (json!({"grammar": "start: other"}), "other"),
        (json!({"regex": "a", "choice": ["a"]}), "exactly one"),
        (json!({"regex": "a", "whitespace_pattern": " "}), "whitespace_pattern"),
        (json!({"regex": "a", "reasoning": {"end": ""}}), "markers"),
    ];
    for (constraint, cause) in cases {
        let error = refusal(json!({"structured_outputs": constraint}));
        assert!(error.starts_with("structured_outputs ") && error.contains(cause), "{error}");
    }
    assert!(refusal(json!({"guided_regex": "a", "guided_choice": ["a"]})).contains("can't go with"));
    assert!(refusal(json!({"guided_regex": "a", "ignore_eos": true})).contains("ignore_eos"));
    assert!(refusal(json!({"min_tokens": 301})).starts_with("min_tokens must be at most"));
}

#[test]
fn a_long_chain_of_references_compiles_or_is_refused() {
    let schema = |length: usize| {
        let link = |index| {
            if index < length { json!({"$ref": format!("#/$defs/{}", index + 1)}) } else { json!({"const": 1}) }
        };
        let links: serde_json::Map<_, _> = (0..=length).map(|index| (index.to_string(), link(index))).collect();
        json!({"guided_json": {"$ref": "#/$defs/0", "$defs": links}})
    };
    let rules = |length: usize| {
        let links: String = (0..length).map(|index| format!("r{index} ::= (((r{})))\n", index + 1)).collect();
        json!({"grammar": format!("root ::= r0\n{links}r{length} ::= \"1\"")})
    };
    let mut engine = engine();
    for chain in [&schema as &dyn Fn(usize) -> Value, &rules] {
        let request = job(&engine, chain(990), 0).unwrap().request();
        assert_eq!(engine.complete(request).unwrap().text, "1");
        assert!(refusal(chain(5000)).contains("too large"));
    }
}

#[test]
fn the_constraint_starts_after_the_reasoning() {
    // The model would end at once if it could, and often writes the marker's two letters.
    let biases = json!({"258": 20, "60": 5, "62": 5, "256": -99, "257": -99});
    let request =
        |reasoning| json!({"structured_outputs": {"choice": ["yes"], "reasoning": reasoning}, "logit_bias": biases});
    let opened = texts(request(json!({"end": "<>"})));
    assert!(opened.len() > 6 && opened.iter().all(|text| text.split_once("<>").unwrap().1.trim_start() == "yes"));

    let mut optional = request(json!({"start": "x", "end": "<|im_start|>"}));
    optional["logit_bias"] = json!({"258": 20, "257": 4});
    let (reasoned, direct): (Vec<_>, Vec<_>) = outputs(&optional).into_iter().partition(|output| output.text != "yes");
    assert!(!reasoned.is_empty() && !direct.is_empty());
    for output in reasoned {
        let tokens = output.token_ids();
        let answer = engine().tokenizer().decode(tokens.split(|&token| token == 257).nth(1).unwrap());
        assert_eq!((tokens[0], answer.trim_start()), (u32::from(b'x'), "yes"));
    }
}

#[test]
fn min_tokens_holds_off_end_tokens_and_stop_strings_but_not_a_finished_grammar() {
    let lengths = |request| outputs(&request).iter().map(|output| output.steps.len()).collect::<Vec<_>>();
    assert_eq!(lengths(json!({"logit_bias": {END.to_string(): 50}})), [1; 12]);
    assert_eq!(lengths(json!({"logit_bias": {END.to_string(): 50}, "min_tokens": 5})), [6; 12]);
    assert_eq!(
        lengths(json!({"logit_bias": {"65": 50}, "stop_token_ids": [65], "suppress_tokens": [END], "min_tokens": 3})),
        [4; 12]
    );
    assert_eq!(outputs(&json!({"logit_bias": {"65": 50}, "stop": "AA", "min_tokens": 3}))[0].text, "AAA");
    assert_eq!(texts(json!({"guided_regex": "a{1,4}", "min_tokens": 3})), ["aaa", "aaaa"]);
    assert_eq!(texts(json!({"guided_regex": "a", "min_tokens": 3})), ["a"]);
}

#[test]
fn drafts_preemption_and_running_ahead_change_no_constrained_output() {
    let mut engine = engine();
    let request = json!({"guided_regex": "(ab ){20}(ab |ac ){20}[0-9]{5}", "top_k": 5, "repetition_penalty": 1.2});
    let request = job(&engine, request, 1).unwrap().request();
    let plain = engine.complete(Request { speculation: false, ..request.clone() }).unwrap();
    assert_eq!(plain.text.len(), 125);

    let mut wrong = plain.token_ids();
    wrong[50] = u32::from(b'!');
    for (expected, runs_ahead) in [(vec![], false), (vec![], true), (plain.token_ids(), false), (wrong, false)] {
        engine.set_run_ahead(runs_ahead);
        let (id, mut output) = (engine.submit(Request { expected, ..request.clone() }).unwrap(), Completion::default());
        for step in 1.. {
            engine.step().unwrap().into_iter().for_each(|(_, event)| _ = output.push(event).unwrap());
            if output.finish.is_some() {
                break;
            } else if step % 7 == 0 {
                assert!(engine.preempt(id));
            }
        }
        assert_eq!(output, plain);
    }
    let counters = engine.counters();
    assert!(
        0 < counters.accepted_tokens && counters.accepted_tokens < counters.drafted_tokens && counters.preemptions > 0
    );
}

#[test]
fn a_receipt_verifies_only_with_its_own_constraint() {
    let mut engine = engine();
    let schema = |names: [&str; 2]| {
        let properties = json!({names[0]: {"type": "boolean"}, names[1]: {"type": "null"}});
        json!({"type": "object", "properties": properties, "required": names, "additionalProperties": false})
    };
    let job = job(&engine, json!({"guided_json": schema(["b", "a"])}), 0).unwrap();
    let completion = engine.complete(job.request()).unwrap();
    let receipt = json!(job.receipt(&Identity::of(&engine).unwrap(), &completion).unwrap());
    let mut verdict = |constraint: Value| {
        let mut changed = receipt.clone();
        changed["sampling"]["structured_outputs"] = constraint;
        verify(&mut engine, Receipt::parse(&changed.to_string()).unwrap()).unwrap()
    };
    assert_eq!(verdict(json!({"json": schema(["b", "a"])})), Verdict::Verified);
    assert!(matches!(verdict(json!({"json": schema(["a", "b"])})), Verdict::Diverged(_)));
    assert!(matches!(verdict(Value::Null), Verdict::Diverged(_)));
}
