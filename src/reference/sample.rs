//! Choosing a token from a row of logits.

use rand_chacha::rand_core::Rng;

use super::{argmax, log_softmax};
use crate::numerics::digest::Digest;
use crate::numerics::math::{exp, log, log_near_one};
use crate::numerics::noise::gumbel;
use crate::ops::{Adjustment, Draw, Outcome, Pick, Processed, Readout, WEIGHT_ONE};
use crate::{Error, Result};

/// Draws a token: the survivor with the highest sum of scaled logit and Gumbel noise, the lowest id on a tie.
pub fn sample(logits: &[f32], draw: &Draw) -> Result<u32> {
    let mut noise = draw.key.words(draw.position);
    let words: Vec<u32> = logits.iter().map(|_| noise.next_u32()).collect();
    Ok(winner(&survivors(logits, draw)?, &words))
}

/// The tokens that `draw` can give and their probabilities, likeliest first.
pub fn distribution(logits: &[f32], draw: &Draw) -> Result<Vec<(u32, f64)>> {
    let survivors = survivors(logits, draw)?;
    let total: u64 = survivors.iter().map(|survivor| survivor.weight).sum();
    Ok(survivors.iter().map(|survivor| (survivor.token as u32, survivor.weight as f64 / total as f64)).collect())
}

/// Everything that `readout` asks of a row.
pub fn read_out(logits: &[f32], readout: &Readout) -> Result<Outcome> {
    best(logits)?;
    let token = match &readout.pick {
        Pick::Sample(draw) | Pick::Processed { draw, given: None } => sample(logits, draw)?,
        Pick::Given(token) | Pick::Processed { given: Some(token), .. } => *token,
    };
    let processed = match &readout.pick {
        Pick::Processed { draw, .. } => Some(processed(&survivors(logits, draw)?, token, readout.top_logprobs).into()),
        Pick::Sample(_) | Pick::Given(_) => None,
    };
    let logprobs = log_softmax(logits);
    let top = ranking(logits).into_iter().take(readout.top_logprobs);
    Ok(Outcome {
        token,
        logprob: logprobs[token as usize],
        top_logprobs: top.map(|token| (token as u32, logprobs[token])).collect(),
        digest: readout.digest.then(|| Digest::of_logits(logits)),
        processed,
    })
}

/// A weight is at least 1 and has an f32's 24 bits, so this many bits after its point hold all that rounding drops.
pub(crate) const FRACTION_BITS: u32 = 23;

/// The exact sum of e^z * 2^40 over the survivors. Both parts are integers, so their order doesn't matter.
#[derive(Clone, Copy, Default)]
pub(crate) struct Total {
    /// The sum of their weights.
    pub wholes: u64,
    /// The sum of what rounding those down dropped, in units of 2^-23.
    pub fractions: u64,
}

impl Total {
    /// The logarithm of the sum of e^z. The likeliest token's 1 is taken off before any rounding, so the result is
    /// accurate however little the others add.
    pub fn log(self) -> f32 {
        let others = (u128::from(self.wholes - WEIGHT_ONE) << FRACTION_BITS) + u128::from(self.fractions);
        let others = others as f32 / (WEIGHT_ONE << FRACTION_BITS) as f32;
        if others < 0.25 { log_near_one(others) } else { log(1.0 + others) }
    }

    /// The log-probability of a scaled logit. It is never -0, whichever zero the highest logit is.
    pub fn logprob(z: f32, log_total: f32) -> f32 {
        z + 0.0 - log_total
    }
}

fn processed(survivors: &[Candidate], token: u32, top: usize) -> Processed {
    let mut total = Total::default();
    for survivor in survivors {
        total.wholes += survivor.weight;
        total.fractions += ((exp(survivor.z) * WEIGHT_ONE as f32).fract() * (1 << FRACTION_BITS) as f32) as u64;
    }
    let log_total = total.log();
    let scored = |survivor: &Candidate| (survivor.token as u32, Total::logprob(survivor.z, log_total));
    let own = survivors.iter().find(|survivor| survivor.token == token as usize);
    Processed {
        logprob: own.map_or(f32::NEG_INFINITY, |survivor| scored(survivor).1),
        top_logprobs: survivors.iter().take_while(|survivor| survivor.place < top).map(scored).collect(),
        last_survivor: survivors[survivors.len() - 1].token as u32,
    }
}

struct Candidate {
    token: usize,
    /// How many tokens rank before it.
    place: usize,
    z: f32,
    weight: u64,
}

fn survivors(logits: &[f32], draw: &Draw) -> Result<Vec<Candidate>> {
    let mut logits = logits.to_vec();
    adjust(&mut logits, draw);
    let best = best(&logits)?;
    if draw.temperature == 0.0 {
        return Ok(vec![Candidate { token: best, place: 0, z: 0.0, weight: WEIGHT_ONE }]);
    }
    let candidate = |(place, token): (usize, usize)| {
        let z = scaled(logits[token], logits[best], draw.temperature);
        Candidate { token, place, z, weight: weight(z) }
    };
    Ok(filter(ranking(&logits).into_iter().enumerate().map(candidate).collect(), draw))
}

/// Top-k, then top-p on what is left, then min-p, over candidates in rank order. The first always stays.
fn filter(mut ranked: Vec<Candidate>, draw: &Draw) -> Vec<Candidate> {
    if draw.top_k > 0 {
        ranked.truncate(draw.top_k as usize);
    }
    let needed = draw.top_p_weight(ranked.iter().map(|candidate| candidate.weight).sum()).max(1);
    let mut before = 0;
    ranked.retain(|candidate| {
        let in_prefix = before < needed;
        before += candidate.weight;
        in_prefix && candidate.weight >= draw.min_weight
    });
    ranked
}

fn winner(survivors: &[Candidate], words: &[u32]) -> u32 {
    let ranks = survivors.iter().map(|survivor| rank(survivor.z + gumbel(words[survivor.token]), survivor.token));
    ranks.min().expect("one token always survives").1 as u32
}

/// The first token in rank, unless the row holds NaN or +inf or is all masked.
fn best(logits: &[f32]) -> Result<usize> {
    argmax(logits).filter(|&token| logits[token].is_finite()).ok_or(Error::Logits)
}

/// Applies the bias, the repetition penalty, the frequency and presence penalties, and the mask, in that order.
#[inline]
pub(crate) fn adjust(logits: &mut [f32], draw: &Draw) {
    for &Adjustment { token, bias, in_prompt, count } in &draw.adjustments {
        let logit = &mut logits[token as usize];
        *logit += bias;
        if in_prompt > 0 || count > 0 {
            *logit = if *logit < 0.0 { *logit * draw.repetition_penalty } else { *logit / draw.repetition_penalty };
        }
        if count > 0 {
            *logit = (count as f32).mul_add(-draw.frequency_penalty, *logit) - draw.presence_penalty;
        }
    }
    let Some(mask) = &draw.mask else { return };
    for (index, logits) in logits.chunks_mut(32).enumerate() {
        match mask.word(index) {
            u32::MAX => {}
            0 => logits.fill(f32::NEG_INFINITY),
            word => {
                for (bit, logit) in logits.iter_mut().enumerate() {
                    *logit = if word & 1 << bit == 0 { f32::NEG_INFINITY } else { *logit };
                }
            }
        }
    }
}

/// (logit - max) / temperature, in f64 so that any finite positive temperature works.
#[inline]
pub(crate) fn scaled(logit: f32, max: f32, temperature: f64) -> f32 {
    ((f64::from(logit) - f64::from(max)) / temperature) as f32
}

/// floor(e^z * 2^40). Integer weights add up to the same total in any order.
#[inline]
pub(crate) fn weight(z: f32) -> u64 {
    (exp(z) * WEIGHT_ONE as f32) as u64
}

/// A key that sorts NaN first, then the highest value, then the lowest index. -0 equals +0.
#[inline]
pub(crate) fn rank(value: f32, index: usize) -> (u32, usize) {
    let bits = (value + 0.0).to_bits();
    let descending = if value < 0.0 { bits } else { 0x7fff_ffff - (bits & 0x7fff_ffff) };
    (if value.is_nan() { 0 } else { descending }, index)
}

/// Every index, in rank order.
pub(crate) fn ranking(values: &[f32]) -> Vec<usize> {
    let mut indices: Vec<usize> = (0..values.len()).collect();
    indices.sort_unstable_by_key(|&index| rank(values[index], index));
    indices
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::{Sampler, Sampling};

    fn draw(sampling: Sampling) -> Draw {
        Sampler::new(&sampling, 16, &[], 0).unwrap().draw()
    }

    fn kept(weights: &[u64], sampling: Sampling) -> usize {
        let ranked =
            weights.iter().enumerate().map(|(token, &weight)| Candidate { token, place: token, z: 0.0, weight });
        filter(ranked.collect(), &draw(sampling)).len()
    }

    #[test]
    fn top_p_keeps_the_smallest_prefix_that_reaches_p() {
        assert_eq!(kept(&[4, 2, 1, 1], Sampling { top_p: 0.75, ..Sampling::default() }), 2);
        assert_eq!(kept(&[4, 3, 2, 1], Sampling { top_k: 2, top_p: 0.5, ..Sampling::default() }), 1);
        assert_eq!(kept(&[WEIGHT_ONE; 10], Sampling { top_p: 0.9, ..Sampling::default() }), 9);
        assert_eq!(kept(&[4, 2], Sampling { top_p: 0.0, ..Sampling::default() }), 1);
    }

    #[test]
    fn min_p_keeps_its_boundary() {
        let weights = [WEIGHT_ONE, WEIGHT_ONE / 2, WEIGHT_ONE / 2 - 1];
        assert_eq!(kept(&weights, Sampling { min_p: 0.5, ..Sampling::default() }), 2);
    }

    #[test]
    fn extreme_noise_never_picks_a_masked_token() {
        let logits = [f32::NEG_INFINITY, 0.0, -1.0, f32::NEG_INFINITY];
        let survivors = survivors(&logits, &draw(Sampling::default())).unwrap();
        for words in [[0; 4], [u32::MAX; 4], [0, u32::MAX, u32::MAX, 0]] {
            assert!(gumbel(words[1]).is_finite());
            assert_eq!(winner(&survivors, &words), 1);
        }
    }
}
