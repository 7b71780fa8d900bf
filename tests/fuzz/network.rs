//! Requests to our server, and replies to our client. Both ends are in this process.

use std::future::{pending, ready};
use std::net::TcpListener;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};
use std::thread;

use samebits::audit::{Remote, RemoteAudit, RemoteSweep};
use samebits::openai::{Client, ClientOptions, Server, ServerOptions};
use samebits::receipt::Settings;
use samebits::text::Prompt;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::{Mutator, fuzz, load, short_llama};

#[test]
fn any_request_is_answered_or_refused_as_the_clients_fault() {
    let seeds = [
        json!({
            "model": "m", "messages": [{"role": "user", "content": [{"type": "text", "text": "é"}]}], "n": 2,
            "max_completion_tokens": 3, "logprobs": true, "top_logprobs": 2, "chat_template_kwargs": {"a": 1},
            "stream": true, "stream_options": {"include_usage": true}, "receipt": true, "tools": [],
        }),
        json!({"prompt": ["Hé", [1, 2]], "max_tokens": 2, "echo": true, "logprobs": 2, "stop": ["x"], "stream": false}),
        json!({
            "prompt": [1, 2], "max_tokens": 3, "temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "seed": 1,
            "repetition_penalty": 1.1, "frequency_penalty": 1, "presence_penalty": 1, "logit_bias": {"5": 2},
        }),
    ];
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let server = Server::new(load(short_llama().path()).unwrap(), listener, ServerOptions::default());
    let server = server.unwrap();
    let address = server.address();
    thread::spawn(|| server.run(pending()));
    let runtime = Runtime::new().unwrap();
    #[allow(deprecated, reason = "see src/tls.rs")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    let make = |mutator: &mut Mutator| {
        let seed = mutator.pick(&seeds);
        mutator.mutate(seed)
    };
    fuzz("request", 500, make, move |input| {
        let path = if String::from_utf8_lossy(input).contains("messages") { "chat/completions" } else { "completions" };
        let request = client.post(format!("http://{address}/v1/{path}")).header("content-type", "application/json");
        let response = runtime.block_on(async { request.body(input.to_vec()).send().await }).unwrap();
        let (status, text) = (response.status(), runtime.block_on(response.text()).unwrap());
        match serde_json::from_str::<Value>(&text) {
            Ok(json) if status.is_success() => assert!(json["choices"].is_array(), "{text}"),
            Ok(json) => assert!(status == 400 && json["error"]["message"].is_string(), "{status}: {text}"),
            Err(_) => assert!(text.ends_with("data: [DONE]\n\n") || text.contains("invalid_request_error"), "{text}"),
        }
        status.is_success()
    });
}

#[test]
fn any_reply_gives_a_report_or_an_error() {
    let scored = json!({"token": "é", "logprob": -0.5, "top_logprobs": [{"token": "é", "logprob": -0.5}]});
    let seeds = [
        json!({
            "choices": [{"delta": {"content": "é"}, "logprobs": {"content": [scored, scored]}, "finish_reason": "stop"}],
            "usage": {"prompt_tokens": 3}, "system_fingerprint": "a",
        }),
        json!({"choices": [{"text": "ab", "finish_reason": "length", "logprobs": {
            "tokens": ["a", "b"], "token_logprobs": [-1, -2], "top_logprobs": [{"a": -1, "c": -3}, {"b": -2}],
        }}]}),
    ];
    // An input is two replies parted by a form feed. The server gives them in turn, so that there is a difference.
    let make = |mutator: &mut Mutator| {
        let seed = mutator.pick(&seeds);
        let stream = |mutator: &mut Mutator| [b"data: ", &mutator.mutate(seed)[..], b"\n\ndata: [DONE]\n\n"].concat();
        [stream(mutator), stream(mutator)].join(&b'\x0c')
    };
    let replies = Arc::new(Mutex::new(Vec::<Vec<u8>>::new()));
    let next = Arc::clone(&replies);
    let reply = move || {
        let mut replies = next.lock().unwrap();
        replies.rotate_left(1);
        ready(replies[0].clone())
    };
    let runtime = Runtime::new().unwrap();
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let url = format!("http://{}/v1", listener.local_addr().unwrap());
    runtime.spawn(axum::serve(listener, axum::Router::new().fallback(reply)).into_future());

    let remote = move || Remote {
        client: Client::new(&url, ClientOptions { retries: 0, ..ClientOptions::default() }).unwrap(),
        model: Some("m".into()),
        prompt: Prompt::Text("Hi".into()),
        settings: Settings::default(),
        max_in_flight: 2,
    };
    let mut turn = 0;
    fuzz("reply", 200, make, move |input| {
        *replies.lock().unwrap() = input.split(|&byte| byte == b'\x0c').map(Vec::from).collect();
        let go_on = |_| ControlFlow::Continue(());
        turn += 1;
        // An audit sends many more requests than a sweep.
        if turn % 10 == 0 {
            RemoteAudit { remote: remote(), runs: 2 }.run(go_on).map(|report| report.to_html()).is_ok()
        } else {
            let sweep = RemoteSweep { remote: remote(), temperatures: vec![0.8], runs: 2 };
            sweep.run(go_on).map(|report| report.to_html()).is_ok()
        }
    });
}
