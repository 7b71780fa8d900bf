//! Reading and writing another library's strided arrays.

use std::ops::Range;
use std::slice;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::isa::vectorize;
use super::layout::{Layout, Sink};
use super::memory::with_scratch;
use super::simd::*;
use super::{Cpu, attention};
use crate::Result;
use crate::ops::array::{ArrayBackend, Dtype, PageSource, Pairs, Parallel, Strided};
use crate::ops::{Backend, Data, Elements, Format, KvCache, Shape, Tensor, Unpacked};

/// Elements in a task.
const TASK: usize = 16 << 10;
/// The widest piece of a row in a task: if its elements are neighbours, and if each has a cache line to itself, which
/// the next rows will want.
const PIECES: [usize; 2] = [4096, 128];

impl Cpu {
    /// Shares an array's elements among the threads, as blocks of rows and columns.
    fn for_blocks(&mut self, array: &Strided, job: impl Fn(Range<usize>, Range<usize>) + Sync) {
        let Shape { rows, cols } = array.shape();
        let width = PIECES[usize::from(array.cols.fastest().stride != 1)].min(cols);
        let (height, across) = (TASK / width, cols.div_ceil(width));
        self.team.run(rows.div_ceil(height) * across, |task| {
            let (row, col) = (task / across * height, task % across * width);
            job(row..rows.min(row + height), col..cols.min(col + width));
        });
    }
}

impl ArrayBackend for Cpu {
    fn use_threads(&mut self, threads: usize, parallel: Parallel) {
        self.team.host(threads, parallel);
    }

    fn borrow(&mut self, array: &Strided, writable: bool) -> Option<Data<'static>> {
        let (first, len) = (array.is_plain().then(|| array.row(0) as *mut f32)?, array.shape().elements());
        // SAFETY: these are exactly the array's elements, and the tensor doesn't outlive it.
        Some(unsafe {
            if writable {
                Data::BorrowedMut(slice::from_raw_parts_mut(first, len))
            } else {
                Data::Borrowed(slice::from_raw_parts(first, len))
            }
        })
    }

    fn recycle(&mut self, spare: Option<Data<'static>>, shape: Shape, format: Format) -> Result<Data<'static>> {
        let words = Layout::new(format, self.dots.bf16.encoding, shape.rows, shape.cols).words();
        let is_enough = |data: &Data| matches!(data, Data::Host { values, start } if values.len() - start >= words);
        spare.filter(is_enough).map_or_else(|| Data::zeroed(words), Ok)
    }

    fn import(&mut self, from: &Strided, to: &mut Tensor) -> Result<()> {
        let (vectors, layout) = (self.vectors, self.layout(to));
        // A dot reads operands up to a whole vector, so their padding is written too.
        let unit = if to.format == Format::Plain { 1 } else { WIDTH };
        let out =
            Sink::new(to.host_mut(), layout.capacity, Layout { cols: layout.cols.next_multiple_of(unit), ..layout });
        self.for_blocks(from, |rows, cols| {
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
        Ok(())
    }

    fn export(&mut self, from: &Tensor, to: &Strided) -> Result<()> {
        let vectors = self.vectors;
        self.for_blocks(to, |rows, cols| {
            vectorize!(vectors, _simd => for row in rows {
                narrow(&from.row(row)[cols.clone()], to, to.row(row), cols.start);
            });
        });
        Ok(())
    }

    fn multiply_by(&mut self, x: &Tensor, weights: &Strided, bias: Option<&Tensor>, out: &mut Tensor) -> Result<()> {
        let (shape, copy) = (weights.shape(), &mut Vec::new());
        let (first, transposed, stride) = match (weights.rows.fastest().stride, weights.cols.fastest().stride) {
            _ if shape.cols == 0 => (align_of::<f32>(), false, 0),
            (stride @ 0.., 1) => (weights.address, false, stride as usize),
            (1, stride @ 0..) => (weights.address, true, stride as usize),
            _ => (gather(weights, copy), false, shape.cols),
        };
        let (lines, length) = if transposed { (shape.cols, shape.rows) } else { (shape.rows, shape.cols) };
        let len = (lines - 1) * stride + length;
        // SAFETY: the slice runs from the first element to the last, and what lies between them is never read.
        let elements = unsafe {
            match weights.dtype {
                Dtype::Bf16 => Elements::Bf16(slice::from_raw_parts(first as *const bf16, len)),
                Dtype::F16 => Elements::F16(slice::from_raw_parts(first as *const f16, len)),
                Dtype::F32 => Elements::F32(slice::from_raw_parts(first as *const f32, len)),
                Dtype::Bool => unreachable!("weights are floats"),
            }
        };
        let bias = bias.map(|bias| bias.row(0));
        self.matmul_unpacked(x, &Unpacked { elements, shape, transposed, stride, bias }, out)
    }

    fn store_pages(&mut self, pairs: &Pairs, pages: &[PageSource], cache: &mut KvCache) -> Result<()> {
        attention::store_pages((self.vectors, &mut self.team), pairs, pages, cache);
        Ok(())
    }
}

/// Copies weights that have no axis of neighbours into `copy`, row by row, and returns where they start.
fn gather(weights: &Strided, copy: &mut Vec<u32>) -> usize {
    let (Shape { rows, cols }, size) = (weights.shape(), weights.dtype.size());
    copy.resize((rows * cols * size).div_ceil(4), 0);
    let elements = bytemuck::cast_slice_mut::<_, u8>(copy).chunks_exact_mut(size);
    for (index, element) in elements.take(rows * cols).enumerate() {
        let address = weights.row(index / cols).wrapping_add_signed(weights.cols.offset(index % cols) * size as isize);
        // SAFETY: it is one of the array's elements.
        element.copy_from_slice(unsafe { slice::from_raw_parts(address as *const u8, size) });
    }
    copy.as_ptr() as usize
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
    #[inline(always)]
    unsafe fn read<T: Copy>(address: usize, stride: isize, out: &mut [f32], widen: impl Fn(T) -> f32) {
        for (index, out) in out.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            *out = widen(unsafe { *(address as *const T).wrapping_offset(stride.wrapping_mul(index as isize)) });
        }
    }
    let from_bf16 = |bits: u16| f32::from_bits(u32::from(bits) << 16);
    for (address, place) in runs(array, row, first_col..first_col + out.len()) {
        let out = &mut out[place];
        // SAFETY: a run is elements of the array. The literal strides let the compiler use vectors.
        unsafe {
            match (array.dtype, array.cols.fastest().stride) {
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
