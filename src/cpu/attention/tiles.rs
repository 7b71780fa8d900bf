//! The online softmax of a unit's queries over one span of keys.

use std::ops::Range;

use super::heads::Head;
use super::{AttentionCall, Unit};
use crate::cpu::dot::{Finish, Product, Strip, depth};
use crate::cpu::isa::{Vectors, vectorize};
use crate::cpu::layout::{Encoding, Layout, Sink};
use crate::cpu::memory::with_scratch;
use crate::cpu::simd::*;
use crate::numerics::math;
use crate::numerics::{SEGMENT, TILE};
use crate::ops::{MAX_HEAD_DIM, PAGE};

const PAGES: usize = TILE / PAGE;
/// Queries that go through a tile together. Their maxima and totals fill one vector each.
const QUERIES: usize = WIDTH;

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
    /// Operands, one segment apart.
    queries: &'a mut [f32],
    weights: &'a mut [f32],
    scores: &'a mut [f32],
}

/// The pages of one tile that a unit sees, as the strips of its two products.
struct TileStrips {
    start: usize,
    /// Numbered within the tile.
    pages: Range<usize>,
    keys: [Strip; PAGES],
    values: [Strip; PAGES * MAX_HEAD_DIM / WIDTH],
}

impl AttentionCall<'_> {
    pub(super) fn with_workspace<T>(&self, unit: &Unit, work: impl FnOnce(&mut Workspace, [Partials; 2]) -> T) -> T {
        let (count, stride) = (self.queries(unit), self.dot.encoding.words(SEGMENT));
        let partials = count * self.width + 2 * count.next_multiple_of(QUERIES);
        with_scratch(
            [count * stride * self.width.div_ceil(SEGMENT), QUERIES * stride, QUERIES * TILE, partials, partials],
            |scratch| {
                let [queries, weights, scores, first, second] = scratch;
                work(
                    &mut Workspace { queries, weights, scores },
                    [first, second].map(|memory| Partials::new(memory, count)),
                )
            },
        )
    }

    pub(super) fn load_queries(&self, unit: &Unit, workspace: &mut Workspace) {
        self.prefetch_heads(
            unit,
            unit.positions.clone(),
            Head::Query,
            unit.kv_head * self.group..(unit.kv_head + 1) * self.group,
        );
        let count = self.queries(unit);
        let layout = Layout { encoding: Some(self.dot.encoding), capacity: count, cols: self.width };
        let (queries, head) = (Sink::new(workspace.queries, count, layout), &mut *workspace.scores);
        vectorize!(self.vectors, simd => for query in 0..count {
            let (row, number) = self.locate(unit, query);
            self.prepare_head(simd, row, (Head::Query, number), head);
            // SAFETY: the workspace is this thread's.
            unsafe { queries.store_row(query, 0..self.width, #[inline(always)] |i| load(simd, head, i, 0.0)) };
        });
    }

    /// Sets `partials` to the softmax over span number `span`.
    pub(super) fn run_span(&self, unit: &Unit, span: usize, workspace: &mut Workspace, partials: &mut Partials) {
        partials.outputs.fill(0.0);
        partials.totals.fill(0.0);
        partials.maxima.fill(f32::MIN);
        let visible = self.visible(unit);
        let (first, end) = (visible.start.max(span * self.span) / TILE * TILE, visible.end.min((span + 1) * self.span));
        let mut tile = TileStrips { start: 0, pages: 0..0, keys: [Strip::UNUSED; _], values: [Strip::UNUSED; _] };
        for start in (first..end).step_by(TILE) {
            if unit.positions.len() == unit.sequence.rows && start + TILE > unit.positions.start {
                self.write_cache(
                    unit,
                    unit.positions.start.max(start)..unit.positions.end.min(start + TILE),
                    workspace.scores,
                );
            }
            self.find_tile(unit, start, &mut tile);
            for query in (0..self.queries(unit)).step_by(QUERIES) {
                self.run_tile(unit, &tile, query..self.queries(unit).min(query + QUERIES), workspace, partials);
            }
        }
    }

    /// While a page is read, the one a tile further on is prefetched, be it this unit's or the next one's.
    fn find_tile(&self, unit: &Unit, start: usize, tile: &mut TileStrips) {
        let (visible, layer) = (self.visible(unit), self.attention.layer);
        let (strip_words, strips) = (self.cache.strip_words, self.width / WIDTH);
        let pages = &unit.sequence.pages[..visible.end.div_ceil(PAGE)];
        tile.start = start;
        tile.pages = visible.start.saturating_sub(start) / PAGE..(pages.len() - start / PAGE).min(PAGES);
        for (index, page) in tile.pages.clone().map(|page| start / PAGE + page).enumerate() {
            let keys = self.cache.keys(pages[page], layer, unit.kv_head);
            let further = page + PAGES.min(pages.len());
            let (next_pages, next_head) = unit.next;
            let ahead = match pages.get(further) {
                Some(&page) => self.cache.keys(page, layer, unit.kv_head),
                None => {
                    next_pages.get(further - pages.len()).map_or(keys, |&page| self.cache.keys(page, layer, next_head))
                }
            };
            let strip = |offset| Strip { words: keys.wrapping_add(offset), ahead: ahead.wrapping_add(offset).cast() };
            tile.keys[index] = strip(0);
            for (number, values) in tile.values[index * strips..][..strips].iter_mut().enumerate() {
                *values = strip(strip_words + number * PAGE / depth(self.shape.operand) * WIDTH);
            }
        }
    }

    fn run_tile(
        &self,
        unit: &Unit,
        tile: &TileStrips,
        queries: Range<usize>,
        workspace: &mut Workspace,
        partials: &mut Partials,
    ) {
        let (encoding, depth) = (self.dot.encoding, depth(self.shape.operand));
        let (first_key, strips) = (tile.pages.start * PAGE, self.width / WIDTH);
        let ahead = if queries.start == 0 { 4 * self.cache.strip_words } else { 0 };
        let scores = Product {
            x: workspace.queries[queries.start * encoding.words(SEGMENT)..].as_ptr(),
            rows: queries.len(),
            w: tile.keys.as_ptr(),
            strips: tile.pages.len(),
            runs: 1,
            steps: self.width.min(SEGMENT) / depth,
            ahead,
            out: workspace.scores[first_key..].as_mut_ptr(),
            out_stride: TILE,
            finish: Finish::Store,
        };
        // SAFETY: `Device` has checked the pages, no other thread writes them now, and the workspace has these rows.
        unsafe { self.dot.multiply(&scores) };
        for first in (SEGMENT..self.width).step_by(SEGMENT) {
            let keys = tile.keys.map(|keys| Strip { words: keys.words.wrapping_add(first / depth * WIDTH), ..keys });
            let segment = Product {
                x: scores.x.wrapping_add(self.queries(unit) * encoding.words(first)),
                w: keys.as_ptr(),
                steps: (self.width - first).min(SEGMENT) / depth,
                ahead: 0,
                finish: if self.has_segments { Finish::Add } else { Finish::Continue },
                ..scores
            };
            // SAFETY: as above.
            unsafe { self.dot.multiply(&segment) };
        }

        let factors = vectorize!(self.vectors, simd => {
            let highest = self.score(simd, unit, tile.start, queries.clone(), workspace.scores);
            self.weigh(highest, queries.clone(), workspace, partials).to_array()
        });

        let outputs = Product {
            x: workspace.weights[encoding.words(first_key)..].as_ptr(),
            w: tile.values.as_ptr(),
            strips,
            runs: tile.pages.len(),
            steps: PAGE / depth,
            ahead: ahead / strips,
            out: partials.outputs[queries.start * self.width..queries.end * self.width].as_mut_ptr(),
            out_stride: self.width,
            finish: Finish::Rescale(factors.as_ptr()),
            ..scores
        };
        // SAFETY: as above.
        unsafe { self.dot.multiply(&outputs) };
    }

    /// Turns the dots of the tile at `start` into masked scores, and returns each query's highest. A NaN may upset
    /// that, but it makes the query's total NaN in any case.
    #[inline(always)]
    fn score<S: Simd>(&self, simd: S, unit: &Unit, start: usize, queries: Range<usize>, dots: &mut [f32]) -> f32x16<S> {
        let scale = self.attention.score_scale();
        let seen_by_all = self.attention.first_visible(unit.positions.end - 1)..unit.positions.start + 1;
        let masked = start < seen_by_all.start || start + TILE > seen_by_all.end;
        let rows = dots.as_chunks_mut::<WIDTH>().0.as_chunks_mut::<PAGES>().0;
        let mut highest = [splat(simd, f32::NEG_INFINITY); QUERIES];
        for ((query, row), highest) in queries.zip(rows).zip(&mut highest) {
            let mut scores = [splat(simd, 0.0); PAGES];
            for page in 0..PAGES {
                scores[page] = f32x16::load_array_ref(simd, &row[page]) * scale;
            }
            if let Some(cap) = self.attention.score_cap() {
                for scores in &mut scores {
                    *scores = soft_cap(*scores, cap);
                }
            }
            if masked {
                let position = unit.positions.start + (query as u32 / self.group as u32) as usize;
                let first = self.attention.first_visible(position);
                for (page, scores) in scores.iter_mut().enumerate() {
                    let keys = count_from(simd, start + page * PAGE);
                    let visible = keys.simd_ge(first as i32) & keys.simd_le(position as i32);
                    *scores = visible.select(*scores, splat(simd, f32::NEG_INFINITY));
                }
            }
            for page in 0..PAGES {
                scores[page].store_array(&mut row[page]);
            }
            *highest = scores[0].max(scores[1]).max(scores[2].max(scores[3]));
        }
        fold_each(
            &highest,
            #[inline(always)]
            |a, b| a.max(b),
        )
    }

    /// Turns scores into weights, and brings each query's maximum and total up to date. Returns the powers of two that
    /// rescale the outputs.
    #[inline(always)]
    fn weigh<S: Simd>(
        &self,
        highest: f32x16<S>,
        queries: Range<usize>,
        workspace: &mut Workspace,
        partials: &mut Partials,
    ) -> f32x16<S> {
        let (simd, encoding) = (highest.simd, self.dot.encoding);
        let before = load(simd, partials.maxima, queries.start, 0.0);
        let maxima = before.max(highest.ceil());
        store(maxima, partials.maxima, queries.start);

        let rows = workspace.scores.as_chunks::<WIDTH>().0.as_chunks::<PAGES>().0;
        let weight_rows = workspace.weights.chunks_exact_mut(encoding.words(SEGMENT));
        let mut sums = [splat(simd, 0.0); QUERIES];
        for (((row, &max), out), sum) in
            rows.iter().zip(&partials.maxima[queries.clone()]).zip(weight_rows).zip(&mut sums)
        {
            let mut weights = [splat(simd, 0.0); PAGES];
            for page in 0..PAGES {
                weights[page] = attention_weight(f32x16::load_array_ref(simd, &row[page]) - max, encoding.operand());
            }
            *sum = (weights[0] + weights[2]) + (weights[1] + weights[3]);
            let out = out.as_chunks_mut::<WIDTH>().0;
            if encoding == Encoding::Paired {
                f32x16::from_words(pair(weights[0], weights[1])).store_array(&mut out[0]);
                f32x16::from_words(pair(weights[2], weights[3])).store_array(&mut out[1]);
            } else {
                for page in 0..PAGES {
                    weights[page].store_array(&mut out[page]);
                }
            }
        }

        let (factors, sums) = (
            power_of_two(before - maxima),
            fold_each(
                &sums,
                #[inline(always)]
                |a, b| a + b,
            ),
        );
        store(
            load(simd, partials.totals, queries.start, 0.0).mul_add_precise(factors, sums),
            partials.totals,
            queries.start,
        );
        factors
    }
}
