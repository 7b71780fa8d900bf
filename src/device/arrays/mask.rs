//! From an attention mask to the pages and sequences that the kernels take.
//!
//! The order of attention's sums follows the keys' positions. So positions count from each query's first visible key.
//! Then neither padding nor the keys that have left a window change a bit, whether or not the caller has dropped them.

use std::collections::HashMap;
use std::ops::Range;

use super::{Dtype, require};
use crate::Result;
use crate::ops::strided::PageSource;
use crate::ops::{PAGE, Sequence};

/// An added value up to this hides a key. It is -10,000, the mildest in common use, as bf16 rounds it.
const HIDING: f32 = -9984.0;

/// The queries that run at once under a sliding window. Their keys are cached in [`PAGE`] alignments, so this bounds memory.
const SLIDING_QUERIES: usize = 512;

/// The keys that one row of a mask shows.
pub(super) fn visible(row: &[f32], dtype: Dtype) -> Result<Range<usize>> {
    let is_boolean = dtype == Dtype::Bool;
    let shows = |x: &f32| (*x != 0.0) == is_boolean;
    // A fold has no early exit, so it is vectorised.
    let is_mask = is_boolean || row.iter().fold(true, |all, &x| all & ((x == 0.0) | (x <= HIDING)));
    require("attention", is_mask, || "a mask of floats may hold only 0 and -inf; a bias is not supported".into())?;
    let first = row.iter().position(shows).unwrap_or(0);
    let keys = first..first + row.iter().filter(|x| shows(x)).count();
    let is_unbroken = row[keys.clone()].iter().fold(true, |all, x| all & shows(x));
    require("attention", is_unbroken, || "the mask must show each query one unbroken run of keys".into())?;
    Ok(keys)
}

/// The keys that one query sees, `0..0` for none.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Seen {
    /// The item of the batch.
    pub item: usize,
    pub keys: Range<usize>,
}

/// How many of the queries should share one [`Paging`].
pub(super) fn queries_at_once(queries: &[Seen]) -> usize {
    let slides = |earlier: &Seen, later: &Seen| {
        let overlaps = earlier.keys.start < later.keys.end && later.keys.start < earlier.keys.end;
        earlier.item == later.item && earlier.keys.start != later.keys.start && overlaps
    };
    if queries.windows(2).any(|pair| slides(&pair[0], &pair[1])) { SLIDING_QUERIES } else { queries.len() }
}

/// How the queries, in order, meet a cache.
pub(super) struct Paging {
    /// The first page is zeros, for the queries that see nothing.
    pub pages: Vec<PageSource>,
    pub sequences: Vec<Sequence>,
    /// The number of the page that starts at an item's key.
    numbers: HashMap<(usize, usize), u32>,
}

impl Paging {
    pub fn new(queries: &[Seen]) -> Self {
        let mut paging = Self { pages: vec![PageSource::default()], sequences: Vec::new(), numbers: HashMap::new() };
        let continues = |earlier: &Seen, later: &Seen| {
            let Range { start, end } = earlier.keys;
            let next = if start == end { 0..0 } else { start..end + 1 };
            earlier.item == later.item && later.keys == next
        };
        for run in queries.chunk_by(continues) {
            let last = &run[run.len() - 1];
            if last.keys.is_empty() { paging.add_blind(run.len()) } else { paging.add_causal(last, run.len()) }
        }
        paging
    }

    fn add_blind(&mut self, queries: usize) {
        let of_page = |first| Sequence { start: 0, rows: PAGE.min(queries - first), pages: vec![0] };
        self.sequences.extend((0..queries).step_by(PAGE).map(of_page));
    }

    /// Adds `rows` queries, each of which sees one key more than the one before. The last sees `keys`.
    fn add_causal(&mut self, Seen { item, keys }: &Seen, rows: usize) {
        let page = |first: usize| {
            let number = *self.numbers.entry((*item, first)).or_insert_with(|| {
                self.pages.push(PageSource { item: *item, first, positions: 0 });
                self.pages.len() as u32 - 1
            });
            let positions = &mut self.pages[number as usize].positions;
            *positions = PAGE.min(keys.end - first).max(*positions);
            number
        };
        let pages = keys.clone().step_by(PAGE).map(page).collect();
        self.sequences.push(Sequence { start: keys.len() - rows, rows, pages });
    }
}
