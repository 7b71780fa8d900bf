//! RMSNorm and LayerNorm.

use super::{mean, sum_of_squares};
use crate::numerics::canonical;

/// Scales a row to a mean square of 1, then by `gain`.
pub fn rms_norm(x: &[f32], gain: &[f32], epsilon: f32) -> Vec<f32> {
    let scale = inverse_rms(x, epsilon);
    x.iter().zip(gain).map(|(x, gain)| canonical(x * scale * gain)).collect()
}

/// Centres a row and scales it to a variance of 1, then applies `gain` and `bias`.
pub fn layer_norm(x: &[f32], gain: &[f32], bias: &[f32], epsilon: f32) -> Vec<f32> {
    let mean = mean(x);
    let centred: Vec<f32> = x.iter().map(|x| x - mean).collect();
    let scale = inverse_rms(&centred, epsilon);
    centred.iter().zip(gain).zip(bias).map(|((x, &gain), &bias)| canonical((x * scale).mul_add(gain, bias))).collect()
}

fn inverse_rms(x: &[f32], epsilon: f32) -> f32 {
    1.0 / (sum_of_squares(x) / x.len() as f32 + epsilon).sqrt()
}
