//! Reading a request's body: what the OpenAI protocol adds to the [parser](crate::request) that all interfaces share.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::budget::{Account, Charge};
use super::completions::Caller;
use super::error::{ApiError, Result};
use super::prompts::{TokenizedPrompt, Tokenizing};
use super::{Shared, footprint, responses};
use crate::engine::Request;
use crate::receipt::{MAX_TOP_LOGPROBS, Parameters, Settings};
use crate::request::{Cause, Fields, Input, Refusal};
use crate::text::answer::AnswerFormat;
use crate::text::{Chat, Constraint, Prompt, Tokenizer};

const MAX_N: usize = 128;
/// The most JSON values in a conversation, which is copied for its template and for each receipt.
const MAX_CHAT_VALUES: usize = 1 << 16;
/// The most that the copies of a conversation in one request's receipts may take.
const MAX_COPIED_BYTES: usize = 64 << 20;
/// The protocol's default for `/completions`.
const COMPLETION_TOKENS: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Endpoint {
    Chat,
    Completions,
    Responses,
}

impl Endpoint {
    /// The parameter that holds the prompt.
    pub fn prompt_name(self) -> &'static str {
        if self == Self::Completions { "prompt" } else { "messages" }
    }

    /// A response is read as a chat, whose parameters have other names.
    pub fn in_its_words(self, error: ApiError) -> ApiError {
        let names = if self == Self::Responses { responses::NAMES } else { &[] };
        names.iter().copied().fold(error, ApiError::renamed)
    }
}

/// A request that has been checked and tokenized.
pub(super) struct CompletionRequest {
    pub endpoint: Endpoint,
    pub prompts: Vec<TokenizedPrompt>,
    pub n: usize,
    /// How many of the likeliest tokens to list, if log-probabilities are wanted at all.
    pub logprobs: Option<usize>,
    /// The same for the prompt's tokens, in vLLM's form.
    pub prompt_logprobs: Option<usize>,
    /// Whether each choice also has the distribution that its tokens were drawn from.
    pub processed_logprobs: bool,
    pub echo: bool,
    /// Whether the reply holds receipts.
    pub receipt: bool,
    /// Whether receipts are made, for the reply or for the server's file.
    pub digests: bool,
    /// The parameters that a response object repeats.
    pub repeated: Map<String, Value>,
    pub stream: bool,
    pub stream_usage: bool,
    pub has_cache_salt: bool,
    /// The memory for one copy of the parameters.
    pub parameter_bytes: usize,
    /// The memory for one copy of the stop strings.
    pub stop_bytes: usize,
    /// The memory for one copy of the compiled constraint; 0 if there is none.
    pub constraint_bytes: usize,
    /// The request's own constraint, which its tools may have become part of, and the parameter that held it.
    constraint: Option<Constraint>,
    constraint_name: &'static str,
    cache_scope: [u8; 32],
    speculation: bool,
    /// For `prompts`.
    charge: Charge,
    _compiled: Charge,
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

impl CompletionRequest {
    pub fn parse(endpoint: Endpoint, body: &[u8], shared: &Shared, caller: &Caller) -> Result<Self> {
        let (mut fields, json_bytes, mut parsing) = read_fields(body, &caller.account)?;
        let (mut charge, mut repeated, tokenizer) = (caller.account.charge_input(0)?, Map::new(), &shared.tokenizer);
        // Any name is answered, so that a program needs only a new base URL. The response names the real model.
        fields.take::<String>("model")?;
        let (prompts, logprobs, echo) = match endpoint {
            Endpoint::Chat => (vec![chat(&mut fields, tokenizer)?], fields.chat_logprobs()?, false),
            Endpoint::Responses => {
                parsing.grow(json_bytes + body.len())?;
                repeated = responses::into_chat(&mut fields)?;
                charge.grow(footprint::of_json(&serde_json::to_vec(&repeated).expect("it was JSON")))?;
                (vec![chat(&mut fields, tokenizer)?], None, false)
            }
            Endpoint::Completions => {
                (prompts(&mut fields)?, fields.count("logprobs", 0..=MAX_TOP_LOGPROBS)?, fields.switch("echo")?)
            }
        };
        let (n, prompt_logprobs) = match endpoint {
            Endpoint::Responses => (1, None),
            _ => (fields.count("n", 1..=MAX_N)?.unwrap_or(1), fields.prompt_logprobs()?),
        };
        let processed_logprobs = endpoint != Endpoint::Responses && fields.switch("processed_logprobs")?;
        let (receipt, stream) = (fields.switch("receipt")?, fields.switch("stream")?);
        let stream_usage = fields.take::<StreamOptions>("stream_options")?.and_then(|options| options.include_usage);
        let cache_salt = fields.take::<String>("cache_salt")?;
        let (constraint_name, settings) = (fields.constraint_name(), fields.settings()?);
        fields.refuse_the_rest()?;
        if stream && prompt_logprobs.is_some() {
            return Err(ApiError::invalid("prompt_logprobs", "can't go with stream"));
        }

        let (choices, most) = (prompts.len() * n, shared.options.max_queue);
        if choices > most {
            let name = if n > 1 { "n" } else { "prompt" };
            return Err(ApiError::invalid(name, format!("makes {choices} choices, and the queue holds {most}")));
        }
        if let [Prompt::Chat(chat)] = &prompts[..] {
            check_size(chat, body.len(), if receipt { n } else { 0 })?;
            // The answer's reader has the tools' schemas too, and a template may need a second copy of them.
            charge.grow(json_bytes * if chat.arguments.contains_key("tools") { 3 } else { 1 })?;
        }
        let stated_output = settings.max_tokens;
        let (parameters, is_seed_drawn) = resolve(settings, endpoint, receipt, shared)?;
        let parameter_bytes = footprint::of_parameters(&parameters);
        let (constraint, digests) = (
            parameters.structured_outputs.clone(),
            receipt || (shared.receipts.is_some() && parameters.max_tokens > 0),
        );
        let stop_bytes = parameters.stop.iter().map(|stop| size_of::<String>() + stop.len()).sum();
        let tokenizing = Tokenizing {
            shared,
            account: &caller.account,
            parameters,
            parameter_bytes,
            is_seed_drawn,
            stated_output,
            json_bytes,
            echo,
            offsets: endpoint == Endpoint::Completions && logprobs.is_some(),
        };
        let prompts = tokenizing.all(prompts, &mut charge).map_err(|error| error.about(endpoint.prompt_name()))?;
        let constraint_bytes =
            prompts[0].job.parameters.structured_outputs.as_ref().map_or(0, footprint::of_constraint);
        Ok(Self {
            endpoint,
            prompts,
            n,
            logprobs,
            prompt_logprobs,
            processed_logprobs,
            echo,
            receipt,
            digests,
            repeated,
            stop_bytes,
            constraint_bytes,
            constraint,
            constraint_name,
            _compiled: caller.account.charge_input(constraint_bytes)?,
            stream,
            stream_usage: stream_usage.unwrap_or(false),
            has_cache_salt: cache_salt.is_some(),
            parameter_bytes,
            cache_scope: caller.tenant.cache_scope(cache_salt.as_deref()),
            speculation: shared.options.speculation,
            charge,
        })
    }

    /// Compiles the constraint that all its prompts share, which can take long.
    pub fn compile(&self, tokenizer: &Tokenizer) -> Result<()> {
        self.prompts[0]
            .job
            .compile(self.constraint.as_ref(), tokenizer)
            .map_err(|error| self.in_its_words(error.into()))
    }

    /// An error with its parameter named as the request names it.
    pub fn in_its_words(&self, error: ApiError) -> ApiError {
        self.endpoint.in_its_words(error.renamed(("structured_outputs", self.constraint_name)))
    }

    /// Whether a choice scores its prompt. A chat has one list of scores for all its choices.
    pub fn scores_prompt(&self, choice: usize) -> bool {
        let is_listed = self.prompt_logprobs.is_some() && (self.endpoint == Endpoint::Completions || choice == 0);
        is_listed || (self.echo && self.logprobs.is_some())
    }

    /// How many of the likeliest tokens the engine must report.
    pub fn top_logprobs(&self) -> usize {
        self.logprobs.max(self.prompt_logprobs).unwrap_or(0)
    }

    pub fn choices(&self) -> usize {
        self.prompts.len() * self.n
    }

    /// The prompt of a choice, and which of its samples the choice is.
    pub fn choice(&self, index: usize) -> (&TokenizedPrompt, u64) {
        (&self.prompts[index / self.n], (index % self.n) as u64)
    }

    /// The seed that the response reports.
    pub fn seed(&self) -> u64 {
        self.prompts[0].job.parameters.seed
    }

    /// The tokens of all its prompts.
    pub fn prompt_tokens(&self) -> usize {
        self.prompts.iter().map(|prompt| prompt.job.prompt_token_ids.len()).sum()
    }

    /// The memory that a prompt holds, on average.
    pub fn bytes_per_prompt(&self) -> usize {
        self.charge.bytes() / self.prompts.len()
    }

    pub fn engine_request(&self, choice: usize) -> Request {
        let (prompt, sample) = self.choice(choice);
        Request {
            sample,
            speculation: self.speculation,
            cache_scope: self.cache_scope,
            digests: self.digests,
            top_logprobs: self.top_logprobs(),
            processed_logprobs: self.processed_logprobs,
            score_prompt: self.scores_prompt(choice),
            ..prompt.job.request()
        }
    }
}

/// A body's fields, the memory that they take once they are parsed, and the charge for parsing them.
pub(super) fn read_fields(body: &[u8], account: &Account) -> Result<(Fields, usize, Charge)> {
    let json_bytes = footprint::of_json(body);
    // Each value is read twice: as it was written, and then as what it is.
    let parsing = account.charge_input(json_bytes + 2 * body.len())?;
    Ok((Fields::parse(body)?, json_bytes, parsing))
}

/// The parameters in force, and whether their seed was drawn.
fn resolve(settings: Settings, endpoint: Endpoint, receipt: bool, shared: &Shared) -> Result<(Parameters, bool)> {
    let is_completion = endpoint == Endpoint::Completions;
    // Only the protocol lets a completion ask for no output, to score its prompt.
    let only_scores = is_completion && !receipt && settings.max_tokens == Some(0);
    let settings = Settings { max_tokens: settings.max_tokens.filter(|_| !only_scores), ..settings };
    let protocol = Settings { max_tokens: is_completion.then_some(COMPLETION_TOKENS), ..Settings::default() };
    let settings = settings.or(Settings::recommended(&shared.checkpoint)?).or(protocol);
    let (is_seed_drawn, parameters) = (settings.needs_seed(), settings.resolve(&shared.checkpoint)?);
    Ok((if only_scores { Parameters { max_tokens: 0, ..parameters } } else { parameters }, is_seed_drawn))
}

fn prompts(fields: &mut Fields) -> Result<Vec<Prompt>> {
    let prompts = match fields.require("prompt")? {
        Value::Array(list) if list.first().is_some_and(|first| !first.is_number()) => list,
        one => vec![one],
    };
    let read = |value| match Input::read("prompt", value) {
        Ok(Input::Text(text)) => Ok(Prompt::Text(text)),
        Ok(Input::TokenIds(ids)) => Ok(Prompt::TokenIds(ids)),
        _ => Err(ApiError::invalid("prompt", "must be text, a list of token ids, or a list of either")),
    };
    prompts.into_iter().map(read).collect()
}

pub(super) fn chat(fields: &mut Fields, tokenizer: &Tokenizer) -> Result<Prompt> {
    let (messages, mut arguments) = (fields.messages()?, fields.template_arguments()?);
    fields.add_answer_arguments(&mut arguments, Some(tokenizer))?;
    let chat = Chat { arguments, ..Chat::new(messages) };
    let format = AnswerFormat::of(&chat, tokenizer);
    let refuse = |name: &str, problem| Err(Refusal::new(Cause::Unsupported, name, problem).into());
    let is_set = |value: &Value| !value.is_null() && value.as_array().is_none_or(|list| !list.is_empty());
    // A client can't act on a call that reaches it as text.
    if !format.reads_calls() && chat.arguments.get("tools").is_some_and(is_set) {
        return refuse("tools", format.refusal_of_tools());
    }
    for (index, message) in chat.messages.iter().enumerate() {
        let name = |key: &str| format!("messages[{index}].{key}");
        let is_call = |call: &Value| call["function"]["name"].is_string();
        if let Some(key) = ["function_call", "audio"].into_iter().find(|&key| is_set(&message[key])) {
            return refuse(&name(key), "is not supported");
        } else if !matches!(message["role"].as_str(), Some("system" | "developer" | "user" | "assistant" | "tool")) {
            return Err(ApiError::invalid(&name("role"), "must be system, developer, user, assistant or tool"));
        } else if !format.reads_calls() && (message["role"] == "tool" || is_set(&message["tool_calls"])) {
            return refuse(
                &name(if message["role"] == "tool" { "role" } else { "tool_calls" }),
                format.refusal_of_tools(),
            );
        } else if message["tool_calls"].as_array().is_some_and(|calls| !calls.iter().all(is_call)) {
            return Err(ApiError::invalid(&name("tool_calls"), "must each have a function with a name"));
        }
    }
    Ok(Prompt::Chat(chat))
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
