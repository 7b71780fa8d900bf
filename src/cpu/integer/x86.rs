//! The integer steps of x86. VNNI has one instruction for a step. AVX2 has three ways to do without it.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::{offset_of, transmute};

use fearless_simd::x86::{Avx2, Avx512};

use super::Kernels;
use super::expand::Vector;
use super::input::WideRecord;
use super::pack::BLOCK_STEPS;
use super::panel::panel_kernels;
use super::tile::{Step, broadcast, family};
use crate::cpu::simd::*;
use crate::numerics::math::ROUNDER;

/// Calls the macro `$then` with an instruction set's token, `$step`, and all the features that its kernels need.
macro_rules! with_features {
    (avx2, $then:ident, $step:ty $(, $($rest:tt)*)?) => {
        $then!(Avx2, $step, "avx2,bmi1,bmi2,cmpxchg16b,f16c,fma,fxsr,lzcnt,movbe,popcnt,xsave" $(, $($rest)*)?)
    };
    (avx_vnni, $then:ident, $step:ty $(, $($rest:tt)*)?) => {
        $then!(Avx2, $step, "avxvnni,avx2,bmi1,bmi2,cmpxchg16b,f16c,fma,fxsr,lzcnt,movbe,popcnt,xsave" $(, $($rest)*)?)
    };
    (avx512, $then:ident, $step:ty $(, $($rest:tt)*)?) => {
        $then!(
            Avx512,
            $step,
            "adx,aes,avx512bitalg,avx512bw,avx512cd,avx512dq,avx512f,avx512ifma,avx512vbmi,avx512vbmi2,avx512vl,avx512vnni,\
             avx512vpopcntdq,bmi1,bmi2,cmpxchg16b,fma,fxsr,gfni,lzcnt,movbe,pclmulqdq,popcnt,rdrand,rdseed,sha,vaes,\
             vpclmulqdq,xsave,xsavec,xsaveopt,xsaves"
            $(, $($rest)*)?
        )
    };
}
pub(in crate::cpu) use with_features;

pub(super) const AVX2: Kernels = Kernels {
    bytes: with_features!(
        avx2, family, Signs, 4,
        [(ANY, 32, [4 1]) (PLAIN, 32, [4 2 1]) (WHOLE, 32, [4 2 1])],
        [(ANY, 32, 4, true)]
    ),
    signed: true,
    small: Some(with_features!(
        avx2, family, Small, 6,
        [(ANY, 32, [4 1]) (ANY, 16, [4 1]) (PLAIN, 32, [6 4 2 1]) (NESTED, 32, [6 4 2 1]) (NESTED, 16, [6 4 2 1])],
        direct
    )),
    wide: Some(with_features!(avx2, family, Winograd, 4, [(PLAIN, 32, [4 1]) (WHOLE, 32, [4 1])], [])),
    panels: &[],
};

pub(super) const AVX_VNNI: Kernels = vnni(with_features!(avx_vnni, family, Vnni, 6, every [6 2 1]));

pub(super) const AVX512: Kernels = Kernels {
    panels: with_features!(
        avx512, panel_kernels, Vnni,
        (WHOLE, 32, 8, false, [6 4 2 1]) (PLAIN, 32, 8, false, [6 4 2 1])
        (NESTED, 32, 8, false, [6 4 2 1]) (NESTED, 16, 8, false, [6 4 2 1])
        (OFFSETS, 32, 8, false, [6 4 2 1]) (OFFSETS, 16, 8, false, [6 4 2 1])
        (PLAIN, 32, 4, false, [6 4 2 1]) (PLAIN, 32, 4, true, [6 4 2 1]) (PLAIN, 32, 5, false, [4 2 1])
        (OFFSETS, 32, 4, false, [6 4 2 1]) (OFFSETS, 32, 5, false, [4 2 1]) (NESTED, 16, 6, false, [4 2 1])
    ),
    ..vnni(
        with_features!(avx512, family, Vnni, 12, [(ANY, 32, [8 4 2 1]) (ANY, 16, [8 4 2 1]) (WHOLE, 32, [8 2 1])], []),
    )
};

const fn vnni(bytes: super::Family) -> Kernels {
    Kernels { bytes, signed: false, small: None, wide: None, panels: &[] }
}

type Words = u32x16<Avx2>;

/// Evaluates an expression of intrinsics for each half of the named vectors.
macro_rules! by_halves {
    (|$first:ident $(, $rest:ident)*| $body:expr) => {{
        let simd = $first.simd;
        let $first = transmute::<[u32; WIDTH], [__m256i; 2]>($first.to_array());
        $(let $rest = transmute::<[u32; WIDTH], [__m256i; 2]>($rest.to_array());)*
        let low = { let ($first, $($rest),*) = ($first[0], $($rest[0]),*); $body };
        let high = { let ($first, $($rest),*) = ($first[1], $($rest[1]),*); $body };
        u32x16::load_array(simd, transmute::<[__m256i; 2], [u32; WIDTH]>([low, high]))
    }};
}
pub(in crate::cpu) use by_halves;

/// Has a sum in a register here and now. The compiler would otherwise put off the additions, and spill their terms.
#[inline]
#[target_feature(enable = "avx2")]
pub(in crate::cpu) fn pin(mut sum: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

/// [`pin`] for AVX-512.
#[inline]
#[target_feature(enable = "avx512f")]
fn pin_512(mut sum: __m512i) -> __m512i {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {} */", inout(zmm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

type Halves = [__m256i; 2];

#[cfg_attr(optimised, inline(always))]
fn halves(words: Words) -> Halves {
    // SAFETY: any 64 bytes are valid as either. In a dev build, bytemuck's cast would go through the stack.
    unsafe { transmute::<Vector, Halves>(words.to_array()) }
}

#[cfg_attr(optimised, inline(always))]
fn joined(simd: Avx2, halves: Halves) -> Words {
    // SAFETY: as above.
    u32x16::load_array(simd, unsafe { transmute::<Halves, Vector>(halves) })
}

// The three steps of AVX2 use every register, so they are in assembly: even with pinned sums, the compiler spills. Each
// takes both halves of a strip in turns, which keeps the ports busier than one after the other does.

#[inline]
#[target_feature(enable = "avx2")]
fn add_small([mut low, mut high]: Halves, w: Halves, x: __m256i) -> Halves {
    // SAFETY: the instructions are AVX2's, and touch only these registers.
    unsafe {
        asm!(
            "vpmaddubsw {t}, {w0}, {x}", "vpmaddubsw {x}, {w1}, {x}",
            "vpaddw {low}, {low}, {t}", "vpaddw {high}, {high}, {x}",
            low = inout(ymm_reg) low, high = inout(ymm_reg) high, w0 = in(ymm_reg) w[0], w1 = in(ymm_reg) w[1],
            x = inout(ymm_reg) x => _, t = out(ymm_reg) _,
            options(nomem, nostack, preserves_flags),
        );
    }
    [low, high]
}

/// Both halves of a strip start from the same product.
#[inline]
#[target_feature(enable = "avx2")]
fn start_small(sums: __m256i, w: __m256i) -> Halves {
    let (low, high);
    // SAFETY: as above.
    unsafe {
        asm!(
            "vpmullw {low}, {low}, {w}", "vmovdqa {high}, {low}",
            low = inout(ymm_reg) sums => low, high = out(ymm_reg) high, w = in(ymm_reg) w,
            options(nomem, nostack, preserves_flags),
        );
    }
    [low, high]
}

#[inline]
#[target_feature(enable = "avx2")]
fn finish_small(mut sum: __m256i, sub_scale: __m256i) -> __m256i {
    // SAFETY: as above.
    unsafe {
        asm!(
            "vpmaddwd {sum}, {sum}, {sub_scale}",
            sum = inout(ymm_reg) sum, sub_scale = in(ymm_reg) sub_scale,
            options(nomem, nostack, preserves_flags),
        );
    }
    sum
}

#[inline]
#[target_feature(enable = "avx2")]
fn add_signs([mut low, mut high]: Halves, w: Halves, magnitudes: Halves, x: __m256i) -> Halves {
    // SAFETY: as above.
    unsafe {
        asm!(
            "vpsignb {t}, {x}, {w0}", "vpsignb {x}, {x}, {w1}",
            "vpmaddubsw {t}, {m0}, {t}", "vpmaddubsw {x}, {m1}, {x}",
            "vpmaddwd {t}, {t}, {ones}", "vpmaddwd {x}, {x}, {ones}",
            "vpaddd {low}, {low}, {t}", "vpaddd {high}, {high}, {x}",
            low = inout(ymm_reg) low, high = inout(ymm_reg) high, w0 = in(ymm_reg) w[0], w1 = in(ymm_reg) w[1],
            m0 = in(ymm_reg) magnitudes[0], m1 = in(ymm_reg) magnitudes[1], ones = in(ymm_reg) _mm256_set1_epi16(1),
            x = inout(ymm_reg) x => _, t = out(ymm_reg) _,
            options(nomem, nostack, preserves_flags),
        );
    }
    [low, high]
}

#[inline]
#[target_feature(enable = "avx2")]
fn add_winograd([mut low, mut high]: Halves, [even, odd]: [Halves; 2], [x_even, x_odd]: Halves) -> Halves {
    // SAFETY: as above.
    unsafe {
        asm!(
            "vpaddw {t}, {x}, {odd0}", "vpaddw {u}, {y}, {even0}", "vpaddw {x}, {x}, {odd1}", "vpaddw {y}, {y}, {even1}",
            "vpmaddwd {t}, {t}, {u}", "vpmaddwd {x}, {x}, {y}",
            "vpaddd {low}, {low}, {t}", "vpaddd {high}, {high}, {x}",
            low = inout(ymm_reg) low, high = inout(ymm_reg) high,
            even0 = in(ymm_reg) even[0], even1 = in(ymm_reg) even[1], odd0 = in(ymm_reg) odd[0], odd1 = in(ymm_reg) odd[1],
            x = inout(ymm_reg) x_even => _, y = inout(ymm_reg) x_odd => _, t = out(ymm_reg) _, u = out(ymm_reg) _,
            options(nomem, nostack, preserves_flags),
        );
    }
    [low, high]
}

#[cfg_attr(optimised, inline(always))]
fn dot_of_pairs(a: Words, b: Words) -> Words {
    // SAFETY: a vector of this type proves AVX2.
    unsafe { by_halves!(|a, b| _mm256_madd_epi16(a, b)) }
}

/// The bits of the f32 that equals each f16.
#[cfg_attr(optimised, inline(always))]
pub(super) fn from_f16(halves: &[u16; WIDTH]) -> Vector {
    // SAFETY: every vector instruction set of x86 here includes AVX2 and F16C.
    unsafe {
        let [low, high] = transmute::<[u16; WIDTH], [__m128i; 2]>(*halves);
        transmute::<[__m256; 2], Vector>([_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)])
    }
}

/// For [`Winograd`]: each step as its even and its odd weights, and for each `run` steps what its sum starts from.
#[target_feature(enable = "avx2")]
pub(super) fn widen(bytes: &[Vector], run: usize, out: &mut [[Vector; 2]], starts: &mut [Vector]) {
    let first = _mm256_set1_epi32(if run == BLOCK_STEPS { ROUNDER.to_bits() as i32 } else { 0 });
    let (mut corrections, out) = ([first; 2], out.as_chunks_mut::<BLOCK_STEPS>().0);
    for (block, bytes) in bytes.as_chunks::<BLOCK_STEPS>().0.iter().enumerate() {
        for step in 0..BLOCK_STEPS {
            let bytes: Halves = bytemuck::cast(bytes[step]);
            let (mut even, mut odd) = (bytes, bytes);
            for (half, correction) in corrections.iter_mut().enumerate() {
                // A multiplication widens the even bytes in one instruction, where shifts take two.
                even[half] = _mm256_maddubs_epi16(_mm256_set1_epi16(1), bytes[half]);
                odd[half] = _mm256_srai_epi16::<8>(bytes[half]);
                *correction = pin(_mm256_sub_epi32(*correction, _mm256_madd_epi16(even[half], odd[half])));
            }
            out[block][step] = bytemuck::cast([even, odd]);
        }
        if run == BLOCK_STEPS {
            starts[block] = bytemuck::cast(std::mem::replace(&mut corrections, [first; 2]));
        } else {
            starts[0] = bytemuck::cast(corrections);
        }
    }
}

/// `vpmaddubsw` on weights of up to 6 bits, summed in 16 bits. Sums may wrap on the way, but a run's total fits.
struct Small;

impl Step<Avx2> for Small {
    #[cfg_attr(optimised, inline(always))]
    unsafe fn first_step([w, _]: [Words; 2], x: *const u32) -> Words {
        // SAFETY: the caller's promise.
        unsafe {
            let x = broadcast(w.simd, x);
            by_halves!(|w, x| _mm256_maddubs_epi16(w, x))
        }
    }

    #[cfg_attr(optimised, inline(always))]
    unsafe fn step(sum: Words, [w, _]: [Words; 2], x: *const u32) -> Words {
        // SAFETY: the caller's promise.
        unsafe {
            let x = broadcast(sum.simd, x);
            joined(sum.simd, add_small(halves(sum), halves(w), halves(x)[0]))
        }
    }

    #[cfg_attr(optimised, inline(always))]
    unsafe fn start(sums: Words, w: Words) -> Words {
        // SAFETY: the caller's promise.
        unsafe { joined(w.simd, start_small(halves(sums)[0], halves(w)[0])) }
    }

    /// Its sub-scales are pairs.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn finish(sum: Words, sub_scale: Option<Words>) -> Words {
        let sub_scale = sub_scale.unwrap_or(u32x16::splat(sum.simd, 0x1_0001));
        // SAFETY: the caller's promise.
        unsafe { by_halves!(|sum, sub_scale| finish_small(sum, sub_scale)) }
    }

    #[cfg_attr(optimised, inline(always))]
    unsafe fn dot_of_pairs(a: Words, b: Words) -> Words {
        dot_of_pairs(a, b)
    }
}

/// `vpmaddubsw` would saturate on weights of 8 bits plus 128. It can't on their magnitudes, with the signs moved to x.
struct Signs;

impl Step<Avx2> for Signs {
    #[cfg_attr(optimised, inline(always))]
    unsafe fn weights(w: Words, _: *const u32) -> [Words; 2] {
        // SAFETY: the caller's promise.
        unsafe { [w, by_halves!(|w| _mm256_abs_epi8(w))] }
    }

    #[cfg_attr(optimised, inline(always))]
    unsafe fn step(sum: Words, [w, magnitudes]: [Words; 2], x: *const u32) -> Words {
        // SAFETY: the caller's promise.
        unsafe {
            let x = broadcast(sum.simd, x);
            joined(sum.simd, add_signs(halves(sum), halves(w), halves(magnitudes), halves(x)[0]))
        }
    }
}

/// Winograd's inner product: `(x0 + w1)(x1 + w0)` is `x0 w0 + x1 w1`, plus `x0 x1` and `w0 w1`, which are known ahead
/// and start the run. It trades half the multiplications for additions, which more ports can do.
///
/// A run of 32 inputs starts from the bits of [`ROUNDER`] as well, and is small enough to stay in that float's fraction.
/// One addition of floats then both converts its sum and takes away `x0 x1`.
struct Winograd;

impl Step<Avx2> for Winograd {
    const ROW_WORDS: usize = size_of::<WideRecord>() / 4;
    const VECTORS: usize = 2;

    #[cfg_attr(optimised, inline(always))]
    unsafe fn weights(even: Words, address: *const u32) -> [Words; 2] {
        // SAFETY: the caller's promise.
        unsafe { [even, read(even.simd, address.wrapping_add(WIDTH))] }
    }

    #[cfg_attr(optimised, inline(always))]
    unsafe fn step(sum: Words, [w_even, w_odd]: [Words; 2], x: *const u32) -> Words {
        // SAFETY: the caller's promise.
        unsafe {
            let x_even = broadcast(sum.simd, x);
            let x_odd = broadcast(sum.simd, x.wrapping_byte_add(offset_of!(WideRecord, odd)));
            joined(
                sum.simd,
                add_winograd(halves(sum), [halves(w_even), halves(w_odd)], [halves(x_even)[0], halves(x_odd)[0]]),
            )
        }
    }

    #[cfg_attr(optimised, inline(always))]
    unsafe fn start(x_correction: Words, w_correction: Words) -> Words {
        x_correction + w_correction
    }

    #[cfg_attr(optimised, inline(always))]
    unsafe fn plain_floats(sum: Words, x_correction: *const u32) -> f32x16<Avx2> {
        // SAFETY: the caller's promise.
        sum.bitcast::<f32x16<_>>() + unsafe { broadcast(sum.simd, x_correction) }.bitcast::<f32x16<_>>()
    }
}

/// `vpdpbusd`: unsigned weights times signed inputs.
struct Vnni;

impl Step<Avx2> for Vnni {
    #[cfg_attr(optimised, inline(always))]
    unsafe fn step(sum: Words, [w, _]: [Words; 2], x: *const u32) -> Words {
        // SAFETY: the caller's promise.
        unsafe {
            let x = broadcast(sum.simd, x);
            by_halves!(|sum, w, x| pin(_mm256_dpbusd_avx_epi32(sum, w, x)))
        }
    }

    #[cfg_attr(optimised, inline(always))]
    unsafe fn dot_of_pairs(a: Words, b: Words) -> Words {
        dot_of_pairs(a, b)
    }
}

impl Step<Avx512> for Vnni {
    #[cfg_attr(optimised, inline(always))]
    unsafe fn step(sum: u32x16<Avx512>, [w, _]: [u32x16<Avx512>; 2], x: *const u32) -> u32x16<Avx512> {
        // SAFETY: the caller's promise.
        unsafe { pin_512(_mm512_dpbusd_epi32(sum.into(), w.into(), broadcast(sum.simd, x).into())).simd_into(sum.simd) }
    }

    #[cfg_attr(optimised, inline(always))]
    unsafe fn dot_of_pairs(a: u32x16<Avx512>, b: u32x16<Avx512>) -> u32x16<Avx512> {
        // SAFETY: the caller's promise.
        unsafe { _mm512_madd_epi16(a.into(), b.into()).simd_into(a.simd) }
    }
}

/// VNNI's kernels on any CPU with AVX2, with the instruction written out as Intel's manual defines it.
#[cfg(test)]
pub(in crate::cpu) const VNNI_STAND_IN: Kernels = {
    struct StandIn;

    impl Step<Avx2> for StandIn {
        #[inline(never)]
        unsafe fn step(sum: Words, [w, _]: [Words; 2], x: *const u32) -> Words {
            // SAFETY: the caller's promise.
            let (x, w): ([i8; 4], [[u8; 4]; WIDTH]) = (unsafe { *x.cast() }, bytemuck::cast(w.to_array()));
            let dot = |w: [u8; 4]| w.iter().zip(x).map(|(&w, x)| i32::from(w) * i32::from(x)).sum::<i32>() as u32;
            sum + u32x16::load_array(sum.simd, w.map(dot))
        }
    }
    vnni(with_features!(avx2, family, StandIn, 2, every [2 1]))
};
