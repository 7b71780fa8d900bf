//! A model's stored tensors, as Python names and gives them.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use samebits::Target;
use samebits::checkpoint::{Checkpoint, HostTensor, OpenOptions, StoredTensor};
use samebits::device::arrays::Dtype;

use crate::Result;
use crate::dlpack::Borrowed;
use crate::interrupt::Signals;

/// Each tensor's name, shape and type.
pub type Listing = Vec<(String, Vec<usize>, &'static str)>;

/// The tensors that `Engine.load_weights` would want for this model.
#[pyfunction]
pub fn stored_tensors(py: Python<'_>, name: String, revision: Option<String>) -> Result<Listing> {
    let read = move || list(&Checkpoint::open_with(&name, &OpenOptions { revision, on_download: None })?);
    Ok(py.detach(|| Signals::new().wait_for(read))??)
}

pub fn list(checkpoint: &Checkpoint) -> samebits::Result<Listing> {
    let row = |StoredTensor { name, shape, dtype }| match dtype {
        Dtype::Bf16 => (name, shape, "bfloat16"),
        Dtype::F16 => (name, shape, "float16"),
        _ => (name, shape, "float32"),
    };
    Ok(checkpoint.stored_tensors()?.into_iter().map(row).collect())
}

/// Lends `work` the arrays of a dict, by their names.
pub fn with_tensors(arrays: &Bound<'_, PyDict>, work: impl FnOnce(&[HostTensor]) -> Result<()>) -> Result<()> {
    let misfit =
        |name: &str, problem: &str| PyValueError::new_err(format!("load_weights: the weight {name:?} {problem}"));
    let mut borrowed = Vec::new();
    // Borrowing runs Python code, during which the dict itself might change.
    for (name, array) in arrays.copy()? {
        let name: String = name.extract()?;
        let array = Borrowed::new(&array).map_err(|error| misfit(&name, &format!("can't be read: {error}")))?;
        if array.target != Target::Cpu {
            return Err(misfit(&name, "must be on the CPU").into());
        }
        borrowed.push((name, array.array.shape(), array));
    }
    let mut tensors = Vec::new();
    for (name, shape, Borrowed { array, .. }) in &borrowed {
        // SAFETY: the array is in host memory, which its borrow keeps alive.
        let elements = unsafe { array.elements() }.ok_or_else(|| misfit(name, "must be contiguous floats"))?;
        tensors.push(HostTensor { name, shape, elements });
    }
    work(&tensors)
}
