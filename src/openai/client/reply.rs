//! Reading a completion, streamed or whole. Only one that provably reached its end is a reply.
//!
//! Servers differ in the fields that they give and in their types, so each field is read for what it has.

use std::ops::Range;
use std::time::Instant;

use serde_json::Value;

use super::error::RequestError;
use super::secrets::Secrets;

/// What servers call a completion that ran its course. Others, such as `abort`, were cut short by something else.
const NATURAL_ENDS: [&str; 9] =
    ["stop", "length", "eos", "eos_token", "end_turn", "stop_sequence", "max_tokens", "model_length", "tool_calls"];

/// One finished completion.
#[derive(Clone, Debug)]
pub(crate) struct Reply {
    /// Any reasoning, then the answer.
    pub text: String,
    /// The bytes of it that are the answer itself, and not reasoning or a call.
    pub content_bytes: usize,
    pub finish_reason: Option<String>,
    /// Empty unless the server gave log-probabilities.
    pub steps: Vec<Step>,
    pub prompt_tokens: Option<usize>,
    /// The server's name for this one response.
    pub id: Option<String>,
    /// The model that the server says has answered.
    pub model: Option<String>,
    pub fingerprint: Option<String>,
    /// The events that it came in, if it was streamed.
    pub chunks: Option<usize>,
    /// When the attempt that succeeded was in flight.
    pub in_flight: Range<Instant>,
}

/// One generated token, or all of a chunk if the server gives only one number for that.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Step {
    pub token: String,
    pub logprob: f64,
    /// The likeliest tokens in rank order, and by their text among equals.
    pub top: Vec<(String, f64)>,
}

impl Reply {
    /// Why one that [is empty](Self::is_empty) counts as a failure.
    pub const EMPTY: &str = "the answer is empty, and has no log-probabilities";

    /// Whether it has nothing to compare. Such replies would all match, and show nothing.
    pub fn is_empty(&self) -> bool {
        self.text.trim().is_empty() && !self.has_numbers()
    }

    /// Whether its numbers came from a model. Some servers give a log-probability of 0 for every token.
    pub fn has_numbers(&self) -> bool {
        self.steps.iter().any(|step| step.logprob != 0.0 || step.top.len() > 1)
    }

    pub(super) fn parse(body: &[u8], sent: Instant, secrets: &Secrets) -> Result<Self, RequestError> {
        let malformed = || RequestError::unreadable("the response is not in the OpenAI protocol's format");
        let body = str::from_utf8(body).map_err(|_| malformed())?.trim_start_matches('\u{feff}');
        let is_whole = body.trim_start().starts_with('{');
        let chunks = if is_whole { vec![body.into()] } else { event_data(body) };
        let mut reply = Self {
            text: String::new(),
            content_bytes: 0,
            finish_reason: None,
            steps: Vec::new(),
            prompt_tokens: None,
            id: None,
            model: None,
            fingerprint: None,
            chunks: (!is_whole).then_some(chunks.len()),
            in_flight: sent..Instant::now(),
        };
        let (mut finish_reason, mut has_choice) = (None, false);
        for chunk in chunks {
            let chunk: Value = serde_json::from_str(&chunk).map_err(|_| malformed())?;
            if let Some(error) = RequestError::of_event(&chunk, secrets) {
                return Err(error);
            }
            reply.read_envelope(&chunk, secrets);
            for choice in items(&chunk["choices"]).iter().filter(|choice| choice.is_object()) {
                has_choice = true;
                finish_reason = non_empty(&choice["finish_reason"]).map(String::from).or(finish_reason);
                let text = choice_text(choice);
                reply.steps.extend(steps(&choice["logprobs"], &text, secrets));
                reply.text += &text;
                let contents = [&choice["delta"]["content"], &choice["message"]["content"]];
                reply.content_bytes += contents.map(|content| text_of(content).len()).iter().sum::<usize>();
            }
        }
        reply.text = secrets.hide(&reply.text);
        reply.finish_reason = finish_reason.as_deref().map(|reason| secrets.name(reason));
        match finish_reason {
            Some(reason) if NATURAL_ENDS.iter().any(|end| reason.eq_ignore_ascii_case(end)) => Ok(reply),
            Some(reason) => {
                Err(RequestError::interrupted(format!("the completion was cut short: {}", secrets.quote(&reason))))
            }
            // One JSON document can't have lost its end.
            None if is_whole && has_choice => Ok(reply),
            None if is_whole => Err(malformed()),
            None => Err(RequestError::unreadable("the response ended before the completion did")),
        }
    }

    /// Takes what a chunk says of the whole response.
    fn read_envelope(&mut self, chunk: &Value, secrets: &Secrets) {
        if let Some(tokens @ 1..) = chunk["usage"]["prompt_tokens"].as_u64() {
            self.prompt_tokens = usize::try_from(tokens).ok();
        }
        for (field, key) in
            [(&mut self.id, "id"), (&mut self.model, "model"), (&mut self.fingerprint, "system_fingerprint")]
        {
            if field.is_none() {
                *field = non_empty(&chunk[key]).map(|name| secrets.name(name));
            }
        }
    }
}

/// The data of each server-sent event before `[DONE]`.
fn event_data(stream: &str) -> Vec<String> {
    let lines: Vec<&str> = stream.lines().collect();
    let data =
        |event: &[&str]| event.iter().filter_map(|line| line.strip_prefix("data:")).collect::<Vec<_>>().join("\n");
    let events = lines.split(|line| line.is_empty()).map(data).filter(|data| !data.trim().is_empty());
    events.take_while(|data| data.trim() != "[DONE]").collect()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn non_empty(text: &Value) -> Option<&str> {
    text.as_str().filter(|text| !text.is_empty())
}

/// All that the model wrote in a choice, of a chat or of a plain completion.
fn choice_text(choice: &Value) -> String {
    let message = if choice["delta"].is_object() { &choice["delta"] } else { &choice["message"] };
    // Some servers give the same text under both names.
    let either =
        |one: &Value, other: &Value| Some(text_of(one)).filter(|text| !text.is_empty()).unwrap_or(text_of(other));
    let mut text = either(&message["reasoning_content"], &message["reasoning"]);
    text += &either(&message["content"], &choice["text"]);
    text += &text_of(&message["refusal"]);
    for call in items(&message["tool_calls"]) {
        text.extend(["name", "arguments"].map(|key| text_of(&call["function"][key])));
    }
    text
}

/// The text in a string, or in a list of parts, which may be nested.
fn text_of(content: &Value) -> String {
    match content {
        Value::String(text) => text.clone(),
        Value::Array(parts) => parts.iter().map(text_of).collect(),
        Value::Object(_) => ["thinking", "text", "refusal"].map(|key| text_of(&content[key])).concat(),
        _ => String::new(),
    }
}

/// The steps in a choice's `logprobs`, whose text is `text`. A form that isn't known gives none.
fn steps(logprobs: &Value, text: &str, secrets: &Secrets) -> Vec<Step> {
    let step = |token: Option<&str>, logprob: &Value, top: &Value| {
        Some(Step { token: token?.into(), logprob: logprob.as_f64()?, top: likeliest(top, secrets) })
    };
    if logprobs.is_number() {
        return step(Some(text), logprobs, &Value::Null).into_iter().collect();
    }
    // Either endpoint may answer in either form: a row for each token, as for a chat, or a list for each field.
    let rows = items(&logprobs["content"]);
    if !rows.is_empty() {
        return rows
            .iter()
            .filter_map(|row| step(row["token"].as_str(), &row["logprob"], &row["top_logprobs"]))
            .collect();
    }
    let tokens = items(&logprobs["tokens"]).iter().enumerate();
    tokens
        .filter_map(|(i, token)| step(token.as_str(), &logprobs["token_logprobs"][i], &logprobs["top_logprobs"][i]))
        .collect()
}

/// One step's `top_logprobs`, which is a map from tokens or a list of them.
fn likeliest(top: &Value, secrets: &Secrets) -> Vec<(String, f64)> {
    let pair = |token: Option<&str>, logprob: &Value| Some((secrets.hide(token?), logprob.as_f64()?));
    let mut pairs: Vec<(String, f64)> = match top {
        Value::Object(map) => map.iter().filter_map(|(token, logprob)| pair(Some(token), logprob)).collect(),
        _ => items(top).iter().filter_map(|row| pair(row["token"].as_str(), &row["logprob"])).collect(),
    };
    pairs.sort_by(|a, b| b.1.total_cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
    pairs
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(body: &str) -> Result<Reply, String> {
        Reply::parse(body.as_bytes(), Instant::now(), &Secrets::default()).map_err(|error| error.message)
    }

    #[test]
    fn both_forms_of_log_probabilities_read_the_same_streamed_or_whole() {
        let columns = r#"{"choices": [{"text": "é", "finish_reason": "stop", "logprobs":
            {"tokens": ["é"], "token_logprobs": [-0.1000000000000001], "top_logprobs": [{"b": -2, "c": -1}]}}]}"#;
        let chat = r#": a comment

            data: {"choices": [{"delta": {"content": "é"}, "logprobs": {"content": [{"token": "é",
            data: "logprob": -0.1000000000000001, "top_logprobs": [{"token": "c", "logprob": -1}, {"token": "b", "logprob": -2}]}]}}]}

            event: message
            data:{"choices": [{"delta": {}, "finish_reason": "stop"}]}

            data: [DONE]"#;
        let chat = chat.lines().map(str::trim).collect::<Vec<_>>().join("\r\n");
        let top = vec![("c".into(), -1.0), ("b".into(), -2.0)];
        let steps = [Step { token: "é".into(), logprob: -0.1000000000000001, top }];
        for reply in [columns, &chat, &format!("\u{feff}{columns}")].map(|body| parse(body).unwrap()) {
            assert_eq!((reply.text.as_str(), &reply.steps[..]), ("é", &steps[..]));
        }
    }

    #[test]
    fn text_is_read_from_parts_and_tool_calls_and_odd_fields_are_passed_over() {
        let choices = [
            r#"{"message": {"content": [{"thinking": [{"text": "a"}]}, {"type": "text", "text": "b"}]}}"#,
            r#"{"message": {"reasoning": "a", "reasoning_content": "a", "content": "b"}, "finish_reason": "STOP"}"#,
            r#"{"message": {"tool_calls": [{"function": {"name": "a", "arguments": "b"}}]}, "finish_reason": "tool_calls"}"#,
            r#"{"index": null, "text": "ab", "logprobs": ["?"], "finish_reason": "length"}"#,
        ];
        for choice in choices {
            let body = format!(r#"{{"choices": [{choice}], "usage": {{"prompt_tokens": null}}, "error": null}}"#);
            assert_eq!(parse(&body).map(|reply| (reply.text, reply.steps)), Ok(("ab".into(), Vec::new())), "{choice}");
        }
    }

    #[test]
    fn a_stream_that_is_cut_anywhere_before_its_end_is_no_reply() {
        let stream = "data: {\"choices\":[{\"text\":\"a\"}]}\n\ndata: {\"choices\":[{\"text\":\"b\",\"finish_reason\":\"stop\"}]}";
        assert!((0..stream.len()).all(|end| parse(&stream[..end]).is_err()));
        assert_eq!(parse(stream).unwrap().text, "ab");
    }
}
