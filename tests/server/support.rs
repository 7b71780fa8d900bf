//! A running server, and ways to talk to it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::Duration;

use reqwest::Method;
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
    /// The API key of the requests that follow.
    pub key: Option<&'static str>,
    client: reqwest::Client,
}

impl Server {
    pub fn start(model: &str, flags: &[&str]) -> Self {
        Self::of(samebits(&["serve", "--model", model]).args(flags))
    }

    /// A server under a shell's `ulimit`. The count of threads is fixed, since each takes address space.
    pub fn limited(ulimit: &str, model: &str, flags: &[&str]) -> Self {
        let mut command = Command::new("sh");
        command.args(["-c", &format!("ulimit {ulimit}; exec \"$0\" \"$@\""), env!("CARGO_BIN_EXE_samebits")]);
        command.args(["serve", "--model", model, "--threads", "1"]).args(flags).env_remove("SAMEBITS_API_KEY");
        Self::of(command.env("RAYON_NUM_THREADS", "1"))
    }

    pub fn of(command: &mut Command) -> Self {
        let mut process = command.args(["--device", "cpu", "--port", "0"]).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(process.stderr.take().unwrap());
        let address = |line: String| Some(line.strip_prefix("listening on http://")?.strip_suffix("/v1")?.to_owned());
        let address = log.by_ref().lines().map_while(Result::ok).find_map(address).expect("the server starts");
        #[allow(deprecated, reason = "see src/tls.rs")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = reqwest::Client::builder().no_proxy().timeout(PATIENCE).build().unwrap();
        let server = Self { process, address, log, key: None, client };
        assert!(server.address.starts_with("127.0.0.1:"));
        server
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    pub fn get(&self, path: &str) -> reqwest::RequestBuilder {
        self.request(Method::GET, path)
    }

    pub fn post(&self, path: &str) -> reqwest::RequestBuilder {
        self.request(Method::POST, path)
    }

    pub fn request(&self, method: Method, path: &str) -> reqwest::RequestBuilder {
        self.key.into_iter().fold(self.client.request(method, self.url(path)), reqwest::RequestBuilder::bearer_auth)
    }

    pub async fn complete(&self, body: &Value) -> (u16, Value) {
        answer(self.post("/v1/completions").json(body)).await
    }

    /// Sends a completion request on a connection of its own, and reads nothing.
    pub fn send(&self, body: &Value) -> TcpStream {
        self.send_to("/v1/completions", body)
    }

    pub fn send_to(&self, path: &str, body: &Value) -> TcpStream {
        let body = body.to_string();
        self.begin(path, body.len(), body.as_bytes())
    }

    /// Sends the headers of a POST of `length` bytes, and the start of its body. The server may hang up meanwhile.
    pub fn begin(&self, path: &str, length: usize, start: &[u8]) -> TcpStream {
        let key = self.key.map(|key| format!("Authorization: Bearer {key}\r\n")).unwrap_or_default();
        let headers = format!("Host: localhost\r\n{key}Content-Type: application/json\r\nContent-Length: {length}");
        let mut socket = self.connect(&format!("POST {path} HTTP/1.1\r\n{headers}\r\n\r\n"));
        _ = socket.write_all(start);
        socket
    }

    pub fn connect(&self, first_words: &str) -> TcpStream {
        let mut socket = TcpStream::connect(&self.address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.write_all(first_words.as_bytes()).unwrap();
        socket
    }

    /// Sends SIGTERM, and returns the exit status and the rest of the log.
    pub fn stop(&mut self) -> (Option<i32>, String) {
        signal(&self.process, "TERM");
        let log = std::io::read_to_string(&mut self.log).unwrap();
        (self.process.wait().unwrap().code(), log)
    }

    pub async fn metrics(&self) -> String {
        // A server that is short of connections may close a kept one just as it is used.
        self.get("/metrics")
            .header("connection", "close")
            .send()
            .await
            .unwrap()
            .error_for_status()
            .unwrap()
            .text()
            .await
            .unwrap()
    }

    pub async fn metric(&self, name: &str) -> u64 {
        let text = self.metrics().await;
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

/// A copy of [`TINY`] with one file changed.
pub fn edited_model(file: &str, edit: impl Fn(&mut Vec<u8>)) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for entry in std::fs::read_dir(TINY).unwrap().map(Result::unwrap) {
        let mut bytes = std::fs::read(entry.path()).unwrap();
        if entry.file_name() == file {
            edit(&mut bytes);
        }
        std::fs::write(folder.path().join(entry.file_name()), bytes).unwrap();
    }
    folder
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
