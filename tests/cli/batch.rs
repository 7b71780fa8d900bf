//! `generate --prompts`: order, failures, streaming and resuming.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use serde_json::json;

use crate::{BINARY, LLAMA, assert_refused, generate, json_lines, run, text};

const JOB: &str = "--prompts - --max-tokens 6 --temperature 1 --n 2";
const PROMPTS: &str = "one\n{\"prompt\": \"\"}\n{\"id\": 7, \"prompt\": \"three\", \"top_k\": 5}\nfour\n";

/// A job that reads its prompts from a pipe.
fn spawn(flags: &[&str]) -> Child {
    let mut command = Command::new(BINARY);
    command.args(["generate", "--model", LLAMA, "--device", "cpu", "--prompts", "-", "--max-tokens", "20"]).args(flags);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap()
}

#[test]
fn lines_keep_their_order_and_a_bad_one_fails_alone() {
    let lines = [
        r#"{"prompt": "Hi", "max_tokens": 60, "ignore_eos": true, "answer": "unused"}"#,
        r#"{"token_ids": [1, 259]}"#,
        r#"{"messages": [{"role": "user", "content": "Hi"}], "id": "b"}"#,
        r#"{"prompt": "Hi", "#,
        "Hi",
        r#"{"prompt": "Hi", "top_p": "high"}"#,
        r#"{"prompt": "Hi", "token_ids": [1]}"#,
    ];
    let output = run(generate("--prompts - --max-tokens 3 --json").write_stdin(lines.join("\n")), 2);
    let results = json_lines(&output.stdout);
    assert_eq!(
        results.iter().map(|result| result["index"].as_u64().unwrap()).collect::<Vec<_>>(),
        [0, 1, 2, 3, 4, 5, 6]
    );
    for (index, cause) in [(1, "259"), (3, "not a JSON object"), (5, "top_p"), (6, "exactly one")] {
        assert!(results[index]["error"].as_str().unwrap().contains(cause), "{}", results[index]);
    }
    let alone = &json_lines(&run(&mut generate("--prompt Hi --max-tokens 3 --json"), 0).stdout)[0];
    assert_eq!([&results[2]["digest"], &results[4]["digest"]], [&alone["digest"]; 2]);
    assert_eq!((results[0]["token_ids"].as_array().unwrap().len(), &results[2]["id"]), (60, &json!("b")));
    assert!(text(&output.stderr).ends_with("error: 4 of 7 outputs failed\n"));
}

#[test]
fn a_byte_order_mark_crlf_and_blank_lines_change_nothing() {
    let results = |input: &str| run(generate(&format!("{JOB} --seed 1 --json")).write_stdin(input), 2).stdout;
    assert_eq!(results(&format!("\u{feff}{}", PROMPTS.trim_end().replace('\n', "\r\n \r\n"))), results(PROMPTS));
}

#[test]
fn counts_may_have_a_point_and_the_protocols_name() {
    let results =
        |input: &str, status| run(generate("--prompts - --temperature 1 --json").write_stdin(input), status).stdout;
    let plain = results(r#"{"prompt": "Hi", "n": 2, "max_tokens": 3, "top_k": 4, "seed": 5}"#, 0);
    assert_eq!(
        results(r#"{"prompt": "Hi", "n": 2.0, "max_completion_tokens": 3.0, "top_k": 4.0, "seed": 5.0}"#, 0),
        plain
    );
    assert!(text(&results(r#"{"prompt": "Hi", "seed": 9007199254740993.0}"#, 2)).contains("seed must be"));
}

#[test]
fn lines_that_end_in_a_lone_carriage_return_are_not_taken_for_one_prompt() {
    let output = run(generate("--prompts -").write_stdin("one\rtwo\r"), 2);
    assert!(text(&output.stderr).contains("carriage return"));
}

#[test]
fn a_job_resumes_from_any_byte_with_the_seed_that_it_drew() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.jsonl");
    let resume = || {
        run(generate(JOB).arg("--output").arg(&path).write_stdin(PROMPTS), 2);
        fs::read(&path).unwrap()
    };
    let whole = resume();
    assert_eq!(json_lines(&whole).len(), 7);
    let ends = (0..whole.len()).filter(|&index| whole[index] == b'\n');
    for length in ends.flat_map(|end| [end, end + 1, end + 4, end + 300]).filter(|&length| length <= whole.len()) {
        fs::write(&path, &whole[..length]).unwrap();
        assert_eq!(text(&resume()), text(&whole), "cut at {length}");
    }
}

#[test]
fn the_output_of_another_job_is_refused_and_left_as_it_is() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let job = |flags: &str, prompts: &str| {
        let mut command = generate(&format!("{JOB} {flags}"));
        command.arg("--output").arg(file.path()).write_stdin(prompts);
        command
    };
    run(&mut job("--seed 1", "one\ntwo"), 0);
    let receipts = fs::read_to_string(file.path()).unwrap();
    for (contents, flags, prompts, cause) in [
        (&*receipts, "--seed 2", "one\ntwo", "other settings"),
        (&receipts, "--seed 1", "one\nthree", "another prompt"),
        (&receipts, "--seed 1", "one", "past the end"),
        (&receipts, "--seed 1 --numerics hopper", "one\ntwo", "other numerics"),
        ("my notes\n", "--seed 1", "one", "not a receipt"),
        ("my notes", "--seed 1", "one", "not a receipt"),
    ] {
        fs::write(file.path(), contents).unwrap();
        assert_refused(&mut job(flags, prompts), cause);
        assert_eq!(fs::read_to_string(file.path()).unwrap(), contents);
    }
}

#[test]
fn a_killed_job_loses_and_repeats_nothing() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let flags = ["--output", file.path().to_str().unwrap()];
    let prompts: String = (0..300).map(|number| format!("prompt {number}\n")).collect();
    let mut child = spawn(&flags);
    child.stdin.as_mut().unwrap().write_all(&prompts.as_bytes()[..prompts.find("prompt 200").unwrap()]).unwrap();
    while file.path().metadata().unwrap().len() == 0 {
        assert!(child.try_wait().unwrap().is_none());
        std::thread::yield_now();
    }
    assert_refused(generate("--prompt Hi").args(flags), "another run is writing");
    child.kill().and_then(|()| child.wait()).unwrap();

    run(generate("--prompts - --max-tokens 20").args(flags).write_stdin(&*prompts), 0);
    let unbroken = run(generate("--prompts - --max-tokens 20 --json").write_stdin(prompts), 0).stdout;
    assert_eq!(fs::read(file.path()).unwrap(), unbroken);
}

#[cfg(unix)]
#[test]
fn each_receipt_is_flushed_while_the_input_is_open_and_ctrl_c_ends_the_wait() {
    let mut child = spawn(&["--json"]);
    let (mut input, mut receipts) = (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()).lines());
    for index in 0..2 {
        writeln!(input, "Hi").unwrap();
        assert_eq!(json_lines(receipts.next().unwrap().unwrap().as_bytes())[0]["index"], index);
    }
    assert!(Command::new("sh").arg("-c").arg(format!("kill -INT {}", child.id())).status().unwrap().success());
    assert_eq!(child.wait().unwrap().code(), Some(130));
}
