//! The matmul as a timed workload, by our kernels or by cuBLAS. Both get the same numbers.

use std::time::{Duration, Instant};

use half::bf16;

use super::meter::Cost;
use super::workload::{COLD_BYTES, Input, Launch, Workload, random_rows};
use crate::ops::{Elements, Epilogue, Format, Matrix, Shape, Storage, WeightsSource};
use crate::{Device, Operand, Result};

pub(super) fn ours(device: &mut Device, batch: usize, shape: Shape, operand: Operand) -> Result<Workload> {
    let distinct = distinct_weights(shape)?;
    let mut values = distinct.repeat(shape.elements().div_ceil(distinct.len()));
    values.truncate(shape.elements());
    let parts = [Matrix { elements: Elements::Bf16(&values), shape }];
    let (source, bytes) =
        (WeightsSource::stored_as(operand.into(), &parts), Storage::from(operand).bytes(shape.elements()));
    let (start, mut copies) = (Instant::now(), vec![device.weights(&source)?]);
    while device.is_cpu() && copies.len() < (COLD_BYTES / bytes).min(1024) && start.elapsed() < Duration::from_secs(1) {
        copies.push(device.weights(&source)?);
    }
    let mut turn = 0;
    let op: Launch = Box::new(move |device, x, out| {
        turn = (turn + 1) % copies.len();
        device.matmul(x, &copies[turn], Epilogue::Store, out).map(|()| Vec::new())
    });
    workload(device, batch, (shape, operand), &distinct, op)
}

pub(super) fn cublas(device: &mut Device, batch: usize, shape: Shape, operand: Operand) -> Result<Workload> {
    // What a user of integers would otherwise run is bf16.
    let operand = if operand == Operand::Int8 { Operand::Bf16 } else { operand };
    let distinct = distinct_weights(shape)?;
    let widened = distinct.iter().map(|weight| weight.to_f32()).collect();
    let weights = Input::of(device, widened, shape, Format::Operand(operand))?.tensor;
    let op: Launch =
        Box::new(move |device, x, out| device.cublas_matmul(operand, [x, &weights], out).map(|()| Vec::new()));
    workload(device, batch, (shape, operand), &distinct, op)
}

/// The different rows of the weights, which recur in turn.
fn distinct_weights(shape: Shape) -> Result<Vec<bf16>> {
    Ok(random_rows(shape)?.into_iter().map(bf16::from_f32).collect())
}

fn workload(
    device: &mut Device,
    batch: usize,
    (shape, operand): (Shape, Operand),
    distinct: &[bf16],
    op: Launch,
) -> Result<Workload> {
    let input = Input::new(device, Shape::new(batch, shape.cols), operand.into())?;
    let x = input.last_row();
    let products: Vec<f64> =
        distinct.chunks(shape.cols).map(|w| w.iter().zip(&x).map(|(w, x)| w.to_f64() * x).sum()).collect();
    let exact = products.into_iter().cycle().take(shape.rows).collect();
    let moved = Storage::from(operand).bytes(shape.elements()) + batch * (shape.cols * operand.size() + shape.rows * 4);
    let cost = Cost { flops: 2.0 * batch as f64 * shape.elements() as f64, bytes: moved as f64 };
    input.workload(device, shape.rows, cost, exact, op)
}
