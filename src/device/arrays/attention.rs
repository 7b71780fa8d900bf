//! Attention on dense keys and values. They are copied to the pages of a cache, which the engine's kernels then read.

use std::borrow::BorrowMut;
use std::ops::Range;

use super::mask::{Paging, Seen, queries_at_once, visible};
use super::{Array, Axis, KEPT_ELEMENTS, Kernels, Role, require, require_floats, require_result, rows_at_once};
use crate::ops::strided::KeysAndValues;
use crate::ops::{Attention, CacheShape, Format, KvCache, KvShape, KvSource};
use crate::{Device, Error, Result};

/// Queries that see the same keys are run as more heads of one row, up to about a kernel's tile of them.
const FOLDED_QUERIES: usize = 64;

/// The arguments of PyTorch's `scaled_dot_product_attention`. Arrays are `[batch, heads, positions, head_dim]`.
#[derive(Clone, Copy, Debug)]
pub struct DenseAttention<'a> {
    /// The queries, whose heads share those of the keys equally.
    pub query: &'a Array<'a>,
    /// The keys. A batch of 1 serves every item.
    pub key: &'a Array<'a>,
    /// The values, shaped like the keys.
    pub value: &'a Array<'a>,
    /// True, or 0 among floats, where a query sees a key. It broadcasts to `[batch, heads, queries, keys]`.
    ///
    /// Each query must see one run of keys, the same in every head, and its positions count from the first of
    /// them. One that sees none gives zeros.
    pub mask: Option<&'a Array<'a>>,
    /// Whether query i also sees no key after key i.
    pub causal: bool,
    /// The factor on each score; by default 1 / sqrt(head_dim).
    pub scale: Option<f32>,
}

fn refusal(problem: String) -> Error {
    Error::Shape { op: "attention", problem }
}

impl DenseAttention<'_> {
    /// The shapes of the queries and of the keys, once they are known to fit.
    fn shapes(&self) -> Result<[[usize; 4]; 2]> {
        let Self { query, key, value, .. } = self;
        require_floats("attention", [*query, *key, *value])?;
        require("attention", key.dtype == query.dtype && value.dtype == query.dtype, || {
            "the query, key and value differ in type".into()
        })?;
        match (&query.shape()[..], &key.shape()[..]) {
            (&[batch, heads, queries, head_dim], shape @ &[items, kv_heads, keys, width])
                if (items == batch || items == 1)
                    && heads.is_multiple_of(kv_heads)
                    && width == head_dim
                    && value.shape() == shape =>
            {
                Ok([[batch, heads, queries, head_dim], [batch, kv_heads, keys, head_dim]])
            }
            _ => Err(refusal(format!(
                "the query {query}, key {key} and value {value} must be [batch, heads, positions, head_dim], \
                 with one head_dim, and with heads that share the keys' equally"
            ))),
        }
    }
}

impl<D: BorrowMut<Device>> Kernels<D> {
    /// Attention, into an array shaped like the queries. With a mask it waits for a GPU, to read that.
    pub fn attention(&mut self, call: DenseAttention, out: &Array) -> Result<()> {
        let [shape @ [batch, heads, queries, head_dim], kv_shape @ [_, kv_heads, keys, _]] = call.shapes()?;
        require_result("attention", out, &shape)?;
        let scale = call.scale.unwrap_or((1.0 / (head_dim as f64).sqrt()) as f32);
        if shape.contains(&0) {
            return Ok(());
        }
        require("attention", keys <= i32::MAX as usize, || format!("{keys} keys are more than 2^31 - 1"))?;
        let visible = self.visible_keys(call, [batch, heads, queries, keys])?;
        let folds = |fold: &usize| {
            queries.is_multiple_of(*fold) && visible.chunks(*fold).all(|run| run.iter().all(|keys| *keys == run[0]))
        };
        let fold = (2..=queries.min(FOLDED_QUERIES / (heads / kv_heads))).rev().find(folds).unwrap_or(1);
        let seen = |(index, keys)| Seen { item: index / queries, keys };
        let seen: Vec<Seen> = visible.into_iter().enumerate().step_by(fold).map(seen).collect();

        let rows = |array: &Array| array.broadcast(&kv_shape).expect("the shapes fit").rows_of(1);
        let cached = KeysAndValues { keys: rows(call.key)?, values: rows(call.value)?, length: keys };
        let layer = KvShape { kv_heads, head_dim, operand: call.query.dtype.storage().operand() };
        let folded = |array: &Array| {
            let [items, heads, Axis { stride, .. }, elements] = array.axes[..] else {
                unreachable!("it has four axes")
            };
            let rows = Axis { size: queries / fold, stride: stride * fold as isize };
            array.matrix(&[items, rows], &[heads, Axis { size: fold, stride }, elements])
        };
        let (query, out, at_once) = (folded(call.query)?, folded(out)?, queries_at_once(&seen));
        for (seen, (query, out)) in seen.chunks(at_once).zip(query.slices(at_once).zip(out.slices(at_once))) {
            let paging = Paging::new(seen);
            let mut cache = self.cache(layer, paging.pages.len())?;
            self.device().store_pages(&cached, &paging.pages, &mut cache)?;
            let mut batch = std::mem::take(&mut self.batch);
            self.device().set_query_batch(&mut batch, paging.sequences)?;
            let attention = Attention { source: KvSource::Cache, ..Attention::new(&batch, 0, heads * fold, scale) };
            self.map((&query, Format::Plain), &out, |kernels, queries, out| {
                kernels.device().attend(queries, attention, &mut cache, out)
            })?;
            (self.batch, self.cache) = (batch, Some(cache));
        }
        self.cache.take_if(|cache| cache.shape.pages * cache.shape.page_bytes() > 16 * KEPT_ELEMENTS);
        Ok(())
    }

    /// A cache with at least these pages. A new one has room to spare, since keys grow from call to call.
    fn cache(&mut self, layer: KvShape, pages: usize) -> Result<KvCache> {
        let id = self.device().id;
        let serves = |kept: &KvCache| kept.device == id && kept.shape.layers == [layer] && kept.shape.pages >= pages;
        let roomy = || CacheShape { pages: pages + pages / 4, layers: vec![layer] };
        self.cache.take().filter(serves).map_or_else(|| self.device().kv_cache(roomy()), Ok)
    }

    /// The keys that each query of each item sees.
    fn visible_keys(&mut self, call: DenseAttention, shape: [usize; 4]) -> Result<Vec<Range<usize>>> {
        let [batch, _, queries, keys] = shape;
        let (shown, [items, _, rows]) = match call.mask {
            Some(mask) => self.read_mask(mask, shape)?,
            None => (vec![Range { start: 0, end: keys }], [1; 3]),
        };
        let of = |index: usize| {
            let (item, query) = (index / queries, index % queries);
            let Range { start, end } = shown[item % items * rows + query % rows];
            let end = if call.causal { end.min(query + 1) } else { end };
            if start < end { start..end } else { 0..0 }
        };
        Ok((0..batch * queries).map(of).collect())
    }

    /// What each distinct row of one head shows, and the mask's distinct items, heads and rows.
    fn read_mask(&mut self, mask: &Array, shape: [usize; 4]) -> Result<(Vec<Range<usize>>, [usize; 3])> {
        let mut mask =
            mask.broadcast(&shape).ok_or_else(|| refusal(format!("the mask {mask} doesn't fit {shape:?}")))?;
        mask.axes[..3].iter_mut().filter(|axis| axis.stride == 0).for_each(|axis| axis.size = 1);
        let (sizes @ [_, heads, rows], keys) = ([0, 1, 2].map(|axis| mask.axes[axis].size), shape[3]);
        let (matrix, mut shown) = (mask.rows_of(1)?, Vec::new());
        for slice in matrix.slices(rows_at_once(matrix.shape(), 1)) {
            let values =
                self.read(&slice, (Role::Input, Format::Plain), |kernels, rows| kernels.device().to_vec(rows))?;
            for row in 0..slice.shape().rows {
                shown.push(visible(&values[row * keys..][..keys], mask.dtype)?);
            }
        }
        let items = shown.chunks(heads * rows);
        let is_common = items.clone().all(|item| item.chunks(rows).all(|head| *head == item[..rows]));
        require("attention", is_common, || "the mask must be the same in every head".into())?;
        Ok((items.flat_map(|item| item[..rows].to_vec()).collect(), sizes))
    }
}
