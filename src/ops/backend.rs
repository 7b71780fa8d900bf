//! The trait that the reference, the CPU kernels and the CUDA kernels implement.

use std::any::Any;
use std::time::Duration;

use super::array::Parallel;
use super::delta_net::{DeltaNet, Recurrences};
use super::strided::{KeysAndValues, PageSource, Strided};
use super::{
    Attention, Batch, Data, Format, Indices, Outcome, Pool, PoolShape, Readout, Shape, Tensor, Weights, WeightsSource,
};
use crate::Result;
use crate::numerics::{Operand, Order};

/// Something of a back end's own, which only that back end looks into.
pub(crate) struct Opaque(Box<dyn Any + Send + Sync>);

impl Opaque {
    pub fn new(value: impl Any + Send + Sync) -> Self {
        Self(Box::new(value))
    }

    pub fn get<T: Any>(&self) -> &T {
        self.0.downcast_ref().expect("a back end is given only its own objects")
    }

    pub fn get_mut<T: Any>(&mut self) -> &mut T {
        self.0.downcast_mut().expect("a back end is given only its own objects")
    }
}

/// What a matmul does with each dot product, once the bias is added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Epilogue {
    /// Writes it to a plain tensor.
    Store,
    /// Adds it to what a plain tensor holds.
    Add,
    /// Writes its GELU.
    Gelu,
    /// Writes SiLU(gate) * up.
    SwiGlu,
    /// Writes GELU(gate) * up.
    GeGlu,
    /// Writes gpt-oss's gate * sigmoid(1.702 gate) * (up + 1), with the gate at most 7 and up between -7 and 7.
    ClampedSwiGlu,
}

impl Epilogue {
    /// Whether it is for gated weights, which no other takes.
    #[inline]
    pub fn is_gated(self) -> bool {
        matches!(self, Self::SwiGlu | Self::GeGlu | Self::ClampedSwiGlu)
    }
}

/// A row reduced to one number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    /// The sum; +0 for an empty row.
    Sum,
    /// The sum divided by the length.
    Mean,
    /// The largest element; NaN if there is one, +0 for either zero, and -inf for an empty row.
    Max,
}

/// The two forms of softmax.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Softmax {
    /// Probabilities.
    Probabilities,
    /// Their natural logarithms.
    Log,
}

/// RMSNorm, or LayerNorm if there is a bias.
#[derive(Clone, Copy)]
pub struct Norm<'a> {
    /// One factor for each column, as one row.
    pub gain: &'a Tensor<'a>,
    /// With this row of offsets, the mean is subtracted first and the offsets are added last.
    pub bias: Option<&'a Tensor<'a>>,
    /// Added to the mean square.
    pub epsilon: f32,
}

/// A mixture of gated experts.
#[derive(Clone, Copy)]
pub struct Experts<'a> {
    /// The router's logits: a row for each token, a column for each expert.
    pub router: &'a Tensor<'a>,
    /// Gated weights with a group for each expert.
    pub gate_up: &'a Weights,
    /// Weights with a group for each expert.
    pub down: &'a Weights,
    /// Experts for each token.
    pub top_k: usize,
    /// Whether the chosen experts' probabilities are scaled to sum to 1.
    pub normalise: bool,
    /// A factor on each expert's share, as one row.
    pub scales: Option<&'a Tensor<'a>>,
    /// The gated epilogue of `gate_up`.
    pub activation: Epilogue,
    /// Whether the mixture is added to the output, or stored in it.
    pub add: bool,
}

/// What a back end does with a run of ops that it has been told will recur.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Repeated {
    /// The caller must issue the ops, then call `end_repeat`.
    Issue,
    /// The same, but they are only recorded until then. If anything fails, none of them has run.
    Record,
    /// The back end has replayed its recording of them.
    Replayed,
}

/// A read-out that a device may still be working on.
pub(crate) enum Reading {
    Done(Vec<Result<Outcome>>),
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only a GPU works behind its host"))]
    Started(Opaque),
}

/// See [`Backend::share`].
pub(crate) type SharedTask<'a> = dyn Fn(usize, Box<dyn Backend>) -> Result<()> + Sync + 'a;

/// The ops, as one kind of hardware runs them. Every implementation gives the bits of [`crate::reference`].
///
/// [`Device`](crate::Device) documents each op and checks its arguments first: shapes agree, indices are in range,
/// and every object is this back end's own. Inputs are plain unless said otherwise. It makes no call whose output is
/// empty, but the rows that are summed over may be.
pub(crate) trait Backend: Send {
    /// The hardware and instruction set, for people.
    fn name(&self) -> String;
    /// Whether plain tensors are ordinary host memory, so that one can borrow a slice.
    fn shares_host_memory(&self) -> bool;
    /// Free bytes of a device that has its own memory.
    fn free_memory(&self) -> Result<Option<usize>> {
        Ok(None)
    }
    fn threads(&self) -> usize {
        1
    }
    fn set_threads(&mut self, _threads: usize) -> Result<()> {
        Ok(())
    }
    fn set_order(&mut self, order: Order);
    /// Queues later work on another library's stream, or again on the back end's own.
    fn use_stream(&mut self, _stream: Option<usize>) -> Result<()> {
        Ok(())
    }
    /// Runs later work on another library's threads.
    fn use_threads(&mut self, _threads: usize, _parallel: Parallel) {}
    /// Waits until every op issued so far has finished.
    fn synchronize(&mut self) -> Result<()> {
        Ok(())
    }
    /// See [`Device::probe_ceilings`](crate::Device::probe_ceilings).
    fn probe_ceilings(&mut self, _operand: Operand) -> Result<Option<[f64; 2]>> {
        Ok(None)
    }
    /// See [`Device::probe_integer_ceiling`](crate::Device::probe_integer_ceiling).
    fn probe_integer_ceiling(&mut self, _bits: usize) -> Option<f64> {
        None
    }
    /// See [`Device::load_cublas`](crate::Device::load_cublas).
    fn load_cublas(&mut self) -> Result<String> {
        Err(crate::Error::Device("cuBLAS needs a GPU".into()))
    }
    fn has_cublas(&self) -> bool {
        false
    }
    /// `x` and the weights, which have a row for each output, have the operand's format.
    fn cublas_matmul(&mut self, _operand: Operand, _inputs: [&Tensor; 2], _out: &mut Tensor) -> Result<()> {
        unreachable!("only a back end that has loaded cuBLAS is asked")
    }
    fn start_timer(&mut self) -> Result<()> {
        Ok(())
    }
    /// The time since `start_timer` by the device's own clock, if it has one.
    fn stop_timer(&mut self) -> Result<Option<Duration>> {
        Ok(None)
    }
    /// See [`Device::repeat`](crate::Device::repeat).
    fn begin_repeat(&mut self, _key: u64) -> Result<Repeated> {
        Ok(Repeated::Issue)
    }
    /// `complete` is false if an op failed since `begin_repeat`.
    fn end_repeat(&mut self, _complete: bool) -> Result<()> {
        Ok(())
    }

    /// Memory for a tensor of zeros.
    fn allocate(&mut self, shape: Shape, format: Format) -> Result<Data<'static>>;
    /// Runs tasks side by side. Each gets a back end like this one, but with only the task's own thread. It is called only
    /// on a back end with several threads.
    fn share(&mut self, _tasks: usize, _body: &SharedTask) -> Result<()> {
        unreachable!("this back end has one thread")
    }
    /// Memory for a tensor, holding anything: `spare` if that is large enough.
    fn recycle(&mut self, _spare: Option<Data<'static>>, shape: Shape, format: Format) -> Result<Data<'static>> {
        self.allocate(shape, format)
    }
    /// The array's own memory as a plain tensor's, if it lies that way. The tensor must not outlive the array.
    fn borrow(&mut self, _array: &Strided, _writable: bool) -> Option<Data<'static>> {
        None
    }
    /// Where a plain tensor's first row starts, in the device's memory.
    fn address(&self, x: &mut Tensor) -> usize {
        x.host_mut().as_mut_ptr() as usize
    }
    /// Sets a tensor of any format, padding included.
    fn import(&mut self, from: &Strided, to: &mut Tensor) -> Result<()>;
    /// Rounds a plain tensor to the array's type, to nearest even. It holds no NaN but the canonical one.
    fn export(&mut self, from: &Tensor, to: &Strided) -> Result<()>;
    fn upload(&mut self, values: &[f32], out: &mut Tensor) -> Result<()>;
    /// Sets whole rows of a plain tensor, from `first` on.
    fn upload_rows(&mut self, values: &[f32], first: usize, out: &mut Tensor) -> Result<()> {
        let start = first * out.shape.cols;
        out.host_mut()[start..][..values.len()].copy_from_slice(values);
        Ok(())
    }
    /// `x` may have any format.
    fn download(&mut self, x: &Tensor, out: &mut [f32]) -> Result<()>;
    fn pack(&mut self, source: &WeightsSource) -> Result<Opaque>;
    /// `source` differs from what `weights` were packed from only in its numbers. Recordings must stay valid.
    fn refill(&mut self, source: &WeightsSource, weights: &mut Weights) -> Result<()>;
    /// `pack` for floats in the memory of a device that doesn't share the host's. The source's one part has their shape,
    /// and no elements. `spare` was packed from a source that differed only in its numbers.
    #[cfg(feature = "engine")]
    fn pack_strided(&mut self, _rows: &Strided, _source: &WeightsSource, _spare: Option<Opaque>) -> Result<Opaque> {
        unreachable!("this back end packs from host memory")
    }
    fn allocate_cache(&mut self, shape: PoolShape) -> Result<Opaque>;
    /// Fills the first pages of a pool of one layer.
    fn store_pages(&mut self, from: &KeysAndValues, pages: &[PageSource], cache: &mut Pool) -> Result<()>;
    /// Brings `indices.data` up to date with its values.
    fn load_indices(&mut self, _indices: &mut Indices) -> Result<()> {
        Ok(())
    }
    /// Brings `batch.data` up to date with its sequences.
    fn load_batch(&mut self, _batch: &mut Batch) -> Result<()> {
        Ok(())
    }
    /// Brings `batch.data` up to date with its sequences.
    fn load_recurrences(&mut self, _batch: &mut Recurrences) -> Result<()> {
        Ok(())
    }

    /// `x` and `out` may have any format.
    fn copy_rows(&mut self, x: &Tensor, rows: Option<&Indices>, out: &mut Tensor) -> Result<()>;
    /// `epilogue` is `Store` or `Add`.
    fn embed(&mut self, table: &Weights, ids: &Indices, epilogue: Epilogue, out: &mut Tensor) -> Result<()>;
    fn reduce(&mut self, x: &Tensor, reduction: Reduction, out: &mut Tensor) -> Result<()>;
    fn argmax(&mut self, x: &Tensor) -> Result<Vec<usize>>;
    fn softmax(&mut self, x: &Tensor, form: Softmax, out: &mut Tensor) -> Result<()>;
    /// `out` may have any format.
    fn norm(&mut self, x: &Tensor, norm: Norm, out: &mut Tensor) -> Result<()>;
    /// `out` may have any format, unless it is added to or stands in for `x`.
    fn rescale(&mut self, x: Option<&Tensor>, rescale: super::Rescale, out: &mut Tensor) -> Result<()>;
    fn rope(&mut self, x: &Tensor, rotation: &Tensor, out: &mut Tensor) -> Result<()>;
    /// SwiGLU of `x` and `up`, or GELU of `x` without `up`.
    fn activate(&mut self, x: &Tensor, up: Option<&Tensor>, out: &mut Tensor) -> Result<()>;
    /// `x` has the weights' input format. After an activation `out` may have any format.
    fn matmul(&mut self, x: &Tensor, weights: &Weights, epilogue: Epilogue, out: &mut Tensor) -> Result<()>;
    /// The same with `Epilogue::Store`, by floats that have a row for each output and one axis on each side. No copy of
    /// them outlasts the call.
    fn matmul_strided(&mut self, x: &Tensor, weights: &Strided, bias: Option<&Tensor>, out: &mut Tensor) -> Result<()>;
    /// `x` has the weights' input format.
    fn experts(&mut self, x: &Tensor, experts: Experts, out: &mut Tensor) -> Result<()>;
    /// `out` may have any format. The layer is the pool's.
    fn attend(&mut self, qkv: &Tensor, attention: Attention, cache: &mut Pool, out: &mut Tensor) -> Result<()>;
    /// `out` may have any format.
    fn delta_net(&mut self, x: &Tensor, op: DeltaNet, states: &mut Tensor, out: &mut Tensor) -> Result<()>;
    /// One result for each row; a row that fails is `Error::Logits`.
    fn read_out(&mut self, logits: &Tensor, readouts: &[Readout]) -> Result<Vec<Result<Outcome>>>;

    /// Whether an engine should issue a step before it has read the last one.
    #[cfg(feature = "engine")]
    fn prefers_run_ahead(&self) -> bool {
        false
    }
    /// `read_out` without the wait. A back end that answers `Started` has the next two methods too.
    fn start_reading(&mut self, logits: &Tensor, readouts: &[Readout]) -> Result<Reading> {
        self.read_out(logits, readouts).map(Reading::Done)
    }
    /// Replaces each row number in the back end's copy of `indices` with that row's token, or with 0 if it failed.
    fn take_picks(&mut self, _indices: &mut Indices, _started: &Opaque) -> Result<()> {
        unreachable!("this back end's readings are done at once")
    }
    fn finish_reading(&mut self, _started: &Opaque) -> Result<Vec<Result<Outcome>>> {
        unreachable!("this back end's readings are done at once")
    }
}
