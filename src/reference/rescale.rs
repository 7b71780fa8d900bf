//! Norms of branches, factors, gates and soft caps.

use super::rms_norm;
use crate::numerics::math;
use crate::ops::{GateForm, Rescale};

/// The row of the input with this index, up to the addition.
pub(super) fn rescale(x: &[f32], row: usize, Rescale { norm, factor, gate, soft_cap, .. }: Rescale) -> Vec<f32> {
    let normed = match norm {
        Some((gain, epsilon)) => x.chunks(gain.shape.cols).flat_map(|x| rms_norm(x, gain.row(0), epsilon)).collect(),
        None => x.to_vec(),
    };
    let gate_at = |col: usize| {
        gate.map_or(1.0, |gate| match gate.form {
            GateForm::Columns { first } => gate.row(row)[first + col],
            GateForm::Scalar { cols } if col < cols => gate.row(row)[0],
            GateForm::Scalar { .. } => 1.0,
            GateForm::Sigmoid => 1.0 / (1.0 + math::exp(-gate.row(row)[0])),
        })
    };
    let gated = normed.into_iter().enumerate().map(|(col, x)| x * factor * gate_at(col));
    gated.map(|y| soft_cap.map_or(y, |cap| math::soft_cap(y, cap))).collect()
}
