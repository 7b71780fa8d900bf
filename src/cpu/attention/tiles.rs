//! The online softmax of a unit's queries over one span of keys.

use std::ops::Range;

use super::{Job, Unit};
use crate::cpu::dot::{Finish, Product, Strip, depth};
use crate::cpu::isa::{Vectors, vectorize};
use crate::cpu::layout::{Encoding, Layout, Sink};
use crate::cpu::memory::with_scratch;
use crate::cpu::simd::*;
use crate::numerics::math::power_of_two;
use crate::numerics::{SEGMENT, TILE};
use crate::ops::{MAX_HEAD_DIM, PAGE};

const PAGES: usize = TILE / PAGE;
/// Queries that go through a tile together. Their scores and weights stay in the first-level cache.
const QUERIES: usize = 12;

const _: () = assert!(MAX_HEAD_DIM <= SEGMENT, "a score is one chain");

/// For each query, a softmax over some of the keys, scaled by 2^-max and not yet divided by its total.
pub(super) struct Partials<'a> {
    pub outputs: &'a mut [f32],
    pub totals: &'a mut [f32],
    maxima: &'a mut [f32],
}

impl<'a> Partials<'a> {
    pub fn new(memory: &'a mut [f32], queries: usize) -> Self {
        let (outputs, rest) = memory.split_at_mut(memory.len() - 2 * queries);
        let (totals, maxima) = rest.split_at_mut(queries);
        Self { outputs, totals, maxima }
    }

    /// The memory that [`new`](Self::new) takes.
    pub fn to_vec(&self) -> Vec<f32> {
        [&*self.outputs, self.totals, self.maxima].concat()
    }

    pub fn merge(&mut self, vectors: Vectors, later: &Partials) {
        let width = self.outputs.len() / self.totals.len();
        vectorize!(vectors, simd => for query in 0..self.totals.len() {
            let max = self.maxima[query].max(later.maxima[query]);
            let (own_scale, later_scale) = (power_of_two(self.maxima[query] - max), power_of_two(later.maxima[query] - max));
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

impl Job<'_> {
    pub(super) fn with_workspace<T>(&self, unit: &Unit, work: impl FnOnce(&mut Workspace, [Partials; 2]) -> T) -> T {
        let (count, stride) = (self.queries(unit), self.dot.encoding.words(SEGMENT));
        let partials = count * (self.width + 2);
        with_scratch([count * stride, QUERIES * stride, QUERIES * TILE, partials, partials], |scratch| {
            let [queries, weights, scores, first, second] = scratch;
            work(
                &mut Workspace { queries, weights, scores },
                [first, second].map(|memory| Partials::new(memory, count)),
            )
        })
    }

    pub(super) fn load_queries(&self, unit: &Unit, workspace: &mut Workspace) {
        let count = self.queries(unit);
        let layout = Layout { encoding: Some(self.dot.encoding), capacity: count, cols: self.width };
        let (queries, head) = (Sink::new(workspace.queries, count, layout), &mut *workspace.scores);
        vectorize!(self.vectors, simd => for query in 0..count {
            self.prepare_head(simd, unit.first_row + query / self.group, unit.kv_head * self.group + query % self.group, head);
            for start in (0..self.width).step_by(WIDTH) {
                // SAFETY: the workspace is this thread's.
                unsafe { queries.store(query, start, self.width, load(simd, head, start, 0.0)) };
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
        let mut tile = TileStrips { start: 0, pages: 0..0, keys: [Strip::UNUSED; _], values: [Strip::UNUSED; _] };
        for start in (first..end).step_by(TILE) {
            self.find_tile(unit, start, &mut tile);
            for query in (0..self.queries(unit)).step_by(QUERIES) {
                self.run_tile(unit, &tile, query..self.queries(unit).min(query + QUERIES), workspace, partials);
            }
        }
    }

    /// While a tile's keys are read its values are prefetched, and while those are read, the next tile's keys.
    fn find_tile(&self, unit: &Unit, start: usize, tile: &mut TileStrips) {
        let (visible, pages) = (self.visible(unit), &unit.sequence.pages);
        let keys = |page: usize| self.cache.keys(pages[page], self.attention.layer, unit.kv_head).cast_const();
        let (strip_words, strips) = (self.cache.strip_words, self.width / WIDTH);
        let value_words = strip_words / strips;
        tile.start = start;
        tile.pages = visible.start.saturating_sub(start) / PAGE..(visible.end - start).div_ceil(PAGE).min(PAGES);
        for (index, page) in tile.pages.clone().map(|page| start / PAGE + page).enumerate() {
            let values = keys(page).wrapping_add(strip_words);
            tile.keys[index] = Strip { words: keys(page), ahead: values.cast() };
            // After the last tile comes the same sequence's next head, most likely.
            let next = if page + PAGES < pages.len() {
                keys(page + PAGES)
            } else {
                keys(page % PAGES).wrapping_add(2 * strip_words)
            };
            for strip in 0..strips {
                let offset = strip * value_words;
                tile.values[index * strips + strip] =
                    Strip { words: values.wrapping_add(offset), ahead: next.wrapping_add(offset).cast() };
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
            steps: self.width / depth,
            ahead,
            out: workspace.scores[first_key..].as_mut_ptr(),
            out_stride: TILE,
            finish: Finish::Store,
        };
        // SAFETY: `Device` has checked the pages, no thread writes the cache now, and the workspace has these rows.
        unsafe { self.dot.multiply(&scores) };

        let mut factors = [1.0; QUERIES];
        vectorize!(self.vectors, simd => self.weigh(simd, unit, tile, queries.clone(), workspace, partials, &mut factors));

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

    /// Turns dots into weights, and brings each query's maximum and total up to date. Where a maximum rises, `factors`
    /// gets the power of two that rescales the output.
    #[inline(always)]
    #[allow(clippy::too_many_arguments, reason = "the middle of `run_tile`, apart so as to be vectorised")]
    fn weigh<S: Simd>(
        &self,
        simd: S,
        unit: &Unit,
        tile: &TileStrips,
        queries: Range<usize>,
        workspace: &mut Workspace,
        partials: &mut Partials,
        factors: &mut [f32],
    ) {
        let (encoding, scale) = (self.dot.encoding, self.attention.score_scale());
        let seen_by_all = self.attention.first_visible(unit.positions.end - 1)..unit.positions.start + 1;
        let masked = tile.start < seen_by_all.start || tile.start + TILE > seen_by_all.end;
        let dots = workspace.scores.as_chunks::<WIDTH>().0.as_chunks::<PAGES>().0;
        let weight_rows = workspace.weights.chunks_exact_mut(encoding.words(SEGMENT));
        for (((query, dots), out), factor) in queries.zip(dots).zip(weight_rows).zip(factors) {
            let mut scores = [splat(simd, 0.0); PAGES];
            for page in 0..PAGES {
                scores[page] = f32x16::load_array_ref(simd, &dots[page]) * scale;
            }
            if masked {
                let position = unit.positions.start + query / self.group;
                let first = self.attention.first_visible(position);
                for (page, scores) in scores.iter_mut().enumerate() {
                    let keys = count_from(simd, tile.start + page * PAGE);
                    let visible = keys.simd_ge(first as i32) & keys.simd_le(position as i32);
                    *scores = visible.select(*scores, splat(simd, f32::NEG_INFINITY));
                }
            }

            // A NaN score may upset the maximum, but it makes the total NaN in any case.
            let mut max = partials.maxima[query];
            let highest = scores[0].max(scores[1]).max(scores[2].max(scores[3]));
            if highest.simd_gt(max).any_true() {
                let risen = highest.reduce_max().ceil();
                (*factor, max) = (power_of_two(max - risen), risen);
                partials.maxima[query] = max;
            }

            let mut weights = scores;
            for weights in &mut weights {
                *weights = attention_weight(*weights - max, encoding.operand());
            }
            let total = fold((weights[0] + weights[2]) + (weights[1] + weights[3]));
            partials.totals[query] = partials.totals[query].mul_add(*factor, total);
            let out = out.as_chunks_mut::<WIDTH>().0;
            if encoding == Encoding::Paired {
                f32x16::from_bits(pair(weights[0], weights[1])).store_array(&mut out[0]);
                f32x16::from_bits(pair(weights[2], weights[3])).store_array(&mut out[1]);
            } else {
                for page in 0..PAGES {
                    weights[page].store_array(&mut out[page]);
                }
            }
        }
    }
}
