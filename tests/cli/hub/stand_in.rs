//! A stand-in for the hub. It serves the tiny sharded Llama as `test/open`, and as `test/gated` to holders of the token.
//! `test/ggufs` has whatever a test publishes.
//! Like the real one, it redirects weights to another origin, and tags them with SHA-256 and the rest with Git's SHA-1.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use assert_cmd::Command;
use sha1::Sha1;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::{LLAMA, samebits};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const TOKEN: &str = "test-token";

/// What goes wrong with the GET of a file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// An error page with this status.
    Page(u16),
    /// The right length, with a wrong byte.
    WrongByte,
    /// The connection closes where the second half of the file begins.
    Break,
    /// The connection falls silent there.
    Stall,
}

pub struct Hub {
    pub address: String,
    pub cache: TempDir,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// Each request's method and path, and its range if it has one.
    requests: Vec<String>,
    fault: Option<(&'static str, Fault)>,
    /// The status of every answer, as when the token or the mirror has changed.
    refusal: Option<u16>,
    storage: String,
    ggufs: BTreeMap<String, Vec<u8>>,
}

impl Hub {
    pub fn start() -> Self {
        let state = Arc::<Mutex<State>>::default();
        let [address, storage] = [(); 2].map(|()| {
            let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::clone(&state));
            let address = format!("http://{}", listener.local_addr().unwrap());
            std::thread::spawn(move || listener.incoming().for_each(|stream| answer(stream.unwrap(), &state)));
            address
        });
        state.lock().unwrap().storage = storage;
        Self { address, cache: TempDir::new().unwrap(), state }
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = samebits(arguments);
        command.env_clear().env("HF_ENDPOINT", &self.address).env("HF_HOME", self.cache.path());
        command
    }

    pub fn generate(&self, flags: &str) -> Command {
        self.command(&format!("generate --prompt Hi --max-tokens 2 --json --device cpu {flags}"))
    }

    pub fn publish_ggufs(&self, files: impl IntoIterator<Item = (String, Vec<u8>)>) {
        self.state.lock().unwrap().ggufs.extend(files);
    }

    pub fn set_fault(&self, fault: Option<(&'static str, Fault)>) {
        self.state.lock().unwrap().fault = fault;
    }

    pub fn refuse_all(&self, status: Option<u16>) {
        self.state.lock().unwrap().refusal = status;
    }

    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }
}

pub fn original(file: &str) -> std::io::Result<Vec<u8>> {
    fs::read(format!("{LLAMA}3/{file}"))
}

pub fn etag(file: &str) -> String {
    etag_of(file, original(file).unwrap_or_default())
}

fn is_large(file: &str) -> bool {
    file.ends_with(".safetensors") || file.ends_with(".gguf")
}

/// The content of the file, or of the listing, that a request asks for.
fn content(request: &str, file: &str, ggufs: &BTreeMap<String, Vec<u8>>) -> Option<Vec<u8>> {
    if request.contains("/api/models/test/ggufs/") {
        let siblings: Vec<_> = ggufs.keys().map(|name| serde_json::json!({"rfilename": name})).collect();
        Some(serde_json::json!({"siblings": siblings}).to_string().into())
    } else if request.contains("/test/ggufs/") || file.ends_with(".gguf") || file == "adapter_model.safetensors" {
        ggufs.iter().find(|(name, _)| name.rsplit('/').next() == Some(file)).map(|(_, bytes)| bytes.clone())
    } else {
        original(file).ok()
    }
}

fn etag_of(file: &str, content: Vec<u8>) -> String {
    let hash = if is_large(file) {
        Sha256::digest(content).to_vec()
    } else {
        Sha1::digest([format!("blob {}\0", content.len()).into_bytes(), content].concat()).to_vec()
    };
    hash.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn answer(mut stream: TcpStream, state: &Mutex<State>) {
    let head: Vec<String> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let request = head[0].trim_end_matches(" HTTP/1.1");
    let start = head.iter().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-')?.parse().ok());
    let (file, is_get) = (request.rsplit('/').next().unwrap(), request.starts_with("GET"));
    let (fault, storage) = {
        let mut state = state.lock().unwrap();
        state.requests.push(start.map_or(request.into(), |start: usize| format!("{request} from {start}")));
        (state.fault.filter(|&(name, _)| is_get && name == file).map(|(_, fault)| fault), state.storage.clone())
    };
    let refusal = state.lock().unwrap().refusal;
    let has_token = head.iter().any(|line| line.ends_with(TOKEN));
    let is_stored = request.contains("/storage/");
    let is_known = ["main", "v1", COMMIT].iter().any(|revision| request.contains(&format!("/resolve/{revision}/")));
    let content = content(request, file, &state.lock().unwrap().ggufs);
    let (commit, etag) = (format!("X-Repo-Commit: {COMMIT}\r\n"), etag_of(file, content.clone().unwrap_or_default()));
    let (status, headers, mut body) = match (content, fault) {
        _ if refusal.is_some() => (refusal.unwrap(), String::new(), Vec::new()),
        _ if (request.contains("gated") && !has_token) || (is_stored && has_token) => (401, String::new(), Vec::new()),
        (Some(body), _) if is_known && is_large(file) => {
            let linked = format!("X-Linked-ETag: \"{etag}\"\r\nX-Linked-Size: {}\r\n", body.len());
            (302, format!("{commit}{linked}Location: {storage}/storage/{file}\r\n"), b"Found".into())
        }
        (_, Some(Fault::Page(status))) => (status, String::new(), b"<html>Sorry</html>".into()),
        (Some(body), _) if is_known || is_stored || request.contains("/api/") => {
            (if start.is_some() { 206 } else { 200 }, format!("{commit}ETag: \"{etag}\"\r\n"), body)
        }
        _ => (404, String::new(), Vec::new()),
    };
    let (start, mut end) = (if status == 206 { start.unwrap() } else { 0 }, body.len());
    let fault = fault.filter(|_| status < 300);
    match fault {
        Some(Fault::WrongByte) => body[end - 1] ^= 1,
        Some(Fault::Break | Fault::Stall) => end /= 2,
        _ => {}
    }
    let length = body.len() - start;
    let _ = write!(stream, "HTTP/1.1 {status} -\r\nConnection: close\r\n{headers}Content-Length: {length}\r\n\r\n");
    let _ = stream.write_all(if is_get { &body[start..end] } else { &[] });
    if fault == Some(Fault::Stall) {
        let _ = stream.read(&mut [0]);
    }
}
