//! The online softmax over one tile, for operands of bf16 or f32.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::tiles::{PAGES, Partials, QUERIES, TilePages, Workspace};
use super::{AttentionCall, Unit};
use crate::cpu::dot::{Dot, Finish, Product, Strip, depth};
use crate::cpu::isa::vectorize;
use crate::cpu::layout::Encoding;
use crate::cpu::memory::{Purpose, prefetch};
use crate::cpu::simd::*;
use crate::numerics::{SEGMENT, TILE};
use crate::ops::{MAX_HEAD_DIM, PAGE};

/// Memory mustn't stand idle between the two products, so one in this many of the values is prefetched there.
const EARLY: usize = 4;

/// A tile's pages as the strips of its two products.
struct TileStrips<'a> {
    start: usize,
    first_query: usize,
    pages: Range<usize>,
    keys: [Strip; PAGES],
    /// Those of the pages that are seen have been set.
    values: &'a [MaybeUninit<Strip>],
}

/// The values that the softmax prefetches. They follow the keys that the first product has prefetched.
struct Early<'a> {
    keys: &'a [Strip],
    bytes: Range<usize>,
    share: usize,
}

impl<'a> Early<'a> {
    #[inline(always)]
    fn new(keys: &'a [Strip], key_bytes: usize, shares: usize) -> Self {
        let bytes = key_bytes / EARLY;
        Self { keys, bytes: key_bytes..key_bytes + bytes, share: (bytes as u32).div_ceil(shares as u32) as usize }
    }

    #[inline(always)]
    fn prefetch_share(&mut self) {
        let end = self.bytes.end.min(self.bytes.start + self.share);
        while self.bytes.start < end {
            for keys in self.keys {
                prefetch(keys.ahead.wrapping_add(self.bytes.start), Purpose::Soon);
            }
            self.bytes.start += 64;
        }
    }
}

impl AttentionCall<'_> {
    pub(super) fn run_float_tile(
        &self,
        dot: (&Dot, bool),
        (unit, tile): (&Unit, &TilePages),
        workspace: &mut Workspace,
        partials: &mut Partials,
    ) {
        let (strip_words, strips) = (self.cache.strip_words, self.width / WIDTH);
        let value_words = PAGE / depth(self.shape.operand) * WIDTH;
        let (first_ahead, ahead_words) = (strip_words + strip_words / EARLY, value_words - value_words / EARLY);
        let is_square = tile.seen.len() == PAGES && strips.is_multiple_of(PAGES);
        // Clearing room for the longest head would slow every tile.
        let mut values = [MaybeUninit::uninit(); PAGES * MAX_HEAD_DIM / WIDTH];
        for (page, [head, _]) in tile.heads[..tile.seen.len()].iter().enumerate() {
            for (strip, place) in values[page * strips..][..strips].iter_mut().enumerate() {
                // A strip is read page after page, but memory is quicker along a page. So prefetching swaps the two.
                let (ahead_page, ahead_strip) =
                    if is_square { (strip % PAGES, strip - strip % PAGES + page) } else { (page, strip) };
                place.write(Strip {
                    words: head.wrapping_add(strip_words + strip * value_words),
                    ahead: tile.heads[ahead_page][1].wrapping_add(first_ahead + ahead_strip * ahead_words).cast(),
                });
            }
        }
        let keys = tile.heads.map(|[words, ahead]| Strip { words, ahead: ahead.cast() });
        let Range { start: first_query, end } = tile.queries;
        let tile = TileStrips { start: tile.start, first_query, pages: tile.seen.clone(), keys, values: &values };
        for query in (first_query..end).step_by(QUERIES) {
            self.run_queries(dot, unit, &tile, query..end.min(query + QUERIES), workspace, partials);
        }
    }

    fn run_queries(
        &self,
        (dot, has_segments): (&Dot, bool),
        unit: &Unit,
        tile: &TileStrips,
        queries: Range<usize>,
        workspace: &mut Workspace,
        partials: &mut Partials,
    ) {
        let (encoding, depth) = (dot.encoding, depth(self.shape.operand));
        let (first_key, strips) = (tile.pages.start * PAGE, self.width / WIDTH);
        let ahead = if queries.start == tile.first_query { 4 * self.cache.strip_words } else { 0 };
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
        unsafe { dot.multiply(&scores) };
        for first in (SEGMENT..self.width).step_by(SEGMENT) {
            let keys = tile.keys.map(|keys| Strip { words: keys.words.wrapping_add(first / depth * WIDTH), ..keys });
            let segment = Product {
                x: scores.x.wrapping_add(self.queries(unit) * encoding.words(first)),
                w: keys.as_ptr(),
                steps: (self.width - first).min(SEGMENT) / depth,
                ahead: 0,
                finish: if has_segments { Finish::Add } else { Finish::Continue },
                ..scores
            };
            // SAFETY: as above.
            unsafe { dot.multiply(&segment) };
        }

        let factors = vectorize!(self.vectors, simd => {
            let highest = self.score(simd, unit, tile.start, queries.clone(), workspace.scores);
            let early = Early::new(&tile.keys[..tile.pages.len()], ahead, queries.len() + 1);
            weigh(highest, encoding, (queries.clone(), early), workspace, partials).to_array()
        });

        let outputs = Product {
            x: workspace.weights[encoding.words(first_key)..].as_ptr(),
            w: tile.values.as_ptr().cast(),
            strips,
            runs: tile.pages.len(),
            steps: PAGE / depth,
            ahead: (ahead - ahead / EARLY) / strips,
            out: partials.outputs[queries.start * self.width..queries.end * self.width].as_mut_ptr(),
            out_stride: self.width,
            finish: Finish::Rescale(factors.as_ptr()),
            ..scores
        };
        // SAFETY: as above.
        unsafe { dot.multiply(&outputs) };
    }

    /// Turns the dots of the tile at `start` into masked scores, and returns each query's highest.
    #[inline(always)]
    fn score<S: Simd>(&self, simd: S, unit: &Unit, start: usize, queries: Range<usize>, dots: &mut [f32]) -> f32x16<S> {
        let scale = self.attention.score_scale();
        let (masked, count) = (self.is_masked(unit, start), queries.len());
        let rows = dots.as_chunks_mut::<WIDTH>().0.as_chunks_mut::<PAGES>().0;
        let mut highest = [splat(simd, f32::NEG_INFINITY); QUERIES];
        for ((query, row), highest) in queries.zip(rows).zip(&mut highest) {
            let mut scores = [splat(simd, 0.0); PAGES];
            for page in 0..PAGES {
                scores[page] = f32x16::load_array_ref(simd, &row[page]) * scale;
            }
            *highest = self.finish_scores(scores, (unit, query), start, masked, row);
        }
        fold_first(
            &highest,
            count,
            #[inline(always)]
            |a, b| a.max(b),
        )
    }
}

/// [`fold_each`], where only the first `count` vectors matter. Each of the others must have one value throughout, the
/// same for all, that `combine` keeps. A decode has few enough to skip most of the work.
#[inline(always)]
fn fold_first<S: Simd>(
    rows: &[f32x16<S>; QUERIES],
    count: usize,
    combine: impl Fn(f32x16<S>, f32x16<S>) -> f32x16<S>,
) -> f32x16<S> {
    if count > 4 {
        return fold_each(rows, combine);
    }
    macro_rules! halved {
        ($a:expr, $b:expr) => {{
            let (low, high) = $a.interleave($b);
            combine(low, high)
        }};
    }
    let (four, rest) = (halved!(halved!(rows[0], rows[2]), halved!(rows[1], rows[3])), rows[QUERIES - 1]);
    // Each quarter now has a lane for each of the four.
    let (low, high) = four.split();
    let (low, high) = combine(low.combine(low), high.combine(high)).split().0.split();
    let (low, high) = (low.combine(low), high.combine(high));
    let folded = combine(low.combine(low), high.combine(high));
    count_from(rest.simd, 0).simd_lt(4).select(folded, rest)
}

/// Turns scores into weights, and brings each query's maximum and total up to date. Returns the powers of two that
/// rescale the outputs.
#[inline(always)]
fn weigh<S: Simd>(
    highest: f32x16<S>,
    encoding: Encoding,
    (queries, mut early): (Range<usize>, Early),
    workspace: &mut Workspace,
    partials: &mut Partials,
) -> f32x16<S> {
    let simd = highest.simd;
    early.prefetch_share();
    let before = load(simd, partials.maxima, queries.start, 0.0);
    let maxima = before.max(highest.ceil());
    store(maxima, partials.maxima, queries.start);

    let rows = workspace.scores.as_chunks::<WIDTH>().0.as_chunks::<PAGES>().0;
    let weight_rows = workspace.weights.chunks_exact_mut(encoding.words(SEGMENT));
    let mut sums = [splat(simd, 0.0); QUERIES];
    for (((row, &max), out), sum) in rows.iter().zip(&partials.maxima[queries.clone()]).zip(weight_rows).zip(&mut sums)
    {
        let mut weights = [splat(simd, 0.0); PAGES];
        for page in 0..PAGES {
            weights[page] = attention_weight(f32x16::load_array_ref(simd, &row[page]) - max, encoding.operand());
        }
        early.prefetch_share();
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
        fold_first(
            &sums,
            queries.len(),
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
