//! The arguments of paged grouped-query attention.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::{Opaque, Tensor};

/// One sequence's share of a batch: consecutive rows at consecutive positions.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sequence {
    /// The position of its first row. Earlier positions must have been written to its pages, or its results are
    /// unspecified.
    pub start: usize,
    /// Its rows in this batch.
    pub rows: usize,
    /// Position p lives in page `pages[p / PAGE]`. Sequences may share pages that none of them writes.
    pub pages: Vec<u32>,
}

impl Sequence {
    /// The position after its last row.
    pub fn end(&self) -> usize {
        self.start + self.rows
    }
}

/// The sequences that own a tensor's rows, in row order. [`Device::set_batch`](crate::Device::set_batch) fills it.
#[derive(Default)]
pub struct Batch {
    pub(crate) sequences: Vec<Sequence>,
    pub(crate) rows: usize,
    /// One more than the highest page number.
    pub(crate) pages: usize,
    /// Whether its sequences may share any page, so that no op may write one.
    pub(crate) read_only: bool,
    /// The widest window that an op may have, if the pages behind that are no longer the sequences' own.
    pub(crate) window: Option<usize>,
    /// The back end's own form of the batch, if it needs one. It is kept from one filling to the next.
    pub(crate) data: Option<Opaque>,
    pub(crate) device: u64,
}

/// RMSNorm of queries and keys, before RoPE.
#[derive(Clone, Copy)]
pub struct HeadNorms<'a> {
    /// The queries' gains, as one row.
    pub query: &'a Tensor<'a>,
    /// The keys' gains, as one row. They are not read if the keys come from the cache.
    pub key: &'a Tensor<'a>,
    /// Added to the mean square.
    pub epsilon: f32,
    /// What is normalised together.
    pub scope: NormScope,
}

/// The vectors that [`HeadNorms`] normalises.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum NormScope {
    /// Each query head and each key head. The gains are as long as a head.
    #[default]
    Head,
    /// The same, and each value head too, with no gain.
    HeadAndValue,
    /// All the query heads of a row as one vector, and all its key heads as another. The gains are as long as those.
    Row,
}

/// Where the keys and values of a batch's own positions come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum KvSource {
    /// A row holds its query heads, then its key heads, then its value heads.
    #[default]
    KeysAndValues,
    /// A row holds its query heads, then its key heads. A value is its key, before the key's norm and RoPE.
    Keys,
    /// A row holds only its query heads. An earlier op has put the keys and values in the cache.
    Cache,
}

/// One layer's causal attention over a batch.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    /// Which rows belong to which sequence.
    pub batch: &'a Batch,
    /// The layer of the cache.
    pub layer: usize,
    /// Query heads: a multiple of the cache's heads.
    pub heads: usize,
    /// The factor on each score, usually 1 / sqrt(head_dim). It must be positive.
    pub scale: f32,
    /// If set, a row sees only this many positions, its own included.
    pub window: Option<usize>,
    /// Normalisation of queries and keys.
    pub norms: Option<HeadNorms<'a>>,
    /// RoPE for queries and keys, in the form that [`Device::rope`](crate::Device::rope) takes. If it is narrower than
    /// a head, it rotates only that many of the head's first elements.
    pub rotation: Option<&'a Tensor<'a>>,
    /// If set, each score becomes `cap * tanh(score / cap)`.
    pub soft_cap: Option<f32>,
    /// For each query head, the score of one more key, whose value is zero. It is `[1 x heads]`.
    pub sinks: Option<&'a Tensor<'a>>,
    /// Whether each query head of a row is followed by as many gates, whose sigmoids multiply its output.
    pub gated: bool,
    /// What a row holds after its queries.
    pub source: KvSource,
}

/// The columns of a row that hold each kind of head.
pub(crate) struct Columns {
    /// With their gates.
    pub queries: Range<usize>,
    /// From one query head to the next.
    pub query_stride: usize,
    pub keys: Range<usize>,
    /// The last to end.
    pub values: Range<usize>,
}

impl<'a> Attention<'a> {
    /// Attention with no option set.
    pub fn new(batch: &'a Batch, layer: usize, heads: usize, scale: f32) -> Self {
        Self {
            batch,
            layer,
            heads,
            scale,
            window: None,
            norms: None,
            rotation: None,
            soft_cap: None,
            sinks: None,
            gated: false,
            source: KvSource::KeysAndValues,
        }
    }

    pub(crate) fn columns(&self, kv_heads: usize, head_dim: usize) -> Columns {
        let query_stride = if self.gated { 2 * head_dim } else { head_dim };
        let after = |start: usize| start..start.saturating_add(kv_heads * head_dim);
        let end = self.heads.saturating_mul(query_stride);
        let (keys, values) = match self.source {
            KvSource::KeysAndValues => (after(end), after(after(end).end)),
            KvSource::Keys => (after(end), after(end)),
            KvSource::Cache => (end..end, end..end),
        };
        Columns { queries: 0..end, query_stride, keys, values }
    }

    /// The factor that turns a dot product into a score in base 2.
    pub(crate) fn score_scale(&self) -> f32 {
        self.scale * LOG2_E
    }

    /// The soft cap on scores in base 2.
    pub(crate) fn score_cap(&self) -> Option<f32> {
        self.soft_cap.map(|cap| cap * LOG2_E)
    }

    /// The first position that a row at `position` sees.
    pub(crate) fn first_visible(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }
}
