//! Activations.

use crate::numerics::{canonical, math};

/// SiLU(gate) * up.
pub fn swiglu(gate: &[f32], up: &[f32]) -> Vec<f32> {
    gate.iter().zip(up).map(|(&gate, up)| canonical(math::silu(gate) * up)).collect()
}

/// GELU in its tanh form.
pub fn gelu(x: &[f32]) -> Vec<f32> {
    x.iter().map(|&x| canonical(math::gelu(x))).collect()
}
