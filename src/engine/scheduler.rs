//! Choosing the rows of each step. The oldest request always goes first, so none starves.

use std::collections::BTreeMap;

use super::job::Job;
use super::pages::Pages;
use super::{Counters, Limits, RequestId, Slot};
use crate::ops::PAGE;

pub(super) struct Scheduler {
    pub limits: Limits,
    pub pages: Pages,
    /// Each of these holds the pages for all its computed rows. A waiting request holds none.
    pub running: BTreeMap<RequestId, Box<Job>>,
    pub waiting: BTreeMap<RequestId, Box<Job>>,
    pub counters: Counters,
}

/// The step that is being put together.
struct Plan {
    slots: Vec<Slot>,
    /// The rows of prefill that it can still take.
    prefill: usize,
}

impl Scheduler {
    pub fn new(limits: Limits, pages: usize) -> Self {
        let (running, waiting) = Default::default();
        Self { limits, pages: Pages::new(pages), running, waiting, counters: Counters::default() }
    }

    /// The slots of the next step, with their pages reserved and their drafts made.
    pub fn schedule(&mut self) -> Vec<Slot> {
        let Limits { max_batch, chunk, mixed_chunk, .. } = self.limits;
        let decoding = self.running.values().take(max_batch).any(|job| job.is_decoding());
        let mut plan = Plan { slots: Vec::new(), prefill: if decoding { mixed_chunk.min(chunk) } else { chunk } };

        let preemptions = self.counters.preemptions;
        for id in self.running.keys().copied().take(max_batch).collect::<Vec<_>>() {
            if self.make_room(id) {
                self.add(&mut plan, Slot { id, start: 0, rows: 0, drafts: 0, cached: 0, resumed: false });
            }
        }
        while self.counters.preemptions == preemptions && plan.prefill > 0 && self.running.len() < max_batch {
            let Some(slot) = self.admit() else { break };
            self.add(&mut plan, slot);
        }
        self.speculate(&mut plan.slots);
        plan.slots
    }

    /// Takes a request out, and frees its pages.
    pub fn remove(&mut self, id: RequestId) -> Option<Box<Job>> {
        let mut job = self.running.remove(&id).or_else(|| self.waiting.remove(&id))?;
        self.pages.release(&mut job.pages, 0);
        Some(job)
    }

    /// Sends a running request back to wait. It keeps its tokens, and will compute their keys and values again.
    pub fn preempt(&mut self, id: RequestId) -> bool {
        let Some(mut job) = self.running.remove(&id) else { return false };
        self.pages.release(&mut job.pages, 0);
        job.preempted = true;
        self.waiting.insert(id, job);
        self.counters.preemptions += 1;
        true
    }

    /// Gives a request pages for all its known rows, at the cost of the newest requests. False if it was one of them.
    fn make_room(&mut self, id: RequestId) -> bool {
        while let Some(rows) = self.running.get(&id).map(|job| job.known_rows()) {
            if self.reserve(id, rows) == rows {
                return true;
            }
            let (&newest, _) = self.running.last_key_value().expect("this request is running");
            self.preempt(newest);
        }
        false
    }

    /// Gives a running request pages for up to `positions`, and returns how many of those it has room for.
    fn reserve(&mut self, id: RequestId, positions: usize) -> usize {
        let is_oldest = self.running.keys().next() == Some(&id);
        let available = self.available_pages(is_oldest);
        let held = &mut self.running.get_mut(&id).expect("only a running request has pages").pages;
        for _ in 0..positions.div_ceil(PAGE).saturating_sub(held.len()).min(available) {
            held.push(self.pages.allocate(self.limits.idle_positions / PAGE));
        }
        positions.min(held.len() * PAGE)
    }

    fn available_pages(&self, for_oldest: bool) -> usize {
        let limit = if for_oldest { usize::MAX } else { self.limits.cache_positions / PAGE };
        limit.min(self.pages.capacity()).saturating_sub(self.pages.in_use())
    }

    /// Starts the oldest waiting request, if there are pages for it.
    fn admit(&mut self) -> Option<Slot> {
        let (id, mut job) = self.waiting.pop_first()?;
        let missing = job.take_cached_prefix(&mut self.pages);
        // Samples of one prompt arrive together. One computes it, and the others wait to share it.
        let on_its_way = missing.is_some_and(|key| self.running.values().any(|other| other.owes(job.pages.len(), key)));
        // A page to spare for each running request keeps the newcomer from being preempted at once.
        let needed = job.known_rows().div_ceil(PAGE) - job.pages.len() + self.running.len();
        if on_its_way || needed > self.available_pages(self.running.is_empty()) {
            self.pages.release(&mut job.pages, 0);
            self.waiting.insert(id, job);
            return None;
        }
        let slot = Slot { id, start: 0, rows: 0, drafts: 0, cached: job.computed, resumed: job.preempted };
        self.counters.cached_tokens += slot.cached as u64;
        let rows = job.known_rows();
        self.running.insert(id, job);
        self.reserve(id, rows);
        Some(slot)
    }

    /// Adds a request's known rows, and then its expected ones, as far as the step's share of prefill goes.
    fn add(&mut self, plan: &mut Plan, slot: Slot) {
        let job = &self.running[&slot.id];
        let (start, known) = (job.computed, job.known_rows());
        let (mut rows, mut expected) = (1, Vec::new());
        if !job.is_decoding() {
            rows = plan.prefill.min(known - start);
            plan.prefill -= rows;
            expected = job.expected(plan.prefill);
        }
        let mut slot = Slot { start, rows, ..slot };
        plan.prefill -= self.set_draft(&mut slot, expected);
        if rows > 0 {
            plan.slots.push(slot);
        }
    }

    /// Spends the rows that a small step has to spare on guesses.
    fn speculate(&mut self, slots: &mut [Slot]) {
        let mut spare = self.limits.draft_rows.saturating_sub(slots.iter().map(|slot| slot.rows).sum());
        for slot in slots {
            let job = self.running.get_mut(&slot.id).expect("a slot's request is running");
            if spare > 0 && job.is_decoding() {
                let guess = job.guess(spare);
                spare -= self.set_draft(slot, guess);
            }
        }
    }

    /// Puts as much of `draft` after a slot's rows as there are pages for, and returns how much. It preempts nobody.
    fn set_draft(&mut self, slot: &mut Slot, mut draft: Vec<u32>) -> usize {
        let end = slot.start + slot.rows;
        draft.truncate(self.reserve(slot.id, end + draft.len()) - end);
        slot.drafts = draft.len();
        slot.rows += slot.drafts;
        self.running.get_mut(&slot.id).expect("a slot's request is running").draft = draft;
        slot.drafts
    }
}
