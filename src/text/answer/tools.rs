//! A conversation's tools, and what it asks of their use.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::text::Chat;
use crate::{Error, Result};

const MAX_NAME_BYTES: usize = 128;

/// The arguments `tools`, `tool_choice` and `parallel_tool_calls` of a [`Chat`].
#[derive(Clone, Debug)]
pub(super) struct Tools {
    /// Those that the model may call, which `tool_choice` may make fewer than it is shown.
    pub(super) callable: Vec<Tool>,
    /// Whether it is shown others.
    pub(super) is_subset: bool,
    /// Whether it must call one.
    pub(super) is_required: bool,
    /// Whether it may make several calls in one answer.
    pub(super) is_parallel: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Tool {
    pub name: String,
    /// The JSON schema of its arguments.
    pub parameters: Value,
    /// Whether its arguments must fit that, even in a call that the model chose to make.
    pub is_strict: bool,
}

impl Tools {
    /// `None` if the conversation has no tools.
    pub fn of(chat: &Chat) -> Result<Option<Self>> {
        let argument = |name| chat.arguments.get(name).unwrap_or(&Value::Null);
        let listed = argument("tools").as_array().into_iter().flatten();
        let tools: Vec<Tool> = listed.enumerate().map(Tool::read).collect::<Result<_>>()?;
        let mut known = HashSet::new();
        if let Some(Tool { name, .. }) = tools.iter().find(|tool| !known.insert(tool.name.as_str())) {
            return Err(Error::Parameter { name: "tools", problem: format!("has {name} twice") });
        }

        let refuse = |problem| Err(Error::Parameter { name: "tool_choice", problem });
        let Some(Choice { names, is_required, is_named }) = Choice::read(argument("tool_choice")) else {
            return refuse("must be none, auto, required, a function or allowed_tools".into());
        };
        if let Some(name) = names.iter().flatten().find(|&name| !known.contains(name)) {
            return refuse(format!("names {name:.100}, which is not among the tools"));
        }
        let is_callable = |tool: &&Tool| names.as_ref().is_none_or(|names| names.contains(tool.name.as_str()));
        let callable: Vec<Tool> = tools.iter().filter(is_callable).cloned().collect();
        if is_required && callable.is_empty() {
            return refuse("requires a call, but there are no tools".into());
        }
        let (is_subset, is_parallel) = (callable.len() < tools.len(), *argument("parallel_tool_calls") != false);
        let is_parallel = is_parallel && !is_named;
        Ok((!tools.is_empty()).then_some(Self { callable, is_subset, is_required, is_parallel }))
    }

    pub(super) fn find(&self, name: &str) -> Option<&Tool> {
        self.callable.iter().find(|tool| tool.name == name)
    }

    /// Whether it asks for more than a model does by itself.
    pub(super) fn needs_grammar(&self) -> bool {
        let is_limited = self.is_subset || !self.is_parallel || self.callable.iter().any(|tool| tool.is_strict);
        self.is_required || (is_limited && !self.callable.is_empty())
    }
}

/// A tool or a choice has its function under `function` in the protocol, and may be the function itself in transformers.
pub(super) fn function_of(object: &Value) -> &Value {
    object.get("function").unwrap_or(object)
}

/// Some syntaxes write a name without quotes.
pub(super) fn is_in_name(character: char) -> bool {
    character.is_alphanumeric() || "_-.:/".contains(character)
}

impl Tool {
    fn read((index, tool): (usize, &Value)) -> Result<Self> {
        let refuse =
            |problem: &str| Err(Error::Parameter { name: "tools", problem: format!("item {index} {problem}") });
        if let Some(kind) = tool["type"].as_str().filter(|&kind| kind != "function") {
            return refuse(&format!("has the type {kind:.40}, and only functions are supported"));
        }
        let function = function_of(tool);
        let is_name = |name: &&str| (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(is_in_name);
        let Some(name) = function["name"].as_str().filter(is_name) else {
            return refuse(&format!("needs a name of up to {MAX_NAME_BYTES} letters, digits and _-.:/"));
        };
        let parameters = match &function["parameters"] {
            Value::Null => json!({"type": "object", "properties": {}}),
            schema @ Value::Object(_) => schema.clone(),
            _ => return refuse("needs a JSON schema as its parameters"),
        };
        if !matches!(function["strict"], Value::Null | Value::Bool(_)) {
            return refuse("needs true or false as its strict");
        }
        Ok(Self { name: name.into(), parameters, is_strict: function["strict"] == true })
    }
}

/// A `tool_choice`.
struct Choice<'a> {
    /// The tools that may be called; `None` for all.
    names: Option<HashSet<&'a str>>,
    is_required: bool,
    is_named: bool,
}

impl<'a> Choice<'a> {
    fn read(choice: &'a Value) -> Option<Self> {
        let name = |tool: &'a Value| function_of(tool)["name"].as_str();
        let is_required = |mode: &Value| (mode == "auto" || mode == "required").then_some(mode == "required");
        let (names, is_required) = match choice["type"].as_str() {
            Some("function") => (Some([name(choice)?].into()), true),
            Some("allowed_tools") => {
                let allowed = choice.get("allowed_tools").unwrap_or(choice);
                let names = allowed["tools"].as_array()?.iter().map(name).collect::<Option<_>>()?;
                (Some(names), is_required(&allowed["mode"])?)
            }
            _ if choice == "none" => (Some(HashSet::new()), false),
            _ if choice.is_null() => (None, false),
            _ => (None, is_required(choice)?),
        };
        Some(Self { names, is_required, is_named: choice["type"] == "function" })
    }
}
