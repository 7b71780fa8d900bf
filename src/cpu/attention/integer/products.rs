//! The two integer products of a tile: queries by keys, and weights by values.
//!
//! The cache holds *squares* of 16 lanes by 16 steps along the sum. A lane's next `depth` steps lie together, where
//! `depth` is what the instruction set multiplies at once: four bytes with a dot product instruction, and otherwise two
//! integers of 16 bits. Those are widened as they are loaded, since weights reach 255 and `vpmaddubsw` would saturate.

use crate::cpu::isa::{Isa, Vectors};
use crate::cpu::memory::{Purpose, prefetch};
use crate::cpu::simd::*;
use crate::numerics::TILE;

/// Bytes in a square.
pub const SQUARE: usize = WIDTH * WIDTH;
/// The most rows whose sums are in registers together.
const MOST_ROWS: usize = 4;
/// And the most strips of 16 lanes, on AVX-512. The others have the registers for one.
const MOST_STRIPS: usize = 4;

/// One row's 16 factors for a square, in 16 bits each. With a depth of 4 they are bytes, and fill half of it.
pub type Factors = [u32; 8];

/// One page's keys or values, as a square for each 16 elements of the head.
#[derive(Clone, Copy)]
pub struct Squares {
    pub first: *const i8,
    /// As many squares that will be wanted soon.
    pub ahead: *const i8,
}

pub struct Product<'a> {
    /// For each square along the sum, the factors of `rows` rows, `stride` after those for the last.
    pub factors: &'a [Factors],
    pub stride: usize,
    pub rows: usize,
    pub pages: &'a [Squares],
    /// The padded head.
    pub width: usize,
    /// A tile of dots for each row, or else each row's output so far.
    pub out: &'a mut [f32],
    /// For each row, the factors on its output so far and on its new sums. Dots have none.
    pub rescaling: &'a [[f32; 2]],
}

/// The kernels of one instruction set.
#[derive(Clone, Copy)]
pub struct Products {
    pub depth: usize,
    /// # Safety
    /// The pages must be readable, and the slices as long as the product says.
    pub of_keys: unsafe fn(&mut Product),
    /// # Safety
    /// The same.
    pub of_values: unsafe fn(&mut Product),
}

/// How an instruction set multiplies.
pub trait Instructions<S: Simd> {
    const DEPTH: usize = 4;
    /// Whether it needs the keys' bytes unsigned. It is then given each plus 128, which the sums' start makes up for.
    const UNSIGNED_KEYS: bool = false;
    /// The same for the values.
    const UNSIGNED_VALUES: bool = false;

    /// Adds to each lane the products of its word of `x` and its word of `steps`. With `VALUES`, `x` is weights, which
    /// are unsigned; otherwise it is a query.
    ///
    /// # Safety
    /// The CPU must have the instructions.
    unsafe fn dot<const VALUES: bool>(sums: u32x16<S>, x: u32x16<S>, steps: u32x16<S>) -> u32x16<S>;
}

/// The [`Products`] of `$instructions`, compiled with `$features`, which must include all those of `$token`.
macro_rules! products {
    ($token:ty, $instructions:ty, $features:literal) => {{
        #[target_feature(enable = $features)]
        unsafe fn kernel<const VALUES: bool>(product: &mut super::products::Product) {
            // SAFETY: `Products::new` chooses these only for a CPU that has them, and the caller vouches for the rest.
            unsafe { super::products::multiply::<_, $instructions, VALUES>(<$token>::assume_supported(), product) }
        }
        let depth = <$instructions as Instructions<$token>>::DEPTH;
        Products { depth, of_keys: kernel::<false>, of_values: kernel::<true> }
    }};
}
pub(super) use products;

impl Products {
    pub fn new(vectors: Vectors, isa: Isa) -> Self {
        match vectors {
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx2(_) if isa == Isa::AvxVnni => super::x86::AVX_VNNI,
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx2(_) => super::x86::AVX2,
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx512(_) => super::x86::AVX512,
            #[cfg(target_arch = "aarch64")]
            Vectors::Neon(_) if isa == Isa::NeonDot => super::arm::NEON_DOT,
            #[cfg(target_arch = "aarch64")]
            Vectors::Neon(_) => super::arm::NEON,
        }
    }
}

/// # Safety
/// As for [`Products::of_keys`], and the CPU must have the instructions.
#[inline(always)]
pub unsafe fn multiply<S: Simd, I: Instructions<S>, const VALUES: bool>(simd: S, product: &mut Product) {
    for first in (0..product.rows).step_by(MOST_ROWS) {
        // SAFETY: the caller's promise.
        unsafe {
            match product.rows - first {
                1 => multiply_rows::<S, I, VALUES, 1>(simd, product, first),
                2 => multiply_rows::<S, I, VALUES, 2>(simd, product, first),
                3 => multiply_rows::<S, I, VALUES, 3>(simd, product, first),
                _ => multiply_rows::<S, I, VALUES, MOST_ROWS>(simd, product, first),
            }
        }
    }
}

/// The sums of keys run along the head, for each page. Those of values run along the pages, for each 16 elements.
#[inline(always)]
unsafe fn multiply_rows<S: Simd, I: Instructions<S>, const VALUES: bool, const ROWS: usize>(
    simd: S,
    product: &mut Product,
    first_row: usize,
) {
    let Product { factors, stride, pages, width, .. } = *product;
    let (strips, length) = if VALUES { (width / WIDTH, pages.len()) } else { (pages.len(), width / WIDTH) };
    let (factors, mut starts) = (factors[first_row..].as_ptr(), [u32x16::splat(simd, 0); ROWS]);
    // SAFETY: every address is inside the product, and the caller vouches for that and for the instructions.
    unsafe {
        if is_unsigned::<S, I>(VALUES) {
            for (row, start) in starts.iter_mut().enumerate() {
                let mut sum = 0;
                for index in 0..length {
                    for byte in *factors.add(index * stride + row).cast::<[u8; WIDTH]>() {
                        sum += if VALUES { i32::from(byte) } else { i32::from(byte as i8) };
                    }
                }
                *start = u32x16::splat(simd, (-128 * sum) as u32);
            }
        }
        let wide = if const { is_avx512::<S>() } { strips - strips % MOST_STRIPS } else { 0 };
        for strip in (0..wide).step_by(MOST_STRIPS) {
            multiply_tile::<S, I, VALUES, ROWS, MOST_STRIPS>(starts, product, (first_row, strip), length);
        }
        for strip in wide..strips {
            multiply_tile::<S, I, VALUES, ROWS, 1>(starts, product, (first_row, strip), length);
        }
    }
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "in a dev build an iterator would take the sums out of their registers")]
unsafe fn multiply_tile<S: Simd, I: Instructions<S>, const VALUES: bool, const ROWS: usize, const STRIPS: usize>(
    starts: [u32x16<S>; ROWS],
    product: &mut Product,
    (first_row, first_strip): (usize, usize),
    length: usize,
) {
    let Product { factors, stride, pages, width, rescaling, .. } = *product;
    let (simd, mut sums) = (starts[0].simd, [starts; STRIPS]);
    let (factors, out) = (factors[first_row..].as_ptr(), product.out.as_mut_ptr());
    // SAFETY: as above.
    unsafe {
        for index in 0..length {
            let mut squares = [std::ptr::null(); STRIPS];
            for strip in 0..STRIPS {
                let (page, square) = if VALUES { (index, first_strip + strip) } else { (first_strip + strip, index) };
                let page = pages.get_unchecked(page);
                squares[strip] = page.first.wrapping_add(square * SQUARE);
                for line in 0..if first_row == 0 || STRIPS == 1 { SQUARE / 64 } else { 0 } {
                    prefetch(page.ahead.wrapping_add(square * SQUARE + 64 * line), Purpose::Soon);
                }
            }
            add_squares::<S, I, VALUES, ROWS, STRIPS>(
                &mut sums,
                &*factors.wrapping_add(index * stride).cast(),
                squares,
            );
        }
        let rescaling = if VALUES { &rescaling[first_row..][..ROWS] } else { &[] };
        for row in 0..ROWS {
            let out = out.wrapping_add((first_row + row) * if VALUES { width } else { TILE } + first_strip * WIDTH);
            for strip in 0..STRIPS {
                let out = out.wrapping_add(strip * WIDTH).cast::<u32>();
                let mut result: f32x16<_> = sums[strip][row].bitcast::<i32x16<S>>().to_float();
                if VALUES {
                    let [old, new] = rescaling[row];
                    result = f32x16::from_words(read(simd, out)).mul_add_precise(old, result * new);
                }
                write(result.to_words(), out);
            }
        }
    }
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "as above")]
unsafe fn add_squares<S: Simd, I: Instructions<S>, const VALUES: bool, const ROWS: usize, const STRIPS: usize>(
    sums: &mut [[u32x16<S>; ROWS]; STRIPS],
    factors: &[Factors; ROWS],
    squares: [*const i8; STRIPS],
) {
    let simd = sums[0][0].simd;
    for step in 0..WIDTH / I::DEPTH {
        for strip in 0..STRIPS {
            // SAFETY: the caller's promise.
            let mut steps = unsafe { load_steps(simd, I::DEPTH, squares[strip].wrapping_add(step * WIDTH * I::DEPTH)) };
            if is_unsigned::<S, I>(VALUES) {
                steps ^= 0x8080_8080;
            }
            for row in 0..ROWS {
                let (sum, x) = (&mut sums[strip][row], u32x16::splat(simd, factors[row][step]));
                // SAFETY: the caller's promise.
                *sum = unsafe { I::dot::<VALUES>(*sum, x, steps) };
            }
        }
    }
}

#[inline(always)]
fn is_unsigned<S: Simd, I: Instructions<S>>(values: bool) -> bool {
    if values { I::UNSIGNED_VALUES } else { I::UNSIGNED_KEYS }
}

/// # Safety
/// `depth` steps of each lane must be readable.
#[inline(always)]
unsafe fn load_steps<S: Simd>(simd: S, depth: usize, steps: *const i8) -> u32x16<S> {
    if depth == 4 {
        // SAFETY: the caller's promise.
        return unsafe { read(simd, steps.cast()) };
    }
    // SAFETY: the caller's promise.
    let (low, high) = simd.widen_i8x32(fearless_simd::i8x32::load_array(simd, unsafe { *steps.cast() }));
    low.combine(high).bitcast()
}
