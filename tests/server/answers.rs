//! Taking outputs apart, in each syntax and however the tokens cut them.

use std::fs;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use samebits::checkpoint::Checkpoint;
use samebits::receipt::{Job, Settings};
use samebits::request::Fields;
use samebits::text::{Answer, Chat, Framing, Prompt, Tokenizer};
use serde_json::{Value, json};

use crate::support::edited_model;

const HERMES: &str = r#"<think></think><tool_call>"arguments":"#;
const XML: &str = "<think></think><tool_call><function=<parameter=";
const LLAMA: &str = r#"<|start_header_id|>ipython "parameters":"#;
const GEMMA: &str = r#"<|channel><|tool_call>call:<|"|>"#;
const HARMONY: &str = "<|channel|><|message|><|call|>";
const MARKERS: &str = r#"<think> </think> <tool_call> </tool_call> [THINK] [/THINK] [TOOL_CALLS] [ARGS] [CALL_ID] <|tool_call|>
    <|/tool_call|> <|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|start|> <|channel|> <|constrain|> <|message|>
    <|end|> <|call|> <function_calls> </function_calls>"#;
const LONGEST_TOKEN: usize = 9;

/// The words that tell a template's syntax, an output, and its reasoning, content and calls.
#[rustfmt::skip]
fn cases() -> Vec<(&'static str, &'static str, Value)> {
    let one = json!([["f", {"text": "1", "count": 2}]]);
    let two = json!([["f", {"text": "é"}], ["g", {}]]);
    vec![
        (HERMES, "\n<think>\nHm <tool_call>.\n</think>\n\nSo <think>\n", json!(["Hm <tool_call>.", "So <think>\n", []])),
        (HERMES, " <thin <tool_cal ", json!(["", " <thin <tool_cal ", []])),
        (HERMES, "<think>Cut </thi", json!(["Cut </thi", "", []])),
        (HERMES, "Ok.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"text\": \"é\"}}\n</tool_call>\n<tool_call>{\"name\":\"g\"}", json!(["", "Ok.", two])),
        (HERMES, r#"<tool_call>{"arguments": {"text": "</tool_call>"}, "name": "f"}</tool_call> Done"#, json!(["", "Done", [["f", {"text": "</tool_call>"}]]])),
        (HERMES, r#"Use <tool_call>{"a"</tool_call>: <tool_call>{"name": "g", "arguments": "{}"}</tool_call>"#, json!(["", r#"Use <tool_call>{"a"</tool_call>:"#, [["g", {}]]])),
        (XML, "<tool_call>\n<function=f>\n<parameter=text>\n1\n</parameter>\n<parameter=count>\n2\n</parameter>\n</function>\n</tool_call>", json!(["", "", one])),
        (XML, "<tool_call><function=g><parameter=a>\nTrue\n</parameter><parameter=b>\n\nx\n\n</parameter></function></tool_call>", json!(["", "", [["g", {"a": true, "b": "\nx\n"}]]])),
        (LLAMA, r#"{"name": "f", "parameters": {"text": "é"}}; {"type": "function", "name": "g", "parameters": {}}"#, json!(["", "", two])),
        (LLAMA, r#"{"name": "Ann"}"#, json!(["", r#"{"name": "Ann"}"#, []])),
        ("[THINK][TOOL_CALLS][ARGS]", r#"[THINK]Hm[/THINK]Ok[TOOL_CALLS]f[ARGS]{"text": "é"}[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{}"#, json!(["Hm", "Ok", two])),
        ("[TOOL_CALLS]", r#"[TOOL_CALLS] [{"name": "f", "arguments": {"text": "é"}, "id": "a"}, {"name": "g", "arguments": {}}]"#, json!(["", "", two])),
        ("<|tool_call|><|start_of_role|>", r#"<|tool_call|>[{"name": "f", "arguments": {"text": "1", "count": 2}}]"#, json!(["", "", one])),
        ("<|tool|><|/tool|>", r#"<|tool_call|>[{"name": "f", "arguments": {"text": "1", "count": 2}}]<|/tool_call|>"#, json!(["", "", one])),
        ("<|tool|><|/tool|>", r#"[{"name": "f", "arguments": {"text": "1", "count": 2}}]"#, json!(["", "", one])),
        (GEMMA, "<|channel>thought\nHm\n<channel|><|tool_call>call:f{text:<|\"|>é<|\"|>}<tool_call|><|tool_call>call:g{}<tool_call|>", json!(["Hm", "", two])),
        (GEMMA, r#"<|tool_call>call:g{a:[1e-07,{b:<|"|>"},<|"|>}],c:None}<tool_call|>"#, json!(["", "", [["g", {"a": [1e-7, {"b": "\"},"}], "c": null}]]])),
        ("<functions><function_calls>", "<function_calls>f(text='1', count=2)</function_calls>", json!(["", "", one])),
        ("<functions><function_calls>", "<function_calls>f(text=\"é\")\ng()</function_calls>", json!(["", "", two])),
        (HARMONY, "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|> So\n", json!(["Hm", " So\n", []])),
        (HARMONY, r#"<|channel|>commentary<|message|>Ok<|end|><|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"text":"1","count":2}"#, json!(["", "Ok", one])),
        (HARMONY, r#" to=functions.f<|channel|>commentary json<|message|>{"text":"1","count":2}"#, json!(["", "", one])),
        (HARMONY, "No header", json!(["", "No header", []])),
    ]
}

/// A tokenizer whose ids from 259 on are these pieces. The markers among them are special if `are_special`.
fn tokenizer(signs: &str, pieces: &[&str], are_special: bool) -> Tokenizer {
    let model = edited_model("tokenizer.json", |bytes| {
        let mut file: Value = serde_json::from_slice(bytes).unwrap();
        for (piece, id) in pieces.iter().zip(259..) {
            let is_special = are_special && MARKERS.split_whitespace().any(|marker| marker == *piece);
            let token = json!({"id": id, "content": piece, "special": is_special});
            let token = crate::support::with(&file["added_tokens"][0], token);
            file["added_tokens"].as_array_mut().unwrap().push(token);
        }
        *bytes = file.to_string().into();
    });
    fs::write(model.path().join("chat_template.jinja"), format!("Go:{{# tools {signs} #}}")).unwrap();
    Tokenizer::load(&Checkpoint::open(model.path().to_str().unwrap()).unwrap()).unwrap()
}

fn read(tokenizer: &Tokenizer, tokens: &[u32]) -> Answer {
    let properties = json!({"text": {"type": "string"}, "count": {"type": "integer"}});
    let mut chat = Chat::user("Hi");
    chat.arguments
        .insert("tools".into(), json!([{"name": "f", "parameters": {"properties": properties}}, {"name": "g"}]));
    let job = Job::new(Prompt::Chat(chat), Settings::default().with_neutral_values(), tokenizer).unwrap();
    job.answer_reader(tokenizer).unwrap().unwrap().read(tokens)
}

/// `output` in random pieces. With `keeps_markers`, each marker is one.
fn cut<'a>(mut output: &'a str, keeps_markers: bool, random: &mut ChaCha8Rng) -> Vec<&'a str> {
    let marker_at = |text: &str| MARKERS.split_whitespace().find(|marker| keeps_markers && text.starts_with(marker));
    let mut pieces = Vec::new();
    while !output.is_empty() {
        let most = 1 + random.next_u32() as usize % LONGEST_TOKEN;
        let mut places = output.char_indices().skip(1).map(|(place, _)| place);
        let end = places.find(|&place| place >= most || marker_at(&output[place..]).is_some());
        let (piece, rest) = output.split_at(marker_at(output).map(str::len).or(end).unwrap_or(output.len()));
        pieces.push(piece);
        output = rest;
    }
    pieces
}

#[test]
fn an_output_gives_the_same_answer_however_its_tokens_cut_it() {
    let mut random = ChaCha8Rng::seed_from_u64(17);
    for (signs, output, expected) in cases() {
        let bytes = tokenizer(signs, &[], false);
        let whole = read(&bytes, &bytes.encode(output).unwrap());
        let call = |call: &samebits::text::ToolCall| json!([call.name, call.arguments.parse::<Value>().unwrap()]);
        assert_eq!(
            json!([whole.reasoning, whole.content, whole.tool_calls.iter().map(call).collect::<Value>()]),
            expected
        );

        for are_special in [false, true] {
            let cuts: Vec<_> = (0..12).map(|_| cut(output, are_special, &mut random)).chain([vec![output]]).collect();
            // A byte has a token already, and an added token's letters outside ASCII would stand for bytes.
            let mut pieces: Vec<&str> =
                cuts.concat().into_iter().filter(|piece| piece.len() > 1 && piece.is_ascii()).collect();
            pieces.sort_unstable();
            pieces.dedup();
            let tokenizer = tokenizer(signs, &pieces, are_special);
            for cut in cuts {
                let ids = |piece| {
                    pieces
                        .binary_search(piece)
                        .map_or_else(|_| bytes.encode(piece).unwrap(), |place| vec![259 + place as u32])
                };
                let answer = read(&tokenizer, &cut.iter().flat_map(ids).collect::<Vec<_>>());
                assert_eq!(answer, whole, "{cut:?}");
            }
        }
    }
}

#[test]
fn an_effort_becomes_what_the_template_has_for_it() {
    let job = |template: &str, effort: &str| -> Result<Value, samebits::Error> {
        let tokenizer = tokenizer(template, &["<think>"], false);
        let mut fields = Fields::parse(json!({"prompt": "Hi", "reasoning_effort": effort}).to_string().as_bytes())?;
        let prompt = fields.prompt(&Framing::default(), Some(&tokenizer))?;
        let Job { prompt: Prompt::Chat(chat), parameters, .. } =
            Job::new(prompt, Settings::default().with_neutral_values(), &tokenizer)?
        else {
            panic!("the model has a template")
        };
        Ok(json!([chat.arguments, parameters.suppress_tokens]))
    };
    assert_eq!(job("reasoning_effort", "low"), Ok(json!([{"reasoning_effort": "low"}, []])));
    assert_eq!(job("<think> enable_thinking", "none"), Ok(json!([{"enable_thinking": false}, []])));
    assert_eq!(job("<think> enable_thinking", "high"), Ok(json!([{"enable_thinking": true}, []])));
    assert_eq!(job("<think>", "none"), Ok(json!([{"reasoning_effort": "none"}, [259]])));
    assert_eq!(job("", "none"), Ok(json!([{}, []])));
    assert!(job("<think>", "low").unwrap_err().to_string().contains("has no reasoning_effort"));
    assert!(job("#}<think>{#", "none").unwrap_err().to_string().contains("always begins its reasoning"));
}
