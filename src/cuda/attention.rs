//! Launching attention: prepare the heads, attend for the prefills and the decodes, and merge the decodes' spans.

mod kernels;
mod prefetch;

pub use kernels::cache_layer;
use kernels::{Kernels, prepared_queries};

use super::batch::{BatchLayout, Pieces};
use super::candidates::Candidate;
use super::driver::{Address, Buffer, narrow};
use super::view::{View, optional};
use super::wgmma::is_wgmma;
use super::{Cuda, WARP};
use crate::Result;
use crate::numerics::{CHUNK, SPAN};
use crate::ops::{Attention, KvSource, NormScope, Pool};

#[derive(Clone, Copy)]
#[repr(C)]
struct PrepareArgs {
    qkv: View,
    queries: View,
    cache: View,
    rotation: View,
    query_gain: Address,
    key_gain: Address,
    row_scales: Address,
    places: Address,
    query_stride: usize,
    first_key: usize,
    first_value: usize,
    heads: u32,
    head_dim: u32,
    kv_heads: u32,
    normalises_values: u32,
    epsilon: f32,
    unused: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct AttendArgs {
    queries: View,
    cache: View,
    partials: View,
    out: View,
    gates: View,
    sinks: Address,
    pieces: Address,
    pages: Address,
    heads: u32,
    kv_heads: u32,
    head_dim: u32,
    blocks: u32,
    window: u32,
    span: u32,
    scale: f32,
    cap: f32,
}

impl Cuda {
    pub(super) fn run_attention(&mut self, qkv: View, attention: Attention, cache: &Pool, out: View) -> Result<()> {
        let (layout, shape, heads) = (attention.batch.layout(), cache.shape, attention.heads);
        self.graphs.batch_used(layout);
        narrow(heads * layout.prefills.most_rows.max(layout.decodes.most_rows))?;
        let layer = cache_layer(shape);
        let queries = prepared_queries(qkv.rows * heads, shape);
        let partials = View::plain(layout.spans.count * layout.spans.most_rows * heads, layer.cols + 2);
        let [queries_data, partials_data, row_scales] =
            self.scratch([queries.bytes(), partials.bytes(), 8 * qkv.rows])?;
        let args = AttendArgs {
            queries: queries.at(queries_data),
            cache: layer.at(cache.data.get::<Buffer>().address.offset(attention.layer * layer.bytes())),
            partials: partials.at(partials_data),
            out,
            gates: if attention.gated { qkv } else { View::default() },
            sinks: optional(attention.sinks).data,
            pieces: Address::default(),
            pages: layout.pages,
            heads: heads as u32,
            kv_heads: shape.kv_heads as u32,
            head_dim: shape.head_dim as u32,
            blocks: 0,
            window: attention.window.unwrap_or(usize::MAX).min(1 << 31) as u32,
            span: self.order.span as u32,
            scale: attention.score_scale(),
            cap: attention.score_cap().unwrap_or(0.0),
        };
        let Kernels { prepare, prefill, decode, merge: (merge, merging_threads) } =
            self.attention_kernels(attention, shape);
        self.prepare_heads(prepare, (qkv, row_scales), attention, args)?;
        self.attend_pieces(prefill, layout.prefills, args)?;
        if !self.splits_decodes(layout, args) {
            return self.attend_pieces(decode, layout.decodes, args);
        }
        self.attend_pieces(decode, layout.spans, args)?;
        let Pieces { list, count, most_rows } = layout.decodes;
        let args = AttendArgs { pieces: list, blocks: most_rows as u32, ..args };
        self.launch(merge, count * most_rows * heads, merging_threads, args)
    }

    /// The batch was cut at the profile's spans. With the control's, each block runs through all of its own.
    fn splits_decodes(&self, layout: BatchLayout, args: AttendArgs) -> bool {
        // Four blocks fit a multiprocessor. One even wave of them starts and ends once, and leaves nothing to merge.
        let blocks = layout.decodes.count * args.kv_heads as usize;
        let is_one_wave = layout.is_even && (3 * self.multiprocessors..=4 * self.multiprocessors).contains(&blocks);
        layout.spans.count > 0 && self.order.span == SPAN && !is_one_wave
    }

    fn prepare_heads(
        &mut self,
        kernel: &'static str,
        (qkv, row_scales): (View, Address),
        attention: Attention,
        attend: AttendArgs,
    ) -> Result<()> {
        let AttendArgs { queries, cache, heads, kv_heads, head_dim, .. } = attend;
        let columns = attention.columns(kv_heads as usize, head_dim as usize);
        let scope = attention.norms.map(|norms| norms.scope);
        let kv_heads = if attention.source == KvSource::Cache { 0 } else { kv_heads };
        let args = PrepareArgs {
            qkv,
            queries,
            cache,
            rotation: optional(attention.rotation),
            query_gain: optional(attention.norms.map(|norms| norms.query)).data,
            key_gain: optional(attention.norms.map(|norms| norms.key)).data,
            row_scales: if scope == Some(NormScope::Row) { row_scales } else { Address::default() },
            places: attention.batch.layout().places,
            query_stride: columns.query_stride,
            first_key: columns.keys.start,
            first_value: columns.values.start,
            heads,
            kv_heads,
            head_dim,
            normalises_values: u32::from(scope == Some(NormScope::HeadAndValue)),
            epsilon: attention.norms.map_or(0.0, |norms| norms.epsilon),
            unused: 0,
        };
        if scope == Some(NormScope::Row) {
            self.launch("scale_rows", 2 * qkv.rows, columns.queries.len().div_ceil(CHUNK) * WARP, args)?;
        }
        let threads = self.kernel(kernel)?.threads;
        let blocks = (qkv.rows * (heads + kv_heads) as usize * WARP).div_ceil(threads);
        let layout = attention.batch.layout();
        if self.candidates.has(Candidate::WarmCache) && layout.prefills.count == 0 && kernel == "prepare_heads" {
            let pieces = if self.splits_decodes(layout, attend) { layout.spans } else { layout.decodes };
            return self.prepare_and_prefetch((args, blocks), attend, pieces);
        }
        self.launch(kernel, blocks, threads, args)
    }

    fn attend_pieces(&mut self, kernel: &'static str, pieces: Pieces, args: AttendArgs) -> Result<()> {
        let blocks = (pieces.most_rows * (args.heads / args.kv_heads) as usize).div_ceil(self.kernel(kernel)?.rows);
        let args = AttendArgs { pieces: pieces.list, blocks: blocks as u32, ..args };
        let blocks = pieces.count * args.kv_heads as usize * blocks;
        if is_wgmma(kernel) {
            return self.launch_wgmma_prefill(kernel, blocks, args.cache, args);
        }
        self.launch(kernel, blocks, usize::MAX, args)
    }
}
