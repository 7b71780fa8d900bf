//! Reading a request's body. A parameter is applied, known to change nothing, or refused by name.

use axum::http::StatusCode;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::Served;
use super::error::ApiError;
use crate::engine::Request;
use crate::receipt::{Job, Parameters, Settings};
use crate::text::{Chat, Framing, Prompt};

const MAX_N: usize = 128;
const MAX_TOP_LOGPROBS: usize = 20;
const MAX_BIASES: usize = 1024;
/// The most JSON values in a conversation, which is kept until it is answered. A value of 2 bytes takes 72 in memory.
const MAX_CHAT_VALUES: usize = 1 << 16;
/// The most that the copies of a conversation in one request's receipts may take.
const MAX_COPIED_BYTES: usize = 64 << 20;
/// The protocol's default for `/completions`.
const COMPLETION_TOKENS: usize = 16;

/// Parameters that can't change an answer.
const INERT: [&str; 10] = [
    "metadata",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
];

type Result<T> = std::result::Result<T, ApiError>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Endpoint {
    Chat,
    Completions,
}

impl Endpoint {
    /// The parameter that holds the prompt.
    pub fn prompt_name(self) -> &'static str {
        if self == Self::Chat { "messages" } else { "prompt" }
    }
}

/// A request that has been checked and tokenized.
pub(super) struct Call {
    pub endpoint: Endpoint,
    /// One for each prompt, with the same parameters.
    pub jobs: Vec<Job>,
    pub n: usize,
    /// How many of the likeliest tokens to list, if log-probabilities are wanted at all.
    pub logprobs: Option<usize>,
    pub echo: bool,
    pub receipt: bool,
    pub stream: bool,
    pub stream_usage: bool,
}

impl Call {
    pub fn parse(endpoint: Endpoint, body: &[u8], served: &Served) -> Result<Self> {
        let mut fields = Fields::parse(body)?;
        // Any name is answered, so that a program needs only a new base URL. The response names the real model.
        fields.take::<String>("model")?;
        let (prompts, logprobs, echo) = match endpoint {
            Endpoint::Chat => (vec![fields.chat()?], fields.chat_logprobs()?, false),
            Endpoint::Completions => {
                (fields.prompts()?, fields.count("logprobs", 0, MAX_TOP_LOGPROBS)?, fields.flag("echo")?)
            }
        };
        let n = fields.count("n", 1, MAX_N)?.unwrap_or(1);
        let (receipt, stream) = (fields.flag("receipt")?, fields.flag("stream")?);
        let stream_usage = fields.take::<StreamOptions>("stream_options")?.and_then(|options| options.include_usage);
        let max_tokens = fields.max_tokens(usize::from(endpoint == Endpoint::Chat || receipt))?;
        let parameters = resolve(fields.settings()?, max_tokens, endpoint, served)?;
        fields.refuse_the_rest()?;

        let (choices, most) = (prompts.len() * n, served.options.max_queue);
        if choices > most {
            let name = if n > 1 { "n" } else { "prompt" };
            return Err(ApiError::invalid(name, format!("makes {choices} choices, and the queue holds {most}")));
        }
        if let [Prompt::Chat(chat)] = &prompts[..] {
            check_size(chat, body.len(), if receipt { n } else { 0 })?;
        }
        let job = |prompt| {
            let name = endpoint.prompt_name();
            let job = Job::new(prompt, parameters.clone(), &served.tokenizer).map_err(ApiError::from);
            job.and_then(|job| check_fit(&job, max_tokens, served).map(|()| job)).map_err(|error| error.about(name))
        };
        let jobs = prompts.into_iter().map(job).collect::<Result<_>>()?;
        Ok(Self { endpoint, jobs, n, logprobs, echo, receipt, stream, stream_usage: stream_usage.unwrap_or(false) })
    }

    pub fn choices(&self) -> usize {
        self.jobs.len() * self.n
    }

    /// The prompt of a choice, and which of its samples the choice is.
    pub fn choice(&self, index: usize) -> (&Job, u64) {
        (&self.jobs[index / self.n], (index % self.n) as u64)
    }

    /// The engine's request for each choice.
    pub fn requests(&self, speculation: bool) -> Vec<Request> {
        let request = |(job, sample): (&Job, u64)| Request {
            sample,
            speculation,
            digests: self.receipt,
            top_logprobs: self.logprobs.unwrap_or(0),
            score_prompt: self.echo && self.logprobs.is_some(),
            ..job.request()
        };
        (0..self.choices()).map(|index| request(self.choice(index))).collect()
    }
}

fn resolve(settings: Settings, max_tokens: Option<usize>, endpoint: Endpoint, served: &Served) -> Result<Parameters> {
    let protocol = (endpoint == Endpoint::Completions).then_some(COMPLETION_TOKENS);
    let fallback = Settings { max_tokens: protocol, ..Settings::default() };
    let parameters =
        settings.or(Settings::recommended(&served.checkpoint)?).or(fallback).resolve(&served.checkpoint)?;
    // Set apart, because here it may be 0, to only score the prompt.
    Ok(Parameters { max_tokens: max_tokens.unwrap_or(parameters.max_tokens), ..parameters })
}

/// The context doesn't bound a conversation, since a template leaves out what it has no use for.
fn check_size(chat: &Chat, body_bytes: usize, receipts: usize) -> Result<()> {
    let values: usize = chat.messages.iter().chain(chat.arguments.values()).map(count_values).sum();
    if values > MAX_CHAT_VALUES {
        let problem = format!("and chat_template_kwargs hold {values} JSON values; the most is {MAX_CHAT_VALUES}");
        return Err(ApiError::invalid("messages", problem));
    }
    if receipts > 1 && receipts * (body_bytes + values * size_of::<Value>()) > MAX_COPIED_BYTES {
        let problem = format!("receipts would repeat more than {} MiB of this conversation", MAX_COPIED_BYTES >> 20);
        return Err(ApiError::invalid("n", problem));
    }
    Ok(())
}

fn count_values(value: &Value) -> usize {
    1 + match value {
        Value::Array(items) => items.iter().map(count_values).sum(),
        Value::Object(map) => map.values().map(count_values).sum(),
        _ => 0,
    }
}

/// As the protocol says, a stated `max_tokens` must fit in the context. A default is cut to it.
fn check_fit(job: &Job, max_tokens: Option<usize>, served: &Served) -> Result<()> {
    let (prompt, output) = (job.prompt_token_ids.len(), max_tokens.unwrap_or(1));
    let context = served.checkpoint.config().context;
    if prompt.saturating_add(output) <= context {
        return Ok(());
    }
    let message = format!(
        "this model's maximum context length is {context} tokens, but the prompt has {prompt} and the output needs {output}"
    );
    let error = ApiError::new(StatusCode::BAD_REQUEST, "context_length_exceeded", message);
    Err(if prompt < context { error.about("max_tokens") } else { error })
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

/// The parameters that haven't been read yet. One that is null was never set.
struct Fields(Map<String, Value>);

impl Fields {
    fn parse(body: &[u8]) -> Result<Self> {
        let json = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let mut fields: Map<String, Value> = serde_json::from_slice(json).map_err(|error| {
            ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", format!("the body is not a JSON object: {error}"))
        })?;
        fields.retain(|_, value| !value.is_null());
        Ok(Self(fields))
    }

    fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.0.remove(name).map(serde_json::from_value).transpose();
        value.map_err(|error| ApiError::invalid(name, format_args!("can't be read: {error}")))
    }

    fn require(&mut self, name: &str) -> Result<Value> {
        self.0
            .remove(name)
            .ok_or_else(|| ApiError::invalid(name, "is required").with_code("missing_required_parameter"))
    }

    fn flag(&mut self, name: &str) -> Result<bool> {
        Ok(self.take(name)?.unwrap_or(false))
    }

    fn count(&mut self, name: &str, least: usize, most: usize) -> Result<Option<usize>> {
        let Some(value) = self.0.remove(name) else { return Ok(None) };
        // JSON has one kind of number, and some languages write 5 as 5.0.
        let count = value.as_f64().filter(|count| count.fract() == 0.0 && (least as f64..=most as f64).contains(count));
        let problem = || ApiError::invalid(name, format!("must be a whole number from {least} to {most}, not {value}"));
        count.map(|count| Some(count as usize)).ok_or_else(problem)
    }

    fn chat(&mut self) -> Result<Prompt> {
        let Value::Array(messages) = self.require("messages")? else {
            return Err(ApiError::invalid("messages", "must be a list"));
        };
        let messages = messages.into_iter().enumerate().map(message).collect::<Result<_>>()?;
        let arguments = self.take("chat_template_kwargs")?.unwrap_or_default();
        Ok(Framing { arguments, ..Framing::default() }.messages(messages))
    }

    fn chat_logprobs(&mut self) -> Result<Option<usize>> {
        match (self.flag("logprobs")?, self.count("top_logprobs", 0, MAX_TOP_LOGPROBS)?.unwrap_or(0)) {
            (false, 1..) => Err(ApiError::invalid("top_logprobs", "needs logprobs to be true")),
            (wanted, top) => Ok(wanted.then_some(top)),
        }
    }

    fn prompts(&mut self) -> Result<Vec<Prompt>> {
        let prompt = |value| match value {
            Value::String(text) => Some(Prompt::Text(text)),
            ids => serde_json::from_value(ids).ok().map(Prompt::TokenIds),
        };
        let prompts = match self.require("prompt")? {
            Value::Array(list) if list.first().is_some_and(|first| !first.is_number()) => list,
            one => vec![one],
        };
        let prompts: Option<_> = prompts.into_iter().map(prompt).collect();
        prompts.ok_or_else(|| ApiError::invalid("prompt", "must be text, a list of token ids, or a list of either"))
    }

    fn max_tokens(&mut self, least: usize) -> Result<Option<usize>> {
        let mut limit = |name| self.count(name, least, u32::MAX as usize);
        match (limit("max_tokens")?, limit("max_completion_tokens")?) {
            (Some(old), Some(new)) if old != new => {
                Err(ApiError::invalid("max_tokens", "contradicts max_completion_tokens"))
            }
            (old, new) => Ok(new.or(old)),
        }
    }

    fn settings(&mut self) -> Result<Settings> {
        // vLLM's clients turn top-k off with -1.
        self.0.entry("top_k").and_modify(|top_k| *top_k = if *top_k == -1 { 0.into() } else { top_k.take() });
        // The protocol's seed is signed. A negative one stands for its two's complement.
        if let Some(seed) = self.0.get("seed").and_then(Value::as_i64) {
            self.0["seed"] = seed.cast_unsigned().into();
        }
        if self.0.get("logit_bias").and_then(Value::as_object).is_some_and(|biases| biases.len() > MAX_BIASES) {
            return Err(ApiError::invalid("logit_bias", format!("may name at most {MAX_BIASES} tokens")));
        }
        let mut settings =
            Settings { top_k: self.count("top_k", 0, u32::MAX as usize)?.map(|k| k as u32), ..Settings::default() };
        let names = [
            "temperature",
            "top_p",
            "min_p",
            "repetition_penalty",
            "frequency_penalty",
            "presence_penalty",
            "logit_bias",
            "seed",
            "ignore_eos",
            "stop",
        ];
        // One at a time, so that an error has a name.
        for (name, value) in names.into_iter().filter_map(|name| self.0.remove_entry(name)) {
            let one = Settings::deserialize(Map::from_iter([(name.clone(), value)]));
            settings =
                settings.or(one.map_err(|error| ApiError::invalid(&name, format_args!("can't be read: {error}")))?);
        }
        Ok(settings)
    }

    fn refuse_the_rest(self) -> Result<()> {
        let is_harmless = |name: &str, value: &Value| match name {
            "tools" | "functions" => *value == json!([]),
            "tool_choice" | "function_call" => value == "none" || value == "auto",
            "response_format" => *value == json!({"type": "text"}),
            "modalities" => *value == json!(["text"]),
            "best_of" => value == 1,
            "suffix" => value == "",
            _ => INERT.contains(&name),
        };
        self.0.iter().find(|(name, value)| !is_harmless(name, value)).map_or(Ok(()), |(name, _)| Err(unsupported(name)))
    }
}

fn unsupported(name: &str) -> ApiError {
    ApiError::invalid(name, "is not supported").with_code("unsupported_parameter")
}

/// A message as chat templates know it.
fn message((index, message): (usize, Value)) -> Result<Value> {
    let Value::Object(mut message) = message else {
        return Err(ApiError::invalid(&format!("messages[{index}]"), "must be an object"));
    };
    // An answer that is sent back as history has every unused field, and templates test whether a field is there.
    message.retain(|name, value| name == "content" || !(value.is_null() || *value == json!([])));
    if let Some(name) = ["tool_calls", "function_call", "audio"].into_iter().find(|&name| message.contains_key(name)) {
        return Err(unsupported(&format!("messages[{index}].{name}")));
    }
    match message.get("role").and_then(Value::as_str) {
        Some("system" | "user" | "assistant") => {}
        Some("developer") => message["role"] = "system".into(),
        _ => {
            let name = format!("messages[{index}].role");
            return Err(ApiError::invalid(&name, "must be system, developer, user or assistant"));
        }
    }
    Ok(message.into())
}
