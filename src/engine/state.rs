//! One request in progress: which rows it needs next, and what it makes of their logits.
//!
//! The row at position p takes `tokens[p]` and gives the logits for position p + 1.

use std::borrow::Cow;

use super::chooser::Chooser;
use super::draft::Drafter;
use super::holding::Holding;
use super::pools::Pools;
use super::{Event, Finish, Request, Slot};
use crate::Result;
use crate::numerics::digest::Digest;
use crate::ops::{Outcome, Pick, Readout};
use crate::text::TextStream;

pub(super) struct RequestState {
    /// The prompt, then the output so far.
    tokens: Vec<u32>,
    prompt_len: usize,
    /// The most that `tokens` may grow to.
    max_len: usize,
    /// The first row whose logits are still wanted.
    next_readout: usize,
    chooser: Chooser,
    text: TextStream,
    digest: Option<Digest>,
    top_logprobs: usize,
    processed_logprobs: bool,
    /// The whole expected output; empty once it has proved wrong.
    expected: Vec<u32>,
    drafter: Option<Drafter>,
    /// The rows of a guess that were right, but must be computed again for the recurrent state after them.
    behind: usize,

    /// The rows that are in the cache.
    pub computed: usize,
    pub holding: Holding,
    /// The unconfirmed tokens that follow `tokens` in this step.
    pub draft: Vec<u32>,
    pub preempted: bool,
}

impl RequestState {
    /// `request` has a prompt that fits `context`.
    pub fn new(request: Request, context: usize, chooser: Chooser, text: TextStream) -> Self {
        let prompt_len = request.prompt.len();
        Self {
            prompt_len,
            max_len: prompt_len.saturating_add(request.max_tokens).min(context),
            next_readout: if request.score_prompt { 0 } else { prompt_len - 1 },
            chooser,
            text,
            digest: request.digests.then(|| Digest::of_prompt(&request.prompt)),
            top_logprobs: request.top_logprobs,
            processed_logprobs: request.processed_logprobs,
            expected: request.expected,
            drafter: request.speculation.then(Drafter::new),
            behind: 0,
            computed: 0,
            holding: Holding::new(prompt_len, request.prefix_cache, request.cache_scope),
            draft: Vec::new(),
            preempted: false,
            tokens: request.prompt,
        }
    }

    /// The rows that are needed and whose tokens are known. The last token of all needs no row.
    pub fn known_rows(&self) -> usize {
        self.tokens.len().min(self.most_rows())
    }

    /// The rows that it needs unless its output ends early.
    pub fn most_rows(&self) -> usize {
        self.max_len - 1
    }

    /// Whether it goes one token at a time.
    pub fn is_decoding(&self) -> bool {
        let is_at_the_end = self.computed + self.behind + 1 == self.tokens.len();
        self.output_len() > 0 && is_at_the_end && self.expected.len() <= self.output_len()
    }

    /// Whether `slot` ends by sampling one token, with no draft in it and no expected token after it.
    pub fn samples_only_next(&self, slot: &Slot) -> bool {
        slot.drafts == 0 && slot.start + slot.rows == self.tokens.len() && self.expected.len() <= self.output_len() + 1
    }

    /// Whether the row at `position` is needed, unless the output ends early.
    pub fn needs_row(&self, position: usize) -> bool {
        position + 1 < self.max_len
    }

    fn output_len(&self) -> usize {
        self.tokens.len() - self.prompt_len
    }

    fn draft_room(&self, room: usize) -> usize {
        room.min(self.max_len - 1 - self.known_rows())
    }

    /// Up to `room` of the tokens that the caller expects next.
    pub fn expected(&self, room: usize) -> Vec<u32> {
        self.expected.iter().skip(self.output_len()).take(self.draft_room(room)).copied().collect()
    }

    /// Up to `room` tokens that its context suggests.
    pub fn guess(&mut self, room: usize) -> Vec<u32> {
        let room = self.draft_room(room);
        self.drafter.as_mut().map_or_else(Vec::new, |drafter| drafter.draft(&self.tokens, room))
    }

    /// Starts again from the longest prefix in the cache.
    pub fn take_cached_prefix(&mut self, pools: &mut Pools) {
        self.holding.hash(&self.tokens);
        // The cache holds no logits, so a row whose logits are wanted is computed again.
        (self.computed, self.behind) = (self.holding.take_prefix(pools, self.next_readout), 0);
    }

    /// Whether a running request is computing more of the prefix that this one has just taken.
    pub fn awaits(&self, other: &Self) -> bool {
        self.holding.awaits(&other.holding, other.computed, self.next_readout)
    }

    /// Settles what it holds of the cache, after [`advance`](Self::advance).
    pub fn settle(&mut self, pools: &mut Pools, slot: &Slot, has_logits: bool) {
        let right = self.computed;
        self.holding.hash(&self.tokens[..right]);
        self.computed = self.holding.settle(pools, slot, right);
        self.behind = self.behind.min(right - self.computed);
        // Only good logits show that the keys and values before them are finite.
        if has_logits {
            self.holding.publish(pools, self.computed);
        }
        let known = self.known_rows();
        self.holding.trim(pools, self.computed, known);
    }

    /// The input of each row of `slot`.
    pub fn inputs(&self, slot: &Slot) -> impl Iterator<Item = u32> {
        self.tokens[slot.start..].iter().chain(&self.draft).take(slot.rows).copied()
    }

    /// What to read from the last rows of `slot`.
    pub fn readouts(&self, slot: &Slot) -> Vec<Readout> {
        // The chooser as it will be if the drafts up to the present row are right; `None` if they can't be.
        let mut ahead = Some(Cow::Borrowed(&self.chooser));
        let mut pick = |row: usize| {
            if let Some(&known) = self.tokens.get(row + 1) {
                return Pick::Given(known);
            }
            if let Some(drafted) = row.checked_sub(self.tokens.len()).map(|index| self.draft[index]) {
                ahead.take_if(|ahead| !ahead.may_continue_with(drafted) || ahead.to_mut().accept(drafted).is_err());
            }
            match ahead.as_ref().map(|ahead| ahead.draw()) {
                None => Pick::Given(0),
                Some(draw) if self.processed_logprobs => Pick::Processed { draw, given: None },
                Some(draw) => Pick::Sample(draw),
            }
        };
        let readout = |row| Readout { pick: pick(row), top_logprobs: self.top_logprobs, digest: self.digest.is_some() };
        (self.next_readout..slot.start + slot.rows).map(readout).collect()
    }

    /// Takes the outcomes of `slot`'s readouts, up to the first wrong draft. Returns why it has ended, if it has.
    ///
    /// A row's logits don't depend on the rows beside it, so while drafts are right this is plain decoding.
    pub fn advance(
        &mut self,
        slot: &Slot,
        outcomes: Vec<Result<Outcome>>,
        emit: &mut impl FnMut(Event),
    ) -> Result<Option<Finish>> {
        let was_guess = self.is_decoding() && slot.drafts > 0;
        let mut draft = std::mem::take(&mut self.draft).into_iter();
        let confirmed = slot.start + slot.rows - slot.drafts;
        (self.computed, self.behind) = (confirmed, if was_guess { slot.drafts } else { 0 });
        for outcome in outcomes {
            let outcome = outcome?;
            self.next_readout += 1;
            if self.next_readout < self.prompt_len {
                emit(Event::Prompt(outcome));
                continue;
            }
            let token = outcome.token;
            if let Some(reason) = self.push(outcome, emit) {
                return Ok(Some(reason));
            }
            if !self.has_read_all() {
                self.chooser.accept(token)?;
            }
            if draft.next() != Some(token) {
                break;
            }
            self.computed += 1;
        }
        if let Some(drafter) = self.drafter.as_mut().filter(|_| was_guess) {
            drafter.learn(slot.drafts, self.computed - confirmed);
        }
        Ok(self.has_read_all().then_some(Finish::Length))
    }

    /// Whether no row is left to read.
    pub fn has_read_all(&self) -> bool {
        self.next_readout + 1 == self.max_len
    }

    fn push(&mut self, outcome: Outcome, emit: &mut impl FnMut(Event)) -> Option<Finish> {
        let token = outcome.token;
        if self.expected.get(self.output_len()) != Some(&token) {
            self.expected.clear();
        }
        self.tokens.push(token);
        self.digest = self.digest.zip(outcome.digest).map(|(run, step)| run.chain(step, token));
        emit(Event::Token(outcome));
        if self.chooser.is_end(token) {
            self.text.push_end_token(token);
            return Some(Finish::EndToken);
        }
        let text = if self.chooser.owes_tokens() { self.text.push_past_stops(token) } else { self.text.push(token) };
        emit_text(text, emit);
        self.text.stopped().then_some(Finish::Stop)
    }

    /// Gives out the text that was held back, and the last event.
    pub fn finish(mut self, reason: Finish, emit: &mut impl FnMut(Event)) {
        emit_text(self.text.finish(), emit);
        let reason = if self.text.stopped() { Finish::Stop } else { reason };
        emit(Event::Finished { reason, digest: self.digest });
    }
}

fn emit_text(text: String, emit: &mut impl FnMut(Event)) {
    if !text.is_empty() {
        emit(Event::Text(text));
    }
}
