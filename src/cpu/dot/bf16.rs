//! The `portable` chain on AVX-512's `vdpbf16ps`, which AMD's cores run at twice the rate of f32.
//!
//! The instruction is two chained FMAs, the high half of each word first. It flushes subnormals, which the operand
//! floor keeps from arising.

use std::arch::x86_64::{__cpuid, __m512, __m512bh, _mm512_dpbf16_ps};
use std::mem::transmute;
use std::sync::OnceLock;

use fearless_simd::x86::Avx512;

use super::portable::{Step, Sums, chains};
use super::{Kernel, Tile, table};
use crate::cpu::DefaultFloats;
use crate::cpu::simd::*;
use crate::numerics::SEGMENT;

struct Bf16Dot;

impl Step<Avx512> for Bf16Dot {
    const X_STEP: usize = 1;

    #[inline(always)]
    unsafe fn step<const ROWS: usize, const STRIPS: usize>(
        sums: &mut Sums<Avx512, ROWS, STRIPS>,
        x: *const f32,
        w: [u32x16<Avx512>; STRIPS],
    ) {
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            unsafe {
                let x = splat(w[0].simd, *x.wrapping_add(row * SEGMENT / 2)).to_bits();
                for strip in 0..STRIPS {
                    sums[strip] = dot(sums[strip], x, w[strip]);
                }
            }
        }
    }
}

/// # Safety
/// The CPU must have AVX-512 BF16.
#[inline(always)]
pub unsafe fn dot(sum: f32x16<Avx512>, x: u32x16<Avx512>, w: u32x16<Avx512>) -> f32x16<Avx512> {
    // SAFETY: the caller's promise; any 64 bytes are a valid vector.
    unsafe {
        let (x, w) = (transmute::<[u32; 16], __m512bh>(x.to_array()), transmute::<[u32; 16], __m512bh>(w.to_array()));
        _mm512_dpbf16_ps(__m512::from(sum), x, w).simd_into(sum.simd)
    }
}

/// Only for a CPU that passes [`has_bf16_dot`].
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

/// Whether f32 FMAs are faster here. Intel's cores issue four of those in the time of this instruction, which does two.
pub fn is_slow() -> bool {
    // A hypervisor traps `cpuid`, so it is asked once.
    static INTEL: OnceLock<bool> = OnceLock::new();
    *INTEL.get_or_init(|| __cpuid(0).ebx.to_le_bytes() == *b"Genu")
}

/// Whether this CPU has the instruction, and it rounds as two FMAs do. The manuals say that it does, but a mistake
/// here would silently change every logit.
pub fn has_bf16_dot(simd: Avx512) -> bool {
    static VERDICT: OnceLock<bool> = OnceLock::new();
    // SAFETY: the feature is detected first.
    *VERDICT.get_or_init(|| is_x86_feature_detected!("avx512bf16") && unsafe { equals_two_fmas(simd) })
}

#[target_feature(enable = "avx512bf16")]
fn equals_two_fmas(simd: Avx512) -> bool {
    let _floats = DefaultFloats::enter();
    let mut noise = blake3::Hasher::new().finalize_xof();
    // Exponents from -15 to 0 make most steps round, and many cancel.
    let mut draw = || {
        let mut words = [0u32; WIDTH];
        noise.fill(bytemuck::cast_slice_mut(&mut words));
        (u32x16::load_array(simd, words) & 0x87ff_87ff) | 0x3800_3800
    };
    let mut sum = splat(simd, 0.0);
    (0..256).all(|_| {
        let (x, w) = (draw(), draw());
        let ([x_first, x_second], [w_first, w_second]) = (unpair(x), unpair(w));
        let expected = x_second.mul_add_precise(w_second, x_first.mul_add_precise(w_first, sum));
        // SAFETY: this function has the feature.
        sum = unsafe { dot(sum, x, w) };
        sum.to_bits().simd_eq(expected.to_bits()).all_true()
    })
}
