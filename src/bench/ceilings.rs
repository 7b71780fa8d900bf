//! The machine's limits, measured.

use std::time::Duration;

use serde::Serialize;

use super::kernels::Kernel;
use super::meter::Ceilings;
use crate::model::Model;
use crate::model::program::Action;
use crate::ops::{BlockType, Shape, Storage};
use crate::{Device, Numerics, Operand, Result};

impl Ceilings {
    /// On a CPU, times the bare multiply-add instruction and a bare read of memory. A GPU and the scalar reference
    /// have no such probes, so there the ceilings are the best that our own matmul and sum reach on large inputs.
    pub fn measure(device: &mut Device, operand: Operand) -> Result<Self> {
        let [flops, bytes] = match device.probe_ceilings(operand)? {
            Some(rates) => rates,
            None => [
                best_rate(device, |size| Kernel::Matmul { weights: Shape::new(size, size), operand })?[0],
                best_rate(device, |size| Kernel::Reduction { cols: 16 * size })?[1],
            ],
        };
        Ok(Self { gflops: flops / 1e9, gbytes_per_s: bytes / 1e9 })
    }
}

/// Billions of operations a second in a CPU's best exact inner loop, for each width of integer weight.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct IntegerCeilings {
    /// For `int8`, Q8_0 and the IQ4 types, whose integers have 8 bits.
    pub bits_8: f64,
    /// For Q6_K, and for Q5_K and Q5_1, whose integers are as large.
    pub bits_6: f64,
    /// For the other types.
    pub bits_4: f64,
}

impl IntegerCeilings {
    /// `None` unless `device` is a CPU with vector kernels, in the `int8` profile.
    pub fn measure(device: &mut Device) -> Option<Self> {
        let is_integer = device.numerics() == Numerics::Int8;
        let mut probe = |bits| is_integer.then(|| device.probe_integer_ceiling(bits))?.map(|rate| rate / 1e9);
        Some(Self { bits_8: probe(8)?, bits_6: probe(6)?, bits_4: probe(4)? })
    }

    /// The ceiling for the mix of widths that one token meets in a model's layers.
    pub fn of_model(self, model: &Model) -> f64 {
        use BlockType::*;
        let (program, mut work, mut time) = (model.program(), 0.0, 0.0);
        for instruction in super::counts::in_layers(program) {
            let (matrices, chosen) = match instruction.action {
                Action::Matmul { matrix, .. } => (vec![matrix], 1),
                Action::Experts(mix) => (vec![mix.gate_up, mix.down], mix.top_k),
                _ => continue,
            };
            for matrix in matrices.into_iter().map(|matrix| &program.matrices[matrix]) {
                let rate = match matrix.storage {
                    Storage::Blocks(Q4_0 | Q4_1 | Q5_0 | Q2K | Q3K | Q4K | Mxfp4) => self.bits_4,
                    Storage::Blocks(Q5_1 | Q5K | Q6K) => self.bits_6,
                    Storage::Blocks(Q8_0 | Iq4Nl | Iq4Xs) | Storage::Int8 | Storage::Bf16 | Storage::F32 => self.bits_8,
                };
                let weights = (chosen * matrix.shape().elements()) as f64;
                (work, time) = (work + weights, time + weights / rate);
            }
        }
        if work > 0.0 { work / time } else { self.bits_8 }
    }
}

/// The operations and bytes a second of a kernel at the largest size that is still quick.
fn best_rate(device: &mut Device, kernel: impl Fn(usize) -> Kernel) -> Result<[f64; 2]> {
    let mut size = 64;
    loop {
        let mut workload = kernel(size).prepare(device, size)?;
        let mut best = Duration::MAX;
        for _ in 0..3 {
            best = best.min(device.time(|device| workload.run(device))?);
        }
        // The best time decides, since a first call may also load its kernel.
        if size == 4096 || best > Duration::from_millis(15) {
            return Ok([workload.cost.flops, workload.cost.bytes].map(|work| work / best.as_secs_f64().max(1e-9)));
        }
        size *= 2;
    }
}
