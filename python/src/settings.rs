//! Reading a `SamplingParams`, with the parser that reads files and the server's requests.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use samebits::batch::MAX_SAMPLES;
use samebits::ops::Sampling;
use samebits::receipt::{Form, MAX_TOP_LOGPROBS, Settings};
use samebits::request::{Fields, Refusal, form_of};
use serde_json::Value;

use crate::Result;

/// The settings, and how many samples of each prompt.
pub fn settings(params: &Bound<'_, PyAny>) -> PyResult<(Settings, usize)> {
    let json: String = params.call_method0(intern!(params.py(), "_json"))?.extract()?;
    let read = || -> std::result::Result<_, Refusal> {
        let mut fields = Fields::parse(json.as_bytes())?;
        // Only a file may have `logprobs` in other forms.
        fields.count("logprobs", 0..=MAX_TOP_LOGPROBS)?;
        fields.logprob_options()?;
        Ok((fields.settings()?, fields.count("n", 1..=MAX_SAMPLES as usize)?.unwrap_or(1)))
    };
    read().map_err(|Refusal { parameter, message, .. }| {
        if parameter.is_some_and(|name| is_text_for_number(&json, &name)) {
            PyTypeError::new_err(message)
        } else {
            PyValueError::new_err(message)
        }
    })
}

/// NaN and infinity cross as text too, but are numbers to Python.
fn is_text_for_number(json: &str, name: &str) -> bool {
    let given: Value = serde_json::from_str(json).unwrap_or_default();
    matches!(form_of(name), Some(Form::Number | Form::Count))
        && given[name].as_str().is_some_and(|text| text.parse::<f64>().is_err())
}

/// Raises if a `SamplingParams` can't be read.
#[pyfunction]
pub fn check_params(params: &Bound<'_, PyAny>) -> PyResult<()> {
    settings(params).map(drop)
}

/// For the sampler alone. No checkpoint recommends anything, and no receipt could report a seed that was drawn.
pub fn sampling(params: &Bound<'_, PyAny>) -> PyResult<Sampling> {
    match settings(params)? {
        (settings, _) if settings.needs_seed() => {
            Err(PyValueError::new_err("seed must be set, unless temperature is 0"))
        }
        (settings, 1) => Ok(settings.with_neutral_values().sampling()),
        _ => Err(PyValueError::new_err("n must be 1: each row of logits gives one token")),
    }
}

/// A seed from the system's entropy.
#[pyfunction]
pub fn random_seed() -> Result<u64> {
    Ok(Settings::random_seed()?)
}
