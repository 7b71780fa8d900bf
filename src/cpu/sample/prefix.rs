//! Prefixes of the ranking, found with no sort. One token describes a prefix, and a selection finds that token.

use crate::cpu::simd::*;
use crate::reference::sample::rank;

/// About how many tokens are sorted to guide a search.
const SAMPLE: usize = 256;
/// The least distance between those. Selecting among so few tokens costs less than another pass over the row.
const LEAST_STRIDE: usize = 63;
/// The passes that go by the sample's estimate. Any more bisect, in case it misleads.
const GUIDED_PASSES: usize = 5;

/// The tokens that rank before token `end` would, if its logit were `logit`.
#[derive(Clone, Copy)]
pub(super) struct Prefix {
    pub logit: f32,
    pub end: usize,
}

/// What each token adds to the size of a prefix.
#[derive(Clone, Copy)]
pub(super) enum Measure<'a> {
    Count,
    /// Integers of at most 2^40, in whole vectors, and their sum.
    Weight(&'a [f32], u64),
}

impl Prefix {
    pub const fn above(logit: f32) -> Self {
        Self { logit, end: 0 }
    }

    /// The tokens that are in both.
    pub fn and(self, other: Self) -> Self {
        if (self.logit, other.end) > (other.logit, self.end) { self } else { other }
    }

    /// Which of the 16 tokens from `start`, whose logits these are, belong to it.
    #[inline(always)]
    fn members<S: Simd>(self, logits: f32x16<S>, start: usize) -> mask32x16<S> {
        if start >= self.end {
            logits.simd_gt(self.logit)
        } else if start + WIDTH <= self.end {
            logits.simd_ge(self.logit)
        } else {
            let is_earlier = count_from(logits.simd, start).simd_lt(self.end as i32);
            logits.simd_gt(self.logit) | (logits.simd_eq(self.logit) & is_earlier)
        }
    }

    /// The 16 logits from `start`, with -inf for those that don't belong to it.
    #[inline(always)]
    pub fn keep<S: Simd>(self, simd: S, logits: &[f32], start: usize) -> f32x16<S> {
        let values = load(simd, logits, start, f32::NAN);
        self.members(values, start).select(values, splat(simd, f32::NEG_INFINITY))
    }

    /// Lists the numbers of the vectors that have a member, with no branch to mispredict, and returns their count.
    #[inline(always)]
    pub fn list_vectors<S: Simd>(self, simd: S, logits: &[f32], numbers: &mut [u32]) -> usize {
        let mut count = 0;
        for start in (0..logits.len()).step_by(WIDTH) {
            numbers[count] = (start / WIDTH) as u32;
            count += usize::from(self.members(load(simd, logits, start, f32::NAN), start).any_true());
        }
        count
    }

    /// The shortest prefix whose size reaches `target`, which is from 1 to the size of all.
    ///
    /// A few measuring passes find the two neighbours in a sorted sample that bracket its last token, and only the
    /// tokens between those are selected among.
    #[inline(never)]
    pub fn reaching<S: Simd>(simd: S, logits: &[f32], measure: Measure, target: u64) -> Self {
        let mut search = Search::new(logits, measure, target);
        simd.vectorize(
            #[inline(always)]
            || {
                while let Some(guess) = search.next_guess() {
                    search.learn(guess, search.before(search.sample[guess]).size(simd, logits, measure));
                }
                let (inner, outer, mut bracket) = (search.inner, search.outer, Vec::new());
                for start in (0..logits.len()).step_by(WIDTH) {
                    let values = load(simd, logits, start, f32::NAN);
                    if (values.simd_ge(outer.logit) & values.simd_le(inner.logit)).any_true() {
                        let between = outer.members(values, start) & !inner.members(values, start);
                        bracket.extend(set_lanes(between, start).map(|token| key(logits, token)));
                    }
                }
                search.select(&mut bracket)
            },
        )
    }

    /// Roughly how many tokens [`reaching`](Self::reaching) would give, with no pass over them.
    pub fn estimated_len(logits: &[f32], measure: Measure, target: u64) -> usize {
        let search = Search::new(logits, measure, target);
        search.next_guess().unwrap_or(0) * logits.len() / search.sample.len()
    }

    #[inline(always)]
    pub fn size<S: Simd>(self, simd: S, logits: &[f32], measure: Measure) -> u64 {
        let Measure::Weight(weights, _) = measure else {
            let mut counts = i32x16::splat(simd, 0);
            for start in (0..logits.len()).step_by(WIDTH) {
                let members = self.members(load(simd, logits, start, f32::NAN), start);
                counts += members.select(i32x16::splat(simd, 1), i32x16::splat(simd, 0));
            }
            return counts.reduce_sum() as u64;
        };
        sum_integers(
            simd,
            weights.len(),
            #[inline(always)]
            |start| {
                let members = self.members(load(simd, logits, start, f32::NAN), start);
                members.select(load(simd, weights, start, 0.0), splat(simd, 0.0))
            },
        )
    }
}

/// The first `count` tokens in rank order, or all if there are fewer.
#[inline(always)]
pub(super) fn likeliest<S: Simd>(simd: S, logits: &[f32], count: usize) -> Vec<usize> {
    let mut tokens = Vec::new();
    if count > 0 {
        let prefix = Prefix::reaching(simd, logits, Measure::Count, count.min(logits.len()) as u64);
        for start in (0..logits.len()).step_by(WIDTH) {
            let members = prefix.members(load(simd, logits, start, f32::NAN), start);
            if members.any_true() {
                tokens.extend(set_lanes(members, start));
            }
        }
        sort_by_rank(&mut tokens, logits);
    }
    tokens
}

fn sort_by_rank(tokens: &mut [usize], logits: &[f32]) {
    tokens.sort_unstable_by_key(|&token| key(logits, token));
}

/// The exact sum of `len` integers of at most 2^40. `vector(start)` gives the 16 from `start` on.
#[inline(always)]
pub(super) fn sum_integers<S: Simd>(simd: S, len: usize, mut vector: impl FnMut(usize) -> f32x16<S>) -> u64 {
    // No lane of f64s passes 2^53 in one stretch.
    const STRETCH: usize = WIDTH << 13;
    let mut total = 0;
    for first in (0..len).step_by(STRETCH) {
        let (mut lows, mut highs) = splat(simd, 0.0).widen();
        for start in (first..len.min(first + STRETCH)).step_by(WIDTH) {
            let (low, high) = vector(start).widen();
            (lows, highs) = (lows + low, highs + high);
        }
        total += [lows.to_array(), highs.to_array()].as_flattened().iter().map(|&lane| lane as u64).sum::<u64>();
    }
    total
}

/// Sorts in rank order. The low half is the token.
#[inline]
fn key(logits: &[f32], token: usize) -> u64 {
    u64::from(rank(logits[token], token).0) << 32 | token as u64
}

/// What is known of the end of a prefix.
struct Search<'a> {
    logits: &'a [f32],
    measure: Measure<'a>,
    target: u64,
    /// The keys of evenly spaced tokens, sorted.
    sample: Vec<u64>,
    /// The size of the prefix before each, if the row were like the sample.
    estimates: Vec<f64>,
    /// What the estimate lacked at the last size that was measured. At first that is the whole row's, since a sample
    /// misses the few heaviest tokens, but judges the many light ones well.
    correction: f64,
    untried: std::ops::Range<usize>,
    passes: usize,
    /// The longest prefix that fell short, and its size.
    inner: Prefix,
    inner_size: u64,
    /// The shortest that didn't.
    outer: Prefix,
}

impl<'a> Search<'a> {
    fn new(logits: &'a [f32], measure: Measure<'a>, target: u64) -> Self {
        let stride = (logits.len() / SAMPLE).max(LEAST_STRIDE) | 1;
        let mut sample: Vec<u64> = (0..logits.len()).step_by(stride).map(|token| key(logits, token)).collect();
        sample.sort_unstable();
        let (mut estimates, mut estimate) = (Vec::with_capacity(sample.len()), 0.0);
        for &key in &sample {
            estimate += measure.of(key) as f64 * stride as f64;
            estimates.push(estimate);
        }
        let correction = match measure {
            Measure::Count => 0.0,
            Measure::Weight(_, total) => total as f64 - estimate,
        };
        let (inner, outer) = (Prefix::above(f32::INFINITY), Prefix { logit: f32::NEG_INFINITY, end: logits.len() });
        let untried = 0..sample.len();
        Self { logits, measure, target, sample, estimates, correction, untried, passes: 0, inner, inner_size: 0, outer }
    }

    /// The tokens that rank before this key.
    fn before(&self, key: u64) -> Prefix {
        let end = key as u32 as usize;
        Prefix { logit: self.logits[end], end }
    }

    /// The place in the sample to measure next, until two neighbours bracket the target.
    fn next_guess(&self) -> Option<usize> {
        let (first, last) = (self.untried.clone().next()?, self.untried.end - 1);
        let guided = self.estimates.partition_point(|estimate| estimate + self.correction < self.target as f64);
        Some(if self.passes < GUIDED_PASSES { guided.clamp(first, last) } else { first.midpoint(last) })
    }

    fn learn(&mut self, guess: usize, size: u64) {
        let prefix = self.before(self.sample[guess]);
        if size < self.target {
            (self.inner, self.inner_size, self.untried.start) = (prefix, size, guess + 1);
        } else {
            (self.outer, self.untried.end) = (prefix, guess);
        }
        self.correction = size as f64 - self.estimates[guess];
        self.passes += 1;
    }

    /// Ends the search by halving the keys of the tokens that are in `outer` and not in `inner`.
    fn select(&self, mut bracket: &mut [u64]) -> Prefix {
        let mut size = self.inner_size;
        loop {
            let (earlier, &mut middle, later) = bracket.select_nth_unstable(bracket.len() / 2);
            let before = size + earlier.iter().map(|&key| self.measure.of(key)).sum::<u64>();
            let through = before + self.measure.of(middle);
            if before >= self.target {
                bracket = earlier;
            } else if through < self.target {
                (bracket, size) = (later, through);
            } else {
                let Prefix { logit, end } = self.before(middle);
                return Prefix { logit, end: end + 1 };
            }
        }
    }
}

impl Measure<'_> {
    fn of(self, key: u64) -> u64 {
        match self {
            Self::Count => 1,
            Self::Weight(weights, _) => weights[key as u32 as usize] as u64,
        }
    }
}
