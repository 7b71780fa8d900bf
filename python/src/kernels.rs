//! The ops on arrays: borrow the inputs, have their library make the result, and compute without the GIL.

use std::sync::{Mutex, PoisonError};

use pyo3::exceptions::{PyBufferError, PyIndexError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use samebits::device::arrays::{self, Array, DenseAttention, product_shape};
use samebits::ops::{Pick, Readout, Reduction, Sampler, Softmax};
use samebits::{Device, DeviceOptions, Numerics, Target};

use crate::dlpack::{Borrowed, DEFAULT_STREAM};
use crate::settings::sampling;
use crate::{Result, openmp};

type Object<'py> = Bound<'py, PyAny>;

#[pyclass(frozen, module = "samebits._native")]
pub struct Kernels {
    numerics: Numerics,
    uses_openmp: bool,
    /// Devices that no call is using. It is locked only under the GIL, so a fork never finds it locked.
    idle: Mutex<Vec<(Target, arrays::Kernels)>>,
}

#[pymethods]
impl Kernels {
    #[new]
    #[pyo3(signature = (numerics, openmp=None))]
    pub(crate) fn new(numerics: &str, openmp: Option<[usize; 2]>) -> Result<Self> {
        if let Some(addresses) = openmp {
            // SAFETY: the package's one caller looks these up in PyTorch's library.
            unsafe { openmp::adopt(addresses) };
        }
        let numerics = numerics.parse()?;
        if numerics == Numerics::Int8 {
            let problem =
                "can't be int8 here: it quantises weights as a Model loads them, and these ops take arrays as they are";
            return Err(samebits::Error::Parameter { name: "numerics", problem: problem.into() }.into());
        }
        Ok(Self { numerics, uses_openmp: openmp.is_some(), idle: Mutex::default() })
    }

    #[pyo3(signature = (a, b, bias=None, like=None))]
    fn matmul<'py>(
        &self,
        a: &Object<'py>,
        b: &Object<'py>,
        bias: Option<&Object<'py>>,
        like: Option<&Object<'py>>,
    ) -> Result<Object<'py>> {
        self.product(like.unwrap_or(a), &Borrowed::new(a)?, &Borrowed::new(b)?, bias)
    }

    #[pyo3(signature = (x, weight, bias=None))]
    fn linear<'py>(&self, x: &Object<'py>, weight: &Object<'py>, bias: Option<&Object<'py>>) -> Result<Object<'py>> {
        let mut weight = Borrowed::new(weight)?;
        if weight.array.shape().len() > 2 {
            return Err(PyValueError::new_err(format!("linear: the weight {} is not a matrix", weight.array)).into());
        }
        weight.array = weight.array.transposed();
        self.product(x, &Borrowed::new(x)?, &weight, bias)
    }

    #[pyo3(signature = (x, axes, keep, mean, like=None))]
    fn reduce<'py>(
        &self,
        x: &Object<'py>,
        axes: Option<Vec<isize>>,
        keep: bool,
        mean: bool,
        like: Option<&Object<'py>>,
    ) -> Result<Object<'py>> {
        let (like, x) = (like.unwrap_or(x), Borrowed::new(x)?);
        let (array, shape) = (&x.array, x.array.shape());
        let axes = axes.map_or_else(|| Ok((0..shape.len()).collect()), |axes| resolve(&axes, array))?;
        let left = |(axis, &size)| if axes.contains(&axis) { keep.then_some(1) } else { Some(size) };
        let shape: Vec<usize> = shape.iter().enumerate().filter_map(left).collect();
        let reduction = if mean { Reduction::Mean } else { Reduction::Sum };
        self.make(like, &shape, &[Some(&x)], |kernels, out| kernels.reduce(array, &axes, reduction, out))
    }

    #[pyo3(signature = (x, axis, log, like=None))]
    fn softmax<'py>(&self, x: &Object<'py>, axis: isize, log: bool, like: Option<&Object<'py>>) -> Result<Object<'py>> {
        let (like, x) = (like.unwrap_or(x), Borrowed::new(x)?);
        let (array, form) = (&x.array, if log { Softmax::Log } else { Softmax::Probabilities });
        let axes = resolve(&[axis], array)?;
        self.make(like, &array.shape(), &[Some(&x)], |kernels, out| kernels.softmax(array, &axes, form, out))
    }

    fn norm<'py>(
        &self,
        x: &Object<'py>,
        weight: &Object<'py>,
        bias: Option<&Object<'py>>,
        epsilon: f32,
    ) -> Result<Object<'py>> {
        let (like, x, gain, bias) = (x, Borrowed::new(x)?, Borrowed::new(weight)?, optional(bias)?);
        let (inputs, bias) = ([Some(&x), Some(&gain), bias.as_ref()], bias.as_ref().map(|bias| &bias.array));
        let (x, gain) = (&x.array, &gain.array);
        self.make(like, &x.shape(), &inputs, |kernels, out| kernels.norm(x, gain, bias, epsilon, out))
    }

    fn attention<'py>(
        &self,
        query: &Object<'py>,
        key: &Object<'py>,
        value: &Object<'py>,
        mask: Option<&Object<'py>>,
        causal: bool,
        scale: Option<f32>,
    ) -> Result<Object<'py>> {
        let (q, k, v, mask) = (Borrowed::new(query)?, Borrowed::new(key)?, Borrowed::new(value)?, optional(mask)?);
        let (inputs, mask) = ([Some(&q), Some(&k), Some(&v), mask.as_ref()], mask.as_ref().map(|mask| &mask.array));
        let call = DenseAttention { query: &q.array, key: &k.array, value: &v.array, mask, causal, scale };
        self.make(query, &q.array.shape(), &inputs, |kernels, out| kernels.attention(call, out))
    }

    /// Each row has its parameters, its prompt and its output so far.
    fn sample<'py>(&self, logits: &Object<'py>, rows: Vec<(Object<'py>, Vec<u32>, Vec<u32>)>) -> Result<Vec<u32>> {
        let (py, logits) = (logits.py(), Borrowed::new(logits)?);
        let (array, vocabulary) = (&logits.array, logits.array.shape().pop().unwrap_or(1));
        let readout = |(params, prompt, output): &(Object<'py>, Vec<u32>, Vec<u32>)| {
            let mut sampler = Sampler::new(&sampling(params)?, vocabulary, prompt, 0)?;
            output.iter().for_each(|&token| sampler.accept(token));
            Ok(Readout { pick: Pick::Sample(sampler.draw()), top_logprobs: 0, digest: false })
        };
        let readouts: Vec<Readout> = rows.iter().map(readout).collect::<Result<_>>()?;
        let outcomes = self.run(py, &logits, |kernels| kernels.read_out(array, &readouts))?;
        let token = |(row, outcome): (usize, samebits::Result<samebits::ops::Outcome>)| {
            Ok(outcome.map_err(|error| PyValueError::new_err(format!("row {row}: {error}")))?.token)
        };
        outcomes.into_iter().enumerate().map(token).collect()
    }
}

impl Kernels {
    fn product<'py>(
        &self,
        like: &Object<'py>,
        a: &Borrowed<'py>,
        b: &Borrowed<'py>,
        bias: Option<&Object<'py>>,
    ) -> Result<Object<'py>> {
        let bias = optional(bias)?;
        let (inputs, bias) = ([Some(a), Some(b), bias.as_ref()], bias.as_ref().map(|bias| &bias.array));
        let (a, b) = (&a.array, &b.array);
        self.make(like, &product_shape(a, b)?, &inputs, |kernels, out| kernels.matmul(a, b, bias, out))
    }

    /// A new array of the library, type and device of `like`, which `op` has filled.
    fn make<'py>(
        &self,
        like: &Object<'py>,
        shape: &[usize],
        inputs: &[Option<&Borrowed<'py>>],
        op: impl FnOnce(&mut arrays::Kernels, &Array) -> samebits::Result<()> + Send,
    ) -> Result<Object<'py>> {
        let result = empty(like, shape)?;
        let out = Borrowed::new(&result)?;
        if !out.is_writable {
            return Err(PyBufferError::new_err("this library's arrays can't be written to").into());
        }
        if let Some(other) = inputs.iter().flatten().find(|input| input.target != out.target) {
            let message = format!("the arrays must be on one device, not on {} and {}", out.target, other.target);
            return Err(PyValueError::new_err(message).into());
        } else if inputs.iter().flatten().any(|input| input.stream != out.stream) {
            return Err(PyValueError::new_err("the arrays must be of one library, which has one stream").into());
        }
        let array = &out.array;
        self.run(like.py(), &out, |kernels| op(kernels, array))?;
        Ok(result)
    }

    /// Runs `op` on the device and the stream of `array`.
    pub(crate) fn run<T: Send>(
        &self,
        py: Python<'_>,
        &Borrowed { target, stream, .. }: &Borrowed,
        op: impl FnOnce(&mut arrays::Kernels) -> samebits::Result<T> + Send,
    ) -> Result<T> {
        let idle = || self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        let found = idle().extract_if(.., |(of, _)| *of == target).next();
        let work = || -> samebits::Result<_> {
            let mut kernels = found.map_or_else(|| self.open(target), |(_, kernels)| Ok(kernels))?;
            if target == Target::Cpu {
                if self.uses_openmp {
                    kernels.use_threads(openmp::threads(), openmp::parallel);
                }
                let result = op(&mut kernels);
                return Ok((kernels, result));
            }
            // SAFETY: the stream is the one that the arrays' library is using on this GPU.
            let result = unsafe { kernels.on_stream(stream.unwrap_or(DEFAULT_STREAM), op) };
            // A library that doesn't tell its stream may use the result on any.
            let waited = if stream.is_none() { kernels.device().synchronize() } else { Ok(()) };
            Ok((kernels, waited.and(result)))
        };
        let (kernels, result) = py.detach(work)?;
        idle().push((target, kernels));
        Ok(result?)
    }

    fn open(&self, target: Target) -> samebits::Result<arrays::Kernels> {
        let threads = self.uses_openmp.then_some(1);
        arrays::Kernels::new(Device::open(DeviceOptions { target, isa: None, threads, numerics: self.numerics })?)
    }
}

fn optional<'py>(object: Option<&Object<'py>>) -> PyResult<Option<Borrowed<'py>>> {
    object.map(Borrowed::new).transpose()
}

/// Through PyTorch's own method, or through the array API.
fn empty<'py>(like: &Object<'py>, shape: &[usize]) -> PyResult<Object<'py>> {
    let (py, shape) = (like.py(), (PyTuple::new(like.py(), shape)?,));
    if let Some(new_empty) = like.getattr_opt(intern!(py, "new_empty"))? {
        return new_empty.call1(shape);
    }
    let options = PyDict::new(py);
    for name in [intern!(py, "dtype"), intern!(py, "device")] {
        options.set_item(name, like.getattr(name)?)?;
    }
    like.call_method0(intern!(py, "__array_namespace__"))?.call_method(intern!(py, "empty"), shape, Some(&options))
}

/// Negative axes count from the end. As in PyTorch, a scalar may be given the axis 0 or -1, and has none.
fn resolve(axes: &[isize], array: &Array) -> PyResult<Vec<usize>> {
    let rank = array.shape().len() as isize;
    match axes.iter().find(|axis| !(-rank.max(1)..rank.max(1)).contains(axis)) {
        Some(axis) => Err(PyIndexError::new_err(format!("axis {axis} is out of range for {array}"))),
        None => Ok(axes.iter().filter_map(|axis| Some(axis.checked_rem_euclid(rank)? as usize)).collect()),
    }
}
