//! The arithmetic that defines the bits: profiles, operand rounding, elementary functions, noise and digests.
//!
//! `docs/numerics.md` states all of it in words. A change here that alters a result needs a new profile version.

pub mod digest;
pub mod math;
pub mod noise;
mod operand;
pub mod tables;
pub mod tensor_core;

use std::{fmt, str::FromStr};

pub use operand::{CANONICAL_NAN, OPERAND_FLOOR, Operand, canonical};

use crate::{Error, Result};

/// Products in one chain of a `portable` dot product.
pub const SEGMENT: usize = 256;
/// Partial sums in one chunk of a reduction.
pub const LANES: usize = 256;
/// Elements in one chunk of a reduction.
pub const CHUNK: usize = 2048;
/// Keys that share one running maximum in attention.
pub const TILE: usize = 64;
/// Keys whose tiles form one chain in attention.
pub const SPAN: usize = 512;

/// A definition of the dot product. Everything else is common to all profiles.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Numerics {
    /// Chains of fused multiply-adds over segments of 256. Fast on every CPU and on CUDA cores.
    #[default]
    Portable,
    /// The arithmetic of an H100's tensor cores, which a CPU replays in software. For bf16 operands only.
    Hopper,
}

impl Numerics {
    /// Every profile.
    pub const ALL: [Self; 2] = [Self::Portable, Self::Hopper];

    /// The name that `--numerics` takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Hopper => "hopper",
        }
    }

    /// The version of the profile's definition. Equal versions give equal bits.
    pub fn version(self) -> u32 {
        1
    }

    /// The profile's own order, which no batch changes.
    pub fn order(self) -> Order {
        let segment = match self {
            Self::Portable => SEGMENT,
            Self::Hopper => Order::UNCUT,
        };
        Order { segment, span: SPAN }
    }

    /// The order that an ordinary engine would choose for a batch of `rows`: the fewer rows there are, the finer it
    /// cuts each sum to keep the machine busy. This is the audit's control, and it is not batch-invariant.
    pub fn conventional_order(self, rows: usize) -> Order {
        match rows {
            0..=4 => Order { segment: 64, span: 128 },
            5..=16 => Order { segment: 128, span: 256 },
            _ => self.order(),
        }
    }
}

impl fmt::Display for Numerics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Numerics {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|profile| profile.name() == name).ok_or_else(|| Error::Parameter {
            name: "numerics",
            problem: format!("must be portable or hopper, not {name:?}"),
        })
    }
}

/// Where the long sums of matmul and attention are cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Order {
    /// Products in one chain of a matmul: 64, 128, 256, or `UNCUT` in the `hopper` profile.
    pub(crate) segment: usize,
    /// Keys in one chain of attention tiles: 128, 256 or 512.
    pub(crate) span: usize,
}

impl Order {
    /// A segment longer than any row.
    pub(crate) const UNCUT: usize = 1 << 30;

    /// This order's matmul with `other`'s attention.
    pub fn with_attention_of(self, other: Self) -> Self {
        Self { span: other.span, ..self }
    }
}
