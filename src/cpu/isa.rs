//! Instruction sets, and which of them this CPU has.

use std::{fmt, str::FromStr};

use crate::{Error, Result};

/// An instruction set for the CPU kernels. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Isa {
    /// The reference itself, on one thread. Very slow.
    Scalar,
    /// AVX2 with FMA.
    Avx2,
    /// AVX-512, as Ice Lake, Zen 4 and later have it.
    Avx512,
    /// AVX-512 with bf16 dot products.
    Avx512Bf16,
    /// 64-bit Arm.
    Neon,
}

impl Isa {
    /// Every instruction set, each architecture's slowest first.
    pub const ALL: [Self; 5] = [Self::Scalar, Self::Avx2, Self::Avx512, Self::Avx512Bf16, Self::Neon];

    /// The name that `--isa` takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Scalar => "scalar",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
            Self::Avx512Bf16 => "avx512-bf16",
            Self::Neon => "neon",
        }
    }

    /// The instruction sets that this CPU can run, slowest first.
    pub fn available() -> Vec<Self> {
        vec![Self::Scalar]
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Isa {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|isa| isa.name() == name).ok_or_else(|| Error::Parameter {
            name: "isa",
            problem: format!("must be one of {}, not {name:?}", Self::ALL.map(Self::name).join(", ")),
        })
    }
}
