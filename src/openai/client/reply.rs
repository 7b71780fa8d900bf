//! Reading a completion, streamed or whole. Only one that provably reached its end is a reply.

use std::ops::Range;
use std::time::Instant;

use serde::Deserialize;
use serde_json::Value;

use super::{Fault, Secrets};
use crate::openai::wire::{Choice, Columns, DONE, Logprobs, Scored, Usage};

/// What servers call a completion that ran its course. Others, such as `abort`, were cut short by something else.
const NATURAL_ENDS: [&str; 8] =
    ["stop", "length", "eos", "eos_token", "end_turn", "stop_sequence", "max_tokens", "model_length"];

/// One finished completion.
#[derive(Debug)]
pub(crate) struct Reply {
    /// The answer, after any reasoning.
    pub text: String,
    /// Empty unless the server gave log-probabilities.
    pub steps: Vec<Step>,
    pub prompt_tokens: Option<usize>,
    pub fingerprint: Option<String>,
    /// When the attempt that succeeded was in flight.
    pub in_flight: Range<Instant>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Step {
    pub token: String,
    pub logprob: f64,
    /// The likeliest tokens in rank order, and by their text among equals.
    pub top: Vec<(String, f64)>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Chunk {
    choices: Option<Vec<Choice<f64>>>,
    usage: Option<Usage>,
    system_fingerprint: Option<String>,
    error: Option<Value>,
}

impl Reply {
    pub(super) fn parse(body: &[u8], sent: Instant, secrets: &Secrets) -> Result<Self, Fault> {
        let in_flight = sent..Instant::now();
        let mut reply =
            Self { text: String::new(), steps: Vec::new(), prompt_tokens: None, fingerprint: None, in_flight };
        let malformed = || Fault::broken("the response is not in the OpenAI protocol's format");
        let mut end = None;
        for data in payloads(str::from_utf8(body).map_err(|_| malformed())?) {
            let chunk: Chunk = serde_json::from_str(&data).map_err(|_| malformed())?;
            if chunk.error.is_some() {
                return Err(Fault::broken(format!(
                    "the server reported: {}",
                    secrets.quote(&complaint(data.as_bytes()))
                )));
            }
            let prompt_tokens = chunk.usage.map(|usage| usage.prompt_tokens).filter(|&tokens| tokens > 0);
            reply.prompt_tokens = prompt_tokens.or(reply.prompt_tokens);
            reply.fingerprint = reply.fingerprint.or_else(|| chunk.system_fingerprint.map(|text| secrets.quote(&text)));
            for mut choice in chunk.choices.into_iter().flatten() {
                end = choice.finish_reason.take().filter(|reason| !reason.is_empty()).or(end);
                reply.add(choice, secrets);
            }
        }
        reply.text = secrets.hide(&reply.text);
        match end {
            None => Err(Fault::broken("the response ended before the completion did")),
            Some(reason) if NATURAL_ENDS.contains(&reason.as_str()) => Ok(reply),
            Some(reason) => Err(Fault::broken(format!("the completion was cut short: {}", secrets.quote(&reason)))),
        }
    }

    fn add(&mut self, choice: Choice<f64>, secrets: &Secrets) {
        let message = choice.delta.or(choice.message).unwrap_or_default();
        let texts = [message.reasoning_content.or(message.reasoning), message.content.or(choice.text), message.refusal];
        self.text.extend(texts.into_iter().flatten());

        let mut add = |token: String, logprob: Option<f64>, top: Vec<(String, Option<f64>)>| {
            let mut top: Vec<_> = top.into_iter().filter_map(|(token, p)| Some((secrets.hide(&token), p?))).collect();
            top.sort_by(|a, b| b.1.total_cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
            self.steps.extend(logprob.map(|logprob| Step { token, logprob, top }));
        };
        match choice.logprobs {
            Some(Logprobs::Chat { content, .. }) => {
                for Scored { token, logprob, top_logprobs, .. } in content.into_iter().flatten() {
                    add(
                        token,
                        logprob,
                        top_logprobs.into_iter().flatten().map(|top| (top.token, top.logprob)).collect(),
                    );
                }
            }
            Some(Logprobs::Columns(Columns { tokens, token_logprobs, top_logprobs, .. })) => {
                let mut tops = top_logprobs.into_iter().flatten();
                for (token, logprob) in tokens.into_iter().zip(token_logprobs) {
                    add(token, logprob, tops.next().flatten().into_iter().flatten().collect());
                }
            }
            None => {}
        }
    }
}

/// The data of each server-sent event, or the body itself if the server didn't stream.
fn payloads(body: &str) -> Vec<String> {
    let body = body.trim_start_matches('\u{feff}');
    if body.trim_start().starts_with('{') {
        return vec![body.into()];
    }
    let lines: Vec<&str> = body.lines().collect();
    let data =
        |event: &[&str]| event.iter().filter_map(|line| line.strip_prefix("data:")).collect::<Vec<_>>().join("\n");
    let events = lines.split(|line| line.is_empty()).map(data).filter(|data| !data.trim().is_empty());
    events.take_while(|data| data.trim() != DONE).collect()
}

/// The message in the body of an error.
pub(super) fn complaint(body: &[u8]) -> String {
    let Ok(json) = serde_json::from_slice::<Value>(body) else { return String::from_utf8_lossy(body).into() };
    let message = [&json["error"]["message"], &json["error"], &json["message"]].into_iter().find_map(Value::as_str);
    message.map_or_else(|| json.to_string(), String::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(body: &str) -> Result<Reply, Fault> {
        Reply::parse(body.as_bytes(), Instant::now(), &Secrets::default())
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
    fn a_stream_that_is_cut_anywhere_before_its_end_is_no_reply() {
        let stream = "data: {\"choices\":[{\"text\":\"a\"}]}\n\ndata: {\"choices\":[{\"text\":\"b\",\"finish_reason\":\"stop\"}]}";
        assert!((0..stream.len()).all(|end| parse(&stream[..end]).is_err()));
        assert_eq!(parse(stream).unwrap().text, "ab");
    }
}
