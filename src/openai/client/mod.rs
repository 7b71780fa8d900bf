//! A client for any OpenAI-compatible server, with time-outs and bounded retries.

mod reply;
mod secrets;

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use reqwest::header::{AUTHORIZATION, HeaderMap, RETRY_AFTER};
use reqwest::{RequestBuilder, StatusCode, Url, redirect};
use serde_json::{Map, Value};

pub(crate) use self::reply::Reply;
use self::secrets::Secrets;
use crate::{Error, Result};

const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const LONGEST_BACKOFF: Duration = Duration::from_secs(8);
/// If a server asks for a longer pause, requests fail until then, unsent.
const LONGEST_PAUSE: Duration = Duration::from_secs(120);
const CONNECT_TIME: Duration = Duration::from_secs(20);
/// A response may have this much, and `BYTES_PER_TOKEN` for each token that was asked for.
const BASE_BYTES: usize = 8 << 20;
const BYTES_PER_TOKEN: usize = 16 << 10;

/// How a [`Client`] authenticates, and how patient it is.
#[derive(Clone)]
pub struct ClientOptions {
    /// A bearer token. A user and password in the URL take its place.
    pub key: Option<String>,
    /// The longest that one attempt may take, from connecting to the last byte.
    pub timeout: Duration,
    /// Further attempts after a 408, 429 or 5xx, a time-out, or a broken connection or stream. While the server
    /// answers other requests of this client's, a 429 or 503 uses none up.
    pub retries: u32,
}

impl Default for ClientOptions {
    /// No key, 300 seconds and 5 retries.
    fn default() -> Self {
        Self { key: None, timeout: Duration::from_secs(300), retries: 5 }
    }
}

/// A server to audit or sweep.
///
/// Credentials go to that server alone: no redirect is followed, and a proxy is used only as a tunnel for HTTPS.
/// Nothing that the client returns holds them, even if the server sends them back.
///
/// ```
/// let client = samebits::openai::Client::new("http://me:secret@127.0.0.1:8000/v1/", Default::default())?;
/// assert_eq!(client.url(), "http://127.0.0.1:8000/v1");
/// # Ok::<(), samebits::Error>(())
/// ```
pub struct Client {
    http: reqwest::Client,
    base: Url,
    options: ClientOptions,
    secrets: Secrets,
    /// The latest time that a `Retry-After` has named. It holds back every request, not only the one that got it.
    resume: Mutex<Instant>,
    /// How many attempts the server has accepted. Each holds a clone while its answer arrives.
    accepted: Arc<AtomicUsize>,
}

/// Why a request has no answer.
#[derive(Clone, Debug)]
pub(crate) struct Fault {
    status: Option<StatusCode>,
    pub message: String,
}

impl Fault {
    fn broken(message: impl Into<String>) -> Self {
        Self { status: None, message: message.into() }
    }

    /// Whether the server objects to something in the request's body.
    pub fn is_objection(&self) -> bool {
        matches!(self.status, Some(StatusCode::BAD_REQUEST | StatusCode::UNPROCESSABLE_ENTITY))
    }

    fn is_throttling(&self) -> bool {
        matches!(self.status, Some(StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE))
    }

    fn may_pass(&self) -> bool {
        self.status.is_none_or(|status| status.is_server_error() || matches!(status.as_u16(), 408 | 429))
    }
}

impl Client {
    /// A client for the server whose endpoints are under `url`, which usually ends in `/v1`. It sends nothing yet.
    pub fn new(url: &str, mut options: ClientOptions) -> Result<Self> {
        let invalid = |name, problem: &str| Error::Parameter { name, problem: problem.into() };
        let base = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        // The URL isn't quoted, since it may hold a password.
        let base = base.ok_or_else(|| invalid("url", "must be like http://127.0.0.1:8000/v1 or https://HOST/v1"))?;
        if base.path().contains('@') || base.query().or(base.fragment()).is_some_and(|rest| rest.contains('@')) {
            return Err(invalid("url", "has an @ after its host; percent-encode any / ? # or @ in a password"));
        }
        options.key.take_if(|_| !base.username().is_empty() || base.password().is_some());

        let http = reqwest::Client::builder().user_agent(concat!("samebits/", env!("CARGO_PKG_VERSION")));
        let http = http.redirect(redirect::Policy::none()).connect_timeout(CONNECT_TIME).timeout(options.timeout);
        let http = if base.scheme() == "http" { http.no_proxy().tls_certs_only([]) } else { http };
        let http = http.build().map_err(|error| Error::Request(format!("can't make a client: {}", cause(&error))))?;
        let (secrets, accepted) = Default::default();
        let mut client = Self { http, base, options, secrets, resume: Instant::now().into(), accepted };
        let sample = client.request("", None).build().map_err(|_| invalid("the API key", "can't go in a header"))?;
        client.secrets = Secrets::of(&client.base, sample.headers().get(AUTHORIZATION));
        Ok(client)
    }

    /// The URL without its user, password and query, fit for a report.
    pub fn url(&self) -> String {
        self.base.origin().ascii_serialization() + self.base.path().trim_end_matches('/')
    }

    /// The models that the server lists; none if it has no such list.
    pub(crate) async fn models(&self) -> Result<Vec<String>, Fault> {
        let names = |body: &[u8], _| {
            let list: Value = serde_json::from_slice(body).unwrap_or_default();
            let names = list["data"].as_array().into_iter().flatten().filter_map(|model| model["id"].as_str());
            Ok(names.map(|name| self.secrets.hide(name)).collect())
        };
        match self.call("models", None, BASE_BYTES, names).await {
            Err(Fault { status: Some(StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED), .. }) => Ok(Vec::new()),
            names => names,
        }
    }

    /// Asks for one completion of up to `tokens`: of a chat if `body` has `messages`, else of plain text.
    pub(crate) async fn complete(&self, body: &Map<String, Value>, tokens: usize) -> Result<Reply, Fault> {
        let path = if body.contains_key("messages") { "chat/completions" } else { "completions" };
        let most = tokens.saturating_mul(BYTES_PER_TOKEN).saturating_add(BASE_BYTES);
        self.call(path, Some(body), most, |body, sent| Reply::parse(body, sent, &self.secrets)).await
    }

    fn request(&self, path: &str, body: Option<&Map<String, Value>>) -> RequestBuilder {
        let mut url = self.base.clone();
        url.set_path(&format!("{}/{path}", self.base.path().trim_end_matches('/')));
        let request = match body {
            Some(body) => self.http.post(url).json(body),
            None => self.http.get(url),
        };
        self.options.key.iter().fold(request, RequestBuilder::bearer_auth)
    }

    /// Tries until `parse` accepts a response, which it is given with the time when its request was sent.
    async fn call<T>(
        &self,
        path: &str,
        body: Option<&Map<String, Value>>,
        most_bytes: usize,
        parse: impl Fn(&[u8], Instant) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let (mut retries, mut backoff) = (self.options.retries, FIRST_BACKOFF);
        loop {
            self.await_resume().await?;
            let (sent, accepted) = (Instant::now(), self.accepted.load(Relaxed));
            let fault =
                match self.attempt(self.request(path, body), most_bytes).await.and_then(|body| parse(&body, sent)) {
                    Err(fault) if fault.may_pass() && retries > 0 => fault,
                    result => return result,
                };
            tokio::time::sleep(backoff).await;
            // Waiting for a turn is no failure, and it ends, since the requests ahead are finite.
            let serves_others = Arc::strong_count(&self.accepted) > 1 || self.accepted.load(Relaxed) > accepted;
            if !(fault.is_throttling() && serves_others) {
                (retries, backoff) = (retries - 1, LONGEST_BACKOFF.min(backoff * 2));
            }
        }
    }

    async fn await_resume(&self) -> Result<(), Fault> {
        loop {
            let resume = *self.resume.lock().unwrap_or_else(PoisonError::into_inner);
            match resume.checked_duration_since(Instant::now()) {
                None => return Ok(()),
                Some(pause) if pause <= LONGEST_PAUSE => tokio::time::sleep(pause).await,
                Some(_) => return Err(Fault::broken(format!("the server asks for a pause of over {LONGEST_PAUSE:?}"))),
            }
        }
    }

    async fn attempt(&self, request: RequestBuilder, most_bytes: usize) -> Result<Vec<u8>, Fault> {
        let broken = |error: reqwest::Error| {
            Fault::broken(match (error.is_connect(), error.is_timeout()) {
                (true, _) => format!("can't connect: {}", cause(&error.without_url())),
                (_, true) => format!("no whole answer within {:?}", self.options.timeout),
                _ => format!("the connection broke: {}", cause(&error.without_url())),
            })
        };
        let mut response = request.send().await.map_err(broken)?;
        let status = response.status();
        if let Some(pause) = retry_after(response.headers()).filter(|_| !status.is_success()) {
            let mut resume = self.resume.lock().unwrap_or_else(PoisonError::into_inner);
            *resume = (*resume).max(Instant::now() + pause);
        }
        self.accepted.fetch_add(status.is_success().into(), Relaxed);
        let _arriving = status.is_success().then(|| Arc::clone(&self.accepted));
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(broken)? {
            body.extend_from_slice(&chunk);
            if body.len() > most_bytes {
                return Err(Fault::broken(format!("the response is longer than {most_bytes} bytes")));
            }
        }
        let detail = match status.as_u16() {
            200..=299 => return Ok(body),
            300..=399 => "redirects are not followed".into(),
            // Such a message often quotes a part of the key.
            401 | 403 => "the key is missing or was not accepted".into(),
            _ => self.secrets.quote(&reply::complaint(&body)),
        };
        let message = format!("HTTP {status}: {detail}").trim_end_matches([':', ' ']).into();
        Err(Fault { status: Some(status), message })
    }
}

/// The innermost error, which is the one that says what happened.
fn cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), cause)
}

/// `Retry-After` is seconds or a date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let value = headers.get(RETRY_AFTER)?.to_str().ok()?;
    match value.parse::<f64>() {
        Ok(seconds) => (seconds >= 0.0).then(|| Duration::from_secs_f64(seconds.min(u32::MAX.into()))),
        Err(_) => httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).ok(),
    }
}
