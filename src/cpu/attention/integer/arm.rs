//! The instructions of 64-bit Arm. Both factors of its dot products are signed, or both are unsigned.

use std::arch::aarch64::*;
use std::mem::transmute;

use fearless_simd::aarch64::Neon;

use super::products::{Instructions, Products, products};
use crate::cpu::integer::arm::{by_quarters, sdot};
use crate::cpu::simd::*;

pub const NEON: Products = products!(Neon, Pairs, "neon");
pub const NEON_DOT: Products = products!(Neon, Dot, "neon,dotprod");

type Words = u32x16<Neon>;

struct Pairs;

impl Instructions<Neon> for Pairs {
    const DEPTH: usize = 2;

    /// A product is at most 255 * 128 in magnitude, so it fits 16 bits.
    #[inline(always)]
    unsafe fn dot<const VALUES: bool>(sums: Words, x: Words, steps: Words) -> Words {
        // SAFETY: the caller's promise.
        unsafe {
            by_quarters!(|sums, x, steps| {
                vpadalq_s16(sums, vmulq_s16(vreinterpretq_s16_s32(x), vreinterpretq_s16_s32(steps)))
            })
        }
    }
}

struct Dot;

/// Rust's intrinsic for this instruction isn't stable.
#[inline]
#[target_feature(enable = "dotprod")]
fn udot(mut sums: int32x4_t, x: int32x4_t, steps: int32x4_t) -> int32x4_t {
    // SAFETY: this function has the feature, and the instruction touches only these registers.
    unsafe {
        std::arch::asm!(
            "udot {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sums, in(vreg) x, in(vreg) steps,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl Instructions<Neon> for Dot {
    const UNSIGNED_VALUES: bool = true;

    #[inline(always)]
    unsafe fn dot<const VALUES: bool>(sums: Words, x: Words, steps: Words) -> Words {
        // SAFETY: the caller's promise.
        unsafe { by_quarters!(|sums, x, steps| if VALUES { udot(sums, x, steps) } else { sdot(sums, x, steps) }) }
    }
}
