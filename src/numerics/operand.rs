//! Rounding the inputs of a dot product.

use half::bf16;

/// The only NaN that a kernel returns, since payloads differ by hardware.
pub const CANONICAL_NAN: f32 = f32::from_bits(0x7fc0_0000);

/// 2^-56. Smaller bf16 operands are zero, which makes every product and partial sum a multiple of 2^-126. No
/// subnormal can then arise in a dot, so hardware that flushes them agrees with hardware that doesn't.
pub const OPERAND_FLOOR: f32 = f32::from_bits((127 - 56) << 23);

/// Replaces any NaN with [`CANONICAL_NAN`].
#[inline]
pub fn canonical(x: f32) -> f32 {
    if x.is_nan() { CANONICAL_NAN } else { x }
}

/// The precision of both inputs of a dot product. Sums of floats are always f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operand {
    /// Rounded to the nearest bf16, ties to even, and then +0 if smaller than [`OPERAND_FLOOR`].
    Bf16,
    /// Unrounded.
    F32,
    /// Integers from -127 to 127, of which a group shares a scale; see [`integer`](super::integer).
    Int8,
}

impl Operand {
    /// The value that `x` has as an operand. Integers are made a group at a time, so for them this rounds nothing.
    #[inline]
    pub fn round(self, x: f32) -> f32 {
        let rounded = match self {
            Self::F32 | Self::Int8 => x,
            Self::Bf16 => match bf16::from_f32(x).to_f32() {
                small if small.abs() < OPERAND_FLOOR => 0.0,
                value => value,
            },
        };
        canonical(rounded)
    }

    /// Bytes in one stored operand.
    pub fn size(self) -> usize {
        match self {
            Self::Bf16 => 2,
            Self::F32 => 4,
            Self::Int8 => 1,
        }
    }

    /// `bf16`, `f32` or `int8`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::F32 => "f32",
            Self::Int8 => "int8",
        }
    }
}
