//! Norms of branches, factors, gates and soft caps.

use super::Cuda;
use super::driver::Address;
use super::view::{View, optional};
use crate::Result;
use crate::ops::{GateForm, Rescale};

#[derive(Clone, Copy)]
#[repr(C)]
struct RescaleArgs {
    x: View,
    gate: View,
    out: View,
    gain: Address,
    run: usize,
    gate_cols: usize,
    gate_form: u32,
    add: u32,
    epsilon: f32,
    factor: f32,
    cap: f32,
}

impl Cuda {
    pub(super) fn rescale_rows(&mut self, x: View, rescale: Rescale, out: View) -> Result<()> {
        let Rescale { norm, factor, gate, soft_cap, add } = rescale;
        let (gate_form, gate_cols) = match gate.map(|gate| gate.form) {
            None => (0, 0),
            Some(GateForm::Columns { first }) => (1, first),
            Some(GateForm::Scalar { cols }) => (2, cols),
            Some(GateForm::Sigmoid) => (3, 0),
        };
        let gain = optional(norm.map(|(gain, _)| gain));
        let args = RescaleArgs {
            x,
            gate: optional(gate.map(|gate| gate.values)),
            out,
            gain: gain.data,
            run: gain.cols,
            gate_cols,
            gate_form,
            add: add.into(),
            epsilon: norm.map_or(0.0, |(_, epsilon)| epsilon),
            factor,
            cap: soft_cap.unwrap_or(0.0),
        };
        match norm {
            Some(_) => self.launch("rescale_normed", out.rows * (out.cols / gain.cols), gain.cols.div_ceil(16), args),
            None => self.launch_over("rescale", out, args),
        }
    }
}
