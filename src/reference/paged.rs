//! One row of paged attention: preparing its heads, caching its keys and values, and attending with each query.

use std::collections::HashMap;

use super::{IntegerHead, Scoring, attend, attend_integers, rms_norm, rope};
use crate::numerics::math::exp;
use crate::numerics::{CANONICAL_NAN, Numerics, Operand, Order};
use crate::ops::{Attention, HeadNorms, KvSource, NormScope, PAGE, Pool, PoolShape, Sequence, Tensor};

/// A layer, a page, a slot there, and a key head.
type Place = (usize, u32, usize, usize);

/// Each place's key and value, in the one form that the cache has.
#[derive(Default)]
pub(super) struct Cache {
    floats: HashMap<Place, [Vec<f32>; 2]>,
    integers: HashMap<Place, [IntegerHead; 2]>,
}

impl Cache {
    pub fn store(&mut self, place: Place, pair: [&[f32]; 2], operand: Operand) {
        match operand {
            Operand::Int8 => _ = self.integers.insert(place, pair.map(IntegerHead::new)),
            Operand::Bf16 | Operand::F32 => _ = self.floats.insert(place, pair.map(|head| round(head, operand))),
        }
    }
}

fn round(head: &[f32], operand: Operand) -> Vec<f32> {
    head.iter().map(|&x| operand.round(x)).collect()
}

/// The key and value at each of `places`, unless one was never written.
fn look_up<T>(stored: &HashMap<Place, [T; 2]>, places: impl Iterator<Item = Place>) -> Option<Vec<(&T, &T)>> {
    places.map(|place| stored.get(&place).map(|[key, value]| (key, value))).collect()
}

/// The outputs of all the query heads of one row, which is at `position` in `sequence`.
pub(super) fn attend_row(
    (qkv, row): (&Tensor, usize),
    (sequence, position): (&Sequence, usize),
    attention: Attention,
    cache: &mut Pool,
    (numerics, order): (Numerics, Order),
) -> Vec<f32> {
    let PoolShape { kv_heads, head_dim, operand, .. } = cache.shape;
    let cache: &mut Cache = cache.data.get_mut();
    let (x, columns) = (qkv.row(row), attention.columns(kv_heads, head_dim));
    let prepare = |heads: &[f32], gain: Option<&Tensor>| {
        let mut heads = match attention.norms.zip(gain) {
            Some((norms, gain)) => normalise(heads, gain.row(0), norms.epsilon),
            None => heads.to_vec(),
        };
        if let Some(rotation) = attention.rotation {
            for turned in heads.chunks_mut(head_dim).map(|head| &mut head[..rotation.shape.cols]) {
                turned.copy_from_slice(&rope(turned, rotation.row(row)));
            }
        }
        heads
    };

    let place = |at: usize, kv_head| (attention.layer, sequence.pages[at / PAGE], at % PAGE, kv_head);
    if attention.source != KvSource::Cache {
        let keys = prepare(&x[columns.keys], attention.norms.map(|norms| norms.key));
        let values = match attention.norms {
            Some(HeadNorms { scope: NormScope::HeadAndValue, epsilon, .. }) => {
                normalise(&x[columns.values], &vec![1.0; head_dim], epsilon)
            }
            _ => x[columns.values].to_vec(),
        };
        for (kv_head, pair) in keys.chunks(head_dim).zip(values.chunks(head_dim)).enumerate() {
            cache.store(place(position, kv_head), pair.into(), operand);
        }
    }

    let with_gates = x[columns.queries].chunks(columns.query_stride);
    let queries: Vec<f32> = with_gates.clone().flat_map(|head| &head[..head_dim]).copied().collect();
    let queries = prepare(&queries, attention.norms.map(|norms| norms.query));
    let first = attention.first_visible(position);
    let attend_head = |(head, query): (usize, &[f32])| {
        let visible = first..position + 1;
        let places = visible.clone().map(|at| place(at, head / (attention.heads / kv_heads)));
        let sink = attention.sinks.map(|sinks| sinks.row(0)[head]);
        let scoring = Scoring { scale: attention.score_scale(), cap: attention.score_cap(), sink };
        let output = match operand {
            Operand::Int8 => look_up(&cache.integers, places)
                .map(|seen| attend_integers(query, |at| seen[at - first], visible, scoring, order)),
            Operand::Bf16 | Operand::F32 => look_up(&cache.floats, places).map(|seen| {
                let cached = |at: usize| (&seen[at - first].0[..], &seen[at - first].1[..]);
                attend(&round(query, operand), cached, visible, scoring, (numerics, operand, order))
            }),
        };
        output.unwrap_or_else(|| vec![CANONICAL_NAN; head_dim])
    };
    let mut outputs: Vec<f32> = queries.chunks(head_dim).enumerate().flat_map(attend_head).collect();
    // Without gates, this has nothing to go through.
    for (output, gate) in outputs.iter_mut().zip(with_gates.flat_map(|head| &head[head_dim..])) {
        *output /= 1.0 + exp(-gate);
    }
    outputs
}

/// RMSNorm of each run of elements that is as long as `gain`.
fn normalise(x: &[f32], gain: &[f32], epsilon: f32) -> Vec<f32> {
    x.chunks(gain.len()).flat_map(|run| rms_norm(run, gain, epsilon)).collect()
}
