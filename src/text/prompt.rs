//! The three forms of a prompt.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::Tokenizer;
use crate::{Error, Result};

/// What a model is given. [`Tokenizer::encode_prompt`](super::Tokenizer::encode_prompt) turns it into ids.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Prompt {
    /// Text to continue, with no chat template.
    Text(String),
    /// A conversation, for the model's chat template.
    Chat(Chat),
    /// The ids themselves.
    TokenIds(Vec<u32>),
}

/// Everything that a chat template is given, apart from the model's special tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Chat {
    /// Objects with a `role` and a `content`, as the OpenAI protocol has them.
    pub messages: Vec<Value>,
    /// Further variables of the template, such as `enable_thinking`, and the arguments `tools`, `documents`,
    /// `add_generation_prompt`, `continue_final_message` and `chat_template` of transformers' `apply_chat_template`.
    /// A [`Job`](crate::receipt::Job) also obeys `tool_choice` and `parallel_tool_calls`, as the OpenAI protocol has them.
    pub arguments: Map<String, Value>,
    /// The day that the template takes for today, as `YYYY-MM-DD`. A clock would change the prompt daily.
    pub date: String,
}

impl Chat {
    /// The default of [`date`](Self::date). It is the day that Llama 3's templates assume when they have no clock.
    pub const DATE: &str = "2024-07-26";

    /// These messages, with no arguments.
    pub fn new(messages: Vec<Value>) -> Self {
        Self { messages, arguments: Map::new(), date: Self::DATE.into() }
    }

    /// One message from the user.
    pub fn user(content: &str) -> Self {
        Self::new(vec![json!({"role": "user", "content": content})])
    }

    /// Whether the model goes on with the last message, as the argument `continue_final_message` asks, and so doesn't
    /// begin one of its own.
    pub fn continues_message(&self) -> bool {
        self.continued_field().is_some()
    }

    /// The field of the last message that the model goes on with.
    pub(super) fn continued_field(&self) -> Option<&str> {
        match self.arguments.get("continue_final_message")? {
            Value::Bool(true) => Some("content"),
            Value::String(field) if !field.is_empty() => Some(field),
            _ => None,
        }
    }
}

/// How a user's text or messages become a [`Prompt`]. The default applies the chat template, if the model has one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Framing {
    /// Leaves text as it is.
    pub raw: bool,
    /// A system message, for conversations that don't begin with a system or a developer message.
    pub system: Option<String>,
    /// See [`Chat::arguments`].
    pub arguments: Map<String, Value>,
    /// See [`Chat::date`].
    pub date: Option<String>,
}

impl Framing {
    /// Text as the user's message, or as text to continue.
    pub fn text(&self, text: &str, tokenizer: &Tokenizer) -> Result<Prompt> {
        self.text_for(text, tokenizer.has_chat_template())
    }

    /// The same for a model of which only this is known.
    pub(crate) fn text_for(&self, text: &str, has_chat_template: bool) -> Result<Prompt> {
        let needs_template = self.system.is_some() || !self.arguments.is_empty();
        if text.is_empty() {
            Err(Error::Request("the prompt is empty".into()))
        } else if self.raw && needs_template {
            Err(Error::Request("a raw prompt takes no system message and no template arguments".into()))
        } else if self.raw || !(needs_template || has_chat_template) {
            Ok(Prompt::Text(text.into()))
        } else {
            Ok(self.messages(Chat::user(text).messages))
        }
    }

    /// A conversation.
    pub fn messages(&self, mut messages: Vec<Value>) -> Prompt {
        if let Some(system) = &self.system
            && messages.first().is_some_and(|first| first["role"] != "system" && first["role"] != "developer")
        {
            messages.insert(0, json!({"role": "system", "content": system}));
        }
        let date = self.date.as_deref().unwrap_or(Chat::DATE).into();
        Prompt::Chat(Chat { messages, arguments: self.arguments.clone(), date })
    }
}
