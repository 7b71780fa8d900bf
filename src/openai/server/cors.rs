//! What a browser needs to hear before it lets a page of an allowed origin use the server.

use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, Method, Uri, header};

use crate::{Error, Result};

/// An origin as a browser writes it: a scheme and a host, with a port unless it is the scheme's own.
pub(super) fn origin(given: &str) -> Result<String> {
    let uri = given.parse::<Uri>().ok().filter(|uri| uri.path_and_query().is_none_or(|path| path == "/"));
    let origin = uri.and_then(|uri| {
        let (scheme, authority) = (uri.scheme_str()?, uri.authority()?.as_str());
        let own_port = [("http", ":80"), ("https", ":443")].into_iter().find(|&(known, _)| known == scheme);
        let authority = own_port.and_then(|(_, port)| authority.strip_suffix(port)).unwrap_or(authority);
        (!authority.contains(['*', '@'])).then(|| format!("{scheme}://{authority}").to_ascii_lowercase())
    });
    let problem = format!("must name one site, like http://localhost:3000, not {given:?}");
    origin.ok_or(Error::Parameter { name: "an allowed origin", problem })
}

/// Whether a browser is asking if it may send a request. It sends no key with that question.
pub(super) fn is_preflight(request: &Parts) -> bool {
    request.method == Method::OPTIONS && request.headers.contains_key(header::ORIGIN)
}

/// The headers of the response to a request whose origin is allowed.
pub(super) fn permission(request: &Parts) -> HeaderMap {
    let mut headers = HeaderMap::new();
    let mut repeat = |asked, granted| headers.extend(request.headers.get(asked).map(|value| (granted, value.clone())));
    repeat(header::ORIGIN, header::ACCESS_CONTROL_ALLOW_ORIGIN);
    repeat(header::ACCESS_CONTROL_REQUEST_HEADERS, header::ACCESS_CONTROL_ALLOW_HEADERS);
    let fixed = [
        (header::VARY, "origin"),
        (header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST"),
        (header::ACCESS_CONTROL_EXPOSE_HEADERS, "retry-after"),
        (header::ACCESS_CONTROL_MAX_AGE, "600"),
    ];
    headers.extend(fixed.map(|(name, value)| (name, HeaderValue::from_static(value))));
    headers
}
