//! Files of prompts in each form that people save.

use std::fs;

use serde_json::{Value, json};

use crate::{assert_refused, generate, json_lines, run, text};

const JOB: &str = "--max-tokens 2 --json --prompts";
const SHEET: &str = "id,Prompt,Answer\n1,What is 2 + 2?,4\n2,\"Sum up; this, too:\nline \"\"two\"\"\",\n";

/// What `generate` prints for a file of this name, or for standard input if the name is `-`.
#[track_caller]
fn printed(name: &str, contents: impl Into<Vec<u8>>, status: i32) -> Vec<u8> {
    let (folder, mut command) = (tempfile::tempdir().unwrap(), generate(JOB));
    if name == "-" {
        command.arg(name).write_stdin(contents);
    } else {
        fs::write(folder.path().join(name), contents.into()).unwrap();
        command.arg(folder.path().join(name));
    }
    run(&mut command, status).stdout
}

#[track_caller]
fn records(name: &str, contents: impl Into<Vec<u8>>, status: i32) -> Vec<Value> {
    json_lines(&printed(name, contents, status))
}

fn prompts(records: &[Value]) -> Vec<&str> {
    records.iter().map(|record| record["prompt"]["chat"]["messages"][0]["content"].as_str().unwrap()).collect()
}

#[track_caller]
fn assert_errors(records: &[Value], causes: &[&str]) {
    assert_eq!(records.len(), causes.len(), "{records:?}");
    for (record, cause) in records.iter().zip(causes) {
        let error = record["error"].as_str().unwrap_or_default();
        assert!(error.contains(cause) && error.is_empty() == cause.is_empty(), "{cause}: {record}");
    }
}

fn utf_16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(bytes).collect()
}

#[test]
fn a_misspelt_or_unsupported_parameter_fails_its_line() {
    let cases = json!({
        "temprature": "temperature", "Temperature": "temperature", "top-p": "top_p", "topK": "top_k", "sede": "seed",
        "max_new_tokens": "max_tokens", "stop_sequences": "stop", "system_prompt": "system", "N": "n", "stops": "stop",
        "bad_words": "", "num_beams": "", "min_new_tokens": "min_tokens", "guided_jsno": "guided_json",
        "sampling_params": "",
    });
    let cases = cases.as_object().unwrap();
    let lines: String = cases.keys().map(|key| format!("{}\n", json!({"prompt": "Hi", key: 2}))).collect();
    let expected = |(key, right): (&String, &Value)| match right.as_str().unwrap() {
        "" => json!(format!("{key} is not supported")),
        right => json!(format!("{key} is not a parameter; write {right}")),
    };
    let errors: Vec<Value> = records("-", lines, 2).into_iter().map(|mut record| record["error"].take()).collect();
    assert_eq!(errors, cases.iter().map(expected).collect::<Vec<_>>());
    assert_errors(
        &records("-", "{\"Promt\": \"Hi\"}\n{\"prompt\": \"a\", \"prompt\": \"b\"}", 2),
        &["write prompt", "twice"],
    );
}

#[test]
fn other_keys_are_carried_as_they_were_written() {
    let columns = r#""step":1.10,"speed":null,"topic":[1e400],"date":"x","top":{"a":" b "},"options":[],"text":"t""#;
    let line = format!("{{\"id\": 123456789012345678901234567891, \"custom_id\": \"r\", \"prompt\": \"Hi\", {columns}");
    let output = printed("-", format!("{line}}}\n{line}, \"top_p\": 2}}\n"), 2);
    for (index, (record, rest)) in text(&output).lines().zip(["version", "error"]).enumerate() {
        let origin =
            format!(r#""index":{index},"id":123456789012345678901234567891,"custom_id":"r","extra":{{{columns}}}"#);
        assert!(record.starts_with(&format!("{{{origin},\"{rest}\"")), "{record}");
    }
    assert_eq!(text(&output).lines().count(), 2);
}

#[test]
fn a_sheet_gives_the_same_records_however_it_is_saved() {
    let clean = records("a.csv", SHEET, 0);
    assert_eq!(prompts(&clean), ["What is 2 + 2?", "Sum up; this, too:\nline \"two\""]);
    assert_eq!((&clean[0]["id"], &clean[0]["extra"]), (&json!("1"), &json!({"Answer": "4"})));
    let with = |delimiter: &str| SHEET.replace(", too", "~").replace(',', delimiter).replace('~', ", too");
    let windows = |sheet: &str| sheet.replace('\n', "\r\n");
    let saved: [(&str, Vec<u8>); 9] = [
        ("-", SHEET.into()),
        ("a.tsv", with("\t").into()),
        ("A.CSV", format!("\u{feff}{}", windows(&with(";"))).into()),
        ("a.csv", format!("sep=;\n{}", with(";")).into()),
        ("a.txt", utf_16(&windows(&with("\t")), u16::to_le_bytes)),
        ("a.csv", SHEET.replace("id,Prompt", "\"ID\",\" PROMPT \"").into()),
        ("a.csv", format!("My prompts,,\n,,\n{SHEET},,\n\n").into()),
        ("a.csv", SHEET.replace("Answer", "Answer,").replace(",4", ",4,").into()),
        ("a.txt", format!("#TYPE System.Object\n{}", SHEET.trim_end()).into()),
    ];
    for (name, contents) in saved {
        assert_eq!(records(name, contents.clone(), 0), clean, "{name}: {}", String::from_utf8_lossy(&contents));
    }
    assert_eq!(prompts(&records("a.csv", "prompt\nYes, or no?\n\"a\nb\"\n", 0)), ["Yes, or no?", "a\nb"]);
}

#[test]
fn a_sheets_cells_set_parameters_as_json_does() {
    let sheet = "prompt;Temperature;Max Tokens;seed;ignore_eos;stop;top_k\nHi;0,7;3.0;5;TRUE;42;-1\nHi;;;;;;\n";
    let line =
        json!({"prompt": "Hi", "temperature": 0.7, "max_tokens": 3, "seed": 5, "ignore_eos": true, "stop": "42"});
    assert_eq!(records("a.csv", sheet, 0), records("-", format!("{line}\nHi\n"), 0));
}

#[test]
fn what_is_ambiguous_in_a_sheet_is_named() {
    let sheet =
        b"prompt\tseed\n\"Hi\" she said\t\na\t1\t2\nb\t1.2E+11\nc\t1.000\ncaf\xe9\t\nfine\t\n\"open\t\nmore\t\n";
    let causes = ["quote", "3 cells for 2 columns", "seed must be", "seed must be", "UTF-8", "", "quote"];
    assert_errors(&records("a.tsv", sheet, 2), &causes);
    assert_errors(&records("a.csv", "id, prompt\n1, \"a, b\"\n2, c\n", 2), &["space before a quote", ""]);
    assert_refused(generate(JOB).arg("-").write_stdin("id,question\n1,Why?\n"), "column named prompt");
    let titled = run(generate(JOB).arg("-").write_stdin("Title\t\nid\tprompt\n1\tWhy?\n"), 2);
    assert!(text(&titled.stderr).contains("line 2 looks like a sheet's header"));
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.csv");
    for (sheet, cause) in [
        ("id,question\n1,Why?\n", "column named prompt"),
        ("id,question,kind\n1,Why?,prompt\n2,Who?,other\n", "column named prompt"),
        ("prompt,Prompt\na,b\n", "two columns"),
        ("PK\x03\x04zip", "workbook"),
    ] {
        fs::write(&path, sheet).unwrap();
        assert_refused(generate(JOB).arg(&path), cause);
    }
}

#[test]
fn json_gives_the_same_records_as_lines_an_array_or_indented_objects() {
    let objects = [json!({"prompt": "a ] , \\\" é", "meta": {"k": [1, 2]}}), json!({"prompt": "b"})];
    let lines = format!("{}\n{}\n", objects[0], objects[1]);
    let clean = printed("-", &*lines, 0);
    let array = format!("{:#}", json!(objects));
    let saved: [(&str, Vec<u8>); 8] = [
        ("-", array.clone().into()),
        ("-", json!(objects).to_string().into()),
        ("A.JSON", format!("\u{feff}\r\n{}\r\n", array.replace('\n', "\r\n")).into()),
        ("a.json", json!([objects[0], "b"]).to_string().into()),
        ("-", format!("{:#}\n{:#}\n", objects[0], objects[1]).into()),
        ("a.json", utf_16(&array, u16::to_le_bytes)),
        ("-", utf_16(&lines, u16::to_le_bytes)),
        ("a.jsonl", utf_16(&lines, u16::to_be_bytes)),
    ];
    for (name, contents) in saved {
        assert_eq!(text(&printed(name, contents, 0)), text(&clean), "{name}");
    }
    // What precedes a fault is answered.
    assert_eq!(records("a.json", &array[..array.len() - 9], 2).len(), 1);
    assert_errors(&records("-", "[{\"prompt\": \"a\"}, 5, {\"prompt\": \"b\"}]", 2), &["", "not a JSON object", ""]);
}

#[test]
fn text_that_only_resembles_another_form_stays_text() {
    for first in [
        "[INST] Hello",
        "[1, 2, 3]",
        "[\"a\", \"b\"] is sorted",
        "Define word, prompt, and token",
        "{x} = 1",
        "Synonyms: quick,prompt,fast",
    ] {
        assert_eq!(prompts(&records("-", format!("{first}\nnext\n"), 0)), [first, "next"]);
    }
}

#[test]
fn a_line_of_openais_batch_form_is_its_request() {
    let line = |url: &str, body: Value| json!({"custom_id": "r", "method": "POST", "url": url, "body": body});
    let messages = json!([{"role": "user", "content": "Hi"}]);
    let lines = [
        line("/v1/chat/completions", json!({"model": "any", "messages": messages, "max_tokens": 3})),
        line("/v1/completions", json!({"model": "any", "prompt": "Hi"})),
        line("/v1/embeddings", json!({"input": "Hi"})),
        line("/v1/chat/completions", json!({"messages": messages, "response_format": {"type": "xml"}})),
    ];
    let records = records("a.jsonl", lines.map(|line| line.to_string()).join("\n"), 2);
    assert_errors(&records, &["", "", "url must be", "response_format"]);
    let plain = json!({"custom_id": "r", "messages": messages, "max_tokens": 3});
    assert_eq!(records[..1], self::records("-", plain.to_string(), 0));
    assert_eq!(records[1]["prompt"], json!({"text": "Hi"}));
}

#[test]
fn a_line_that_is_too_long_or_too_deep_fails_alone() {
    let deep = format!(r#"{{"prompt": "a", "chat_template_kwargs": {{"a": {}{}}}}}"#, "[".repeat(125), "]".repeat(125));
    let input = format!("one\n{}\n{deep}\ntwo\n", "a".repeat((64 << 20) + 1));
    assert_errors(&records("-", input, 2), &["", "longer than 64 MiB", "nested", ""]);
    let sheet = format!("prompt\none\n\"{}\nb\"\ntwo\n", "a".repeat(65 << 20));
    assert_errors(&records("a.csv", sheet, 2), &["", "longer than 64 MiB", ""]);
}

#[test]
fn an_unsupported_parameter_that_asks_for_nothing_passes() {
    records("-", json!({"prompt": "Hi", "num_beams": 1, "typical_p": 1.0, "tool_choice": "none"}).to_string(), 0);
    records("a.csv", "prompt,response_format,best_of\nHi,,1\n", 0);
}
