//! Choosing the rows of each step. The oldest request always goes first, so none starves.

use std::collections::BTreeMap;

use super::holding::Shortage;
use super::pools::{Allowance, Pools};
use super::state::RequestState;
use super::{Counters, Limits, RequestId, Slot};

pub(super) struct Scheduler {
    pub limits: Limits,
    pub pools: Pools,
    /// Each of these holds the state of its computed rows. A waiting request holds none.
    pub running: BTreeMap<RequestId, Box<RequestState>>,
    pub waiting: BTreeMap<RequestId, Box<RequestState>>,
    pub counters: Counters,
    /// Whether the latest step left a request waiting for want of a window's pages or a slot.
    pub is_crowded: bool,
}

/// The step that is being put together.
struct Schedule {
    slots: Vec<Slot>,
    /// The rows of prefill that it can still take.
    prefill_budget: usize,
}

impl Scheduler {
    pub fn new(limits: Limits, pools: Pools) -> Self {
        let (running, waiting) = Default::default();
        Self { limits, pools, running, waiting, counters: Counters::default(), is_crowded: false }
    }

    /// The slots of the next step, with their pages reserved and their drafts made.
    pub fn schedule(&mut self) -> Vec<Slot> {
        let Limits { max_batch, chunk, mixed_chunk, .. } = self.limits;
        let decoding = self.running.values().take(max_batch).any(|state| state.is_decoding());
        let mut schedule =
            Schedule { slots: Vec::new(), prefill_budget: if decoding { mixed_chunk.min(chunk) } else { chunk } };

        let preemptions = self.counters.preemptions;
        self.is_crowded = false;
        // All get what they must have before any gets a chunk or a draft.
        let mut ids: Vec<_> = self.running.keys().copied().take(max_batch).collect();
        ids.retain(|&id| self.make_room(id));
        for id in ids {
            self.add(&mut schedule, Slot { id, start: 0, rows: 0, drafts: 0, cached: 0, resumed: false });
        }
        while self.counters.preemptions == preemptions && schedule.prefill_budget > 0 && self.running.len() < max_batch
        {
            let Some(slot) = self.admit() else { break };
            self.add(&mut schedule, slot);
        }
        self.speculate(&mut schedule.slots);
        if self.pools.slots.is_some() {
            for slot in &schedule.slots {
                let (state, pools, allowance) = self.request(slot.id);
                state.holding.plan_snapshots(pools, allowance, slot);
            }
        }
        schedule.slots
    }

    /// For each of `slots`, whose tokens aren't known yet, its request's slot in the next step if it needs one. That is
    /// one more row, with its room reserved.
    ///
    /// `None` if the next step could do better by waiting for the tokens: with a new request, a prefill or a guess.
    pub fn schedule_ahead(&mut self, slots: &[Slot]) -> Option<Vec<Option<Slot>>> {
        let may_guess = slots.len() < self.limits.draft_rows;
        let (mut next, mut running) = (Vec::with_capacity(slots.len()), 0);
        for slot in slots {
            let start = slot.start + slot.rows;
            let Some(state) = self.running.get_mut(&slot.id) else {
                next.push(None);
                continue;
            };
            // A context that suggests a guess now is likely to suggest one after the next token too.
            if !state.samples_only_next(slot) || (may_guess && !state.guess(1).is_empty()) {
                return None;
            }
            running += 1;
            let decode = Slot { id: slot.id, start, rows: 1, drafts: 0, cached: 0, resumed: false };
            next.push(state.needs_row(start).then_some(decode));
        }
        let rows = next.iter().flatten().count();
        let could_admit = !self.waiting.is_empty() && rows < self.limits.max_batch;
        if rows == 0 || running < self.running.len() || could_admit {
            return None;
        }
        let has_room = |slot: &Slot| {
            let (state, pools, allowance) = self.request(slot.id);
            state.holding.plan_tentative(pools, allowance, slot.start, slot.start + 1) > slot.start
        };
        next.iter().flatten().all(has_room).then_some(next)
    }

    /// Takes a request out, and frees its pages.
    pub fn remove(&mut self, id: RequestId) -> Option<Box<RequestState>> {
        let mut state = self.running.remove(&id).or_else(|| self.waiting.remove(&id))?;
        state.holding.release(&mut self.pools);
        Some(state)
    }

    /// Sends a running request back to wait. It keeps its tokens, and will compute their state again.
    pub fn preempt(&mut self, id: RequestId) -> bool {
        let Some(mut state) = self.running.remove(&id) else { return false };
        state.holding.release(&mut self.pools);
        state.preempted = true;
        self.waiting.insert(id, state);
        self.counters.preemptions += 1;
        true
    }

    /// A running request, with what it may take of the pools.
    fn request(&mut self, id: RequestId) -> (&mut RequestState, &mut Pools, Allowance) {
        let allowance = Allowance::new(&self.limits, self.running.keys().next() == Some(&id));
        (self.running.get_mut(&id).expect("only a running request has state"), &mut self.pools, allowance)
    }

    /// Gives a request room to take a step, at the cost of the newest requests. False if it was one of them.
    fn make_room(&mut self, id: RequestId) -> bool {
        while self.running.contains_key(&id) {
            let (state, pools, allowance) = self.request(id);
            let known = state.known_rows();
            if state.holding.make_room(pools, allowance, state.computed, known) {
                return true;
            }
            let (&newest, _) = self.running.last_key_value().expect("this request is running");
            self.preempt(newest);
        }
        false
    }

    /// Starts the oldest waiting request, if there is room for it.
    fn admit(&mut self) -> Option<Slot> {
        let (id, mut state) = self.waiting.pop_first()?;
        state.take_cached_prefix(&mut self.pools);
        let (allowance, known) = (Allowance::new(&self.limits, self.running.is_empty()), state.known_rows());
        let shortage = state.holding.shortage(&self.pools, allowance, known, self.running.len());
        self.is_crowded = shortage == Some(Shortage::WindowsOrSlots);
        // Samples of one prompt arrive together. One computes it, and the others wait to share it.
        let must_wait = shortage.is_some() || self.running.values().any(|other| state.awaits(other));
        if must_wait || !state.holding.make_room(&mut self.pools, allowance, state.computed, known) {
            state.holding.release(&mut self.pools);
            self.waiting.insert(id, state);
            return None;
        }
        let slot = Slot { id, start: 0, rows: 0, drafts: 0, cached: state.computed, resumed: state.preempted };
        self.counters.cached_tokens += slot.cached as u64;
        self.running.insert(id, state);
        Some(slot)
    }

    /// Adds a request's known rows, and then its expected ones, as far as the step's share of prefill and the windows'
    /// pages go.
    fn add(&mut self, schedule: &mut Schedule, slot: Slot) {
        let (state, pools, allowance) = self.request(slot.id);
        let (start, known, is_decoding) = (state.computed, state.known_rows(), state.is_decoding());
        let wanted = if is_decoding { known } else { known.min(start.saturating_add(schedule.prefill_budget)) };
        let end = state.holding.reserve(pools, allowance, wanted);
        if end == start {
            return;
        }
        state.holding.plan_certain(pools, end);
        let mut slot = Slot { start, rows: end - start, ..slot };
        if !is_decoding {
            schedule.prefill_budget -= slot.rows;
            let expected = state.expected(schedule.prefill_budget);
            schedule.prefill_budget -= self.set_draft(&mut slot, expected);
        }
        schedule.slots.push(slot);
    }

    /// Spends the rows that a small step has to spare on guesses.
    fn speculate(&mut self, slots: &mut [Slot]) {
        let mut spare = self.limits.draft_rows.saturating_sub(slots.iter().map(|slot| slot.rows).sum());
        for slot in slots {
            let state = self.running.get_mut(&slot.id).expect("a slot's request is running");
            if spare > 0 && state.is_decoding() {
                let guess = state.guess(spare);
                spare -= self.set_draft(slot, guess);
            }
        }
    }

    /// Puts as much of `draft` after a slot's rows as there is room for, and returns how much. It preempts nobody.
    fn set_draft(&mut self, slot: &mut Slot, mut draft: Vec<u32>) -> usize {
        let (state, pools, allowance) = self.request(slot.id);
        let end = slot.start + slot.rows;
        if end < state.known_rows() {
            return 0;
        }
        draft.truncate(state.holding.plan_tentative(pools, allowance, end, end + draft.len()) - end);
        slot.drafts = draft.len();
        slot.rows += slot.drafts;
        state.draft = draft;
        slot.drafts
    }
}
