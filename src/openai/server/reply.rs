//! Turning the engine's events into a response. A whole response is one piece of each choice, and a stream is many.
//!
//! A piece is written as soon as it can be, and its events are dropped then.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::SystemTime;

use axum::body::Bytes;

use super::Shared;
use super::budget::{Account, Charge};
use super::call::{CompletionRequest, Endpoint};
use super::choice::{Answered, Gathered, Reading};
use super::error::Result;
use super::output::Output;
use super::wire::{Choice, Content, Form, Head, Logprobs, Message, ProcessedLogprobs, Usage};
use super::worker::Update;
use crate::engine::{Completion, Event};
use crate::receipt::{PromptLogprobs, Settings};
use crate::text::{Answer, Offsets};

/// Writing a piece from more bytes than this takes long enough for other streams to notice.
pub(super) const LARGE_PIECE: usize = 64 << 10;
/// About what a token takes in a list of log-probabilities.
const BYTES_PER_LOGPROB: usize = 24;

/// What writes the reply to one request, in the form of its endpoint.
pub(super) trait Reply: Send {
    fn is_complete(&self) -> bool;

    /// Whether [`push`](Self::push) would write so much, or wait so long, that it should be done off the HTTP thread.
    fn is_large(&self, update: &Update) -> bool;

    /// Takes what a step gave a choice. A stream's events are the same however the steps fell.
    fn push(&mut self, update: Update) -> Result<()>;

    /// The events of a stream that have been written since the last call, or a whole response once it is complete.
    /// Call it only once after the last update.
    fn take(&mut self) -> Result<VecDeque<Bytes>>;

    /// The number of a stream's next event, if its events are numbered.
    fn next_event_number(&self) -> Option<usize> {
        None
    }
}

/// The reply of a chat or a completion.
pub(super) struct ChoicesReply {
    shared: Arc<Shared>,
    request: Arc<CompletionRequest>,
    account: Account,
    id: String,
    /// The JSON of the response, and of each chunk, up to its first choice.
    head: Vec<u8>,
    choices: Vec<Progress>,
    unfinished: usize,
    /// The JSON of a chat's `prompt_logprobs`, which follow its choices.
    prompt_logprobs: VecDeque<Bytes>,
    output: Output,
    /// For `choices`.
    charge: Charge,
}

/// What is kept of one choice.
#[derive(Default)]
struct Progress {
    reading: Reading,
    /// The events that have yet to be written, less their text. Tokens are kept only for their log-probabilities.
    unwritten: Gathered,
    /// The part of its answer that has yet to be written. `unwritten` counts its bytes.
    answer: Answer,
    /// How many of its calls have been written.
    calls: usize,
    /// Where its next token starts. `None` until its first piece has been written.
    offsets: Option<Offsets>,
    /// Its JSON, which waits for the other choices of a whole response.
    written: VecDeque<Bytes>,
}

impl Progress {
    fn bytes(&self, request: &CompletionRequest) -> usize {
        self.unwritten.bytes + self.reading.bytes(request)
    }
}

impl ChoicesReply {
    pub fn new(shared: Arc<Shared>, request: Arc<CompletionRequest>, account: &Account) -> Result<Self> {
        // The scores of a prompt are sure to come, so a whole response that has no room for them is refused unstarted.
        if !request.stream {
            let scored = (0..request.choices()).filter(|&index| request.scores_prompt(index));
            let tokens: usize = scored.map(|index| request.choice(index).0.job.prompt_token_ids.len()).sum();
            account.check_could_hold(tokens * (request.top_logprobs() + 2) * BYTES_PER_LOGPROB)?;
        }
        let (prefix, object) = match request.endpoint {
            Endpoint::Completions => ("cmpl-", "text_completion"),
            _ if request.stream => ("chatcmpl-", "chat.completion.chunk"),
            _ => ("chatcmpl-", "chat.completion"),
        };
        let id = random_id(prefix)?;
        let head = Head {
            id: &id,
            object,
            created: unix_time(),
            model: shared.checkpoint.name(),
            system_fingerprint: &shared.fingerprint,
            seed: request.seed(),
            unapplied_settings: &shared.unapplied_settings,
        };
        let mut head = serde_json::to_vec(&head).expect("the head is plain data");
        head.pop();
        head.extend(br#","choices":["#);
        let unfinished = request.choices();
        let charge = account.charge(unfinished * size_of::<Progress>())?;
        let choices = (0..unfinished).map(|_| Progress::default()).collect();
        let (output, account, prompt_logprobs) = (Output::new(account.clone()), account.clone(), VecDeque::new());
        Ok(Self { shared, request, account, id, head, choices, unfinished, prompt_logprobs, output, charge })
    }

    fn gather(&mut self, index: usize, event: Event) -> Result<()> {
        let progress = &mut self.choices[index];
        for piece in progress.reading.push(&self.request, index, &event)? {
            progress.unwritten.bytes += 2 * piece.size();
            progress.answer.push(piece);
        }
        self.unfinished -= usize::from(matches!(event, Event::Finished { .. }));
        match event {
            Event::Text(_) => Ok(()),
            Event::Token(_) if self.request.logprobs.is_none() && !self.request.processed_logprobs => Ok(()),
            event => progress.unwritten.push(event),
        }
    }

    /// Ends the object, after its choices.
    fn write_usage(&mut self) -> Result<()> {
        let sum = |count: fn(&Reading) -> usize| self.choices.iter().map(|progress| count(&progress.reading)).sum();
        let (output, reasoning) = (sum(|reading| reading.tokens), sum(|reading| reading.reasoning_tokens));
        self.output.bytes(br#","usage":"#)?;
        self.output.json(&Usage::new(self.request.prompt_tokens(), output, reasoning))?;
        self.output.bytes(b"}")
    }

    fn whole_response(&mut self) -> Result<VecDeque<Bytes>> {
        let mut json = VecDeque::from([Bytes::from(mem::take(&mut self.head))]);
        for (index, progress) in self.choices.iter_mut().enumerate() {
            json.extend((index > 0).then_some(Bytes::from_static(b",")));
            json.append(&mut progress.written);
        }
        json.push_back(Bytes::from_static(b"]"));
        json.append(&mut self.prompt_logprobs);
        self.write_usage()?;
        json.extend(self.output.take()?);
        Ok(json)
    }

    /// Writes one server-sent event, if the choice has anything to show. JSON holds no line break, so it is one line.
    fn write_chunk(&mut self, index: usize) -> Result<()> {
        let progress = &mut self.choices[index];
        let has_opening = progress.offsets.is_none() && (self.request.echo || self.request.endpoint == Endpoint::Chat);
        let Completion { steps, finish, .. } = &progress.unwritten.completion;
        if !has_opening && steps.is_empty() && progress.answer == Answer::default() && finish.is_none() {
            progress.offsets.get_or_insert_with(|| self.request.choice(index).0.end.clone());
            return Ok(());
        }
        self.output.bytes(b"data: ")?;
        self.output.bytes(&self.head)?;
        self.write_piece(index)?;
        self.output.bytes(b"],\"usage\":null}\n\n")
    }

    /// Writes all of a choice that hasn't been written.
    fn write_piece(&mut self, index: usize) -> Result<()> {
        let Self { shared, request, account, id, choices, output, .. } = self;
        let (progress, prompt, tokenizer) = (&mut choices[index], request.choice(index).0, &shared.tokenizer);
        let Completion { prompt: prompt_scores, steps, finish, .. } = mem::take(&mut progress.unwritten).completion;
        let (mut answer, is_first) = (mem::take(&mut progress.answer), progress.offsets.is_none());
        let offsets = progress.offsets.get_or_insert_with(|| prompt.end.clone());
        let echo = prompt.echo.as_ref().filter(|_| is_first);
        if let Some(echo) = echo {
            answer.content.insert_str(0, &echo.text);
        }

        let scored = request.prompt_logprobs.filter(|_| request.scores_prompt(index));
        let mut prompt_logprobs = scored.map(|top| PromptLogprobs { tokenizer, scores: &prompt_scores, top });
        let (content, form) = if request.endpoint == Endpoint::Completions {
            let mut text_offset = echo.map(|echo| echo.offsets.clone()).unwrap_or_default();
            text_offset.extend(steps.iter().map(|step| offsets.push(&tokenizer.output_bytes(step.token))));
            let unscored = echo.map(|_| prompt.job.prompt_token_ids[0]);
            (Content::Text(&answer.content), Form::Completions { unscored, text_offset })
        } else if request.stream {
            (Content::Delta(Message::new(&answer, is_first, Some(progress.calls))), Form::Chat)
        } else {
            if let Some(list) = prompt_logprobs.take() {
                output.bytes(br#","prompt_logprobs":"#)?;
                output.json(&list)?;
                self.prompt_logprobs = output.take()?;
            }
            (Content::Message(Message::new(&answer, true, None)), Form::Chat)
        };
        progress.calls += answer.tool_calls.len();
        let answered = Answered { shared, request, account, id };
        let receipt = if finish.is_some() { progress.reading.receipt(answered, index)? } else { None };
        let scores = [if request.echo { &prompt_scores[..] } else { &[] }, &steps];
        output.json(&Choice {
            index,
            content,
            logprobs: request.logprobs.map(|top| Logprobs { tokenizer, scores, top, form }),
            prompt_logprobs,
            processed: request.processed_logprobs.then_some(ProcessedLogprobs {
                tokenizer,
                steps: &steps,
                top: request.logprobs,
            }),
            finish_reason: finish.map(|finish| Answer::finish_reason(finish.name(), progress.calls)),
            seed: Some(prompt.job.parameters.seed).filter(|&seed| seed != request.seed()),
            receipt,
        })
    }
}

impl Reply for ChoicesReply {
    fn is_complete(&self) -> bool {
        self.unfinished == 0
    }

    fn is_large(&self, update: &Update) -> bool {
        let (request, progress, ends) = (&self.request, &self.choices[update.choice], update.ends());
        let writes = ends || (request.stream && !matches!(update.events.last(), Some(Event::Prompt(_))));
        let has_prompt = (request.echo && progress.offsets.is_none()) || (request.receipt && ends);
        let events = update.charge.bytes() + if ends { progress.bytes(request) } else { progress.unwritten.bytes };
        let is_saved = ends && self.shared.receipts.is_some();
        is_saved || (writes && events + if has_prompt { request.bytes_per_prompt() } else { 0 } > LARGE_PIECE)
    }

    /// In a stream each token has its own chunk.
    fn push(&mut self, Update { choice: index, events, charge }: Update) -> Result<()> {
        let others = self.charge.bytes() - self.choices[index].bytes(&self.request);
        for event in events {
            if self.request.stream && matches!(event, Event::Token(_) | Event::Finished { .. }) {
                self.write_chunk(index)?;
            }
            self.gather(index, event)?;
        }
        let progress = &self.choices[index];
        if progress.unwritten.completion.finish.is_some() && !self.request.stream {
            self.write_piece(index)?;
            self.choices[index].written = self.output.take()?;
        } else if progress.offsets.is_some() {
            // Only a stream has begun by now, and an echoed prompt waits for all its scores.
            self.write_chunk(index)?;
        }
        drop(charge);
        self.charge.resize(others + self.choices[index].bytes(&self.request))
    }

    fn take(&mut self) -> Result<VecDeque<Bytes>> {
        if !self.request.stream {
            return self.whole_response();
        }
        if self.is_complete() {
            if self.request.stream_usage {
                self.output.bytes(b"data: ")?;
                self.output.bytes(&self.head)?;
                self.output.bytes(b"]")?;
                self.write_usage()?;
                self.output.bytes(b"\n\n")?;
            }
            self.output.bytes(b"data: [DONE]\n\n")?;
        }
        self.output.take()
    }
}

pub(super) fn random_id(prefix: &str) -> Result<String> {
    Ok(format!("{prefix}{:014x}{:014x}", Settings::random_seed()?, Settings::random_seed()?))
}

pub(super) fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
