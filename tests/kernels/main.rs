//! The kernels, through the public API.
#![allow(clippy::disallowed_methods, reason = "the platform's f64 functions are the yardstick for accuracy")]

mod accuracy;
mod arrays;
mod attention;
mod cases;
mod delta_net;
mod errors;
mod faults;
mod golden;
mod integer;
mod math;
mod sampler;
mod tensor_core;

use samebits::ops::{Elements, Matrix, Shape, Weights, WeightsSource};
use samebits::{Device, DeviceOptions, Isa, Numerics, Operand, Target, bf16};

fn open(isa: Isa, threads: usize, numerics: Numerics) -> Device {
    Device::open(DeviceOptions { target: Target::Cpu, isa: Some(isa), threads: Some(threads), numerics }).unwrap()
}

/// The reference, and each vector instruction set of this CPU.
fn devices(numerics: Numerics) -> Vec<Device> {
    Isa::available().into_iter().map(|isa| open(isa, 2, numerics)).collect()
}

fn weights(device: &mut Device, values: &[f32], shape: Shape, operand: Operand) -> Weights {
    let narrow: Vec<bf16> = values.iter().map(|&x| bf16::from_f32(x)).collect();
    let elements = if operand == Operand::Bf16 { Elements::Bf16(&narrow) } else { Elements::F32(values) };
    device.weights(&WeightsSource::new(&[Matrix { elements, shape }])).unwrap()
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|x| x.to_bits()).collect()
}
