//! The engine's thread. It never waits for a client: events go into queues that `max_tokens` bounds.

use std::collections::HashMap;
use std::sync::{Mutex, mpsc};
use std::time::Instant;

use tokio::sync::mpsc::UnboundedSender;

use super::metrics::Metrics;
use crate::engine::{Engine, Event, Request, RequestId};
use crate::{Error, Result};

/// What one step gave one choice of an order. An order that the engine accepts first gets one with no events.
pub(super) type Update = (usize, Vec<Event>);

/// The choices of one HTTP request. Dropping the receiver of `updates` cancels them.
pub(super) struct Order {
    pub requests: Vec<Request>,
    pub updates: UnboundedSender<Update>,
    pub arrived: Instant,
}

/// Where a request's events go.
struct Route {
    choice: usize,
    updates: UnboundedSender<Update>,
    /// When its order arrived, until it has its first token.
    waiting_since: Option<Instant>,
}

struct Worker<'a> {
    engine: &'a mut Engine,
    metrics: &'a Mutex<Metrics>,
    routes: HashMap<RequestId, Route>,
}

/// Runs orders until their senders are gone, or the device fails.
pub(super) fn run(engine: &mut Engine, orders: mpsc::Receiver<Order>, metrics: &Mutex<Metrics>) -> Result<()> {
    let mut worker = Worker { engine, metrics, routes: HashMap::new() };
    loop {
        orders.try_iter().for_each(|order| worker.accept(order));
        worker.cancel_abandoned();
        Metrics::lock(metrics).engine = worker.engine.counters();
        if worker.engine.is_idle() {
            let Ok(order) = orders.recv() else { return Ok(()) };
            worker.accept(order);
        } else {
            worker.step()?;
        }
    }
}

impl Worker<'_> {
    /// Submits all of an order's requests, or none.
    fn accept(&mut self, Order { requests, updates, arrived }: Order) {
        let mut ids = Vec::new();
        if let Err(error) =
            requests.into_iter().try_for_each(|request| self.engine.submit(request).map(|id| ids.push(id)))
        {
            ids.into_iter().for_each(|id| _ = self.engine.cancel(id));
            _ = updates.send((0, vec![Event::Failed(error)]));
            return;
        }
        _ = updates.send((0, Vec::new()));
        let route = |choice| Route { choice, updates: updates.clone(), waiting_since: Some(arrived) };
        self.routes.extend(ids.into_iter().zip((0..).map(route)));
    }

    fn cancel_abandoned(&mut self) {
        for (id, _) in self.routes.extract_if(|_, route| route.updates.is_closed()) {
            self.engine.cancel(id);
            Metrics::lock(self.metrics).cancelled += 1;
        }
    }

    fn step(&mut self) -> Result<()> {
        let start = Instant::now();
        let events = match self.engine.step() {
            Ok(events) => events,
            Err(error) => return self.fail_all(error),
        };
        let mut metrics = Metrics::lock(self.metrics);
        // A client that has its answer finds it counted.
        metrics.engine = self.engine.counters();
        metrics.step.observe(start.elapsed());
        let mut events = events.into_iter().peekable();
        while let Some((id, first)) = events.next() {
            let rest = std::iter::from_fn(|| events.next_if(|&(owner, _)| owner == id).map(|(_, event)| event));
            let own: Vec<Event> = std::iter::once(first).chain(rest).collect();
            let route = self.routes.get_mut(&id).expect("a request has a route until its last event");
            if let Some(since) =
                route.waiting_since.take_if(|_| own.iter().any(|event| matches!(event, Event::Token(_))))
            {
                metrics.first_token.observe(since.elapsed());
            }
            let has_ended = matches!(own.last(), Some(Event::Finished { .. } | Event::Failed(_)));
            _ = route.updates.send((route.choice, own));
            if has_ended {
                self.routes.remove(&id);
            }
        }
        Ok(())
    }

    /// Ends every request with a step's error. Memory comes back when they go, but a broken device stays broken.
    fn fail_all(&mut self, error: Error) -> Result<()> {
        self.engine.cancel_all();
        for (_, route) in self.routes.drain() {
            _ = route.updates.send((route.choice, vec![Event::Failed(error.clone())]));
        }
        if matches!(error, Error::OutOfMemory { .. }) { Ok(()) } else { Err(error) }
    }
}
