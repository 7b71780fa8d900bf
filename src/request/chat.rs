//! The parameters of a request that reach its chat template only as far as they ask for something.

use serde_json::Value;

use super::{Cause, Fields, Refusal, TemplateArguments};
use crate::text::answer::AnswerFormat;
use crate::text::{Chat, Tokenizer};

const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

impl Fields {
    /// Takes `tool_choice`, `parallel_tool_calls` and `reasoning_effort`, and adds them to a template's arguments.
    pub fn add_answer_arguments(
        &mut self,
        arguments: &mut TemplateArguments,
        tokenizer: &Tokenizer,
    ) -> Result<(), Refusal> {
        let has_tools = arguments.get("tools").is_some_and(|tools| !tools.is_null());
        let asks = |choice: &Value| choice != "auto" && (has_tools || choice != "none");
        if let Some(choice) = self.take("tool_choice")?.map(from_cell).filter(asks) {
            arguments.insert("tool_choice".into(), choice);
        }
        if self.take("parallel_tool_calls")? == Some(false) && has_tools {
            arguments.insert("parallel_tool_calls".into(), false.into());
        }
        let Some(effort) = self.take::<String>("reasoning_effort")? else { return Ok(()) };
        if !EFFORTS.contains(&effort.as_str()) {
            let problem = format_args!("must be one of {}", EFFORTS.join(", "));
            return Err(Refusal::new(Cause::Value, "reasoning_effort", problem));
        }
        let format = AnswerFormat::of(&Chat { arguments: arguments.clone(), ..Chat::new(Vec::new()) }, tokenizer);
        Ok(format.set_effort(&effort, arguments)?)
    }
}

/// A sheet's cell is text, and a choice may be a word or an object.
fn from_cell(choice: Value) -> Value {
    choice.as_str().and_then(|text| serde_json::from_str(text).ok()).filter(Value::is_object).unwrap_or(choice)
}
