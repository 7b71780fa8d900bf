//! The right side of a matmul, before and after a back end has packed it.

use std::fmt;

use half::{bf16, f16, slice::HalfFloatSliceExt};

use super::{BlockType, Decoded, Format, Opaque, Shape, Tensor};
use crate::Result;
use crate::numerics::integer::{BLOCK, Grouping};
use crate::numerics::{Numerics, Operand, SEGMENT};

/// How a device keeps the numbers of one matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Storage {
    /// Brain floats, with the operand floor.
    Bf16,
    /// Single floats.
    F32,
    /// Floats that are rotated and quantised to 8 bits as they are packed. For the `int8` profile.
    Int8,
    /// Blocks, each at its own width. A stack may mix their types, and this one decides the format of the input; see
    /// [`of_stack`](Self::of_stack). For the `int8` profile, except that MXFP4 alone runs in any.
    Blocks(BlockType),
}

impl Storage {
    /// The storage of a stack whose parts would have these on their own: the narrowest that holds them all.
    ///
    /// If there are blocks of 32 weights, the input needs a scale for each 32, so such a type is named. Floats beside
    /// blocks are quantised to 8 bits in blocks of 32.
    pub fn of_stack(parts: impl IntoIterator<Item = Self>) -> Self {
        let kind = |storage| if let Self::Blocks(kind) = storage { kind } else { BlockType::Q8_0 };
        let rank = |kind: &BlockType| (kind.weights() == BLOCK, kind.bytes(), *kind);
        let both = |a: Self, b: Self| match a.max(b) {
            // MXFP4 is named only when it is alone, because only then does it run in every profile.
            Self::Blocks(_) if a != b && std::cmp::max_by_key(kind(a), kind(b), rank) == BlockType::Mxfp4 => {
                Self::Blocks(BlockType::Q4_0)
            }
            Self::Blocks(_) => Self::Blocks(std::cmp::max_by_key(kind(a), kind(b), rank)),
            wider => wider,
        };
        parts.into_iter().reduce(both).unwrap_or(Self::Bf16)
    }

    /// Whether a stack that is stored so can have a part that would be stored as `part` on its own.
    pub(crate) fn holds(self, part: Self) -> bool {
        match (self, part) {
            // Only blocks of its own kind expand to bf16.
            (Self::Blocks(BlockType::Mxfp4), Self::Blocks(kind)) => kind == BlockType::Mxfp4,
            (Self::Blocks(own), Self::Blocks(kind)) => own.weights() <= kind.weights(),
            (Self::Blocks(own), _) => own.weights() == BLOCK && own != BlockType::Mxfp4,
            _ => part <= self,
        }
    }

    /// The format that a matmul's input must have to meet a matrix that is stored so. It is an error if the profile
    /// can't multiply by one.
    pub fn input_format(self, numerics: Numerics) -> Result<Format> {
        match self {
            Self::F32 if numerics == Numerics::Int8 => return Ok(Operand::F32.into()),
            Self::Blocks(BlockType::Mxfp4) if numerics != Numerics::Int8 => return Ok(Operand::Bf16.into()),
            _ => numerics.require(self.operand())?,
        }
        Ok(match self {
            Self::Blocks(kind) if kind.weights() == BLOCK => Format::Quantised(Grouping::By32),
            Self::Blocks(_) => Format::Quantised(Grouping::By256),
            Self::Bf16 | Self::F32 | Self::Int8 => self.operand().into(),
        })
    }

    /// The kind of number that it keeps.
    #[inline]
    pub(crate) fn operand(self) -> Operand {
        match self {
            Self::Bf16 => Operand::Bf16,
            Self::F32 => Operand::F32,
            Self::Int8 | Self::Blocks(_) => Operand::Int8,
        }
    }

    /// The memory for this many weights, without a back end's padding or compression; at most `usize::MAX`.
    pub fn bytes(self, weights: usize) -> usize {
        match self {
            Self::Bf16 | Self::F32 => weights.saturating_mul(self.operand().size()),
            Self::Int8 => weights.saturating_add(weights.div_ceil(SEGMENT) * size_of::<bf16>()),
            Self::Blocks(kind) => weights.div_ceil(kind.weights()).saturating_mul(kind.bytes()),
        }
    }

    /// `bf16`, `f32`, `int8`, or the name of a type of block.
    pub fn name(self) -> &'static str {
        if let Self::Blocks(kind) = self { kind.name() } else { self.operand().name() }
    }
}

impl From<Operand> for Storage {
    fn from(operand: Operand) -> Self {
        match operand {
            Operand::Bf16 => Self::Bf16,
            Operand::F32 => Self::F32,
            Operand::Int8 => Self::Int8,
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
    /// Blocks as a GGUF has them. A row must be whole blocks.
    Blocks(BlockType, &'a [u8]),
    /// MXFP4 as safetensors have it, in two tensors.
    Mxfp4 {
        /// Two weights in each byte, the earlier in the low half.
        codes: &'a [u8],
        /// One for each 32 weights.
        scales: &'a [u8],
    },
}

impl Elements<'_> {
    #[inline]
    pub(crate) fn len(self) -> usize {
        match self {
            Self::Bf16(values) => values.len(),
            Self::F16(values) => values.len(),
            Self::F32(values) => values.len(),
            Self::Blocks(kind, bytes) => bytes.len() / kind.bytes() * kind.weights(),
            Self::Mxfp4 { codes, .. } => 2 * codes.len(),
        }
    }

    /// Whether rows of `cols` weights are whole blocks, and no byte is left over.
    pub(crate) fn has_whole_blocks(self, cols: usize) -> bool {
        match self {
            Self::Bf16(_) | Self::F16(_) | Self::F32(_) => true,
            Self::Blocks(kind, bytes) => {
                cols.is_multiple_of(kind.weights()) && bytes.len().is_multiple_of(kind.bytes())
            }
            Self::Mxfp4 { scales, .. } => cols.is_multiple_of(BLOCK) && self.len() == BLOCK * scales.len(),
        }
    }

    #[inline]
    pub(crate) fn block_type(self) -> Option<BlockType> {
        if let Storage::Blocks(kind) = self.storage() { Some(kind) } else { None }
    }

    /// The narrowest storage that holds these numbers exactly.
    #[inline]
    pub fn storage(self) -> Storage {
        match self {
            Self::Bf16(_) => Storage::Bf16,
            Self::F16(_) | Self::F32(_) => Storage::F32,
            Self::Blocks(kind, _) => Storage::Blocks(kind),
            Self::Mxfp4 { .. } => Storage::Blocks(BlockType::Mxfp4),
        }
    }

    /// Widens the elements from `start` on into `out`. Of blocks, both `start` and `out` must count whole ones.
    ///
    /// # Panics
    /// If there are too few elements.
    pub fn widen(self, start: usize, out: &mut [f32]) {
        let range = start..start + out.len();
        match self {
            Self::Bf16(values) => values[range].convert_to_f32_slice(out),
            Self::F16(values) => values[range].convert_to_f32_slice(out),
            Self::F32(values) => out.copy_from_slice(&values[range]),
            Self::Blocks(..) | Self::Mxfp4 { .. } => {
                let (coding, mut decoded) = (self.block_type().expect("they are blocks").coding(), Decoded::default());
                for (start, out) in range.step_by(SEGMENT).zip(out.chunks_mut(SEGMENT)) {
                    self.decode(start, out.len(), &mut decoded);
                    decoded.values(coding, out);
                }
            }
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
    /// How to keep the numbers. It may be wider than the parts. Floats are never narrowed, except to integers.
    pub storage: Storage,
    /// One number for each row of the stack, added after the dot.
    pub bias: Option<&'a [f32]>,
    /// The stack is this many matrices of equal height: one for each expert, or else 1.
    pub groups: usize,
    /// Each group is a gate matrix above an up matrix, for a [gated](super::Epilogue::is_gated) epilogue.
    pub gated: bool,
    /// For each row of the stack, which row of the parts it is, if they aren't in order. The bias is in the stack's order.
    pub row_order: Option<&'a [u32]>,
}

impl<'a> WeightsSource<'a> {
    /// One ungated group with no bias, in the narrowest storage that loses nothing.
    pub fn new(parts: &'a [Matrix<'a>]) -> Self {
        Self::stored_as(Storage::of_stack(parts.iter().map(|part| part.elements.storage())), parts)
    }

    /// One ungated group with no bias.
    pub fn stored_as(storage: Storage, parts: &'a [Matrix<'a>]) -> Self {
        Self { parts, storage, bias: None, groups: 1, gated: false, row_order: None }
    }

    /// The shape of one group.
    pub(crate) fn group_shape(&self) -> Shape {
        let rows: usize = self.parts.iter().map(|part| part.shape.rows).sum();
        Shape::new(rows / self.groups, self.parts[0].shape.cols)
    }

    /// The elements that hold a row of the stack, and where in them it starts.
    pub(crate) fn locate(&self, row: usize) -> (Elements<'a>, usize) {
        let mut row = self.row_order.map_or(row, |order| order[row] as usize);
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
    /// The numbers, which must be floats. Their type decides the format of the input.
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
