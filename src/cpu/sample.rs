//! The sampler, with no sort.
//!
//! Top-k and top-p each keep a prefix of the ranking, and one token describes a prefix. Top-k finds that token by
//! selection. Top-p never needs it: if the winner of a longer prefix lies in the nucleus, it is the nucleus's winner
//! too, and if it doesn't, the search repeats on the tokens before it.

use std::f32::consts::LN_2;

use rand_chacha::rand_core::Rng;

use super::Cpu;
use super::isa::vectorize;
use super::memory::with_scratch;
use super::reduce::{max, position};
use super::simd::*;
use super::softmax::total;
use crate::numerics::digest::Digest;
use crate::numerics::math::log;
use crate::numerics::noise::gumbel;
use crate::ops::{Draw, Outcome, Pick, Readout, Tensor, WEIGHT_ONE};
use crate::reference::sample::{adjust, rank, weight};
use crate::{Error, Result};

/// Words that the generator makes at a time.
const NOISE_BLOCK: usize = 64;
/// Far more than the error of `exp`, `log` and `gumbel`. It keeps the vector tests that skip tokens on the safe side.
const MARGIN: f32 = 0.01;

/// The tokens that rank before token `end` would, if its logit were `logit`.
#[derive(Clone, Copy)]
struct Prefix {
    logit: f32,
    end: usize,
}

impl Prefix {
    /// Every token that isn't masked.
    const ALL: Self = Self { logit: f32::NEG_INFINITY, end: 0 };

    /// Which of the 16 tokens from `start` belong to it.
    #[inline(always)]
    fn members<S: Simd>(self, simd: S, logits: &[f32], start: usize) -> mask32x16<S> {
        let values = load(simd, logits, start, f32::NAN);
        values.simd_gt(self.logit) | (values.simd_eq(self.logit) & count_from(simd, start).simd_lt(self.end as i32))
    }

    /// The first `count` tokens, for a count from 1 to all.
    ///
    /// A sample of the logits brackets the last of them, so only the few tokens inside the bracket are selected among.
    #[inline(always)]
    fn top<S: Simd>(simd: S, logits: &[f32], count: usize) -> Self {
        let stride = (logits.len() / 512) | 1;
        let mut sample: Vec<(u32, usize)> = (0..logits.len()).step_by(stride).map(|i| rank(logits[i], i)).collect();
        let (expected, last) = (count / stride, sample.len() - 1);
        let mut spread = 3 + 3 * expected.min(last.saturating_sub(expected)).isqrt();
        loop {
            let mut before = |place: usize| {
                let token = sample.select_nth_unstable(place).1.1;
                Self { logit: logits[token], end: token }
            };
            let inner = expected.checked_sub(spread).map_or(Self { logit: f32::INFINITY, end: 0 }, &mut before);
            let outer = if expected + spread <= last {
                before(expected + spread)
            } else {
                Self { end: logits.len(), ..Self::ALL }
            };
            let (mut above, mut bracket) = (0, Vec::new());
            for start in (0..logits.len()).step_by(WIDTH) {
                let inside = inner.members(simd, logits, start);
                above += inside.to_bitmask().count_ones() as usize;
                for token in set_lanes(outer.members(simd, logits, start) & !inside, start) {
                    bracket.push(u64::from(rank(logits[token], token).0) << 32 | token as u64);
                }
            }
            if above < count && count <= above + bracket.len() {
                let token = *bracket.select_nth_unstable(count - above - 1).1 as u32 as usize;
                return Self { logit: logits[token], end: token + 1 };
            }
            spread *= 4;
        }
    }
}

impl Cpu {
    pub(super) fn read_rows(&mut self, logits: &Tensor, readouts: &[Readout]) -> Vec<Result<Outcome>> {
        let (vectors, cols) = (self.vectors, logits.shape.cols);
        self.team.map(readouts.len(), cols, |row| {
            with_scratch(
                [cols.next_multiple_of(NOISE_BLOCK); 4],
                |scratch| vectorize!(vectors, simd => read_out(simd, logits.row(row), &readouts[row], scratch)),
            )
        })
    }
}

#[inline(always)]
fn finite_max<S: Simd>(simd: S, logits: &[f32]) -> Result<f32> {
    Some(max(simd, logits)).filter(|max| max.is_finite()).ok_or(Error::Logits)
}

#[inline(always)]
fn read_out<S: Simd>(simd: S, logits: &[f32], readout: &Readout, scratch: [&mut [f32]; 4]) -> Result<Outcome> {
    let max = finite_max(simd, logits)?;
    let token = match &readout.pick {
        Pick::Given(token) => *token as usize,
        Pick::Sample(draw) => {
            let [adjusted, z, bounds, words] = scratch;
            let (logits, max) = if draw.adjustments.is_empty() {
                (logits, max)
            } else {
                let adjusted = &mut adjusted[..logits.len()];
                adjusted.copy_from_slice(logits);
                adjust(adjusted, draw);
                (&*adjusted, finite_max(simd, adjusted)?)
            };
            let best = position(simd, logits, max);
            let mut race = Race { logits, best, draw, z, bounds, words: bytemuck::cast_slice_mut(words) };
            if draw.temperature == 0.0 { best } else { race.run(simd) }
        }
    };

    let mut top = Vec::new();
    if readout.top_logprobs > 0 {
        let prefix = Prefix::top(simd, logits, readout.top_logprobs.min(logits.len()));
        for start in (0..logits.len()).step_by(WIDTH) {
            top.extend(set_lanes(prefix.members(simd, logits, start), start));
        }
        top.sort_unstable_by_key(|&token| rank(logits[token], token));
    }
    let log_total = log(total(simd, logits, max));
    let logprob = |token: usize| logits[token] - max - log_total;
    Ok(Outcome {
        token: token as u32,
        logprob: logprob(token),
        top_logprobs: top.into_iter().map(|token| (token as u32, logprob(token))).collect(),
        digest: readout.digest.then(|| Digest::of_logits(logits)),
    })
}

/// One Gumbel-max draw at a positive temperature.
struct Race<'a> {
    logits: &'a [f32],
    /// The first token in rank.
    best: usize,
    draw: &'a Draw,
    /// Scaled logits; -inf outside the top k.
    z: &'a mut [f32],
    /// No less than each token's score, and -inf for most of those that min-p drops.
    bounds: &'a mut [f32],
    /// The noise of each token with a finite bound.
    words: &'a mut [u32],
}

impl Race<'_> {
    #[inline(always)]
    fn run<S: Simd>(&mut self, simd: S) -> usize {
        let (top_k, len) = (self.draw.top_k as usize, self.logits.len());
        let mut prefix = if (1..len).contains(&top_k) { Prefix::top(simd, self.logits, top_k) } else { Prefix::ALL };
        self.scale(simd, prefix);
        self.bound(simd);
        let all = self.draw.top_p == Draw::ALL;
        let needed = if all { 0 } else { self.draw.top_p_weight(self.mass(simd, prefix)).max(1) };
        loop {
            let winner = self.winner(simd, prefix);
            prefix = Prefix { logit: self.logits[winner], end: winner };
            if all || winner == self.best || self.mass(simd, prefix) < needed {
                return winner;
            }
        }
    }

    #[inline(always)]
    fn scale<S: Simd>(&mut self, simd: S, prefix: Prefix) {
        let (max, temperature) = (f64::from(self.logits[self.best]), self.draw.temperature);
        self.z.fill(f32::NEG_INFINITY);
        for start in (0..self.logits.len()).step_by(WIDTH) {
            let members = prefix.members(simd, self.logits, start);
            if members.any_true() {
                let (low, high) = load(simd, self.logits, start, 0.0).widen();
                let z = ((low - max) / temperature).narrow((high - max) / temperature);
                store(members.select(z, splat(simd, f32::NEG_INFINITY)), self.z, start);
            }
        }
    }

    /// Makes noise only for blocks that have a token in the race. Gumbel noise is at most -ln v for the uniform v, and
    /// the bits of a float, read as an integer, are at most its logarithm.
    #[inline(always)]
    fn bound<S: Simd>(&mut self, simd: S) {
        let lowest = log(self.draw.min_weight as f32 / WEIGHT_ONE as f32) - MARGIN;
        let (mut noise, mut noise_at) = (self.draw.key.words(self.draw.position), 0);
        for first in (0..self.z.len()).step_by(NOISE_BLOCK) {
            let z = &self.z[first..][..NOISE_BLOCK];
            let (bounds, words) = (&mut self.bounds[first..][..NOISE_BLOCK], &mut self.words[first..][..NOISE_BLOCK]);
            let mut any = mask32x16::splat(simd, false);
            for z in z.as_chunks().0 {
                any |= f32x16::load_array_ref(simd, z).simd_ge(lowest);
            }
            if any.any_true() {
                if noise_at != first {
                    noise.set_word_pos(first as u128);
                }
                noise.fill_bytes(bytemuck::cast_slice_mut(words));
                noise_at = first + NOISE_BLOCK;
            }
            for at in (0..NOISE_BLOCK).step_by(WIDTH) {
                let halved: f32x16<S> = (u32x16::from_slice(simd, &words[at..][..WIDTH]) >> 1).cast_signed().to_float();
                let exponent: f32x16<S> = halved.to_bits().cast_signed().to_float();
                let noise = exponent.mul_add_precise(-LN_2 / 8_388_608.0, LN_2 * (127.0 + 31.0) + MARGIN);
                let z = load(simd, z, at, 0.0);
                store(z.simd_ge(lowest).select(z + noise, splat(simd, f32::NEG_INFINITY)), bounds, at);
            }
        }
    }

    /// The winner among the tokens of a prefix that min-p keeps.
    #[inline(always)]
    fn winner<S: Simd>(&self, simd: S, prefix: Prefix) -> usize {
        let (mut winner, mut highest) = (self.best, self.z[self.best] + gumbel(self.words[self.best]));
        for start in (0..self.logits.len()).step_by(WIDTH) {
            let contenders = load(simd, self.bounds, start, 0.0).simd_ge(highest);
            if contenders.any_true() {
                for token in set_lanes(contenders & prefix.members(simd, self.logits, start), start) {
                    let score = self.z[token] + gumbel(self.words[token]);
                    if rank(score, token) < rank(highest, winner) && weight(self.z[token]) >= self.draw.min_weight {
                        (winner, highest) = (token, score);
                    }
                }
            }
        }
        winner
    }

    /// The total weight of a prefix. Each 40-bit weight is added as two halves, which 32-bit lanes hold for a while.
    #[inline(always)]
    fn mass<S: Simd>(&self, simd: S, prefix: Prefix) -> u64 {
        const HALF: f32 = (1 << 20) as f32;
        const STRETCH: usize = 1024 * WIDTH;
        let mut mass = 0;
        for first in (0..self.logits.len()).step_by(STRETCH) {
            let (mut highs, mut lows) = (i32x16::splat(simd, 0), i32x16::splat(simd, 0));
            for start in (first..self.logits.len().min(first + STRETCH)).step_by(WIDTH) {
                let members = prefix.members(simd, self.logits, start);
                if members.any_true() {
                    let scaled = members.select(exp(load(simd, self.z, start, 0.0)) * HALF, splat(simd, 0.0));
                    let high = scaled.trunc();
                    highs += high.to_int::<i32x16<S>>();
                    lows += ((scaled - high) * HALF).to_int::<i32x16<S>>();
                }
            }
            mass += highs.iter().zip(lows.iter()).map(|(&high, &low)| ((high as u64) << 20) + low as u64).sum::<u64>();
        }
        mass
    }
}
