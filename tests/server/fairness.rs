//! Every request and every key gets its turn, and taking turns changes no bit.

use futures_util::StreamExt;
use serde_json::{Value, json};

use crate::support::{Server, endless, with};

fn small() -> Value {
    json!({"prompt": "b", "max_tokens": 3, "ignore_eos": true})
}

#[tokio::test]
async fn a_small_request_passes_one_that_fills_the_batch() {
    let server = Server::start("random:tiny", &["--threads", "1"]);
    let _large = server.send(&endless(64));
    server.reach("choices_running", 64).await;
    assert_eq!(server.complete(&small()).await.0, 200);
    server.reach("choices_running", 64).await;
}

#[tokio::test]
async fn a_small_request_passes_one_that_takes_every_row_or_page_or_the_only_place() {
    // Each has the tokens after which it holds all that there is.
    let cases = [
        (
            ["--max-batch", "64"],
            json!({"prompt": "a".repeat(1000), "n": 128, "echo": true, "logprobs": 0, "max_tokens": 1}),
            0,
        ),
        (["--cache-memory", "2"], with(&endless(128), json!({"max_tokens": 2000})), 10_000),
        (["--max-batch", "1"], with(&endless(128), json!({"max_tokens": 1000})), 0),
    ];
    for (flags, large, tokens) in cases {
        let server = Server::start("random:tiny", &[["--threads", "1"], flags].concat());
        let mut large =
            server.post("/v1/completions").json(&with(&large, json!({"stream": true}))).send().await.unwrap();
        large.chunk().await.unwrap();
        while server.metric("output_tokens_total").await < tokens {
            large.chunk().await.unwrap().expect("it goes on for longer");
        }
        assert_eq!(server.complete(&small()).await.0, 200);
        assert!(server.metric("choices_waiting").await > 64, "{flags:?}");
    }
}

#[tokio::test]
async fn a_choice_that_gave_up_its_place_goes_on_with_the_same_bits() {
    let server = Server::start("random:tiny", &["--threads", "1", "--max-batch", "2"]);
    let request = with(&endless(2), json!({"logprobs": 0, "repetition_penalty": 1.1}));
    let stream = server.post("/v1/completions").json(&with(&request, json!({"stream": true}))).send().await.unwrap();
    server.reach("choices_running", 2).await;
    assert_eq!(server.complete(&small()).await.0, 200);
    server.reach("preemptions_total", 1).await;
    // Each choice has had at most half of the tokens so far, and a few.
    let tokens = server.metric("output_tokens_total").await as usize / 2 + 20;

    let (mut stream, mut text, mut logprobs) = (stream.bytes_stream(), Vec::new(), [Vec::new(), Vec::new()]);
    while logprobs.iter().any(|choice| choice.len() < tokens) {
        text.extend(stream.next().await.unwrap().unwrap());
        while let Some(end) = text.windows(2).position(|pair| pair == b"\n\n") {
            let event: Vec<u8> = text.drain(..end + 2).skip("data: ".len()).collect();
            let choice = &serde_json::from_slice::<Value>(&event).unwrap()["choices"][0];
            let own = &mut logprobs[choice["index"].as_u64().unwrap() as usize];
            own.extend(choice["logprobs"]["token_logprobs"].as_array().unwrap().clone());
        }
    }
    drop(stream);
    let alone = server.complete(&with(&request, json!({"max_tokens": tokens}))).await.1;
    for (index, logprobs) in logprobs.iter().enumerate() {
        assert_eq!(json!(logprobs[..tokens]), alone["choices"][index]["logprobs"]["token_logprobs"]);
    }
}

#[tokio::test]
async fn one_free_place_admits_a_request_for_many_choices() {
    let server = Server::start("random:tiny", &["--threads", "1", "--max-queue", "16", "--max-batch", "16"]);
    let _others: Vec<_> = (0..15).map(|_| server.send(&endless(1))).collect();
    server.reach("choices_running", 15).await;
    let (status, many) = server.complete(&with(&small(), json!({"n": 16}))).await;
    assert_eq!((status, many["choices"].as_array().map(Vec::len)), (200, Some(16)));
}

#[tokio::test]
async fn a_key_that_fills_its_queue_and_the_batch_does_not_starve_another() {
    let flags = ["--threads", "1", "--max-queue", "8", "--max-batch", "4", "--api-key", "one", "--api-key", "two"];
    let mut server = Server::start("random:tiny", &flags);
    server.key = Some("one");
    let _flood: Vec<_> = (0..8).map(|_| server.send(&endless(1))).collect();
    server.reach("choices_running", 4).await;
    server.reach("choices_waiting", 4).await;
    assert_eq!(server.complete(&small()).await.0, 503);

    server.key = Some("two");
    assert_eq!(server.complete(&small()).await.0, 200);
    let _large = server.send(&endless(8));
    for key in ["two", "one"] {
        server.key = Some(key);
        server.reach("choices_running", 2).await;
    }
}
