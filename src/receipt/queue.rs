//! A stream of requests through an engine, answered in order and in bounded memory.

use std::collections::{HashMap, VecDeque};

use crate::Result;
use crate::engine::{Completion, Engine, Request, RequestId};

/// The most entries, and the most tokens, that may wait behind a slow request.
const MAX_ENTRIES: usize = 4096;
const MAX_TOKENS: usize = 1 << 20;

/// Requests in flight, each with a tag of the caller's. Nothing else may use the engine meanwhile.
///
/// Push while there [is room](Self::has_room), [`step`](Self::step), and [`pop`](Self::pop) what is ready.
pub struct Queue<T> {
    entries: VecDeque<Entry<T>>,
    popped: usize,
    /// The number of each running request's entry, counted from the first that was ever pushed.
    running: HashMap<RequestId, usize>,
    tokens: usize,
}

struct Entry<T> {
    tag: T,
    result: Result<Completion>,
    tokens: usize,
    done: bool,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { entries: VecDeque::new(), popped: 0, running: HashMap::new(), tokens: 0 }
    }
}

impl<T> Queue<T> {
    /// Whether the engine could use another request, and memory allows one.
    pub fn has_room(&self, engine: &Engine) -> bool {
        self.running.len() < engine.limits().max_batch && self.entries.len() < MAX_ENTRIES && self.tokens < MAX_TOKENS
    }

    /// Whether all that was pushed has been popped.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Submits a request. An error, given here or found by the engine, keeps its place in the order.
    pub fn push(&mut self, engine: &mut Engine, tag: T, request: Result<Request>) {
        let tokens = request.as_ref().map_or(0, |request| request.prompt.len() + request.expected.len());
        let submitted = request.and_then(|request| engine.submit(request));
        if let Ok(id) = submitted {
            self.running.insert(id, self.popped + self.entries.len());
        }
        self.tokens += tokens;
        let done = submitted.is_err();
        self.entries.push_back(Entry { tag, result: submitted.map(|_| Completion::default()), tokens, done });
    }

    /// Runs one step of the engine. After each event `go_on` sees its request; if it says no, that request ends there.
    pub fn step(&mut self, engine: &mut Engine, mut go_on: impl FnMut(&T, &Completion) -> bool) -> Result<()> {
        for (id, event) in engine.step()? {
            let Some(&number) = self.running.get(&id) else { continue };
            let entry = &mut self.entries[number - self.popped];
            let Ok(completion) = &mut entry.result else { continue };
            let steps = completion.steps.len();
            let ended = completion.push(event);
            entry.tokens += completion.steps.len() - steps;
            self.tokens += completion.steps.len() - steps;
            entry.done = ended != Ok(false) || !go_on(&entry.tag, completion);
            if let Err(error) = ended {
                entry.result = Err(error);
            }
            if entry.done {
                engine.cancel(id);
                self.running.remove(&id);
            }
        }
        Ok(())
    }

    /// The oldest request as far as it has come, unless it failed.
    pub fn front(&self) -> Option<(&T, &Completion)> {
        self.entries.front().and_then(|entry| Some((&entry.tag, entry.result.as_ref().ok()?)))
    }

    /// The oldest request's result, once it has ended.
    pub fn pop(&mut self) -> Option<(T, Result<Completion>)> {
        let entry = self.entries.pop_front_if(|entry| entry.done)?;
        self.popped += 1;
        self.tokens -= entry.tokens;
        Some((entry.tag, entry.result))
    }
}
