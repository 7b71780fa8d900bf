//! The profiles, and the order in which each cuts its sums.

use std::{fmt, str::FromStr};

use super::tensor_core::TensorCore;
use super::{Operand, SEGMENT, SPAN};
use crate::{Error, Result};

/// A definition of the dot product. Everything else is common to all profiles.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Numerics {
    /// Chains of fused multiply-adds over segments of 256. Fast on every CPU and on CUDA cores.
    #[default]
    Portable,
    /// The arithmetic of the tensor cores of an H100 and of later GPUs, which a CPU replays in software. For bf16
    /// operands only.
    Hopper,
    /// The same for the tensor cores of an A100, and of the RTX 30 and 40 series.
    Ampere,
    /// Exact sums of 8-bit integers, which every CPU and tensor core computes alike. Floats are rotated and quantised
    /// as they load, and a GGUF's blocks are used as they are.
    Int8,
}

/// How a chain of products is added up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accumulation {
    /// One fused multiply-add for each product.
    Fma,
    /// A block of products at a time, as this tensor core does it.
    TensorCore(TensorCore),
}

/// All that sets one profile apart from another.
struct Definition {
    name: &'static str,
    version: u32,
    operands: &'static [Operand],
    accumulation: Accumulation,
    segment: usize,
}

impl Definition {
    const fn of_tensor_core(name: &'static str, version: u32, core: TensorCore) -> Self {
        let accumulation = Accumulation::TensorCore(core);
        Self { name, version, operands: &[Operand::Bf16], accumulation, segment: Order::UNCUT }
    }
}

impl Numerics {
    /// Every profile.
    pub const ALL: [Self; 4] = [Self::Portable, Self::Hopper, Self::Ampere, Self::Int8];

    const fn definition(self) -> Definition {
        match self {
            Self::Portable => Definition {
                name: "portable",
                version: 1,
                operands: &[Operand::Bf16, Operand::F32],
                accumulation: Accumulation::Fma,
                segment: SEGMENT,
            },
            Self::Hopper => Definition::of_tensor_core("hopper", 1, TensorCore::HOPPER),
            Self::Ampere => Definition::of_tensor_core("ampere", 1, TensorCore::AMPERE),
            // Its few f32 matrices, such as routers, have the dot product of `portable`.
            Self::Int8 => {
                Definition { name: "int8", version: 1, operands: &[Operand::Int8], ..Self::Portable.definition() }
            }
        }
    }

    /// The name that `--numerics` takes.
    pub fn name(self) -> &'static str {
        self.definition().name
    }

    /// The version of the profile's definition. Equal versions give equal bits.
    pub fn version(self) -> u32 {
        self.definition().version
    }

    /// The operands that its dot product is defined on, the narrowest first. A KV cache holds one of them.
    pub fn operands(self) -> &'static [Operand] {
        self.definition().operands
    }

    /// Fails unless `operand` is one of [`operands`](Self::operands).
    pub(crate) fn require(self, operand: Operand) -> Result<()> {
        if self.operands().contains(&operand) {
            return Ok(());
        }
        let taken = self.operands().iter().map(|operand| operand.name()).collect::<Vec<_>>().join(" and ");
        let advice = match operand {
            Operand::Bf16 => "portable for bf16",
            Operand::F32 => "portable for f16 and f32",
            Operand::Int8 => "int8 for quantised weights",
        };
        let problem = format!("{self} takes only {taken}; use {advice}");
        Err(Error::Parameter { name: "numerics", problem })
    }

    /// How it adds up a chain of products of floats.
    pub fn accumulation(self) -> Accumulation {
        self.definition().accumulation
    }

    /// The profile's own order, which no batch changes.
    pub fn order(self) -> Order {
        Order { segment: self.definition().segment, span: SPAN }
    }

    /// The order of the audit's control, which deliberately varies with the batch: the fewer `rows` there are, the
    /// finer it cuts each sum.
    pub fn control_order(self, rows: usize) -> Order {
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
            problem: format!("must be one of {}, not {name:?}", Self::ALL.map(Self::name).join(", ")),
        })
    }
}

/// Where the long sums of matmul and attention are cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Order {
    /// Products in one chain of a matmul: 64, 128, 256, or `UNCUT` in a profile that has no segments.
    pub(crate) segment: usize,
    /// Keys in one chain of attention tiles: 128, 256 or 512.
    pub(crate) span: usize,
}

impl Order {
    /// A segment longer than any row.
    pub(crate) const UNCUT: usize = 1 << 30;

    /// Inputs in one chain of an integer matmul. Only the control cuts such a row.
    pub(crate) fn integer_segment(self) -> usize {
        if self.segment < SEGMENT { self.segment } else { Self::UNCUT }
    }
}
