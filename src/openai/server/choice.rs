//! What every kind of reply makes of one choice's events: the pieces of its answer, and its receipt.

use std::mem;

use super::Shared;
use super::budget::Account;
use super::call::CompletionRequest;
use super::error::Result;
use super::output::Output;
use super::receipts::Line;
use super::worker::heap_bytes;
use crate::engine::{Completion, Event};
use crate::ops::Outcome;
use crate::receipt::Receipt;
use crate::text::{AnswerReader, Piece};

/// Events, with the memory that they take.
#[derive(Default)]
pub(super) struct Gathered {
    pub completion: Completion,
    pub bytes: usize,
}

impl Gathered {
    pub fn push(&mut self, event: Event) -> Result<()> {
        // A list that grows has up to as much room again.
        self.bytes += match &event {
            Event::Text(text) => 2 * text.len(),
            _ => 2 * size_of::<Outcome>() + heap_bytes(&event),
        };
        Ok(self.completion.push(event).map(drop)?)
    }
}

#[derive(Default)]
pub(super) struct Reading {
    /// It is there from the first token to the last, if the answer can be more than its text.
    reader: Option<Box<AnswerReader>>,
    /// All the events, if there is to be a receipt.
    for_receipt: Gathered,
    pub tokens: usize,
    pub reasoning_tokens: usize,
}

impl Reading {
    /// What an event adds to the answer of the choice at `index`.
    pub fn push(&mut self, request: &CompletionRequest, index: usize, event: &Event) -> Result<Vec<Piece>> {
        if request.digests && !matches!(event, Event::Prompt(_)) {
            self.for_receipt.push(event.clone())?;
        }
        self.tokens += usize::from(matches!(event, Event::Token(_)));
        Ok(match (event, &request.choice(index).0.reader) {
            (Event::Failed(error), _) => return Err(error.clone().into()),
            (Event::Text(text), None) => vec![Piece::Content(text.clone())],
            (Event::Token(outcome), Some(unused)) => {
                let reader = self.reader.get_or_insert_with(|| unused.clone());
                let pieces = reader.push(outcome.token);
                self.reasoning_tokens = reader.reasoning_tokens();
                pieces
            }
            (Event::Finished { .. }, _) => self.reader.take().map(|mut reader| reader.finish()).unwrap_or_default(),
            _ => Vec::new(),
        })
    }

    pub fn bytes(&self, request: &CompletionRequest) -> usize {
        let of_reader = |reader: &AnswerReader| size_of::<AnswerReader>() + request.stop_bytes + reader.held_bytes();
        self.for_receipt.bytes + self.reader.as_deref().map_or(0, of_reader)
    }

    /// Appends a finished choice's receipt to the server's file, and returns it if the request asked for it.
    pub fn receipt(&mut self, answered: Answered, index: usize) -> Result<Option<Receipt>> {
        let Answered { shared, request, account, id } = answered;
        if !request.digests {
            return Ok(None);
        }
        let ((prompt, sample), whole) = (request.choice(index), mem::take(&mut self.for_receipt).completion);
        let receipt = prompt.job.sample(sample).receipt(&shared.identity, &whole)?;
        if let Some(file) = &shared.receipts {
            let message = prompt.reader.clone().map(|reader| reader.read(&receipt.token_ids));
            let mut line = Output::new(account.clone());
            line.json(&Line { id, index, system_fingerprint: &shared.fingerprint, receipt: &receipt, message })?;
            line.bytes(b"\n")?;
            file.append(line.take()?)?;
        }
        Ok(request.receipt.then_some(receipt))
    }
}

/// The request that a choice belongs to, with its response's id.
#[derive(Clone, Copy)]
pub(super) struct Answered<'a> {
    pub shared: &'a Shared,
    pub request: &'a CompletionRequest,
    pub account: &'a Account,
    pub id: &'a str,
}
