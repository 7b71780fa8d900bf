//! The instructions of x86: `vpmaddwd` in AVX2, and VNNI's `vpdpbusd`, whose first factor is unsigned.

use std::arch::x86_64::*;
use std::mem::transmute;

use fearless_simd::x86::{Avx2, Avx512};

use super::products::{Instructions, Products, products};
use crate::cpu::integer::x86::{by_halves, pin, with_features};
use crate::cpu::simd::*;

pub const AVX2: Products = with_features!(avx2, products, Pairs);
pub const AVX_VNNI: Products = with_features!(avx_vnni, products, Vnni);
pub const AVX512: Products = with_features!(avx512, products, Vnni);

struct Pairs;

impl Instructions<Avx2> for Pairs {
    const DEPTH: usize = 2;

    #[inline(always)]
    unsafe fn dot<const VALUES: bool>(sums: u32x16<Avx2>, x: u32x16<Avx2>, steps: u32x16<Avx2>) -> u32x16<Avx2> {
        // SAFETY: the caller's promise.
        unsafe { by_halves!(|sums, x, steps| pin(_mm256_add_epi32(sums, _mm256_madd_epi16(x, steps)))) }
    }
}

struct Vnni;

impl Instructions<Avx2> for Vnni {
    const UNSIGNED_KEYS: bool = true;

    #[inline(always)]
    unsafe fn dot<const VALUES: bool>(sums: u32x16<Avx2>, x: u32x16<Avx2>, steps: u32x16<Avx2>) -> u32x16<Avx2> {
        let (unsigned, signed) = if VALUES { (x, steps) } else { (steps, x) };
        // SAFETY: the caller's promise.
        unsafe { by_halves!(|sums, unsigned, signed| _mm256_dpbusd_avx_epi32(sums, unsigned, signed)) }
    }
}

impl Instructions<Avx512> for Vnni {
    const UNSIGNED_KEYS: bool = true;

    #[inline(always)]
    unsafe fn dot<const VALUES: bool>(
        sums: u32x16<Avx512>,
        x: u32x16<Avx512>,
        steps: u32x16<Avx512>,
    ) -> u32x16<Avx512> {
        let (unsigned, signed) = if VALUES { (x, steps) } else { (steps, x) };
        // SAFETY: the caller's promise.
        unsafe { _mm512_dpbusd_epi32(sums.into(), unsigned.into(), signed.into()).simd_into(sums.simd) }
    }
}

/// The kernels for bytes on any CPU with AVX2, with `vpdpbusd` written out as Intel's manual defines it.
#[cfg(test)]
pub const VNNI_STAND_IN: Products = {
    struct StandIn;

    impl Instructions<Avx2> for StandIn {
        const UNSIGNED_KEYS: bool = true;

        #[inline(never)]
        unsafe fn dot<const VALUES: bool>(sums: u32x16<Avx2>, x: u32x16<Avx2>, steps: u32x16<Avx2>) -> u32x16<Avx2> {
            let (unsigned, signed) = if VALUES { (x, steps) } else { (steps, x) };
            let (unsigned, signed): ([u8; 64], [i8; 64]) =
                (bytemuck::cast(unsigned.to_array()), bytemuck::cast(signed.to_array()));
            let lane =
                |lane| (4 * lane..4 * lane + 4).map(|i| i32::from(unsigned[i]) * i32::from(signed[i])).sum::<i32>();
            sums + u32x16::load_array(sums.simd, std::array::from_fn(|index| lane(index) as u32))
        }
    }
    with_features!(avx2, products, StandIn)
};
