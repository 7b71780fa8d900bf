//! The ops, in terms of the launchers.

use std::time::Duration;

use super::attention::cache_layer;
use super::candidates::Candidate;
use super::cublas::Cublas;
use super::driver::{Address, Buffer, Growing, with_headroom};
use super::matmul::RowTiles;
use super::timer::Timer;
use super::view::{View, optional};
use super::{Cuda, batch};
use crate::Result;
use crate::numerics::{Operand, Order};
use crate::ops::strided::{KeysAndValues, PageSource, Strided};
use crate::ops::{
    Attention, Backend, Batch, Data, DeltaNet, Epilogue, Experts, Format, Indices, Norm, Opaque, Outcome, Pool,
    PoolShape, Reading, Readout, Recurrences, Reduction, Repeated, Shape, Softmax, Tensor, Weights, WeightsSource,
};

impl Backend for Cuda {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn shares_host_memory(&self) -> bool {
        false
    }

    fn free_memory(&self) -> Result<Option<usize>> {
        self.context.free_memory().map(Some)
    }

    fn set_order(&mut self, order: Order) {
        self.order = order;
    }

    fn use_stream(&mut self, stream: Option<usize>) -> Result<()> {
        self.stream.switch(stream)
    }

    fn synchronize(&mut self) -> Result<()> {
        self.stream.synchronize()
    }

    fn load_cublas(&mut self) -> Result<String> {
        let cublas = Cublas::open(&self.stream)?;
        cublas.version().inspect(|_| self.cublas = Some(cublas))
    }

    fn has_cublas(&self) -> bool {
        self.cublas.is_some()
    }

    fn cublas_matmul(&mut self, operand: Operand, [x, weights]: [&Tensor; 2], out: &mut Tensor) -> Result<()> {
        self.cublas.as_ref().expect("cuBLAS was loaded").multiply(operand, x.on_gpu(), weights.on_gpu(), out.on_gpu())
    }

    fn start_timer(&mut self) -> Result<()> {
        let timer = self.timer.take().map_or_else(|| Timer::new(&mut self.stream), Ok)?;
        let [row, sum] = timer.eviction();
        self.reduce_rows(row, Reduction::Sum, sum)?;
        self.timer.insert(timer).start(&self.stream)
    }

    fn stop_timer(&mut self) -> Result<Option<Duration>> {
        self.timer.as_ref().map(|timer| timer.stop(&mut self.stream)).transpose()
    }

    fn begin_repeat(&mut self, key: u64) -> Result<Repeated> {
        self.graphs.begin(key, self.order, &mut self.stream)
    }

    fn end_repeat(&mut self, complete: bool) -> Result<()> {
        self.graphs.end(complete, &mut self.stream)
    }

    fn allocate(&mut self, shape: Shape, format: Format) -> Result<Data<'static>> {
        let buffer = Buffer::new(&self.context, View::layout(shape, format).bytes(), "a tensor on the GPU")?;
        self.stream.fill(buffer.address, 0, buffer.bytes)?;
        Ok(Data::Device(Opaque::new(buffer)))
    }

    fn recycle(&mut self, spare: Option<Data<'static>>, shape: Shape, format: Format) -> Result<Data<'static>> {
        let bytes = View::layout(shape, format).bytes();
        match spare.filter(|data| matches!(data, Data::Device(buffer) if buffer.get::<Buffer>().bytes >= bytes)) {
            Some(data) => Ok(data),
            None => Buffer::new(&self.context, with_headroom(bytes), "the GPU's working memory")
                .map(|buffer| Data::Device(Opaque::new(buffer))),
        }
    }

    fn borrow(&mut self, array: &Strided, _writable: bool) -> Option<Data<'static>> {
        self.borrow_array(array)
    }

    fn address(&self, x: &mut Tensor) -> usize {
        x.on_gpu().data.0 as usize
    }

    fn import(&mut self, from: &Strided, to: &mut Tensor) -> Result<()> {
        self.import_array(from, to)
    }

    fn export(&mut self, from: &Tensor, to: &Strided) -> Result<()> {
        self.export_array(from, to)
    }

    fn upload(&mut self, values: &[f32], out: &mut Tensor) -> Result<()> {
        self.upload_rows(values, 0, out)
    }

    fn upload_rows(&mut self, values: &[f32], first: usize, out: &mut Tensor) -> Result<()> {
        let view @ View { cols, stride, .. } = out.on_gpu();
        let (data, rows) = (view.data.offset(first * view.row_bytes()), values.len() / cols);
        if stride == cols {
            return self.stream.upload(data, values);
        }
        let mut padded = vec![0.0; rows * stride];
        padded.chunks_mut(stride).zip(values.chunks(cols)).for_each(|(to, from)| to[..cols].copy_from_slice(from));
        self.stream.upload(data, &padded)
    }

    fn download(&mut self, x: &Tensor, out: &mut [f32]) -> Result<()> {
        let mut view = x.on_gpu();
        if let Some(grouping) = view.grouping() {
            return self.restore(view, grouping, out);
        }
        if x.format != Format::Plain {
            let plain = View::plain(view.rows, view.cols);
            let [data] = self.scratch([plain.bytes()])?;
            self.copy(view, Address::default(), plain.at(data))?;
            view = plain.at(data);
        }
        let View { data, rows, cols, stride, .. } = view;
        if stride == cols {
            return self.stream.download(data, out);
        }
        let mut padded = vec![0.0; rows * stride];
        self.stream.download(data, &mut padded)?;
        out.chunks_mut(cols).zip(padded.chunks(stride)).for_each(|(to, from)| to.copy_from_slice(&from[..cols]));
        Ok(())
    }

    fn pack(&mut self, source: &WeightsSource) -> Result<Opaque> {
        self.pack_weights(source).map(Opaque::new)
    }

    #[cfg(feature = "engine")]
    fn pack_strided(&mut self, rows: &Strided, source: &WeightsSource, spare: Option<Opaque>) -> Result<Opaque> {
        let packed = spare.map_or_else(|| self.allocate_weights(source).map(Opaque::new), Ok)?;
        let super::weights::Packed { weights, depth, .. } = packed.get();
        self.pack_array(rows, super::weights::PanelRows::new(source), (source.groups, *depth), weights.address)?;
        self.fill_bias(source, packed.get())?;
        Ok(packed)
    }

    fn refill(&mut self, source: &WeightsSource, weights: &mut Weights) -> Result<()> {
        self.refill_weights(source, weights.data.get_mut())
    }

    /// A position that was never written reads as NaN, as in the reference. Among integers it is zeros, since a masked
    /// value's scale must be finite.
    fn allocate_cache(&mut self, shape: PoolShape) -> Result<Opaque> {
        let buffer = Buffer::new(&self.context, shape.layers * cache_layer(shape).bytes(), "the KV cache on the GPU")?;
        self.stream.fill(buffer.address, if shape.operand == Operand::Int8 { 0 } else { 0xff }, buffer.bytes)?;
        Ok(Opaque::new(buffer))
    }

    fn store_pages(&mut self, from: &KeysAndValues, pages: &[PageSource], cache: &mut Pool) -> Result<()> {
        self.fill_pages(from, pages, cache)
    }

    fn load_indices(&mut self, indices: &mut Indices) -> Result<()> {
        let buffer: &mut Growing = indices.data.get_or_insert_with(|| Opaque::new(Growing::default())).get_mut();
        let address = buffer.reserve(&self.context, size_of_val(&indices.values[..]), "indices on the GPU")?;
        self.stream.upload(address, &indices.values)
    }

    fn load_batch(&mut self, batch: &mut Batch) -> Result<()> {
        batch::upload(&mut self.stream, batch, self.candidates.has(Candidate::WholeDecodes))?;
        self.graphs.batch_loaded(batch.layout());
        Ok(())
    }

    fn load_recurrences(&mut self, batch: &mut Recurrences) -> Result<()> {
        self.upload_recurrences(batch)
    }

    fn copy_rows(&mut self, x: &Tensor, rows: Option<&Indices>, out: &mut Tensor) -> Result<()> {
        self.copy(x.on_gpu(), rows.map(Indices::on_gpu).unwrap_or_default(), out.on_gpu())
    }

    fn embed(&mut self, table: &Weights, ids: &Indices, epilogue: Epilogue, out: &mut Tensor) -> Result<()> {
        self.look_up(table, ids.on_gpu(), epilogue, out.on_gpu())
    }

    fn reduce(&mut self, x: &Tensor, reduction: Reduction, out: &mut Tensor) -> Result<()> {
        self.reduce_rows(x.on_gpu(), reduction, out.on_gpu())
    }

    fn argmax(&mut self, x: &Tensor) -> Result<Vec<usize>> {
        self.argmax_rows(x.on_gpu())
    }

    fn softmax(&mut self, x: &Tensor, form: Softmax, out: &mut Tensor) -> Result<()> {
        self.softmax_rows(x.on_gpu(), form, out.on_gpu())
    }

    fn norm(&mut self, x: &Tensor, norm: Norm, out: &mut Tensor) -> Result<()> {
        self.normalise(x.on_gpu(), norm, out.on_gpu())
    }

    fn rescale(&mut self, x: Option<&Tensor>, rescale: crate::ops::Rescale, out: &mut Tensor) -> Result<()> {
        let x = x.unwrap_or(out).on_gpu();
        self.writing(out.on_gpu(), |cuda, out| cuda.rescale_rows(x, rescale, out))
    }

    fn rope(&mut self, x: &Tensor, rotation: &Tensor, out: &mut Tensor) -> Result<()> {
        self.combine("rope", x.on_gpu(), rotation.on_gpu(), out.on_gpu())
    }

    fn activate(&mut self, x: &Tensor, up: Option<&Tensor>, out: &mut Tensor) -> Result<()> {
        self.combine("activate", x.on_gpu(), optional(up), out.on_gpu())
    }

    fn matmul(&mut self, x: &Tensor, weights: &Weights, epilogue: Epilogue, out: &mut Tensor) -> Result<()> {
        let tile = self.choose_tile(weights, None, x.shape.rows)?;
        let row_tiles = RowTiles { count: x.shape.rows.div_ceil(tile.rows), ..RowTiles::default() };
        self.multiply((tile, row_tiles), x.on_gpu(), weights, epilogue, out.on_gpu())
    }

    fn matmul_strided(&mut self, x: &Tensor, weights: &Strided, bias: Option<&Tensor>, out: &mut Tensor) -> Result<()> {
        self.multiply_strided(x, weights, bias, out)
    }

    fn experts(&mut self, x: &Tensor, experts: Experts, out: &mut Tensor) -> Result<()> {
        self.mix_experts(x.on_gpu(), experts, out.on_gpu())
    }

    fn attend(&mut self, qkv: &Tensor, attention: Attention, cache: &mut Pool, out: &mut Tensor) -> Result<()> {
        self.writing(out.on_gpu(), |cuda, out| cuda.run_attention(qkv.on_gpu(), attention, cache, out))
    }

    fn delta_net(&mut self, x: &Tensor, op: DeltaNet, states: &mut Tensor, out: &mut Tensor) -> Result<()> {
        self.writing(out.on_gpu(), |cuda, out| cuda.recur(x.on_gpu(), op, states.on_gpu(), out))
    }

    fn read_out(&mut self, logits: &Tensor, readouts: &[Readout]) -> Result<Vec<Result<Outcome>>> {
        self.sample(logits.on_gpu(), readouts)
    }

    #[cfg(feature = "engine")]
    fn prefers_run_ahead(&self) -> bool {
        self.candidates.has(Candidate::RunAhead)
    }

    fn start_reading(&mut self, logits: &Tensor, readouts: &[Readout]) -> Result<Reading> {
        Ok(Reading::Started(Opaque::new(self.start_sampling(logits.on_gpu(), readouts)?)))
    }

    fn take_picks(&mut self, indices: &mut Indices, started: &Opaque) -> Result<()> {
        self.replace_with_picks(indices.on_gpu(), indices.values.len(), started.get())
    }

    fn finish_reading(&mut self, started: &Opaque) -> Result<Vec<Result<Outcome>>> {
        self.finish_sampling(started.get())
    }
}
