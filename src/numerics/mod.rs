//! The arithmetic that defines the bits: profiles, operand rounding, elementary functions, noise and digests.
//!
//! `docs/numerics.md` states all of it in words. A change here that alters a result needs a new profile version.

pub mod digest;
pub mod integer;
pub mod math;
pub mod noise;
mod operand;
mod profile;
pub mod tables;
pub mod tensor_core;

pub use operand::{CANONICAL_NAN, OPERAND_FLOOR, Operand, canonical};
pub use profile::{Accumulation, Numerics, Order};

/// Products in one chain of a `portable` dot product, and the most inputs that share a scale in `int8`.
pub const SEGMENT: usize = 256;
/// Partial sums in one chunk of a reduction.
pub const LANES: usize = 256;
/// Elements in one chunk of a reduction.
pub const CHUNK: usize = 2048;
/// Keys that share one running maximum in attention.
pub const TILE: usize = 64;
/// Keys whose tiles form one chain in attention.
pub const SPAN: usize = 512;
