//! The matmul of the `int8` profile.
//!
//! As for floats, a lane is one output, and a *strip* is 16 outputs. A *step* is four neighbouring inputs, a byte each,
//! which is what VNNI and NEON multiply at once. Weights stay at their own width in memory. For many rows, each
//! block of a strip is expanded to bytes in the first-level cache, and every tile of rows runs over it there. A *panel* is
//! two strips.
//!
//! Helpers are inlined only in an `optimised` build; `build.rs` says why.

#[cfg(target_arch = "aarch64")]
pub(super) mod arm;
mod ceiling;
mod expand;
mod input;
mod matmul;
mod mxfp4;
mod pack;
#[cfg(target_arch = "x86_64")]
mod panel;
mod plan;
mod quantise;
mod tile;
#[cfg(target_arch = "x86_64")]
pub(super) mod x86;

pub(super) use input::Records;
pub(super) use matmul::Product;
pub(super) use pack::Packed;
pub(super) use quantise::{rotate, unrotate};
#[cfg(all(test, target_arch = "x86_64"))]
pub(super) use x86::VNNI_STAND_IN;

use self::tile::{Family, Heights, Key};
use super::isa::{Isa, Vectors};
use crate::ops::{Coding, Levels};

/// Inputs in a step.
const STEP: usize = 4;

/// The integer kernels of one instruction set.
#[derive(Clone, Copy)]
pub(super) struct Kernels {
    /// For any weights that the others don't take.
    bytes: Family,
    /// Whether those take weights of 8 bits as signed bytes, and not with 128 added.
    signed: bool,
    /// AVX2 alone: for weights so small that a run of products adds up in 16 bits.
    small: Option<Family>,
    /// AVX2 alone: for many rows, and weights of 8 bits that are widened to 16.
    wide: Option<Family>,
    /// AVX-512 alone: for both strips of a panel at once.
    panels: &'static [(Key, Heights)],
}

impl Kernels {
    pub fn new(vectors: Vectors, isa: Isa) -> Self {
        match vectors {
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx2(_) if isa == Isa::AvxVnni => x86::AVX_VNNI,
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx2(_) => x86::AVX2,
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx512(_) => x86::AVX512,
            #[cfg(target_arch = "aarch64")]
            Vectors::Neon(_) if isa == Isa::NeonDot => arm::NEON_DOT,
            #[cfg(target_arch = "aarch64")]
            Vectors::Neon(_) => arm::NEON,
        }
    }

    /// What is added to each weight's integer to make its byte in an expanded block.
    fn zero(&self, coding: Coding) -> u8 {
        match (largest(coding), coding.levels) {
            (64.., _) if self.signed => 0,
            (64.., _) => 128,
            (_, Levels::Minus(zero)) => zero,
            (largest, Levels::Table(_)) => largest,
        }
    }
}

/// The largest magnitude of a weight's integer.
fn largest(coding: Coding) -> u8 {
    match coding.levels {
        Levels::Minus(zero) => zero.max((u8::MAX >> (8 - coding.bits)) - zero),
        Levels::Table(table) => table.iter().map(|level| level.unsigned_abs()).fold(0, u8::max),
    }
}
