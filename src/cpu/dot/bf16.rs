//! The `portable` chain on AVX-512's `vdpbf16ps`, which AMD's cores run at twice the rate of f32.

use fearless_simd::x86::Avx512;

use super::portable::{Step, Sums, chains};
use super::tile::{Kernel, Tile, table};
use crate::cpu::bf16_dot::dot;
use crate::cpu::simd::*;
use crate::numerics::SEGMENT;

struct Bf16Dot;

impl Step<Avx512> for Bf16Dot {
    const X_STEP: usize = 1;

    #[inline(always)]
    unsafe fn step<const ROWS: usize, const STRIPS: usize>(
        sums: &mut Sums<Avx512, ROWS, STRIPS>,
        x: *const f32,
        w: [*const u32; STRIPS],
    ) {
        let simd = sums[0][0].simd;
        let mut words = [u32x16::splat(simd, 0); STRIPS];
        for strip in 0..STRIPS {
            // SAFETY: the caller's promise.
            words[strip] = unsafe { read(simd, w[strip]) };
        }
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            unsafe {
                let x = splat(simd, *x.wrapping_add(row * SEGMENT / 2)).to_words();
                for strip in 0..STRIPS {
                    sums[strip] = dot(sums[strip], x, words[strip]);
                }
            }
        }
    }
}

/// Only for a CPU that passes [`is_available`](crate::cpu::bf16_dot::is_available).
pub(super) fn kernels() -> [Vec<Kernel>; 3] {
    table!(kernel[]; 1: [1 2 3 4 5 6 7 8], 2: [1 2 3 4 5 6 7 8 9 10 11 12], 4: [1 2 3 4 5 6])
}

#[target_feature(enable = "avx512bf16,avx512bitalg,avx512bw,avx512cd,avx512dq,avx512ifma,avx512vbmi,avx512vbmi2")]
#[target_feature(enable = "avx512vl,avx512vnni,avx512vpopcntdq,adx,aes,bmi1,bmi2,cmpxchg16b,fma,fxsr,gfni,lzcnt")]
#[target_feature(enable = "movbe,pclmulqdq,popcnt,rdrand,rdseed,sha,vaes,vpclmulqdq,xsave,xsavec,xsaveopt,xsaves")]
unsafe fn kernel<const ROWS: usize, const STRIPS: usize>(tile: &Tile) {
    // SAFETY: the features above are bf16 and those of the token, which must all be named for its operations to be
    // inlined. `Dot::multiply` passes a valid tile.
    unsafe { chains::<Avx512, Bf16Dot, ROWS, STRIPS>(Avx512::assume_supported(), tile) }
}
