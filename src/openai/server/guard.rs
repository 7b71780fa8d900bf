//! What every request must pass before it is routed.
//!
//! Any web page can make a browser send requests to 127.0.0.1. Three checks keep pages out: a browser marks every POST
//! with `Origin`; it can't send JSON to another site without a permission that only named origins get; and a page that points
//! its own name at this machine still sends that name as `Host`.

use std::net::IpAddr;

use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderName, Method, StatusCode, header};

use super::error::{ApiError, Result};
use super::{ServerOptions, cors};
use crate::Error;

pub(super) struct Guard {
    /// The hash of each tenant's key. Hashes compare in constant time, and hide a key's length too.
    keys: Vec<blake3::Hash>,
    /// The names that `Host` may have, beside `localhost` and addresses. `None` allows all.
    hosts: Option<Vec<String>>,
    origins: Vec<String>,
}

impl Guard {
    pub fn new(options: &ServerOptions, address: IpAddr) -> crate::Result<Self> {
        let keys: Vec<&str> = options.api_key.iter().flat_map(|keys| keys.split_ascii_whitespace()).collect();
        let is_printable = |key: &&str| key.bytes().all(|byte| byte.is_ascii_graphic());
        if options.api_key.is_some() && (keys.is_empty() || !keys.iter().all(is_printable)) {
            let problem = "must be printable ASCII, and not empty".into();
            return Err(Error::Parameter { name: "the API key", problem });
        }
        let checks_host = address.to_canonical().is_loopback() || !options.allowed_hosts.is_empty();
        Ok(Self {
            keys: keys.into_iter().map(|key| blake3::hash(key.as_bytes())).collect(),
            hosts: checks_host.then(|| options.allowed_hosts.clone()),
            origins: options.allowed_origins.iter().map(|origin| cors::origin(origin)).collect::<crate::Result<_>>()?,
        })
    }

    /// One for each key. Without keys, all clients are one tenant.
    pub fn tenants(&self) -> usize {
        self.keys.len().max(1)
    }

    /// The index of the request's tenant, if it may go on. A health check has none, nor has a browser's preflight.
    pub fn admit(&self, request: &Parts) -> Result<Option<usize>> {
        let text = |name: HeaderName| request.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or("");
        if request.headers.contains_key(header::ORIGIN) && !self.allows_origin(request) {
            let message =
                "requests from web pages, which have an Origin header, are refused unless --allow-origin names it";
            return Err(ApiError::new(StatusCode::FORBIDDEN, "origin_not_allowed", message));
        }
        // A health check tells nothing, and a load balancer sends it with no key and under any name.
        if request.uri.path() == "/health" {
            return Ok(None);
        }
        if !self.allows_host(text(header::HOST)) {
            let message = "the Host header must be localhost, an IP address or a name given with --allow-host";
            return Err(ApiError::new(StatusCode::FORBIDDEN, "host_not_allowed", message));
        }
        if cors::is_preflight(request) {
            return Ok(None);
        }
        let Some(tenant) = self.tenant(text(header::AUTHORIZATION)) else {
            let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
            return Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message));
        };
        let media_type = text(header::CONTENT_TYPE).split(';').next().unwrap_or("").trim();
        if request.method == Method::POST && !media_type.eq_ignore_ascii_case("application/json") {
            let message = "the body must be sent with `Content-Type: application/json`";
            return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "unsupported_media_type", message));
        }
        Ok(Some(tenant))
    }

    /// Whether a request comes from a web page that may use the server.
    pub fn allows_origin(&self, request: &Parts) -> bool {
        request.headers.get(header::ORIGIN).is_some_and(|given| self.origins.iter().any(|origin| origin == given))
    }

    fn allows_host(&self, host: &str) -> bool {
        let Some(allowed) = &self.hosts else { return true };
        let Ok(authority) = host.parse::<Authority>() else { return false };
        let name = authority.host();
        name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || allowed.iter().map(String::as_str).chain(["localhost"]).any(|known| known.eq_ignore_ascii_case(name))
    }

    fn tenant(&self, authorization: &str) -> Option<usize> {
        if self.keys.is_empty() {
            return Some(0);
        }
        let (_, given) = authorization.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))?;
        let given = blake3::hash(given.trim().as_bytes());
        self.keys.iter().position(|&key| key == given)
    }
}
