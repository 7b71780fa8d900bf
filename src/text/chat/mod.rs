//! From a conversation to the text of its prompt, as transformers' `apply_chat_template` makes it.

pub(crate) mod messages;

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use self::messages::{Message, REASONING_FIELDS};
use super::Chat;
use super::jinja::{self, Dialect, Template};
use super::vocabulary::Vocabulary;
use crate::checkpoint::{self, Checkpoint, Fields};
use crate::numerics::digest::Digest;
use crate::{Error, Result};

const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";
/// Put after a message that is to be continued, to find its end in the prompt. A template may trim the space.
const END_MARK: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

/// A way to write conversations.
pub(crate) trait ChatFormat: Send + Sync {
    /// `chat` has at least one message.
    fn render(&self, chat: &Chat) -> Result<String>;

    /// The hash of everything but the conversation that the text depends on.
    fn digest(&self) -> Digest;

    /// The template that a conversation gets, which tells how its model answers.
    fn source(&self, _chat: &Chat) -> Option<&str> {
        None
    }

    /// The special tokens that it is given, by name.
    fn special_tokens(&self) -> Option<&BTreeMap<String, String>> {
        None
    }
}

/// A model's chat templates.
pub(super) struct ChatTemplates {
    by_name: BTreeMap<String, Template>,
    special_tokens: BTreeMap<String, String>,
    /// The tokens that the model wants read as ordinary text when a message holds them.
    sanitized_tokens: Vec<String>,
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

impl ChatTemplates {
    pub fn load(
        checkpoint: &Checkpoint,
        settings: &Fields,
        special_tokens: BTreeMap<String, String>,
        vocabulary: &Vocabulary,
    ) -> Result<Option<Self>> {
        let files = [
            (DEFAULT, checkpoint.optional_text(checkpoint::TEMPLATE)?),
            (TOOL_USE, checkpoint.text_if_known(checkpoint::TOOL_USE_TEMPLATE)?),
        ];
        let mut sources: Vec<_> = files.into_iter().filter_map(|(name, text)| Some((name.to_owned(), text?))).collect();
        if sources.is_empty() {
            sources = embedded_templates(settings)?;
        }
        let Some(mut templates) = Self::new(sources, special_tokens) else { return Ok(None) };
        let Self { by_name, sanitized_tokens, .. } = &mut templates;
        if settings.or("sanitize_control_tokens", false)? {
            *sanitized_tokens = settings.or("chat_control_tokens", Vec::new())?;
            let in_template = |token: &str| by_name.values().any(|template| template.source().contains(token));
            let added = vocabulary.inner.get_added_vocabulary().get_added_tokens_decoder().map(|added| added.1);
            let control = added.filter(|token| token.special || in_template(&token.content));
            sanitized_tokens.extend(control.map(|token| token.content));
        }
        Ok(Some(templates))
    }

    /// The templates with these names and sources, if there are any.
    pub fn new(sources: Vec<(String, String)>, special_tokens: BTreeMap<String, String>) -> Option<Self> {
        let compile = |(name, source)| (name, Template::new(source, Dialect::JINJA2));
        let by_name: BTreeMap<_, _> = sources.into_iter().map(compile).collect();
        (!by_name.is_empty()).then_some(Self { by_name, special_tokens, sanitized_tokens: Vec::new() })
    }

    /// The template that the conversation names; else `tool_use` if it has tools; else the default.
    fn choose(&self, chat: &Chat) -> Result<&Template> {
        let name = match argument(chat, "chat_template") {
            Some(name) => name.as_str().unwrap_or_default(),
            None if argument(chat, "tools").is_some() && self.by_name.contains_key(TOOL_USE) => TOOL_USE,
            None => DEFAULT,
        };
        self.by_name.get(name).ok_or_else(|| {
            let names: Vec<_> = self.by_name.keys().collect();
            Error::Parameter { name: "chat_template", problem: format!("must name one of the model's: {names:?}") }
        })
    }

    /// Refuses a conversation that transformers would give other ids, because it holds a control token.
    fn check_control_tokens(&self, chat: &Chat) -> Result<()> {
        if self.sanitized_tokens.is_empty() {
            return Ok(());
        }
        let input = json!([chat.messages, chat.arguments]).to_string();
        match self.sanitized_tokens.iter().find(|&token| input.contains(token)) {
            Some(token) => Err(Error::Request(format!(
                "the conversation holds {token:?}, and this model's sanitize_control_tokens is not supported"
            ))),
            None => Ok(()),
        }
    }
}

impl ChatFormat for ChatTemplates {
    fn render(&self, chat: &Chat) -> Result<String> {
        check_arguments(chat)?;
        self.check_control_tokens(chat)?;
        let template = self.choose(chat)?;
        let mut messages = messages::normalise(&chat.messages, template.source())?;
        let continued = chat.continued_field().map(|field| mark_end(&mut messages, field)).transpose()?;

        let mut variables = variables(&self.special_tokens, chat);
        variables["add_generation_prompt"] =
            argument(chat, "add_generation_prompt").cloned().unwrap_or(continued.is_none().into());
        let render = |messages: Vec<Message>| {
            let mut variables = variables.clone();
            variables.insert("messages".into(), messages.into());
            template.render(&variables, &chat.date)
        };
        let prompt = match messages::flatten(&messages) {
            None => render(messages)?,
            Some(flat) => render_either(messages, flat, render)?,
        };
        match continued {
            Some(text) => cut_at_mark(prompt, &text),
            None => Ok(prompt),
        }
    }

    fn digest(&self) -> Digest {
        let templates: BTreeMap<_, _> = self.by_name.iter().map(|(name, template)| (name, template.source())).collect();
        checkpoint::digest_of(&json!({"templates": templates, "special_tokens": self.special_tokens}).to_string())
    }

    fn source(&self, chat: &Chat) -> Option<&str> {
        self.choose(chat).ok().map(Template::source)
    }

    fn special_tokens(&self) -> Option<&BTreeMap<String, String>> {
        Some(&self.special_tokens)
    }
}

/// What a template sees, apart from the messages.
pub(crate) fn variables(special_tokens: &BTreeMap<String, String>, chat: &Chat) -> Map<String, Value> {
    let defaults = [("add_generation_prompt", true.into()), ("tools", Value::Null), ("documents", Value::Null)];
    let mut variables: Map<_, _> = defaults.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
    variables.extend(special_tokens.iter().map(|(name, token)| (name.clone(), token.as_str().into())));
    variables.extend(chat.arguments.clone());
    variables
}

/// The `chat_template` of tokenizer_config.json: one template, or several with names.
fn embedded_templates(settings: &Fields) -> Result<Vec<(String, String)>> {
    Ok(match settings.value("chat_template") {
        None => Vec::new(),
        Some(Value::String(source)) => vec![(DEFAULT.into(), source.clone())],
        Some(Value::Object(_)) => settings.or("chat_template", BTreeMap::new())?.into_iter().collect(),
        Some(_) => {
            let list: Vec<NamedTemplate> = settings.or("chat_template", Vec::new())?;
            list.into_iter().map(|named| (named.name, named.template)).collect()
        }
    })
}

fn argument<'a>(chat: &'a Chat, name: &str) -> Option<&'a Value> {
    chat.arguments.get(name).filter(|value| !value.is_null())
}

fn check_arguments(chat: &Chat) -> Result<()> {
    let refuse = |name, problem: &str| Err(Error::Parameter { name, problem: problem.into() });
    for name in ["tools", "documents"] {
        if argument(chat, name)
            .is_some_and(|list| !list.as_array().is_some_and(|list| list.iter().all(Value::is_object)))
        {
            return refuse(name, "must be a list of objects");
        }
    }
    if argument(chat, "continue_final_message").is_some_and(|value| !value.is_boolean() && !value.is_string()) {
        return refuse("continue_final_message", "must be true, false or the name of a field");
    }
    if chat.continues_message() && argument(chat, "add_generation_prompt").is_some_and(|value| *value != false) {
        return refuse("continue_final_message", "contradicts add_generation_prompt, which begins a new message");
    }
    if argument(chat, "sanitize_control_tokens").is_some_and(|value| *value != false) {
        return refuse("sanitize_control_tokens", "is not supported");
    }
    Ok(())
}

/// Renders messages whose content is missing or is a list of parts, which only some templates can take.
///
/// transformers gives them to the template as they are, and so does this if the template copes. Otherwise they are
/// `flat`, as in vLLM.
fn render_either(
    messages: Vec<Message>,
    flat: Vec<Message>,
    render: impl Fn(Vec<Message>) -> Result<String>,
) -> Result<String> {
    let has_parts = messages.iter().any(|message| message.get("content").and_then(messages::joined_parts).is_some());
    match render(messages) {
        Ok(prompt) if has_parts => match render(flat) {
            Ok(flat) if !reads_parts(&prompt, &flat) => Ok(flat),
            _ => Ok(prompt),
        },
        Err(error) if error != jinja::too_costly() => render(flat),
        rendered => rendered,
    }
}

/// A template that isn't written for parts may skip them, or print the list with its keys.
fn reads_parts(prompt: &str, flat_prompt: &str) -> bool {
    let mut written = prompt.chars();
    let has_all_text = flat_prompt.split_whitespace().flat_map(str::chars).all(|wanted| written.any(|c| c == wanted));
    let prints_key = |key: &str| prompt.matches(key).count() > flat_prompt.matches(key).count();
    has_all_text && !prints_key("'text':") && !prints_key("\"text\":")
}

/// Puts [`END_MARK`] after the text in a field of the last message, and returns that text.
fn mark_end(messages: &mut [Message], field: &str) -> Result<String> {
    let lacking = || Error::Request(format!("the last message has no text in {field:?} to continue"));
    let last = messages.last_mut().ok_or_else(lacking)?;
    let value = last.get(field).ok_or_else(lacking)?.clone();
    let is_alias = |name: &str| REASONING_FIELDS.contains(&field) && REASONING_FIELDS.contains(&name);
    let mut continued = None;
    for (_, value) in last.iter_mut().filter(|(name, other)| *name == field || is_alias(name) && **other == value) {
        let text = match value {
            Value::Array(parts) => parts.iter_mut().rev().find_map(|part| part.get_mut("text")),
            text => Some(text),
        };
        if let Some(Value::String(text)) = text {
            continued = Some(text.clone());
            text.push_str(END_MARK);
        }
    }
    continued.ok_or_else(lacking)
}

/// The prompt up to the end of the `continued` text, so without what closes its message.
fn cut_at_mark(mut prompt: String, continued: &str) -> Result<String> {
    let end = prompt.rfind(END_MARK.trim_end()).filter(|_| prompt.contains(jinja::strip(continued)));
    let end = end.ok_or_else(|| {
        Error::Request("the last message can't be continued, because the chat template doesn't write it whole".into())
    })?;
    let trims_messages = !prompt[end..].starts_with(END_MARK);
    prompt.truncate(if trims_messages { prompt[..end].trim_end_matches(jinja::is_space).len() } else { end });
    Ok(prompt)
}
