//! A response's `input` as a chat's messages.

use serde_json::{Value, json};

use super::needs_state;
use crate::openai::server::error::{ApiError, Result};
use crate::text::chat::messages::joined_parts;

pub(super) fn messages(instructions: Option<&str>, input: Value) -> Result<Vec<Value>> {
    let items = match input {
        Value::String(text) => vec![json!({"role": "user", "content": text})],
        Value::Array(items) => items,
        _ => return Err(ApiError::invalid("input", "must be text or a list of items")),
    };
    let mut messages = Vec::from_iter(instructions.map(|text| json!({"role": "system", "content": text})));
    for (index, item) in items.iter().enumerate() {
        add(item, &format!("input[{index}]"), &mut messages)?;
    }
    Ok(messages)
}

fn add(item: &Value, name: &str, messages: &mut Vec<Value>) -> Result<()> {
    let text =
        |key: &str| item[key].as_str().ok_or_else(|| ApiError::invalid(&format!("{name}.{key}"), "must be text"));
    match (item["type"].as_str(), item["role"].as_str()) {
        (Some("message") | None, Some("assistant")) => {
            append(&mut answer(messages)["content"], content(&item["content"]))
        }
        (Some("message") | None, Some(role @ ("system" | "developer" | "user"))) => match &mut messages[..] {
            // Many templates read only one system message.
            [first] if role != "user" && first["role"] != "user" && first["role"] != "assistant" => {
                append(&mut first["content"], content(&item["content"]));
            }
            _ => messages.push(json!({"role": role, "content": content(&item["content"])})),
        },
        (Some("reasoning"), _) => {
            let texts = [&item["content"], &item["summary"]].into_iter().filter_map(joined_parts);
            if let Some(reasoning) = texts.into_iter().find(|text| !text.is_empty()) {
                append(&mut answer(messages)["reasoning_content"], reasoning.into());
            }
        }
        (Some("function_call"), _) => {
            let function = json!({"name": text("name")?, "arguments": text("arguments")?});
            let call = json!({"id": text("call_id")?, "type": "function", "function": function});
            match &mut answer(messages)["tool_calls"] {
                Value::Array(calls) => calls.push(call),
                none => *none = json!([call]),
            }
        }
        (Some("function_call_output"), _) => {
            messages
                .push(json!({"role": "tool", "tool_call_id": text("call_id")?, "content": content(&item["output"])}));
        }
        (Some("item_reference"), _) => return Err(needs_state(name)),
        (None, None) if item["id"].is_string() => return Err(needs_state(name)),
        _ => {
            let problem = "must be a message with a role, reasoning, a function_call or a function_call_output";
            return Err(ApiError::invalid(name, problem));
        }
    }
    Ok(())
}

/// The assistant's message that an item belongs to. One answer's reasoning, text and calls are items in a row.
fn answer(messages: &mut Vec<Value>) -> &mut Value {
    if messages.last().is_none_or(|last| last["role"] != "assistant") {
        messages.push(json!({"role": "assistant"}));
    }
    messages.last_mut().expect("there is one now")
}

/// Parts of text become one text. Anything else is left for the chat's rules to refuse.
fn content(given: &Value) -> Value {
    joined_parts(given).map_or_else(|| given.clone(), Value::from)
}

fn append(field: &mut Value, more: Value) {
    match (field, more) {
        (Value::String(text), Value::String(more)) => *text += &format!("\n\n{more}"),
        (Value::Array(_), _) => {}
        (field, more) => *field = more,
    }
}
