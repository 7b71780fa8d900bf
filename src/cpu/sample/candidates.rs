//! The tokens that a draw at a positive temperature can give.

use std::f32::consts::LN_2;

use super::prefix::{Measure, Prefix, likeliest, sum_integers};
use crate::cpu::noise;
use crate::cpu::reduce::position;
use crate::cpu::simd::*;
use crate::numerics::math::log;
use crate::numerics::noise::gumbel;
use crate::ops::{Draw, Processed, WEIGHT_ONE};
use crate::reference::sample::{FRACTION_BITS, Total, rank, scaled, weight};

/// Far more than the error of `exp`, `log` and `gumbel`. It keeps the vector tests that skip tokens on the safe side.
const MARGIN: f32 = 0.01;
/// Less than any Gumbel noise, and so than the score of the likeliest token.
const LEAST_SCORE: f32 = -3.0;
/// The least top-p at which a draw without it is worth trying first.
const LIKELY: u64 = Draw::ALL / 3 * 2;

/// The vectors of a row that still hold a candidate, packed together in their order. So ties break as in the row, and
/// each filter leaves less for the next step to read. A place is an index among the packed logits.
pub(super) struct Candidates<'a> {
    draw: &'a Draw,
    max: f32,
    /// How many vectors there are.
    len: usize,
    /// The number of each in the row.
    numbers: &'a mut [u32],
    /// -inf where a token has dropped out.
    logits: &'a mut [f32],
    /// Room for an integer at each place.
    weights: &'a mut [f32],
    /// The sum of `weights`, while top-p has yet to be applied.
    unfiltered_total: Option<u64>,
}

impl<'a> Candidates<'a> {
    /// The lengths of the scratch memory for rows of `cols` logits.
    pub fn scratch(cols: usize) -> [usize; 3] {
        [cols.div_ceil(WIDTH), cols.next_multiple_of(WIDTH), cols.next_multiple_of(WIDTH)]
    }

    /// The tokens that top-k keeps, less most of those that are too light to count.
    #[inline(always)]
    pub fn new<S: Simd>(simd: S, row: &[f32], max: f32, draw: &'a Draw, scratch: [&'a mut [f32]; 3]) -> Self {
        let [numbers, logits, weights] = scratch;
        let numbers = bytemuck::cast_slice_mut(numbers);
        let mut candidates = Self { draw, max, len: 0, numbers, logits, weights, unfiltered_total: None };
        let has_top_p = draw.top_p < Draw::ALL;
        // Top-p counts the weight of tokens that min-p then drops.
        let mut prefix = candidates.that_may_weigh(if has_top_p { 1 } else { draw.min_weight });
        if (1..row.len()).contains(&(draw.top_k as usize)) {
            prefix = prefix.and(Prefix::reaching(simd, row, Measure::Count, draw.top_k.into()));
        }
        candidates.len = prefix.list_vectors(simd, row, candidates.numbers);
        for (vector, &number) in candidates.numbers[..candidates.len].iter().enumerate() {
            store(prefix.keep(simd, row, number as usize * WIDTH), candidates.logits, vector * WIDTH);
        }
        if has_top_p {
            candidates.weigh(simd);
        }
        candidates
    }

    /// A prefix that has every token of this weight or more, and few others.
    fn that_may_weigh(&self, weight: u64) -> Prefix {
        let lowest_z = f64::from(log(weight as f32 / WEIGHT_ONE as f32) - MARGIN);
        Prefix::above(((f64::from(self.max) + self.draw.temperature * lowest_z) as f32).next_down())
    }

    fn token(&self, place: usize) -> u32 {
        self.numbers[place / WIDTH] * WIDTH as u32 + (place % WIDTH) as u32
    }

    #[inline(always)]
    fn weigh<S: Simd>(&mut self, simd: S) {
        let (places, max, temperature) = (self.len * WIDTH, self.max, self.draw.temperature);
        let (logits, weights) = (&self.logits[..places], &mut self.weights[..places]);
        let total = sum_integers(
            simd,
            places,
            #[inline(always)]
            |start| {
                let whole = unrounded_weights(load(simd, logits, start, f32::NAN), max, temperature).trunc();
                store(whole, weights, start);
                whole
            },
        );
        self.unfiltered_total = Some(total);
    }

    /// The logits, their weights, and the weight that top-p keeps, unless it has been applied.
    fn nucleus(&self) -> Option<(&[f32], Measure<'_>, u64)> {
        let (places, total) = (self.len * WIDTH, self.unfiltered_total?);
        let needed = self.draw.top_p_weight(total).max(1);
        Some((&self.logits[..places], Measure::Weight(&self.weights[..places], total), needed))
    }

    /// Drops what top-p does, and most of what min-p does.
    #[inline(always)]
    pub fn apply_top_p<S: Simd>(&mut self, simd: S) {
        let Some((logits, weights, needed)) = self.nucleus() else { return };
        let nucleus = if needed <= WEIGHT_ONE {
            Prefix { logit: self.max, end: position(simd, logits, self.max) + 1 }
        } else {
            Prefix::reaching(simd, logits, weights, needed)
        };
        let prefix = nucleus.and(self.that_may_weigh(self.draw.min_weight));
        let kept = bytemuck::cast_slice_mut(self.weights);
        self.len = prefix.list_vectors(simd, &self.logits[..self.len * WIDTH], kept);
        for (vector, &old) in kept[..self.len].iter().enumerate() {
            store(prefix.keep(simd, self.logits, old as usize * WIDTH), self.logits, vector * WIDTH);
            self.numbers[vector] = self.numbers[old as usize];
        }
        self.unfiltered_total = None;
    }

    /// The token that the draw gives.
    ///
    /// A wide nucleus leaves a token in most vectors, so finding it would save no noise. The winner among all the
    /// candidates is likely to lie inside it, and is then its winner too.
    #[inline(always)]
    pub fn winner<S: Simd>(&mut self, simd: S) -> u32 {
        let is_wide = |(logits, weights, needed)| Prefix::estimated_len(logits, weights, needed) > self.len;
        let is_likely = self.draw.top_p >= LIKELY && self.draw.min_weight == 1;
        let mut puts_off_top_p = is_likely && self.nucleus().is_some_and(is_wide);
        loop {
            if !std::mem::take(&mut puts_off_top_p) {
                self.apply_top_p(simd);
            }
            let place = self.race(simd);
            let Some((logits, weights, needed)) = self.nucleus() else { return self.token(place) };
            if (Prefix { logit: logits[place], end: place }).size(simd, logits, weights) < needed {
                return self.token(place);
            }
        }
    }

    /// The place with the highest sum of z and Gumbel noise, among those that min-p keeps.
    ///
    /// Only a token whose bound reaches the highest score so far is scored. Gumbel noise is at most -ln v for the
    /// uniform v, and the bits of a float, read as an integer, are at most its logarithm.
    #[inline(always)]
    fn race<S: Simd>(&self, simd: S) -> usize {
        let (draw, mut winner, mut highest) = (self.draw, 0, LEAST_SCORE);
        // Halved logits can't overflow when they are subtracted, and too small a slope only loosens the bound.
        let slope = ((2.0 / draw.temperature) as f32).min(f32::MAX);
        for (first, numbers) in (0..).step_by(WIDTH * WIDTH).zip(self.numbers[..self.len].chunks(WIDTH)) {
            let lanes = u32x16::from_fn(simd, |lane| numbers.get(lane).copied().unwrap_or(0));
            let noise = noise::words(draw.key, draw.position, lanes);
            for (start, &words) in (first..).step_by(WIDTH).zip(&noise[..numbers.len()]) {
                let halved_words: f32x16<S> = (words >> 1).cast_signed().to_float();
                let exponent: f32x16<S> = halved_words.to_words().cast_signed().to_float();
                let most_noise = exponent.mul_add_precise(-LN_2 / 8_388_608.0, LN_2 * (127.0 + 31.0) + MARGIN);
                let half_gap = load(simd, self.logits, start, f32::NAN).mul_add_precise(0.5, -0.5 * self.max);
                let contenders = half_gap.mul_add_precise(slope, most_noise).simd_ge(highest);
                if contenders.any_true() {
                    for place in set_lanes(contenders, start) {
                        let z = scaled(self.logits[place], self.max, draw.temperature);
                        let score = z + gumbel(words.to_array()[place % WIDTH]);
                        if rank(score, place) < rank(highest, winner) && weight(z) >= draw.min_weight {
                            (winner, highest) = (place, score);
                        }
                    }
                }
            }
        }
        winner
    }

    /// The distribution of the draw, at `token` and at its `top` likeliest tokens. Top-p has been applied.
    #[inline(always)]
    pub fn processed<S: Simd>(&mut self, simd: S, token: u32, top: usize) -> Processed {
        let likeliest = likeliest(simd, &self.logits[..self.len * WIDTH], top);
        let (total, last_survivor) = self.apply_min_p(simd);
        let log_total = total.log();
        let logprob =
            |place: usize| Total::logprob(scaled(self.logits[place], self.max, self.draw.temperature), log_total);
        let vector = self.numbers[..self.len].binary_search(&(token / WIDTH as u32));
        let listed = likeliest.into_iter().map(|place| (self.token(place), logprob(place)));
        Processed {
            logprob: vector.map_or(f32::NEG_INFINITY, |vector| logprob(vector * WIDTH + token as usize % WIDTH)),
            top_logprobs: listed.filter(|(_, logprob)| logprob.is_finite()).collect(),
            last_survivor,
        }
    }

    /// Leaves only the survivors. Returns their total, and the last of them in rank.
    #[inline(always)]
    fn apply_min_p<S: Simd>(&mut self, simd: S) -> (Total, u32) {
        let (places, max, temperature) = (self.len * WIDTH, self.max, self.draw.temperature);
        let (logits, fractions) = (&mut self.logits[..places], &mut self.weights[..places]);
        let nearest = self.draw.min_weight as f32;
        let min_weight = if (nearest as u64) < self.draw.min_weight { nearest.next_up() } else { nearest };
        let mut lowest = splat(simd, max);
        let wholes = sum_integers(
            simd,
            places,
            #[inline(always)]
            |start| {
                let values = load(simd, logits, start, f32::NAN);
                let weights = unrounded_weights(values, max, temperature);
                let survive = weights.simd_ge(min_weight);
                store(survive.select(values, splat(simd, f32::NEG_INFINITY)), logits, start);
                lowest = survive.select(lowest.min(values), lowest);
                let weights = survive.select(weights, splat(simd, 0.0));
                store((weights - weights.trunc()) * (1 << FRACTION_BITS) as f32, fractions, start);
                weights.trunc()
            },
        );
        let fractions = sum_integers(
            simd,
            places,
            #[inline(always)]
            |start| load(simd, fractions, start, 0.0),
        );

        let lowest = lowest.reduce_min();
        for start in (0..places).step_by(WIDTH).rev() {
            if let Some(last) = set_lanes(load(simd, logits, start, f32::NAN).simd_eq(lowest), start).last() {
                return (Total { wholes, fractions }, self.token(last));
            }
        }
        unreachable!("the likeliest token always survives")
    }
}

/// e^z * 2^40, for the scaled logits z.
#[inline(always)]
fn unrounded_weights<S: Simd>(logits: f32x16<S>, max: f32, temperature: f64) -> f32x16<S> {
    // A difference of f32s rounds the same whether or not it is an f64 first.
    let z = if temperature == 1.0 {
        logits - max
    } else {
        let ((low, high), max) = (logits.widen(), f64::from(max));
        ((low - max) / temperature).narrow((high - max) / temperature)
    };
    exp(z) * WEIGHT_ONE as f32
}
