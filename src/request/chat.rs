//! The parameters of a request that reach its chat template only as far as they ask for something.

use serde_json::Value;

use super::{Cause, Fields, Refusal, TemplateArguments};
use crate::text::answer::AnswerFormat;
use crate::text::{Chat, Tokenizer};

const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
const VERBOSITIES: [&str; 3] = ["low", "medium", "high"];

impl Fields {
    /// Takes `tool_choice`, `parallel_tool_calls`, `reasoning_effort` and `verbosity`, and adds them to a template's arguments.
    pub fn add_answer_arguments(
        &mut self,
        arguments: &mut TemplateArguments,
        tokenizer: Option<&Tokenizer>,
    ) -> Result<(), Refusal> {
        let has_tools = arguments.get("tools").is_some_and(|tools| !tools.is_null());
        let asks = |choice: &Value| choice != "auto" && (has_tools || choice != "none");
        if let Some(choice) = self.take("tool_choice")?.map(from_cell).filter(asks) {
            arguments.insert("tool_choice".into(), choice);
        }
        if self.take("parallel_tool_calls")? == Some(false) && has_tools {
            arguments.insert("parallel_tool_calls".into(), false.into());
        }
        let (effort, verbosity) = (self.word("reasoning_effort", &EFFORTS)?, self.word("verbosity", &VERBOSITIES)?);
        if effort.is_none() && verbosity.is_none() {
            return Ok(());
        }
        let Some(tokenizer) = tokenizer else {
            // A server knows what its own template calls them.
            arguments.extend(effort.map(|word| ("reasoning_effort".into(), word.into())));
            arguments.extend(verbosity.map(|word| ("verbosity".into(), word.into())));
            return Ok(());
        };
        let format = AnswerFormat::of(&Chat { arguments: arguments.clone(), ..Chat::new(Vec::new()) }, tokenizer);
        // The Agents SDK sends it unasked, so a model that has no such hint must still answer.
        arguments.extend(verbosity.filter(|_| format.has_verbosity).map(|word| ("verbosity".into(), word.into())));
        Ok(effort.iter().try_for_each(|effort| format.set_effort(effort, arguments))?)
    }

    fn word(&mut self, name: &str, known: &[&str]) -> Result<Option<String>, Refusal> {
        match self.take::<String>(name)? {
            Some(word) if !known.contains(&word.as_str()) => {
                Err(Refusal::new(Cause::Value, name, format_args!("must be one of {}", known.join(", "))))
            }
            word => Ok(word),
        }
    }
}

/// A sheet's cell is text, and a choice may be a word or an object.
fn from_cell(choice: Value) -> Value {
    choice.as_str().and_then(|text| serde_json::from_str(text).ok()).filter(Value::is_object).unwrap_or(choice)
}
