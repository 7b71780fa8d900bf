//! Running ahead: a decode step's forward pass is issued before the host has seen the tokens that it takes, so a GPU
//! computes while the host reads the last step's results and the caller uses them.
//!
//! Such a pass writes only each request's next position, which no one has been promised, and leaves recurrent state in
//! a slot of its own. So it can be dropped, whole or row by row, and it changes no event.

use super::{Engine, Slot};
use crate::Result;
use crate::model::Places;
use crate::ops::{Pick, Reading, Readout};

/// How far an engine is ahead of its steps.
pub(super) enum Ahead {
    Off,
    /// The caller has just changed what a pass depends on. It may do so at every step, so one step stays behind.
    Paused,
    Ready,
    /// The next step's forward pass has been issued, for these slots.
    Issued(Vec<Slot>),
}

impl Ahead {
    /// Drops any pass that has been issued.
    pub fn pause(&mut self) {
        if !matches!(self, Self::Off) {
            *self = Self::Paused;
        }
    }
}

impl Engine {
    /// Whether a step may issue the next one's forward pass before it returns, so that a GPU never waits for the host.
    /// It changes no event. A request that is submitted meanwhile joins one step later, and one that ends early wastes
    /// a row. A CPU gains nothing.
    pub fn set_run_ahead(&mut self, on: bool) {
        self.ahead = if on { Ahead::Ready } else { Ahead::Off };
    }

    /// The slots of the pass that was issued ahead, if any of their requests is still running.
    pub(super) fn take_issued(&mut self) -> Option<Vec<Slot>> {
        let Ahead::Issued(slots) = &mut self.ahead else { return None };
        let slots = std::mem::take(slots);
        self.ahead = Ahead::Ready;
        Some(slots).filter(|slots| slots.iter().any(|slot| self.scheduler.running.contains_key(&slot.id)))
    }

    /// Starts reading the logits of the pass that was issued ahead.
    pub(super) fn read_issued(&mut self, slots: &[Slot]) -> Result<Reading> {
        let readouts = |slot: &Slot| match self.scheduler.running.get(&slot.id) {
            Some(state) => state.readouts(slot),
            None => vec![Readout { pick: Pick::Given(0), top_logprobs: 0, digest: false }],
        };
        self.model.start_reading(&slots.iter().flat_map(readouts).collect::<Vec<_>>())
    }

    /// Issues the next step's forward pass, if its slots are already known. `counts` has each slot's rows of `reading`.
    pub(super) fn run_ahead(&mut self, slots: &[Slot], counts: &[usize], reading: &Reading) -> Result<Ahead> {
        let next = match self.ahead {
            Ahead::Off => return Ok(Ahead::Off),
            Ahead::Ready if self.model.can_run_ahead(slots.len()) => self.scheduler.schedule_ahead(slots),
            _ => None,
        };
        let Some(next) = next else { return Ok(Ahead::Ready) };
        let (mut picks, mut places, mut end) = (Vec::new(), Places::new(self.model.layout()), 0);
        for (slot, count) in next.iter().zip(counts) {
            end += *count as u32;
            if let Some(slot) = slot {
                picks.push(end - 1);
                self.scheduler.running[&slot.id].holding.place(&self.scheduler.pools, slot, &mut places);
            }
        }
        self.model.run_ahead(reading, &picks, places, &mut self.cache)?;
        Ok(Ahead::Issued(next.into_iter().flatten().collect()))
    }
}
