//! One row of paged attention: preparing its heads, caching its keys and values, and attending with each query.

use std::collections::HashMap;

use super::{Scoring, attend, rms_norm, rope};
use crate::numerics::math::exp;
use crate::numerics::{CANONICAL_NAN, Numerics, Order};
use crate::ops::{Attention, HeadNorms, KvSource, NormScope, PAGE, Pool, PoolShape, Sequence, Tensor};

/// (layer, page, slot) to the keys and the values of all heads.
pub(super) type Cache = HashMap<(usize, u32, usize), (Vec<f32>, Vec<f32>)>;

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
    let round = |x: Vec<f32>| x.into_iter().map(|x| operand.round(x)).collect::<Vec<f32>>();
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
        round(heads)
    };

    let slot = |position: usize| (attention.layer, sequence.pages[position / PAGE], position % PAGE);
    if attention.source != KvSource::Cache {
        let keys = prepare(&x[columns.keys], attention.norms.map(|norms| norms.key));
        let values = match attention.norms {
            Some(HeadNorms { scope: NormScope::HeadAndValue, epsilon, .. }) => {
                normalise(&x[columns.values], &vec![1.0; head_dim], epsilon)
            }
            _ => x[columns.values].to_vec(),
        };
        cache.insert(slot(position), (keys, round(values)));
    }

    let with_gates = x[columns.queries].chunks(columns.query_stride);
    let queries: Vec<f32> = with_gates.clone().flat_map(|head| &head[..head_dim]).copied().collect();
    let queries = prepare(&queries, attention.norms.map(|norms| norms.query));
    let unwritten = vec![CANONICAL_NAN; kv_heads * head_dim];
    let attend_head = |(head, query): (usize, &[f32])| {
        let start = head / (attention.heads / kv_heads) * head_dim;
        let cached = |position: usize| {
            let (keys, values) = cache.get(&slot(position)).map_or((&unwritten, &unwritten), |(k, v)| (k, v));
            (&keys[start..][..head_dim], &values[start..][..head_dim])
        };
        let sink = attention.sinks.map(|sinks| sinks.row(0)[head]);
        let scoring = Scoring { scale: attention.score_scale(), cap: attention.score_cap(), sink };
        attend(query, cached, attention.first_visible(position)..position + 1, scoring, (numerics, operand, order))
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
