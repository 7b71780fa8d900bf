//! What every request must pass before it is routed.
//!
//! Any web page can make a browser send requests to 127.0.0.1. Three checks keep pages out: a browser marks every POST
//! with `Origin`; it can't send JSON to another site without a permission that is never given; and a page that points
//! its own name at this machine still sends that name as `Host`.

use std::net::IpAddr;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderName, Method, StatusCode, header};
use futures_util::StreamExt;
use tokio::time::timeout;

use super::ServerOptions;
use super::error::ApiError;

/// How long a client may take to send a body.
const BODY_TIME: Duration = Duration::from_secs(60);
/// How long the rest of a refused body is read and dropped. Closing at once would reset the connection, and the
/// client would never see why.
const DISCARD_TIME: Duration = Duration::from_secs(5);

pub(super) struct Guard {
    /// The key's hash. Hashes compare in constant time, and hide the key's length too.
    key: Option<blake3::Hash>,
    /// The names that `Host` may have, beside `localhost` and addresses. `None` allows all.
    hosts: Option<Vec<String>>,
    max_body: usize,
}

impl Guard {
    pub fn new(options: &ServerOptions, address: IpAddr) -> Self {
        let checks_host = address.to_canonical().is_loopback() || !options.allowed_hosts.is_empty();
        Self {
            key: options.api_key.as_ref().map(|key| blake3::hash(key.as_bytes())),
            hosts: checks_host.then(|| options.allowed_hosts.clone()),
            max_body: options.max_body,
        }
    }

    /// The request with its whole body in memory, if it may go on.
    pub async fn admit(&self, request: Request) -> Result<Request, ApiError> {
        let (parts, body) = request.into_parts();
        let mut body = body.into_data_stream();
        let read = async {
            self.check(&parts)?;
            let late = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the body took too long to arrive");
            timeout(BODY_TIME, self.read(&mut body)).await.map_err(late)?
        };
        match read.await {
            Ok(bytes) => Ok(Request::from_parts(parts, Body::from(bytes))),
            Err(error) => {
                tokio::spawn(timeout(DISCARD_TIME, async move { while let Some(Ok(_)) = body.next().await {} }));
                Err(error)
            }
        }
    }

    fn check(&self, request: &Parts) -> Result<(), ApiError> {
        let text = |name: HeaderName| request.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or("");
        if request.headers.contains_key(header::ORIGIN) {
            let message = "requests from web pages, which have an Origin header, are refused";
            return Err(ApiError::new(StatusCode::FORBIDDEN, "origin_not_allowed", message));
        }
        // A health check tells nothing, and a load balancer sends it with no key and under any name.
        if request.uri.path() == "/health" {
            return Ok(());
        }
        if !self.allows_host(text(header::HOST)) {
            let message = "the Host header must be localhost, an IP address or a name given with --allow-host";
            return Err(ApiError::new(StatusCode::FORBIDDEN, "host_not_allowed", message));
        }
        if !self.allows_key(text(header::AUTHORIZATION)) {
            let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
            return Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message));
        }
        let media_type = text(header::CONTENT_TYPE).split(';').next().unwrap_or("").trim();
        if request.method == Method::POST && !media_type.eq_ignore_ascii_case("application/json") {
            let message = "the body must be sent with `Content-Type: application/json`";
            return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "unsupported_media_type", message));
        }
        Ok(())
    }

    fn allows_host(&self, host: &str) -> bool {
        let Some(allowed) = &self.hosts else { return true };
        let Ok(authority) = host.parse::<Authority>() else { return false };
        let name = authority.host();
        name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || allowed.iter().map(String::as_str).chain(["localhost"]).any(|known| known.eq_ignore_ascii_case(name))
    }

    fn allows_key(&self, authorization: &str) -> bool {
        let given = authorization.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        self.key.is_none_or(|key| given.is_some_and(|(_, given)| blake3::hash(given.trim().as_bytes()) == key))
    }

    async fn read(&self, body: &mut BodyDataStream) -> Result<Vec<u8>, ApiError> {
        let mut bytes = Vec::new();
        // The hint is what Content-Length still promises, so a body that declares its size is refused unread.
        while (bytes.len() as u64).saturating_add(HttpBody::size_hint(body).lower()) <= self.max_body as u64 {
            let Some(chunk) = body.next().await else { return Ok(bytes) };
            let broken = |_| ApiError::new(StatusCode::BAD_REQUEST, "invalid_body", "the body is incomplete");
            bytes.extend_from_slice(&chunk.map_err(broken)?);
        }
        let message = format!("the body is larger than the limit of {} bytes", self.max_body);
        Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message))
    }
}
