//! Putting data on a device and reading it back.

use super::Device;
use crate::numerics::Operand;
use crate::ops::{
    Batch, CacheShape, Data, Format, Indices, KvCache, MAX_HEAD_DIM, PAGE, Sequence, Shape, Tensor, Weights,
    WeightsSource,
};
use crate::{Error, Result};

/// More bytes than any machine has. Below it, no size or offset that a back end works out can overflow.
const MAX_BYTES: usize = 1 << 46;

/// Rows with no elements cost their caller nothing, but a back end keeps a little for each.
const MAX_EMPTY_ROWS: usize = 1 << 24;

pub(super) fn check_size(what: &'static str, bytes: usize) -> Result<()> {
    if bytes > MAX_BYTES { Err(Error::OutOfMemory { what, bytes }) } else { Ok(()) }
}

impl Device {
    /// A new tensor of zeros.
    pub fn zeros(&mut self, shape: Shape, format: Format) -> Result<Tensor<'static>> {
        check_size("a tensor", shape.rows.max(1).saturating_mul(shape.cols.max(1)).saturating_mul(4))?;
        let data = self.backend().allocate(shape, format)?;
        Ok(self.wrap(shape, format, data))
    }

    /// A new plain tensor that holds a copy of `values`.
    pub fn tensor(&mut self, values: &[f32], shape: Shape) -> Result<Tensor<'static>> {
        self.check("tensor").length(values.len(), shape)?;
        let mut tensor = self.zeros(shape, Format::Plain)?;
        self.upload(values, &mut tensor)?;
        Ok(tensor)
    }

    /// `values` as an input: borrowed on a CPU, copied to a GPU.
    pub fn view<'a>(&mut self, values: &'a [f32], shape: Shape) -> Result<Tensor<'a>> {
        self.check("view").length(values.len(), shape)?;
        if self.is_cpu() {
            Ok(self.wrap(shape, Format::Plain, Data::Borrowed(values)))
        } else {
            self.tensor(values, shape)
        }
    }

    /// Lets `op` change `out` as a plain tensor: in place on a CPU, through a copy on a GPU.
    pub fn fill(
        &mut self,
        out: &mut [f32],
        shape: Shape,
        op: impl FnOnce(&mut Self, &mut Tensor) -> Result<()>,
    ) -> Result<()> {
        self.check("fill").length(out.len(), shape)?;
        if self.is_cpu() {
            return op(self, &mut self.wrap(shape, Format::Plain, Data::BorrowedMut(out)));
        }
        let mut tensor = self.tensor(out, shape)?;
        op(self, &mut tensor)?;
        self.download(&tensor, out)
    }

    /// Copies `values` into the rows in use of a plain tensor.
    pub fn upload(&mut self, values: &[f32], out: &mut Tensor) -> Result<()> {
        let check = self.check("upload");
        check.length(values.len(), out.shape)?;
        if check.plain_output(out.shape, out, out.shape)? { self.backend().upload(values, out) } else { Ok(()) }
    }

    /// Copies the rows in use of a tensor of any format into `out`.
    pub fn download(&mut self, x: &Tensor, out: &mut [f32]) -> Result<()> {
        let check = self.check("download");
        check.owned("the tensor", x.device)?;
        check.length(out.len(), x.shape)?;
        if out.is_empty() { Ok(()) } else { self.backend().download(x, out) }
    }

    /// The rows in use of a tensor of any format.
    pub fn to_vec(&mut self, x: &Tensor) -> Result<Vec<f32>> {
        let mut values = vec![0.0; x.shape.elements()];
        self.download(x, &mut values)?;
        Ok(values)
    }

    /// Packs weights for [`matmul`](Self::matmul), [`embed`](Self::embed) or [`experts`](Self::experts).
    pub fn weights(&mut self, source: &WeightsSource) -> Result<Weights> {
        let check = self.check("weights");
        let WeightsSource { parts, operand, bias, groups, gated } = *source;
        check.operand(operand)?;
        check.that(!parts.is_empty() && groups > 0, || "there must be at least one matrix and one group".into())?;
        for part in parts {
            let (first, shape) = (parts[0].shape, part.shape);
            check_size("weights", shape.rows.max(shape.cols).saturating_mul(256))?;
            check.length(part.elements.len(), shape)?;
            check
                .that(shape.cols > 0 || shape.rows <= MAX_EMPTY_ROWS, || format!("{shape} has too many empty rows"))?;
            check.that(shape.cols == first.cols, || format!("{first} and {shape} differ in columns"))?;
            let fits = operand == Operand::F32 || part.elements.operand() == operand;
            check.that(fits, || format!("the matrix {shape} would lose precision as bf16"))?;
        }
        let rows: usize = parts.iter().map(|part| part.shape.rows).sum();
        let pieces = groups.saturating_mul(1 + usize::from(gated));
        check.that(rows.is_multiple_of(pieces), || format!("{rows} rows don't make {pieces} equal matrices"))?;
        if let Some(bias) = bias {
            check.that(bias.len() == rows, || format!("{rows} rows have a bias of {} values", bias.len()))?;
        }
        let data = self.backend().pack(source)?;
        Ok(Weights { shape: source.group_shape(), operand, groups, gated, data, device: self.id })
    }

    /// A new cache for [`attend`](Self::attend). On a CPU, a page takes memory only once it is written.
    pub fn kv_cache(&mut self, shape: CacheShape) -> Result<KvCache> {
        let check = self.check("kv_cache");
        check.operand(shape.operand)?;
        check.that(shape.layers > 0 && shape.pages > 0 && shape.kv_heads > 0, || format!("{shape:?} is empty"))?;
        check.that((1..=MAX_HEAD_DIM).contains(&shape.head_dim), || {
            format!("a head must have from 1 to {MAX_HEAD_DIM} elements, not {}", shape.head_dim)
        })?;
        check_size("the KV cache", shape.page_bytes().saturating_mul(shape.pages))?;
        Ok(KvCache { shape, id: super::unique_id(), data: self.backend().allocate_cache(shape)?, device: self.id })
    }

    /// Replaces what `indices` holds, reusing its memory.
    pub fn set_indices(&mut self, indices: &mut Indices, values: &[u32]) -> Result<()> {
        if indices.device != self.id {
            *indices = Indices::default();
        }
        indices.values.clear();
        indices.values.extend_from_slice(values);
        indices.device = 0;
        self.backend().load_indices(indices)?;
        indices.device = self.id;
        Ok(())
    }

    /// Replaces what `batch` holds, reusing its memory. Pages past a sequence's end are ignored.
    pub fn set_batch(&mut self, batch: &mut Batch, mut sequences: Vec<Sequence>) -> Result<()> {
        let check = self.check("set_batch");
        let mut written = Vec::new();
        for sequence in &mut sequences {
            let (end, pages) = (sequence.start.saturating_add(sequence.rows), sequence.pages.len());
            check.that(sequence.rows > 0, || "a sequence has no rows".into())?;
            check.that(end <= i32::MAX as usize, || format!("{end} positions are more than 2^31 - 1"))?;
            check.that(end <= pages * PAGE, || format!("{end} positions don't fit {pages} pages of {PAGE}"))?;
            sequence.pages.truncate(end.div_ceil(PAGE));
            written.extend_from_slice(&sequence.pages[sequence.start / PAGE..]);
        }
        // Threads write pages side by side, and a result must not depend on the order of the sequences.
        written.sort_unstable();
        let mut only_read = sequences.iter().flat_map(|sequence| &sequence.pages[..sequence.start / PAGE]);
        let shared = written.windows(2).find(|pair| pair[0] == pair[1]).map(|pair| &pair[0]);
        let shared = shared.or_else(|| only_read.find(|page| written.binary_search(page).is_ok()));
        check.that(shared.is_none(), || format!("page {} is written and also used elsewhere", shared.unwrap_or(&0)))?;

        let pages = sequences.iter().flat_map(|sequence| &sequence.pages).max().map_or(0, |&page| page as usize + 1);
        let rows = sequences.iter().map(|sequence| sequence.rows).sum();
        let data = batch.data.take().filter(|_| batch.device == self.id);
        *batch = Batch { sequences, rows, pages, data, device: 0 };
        self.backend().load_batch(batch)?;
        batch.device = self.id;
        Ok(())
    }

    fn wrap<'a>(&self, shape: Shape, format: Format, data: Data<'a>) -> Tensor<'a> {
        Tensor { shape, capacity: shape.rows, format, data, device: self.id }
    }
}
