//! What the reports of an audit and of a sweep show alike.

use serde_json::{Map, Value};

use crate::audit::findings::Failure;
use crate::audit::setup::{NotApplied, Setup, fields_of};
use crate::audit::words::{counted, plain};
use crate::html::Block;

impl Setup {
    /// The model and where it ran, in a line.
    pub fn describe(&self) -> String {
        let place = self.url.as_ref().or(self.device.as_ref()).map(|place| format!(" on {place}"));
        let numerics = self.numerics.as_ref().map(|numerics| format!(", {} numerics", numerics.profile));
        let control = if self.control { ", with the control's order of summation" } else { "" };
        let asked = self.other_model().map(|_| format!(" (asked for as {})", self.model));
        let details: String = [asked, place, numerics].into_iter().flatten().collect();
        format!("{}{details}{control}", self.answering_model())
    }

    /// The settings that the runs went without, a paragraph each.
    pub(super) fn notes(&self) -> impl Iterator<Item = String> {
        self.not_applied.iter().map(|NotApplied { setting, reason }| format!("Not applied: {setting} ({reason})."))
    }

    /// The end of a page: what was run, and how to run it again.
    pub(super) fn blocks(&self, command: Option<&String>) -> Vec<Block> {
        let mut fields = fields_of(self);
        // The notes have these in words.
        fields.shift_remove("not_applied");
        let mut blocks = Block::folded("Setup", [facts(&fields)]);
        if let Some(command) = command {
            blocks.extend([Block::heading("To repeat it"), Block::Code(command.clone())]);
        }
        blocks
    }
}

/// Each field that has a value, under the name that the JSON gives it.
pub(super) fn facts(fields: &Map<String, Value>) -> Block {
    let flatten = |(name, value): (&String, &Value)| match value {
        Value::Object(inner) => inner.iter().map(|(key, value)| (format!("{name}.{key}"), value.clone())).collect(),
        _ => vec![(name.clone(), value.clone())],
    };
    let known = fields.iter().flat_map(flatten).filter(|(_, value)| !value.is_null());
    Block::Facts(known.map(|(name, value)| (name, plain(&value))).collect())
}

pub(super) fn failure_notes(failures: &[Failure], noun: &str) -> impl Iterator<Item = String> {
    failures.iter().map(move |Failure { error, count }| format!("{} failed: {error}", counted(*count, noun)))
}
