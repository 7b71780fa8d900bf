//! Runs many requests at once: continuous batching over a paged KV cache, with prefix caching, preemption and exact
//! speculative decoding.
//!
//! The engine has no clock, thread or I/O. Its caller submits requests and calls [`Engine::step`]. Nothing that the
//! scheduler decides changes a request's events.

mod ahead;
mod budget;
mod chooser;
mod draft;
mod holding;
mod limits;
mod pages;
mod pools;
mod queue;
mod request;
mod scheduler;
mod snapshots;
mod state;
mod weights;

use std::ops::ControlFlow;

use ahead::Ahead;
use budget::Budget;
pub(crate) use chooser::Chooser;
pub use limits::{Counters, Limits, Slot};
use pages::PageManager;
use pools::Pools;
pub use queue::Queue;
pub use request::{Completion, Event, Finish, Request, RequestId};
use scheduler::Scheduler;
use state::RequestState;

use crate::checkpoint::Checkpoint;
use crate::model::{Cache, Model, PlacedStep, Places};
use crate::ops::{Outcome, Reading};
use crate::text::Tokenizer;
use crate::{Device, Error, Result};

/// A model with its KV cache and its queue of requests.
///
/// ```
/// use samebits::checkpoint::Checkpoint;
/// use samebits::engine::{Engine, Request};
/// use samebits::ops::Sampling;
///
/// let mut engine = Engine::load(&Checkpoint::open("random:tiny")?, samebits::Device::cpu()?)?;
/// let request = Request { digests: true, ..Request::new(vec![72, 105], Sampling::greedy(), 8) };
/// let alone = engine.complete(request.clone())?;
/// let in_a_batch = engine.complete_all(vec![request; 20], |_| std::ops::ControlFlow::Continue(()))?;
/// assert!(in_a_batch.into_iter().all(|completion| completion.unwrap().digest == alone.digest));
/// # Ok::<(), samebits::Error>(())
/// ```
pub struct Engine {
    model: Model,
    tokenizer: Tokenizer,
    cache: Cache,
    budget: Budget,
    scheduler: Scheduler,
    submitted: u64,
    /// The times that the weights have been replaced.
    weight_updates: u64,
    /// The events that the next step returns.
    events: Vec<(RequestId, Event)>,
    last_batch: Vec<Slot>,
    ahead: Ahead,
}

/// A request that has been taken out of its engine, with all that it has generated. Dropping it cancels the request.
pub struct Suspended {
    state: Box<RequestState>,
    weight_updates: u64,
}

impl Engine {
    /// Loads a checkpoint's weights and tokenizer, and gives the cache its default budget.
    pub fn load(checkpoint: &Checkpoint, device: Device) -> Result<Self> {
        Self::new(Model::load(checkpoint, device)?, Tokenizer::load(checkpoint)?, None)
    }

    /// An engine whose cache takes at most `memory` bytes, over all devices and kinds of state. The default is
    /// 4 GiB on a CPU, where a page takes
    /// memory only once it is written, and 80% of a GPU's free memory, or less if a full batch can't use that much.
    /// Where a CPU can't reserve twice the default, the default shrinks.
    pub fn new(mut model: Model, tokenizer: Tokenizer, memory: Option<usize>) -> Result<Self> {
        // Steps go at the pace of the slowest device.
        let cpu = model.devices().map(|(device, _)| device).find(|device| device.is_cpu());
        let limits = Limits::for_device(cpu.unwrap_or(model.device()));
        let budget = Budget::new(&mut model, memory, limits.max_batch)?;
        let size = budget.size(model.layout(), 0);
        let (cache, scheduler) =
            (model.cache_of_size(&size)?, Scheduler::new(limits, Pools::new(model.layout(), &size)));
        let ahead = if model.device().prefers_run_ahead() { Ahead::Ready } else { Ahead::Off };
        let (events, last_batch) = Default::default();
        Ok(Self {
            model,
            tokenizer,
            cache,
            budget,
            scheduler,
            submitted: 0,
            weight_updates: 0,
            events,
            last_batch,
            ahead,
        })
    }

    /// The most positions that one request can reach, within the model's context and the cache's budget.
    pub fn capacity(&self) -> usize {
        self.budget.positions.min(self.model.config().context)
    }

    /// Checks a request and queues it.
    pub fn submit(&mut self, request: Request) -> Result<RequestId> {
        self.submit_with(request, &self.tokenizer.clone())
    }

    /// [`submit`](Self::submit), with the text and the end tokens of another tokenizer for the same vocabulary.
    fn submit_with(&mut self, request: Request, tokenizer: &Tokenizer) -> Result<RequestId> {
        self.check(&request)?;
        let (vocabulary, context) = (self.model.config().vocabulary, self.model.config().context);
        let chooser = Chooser::new(&request, tokenizer, vocabulary)?;
        let text = request.text_stream(tokenizer)?;
        let prompt_len = request.prompt.len();
        let state = RequestState::new(request, context, chooser, text);
        check_room(&state, &self.budget, &self.model)?;
        let id = self.next_id();
        if state.has_read_all() {
            state.finish(Finish::Length, &mut |event| self.events.push((id, event)));
        } else {
            self.scheduler.waiting.insert(id, Box::new(state));
        }
        self.scheduler.counters.prompt_tokens += prompt_len as u64;
        Ok(id)
    }

    fn next_id(&mut self) -> RequestId {
        self.submitted += 1;
        RequestId(self.submitted - 1)
    }

    fn check(&self, request: &Request) -> Result<()> {
        let (vocabulary, context) = (self.model.config().vocabulary, self.model.config().context);
        let length = request.prompt.len();
        let unknown = request.prompt.iter().chain(&request.expected).find(|&&token| token as usize >= vocabulary);
        Err(Error::Request(match unknown {
            Some(token) => format!("token id {token} is out of range: the vocabulary has {vocabulary} tokens"),
            None if length == 0 => "the prompt is empty".into(),
            None if length > context => format!("the prompt has {length} tokens, more than the context of {context}"),
            None if length == context && request.max_tokens > 0 => {
                format!("the prompt fills the context of {context} tokens, and leaves no room for output")
            }
            None => return Ok(()),
        }))
    }

    /// Drops a request, which gives no more events. False if it had already ended.
    pub fn cancel(&mut self, id: RequestId) -> bool {
        let events = self.events.len();
        self.events.retain(|&(owner, _)| owner != id);
        self.scheduler.remove(id).is_some() || self.events.len() < events
    }

    /// Takes a running request's pages away, as a full cache does. False if it isn't running.
    pub fn preempt(&mut self, id: RequestId) -> bool {
        self.scheduler.preempt(id)
    }

    /// Takes a request out between steps, and frees its pages, so that a newer one can run. `None` if it has ended.
    pub fn suspend(&mut self, id: RequestId) -> Option<Suspended> {
        self.scheduler.preempt(id);
        self.scheduler.remove(id).map(|state| Suspended { state, weight_updates: self.weight_updates })
    }

    /// Queues a request that this engine suspended, behind all others and under a new id. Its events go on where they
    /// stopped. If the weights have been replaced meanwhile, it fails: no one model would give its output.
    pub fn resume(&mut self, request: Suspended) -> RequestId {
        let id = self.next_id();
        if request.weight_updates == self.weight_updates {
            self.scheduler.waiting.insert(id, request.state);
        } else {
            let error = Error::Request("the weights were replaced while the request was suspended".into());
            self.events.push((id, Event::Failed(error)));
        }
        id
    }

    /// Whether every request has given its last event.
    pub fn is_idle(&self) -> bool {
        self.scheduler.running.is_empty() && self.scheduler.waiting.is_empty() && self.events.is_empty()
    }

    /// Runs one forward pass, and returns its events. An error is the device's, and leaves every request as it was.
    pub fn step(&mut self) -> Result<Vec<(RequestId, Event)>> {
        let issued = self.take_issued();
        let is_issued = issued.is_some();
        if !is_issued {
            self.refit_cache()?;
        }
        let slots = issued.unwrap_or_else(|| self.scheduler.schedule());
        let outcomes = if slots.is_empty() { Ok(Vec::new()) } else { self.forward(&slots, is_issued) };
        if outcomes.is_err() && self.model.layout().is_recurrent() {
            // The pass may have overwritten some layers' states.
            slots.iter().for_each(|slot| _ = self.scheduler.preempt(slot.id));
        }
        let outcomes = outcomes?;
        self.last_batch.clear();
        for (slot, outcomes) in slots.into_iter().zip(outcomes) {
            // A pass that was issued ahead may have rows for requests that have left since.
            if !self.scheduler.running.contains_key(&slot.id) {
                continue;
            }
            self.last_batch.push(slot);
            if let Err(error) = self.postprocess(&slot, outcomes) {
                self.scheduler.remove(slot.id);
                self.events.push((slot.id, Event::Failed(error)));
            }
        }
        Ok(std::mem::take(&mut self.events))
    }

    /// The outcomes of each slot's readouts.
    fn forward(&mut self, slots: &[Slot], is_issued: bool) -> Result<Vec<Vec<Result<Outcome>>>> {
        let (reading, counts) =
            if is_issued { (self.read_issued(slots)?, vec![1; slots.len()]) } else { self.start(slots)? };
        let ahead = self.run_ahead(slots, &counts, &reading)?;
        let mut outcomes = self.model.finish_reading(reading)?.into_iter();
        self.ahead = ahead;
        self.scheduler.counters.steps += 1;
        self.scheduler.counters.rows += slots.iter().map(|slot| slot.rows as u64).sum::<u64>();
        Ok(counts.into_iter().map(|count| outcomes.by_ref().take(count).collect()).collect())
    }

    /// Issues the slots' forward pass. Returns its reading, and how many rows of that each slot has.
    fn start(&mut self, slots: &[Slot]) -> Result<(Reading, Vec<usize>)> {
        let (mut tokens, mut outputs, mut readouts, mut counts) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let mut places = Places::new(self.model.layout());
        for slot in slots {
            let state = &self.scheduler.running[&slot.id];
            let wanted = state.readouts(slot);
            tokens.extend(state.inputs(slot));
            state.holding.place(&self.scheduler.pools, slot, &mut places);
            outputs.extend((tokens.len() - wanted.len()) as u32..tokens.len() as u32);
            counts.push(wanted.len());
            readouts.extend(wanted);
        }
        let step = PlacedStep { tokens: &tokens, places, outputs: &outputs, readouts: &readouts };
        let reading = match self.ahead {
            Ahead::Ready => self.model.start_step(step, &mut self.cache)?,
            _ => Reading::Done(self.model.step_placed(step, &mut self.cache)?),
        };
        Ok((reading, counts))
    }

    /// Moves a request on by what its slot computed. An error is that request's own.
    fn postprocess(&mut self, slot: &Slot, outcomes: Vec<Result<Outcome>>) -> Result<()> {
        let Scheduler { running, pools, counters, .. } = &mut self.scheduler;
        let state = running.get_mut(&slot.id).expect("a slot's request is running");
        let mut emit = |event: Event| {
            counters.output_tokens += u64::from(matches!(event, Event::Token(_)));
            self.events.push((slot.id, event));
        };
        let has_logits = !outcomes.is_empty();
        let finish = match state.advance(slot, outcomes, &mut emit) {
            Err(Error::Logits) => {
                // Its state may hold NaN, which no other request must be given.
                state.holding.withdraw(pools);
                return Err(Error::Logits);
            }
            finish => finish?,
        };
        let known_end = slot.start + slot.rows - slot.drafts;
        counters.drafted_tokens += slot.drafts as u64;
        counters.accepted_tokens += (state.computed - known_end) as u64;
        state.settle(pools, slot, has_logits);
        let Some(reason) = finish else { return check_room(state, &self.budget, &self.model) };
        let state = self.scheduler.remove(slot.id).expect("a slot's request is running");
        state.finish(reason, &mut |event| self.events.push((slot.id, event)));
        Ok(())
    }

    /// Runs one request to its end. The engine must be idle.
    pub fn complete(&mut self, request: Request) -> Result<Completion> {
        self.complete_all([request], |_| ControlFlow::Continue(()))?.remove(0)
    }

    /// Runs requests together, and returns their results in order. The engine must be idle.
    ///
    /// After each step `progress` is told how many have ended. If it breaks, the rest are cancelled, and come back as
    /// far as they got, with no `finish`.
    pub fn complete_all(
        &mut self,
        requests: impl IntoIterator<Item = Request>,
        mut progress: impl FnMut(usize) -> ControlFlow<()>,
    ) -> Result<Vec<Result<Completion>>> {
        self.check_idle()?;
        let (mut queue, mut count) = (Queue::default(), 0);
        for request in requests {
            queue.push(self, (), Ok(request));
            count += 1;
        }
        while queue.running() > 0 {
            queue.step(self, |(), _| true).inspect_err(|_| self.cancel_all())?;
            if progress(count - queue.running()).is_break() {
                break;
            }
        }
        Ok(queue.into_results(self).map(|((), result)| result).collect())
    }

    pub(crate) fn check_idle(&self) -> Result<()> {
        if self.is_idle() { Ok(()) } else { Err(Error::Request("the engine is busy with other requests".into())) }
    }

    /// Drops every request.
    pub fn cancel_all(&mut self) {
        self.events.clear();
        self.scheduler.waiting.clear();
        while let Some(&id) = self.scheduler.running.keys().next() {
            self.scheduler.remove(id);
        }
    }

    /// The requests in the last step, in the order of their rows.
    pub fn last_batch(&self) -> &[Slot] {
        &self.last_batch
    }

    /// The present load, and totals since the engine was made.
    pub fn counters(&self) -> Counters {
        let Scheduler { running, waiting, pools, counters, .. } = &self.scheduler;
        let counts = [PageManager::capacity, PageManager::in_use, PageManager::idle, PageManager::touched];
        let [all, in_use, idle, touched] = counts.map(|count| pools.count(count));
        Counters {
            running: running.len(),
            waiting: waiting.len(),
            pages: all.pages.iter().sum(),
            pages_in_use: in_use.pages.iter().sum(),
            pages_idle: idle.pages.iter().sum(),
            pages_touched: touched.pages.iter().sum(),
            cache_bytes: self.model.layout().bytes(&all),
            cache_bytes_in_use: self.model.layout().bytes(&in_use),
            cache_bytes_touched: self.model.layout().bytes(&touched),
            ..*counters
        }
    }

    /// The limits on a step.
    pub fn limits(&self) -> Limits {
        self.scheduler.limits
    }

    /// Changes the limits from the next step on.
    pub fn set_limits(&mut self, limits: Limits) -> Result<()> {
        limits.validate()?;
        if std::mem::replace(&mut self.scheduler.limits, limits) != limits {
            self.ahead.pause();
        }
        Ok(())
    }

    /// Forgets every cached prefix.
    pub fn clear_prefix_cache(&mut self) {
        self.scheduler.pools.managers().for_each(PageManager::forget_all);
    }

    /// The model.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The model, for its device and its switches. After turning the control on or off, clear the prefix cache.
    pub fn model_mut(&mut self) -> &mut Model {
        self.ahead.pause();
        &mut self.model
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }
}

/// A request that has outgrown the whole cache fails: ending it quietly would let the budget change a result.
fn check_room(state: &RequestState, budget: &Budget, model: &Model) -> Result<()> {
    let (needed, capacity) = (state.known_rows(), budget.positions);
    if needed <= capacity {
        return Ok(());
    }
    let mib = model.cache_bytes(needed).div_ceil(1 << 20);
    Err(Error::Request(format!(
        "the request needs {needed} positions, but the KV cache has memory for {capacity}; they would take {mib} MiB"
    )))
}
