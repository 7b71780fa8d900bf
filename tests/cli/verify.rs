//! What `verify` reads, and when it passes.

use std::process::Output;

use serde_json::{Value, json};

use crate::{LLAMA, generate, json_lines, run, samebits, text};

fn receipt() -> Value {
    json_lines(&run(&mut generate("--raw --prompt Hi --max-tokens 3 --json"), 0).stdout).remove(0)
}

#[track_caller]
fn verify(input: impl Into<Vec<u8>>, status: i32) -> Output {
    run(samebits("verify -").env("HF_HUB_OFFLINE", "1").write_stdin(input), status)
}

#[test]
fn a_pass_names_its_model() {
    let receipt = receipt();
    let weights = receipt["model"]["weights"].as_str().unwrap();
    let printed = verify(receipt.to_string(), 0).stdout;
    assert_eq!(text(&printed), format!("model {LLAMA}, weights {weights}\n1 of 1 receipts verified\n"));
    let report = json_lines(&run(samebits("verify - --json").write_stdin(receipt.to_string()), 0).stdout).remove(0);
    assert_eq!(report["models"], json!([{"name": LLAMA, "revision": null, "weights": weights}]));
}

#[test]
fn a_file_with_failed_prompts_is_no_clean_pass() {
    let input = format!("{}\n{{\"index\":1,\"error\":\"the prompt is empty\"}}\n", receipt());
    assert!(
        text(&verify(&*input, 3).stdout).ends_with("1 of 1 receipts verified, 1 skipped (their prompts had failed)\n")
    );
    let report = json_lines(&run(samebits("verify - --json").write_stdin(input), 3).stdout).remove(0);
    assert_eq!(report["verdict"], "inconclusive");
}

#[test]
fn every_line_is_checked_whatever_is_wrong_with_the_first() {
    let good = receipt().to_string();
    let first_lines = [
        (good.replace(LLAMA, "clients/acme"), "--model"),
        (good.replace("\"portable\"", "\"portable-control\""), "control"),
        (good.replace("\"portable\"", "\"other\""), "numerics.profile"),
        ("a".repeat((128 << 20) + 1), "longer than"),
    ];
    for (first, cause) in first_lines {
        let output = verify(format!("{first}\n{good}\n"), 2);
        let printed = text(&output.stdout);
        assert!(printed.starts_with("line 1: ") && printed.contains(cause), "{printed}");
        assert!(printed.ends_with("1 of 2 receipts verified, 1 not checked\n"), "{printed}");
    }
}

#[test]
fn a_receipt_verifies_however_it_was_saved() {
    let receipt = receipt();
    let utf_16 = format!("\u{feff}{receipt}\r\n{receipt}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let forms: [Vec<u8>; 3] =
        [format!("{receipt:#}\n{receipt:#}").into(), format!("{:#}", json!([receipt, receipt])).into(), utf_16];
    for saved in forms {
        assert!(text(&verify(saved, 0).stdout).ends_with("2 of 2 receipts verified\n"));
    }
}

#[test]
fn a_saved_response_verifies_only_with_its_receipts_text() {
    let receipt = receipt();
    let own = receipt["text"].as_str().unwrap();
    let response = |text: &str, receipt: &Value, finish: Value| json!({"id": "a", "choices": [{"index": 0, "text": text, "finish_reason": finish, "receipt": receipt}]});
    let whole = |text: &str| format!("{:#}", response(text, &receipt, json!("length")));
    let opening = |text: &str| format!("data: {}\n\n", response(text, &Value::Null, Value::Null));
    let stream =
        |text: &str| format!("{}data: {}\n\ndata: [DONE]\n\n", opening(text), response("", &receipt, json!("length")));
    for (saved, status) in [
        (whole(own), 0),
        (whole(&format!("Hi{own}")), 0),
        (stream(own), 0),
        (json!({"question": "Hi", "receipt": receipt}).to_string(), 0),
        (response(own, &receipt, json!("length")).to_string().repeat(2), 0),
        (response(own, &receipt, json!("stop")).to_string(), 1),
        (whole(own).replacen("\"index", "\"logprobs\": {\"token_logprobs\": [-1, -1, -1]}, \"index", 1), 1),
        (whole(&format!("No. {own}")), 1),
        (stream("Yes"), 1),
        (whole(own) + "\n" + &opening(own), 2),
        (response(own, &Value::Null, json!("stop")).to_string(), 2),
    ] {
        verify(saved, status);
    }
}

#[test]
fn only_the_prompts_own_text_may_come_before_an_output_of_token_ids() {
    let line = json!({"token_ids": receipt()["prompt_token_ids"]}).to_string();
    let receipt = json_lines(&run(generate("--prompts - --max-tokens 3 --json").write_stdin(line), 0).stdout).remove(0);
    for (before, status) in [("", 0), ("Hi", 0), ("No. ", 1)] {
        let text = format!("{before}{}", receipt["text"].as_str().unwrap());
        verify(json!({"choices": [{"text": text, "receipt": receipt}]}).to_string(), status);
    }
}

#[test]
fn a_forged_message_cannot_hide_behind_a_second_one() {
    let (receipt, forged) = (receipt().to_string(), r#""message":{"role":"assistant","content":"forged"},"#);
    verify(receipt.replacen('{', &format!("{{{forged}"), 1), 1);
    let twice = verify(receipt.replacen('{', &format!("{{{forged}{forged}"), 1), 2);
    assert!(text(&twice.stdout).contains("there twice"));
}
