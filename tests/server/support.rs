//! A running server, and ways to talk to it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};

/// A model with a context of 2,048 tokens, each of which is a byte.
pub const TINY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/reference/tiny/llama");
/// Only a test that has already failed waits this long.
pub const PATIENCE: Duration = Duration::from_secs(300);

/// The command, with no key and no proxy from the environment.
pub fn samebits(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_samebits"));
    command.args(arguments).env_remove("SAMEBITS_API_KEY").env_remove("OPENAI_API_KEY").env("NO_PROXY", "127.0.0.1");
    command
}

/// `base` with the fields of `more`.
pub fn with(base: &Value, more: Value) -> Value {
    let mut merged = base.clone();
    merged.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    merged
}

/// A request that keeps `random:tiny` busy for far longer than any test.
pub fn endless(n: usize) -> Value {
    json!({"prompt": "a", "max_tokens": 40_000, "ignore_eos": true, "temperature": 1, "seed": 1, "n": n})
}

pub struct Server {
    pub process: Child,
    /// Host and port.
    pub address: String,
    pub log: BufReader<ChildStderr>,
    client: reqwest::Client,
}

impl Server {
    pub fn start(model: &str, flags: &[&str]) -> Self {
        Self::of(samebits(&["serve", "--model", model]).args(flags))
    }

    pub fn of(command: &mut Command) -> Self {
        let mut process = command.args(["--device", "cpu", "--port", "0"]).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(process.stderr.take().unwrap());
        let address = |line: String| Some(line.strip_prefix("listening on http://")?.strip_suffix("/v1")?.to_owned());
        let address = log.by_ref().lines().map_while(Result::ok).find_map(address).expect("the server starts");
        let client = reqwest::Client::builder().no_proxy().timeout(PATIENCE).build().unwrap();
        let server = Self { process, address, log, client };
        assert!(server.address.starts_with("127.0.0.1:"));
        server
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    pub fn get(&self, path: &str) -> reqwest::RequestBuilder {
        self.client.get(self.url(path))
    }

    pub fn post(&self, path: &str) -> reqwest::RequestBuilder {
        self.client.post(self.url(path))
    }

    pub async fn complete(&self, body: &Value) -> (u16, Value) {
        answer(self.post("/v1/completions").json(body)).await
    }

    /// Sends a completion request on a connection of its own, and reads nothing.
    pub fn send(&self, body: &Value) -> TcpStream {
        let (mut socket, body) = (TcpStream::connect(&self.address).unwrap(), body.to_string());
        let headers = format!("Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {}", body.len());
        socket.write_all(format!("POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}").as_bytes()).unwrap();
        socket
    }

    pub async fn metric(&self, name: &str) -> u64 {
        let text = self.get("/metrics").send().await.unwrap().text().await.unwrap();
        let value = text.lines().find_map(|line| line.strip_prefix(&format!("samebits_{name} ")));
        value.unwrap_or_else(|| panic!("no {name} in {text}")).parse().unwrap()
    }

    /// Waits until a metric has a value.
    pub async fn reach(&self, name: &str, value: u64) {
        let poll = async {
            while self.metric(name).await != value {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::time::timeout(PATIENCE, poll).await.unwrap_or_else(|_| panic!("{name} never became {value}"));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

pub fn signal(process: &Child, name: &str) {
    assert!(Command::new("sh").arg("-c").arg(format!("kill -{name} {}", process.id())).status().unwrap().success());
}

/// The status and the JSON of a response.
pub async fn answer(request: reqwest::RequestBuilder) -> (u16, Value) {
    let response = request.send().await.unwrap();
    (response.status().as_u16(), response.json().await.unwrap())
}

/// The chunks of a stream that must be whole.
pub fn chunks(stream: &str) -> Vec<Value> {
    let events = stream.strip_suffix("data: [DONE]\n\n").expect("the stream ends with [DONE]").split_terminator("\n\n");
    events.map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap()).collect()
}
