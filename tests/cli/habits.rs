//! The forms that people try first.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use serde_json::json;

use crate::{BINARY, LLAMA, generate, json_lines, run, samebits, text};

#[test]
fn a_prompt_may_be_an_argument_or_standard_input() {
    let expected = run(generate("--json --max-tokens 4 --prompt").arg("a\nb"), 0).stdout;
    assert_eq!(run(generate("--json --max-tokens 4").arg("a\nb"), 0).stdout, expected);
    assert_eq!(run(generate("--json --max-tokens 4 --prompt -").write_stdin("\u{feff}a\r\nb\r\n"), 0).stdout, expected);
}

#[test]
fn verify_takes_several_files_and_names_the_one_that_is_wrong() {
    let folder = tempfile::tempdir().unwrap();
    let mut receipt = json_lines(&run(&mut generate("--json --max-tokens 4 Hi"), 0).stdout).remove(0);
    let [good, bad, empty] = ["good", "bad", "empty"].map(|name| folder.path().join(name));
    fs::write(&good, receipt.to_string()).unwrap();
    receipt["text"] = "forged".into();
    fs::write(&bad, format!("\n{receipt}")).unwrap();
    fs::write(&empty, "").unwrap();
    assert!(text(&run(samebits("verify").args([&good, &good]), 0).stdout).contains("2 of 2 receipts verified"));
    let report = json_lines(&run(samebits("verify --json").args([&good, &bad, &good]), 1).stdout).remove(0);
    assert_eq!(
        json!([report["verified"], report["problems"][0]["file"], report["problems"][0]["line"]]),
        json!([2, bad, 2])
    );
    for unreadable in [empty, folder.path().join("absent")] {
        assert!(
            text(&run(samebits("verify").args([&good, &unreadable]), 2).stderr).contains(unreadable.to_str().unwrap())
        );
    }
}

#[test]
fn a_file_of_texts_gets_the_scores_of_each_alone() {
    let score = |flags: &str| samebits(&format!("score --model {LLAMA} --json {flags}"));
    let alone = json_lines(&run(&mut score("--text Hello"), 0).stdout).remove(0);
    let lines = "Hello\n{\"id\": 5, \"text\": \"Hello\"}\n{\"token_ids\": [99999]}\n{\"prompt\": \"Hello\"}\n";
    let records = json_lines(&run(score("--texts -").write_stdin(lines), 2).stdout);
    assert!(
        [0, 1, 3].iter().all(|&index| records[index]["digest"] == alone["digest"] && records[index]["index"] == index)
    );
    assert!(records[1]["id"] == 5 && records[2]["error"].as_str().unwrap().contains("out of range"));
    for key in ["temperature", "n", "prompt_logprobs"] {
        let refused = run(score("--texts -").write_stdin(json!({"text": "Hello", key: 2}).to_string()), 2);
        assert!(text(&refused.stderr).contains("a score takes no"), "{key}");
    }
}

#[test]
fn without_a_terminal_only_a_long_job_writes_lines_of_progress() {
    let quick = run(generate("--max-tokens 1 --prompts -").write_stdin("Hi"), 0);
    assert!(!text(&quick.stderr).contains("outputs in"));

    let mut job = Command::new(BINARY);
    job.args(["generate", "--model", LLAMA, "--device", "cpu", "--max-tokens", "1", "--prompts", "-"]);
    let mut job = job.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let (mut input, log) = (job.stdin.take().unwrap(), BufReader::new(job.stderr.take().unwrap()));
    let mut counts = log.lines().map(Result::unwrap).filter(|line| line.contains(" outputs in "));
    // The job waits for its input for as long as the first line takes.
    assert!(counts.next().unwrap().starts_with("progress: 0 outputs in 00:"));
    input.write_all(b"Hi\nHo\n").unwrap();
    drop(input);
    assert!(counts.last().unwrap().starts_with("ended after 2 outputs in 00:"));
    assert!(job.wait().unwrap().success());
}
