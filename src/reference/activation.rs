//! Activations.

use crate::numerics::math::{SWIGLU_ALPHA, SWIGLU_LIMIT};
use crate::numerics::{canonical, math};
use crate::ops::Epilogue;

/// SiLU(gate) * up.
pub fn swiglu(gate: &[f32], up: &[f32]) -> Vec<f32> {
    glu(Epilogue::SwiGlu, gate, up)
}

/// GELU in its tanh form.
pub fn gelu(x: &[f32]) -> Vec<f32> {
    x.iter().map(|&x| canonical(math::gelu(x))).collect()
}

/// The activation of a [gated](Epilogue::is_gated) epilogue.
pub fn glu(epilogue: Epilogue, gate: &[f32], up: &[f32]) -> Vec<f32> {
    let activate = |(&gate, &up): (&f32, &f32)| match epilogue {
        Epilogue::GeGlu => math::gelu(gate) * up,
        Epilogue::ClampedSwiGlu => {
            let (gate, up) = (gate.clamp(f32::NEG_INFINITY, SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT));
            gate / (1.0 + math::exp(gate * -SWIGLU_ALPHA)) * (up + 1.0)
        }
        _ => math::silu(gate) * up,
    };
    gate.iter().zip(up).map(activate).map(canonical).collect()
}
