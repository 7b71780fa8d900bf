//! The arguments of gated DeltaNet, a mixer whose state has a fixed size.

use std::ops::Range;

use super::{Opaque, Tensor};

/// The largest head, of keys or of values, that [`DeltaNet`]'s kernels take.
pub const MAX_DELTA_NET_DIM: usize = 128;
/// The longest convolution that they take.
pub const MAX_TAPS: usize = 16;
/// A slot has room for heads padded to a multiple of this many elements.
const PADDING: usize = 32;

/// The sizes of one gated DeltaNet layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeltaNetShape {
    /// Query and key heads.
    pub key_heads: usize,
    /// Value heads: a multiple of the key heads. Each has a state of its own.
    pub value_heads: usize,
    /// Elements in a query or key head, at most [`MAX_DELTA_NET_DIM`].
    pub key_dim: usize,
    /// Elements in a value head, at most [`MAX_DELTA_NET_DIM`].
    pub value_dim: usize,
    /// Positions that the convolution reads, a row's own included. At most [`MAX_TAPS`].
    pub taps: usize,
    /// Where the heads are in a row of the input.
    pub layout: DeltaNetLayout,
}

/// The order of a row of [`DeltaNet`]'s input. It holds q and k for each key head. For each value head it holds v, the
/// output's gate z, and two numbers: b for the strength of the write, and a for the decay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DeltaNetLayout {
    /// Every q, then every k, v, z, b and a. Consecutive value heads share a key head.
    Stacked,
    /// Each key head's q and k, with its value heads' v and z; then each key head's b and a.
    ByKeyHead,
    /// As `Stacked`, but value head h reads key head `h % key_heads`.
    Tiled,
}

/// Where one of q, k, v, z, b and a starts in a row of the input.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Place {
    first: usize,
    /// The step from one group of heads to the next. A group is one key head, or as many value heads as share one.
    group: usize,
    /// The step between value heads in a group.
    head: usize,
}

/// What one value head reads.
pub(crate) struct HeadColumns {
    /// The input's columns for q, k and v.
    pub inputs: [Range<usize>; 3],
    /// The convolution's first channel for each of those.
    pub channels: [usize; 3],
    pub z: Range<usize>,
    pub b: usize,
    pub a: usize,
}

impl DeltaNetShape {
    /// The channels of the convolution: every q, then every k and v, in any layout.
    pub fn channels(self) -> usize {
        self.key_heads.saturating_mul(self.key_dim).saturating_mul(2).saturating_add(self.outputs())
    }

    /// The columns of the input.
    pub fn inputs(self) -> usize {
        self.channels().saturating_add(self.outputs()).saturating_add(self.value_heads.saturating_mul(2))
    }

    /// The columns of the output.
    pub fn outputs(self) -> usize {
        self.value_heads.saturating_mul(self.value_dim)
    }

    /// The f32s that one sequence's state takes: the columns of a tensor of slots.
    pub fn state_len(self) -> usize {
        self.value_heads.saturating_mul(self.head_len())
    }

    /// Why the kernels can't take these sizes.
    pub(crate) fn problem(self) -> Option<String> {
        let Self { key_heads, value_heads, key_dim, value_dim, taps, .. } = self;
        if value_heads == 0 || !value_heads.is_multiple_of(key_heads) {
            Some(format!("{value_heads} value heads can't share {key_heads} key heads equally"))
        } else if let Some(dim) = [key_dim, value_dim].into_iter().find(|dim| !(1..=MAX_DELTA_NET_DIM).contains(dim)) {
            Some(format!("a DeltaNet head must have from 1 to {MAX_DELTA_NET_DIM} elements, not {dim}"))
        } else if !(1..=MAX_TAPS).contains(&taps) {
            Some(format!("the convolution must have from 1 to {MAX_TAPS} taps, not {taps}"))
        } else {
            None
        }
    }

    /// The sizes of a key head and a value head in a slot.
    pub(crate) fn padded_dims(self) -> [usize; 2] {
        [self.key_dim, self.value_dim].map(|dim| dim.div_ceil(PADDING).saturating_mul(PADDING))
    }

    /// One value head's share of a slot: its matrix, and the convolution's earlier inputs for its q, k and v.
    pub(crate) fn head_len(self) -> usize {
        let [keys, values] = self.padded_dims();
        let channels = keys.saturating_mul(2).saturating_add(values);
        keys.saturating_mul(values).saturating_add(channels.saturating_mul(self.taps.saturating_sub(1)))
    }

    /// The places of q, k, v, z, b and a.
    pub(crate) fn places(self) -> [Place; 6] {
        let sharing = self.value_heads / self.key_heads;
        let heads = [0, 0, self.value_dim, self.value_dim, 1, 1];
        let widths = [self.key_dim, self.key_dim, sharing * self.value_dim, sharing * self.value_dim, sharing, sharing];
        std::array::from_fn(|part| {
            // The parts that alternate with this one, group by group.
            let run = match self.layout {
                DeltaNetLayout::Stacked | DeltaNetLayout::Tiled => part..part + 1,
                DeltaNetLayout::ByKeyHead if part < 4 => 0..4,
                DeltaNetLayout::ByKeyHead => 4..6,
            };
            let width = |parts: Range<usize>| widths[parts].iter().sum::<usize>();
            let first = self.key_heads * width(0..run.start) + width(run.start..part);
            Place { first, group: width(run), head: heads[part] }
        })
    }

    pub(crate) fn columns(self, head: usize) -> HeadColumns {
        let Self { key_heads, key_dim, value_dim, .. } = self;
        let sharing = self.value_heads / key_heads;
        let key_head = if self.layout == DeltaNetLayout::Tiled { head % key_heads } else { head / sharing };
        let [q, k, rest @ ..] = self.places();
        let [q, k] = [q, k].map(|place| place.first + key_head * place.group);
        let [v, z, b, a] = rest.map(|place| place.first + head / sharing * place.group + head % sharing * place.head);
        let channels =
            [key_head * key_dim, (key_heads + key_head) * key_dim, 2 * key_heads * key_dim + head * value_dim];
        HeadColumns { inputs: [q..q + key_dim, k..k + key_dim, v..v + value_dim], channels, z: z..z + value_dim, b, a }
    }
}

/// One sequence's share of a batch: its rows, and the slots that its state comes from and goes to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Recurrence {
    /// Its rows in this batch.
    pub rows: usize,
    /// The slot that holds the state before its first row, or `None` at the start of the sequence.
    pub from: Option<u32>,
    /// The states to keep, earliest first.
    pub saves: Vec<Save>,
}

/// A state to keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Save {
    /// The sequence's rows in this batch that it includes, at least one.
    pub rows: usize,
    /// The slot that gets it. That may be the one that the sequence starts from, but none that another uses.
    pub slot: u32,
}

/// The sequences that own a tensor's rows, in row order.
/// [`Device::set_recurrences`](crate::Device::set_recurrences) fills it.
#[derive(Default)]
pub struct Recurrences {
    pub(crate) sequences: Vec<Recurrence>,
    pub(crate) rows: usize,
    /// One more than the highest slot.
    pub(crate) slots: usize,
    /// The back end's own form, if it needs one. It is kept from one filling to the next.
    pub(crate) data: Option<Opaque>,
    pub(crate) device: u64,
}

impl Recurrences {
    /// Each sequence, after its first row.
    pub(crate) fn with_first_rows(&self) -> impl Iterator<Item = (usize, &Recurrence)> {
        self.sequences.iter().scan(0, |row, sequence| Some((std::mem::replace(row, *row + sequence.rows), sequence)))
    }
}

/// One layer of gated DeltaNet over a batch, with its convolution, its gates and its gated norm.
#[derive(Clone, Copy)]
pub struct DeltaNet<'a> {
    /// The layer's sizes.
    pub shape: DeltaNetShape,
    /// Which rows belong to which sequence.
    pub batch: &'a Recurrences,
    /// The weights of the convolution, `[1 x taps * channels]`: every channel's tap for the oldest position comes first.
    pub convolution: &'a Tensor<'a>,
    /// The factor in the exponent of each value head's decay, `[1 x value_heads]`. It is `-exp(A_log)`.
    pub rate: &'a Tensor<'a>,
    /// Added to each value head's a, `[1 x value_heads]`. It is `dt_bias`.
    pub bias: &'a Tensor<'a>,
    /// The gains of the norm over each head's output, `[1 x value_dim]`.
    pub gain: &'a Tensor<'a>,
    /// Added to the mean square in that norm.
    pub epsilon: f32,
}
