//! SIMD kernels, chosen at run time. Each op has the file name that it has in `reference`.

mod activation;
mod arrays;
mod attention;
#[cfg(target_arch = "x86_64")]
mod bf16_dot;
mod ceilings;
mod copy;
mod delta_net;
mod dot;
mod experts;
mod floats;
mod integer;
mod isa;
mod layout;
mod matmul;
mod memory;
mod noise;
mod norm;
mod reduce;
mod rescale;
mod rope;
mod sample;
mod simd;
mod softmax;
mod team;
mod weights;

pub(crate) use floats::DefaultFloats;
pub use isa::Isa;

use self::dot::Dot;
use self::isa::Vectors;
use self::layout::{Encoding, Layout, Sink};
use self::matmul::Band;
use self::memory::Arena;
use self::team::Team;
use crate::numerics::{Numerics, Operand, Order};
use crate::ops::array::Parallel;
use crate::ops::strided::{KeysAndValues, PageSource, Strided};
use crate::ops::{
    Attention, Backend, Data, DeltaNet, Epilogue, Experts, Format, Indices, Norm, Opaque, Outcome, Pool, PoolShape,
    Readout, Reduction, Shape, SharedTask, Softmax, Tensor, Weights, WeightsSource,
};
use crate::reference::Reference;
use crate::{Error, Result};

struct Cpu {
    isa: Isa,
    vectors: Vectors,
    dots: Dots,
    integers: integer::Kernels,
    attention_products: attention::Products,
    numerics: Numerics,
    order: Order,
    team: Team,
    arena: Arena,
    /// The experts' intermediate tensors, kept between calls.
    spare: [Option<Tensor<'static>>; 3],
}

struct Dots {
    bf16: Dot,
    f32: Dot,
}

impl Dots {
    fn of(&self, operand: Operand) -> &Dot {
        match operand {
            Operand::Bf16 => &self.bf16,
            Operand::F32 | Operand::Int8 => &self.f32,
        }
    }
}

/// The back end for `isa`, or for the fastest instruction set here.
pub(crate) fn open(isa: Option<Isa>, threads: Option<usize>, numerics: Numerics) -> Result<Box<dyn Backend>> {
    // Software FMA misrounds some subnormal results, so not even the reference could keep its promise.
    #[cfg(target_arch = "x86_64")]
    if !is_x86_feature_detected!("fma") {
        return Err(Error::Device("this CPU has no fused multiply-add (FMA), which the numerics require".into()));
    }
    let available = Isa::available();
    let isa = isa.unwrap_or(available[available.len() - 1]);
    if isa == Isa::Scalar {
        return Ok(Box::new(Reference::new(numerics)));
    }
    let vectors = Vectors::new(isa).ok_or_else(|| {
        let names: Vec<&str> = available.iter().map(|isa| isa.name()).collect();
        Error::Device(format!("this CPU can't run the instruction set {isa}; it has {}", names.join(", ")))
    })?;
    Ok(Box::new(Cpu::new((isa, vectors), threads, numerics)?))
}

/// An `int8` back end with VNNI's kernels, for a CPU that may have only AVX2.
#[cfg(all(test, target_arch = "x86_64"))]
pub(crate) fn open_vnni_stand_in() -> Result<Box<dyn Backend>> {
    let vectors = Vectors::new(Isa::Avx2).expect("the test needs AVX2");
    Ok(Box::new(Cpu {
        integers: integer::VNNI_STAND_IN,
        attention_products: attention::VNNI_STAND_IN,
        ..Cpu::new((Isa::Avx2, vectors), Some(1), Numerics::Int8)?
    }))
}

impl Cpu {
    fn new((isa, vectors): (Isa, Vectors), threads: Option<usize>, numerics: Numerics) -> Result<Self> {
        let [bf16, f32] = [Operand::Bf16, Operand::F32].map(|operand| Dot::new(vectors, isa, numerics, operand));
        let team = Team::new(threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from)))?;
        let (dots, integers, order) = (Dots { bf16, f32 }, integer::Kernels::new(vectors, isa), numerics.order());
        Ok(Self {
            integers,
            attention_products: attention::Products::new(vectors, isa),
            isa,
            vectors,
            dots,
            numerics,
            order,
            team,
            arena: Arena::default(),
            spare: Default::default(),
        })
    }

    fn layout(&self, x: &Tensor) -> Layout {
        Layout::new(x.format, self.dots.bf16.encoding, x.capacity, x.shape.cols)
    }

    fn sink<'a>(&self, out: &'a mut Tensor) -> Sink<'a> {
        let (rows, layout) = (out.shape.rows, self.layout(out));
        Sink::new(out.host_mut(), rows, layout)
    }
}

impl Backend for Cpu {
    fn name(&self) -> String {
        format!("cpu ({})", self.isa)
    }

    fn shares_host_memory(&self) -> bool {
        true
    }

    fn threads(&self) -> usize {
        self.team.threads()
    }

    fn set_threads(&mut self, threads: usize) -> Result<()> {
        if threads != self.team.threads() {
            self.team = Team::new(threads)?;
        }
        Ok(())
    }

    fn set_order(&mut self, order: Order) {
        self.order = order;
    }

    fn use_threads(&mut self, threads: usize, parallel: Parallel) {
        self.team.host(threads, parallel);
    }

    fn share(&mut self, tasks: usize, body: &SharedTask) -> Result<()> {
        let Self { isa, vectors, numerics, order, .. } = *self;
        let run = |task| body(task, Box::new(Self { order, ..Self::new((isa, vectors), Some(1), numerics)? }));
        self.team.map(tasks, usize::MAX, run).into_iter().collect()
    }

    fn probe_ceilings(&mut self, operand: Operand) -> Result<Option<[f64; 2]>> {
        self.ceilings(operand).map(Some)
    }

    fn probe_integer_ceiling(&mut self, bits: usize) -> Option<f64> {
        Some(self.integer_ceiling(bits))
    }

    fn allocate(&mut self, shape: Shape, format: Format) -> Result<Data<'static>> {
        self.recycle(None, shape, format)
    }

    fn recycle(&mut self, spare: Option<Data<'static>>, shape: Shape, format: Format) -> Result<Data<'static>> {
        let words = Layout::new(format, self.dots.bf16.encoding, shape.rows, shape.cols).words();
        let is_enough = |data: &Data| matches!(data, Data::Host { values, start } if values.len() - start >= words);
        spare.filter(is_enough).map_or_else(|| Data::zeroed(words), Ok)
    }

    fn borrow(&mut self, array: &Strided, writable: bool) -> Option<Data<'static>> {
        arrays::borrow(array, writable)
    }

    fn import(&mut self, from: &Strided, to: &mut Tensor) -> Result<()> {
        self.import_array(from, to);
        Ok(())
    }

    fn export(&mut self, from: &Tensor, to: &Strided) -> Result<()> {
        self.export_array(from, to);
        Ok(())
    }

    fn upload(&mut self, values: &[f32], out: &mut Tensor) -> Result<()> {
        out.host_mut()[..values.len()].copy_from_slice(values);
        Ok(())
    }

    fn download(&mut self, x: &Tensor, out: &mut [f32]) -> Result<()> {
        let Shape { rows, cols } = x.shape;
        match x.format {
            Format::Plain => out.copy_from_slice(&x.host()[..out.len()]),
            Format::Quantised(_) => self.restore(x, out),
            _ => self.gather(x, None, rows, Sink::new(out, rows, Layout { encoding: None, capacity: rows, cols })),
        }
        Ok(())
    }

    fn pack(&mut self, source: &WeightsSource) -> Result<Opaque> {
        if source.storage.operand() == Operand::Int8 {
            return self.pack_integers(source, None).map(Opaque::new);
        }
        self.pack_weights(source).map(Opaque::new)
    }

    fn refill(&mut self, source: &WeightsSource, weights: &mut Weights) -> Result<()> {
        if source.storage.operand() == Operand::Int8 {
            weights.data = Opaque::new(self.pack_integers(source, Some(weights.data.get()))?);
            return Ok(());
        }
        self.refill_weights(source, weights.data.get_mut())
    }

    fn allocate_cache(&mut self, shape: PoolShape) -> Result<Opaque> {
        attention::Cache::new(shape).map(Opaque::new)
    }

    fn store_pages(&mut self, from: &KeysAndValues, pages: &[PageSource], cache: &mut Pool) -> Result<()> {
        attention::store_pages((self.vectors, &mut self.team), from, pages, cache);
        Ok(())
    }

    fn copy_rows(&mut self, x: &Tensor, rows: Option<&Indices>, out: &mut Tensor) -> Result<()> {
        self.gather(x, rows.map(|rows| &rows.values[..]), out.shape.rows, self.sink(out));
        Ok(())
    }

    fn embed(&mut self, table: &Weights, ids: &Indices, epilogue: Epilogue, out: &mut Tensor) -> Result<()> {
        self.look_up(table, &ids.values, epilogue, out);
        Ok(())
    }

    fn reduce(&mut self, x: &Tensor, reduction: Reduction, out: &mut Tensor) -> Result<()> {
        self.reduce_rows(x, reduction, out);
        Ok(())
    }

    fn argmax(&mut self, x: &Tensor) -> Result<Vec<usize>> {
        Ok(self.argmax_rows(x))
    }

    fn softmax(&mut self, x: &Tensor, form: Softmax, out: &mut Tensor) -> Result<()> {
        self.softmax_rows(x, form, out);
        Ok(())
    }

    fn norm(&mut self, x: &Tensor, norm: Norm, out: &mut Tensor) -> Result<()> {
        self.normalise(x, norm, out);
        Ok(())
    }

    fn rescale(&mut self, x: Option<&Tensor>, rescale: crate::ops::Rescale, out: &mut Tensor) -> Result<()> {
        self.rescale_rows(x, rescale, out);
        Ok(())
    }

    fn rope(&mut self, x: &Tensor, rotation: &Tensor, out: &mut Tensor) -> Result<()> {
        self.rotate_rows(x, rotation, out);
        Ok(())
    }

    fn activate(&mut self, x: &Tensor, up: Option<&Tensor>, out: &mut Tensor) -> Result<()> {
        self.activate_rows(x, up, out);
        Ok(())
    }

    fn matmul(&mut self, x: &Tensor, weights: &Weights, epilogue: Epilogue, out: &mut Tensor) -> Result<()> {
        self.multiply(x, &[Band { group: 0, rows: 0..x.shape.rows }], weights.into(), epilogue, out);
        Ok(())
    }

    fn matmul_strided(&mut self, x: &Tensor, weights: &Strided, bias: Option<&Tensor>, out: &mut Tensor) -> Result<()> {
        self.multiply_strided(x, weights, bias.map(|bias| bias.row(0)), out)
    }

    fn experts(&mut self, x: &Tensor, experts: Experts, out: &mut Tensor) -> Result<()> {
        self.mix_experts(x, experts, out)
    }

    fn attend(&mut self, qkv: &Tensor, attention: Attention, cache: &mut Pool, out: &mut Tensor) -> Result<()> {
        self.attention(qkv, attention, cache, out);
        Ok(())
    }

    fn delta_net(&mut self, x: &Tensor, op: DeltaNet, states: &mut Tensor, out: &mut Tensor) -> Result<()> {
        self.recur(x, op, states, out);
        Ok(())
    }

    fn read_out(&mut self, logits: &Tensor, readouts: &[Readout]) -> Result<Vec<Result<Outcome>>> {
        Ok(self.read_rows(logits, readouts))
    }
}
