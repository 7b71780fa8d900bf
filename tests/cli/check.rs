//! `check` and `diff`.

use std::fs;
use std::path::PathBuf;

use assert_cmd::Command;
use serde_json::{Value, json};

use crate::{LLAMA, assert_refused, generate, json_lines, run, samebits, text};

/// A folder with a file of prompts and its snapshot.
struct Suite(tempfile::TempDir);

impl Suite {
    fn new(prompts: &[Value]) -> Self {
        let suite = Self(tempfile::tempdir().unwrap());
        suite.write(prompts);
        run(&mut suite.check("--update"), 0);
        suite
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, prompts: &[Value]) {
        fs::write(self.path("prompts.jsonl"), prompts.iter().map(|line| format!("{line}\n")).collect::<String>())
            .unwrap();
    }

    fn snapshot(&self) -> String {
        fs::read_to_string(self.path("snapshot.jsonl")).unwrap()
    }

    fn check(&self, flags: &str) -> Command {
        let model = if flags.contains("--model") { String::new() } else { format!(" --model {LLAMA}") };
        let mut command = samebits(&format!("check{model} --device cpu --max-tokens 12 {flags}"));
        command.arg(self.path("prompts.jsonl")).arg("--snapshot").arg(self.path("snapshot.jsonl"));
        command
    }

    fn changes(&self, flags: &str) -> Vec<Value> {
        changes(&mut self.check(&format!("--json{flags}")))
    }
}

fn changes(command: &mut Command) -> Vec<Value> {
    json_lines(&run(command, 1).stdout)[0]["changes"].as_array().unwrap().clone()
}

fn causes(changes: &[Value]) -> Value {
    changes.iter().map(|change| json!([change["id"], change["cause"]])).collect()
}

fn case(id: &str) -> Value {
    json!({"id": id, "prompt": format!("Say {id}")})
}

#[test]
fn each_change_has_its_cause_and_an_update_keeps_the_other_lines() {
    let suite = Suite::new(&["same", "prompt", "settings", "output", "removed"].map(case));
    assert_eq!(text(&run(&mut suite.check("--threads 1"), 0).stdout), "Nothing changed in 5 cases.\n");
    let mut lines = json_lines(suite.snapshot().as_bytes());
    lines[3]["logprobs"][5] = json!(-9.5);
    lines[0]["reviewed"] = true.into();
    let edited: String = lines.iter().map(|line| format!("{line}\n")).collect();
    fs::write(suite.path("snapshot.jsonl"), &edited).unwrap();

    let mut prompts = ["added", "output", "settings", "prompt", "same"].map(case);
    (prompts[2]["repetition_penalty"], prompts[3]["prompt"]) = (1.5.into(), "Say more".into());
    suite.write(&prompts);
    let found = suite.changes("");
    let expected: Value =
        ["added", "output", "settings", "prompt", "removed"].map(|id| json!([id, id])).into_iter().collect();
    assert_eq!(causes(&found), expected);
    assert!(found[1]["drift"]["largest"].as_f64().unwrap() > 1.0 && found[1]["diff"].is_null());
    assert_eq!(found[2]["differences"][0], json!({"field": "repetition_penalty", "old": 1.0, "new": 1.5}));
    assert!(found[3]["prompt_diff"].as_str().unwrap().contains("+ user: Say more"));
    assert_eq!(suite.snapshot(), edited);

    run(&mut suite.check("--update"), 0);
    assert_eq!(suite.snapshot().lines().last(), edited.lines().next());
    run(&mut suite.check("--json"), 0);
    run(samebits("verify").arg(suite.path("snapshot.jsonl")), 0);
    let other = suite.changes(" --numerics hopper");
    assert!(
        other.len() == 5
            && other.iter().all(|change| change["cause"] == "model" && change["differences"][0]["field"] == "numerics")
    );
}

#[test]
fn the_margin_is_the_lead_of_the_new_token_over_the_old() {
    let first_token = |bias: Value| {
        let line = json!({"prompt": "Say a", "max_tokens": 1, "logit_bias": bias}).to_string();
        json_lines(&run(generate("--json --prompts -").write_stdin(line), 0).stdout).remove(0)
    };
    let (forced, free) = (first_token(json!({"7": 99})), first_token(json!({})));
    let suite = Suite::new(&[json!({"id": "a", "prompt": "Say a", "logit_bias": {"7": 99}})]);
    suite.write(&[case("a")]);
    let first = &suite.changes("")[0]["first_token"];
    assert_eq!(json!([first["step"], first["old"]["id"], first["new"]["id"]]), json!([0, 7, free["token_ids"][0]]));
    let lead = free["logprobs"][0].as_f64().unwrap() - forced["logprobs"][0].as_f64().unwrap();
    assert!(lead > 0.1 && (first["margin"].as_f64().unwrap() - lead).abs() < 1e-5, "{first}");
}

#[test]
fn prompts_without_ids_match_by_their_text_and_unseeded_samples_take_the_snapshots_seeds() {
    let sampled = |prompt: &str| json!({"prompt": prompt, "temperature": 1, "n": 2});
    let suite = Suite::new(&["a", "b", "a"].map(sampled));
    suite.write(&["b", "a", "a"].map(sampled));
    run(&mut suite.check("--json"), 0);
    assert!(suite.changes(" --seed 1").iter().all(|change| change["cause"] == "settings"));
    suite.write(&["b", "a", "c"].map(sampled));
    let found: Value = suite.changes("").iter().map(|change| json!([change["name"], change["cause"]])).collect();
    assert_eq!(found, json!([["\"c\"", "added"], ["\"c\"", "added"], ["\"a\"", "removed"], ["\"a\"", "removed"]]));
}

#[test]
fn a_snapshot_is_never_lost_or_half_written() {
    let suite = Suite::new(&["a", "b"].map(case));
    let snapshot = suite.snapshot();
    suite.write(&[case("c"), json!({"id": "b", "prompt": "x", "temprature": 1})]);
    let failed = run(&mut suite.check("--update"), 2);
    assert!(text(&failed.stdout).contains("b: failed: temprature") && text(&failed.stderr).contains("left as it was"));
    suite.write(&[json!({"id": 7, "prompt": "x"}), case("a"), case("7")]);
    assert_refused(&mut suite.check("--update"), "duplicate id \"7\", on lines 1 and 3");
    suite.write(&[]);
    assert_refused(&mut suite.check("--update"), "has no prompts");
    assert_eq!(suite.snapshot(), snapshot);

    suite.write(&[case("a")]);
    fs::copy(suite.path("prompts.jsonl"), suite.path("snapshot.jsonl")).unwrap();
    assert_refused(&mut suite.check("--update"), "line 1: not a receipt");
    fs::remove_file(suite.path("snapshot.jsonl")).unwrap();
    assert_refused(&mut suite.check("--json"), "doesn't exist; create it with --update");
}

#[test]
fn a_snapshot_that_windows_saved_reads_the_same() {
    let suite = Suite::new(&["a", "b"].map(case));
    let saved = format!("\u{feff}{}", suite.snapshot().replace('\n', "\r\n\r\n"));
    fs::write(suite.path("snapshot.jsonl"), &saved).unwrap();
    run(&mut suite.check("--update"), 0);
    assert_eq!(suite.snapshot(), saved);
}

#[test]
fn receipts_of_version_1_are_a_snapshot() {
    let stored = fs::read_to_string("tests/fixtures/receipts/v1-portable.jsonl").unwrap();
    let receipt = json_lines(stored.as_bytes()).remove(1);
    let mut prompt = receipt["sampling"].clone();
    prompt.as_object_mut().unwrap().remove("sample");
    prompt["messages"] = receipt["prompt"]["chat"]["messages"].clone();
    prompt["prompt"] = receipt["prompt"]["text"].clone();
    (prompt["id"], prompt["n"]) = (receipt["id"].clone(), json!(1));
    let suite = Suite::new(&[case("a")]);
    suite.write(&[prompt]);
    fs::write(suite.path("snapshot.jsonl"), receipt.to_string()).unwrap();
    run(&mut suite.check(if receipt["prompt"]["text"].is_string() { "--raw" } else { "--json" }), 0);
}

#[test]
fn diff_compares_two_files_and_its_reports_keep_text_as_text() {
    let markup = "<script>\u{1b}[2J&\"]]>";
    let suite = Suite::new(&[case("a"), case(markup)]);
    let (old, new) = (suite.path("old.jsonl"), suite.path("snapshot.jsonl"));
    fs::copy(&new, &old).unwrap();
    let diff = |flags: &str| {
        let mut command = samebits("diff");
        command.args([&old, &new]).args(flags.split_whitespace()).current_dir(suite.path(""));
        command
    };
    run(&mut diff(""), 0);
    run(&mut suite.check("--update --model tests/fixtures/reference/tiny/qwen3"), 0);
    let found = changes(&mut diff("--json"));
    assert_eq!(causes(&found), json!([["a", "model"], [markup, "model"]]));
    assert!(found[0]["first_token"]["step"].is_u64() && found[0]["diff"].as_str().unwrap().starts_with("- "));

    let printed = run(&mut diff("--html report.html --junit report.xml"), 1).stdout;
    assert!(printed.len() < 1500 && !printed.contains(&0x1b), "{}", text(&printed));
    let [page, xml] = ["report.html", "report.xml"].map(|name| fs::read_to_string(suite.path(name)).unwrap());
    assert!(
        page.contains("<mark>") && !page.contains("<script") && !xml.contains("<script") && !xml.contains('\u{1b}')
    );
    assert!(xml.contains(r#"tests="2" failures="2" errors="0""#) && xml.matches("<failure ").count() == 2);
    run(&mut diff("--junit report.xml"), 1);
    fs::write(suite.path("pom.xml"), "<?xml version=\"1.0\"?>\n<project/>").unwrap();
    assert_refused(&mut diff("--junit pom.xml"), "it is not a JUnit report");

    fs::write(&new, fs::read_to_string(&old).unwrap().repeat(2)).unwrap();
    assert_refused(&mut diff(""), "duplicate id \"a\", on lines 1 and 3");

    let served = |id: &str| {
        let mut receipt = json_lines(&fs::read(&old).unwrap()).remove(0);
        (receipt["id"], receipt["system_fingerprint"]) = (id.into(), "fp".into());
        receipt.to_string()
    };
    let [first, second] = ["chatcmpl-1", "chatcmpl-2"].map(served);
    fs::write(&old, first).and_then(|()| fs::write(&new, second)).unwrap();
    run(&mut diff(""), 0);
}

#[test]
fn no_sample_of_a_prompt_that_fails_is_reported_as_removed() {
    let suite = Suite::new(&[json!({"id": "a", "prompt": "x", "n": 3})]);
    suite.write(&[json!({"id": "a", "prompt": "x", "n": 3, "top_p": 7})]);
    let report = json_lines(&run(&mut suite.check("--json"), 2).stdout).remove(0);
    assert_eq!(json!([report["cases"], report["changes"], report["errors"][0]["id"]]), json!([1, [], "a"]));
}

#[test]
fn the_order_of_a_tools_keys_is_part_of_the_prompt() {
    let model = crate::llama_with(&json!({}));
    fs::write(model.path().join("chat_template.jinja"), "{{ tools | tojson }}{{ messages[0].content }}").unwrap();
    let flags = format!(" --model {}", model.path().display());
    let with_tool = |tool: Value| [json!({"id": "a", "prompt": "x", "tools": [tool]})];
    let suite = Suite::new(&[case("a")]);
    suite.write(&with_tool(json!({"name": "f", "description": "d"})));
    run(&mut suite.check(&format!("--update{flags}")), 0);
    suite.write(&with_tool(json!({"description": "d", "name": "f"})));
    assert_eq!(causes(&suite.changes(&flags)), json!([["a", "prompt"]]));
}

#[test]
fn a_snapshot_of_many_buffers_keeps_every_line_and_a_changed_step_digest_is_found() {
    let cases: Vec<Value> = (0..200).map(|id| json!({"id": id, "token_ids": [id], "max_tokens": 1})).collect();
    let suite = Suite::new(&cases);
    let (written, mut lines) = (suite.snapshot(), json_lines(suite.snapshot().as_bytes()));
    assert!(written.len() > 2 * (64 << 10) && lines.iter().zip(0..).all(|(line, id)| line["id"] == id));
    lines[150]["step_digests"][0] = "0".repeat(16).into();
    let edited = written.replace(written.lines().nth(150).unwrap(), &lines[150].to_string());
    fs::write(suite.path("snapshot.jsonl"), edited).unwrap();
    assert_eq!(causes(&suite.changes("")), json!([[150, "output"]]));
    run(&mut suite.check("--update"), 0);
    assert_eq!(suite.snapshot(), written);
}
