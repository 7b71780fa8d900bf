//! Reading and writing another library's strided arrays.

use super::attention::cache_layer;
use super::driver::{Address, Buffer};
use super::view::{DEPTH_UNIT, View};
use super::weights::{CHUNK_BYTES, PANEL, Packed, PanelRows};
use super::{Cuda, WARP};
use crate::Result;
use crate::ops::strided::{KeysAndValues, PageSource, Strided};
use crate::ops::{Backend, Data, Epilogue, Opaque, PAGE, Pool, Tensor, Weights};

#[derive(Clone, Copy)]
#[repr(C)]
struct ArrayArgs {
    array: Strided,
    tensor: View,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct PackArgs {
    weights: Strided,
    chunks: View,
    chunks_per_output: usize,
    rows: PanelRows,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct StoreArgs {
    from: KeysAndValues,
    cache: View,
    pages: Address,
    kv_heads: u32,
    head_dim: u32,
}

impl Cuda {
    pub(super) fn borrow_array(&self, array: &Strided) -> Option<Data<'static>> {
        let start = array.is_plain().then(|| array.row(0))?;
        let view = View::plain(array.shape().rows, array.shape().cols);
        let buffer = || Buffer::borrowed(&self.context, Address(start as u64), view.bytes());
        (start.is_multiple_of(16) && view.stride == view.cols).then(|| Data::Device(Opaque::new(buffer())))
    }

    pub(super) fn import_array(&mut self, from: &Strided, to: &mut Tensor) -> Result<()> {
        self.launch_over("import_array", to.on_gpu(), ArrayArgs { array: *from, tensor: to.on_gpu() })
    }

    pub(super) fn export_array(&mut self, from: &Tensor, to: &Strided) -> Result<()> {
        self.launch_over("export_array", from.on_gpu(), ArrayArgs { array: *to, tensor: from.on_gpu() })
    }

    /// The weights are packed into the working memory of this one op.
    pub(super) fn multiply_strided(
        &mut self,
        x: &Tensor,
        weights: &Strided,
        bias: Option<&Tensor>,
        out: &mut Tensor,
    ) -> Result<()> {
        let (shape, rows) = (weights.shape(), PanelRows::of_group(weights.shape().rows, false));
        let (panels, depth) = (rows.panels, shape.cols.next_multiple_of(DEPTH_UNIT));
        let (chunks, offsets) = (chunks_of(weights, panels, depth), View::plain(1, panels * PANEL));
        let [chunks_data, offsets_data] = self.scratch([chunks.bytes(), offsets.bytes()])?;
        let chunks = chunks.at(chunks_data);
        self.pack_array(weights, rows, (1, depth), chunks_data)?;
        // The kernels read a whole panel's bias, which may be more than the tensor has.
        if let Some(bias) = bias {
            self.copy(bias.on_gpu(), Address::default(), bias.on_gpu().at(offsets_data))?;
        }
        let borrow = |view: View| Buffer::borrowed(&self.context, view.data, view.bytes());
        let bias = bias.map(|_| borrow(offsets.at(offsets_data)));
        let has_bias = bias.is_some();
        let data = Opaque::new(Packed { weights: borrow(chunks), bias, panels, depth, runs: None });
        let weights = Weights::for_one_call(x, shape, weights.dtype.storage(), has_bias, data);
        self.matmul(x, &weights, Epilogue::Store, out)
    }

    /// Writes the panels of so many groups, whose outputs have this depth, from `to` on.
    pub(super) fn pack_array(
        &mut self,
        weights: &Strided,
        rows: PanelRows,
        (groups, depth): (usize, usize),
        to: Address,
    ) -> Result<()> {
        let chunks = chunks_of(weights, groups * rows.panels, depth).at(to);
        let chunks_per_output = depth / chunks.cols;
        self.launch_over("pack_array", chunks, PackArgs { weights: *weights, chunks, chunks_per_output, rows })
    }

    pub(super) fn fill_pages(&mut self, from: &KeysAndValues, sources: &[PageSource], cache: &mut Pool) -> Result<()> {
        let (shape, threads) = (cache.shape, self.kernel("store_pages")?.threads);
        let [pages] = self.scratch([size_of_val(sources)])?;
        self.stream.upload(pages, sources)?;
        let cache = cache_layer(shape).at(cache.data.get::<Buffer>().address);
        let args =
            StoreArgs { from: *from, cache, pages, kv_heads: shape.kv_heads as u32, head_dim: shape.head_dim as u32 };
        self.launch("store_pages", sources.len() * shape.kv_heads * PAGE * WARP / threads, threads, args)
    }
}

/// Packed weights as a matrix with a row for each chunk.
fn chunks_of(weights: &Strided, panels: usize, depth: usize) -> View {
    let operand = weights.dtype.storage().operand();
    let per_chunk = CHUNK_BYTES / operand.size();
    View::dense(panels * PANEL * depth / per_chunk, per_chunk, operand)
}
