//! The memory in which a model's layers keep their state, and where each sequence of a step has its own.

use std::ops::Range;

use super::Model;
use super::layout::{CacheLayout, CacheSize};
use crate::Result;
use crate::device::unique_id;
use crate::ops::{CacheShape, Format, KvCache, Recurrence, Save, Sequence, Shape, Tensor};

/// Every layer's state, each on its layer's device: pages of keys and values, and slots of recurrent state.
#[derive(Default)]
pub struct Cache {
    /// Differs for every cache that this process makes.
    id: u64,
    pub(super) layout: CacheLayout,
    /// One for each table on each device.
    kv: Vec<KvCache>,
    /// For each layer of attention's cache, its place in `kv` and its number there.
    places: Vec<(usize, usize)>,
    /// For each recurrent layer, a row for each slot.
    states: Vec<Tensor<'static>>,
}

/// A [`Cache`], or a lone [`KvCache`], as the instructions of a step use it.
pub(super) struct CacheView<'a> {
    pub id: u64,
    kv: &'a mut [KvCache],
    /// `None` if one `KvCache` has all the layers.
    places: Option<&'a [(usize, usize)]>,
    states: &'a mut [Tensor<'static>],
}

impl<'a> CacheView<'a> {
    pub fn of(cache: &'a mut Cache) -> Self {
        Self { id: cache.id, kv: &mut cache.kv, places: Some(&cache.places), states: &mut cache.states }
    }

    pub fn of_kv(cache: &'a mut KvCache) -> Self {
        Self { id: cache.id, kv: std::slice::from_mut(cache), places: None, states: &mut [] }
    }

    /// At most one layer of attention, and one recurrent layer. No step in it may be replayed.
    pub fn of_parts(kv: &'a mut [KvCache], states: &'a mut [Tensor<'static>]) -> Self {
        Self { id: 0, kv, places: None, states }
    }

    /// The keys and values that hold one of the program's cache layers, and its number there.
    pub fn attention(&mut self, cache_layer: usize) -> (&mut KvCache, usize) {
        let (kv, layer) = self.places.map_or((0, cache_layer), |places| places[cache_layer]);
        (&mut self.kv[kv], layer)
    }

    /// The slots of one of the program's recurrent layers.
    pub fn recurrent(&mut self, state_layer: usize) -> &mut Tensor<'static> {
        &mut self.states[state_layer]
    }
}

/// The sequences of a step, in row order, and where their state is.
#[derive(Clone)]
pub(crate) struct Places {
    /// The positions of each one's rows.
    pub positions: Vec<Range<usize>>,
    /// Their pages in each table.
    pub tables: Vec<Vec<Sequence>>,
    /// Their slots, if the model is recurrent.
    pub recurrences: Vec<Recurrence>,
}

impl Places {
    /// No sequence yet.
    pub fn new(layout: &CacheLayout) -> Self {
        Self { positions: Vec::new(), tables: vec![Vec::new(); layout.tables.len()], recurrences: Vec::new() }
    }

    /// Sequences that have the same pages in every table, and whose slots are their numbers.
    pub(super) fn plain(layout: &CacheLayout, sequences: Vec<Sequence>) -> Self {
        let in_place = |(&Sequence { start, rows, .. }, slot): (&Sequence, u32)| Recurrence {
            rows,
            from: (start > 0).then_some(slot),
            saves: vec![Save { rows, slot }],
        };
        Self {
            positions: sequences.iter().map(|of| of.start..of.start.saturating_add(of.rows)).collect(),
            recurrences: sequences.iter().zip(0..).filter(|_| layout.is_recurrent()).map(in_place).collect(),
            tables: vec![sequences; layout.tables.len()],
        }
    }
}

impl Model {
    /// A cache for [`step_in`](Self::step_in), with `pages` pages in each layer of attention, and room in each
    /// recurrent layer for so many `sequences`.
    pub fn cache(&mut self, pages: usize, sequences: usize) -> Result<Cache> {
        self.cache_of_size(&CacheSize { pages: vec![pages; self.layout.tables.len()], slots: sequences })
    }

    /// The least memory of an [`Engine`](crate::engine::Engine)'s cache in which a request reaches so many positions:
    /// those of the layers that see them all, a window for each other layer of attention, and two recurrent states.
    pub fn cache_bytes(&self, positions: usize) -> usize {
        self.layout.bytes(&self.layout.least_size(positions))
    }

    pub(crate) fn cache_of_size(&mut self, size: &CacheSize) -> Result<Cache> {
        let Self { program, layout, stages, .. } = self;
        let places = vec![(0, 0); program.cache.len()];
        let mut cache = Cache { id: unique_id(), layout: layout.clone(), places, ..Cache::default() };
        for stage in stages {
            for (table, &pages) in size.pages.iter().enumerate() {
                let mut layers = Vec::new();
                for &layer in stage.share.cache_layers.iter().filter(|&&layer| layout.table_of[layer] == table) {
                    cache.places[layer] = (cache.kv.len(), layers.len());
                    layers.push(program.cache[layer]);
                }
                if !layers.is_empty() {
                    cache.kv.push(stage.device.kv_cache(CacheShape { pages, layers })?);
                }
            }
            for &layer in &stage.share.state_layers {
                let shape = Shape::new(size.slots, program.recurrent[layer].state_len());
                cache.states.push(stage.device.zeros(shape, Format::Plain)?);
            }
        }
        Ok(cache)
    }

    /// The largest cache, however it is divided, that takes at most `budgets[i]` bytes on each device i.
    pub(crate) fn cache_budget(&self, budgets: &[usize]) -> usize {
        let Self { program, layout, stages, .. } = self;
        let mut most = u128::MAX;
        for (stage, &budget) in stages.iter().zip(budgets) {
            let mut pages = vec![0; layout.tables.len()];
            for &layer in &stage.share.cache_layers {
                pages[layout.table_of[layer]] += program.cache[layer].page_bytes();
            }
            let states = stage.share.state_layers.iter().map(|&layer| program.recurrent[layer].state_len());
            let slot = (size_of::<f32>() * states.sum::<usize>(), layout.slot_bytes);
            for (here, all) in pages.into_iter().zip(layout.tables.iter().map(|table| table.page_bytes)).chain([slot]) {
                most = most.min((budget as u128 * all as u128).checked_div(here as u128).unwrap_or(u128::MAX));
            }
        }
        most.try_into().unwrap_or(usize::MAX)
    }
}
