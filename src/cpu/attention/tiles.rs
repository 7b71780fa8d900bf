//! The online softmax of a unit's queries over one span of keys.

use std::ops::Range;

use super::heads::Head;
use super::{AttentionCall, Kernels, Unit};
use crate::cpu::isa::{Vectors, vectorize};
use crate::cpu::layout::{Layout, Sink};
use crate::cpu::memory::with_scratch;
use crate::cpu::simd::*;
use crate::numerics::math;
use crate::numerics::{SEGMENT, TILE};
use crate::ops::{MAX_HEAD_DIM, PAGE};

pub(super) const PAGES: usize = TILE / PAGE;
/// Queries that go through a tile together. Their maxima and totals fill one vector each.
pub(super) const QUERIES: usize = WIDTH;

const _: () = assert!(2 * MAX_HEAD_DIM <= QUERIES * TILE, "the scores have room for a key and its value");

/// For each query, a softmax over some of the keys, scaled by 2^-max and not yet divided by its total.
pub(super) struct Partials<'a> {
    queries: usize,
    pub outputs: &'a mut [f32],
    pub totals: &'a mut [f32],
    pub maxima: &'a mut [f32],
}

impl<'a> Partials<'a> {
    pub fn new(memory: &'a mut [f32], queries: usize) -> Self {
        let padded = queries.next_multiple_of(QUERIES);
        let (outputs, rest) = memory.split_at_mut(memory.len() - 2 * padded);
        let (totals, maxima) = rest.split_at_mut(padded);
        Self { queries, outputs, totals, maxima }
    }

    /// The memory that [`new`](Self::new) takes.
    pub fn to_vec(&self) -> Vec<f32> {
        [&*self.outputs, self.totals, self.maxima].concat()
    }

    pub fn merge(&mut self, vectors: Vectors, later: &Partials) {
        let width = self.outputs.len() / self.queries;
        vectorize!(vectors, simd => for query in 0..self.queries {
            let max = self.maxima[query].max(later.maxima[query]);
            let (own_scale, later_scale) = (math::power_of_two(self.maxima[query] - max), math::power_of_two(later.maxima[query] - max));
            self.maxima[query] = max;
            self.totals[query] = self.totals[query].mul_add(own_scale, later.totals[query] * later_scale);
            for at in (query * width..(query + 1) * width).step_by(WIDTH) {
                let later = load(simd, later.outputs, at, 0.0) * later_scale;
                store(load(simd, self.outputs, at, 0.0).mul_add_precise(own_scale, later), self.outputs, at);
            }
        });
    }
}

pub(super) struct Workspace<'a> {
    /// The queries and a tile's weights, in the form that the products read.
    pub queries: &'a mut [f32],
    /// What turns each integer query's dots into scores.
    pub query_scales: &'a mut [f32],
    pub weights: &'a mut [f32],
    pub scores: &'a mut [f32],
}

/// One key head of the pages of a tile that a unit sees.
pub(super) struct TilePages {
    pub start: usize,
    /// Those of the unit's queries that share the key head.
    pub queries: Range<usize>,
    /// Numbered within the tile.
    pub seen: Range<usize>,
    /// For each of those in turn, the head, and a head to prefetch while that is read.
    pub heads: [[*const u32; 2]; PAGES],
}

impl AttentionCall<'_> {
    pub(super) fn with_workspace<T>(&self, unit: &Unit, work: impl FnOnce(&mut Workspace, [Partials; 2]) -> T) -> T {
        let count = self.queries(unit);
        let queries = count * self.width.next_multiple_of(SEGMENT);
        let partials = count * self.width + 2 * count.next_multiple_of(QUERIES);
        with_scratch([queries, count, QUERIES * SEGMENT, QUERIES * TILE, partials, partials], |scratch| {
            let [queries, query_scales, weights, scores, first, second] = scratch;
            work(
                &mut Workspace { queries, query_scales, weights, scores },
                [first, second].map(|memory| Partials::new(memory, count)),
            )
        })
    }

    pub(super) fn load_queries(&self, unit: &Unit, workspace: &mut Workspace) {
        let heads = unit.kv_heads.start * self.group..unit.kv_heads.end * self.group;
        self.prefetch_heads(unit, unit.positions.clone(), Head::Query, heads);
        let count = self.queries(unit);
        vectorize!(self.vectors, simd => for query in 0..count {
            let (row, number) = self.locate(unit, query);
            self.prepare_head(simd, row, (Head::Query, number), workspace.scores);
            match self.kernels {
                Kernels::Floats { dot, .. } => {
                    let layout = Layout { encoding: Some(dot.encoding), capacity: count, cols: self.width };
                    let (queries, head) = (Sink::new(workspace.queries, count, layout), &*workspace.scores);
                    // SAFETY: the workspace is this thread's.
                    unsafe { queries.store_row(query, 0..self.width, #[inline(always)] |i| load(simd, head, i, 0.0)) };
                }
                Kernels::Integers(products) => self.store_integer_query(simd, products.depth, query, workspace),
            }
        });
    }

    /// Sets `partials` to the softmax over span number `span`.
    pub(super) fn run_span(&self, unit: &Unit, span: usize, workspace: &mut Workspace, partials: &mut Partials) {
        partials.outputs.fill(0.0);
        partials.totals.fill(0.0);
        partials.maxima.fill(f32::MIN);
        let visible = self.visible(unit);
        let (first, end) = (visible.start.max(span * self.span) / TILE * TILE, visible.end.min((span + 1) * self.span));
        for (start, kv_head) in
            (first..end).step_by(TILE).flat_map(|start| unit.kv_heads.clone().map(move |head| (start, head)))
        {
            if unit.positions.len() == unit.sequence.rows && start + TILE > unit.positions.start {
                let new = unit.positions.start.max(start)..unit.positions.end.min(start + TILE);
                self.write_cache(unit, kv_head, new, workspace.scores);
            }
            let tile = (unit, &self.find_tile(unit, start, kv_head));
            match self.kernels {
                Kernels::Floats { dot, has_segments } => {
                    self.run_float_tile((dot, has_segments), tile, workspace, partials)
                }
                Kernels::Integers(products) => self.run_integer_tile(products, tile, workspace, partials),
            }
        }
    }

    /// While a page is read, the unit's next head of it is prefetched. After the last comes the first head of the page a
    /// tile further on, be it this unit's or the next one's.
    fn find_tile(&self, unit: &Unit, start: usize, kv_head: usize) -> TilePages {
        let (visible, layer) = (self.visible(unit), self.attention.layer);
        let pages = &unit.sequence.pages[..visible.end.div_ceil(PAGE)];
        let seen = visible.start.saturating_sub(start) / PAGE..(pages.len() - start / PAGE).min(PAGES);
        let mut heads = [[std::ptr::null(); 2]; PAGES];
        for (heads, page) in heads.iter_mut().zip(seen.clone().map(|page| start / PAGE + page)) {
            let keys = self.cache.keys(pages[page], layer, kv_head);
            let further = page + PAGES.min(pages.len());
            let (next_pages, next_head) = unit.next;
            let ahead = match pages.get(further) {
                _ if kv_head + 1 < unit.kv_heads.end => keys.wrapping_add(2 * self.cache.strip_words),
                Some(&page) => self.cache.keys(page, layer, unit.kv_heads.start),
                None => {
                    next_pages.get(further - pages.len()).map_or(keys, |&page| self.cache.keys(page, layer, next_head))
                }
            };
            *heads = [keys.cast_const(), ahead.cast_const()];
        }
        let (count, earlier) = (unit.positions.len() * self.group, kv_head - unit.kv_heads.start);
        TilePages { start, queries: earlier * count..(earlier + 1) * count, seen, heads }
    }

    /// Whether any query of a unit fails to see some of the tile at `start`.
    #[inline(always)]
    pub(super) fn is_masked(&self, unit: &Unit, start: usize) -> bool {
        start < self.attention.first_visible(unit.positions.end - 1) || start + TILE > unit.positions.start + 1
    }

    /// Caps and masks one query's scores for the tile at `start`, stores them in `out`, and returns each lane's
    /// highest. A NaN may upset that, but it makes the query's total NaN in any case.
    #[inline(always)]
    pub(super) fn finish_scores<S: Simd>(
        &self,
        mut scores: [f32x16<S>; PAGES],
        (unit, query): (&Unit, usize),
        start: usize,
        masked: bool,
        out: &mut [[f32; WIDTH]; PAGES],
    ) -> f32x16<S> {
        let simd = scores[0].simd;
        if let Some(cap) = self.attention.score_cap() {
            for scores in &mut scores {
                *scores = soft_cap(*scores, cap);
            }
        }
        if masked {
            let position = unit.positions.start + self.locate(unit, query).0 - unit.first_row;
            let first = self.attention.first_visible(position);
            for (page, scores) in scores.iter_mut().enumerate() {
                let keys = count_from(simd, start + page * PAGE);
                let visible = keys.simd_ge(first as i32) & keys.simd_le(position as i32);
                *scores = visible.select(*scores, splat(simd, f32::NEG_INFINITY));
            }
        }
        for page in 0..PAGES {
            scores[page].store_array(&mut out[page]);
        }
        scores[0].max(scores[1]).max(scores[2].max(scores[3]))
    }
}
