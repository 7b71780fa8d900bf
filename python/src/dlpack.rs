//! Borrowing arrays through DLPack 1. The structs mirror `dlpack.h`.
//!
//! A type with DLPack's table of C functions, such as PyTorch's tensor, is read through that, which takes no call into
//! Python and tells the caller's stream. Any other is asked for a capsule.

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;

use pyo3::exceptions::{PyBufferError, PyNotImplementedError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3::{ffi, intern};
use samebits::Target;
use samebits::device::arrays::{Array, Axis, Dtype};

const MAJOR_VERSION: u32 = 1;
const CPU: i32 = 1;
const CUDA: i32 = 2;
const PINNED: i32 = 3;
const READ_ONLY: u64 = 1;
/// CUDA's handle for its legacy default stream, which is also DLPack's number for it.
pub const DEFAULT_STREAM: usize = 1;

#[repr(C)]
struct DlTensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct DlManagedTensor {
    version: [u32; 2],
    manager: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: DlTensor,
}

#[repr(C)]
struct DlExchangeApi {
    version: [u32; 2],
    /// The previous version of the table, and three functions that aren't needed here.
    unused: [*const c_void; 4],
    describe: Option<unsafe extern "C" fn(*mut ffi::PyObject, *mut DlTensor) -> c_int>,
    current_stream: unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int,
}

/// An array, with what keeps its memory alive.
pub struct Borrowed<'py> {
    pub array: Array<'py>,
    pub target: Target,
    /// The stream that the array's library is working on, if it tells.
    pub stream: Option<usize>,
    pub is_writable: bool,
    _owner: Bound<'py, PyAny>,
}

impl<'py> Borrowed<'py> {
    pub fn new(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        let py = object.py();
        if let Some(table) = object.get_type().getattr_opt(intern!(py, "__dlpack_c_exchange_api__"))? {
            // SAFETY: a capsule of this name holds the table, and every version of that starts with its number.
            let api = unsafe { contents::<DlExchangeApi>(&table, c"dlpack_exchange_api")? };
            if api.version[0] == MAJOR_VERSION && api.describe.is_some() {
                return Self::from_table(object, api);
            }
        }
        Self::from_capsule(object)
    }

    fn from_table(object: &Bound<'py, PyAny>, api: &DlExchangeApi) -> PyResult<Self> {
        let succeeded = |status| if status == 0 { Ok(()) } else { Err(PyErr::fetch(object.py())) };
        let (mut tensor, mut stream) = (MaybeUninit::uninit(), std::ptr::null_mut());
        // SAFETY: the object is of the table's type, and success means that the tensor is filled in.
        let tensor = unsafe {
            succeeded(api.describe.expect("the caller has checked")(object.as_ptr(), tensor.as_mut_ptr()))?;
            tensor.assume_init()
        };
        let mut borrowed = Self::of(&tensor, object.clone())?;
        if tensor.device_type == CUDA {
            // SAFETY: the function only stores a handle.
            succeeded(unsafe { (api.current_stream)(CUDA, tensor.device_id, &mut stream) })?;
            borrowed.stream = Some(stream as usize);
        }
        Ok(borrowed)
    }

    fn from_capsule(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        let py = object.py();
        let Some(export) = object.getattr_opt(intern!(py, "__dlpack__"))? else {
            return Err(PyTypeError::new_err(format!(
                "expected an array or a tensor, not {}",
                object.get_type().name()?
            )));
        };
        // Without a `stream`, the producer makes the array ready for the default stream.
        let options = PyDict::new(py);
        options.set_item(intern!(py, "max_version"), (MAJOR_VERSION, 0))?;
        let capsule = export.call((), Some(&options))?;
        // SAFETY: a capsule of this name holds such a tensor. It keeps its name, so it frees that when it is dropped.
        let managed = unsafe { contents::<DlManagedTensor>(&capsule, c"dltensor_versioned")? };
        if managed.version[0] != MAJOR_VERSION {
            return Err(PyBufferError::new_err(format!("DLPack {} is not supported", managed.version[0])));
        }
        Ok(Self { is_writable: managed.flags & READ_ONLY == 0, ..Self::of(&managed.tensor, capsule.clone())? })
    }

    fn of(tensor: &DlTensor, owner: Bound<'py, PyAny>) -> PyResult<Self> {
        let target = match tensor.device_type {
            CPU | PINNED => Target::Cpu,
            CUDA => Target::Cuda(tensor.device_id as usize),
            other => return Err(PyTypeError::new_err(format!("DLPack's device type {other} is not a CPU or CUDA"))),
        };
        let (dtype, address) = (dtype(tensor)?, tensor.data as usize + tensor.byte_offset as usize);
        let (mut axes, mut elements) = (vec![Axis::default(); tensor.ndim as usize], 1isize);
        for (index, axis) in axes.iter_mut().enumerate().rev() {
            // SAFETY: each list has an entry for each axis. Without strides the array is dense.
            *axis = unsafe {
                let stride = if tensor.strides.is_null() { elements } else { *tensor.strides.add(index) as isize };
                Axis { size: *tensor.shape.add(index) as usize, stride }
            };
            elements = elements.saturating_mul(axis.size as isize);
        }
        if elements > 0 && (tensor.data.is_null() || !address.is_multiple_of(dtype.size())) {
            return Err(PyBufferError::new_err("the array has no memory, or its elements are not aligned"));
        }
        // SAFETY: the producer vouches for the memory while `owner` lives, and only new arrays are used as results.
        let array = unsafe { Array::from_raw(address, dtype, axes) };
        Ok(Self { array, target, stream: None, is_writable: true, _owner: owner })
    }
}

fn dtype(&DlTensor { code, bits, lanes, .. }: &DlTensor) -> PyResult<Dtype> {
    match (code, bits, lanes) {
        (2, 32, 1) => Ok(Dtype::F32),
        (2, 16, 1) => Ok(Dtype::F16),
        (4, 16, 1) => Ok(Dtype::Bf16),
        (6, 8, 1) => Ok(Dtype::Bool),
        _ => {
            let kind = ["int", "uint", "float", "handle", "bfloat", "complex"].get(code as usize).unwrap_or(&"float");
            // Not a TypeError, whose message PyTorch's `@` would replace.
            Err(PyNotImplementedError::new_err(format!(
                "samebits computes on float32, float16 and bfloat16, not {kind}{bits}"
            )))
        }
    }
}

/// # Safety
/// A capsule of this name must hold a `T`.
unsafe fn contents<'a, T>(capsule: &'a Bound<'_, PyAny>, name: &CStr) -> PyResult<&'a T> {
    // SAFETY: Python checks that the object is such a capsule, and the caller vouches for what it holds.
    let contents = unsafe { ffi::PyCapsule_GetPointer(capsule.as_ptr(), name.as_ptr()).cast::<T>().as_ref() };
    contents.ok_or_else(|| PyErr::fetch(capsule.py()))
}
