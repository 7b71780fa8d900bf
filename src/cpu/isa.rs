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
    /// AVX2 with VNNI's integer dot products, as Alder Lake and later have them.
    AvxVnni,
    /// AVX-512 with VNNI, as Ice Lake, Zen 4 and later have it.
    Avx512,
    /// AVX-512 with bf16 dot products.
    Avx512Bf16,
    /// 64-bit Arm.
    Neon,
    /// 64-bit Arm with integer dot products.
    NeonDot,
}

impl Isa {
    /// Every instruction set, each architecture's oldest first.
    pub const ALL: [Self; 7] =
        [Self::Scalar, Self::Avx2, Self::AvxVnni, Self::Avx512, Self::Avx512Bf16, Self::Neon, Self::NeonDot];

    /// The name that `--isa` takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Scalar => "scalar",
            Self::Avx2 => "avx2",
            Self::AvxVnni => "avx-vnni",
            Self::Avx512 => "avx512",
            Self::Avx512Bf16 => "avx512-bf16",
            Self::Neon => "neon",
            Self::NeonDot => "neon-dot",
        }
    }

    /// The instruction sets that this CPU can run, slowest first.
    pub fn available() -> Vec<Self> {
        #[cfg_attr(not(target_arch = "x86_64"), allow(unused_mut))]
        let mut all = Self::ALL;
        #[cfg(target_arch = "x86_64")]
        if super::bf16_dot::is_slow() {
            all.sort_by_key(|&isa| isa == Self::Avx512);
        }
        all.into_iter().filter(|&isa| isa == Self::Scalar || Vectors::new(isa).is_some()).collect()
    }
}

/// Proof that this CPU has a vector instruction set.
#[derive(Clone, Copy, Debug)]
pub(super) enum Vectors {
    #[cfg(target_arch = "x86_64")]
    Avx2(fearless_simd::x86::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(fearless_simd::x86::Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(fearless_simd::aarch64::Neon),
}

impl Vectors {
    pub fn new(isa: Isa) -> Option<Self> {
        let level = fearless_simd::Level::new();
        match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => level.as_avx2().map(Self::Avx2),
            #[cfg(target_arch = "x86_64")]
            Isa::AvxVnni => level.as_avx2().filter(|_| is_x86_feature_detected!("avxvnni")).map(Self::Avx2),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => level.as_avx512().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Bf16 => level.as_avx512().filter(|&simd| super::bf16_dot::is_available(simd)).map(Self::Avx512),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => level.as_neon().map(Self::Neon),
            #[cfg(target_arch = "aarch64")]
            Isa::NeonDot => {
                level.as_neon().filter(|_| std::arch::is_aarch64_feature_detected!("dotprod")).map(Self::Neon)
            }
            _ => None,
        }
    }
}

/// Compiles `body` once for each instruction set, and runs the copy for `vectors` with its token in `simd`.
///
/// Whatever `body` calls with that token must be `#[inline(always)]`, or it is compiled without the instructions.
macro_rules! vectorize {
    ($vectors:expr, $simd:ident => $body:expr) => {
        match $vectors {
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::isa::Vectors::Avx2($simd) => fearless_simd::Simd::vectorize(
                $simd,
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::isa::Vectors::Avx512($simd) => fearless_simd::Simd::vectorize(
                $simd,
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "aarch64")]
            $crate::cpu::isa::Vectors::Neon($simd) => fearless_simd::Simd::vectorize(
                $simd,
                #[inline(always)]
                || $body,
            ),
        }
    };
}
pub(super) use vectorize;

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
