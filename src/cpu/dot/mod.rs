//! The kernels under matmul and attention: a few rows of operands times a few strips of 16 columns.
//!
//! A strip holds one vector of words for each step along the sum: a pair of bf16 operands for each column, or one f32.
//! Each lane of an accumulator is then one output's own chain, taken in the reference's order, and the shape of the
//! tile can follow the batch without touching a bit.

#[cfg(target_arch = "x86_64")]
mod bf16;
mod portable;
mod tensor_core;
mod tile;

use tensor_core::{Ampere, Hopper};
pub(super) use tile::{Finish, Product, Strip};
use tile::{Kernel, Tile};

use super::isa::{Isa, Vectors};
use super::layout::Encoding;
use super::simd::WIDTH;
use crate::numerics::{Numerics, Operand, SEGMENT};

/// Operands along the sum in one step of a strip.
pub(super) const fn depth(operand: Operand) -> usize {
    if matches!(operand, Operand::Bf16) { 2 } else { 1 }
}

/// The kernels for one instruction set, profile and operand type.
#[derive(Clone)]
pub(super) struct Dot {
    pub encoding: Encoding,
    /// For tiles of 1, 2 and 4 strips, a kernel for each count of rows that fits the registers.
    kernels: [Vec<Kernel>; 3],
}

impl Dot {
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables, reason = "only x86 has a bf16 instruction"))]
    pub fn new(vectors: Vectors, isa: Isa, numerics: Numerics, operand: Operand) -> Self {
        let kernels = match (numerics, operand) {
            #[cfg(target_arch = "x86_64")]
            (Numerics::Portable, Operand::Bf16) if isa == Isa::Avx512Bf16 => {
                return Self { encoding: Encoding::Paired, kernels: bf16::kernels() };
            }
            (Numerics::Portable, Operand::Bf16) => portable::kernels::<true>(vectors),
            (Numerics::Portable | Numerics::Int8, Operand::F32) => portable::kernels::<false>(vectors),
            (Numerics::Hopper, Operand::Bf16) => tensor_core::kernels::<Hopper>(vectors),
            (Numerics::Ampere, Operand::Bf16) => tensor_core::kernels::<Ampere>(vectors),
            // `Device` refuses operands that the profile doesn't take.
            (Numerics::Hopper | Numerics::Ampere, Operand::F32)
            | (Numerics::Int8, Operand::Bf16)
            | (_, Operand::Int8) => Default::default(),
        };
        Self { encoding: Encoding::Wide(operand), kernels }
    }

    /// How many of `strips` the next tiles take. Wide tiles suit few rows, which would otherwise wait on the latency of
    /// each chain.
    #[inline]
    pub fn strips_in_tile(&self, rows: usize, strips: usize) -> usize {
        let suits = |&width: &usize| {
            let height = self.kernels[width.ilog2() as usize].len();
            width <= strips && (rows <= height || height >= 6)
        };
        [4, 2].into_iter().find(suits).unwrap_or(1)
    }

    /// Computes a product in tiles of near-equal height.
    ///
    /// # Safety
    /// Everything that `product` describes must be readable, and its output this thread's to write.
    #[inline]
    pub unsafe fn multiply(&self, product: &Product) {
        let x_stride = self.encoding.words(SEGMENT);
        let mut strip = 0;
        while strip < product.strips {
            let width = self.strips_in_tile(product.rows, product.strips - strip);
            let kernels = &self.kernels[width.ilog2() as usize];
            let (rows, mut tiles, mut height, mut taller) = (product.rows as u32, 1, product.rows as u32, 0);
            if product.rows > kernels.len() {
                tiles = rows.div_ceil(kernels.len() as u32);
                (height, taller) = (rows / tiles, rows % tiles);
            }
            let ahead_step = (product.ahead as u32).div_ceil(tiles * product.steps as u32) as usize;
            let mut tile = Tile { product: *product, ahead_start: 0, ahead_step };
            tile.product.w = product.w.wrapping_add(strip);
            tile.product.out = product.out.wrapping_add(strip * WIDTH);
            for index in 0..tiles {
                let rows = (height + u32::from(index < taller)) as usize;
                tile.product.rows = rows;
                // SAFETY: the tile lies inside the product, and holding a kernel proves that the CPU can run it.
                unsafe { kernels[rows - 1](&tile) };
                tile.product.x = tile.product.x.wrapping_add(rows * x_stride);
                tile.product.out = tile.product.out.wrapping_add(rows * product.out_stride);
                if let Finish::Rescale(factors) = &mut tile.product.finish {
                    *factors = factors.wrapping_add(rows);
                }
                tile.ahead_start += ahead_step * product.steps;
            }
            strip += width;
        }
    }
}
