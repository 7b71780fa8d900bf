//! What the server turns away, and how it says so.

use serde_json::{Value, json};

use crate::support::{Server, TINY, answer, samebits, with};

async fn refusal(request: reqwest::RequestBuilder) -> (u16, String) {
    let (status, body) = answer(request).await;
    (status, body["error"]["code"].as_str().unwrap_or_default().into())
}

async fn assert_named(server: &Server, path: &str, base: Value, cases: Value) {
    for case in cases.as_array().unwrap() {
        let (status, body) = answer(server.post(path).json(&with(&base, case[1].clone()))).await;
        assert_eq!((status, &body["error"]["param"]), (400, &case[0]), "{body}");
        assert_eq!(body["error"]["type"], "invalid_request_error");
    }
    assert_eq!(answer(server.post(path).json(&base)).await.0, 200);
}

#[tokio::test]
async fn a_bad_or_unsupported_parameter_is_named() {
    let server = Server::start(TINY, &[]);
    let values = json!({
        "temperature": [-1, "hot"], "top_p": [1.5], "min_p": [2], "top_k": [-2, 0.5], "repetition_penalty": [0, 1e300],
        "frequency_penalty": [3], "presence_penalty": [-3], "seed": [1.5, "x"], "n": [0, 129], "logprobs": [21, true],
        "max_tokens": [-1, 2048, 1e30], "stop": [[""], vec!["a"; 65], "a".repeat(1025), 5], "stream": ["yes"],
        "logit_bias": [{"259": 1}, {"a": 1}, [1]], "ignore_eos": [1], "best_of": [2], "suffix": ["end"],
        "prompt": [null, "", [], [259], [-1], [[1], []], [1, "a"], {}, "a".repeat(2048)], "typical_p": [0.5],
        "top_logprobs": [1], "chat_template_kwargs": [{}], "model": [5],
    });
    let cases = values.as_object().unwrap().iter().flat_map(|(name, values)| {
        values.as_array().unwrap().iter().flat_map(move |value| {
            [false, true].map(|stream| json!([name, with(&json!({"stream": stream}), json!({name: value}))]))
        })
    });
    assert_named(&server, "/v1/completions", json!({"prompt": "a"}), cases.collect()).await;

    let cases = json!([
        ["tools", {"tools": [{"type": "function", "function": {"name": "f"}}]}],
        ["tool_choice", {"tool_choice": "required"}],
        ["response_format", {"response_format": {"type": "xml"}}],
        ["reasoning_effort", {"reasoning_effort": "low"}],
        ["echo", {"echo": true}],
        ["top_logprobs", {"top_logprobs": 2}],
        ["max_tokens", {"max_tokens": 0}],
        ["max_tokens", {"max_completion_tokens": 2}],
        ["messages", {"messages": []}],
        ["messages", {"messages": [{"role": "user"}]}],
        ["messages", {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}],
        ["messages", {"chat_template_kwargs": {"unused": vec![0; 1 << 16]}}],
        ["n", {"n": 128, "receipt": true, "chat_template_kwargs": {"unused": "a".repeat(1 << 20)}}],
        ["messages[0]", {"messages": ["Hi"]}],
        ["messages[0].role", {"messages": [{"role": "tool", "content": "a"}]}],
        ["messages[0].tool_calls", {"messages": [{"role": "assistant", "tool_calls": [{}]}]}],
    ]);
    let harmless = json!({
        "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1.0, "user": "me", "tools": [], "audio": null,
        "response_format": {"type": "text"}, "top_k": -1, "seed": -1, "stop": [],
    });
    assert_named(&server, "/v1/chat/completions", harmless, cases).await;
    server.reach("cache_pages_in_use", 0).await;
}

#[tokio::test]
async fn every_refusal_is_in_openais_format() {
    let server = Server::start(TINY, &["--max-body", "1"]);
    let post = |body: Vec<u8>| server.post("/v1/completions").header("content-type", "application/json").body(body);
    for body in [&b""[..], b"{", b"[]", b"{\"prompt\": \"\xff\"}", b"{\"temperature\": NaN}", &[b'['; 100_000]] {
        assert_eq!(refusal(post(body.into())).await, (400, "invalid_json".into()));
    }
    assert_eq!(answer(post("\u{feff}{\"prompt\":\r\n\"a\"}\r\n".into())).await.0, 200);

    assert_eq!(refusal(post(vec![b' '; 1 << 20])).await, (400, "invalid_json".into()));
    assert_eq!(refusal(post(vec![b' '; 20 << 20])).await, (413, "body_too_large".into()));
    let undeclared = futures_util::stream::iter([(); 3].map(|()| Ok::<_, std::io::Error>(vec![b' '; 1 << 19])));
    let undeclared = post(Vec::new()).body(reqwest::Body::wrap_stream(undeclared));
    assert_eq!(refusal(undeclared).await, (413, "body_too_large".into()));

    let long = json!({"prompt": "a".repeat(500_000)}).to_string();
    assert_eq!(refusal(post(long.into())).await, (400, "context_length_exceeded".into()));
    assert_eq!(refusal(server.get("/v1/embeddings")).await, (404, "unknown_url".into()));
    assert_eq!(refusal(server.get("/v1/models/%ff")).await, (404, "model_not_found".into()));
    assert_eq!(refusal(server.get("/v1/completions")).await, (405, "wrong_method".into()));
}

#[tokio::test]
async fn a_web_page_cannot_use_the_server() {
    let server = Server::start(TINY, &["--allow-host", "llm.test"]);
    let post = || server.post("/v1/completions").body(r#"{"prompt": "a"}"#);
    assert_eq!(refusal(post()).await.0, 415);
    for kind in ["text/plain", "application/x-www-form-urlencoded", "text/plain; application/json"] {
        assert_eq!(refusal(post().header("content-type", kind)).await.0, 415);
    }
    let json = || post().header("content-type", "Application/JSON; charset=utf-8");
    for origin in ["http://page.test", "null"] {
        assert_eq!(refusal(json().header("origin", origin)).await, (403, "origin_not_allowed".into()));
    }
    for (host, status) in [("localhost:1", 200), ("[::1]:1", 200), ("LLM.test", 200), ("localhost.page.test", 403)] {
        assert_eq!(answer(json().header("host", host)).await.0, status, "{host}");
    }
    let plain = Server::start(TINY, &[]);
    assert_eq!(refusal(plain.get("/v1/models").header("host", "llm.test")).await, (403, "host_not_allowed".into()));
}

#[tokio::test]
async fn a_key_guards_everything_but_health() {
    let server = Server::of(samebits(&["serve", "--model", TINY]).env("SAMEBITS_API_KEY", "sesame"));
    for request in [server.get("/metrics"), server.get("/v1/models"), server.post("/v1/completions").json(&json!({}))] {
        for wrong in ["", "Bearer ", "Bearer sesam", "Bearer sesame1", "Basic sesame"] {
            let request = request.try_clone().unwrap().header("authorization", wrong);
            assert_eq!(refusal(request).await, (401, "invalid_api_key".into()));
        }
        assert_eq!(refusal(request).await.0, 401);
    }
    assert_eq!(answer(server.get("/v1/models").bearer_auth("sesame")).await.0, 200);
    assert_eq!(answer(server.get("/health")).await.0, 200);

    let help = samebits(&["serve", "--help"]).env("SAMEBITS_API_KEY", "sesame").output().unwrap();
    assert!(!String::from_utf8(help.stdout).unwrap().contains("sesame"));
}

#[test]
fn an_empty_key_or_a_port_in_use_stops_the_start() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    for (port, cause) in [("0", "the API key"), (&port, "can't listen")] {
        let output =
            samebits(&["serve", "--model", TINY, "--port", port]).env("SAMEBITS_API_KEY", "").output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.code() == Some(2) && message.contains(cause) && message.lines().count() == 1,
            "{message}"
        );
    }
}
