//! Reading calls in each [`Syntax`].

use serde::Deserialize;
use serde_json::value::RawValue;

use super::cursor::{Cursor, quote};
use super::format::{MISTRAL_ARGUMENTS, MISTRAL_ID, Syntax};
use super::schema::Schema;
use super::tools::{Tools, is_in_name};

pub(super) const END_OF_PARAMETER: &str = "</parameter>";

/// A tool's name, and its arguments as a JSON object.
pub(super) type Call = (String, String);

#[derive(Deserialize)]
struct JsonCall<'a> {
    name: String,
    #[serde(borrow, alias = "parameters")]
    arguments: Option<&'a RawValue>,
}

/// The calls between an opener and its closer. There is at least one.
pub(super) fn read(syntax: Syntax, cursor: &mut Cursor, tools: &Tools) -> Option<Vec<Call>> {
    let calls = match syntax {
        Syntax::Hermes | Syntax::Llama | Syntax::MistralList | Syntax::Granite | Syntax::Phi => json_calls(cursor)?,
        Syntax::Xml => vec![xml_call(cursor, tools)?],
        Syntax::Mistral => {
            let name = cursor.word(is_in_name)?;
            if cursor.skip(MISTRAL_ID) {
                cursor.word(char::is_alphanumeric)?;
            }
            cursor.expect(MISTRAL_ARGUMENTS)?;
            vec![(name.into(), object(cursor.json()?)?)]
        }
        Syntax::Gemma => {
            cursor.expect("call:")?;
            vec![keyed_call(cursor, ["{", ":", "}"])?]
        }
        Syntax::Olmo => {
            let mut calls = Vec::new();
            while cursor.0.trim_start().starts_with(is_in_name) {
                calls.push(keyed_call(cursor, ["(", "=", ")"])?);
            }
            calls
        }
        // The message's header has the name.
        Syntax::Harmony => vec![(String::new(), object(cursor.json()?)?)],
    };
    (!calls.is_empty()).then_some(calls)
}

/// The calls of an answer that has no opener. It may be ordinary JSON, so each must name one of the tools.
pub(super) fn read_bare(cursor: &mut Cursor, tools: &Tools) -> Option<Vec<Call>> {
    let mut start = *cursor;
    start.skip("[");
    (start.skip("{") && (start.skip("\"name\"") || start.skip("\"type\""))).then_some(())?;
    let mut calls = json_calls(cursor)?;
    while cursor.skip(";") {
        calls.extend(json_calls(cursor)?);
    }
    calls.iter().all(|(name, _)| tools.find(name).is_some()).then_some(calls)
}

/// One object with a name and arguments, or a list of them.
fn json_calls(cursor: &mut Cursor) -> Option<Vec<Call>> {
    let json = cursor.json()?;
    let calls: Vec<JsonCall> =
        if json.starts_with('[') { serde_json::from_str(json).ok()? } else { vec![serde_json::from_str(json).ok()?] };
    calls.into_iter().map(|call| Some((call.name, object(call.arguments.map_or("{}", RawValue::get))?))).collect()
}

/// Arguments, which some models put in a string.
fn object(json: &str) -> Option<String> {
    let json = serde_json::from_str(json).unwrap_or_else(|_| json.to_owned());
    serde_json::from_str::<&RawValue>(&json).ok()?.get().starts_with('{').then_some(json)
}

/// A name, and then keys and values with these signs before, between and after them.
fn keyed_call(cursor: &mut Cursor, [start, between, end]: [&str; 3]) -> Option<Call> {
    let name = cursor.word(is_in_name)?;
    cursor.expect(start)?;
    Some((name.into(), cursor.members(between, end, 0)?))
}

fn xml_call(cursor: &mut Cursor, tools: &Tools) -> Option<Call> {
    cursor.expect("<function=")?;
    let (name, mut members) = (cursor.word(is_in_name)?, Vec::new());
    cursor.expect(">")?;
    let schema = tools.find(name).map(|tool| Schema::new(&tool.parameters));
    while cursor.skip("<parameter=") {
        let key = cursor.until(">")?;
        let value = xml_value(cursor, schema.and_then(|schema| schema.property(key)))?;
        members.push(format!("{}: {value}", quote(key)));
    }
    cursor.expect("</function>")?;
    Some((name.into(), format!("{{{}}}", members.join(", "))))
}

/// A string has no quotes here, so only the schema tells `1` from `"1"`.
fn xml_value(cursor: &mut Cursor, schema: Option<Schema>) -> Option<String> {
    let (strings, mut ahead) = (schema.and_then(Schema::strings), *cursor);
    if let Some(json) = ahead.literal(0).filter(|_| ahead.skip(END_OF_PARAMETER)) {
        let fits = match strings {
            Some(strings) => strings.is_nullable && json == "null",
            None => json.starts_with('"') || json == "null" || !schema.is_some_and(Schema::has_only_strings),
        };
        if fits {
            *cursor = ahead;
            return Some(json);
        }
    }
    let text = cursor.until(END_OF_PARAMETER)?;
    let text = text.strip_prefix('\n').unwrap_or(text);
    Some(quote(text.strip_suffix('\n').unwrap_or(text)))
}
