//! A client for any OpenAI-compatible server, with time-outs and bounded retries.

mod error;
mod pacing;
mod reply;
mod secrets;

use std::time::{Duration, Instant};

use reqwest::header::AUTHORIZATION;
use reqwest::{RequestBuilder, Url, redirect};
use serde_json::{Map, Value};

pub(crate) use self::error::RequestError;
use self::pacing::Pacing;
pub(crate) use self::reply::Reply;
use self::secrets::Secrets;
use crate::{Error, Result};

const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const LONGEST_BACKOFF: Duration = Duration::from_secs(8);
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
    pacing: Pacing,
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

        crate::tls::install_provider();
        let http = reqwest::Client::builder().user_agent(concat!("samebits/", env!("CARGO_PKG_VERSION")));
        let http = http.redirect(redirect::Policy::none()).connect_timeout(CONNECT_TIME).timeout(options.timeout);
        let http = if base.scheme() == "http" { http.no_proxy().tls_certs_only([]) } else { http };
        let http = http.build().map_err(|error| Error::Request(format!("can't make a client: {}", cause(&error))))?;
        let mut client = Self { http, base, options, secrets: Secrets::default(), pacing: Pacing::new() };
        let sample = client.request("", None).build().map_err(|_| invalid("the API key", "can't go in a header"))?;
        client.secrets = Secrets::of(&client.base, sample.headers().get(AUTHORIZATION));
        Ok(client)
    }

    /// The URL without its user, password and query, fit for a report.
    pub fn url(&self) -> String {
        self.base.origin().ascii_serialization() + self.base.path().trim_end_matches('/')
    }

    /// The models that the server lists; none if it has no such list.
    pub(crate) async fn models(&self) -> Result<Vec<String>, RequestError> {
        let names = |body: &[u8], _| {
            let list: Value = serde_json::from_slice(body).unwrap_or_default();
            let names = list["data"].as_array().into_iter().flatten().filter_map(|model| model["id"].as_str());
            Ok(names.map(|name| self.secrets.hide(name)).collect())
        };
        match self.call("models", None, BASE_BYTES, names).await {
            Err(error) if error.has_status(&[404, 405]) => Ok(Vec::new()),
            names => names,
        }
    }

    /// Asks for one completion of up to `tokens`: of a chat if `body` has `messages`, else of plain text.
    pub(crate) async fn complete(&self, body: &Map<String, Value>, tokens: usize) -> Result<Reply, RequestError> {
        let path = if body.contains_key("messages") { "chat/completions" } else { "completions" };
        let most = tokens.saturating_mul(BYTES_PER_TOKEN).saturating_add(BASE_BYTES);
        let reply = self.call(path, Some(body), most, |body, sent| Reply::parse(body, sent, &self.secrets)).await;
        reply.map_err(|error| error.naming_parameter_of(body))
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
        parse: impl Fn(&[u8], Instant) -> Result<T, RequestError>,
    ) -> Result<T, RequestError> {
        let (mut retries, mut backoff) = (self.options.retries, FIRST_BACKOFF);
        loop {
            let attempt = self.pacing.start().await?;
            let (sent, answered) = (Instant::now(), self.pacing.answered());
            let error = match self.send(self.request(path, body), most_bytes).await.and_then(|body| parse(&body, sent))
            {
                Ok(answer) => {
                    attempt.answered();
                    return Ok(answer);
                }
                Err(error) if error.is_transient() && retries > 0 => error,
                Err(error) => return Err(error),
            };
            drop(attempt);
            tokio::time::sleep(backoff).await;
            // Waiting for a turn is no failure, and it ends, since the requests ahead are finite.
            let waited_its_turn = error.is_throttling() && self.pacing.answers_more_than(answered).await;
            if !waited_its_turn {
                (retries, backoff) = (retries - 1, LONGEST_BACKOFF.min(backoff * 2));
            }
        }
    }

    /// The body of a successful response.
    async fn send(&self, request: RequestBuilder, most_bytes: usize) -> Result<Vec<u8>, RequestError> {
        let broken = |error: reqwest::Error| {
            RequestError::interrupted(match (error.is_connect(), error.is_timeout()) {
                (true, _) => format!("can't connect: {}", cause(&error.without_url())),
                (_, true) => format!("no whole answer within {:?}", self.options.timeout),
                _ => format!("the connection broke: {}", cause(&error.without_url())),
            })
        };
        let mut response = request.send().await.map_err(broken)?;
        let status = response.status();
        if !status.is_success() {
            self.pacing.obey(response.headers());
        }
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(broken)? {
            body.extend_from_slice(&chunk);
            if body.len() > most_bytes {
                return Err(RequestError::interrupted(format!("the response is longer than {most_bytes} bytes")));
            }
        }
        if status.is_success() { Ok(body) } else { Err(RequestError::of_response(status, &body, &self.secrets)) }
    }
}

/// The innermost error, which is the one that says what happened.
fn cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), cause)
}
