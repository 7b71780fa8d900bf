//! Deterministic LLM inference: a request gets the same logits, bit for bit, at any batch size, on a CPU or a GPU.
//!
//! Servers batch requests, and their kernels change their order of summation with the batch. Here that order
//! depends only on a row's own lengths and position. [`reference`](mod@reference) defines it, and every SIMD and CUDA
//! kernel gives the same bits.
//!
//! - [`Device`] and [`device::slices`] are the kernels on their own.
//! - `engine` runs a `checkpoint` with continuous batching, and `receipt` records and verifies its results.
//! - `audit` tests an engine or any OpenAI-compatible server for determinism, and `openai` serves one.
//! - `check` compares answers with a snapshot of earlier ones.
//!
//! ```
//! use samebits::device::slices;
//! use samebits::ops::{Reduction, Shape};
//!
//! let mut device = samebits::Device::cpu()?;
//! let x: Vec<f32> = (1..=64_000).map(|i| 1.0 / i as f32).collect();
//! let together = slices::reduce(&mut device, &x, Shape::new(64, 1000), Reduction::Sum)?;
//! let alone = slices::reduce(&mut device, &x[..1000], Shape::new(1, 1000), Reduction::Sum)?;
//! assert_eq!(together[0].to_bits(), alone[0].to_bits());
//! # Ok::<(), samebits::Error>(())
//! ```

// A module imports only from the groups above its own.

mod error;
pub mod numerics;
#[cfg(feature = "engine")]
mod replace;
#[cfg(any(feature = "hub", feature = "openai"))]
mod tls;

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

#[cfg(feature = "engine")]
pub mod request;

#[cfg(feature = "engine")]
pub mod batch;

#[cfg(feature = "html")]
pub mod html;
#[cfg(feature = "openai")]
pub mod openai;

#[cfg(feature = "engine")]
pub mod audit;
#[cfg(feature = "engine")]
pub mod bench;

#[cfg(feature = "html")]
pub mod check;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
// The command names the library as any other program would.
#[cfg(feature = "cli")]
extern crate self as samebits;

pub use device::{Device, DeviceOptions, Isa, Target, Targets};
pub use error::{Error, Result};
pub use half::{bf16, f16};
pub use numerics::{Numerics, Operand};
