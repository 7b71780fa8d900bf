//! Refusals and failures, in OpenAI's error format.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::Error;
use crate::request::{Cause, Refusal};

/// A message may quote the request, which can be megabytes long.
const MAX_MESSAGE_BYTES: usize = 500;
/// The longest parameter name that is logged.
const MAX_LOGGED_NAME: usize = 40;

pub(super) type Result<T> = std::result::Result<T, ApiError>;

#[derive(Clone, Debug)]
pub(super) struct ApiError {
    status: StatusCode,
    code: &'static str,
    param: Option<String>,
    message: String,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, param: None, message: shortened(message.into()) }
    }

    /// A 400 whose message is `param`, then `problem`.
    pub fn invalid(param: &str, problem: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_value", format!("{param} {problem}")).about(param)
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", message)
    }

    /// Names the parameter at fault, unless one is named already.
    pub fn about(self, param: &str) -> Self {
        Self { param: self.param.or_else(|| Some(shortened(param.into()))), ..self }
    }

    /// The same, if its parameter has another name in the request. A place inside the parameter may not carry over.
    pub fn renamed(self, (ours, theirs): (&str, &str)) -> Self {
        if self.param.as_ref().and_then(|param| param.split(['[', '.']).next()) != Some(ours) {
            return self;
        }
        let problem = self.param.as_ref().and_then(|param| self.message.strip_prefix(param));
        let message = problem.map_or_else(|| self.message.clone(), |problem| format!("{theirs}{problem}"));
        Self { param: Some(theirs.into()), message, ..self }
    }

    /// A 408.
    pub fn timeout(message: &str) -> Self {
        Self::new(StatusCode::REQUEST_TIMEOUT, "timeout", message)
    }

    pub fn status(&self) -> StatusCode {
        self.status
    }

    /// The status, the code and the parameter, for the log. The message may quote a prompt, and so may the name of an
    /// unknown parameter, which is left out unless it looks like a name.
    pub fn summary(&self) -> String {
        let in_a_name = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "_.[]".contains(c);
        let name = self.param.as_ref().filter(|name| name.len() <= MAX_LOGGED_NAME && name.chars().all(in_a_name));
        let name = name.map(|name| format!(" ({name})")).unwrap_or_default();
        format!("{} {}{name}", self.status().as_u16(), self.code)
    }

    pub fn body(&self) -> Value {
        let kind = if self.status.is_server_error() { "server_error" } else { "invalid_request_error" };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }

    /// The last event of a stream that fails. A response's events are numbered, and have a type.
    pub fn event(&self, number: Option<usize>) -> String {
        let Some(number) = number else { return format!("data: {}\n\n", self.body()) };
        // The official client raises an exception only for an event that has an `error`.
        let event = json!({
            "type": "error", "sequence_number": number, "code": self.code, "message": self.message, "param": self.param,
            "error": self.body()["error"],
        });
        format!("event: error\ndata: {event}\n\n")
    }
}

fn shortened(mut text: String) -> String {
    text.truncate(text.floor_char_boundary(MAX_MESSAGE_BYTES));
    text
}

impl From<Refusal> for ApiError {
    fn from(Refusal { cause, parameter, message }: Refusal) -> Self {
        let code = match cause {
            Cause::Json => "invalid_json",
            Cause::Missing => "missing_required_parameter",
            Cause::Value => "invalid_value",
            Cause::Unsupported => "unsupported_parameter",
        };
        Self { param: parameter.map(shortened), ..Self::new(StatusCode::BAD_REQUEST, code, message) }
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match error {
            Error::Parameter { name, problem } => Self::invalid(name, problem),
            // A client retries a 500, but these would come out the same every time.
            Error::Request(_) | Error::Logits => Self::new(StatusCode::BAD_REQUEST, "invalid_value", error.to_string()),
            _ => Self::internal(error.to_string()),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        let advice = match self.status {
            StatusCode::SERVICE_UNAVAILABLE => Some((header::RETRY_AFTER, HeaderValue::from_static("1"))),
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            _ => None,
        };
        response.headers_mut().extend(advice);
        // For the log.
        response.extensions_mut().insert(self);
        response
    }
}
