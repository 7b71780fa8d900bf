//! RoPE's cosines and sines. `docs/models.md` gives the recipe; the order of every operation here is part of it.

use std::f64::consts::TAU;
use std::ops::Range;

use crate::checkpoint::rope::{Rope, Scaling};
use crate::numerics::tables::{cos_sin, exp, ln};

/// How fast each pair of a head's elements turns.
pub(super) struct Frequencies {
    frequencies: Vec<f64>,
    scaling: Scaling,
}

impl Frequencies {
    /// `head_dim` counts only the elements that are rotated.
    pub fn new(rope: &Rope, head_dim: usize) -> Self {
        let frequencies = (0..head_dim / 2).map(|pair| frequency(rope, head_dim as f64, pair as f64)).collect();
        Self { frequencies, scaling: rope.scaling.clone() }
    }

    fn magnitude(&self, position: usize) -> f64 {
        match self.scaling {
            Scaling::Yarn { magnitude, .. } | Scaling::Long { magnitude, .. } => magnitude,
            Scaling::Queries { beta, original } => 1.0 + beta * ln((1 + position / original) as f64),
            _ => 1.0,
        }
    }

    pub fn head_dim(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// For each position, its cosines and then its sines.
    pub fn rotations(&self, positions: Range<usize>) -> Vec<f32> {
        let mut rows = vec![0.0; positions.len() * self.head_dim()];
        for (row, position) in rows.chunks_exact_mut(self.head_dim()).zip(positions) {
            let (cosines, sines) = row.split_at_mut(self.frequencies.len());
            let magnitude = self.magnitude(position);
            for ((cosine, sine), frequency) in cosines.iter_mut().zip(sines).zip(&self.frequencies) {
                let (cos, sin) = cos_sin(position as f64 * frequency);
                (*cosine, *sine) = ((cos * magnitude) as f32, (sin * magnitude) as f32);
            }
        }
        rows
    }
}

/// Radians for each position, of one pair of a head's elements.
fn frequency(&Rope { theta, ref scaling, .. }: &Rope, head_dim: f64, pair: f64) -> f64 {
    let plain = exp(-(2.0 * pair / head_dim) * ln(theta));
    let blend = |factor: f64, kept: f64| (1.0 - kept) * (plain / factor) + kept * plain;
    match *scaling {
        Scaling::None => plain,
        Scaling::Long { ref factors, .. } => plain / factors[pair as usize],
        Scaling::Proportional { factor, turning } if pair < (turning * head_dim / 2.0).floor() => plain / factor,
        Scaling::Proportional { .. } | Scaling::Queries { .. } => 0.0,
        Scaling::Linear { factor } => plain / factor,
        Scaling::Llama3 { factor, original, low, high } => {
            blend(factor, ((original * plain / TAU - low) / (high - low)).clamp(0.0, 1.0))
        }
        Scaling::Yarn { factor, original, beta_fast, beta_slow, truncate, .. } => {
            let pair_with = |turns: f64| head_dim * ln(original / (turns * TAU)) / (2.0 * ln(theta));
            let (low, high) = (pair_with(beta_fast), pair_with(beta_slow));
            let (low, high) = if truncate { (low.floor(), high.ceil()) } else { (low, high) };
            let (low, high) = (low.max(0.0), high.min(head_dim - 1.0));
            let width = if high == low { 0.001 } else { high - low };
            blend(factor, 1.0 - ((pair - low) / width).clamp(0.0, 1.0))
        }
    }
}
