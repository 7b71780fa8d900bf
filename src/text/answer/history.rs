//! Fitting a conversation with tools to a template that wouldn't show all of it.
//!
//! A receipt holds the result, so these rules take no part in verifying one. Fitting twice changes nothing more.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::format::{AnswerFormat, Syntax};
use super::tools::function_of;
use crate::text::Chat;
use crate::text::chat::messages::{REASONING_FIELDS, joined_parts};
use crate::{Error, Result};

/// The length of an id in Mistral's templates.
const SHORT_ID: usize = 9;

pub(crate) fn fit_to_template(chat: &mut Chat, format: &AnswerFormat) -> Result<()> {
    refuse_media(&chat.messages)?;
    let tools = chat.arguments.get("tools").and_then(Value::as_array).filter(|tools| !tools.is_empty()).cloned();
    if tools.is_some() && !format.shows_tools {
        return Err(Error::Parameter { name: "tools", problem: format.refusal_of_tools().into() });
    }
    // What isn't an object is refused when it is rendered.
    let Some(syntax) = format.syntax.filter(|_| chat.messages.iter().all(Value::is_object)) else { return Ok(()) };
    match tools {
        Some(tools) if syntax == Syntax::Phi => put_in_system_message(&tools, &mut chat.messages),
        Some(tools) if syntax == Syntax::Harmony => {
            chat.arguments["tools"] = tools.into_iter().map(described).collect()
        }
        Some(tools) if format.has_xml_tools && !chat.arguments.contains_key("python_tools") => {
            chat.arguments.entry("xml_tools").or_insert(tools.into());
        }
        _ => {}
    }
    if syntax.is_single() {
        chat.messages = one_call_at_a_time(std::mem::take(&mut chat.messages));
    }
    for message in &mut chat.messages {
        if syntax.has_short_ids() {
            shorten_ids(message);
        } else if syntax == Syntax::Harmony {
            join_preamble_to_reasoning(message);
        } else if !format.shows_calls {
            write_calls_as_content(message, syntax);
        }
    }
    Ok(())
}

/// A tool's result may be any JSON, so a template would be given an image in one as text, or as an empty placeholder.
fn refuse_media(messages: &[Value]) -> Result<()> {
    const MEDIA: [&str; 10] = [
        "image",
        "image_url",
        "input_image",
        "audio",
        "audio_url",
        "input_audio",
        "video",
        "video_url",
        "file",
        "input_file",
    ];
    for (message, number) in messages.iter().zip(1..) {
        let mut kinds = message["content"].as_array().into_iter().flatten().filter_map(|part| part["type"].as_str());
        let has_images = message["images"].as_array().is_some_and(|images| !images.is_empty());
        if let Some(kind) = kinds.find(|kind| MEDIA.contains(kind)).or(has_images.then_some("image")) {
            let problem = "and only text is supported: no images, audio or files";
            return Err(Error::Request(format!("message {number} has a part of the type {kind}, {problem}")));
        }
    }
    Ok(())
}

fn calls_of(message: &Value) -> &[Value] {
    message["tool_calls"].as_array().map_or(&[], Vec::as_slice)
}

fn text_of(content: &Value) -> String {
    content.as_str().map(String::from).or_else(|| joined_parts(content)).unwrap_or_default()
}

/// Phi's template reads them from there, as text.
fn put_in_system_message(tools: &[Value], messages: &mut Vec<Value>) {
    if messages.first().is_some_and(|first| first["role"] != "system" && first["role"] != "developer") {
        messages.insert(0, json!({"role": "system", "content": "You are a helpful assistant."}));
    }
    if let Some(system) = messages.first_mut().filter(|system| system["tools"].is_null()) {
        system["tools"] = tools.iter().map(function_of).cloned().collect::<Value>().to_string().into();
    }
}

/// gpt-oss's template fails on a tool with no description.
fn described(mut tool: Value) -> Value {
    if let Some(function) = tool.get_mut("function").and_then(Value::as_object_mut) {
        function.entry("description").or_insert("".into());
    }
    tool
}

/// Gives each call a message of its own, followed by its result.
fn one_call_at_a_time(messages: Vec<Value>) -> Vec<Value> {
    let (mut fitted, mut messages) = (Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = messages.next() {
        if calls_of(&message).len() < 2 {
            fitted.push(message);
            continue;
        }
        let calls = calls_of(&message).to_vec();
        let mut results: Vec<_> = std::iter::from_fn(|| messages.next_if(|next| next["role"] == "tool")).collect();
        let places: HashMap<_, usize> = calls.iter().map(|call| call["id"].as_str()).zip(0..).collect();
        results.sort_by_cached_key(|result| places.get(&result["tool_call_id"].as_str()).copied());
        let mut results = results.into_iter();
        for call in calls {
            message["tool_calls"] = json!([call]);
            fitted.push(std::mem::replace(&mut message, json!({"role": "assistant"})));
            fitted.extend(results.next());
        }
        fitted.extend(results);
    }
    fitted
}

fn shorten_ids(message: &mut Value) {
    let shorten = |id: &mut Value| {
        if let Some(long) = id.as_str().filter(|id| id.len() != SHORT_ID) {
            *id = blake3::hash(long.as_bytes()).to_hex()[..SHORT_ID].into();
        }
    };
    message.get_mut("tool_call_id").into_iter().for_each(shorten);
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    calls.filter_map(|call| call.get_mut("id")).for_each(shorten);
}

/// gpt-oss's template takes only one of the two beside a call, and shows either as reasoning.
fn join_preamble_to_reasoning(message: &mut Value) {
    let preamble = text_of(&message["content"]);
    if preamble.is_empty() || calls_of(message).is_empty() {
        return;
    }
    for field in REASONING_FIELDS {
        if let Some(Value::String(reasoning)) = message.get_mut(field) {
            *reasoning += &format!("\n\n{preamble}");
            message["content"] = "".into();
        }
    }
}

/// Such a template expects a call as the text that the model wrote.
fn write_calls_as_content(message: &mut Value, syntax: Syntax) {
    let json = |call: &Value| {
        let (name, arguments) = (&function_of(call)["name"], &function_of(call)["arguments"]);
        let arguments = arguments.as_str().map_or_else(|| arguments.to_string(), String::from);
        format!("{{\"name\": {name}, \"arguments\": {arguments}}}")
    };
    let calls: Vec<String> = calls_of(message).iter().map(json).collect();
    let (opener, closer) = (syntax.opener().unwrap_or_default(), syntax.closer().unwrap_or_default());
    let mut lines: Vec<String> = match syntax {
        _ if calls.is_empty() => return,
        Syntax::Hermes => calls.iter().map(|call| format!("{opener}\n{call}\n{closer}")).collect(),
        Syntax::Granite | Syntax::Phi => vec![format!("{opener}[{}]{closer}", calls.join(", "))],
        _ => return,
    };
    lines.splice(..0, Some(text_of(&message["content"])).filter(|text| !text.is_empty()));
    (message["content"], message["tool_calls"]) = (lines.join("\n").into(), Value::Null);
}
