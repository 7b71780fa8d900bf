//! Probes of what this CPU can do at most, for the benchmark. They share at most an instruction with the kernels that they judge.

use std::hint::black_box;
use std::time::{Duration, Instant};

use super::isa::{Isa, vectorize};
use super::memory::Region;
use super::simd::*;
use super::{Cpu, Encoding};
use crate::Result;
use crate::numerics::Operand;

const ROUNDS: usize = 1 << 21;
/// Far more than any cache holds.
const BUFFER_WORDS: usize = 1 << 27;
/// Long enough for the system to spread new threads over the cores.
const PROBE_TIME: Duration = Duration::from_millis(250);

impl Cpu {
    /// Floating-point operations a second from registers, and bytes a second from memory, on all threads.
    pub(super) fn ceilings(&mut self, operand: Operand) -> Result<[f64; 2]> {
        let (vectors, threads) = (self.vectors, self.team.threads());
        let paired = self.dots.of(operand).encoding == Encoding::Paired;
        // Enough independent chains to hide the instruction's latency, and few enough for the registers.
        let wide = matches!(self.isa, Isa::Avx512 | Isa::Avx512Bf16);
        let flops = threads * ROUNDS * WIDTH * if paired { 4 } else { 2 } * if wide { 16 } else { 6 };
        let arithmetic = self.best_seconds(|_| match vectors {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: operands are paired only on a CPU that has the instruction.
            super::Vectors::Avx512(simd) if paired => unsafe { bf16_chains(simd) },
            _ if wide => vectorize!(vectors, simd => chains::<_, 16>(simd, fma)),
            _ => vectorize!(vectors, simd => chains::<_, 6>(simd, fma)),
        });

        let flops = if operand == Operand::Int8 { self.integer_ceiling(8) } else { flops as f64 / arithmetic };

        let (buffer, share) =
            (Region::new(BUFFER_WORDS, "measuring bandwidth")?, BUFFER_WORDS / threads / WIDTH * WIDTH);
        // SAFETY: each thread has its own share of the buffer. Pages that were never written would all be one page.
        self.team.run(threads, |thread| unsafe { buffer.as_ptr().add(thread * share).write_bytes(1, share) });
        let memory = self.best_seconds(|thread| {
            vectorize!(vectors, simd => {
                let mut seen = u32x16::splat(simd, 0);
                for word in (thread * share..(thread + 1) * share).step_by(WIDTH) {
                    // SAFETY: the vector is in the buffer.
                    seen ^= unsafe { read(simd, buffer.as_ptr().add(word)) };
                }
                black_box(seen);
            })
        });
        Ok([flops, (4 * threads * share) as f64 / memory])
    }

    /// Integer operations a second on all threads, for weights of `bits`.
    pub(super) fn integer_ceiling(&mut self, bits: usize) -> f64 {
        let kernels = self.integers;
        (self.team.threads() * kernels.run_bare(bits)) as f64 / self.best_seconds(|_| _ = kernels.run_bare(bits))
    }

    fn best_seconds(&mut self, work: impl Fn(usize) + Sync) -> f64 {
        let (begun, mut best) = (Instant::now(), Duration::MAX);
        while best == Duration::MAX || begun.elapsed() < PROBE_TIME {
            let start = Instant::now();
            self.team.run(self.team.threads(), &work);
            best = best.min(start.elapsed());
        }
        best.as_secs_f64()
    }
}

#[inline(always)]
fn fma<S: Simd>(sum: f32x16<S>, x: f32x16<S>) -> f32x16<S> {
    x.mul_add_precise(x, sum)
}

#[inline(always)]
fn chains<S: Simd, const CHAINS: usize>(simd: S, step: impl Fn(f32x16<S>, f32x16<S>) -> f32x16<S>) {
    let x = black_box(splat(simd, f32::from_bits(0x3a83_3a83)));
    let mut sums = black_box([x; CHAINS]);
    for _ in 0..ROUNDS {
        for sum in &mut sums {
            *sum = step(*sum, x);
        }
    }
    black_box(sums);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512bf16")]
fn bf16_chains(simd: fearless_simd::x86::Avx512) {
    // SAFETY: this function has the feature.
    chains::<_, 16>(
        simd,
        #[inline(always)]
        |sum, x| unsafe { super::bf16_dot::dot(sum, x.to_bits(), x.to_bits()) },
    );
}
