//! The endpoints.

use std::sync::{Arc, mpsc};

use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{DefaultBodyLimit, Path, Request, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use serde_json::{Value, json};

use super::budget::Account;
use super::call::Endpoint;
use super::completions::{Caller, complete};
use super::error::{ApiError, Result};
use super::responses::NEEDS_STATE;
use super::worker::{Acceptance, Submission};
use super::{Shared, cors, tokens, upload};

/// OpenAI's endpoints for what it stores.
const STORED: [&str; 10] = [
    "assistants",
    "batches",
    "chat/completions/",
    "containers",
    "conversations",
    "files",
    "responses/",
    "threads",
    "uploads",
    "vector_stores",
];

#[derive(Clone)]
pub(super) struct App {
    pub shared: Arc<Shared>,
    /// The engine's thread ends when the last of these is dropped.
    pub engine: mpsc::Sender<(Submission, Acceptance)>,
}

/// Each request must have its connection's [`Account`] as an extension.
pub(super) fn router(app: App) -> Router {
    let completions = |endpoint| post(move |State(app), Extension(caller), body| complete(app, caller, endpoint, body));
    let tokens = |handler: tokens::Handler| {
        post(move |State(app): State<App>, Extension(caller), body| tokens::answer(app.shared, caller, handler, body))
    };
    let wrong_method = async |uri: Uri| {
        ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", format!("{} takes another method", uri.path()))
    };
    Router::new()
        .route("/v1/chat/completions", completions(Endpoint::Chat))
        .route("/v1/completions", completions(Endpoint::Completions))
        .route("/v1/responses", completions(Endpoint::Responses))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/tokenize", tokens(tokens::tokenize))
        .route("/detokenize", tokens(tokens::detokenize))
        .route("/tokenizer_info", get(tokenizer_info))
        .route("/health", get(async || Json(json!({"status": "ok"}))))
        .route("/metrics", get(metrics))
        .fallback(unknown_url)
        .method_not_allowed_fallback(wrong_method)
        // `upload` has the limit.
        .layer(DefaultBodyLimit::disable())
        .layer(middleware::from_fn_with_state(app.clone(), guarded))
        .with_state(app)
}

/// Admits a request and receives its body. Then it counts the response, and logs a refusal.
async fn guarded(
    State(app): State<App>,
    Extension(account): Extension<Account>,
    request: Request,
    next: Next,
) -> Response {
    let (shared, (mut parts, body)) = (app.shared, request.into_parts());
    let admitted = shared.guard.admit(&parts);
    // What belongs to no tenant, such as a wrong key, is counted for them all.
    let mut tenants = &shared.tenants[..];
    if let Ok(Some(index)) = admitted {
        tenants = &tenants[index..=index];
        account.begin_request(index);
        parts.extensions.insert(Caller { tenant: Arc::clone(&tenants[0]), account: account.clone() });
    }
    let body = if matches!(admitted, Ok(Some(_))) && parts.method == Method::POST {
        upload::receive(body, &account, &shared.options).await.map(Body::from)
    } else {
        upload::discard(body);
        admitted.map(|_| Body::empty())
    };
    let permission = shared.guard.allows_origin(&parts).then(|| cors::permission(&parts));
    let mut response = match body {
        Ok(_) if cors::is_preflight(&parts) => StatusCode::NO_CONTENT.into_response(),
        Ok(body) => next.run(Request::from_parts(parts, body)).await,
        Err(error) => error.into_response(),
    };
    response.headers_mut().extend(permission.unwrap_or_default());
    tenants.iter().for_each(|tenant| tenant.metrics.count_response(response.status()));
    response.extensions().get().into_iter().for_each(|error| shared.log.refusal(error));
    response
}

async fn unknown_url(uri: Uri) -> ApiError {
    let is_stored =
        |name: &str| STORED.iter().any(|stored| name.starts_with(stored)) && name != "responses/input_tokens";
    let problem = match uri.path().strip_prefix("/v1/") {
        None => "is not an endpoint; the base URL ends in /v1",
        Some(name) if is_stored(name) => NEEDS_STATE,
        Some(_) => {
            "is not supported; this server has /v1/chat/completions, /v1/completions, /v1/responses, /v1/models, \
             /tokenize, /detokenize and /tokenizer_info"
        }
    };
    ApiError::new(StatusCode::NOT_FOUND, "unknown_url", format!("{:.200} {problem}", uri.path()))
}

async fn tokenizer_info(State(app): State<App>) -> Json<Value> {
    let mut info = app.shared.tokenizer.settings();
    info.insert("model_max_length".into(), app.shared.checkpoint.config().context.into());
    Json(info.into())
}

async fn metrics(State(app): State<App>, Extension(caller): Extension<Caller>) -> impl IntoResponse {
    let text = caller.tenant.metrics.to_text(&app.shared.cache_metrics);
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}

async fn models(State(app): State<App>) -> Json<Value> {
    Json(json!({"object": "list", "data": [description(&app.shared)]}))
}

async fn model(State(app): State<App>, name: std::result::Result<Path<String>, PathRejection>) -> Result<Json<Value>> {
    let own = app.shared.checkpoint.name();
    let missing = || ApiError::new(StatusCode::NOT_FOUND, "model_not_found", format!("the only model is {own}"));
    name.ok().filter(|name| name.0 == own).map(|_| Json(description(&app.shared))).ok_or_else(missing)
}

fn description(shared: &Shared) -> Value {
    json!({
        "id": shared.checkpoint.name(),
        "object": "model",
        "created": shared.started,
        "owned_by": "samebits",
        "max_model_len": shared.checkpoint.config().context,
        "system_fingerprint": shared.fingerprint,
        "unapplied_settings": shared.unapplied_settings,
    })
}
