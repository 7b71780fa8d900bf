//! The other ways to write `structured_outputs`: OpenAI's, and those of older vLLM, SGLang and llama.cpp.

use serde_json::{Value, json};

use super::{Cause, Fields, Refusal};
use crate::Error;
use crate::receipt::Form;
use crate::text::Constraint;

/// Each key, the key of `structured_outputs` that its value stands for, and its form in a cell of a sheet.
pub(super) const SPELLINGS: [(&str, &str, Option<Form>); 9] = [
    ("response_format", "", Some(Form::Json)),
    ("guided_json", "json", Some(Form::Json)),
    ("guided_choice", "choice", Some(Form::Json)),
    ("guided_regex", "regex", None),
    ("guided_grammar", "grammar", None),
    ("json_schema", "json", Some(Form::Json)),
    ("regex", "regex", None),
    ("grammar", "grammar", None),
    ("ebnf", "grammar", None),
];

impl Fields {
    /// The key that holds the request's constraint, if it has one. Ask before [`settings`](Self::settings) takes it.
    pub fn constraint_name(&self) -> &'static str {
        let mut names = ["structured_outputs"].into_iter().chain(SPELLINGS.iter().rev().map(|&(name, ..)| name));
        names.find(|name| self.has(name)).unwrap_or("structured_outputs")
    }

    /// Takes the request's one constraint, which is `own` if it has `structured_outputs`.
    pub(super) fn constraint(&mut self, own: Option<Constraint>) -> Result<Option<Constraint>, Refusal> {
        let mut found = own.map(|constraint| ("structured_outputs", constraint));
        for (name, key, _) in SPELLINGS {
            let Some(value) = self.take::<Value>(name)?.filter(|value| value != "") else { continue };
            let members = if key.is_empty() { response_format(&value)? } else { Some(json!({key: value})) };
            let Some(members) = members else { continue };
            let constraint = Constraint::from_json(&members).map_err(|error| match error {
                Error::Parameter { problem, .. } => Refusal::new(Cause::Value, name, problem),
                other => other.into(),
            })?;
            if let Some((earlier, _)) = found.replace((name, constraint)) {
                return Err(Refusal::new(Cause::Value, name, format_args!("can't go with {earlier}")));
            }
        }
        Ok(found.map(|(_, constraint)| constraint))
    }
}

/// A schema is always enforced, whatever `strict` says.
fn response_format(format: &Value) -> Result<Option<Value>, Refusal> {
    let wrong = |problem| Err(Refusal::new(Cause::Value, "response_format", problem));
    // llama.cpp's clients put the schema beside the type.
    let schema = [&format["json_schema"]["schema"], &format["schema"]].into_iter().find(|schema| !schema.is_null());
    match (format["type"].as_str(), schema) {
        (Some("text"), None) => Ok(None),
        (Some("json_object"), None) => Ok(Some(json!({"json_object": true}))),
        (Some("json_object" | "json_schema"), Some(schema)) => Ok(Some(json!({"json": schema}))),
        (Some("json_schema"), None) => wrong("must have a json_schema.schema"),
        _ => wrong("must have the type text, json_object or json_schema"),
    }
}
