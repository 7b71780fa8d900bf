//! The ops that read or write strided memory, which [`arrays`](super::arrays) is built on.

use super::Device;
use super::check::check_tensor_size;
use crate::ops::array::{Dtype, Parallel};
use crate::ops::strided::{KeysAndValues, PageSource, Strided};
use crate::ops::{Epilogue, Format, KvCache, KvShape, PAGE, Shape, Storage, Tensor, Unpacked, WeightsSource};
use crate::{Error, Numerics, Result};

impl Device {
    /// The format of the input for floats that are multiplied as they lie.
    pub(super) fn format_for_unpacked(&self, storage: Storage) -> Result<Format> {
        if self.numerics == Numerics::Int8 {
            let problem =
                "int8 quantises weights as it packs them, so it can't multiply arrays as they lie; use portable";
            return Err(Error::Parameter { name: "numerics", problem: problem.into() });
        }
        storage.input_format(self.numerics)
    }

    /// The bits of [`matmul`](Self::matmul) with [`Epilogue::Store`], for weights that are used once or may change.
    /// A CPU reads them in place and keeps no copy.
    pub fn matmul_unpacked(&mut self, x: &Tensor, weights: &Unpacked, out: &mut Tensor) -> Result<()> {
        let (strided, bias) = (weights.strided()?, weights.bias);
        self.format_for_unpacked(weights.elements.storage())?;
        if self.is_cpu() {
            let bias = bias.map(|bias| self.view(bias, Shape::new(1, bias.len()))).transpose()?;
            return self.matmul_strided(x, &strided, bias.as_ref(), out);
        }
        // SAFETY: they are a slice in host memory, which a GPU can't read.
        #[allow(unsafe_code)]
        let copy = unsafe { strided.to_dense() }?;
        let packed = self.weights(&WeightsSource { bias, ..WeightsSource::new(&[copy.matrix()]) })?;
        self.matmul(x, &packed, Epilogue::Store, out)
    }

    /// The same for weights in the device's own memory, with a row for each output.
    pub(super) fn matmul_strided(
        &mut self,
        x: &Tensor,
        weights: &Strided,
        bias: Option<&Tensor>,
        out: &mut Tensor,
    ) -> Result<()> {
        let (check, shape) = (self.check("matmul"), weights.shape());
        let is_matrix = weights.rows.stride().and(weights.cols.stride()).is_some();
        check.that(is_matrix && weights.dtype != Dtype::Bool, || {
            format!("the weights {shape} must be a matrix of floats")
        })?;
        check.format("the input", x, self.format_for_unpacked(weights.dtype.storage())?)?;
        check.columns(x.shape, shape)?;
        bias.map_or(Ok(()), |bias| check.beside(x.shape, "the bias", bias, Shape::new(1, shape.rows)))?;
        if !check.plain_output(x.shape, out, Shape::new(x.shape.rows, shape.rows))? {
            return Ok(());
        }
        check_tensor_size("weights", shape)?;
        self.backend().matmul_strided(x, weights, bias, out)
    }

    /// The array's own memory as a plain tensor, if it lies that way. The tensor must not outlive the array.
    pub(super) fn borrow_array(&mut self, array: &Strided, writable: bool) -> Result<Option<Tensor<'static>>> {
        check_tensor_size("an array", array.shape())?;
        let data = self.backend().borrow(array, writable);
        Ok(data.map(|data| self.wrap(array.shape(), Format::Plain, data)))
    }

    /// A tensor that holds anything, in the memory of `spare` if that will do.
    pub(super) fn recycle(
        &mut self,
        spare: Option<Tensor<'static>>,
        shape: Shape,
        format: Format,
    ) -> Result<Tensor<'static>> {
        check_tensor_size("an array", shape)?;
        let spare = spare.filter(|spare| spare.device == self.id).map(|spare| spare.data);
        let data = self.backend().recycle(spare, shape, format)?;
        Ok(self.wrap(shape, format, data))
    }

    /// Copies an array into a tensor of any format.
    pub(super) fn import(&mut self, from: &Strided, to: &mut Tensor) -> Result<()> {
        if self.check("import").output(from.shape(), to, from.shape())? {
            self.backend().import(from, to)
        } else {
            Ok(())
        }
    }

    /// Rounds an op's plain result into an array of floats.
    pub(super) fn export(&mut self, from: &Tensor, to: &Strided) -> Result<()> {
        let check = self.check("export");
        check.beside(to.shape(), "the result", from, to.shape())?;
        check.that(to.dtype != Dtype::Bool, || "it writes floats, not booleans".into())?;
        if from.shape.elements() > 0 { self.backend().export(from, to) } else { Ok(()) }
    }

    /// Fills the first pages of a cache of one layer, for a batch of only queries to attend to.
    pub(super) fn store_pages(
        &mut self,
        from: &KeysAndValues,
        sources: &[PageSource],
        cache: &mut KvCache,
    ) -> Result<()> {
        let check = self.check("store_pages");
        let (shape, KvShape { kv_heads, head_dim, .. }) = (from.keys.shape(), cache.shape.layers[0]);
        check.owned("the cache", cache.device)?;
        check.that(cache.shape.layers.len() == 1 && sources.len() <= cache.shape.pages, || {
            format!("{} pages of one layer don't fit {:?}", sources.len(), cache.shape)
        })?;
        check.that(shape.cols == head_dim && from.values.shape() == shape, || {
            format!("the keys {shape} and values {} must be alike, with heads of {head_dim}", from.values.shape())
        })?;
        let items = shape.rows.checked_div(kv_heads.saturating_mul(from.length)).unwrap_or(0);
        let is_inside = |&PageSource { item, first, positions }: &PageSource| {
            positions == 0 || (positions <= PAGE && item < items && first.saturating_add(positions) <= from.length)
        };
        check.that(sources.iter().all(is_inside), || format!("a page reaches outside the keys {shape}"))?;
        if sources.is_empty() { Ok(()) } else { self.backend().store_pages(from, sources, &mut cache.pools[0]) }
    }

    /// Where a plain tensor of this device starts, so that the cases can lay arrays out in its memory.
    pub(super) fn address(&mut self, x: &mut Tensor) -> Result<usize> {
        self.check("address").plain_output(x.shape, x, x.shape)?;
        Ok(self.backend.address(x))
    }

    /// Runs tasks side by side on a CPU of several threads. Each gets a device of one thread, which can read this one's
    /// tensors.
    pub(super) fn share(&mut self, tasks: usize, body: impl Fn(usize, Self) -> Result<()> + Sync) -> Result<()> {
        let Self { numerics, id, .. } = *self;
        self.backend().share(tasks, &|task, backend| body(task, Self { id, ..Self::new(backend, numerics) }))
    }

    pub(super) fn use_threads(&mut self, threads: usize, parallel: Parallel) {
        self.backend.use_threads(threads.max(1), parallel);
    }

    pub(super) fn use_stream(&mut self, stream: Option<usize>) -> Result<()> {
        self.backend.use_stream(stream)
    }
}
