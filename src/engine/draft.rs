//! Guessing a request's next tokens from what followed the same tokens earlier in its own context.

use std::collections::HashMap;
use std::iter::successors;

/// Earlier occurrences of the last two tokens that are compared.
const CANDIDATES: usize = 32;
/// A match longer than this is no better.
const LONGEST_MATCH: usize = 32;
/// A token is drafted while the whole draft is at least this likely to be right.
const WORTH_A_ROW: f32 = 0.4;
const DOUBT: std::ops::RangeInclusive<f32> = 0.5..=16.0;

/// An index of a context's pairs of tokens, and a record of how its guesses have fared.
pub(super) struct Drafter {
    /// The position after the latest occurrence of each pair.
    latest: HashMap<[u32; 2], u32>,
    /// For each indexed position, the position after the previous occurrence of the pair before it, or 0.
    earlier: Vec<u32>,
    /// How far back the last draft was copied from. A long copy keeps its distance.
    distance: usize,
    /// A match of n tokens is taken to go on with probability n / (n + doubt).
    doubt: f32,
}

impl Drafter {
    pub fn new() -> Self {
        Self { latest: HashMap::new(), earlier: Vec::new(), distance: 0, doubt: 2.0 }
    }

    /// Up to `room` tokens that are likely to follow `tokens`, which may only grow from call to call.
    pub fn draft(&mut self, tokens: &[u32], room: usize) -> Vec<u32> {
        let Some((matched, source)) = self.longest_match(tokens) else { return Vec::new() };
        self.distance = tokens.len() - source;
        let chances = (matched..).scan(1.0, |chance, n| {
            *chance *= n as f32 / (n as f32 + self.doubt);
            Some(*chance)
        });
        let length = chances.take(room).take_while(|&chance| chance >= WORTH_A_ROW).count();
        tokens[source..].iter().cycle().take(length).copied().collect()
    }

    /// Backs off after a draft that was mostly wrong, and grows bolder after one that was right.
    pub fn learn(&mut self, drafted: usize, accepted: usize) {
        let doubt = match accepted {
            _ if accepted == drafted => self.doubt / 2.0,
            0..=1 => self.doubt * 1.5 + 0.5,
            _ => self.doubt,
        };
        self.doubt = doubt.clamp(*DOUBT.start(), *DOUBT.end());
    }

    /// The length of the best earlier match of the end of `tokens`, and the position after it.
    fn longest_match(&mut self, tokens: &[u32]) -> Option<(usize, usize)> {
        for end in self.earlier.len()..tokens.len() {
            let earlier = tokens[..end].last_chunk().and_then(|&pair| self.latest.insert(pair, end as u32));
            self.earlier.push(earlier.unwrap_or(0));
        }
        let latest = *self.latest.get(tokens.last_chunk()?)? as usize;
        let occurrences = successors(Some(latest), |&end| Some(self.earlier[end] as usize).filter(|&end| end > 0));
        let same_copy = (self.distance > 0).then(|| tokens.len() - self.distance);
        let matched = |end: usize| {
            let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
            pairs.take(LONGEST_MATCH).take_while(|(earlier, last)| earlier == last).count()
        };
        let candidates = same_copy.into_iter().chain(occurrences.take(CANDIDATES));
        candidates.map(|end| (matched(end), end)).reduce(|best, next| if next.0 > best.0 { next } else { best })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::cases::Random;

    /// The steps and the wasted rows of decoding `tokens` from position `start`.
    fn decode(tokens: &[u32], start: usize) -> (usize, usize) {
        let (mut drafter, mut known, mut steps, mut wasted) = (Drafter::new(), start, 0, 0);
        while known < tokens.len() {
            let draft = drafter.draft(&tokens[..known], 11);
            let accepted = draft.iter().zip(&tokens[known..]).take_while(|(guess, token)| guess == token).count();
            if !draft.is_empty() {
                drafter.learn(draft.len(), accepted);
            }
            (known, steps, wasted) = (known + accepted + 1, steps + 1, wasted + draft.len() - accepted);
        }
        (steps, wasted)
    }

    fn noise(len: usize, vocabulary: usize) -> Vec<u32> {
        let mut random = Random::named("drafts");
        (0..len).map(|_| random.below(vocabulary) as u32).collect()
    }

    #[test]
    fn an_edited_copy_takes_a_quarter_of_the_steps() {
        let original = noise(600, 200);
        let edited = original.iter().enumerate().map(|(i, &token)| if i % 40 == 39 { 999 } else { token });
        let tokens: Vec<u32> = original.iter().copied().chain(edited).collect();
        assert!(decode(&tokens, 600).0 <= 150);
    }

    #[test]
    fn drafts_back_off_when_matches_are_chance() {
        let (steps, wasted) = decode(&noise(3000, 20), 1000);
        assert!(wasted * 100 < steps, "{wasted} rows were wasted in {steps} steps");
    }
}
