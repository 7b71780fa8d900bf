//! The engine's thread. It never waits for a client: events are queued, and charged to the budget.
//!
//! The engine runs its requests in order of arrival, so choices wait here and not there. Before each step the engine is
//! offered as many as the batch has room for, in a [fair](super::fairness) order, and those that it didn't start are
//! taken back afterwards.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;

use super::Shared;
use super::budget::{Account, Charge};
use super::call::CompletionRequest;
use super::error::{ApiError, Result};
use super::fairness::{self, Claim};
use super::metrics::WorkMetrics;
use super::tenant::{QueuePlaces, Tenant};
use crate::Error;
use crate::engine::{Engine, Event, RequestId, Slot, Suspended};

/// What the engine keeps for each token of a choice, beside the KV cache.
const BYTES_PER_TOKEN: usize = 16;

/// One HTTP request's choices. Dropping the receiver of `updates` cancels them.
pub(super) struct Submission {
    pub request: Arc<CompletionRequest>,
    pub tenant: Arc<Tenant>,
    pub account: Account,
    pub places: QueuePlaces,
    pub arrived: Instant,
    pub updates: UnboundedSender<Result<Update>>,
}

/// Tells whether the engine can run a submission's prompts.
pub(super) type Acceptance = oneshot::Sender<Result<()>>;

/// What one step gave one choice.
pub(super) struct Update {
    pub choice: usize,
    pub events: Vec<Event>,
    pub charge: Charge,
}

impl Update {
    /// Whether the choice is complete with it.
    pub fn ends(&self) -> bool {
        matches!(self.events.last(), Some(Event::Finished { .. }))
    }
}

/// A submission with choices that haven't ended. Each of those is unstarted, suspended or in the engine.
struct Active {
    submission: Submission,
    started: usize,
    suspended: VecDeque<(Choice, Suspended)>,
    in_engine: usize,
    /// See [`Claim::served_at`].
    served_at: u64,
}

/// A choice that has started.
struct Choice {
    /// Its key in `Worker::requests`.
    request: u64,
    index: usize,
    has_token: bool,
    charge: Charge,
}

struct Worker<'a> {
    engine: &'a mut Engine,
    shared: &'a Shared,
    /// By the time of their arrival.
    requests: BTreeMap<u64, Active>,
    in_engine: HashMap<RequestId, Choice>,
    tenants_served_at: Vec<u64>,
    /// Counts arrivals and ends of choices.
    clock: u64,
    /// Whether the last step had a place for a choice, but no pages.
    is_cache_full: bool,
}

/// Runs submissions until their senders are gone, or the device fails.
pub(super) fn run(
    engine: &mut Engine,
    inbox: mpsc::Receiver<(Submission, Acceptance)>,
    shared: &Shared,
) -> crate::Result<()> {
    let (requests, in_engine) = Default::default();
    let tenants_served_at = vec![0; shared.tenants.len()];
    let mut worker = Worker { engine, shared, requests, in_engine, tenants_served_at, clock: 0, is_cache_full: false };
    loop {
        inbox.try_iter().for_each(|submission| worker.accept(submission));
        worker.cancel_abandoned();
        worker.publish_load();
        if worker.requests.is_empty() {
            let Ok(submission) = inbox.recv() else { return Ok(()) };
            worker.accept(submission);
        } else {
            worker.step()?;
        }
    }
}

impl Active {
    fn waiting(&self) -> usize {
        self.submission.places.count() - self.in_engine
    }

    /// `None` for a request that hides from its tenant's metrics.
    fn work_metrics(&self) -> Option<&WorkMetrics> {
        (!self.submission.request.has_cache_salt).then_some(&self.submission.tenant.metrics.work)
    }
}

impl Worker<'_> {
    fn accept(&mut self, (submission, acceptance): (Submission, Acceptance)) {
        let request = &submission.request;
        // Before a stream has begun, a bad prompt can still get its 400. One sample stands for all of a prompt's.
        let checked = (0..request.choices()).step_by(request.n).try_for_each(|index| {
            self.engine.submit(request.engine_request(index)).map(|id| _ = self.engine.cancel(id))
        });
        if let Err(error) = checked {
            let error = request.in_its_words(ApiError::from(error).about(request.endpoint.prompt_name()));
            drop(submission);
            _ = acceptance.send(Err(error));
            return;
        }
        _ = acceptance.send(Ok(()));
        let prompt_tokens = request.prompt_tokens() * request.n;
        self.clock += 1;
        let active = Active { submission, started: 0, suspended: VecDeque::new(), in_engine: 0, served_at: self.clock };
        match active.work_metrics() {
            Some(metrics) => _ = metrics.prompt_tokens.inc_by(prompt_tokens as u64),
            None => self.shared.cache_metrics.partition(),
        }
        self.requests.insert(self.clock, active);
    }

    fn cancel_abandoned(&mut self) {
        let abandoned = self.requests.iter().filter(|(_, active)| active.submission.updates.is_closed());
        for request in abandoned.map(|(&request, _)| request).collect::<Vec<_>>() {
            self.cancel(request, None);
        }
    }

    /// Drops what is left of a request, and tells it why.
    fn cancel(&mut self, request: u64, error: Option<ApiError>) {
        let Some(Active { submission, .. }) = self.requests.remove(&request) else { return };
        for (id, _) in self.in_engine.extract_if(|_, choice| choice.request == request) {
            self.engine.cancel(id);
        }
        submission.tenant.metrics.cancelled.inc_by(submission.places.count() as u64);
        drop(submission.places);
        error.into_iter().for_each(|error| _ = submission.updates.send(Err(error)));
    }

    fn publish_load(&self) {
        self.shared.cache_metrics.update(&self.engine.counters());
        let mut loads = vec![(0, 0); self.shared.tenants.len()];
        for active in self.requests.values() {
            let (running, waiting) = &mut loads[active.submission.tenant.index];
            (*running, *waiting) = (*running + active.in_engine, *waiting + active.waiting());
        }
        for (tenant, (running, waiting)) in self.shared.tenants.iter().zip(loads) {
            tenant.metrics.running.set(running as i64);
            tenant.metrics.waiting.set(waiting as i64);
        }
    }

    fn step(&mut self) -> crate::Result<()> {
        let offered = self.fill_batch();
        let start = Instant::now();
        let events = match self.engine.step() {
            Ok(events) => events,
            Err(error) => return self.fail_batch(error),
        };
        let batch = self.engine.last_batch().to_vec();
        let events = by_request(events);
        self.count_step(&batch, &events, start.elapsed());

        let updates: Vec<_> = events.into_iter().filter_map(|(id, events)| self.settle(id, events)).collect();
        let ran: HashSet<RequestId> = batch.iter().map(|slot| slot.id).collect();
        let mut left_out: Vec<_> = self.in_engine.keys().copied().filter(|id| !ran.contains(id)).collect();
        // While a prompt is being computed, it is for want of rows that others don't start.
        let only_decodes = batch.iter().all(|slot| slot.rows - slot.drafts == 1);
        self.is_cache_full = only_decodes && offered.first().is_some_and(|id| left_out.contains(id));
        left_out.sort_unstable_by(|a, b| b.cmp(a));
        left_out.into_iter().for_each(|id| self.suspend(id));

        // First, so that a client that has its answer finds it counted.
        self.publish_load();
        updates.into_iter().for_each(|(sender, update)| _ = sender.send(Ok(update)));
        Ok(())
    }

    /// Takes a place from a request that has more than its share, and offers the engine a choice for each free place.
    fn fill_batch(&mut self) -> Vec<RequestId> {
        if self.requests.values().all(|active| active.waiting() == 0) {
            return Vec::new();
        }
        let max_batch = self.engine.limits().max_batch;
        if (self.is_cache_full || self.in_engine.len() >= max_batch)
            && let Some(request) = fairness::must_yield(&self.claims(), self.shared.tenants.len())
        {
            // The newest has the least to compute again.
            let own = self.in_engine.iter().filter(|(_, choice)| choice.request == request);
            own.map(|(&id, _)| id).max().into_iter().for_each(|id| self.suspend(id));
        }
        let free = max_batch.saturating_sub(self.in_engine.len());
        let places = if self.is_cache_full { free.min(1) } else { free };
        if places == 0 {
            return Vec::new();
        }
        let mut offered = Vec::new();
        for request in fairness::deal(places, &self.claims(), &self.tenants_served_at) {
            match self.offer(request) {
                Ok(id) => offered.extend(id),
                Err(error) => self.cancel(request, Some(error)),
            }
        }
        offered
    }

    fn claims(&self) -> Vec<Claim> {
        let claim = |(&request, active): (&u64, &Active)| Claim {
            request,
            tenant: active.submission.tenant.index,
            running: active.in_engine,
            waiting: active.waiting(),
            served_at: active.served_at,
        };
        self.requests.iter().map(claim).collect()
    }

    /// Gives the engine a request's next choice, unless the request has just been cancelled.
    fn offer(&mut self, request: u64) -> Result<Option<RequestId>> {
        let Some(active) = self.requests.get_mut(&request) else { return Ok(None) };
        let (id, choice) = if let Some((choice, suspended)) = active.suspended.pop_front() {
            (self.engine.resume(suspended), choice)
        } else {
            let (Submission { request: asked, account, .. }, index) = (&active.submission, active.started);
            let engine_request = asked.engine_request(index);
            let bytes = asked.parameter_bytes + asked.constraint_bytes + engine_request.prompt.len() * BYTES_PER_TOKEN;
            let charge = account.charge(bytes)?;
            active.started += 1;
            (self.engine.submit(engine_request)?, Choice { request, index, has_token: false, charge })
        };
        active.in_engine += 1;
        self.in_engine.insert(id, choice);
        Ok(Some(id))
    }

    /// Takes a choice back, to be the next of its request.
    fn suspend(&mut self, id: RequestId) {
        let choice = self.in_engine.remove(&id).expect("only a choice in the engine is suspended");
        let suspended = self.engine.suspend(id).expect("a choice is in the engine until its last event");
        let active = self.requests.get_mut(&choice.request).expect("a request outlives its choices");
        active.in_engine -= 1;
        active.suspended.push_front((choice, suspended));
    }

    /// The engine's own counters can't serve, since they mix all tenants.
    fn count_step(&mut self, batch: &[Slot], events: &[(RequestId, Vec<Event>)], time: Duration) {
        let is_token = |event: &&Event| matches!(event, Event::Token(_));
        let tokens: HashMap<RequestId, usize> =
            events.iter().map(|(id, events)| (*id, events.iter().filter(is_token).count())).collect();
        let mut is_timed = vec![false; self.shared.tenants.len()];
        for slot in batch {
            let choice = self.in_engine.get_mut(&slot.id).expect("the engine has only these choices");
            let active = &self.requests[&choice.request];
            let Some(metrics) = active.work_metrics() else { continue };
            let tokens = tokens.get(&slot.id).copied().unwrap_or(0);
            metrics.rows.inc_by(slot.rows as u64);
            metrics.cached_tokens.inc_by(slot.cached as u64);
            metrics.output_tokens.inc_by(tokens as u64);
            metrics.drafted_tokens.inc_by(slot.drafts as u64);
            // Each right guess gives one token more.
            metrics.accepted_tokens.inc_by(tokens.saturating_sub(1) as u64);
            metrics.preemptions.inc_by(slot.resumed.into());
            if tokens > 0 && !std::mem::replace(&mut choice.has_token, true) {
                metrics.time_to_first_token.observe(active.submission.arrived.elapsed().as_secs_f64());
            }
            if !std::mem::replace(&mut is_timed[active.submission.tenant.index], true) {
                metrics.step.observe(time.as_secs_f64());
            }
        }
    }

    /// Charges a choice's events, and frees its places if they are its last. A request that can't pay is cancelled.
    fn settle(&mut self, id: RequestId, events: Vec<Event>) -> Option<(UnboundedSender<Result<Update>>, Update)> {
        let choice = self.in_engine.get_mut(&id)?;
        let (request, index) = (choice.request, choice.index);
        let active = self.requests.get_mut(&request).expect("a request outlives its choices");
        let tokens = events.iter().filter(|event| matches!(event, Event::Token(_))).count();
        let bytes =
            size_of::<Update>() + events.capacity() * size_of::<Event>() + events.iter().map(heap_bytes).sum::<usize>();
        let charged =
            choice.charge.grow(tokens * BYTES_PER_TOKEN).and_then(|()| active.submission.account.charge(bytes));
        let charge = charged.map_err(|error| self.cancel(request, Some(error))).ok()?;

        let active = self.requests.get_mut(&request).expect("a request outlives its choices");
        let sender = active.submission.updates.clone();
        if matches!(events.last(), Some(Event::Finished { .. } | Event::Failed(_))) {
            self.in_engine.remove(&id);
            self.clock += 1;
            (active.served_at, self.tenants_served_at[active.submission.tenant.index]) = (self.clock, self.clock);
            active.in_engine -= 1;
            active.submission.places.release_one();
            if active.submission.places.count() == 0 {
                self.requests.remove(&request);
            }
        }
        Some((sender, Update { choice: index, events, charge }))
    }

    /// Ends the requests of a step that failed. Memory comes back when they go, but a broken device stays broken.
    fn fail_batch(&mut self, error: Error) -> crate::Result<()> {
        while let Some(request) = self.in_engine.values().next().map(|choice| choice.request) {
            self.cancel(request, Some(error.clone().into()));
        }
        if matches!(error, Error::OutOfMemory { .. }) { Ok(()) } else { Err(error) }
    }
}

/// What an event holds outside itself, with the allocator's share.
pub(super) fn heap_bytes(event: &Event) -> usize {
    32 + match event {
        Event::Prompt(outcome) | Event::Token(outcome) => {
            let of_list = |list: &Vec<_>| list.capacity() * size_of::<(u32, f32)>();
            let processed =
                outcome.processed.as_deref().map(|boxed| 64 + size_of_val(boxed) + of_list(&boxed.top_logprobs));
            of_list(&outcome.top_logprobs) + processed.unwrap_or(0)
        }
        Event::Text(text) => text.capacity(),
        Event::Finished { .. } | Event::Failed(_) => 0,
    }
}

fn by_request(events: Vec<(RequestId, Event)>) -> Vec<(RequestId, Vec<Event>)> {
    let mut groups: Vec<(RequestId, Vec<Event>)> = Vec::new();
    for (id, event) in events {
        match groups.last_mut() {
            Some((last, events)) if *last == id => events.push(event),
            _ => groups.push((id, vec![event])),
        }
    }
    groups
}
