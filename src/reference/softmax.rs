//! Softmax and log-softmax.

use super::{max, sum};
use crate::numerics::canonical;
use crate::numerics::math::{exp, log};

/// The probabilities of a row of logits. All are NaN if it holds NaN or +inf, or only -inf.
pub fn softmax(x: &[f32]) -> Vec<f32> {
    let exponentials = exponentials(x, max(x));
    let total = sum(&exponentials);
    exponentials.iter().map(|e| canonical(e / total)).collect()
}

/// The natural logarithms of those probabilities.
pub fn log_softmax(x: &[f32]) -> Vec<f32> {
    let max = max(x);
    let log_total = log(sum(&exponentials(x, max)));
    x.iter().map(|x| canonical(x - max - log_total)).collect()
}

fn exponentials(x: &[f32], max: f32) -> Vec<f32> {
    x.iter().map(|x| exp(x - max)).collect()
}
