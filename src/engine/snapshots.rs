//! One request's slots of recurrent state.
//!
//! Such a state can't be cut back to an earlier position. So a step saves it wherever the request, or another with the
//! same prefix, may have to go on from.

use super::pages::PageManager;
use crate::ops::{Recurrence, Save};

#[derive(Default)]
pub(super) struct Snapshots {
    /// The state after the rows that are computed. `None` at position 0.
    pub current: Option<u32>,
    /// Where the next step's certain rows will leave it. It is `current` if nobody else needs that.
    next: Option<u32>,
    /// The positions and slots that steps under way save to, ascending. Only the last certain one may be `current`.
    saves: Vec<(usize, u32)>,
}

impl Snapshots {
    /// Gets a slot for the next step. False if there is none.
    pub fn reserve(&mut self, slots: &mut PageManager, keep_idle: usize) -> bool {
        // These are left from a pass that was dropped.
        let dropped = std::mem::take(&mut self.saves);
        self.release_slots(slots, dropped.into_iter().map(|(_, slot)| slot));
        if self.next.is_none() {
            let is_full = slots.available() == 0;
            self.next = match self.current {
                Some(own) if !slots.is_shared(own) && (is_full || !slots.is_published(own)) => {
                    slots.forget(own);
                    Some(own)
                }
                _ => (!is_full).then(|| slots.allocate(keep_idle)),
            };
        }
        self.next.is_some()
    }

    /// Has the step save to the reserved slot after its certain rows, which end at `position`.
    pub fn save_certain(&mut self, position: usize) {
        self.saves.push((position, self.next.take().expect("a scheduled request has reserved a slot")));
    }

    /// Has a step save to a slot of its own at `position`. False if there is none.
    pub fn save(&mut self, position: usize, slots: &mut PageManager, keep_idle: usize) -> bool {
        match self.saves.binary_search_by_key(&position, |&(position, _)| position) {
            Ok(_) => {}
            Err(_) if slots.available() == 0 => return false,
            Err(index) => self.saves.insert(index, (position, slots.allocate(keep_idle))),
        }
        true
    }

    /// The slots of the rows `start..end`, which may follow those of a step that is still under way.
    pub fn recurrence(&self, start: usize, end: usize) -> Recurrence {
        let from = self.saves.iter().find(|&&(position, _)| position == start).map(|&(_, slot)| slot);
        let saves = self.saves.iter().filter(|&&(position, _)| start < position && position <= end);
        let saves = saves.map(|&(position, slot)| Save { rows: position - start, slot }).collect();
        Recurrence { rows: end - start, from: from.or(self.current), saves }
    }

    /// Ends a step whose rows went up to `end`, and were right up to `right`. Shows each right state to `offer`, keeps
    /// the last, and returns its position.
    pub fn settle(
        &mut self,
        right: usize,
        end: usize,
        slots: &mut PageManager,
        mut offer: impl FnMut(&mut PageManager, usize, u32),
    ) -> usize {
        let mut unneeded = Vec::from_iter(self.current);
        let mut kept = None;
        for (position, slot) in self.saves.drain(..self.saves.partition_point(|&(position, _)| position <= end)) {
            if position <= right {
                offer(slots, position, slot);
                kept = Some((position, slot));
            }
            if !unneeded.contains(&slot) {
                unneeded.push(slot);
            }
        }
        let (position, slot) = kept.expect("a step saves after its certain rows");
        self.current = Some(slot);
        self.release_slots(slots, unneeded);
        position
    }

    /// Gives up every slot.
    pub fn release(&mut self, slots: &mut PageManager) {
        let (saves, next) = (std::mem::take(&mut self.saves), self.next.take());
        self.release_slots(slots, saves.into_iter().map(|(_, slot)| slot).chain(next));
        self.current.take().into_iter().for_each(|slot| slots.release(slot));
    }

    /// Gives up these, apart from `current`.
    fn release_slots(&self, slots: &mut PageManager, these: impl IntoIterator<Item = u32>) {
        these.into_iter().filter(|&slot| Some(slot) != self.current).for_each(|slot| slots.release(slot));
    }
}
