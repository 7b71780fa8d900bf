//! Rotary position embedding.

use crate::numerics::canonical;

/// Rotates one head. Element i pairs with element i + len / 2; `rotation` holds their cosines, then their sines.
pub fn rope(head: &[f32], rotation: &[f32]) -> Vec<f32> {
    let half = head.len() / 2;
    let ((low, high), (cos, sin)) = (head.split_at(half), rotation.split_at(half));
    let new_low = (0..half).map(|i| low[i].mul_add(cos[i], -(high[i] * sin[i])));
    let new_high = (0..half).map(|i| high[i].mul_add(cos[i], low[i] * sin[i]));
    new_low.chain(new_high).map(canonical).collect()
}
