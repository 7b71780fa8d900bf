//! Attention in `int8`: quantising heads, and the online softmax over one tile.
//!
//! For one head, a page of the cache is the squares of its keys, the scales of its keys and of its values, and the
//! squares of its values. Every value's scale is finite, written or not: a position whose key or value isn't has a NaN
//! for its key's scale and 0 for its value's. So a masked position, whose weight is 0, can't reach a result.

#[cfg(target_arch = "aarch64")]
mod arm;
mod products;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::Range;

pub(in crate::cpu) use products::Products;
use products::{Factors, Product, SQUARE, Squares};
#[cfg(all(test, target_arch = "x86_64"))]
pub(in crate::cpu) use x86::VNNI_STAND_IN;

use super::tiles::{PAGES, Partials, QUERIES, TilePages, Workspace};
use super::{AttentionCall, Unit};
use crate::cpu::integer::rotate;
use crate::cpu::isa::vectorize;
use crate::cpu::memory::{Purpose, prefetch};
use crate::cpu::simd::*;
use crate::numerics::integer::scale_of;
use crate::numerics::math::{ROUNDER, weight_scales};
use crate::numerics::{CANONICAL_NAN, Operand, TILE, math};
use crate::ops::PAGE;

/// A page's scales of keys, and of values.
type Scales = [[f32; PAGE]; 2];

/// Rotates a padded head, turns it into integers in the low bits of its words, and returns their scale.
#[inline(always)]
fn quantise<S: Simd>(simd: S, head: &mut [f32]) -> f32 {
    rotate(simd, head);
    let head = head.as_chunks_mut::<WIDTH>().0;
    let mut largest = u32x16::splat(simd, 0);
    for lanes in &*head {
        largest = largest.max(f32x16::load_array_ref(simd, lanes).abs().to_words());
    }
    let scale = scale_of(simd.reduce_max_u32x16(largest));
    // Whatever integers a NaN scale is given, they reach no result.
    let inverse = if scale > 0.0 { 1.0 / scale } else { 0.0 };
    for lanes in head {
        (f32x16::load_array_ref(simd, lanes) * inverse + ROUNDER).store_array(lanes);
    }
    scale
}

/// The low byte of each word.
#[inline(always)]
fn low_bytes<S: Simd>(words: u32x16<S>) -> [u8; WIDTH] {
    let (simd, (low, high)) = (words.simd, words.split());
    let (low, high) = simd.narrow_u32x8(low, high).split();
    simd.narrow_u16x8(low, high).to_array()
}

/// Stores integers to which [`ROUNDER`] has been added.
#[inline(always)]
fn store_factors<S: Simd>(rounded: f32x16<S>, depth: usize, out: &mut Factors) {
    if depth == 4 {
        out[..4].copy_from_slice(&bytemuck::cast::<_, [u32; 4]>(low_bytes(rounded.to_words())));
    } else {
        let (low, high) = rounded.to_words().split();
        *out = bytemuck::cast(rounded.simd.narrow_u32x8(low, high).to_array());
    }
}

/// Stores a key in one lane of the keys' squares, and its value in one step of the values'.
#[inline(always)]
fn scatter<S: Simd, const DEPTH: usize>(
    simd: S,
    [key, value]: [&[f32]; 2],
    [keys, values]: [&mut [u8]; 2],
    slot: usize,
) {
    for (elements, square) in key.as_chunks().0.iter().zip(keys.as_chunks_mut::<SQUARE>().0) {
        let bytes = low_bytes(f32x16::load_array_ref(simd, elements).to_words());
        for (step, bytes) in bytes.as_chunks::<DEPTH>().0.iter().enumerate() {
            square.as_chunks_mut().0[step * WIDTH + slot % PAGE] = *bytes;
        }
    }
    for (elements, square) in value.as_chunks().0.iter().zip(values.as_chunks_mut::<SQUARE>().0) {
        let step = &mut square.as_chunks_mut::<DEPTH>().0[slot % PAGE / DEPTH * WIDTH..][..WIDTH];
        for (lane, element) in step.iter_mut().zip::<&[f32; WIDTH]>(elements) {
            lane[slot % DEPTH] = element.to_bits() as u8;
        }
    }
}

/// Quantises and stores one position, whose key and value are padded.
///
/// # Safety
/// `page` must be one head of a page of the cache, which no other thread may be using.
#[inline(always)]
pub(super) unsafe fn write<S: Simd>(simd: S, depth: usize, (page, slot): (*mut u32, usize), pair: &mut [f32]) {
    let (width, mut scales) = (pair.len() / 2, [0.0; 2]);
    for (head, scale) in pair.chunks_exact_mut(width).zip(&mut scales) {
        *scale = quantise(simd, head);
    }
    if scales[0].is_nan() || scales[1].is_nan() {
        scales = [CANONICAL_NAN, 0.0];
    }
    // SAFETY: the caller's promise.
    let page = unsafe { std::slice::from_raw_parts_mut(page.cast::<u8>(), 2 * PAGE * width + size_of::<Scales>()) };
    let (keys, rest) = page.split_at_mut(PAGE * width);
    let (stored, values) = rest.split_at_mut(size_of::<Scales>());
    let stored: &mut Scales = bytemuck::from_bytes_mut(stored);
    [stored[0][slot], stored[1][slot]] = scales;
    if depth == 4 {
        scatter::<S, 4>(simd, pair.split_at(width).into(), [keys, values], slot);
    } else {
        scatter::<S, 2>(simd, pair.split_at(width).into(), [keys, values], slot);
    }
}

impl AttentionCall<'_> {
    /// Quantises the padded head in the workspace's scores, as query number `query` of `count`.
    #[inline(always)]
    pub(super) fn store_integer_query<S: Simd>(&self, simd: S, depth: usize, query: usize, workspace: &mut Workspace) {
        let (head, count) = (&mut workspace.scores[..self.width], workspace.query_scales.len());
        workspace.query_scales[query] = quantise(simd, head) * self.attention.score_scale();
        let factors: &mut [Factors] = bytemuck::cast_slice_mut(workspace.queries);
        for (square, lanes) in head.as_chunks().0.iter().enumerate() {
            store_factors(f32x16::load_array_ref(simd, lanes), depth, &mut factors[square * count + query]);
        }
    }

    pub(super) fn run_integer_tile(
        &self,
        products: Products,
        (unit, tile): (&Unit, &TilePages),
        workspace: &mut Workspace,
        partials: &mut Partials,
    ) {
        let (count, width, seen) = (self.queries(unit), self.width, tile.seen.len());
        let squares = |offset: usize| {
            tile.heads.map(|[head, ahead]| Squares {
                first: head.cast::<i8>().wrapping_add(offset),
                ahead: ahead.cast::<i8>().wrapping_add(offset),
            })
        };
        let (keys, values) = (squares(0), squares(PAGE * width + size_of::<Scales>()));
        let mut scales = [&[[0.0; PAGE]; 2]; PAGES];
        for (scales, page) in scales[tile.seen.clone()].iter_mut().zip(squares(PAGE * width)) {
            // SAFETY: `Device` has checked the pages, and no other thread writes them now.
            *scales = unsafe { &*page.first.cast::<Scales>() };
            (0..2).for_each(|line| prefetch(page.ahead.wrapping_add(64 * line), Purpose::Soon));
        }

        for first in tile.queries.clone().step_by(QUERIES) {
            let (queries, mut rescaling) = (first..tile.queries.end.min(first + QUERIES), [[0.0; 2]; QUERIES]);
            let mut dots = Product {
                factors: &bytemuck::cast_slice(workspace.queries)[first..],
                stride: count,
                rows: queries.len(),
                pages: &keys[..seen],
                width,
                out: &mut workspace.scores[tile.seen.start * PAGE..],
                rescaling: &[],
            };
            // SAFETY: as above, and the workspace has these rows.
            unsafe { (products.of_keys)(&mut dots) };
            vectorize!(self.vectors, simd => {
                self.weigh_dots(simd, (unit, tile.start, queries.clone()), scales, workspace, partials, &mut rescaling);
                quantise_weights(simd, products.depth, workspace, &mut rescaling[..queries.len()]);
            });
            let mut outputs = Product {
                factors: &bytemuck::cast_slice(workspace.weights)[tile.seen.start * QUERIES..],
                stride: QUERIES,
                rows: queries.len(),
                pages: &values[..seen],
                width,
                out: &mut partials.outputs[first * width..],
                rescaling: &rescaling,
            };
            // SAFETY: as above.
            unsafe { (products.of_values)(&mut outputs) };
        }
    }

    /// Turns the dots into weights times their values' scales, and brings each query's maximum and total up to date.
    /// `rescaling` gets the power of two for each query's output so far, and the largest of those products.
    #[inline(always)]
    fn weigh_dots<S: Simd>(
        &self,
        simd: S,
        (unit, start, queries): (&Unit, usize, Range<usize>),
        scales: [&Scales; PAGES],
        workspace: &mut Workspace,
        partials: &mut Partials,
        rescaling: &mut [[f32; 2]],
    ) {
        let rows = workspace.scores.as_chunks_mut::<WIDTH>().0.as_chunks_mut::<PAGES>().0;
        let masked = self.is_masked(unit, start);
        // Each pass is a long chain for one query, so short passes let the queries overlap.
        for ((query, row), [old, _]) in queries.clone().zip(&mut *rows).zip(&mut *rescaling) {
            let mut scores = [splat(simd, workspace.query_scales[query]); PAGES];
            for page in 0..PAGES {
                scores[page] *=
                    f32x16::load_array_ref(simd, &row[page]) * f32x16::load_array_ref(simd, &scales[page][0]);
            }
            let highest = simd.reduce_max_f32x16(self.finish_scores(scores, (unit, query), start, masked, row)).ceil();
            let before = partials.maxima[query];
            *old = 1.0;
            if highest > before {
                (*old, partials.maxima[query]) = (math::power_of_two(before - highest), highest);
            }
        }
        for ((query, row), [old, largest]) in queries.zip(rows).zip(rescaling) {
            let mut weights = [splat(simd, partials.maxima[query]); PAGES];
            let mut scaled = weights;
            for page in 0..PAGES {
                weights[page] =
                    attention_weight(f32x16::load_array_ref(simd, &row[page]) - weights[page], Operand::Int8);
                scaled[page] = weights[page] * f32x16::load_array_ref(simd, &scales[page][1]);
                scaled[page].store_array(&mut row[page]);
            }
            let sum = fold((weights[0] + weights[2]) + (weights[1] + weights[3]));
            partials.totals[query] = partials.totals[query].mul_add(*old, sum);
            *largest = simd.reduce_max_f32x16(scaled[0].max(scaled[1]).max(scaled[2].max(scaled[3])));
        }
    }
}

/// Rounds each query's weights to 8 bits, and replaces the largest of them in `rescaling` with their scale.
#[inline(always)]
fn quantise_weights<S: Simd>(simd: S, depth: usize, workspace: &mut Workspace, rescaling: &mut [[f32; 2]]) {
    let factors: &mut [Factors] = bytemuck::cast_slice_mut(workspace.weights);
    for (query, (row, [_, scale])) in workspace.scores.as_chunks::<TILE>().0.iter().zip(rescaling).enumerate() {
        let inverse;
        (*scale, inverse) = weight_scales(*scale);
        for (page, weights) in row.as_chunks().0.iter().enumerate() {
            let rounded = f32x16::load_array_ref(simd, weights).mul_add_precise(inverse, ROUNDER);
            store_factors(rounded, depth, &mut factors[page * QUERIES + query]);
        }
    }
}
