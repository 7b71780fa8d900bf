//! Gated DeltaNet. A task takes one value head of one sequence through all its rows, and shares nothing with the others.
//!
//! A head's matrix lies in strips of 16 columns, a lane for each, so a product with it needs no sum across lanes. A strip
//! stays in the first-level cache for a block of rows, and one pass over it both updates it and makes two products.

use std::ops::Range;

use super::Cpu;
use super::isa::vectorize;
use super::layout::Sink;
use super::memory::{Purpose, prefetch, with_scratch};
use super::reduce::sum_with;
use super::simd::*;
use crate::numerics::CANONICAL_NAN;
use crate::ops::{DeltaNet, HeadColumns, MAX_DELTA_NET_DIM, Tensor};
use crate::reference::delta_net::{PARTS, RUN, first_part, gates, inverse_length, query_scale};

/// Rows that are convolved together, and then taken through each strip.
const BLOCK: usize = 16;
/// The elements of a key in which each partial sum has one run.
const ROUND: usize = PARTS * RUN;
/// The f32s of a row's q, k and v in a block.
const PREPARED: usize = 3 * MAX_DELTA_NET_DIM;

type Round<T> = [[T; RUN]; PARTS];

impl Cpu {
    pub(super) fn recur(&mut self, x: &Tensor, op: DeltaNet, states: &mut Tensor, out: &mut Tensor) {
        let (vectors, first_part, heads) = (self.vectors, first_part(self.order), op.shape.value_heads);
        let (len, states, out) = (op.shape.head_len(), self.sink(states), self.sink(out));
        let sequences: Vec<_> = op.batch.with_first_rows().collect();
        // Each thread takes a run of tasks, so that runs cost about the same when all sequences come in each.
        self.team.run(heads * sequences.len(), |task| {
            let (index, (first, sequence)) = (task / sequences.len(), sequences[task % sequences.len()]);
            let head = Head { x, op, index, columns: op.shape.columns(index), first_part, out };
            let slot = |slot: u32| states.address(slot as usize, index * len);
            with_scratch([len, BLOCK * PREPARED], |[unsaved, block]| {
                // Each stretch of rows works in the slot that will keep its result.
                let saves = sequence.saves.iter().map(|save| (save.rows, slot(save.slot)));
                let (mut done, mut source) = (0, sequence.from.map(slot));
                for (end, target) in saves.chain([(sequence.rows, unsaved.as_mut_ptr())]) {
                    if end == done {
                        break;
                    }
                    // SAFETY: `Device` checked that the slots exist and that no other sequence writes the source or uses
                    // the target. Other heads have other parts of them.
                    let state = unsafe {
                        match source {
                            None => target.write_bytes(0, len),
                            Some(source) if source != target => target.copy_from_nonoverlapping(source, len),
                            Some(_) => {}
                        }
                        std::slice::from_raw_parts_mut(target, len)
                    };
                    vectorize!(vectors, simd => head.advance(simd, first + done..first + end, state, block));
                    (done, source) = (end, Some(target));
                }
            });
        });
    }
}

/// One value head.
struct Head<'a> {
    x: &'a Tensor<'a>,
    op: DeltaNet<'a>,
    index: usize,
    columns: HeadColumns,
    first_part: usize,
    out: Sink<'a>,
}

impl Head<'_> {
    /// Takes `state` through `rows`, and writes their outputs.
    #[inline(always)]
    fn advance<S: Simd>(&self, simd: S, rows: Range<usize>, state: &mut [f32], block: &mut [f32]) {
        let [keys, values] = self.op.shape.padded_dims();
        let (matrix, history) = state.split_at_mut(keys * values);
        let block = block.as_chunks_mut().0.as_chunks_mut::<3>().0;
        let mut factors = [[0.0; 2]; BLOCK];
        for first in rows.clone().step_by(BLOCK) {
            let block = &mut block[..BLOCK.min(rows.end - first)];
            for ((row, prepared), factors) in (first..).zip(&mut *block).zip(&mut factors) {
                let x = self.x.row(row);
                self.prepare(simd, x, history, prepared);
                *factors = gates(self.op, self.index, x[self.columns.a], x[self.columns.b]);
            }
            let columns = (0..self.op.shape.value_dim).step_by(WIDTH);
            for (col, strip) in columns.zip(matrix.chunks_exact_mut(keys * WIDTH)) {
                let strip = strip.as_chunks_mut().0.as_chunks_mut().0.as_chunks_mut().0;
                self.scan(simd, strip, (first, col), block, &factors);
            }
            for (row, [_, _, o]) in (first..).zip(&*block) {
                self.finish(simd, row, &o[..self.op.shape.value_dim]);
            }
        }
    }

    /// Makes a row's q, k and v, padded with zeros, and moves the convolution's history on by that row.
    #[inline(always)]
    fn prepare<S: Simd>(&self, simd: S, x: &[f32], mut history: &mut [f32], to: &mut [[f32; MAX_DELTA_NET_DIM]; 3]) {
        let (shape, convolution) = (self.op.shape, self.op.convolution.row(0));
        let (channels, earlier) = (shape.channels(), shape.taps - 1);
        for (part, to) in to.iter_mut().enumerate() {
            let x = &x[self.columns.inputs[part].clone()];
            let taps = |tap: usize| &convolution[tap * channels + self.columns.channels[part]..][..x.len()];
            for col in (0..x.len()).step_by(WIDTH) {
                let window = history.split_off_mut(..earlier * WIDTH).expect("a slot has room for each channel");
                let (window, newest) = (window.as_chunks_mut::<WIDTH>().0, load(simd, x, col, 0.0));
                let mut sum = splat(simd, 0.0);
                for tap in 0..earlier {
                    let old = f32x16::load_array(simd, window[tap]);
                    sum = load(simd, taps(tap), col, 0.0).mul_add_precise(old, sum);
                    window[tap] = if tap + 1 < earlier { window[tap + 1] } else { newest.to_array() };
                }
                store(silu(load(simd, taps(earlier), col, 0.0).mul_add_precise(newest, sum)), to, col);
            }
            if part < 2 {
                let scale = if part == 0 { query_scale(x.len()) } else { 1.0 };
                let factor = inverse_length(sum_of_squares(simd, &to[..x.len()])) * scale;
                for col in (0..x.len().next_multiple_of(ROUND)).step_by(WIDTH) {
                    store(if col < x.len() { load(simd, to, col, 0.0) * factor } else { splat(simd, 0.0) }, to, col);
                }
            }
        }
    }

    /// Takes the strip from column `col` through a block that starts at row `first`. Each row's o replaces its v.
    #[inline(always)]
    fn scan<S: Simd>(
        &self,
        simd: S,
        strip: &mut [Round<[f32; WIDTH]>],
        (first, col): (usize, usize),
        block: &mut [[[f32; MAX_DELTA_NET_DIM]; 3]],
        factors: &[[f32; 2]; BLOCK],
    ) {
        let (zero, rounds) = (splat(simd, 0.0), strip.len());
        let (mut outputs, mut recalls) = ([zero; PARTS], [zero; PARTS]);
        for (round, k) in strip.iter().zip(in_rounds(&block[0][1], rounds)) {
            for (leaf, sum) in recalls.iter_mut().enumerate() {
                let part = (leaf + self.first_part) % PARTS;
                for (s, &k) in round[part].iter().zip(&k[part]) {
                    // In decode the state comes from main memory, and this is the first pass over it.
                    prefetch(s.as_ptr().wrapping_add(rounds * ROUND * WIDTH), Purpose::Soon);
                    *sum = f32x16::load_array(simd, *s).mul_add_precise(k, *sum);
                }
            }
        }
        for (row, &[decay, strength]) in factors[..block.len()].iter().enumerate() {
            // Rows of the input are far apart. Each strip fetches its share of this row's z, and of the next block.
            let x = self.x.row(first + row).as_ptr().wrapping_add(col);
            prefetch(x.wrapping_add(self.columns.z.start), Purpose::Later);
            for part in &self.columns.inputs {
                prefetch(x.wrapping_add(BLOCK * self.x.shape.cols + part.start), Purpose::Later);
            }

            let [q, k, v] = &block[row];
            let delta = (load(simd, v, col, 0.0) - add_pairs(&recalls) * decay) * strength;
            let (q, k) = (in_rounds(q, rounds), in_rounds(k, rounds));
            let next = in_rounds(&block[(row + 1).min(block.len() - 1)][1], rounds);
            for leaf in 0..PARTS {
                let (part, mut output, mut recall) = ((leaf + self.first_part) % PARTS, zero, zero);
                for round in 0..rounds {
                    for (at, lanes) in strip[round][part].iter_mut().enumerate() {
                        let decayed = f32x16::load_array(simd, *lanes) * decay;
                        let s = delta.mul_add_precise(k[round][part][at], decayed);
                        *lanes = s.to_array();
                        output = s.mul_add_precise(q[round][part][at], output);
                        recall = s.mul_add_precise(next[round][part][at], recall);
                    }
                }
                (outputs[leaf], recalls[leaf]) = (output, recall);
            }
            store(add_pairs(&outputs) + 0.0, &mut block[row][2], col);
        }
    }

    /// Writes the gated norm of a row's `o`.
    #[inline(always)]
    fn finish<S: Simd>(&self, simd: S, row: usize, o: &[f32]) {
        let (z, gain) = (&self.x.row(row)[self.columns.z.clone()], self.op.gain.row(0));
        let mean_square = sum_of_squares(simd, o) / o.len() as f32;
        let scale = if mean_square.is_finite() { 1.0 / (mean_square + self.op.epsilon).sqrt() } else { CANONICAL_NAN };
        let start = self.index * o.len();
        // SAFETY: only this task has the head's columns of the row.
        unsafe {
            self.out.store_row(
                row,
                start..start + o.len(),
                #[inline(always)]
                |col| load(simd, o, col, 0.0) * scale * load(simd, gain, col, 0.0) * silu(load(simd, z, col, 0.0)),
            );
        }
    }
}

#[inline(always)]
fn in_rounds(head: &[f32], rounds: usize) -> &[Round<f32>] {
    &head.as_chunks().0.as_chunks().0[..rounds]
}

#[inline(always)]
fn add_pairs<S: Simd>(&[a, b, c, d, e, f, g, h]: &[f32x16<S>; PARTS]) -> f32x16<S> {
    ((a + b) + (c + d)) + ((e + f) + (g + h))
}

#[inline(always)]
fn sum_of_squares<S: Simd>(simd: S, x: &[f32]) -> f32 {
    sum_with(
        simd,
        x,
        0.0,
        #[inline(always)]
        |lanes, x| x.mul_add_precise(x, lanes),
    )
}
