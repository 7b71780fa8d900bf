//! The cache's pages and slots, as the scheduler sees them.

use super::Limits;
use super::pages::{PageManager, PrefixHash};
use crate::model::{CacheLayout, CacheSize, PageTable};
use crate::ops::PAGE;

/// A snapshot of recurrent state counts as this many of [`Limits::idle_positions`].
const POSITIONS_PER_SNAPSHOT: usize = 512;

pub(super) struct Pools {
    pub tables: Vec<Table>,
    /// `None` for a model without recurrent layers.
    pub slots: Option<PageManager>,
}

pub(super) struct Table {
    pub kind: PageTable,
    pub pages: PageManager,
}

/// What one request may take from the pools.
#[derive(Clone, Copy)]
pub(super) struct Allowance {
    /// The pages of each table that may be in use.
    most_pages: usize,
    pub idle_pages: usize,
    pub idle_slots: usize,
}

impl Allowance {
    pub fn new(limits: &Limits, is_oldest: bool) -> Self {
        Self {
            most_pages: if is_oldest { usize::MAX } else { limits.cache_positions / PAGE },
            idle_pages: limits.idle_positions / PAGE,
            idle_slots: limits.idle_positions / POSITIONS_PER_SNAPSHOT,
        }
    }

    pub fn available(&self, pages: &PageManager) -> usize {
        self.most_pages.min(pages.capacity()).saturating_sub(pages.in_use())
    }
}

impl Pools {
    pub fn new(layout: &CacheLayout, size: &CacheSize) -> Self {
        let table = |(&kind, &pages)| Table { kind, pages: PageManager::new(pages) };
        let slots = layout.is_recurrent().then(|| PageManager::new(size.slots));
        Self { tables: layout.tables.iter().zip(&size.pages).map(table).collect(), slots }
    }

    /// Whether one request can reach so many positions.
    pub fn fit(&self, positions: usize) -> bool {
        self.tables.iter().all(|table| table.kind.pages_for(positions) <= table.pages.capacity())
            && self.slots.as_ref().is_none_or(|slots| slots.capacity() > 0)
    }

    /// One count of each pool.
    pub fn count(&self, count: fn(&PageManager) -> usize) -> CacheSize {
        let pages = self.tables.iter().map(|table| count(&table.pages)).collect();
        CacheSize { pages, slots: self.slots.as_ref().map_or(0, count) }
    }

    pub fn managers(&mut self) -> impl Iterator<Item = &mut PageManager> {
        self.tables.iter_mut().map(|table| &mut table.pages).chain(&mut self.slots)
    }

    /// How many of the pages with these hashes a request can start after, and how many of them full attention has.
    ///
    /// To start after a page, it needs all the pages of full attention so far, those inside each window, and a
    /// snapshot of the recurrent state.
    pub fn longest_prefix(&self, hashes: &[PrefixHash]) -> (usize, usize) {
        // For each table, the page since which none is missing.
        let mut unbroken = vec![0; self.tables.len()];
        let (mut usable, mut known) = (0, 0);
        for (hash, end) in hashes.iter().zip(1..) {
            let mut is_usable = self.slots.as_ref().is_none_or(|slots| slots.contains(hash));
            for (table, unbroken) in self.tables.iter().zip(&mut unbroken) {
                match (table.pages.contains(hash), table.kind.window) {
                    (false, None) => return (usable, known),
                    (true, None) => known = end,
                    (false, Some(_)) => *unbroken = end,
                    (true, Some(_)) => {}
                }
                is_usable &= *unbroken <= table.kind.first_page(end * PAGE);
            }
            if is_usable {
                (usable, known) = (end, end);
            }
        }
        (usable, known)
    }
}
