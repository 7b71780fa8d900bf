//! Holding what a server's response, or a record's `message`, shows to the receipt that comes with it.

use std::collections::BTreeMap;

use samebits::receipt::{Mismatch, Receipt};
use samebits::text::{Answer, Tokenizer, ToolCall};
use serde_json::Value;

/// What a choice has shown, whole or over the chunks of a stream.
#[derive(Default)]
pub struct Shown {
    answer: Option<Answer>,
    logprobs: Vec<Option<f32>>,
    finish_reason: Option<String>,
    /// The lists that a record would have under the same keys.
    lists: BTreeMap<&'static str, Vec<Value>>,
}

impl Shown {
    /// Adds a choice, a piece of one, or a whole response of `/v1/responses`.
    pub fn add(&mut self, choice: &Value) {
        let message = choice.get("message").unwrap_or(&choice["delta"]);
        if !message.is_null() || choice["text"].is_string() {
            let answer = self.answer.get_or_insert_default();
            answer.content += message["content"].as_str().or(choice["text"].as_str()).unwrap_or_default();
            answer.reasoning += text(&message["reasoning_content"]);
            answer
                .tool_calls
                .extend(list(&message["tool_calls"]).map(|call| tool_call(&call["id"], &call["function"])));
        }
        for item in list(&choice["output"]) {
            let answer = self.answer.get_or_insert_default();
            let texts = list(&item["content"]).map(|part| text(&part["text"]));
            match text(&item["type"]) {
                "message" => answer.content.extend(texts),
                "reasoning" => answer.reasoning.extend(texts),
                _ => answer.tool_calls.push(tool_call(&item["call_id"], item)),
            }
        }
        let scores = &choice["logprobs"];
        let logprobs = list(&scores["content"]).map(|token| &token["logprob"]).chain(list(&scores["token_logprobs"]));
        self.logprobs.extend(logprobs.map(|logprob| logprob.as_f64().map(|logprob| logprob as f32)));
        self.finish_reason = choice["finish_reason"].as_str().map(String::from);
        for key in ["prompt_logprobs", "processed_logprobs", "processed_top_logprobs"] {
            if let Some(items) = choice[key].as_array() {
                self.lists.entry(key).or_default().extend_from_slice(items);
            }
        }
    }

    /// The receipt with the lists that were shown, which only recomputing can check.
    pub fn add_lists(&mut self, receipt: Receipt) -> samebits::Result<Receipt> {
        let lists = std::mem::take(&mut self.lists);
        if lists.is_empty() { Ok(receipt) } else { receipt.with_lists(&serde_json::json!(lists).to_string()) }
    }

    /// The first thing shown that the receipt doesn't have.
    pub fn check(&self, receipt: &Receipt, tokenizer: &Tokenizer) -> Result<(), Mismatch> {
        let calls = self.answer.as_ref().map_or(0, |answer| answer.tool_calls.len());
        self.answer.iter().try_for_each(|answer| check_answer(answer, receipt, tokenizer))?;
        let (recorded, ending) =
            (receipt.logprobs.iter().copied().map(Some), Answer::finish_reason(&receipt.finish_reason, calls));
        match &self.finish_reason {
            Some(reason) if *reason != ending && *reason != receipt.finish_reason => {
                differs("finish_reason", &receipt.finish_reason, &format!("{reason:.20?}"))
            }
            _ if !self.logprobs.is_empty() && !self.logprobs.ends_with(&recorded.collect::<Vec<_>>()) => {
                differs("logprobs", "one list", "another")
            }
            _ => Ok(()),
        }
    }
}

/// An answer may be the output's whole text, after an echo of the prompt, or else the output's parts.
fn check_answer(shown: &Answer, receipt: &Receipt, tokenizer: &Tokenizer) -> Result<(), Mismatch> {
    let is_plain = shown.reasoning.is_empty() && shown.tool_calls.is_empty();
    let is_echo =
        |before: &str| before.is_empty() || tokenizer.echo(&receipt.prompt).is_some_and(|echo| echo == before);
    if is_plain && shown.content.strip_suffix(&receipt.text).is_some_and(is_echo) {
        return Ok(());
    }
    // A receipt whose parameters can't be read fails when it is recomputed.
    let Some(answer) = receipt.answer(tokenizer).ok().flatten() else {
        receipt.check_text(&shown.content)?;
        return differs("text", "no tool call and no reasoning", "a tool call or reasoning");
    };
    if answer.tool_calls != shown.tool_calls {
        differs("text", "one list of tool calls", "another")
    } else if answer.reasoning != shown.reasoning {
        differs("text", "one reasoning", "another")
    } else {
        Receipt { text: answer.content, ..receipt.clone() }.check_text(&shown.content)
    }
}

fn differs(field: &'static str, recorded: &str, actual: &str) -> Result<(), Mismatch> {
    Err(Mismatch { field, step: None, recorded: recorded.into(), actual: format!("{actual} in the response") })
}

fn tool_call(id: &Value, function: &Value) -> ToolCall {
    let [id, name, arguments] = [id, &function["name"], &function["arguments"]].map(|value| text(value).into());
    ToolCall { id, name, arguments }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}
