//! An agent's run on the server, and the file of its receipts. tests/agents has the clients' side.

use std::fs;

use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{Server, TINY, answer, edited_model, samebits, with};

const CHAT: &str = "/v1/chat/completions";
const TEMPLATE: &str = r#"{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }} {{ m.tool_call_id }}{{ m.content }}
    {% for c in m.tool_calls %}<tool_call>{"id": "{{ c.id }}", "arguments": {{ c.function.arguments | tojson }}}</tool_call>
    {% endfor %}<|im_end|>{% endfor %}<|im_start|>assistant "#;

fn tool_model() -> tempfile::TempDir {
    edited_model("chat_template.jinja", |bytes| *bytes = TEMPLATE.into())
}

fn request(messages: &[Value]) -> Value {
    let properties = json!({"word": {"type": "string", "maxLength": 6}, "sure": {"type": "boolean"}});
    let function = json!({"name": "look_up", "parameters": {"properties": properties, "required": ["word", "sure"]}});
    json!({
        "messages": messages, "tools": [{"type": "function", "function": function}], "tool_choice": "required",
        "parallel_tool_calls": false, "temperature": 1, "seed": 5, "receipt": true,
    })
}

/// Three calls, each answered from its arguments, and then a typed output. Returns each turn's message and digest.
async fn run_agent(server: &Server) -> Vec<Value> {
    let (mut messages, mut turns) = (vec![json!({"role": "user", "content": "Go."})], Vec::new());
    let typed = json!({"tool_choice": "none", "guided_json": {"type": "integer", "minimum": 10, "maximum": 99}});
    for more in [json!({}), json!({}), json!({}), typed] {
        let (status, response) = answer(server.post(CHAT).json(&with(&request(&messages), more))).await;
        assert_eq!(status, 200, "{response}");
        let Value::Object(choice) = &response["choices"][0] else { panic!("{response}") };
        assert_eq!(choice["finish_reason"], if turns.len() < 3 { "tool_calls" } else { "stop" });
        let call = &choice["message"]["tool_calls"][0];
        let result = json!({"role": "tool", "tool_call_id": call["id"], "content": call["function"]["arguments"]});
        messages.extend([choice["message"].clone(), result]);
        turns.push(json!([choice["message"], choice["receipt"]["digest"]]));
    }
    turns
}

#[tokio::test]
async fn an_agents_run_is_the_same_alone_and_among_64_others_and_its_receipts_verify() {
    let (model, folder) = (tool_model(), tempfile::tempdir().unwrap());
    let file = folder.path().join("receipts.jsonl");
    let start =
        || Server::start(model.path().to_str().unwrap(), &["--receipts", file.to_str().unwrap(), "--max-batch", "65"]);
    let alone = run_agent(&start()).await;

    // A second server has nothing in its cache, and goes on with the file.
    let server = start();
    let other = |seed: usize| {
        let form =
            if seed.is_multiple_of(4) { json!({"guided_regex": "[a-z ]{1500}"}) } else { json!({"ignore_eos": true}) };
        server.send(&with(&json!({"prompt": "a", "max_tokens": 1400, "temperature": 1, "seed": seed}), form))
    };
    let others: Vec<_> = (0..64).map(other).collect();
    server.reach("choices_running", 64).await;
    assert_eq!(run_agent(&server).await, alone);
    assert_eq!(server.metric("choices_running").await, 64);
    drop(others);

    let saved: Vec<Value> = fs::read_to_string(&file).unwrap().lines().map(|line| line.parse().unwrap()).collect();
    let digests: Vec<_> = saved.iter().map(|line| &line["digest"]).collect();
    assert_eq!(digests, alone.iter().chain(&alone).map(|turn| &turn[1]).collect::<Vec<_>>());
    let verified = samebits(&["verify", file.to_str().unwrap()]).output().unwrap();
    assert!(String::from_utf8(verified.stdout).unwrap().ends_with("8 of 8 receipts verified\n"));
}

#[tokio::test]
async fn an_answer_whose_receipt_cannot_be_saved_is_not_given() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("receipts.jsonl");
    let server = Server::limited("-f 8; trap '' XFSZ", TINY, &["--receipts", file.to_str().unwrap()]);
    for (max_tokens, status) in [(1, 200), (500, 500), (1, 200)] {
        assert_eq!(
            server.complete(&json!({"prompt": "a", "max_tokens": max_tokens, "ignore_eos": true})).await.0,
            status
        );
    }
    assert!(samebits(&["verify", file.to_str().unwrap()]).output().unwrap().status.success());
    assert_eq!(fs::read_to_string(&file).unwrap().lines().count(), 2);

    let refused =
        samebits(&["serve", TINY, "--port", "0", "--receipts", folder.path().to_str().unwrap()]).output().unwrap();
    assert!(String::from_utf8(refused.stderr).unwrap().contains("can't append receipts"));
}

#[test]
fn a_job_with_required_calls_resumes_and_its_messages_are_verified() {
    let (model, folder) = (tool_model(), tempfile::tempdir().unwrap());
    let [prompts, output] = ["in.jsonl", "out.jsonl"].map(|name| folder.path().join(name).to_str().unwrap().to_owned());
    let generate = |lines: usize, more: Value| {
        let line = with(&request(&[json!({"role": "user", "content": "Go."})]), more);
        fs::write(&prompts, format!("{line}\n").repeat(lines)).unwrap();
        let flags = ["generate", "--model", model.path().to_str().unwrap(), "--prompts", &prompts, "--output", &output];
        String::from_utf8(samebits(&flags).output().unwrap().stderr).unwrap()
    };
    generate(1, json!({}));
    assert!(generate(2, json!({})).contains("resuming after 1 receipts"));
    assert!(generate(3, json!({"tool_choice": "auto"})).contains("another prompt"));

    let verify = || samebits(&["verify", &output]).output().unwrap().status.code();
    assert_eq!(verify(), Some(0));
    let forged =
        fs::read_to_string(&output).unwrap().replace(r#""name":"look_up","arguments""#, r#""name":"rm","arguments""#);
    fs::write(&output, forged).unwrap();
    assert_eq!(verify(), Some(1));
}

#[tokio::test]
async fn what_could_not_be_honoured_is_refused_with_its_cause() {
    let model = edited_model("chat_template.jinja", |bytes| *bytes = format!("{TEMPLATE}<think>").into());
    let server = Server::start(model.path().to_str().unwrap(), &[]);
    let user = json!({"role": "user", "content": "Go."});
    let result = |kind: &str| json!({"role": "tool", "tool_call_id": "a", "content": [{"type": kind}]});
    let media = "image image_url input_image audio audio_url input_audio video video_url file input_file".split(' ');
    let mut cases: Vec<_> = media.map(|kind| (json!({"messages": [user, result(kind)]}), kind)).collect();
    cases.extend([
        (json!({"messages": [with(&user, json!({"images": ["aGk="]}))]}), "only text"),
        (json!({"tools": [{"type": "function", "function": {"name": "f", "strict": "true"}}]}), "as its strict"),
        (json!({"guided_choice": ["yes", " no"]}), "starts with white space"),
    ]);
    let plain = json!({"messages": [user, result("table")], "max_tokens": 1, "guided_choice": ["yes", "no"]});
    assert_eq!(answer(server.post(CHAT).json(&plain)).await.0, 200);
    for (more, cause) in cases {
        let (status, body) = answer(server.post(CHAT).json(&with(&plain, more))).await;
        assert!(status == 400 && body["error"]["message"].as_str().unwrap().contains(cause), "{cause}: {body}");
    }
}

#[tokio::test]
async fn only_a_named_web_front_end_is_admitted() {
    let mut server = Server::start(TINY, &["--allow-origin", "HTTP://Chat.test:80/", "--api-key", "sesame"]);
    let ask = async |request: reqwest::RequestBuilder, origin: &str| {
        let response = request.header("origin", origin).send().await.unwrap();
        let header = |name| response.headers().get(name).map(|value| value.to_str().unwrap().to_owned());
        let granted = ["access-control-allow-origin", "access-control-allow-headers"].map(header);
        (response.status().as_u16(), granted.into_iter().flatten().collect::<Vec<_>>().join(" "))
    };
    let preflight = || server.request(Method::OPTIONS, CHAT).header("access-control-request-headers", "authorization");
    assert_eq!(ask(preflight(), "http://chat.test").await, (204, "http://chat.test authorization".into()));
    assert_eq!(ask(server.get("/v1/models"), "http://chat.test").await, (401, "http://chat.test".into()));
    for origin in ["https://chat.test", "http://chat.test:81", "http://chat.test.page.test", "null"] {
        assert_eq!(ask(preflight(), origin).await, (403, String::new()));
    }
    server.key = Some("sesame");
    let completion = || server.post("/v1/completions").json(&json!({"prompt": "a", "stream": true}));
    assert_eq!(ask(completion(), "http://chat.test").await, (200, "http://chat.test".into()));
    assert_eq!(ask(completion(), "http://page.test").await, (403, String::new()));

    for origin in ["*", "null", "chat.test", "http://*.test", "http://chat.test/app"] {
        let refused = samebits(&["serve", TINY, "--port", "0", "--allow-origin", origin]).output().unwrap();
        assert!(String::from_utf8(refused.stderr).unwrap().contains("must name one site"), "{origin}");
    }
}
