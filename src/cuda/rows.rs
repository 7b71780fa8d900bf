//! The ops that are one launch over the rows: copies, embedding, norms, RoPE and activations.

use super::codes::Runs;
use super::driver::{Address, narrow};
use super::matmul::epilogue_code;
use super::view::{View, grouping_code, optional};
use super::weights::{CHUNK_BYTES, Packed};
use super::{Cuda, WARP};
use crate::Result;
use crate::ops::{Epilogue, Norm, Shape, Weights};

#[derive(Clone, Copy)]
#[repr(C)]
struct CopyArgs {
    x: View,
    out: View,
    rows: Address,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct EmbedArgs {
    chunks: View,
    out: View,
    ids: Address,
    depth: u32,
    epilogue: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct EmbedCodesArgs {
    table: Address,
    runs: Runs,
    out: View,
    ids: Address,
    grouping: u32,
    epilogue: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct NormArgs {
    x: View,
    out: View,
    gain: Address,
    bias: Address,
    epsilon: f32,
}

impl Cuda {
    /// A null `rows` copies all of them.
    pub(super) fn copy(&mut self, x: View, rows: Address, out: View) -> Result<()> {
        self.launch_over("copy_rows", out, CopyArgs { x, out, rows })
    }

    pub(super) fn look_up(&mut self, table: &Weights, ids: Address, epilogue: Epilogue, out: View) -> Result<()> {
        let Packed { weights, depth, runs, .. } = table.data.get();
        if let Some(runs) = *runs {
            let grouping = grouping_code(View::layout(Shape::new(0, 0), table.input_format).grouping());
            let args =
                EmbedCodesArgs { table: weights.address, runs, out, ids, grouping, epilogue: epilogue_code(epilogue) };
            return self.launch_threads("embed_codes", out.segments() * WARP, args);
        }
        let operand = table.storage.operand();
        let chunks = View::dense(weights.bytes / CHUNK_BYTES, CHUNK_BYTES / operand.size(), operand);
        let (chunks, epilogue) = (chunks.at(weights.address), epilogue_code(epilogue));
        self.launch_over("embed", out, EmbedArgs { chunks, out, ids, depth: narrow(*depth)?, epilogue })
    }

    pub(super) fn normalise(&mut self, x: View, norm: Norm, out: View) -> Result<()> {
        // Few rows want the shortest wait, so each thread writes four quads at most. Many run fastest with eight.
        let threads = x.cols.div_ceil(if x.rows <= 2 * self.multiprocessors { 16 } else { 32 });
        let (gain, bias) = (norm.gain.on_gpu().data, optional(norm.bias).data);
        let kernel = if norm.bias.is_some() { "layer_norm" } else { "rms_norm" };
        self.launch(kernel, x.rows, threads, NormArgs { x, out, gain, bias, epsilon: norm.epsilon })
    }

    /// Launches `rope` or `activate`, which both take two inputs and an output.
    pub(super) fn combine(&mut self, kernel: &'static str, x: View, other: View, out: View) -> Result<()> {
        self.launch_over(kernel, out, [x, other, out])
    }
}
