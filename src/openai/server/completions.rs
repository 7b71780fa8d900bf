//! The way of a completion request: it is parsed, queued for the engine, and answered whole or as a stream.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use tokio::sync::{mpsc, oneshot};

use super::budget::Account;
use super::call::{CompletionRequest, Endpoint};
use super::error::{ApiError, Result};
use super::reply::{ChoicesReply, Reply};
use super::responses::ResponseReply;
use super::routes::App;
use super::tenant::Tenant;
use super::worker::{Submission, Update};

/// A smaller body takes little time and memory to parse, whatever it holds.
const LARGE_BODY: usize = 64 << 10;

/// Who sent a request.
#[derive(Clone)]
pub(super) struct Caller {
    pub tenant: Arc<Tenant>,
    pub account: Account,
}

impl Caller {
    /// Reads a body on another thread.
    pub async fn parse<T: Send + 'static>(
        &self,
        body: Bytes,
        read: impl FnOnce(&[u8], &Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = if body.len() > LARGE_BODY { Some(self.tenant.turn_for_large_parse().await) } else { None };
        let caller = self.clone();
        let parse = move || {
            let _turn = turn;
            caller.account.parsing(|| read(&body, &caller))
        };
        self.tenant.off_thread(parse).await
    }
}

/// A request that the engine has accepted. Dropping it cancels what is left.
struct InFlight {
    caller: Caller,
    updates: mpsc::UnboundedReceiver<Result<Update>>,
    reply: Box<dyn Reply>,
}

pub(super) async fn complete(app: App, caller: Caller, endpoint: Endpoint, body: Bytes) -> Result<Response> {
    let account = caller.account.clone();
    let answer = async {
        let (mut in_flight, streams) = submit(&app, caller, endpoint, body).await?;
        if streams {
            return Ok(stream_response(app, in_flight));
        }
        while !in_flight.reply.is_complete() {
            let update = in_flight.updates.recv().await;
            in_flight = in_flight.push(update).await?;
        }
        in_flight.reply.take().map(whole_response)
    };
    account.serving(answer).await?
}

/// Returns the request, and whether its reply is a stream.
async fn submit(app: &App, caller: Caller, endpoint: Endpoint, body: Bytes) -> Result<(InFlight, bool)> {
    let arrived = Instant::now();
    // The first place is taken before any work, so that a full server refuses at once.
    let mut places = caller.tenant.join_queue()?;
    let shared = Arc::clone(&app.shared);
    let parsed = caller.parse(body, move |body, caller| CompletionRequest::parse(endpoint, body, &shared, caller));
    let request = Arc::new(parsed.await.map_err(|error| endpoint.in_its_words(error))?);
    if request.constraint_bytes > 0 {
        let (shared, request) = (Arc::clone(&app.shared), Arc::clone(&request));
        caller.tenant.on_compiler_thread(&app.shared.compilers, move || request.compile(&shared.tokenizer)).await?;
    }
    let (shared, asked) = (Arc::clone(&app.shared), Arc::clone(&request));
    let reply: Box<dyn Reply> = match endpoint {
        Endpoint::Chat | Endpoint::Completions => Box::new(ChoicesReply::new(shared, asked, &caller.account)?),
        Endpoint::Responses => Box::new(ResponseReply::new(shared, asked, &caller.account)?),
    };
    places.grow_to(request.choices())?;

    let (streams, Caller { tenant, account }) = (request.stream, caller.clone());
    let ((sender, updates), (acceptance, accepted)) = (mpsc::unbounded_channel(), oneshot::channel());
    // If the engine is gone, so is `acceptance`, and `accepted` tells.
    _ = app.engine.send((Submission { request, tenant, account, places, arrived, updates: sender }, acceptance));
    accepted.await.map_err(|_| engine_stopped())??;
    Ok((InFlight { caller, updates, reply }, streams))
}

fn engine_stopped() -> ApiError {
    ApiError::internal("the engine has stopped")
}

impl InFlight {
    async fn push(self, update: Option<Result<Update>>) -> Result<Self> {
        let (Self { caller, updates, mut reply }, update) = (self, update.ok_or_else(engine_stopped)??);
        if reply.is_large(&update) {
            reply = caller.tenant.off_thread(move || reply.push(update).map(|()| reply)).await?;
        } else {
            reply.push(update)?;
        }
        Ok(Self { caller, updates, reply })
    }

    /// A stream's next events, and itself unless they are the last.
    async fn next_events(mut self) -> Result<(VecDeque<Bytes>, Option<Self>)> {
        // Only a client that has taken all there is has stopped keeping the server waiting.
        let update = match self.updates.try_recv() {
            Ok(update) => Some(update),
            Err(_) => self.caller.account.serving(self.updates.recv()).await?,
        };
        self = self.push(update).await?;
        Ok((self.reply.take()?, (!self.reply.is_complete()).then_some(self)))
    }
}

pub(super) fn whole_response(json: VecDeque<Bytes>) -> Response {
    let length = json.iter().map(Bytes::len).sum::<usize>().to_string();
    let body = Body::from_stream(stream::iter(json).map(Ok::<_, Infallible>));
    ([(header::CONTENT_TYPE, "application/json"), (header::CONTENT_LENGTH, &length)], body).into_response()
}

fn stream_response(app: App, in_flight: InFlight) -> Response {
    let events = stream::unfold((Some(in_flight), app.shared), async |(in_flight, shared)| {
        let number = in_flight.as_ref()?.reply.next_event_number();
        let (events, rest) = in_flight?.next_events().await.unwrap_or_else(|error| {
            shared.log.refusal(&error);
            ([error.event(number).into()].into(), None)
        });
        Some((stream::iter(events), (rest, shared)))
    });
    let headers = [("content-type", "text/event-stream"), ("cache-control", "no-cache"), ("x-accel-buffering", "no")];
    (headers, Body::from_stream(events.flatten().map(Ok::<_, Infallible>))).into_response()
}
