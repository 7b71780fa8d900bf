//! Audits and sweeps of a server that speaks the OpenAI protocol.

mod audit;
mod plan;
mod sweep;

use std::ops::ControlFlow;
use std::pin::pin;
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use serde_json::{Map, Value, json};

pub use self::audit::RemoteAudit;
pub use self::sweep::RemoteSweep;
use super::setup::fields_of;
use super::{DEFAULT_TOKENS, Progress, Setup, check_count};
use crate::checkpoint::DEFAULT_MODEL;
use crate::openai::{Client, Reply};
use crate::ops::MAX_VOCABULARY;
use crate::receipt::{Parameters, Settings};
use crate::text::Prompt;
use crate::{Error, Result};

const MAX_IN_FLIGHT: usize = 4096;
/// A server is given up on when it has failed this many times in a row, retries and all.
const MOST_FAILURES: usize = 5;
/// How often a job that waits for a server asks whether to go on.
const POLL: Duration = Duration::from_millis(100);
/// The likeliest tokens to ask for at each step. The protocol allows this many on both endpoints.
const TOP_LOGPROBS: usize = 5;

type Body = Map<String, Value>;

/// A request to a server.
pub struct Remote {
    /// The server.
    pub client: Client,
    /// The model's name. With none, it is the one that the server lists.
    pub model: Option<String>,
    /// A chat goes to `/chat/completions`, and anything else to `/completions`.
    pub prompt: Prompt,
    /// What is unset isn't sent, and so is the server's choice. But `max_tokens` is then 100, and the temperature and
    /// the seed are 0.
    pub settings: Settings,
    /// The most requests in flight, up to 4,096.
    pub max_in_flight: usize,
}

impl Remote {
    /// The default of [`max_in_flight`](Self::max_in_flight).
    pub const IN_FLIGHT: usize = 64;

    /// The settings, checked, with neutral values for those that are left to the server.
    fn parameters(&self) -> Result<Parameters> {
        check_count("max_batch", self.max_in_flight, MAX_IN_FLIGHT)?;
        let defaults = Settings { temperature: Some(0.0), seed: Some(0), ..Settings::default() };
        let parameters = self.settings.clone().or(defaults).or_neutral(DEFAULT_TOKENS, MAX_VOCABULARY)?;
        check_count("max_tokens", parameters.max_tokens, u32::MAX as usize).map(|()| parameters)
    }

    /// The request, without its prompt. It asks for `top` log-probabilities at each step.
    async fn form(&self, parameters: &Parameters, top: usize) -> Result<Body> {
        let mut form = fields_of(parameters);
        let settings = &self.settings;
        let stated = [
            ("top_k", settings.top_k.is_some()),
            ("top_p", settings.top_p.is_some()),
            ("min_p", settings.min_p.is_some()),
            ("repetition_penalty", settings.repetition_penalty.is_some()),
            ("frequency_penalty", settings.frequency_penalty.is_some()),
            ("presence_penalty", settings.presence_penalty.is_some()),
            ("logit_bias", settings.logit_bias.is_some()),
            ("ignore_eos", settings.ignore_eos.is_some()),
            ("stop", settings.stop.is_some()),
            ("sample", false),
        ];
        form.retain(|name, _| !stated.contains(&(name, false)));
        let mut set = |name: &str, value: Value| form.insert(name.into(), value);
        set("model", self.model().await?.into());
        set("seed", parameters.seed.into());
        set("stream", true.into());
        set("stream_options", json!({"include_usage": true}));
        if let Prompt::Chat(chat) = &self.prompt {
            set("logprobs", true.into());
            set("top_logprobs", top.into());
            if !chat.arguments.is_empty() {
                set("chat_template_kwargs", chat.arguments.clone().into());
            }
        } else {
            set("logprobs", top.into());
        }
        Ok(form)
    }

    async fn model(&self) -> Result<String> {
        if let Some(model) = &self.model {
            return Ok(model.clone());
        }
        let mut listed = self.client.models().await.map_err(|fault| self.error(&fault.message))?;
        if listed.is_empty() || listed.iter().any(|name| name == DEFAULT_MODEL) {
            return Ok(DEFAULT_MODEL.into());
        }
        match listed.len() {
            1 => Ok(listed.remove(0)),
            count => Err(self.error(&format!("it has {count} models, such as {}; name one with --model", listed[0]))),
        }
    }

    async fn complete(&self, form: &Body, prompt: &Prompt) -> Result<Reply, crate::openai::Fault> {
        let (name, value) = match prompt {
            Prompt::Chat(chat) => ("messages", json!(chat.messages)),
            Prompt::Text(text) => ("prompt", json!(text)),
            Prompt::TokenIds(ids) => ("prompt", json!(ids)),
        };
        let tokens = form.get(limit_name(form)).and_then(Value::as_u64).unwrap_or(0);
        self.client.complete(&changed(form, [(name, value)]), tokens as usize).await
    }

    /// Sends the first request, and takes out of `form` what the server objects to and the job can do without.
    async fn negotiate(&self, form: &mut Body, optional: &[&str]) -> Result<Reply> {
        loop {
            match self.complete(form, &self.prompt).await {
                Err(fault) if fault.is_objection() && concede(form, optional, &fault.message.to_lowercase()) => {}
                reply => return reply.map_err(|fault| self.error(&fault.message)),
            }
        }
    }

    fn error(&self, problem: &str) -> Error {
        Error::Request(format!("{}: {problem}", self.client.url()))
    }

    fn setup(&self, form: &Body) -> Setup {
        Setup { url: Some(self.client.url()), ..Setup::named(form["model"].as_str().unwrap_or_default()) }
    }
}

/// Gives up one thing in answer to an objection. False if nothing is left to give.
fn concede(form: &mut Body, optional: &[&str], objection: &str) -> bool {
    let mut named = ["stream_options", "stream"].iter().chain(optional).filter(|name| objection.contains(**name));
    if named.any(|name| form.shift_remove(*name).is_some()) {
        return true;
    }
    if objection.contains("max_completion_tokens")
        && let Some(limit) = form.shift_remove("max_tokens")
    {
        form.insert("max_completion_tokens".into(), limit);
        return true;
    }
    // Log-probabilities are refused in too many wordings to know, so they go whatever the objection is.
    if let Some(top) = form.get_mut(top_name(form)).filter(|top| top.as_u64() > Some(TOP_LOGPROBS as u64)) {
        *top = TOP_LOGPROBS.into();
        return true;
    }
    form.shift_remove(top_name(form)).is_some()
}

fn top_name(form: &Body) -> &'static str {
    if form.contains_key("top_logprobs") { "top_logprobs" } else { "logprobs" }
}

fn limit_name(form: &Body) -> &'static str {
    if form.contains_key("max_tokens") { "max_tokens" } else { "max_completion_tokens" }
}

fn changed<const N: usize>(form: &Body, changes: [(&str, Value); N]) -> Body {
    form.clone().into_iter().chain(changes.map(|(name, value)| (name.into(), value))).collect()
}

/// Runs a job on a runtime of its own.
fn block_on<T>(job: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| Error::Request(format!("can't start the client: {error}")))?;
    let result = runtime.block_on(job);
    // A name lookup can't be cancelled, and isn't worth waiting for.
    runtime.shutdown_background();
    result
}

/// Tells the caller of progress while a server is awaited, and learns when to stop.
struct Watch<'a> {
    callback: &'a mut dyn FnMut(Progress) -> ControlFlow<()>,
    progress: Progress,
    stopped: bool,
}

impl<'a> Watch<'a> {
    fn new(callback: &'a mut dyn FnMut(Progress) -> ControlFlow<()>, total: usize) -> Self {
        Self { callback, progress: Progress { done: 0, total }, stopped: false }
    }

    /// The items that arrive until the end or an interruption. Those that `is_run` count as progress.
    async fn gather<T>(&mut self, items: impl Stream<Item = T>, is_run: impl Fn(&T) -> bool) -> Vec<T> {
        let (mut items, mut gathered) = (pin!(items), Vec::new());
        while !self.stopped {
            match tokio::time::timeout(POLL, items.next()).await {
                Ok(None) => break,
                Ok(Some(item)) => {
                    self.progress.done += usize::from(is_run(&item));
                    gathered.push(item);
                }
                Err(_) => {}
            }
            self.stopped = (self.callback)(self.progress).is_break();
        }
        gathered
    }

    /// The result of `job`, unless there is an interruption.
    async fn wait<T>(&mut self, job: impl Future<Output = T>) -> Option<T> {
        self.gather(stream::once(job), |_| false).await.pop()
    }
}

fn interrupted_early() -> Error {
    Error::Request("interrupted before the server's first answer".into())
}
