//! Routing a token to experts.

use super::sample::ranking;
use super::softmax;

/// The `top_k` experts of one token with their shares, in ascending order of id. Ties go to the lowest id.
///
/// The token's output starts at +0 and takes `fma(share, expert's output, output)` for each, in this order.
pub fn route(logits: &[f32], top_k: usize, normalise: bool) -> Vec<(usize, f32)> {
    let probabilities = softmax(logits);
    let mut chosen = ranking(logits);
    chosen.truncate(top_k);
    chosen.sort_unstable();
    let total = if normalise { chosen.iter().fold(0.0, |total, &expert| total + probabilities[expert]) } else { 1.0 };
    chosen.into_iter().map(|expert| (expert, probabilities[expert] / total)).collect()
}
