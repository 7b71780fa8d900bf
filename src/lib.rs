//! Deterministic LLM inference: a request gets the same logits, bit for bit, at any batch size, on any CPU or GPU.

// A module imports only from the groups above its own.

mod error;
pub mod numerics;

pub mod ops;

pub mod reference;

#[allow(unsafe_code)]
mod cpu;
#[cfg(feature = "cuda")]
#[allow(unsafe_code)]
mod cuda;

pub mod device;

#[cfg(feature = "engine")]
pub mod checkpoint;
#[cfg(feature = "engine")]
pub mod text;

#[cfg(feature = "engine")]
pub mod model;

#[cfg(feature = "engine")]
pub mod engine;

#[cfg(feature = "engine")]
pub mod receipt;

#[cfg(feature = "html")]
mod html;
#[cfg(feature = "openai")]
pub mod openai;

#[cfg(feature = "engine")]
pub mod audit;
#[cfg(feature = "engine")]
pub mod bench;

pub use device::{Device, DeviceOptions, Isa, Target};
pub use error::{Error, Result};
pub use half::{bf16, f16};
pub use numerics::{Numerics, Operand};
