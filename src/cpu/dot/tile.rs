//! What every dot kernel is given, and how it writes its sums.

use crate::cpu::simd::*;

/// Sixteen columns of the right side.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Strip {
    pub words: *const u32,
    /// Memory that will be wanted soon. It is prefetched a little at each step.
    pub ahead: *const u8,
}

/// How a chain meets what the output holds.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::cpu) enum Finish {
    /// The output becomes the chain's sum, plus +0.
    Store,
    /// The sum is added to the output.
    Add,
    /// The output is multiplied by its row's factor, and the sum added, in one fma.
    Rescale(*const f32),
    /// The chain starts from the output. Only tensor cores have chains longer than a segment.
    Continue,
}

impl Finish {
    /// # Safety
    /// Sixteen values at `out` must be this thread's, and there must be a factor for `row`.
    #[inline(always)]
    pub(super) unsafe fn write<S: Simd>(self, sum: f32x16<S>, row: usize, out: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe {
            let result = match self {
                Self::Store | Self::Continue => sum + 0.0,
                Self::Add => f32x16::from_words(read(sum.simd, out.cast())) + sum,
                Self::Rescale(factors) => {
                    f32x16::from_words(read(sum.simd, out.cast())).mul_add_precise(*factors.wrapping_add(row), sum)
                }
            };
            write(result.to_words(), out.cast());
        }
    }
}

/// One chain for each of `rows` rows and 16 columns of each of `strips` strips.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Product {
    /// The first row's operands. Rows lie one segment apart.
    pub x: *const f32,
    pub rows: usize,
    /// The chain passes through `runs` sets of `strips` strips, for `steps` steps in each. Those make whole blocks of
    /// 16 operands.
    pub w: *const Strip,
    pub strips: usize,
    pub runs: usize,
    pub steps: usize,
    /// Bytes to prefetch from each strip's `ahead`.
    pub ahead: usize,
    pub out: *mut f32,
    pub out_stride: usize,
    pub finish: Finish,
}

/// A kernel's share of a [`Product`]: `x`, `w`, `out` and the factors start at its own first row and strip.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub product: Product,
    /// Where this tile's prefetching starts, and how far it moves at each step.
    pub ahead_start: usize,
    pub ahead_step: usize,
}

pub(super) type Kernel = unsafe fn(&Tile);

/// The kernels `$kernel::<.., ROWS, STRIPS>` for tiles of 1, 2 and 4 strips, with the listed counts of rows.
macro_rules! table {
    ($kernel:ident $generics:tt; $($strips:literal: [$($rows:literal)*]),*) => {
        [$(vec![$(table!(@one $kernel $generics $rows $strips)),*]),*]
    };
    (@one $kernel:ident [$($generic:tt),*] $rows:literal $strips:literal) => {
        $kernel::<$($generic,)* $rows, $strips> as $crate::cpu::dot::tile::Kernel
    };
}
pub(super) use table;

/// The token of an instruction set, which a kernel's plain function pointer can't carry.
pub(super) trait Token: fearless_simd::Simd {
    /// # Safety
    /// The CPU must have the instruction set.
    unsafe fn assume() -> Self;
}

macro_rules! token {
    ($arch:literal, $token:ty) => {
        #[cfg(target_arch = $arch)]
        impl Token for $token {
            #[inline(always)]
            unsafe fn assume() -> Self {
                // SAFETY: the caller's promise.
                unsafe { Self::assume_supported() }
            }
        }
    };
}
token!("x86_64", fearless_simd::x86::Avx2);
token!("x86_64", fearless_simd::x86::Avx512);
token!("aarch64", fearless_simd::aarch64::Neon);
