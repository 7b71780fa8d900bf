//! Dots at the edges of a tensor core's arithmetic, where no recording of real hardware reaches.
//!
//! Each row has 32 values, the work of two instructions. Its first builds an accumulator, and a later block meets it.
//! Every row is multiplied by every other.

use half::bf16;

use super::{Case, output, tensor};
use crate::numerics::{Accumulation, Numerics, OPERAND_FLOOR, Operand};
use crate::ops::{Elements, Epilogue, Format, Matrix, Shape, WeightsSource};

pub const OP: &str = "tensor_core";
/// The products of one instruction, on every GPU.
const INSTRUCTION: usize = 16;
/// The largest bf16 below 2. Sixteen of its squares and an accumulator overflow 32 bits.
const ALMOST_TWO: f32 = 1.992_187_5;

pub fn cases(numerics: Numerics) -> Vec<Case> {
    // Integer sums are exact, so they have no edges.
    if numerics == Numerics::Int8 {
        return Vec::new();
    }
    let power = |exponent: i32| f32::from_bits(((exponent + 127) as u32) << 23);
    let families: [(&str, Vec<f32>); 6] = [
        ("zeros", vec![0.0, -0.0, 1.0, -1.0, power(60), power(-40)]),
        ("negative accumulators", vec![1.0, -1.0, -ALMOST_TWO, power(-12), -power(-13), 1.5 * power(-12)]),
        ("the widest sums", vec![1.0, ALMOST_TWO, -ALMOST_TWO, 1.0 + power(-7)]),
        ("the operand floor", vec![OPERAND_FLOOR, -OPERAND_FLOOR * ALMOST_TWO, power(-50), power(-44), 0.0]),
        ("overflow", vec![power(63), -power(63) * ALMOST_TWO, power(64), power(62), -power(127), 1.0]),
        ("infinities and NaN", vec![f32::INFINITY, f32::NEG_INFINITY, f32::NAN, 0.0, 1.0, -1.0]),
    ];
    let block = match numerics.accumulation() {
        Accumulation::TensorCore(core) => Some(core.block),
        Accumulation::Fma => None,
    };
    let mut cases = Vec::new();
    for (name, values) in families {
        cases.push(case(name.into(), rows(&values, INSTRUCTION)).quick_if(block.is_some()));
        if let Some(block @ ..INSTRUCTION) = block {
            cases.push(case(format!("{name}, within an instruction"), rows(&values, block)).quick_if(true));
        }
    }
    cases
}

/// For each pair of values: the first alone, then from `start` on the second: once, throughout, and with alternating
/// signs.
fn rows(values: &[f32], start: usize) -> Vec<[f32; 32]> {
    let pairs = values.iter().flat_map(|&first| values.iter().map(move |&second| (first, second)));
    let row = |first: f32, second: f32, pattern: usize| {
        std::array::from_fn(|k| match (k, pattern) {
            (0, _) => first,
            _ if k < start => 0.0,
            (_, 0) if k > start => 0.0,
            (_, 2) if k % 2 == 1 => -second,
            _ => second,
        })
    };
    pairs.flat_map(|(first, second)| [0, 1, 2].map(|pattern| row(first, second, pattern))).collect()
}

fn case(name: String, rows: Vec<[f32; 32]>) -> Case {
    Case::new(OP, name, move |device, _| {
        let (values, shape) = (rows.as_flattened(), Shape::new(rows.len(), 32));
        let narrow: Vec<bf16> = values.iter().map(|&x| bf16::from_f32(x)).collect();
        let weights = device.weights(&WeightsSource::new(&[Matrix { elements: Elements::Bf16(&narrow), shape }]))?;
        let x = tensor(device, values, shape, Format::Operand(Operand::Bf16))?;
        output(device, Shape::new(shape.rows, shape.rows), Format::Plain, |device, out| {
            device.matmul(&x, &weights, Epilogue::Store, out)
        })
    })
}
