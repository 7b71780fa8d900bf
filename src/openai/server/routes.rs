//! The endpoints.

use std::convert::Infallible;
use std::sync::{Arc, mpsc as std_mpsc};
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes};
use axum::extract::rejection::PathRejection;
use axum::extract::{DefaultBodyLimit, Path, Request, State};
use axum::http::{StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use super::Served;
use super::answer::{Answer, write_event};
use super::call::{Call, Endpoint};
use super::error::ApiError;
use super::metrics::Metrics;
use super::worker::{Order, Update};
use crate::engine::Event;

/// A stream whose client takes nothing for this long is ended.
const STALL_TIME: Duration = Duration::from_secs(60);
/// Writes that a stream may have waiting for its connection.
const STREAM_BUFFER: usize = 8;

type Result<T> = std::result::Result<T, ApiError>;

#[derive(Clone)]
struct App {
    served: Arc<Served>,
    orders: std_mpsc::Sender<Order>,
}

pub(super) fn router(served: Arc<Served>, orders: std_mpsc::Sender<Order>) -> Router {
    let app = App { served, orders };
    let refuse = |status, code, problem| {
        move |uri: Uri| async move { ApiError::new(status, code, format!("{} {problem}", uri.path())) }
    };
    Router::new()
        .route("/v1/chat/completions", post(|State(app), body| complete(app, Endpoint::Chat, body)))
        .route("/v1/completions", post(|State(app), body| complete(app, Endpoint::Completions, body)))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/health", get(async || Json(json!({"status": "ok"}))))
        .route("/metrics", get(metrics))
        .fallback(refuse(StatusCode::NOT_FOUND, "unknown_url", "is not an endpoint; the base URL ends in /v1"))
        .method_not_allowed_fallback(refuse(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", "takes another method"))
        // The guard has the limit.
        .layer(DefaultBodyLimit::disable())
        .layer(middleware::from_fn_with_state(app.clone(), guarded))
        .with_state(app)
}

async fn guarded(State(app): State<App>, request: Request, next: Next) -> Response {
    let response = match app.served.guard.admit(request).await {
        Ok(request) => next.run(request).await,
        Err(error) => error.into_response(),
    };
    *Metrics::lock(&app.served.metrics).responses.entry(response.status().as_u16()).or_default() += 1;
    response
}

async fn metrics(State(app): State<App>) -> impl IntoResponse {
    let text = Metrics::lock(&app.served.metrics).to_string();
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}

async fn models(State(app): State<App>) -> Json<Value> {
    Json(json!({"object": "list", "data": [description(&app.served)]}))
}

async fn model(State(app): State<App>, name: std::result::Result<Path<String>, PathRejection>) -> Result<Json<Value>> {
    let own = app.served.checkpoint.name();
    let missing = || ApiError::new(StatusCode::NOT_FOUND, "model_not_found", format!("the only model is {own}"));
    name.ok().filter(|name| name.0 == own).map(|_| Json(description(&app.served))).ok_or_else(missing)
}

fn description(served: &Served) -> Value {
    json!({
        "id": served.checkpoint.name(),
        "object": "model",
        "created": served.started,
        "owned_by": "samebits",
        "max_model_len": served.checkpoint.config().context,
        "system_fingerprint": served.fingerprint,
    })
}

/// An order that the engine has accepted. Dropping it cancels what is left, and gives its places in the queue back.
struct Ticket {
    updates: mpsc::UnboundedReceiver<Update>,
    _places: OwnedSemaphorePermit,
}

impl Ticket {
    async fn next(&mut self) -> Result<Update> {
        self.updates.recv().await.ok_or_else(|| ApiError::internal("the engine has stopped"))
    }
}

async fn complete(App { served, orders }: App, endpoint: Endpoint, body: Bytes) -> Result<Response> {
    let arrived = Instant::now();
    // The first place is taken before any work, so that a full server refuses at once.
    let mut places = take_places(&served, 1)?;
    let shared = Arc::clone(&served);
    let call = off_thread(move || Call::parse(endpoint, &body, &shared)).await?;
    places.merge(take_places(&served, call.choices() - 1)?);

    let (sender, updates) = mpsc::unbounded_channel();
    let mut ticket = Ticket { updates, _places: places };
    // If the engine is gone, so is the order's sender, and the ticket tells.
    _ = orders.send(Order { requests: call.requests(served.options.speculation), updates: sender, arrived });
    if let Some(Event::Failed(error)) = ticket.next().await?.1.pop() {
        return Err(ApiError::from(error).about(endpoint.prompt_name()));
    }

    let streams = call.stream;
    let mut answer = Answer::new(served, call)?;
    if streams {
        return Ok(stream(answer, ticket));
    }
    while !answer.is_complete() {
        let (index, events) = ticket.next().await?;
        events.into_iter().try_for_each(|event| answer.push(index, event))?;
    }
    Ok(([(header::CONTENT_TYPE, "application/json")], off_thread(|| answer.into_json()).await?).into_response())
}

fn take_places(served: &Served, count: usize) -> Result<OwnedSemaphorePermit> {
    Arc::clone(&served.queue).try_acquire_many_owned(count as u32).map_err(|_| {
        let message = format!("the queue of {} choices is full; try again", served.options.max_queue);
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "queue_full", message)
    })
}

/// Runs work that grows with a request's size, which would hold up every stream if the HTTP thread did it.
async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|_| ApiError::internal("the request could not be processed"))?
}

fn stream(mut answer: Answer, mut ticket: Ticket) -> Response {
    let (sender, mut receiver) = mpsc::channel::<Vec<u8>>(STREAM_BUFFER);
    // A task of its own, because the body isn't polled while the client doesn't read.
    tokio::spawn(async move {
        let Ok(last_word) = sender.reserve().await else { return };
        let mut out = Vec::new();
        let result = tokio::select! {
            result = relay(&mut answer, &mut ticket, &sender, &mut out) => result,
            () = sender.closed() => return,
        };
        if let Err(error) = result {
            write_event(&mut out, |out| out.extend(error.body().to_string().into_bytes()));
        }
        drop(ticket);
        last_word.send(out);
    });
    let body = futures_util::stream::poll_fn(move |context| {
        receiver.poll_recv(context).map(|out| out.map(Ok::<_, Infallible>))
    });
    let headers = [("content-type", "text/event-stream"), ("cache-control", "no-cache"), ("x-accel-buffering", "no")];
    (headers, Body::from_stream(body)).into_response()
}

/// Sends a stream on, except for its last write, which it leaves in `out`.
async fn relay(
    answer: &mut Answer,
    ticket: &mut Ticket,
    sender: &mpsc::Sender<Vec<u8>>,
    out: &mut Vec<u8>,
) -> Result<()> {
    loop {
        let (index, events) = ticket.next().await?;
        answer.stream(index, events, out)?;
        if answer.is_complete() {
            return Ok(());
        }
        if !out.is_empty() {
            let stalled = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the stream was not being read");
            sender.send_timeout(std::mem::take(out), STALL_TIME).await.map_err(stalled)?;
        }
    }
}
