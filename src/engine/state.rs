//! One request in progress: which rows it needs next, and what it makes of their logits.
//!
//! The row at position p takes `tokens[p]` and gives the logits for position p + 1.

use std::borrow::Cow;

use super::chooser::Chooser;
use super::draft::Drafter;
use super::pages::{PageManager, PrefixHash};
use super::{Event, Finish, Request, Slot};
use crate::Result;
use crate::numerics::digest::Digest;
use crate::ops::{Outcome, PAGE, Pick, Readout};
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
    /// The whole expected output; empty once it has proved wrong.
    expected: Vec<u32>,
    drafter: Option<Drafter>,
    /// The hashes of the first pages, if it uses the prefix cache.
    hashes: Option<Vec<PrefixHash>>,
    cache_scope: PrefixHash,
    /// How many of its pages the prefix cache has been offered.
    published: usize,

    /// The rows that are in the cache.
    pub computed: usize,
    pub pages: Vec<u32>,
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
            expected: request.expected,
            drafter: request.speculation.then(Drafter::new),
            hashes: request.prefix_cache.then(Vec::new),
            cache_scope: PrefixHash(request.cache_scope),
            published: 0,
            computed: 0,
            pages: Vec::new(),
            draft: Vec::new(),
            preempted: false,
            tokens: request.prompt,
        }
    }

    /// The rows that are needed and whose tokens are known. The last token of all needs no row.
    pub fn known_rows(&self) -> usize {
        self.tokens.len().min(self.max_len - 1)
    }

    /// Whether it goes one row at a time.
    pub fn is_decoding(&self) -> bool {
        self.output_len() > 0 && self.computed + 1 == self.tokens.len() && self.expected.len() <= self.output_len()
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

    /// Starts again from the longest prefix in the cache, and returns the hash of the first page that it lacked.
    pub fn take_cached_prefix(&mut self, pages: &mut PageManager) -> Option<PrefixHash> {
        self.extend_hashes(self.tokens.len());
        // The cache holds no logits, so a row whose logits are wanted is computed again.
        let usable = self.hashes.as_deref().map_or(&[][..], |hashes| &hashes[..self.next_readout / PAGE]);
        self.pages = usable.iter().map_while(|hash| pages.share(hash)).collect();
        (self.published, self.computed) = (self.pages.len(), self.pages.len() * PAGE);
        usable.get(self.pages.len()).copied()
    }

    /// Whether it has yet to publish `hash`, as its page number `index`.
    pub fn will_publish(&self, index: usize, hash: PrefixHash) -> bool {
        self.published <= index && self.hashes.as_ref().is_some_and(|hashes| hashes.get(index) == Some(&hash))
    }

    /// Offers its full pages to the prefix cache.
    pub fn publish(&mut self, pages: &mut PageManager) {
        self.extend_hashes(self.computed);
        let Some(hashes) = &self.hashes else { return };
        let full = self.computed / PAGE;
        for (&page, &hash) in self.pages.iter().zip(hashes).take(full).skip(self.published) {
            pages.publish(page, hash);
        }
        self.published = full;
    }

    fn extend_hashes(&mut self, positions: usize) {
        let Some(hashes) = &mut self.hashes else { return };
        for tokens in self.tokens[..positions].chunks_exact(PAGE).skip(hashes.len()) {
            hashes.push(hashes.last().unwrap_or(&self.cache_scope).next(tokens));
        }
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
            ahead.as_ref().map_or(Pick::Given(0), |ahead| Pick::Sample(ahead.draw()))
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
        self.computed = confirmed;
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
