//! Tensors that are computed from others whenever they are read, so that none stays in memory.

use std::ops::Range;
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use rayon::prelude::*;
use safetensors::Dtype;

use super::{Entry, Memory, NumberType, Place};
use crate::cpu::DefaultFloats;
use crate::device::slices;
use crate::numerics::integer::BLOCK;
use crate::ops::{Elements, Shape, Unpacked};
use crate::{Device, DeviceOptions, Result, Target};

/// The rows that one task computes. They are the inputs of one block of MXFP4.
const BAND: usize = BLOCK;

pub(super) enum Formula {
    /// Its numbers, rounded to another type.
    Rounded(Entry<'static>),
    Merged(Entry<'static>, Lora),
    /// Experts in MXFP4 as bf16, each inputs by outputs.
    Expanded {
        codes: Entry<'static>,
        scales: Entry<'static>,
    },
}

/// A matrix's change by `scale * B A`.
pub(in crate::checkpoint) struct Lora {
    /// Rank by inputs.
    pub a: Entry<'static>,
    /// Outputs by rank.
    pub b: Entry<'static>,
    pub scale: f32,
    /// Whether the matrix is stored inputs by outputs.
    pub transposed: bool,
}

impl Entry<'static> {
    /// Its floats in the type of `other`.
    pub(in crate::checkpoint) fn rounded_like(self, other: &Self) -> Self {
        if self.dtype == other.dtype {
            return self;
        }
        Self::computed(other.dtype, self.shape.clone(), Formula::Rounded(self))
    }

    /// The shapes must fit.
    pub(in crate::checkpoint) fn merged(self, lora: Lora) -> Self {
        Self::computed(self.dtype, self.shape.clone(), Formula::Merged(self, lora))
    }

    /// The two tensors of experts in MXFP4 as the one that transformers dequantises them to.
    pub(in crate::checkpoint) fn expanded(codes: Self, scales: Self) -> Self {
        let shape = vec![scales.shape[0], scales.shape[2] * BLOCK, scales.shape[1]];
        Self::computed(NumberType::Plain(Dtype::BF16), shape, Formula::Expanded { codes, scales })
    }

    fn computed(dtype: NumberType, shape: Vec<usize>, formula: Formula) -> Self {
        let bytes = dtype.bytes(shape.iter().product()).expect("it is at most a few times its file");
        Self { dtype, shape, bytes, place: Place::Computed(Arc::new(formula)) }
    }

    /// The numbers in `range`, as f32.
    fn floats(&self, range: Range<usize>) -> Result<Vec<f32>> {
        let size = self.dtype.bytes(1).expect("floats aren't in blocks");
        Ok(self.view(range.start * size, range.len() * size)?.widened())
    }
}

impl Formula {
    /// `len` bytes of `tensor`, which this formula defines, from `start` on.
    pub fn compute(&self, tensor: &Entry, start: usize, len: usize) -> Result<Memory<'static>> {
        let (size, cols) = (tensor.dtype.bytes(1).expect("it is of floats"), tensor.shape[tensor.shape.len() - 1]);
        let band = BAND * cols * size;
        let (first, end) = (start / band * band, (start + len).next_multiple_of(band).min(tensor.bytes));
        let (rows, mut words) = (first / size / cols..end / size / cols, vec![0_u64; (end - first).div_ceil(8)]);
        let out = &mut bytemuck::cast_slice_mut(&mut words)[..end - first];
        let mut fill = |values: &(dyn Fn(Range<usize>) -> Result<Vec<f32>> + Sync)| {
            out.par_chunks_mut(band).enumerate().try_for_each(|(index, out): (_, &mut [u8])| {
                let (row, _floats) = (rows.start + index * BAND, DefaultFloats::enter());
                values(row..rows.end.min(row + BAND)).map(|values| round(&values, tensor.dtype, out))
            })
        };
        match self {
            Self::Rounded(wide) => fill(&|rows| wide.floats(rows.start * cols..rows.end * cols))?,
            Self::Expanded { codes, scales } => fill(&|rows| expand(codes, scales, rows.start))?,
            Self::Merged(base, lora) => {
                let (base, a, b) = (base.view(first, end - first)?, lora.a.whole()?, lora.b.whole()?);
                let (left, right) = if lora.transposed { (a, b.widened()) } else { (b, a.widened()) };
                fill(&|band| {
                    let mut values = vec![0.0; band.len() * cols];
                    base.elements().widen((band.start - rows.start) * cols, &mut values);
                    let (deltas, scale) = (lora.product(left.elements(), &right, band)?, lora.scale);
                    values.iter_mut().zip(&deltas).for_each(|(value, delta)| *value += delta * scale);
                    Ok(values)
                })?;
            }
        }
        if start > first {
            out.copy_within(start - first..start - first + len, 0);
        }
        Ok(Memory::Owned(words, len))
    }
}

impl Lora {
    /// These stored rows of `B A`, in `portable`. `left` is the factor that has numbers for each stored row.
    fn product(&self, left: Elements, right: &[f32], rows: Range<usize>) -> Result<Vec<f32>> {
        let rank = self.a.shape[0];
        let (cols, mut x) = (right.len() / rank, vec![0.0; rows.len() * rank]);
        if self.transposed {
            for (index, x) in x.iter_mut().enumerate() {
                left.widen(index % rank * self.a.shape[1] + rows.start + index / rank, std::slice::from_mut(x));
            }
        } else {
            left.widen(rows.start * rank, &mut x);
        }
        let right = Unpacked {
            elements: Elements::F32(right),
            shape: Shape::new(cols, rank),
            transposed: !self.transposed,
            stride: if self.transposed { rank } else { cols },
            bias: None,
        };
        let mut cpu = Device::open(DeviceOptions { target: Target::Cpu, threads: Some(1), ..Default::default() })?;
        slices::matmul_unpacked(&mut cpu, &x, Shape::new(rows.len(), rank), &right)
    }
}

/// The band of expanded experts that starts at `row`.
fn expand(codes: &Entry, scales: &Entry, row: usize) -> Result<Vec<f32>> {
    let (outputs, blocks) = (scales.shape[1], scales.shape[2]);
    let (expert, block, all_blocks) = (row / BLOCK / blocks, row / BLOCK % blocks, outputs * blocks);
    let codes = codes.view(expert * all_blocks * BLOCK / 2, all_blocks * BLOCK / 2)?;
    let scales = scales.view(expert * all_blocks, all_blocks)?;
    let (codes, mut band, mut values) = (codes.bytes(), vec![0.0; BLOCK * outputs], [0.0; BLOCK]);
    for output in 0..outputs {
        let start = (output * blocks + block) * BLOCK;
        Elements::Mxfp4 { codes, scales: scales.bytes() }.widen(start, &mut values);
        for (input, value) in values.into_iter().enumerate() {
            // The hash tells -0 from 0, and transformers keeps a code's sign.
            let is_negative = codes[(start + input) / 2] >> (input % 2 * 4) & 8 != 0;
            band[input * outputs + output] = if is_negative { -value.abs() } else { value };
        }
    }
    Ok(band)
}

/// To nearest, and ties to even.
fn round(values: &[f32], dtype: NumberType, out: &mut [u8]) {
    match dtype {
        NumberType::Plain(Dtype::BF16) => bytemuck::cast_slice_mut::<_, bf16>(out).convert_from_f32_slice(values),
        NumberType::Plain(Dtype::F16) => bytemuck::cast_slice_mut::<_, f16>(out).convert_from_f32_slice(values),
        _ => out.copy_from_slice(bytemuck::cast_slice(values)),
    }
}
