//! Gated DeltaNet, as the plain recurrence: one position after another, so that no cut of a sequence can matter.

use super::{rms_norm, sum_of_squares, tree};
use crate::numerics::math::{exp, log, log_near_one, silu};
use crate::numerics::{CANONICAL_NAN, Order, SPAN};
use crate::ops::{DeltaNet, Tensor};

/// Partial sums in a product with the state.
pub(crate) const PARTS: usize = 8;
/// Consecutive elements that go to one of those.
pub(crate) const RUN: usize = 4;
/// Below this exponent a decay is 0, which keeps the state clear of subnormals, where CPUs are slow.
const LOWEST_EXPONENT: f32 = -40.0;

/// The op's result for each row of `x`.
pub(super) fn delta_net(x: &Tensor, op: DeltaNet, states: &mut Tensor, order: Order) -> Vec<Vec<f32>> {
    let (len, mut out) = (op.shape.state_len(), Vec::new());
    for (first, sequence) in op.batch.with_first_rows() {
        let mut state = sequence.from.map_or_else(|| vec![0.0; len], |slot| states.row(slot as usize).to_vec());
        for row in 0..sequence.rows {
            let heads = state.chunks_mut(op.shape.head_len()).enumerate();
            out.push(heads.flat_map(|(head, state)| step(x.row(first + row), op, head, state, order)).collect());
            if let Some(save) = sequence.saves.iter().find(|save| save.rows == row + 1) {
                states.host_mut()[save.slot as usize * len..][..len].copy_from_slice(&state);
            }
        }
    }
    out
}

/// Takes one value head's state past the position whose input is `x`, and returns the head's output.
fn step(x: &[f32], op: DeltaNet, head: usize, state: &mut [f32], order: Order) -> Vec<f32> {
    let (shape, columns) = (op.shape, op.shape.columns(head));
    let (matrix, mut histories) = state.split_at_mut(shape.key_dim * shape.value_dim);
    let [q, k, v] = [0, 1, 2].map(|part| {
        let convolve = |(channel, &x): (usize, &f32)| {
            let history = histories.split_off_mut(..shape.taps - 1).expect("a slot has room for each channel");
            let window = [history, &[x][..]].concat();
            history.copy_from_slice(&window[1..]);
            let taps = op.convolution.row(0)[channel..].iter().step_by(shape.channels());
            silu(taps.zip(window).fold(0.0, |sum, (tap, x)| tap.mul_add(x, sum)))
        };
        (columns.channels[part]..).zip(&x[columns.inputs[part].clone()]).map(convolve).collect::<Vec<f32>>()
    });
    let [q, k] = [(q, query_scale(shape.key_dim)), (k, 1.0)].map(|(head, scale)| {
        let factor = inverse_length(sum_of_squares(&head)) * scale;
        head.iter().map(|x| x * factor).collect::<Vec<f32>>()
    });
    let [decay, strength] = gates(op, head, x[columns.a], x[columns.b]);

    let update = |(column, v): (&mut [f32], f32)| {
        let delta = (v - decay * product(&k, column, order)) * strength;
        column.iter_mut().zip(&k).for_each(|(s, k)| *s = k.mul_add(delta, decay * *s));
        product(&q, column, order) + 0.0
    };
    let o: Vec<f32> = matrix.chunks_mut(shape.key_dim).zip(v).map(update).collect();
    if !sum_of_squares(&o).is_finite() {
        return vec![CANONICAL_NAN; o.len()];
    }
    rms_norm(&o, op.gain.row(0), op.epsilon).iter().zip(&x[columns.z]).map(|(y, &z)| y * silu(z)).collect()
}

/// A query or a key times one column of the state.
fn product(x: &[f32], column: &[f32], order: Order) -> f32 {
    let mut parts = [0.0; PARTS];
    for (index, (x, &s)) in x.iter().zip(column).enumerate() {
        parts[index / RUN % PARTS] = x.mul_add(s, parts[index / RUN % PARTS]);
    }
    parts.rotate_left(first_part(order));
    tree(&parts)
}

/// The partial sum that comes first. It is 0 in every profile; only the audit's control has another.
pub(crate) fn first_part(order: Order) -> usize {
    (SPAN / order.span).ilog2() as usize
}

pub(crate) fn query_scale(key_dim: usize) -> f32 {
    1.0 / (key_dim as f32).sqrt()
}

#[inline]
pub(crate) fn inverse_length(sum_of_squares: f32) -> f32 {
    1.0 / (sum_of_squares + 1e-6).sqrt()
}

/// The factor on a head's old state, and the strength of its write.
#[inline(always)]
pub(crate) fn gates(op: DeltaNet, head: usize, a: f32, b: f32) -> [f32; 2] {
    let exponent = op.rate.row(0)[head] * softplus(a + op.bias.row(0)[head]);
    [if exponent < LOWEST_EXPONENT { 0.0 } else { exp(exponent) }, 1.0 / (1.0 + exp(-b))]
}

/// ln(1 + e^x).
#[inline(always)]
fn softplus(x: f32) -> f32 {
    let small = exp(-x.abs());
    let rest = if small < 0.25 { log_near_one(small) } else { log(1.0 + small) };
    if x > 0.0 { x + rest } else { rest }
}
