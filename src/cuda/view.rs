//! Tensors and indices as the kernels see them.

use super::driver::{Address, Buffer, Growing};
use crate::numerics::integer::{BLOCK, Grouping};
use crate::numerics::{Operand, SEGMENT};
use crate::ops::{Data, Format, Indices, Shape, Tensor};

/// Both sides of a matmul are padded with zeros to a multiple of this many inputs.
pub const DEPTH_UNIT: usize = 64;

/// A row-major matrix whose rows start on 16 bytes. The default has no data.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct View {
    pub data: Address,
    pub rows: usize,
    pub cols: usize,
    pub stride: usize,
    is_bf16: u32,
    grouping: u32,
}

impl View {
    /// A view with no padding and, as yet, no data.
    pub fn dense(rows: usize, cols: usize, operand: Operand) -> Self {
        Self { rows, cols, stride: cols, is_bf16: u32::from(operand == Operand::Bf16), ..Self::default() }
    }

    /// The layout of a tensor, as yet with no data.
    pub fn layout(Shape { rows, cols }: Shape, format: Format) -> Self {
        let (operand, unit) = match format {
            Format::Plain => (Operand::F32, 4),
            Format::Quantised(grouping) => {
                let stride = cols.div_ceil(SEGMENT) * (SEGMENT / size_of::<f32>() + SEGMENT / BLOCK);
                return Self {
                    stride,
                    grouping: grouping_code(Some(grouping)),
                    ..Self::dense(rows, cols, Operand::F32)
                };
            }
            Format::Operand(operand) => (operand, DEPTH_UNIT),
        };
        Self { stride: cols.next_multiple_of(unit), ..Self::dense(rows, cols, operand) }
    }

    pub fn plain(rows: usize, cols: usize) -> Self {
        Self::layout(Shape::new(rows, cols), Format::Plain)
    }

    pub fn at(self, data: Address) -> Self {
        Self { data, ..self }
    }

    pub fn grouping(self) -> Option<Grouping> {
        Grouping::ALL.into_iter().find(|&grouping| grouping_code(Some(grouping)) == self.grouping)
    }

    /// Of all the rows.
    pub fn segments(self) -> usize {
        self.rows * self.cols.div_ceil(SEGMENT)
    }

    pub fn row_bytes(self) -> usize {
        self.stride * if self.is_bf16 == 1 { 2 } else { 4 }
    }

    pub fn bytes(self) -> usize {
        self.rows * self.row_bytes()
    }
}

/// The kernels' `Grouping`.
pub fn grouping_code(grouping: Option<Grouping>) -> u32 {
    match grouping {
        None => 0,
        Some(Grouping::Rotated) => 1,
        Some(Grouping::By256) => 2,
        Some(Grouping::By32) => 3,
    }
}

impl Tensor<'_> {
    pub(super) fn on_gpu(&self) -> View {
        let Data::Device(data) = &self.data else { unreachable!("a back end is given only its own tensors") };
        View::layout(self.shape, self.format).at(data.get::<Buffer>().address)
    }
}

/// The view of an optional tensor.
pub fn optional(tensor: Option<&Tensor>) -> View {
    tensor.map(Tensor::on_gpu).unwrap_or_default()
}

impl Indices {
    pub(super) fn on_gpu(&self) -> Address {
        self.data.as_ref().expect("the indices were loaded").get::<Growing>().address()
    }
}
