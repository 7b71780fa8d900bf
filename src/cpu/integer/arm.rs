//! The integer steps of 64-bit Arm, with its dot product instruction and without.

use std::arch::aarch64::*;
use std::mem::transmute;

use fearless_simd::aarch64::Neon;
use fearless_simd::i16x32;

use super::Kernels;
use super::input::even_and_odd;
use super::tile::{Step, broadcast, family};
use crate::cpu::simd::*;

pub(super) const NEON: Kernels = signed(family!(Neon, Pairs, "neon", 4, every [4 1]));
pub(super) const NEON_DOT: Kernels = signed(family!(Neon, Sdot, "neon,dotprod", 6, every [6 2 1]));

const fn signed(bytes: super::Family) -> Kernels {
    Kernels { bytes, signed: true, small: None, wide: None, panels: &[] }
}

type Words = u32x16<Neon>;

/// Evaluates an expression of intrinsics for each quarter of the named vectors.
macro_rules! by_quarters {
    (|$($name:ident),*| $body:expr) => {{
        $(let $name = transmute::<[u32; WIDTH], [int32x4_t; 4]>($name.to_array());)*
        let mut quarters = [vdupq_n_s32(0); 4];
        for (index, quarter) in quarters.iter_mut().enumerate() {
            $(let $name = $name[index];)*
            *quarter = $body;
        }
        u32x16::load_array(Neon::assume_supported(), transmute::<[int32x4_t; 4], [u32; WIDTH]>(quarters))
    }};
}
pub(in crate::cpu) use by_quarters;

/// Two products of bytes add up in 16 bits, and neighbouring sums then go into the word.
struct Pairs;

impl Step<Neon> for Pairs {
    #[cfg_attr(optimised, inline(always))]
    unsafe fn weights(w: Words, _: *const u32) -> [Words; 2] {
        let [even, odd] = even_and_odd(w);
        [even.bitcast(), odd.bitcast()]
    }

    #[cfg_attr(optimised, inline(always))]
    unsafe fn step(sum: Words, [w_even, w_odd]: [Words; 2], x: *const u32) -> Words {
        // SAFETY: the caller's promise.
        unsafe {
            let [x_even, x_odd] = even_and_odd(broadcast(sum.simd, x));
            let pairs: Words =
                (x_even * w_even.bitcast::<i16x32<Neon>>() + x_odd * w_odd.bitcast::<i16x32<Neon>>()).bitcast();
            by_quarters!(|sum, pairs| vpadalq_s16(sum, vreinterpretq_s16_s32(pairs)))
        }
    }
}

struct Sdot;

/// Rust's intrinsic for this instruction isn't stable.
#[inline]
#[target_feature(enable = "dotprod")]
pub(in crate::cpu) fn sdot(mut sum: int32x4_t, w: int32x4_t, x: int32x4_t) -> int32x4_t {
    // SAFETY: this function has the feature, and the instruction touches only these registers.
    unsafe {
        std::arch::asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sum, in(vreg) w, in(vreg) x,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

impl Step<Neon> for Sdot {
    #[cfg_attr(optimised, inline(always))]
    unsafe fn step(sum: Words, [w, _]: [Words; 2], x: *const u32) -> Words {
        // SAFETY: the caller's promise.
        unsafe {
            let x = broadcast(sum.simd, x);
            by_quarters!(|sum, w, x| sdot(sum, w, x))
        }
    }
}
