//! How large the cache is, and how its memory is divided between full attention, windows and recurrent states.

use super::Engine;
use super::pools::Pools;
use crate::model::{Cache, CacheLayout, CacheSize, Model};
use crate::ops::PAGE;
use crate::{Device, Error, Result};

/// The default budget of a CPU's cache. It is address space: only the pages that are written take memory.
const CPU_CACHE_BYTES: usize = 4 << 30;
/// The share of a GPU's free memory that the cache takes by default. The rest is for a step's activations.
const GPU_CACHE_PERCENT: usize = 80;
/// The slots that a request can use: its state, those of a draft or a pass that runs ahead, and a snapshot.
const SLOTS_PER_REQUEST: usize = 4;
/// Pages and slots have 32-bit numbers.
const MOST_PAGES: usize = u32::MAX as usize;

pub(super) struct Budget {
    bytes: usize,
    /// What a full batch of full contexts can use.
    useful: CacheSize,
    /// The most positions that one request can reach.
    pub positions: usize,
    /// Whether the present division was made for one long request.
    is_widened: bool,
}

impl Budget {
    /// A budget of `memory` bytes, or else the default one for batches of up to `max_batch` requests.
    pub fn new(model: &mut Model, memory: Option<usize>, max_batch: usize) -> Result<Self> {
        let (layout, context) = (model.layout().clone(), model.config().context);
        // Beside its window, a request can use as much again for a chunk of prefill and for idle prefixes.
        let pages = layout.tables.iter().map(|table| context.div_ceil(PAGE).min(2 * table.pages_for(context)));
        let useful = CacheSize {
            pages: pages.map(|pages| pages.saturating_mul(max_batch)).collect(),
            slots: if layout.is_recurrent() { SLOTS_PER_REQUEST * max_batch } else { 0 },
        };
        let default = |(device, _): (&Device, _)| {
            Ok(device.free_memory()?.map_or(CPU_CACHE_BYTES, |free| free / 100 * GPU_CACHE_PERCENT))
        };
        let default = model.cache_budget(&model.devices().map(default).collect::<Result<Vec<_>>>()?);
        let mut budget = Self::of(&layout, context, memory.unwrap_or(default.min(layout.bytes(&useful))), useful)?;

        // Under a cap on address space, as clusters set, the default shrinks until it leaves as much again free.
        while memory.is_none() && model.threads().is_some() && budget.bytes / 2 >= model.cache_bytes(1) {
            let size = budget.size(&layout, 0);
            let first = model.cache_of_size(&size);
            let second = if model.devices().all(|(device, _)| device.is_cpu()) {
                model.cache_of_size(&size).err()
            } else {
                None
            };
            if !matches!(first.err().or(second), Some(Error::OutOfMemory { .. })) {
                break;
            }
            budget = Self::of(&layout, context, budget.bytes / 2, budget.useful)?;
        }
        Ok(budget)
    }

    fn of(layout: &CacheLayout, context: usize, bytes: usize, useful: CacheSize) -> Result<Self> {
        let least = |pages: usize| layout.bytes(&layout.least_size(pages * PAGE));
        if least(1) > bytes {
            let what =
                if layout.is_recurrent() { "one page and two recurrent states, which take" } else { "one page of" };
            let problem = format!("must hold at least {what} {} bytes, not {bytes} bytes", least(1));
            return Err(Error::Parameter { name: "the KV cache's memory", problem });
        }
        let most = context.div_ceil(PAGE).min(MOST_PAGES);
        let grow = |pages: usize, bit: u32| Some(pages | 1 << bit).filter(|&more| more <= most && least(more) <= bytes);
        let pages = (0..u32::BITS).rev().fold(0, |pages, bit| grow(pages, bit).unwrap_or(pages));
        Ok(Self { bytes, useful, positions: pages * PAGE, is_widened: false })
    }

    /// The division in which a request reaches `positions`.
    ///
    /// Windows and states limit how many requests run at once, and full attention how long they are. Each side gets
    /// half, and what the other can't use. That is never less than half of what the best division would give it.
    pub fn size(&self, layout: &CacheLayout, positions: usize) -> CacheSize {
        let widest = layout.tables.iter().filter_map(|table| table.window).max().unwrap_or(0);
        let mut size = layout.least_size(positions.max(widest + PAGE).min(self.positions));
        let full = layout.tables.first().filter(|table| table.window.is_none());
        let full_bytes = |size: &CacheSize| full.map_or(0, |table| table.page_bytes.saturating_mul(size.pages[0]));
        let mut more = self.useful.clone();
        more.slots = more.slots.saturating_sub(size.slots);
        more.pages.iter_mut().zip(&size.pages).for_each(|(more, &least)| *more = more.saturating_sub(least));
        if full.is_some() {
            more.pages[0] = 0;
        }

        let (wanted, mut given) = (layout.bytes(&more), self.bytes - layout.bytes(&size));
        if full.is_some() {
            let share = (self.bytes / 2).max(self.bytes.saturating_sub(full_bytes(&self.useful)));
            given = given.min(wanted).min(share.saturating_sub(layout.bytes(&size) - full_bytes(&size)));
        }
        let part = |count: usize| (count as u128 * given as u128 / wanted.max(1) as u128) as usize;
        size.slots += part(more.slots);
        size.pages.iter_mut().zip(more.pages).for_each(|(pages, more)| *pages += part(more));
        if let Some(table) = full {
            size.pages[0] += (self.bytes - layout.bytes(&size)) / table.page_bytes;
        }
        size.pages.iter_mut().chain([&mut size.slots]).for_each(|count| *count = MOST_PAGES.min(*count));
        size
    }
}

impl Engine {
    /// Divides the cache anew if the next request needs more of it for full attention, or if that is over and others
    /// wait for the windows and states that it took. Every request then starts again, as after a preemption.
    pub(super) fn refit_cache(&mut self) -> Result<()> {
        let (scheduler, budget, layout) = (&self.scheduler, &self.budget, self.model.layout());
        let Some(next) = scheduler.waiting.values().next() else { return Ok(()) };
        let needed = next.known_rows();
        if scheduler.running.is_empty() && !scheduler.pools.fit(needed) {
            // Halfway to the most, so that the request has room to grow and the windows have room for its prefill.
            let rest = budget.positions - needed;
            return self.divide_cache(next.most_rows().min(needed + if rest > 8 * PAGE { rest / 2 } else { rest }));
        }
        if budget.is_widened && scheduler.is_crowded {
            let longest = scheduler.running.values().map(|state| state.known_rows()).fold(needed, usize::max);
            if Pools::new(layout, &budget.size(layout, 0)).fit(longest + longest / 4) {
                return self.divide_cache(0);
            }
        }
        Ok(())
    }

    fn divide_cache(&mut self, positions: usize) -> Result<()> {
        while let Some(&id) = self.scheduler.running.keys().next() {
            self.scheduler.preempt(id);
        }
        // The old cache goes first, to stay within the budget. If the new one fails, the next step tries again.
        let (layout, pools) = (self.model.layout(), &mut self.scheduler.pools);
        let size = self.budget.size(layout, positions);
        let divided = Pools::new(layout, &size);
        (self.cache, *pools) = (Cache::default(), Pools::new(layout, &pools.count(|_| 0)));
        self.cache = self.model.cache_of_size(&size)?;
        (*pools, self.budget.is_widened) = (divided, positions > 0);
        Ok(())
    }
}
