//! How a tensor's numbers are stored in a file.

use std::fmt;

use safetensors::Dtype;

use crate::ops::{BlockType, Storage};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum NumberType {
    /// One number after another.
    Plain(Dtype),
    /// In one of GGUF's types of block.
    Blocks(BlockType),
}

impl NumberType {
    /// The bytes of this many numbers, if they are whole blocks.
    pub fn bytes(self, count: usize) -> Option<usize> {
        match self {
            Self::Plain(dtype) => count.checked_mul(dtype.bitsize().div_ceil(8)),
            Self::Blocks(kind) if count.is_multiple_of(kind.weights()) => {
                (count / kind.weights()).checked_mul(kind.bytes())
            }
            Self::Blocks(_) => None,
        }
    }

    /// Whether it is one of the types of float that are supported.
    pub fn is_float(self) -> bool {
        matches!(self, Self::Plain(Dtype::BF16 | Dtype::F16 | Dtype::F32))
    }

    /// The narrowest storage that holds a matrix of this type exactly.
    pub fn storage(self) -> Storage {
        match self {
            Self::Plain(Dtype::BF16) => Storage::Bf16,
            Self::Plain(_) => Storage::F32,
            Self::Blocks(kind) => Storage::Blocks(kind),
        }
    }
}

impl fmt::Display for NumberType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(dtype) => write!(f, "{dtype}"),
            Self::Blocks(kind) => f.write_str(kind.name()),
        }
    }
}
