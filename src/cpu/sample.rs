//! The sampler, with no sort.
//!
//! Top-k and top-p each keep a prefix of the ranking, and one token describes a prefix. Top-k finds that token by
//! selection. Top-p never needs it: if the winner of a longer prefix lies in the nucleus, it is the nucleus's winner
//! too, and if it doesn't, the search repeats on the tokens before it.

use std::f32::consts::LN_2;

use super::isa::vectorize;
use super::memory::with_scratch;
use super::reduce::{max, position};
use super::simd::*;
use super::softmax::total;
use super::{Cpu, noise};
use crate::numerics::digest::Digest;
use crate::numerics::math::log;
use crate::numerics::noise::gumbel;
use crate::ops::{Draw, Outcome, Pick, Readout, Tensor, WEIGHT_ONE};
use crate::reference::sample::{adjust, rank, scaled, weight};
use crate::{Error, Result};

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
    /// A few counting passes find the two neighbours in a sorted sample that bracket the last of them, and only the
    /// tokens between those are selected among.
    #[inline(always)]
    fn top<S: Simd>(simd: S, logits: &[f32], count: usize) -> Self {
        let key = |token: usize| u64::from(rank(logits[token], token).0) << 32 | token as u64;
        let before = |key: u64| Self { logit: logits[key as u32 as usize], end: key as u32 as usize };
        let stride = (logits.len() / 256) | 1;
        let mut sample: Vec<u64> = (0..logits.len()).step_by(stride).map(key).collect();
        sample.sort_unstable();

        let (mut inner, mut outer) = (Self { logit: f32::INFINITY, end: 0 }, Self { end: logits.len(), ..Self::ALL });
        let (mut untried, mut guess, mut inside) = (0..sample.len(), count / stride, 0);
        while !untried.is_empty() {
            guess = guess.clamp(untried.start, untried.end - 1);
            let (prefix, mut sizes) = (before(sample[guess]), i32x16::splat(simd, 0));
            for start in (0..logits.len()).step_by(WIDTH) {
                sizes = prefix.members(simd, logits, start).select(sizes + 1, sizes);
            }
            let size = sizes.reduce_sum() as usize;
            if size < count {
                (inner, inside, untried.start) = (prefix, size, guess + 1);
            } else {
                (outer, untried.end) = (prefix, guess);
            }
            guess = (guess * stride + count).saturating_sub(size) / stride;
        }

        let mut bracket = Vec::new();
        for start in (0..logits.len()).step_by(WIDTH) {
            if load(simd, logits, start, f32::NAN).simd_ge(outer.logit).any_true() {
                let between = outer.members(simd, logits, start) & !inner.members(simd, logits, start);
                bracket.extend(set_lanes(between, start).map(key));
            }
        }
        let last = before(*bracket.select_nth_unstable(count - inside - 1).1);
        Self { end: last.end + 1, ..last }
    }
}

impl Cpu {
    pub(super) fn read_rows(&mut self, logits: &Tensor, readouts: &[Readout]) -> Vec<Result<Outcome>> {
        let (vectors, cols) = (self.vectors, logits.shape.cols);
        self.team.map(readouts.len(), cols, |row| {
            with_scratch(
                [cols, cols.div_ceil(WIDTH) * size_of::<Entry>() / 4],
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
fn read_out<S: Simd>(simd: S, logits: &[f32], readout: &Readout, scratch: [&mut [f32]; 2]) -> Result<Outcome> {
    let max = finite_max(simd, logits)?;
    let token = match &readout.pick {
        Pick::Given(token) => *token as usize,
        Pick::Sample(draw) => {
            let [adjusted, entries] = scratch;
            let (logits, max) = if draw.changes_logits() {
                adjusted.copy_from_slice(logits);
                adjust(adjusted, draw);
                (&*adjusted, finite_max(simd, adjusted)?)
            } else {
                (logits, max)
            };
            let best = position(simd, logits, max);
            let mut race = Race { logits, best, draw, vectors: Vec::new(), entries: bytemuck::cast_slice_mut(entries) };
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

/// Sixteen consecutive tokens of which some are in a race.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Entry {
    /// e^z for the scaled logit z. Only top-p needs it.
    weights: [f32; WIDTH],
    /// No less than each token's score.
    bounds: [f32; WIDTH],
    words: [u32; WIDTH],
}

/// One Gumbel-max draw at a positive temperature.
struct Race<'a> {
    logits: &'a [f32],
    /// The first token in rank.
    best: usize,
    draw: &'a Draw,
    /// The vectors of tokens that can still matter, ascending: the number of each, and the index of its entry.
    vectors: Vec<[u32; 2]>,
    entries: &'a mut [Entry],
}

impl Race<'_> {
    #[inline(always)]
    fn run<S: Simd>(&mut self, simd: S) -> usize {
        let (top_k, len) = (self.draw.top_k as usize, self.logits.len());
        let mut prefix = if (1..len).contains(&top_k) { Prefix::top(simd, self.logits, top_k) } else { Prefix::ALL };
        let nucleus = self.draw.top_p < Draw::ALL;
        self.enter(simd, prefix, nucleus);
        let needed = if nucleus { self.draw.top_p_weight(self.narrow_to(simd, prefix)).max(1) } else { 0 };
        loop {
            let winner = self.winner(simd, prefix);
            prefix = Prefix { logit: self.logits[winner], end: winner };
            if !nucleus || winner == self.best || self.narrow_to(simd, prefix) < needed {
                return winner;
            }
        }
    }

    /// Makes the entries. Gumbel noise is at most -ln v for the uniform v, and the bits of a float, read as an
    /// integer, are at most its logarithm.
    #[inline(always)]
    fn enter<S: Simd>(&mut self, simd: S, prefix: Prefix, nucleus: bool) {
        let (max, temperature) = (f64::from(self.logits[self.best]), self.draw.temperature);
        // Top-p counts the weight of tokens that min-p then drops.
        let least_weight = if nucleus { 1 } else { self.draw.min_weight };
        let lowest_z = log(least_weight as f32 / WEIGHT_ONE as f32) - MARGIN;
        let lowest = ((max + temperature * f64::from(lowest_z)) as f32).next_down().max(prefix.logit);
        self.vectors.resize(self.entries.len(), [0; 2]);
        let mut count = 0;
        for vector in 0..self.entries.len() {
            self.vectors[count] = [vector as u32, count as u32];
            count += usize::from(load(simd, self.logits, vector * WIDTH, f32::NAN).simd_ge(lowest).any_true());
        }
        self.vectors.truncate(count);

        for (vectors, entries) in self.vectors.chunks(WIDTH).zip(self.entries.chunks_mut(WIDTH)) {
            let numbers = u32x16::from_fn(simd, |lane| vectors.get(lane).map_or(0, |[vector, _]| *vector));
            let noise = noise::words(self.draw.key, self.draw.position, numbers);
            for ((&[vector, _], entry), &words) in vectors.iter().zip(entries).zip(&noise) {
                let (low, high) = load(simd, self.logits, vector as usize * WIDTH, f32::NEG_INFINITY).widen();
                let z = ((low - max) / temperature).narrow((high - max) / temperature);
                let halved: f32x16<S> = (words >> 1).cast_signed().to_float();
                let exponent: f32x16<S> = halved.to_bits().cast_signed().to_float();
                let most_noise = exponent.mul_add_precise(-LN_2 / 8_388_608.0, LN_2 * (127.0 + 31.0) + MARGIN);
                (entry.bounds, entry.words) = ((z + most_noise).to_array(), words.to_array());
                if nucleus {
                    entry.weights = exp(z).to_array();
                }
            }
        }
    }

    /// The winner among the tokens of a prefix that min-p keeps.
    #[inline(always)]
    fn winner<S: Simd>(&self, simd: S, prefix: Prefix) -> usize {
        let [_, entry] =
            self.vectors[self.vectors.partition_point(|&[vector, _]| (vector as usize) < self.best / WIDTH)];
        let (mut winner, mut highest) = (self.best, gumbel(self.entries[entry as usize].words[self.best % WIDTH]));
        for &[vector, entry] in &self.vectors {
            let (entry, start) = (&self.entries[entry as usize], vector as usize * WIDTH);
            let contenders = f32x16::load_array_ref(simd, &entry.bounds).simd_ge(highest);
            if contenders.any_true() {
                for token in set_lanes(contenders & prefix.members(simd, self.logits, start), start) {
                    let z = scaled(self.logits[token], self.logits[self.best], self.draw.temperature);
                    let score = z + gumbel(entry.words[token % WIDTH]);
                    if rank(score, token) < rank(highest, winner) && weight(z) >= self.draw.min_weight {
                        (winner, highest) = (token, score);
                    }
                }
            }
        }
        winner
    }

    /// Drops the vectors with no token in a prefix, and returns its total weight. Each 40-bit weight is added as two
    /// halves, which 32-bit lanes hold for a while.
    #[inline(always)]
    fn narrow_to<S: Simd>(&mut self, simd: S, prefix: Prefix) -> u64 {
        const HALF: f32 = (1 << 20) as f32;
        const STRETCH: usize = 1024;
        let (vectors, mut kept, mut mass) = (&mut self.vectors[..], 0, 0);
        for first in (0..vectors.len()).step_by(STRETCH) {
            let (mut highs, mut lows) = (i32x16::splat(simd, 0), i32x16::splat(simd, 0));
            for index in first..vectors.len().min(first + STRETCH) {
                let [vector, entry] = vectors[index];
                let members = prefix.members(simd, self.logits, vector as usize * WIDTH);
                let weights = f32x16::load_array_ref(simd, &self.entries[entry as usize].weights);
                let scaled = members.select(weights * HALF, splat(simd, 0.0));
                let high = scaled.trunc();
                highs += high.to_int::<i32x16<S>>();
                lows += ((scaled - high) * HALF).to_int::<i32x16<S>>();
                vectors[kept] = [vector, entry];
                kept += usize::from(members.any_true());
            }
            mass += highs.iter().zip(lows.iter()).map(|(&high, &low)| ((high as u64) << 20) + low as u64).sum::<u64>();
        }
        self.vectors.truncate(kept);
        mass
    }
}
