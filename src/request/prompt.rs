//! The part of a request that becomes its prompt.

use serde_json::{Map, Value};

use super::{Cause, Fields, PROMPT_KEYS, Refusal, names};
use crate::receipt::values::{all_token_ids, complaint};
use crate::text::{Framing, Prompt, Tokenizer};

type Result<T> = std::result::Result<T, Refusal>;

/// Variables of a chat template.
pub type TemplateArguments = Map<String, Value>;

/// A prompt as a request gives it.
#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    /// Text, which may become the user's message.
    Text(String),
    /// A conversation.
    Messages(Vec<Value>),
    /// The ids themselves.
    TokenIds(Vec<u32>),
}

impl Input {
    /// Reads the value of the parameter `name`, in whichever form it has.
    pub fn read(name: &str, value: Value) -> Result<Self> {
        match value {
            Value::String(text) => Ok(Self::Text(text)),
            Value::Array(messages) if messages.first().is_some_and(Value::is_object) => {
                check_messages(name, messages).map(Self::Messages)
            }
            ids => all_token_ids(&ids).map(Self::TokenIds).ok_or_else(|| {
                Refusal::new(Cause::Value, name, complaint("text, a list of token ids or a list of messages", &ids))
            }),
        }
    }

    /// The prompt for a model. Without a tokenizer that is a server's, which takes conversations.
    pub fn framed(self, framing: &Framing, tokenizer: Option<&Tokenizer>) -> crate::Result<Prompt> {
        match self {
            Self::Text(text) => framing.text_for(&text, tokenizer.is_none_or(Tokenizer::has_chat_template)),
            Self::Messages(messages) => Ok(framing.messages(messages)),
            Self::TokenIds(ids) => Ok(Prompt::TokenIds(ids)),
        }
    }
}

impl Fields {
    /// Takes `messages`, which is required. What each message holds is checked when the conversation is rendered.
    pub fn messages(&mut self) -> Result<Vec<Value>> {
        match self.require("messages")? {
            Value::Array(messages) => check_messages("messages", messages),
            other => Err(Refusal::new(Cause::Value, "messages", complaint("a list of messages", &other))),
        }
    }

    /// Takes `chat_template_kwargs`, and the parameters that also go to the template.
    pub fn template_arguments(&mut self) -> Result<TemplateArguments> {
        let mut arguments: TemplateArguments = self.take("chat_template_kwargs")?.unwrap_or_default();
        // Templates test whether there are tools by `is not none`, which an empty list would pass.
        if let Some(tools) = self.take::<Vec<Value>>("tools")?.filter(|tools| !tools.is_empty()) {
            arguments.insert("tools".into(), tools.into());
        }
        for name in ["add_generation_prompt", "continue_final_message"] {
            arguments.extend(self.take::<bool>(name)?.map(|value| (name.into(), value.into())));
        }
        Ok(arguments)
    }

    /// Takes the one of [`PROMPT_KEYS`] that is there, with what frames it. The line's own keys override `defaults`.
    pub fn prompt(&mut self, defaults: &Framing, tokenizer: Option<&Tokenizer>) -> Result<Prompt> {
        let input = match PROMPT_KEYS.map(|key| self.has(key)) {
            [true, false, false] => Input::read("prompt", self.require("prompt")?)?,
            [false, true, false] => Input::Messages(self.messages()?),
            [false, false, true] => {
                let ids: Value = self.require("token_ids")?;
                let wrong = || Refusal::new(Cause::Value, "token_ids", complaint("a list of token ids", &ids));
                Input::TokenIds(all_token_ids(&ids).ok_or_else(wrong)?)
            }
            present => {
                let misspelt = self.keys().find_map(names::misspelt_prompt).filter(|_| !present.contains(&true));
                let message = "a request needs exactly one of prompt, messages and token_ids".into();
                return Err(misspelt.unwrap_or(Refusal { cause: Cause::Missing, parameter: None, message }));
            }
        };
        let (system, arguments) = (self.take::<String>("system")?, self.template_arguments()?);
        let is_framed = system.is_some() || !arguments.is_empty();
        let mut framing = Framing { system: system.or(defaults.system.clone()), ..defaults.clone() };
        framing.arguments.extend(arguments);
        self.add_answer_arguments(&mut framing.arguments, tokenizer)?;
        if matches!(input, Input::TokenIds(_)) && (is_framed || framing.arguments != defaults.arguments) {
            return Err(Refusal::new(Cause::Value, "token_ids", "take no system message and no template arguments"));
        }
        Ok(input.framed(&framing, tokenizer)?)
    }
}

fn check_messages(name: &str, messages: Vec<Value>) -> Result<Vec<Value>> {
    match messages.iter().position(|message| !message.is_object()) {
        Some(index) => Err(Refusal::new(Cause::Value, &format!("{name}[{index}]"), "must be an object")),
        None => Ok(messages),
    }
}
