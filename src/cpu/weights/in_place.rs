//! Weights that a matmul reads where they lie, and arranges a block at a time.

use std::ops::Range;

use super::{BLOCK_WORDS, Block, Geometry, PANEL, arrange};
use crate::cpu::simd::*;
use crate::ops::array::Dtype;
use crate::ops::strided::Strided;
use crate::ops::{Elements, Matrix, Shape};

/// A matrix whose rows, or whose columns, are *lines* of neighbours. What lies between two lines may be another
/// thread's, so this holds an address, and a slice never covers more than one line.
pub(in crate::cpu) struct InPlace<'a> {
    first: usize,
    dtype: Dtype,
    /// Outputs by inputs.
    shape: Shape,
    /// Whether a line holds one input's weights, and not one output's.
    transposed: bool,
    /// Elements from one line to the next.
    stride: usize,
    pub bias: Option<&'a [f32]>,
}

impl<'a> InPlace<'a> {
    /// `weights` are floats in host memory, with a row for each output. `None` if they don't lie as lines in order.
    pub fn new(weights: &'a Strided, bias: Option<&'a [f32]>) -> Option<Self> {
        let (transposed, stride) = match (weights.rows.stride()?, weights.cols.stride()?) {
            (stride @ 0.., 1) => (false, stride as usize),
            (1, stride @ 0..) => (true, stride as usize),
            _ => return None,
        };
        let (first, dtype, shape) = (weights.row(0), weights.dtype, weights.shape());
        Some(Self { first, dtype, shape, transposed, stride, bias })
    }

    pub fn dense(Matrix { elements, shape }: Matrix<'a>, bias: Option<&'a [f32]>) -> Self {
        assert_eq!(elements.len(), shape.elements());
        let (first, dtype) = elements.raw_parts();
        Self { first, dtype, shape, transposed: false, stride: shape.cols, bias }
    }

    pub fn geometry(&self) -> Geometry {
        Geometry::plain(self.dtype.storage().operand(), self.shape)
    }

    /// # Safety
    /// The line must exist, and `part` lie inside it.
    #[inline(always)]
    unsafe fn line(&self, line: usize, part: Range<usize>) -> Elements<'a> {
        // SAFETY: by the caller's promise these are all elements of the matrix, which nothing writes during the op.
        unsafe { self.dtype.slice(self.first + (line * self.stride + part.start) * self.dtype.size(), part.len()) }
    }

    /// A block as two strips, in `scratch`. It also returns where the dot should prefetch, and how many bytes.
    #[inline(always)]
    pub fn strips<'s, S: Simd>(&self, simd: S, block: &Block, scratch: &'s mut [f32]) -> (&'s [u32], *const u8, usize) {
        let Self { shape, stride, .. } = *self;
        let (out, spare) = bytemuck::cast_slice_mut(scratch).split_at_mut(BLOCK_WORDS);
        let (out, operand) = (&mut out[..block.steps * PANEL], self.dtype.storage().operand());
        let outputs = block.panel * PANEL..shape.rows.min((block.panel + 1) * PANEL);
        assert!(!outputs.is_empty());
        if self.transposed {
            arrange::from_columns(
                simd,
                #[inline(always)]
                |input| {
                    // SAFETY: there is a line for each input, with an element for each output.
                    if input < shape.cols { unsafe { self.line(input, outputs.clone()) } } else { Elements::F32(&[]) }
                },
                (operand, stride * self.dtype.size()),
                block,
                [out, spare],
            );
            return (out, out.as_ptr().cast(), 0);
        }
        // Memory is quickest front to back. So where the next panel is one run, each block fetches its share of that:
        // half while it is arranged, and half during the dot.
        let size = self.dtype.size();
        let share = (self.first as *const u8).wrapping_add((outputs.end * stride + block.inputs.start * PANEL) * size);
        let (is_run, half) = (stride == shape.cols && size == operand.size(), block.inputs.len() * PANEL * size / 2);
        arrange::from_rows(
            simd,
            #[inline(always)]
            |column| {
                if column < outputs.len() {
                    // SAFETY: there is a line for each output, with an element for each input.
                    Some((unsafe { self.line(outputs.start + column, 0..shape.cols) }, 0))
                } else {
                    None
                }
            },
            (operand, shape.cols),
            block,
            is_run.then_some(share),
            [out, spare],
        );
        (out, share.wrapping_add(half), if is_run { half } else { 0 })
    }
}
