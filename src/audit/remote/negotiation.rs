//! Finding the fullest request that a server takes.
//!
//! Refusals come in too many wordings to act on, and some quote the whole request. So if the full request fails, the
//! bare one is sent, and each feature is then added back by itself. Only a feature that fails on its own is left out.

use serde_json::{Value, json};

use super::request::{Body, Remote, with};
use crate::Result;
use crate::audit::setup::{NotApplied, Setup};
use crate::openai::{Reply, RequestError};
use crate::text::Prompt;

/// The likeliest tokens that the protocol allows at each step on both endpoints.
pub(super) const USUAL_TOP_LOGPROBS: usize = 5;

/// A part of a request that servers take in different forms, or not at all.
pub(super) struct Feature {
    pub name: &'static str,
    /// The fields of each form, best first.
    forms: Vec<Body>,
    /// Whether it is an error that the server takes none of them.
    is_required: bool,
}

impl Feature {
    /// One field, with each of `values` as a form.
    pub fn field(name: &'static str, values: impl IntoIterator<Item = Value>) -> Self {
        let forms = values.into_iter().map(|value| Body::from_iter([(name.into(), value)]));
        Self { name, forms: forms.collect(), is_required: false }
    }

    /// Log-probabilities, with as many of the likeliest tokens as the server gives of `counts`.
    fn logprobs(prompt: &Prompt, counts: &[usize]) -> Self {
        if !matches!(prompt, Prompt::Chat(_)) {
            return Self::field("logprobs", counts.iter().chain(&[1]).map(|&count| count.into()));
        }
        let mut feature = Self::field("logprobs", [true.into()]);
        let with_top = counts.iter().map(|&count| with(&feature.forms[0], [("top_logprobs", count.into())]));
        feature.forms = with_top.chain(feature.forms.clone()).collect();
        feature
    }

    fn stream() -> Self {
        let mut feature = Self::field("stream", [true.into()]);
        feature.forms.insert(0, with(&feature.forms[0], [("stream_options", json!({"include_usage": true}))]));
        feature
    }

    /// No top-k. Some servers take only 0 for that, and some only -1.
    pub fn top_k_off() -> Self {
        Self::field("top_k", [0.into(), (-1).into()])
    }
}

/// A request that the server has answered.
pub(super) struct Accepted {
    pub body: Body,
    pub reply: Reply,
    /// The server, the model that was asked for, and the features that were left out.
    pub setup: Setup,
}

impl Remote {
    /// The first run of the user's request.
    pub(super) async fn first_run(&self) -> Result<Accepted> {
        let mut body = self.body().await?;
        let mut optional = Vec::new();
        // Only at temperature 0 can it do without a seed.
        if body["temperature"] == 0.0 {
            optional.push(Feature::field("seed", body.shift_remove("seed")));
        }
        negotiate(self, body, optional, &[USUAL_TOP_LOGPROBS]).await
    }

    /// The fullest body that the server takes, with a stream only if it insists.
    pub(crate) async fn unstreamed_body(&self) -> Result<Body> {
        let first = self.first_run().await?;
        Ok(without_stream(self, &first.body, &first.setup, "").await.unwrap_or(first).body)
    }
}

/// Sends the user's prompt with all of `body`, and as much as the server takes of `optional`, of a stream, and of
/// log-probabilities with one of `top_counts` likeliest tokens.
pub(super) async fn negotiate(
    remote: &Remote,
    mut body: Body,
    optional: Vec<Feature>,
    top_counts: &[usize],
) -> Result<Accepted> {
    let mut features = Vec::new();
    if body.get("top_k").is_some_and(|top_k| top_k == 0) {
        body.shift_remove("top_k");
        features.push(Feature { is_required: true, ..Feature::top_k_off() });
    }
    features.extend(optional);
    // The stream is last, since log-probabilities are worth more to a server that won't give both.
    features.extend([Feature::logprobs(&remote.prompt, top_counts), Feature::stream()]);

    let full = with(&body, features.iter().flat_map(|feature| feature.forms[0].clone()));
    let accepted = match send(remote, full).await {
        Ok(accepted) => Ok(seek_logprobs(remote, accepted).await),
        Err(error) if error.may_be_due_to_a_parameter() => build_up(remote, body, &features).await,
        Err(error) => Err(error),
    };
    accepted.map_err(|error| remote.error(&error.message))
}

/// The same request, answered whole. `None` if the server will only stream.
pub(super) async fn without_stream(remote: &Remote, body: &Body, setup: &Setup, reason: &str) -> Option<Accepted> {
    let mut body = body.clone();
    body.shift_remove("stream")?;
    body.shift_remove("stream_options");
    let mut accepted = send(remote, body).await.ok().filter(|accepted| accepted.reply.chunks.is_none())?;
    accepted.setup.not_applied.clone_from(&setup.not_applied);
    accepted.setup.not_applied.push(NotApplied { setting: "stream".into(), reason: reason.into() });
    Some(accepted)
}

const STREAM_LOSES_LOGPROBS: &str = "the server gives no log-probabilities with it";

/// Some servers leave log-probabilities out of a stream, and say nothing.
async fn seek_logprobs(remote: &Remote, streamed: Accepted) -> Accepted {
    if !streamed.reply.steps.is_empty() || streamed.reply.chunks.is_none() {
        return streamed;
    }
    let whole = without_stream(remote, &streamed.body, &streamed.setup, STREAM_LOSES_LOGPROBS).await;
    whole.filter(|whole| !whole.reply.steps.is_empty()).unwrap_or(streamed)
}

async fn build_up(remote: &Remote, bare: Body, features: &[Feature]) -> Result<Accepted, RequestError> {
    let mut accepted = match send(remote, bare.clone()).await {
        Err(error) if error.is_refusal() && error.mentions("stream") => {
            send(remote, with(&bare, [("stream", true.into())])).await?
        }
        accepted => accepted?,
    };
    let mut not_applied = Vec::new();
    for feature in features {
        let reason = match add(remote, &accepted.body, feature).await {
            Ok(fuller) if fuller.reply.steps.is_empty() && !accepted.reply.steps.is_empty() => {
                STREAM_LOSES_LOGPROBS.into()
            }
            Ok(fuller) => {
                accepted = fuller;
                continue;
            }
            Err(error) if error.may_be_due_to_a_parameter() && !feature.is_required => error.message,
            Err(error) => return Err(error),
        };
        not_applied.push(NotApplied { setting: feature.name.into(), reason });
    }
    accepted.setup.not_applied = not_applied;
    Ok(accepted)
}

/// `body` with the best form of `feature` that the server takes.
async fn add(remote: &Remote, body: &Body, feature: &Feature) -> Result<Accepted, RequestError> {
    let (last, better) = feature.forms.split_last().expect("a feature has a form");
    for form in better {
        match send(remote, with(body, form.clone())).await {
            Err(error) if error.may_be_due_to_a_parameter() => {}
            result => return result,
        }
    }
    send(remote, with(body, last.clone())).await
}

/// Sends the user's prompt, and once more if the server wants its limit under the newer name.
async fn send(remote: &Remote, mut body: Body) -> Result<Accepted, RequestError> {
    let mut reply = remote.complete(&body, &remote.prompt).await;
    if reply.as_ref().is_err_and(|error| error.is_refusal() && error.mentions("max_completion_tokens"))
        && let Some(limit) = body.shift_remove("max_tokens")
    {
        body.insert("max_completion_tokens".into(), limit);
        reply = remote.complete(&body, &remote.prompt).await;
    }
    let setup = Setup { url: Some(remote.client.url()), ..Setup::named(body["model"].as_str().unwrap_or_default()) };
    Ok(Accepted { body, reply: reply?, setup })
}
