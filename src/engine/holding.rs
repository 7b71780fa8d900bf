//! What one request holds of the cache, and what it shares with other requests.

use std::iter::repeat_n;

use super::Slot;
use super::pages::PrefixHash;
use super::pools::{Allowance, Pools};
use super::snapshots::Snapshots;
use crate::model::Places;
use crate::ops::{PAGE, Sequence};

/// A conversation's next prompt often differs from this one in its last few tokens. So a snapshot is also taken this
/// far before the last.
const BEFORE_THE_END: usize = 2 * PAGE;
/// The least power of two at which a prompt gets a snapshot.
const FIRST_SNAPSHOT: usize = 64;

pub(super) struct Holding {
    /// Its pages in each table, while it runs.
    tables: Vec<Pages>,
    snapshots: Snapshots,
    /// The hashes of its first pages, if it uses the prefix cache.
    hashes: Option<Vec<PrefixHash>>,
    scope: PrefixHash,
    /// How many of its pages the prefix cache has been offered, in every table.
    published: usize,
    /// How many of its pages an earlier request is known to have had.
    fork: usize,
    /// The last start of a page in its prompt, which is where a request with the same prompt starts.
    prompt_end: usize,
    /// Its latest snapshot after that, which the next replaces.
    latest_snapshot: Option<PrefixHash>,
}

/// Consecutive pages of a sequence. Those before `first` have left the window.
#[derive(Default)]
struct Pages {
    first: usize,
    held: Vec<u32>,
}

impl Pages {
    fn end(&self) -> usize {
        self.first + self.held.len()
    }
}

/// Why a request can't start yet.
#[derive(PartialEq)]
pub(super) enum Shortage {
    FullAttention,
    WindowsOrSlots,
}

impl Holding {
    /// Nothing yet, for a request that shares prefixes within `scope` if it `shares` any.
    pub fn new(prompt_len: usize, shares: bool, scope: [u8; 32]) -> Self {
        Self {
            tables: Vec::new(),
            snapshots: Snapshots::default(),
            hashes: shares.then(Vec::new),
            scope: PrefixHash(scope),
            published: 0,
            fork: 0,
            prompt_end: (prompt_len - 1) / PAGE * PAGE,
            latest_snapshot: None,
        }
    }

    /// Names the full pages of `tokens`, which may only grow from call to call.
    pub fn hash(&mut self, tokens: &[u32]) {
        let Some(hashes) = &mut self.hashes else { return };
        for tokens in tokens.chunks_exact(PAGE).skip(hashes.len()) {
            hashes.push(hashes.last().unwrap_or(&self.scope).next(tokens));
        }
    }

    fn page_hash(&self, page: usize) -> Option<&PrefixHash> {
        self.hashes.as_ref()?.get(page)
    }

    /// Takes the longest prefix of up to `most` positions that the cache has, and returns its length.
    pub fn take_prefix(&mut self, pools: &mut Pools, most: usize) -> usize {
        let hashes = self.hashes.as_deref().map_or(&[][..], |hashes| &hashes[..most / PAGE]);
        (self.published, self.fork) = pools.longest_prefix(hashes);
        let hashes = &hashes[..self.published];
        self.tables.clear();
        for table in &mut pools.tables {
            let first = table.kind.first_page(hashes.len() * PAGE);
            let held = hashes[first..].iter().map(|hash| table.pages.share(hash).expect("the prefix is in the cache"));
            self.tables.push(Pages { first, held: held.collect() });
        }
        self.snapshots.current = pools.slots.as_mut().zip(hashes.last()).and_then(|(slots, hash)| slots.share(hash));
        hashes.len() * PAGE
    }

    /// Whether `other`, which has computed so many positions, is on its way to a longer prefix than this request has
    /// just taken, of up to `most` positions.
    pub fn awaits(&self, other: &Self, computed: usize, most: usize) -> bool {
        let is_common = |page| self.page_hash(page).is_some_and(|hash| other.page_hash(page) == Some(hash));
        let fork = self.fork;
        let next_page = fork < most / PAGE && other.published <= fork && is_common(fork);
        next_page || (self.published < fork && other.fork == fork && computed < fork * PAGE && is_common(fork - 1))
    }

    /// What it lacks to compute so many positions beside `others` running requests.
    pub fn shortage(&self, pools: &Pools, allowance: Allowance, positions: usize, others: usize) -> Option<Shortage> {
        // A page to spare for each running request keeps the newcomer from being preempted at once.
        let short = pools.tables.iter().zip(&self.tables).find(|(table, pages)| {
            let needed = table.kind.pages_for(positions - pages.first * PAGE) - pages.held.len();
            needed + others > allowance.available(&table.pages)
        });
        if let Some((table, _)) = short {
            return Some(table.kind.window.map_or(Shortage::FullAttention, |_| Shortage::WindowsOrSlots));
        }
        // A quarter of the slots is left for snapshots and drafts.
        let slots = pools.slots.as_ref()?;
        let spare = if others > 0 { slots.capacity() / 4 } else { 0 };
        (slots.available() <= spare).then_some(Shortage::WindowsOrSlots)
    }

    /// Gets what it can't take a step without: pages of full attention for all its `known` rows, a window's page for
    /// the row after those `computed`, and a slot. False if something is lacking.
    pub fn make_room(&mut self, pools: &mut Pools, allowance: Allowance, computed: usize, known: usize) -> bool {
        let wanted = |window: Option<usize>| if window.is_some() { computed + 1 } else { known };
        self.grow(pools, allowance, wanted).is_none()
            && pools.slots.as_mut().is_none_or(|slots| self.snapshots.reserve(slots, allowance.idle_slots))
    }

    /// Gets pages for up to `positions`, and returns how many of those it has room for.
    pub fn reserve(&mut self, pools: &mut Pools, allowance: Allowance, positions: usize) -> usize {
        self.grow(pools, allowance, |_| positions).unwrap_or(positions)
    }

    /// Gets pages for the positions that are `wanted` under each window. If some are lacking, returns the first.
    fn grow(
        &mut self,
        pools: &mut Pools,
        allowance: Allowance,
        wanted: impl Fn(Option<usize>) -> usize,
    ) -> Option<usize> {
        let lacking = pools.tables.iter_mut().zip(&mut self.tables).filter_map(|(table, pages)| {
            let wanted = wanted(table.kind.window).div_ceil(PAGE);
            let count = wanted.saturating_sub(pages.end()).min(allowance.available(&table.pages));
            pages.held.extend((0..count).map(|_| table.pages.allocate(allowance.idle_pages)));
            (pages.end() < wanted).then(|| pages.end() * PAGE)
        });
        lacking.min()
    }

    /// Notes that the step's certain rows end at `position`.
    pub fn plan_certain(&mut self, pools: &Pools, position: usize) {
        if pools.slots.is_some() {
            self.snapshots.save_certain(position);
        }
    }

    /// Gets room for rows from `start` up to `end` that may be thrown away, and returns where that room ends.
    pub fn plan_tentative(&mut self, pools: &mut Pools, allowance: Allowance, start: usize, end: usize) -> usize {
        let end = self.reserve(pools, allowance, end);
        let mut save = |slots| self.snapshots.save(end, slots, allowance.idle_slots);
        if end > start && pools.slots.as_mut().is_none_or(&mut save) { end } else { start }
    }

    /// Has the step save recurrent state where a later request, or this one after a preemption, is likely to start.
    pub fn plan_snapshots(&mut self, pools: &mut Pools, allowance: Allowance, slot: &Slot) {
        let Some(slots) = pools.slots.as_mut().filter(|_| self.hashes.is_some()) else { return };
        let (end, prompt_end) = (slot.start + slot.rows, self.prompt_end);
        let after_prompt = (end / PAGE * PAGE).max(prompt_end);
        let likeliest = [self.fork * PAGE, prompt_end, after_prompt, prompt_end.saturating_sub(BEFORE_THE_END)];
        // A request that shares any prefix of the prompt so finds at least half of it.
        let powers = (FIRST_SNAPSHOT.ilog2()..=prompt_end.max(1).ilog2()).rev().map(|power| 1 << power);
        for position in likeliest.into_iter().chain(powers).filter(|&at| slot.start < at && at <= end) {
            self.snapshots.save(position, slots, allowance.idle_slots);
        }
    }

    /// Adds a slot's sequence to a step.
    pub fn place(&self, pools: &Pools, &Slot { start, rows, .. }: &Slot, places: &mut Places) {
        places.positions.push(start..start + rows);
        for (pages, sequences) in self.tables.iter().zip(&mut places.tables) {
            // No kernel reads the entry of a page that has left the window.
            let pages = repeat_n(0, pages.first).chain(pages.held.iter().copied()).collect();
            sequences.push(Sequence { start, rows, pages });
        }
        if pools.slots.is_some() {
            places.recurrences.push(self.snapshots.recurrence(start, start + rows));
        }
    }

    /// Ends a step whose rows were right up to the position `right`. Returns the position to go on from, which is
    /// earlier if no recurrent state was saved there.
    pub fn settle(&mut self, pools: &mut Pools, slot: &Slot, right: usize) -> usize {
        let Some(slots) = &mut pools.slots else { return right };
        self.snapshots.settle(right, slot.start + slot.rows, slots, |slots, position, state| {
            let Some(hashes) = self.hashes.as_ref().filter(|_| position.is_multiple_of(PAGE)) else { return };
            let hash = hashes[position / PAGE - 1];
            slots.publish(state, hash);
            if position > self.prompt_end.max(self.fork * PAGE)
                && slots.is_published(state)
                && let Some(replaced) = self.latest_snapshot.replace(hash).filter(|&replaced| replaced != hash)
            {
                slots.withdraw(&replaced);
            }
        })
    }

    /// Offers the full pages of the first `computed` positions to the prefix cache.
    pub fn publish(&mut self, pools: &mut Pools, computed: usize) {
        let Some(hashes) = &self.hashes else { return };
        for (table, pages) in pools.tables.iter_mut().zip(&self.tables) {
            let new = self.published.max(pages.first)..computed / PAGE;
            new.for_each(|page| table.pages.publish(pages.held[page - pages.first], hashes[page]));
        }
        self.published = computed / PAGE;
    }

    /// Gives up the pages that have left a window, which stay in the prefix cache while there is room, and those past
    /// its `known` rows.
    pub fn trim(&mut self, pools: &mut Pools, computed: usize, known: usize) {
        self.release_pages_from(pools, known.div_ceil(PAGE));
        for (table, pages) in pools.tables.iter_mut().zip(&mut self.tables) {
            let first = table.kind.first_page(computed);
            for (page, number) in pages.held.drain(..first - pages.first).zip(pages.first..) {
                if let Some(hashes) = self.hashes.as_ref().filter(|_| number >= self.published) {
                    table.pages.publish(page, hashes[number]);
                }
                table.pages.release(page);
            }
            pages.first = first;
        }
    }

    /// Takes all its prefixes out of the cache.
    pub fn withdraw(&self, pools: &mut Pools) {
        for pool in pools.managers() {
            self.hashes.iter().flatten().for_each(|hash| pool.withdraw(hash));
        }
    }

    /// Gives up everything.
    pub fn release(&mut self, pools: &mut Pools) {
        self.release_pages_from(pools, 0);
        if let Some(slots) = &mut pools.slots {
            self.snapshots.release(slots);
        }
    }

    fn release_pages_from(&mut self, pools: &mut Pools, page: usize) {
        for (table, pages) in pools.tables.iter_mut().zip(&mut self.tables) {
            // Last first, so that a prefix is evicted from its end: a page is of no use without those before it.
            let kept = page.saturating_sub(pages.first).min(pages.held.len());
            pages.held.drain(kept..).rev().for_each(|page| table.pages.release(page));
        }
    }
}
