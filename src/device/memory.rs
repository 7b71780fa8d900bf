//! Putting data on a device and reading it back.

use super::Device;
use super::check::{check_size, check_tensor_size};
use crate::Result;
use crate::numerics::Operand;
use crate::ops::{
    Backend, Batch, CacheShape, Data, Format, Indices, KvCache, KvShape, MAX_HEAD_DIM, Opaque, PAGE, Pool, PoolShape,
    Sequence, Shape, Tensor, Weights, WeightsSource,
};

impl Device {
    /// A new tensor of zeros.
    pub fn zeros(&mut self, shape: Shape, format: Format) -> Result<Tensor<'static>> {
        check_tensor_size("a tensor", shape)?;
        self.check("zeros")
            .that(format != Format::Operand(Operand::Int8), || "integers need a `Quantised` format".into())?;
        if let Format::Quantised(_) = format {
            self.numerics.require(Operand::Int8)?;
        }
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

    /// Copies `values` into some of those rows, from `first` on.
    pub(crate) fn upload_rows(&mut self, values: &[f32], first: usize, out: &mut Tensor) -> Result<()> {
        let (check, shape) = (self.check("upload"), out.shape);
        let rows = values.len() / shape.cols.max(1);
        check.length(values.len(), Shape::new(rows, shape.cols))?;
        check.that(first + rows <= shape.rows, || format!("{rows} rows from row {first} on don't fit {shape}"))?;
        if check.plain_output(shape, out, shape)? { self.backend().upload_rows(values, first, out) } else { Ok(()) }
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
        self.check("weights").source(source)?;
        self.pack_with(source, |backend| backend.pack(source))
    }

    /// [`weights`](Self::weights) for floats in a GPU's own memory, in that of `spare` if there is one. The source's one
    /// part has their shape, and no elements.
    #[cfg(feature = "engine")]
    pub(super) fn pack_strided(
        &mut self,
        rows: &crate::ops::strided::Strided,
        source: &WeightsSource,
        spare: Option<Weights>,
    ) -> Result<Weights> {
        check_tensor_size("weights", rows.shape())?;
        self.check("weights").stack(source)?;
        spare.iter().try_for_each(|spare| self.check_refill(spare, source))?;
        self.pack_with(source, |backend| backend.pack_strided(rows, source, spare.map(|spare| spare.data)))
    }

    fn pack_with(
        &mut self,
        source: &WeightsSource,
        pack: impl FnOnce(&mut dyn Backend) -> Result<Opaque>,
    ) -> Result<Weights> {
        let WeightsSource { storage, bias, groups, gated, .. } = *source;
        let shape = source.group_shape();
        let input_format = storage.input_format(self.numerics)?;
        let data = pack(self.backend().as_mut())?;
        Ok(Weights { shape, storage, input_format, groups, gated, has_bias: bias.is_some(), data, device: self.id })
    }

    /// Replaces the numbers of `weights` in place. Ops that were issued earlier use the old ones.
    ///
    /// `source` must have their shape, storage, groups and gating, and a bias if they have one. If not, nothing changes.
    pub fn refill(&mut self, weights: &mut Weights, source: &WeightsSource) -> Result<()> {
        self.check("refill").source(source)?;
        self.check_refill(weights, source)?;
        self.backend().refill(source, weights)
    }

    fn check_refill(&self, weights: &Weights, source: &WeightsSource) -> Result<()> {
        let check = self.check("refill");
        check.owned("the weights", weights.device)?;
        let old = (weights.groups, weights.shape, weights.storage, weights.gated, weights.has_bias);
        let new = (source.groups, source.group_shape(), source.storage, source.gated, source.bias.is_some());
        let describe = |(groups, shape, storage, gated, has_bias)| {
            let (gated, bias) = (if gated { "gated " } else { "" }, if has_bias { "a" } else { "no" });
            format!("{groups} {gated}group(s) of {shape} in {storage} with {bias} bias")
        };
        check.that(new == old, || format!("{} can't replace {}", describe(new), describe(old)))
    }

    /// A new cache for [`attend`](Self::attend). On a CPU, a page takes memory only once it is written.
    pub fn kv_cache(&mut self, shape: CacheShape) -> Result<KvCache> {
        let check = self.check("kv_cache");
        let pages = shape.pages;
        check.that(pages > 0 && !shape.layers.is_empty(), || "it must have at least one page and one layer".into())?;
        // Each distinct shape, and how many layers have it.
        let (mut kinds, mut places) = (Vec::<(KvShape, usize)>::new(), Vec::new());
        for &layer in &shape.layers {
            self.numerics.require(layer.operand)?;
            check.that(layer.kv_heads > 0, || "a layer has no heads".into())?;
            check.that((1..=MAX_HEAD_DIM).contains(&layer.head_dim), || {
                format!("a head must have from 1 to {MAX_HEAD_DIM} elements, not {}", layer.head_dim)
            })?;
            let pool = kinds.iter().position(|&(kind, _)| kind == layer).unwrap_or(kinds.len());
            if pool == kinds.len() {
                kinds.push((layer, 0));
            }
            places.push((pool, kinds[pool].1));
            kinds[pool].1 += 1;
        }
        check_size("the KV cache", shape.page_bytes().saturating_mul(pages))?;
        let allocate = |(KvShape { kv_heads, head_dim, operand }, layers)| {
            let shape = PoolShape { layers, pages, kv_heads, head_dim, operand };
            Ok(Pool { shape, data: self.backend().allocate_cache(shape)? })
        };
        let pools = kinds.into_iter().map(allocate).collect::<Result<_>>()?;
        Ok(KvCache { shape, id: super::unique_id(), pools, places, device: self.id })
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
    pub fn set_batch(&mut self, batch: &mut Batch, sequences: Vec<Sequence>) -> Result<()> {
        self.load_batch(batch, sequences, false, None)
    }

    /// The same for attention with a window of at most `window`. A page that lies wholly behind the window of a
    /// sequence's first row is never read, so its entry may name any page of the cache.
    pub fn set_windowed_batch(&mut self, batch: &mut Batch, sequences: Vec<Sequence>, window: usize) -> Result<()> {
        self.load_batch(batch, sequences, false, Some(window))
    }

    /// The same for rows that hold only queries. They write no page, so their sequences may share any.
    pub(crate) fn set_query_batch(&mut self, batch: &mut Batch, sequences: Vec<Sequence>) -> Result<()> {
        self.load_batch(batch, sequences, true, None)
    }

    fn load_batch(
        &mut self,
        batch: &mut Batch,
        mut sequences: Vec<Sequence>,
        read_only: bool,
        window: Option<usize>,
    ) -> Result<()> {
        let check = self.check("set_batch");
        for sequence in &mut sequences {
            let (end, pages) = (sequence.start.saturating_add(sequence.rows), sequence.pages.len());
            check.that(sequence.rows > 0, || "a sequence has no rows".into())?;
            check.that(end <= i32::MAX as usize, || format!("{end} positions are more than 2^31 - 1"))?;
            check.that(end <= pages * PAGE, || format!("{end} positions don't fit {pages} pages of {PAGE}"))?;
            sequence.pages.truncate(end.div_ceil(PAGE));
        }
        // Threads write pages side by side, and a result must not depend on the order of the sequences.
        let shared = if read_only { None } else { written_and_shared_page(&sequences, window) };
        check.that(shared.is_none(), || format!("page {} is written and also used elsewhere", shared.unwrap_or(0)))?;

        let pages = sequences.iter().flat_map(|sequence| &sequence.pages).max().map_or(0, |&page| page as usize + 1);
        let rows = sequences.iter().map(|sequence| sequence.rows).sum();
        let data = batch.data.take().filter(|_| batch.device == self.id);
        *batch = Batch { sequences, rows, pages, read_only, window, data, device: 0 };
        self.backend().load_batch(batch)?;
        batch.device = self.id;
        Ok(())
    }

    pub(super) fn wrap<'a>(&self, shape: Shape, format: Format, data: Data<'a>) -> Tensor<'a> {
        Tensor { shape, capacity: shape.rows, format, data, device: self.id }
    }
}

fn written_and_shared_page(sequences: &[Sequence], window: Option<usize>) -> Option<u32> {
    let mut written: Vec<u32> =
        sequences.iter().flat_map(|sequence| &sequence.pages[sequence.start / PAGE..]).copied().collect();
    written.sort_unstable();
    let first_seen = |start: usize| window.map_or(0, |window| (start + 1).saturating_sub(window.max(1)));
    let mut only_read = sequences.iter().flat_map(|s| &s.pages[first_seen(s.start) / PAGE..s.start / PAGE]);
    let written_twice = written.windows(2).find(|pair| pair[0] == pair[1]).map(|pair| &pair[0]);
    written_twice.or_else(|| only_read.find(|page| written.binary_search(page).is_ok())).copied()
}
