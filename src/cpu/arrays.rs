//! Reading and writing another library's strided arrays.

use std::ops::Range;
use std::slice;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::Cpu;
use super::isa::vectorize;
use super::layout::{Layout, Sink};
use super::matmul::{Band, Right};
use super::memory::{Purpose, prefetch, with_scratch};
use super::simd::*;
use super::weights::InPlace;
use crate::Result;
use crate::ops::array::Dtype;
use crate::ops::strided::Strided;
use crate::ops::{Data, Epilogue, Format, Shape, Tensor};

/// Elements in a task.
const TASK: usize = 16 << 10;
/// The widest piece of a row in a task: if its elements are neighbours, and if each has a cache line to itself, which
/// the next rows will want.
const PIECES: [usize; 2] = [4096, 128];

impl Cpu {
    /// Shares an array's elements among the threads, as blocks of rows and columns.
    fn for_blocks(&mut self, array: &Strided, body: impl Fn(Range<usize>, Range<usize>) + Sync) {
        let Shape { rows, cols } = array.shape();
        let width = PIECES[usize::from(array.cols.fastest().stride != 1)].min(cols);
        let (height, across) = (TASK / width, cols.div_ceil(width));
        self.team.run(rows.div_ceil(height) * across, |task| {
            let (row, col) = (task / across * height, task % across * width);
            body(row..rows.min(row + height), col..cols.min(col + width));
        });
    }

    pub(super) fn import_array(&mut self, from: &Strided, to: &mut Tensor) {
        let (vectors, layout) = (self.vectors, self.layout(to));
        // A dot reads operands up to a whole vector, so their padding is written too.
        let unit = if to.format == Format::Plain { 1 } else { WIDTH };
        let out =
            Sink::new(to.host_mut(), layout.capacity, Layout { cols: layout.cols.next_multiple_of(unit), ..layout });
        let is_transposed =
            from.rows.stride() == Some(1) && from.shape().rows >= WIDTH / 2 && from.cols.fastest().stride != 1;
        self.for_blocks(from, |rows, cols| {
            if is_transposed && out.records().is_none() {
                // SAFETY: only this task has these rows and columns.
                return vectorize!(vectors, simd => unsafe { import_columns(simd, from, (rows, cols), out) });
            }
            let padded = cols.start..cols.end.next_multiple_of(unit);
            with_scratch([cols.len().next_multiple_of(WIDTH)], |[values]| {
                values[cols.len()..].fill(0.0);
                vectorize!(vectors, simd => for row in rows {
                    widen(from, from.row(row), cols.start, &mut values[..cols.len()]);
                    // SAFETY: only this task has these columns of the row.
                    unsafe { out.store_row(row, padded.clone(), #[inline(always)] |i| load(simd, values, i, 0.0)) };
                });
            });
        });
    }

    pub(super) fn export_array(&mut self, from: &Tensor, to: &Strided) {
        let vectors = self.vectors;
        self.for_blocks(to, |rows, cols| {
            vectorize!(vectors, _simd => for row in rows {
                narrow(&from.row(row)[cols.clone()], to, to.row(row), cols.start);
            });
        });
    }

    pub(super) fn multiply_strided(
        &mut self,
        x: &Tensor,
        weights: &Strided,
        bias: Option<&[f32]>,
        out: &mut Tensor,
    ) -> Result<()> {
        let copy;
        let weights = match InPlace::new(weights, bias) {
            Some(weights) => weights,
            None => {
                // SAFETY: a CPU's arrays are in host memory.
                copy = unsafe { weights.to_dense() }?;
                InPlace::dense(copy.matrix(), bias)
            }
        };
        self.multiply(x, &[Band { group: 0, rows: 0..x.shape.rows }], Right::InPlace(&weights), Epilogue::Store, out);
        Ok(())
    }
}

/// Imports a block of an array whose columns are runs of neighbours, by transposing it in squares.
///
/// # Safety
/// No other thread may use that block of `out`, which must not be quantised.
#[inline(always)]
unsafe fn import_columns<S: Simd>(simd: S, from: &Strided, (rows, cols): (Range<usize>, Range<usize>), out: Sink) {
    const HEIGHT: usize = TASK / PIECES[1];
    let (mut columns, size) = ([[0.0; HEIGHT]; WIDTH], from.dtype.size() as isize);
    let mut square = [u32x16::splat(simd, 0); WIDTH];
    for top in rows.clone().step_by(HEIGHT) {
        let rows = top..rows.end.min(top + HEIGHT);
        let address = |col| from.row(top).wrapping_add_signed(from.cols.offset(col) * size);
        for left in cols.clone().step_by(WIDTH) {
            for (col, values) in (left..).zip(&mut columns) {
                if col >= cols.end {
                    values.fill(0.0);
                    continue;
                }
                let ahead = address(col + WIDTH) as *const u8;
                (0..HEIGHT * size as usize).step_by(64).for_each(|at| prefetch(ahead.wrapping_add(at), Purpose::Soon));
                // SAFETY: these rows of the column are neighbours.
                unsafe { widen_run(from.dtype, address(col), 1, &mut values[..rows.len()]) };
            }
            for first in rows.clone().step_by(WIDTH) {
                for (words, values) in square.iter_mut().zip(&columns) {
                    *words = f32x16::load_array_ref(simd, &values.as_chunks().0[(first - top) / WIDTH]).to_words();
                }
                transpose(&mut square);
                for (row, &words) in (first..rows.end).zip(&square) {
                    // SAFETY: the caller's promise.
                    unsafe { out.store(row, left, out.cols(), f32x16::from_words(words)) };
                }
            }
        }
    }
}

/// The array's own memory, if it has no gaps and lies as a plain tensor does. The result must not outlive the array.
pub(super) fn borrow(array: &Strided, writable: bool) -> Option<Data<'static>> {
    let (first, len) = (array.is_plain().then(|| array.row(0) as *mut f32)?, array.shape().elements());
    // SAFETY: these are exactly the array's elements.
    Some(unsafe {
        if writable {
            Data::BorrowedMut(slice::from_raw_parts_mut(first, len))
        } else {
            Data::Borrowed(slice::from_raw_parts(first, len))
        }
    })
}

/// Cuts the columns `cols` of the row at `row` into evenly spaced runs: the address of each, and its place among them.
#[inline(always)]
fn runs(array: &Strided, row: usize, cols: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
    let (size, mut col) = (array.cols.fastest().size, cols.start);
    std::iter::from_fn(move || {
        let first = Some(col).filter(|&col| col < cols.end)?;
        col = if cols.end <= size { cols.end } else { cols.end.min((first / size + 1) * size) };
        let address = row.wrapping_add_signed(array.cols.offset(first) * array.dtype.size() as isize);
        Some((address, first - cols.start..col - cols.start))
    })
}

/// Reads the row at the address `row`, from `first_col` on, until `out` is full.
#[inline(always)]
pub(super) fn widen(array: &Strided, row: usize, first_col: usize, out: &mut [f32]) {
    for (address, place) in runs(array, row, first_col..first_col + out.len()) {
        // SAFETY: a run is elements of the array.
        unsafe { widen_run(array.dtype, address, array.cols.fastest().stride, &mut out[place]) };
    }
}

/// # Safety
/// An element for each of `out` must be readable, from `address` on at this stride.
#[inline(always)]
unsafe fn widen_run(dtype: Dtype, address: usize, stride: isize, out: &mut [f32]) {
    #[inline(always)]
    unsafe fn read<T: Copy>(address: usize, stride: isize, out: &mut [f32], widen: impl Fn(T) -> f32) {
        for (index, out) in out.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            *out = widen(unsafe { *(address as *const T).wrapping_offset(stride.wrapping_mul(index as isize)) });
        }
    }
    let from_bf16 = |bits: u16| f32::from_bits(u32::from(bits) << 16);
    // SAFETY: the caller's promise. The literal strides let the compiler use vectors.
    unsafe {
        match (dtype, stride) {
            (Dtype::F32, 1) => read(address, 1, out, |x| x),
            (Dtype::F32, stride) => read(address, stride, out, |x| x),
            (Dtype::Bf16, 1) => read(address, 1, out, from_bf16),
            (Dtype::Bf16, stride) => read(address, stride, out, from_bf16),
            (Dtype::F16, 1) => slice::from_raw_parts(address as *const f16, out.len()).convert_to_f32_slice(out),
            (Dtype::F16, stride) => read(address, stride, out, f16::to_f32),
            (Dtype::Bool, 1) => read(address, 1, out, |byte: u8| f32::from(byte)),
            (Dtype::Bool, stride) => read(address, stride, out, |byte: u8| f32::from(byte)),
        }
    }
}

/// Writes `values` to the row at the address `row`, from `first_col` on.
#[inline(always)]
fn narrow(values: &[f32], array: &Strided, row: usize, first_col: usize) {
    #[inline(always)]
    unsafe fn write<T>(values: &[f32], address: usize, stride: isize, narrow: impl Fn(f32) -> T) {
        for (index, &x) in values.iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { (address as *mut T).wrapping_offset(stride.wrapping_mul(index as isize)).write(narrow(x)) };
        }
    }
    // The ops give only the canonical NaN, which this keeps.
    let to_bf16 = |x: f32| (x.to_bits().wrapping_add(0x7fff + (x.to_bits() >> 16 & 1)) >> 16) as u16;
    for (address, place) in runs(array, row, first_col..first_col + values.len()) {
        let values = &values[place];
        // SAFETY: a run is elements of the array, which is a result, and no other task has them.
        unsafe {
            match (array.dtype, array.cols.fastest().stride) {
                (Dtype::F32, 1) => write(values, address, 1, |x| x),
                (Dtype::F32, stride) => write(values, address, stride, |x| x),
                (Dtype::Bf16, 1) => write(values, address, 1, to_bf16),
                (Dtype::Bf16, stride) => write(values, address, stride, to_bf16),
                (Dtype::F16, 1) => {
                    slice::from_raw_parts_mut(address as *mut f16, values.len()).convert_from_f32_slice(values);
                }
                (Dtype::F16, stride) => write(values, address, stride, f16::from_f32),
                (Dtype::Bool, _) => unreachable!("results are floats"),
            }
        }
    }
}
