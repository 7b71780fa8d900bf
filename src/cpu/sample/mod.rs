//! The sampler, with no sort.
//!
//! Top-k and top-p each keep a prefix of the ranking, which `prefix` finds by selection. `candidates` applies them
//! first, so that noise is made only for the tokens that are left.

mod candidates;
mod prefix;

use self::candidates::Candidates;
use self::prefix::likeliest;
use super::Cpu;
use super::isa::vectorize;
use super::memory::with_scratch;
use super::reduce::{max, position};
use super::simd::*;
use super::softmax::total;
use crate::numerics::digest::Digest;
use crate::numerics::math::log;
use crate::ops::{Outcome, Pick, Processed, Readout, Tensor};
use crate::reference::sample::adjust;
use crate::{Error, Result};

impl Cpu {
    pub(super) fn read_rows(&mut self, logits: &Tensor, readouts: &[Readout]) -> Vec<Result<Outcome>> {
        let (vectors, cols) = (self.vectors, logits.shape.cols);
        let [numbers, packed, weights] = Candidates::scratch(cols);
        self.team.map(readouts.len(), cols, |row| {
            with_scratch(
                [cols, numbers, packed, weights],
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
    let log_total = log(total(simd, logits, max));
    let scored = |token: usize| (token as u32, logits[token] - max - log_total);
    let top_logprobs = likeliest(simd, logits, readout.top_logprobs).into_iter().map(scored).collect();
    let digest = readout.digest.then(|| Digest::of_logits(logits));
    let (token, processed) = pick(simd, logits, max, readout, scratch)?;
    Ok(Outcome { token, logprob: scored(token as usize).1, top_logprobs, digest, processed: processed.map(Box::new) })
}

#[inline(always)]
fn pick<S: Simd>(
    simd: S,
    logits: &[f32],
    max: f32,
    readout: &Readout,
    scratch: [&mut [f32]; 4],
) -> Result<(u32, Option<Processed>)> {
    let (draw, given, is_processed) = match &readout.pick {
        Pick::Given(token) => return Ok((*token, None)),
        Pick::Sample(draw) => (draw, None, false),
        Pick::Processed { draw, given } => (draw, *given, true),
    };
    let [adjusted, scratch @ ..] = scratch;
    let (logits, max) = if draw.changes_logits() {
        adjusted.copy_from_slice(logits);
        adjust(adjusted, draw);
        (&*adjusted, finite_max(simd, adjusted)?)
    } else {
        (logits, max)
    };
    if draw.temperature == 0.0 || draw.top_k == 1 || draw.top_p == 0 {
        let best = position(simd, logits, max) as u32;
        let token = given.unwrap_or(best);
        let certain = || Processed {
            logprob: if token == best { 0.0 } else { f32::NEG_INFINITY },
            top_logprobs: vec![(best, 0.0); readout.top_logprobs.min(1)],
            last_survivor: best,
        };
        return Ok((token, is_processed.then(certain)));
    }
    let mut candidates = Candidates::new(simd, logits, max, draw, scratch);
    if is_processed {
        candidates.apply_top_p(simd);
    }
    let token = if let Some(token) = given { token } else { candidates.winner(simd) };
    Ok((token, if is_processed { Some(candidates.processed(simd, token, readout.top_logprobs)) } else { None }))
}
