//! Messages as clients send them, turned into the form that chat templates are written for.

use serde_json::{Map, Value, json};

use crate::{Error, Result};

pub(super) type Message = Map<String, Value>;

/// The names that an assistant's reasoning goes by. The first that a message has counts.
pub(crate) const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// Checks the messages, and prepares them for the template with this source.
pub(super) fn normalise(messages: &[Value], template: &str) -> Result<Vec<Message>> {
    let numbered = |(message, number): (&Value, usize)| {
        normalise_one(message).map_err(|problem| Error::Request(format!("message {number} {problem}")))
    };
    let messages: Vec<Message> = messages.iter().zip(1..).map(numbered).collect::<Result<_>>()?;
    let has_developer = messages.iter().any(|message| message["role"] == "developer");
    if has_developer && !template.contains("'developer'") && !template.contains("\"developer\"") {
        return Ok(developer_as_system(messages));
    }
    Ok(messages)
}

fn normalise_one(message: &Value) -> Result<Message, String> {
    let (Some(fields), Some(role)) = (message.as_object(), message["role"].as_str()) else {
        return Err("has no role".into());
    };
    match (&message["content"], role) {
        // A tool's result may be any JSON, and an assistant may only have called a tool.
        (Value::String(_), _) | (_, "tool" | "ipython") | (Value::Null, "assistant") => {}
        (Value::Null, _) if message["tool_calls"].is_array() => {}
        (parts @ Value::Array(_), _) => _ = joined_parts(parts).ok_or("has a part that isn't text")?,
        _ => return Err("needs text as its content".into()),
    }
    // An answer that is sent back as history has every unused field, and templates test whether a field is there.
    let mut message = fields.clone();
    let is_unused = |name: &str, value: &Value| value.is_null() || name == "tool_calls" && *value == json!([]);
    message.retain(|name, value| !is_unused(name, value));

    if let Some(reasoning) = REASONING_FIELDS.iter().find_map(|&field| message.get(field)).cloned() {
        message.entry("thinking").or_insert_with(|| reasoning.clone());
        message.insert("reasoning_content".into(), reasoning);
    }
    if let Some(calls) = message.get_mut("tool_calls") {
        let calls = calls.as_array_mut().ok_or("has tool_calls that aren't a list")?;
        calls.iter_mut().filter_map(|call| call.get_mut("function")?.as_object_mut()).try_for_each(parse_arguments)?;
    }
    Ok(message)
}

/// The OpenAI protocol has a call's arguments as a string of JSON, and templates expect an object.
fn parse_arguments(function: &mut Map<String, Value>) -> Result<(), String> {
    let arguments = function.entry("arguments").or_insert(Value::Null);
    if let Value::String(text) = arguments {
        let parsed = serde_json::from_str(if text.is_empty() { "null" } else { text });
        *arguments = parsed.map_err(|error| format!("has a tool call whose arguments aren't JSON: {error}"))?;
    }
    if arguments.is_null() {
        *arguments = json!({});
    }
    Ok(())
}

/// For a template that doesn't know the role. Many allow only one system message, at the start, so they are merged.
fn developer_as_system(messages: Vec<Message>) -> Vec<Message> {
    let is_system = |message: &Message| message["role"] == "system" || message["role"] == "developer";
    let (mut system, others): (Vec<_>, Vec<_>) = messages.into_iter().partition(is_system);
    if system.len() > 1 {
        let text = |content: &Value| content.as_str().map(String::from).or_else(|| joined_parts(content));
        let texts = system.iter().filter_map(|message| text(message.get("content")?));
        let texts: Vec<String> = texts.filter(|text| !text.is_empty()).collect();
        system = vec![Message::from_iter([("content".into(), texts.join("\n\n").into())])];
    }
    for message in &mut system {
        message.insert("role".into(), "system".into());
    }
    system.into_iter().chain(others).collect()
}

/// The messages with one string as each content, if any has a list of text parts or no content.
pub(super) fn flatten(messages: &[Message]) -> Option<Vec<Message>> {
    let mut flat: Option<Vec<Message>> = None;
    for (index, message) in messages.iter().enumerate() {
        if let Some(text) = message.get("content").map_or(Some(String::new()), joined_parts) {
            flat.get_or_insert_with(|| messages.to_vec())[index].insert("content".into(), text.into());
        }
    }
    flat
}

/// The lines of a content that is a list of text parts.
pub(crate) fn joined_parts(content: &Value) -> Option<String> {
    let texts: Option<Vec<&str>> = content.as_array()?.iter().map(|part| part["text"].as_str()).collect();
    Some(texts?.join("\n"))
}
