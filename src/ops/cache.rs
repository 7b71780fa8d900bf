//! The paged cache of keys and values.

use super::Opaque;
use crate::numerics::Operand;
use crate::numerics::integer::BLOCK;

/// Positions in one page of the cache. The bits don't depend on it.
pub const PAGE: usize = 16;
/// The largest head that the kernels take.
pub const MAX_HEAD_DIM: usize = 512;

/// One layer's keys and values at one position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KvShape {
    /// Key and value heads.
    pub kv_heads: usize,
    /// Elements in a head, at most [`MAX_HEAD_DIM`].
    pub head_dim: usize,
    /// The precision of queries, keys, values and attention weights.
    pub operand: Operand,
}

impl KvShape {
    /// The memory that one page takes in this layer.
    pub fn page_bytes(self) -> usize {
        head_bytes(self.head_dim, self.operand).saturating_mul(2 * PAGE).saturating_mul(self.kv_heads)
    }
}

/// The elements that back ends pad a head to.
fn padded(head_dim: usize, operand: Operand) -> usize {
    let unit = if operand == Operand::Int8 { BLOCK } else { 16 };
    head_dim.div_ceil(unit).saturating_mul(unit)
}

/// One key or one value. Integers have a scale beside them.
fn head_bytes(head_dim: usize, operand: Operand) -> usize {
    let scale = if operand == Operand::Int8 { size_of::<f32>() } else { 0 };
    padded(head_dim, operand).saturating_mul(operand.size()).saturating_add(scale)
}

/// The size of a [`KvCache`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheShape {
    /// Pages of [`PAGE`] positions. A page number names the same positions in each layer.
    pub pages: usize,
    /// What each layer keeps.
    pub layers: Vec<KvShape>,
}

impl CacheShape {
    /// The memory that one page takes over all layers.
    pub fn page_bytes(&self) -> usize {
        self.layers.iter().map(|layer| layer.page_bytes()).fold(0, usize::saturating_add)
    }
}

/// The keys and values of every layer, in pages that the caller hands out to sequences.
pub struct KvCache {
    pub(crate) shape: CacheShape,
    /// Differs for every cache that this process makes, which an address doesn't.
    pub(crate) id: u64,
    pub(crate) pools: Vec<Pool>,
    /// For each layer, its pool and its number among that pool's layers.
    pub(crate) places: Vec<(usize, usize)>,
    pub(crate) device: u64,
}

impl KvCache {
    /// The size that it was made with.
    pub fn shape(&self) -> &CacheShape {
        &self.shape
    }
}

/// A back end's memory for all the layers of a cache that have one [`KvShape`].
pub(crate) struct Pool {
    pub shape: PoolShape,
    pub data: Opaque,
}

#[derive(Clone, Copy)]
pub(crate) struct PoolShape {
    pub layers: usize,
    pub pages: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub operand: Operand,
}

impl PoolShape {
    /// The length of a head with its padding.
    pub fn width(self) -> usize {
        padded(self.head_dim, self.operand)
    }

    /// One head's keys and values in one page.
    pub fn head_page_bytes(self) -> usize {
        2 * PAGE * head_bytes(self.head_dim, self.operand)
    }
}
