//! `samebits audit` and `samebits sweep`.

use std::fs;
use std::process::Output;

use assert_cmd::cargo::cargo_bin_cmd;
use samebits::Isa;
use serde_json::Value;

use crate::fixture;

const SHORT: [&str; 7] = ["audit", "--runs", "6", "--max-tokens", "6", "--max-batch", "6"];

fn samebits(parts: &[&[&str]]) -> Output {
    cargo_bin_cmd!().args(parts.concat()).args(["--model", &fixture("llama")]).output().unwrap()
}

/// The exit status and the JSON of a command.
fn json(parts: &[&[&str]]) -> (i32, Value) {
    let output = samebits(&[&parts.concat(), &["--json"]]);
    let errors = String::from_utf8_lossy(&output.stderr);
    (output.status.code().unwrap(), serde_json::from_slice(&output.stdout).expect(&errors))
}

#[test]
fn the_exit_status_is_the_verdict() {
    let cases: [(&[&str], _, _); 3] = [
        (&["--runs", "6"], 0, "identical"),
        (&["--runs", "6", "--control"], 1, "diverged"),
        (&["--runs", "1"], 3, "inconclusive"),
    ];
    for (flags, status, verdict) in cases {
        let audit = ["audit", "--max-tokens", "4", "--max-batch", "8"];
        let (code, report) = json(&[&audit, flags]);
        assert_eq!((code, report["verdict"].as_str()), (status, Some(verdict)));
        assert_eq!(report["first_divergence"].is_object(), status == 1);
        assert!(report["evidence"] == "logits" && report["control"]["distinct_digests"].is_u64(), "{report}");
        let text = String::from_utf8(samebits(&[&audit, flags]).stdout).unwrap();
        assert!(text.contains(&verdict.to_uppercase()), "{text}");
    }
}

#[test]
fn every_instruction_set_and_thread_count_gives_the_digest_of_generate() {
    for sampling in [&["--temperature", "0"][..], &["--temperature", "0.9", "--top-p", "0.9", "--seed", "11"]] {
        let request = [&["--prompt", "Hi"], sampling].concat();
        let digest = json(&[&["generate", "--max-tokens", "6"], &request]).1["digest"].clone();
        assert!(digest.is_string());
        let isas = Isa::available().into_iter().map(|isa| ["--isa".into(), isa.to_string()]);
        for [flag, value] in isas.chain([1, 2, 3, 7].map(|threads| ["--threads".into(), threads.to_string()])) {
            let (status, report) = json(&[&SHORT, &request, &[&flag, &value]]);
            assert_eq!((status, &report["digest"]), (0, &digest), "{flag} {value}");
        }
    }
}

#[test]
fn an_audit_and_a_sweep_have_the_text_of_generate_when_tokens_are_suppressed_or_stop_it() {
    let request = ["--prompt", "Hi", "--temperature", "0"];
    let generate = |flags: &[&str]| json(&[&["generate", "--max-tokens", "6"], &request, flags]).1;
    let plain = generate(&[]);
    let token = plain["token_ids"][2].to_string();
    for flags in [["--suppress-tokens", &token], ["--stop-token-ids", &token]] {
        let (receipt, audit) = (generate(&flags), json(&[&SHORT, &request, &flags]).1);
        assert_ne!(receipt["digest"], plain["digest"]);
        assert_eq!(audit["digest"], receipt["digest"]);
        assert_eq!(audit["requests"][0]["outputs"][0]["text"], receipt["text"]);
        let sweep = json(&[&["sweep", "--runs", "1", "--max-tokens", "6"], &request, &flags]).1;
        assert_eq!(sweep["temperatures"][0]["answers"][0]["text"], receipt["text"]);
    }
}

#[test]
#[ignore = "downloads a model"]
fn a_real_model_passes_an_audit_that_its_control_fails() {
    let audit = ["audit", "--runs", "30", "--max-batch", "16", "--max-tokens", "24", "--json"];
    let output = cargo_bin_cmd!().args(audit).assert().success();
    let report: Value = serde_json::from_slice(&output.get_output().stdout).unwrap();
    assert!(report["distinct_digests"] == 1 && report["control"]["distinct_digests"].as_u64() > Some(1), "{report}");
    assert_eq!(report["control"]["first_divergence"]["operation"]["op"], "qkv");
}

#[test]
#[cfg(unix)]
fn a_reports_command_repeats_it_with_the_seed_that_was_drawn() {
    let request = ["--prompt=-it's $(here) `now`\n\"!\"", "--stop", "a b", "--ignore-eos", "--top-k", "5"];
    let tokens = ["--logit-bias", r#"{"65": 2}"#, "--suppress-tokens", "66,67", "--stop-token-ids", "68"];
    for command in [&[&SHORT[..], &["--temperature", "1"]].concat()[..], &["sweep", "--runs", "3", "--max-tokens", "4"]]
    {
        let report = json(&[command, &request, &tokens]).1;
        let script = format!("samebits() {{ \"$0\" \"$@\"; }}; {} --json", report["command"].as_str().unwrap());
        let again = std::process::Command::new("sh").args(["-c", &script, env!("CARGO_BIN_EXE_samebits")]).output();
        assert_eq!(serde_json::from_slice::<Value>(&again.unwrap().stdout).unwrap(), report);
    }
}

#[test]
fn a_sweep_is_reproducible_by_default_and_writes_a_page() {
    let folder = tempfile::tempdir().unwrap();
    let page = folder.path().join("sweep.html");
    let sweep = || samebits(&[&["sweep", "--max-tokens", "5", "--html", page.to_str().unwrap()]]);
    let first = sweep();
    assert!(first.status.success() && String::from_utf8_lossy(&first.stdout).contains("temperature 1.4"));
    assert_eq!(sweep().stdout, first.stdout);
    assert!(fs::read_to_string(page).unwrap().contains("Answers at temperature 0.8"));
}

#[test]
fn a_recommended_setting_that_is_not_applied_is_in_the_report_and_on_its_page() {
    let model = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(fixture("llama")).unwrap().map(Result::unwrap) {
        fs::write(model.path().join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
    fs::write(model.path().join("generation_config.json"), r#"{"num_beams": 4}"#).unwrap();
    let page = model.path().join("report.html");
    for command in [&SHORT[..], &["sweep", "--runs", "2", "--max-tokens", "2"]] {
        let mut samebits = cargo_bin_cmd!();
        let output = samebits.args(command).arg("--model").arg(model.path()).arg("--html").arg(&page).arg("--json");
        let report: Value = serde_json::from_slice(&output.output().unwrap().stdout).unwrap();
        assert_eq!(report["setup"]["not_applied"][0]["setting"], "num_beams");
        assert!(fs::read_to_string(&page).unwrap().contains("Not applied: num_beams"));
    }
}

#[test]
fn bad_input_exits_2_with_one_line_that_names_the_cause() {
    let long = "x".repeat(3000);
    let cases: [(&[&str], &str); 9] = [
        (&["audit", "--runs", "0"], "runs"),
        (&["audit", "--max-batch", "0"], "max-batch"),
        (&["audit", "--max-tokens", "0"], "max_tokens"),
        (&["audit", "--temperature", "nan"], "temperature"),
        (&["audit", "--prompt", ""], "empty"),
        (&["audit", "--prompt", &long], "context"),
        (&["audit", "--html", "no/such/folder/report.html"], "no/such/folder"),
        (&["sweep", "--temperatures", "0.5,inf"], "temperature"),
        (&["sweep", "--runs", "0"], "runs"),
    ];
    for (command, cause) in cases {
        let output = samebits(&[command]);
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!((output.status.code(), message.lines().count()), (Some(2), 1), "{message}");
        assert!(message.contains(cause) && output.stdout.is_empty(), "{message}");
    }
}

#[test]
fn a_reports_command_has_the_prompt_that_was_piped_in() {
    let mut audit = cargo_bin_cmd!();
    audit.args(SHORT).args(["--model", &fixture("llama"), "--json", "--prompt", "-"]).write_stdin("a b\n");
    let report: Value = serde_json::from_slice(&audit.output().unwrap().stdout).unwrap();
    assert!(report["command"].as_str().unwrap().contains(" --prompt='a b' "), "{}", report["command"]);
}
