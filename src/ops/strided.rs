//! An array as the back ends take it: a matrix whose rows and columns each run over some of its axes.
//!
//! The gaps between an array's elements may belong to another thread. So a slice may cover only a run of neighbours,
//! and everything else goes by address.
#![allow(unsafe_code)]

use std::ops::Range;
use std::slice;

use super::array::{Array, Axis, Dtype};
use super::{Elements, Matrix, Shape, Unpacked};
use crate::{Error, Result};

/// The most axes that the rows, or the columns, of a [`Strided`] can have once neighbours are merged.
const MAX_AXES: usize = 8;

impl Array<'_> {
    /// The matrix whose rows run over the axes `rows` and whose columns run over `cols`, the last axis fastest.
    pub(crate) fn matrix(&self, rows: &[Axis], cols: &[Axis]) -> Result<Strided> {
        let (rows, cols) = (Axes::merged(rows)?, Axes::merged(cols)?);
        Ok(Strided { address: self.address, dtype: self.dtype, first_row: 0, height: rows.size(), rows, cols })
    }

    /// The matrix whose columns are the last `count` axes.
    pub(crate) fn rows_of(&self, count: usize) -> Result<Strided> {
        let (rows, cols) = self.axes.split_at(self.axes.len() - count);
        self.matrix(rows, cols)
    }
}

impl Dtype {
    /// The `len` floats from `address` on.
    ///
    /// # Safety
    /// For `'a` they must be in host memory, aligned, and written by no one.
    #[inline(always)]
    pub(crate) unsafe fn slice<'a>(self, address: usize, len: usize) -> Elements<'a> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Bf16 => Elements::Bf16(slice::from_raw_parts(address as *const _, len)),
                Self::F16 => Elements::F16(slice::from_raw_parts(address as *const _, len)),
                Self::F32 => Elements::F32(slice::from_raw_parts(address as *const _, len)),
                Self::Bool => unreachable!("weights are floats"),
            }
        }
    }
}

impl Elements<'_> {
    /// Where they start, and their type.
    pub(crate) fn raw_parts(self) -> (usize, Dtype) {
        match self {
            Self::Bf16(values) => (values.as_ptr() as usize, Dtype::Bf16),
            Self::F16(values) => (values.as_ptr() as usize, Dtype::F16),
            Self::F32(values) => (values.as_ptr() as usize, Dtype::F32),
            Self::Blocks(..) | Self::Mxfp4 { .. } => unreachable!("only floats are read in place"),
        }
    }
}

impl Unpacked<'_> {
    /// These weights in host memory, with a row for each output. The result must not outlive them.
    pub(crate) fn strided(&self) -> Result<Strided> {
        let Self { elements, shape, transposed, stride, .. } = *self;
        if let Some(kind) = elements.block_type() {
            return Err(Error::Shape { op: "matmul", problem: format!("{kind} weights must be packed first") });
        }
        let (lines, length) = if transposed { (shape.cols, shape.rows) } else { (shape.rows, shape.cols) };
        if shape.elements() > 0 && (lines - 1).saturating_mul(stride).saturating_add(length) > elements.len() {
            let problem = format!("{} values don't hold the weights {shape} at a stride of {stride}", elements.len());
            return Err(Error::Shape { op: "matmul", problem });
        }
        let (address, dtype) = elements.raw_parts();
        let axes = vec![Axis { size: lines, stride: stride as isize }, Axis { size: length, stride: 1 }];
        // SAFETY: the axes stay inside the slice.
        let stored = unsafe { Array::from_raw(address, dtype, axes) };
        if transposed { stored.transposed() } else { stored }.rows_of(1)
    }
}

/// Axes that are counted through as one, the fastest first. There is at least one.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Axes {
    count: usize,
    axes: [Axis; MAX_AXES],
}

impl Axes {
    pub fn merged(slowest_first: &[Axis]) -> Result<Self> {
        let mut merged = Self { count: 1, axes: [Axis { size: 1, stride: 1 }; MAX_AXES] };
        let refuse = |problem: String| Error::Shape { op: "array", problem };
        let elements = slowest_first.iter().try_fold(1usize, |elements, axis| elements.checked_mul(axis.size));
        if elements.ok_or_else(|| refuse("it has too many elements".into()))? == 0 {
            merged.axes[0].size = 0;
            return Ok(merged);
        }
        for &axis in slowest_first.iter().rev().filter(|axis| axis.size > 1) {
            let last = &mut merged.axes[merged.count - 1];
            if last.size == 1 {
                *last = axis;
            } else if last.stride.checked_mul(last.size as isize) == Some(axis.stride) {
                last.size *= axis.size;
            } else {
                let problem = || refuse(format!("more than {MAX_AXES} of its axes are strided; make it contiguous"));
                *merged.axes.get_mut(merged.count).ok_or_else(problem)? = axis;
                merged.count += 1;
            }
        }
        Ok(merged)
    }

    pub fn size(&self) -> usize {
        self.axes[..self.count].iter().map(|axis| axis.size).product()
    }

    pub fn fastest(&self) -> Axis {
        self.axes[0]
    }

    /// The one stride, if the indices are evenly spaced.
    pub fn stride(&self) -> Option<isize> {
        (self.count == 1).then_some(self.axes[0].stride)
    }

    /// The elements from index 0 to `index`.
    #[inline(always)]
    pub fn offset(&self, mut index: usize) -> isize {
        let mut offset = 0;
        for axis in &self.axes[..self.count - 1] {
            offset += (index % axis.size) as isize * axis.stride;
            index /= axis.size;
        }
        offset + index as isize * self.axes[self.count - 1].stride
    }
}

/// An [`Array`] seen as a matrix, whose promise it carries. `kernels/strided.cuh` mirrors it.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Strided {
    pub address: usize,
    pub dtype: Dtype,
    /// It has `height` of the indices of `rows`, from this one on.
    first_row: usize,
    height: usize,
    pub rows: Axes,
    pub cols: Axes,
}

impl Strided {
    pub fn shape(&self) -> Shape {
        Shape::new(self.height, self.cols.size())
    }

    /// The same layout, `elements` further on.
    pub fn shifted(&self, elements: isize) -> Self {
        Self { address: self.address.wrapping_add_signed(elements * self.dtype.size() as isize), ..*self }
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        Self { first_row: self.first_row + rows.start, height: rows.len(), ..*self }
    }

    /// Its rows, `height` at a time.
    pub fn slices(&self, height: usize) -> impl Iterator<Item = Self> {
        (0..self.height).step_by(height).map(move |first| self.slice(first..self.height.min(first + height)))
    }

    /// The address of a row's first element.
    #[inline(always)]
    pub fn row(&self, row: usize) -> usize {
        self.address.wrapping_add_signed(self.rows.offset(self.first_row + row) * self.dtype.size() as isize)
    }

    /// The address of an element.
    #[inline(always)]
    pub fn element(&self, row: usize, col: usize) -> usize {
        self.row(row).wrapping_add_signed(self.cols.offset(col) * self.dtype.size() as isize)
    }

    /// A copy of these floats with no gaps, row by row.
    ///
    /// # Safety
    /// They must be in host memory.
    pub unsafe fn to_dense(self) -> Result<DenseCopy> {
        let (shape, size) = (self.shape(), self.dtype.size());
        let bytes = shape.elements().saturating_mul(size);
        let mut words = bytemuck::try_zeroed_vec(bytes.div_ceil(4))
            .map_err(|()| Error::OutOfMemory { what: "a copy of the weights", bytes })?;
        for (index, element) in
            bytemuck::cast_slice_mut::<u32, u8>(&mut words)[..bytes].chunks_exact_mut(size).enumerate()
        {
            let address = self.element(index / shape.cols, index % shape.cols);
            // SAFETY: it is one of the array's elements, which the caller vouches for.
            element.copy_from_slice(unsafe { slice::from_raw_parts(address as *const u8, size) });
        }
        Ok(DenseCopy { words, dtype: self.dtype, shape })
    }

    /// Whether it lies as a plain tensor does in host memory.
    pub fn is_plain(&self) -> bool {
        let Shape { rows, cols } = self.shape();
        let dense = self.cols.stride() == Some(1) && (rows == 1 || self.rows.stride() == Some(cols as isize));
        self.dtype == Dtype::F32 && rows > 0 && cols > 0 && dense
    }
}

/// What [`Strided::to_dense`] makes.
pub(crate) struct DenseCopy {
    words: Vec<u32>,
    dtype: Dtype,
    shape: Shape,
}

impl DenseCopy {
    pub fn matrix(&self) -> Matrix<'_> {
        // SAFETY: the words hold that many elements, and are aligned for any of their types.
        let elements = unsafe { self.dtype.slice(self.words.as_ptr() as usize, self.shape.elements()) };
        Matrix { elements, shape: self.shape }
    }
}

/// The positions that one page of a cache starts with. The rest of it is zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct PageSource {
    /// The item of the batch.
    pub item: usize,
    pub first: usize,
    pub positions: usize,
}

/// Keys and values, with a row for each position of each head of each item.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct KeysAndValues {
    pub keys: Strided,
    pub values: Strided,
    /// The positions of one head.
    pub length: usize,
}
