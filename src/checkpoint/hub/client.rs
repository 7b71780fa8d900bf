//! The hub's HTTP interface.

use std::time::Duration;
use std::{io, iter, thread};

use reqwest::blocking::Response;
use reqwest::header::{ACCEPT_ENCODING, LOCATION, RANGE};
use reqwest::{Method, StatusCode, Url, redirect};
use serde_json::Value;

use super::environment;

const MAX_REDIRECTS: usize = 10;
/// The waits before a request is sent again to a hub that is busy.
const RETRY_WAITS: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(2)];

/// Why a file didn't arrive.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("the hub can't be reached: {0}")]
    Unreachable(String),
    #[error("the hub answered {0}")]
    Status(StatusCode),
    #[error("the hub has no such file")]
    NoSuchFile,
    /// The status of a download that the hub had just offered.
    #[error("the hub answered {0}")]
    Refused(StatusCode),
    #[error("the hub's answer has no valid {0} header")]
    Header(&'static str),
    #[error("the connection broke, or was silent for longer than HF_HUB_DOWNLOAD_TIMEOUT: {0}")]
    Broken(String),
    #[error("what arrived doesn't have the size and hash that the hub gives, so it was not kept")]
    WrongContent,
    #[error("the cache can't be written: {0}")]
    Disk(#[from] io::Error),
}

impl Failure {
    pub fn broken(error: &dyn std::error::Error) -> Self {
        Self::Broken(root_cause(error))
    }
}

/// The outer errors repeat the URL, which may be signed.
fn root_cause(error: &dyn std::error::Error) -> String {
    iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

/// What the hub says of a file before it is downloaded.
pub struct RemoteFile {
    /// Its address at [`commit`](Self::commit), whichever revision was asked for.
    pub url: String,
    pub commit: String,
    /// The hash of its content.
    pub etag: String,
    pub size: Option<u64>,
}

pub struct Client {
    http: reqwest::blocking::Client,
    endpoint: String,
    token: Option<String>,
}

impl Client {
    pub fn new() -> Result<Self, Failure> {
        crate::tls::install_provider();
        // The blocking client's time-out is for each wait, and not for a whole download.
        let http = reqwest::blocking::Client::builder()
            .user_agent(concat!("samebits/", env!("CARGO_PKG_VERSION")))
            .timeout(environment::timeout())
            .redirect(redirect::Policy::none())
            .build()
            .map_err(|error| Failure::Unreachable(root_cause(&error)))?;
        Ok(Self { http, endpoint: environment::endpoint(), token: environment::token() })
    }

    pub fn describe(&self, id: &str, revision: &str, file: &str) -> Result<RemoteFile, Failure> {
        let url = |revision: &str| {
            let file = file.replace('%', "%25").replace('?', "%3F").replace('#', "%23");
            format!("{}/{id}/resolve/{}/{file}", self.endpoint, revision.replace('/', "%2F"))
        };
        let response = self.send(&Method::HEAD, &url(revision), 0)?;
        let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
        // Both become parts of paths.
        let name = |value: Option<&str>, header| {
            value.filter(|value| super::is_name(value)).map(String::from).ok_or(Failure::Header(header))
        };
        let commit = name(header("x-repo-commit"), "X-Repo-Commit")?;
        // The headers of a redirect to a large file's storage describe that file under other names.
        let etag = header("x-linked-etag").or(header("etag"));
        let etag = name(etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"')), "ETag")?;
        let size = header("x-linked-size").or(header("content-length").filter(|_| response.status().is_success()));
        Ok(RemoteFile { url: url(&commit), commit, etag, size: size.and_then(|size| size.parse().ok()) })
    }

    /// A file's content from byte `start` on, if the status is 206, or else all of it.
    pub fn get(&self, url: &str, start: u64) -> Result<Response, Failure> {
        self.send(&Method::GET, url, start)
    }

    /// The names of a model's files.
    pub fn list(&self, id: &str, revision: &str) -> Result<Vec<String>, Failure> {
        let url = format!("{}/api/models/{id}/revision/{}", self.endpoint, revision.replace('/', "%2F"));
        let model: Value = self.get(&url, 0)?.json().map_err(|error| Failure::broken(&error))?;
        let files = model["siblings"].as_array().into_iter().flatten();
        Ok(files.filter_map(|file| file["rfilename"].as_str().map(String::from)).collect())
    }

    fn send(&self, method: &Method, url: &str, start: u64) -> Result<Response, Failure> {
        let url = Url::parse(url).map_err(|error| Failure::Unreachable(format!("HF_ENDPOINT is no URL: {error}")))?;
        let is_busy = |status: StatusCode| status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS;
        for wait in RETRY_WAITS {
            match self.follow(method, url.clone(), start) {
                Err(Failure::Status(status)) if is_busy(status) => thread::sleep(wait),
                result => return result,
            }
        }
        self.follow(method, url, start)
    }

    /// Follows redirects. The token goes only to the hub, and a HEAD ends at the hub's last answer.
    fn follow(&self, method: &Method, mut url: Url, start: u64) -> Result<Response, Failure> {
        let hub = url.origin();
        for _ in 0..MAX_REDIRECTS {
            let mut request = self.http.request(method.clone(), url.clone()).header(ACCEPT_ENCODING, "identity");
            if let Some(token) = self.token.as_ref().filter(|_| url.origin() == hub) {
                request = request.bearer_auth(token);
            }
            if start > 0 {
                request = request.header(RANGE, format!("bytes={start}-"));
            }
            let response = request.send().map_err(|error| match error.is_connect() {
                true => Failure::Unreachable(root_cause(&error)),
                false => Failure::broken(&error),
            })?;
            let status = response.status();
            if status.is_success() {
                return Ok(response);
            } else if response.headers().get("x-error-code").is_some_and(|code| code == "EntryNotFound") {
                return Err(Failure::NoSuchFile);
            } else if !status.is_redirection() {
                return Err(Failure::Status(status));
            }
            let location = response.headers().get(LOCATION).and_then(|location| url.join(location.to_str().ok()?).ok());
            url = location.ok_or(Failure::Header("Location"))?;
            let describes_file = url.origin() != hub || response.headers().contains_key("x-linked-size");
            if method == Method::HEAD && describes_file && response.headers().contains_key("x-repo-commit") {
                return Ok(response);
            }
        }
        Err(Failure::Broken("it redirects too often".into()))
    }
}
