//! Attention as a timed workload.
#![allow(clippy::disallowed_methods, reason = "f64 results to compare with; they define no bits")]

use std::fmt;

use super::meter::Cost;
use super::workload::{COLD_BYTES, Input, Launch, Workload, gather};
use crate::ops::{Attention, Batch, CacheShape, Format, KvCache, KvShape, PAGE, Sequence, Shape};
use crate::{Device, Error, Operand, Result};

/// The heads of an attention layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Elements in a head.
    pub head_dim: usize,
    /// The precision of the cache.
    pub operand: Operand,
}

impl fmt::Display for Heads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}x{}", self.heads, self.kv_heads, self.head_dim)
    }
}

impl Heads {
    fn cache(self, layers: usize, pages: usize) -> CacheShape {
        let layer = KvShape { kv_heads: self.kv_heads, head_dim: self.head_dim, operand: self.operand };
        CacheShape { pages, layers: vec![layer; layers] }
    }

    fn input(self, device: &mut Device, rows: usize) -> Result<Input> {
        let cols = self.heads.saturating_add(self.kv_heads.saturating_mul(2)).saturating_mul(self.head_dim);
        if self.kv_heads == 0 || !self.heads.is_multiple_of(self.kv_heads) {
            return Err(Error::Shape { op: "bench", problem: format!("the heads {self} don't form equal groups") });
        }
        Input::new(device, Shape::new(rows, cols), Format::Plain)
    }

    fn attention(self, batch: &Batch, layer: usize, window: Option<usize>) -> Attention<'_> {
        let scale = 1.0 / (self.head_dim as f32).sqrt();
        Attention { window, ..Attention::new(batch, layer, self.heads, scale) }
    }

    /// The work of `rows` rows that see `pairs` keys between them, of which `keys` are different.
    pub(super) fn cost(self, rows: usize, pairs: f64, keys: f64) -> Cost {
        let (queries, cached) = (self.heads * self.head_dim, 2 * self.kv_heads * self.head_dim);
        let bytes = keys * (self.cache(1, 1).page_bytes() / PAGE) as f64 + (rows * (2 * queries + cached) * 4) as f64;
        Cost { flops: 4.0 * pairs * queries as f64, bytes }
    }

    /// The output of the last of `rows`, in f64.
    fn exact(self, rows: &[Vec<f64>]) -> Vec<f64> {
        let Self { heads, kv_heads, head_dim, .. } = self;
        let part = |row: usize, head: usize| &rows[row][head * head_dim..][..head_dim];
        let head = |head: usize| {
            let key = heads + head / (heads / kv_heads);
            let dot = |row| part(row, key).iter().zip(part(rows.len() - 1, head)).map(|(k, q)| k * q).sum::<f64>();
            let weights: Vec<f64> = (0..rows.len()).map(|row| (dot(row) / (head_dim as f64).sqrt()).exp()).collect();
            let total: f64 = weights.iter().sum();
            let mix =
                |i: usize| weights.iter().enumerate().map(|(row, w)| w * part(row, key + kv_heads)[i]).sum::<f64>();
            (0..head_dim).map(|i| mix(i) / total).collect::<Vec<_>>()
        };
        (0..heads).flat_map(head).collect()
    }
}

pub(super) fn prefill(device: &mut Device, heads: Heads, rows: usize) -> Result<Workload> {
    let input = heads.input(device, rows)?;
    let pages: Vec<u32> = (0..rows.div_ceil(PAGE) as u32).collect();
    let cache = device.kv_cache(heads.cache(1, pages.len()))?;
    let (all, last) = (Sequence { start: 0, rows, pages: pages.clone() }, Sequence { start: rows - 1, rows: 1, pages });
    let op = op(device, heads, cache, vec![all], last)?;
    let exact = heads.exact(&(0..rows).map(|row| input.row(row)).collect::<Vec<_>>());
    let cost = heads.cost(rows, rows as f64 * (rows + 1) as f64 / 2.0, rows as f64);
    input.workload(device, heads.heads * heads.head_dim, cost, exact, op)
}

/// Every sequence has the same past, but in pages of its own, until those fill far more than any cache of the device.
pub(super) fn decode(device: &mut Device, heads: Heads, batch: usize, depth: usize) -> Result<Workload> {
    let (input, past) = (heads.input(device, batch)?, heads.input(device, depth)?);
    let (full, history_bytes) = (depth / PAGE, heads.cache(1, 1).page_bytes() * (depth / PAGE + 1));
    let histories = batch.min((2 * COLD_BYTES).div_ceil(history_bytes));
    let layers = if device.is_cpu() { (COLD_BYTES / (batch * history_bytes)).clamp(1, 256) } else { 1 };
    let mut cache = device.kv_cache(heads.cache(layers, histories * full + batch))?;
    let sequence = |index: usize, start: usize, end: usize| {
        let pages = (index % histories * full..).take(full).chain([histories * full + index]);
        Sequence { start, rows: end - start, pages: pages.map(|page| page as u32).collect() }
    };

    let mut filling = Batch::default();
    for (start, end, count) in [(0, full * PAGE, histories), (full * PAGE, depth, batch)] {
        let x = gather(device, &past.tensor, &(start as u32..end as u32).collect::<Vec<_>>(), Format::Plain)?;
        let mut out = device.zeros(Shape::new(end - start, heads.heads * heads.head_dim), Format::Plain)?;
        for index in (0..count).filter(|_| start < end) {
            device.set_batch(&mut filling, vec![sequence(index, start, end)])?;
            // A window of one position makes this little more than a write.
            (0..layers).try_for_each(|layer| {
                device.attend(&x, heads.attention(&filling, layer, Some(1)), &mut cache, &mut out)
            })?;
        }
    }

    let sequences = (0..batch).map(|index| sequence(index, depth, depth + 1)).collect();
    let op = op(device, heads, cache, sequences, sequence(batch - 1, depth, depth + 1))?;
    let exact = heads.exact(&(0..depth).map(|row| past.row(row)).chain([input.last_row()]).collect::<Vec<_>>());
    let keys = batch as f64 * (depth + 1) as f64;
    input.workload(device, heads.heads * heads.head_dim, heads.cost(batch, keys, keys), exact, op)
}

fn op(device: &mut Device, heads: Heads, mut cache: KvCache, all: Vec<Sequence>, last: Sequence) -> Result<Launch> {
    let (mut together, mut alone, mut layer) = (Batch::default(), Batch::default(), 0);
    device.set_batch(&mut together, all)?;
    device.set_batch(&mut alone, vec![last])?;
    Ok(Box::new(move |device, x, out| {
        layer = (layer + 1) % cache.shape().layers.len();
        let batch = if x.shape().rows == 1 { &alone } else { &together };
        device.attend(x, heads.attention(batch, layer, None), &mut cache, out).map(|()| Vec::new())
    }))
}
