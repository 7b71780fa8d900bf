//! The user's request to a server, and the bodies that carry it.

use serde_json::{Map, Value, json};

use crate::audit::limits::{DEFAULT_TOKENS, MAX_BATCH, check_count};
use crate::audit::setup::{Setup, fields_of};
use crate::checkpoint::DEFAULT_MODEL;
use crate::openai::{Client, Reply, RequestError};
use crate::ops::MAX_VOCABULARY;
use crate::receipt::{Parameters, Settings};
use crate::text::{Chat, ConstraintForm, Prompt};
use crate::{Error, Result};

/// The fields of a request, without its prompt.
pub(crate) type Body = Map<String, Value>;

/// The arguments of a conversation that are parameters of the protocol, and not variables of a template.
const OWN_PARAMETERS: [&str; 7] = [
    "add_generation_prompt",
    "continue_final_message",
    "parallel_tool_calls",
    "reasoning_effort",
    "tool_choice",
    "tools",
    "verbosity",
];

/// One of several prompts for a server.
#[derive(Clone, Debug)]
pub struct OwnPrompt {
    /// What the report calls it.
    pub name: String,
    /// The prompt.
    pub prompt: Prompt,
    /// Its own settings, which come before those of its [`Remote`].
    pub settings: Settings,
}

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
    pub(super) fn parameters(&self) -> Result<Parameters> {
        check_count("max_batch", self.max_in_flight, MAX_BATCH)?;
        if matches!(&self.prompt, Prompt::Chat(chat) if chat.date != Chat::DATE) {
            return Err(Error::Parameter { name: "date", problem: "can't be sent to a server".into() });
        }
        let defaults = Settings { temperature: Some(0.0), seed: Some(0), ..Settings::default() };
        let parameters = self.settings.clone().or(defaults).or_neutral(DEFAULT_TOKENS, MAX_VOCABULARY)?;
        check_count("max_tokens", parameters.max_tokens, u32::MAX as usize).map(|()| parameters)
    }

    /// The model, every setting that the user stated, and a temperature, a seed and a limit in any case.
    pub(super) async fn body(&self) -> Result<Body> {
        let parameters = self.parameters()?;
        let mut body = Self::adapt(&Body::new(), &self.prompt, &self.settings)?;
        body.insert("temperature".into(), parameters.temperature.into());
        body.insert("seed".into(), parameters.seed.into());
        body.insert("max_tokens".into(), parameters.max_tokens.into());
        body.insert("model".into(), self.model().await?.into());
        Ok(body)
    }

    /// A body that the server has taken, for another prompt and with further settings.
    pub(crate) fn adapt(body: &Body, prompt: &Prompt, settings: &Settings) -> Result<Body> {
        settings.clone().or_neutral(MAX_VOCABULARY, MAX_VOCABULARY)?;
        let mut fields = fields_of(settings);
        // A server that refused the seed at temperature 0 would refuse it again.
        if !body.is_empty()
            && !body.contains_key("seed")
            && *fields.get("temperature").unwrap_or(&body["temperature"]) == 0.0
        {
            fields.shift_remove("seed");
        }
        if fields.get("top_k").is_some_and(|top_k| top_k == 0) && body.get("top_k").is_some_and(|top_k| top_k == -1) {
            fields.shift_remove("top_k");
        }
        if let Some(limit) = fields.shift_remove("max_tokens") {
            fields.insert(token_limit_name(body).into(), limit);
        }
        if let Some(format) = response_format(settings) {
            fields.shift_remove("structured_outputs");
            fields.insert("response_format".into(), format);
        }
        let mut body = with(body, fields);
        body.retain(|name, _| name != "chat_template_kwargs" && !OWN_PARAMETERS.contains(&name.as_str()));
        if let Prompt::Chat(chat) = prompt {
            let (own, variables): (Body, Body) =
                chat.arguments.clone().into_iter().partition(|(name, _)| OWN_PARAMETERS.contains(&name.as_str()));
            body.extend(own);
            body.extend((!variables.is_empty()).then(|| ("chat_template_kwargs".into(), variables.into())));
        }
        // The two endpoints ask for log-probabilities in different ways.
        match (body.get("logprobs").cloned(), matches!(prompt, Prompt::Chat(_))) {
            (Some(Value::Bool(true)), false) => {
                body["logprobs"] = body.shift_remove("top_logprobs").unwrap_or(1.into())
            }
            (Some(count @ Value::Number(_)), true) => {
                body = with(&body, [("logprobs", true.into()), ("top_logprobs", count)])
            }
            _ => {}
        }
        Ok(body)
    }

    async fn model(&self) -> Result<String> {
        if let Some(model) = &self.model {
            return Ok(model.clone());
        }
        let mut listed = self.client.models().await.map_err(|error| match error.message {
            ref message if error.is_refusal() => {
                self.error(&format!("it won't list its models ({message}); use --model"))
            }
            ref message => self.error(message),
        })?;
        if listed.is_empty() || listed.iter().any(|name| name == DEFAULT_MODEL) {
            return Ok(DEFAULT_MODEL.into());
        }
        match listed.len() {
            1 => Ok(listed.remove(0)),
            count => Err(self.error(&format!("it has {count} models, such as {}; name one with --model", listed[0]))),
        }
    }

    pub(crate) async fn complete(&self, body: &Body, prompt: &Prompt) -> Result<Reply, RequestError> {
        let field = match prompt {
            Prompt::Chat(chat) => ("messages", json!(chat.messages)),
            Prompt::Text(text) => ("prompt", json!(text)),
            Prompt::TokenIds(ids) => ("prompt", json!(ids)),
        };
        self.client.complete(&with(body, [field]), token_limit(body) as usize).await
    }

    pub(crate) fn error(&self, problem: &str) -> Error {
        Error::Request(format!("{}: {problem}", self.client.url()))
    }
}

impl Setup {
    /// Records which model and which build of the server gave an answer.
    pub(super) fn note_source(&mut self, reply: &Reply) {
        self.served_models.extend(reply.model.clone());
        self.fingerprints.extend(reply.fingerprint.clone());
    }
}

/// A constraint as the protocol writes it, if it can.
fn response_format(settings: &Settings) -> Option<Value> {
    match settings.structured_outputs.as_ref()?.as_ref().filter(|constraint| constraint.reasoning().is_none())?.form() {
        ConstraintForm::Json(schema) => {
            Some(json!({"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}))
        }
        ConstraintForm::JsonObject => Some(json!({"type": "json_object"})),
        _ => None,
    }
}

/// `body` with these fields added or replaced.
pub(super) fn with<Name: Into<String>>(body: &Body, fields: impl IntoIterator<Item = (Name, Value)>) -> Body {
    body.clone().into_iter().chain(fields.into_iter().map(|(name, value)| (name.into(), value))).collect()
}

/// The name under which this server takes the most tokens to generate.
fn token_limit_name(body: &Body) -> &'static str {
    if body.contains_key("max_completion_tokens") { "max_completion_tokens" } else { "max_tokens" }
}

pub(super) fn token_limit(body: &Body) -> u64 {
    body.get(token_limit_name(body)).and_then(Value::as_u64).unwrap_or(0)
}

pub(super) fn with_token_limit(body: &Body, tokens: u64) -> Body {
    with(body, [(token_limit_name(body), tokens.into())])
}
