//! Running a program's instructions on a device.

use std::mem;

use super::cache::CacheView;
use super::inputs::Inputs;
use super::load::Packed;
use super::program::{Action, Attend, BufferId, GateSource, Instruction, Mix, Phase, Recur, Rescaling};
use super::{Control, Probe, Probed};
use crate::ops::{Attention, DeltaNet, Epilogue, Experts, Gate, HeadNorms, Norm, Rescale, Tensor};
use crate::{Device, Result};

/// What the instructions of one step work with.
pub(super) struct Pass<'a, 'c> {
    pub device: &'a mut Device,
    pub weights: &'a Packed,
    pub inputs: &'a Inputs,
    pub buffers: &'a mut [Tensor<'static>],
    pub cache: &'a mut CacheView<'c>,
    pub control: Control,
    pub probe: Option<&'a mut Probe>,
}

impl Pass<'_, '_> {
    /// Runs a phase on all that its inputs hold, which are the step's `rows`.
    pub fn run(&mut self, phase: &Phase, rows: &[u32]) -> Result<()> {
        for instruction in &phase.instructions {
            self.buffers[instruction.output].set_rows(rows.len())?;
            if self.control.applies_to(instruction.op) {
                self.issue_as_control(instruction, rows.len())?;
            } else {
                self.issue(instruction)?;
            }
            if let Some(probe) = &mut self.probe {
                let &Instruction { index, layer, op, output, .. } = instruction;
                probe(Probed { index, layer, op, rows, values: &self.device.to_vec(&self.buffers[output])? });
            }
        }
        Ok(())
    }

    /// Runs a phase on the selection from its inputs, which are the step's `rows`. They are gathered in `copies`.
    pub fn run_on_selection(&mut self, phase: &Phase, rows: &[u32], copies: &mut [Tensor<'static>]) -> Result<()> {
        for (&input, copy) in phase.inputs.iter().zip(&mut *copies) {
            copy.set_rows(rows.len())?;
            self.device.copy_rows(&self.buffers[input], Some(&self.inputs.selection), copy)?;
        }
        self.swap(&phase.inputs, copies);
        let result = self.run(phase, rows);
        // Even after an error each tensor goes back to its place, where a GPU's recordings expect it.
        self.swap(&phase.inputs, copies);
        result
    }

    fn swap(&mut self, buffers: &[BufferId], copies: &mut [Tensor<'static>]) {
        for (&buffer, copy) in buffers.iter().zip(copies) {
            mem::swap(&mut self.buffers[buffer], copy);
        }
    }

    fn issue_as_control(&mut self, instruction: &Instruction, rows: usize) -> Result<()> {
        let numerics = self.device.numerics();
        self.device.set_order(numerics.control_order(rows))?;
        let issued = self.issue(instruction);
        issued.and(self.device.set_order(numerics.order()))
    }

    fn issue(&mut self, &Instruction { action, output, .. }: &Instruction) -> Result<()> {
        let Self { device, weights: Packed { matrices, vectors }, inputs, buffers, cache, .. } = self;
        match action {
            Action::Embed { tokens, positions } => {
                device.embed(&matrices[tokens], &inputs.tokens, Epilogue::Store, &mut buffers[output])?;
                match positions {
                    Some(table) => {
                        device.embed(&matrices[table], &inputs.positions, Epilogue::Add, &mut buffers[output])
                    }
                    None => Ok(()),
                }
            }
            Action::Norm { input, gain, bias, epsilon } => {
                let [x, out] = borrow(buffers, [input, output]);
                device.norm(x, Norm { gain: &vectors[gain], bias: bias.map(|bias| &vectors[bias]), epsilon }, out)
            }
            Action::Matmul { input, matrix, epilogue } => {
                let [x, out] = borrow(buffers, [input, output]);
                device.matmul(x, &matrices[matrix], epilogue, out)
            }
            Action::Attend(attend) => {
                let Attend { cache_layer, heads, scale, window, soft_cap, gated, source, .. } = attend;
                let [qkv, out] = borrow(buffers, [attend.qkv, output]);
                let norms = attend.head_norms.map(|(query, key, epsilon, scope)| HeadNorms {
                    query: &vectors[query],
                    key: &vectors[key],
                    epsilon,
                    scope,
                });
                let rotation = attend.rope.map(|rope| &inputs.rotations[rope].of_rows);
                let sinks = attend.sinks.map(|sinks| &vectors[sinks]);
                let (batch, (cache, layer)) = (inputs.batch(cache_layer), cache.attention(cache_layer));
                let attention =
                    Attention { batch, layer, heads, scale, window, norms, rotation, soft_cap, sinks, gated, source };
                device.attend(qkv, attention, cache, out)
            }
            Action::DeltaNet(Recur { input, state_layer, shape, weights, epsilon }) => {
                let [x, out] = borrow(buffers, [input, output]);
                let [convolution, rate, bias, gain] = weights.map(|vector| &vectors[vector]);
                let op = DeltaNet { shape, batch: &inputs.recurrences, convolution, rate, bias, gain, epsilon };
                device.delta_net(x, op, cache.recurrent(state_layer), out)
            }
            Action::Experts(Mix { input, router, gate_up, down, top_k, normalise, scales, activation, add }) => {
                let [x, router, out] = borrow(buffers, [input, router, output]);
                let (gate_up, down, scales) = (&matrices[gate_up], &matrices[down], scales.map(|id| &vectors[id]));
                device.experts(x, Experts { router, gate_up, down, top_k, normalise, scales, activation, add }, out)
            }
            Action::Copy { input } => {
                let [x, out] = borrow(buffers, [input, output]);
                device.copy_rows(x, None, out)
            }
            Action::Rescale(Rescaling { input, norm, factor, gate, soft_cap, add }) => {
                let (before, rest) = buffers.split_at_mut(output);
                let (out, after) = rest.split_first_mut().expect("the output is a buffer");
                let buffer = |id: BufferId| before.get(id).unwrap_or_else(|| &after[id - output - 1]);
                let gate = gate.map(|(source, form)| {
                    let values = match source {
                        GateSource::Buffer(id) => buffer(id),
                        GateSource::Vector(id) => &vectors[id],
                        GateSource::Rotations(id) => &inputs.rotations[id].of_rows,
                    };
                    Gate { values, form }
                });
                let norm = norm.map(|(gain, epsilon)| (&vectors[gain], epsilon));
                device.rescale(input.map(buffer), Rescale { norm, factor, gate, soft_cap, add }, out)
            }
        }
    }
}

fn borrow<'a, const N: usize>(buffers: &'a mut [Tensor<'static>], ids: [BufferId; N]) -> [&'a mut Tensor<'static>; N] {
    buffers.get_disjoint_mut(ids).expect("the buffers of one instruction have different roles")
}
