//! Reports for people: the tables and sentences that a terminal and a page share, and the pages.

mod audit;
mod sweep;

use serde_json::{Map, Value};

use super::{Failure, Setup, counted};
use crate::html::Block;
use crate::text::Prompt;

impl Setup {
    /// The model and where it ran, in a line.
    pub fn describe(&self) -> String {
        let place = self.url.as_ref().or(self.device.as_ref()).map(|place| format!(" on {place}"));
        let numerics = self.numerics.as_ref().map(|numerics| format!(", {} numerics", numerics.profile));
        let control = if self.control { ", with the control's kernels" } else { "" };
        format!("{}{}{}{control}", self.model, place.unwrap_or_default(), numerics.unwrap_or_default())
    }

    /// The end of a page: what was run, and how to run it again.
    fn blocks(&self, command: Option<&String>) -> Vec<Block> {
        let fields = serde_json::to_value(self).expect("a setup is plain data");
        let mut blocks = vec![Block::heading("Setup"), facts(fields.as_object().expect("a setup has fields"))];
        if let Some(command) = command {
            blocks.extend([Block::heading("To repeat it"), Block::Code(command.clone())]);
        }
        blocks
    }
}

fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

/// Each field that has a value, under the name that the JSON gives it.
fn facts(fields: &Map<String, Value>) -> Block {
    let flatten = |(name, value): (&String, &Value)| match value {
        Value::Object(inner) => inner.iter().map(|(key, value)| (format!("{name}.{key}"), value.clone())).collect(),
        _ => vec![(name.clone(), value.clone())],
    };
    let known = fields.iter().flat_map(flatten).filter(|(_, value)| !value.is_null());
    Block::Facts(known.map(|(name, value)| (name, plain(&value))).collect())
}

fn prompt_text(prompt: &Prompt) -> String {
    let turn = |message: &Value| format!("{}: {}", plain(&message["role"]), plain(&message["content"]));
    match prompt {
        Prompt::Text(text) => text.clone(),
        Prompt::Chat(chat) => chat.messages.iter().map(turn).collect::<Vec<_>>().join("\n"),
        Prompt::TokenIds(ids) => format!("{ids:?}"),
    }
}

fn failure_notes(failures: &[Failure]) -> impl Iterator<Item = String> {
    failures.iter().map(|Failure { error, count }| format!("{} failed: {error}", counted(*count, "run")))
}
