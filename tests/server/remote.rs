//! `audit --url` and `sweep --url`, on our own server and on stand-ins.

mod prompts;
mod verdicts;

use std::process::{Command, Output, Stdio};
use std::time::{Duration, SystemTime};

use axum::body::Body;
use axum::response::{IntoResponse, Redirect, Response};
use serde_json::{Value, json};

use crate::stand_in::{StandIn, Visit, answer, ending, error, stall, token};
use crate::support::{PATIENCE, Server, TINY, samebits, signal};

const KEY: &str = "sk-0123456789abcdef";
/// A short audit that can pass.
const ENOUGH: &str = "--runs 15";

struct Outcome {
    status: i32,
    report: Value,
    /// Standard output and standard error.
    printed: String,
}

impl Outcome {
    fn of(Output { status, stdout, stderr }: Output) -> Self {
        let report = serde_json::from_slice(&stdout).unwrap_or_default();
        Self { status: status.code().unwrap(), report, printed: String::from_utf8([stdout, stderr].concat()).unwrap() }
    }

    #[track_caller]
    fn assert(&self, status: i32, words: &str) {
        assert!(self.status == status && self.printed.contains(words), "{}: {}", self.status, self.printed);
    }

    fn list(&self, key: &str) -> &[Value] {
        self.report[key].as_array().unwrap()
    }

    fn broken_factors(&self) -> Vec<&str> {
        let broken = self.list("conditions").iter().filter(|condition| condition["diverged"] != 0);
        broken.map(|condition| condition["factor"].as_str().unwrap()).collect()
    }
}

fn command(name: &str, url: &str, flags: &str) -> Command {
    let mut command = samebits(&[name, "--url", url]);
    command.args(flags.split_whitespace());
    command
}

async fn run(mut command: Command) -> Outcome {
    Outcome::of(tokio::task::spawn_blocking(move || command.output().unwrap()).await.unwrap())
}

async fn audit(server: &StandIn, flags: &str) -> Outcome {
    run(command("audit", &server.url(), &format!("--model m --json {flags}"))).await
}

#[tokio::test]
async fn our_server_passes_and_its_control_is_flagged_on_both_endpoints() {
    let (server, control) = (Server::start(TINY, &[]), Server::start(TINY, &["--control"]));
    for endpoint in ["", "--raw"] {
        let flags = format!("--runs 60 --max-tokens 12 --ignore-eos --json {endpoint}");
        let passed = run(command("audit", &server.url("/v1"), &flags)).await;
        passed.assert(0, r#""evidence":"logprobs","runs":60"#);
        assert_eq!((passed.list("conditions").len(), &passed.report["setup"]["model"]), (8, &json!(TINY)));
        assert!(passed.report["digest"].is_null() && passed.report["control"]["distinct_digests"].is_null());
        let lengths = passed.list("requests")[2..].iter().map(|request| request["prompt_tokens"].as_u64().unwrap());
        assert!(matches!(lengths.collect::<Vec<_>>()[..], [..64, 65..100, 450..512, 513..600]), "{}", passed.printed);

        let flagged = run(command("audit", &control.url("/v1"), &flags)).await;
        flagged.assert(1, r#""verdict":"diverged""#);
        assert!(flagged.broken_factors().contains(&"concurrency"), "{}", flagged.printed);
    }
}

#[tokio::test]
async fn the_factor_that_breaks_determinism_is_the_one_named() {
    type Fault = fn(&Visit) -> bool;
    let faults: [(Fault, &[&str]); 5] = [
        (|_| false, &[]),
        (|visit| visit.is_warm, &["warm prefix"]),
        (|visit| visit.body["temperature"] != 0.0 && visit.number == 3, &["seed"]),
        (|visit| visit.words() > 400 && visit.load > 1, &["length under load"]),
        // What the first load leaves in the cache stays there. No repetition is to blame.
        (
            |visit| visit.words() == 5 && visit.body["temperature"] == 0.0 && visit.number > 4,
            &["warm prefix", "concurrency", "neighbours"],
        ),
    ];
    for (fault, factors) in faults {
        let server = StandIn::start(move |visit| answer(visit, fault(visit))).await;
        let outcome = audit(&server, "--runs 110 --max-batch 6").await;
        assert_eq!((outcome.broken_factors(), outcome.status), (factors.into(), i32::from(!factors.is_empty())));
        outcome.assert(outcome.status, &format!("sending {} requests", server.visits().len()));
        assert!(server.visits().iter().all(|visit| visit.load <= 6));
    }
}

#[tokio::test]
async fn retry_after_is_honoured_in_seconds_and_as_a_date() {
    let server = StandIn::start(|visit| match visit.number {
        1 => ([("retry-after", "1".to_owned())], error(429, "slow down")).into_response(),
        3 => {
            let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(2));
            ([("retry-after", date)], error(503, "busy")).into_response()
        }
        _ => answer(visit, false),
    });
    let server = server.await;
    audit(&server, ENOUGH).await.assert(0, r#""runs":15"#);
    let visits = server.visits();
    assert!([1, 3].iter().all(|&refused| visits[refused + 1].time - visits[refused].time >= Duration::from_secs(1)));
}

#[tokio::test]
async fn a_server_with_little_room_is_waited_for() {
    let server = Server::start(TINY, &["--max-queue", "2"]);
    let outcome = run(command("sweep", &server.url("/v1"), "--temperatures 1 --runs 8 --retries 2 --ignore-eos")).await;
    outcome.assert(0, "Distinct answers");
    assert!(server.metric(r#"responses_total{status="503"}"#).await > 0);
}

#[tokio::test]
async fn a_pause_of_hours_ends_the_audit_with_no_further_request() {
    let refusal = || ([("retry-after", "86400")], error(429, "quota")).into_response();
    let server = StandIn::start(move |visit| if visit.number < 2 { answer(visit, false) } else { refusal() }).await;
    audit(&server, "").await.assert(3, "the audit stopped after");
    assert_eq!(server.visits().len(), 3);
}

#[tokio::test]
async fn a_failed_request_is_tried_again_and_is_never_a_match_or_a_divergence() {
    type Failure = fn(&Visit) -> Response;
    let failures: [(Failure, &str); 8] = [
        (|_| error(500, "boom"), "HTTP 500 Internal Server Error: boom"),
        (stall, "no whole answer within 3s"),
        (|visit| token(visit, "No", -1.0).into_response(), "ended before"),
        (|visit| (token(visit, "No", -1.0) + "data: [DONE]\n\n").into_response(), "ended before"),
        (|visit| (token(visit, "No", -1.0) + "data: {\"cho\n\n" + &ending("stop")).into_response(), "format"),
        (|visit| (token(visit, "No", -1.0) + &ending("abort")).into_response(), "cut short: abort"),
        (|_| (r#"data: {"error": {"message": "lost"}}"#.to_owned() + "\n\n" + &ending("stop")).into_response(), "lost"),
        (|_| Body::from_stream(futures_util::stream::iter([Ok("data"), Err("reset")])).into_response(), "broke"),
    ];
    let check = async |(fail, cause): (Failure, &str), retries: u32| {
        let server =
            StandIn::start(move |visit| if visit.number == 2 { fail(visit) } else { answer(visit, false) }).await;
        let timeout = if cause.contains("within") { 3 } else { 300 };
        let outcome = audit(&server, &format!("{ENOUGH} --retries {retries} --timeout {timeout}")).await;
        if retries == 0 {
            outcome.assert(3, cause);
        }
        let expected = if retries == 0 { json!(["inconclusive", 14, 0]) } else { json!(["identical", 15, 0]) };
        assert_eq!(json!(["verdict", "runs", "diverged_runs"].map(|key| &outcome.report[key])), expected, "{cause}");
    };
    futures_util::future::join_all(failures.into_iter().flat_map(|failure| [check(failure, 0), check(failure, 1)]))
        .await;
}

#[tokio::test]
async fn a_server_that_never_answers_is_an_error_after_bounded_retries() {
    let server = StandIn::start(|_| error(503, "down\x1b[2J")).await;
    let outcome = audit(&server, "--retries 2").await;
    outcome.assert(2, "HTTP 503");
    assert_eq!((server.visits().len(), outcome.printed.contains('\x1b')), (3, false));

    let silent = StandIn::start(|_| ending("stop").into_response()).await;
    audit(&silent, "--runs 3").await.assert(3, "the answer is empty");
}

#[tokio::test]
async fn what_a_server_refuses_is_dropped_and_reported() {
    let server = StandIn::start(|visit| match &visit.body {
        body if !body["max_tokens"].is_null() => error(400, "Use 'max_completion_tokens' instead."),
        body if !body["seed"].is_null() => error(422, "Unknown field: Seed"),
        body if !body["logprobs"].is_null() => error(400, "This model gives no probabilities."),
        body if !body["top_k"].is_null() => error(400, "top_k is not supported"),
        _ if visit.words() > 512 => error(400, "The prompt is too long."),
        _ => answer(visit, false),
    });
    let server = server.await;
    let outcome = audit(&server, "--runs 40").await;
    outcome.assert(0, "Only text could be compared");
    let untested: Vec<&Value> = outcome.list("not_tested").iter().map(|item| &item["factor"]).collect();
    assert_eq!(untested, ["the prompt with a seed", "a prompt of about 560 tokens"]);
    // What the user asked for is never dropped, nor a seed that matters.
    audit(&server, "--top-k 5").await.assert(2, "top_k is not supported");
    audit(&server, "--temperature 1").await.assert(2, "Seed");
}

#[tokio::test]
async fn an_interrupted_audit_reports_what_it_has() {
    let server = StandIn::start(|visit| if visit.number < 3 { answer(visit, false) } else { stall(visit) }).await;
    let mut audit = command("audit", &server.url(), "--model m --json");
    let audit = audit.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let stalled = async {
        while server.visits().len() < 4 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(PATIENCE, stalled).await.unwrap();
    signal(&audit, "INT");
    Outcome::of(audit.wait_with_output().unwrap()).assert(3, "interrupted after 3 of 1,000 runs");
}

#[tokio::test]
async fn credentials_reach_the_server_and_no_report_even_if_it_echoes_them() {
    let server = StandIn::start(|visit| match format!("{} {}", visit.uri, visit.authorization) {
        echo if visit.body["temperature"] == 0.8 => error(500, &echo),
        echo => (token(visit, &echo, -1.0) + &ending("stop")).into_response(),
    });
    let (server, folder) = (server.await, tempfile::tempdir().unwrap());
    let page = folder.path().join("report.html");
    let cases = [
        (server.url(), format!("Bearer {KEY}"), KEY),
        (format!("{}?key=query-secret", server.url()), format!("Bearer {KEY}"), "query-secret"),
        (format!("http://me:hunter2@{}/v1", server.address), "Basic bWU6aHVudGVyMg==".into(), "hunter2"),
    ];
    for ((url, authorization, secret), name) in cases.iter().flat_map(|case| [(case, "audit"), (case, "sweep")]) {
        let mut command = command(name, url, "--model m --runs 4 --retries 0 --json --html");
        command.arg(&page).env("SAMEBITS_API_KEY", KEY);
        let outcome = run(command).await;
        outcome.assert(3, "[hidden]");
        let visit = server.visits().pop().unwrap();
        assert_eq!((&visit.authorization, visit.uri.contains("?key=query-secret")), (authorization, url.contains('?')));
        let all = outcome.printed + &std::fs::read_to_string(&page).unwrap();
        assert!([secret, KEY, "bWU6"].iter().all(|secret| !all.contains(secret)), "{all}");
    }
}

#[tokio::test]
async fn a_key_follows_no_redirect_or_proxy_and_openais_is_sent_only_on_request() {
    let elsewhere = StandIn::start(|visit| answer(visit, false)).await;
    let target = elsewhere.url();
    let server = StandIn::start(move |_| Redirect::temporary(&target).into_response()).await;
    for flags in ["", "--api-key-env OPENAI_API_KEY"] {
        let mut command = command("audit", &server.url(), flags);
        command.env("OPENAI_API_KEY", KEY).env("http_proxy", format!("http://{}", elsewhere.address));
        command.env_remove("NO_PROXY").env_remove("no_proxy");
        run(command).await.assert(2, "redirects are not followed");
    }
    let keys: Vec<String> = server.visits().into_iter().map(|visit| visit.authorization).collect();
    assert_eq!((keys, elsewhere.visits().len()), (vec![String::new(), format!("Bearer {KEY}")], 0));
}

#[tokio::test]
async fn a_bad_url_or_flag_is_refused_before_any_request_and_quotes_no_secret() {
    let server = StandIn::start(|visit| answer(visit, false)).await;
    let cases = [
        (format!("me:secret@{}/v1", server.address), "", "url must be like"),
        (format!("http://{}/secret@localhost/v1", server.address), "", "percent-encode"),
        (server.url(), "--api-key-env secret", "is not set"),
        (server.url(), "--control", "--control"),
        (server.url(), "--threads 1", "--threads"),
        (server.url(), "--temperature nan", "temperature"),
        (server.url(), "--runs 0", "runs"),
    ];
    for (url, flags, cause) in cases {
        let outcome = run(command("audit", &url, flags)).await;
        outcome.assert(2, cause);
        assert!(outcome.printed.lines().count() == 1 && !outcome.printed.contains("secret"), "{}", outcome.printed);
    }
    assert!(server.visits().is_empty());
}

#[tokio::test]
async fn a_sweep_of_our_server_repeats_and_sees_the_first_token_as_a_local_sweep_does() {
    let server = Server::start(TINY, &[]);
    let flags = "--runs 6 --max-tokens 6 --temperatures 0,1.4 --json";
    let sweep = async || run(command("sweep", &server.url("/v1"), flags)).await;
    let (first, second) = (sweep().await, sweep().await);
    first.assert(0, "sending 13 requests");
    assert_eq!(first.report, second.report);

    let mut local = samebits(&["sweep", "--model", TINY, "--device", "cpu"]);
    local.args(flags.split(' '));
    let local = run(local).await;
    let [cold, hot] = first.list("temperatures") else { panic!("there are two temperatures") };
    assert_eq!(cold["answers"][0]["text"], local.list("temperatures")[0]["answers"][0]["text"]);
    assert_eq!([&cold["distinct_answers"], &hot["distinct_answers"]], [1, 6]);
    let odds = |outcome: &Outcome| {
        let probability = |rank: usize| outcome.list("first_tokens")[rank]["probability"].as_f64().unwrap();
        probability(0) / probability(5)
    };
    assert!((odds(&first) / odds(&local) - 1.0).abs() < 1e-4 && first.report["known_tokens"] == 20);
}
