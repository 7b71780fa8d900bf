//! What a model keeps of each sequence, and what that costs.

use super::program::{Action, Program};
use crate::ops::PAGE;

/// The layers of attention whose pages have the same numbers, since they need each position for equally long.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PageTable {
    /// How many positions a row sees, its own included. `None` if it sees all.
    pub window: Option<usize>,
    /// The memory of one page, over those layers.
    pub page_bytes: usize,
}

impl PageTable {
    /// The first page that a row at `position`, or any later one, reads.
    pub fn first_page(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window) / PAGE)
    }

    /// The most pages that one row of a sequence of so many positions reads.
    pub fn pages_for(&self, positions: usize) -> usize {
        positions.div_ceil(PAGE).min(self.window.map_or(usize::MAX, |window| (window - 1).div_ceil(PAGE) + 1))
    }
}

/// The kinds of state that a model's layers keep. A layer that borrows another's keeps none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct CacheLayout {
    /// One for each width of window, after that of full attention.
    pub tables: Vec<PageTable>,
    /// The table of each of [`Program::cache`]'s layers.
    pub table_of: Vec<usize>,
    /// The memory of one sequence's state at one position, over all recurrent layers. 0 if there are none.
    pub slot_bytes: usize,
}

/// How much of each kind of state a cache has room for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct CacheSize {
    /// The pages of each table.
    pub pages: Vec<usize>,
    /// The slots for recurrent state.
    pub slots: usize,
}

impl CacheLayout {
    pub fn new(program: &Program, context: usize) -> Self {
        // A layer's pages last as long as the widest of its readers needs them.
        let mut reach = vec![1; program.cache.len()];
        for instruction in program.trunk.instructions.iter().chain(&program.tail.instructions) {
            if let Action::Attend(attend) = &instruction.action {
                let window = attend.window.unwrap_or(context).min(context);
                reach[attend.cache_layer] = window.max(reach[attend.cache_layer]);
            }
        }
        let mut widths = reach.clone();
        widths.sort_unstable_by(|a, b| b.cmp(a));
        widths.dedup();

        let table = |&width: &usize| PageTable { window: (width < context).then_some(width), page_bytes: 0 };
        let mut tables: Vec<_> = widths.iter().map(table).collect();
        let table_of: Vec<_> = reach.iter().map(|reach| widths.partition_point(|width| width > reach)).collect();
        for (layer, &table) in program.cache.iter().zip(&table_of) {
            tables[table].page_bytes = tables[table].page_bytes.saturating_add(layer.page_bytes());
        }
        let slot_bytes = program.recurrent.iter().map(|shape| size_of::<f32>() * shape.state_len()).sum();
        Self { tables, table_of, slot_bytes }
    }

    pub fn is_recurrent(&self) -> bool {
        self.slot_bytes > 0
    }

    /// The smallest cache in which one sequence reaches so many positions.
    pub fn least_size(&self, positions: usize) -> CacheSize {
        // A draft needs the state before it and the state after it.
        let slots = if self.is_recurrent() { 2 } else { 0 };
        CacheSize { pages: self.tables.iter().map(|table| table.pages_for(positions)).collect(), slots }
    }

    /// The memory that a cache of this size takes.
    pub fn bytes(&self, size: &CacheSize) -> usize {
        let pages = self.tables.iter().zip(&size.pages).map(|(table, &pages)| table.page_bytes.saturating_mul(pages));
        pages.fold(self.slot_bytes.saturating_mul(size.slots), usize::saturating_add)
    }
}
