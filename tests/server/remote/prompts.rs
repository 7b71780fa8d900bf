//! The user's own prompts on a server: `check --url` and `audit --url --prompts`.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use serde_json::{Value, json};

use super::{Outcome, audit, command, run};
use crate::stand_in::{StandIn, Visit, answer, choice, error, respond};
use crate::support::{Server, TINY};

const PROMPTS: &str = r#"{"id": "steady", "prompt": "One"}
{"id": "moody", "prompt": "Two words", "max_tokens": 7}
{"id": "plain", "prompt": "Three"}"#;

fn folder() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("prompts.jsonl"), PROMPTS).unwrap();
    folder
}

async fn check(url: &str, folder: &tempfile::TempDir, flags: &str) -> Outcome {
    let mut command = command("check", url, &format!("prompts.jsonl --snapshot answers.jsonl --json {flags}"));
    command.current_dir(folder);
    run(command).await
}

#[tokio::test]
async fn check_tells_a_server_that_varies_from_one_that_has_changed() {
    let era = Arc::new(AtomicUsize::new(0));
    let seen_era = Arc::clone(&era);
    let server = StandIn::start(move |visit: &Visit| match (seen_era.load(SeqCst), visit.words()) {
        (1, 2) => respond(visit, choice(visit, "No", -0.1 * visit.number as f64), json!({})),
        (2, 2) => respond(visit, choice(visit, &format!("No {}", visit.number), -0.5), json!({})),
        (3, _) => respond(visit, choice(visit, "Yes", -0.5), json!({"model": "newer"})),
        (4, 2) => error(400, "too long"),
        (5, _) => respond(visit, json!({"delta": {"content": ""}}), json!({})),
        (6, _) => respond(visit, choice(visit, " ", 0.0), json!({})),
        _ => answer(visit, false),
    })
    .await;
    let (folder, url) = (folder(), server.url());
    check(&url, &folder, "--model m --update").await.assert(0, "updated");
    let before = server.visits().len();
    check(&url, &folder, "--model m").await.assert(0, r#""unchanged":3"#);
    assert!(server.visits().len() - before <= 5 && server.visits().iter().any(|visit| visit.body["max_tokens"] == 7));

    let expected = [json!([["moody", "output", false]]), json!([["moody", "output", true]])];
    let all_new: Value = ["steady", "moody", "plain"].map(|id| json!([id, "model", false])).into_iter().collect();
    for expected in expected.into_iter().chain([all_new]) {
        era.fetch_add(1, SeqCst);
        let outcome = check(&url, &folder, "--model m").await;
        let found =
            outcome.list("changes").iter().map(|case| json!([case["id"], case["cause"], case["repeats"]["varies"]]));
        assert_eq!((outcome.status, found.collect::<Value>()), (1, expected));
    }
    era.fetch_add(1, SeqCst);
    check(&url, &folder, "--model m --update").await.assert(2, "too long");
    for _ in 0..2 {
        era.fetch_add(1, SeqCst);
        check(&url, &folder, "--model m --update").await.assert(2, "the answer is empty");
    }
    era.store(0, SeqCst);
    check(&url, &folder, "--model m").await.assert(0, "");
}

#[tokio::test]
async fn our_own_server_never_changes_until_its_settings_do() {
    let (server, folder) = (Server::start(TINY, &[]), folder());
    let flags = "--max-tokens 6 --temperature 0.9";
    check(&server.url("/v1"), &folder, &format!("{flags} --seed 3 --update")).await.assert(0, "");
    check(&server.url("/v1"), &folder, flags).await.assert(0, "");
    let outcome = check(&server.url("/v1"), &folder, "--max-tokens 6").await;
    assert!(outcome.status == 1 && outcome.list("changes").iter().all(|change| change["cause"] == "settings"));
}

#[tokio::test]
async fn an_audit_names_the_prompt_that_varies() {
    let folder = folder();
    let flags = |runs| format!("--runs {runs} --prompts {}", folder.path().join("prompts.jsonl").display());
    let is_moody = |visit: &Visit| visit.body["messages"][0]["content"] == "Two words" && visit.load > 1;
    let moody = StandIn::start(move |visit| answer(visit, is_moody(visit))).await;
    let outcome = audit(&moody, &flags(30)).await;
    outcome.assert(1, "1 of 3 prompts varied");
    let found: Value =
        outcome.list("requests").iter().map(|own| json!([own["name"], own["diverged_runs"] != 0])).collect();
    assert_eq!(
        (found, &outcome.report["runs"]),
        (json!([["steady", false], ["moody", true], ["plain", false]]), &json!(30))
    );

    let steady = StandIn::start(|visit| answer(visit, false)).await;
    audit(&steady, &flags(30)).await.assert(0, "identical");
    audit(&steady, &flags(4)).await.assert(3, "2 of the prompts didn't run twice");
}

#[tokio::test]
async fn verbosity_reaches_a_server_as_its_own_parameter() {
    let (server, folder) = (StandIn::start(|visit| answer(visit, false)).await, folder());
    fs::write(folder.path().join("prompts.jsonl"), r#"{"prompt": "One", "verbosity": "low"}"#).unwrap();
    check(&server.url(), &folder, "--model m --update").await.assert(0, "updated");
    let body = server.visits().pop().unwrap().body;
    assert!(body["verbosity"] == "low" && body.get("reasoning_effort").is_none(), "{body}");
}
