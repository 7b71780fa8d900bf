//! The extension module of the `samebits` Python package. `samebits/_native.pyi` describes it.

mod dlpack;
mod interrupt;
mod kernels;
mod model;
mod openmp;
mod settings;
mod trainer;
mod weights;

use std::ffi::OsString;

use pyo3::exceptions::{PyMemoryError, PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use samebits::Error;

/// A Python exception, which `?` also makes from the library's errors.
pub struct Raised(PyErr);

type Result<T> = std::result::Result<T, Raised>;

impl From<Error> for Raised {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        Self(match error {
            Error::Shape { .. } | Error::Parameter { .. } | Error::Request(_) | Error::Logits => {
                PyValueError::new_err(message)
            }
            Error::Model(_) => PyOSError::new_err(message),
            Error::OutOfMemory { .. } => PyMemoryError::new_err(message),
            _ => PyRuntimeError::new_err(message),
        })
    }
}

impl From<PyErr> for Raised {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Raised> for PyErr {
    fn from(Raised(error): Raised) -> Self {
        error
    }
}

/// Runs the `samebits` command, which ends the process.
#[pyfunction]
fn run_command(arguments: Vec<OsString>) {
    samebits::cli::main(arguments)
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("DEFAULT_MODEL", samebits::checkpoint::DEFAULT_MODEL)?;
    module.add("PARAMETERS", samebits::receipt::PARAMETERS.iter().map(|one| one.name).collect::<Vec<_>>())?;
    module.add_function(wrap_pyfunction!(run_command, module)?)?;
    module.add_function(wrap_pyfunction!(settings::check_params, module)?)?;
    module.add_function(wrap_pyfunction!(settings::random_seed, module)?)?;
    module.add_function(wrap_pyfunction!(weights::stored_tensors, module)?)?;
    module.add_class::<kernels::Kernels>()?;
    module.add_class::<trainer::Trainer>()?;
    module.add_class::<model::Engine>()
}
