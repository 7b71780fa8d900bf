//! The right side of a matmul, before and after a back end has packed it.

use half::{bf16, f16, slice::HalfFloatSliceExt};

use super::{Opaque, Shape};
use crate::numerics::Operand;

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
    pub(crate) fn len(self) -> usize {
        match self {
            Self::Bf16(values) => values.len(),
            Self::F16(values) => values.len(),
            Self::F32(values) => values.len(),
        }
    }

    /// The narrowest operand that holds these numbers exactly.
    pub fn operand(self) -> Operand {
        match self {
            Self::Bf16(_) => Operand::Bf16,
            Self::F16(_) | Self::F32(_) => Operand::F32,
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
    /// The precision to compute in. It may be wider than the parts, never narrower.
    pub operand: Operand,
    /// One number for each row of the stack, added after the dot.
    pub bias: Option<&'a [f32]>,
    /// The stack is this many matrices of equal height: one for each expert, or else 1.
    pub groups: usize,
    /// Each group is a gate matrix above an up matrix, for [`Epilogue::SwiGlu`](super::Epilogue::SwiGlu).
    pub gated: bool,
}

impl<'a> WeightsSource<'a> {
    /// One ungated group with no bias, at the narrowest precision that loses nothing.
    pub fn new(parts: &'a [Matrix<'a>]) -> Self {
        let all_bf16 = parts.iter().all(|part| part.elements.operand() == Operand::Bf16);
        let operand = if all_bf16 { Operand::Bf16 } else { Operand::F32 };
        Self { parts, operand, bias: None, groups: 1, gated: false }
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
    /// The numbers. Their type decides the operand.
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

impl Unpacked<'_> {
    /// Calls `pack` on a dense copy.
    pub(crate) fn copied<T>(&self, pack: impl FnOnce(&WeightsSource) -> T) -> T {
        let Self { elements, shape, transposed, stride, bias } = *self;
        let place = |i: usize| {
            if transposed { i % shape.cols * stride + i / shape.cols } else { i / shape.cols * stride + i % shape.cols }
        };
        let places = (0..shape.elements()).map(place);
        let (bf16s, f16s, f32s): (Vec<_>, Vec<_>, Vec<_>);
        let elements = match elements {
            Elements::Bf16(values) => {
                bf16s = places.map(|place| values[place]).collect();
                Elements::Bf16(&bf16s)
            }
            Elements::F16(values) => {
                f16s = places.map(|place| values[place]).collect();
                Elements::F16(&f16s)
            }
            Elements::F32(values) => {
                f32s = places.map(|place| values[place]).collect();
                Elements::F32(&f32s)
            }
        };
        pack(&WeightsSource { bias, ..WeightsSource::new(&[Matrix { elements, shape }]) })
    }
}

/// Weights packed for one device.
pub struct Weights {
    /// Outputs by inputs, of one group. For gated weights the rows count both gate and up.
    pub(crate) shape: Shape,
    pub(crate) operand: Operand,
    pub(crate) groups: usize,
    pub(crate) gated: bool,
    pub(crate) data: Opaque,
    pub(crate) device: u64,
}

impl Weights {
    /// Outputs by inputs, of one group.
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// The precision of both sides of a matmul with these weights.
    pub fn operand(&self) -> Operand {
        self.operand
    }

    /// Columns in the result of a matmul.
    pub fn outputs(&self) -> usize {
        if self.gated { self.shape.rows / 2 } else { self.shape.rows }
    }
}
