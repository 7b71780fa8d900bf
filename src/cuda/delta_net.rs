//! Gated DeltaNet, in three launches. They depend only on the counts of rows and of sequences, so a graph outlasts any
//! change of slots.

use bytemuck::{Pod, Zeroable, cast_slice};

use super::driver::{Address, Growing, narrow};
use super::view::View;
use super::{Cuda, WARP};
use crate::Result;
use crate::ops::{DeltaNet, DeltaNetLayout, MAX_DELTA_NET_DIM, Opaque, Place, Recurrences};
use crate::reference::delta_net::{first_part, query_scale};

/// The kernels' `Recurrence`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Sequence {
    row: u32,
    rows: u32,
    from: u32,
    first_save: u32,
    saves: u32,
}

const NO_SLOT: u32 = u32::MAX;

#[derive(Clone, Copy)]
#[repr(C)]
struct Args {
    x: View,
    states: View,
    out: View,
    places: [Place; 6],
    /// The convolution, the rate, the bias and the gain.
    weights: [Address; 4],
    /// The sequences, the sequence of each row, and the saves.
    batch: [Address; 3],
    /// Queries and keys, values, and gates.
    scratch: [Address; 3],
    key_heads: u32,
    value_heads: u32,
    key_dim: u32,
    value_dim: u32,
    taps: u32,
    is_tiled: u32,
    padded_dims: [u32; 2],
    first_part: u32,
    query_scale: f32,
    epsilon: f32,
}

impl Cuda {
    pub(super) fn upload_recurrences(&mut self, batch: &mut Recurrences) -> Result<()> {
        let (mut sequences, mut owners, mut saves) = (Vec::new(), Vec::new(), Vec::new());
        for (row, sequence) in batch.with_first_rows() {
            owners.resize(row + sequence.rows, sequences.len() as u32);
            sequences.push(Sequence {
                row: row as u32,
                rows: sequence.rows as u32,
                from: sequence.from.unwrap_or(NO_SLOT),
                first_save: saves.len() as u32,
                saves: sequence.saves.len() as u32,
            });
            saves.extend(sequence.saves.iter().map(|save| [save.rows as u32, save.slot]));
        }
        let words: Vec<u32> = [cast_slice(&sequences), &owners[..], cast_slice(&saves)].concat();
        let buffer: &mut Growing = batch.data.get_or_insert_with(|| Opaque::new(Growing::default())).get_mut();
        let address = buffer.reserve(&self.context, 4 * words.len(), "a batch on the GPU")?;
        self.stream.upload(address, &words)
    }

    pub(super) fn recur(&mut self, x: View, op: DeltaNet, states: View, out: View) -> Result<()> {
        let (shape, rows, sequences) = (op.shape, x.rows, op.batch.sequences.len());
        let head_bytes = 4 * MAX_DELTA_NET_DIM;
        let per_row = [2 * shape.key_heads * head_bytes, shape.value_heads * head_bytes, shape.value_heads * 16];
        let start = op.batch.data.as_ref().expect("the batch was loaded").get::<Growing>().address();
        let owners = start.offset(sequences * size_of::<Sequence>());
        narrow(states.cols)?;
        let args = Args {
            x,
            states,
            out,
            places: shape.places(),
            weights: [op.convolution, op.rate, op.bias, op.gain].map(|vector| vector.on_gpu().data),
            batch: [start, owners, owners.offset(4 * rows)],
            scratch: self.scratch(per_row.map(|bytes| rows * bytes))?,
            key_heads: shape.key_heads as u32,
            value_heads: shape.value_heads as u32,
            key_dim: shape.key_dim as u32,
            value_dim: shape.value_dim as u32,
            taps: shape.taps as u32,
            is_tiled: u32::from(shape.layout == DeltaNetLayout::Tiled),
            padded_dims: shape.padded_dims().map(|dim| dim as u32),
            first_part: first_part(self.order) as u32,
            query_scale: query_scale(shape.key_dim),
            epsilon: op.epsilon,
        };
        self.launch_warps("delta_net_prepare", rows * (2 * shape.key_heads + shape.value_heads), args)?;

        // A row waits for the one before it, so a few sequences run fastest with the least work in each warp.
        let columns = sequences * shape.value_heads * shape.padded_dims()[1];
        let is_few = columns / self.kernel("delta_net_narrow")?.columns <= self.multiprocessors;
        let scan = self.kernel(if is_few { "delta_net_narrow" } else { "delta_net_wide" })?;
        self.stream.launch(scan, columns / scan.columns, scan.threads, args)?;

        self.launch_warps("delta_net_finish", rows * shape.value_heads, args)
    }

    fn launch_warps(&mut self, name: &'static str, warps: usize, args: Args) -> Result<()> {
        let kernel = self.kernel(name)?;
        self.stream.launch(kernel, (warps * WARP).div_ceil(kernel.threads), kernel.threads, args)
    }
}
