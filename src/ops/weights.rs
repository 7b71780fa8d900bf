//! The right side of a matmul, before and after a back end has packed it.

use std::fmt;

use half::{bf16, f16, slice::HalfFloatSliceExt};

use super::{Format, Opaque, Shape, Tensor};
use crate::Result;
use crate::numerics::{Numerics, Operand};

/// How a device keeps the numbers of one matrix. A later variant holds all that an earlier one does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Storage {
    /// Brain floats, with the operand floor.
    Bf16,
    /// Single floats.
    F32,
}

impl Storage {
    /// The format that a matmul's input must have to meet a matrix that is stored so. It is an error if the profile
    /// can't multiply by one.
    pub fn input_format(self, numerics: Numerics) -> Result<Format> {
        numerics.require(self.operand())?;
        Ok(Format::Operand(self.operand()))
    }

    /// The operand that a dot kernel reads these weights as.
    #[inline]
    pub(crate) fn operand(self) -> Operand {
        match self {
            Self::Bf16 => Operand::Bf16,
            Self::F32 => Operand::F32,
        }
    }

    /// The memory for this many weights, without a back end's padding or compression; at most `usize::MAX`.
    pub fn bytes(self, weights: usize) -> usize {
        weights.saturating_mul(self.operand().size())
    }

    /// `bf16` or `f32`.
    pub fn name(self) -> &'static str {
        self.operand().name()
    }
}

impl From<Operand> for Storage {
    fn from(operand: Operand) -> Self {
        match operand {
            Operand::Bf16 => Self::Bf16,
            Operand::F32 => Self::F32,
        }
    }
}

impl fmt::Display for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Numbers of one of the types that checkpoints hold.
#[derive(Clone, Copy, Debug)]
pub enum Elements<'a> {
    /// Brain floats.
    Bf16(&'a [bf16]),
    /// IEEE half floats.
    F16(&'a [f16]),
    /// Single floats.
    F32(&'a [f32]),
}

impl Elements<'_> {
    #[inline]
    pub(crate) fn len(self) -> usize {
        match self {
            Self::Bf16(values) => values.len(),
            Self::F16(values) => values.len(),
            Self::F32(values) => values.len(),
        }
    }

    /// The narrowest storage that holds these numbers exactly.
    pub fn storage(self) -> Storage {
        match self {
            Self::Bf16(_) => Storage::Bf16,
            Self::F16(_) | Self::F32(_) => Storage::F32,
        }
    }

    /// Widens the elements from `start` on into `out`.
    pub(crate) fn widen(self, start: usize, out: &mut [f32]) {
        let range = start..start + out.len();
        match self {
            Self::Bf16(values) => values[range].convert_to_f32_slice(out),
            Self::F16(values) => values[range].convert_to_f32_slice(out),
            Self::F32(values) => out.copy_from_slice(&values[range]),
        }
    }
}

/// A weight matrix in host memory, with a row for each output, as `torch.nn.Linear` has it.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a> {
    /// The numbers, row by row.
    pub elements: Elements<'a>,
    /// Outputs by inputs.
    pub shape: Shape,
}

/// What [`Device::weights`](crate::Device::weights) packs: matrices of equal width, stacked.
#[derive(Clone, Copy, Debug)]
pub struct WeightsSource<'a> {
    /// The matrices, first rows first.
    pub parts: &'a [Matrix<'a>],
    /// How to keep the numbers. It may be wider than the parts, never narrower.
    pub storage: Storage,
    /// One number for each row of the stack, added after the dot.
    pub bias: Option<&'a [f32]>,
    /// The stack is this many matrices of equal height: one for each expert, or else 1.
    pub groups: usize,
    /// Each group is a gate matrix above an up matrix, for a [gated](super::Epilogue::is_gated) epilogue.
    pub gated: bool,
}

impl<'a> WeightsSource<'a> {
    /// One ungated group with no bias, in the narrowest storage that loses nothing.
    pub fn new(parts: &'a [Matrix<'a>]) -> Self {
        Self::stored_as(parts.iter().map(|part| part.elements.storage()).max().unwrap_or(Storage::Bf16), parts)
    }

    /// One ungated group with no bias.
    pub fn stored_as(storage: Storage, parts: &'a [Matrix<'a>]) -> Self {
        Self { parts, storage, bias: None, groups: 1, gated: false }
    }

    /// The shape of one group.
    pub(crate) fn group_shape(&self) -> Shape {
        let rows: usize = self.parts.iter().map(|part| part.shape.rows).sum();
        Shape::new(rows / self.groups, self.parts[0].shape.cols)
    }

    /// The elements that hold a row of the stack, and where in them it starts.
    pub(crate) fn locate(&self, mut row: usize) -> (Elements<'a>, usize) {
        for part in self.parts {
            if row < part.shape.rows {
                return (part.elements, row * part.shape.cols);
            }
            row -= part.shape.rows;
        }
        unreachable!("the row is in the stack")
    }
}

/// Weights in host memory that [`Device::matmul_unpacked`](crate::Device::matmul_unpacked) reads as they lie.
#[derive(Clone, Copy, Debug)]
pub struct Unpacked<'a> {
    /// The numbers. Their type decides the format of the input.
    pub elements: Elements<'a>,
    /// Outputs by inputs, however they are stored.
    pub shape: Shape,
    /// Whether a stored row holds one input's weights, as the right side of `a @ b` does, and not one output's.
    pub transposed: bool,
    /// Elements from one stored row to the next.
    pub stride: usize,
    /// One number for each output, added after the dot.
    pub bias: Option<&'a [f32]>,
}

/// Weights packed for one device.
pub struct Weights {
    /// Outputs by inputs, of one group. For gated weights the rows count both gate and up.
    pub(crate) shape: Shape,
    pub(crate) storage: Storage,
    pub(crate) input_format: Format,
    pub(crate) groups: usize,
    pub(crate) gated: bool,
    pub(crate) has_bias: bool,
    pub(crate) data: Opaque,
    pub(crate) device: u64,
}

impl Weights {
    /// One ungated group, which a back end has packed for its one product with `x`.
    pub(crate) fn for_one_call(x: &Tensor, shape: Shape, storage: Storage, has_bias: bool, data: Opaque) -> Self {
        Self { shape, storage, input_format: x.format, groups: 1, gated: false, has_bias, data, device: x.device }
    }

    /// Outputs by inputs, of one group.
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// How the numbers are kept.
    pub fn storage(&self) -> Storage {
        self.storage
    }

    /// The format of the input that they multiply: [`Storage::input_format`] in their device's profile.
    pub fn input_format(&self) -> Format {
        self.input_format
    }

    /// Columns in the result of a matmul.
    pub fn outputs(&self) -> usize {
        if self.gated { self.shape.rows / 2 } else { self.shape.rows }
    }
}
