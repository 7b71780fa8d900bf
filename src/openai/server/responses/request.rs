//! A response's parameters as a chat's.

use serde_json::{Map, Value, json};

use super::{input, needs_state};
use crate::openai::server::error::{ApiError, Result};
use crate::request::{Cause, Fields, Refusal};

/// A chat's name for a parameter, and the name that it has here.
pub const NAMES: &[(&str, &str)] = &[
    ("messages", "input"),
    ("max_tokens", "max_output_tokens"),
    ("reasoning_effort", "reasoning.effort"),
    ("response_format", "text.format"),
    ("verbosity", "text.verbosity"),
];

/// Rewrites the fields, and returns those that the response repeats.
pub fn into_chat(fields: &mut Fields) -> Result<Map<String, Value>> {
    refuse_what_is_lacking(fields)?;
    let instructions: Option<String> = fields.take("instructions")?;
    let messages = input::messages(instructions.as_deref(), fields.require("input")?)?;
    fields.put("messages", &messages.into());

    let tools: Vec<Map<String, Value>> = fields.take("tools")?.unwrap_or_default();
    fields.put("tools", &tools.iter().map(chat_tool).collect());
    let (tool_choice, is_parallel) =
        (fields.take::<Value>("tool_choice")?, fields.take::<bool>("parallel_tool_calls")?);
    // A chat's parser reads both protocols' forms of a choice.
    fields.put("tool_choice", &json!(tool_choice));
    fields.put("parallel_tool_calls", &json!(is_parallel));

    let limit: Option<Value> = fields.take("max_output_tokens")?;
    // The whole reasoning is given, and so never a summary.
    let reasoning = members(
        fields,
        "reasoning",
        &["effort", "summary", "generate_summary"],
        &[("context", "auto"), ("mode", "standard")],
    )?;
    let text = members(fields, "text", &["format", "verbosity"], &[])?;
    let format = text.get("format").cloned().unwrap_or(json!({"type": "text"}));
    let renamed = [
        ("max_tokens", limit.as_ref()),
        ("reasoning_effort", reasoning.get("effort")),
        ("response_format", text.get("format")),
        ("verbosity", text.get("verbosity")),
    ];
    renamed.into_iter().for_each(|(name, value)| value.into_iter().for_each(|value| fields.put(name, value)));

    let repeated = [
        ("instructions", json!(instructions)),
        ("max_output_tokens", json!(limit)),
        ("metadata", json!(fields.take::<Map<_, _>>("metadata")?.unwrap_or_default())),
        ("parallel_tool_calls", is_parallel.unwrap_or(true).into()),
        ("reasoning", json!({"effort": reasoning.get("effort"), "summary": null})),
        ("text", json!({"format": format})),
        ("tool_choice", tool_choice.unwrap_or("auto".into())),
        ("tools", tools.into()),
    ];
    Ok(repeated.into_iter().map(|(name, value)| (name.into(), value)).collect())
}

fn refuse_what_is_lacking(fields: &mut Fields) -> Result<()> {
    if let Some(name) = ["previous_response_id", "conversation", "prompt"].into_iter().find(|name| fields.has(name)) {
        return Err(needs_state(name));
    } else if fields.switch("background")? {
        return Err(needs_state("background"));
    }
    // The other things to include belong to built-in tools and to hidden reasoning, and there are none of either.
    let included: Vec<String> = fields.take("include")?.unwrap_or_default();
    if included.iter().any(|name| name.ends_with("logprobs")) {
        let problem = "can't have logprobs here; /v1/chat/completions has them, and so has a receipt";
        return Err(Refusal::new(Cause::Unsupported, "include", problem).into());
    }
    // It counts only calls of built-in tools.
    fields.take::<u64>("max_tool_calls")?;
    if fields.take::<String>("truncation")?.is_some_and(|truncation| truncation != "disabled") {
        let problem = "must be disabled: an input that doesn't fit is refused, and never cut";
        return Err(Refusal::new(Cause::Unsupported, "truncation", problem).into());
    }
    Ok(())
}

/// Takes an object whose members are all `known`, or have the `neutral` value that asks for nothing.
fn members(fields: &mut Fields, name: &str, known: &[&str], neutral: &[(&str, &str)]) -> Result<Map<String, Value>> {
    let mut members: Map<String, Value> = fields.take(name)?.unwrap_or_default();
    members.retain(|key, value| !value.is_null() && !neutral.contains(&(key, value.as_str().unwrap_or_default())));
    match members.keys().find(|key| !known.contains(&key.as_str())) {
        Some(key) => {
            Err(ApiError::from(Refusal::new(Cause::Unsupported, &format!("{name}.{key}"), "is not supported")))
        }
        None => Ok(members),
    }
}

fn chat_tool(tool: &Map<String, Value>) -> Value {
    let member = |key: &str| Some((key.to_owned(), tool.get(key).filter(|value| !value.is_null())?.clone()));
    let function: Map<_, _> = ["name", "description", "parameters", "strict"].into_iter().filter_map(member).collect();
    json!({"type": tool.get("type"), "function": function})
}
