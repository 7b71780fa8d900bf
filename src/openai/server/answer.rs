//! Turning the engine's events into a response. A whole response is one piece of each choice, and a stream is many.

use std::sync::Arc;
use std::time::SystemTime;

use serde::Serialize;

use super::Served;
use super::call::{Call, Endpoint};
use super::error::ApiError;
use crate::engine::{Completion, Event};
use crate::openai::wire::{Choice, Columns, DONE, Likeliest, Logprobs, Message, Scored, Usage};
use crate::ops::Outcome;
use crate::receipt::{Job, Settings};
use crate::text::{Prompt, Tokenizer};

type Result<T> = std::result::Result<T, ApiError>;

#[derive(Serialize)]
struct Envelope<'a> {
    id: &'a str,
    object: &'a str,
    created: u64,
    model: &'a str,
    system_fingerprint: &'a str,
    seed: u64,
    choices: &'a [Choice<f32>],
    usage: Option<Usage>,
}

/// One choice, and how much of it has been sent.
#[derive(Clone, Default)]
struct Progress {
    completion: Completion,
    opened: bool,
    sent_steps: usize,
    sent_bytes: usize,
    /// The characters of the prompt and of the tokens that have been sent.
    offset: usize,
}

pub(super) struct Answer {
    served: Arc<Served>,
    call: Call,
    id: String,
    created: u64,
    choices: Vec<Progress>,
    unfinished: usize,
}

impl Answer {
    pub fn new(served: Arc<Served>, call: Call) -> Result<Self> {
        let prefix = if call.endpoint == Endpoint::Chat { "chatcmpl" } else { "cmpl" };
        let id = format!("{prefix}-{:014x}{:014x}", Settings::random_seed()?, Settings::random_seed()?);
        let unfinished = call.choices();
        Ok(Self { served, call, id, created: unix_time(), choices: vec![Progress::default(); unfinished], unfinished })
    }

    pub fn is_complete(&self) -> bool {
        self.unfinished == 0
    }

    pub fn push(&mut self, index: usize, event: Event) -> Result<()> {
        self.unfinished -= usize::from(self.choices[index].completion.push(event)?);
        Ok(())
    }

    /// The whole response, once it is complete.
    pub fn into_json(mut self) -> Result<Vec<u8>> {
        let choices = (0..self.choices.len()).map(|index| self.piece(index)).collect::<Result<Vec<_>>>()?;
        let mut json = Vec::new();
        self.write(&choices, Some(self.usage()), &mut json);
        Ok(json)
    }

    /// Takes a step's events, and writes the stream's. Each token has its own chunk, however the steps fell.
    pub fn stream(&mut self, index: usize, events: Vec<Event>, out: &mut Vec<u8>) -> Result<()> {
        for event in events {
            if matches!(event, Event::Token(_) | Event::Finished { .. }) {
                self.write_chunk(index, out)?;
            }
            self.push(index, event)?;
        }
        // An echoed prompt waits for all its scores.
        if self.choices[index].opened {
            self.write_chunk(index, out)?;
        }
        if self.is_complete() {
            if self.call.stream_usage {
                write_event(out, |out| self.write(&[], Some(self.usage()), out));
            }
            write_event(out, |out| out.extend(DONE.as_bytes()));
        }
        Ok(())
    }

    fn write_chunk(&mut self, index: usize, out: &mut Vec<u8>) -> Result<()> {
        let Progress { completion, opened, sent_steps, sent_bytes, .. } = &self.choices[index];
        let has_opening = !opened && (self.call.echo || self.call.endpoint == Endpoint::Chat);
        let has_scores = self.call.logprobs.is_some() && *sent_steps < completion.steps.len();
        let has_news = has_opening || has_scores || *sent_bytes < completion.text.len() || completion.finish.is_some();
        let piece = self.piece(index)?;
        if has_news {
            write_event(out, |out| self.write(&[piece], None, out));
        }
        Ok(())
    }

    fn write(&self, choices: &[Choice<f32>], usage: Option<Usage>, out: &mut Vec<u8>) {
        let envelope = Envelope {
            id: &self.id,
            object: match self.call.endpoint {
                Endpoint::Chat if self.call.stream => "chat.completion.chunk",
                Endpoint::Chat => "chat.completion",
                Endpoint::Completions => "text_completion",
            },
            created: self.created,
            model: self.served.checkpoint.name(),
            system_fingerprint: &self.served.fingerprint,
            seed: self.call.jobs[0].parameters.seed,
            choices,
            usage,
        };
        serde_json::to_writer(out, &envelope).expect("a response is plain data");
    }

    fn usage(&self) -> Usage {
        let prompt_tokens = self.call.jobs.iter().map(|job| job.prompt_token_ids.len()).sum();
        let completion_tokens = self.choices.iter().map(|choice| choice.completion.steps.len()).sum();
        Usage { prompt_tokens, completion_tokens, total_tokens: prompt_tokens + completion_tokens }
    }

    /// All of a choice that hasn't been sent.
    fn piece(&mut self, index: usize) -> Result<Choice<f32>> {
        let Self { served, call, choices, .. } = self;
        let Progress { completion, opened, sent_steps, sent_bytes, offset } = &mut choices[index];
        let (job, sample) = call.choice(index);
        let is_first = !std::mem::replace(opened, true);
        let steps = &completion.steps[std::mem::replace(sent_steps, completion.steps.len())..];
        let new_text = &completion.text[std::mem::replace(sent_bytes, completion.text.len())..];

        let finish_reason = completion.finish.as_ref().map(|finish| finish.name().into());
        let mut piece = Choice { index, finish_reason, ..Choice::default() };
        if call.receipt && completion.finish.is_some() {
            piece.receipt = Some(job.sample(sample).receipt(&served.identity, completion)?.into());
        }
        if call.endpoint == Endpoint::Chat {
            let (role, content) = (is_first.then(|| "assistant".into()), Some(new_text.into()));
            *if call.stream { &mut piece.delta } else { &mut piece.message } =
                Some(Message { role, content, ..Message::default() });
            piece.logprobs = call.logprobs.map(|_| chat_logprobs(&served.tokenizer, steps));
            return Ok(piece);
        }
        let mut table = Table { tokenizer: &served.tokenizer, columns: Columns::default() };
        let mut text = String::new();
        if is_first && (call.echo || call.logprobs.is_some()) {
            let prompt = prompt_text(&served.tokenizer, job);
            *offset = prompt.chars().count();
            if call.echo {
                text = prompt;
                call.logprobs.inspect(|_| table.add_prompt(job.prompt_token_ids[0], &completion.prompt, *offset));
            }
        }
        piece.text = Some(text + new_text);
        piece.logprobs = call.logprobs.map(|_| table.with_output(steps, offset));
        Ok(piece)
    }
}

pub(super) fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// Writes one server-sent event. JSON holds no line break, so it is one line.
pub(super) fn write_event(out: &mut Vec<u8>, data: impl FnOnce(&mut Vec<u8>)) {
    out.extend(b"data: ");
    data(out);
    out.extend(b"\n\n");
}

fn prompt_text(tokenizer: &Tokenizer, job: &Job) -> String {
    if let Prompt::Text(text) = &job.prompt {
        return text.clone();
    }
    let bytes: Vec<u8> = job.prompt_token_ids.iter().flat_map(|&id| tokenizer.token_bytes(id)).collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// A token's text. One that holds part of a character is spelt like `bytes:\xe2\x80`, so that no two look the same.
fn spelling(bytes: &[u8]) -> String {
    let escaped = |_| bytes.iter().fold("bytes:".into(), |text: String, byte| text + &format!("\\x{byte:02x}"));
    str::from_utf8(bytes).map_or_else(escaped, String::from)
}

fn chat_logprobs(tokenizer: &Tokenizer, steps: &[Outcome]) -> Logprobs<f32> {
    let scored = |&(token, logprob): &(u32, f32)| {
        let bytes = tokenizer.token_bytes(token);
        Scored { token: spelling(&bytes), logprob: Some(logprob), bytes, top_logprobs: None }
    };
    let step = |step: &Outcome| Scored {
        top_logprobs: Some(step.top_logprobs.iter().map(scored).collect()),
        ..scored(&(step.token, step.logprob))
    };
    Logprobs::Chat { content: Some(steps.iter().map(step).collect()), refusal: () }
}

/// Log-probabilities in the form of `/completions`.
struct Table<'a> {
    tokenizer: &'a Tokenizer,
    columns: Columns<f32>,
}

impl Table<'_> {
    /// Adds a token that starts at `offset`, and returns how many characters begin in it.
    fn add(&mut self, token: u32, score: Option<&Outcome>, offset: usize) -> usize {
        let top = |score: &Outcome| -> Likeliest<f32> {
            // The token itself is always listed. Of two that are spelt alike, the later, likelier one stays.
            let listed = [(token, score.logprob)].into_iter().chain(score.top_logprobs.iter().rev().copied());
            listed.map(|(id, logprob)| (spelling(&self.tokenizer.token_bytes(id)), Some(logprob))).collect()
        };
        let bytes = self.tokenizer.token_bytes(token);
        self.columns.tokens.push(spelling(&bytes));
        self.columns.token_logprobs.push(score.map(|score| score.logprob));
        self.columns.top_logprobs.get_or_insert_default().push(score.map(top));
        self.columns.text_offset.push(offset);
        bytes.iter().filter(|&&byte| byte & 0xC0 != 0x80).count()
    }

    fn add_prompt(&mut self, first: u32, scores: &[Outcome], characters: usize) {
        let mut end = self.add(first, None, 0);
        for score in scores {
            end += self.add(score.token, Some(score), end);
        }
        // A tokenizer may put a start token or a space before the text.
        let excess = end.saturating_sub(characters);
        self.columns.text_offset.iter_mut().for_each(|offset| *offset = offset.saturating_sub(excess));
    }

    fn with_output(mut self, steps: &[Outcome], offset: &mut usize) -> Logprobs<f32> {
        self.columns.top_logprobs.get_or_insert_default();
        for step in steps {
            let characters = self.add(step.token, Some(step), *offset);
            // A special token adds no text to an output.
            *offset += if self.tokenizer.decode(&[step.token]).is_empty() { 0 } else { characters };
        }
        Logprobs::Columns(self.columns)
    }
}
