//! Tensors and indices as the kernels see them.

use super::driver::{Address, Buffer, Growing};
use crate::numerics::Operand;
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
    /// The kernels' `Grouping`.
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
            Format::Plain | Format::Quantised(_) => (Operand::F32, 4),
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

    pub fn row_bytes(self) -> usize {
        self.stride * if self.is_bf16 == 1 { 2 } else { 4 }
    }

    pub fn bytes(self) -> usize {
        self.rows * self.row_bytes()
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
