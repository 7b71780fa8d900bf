//! A matmul whose rows don't depend on the batch, on a GPU if there is one.

use samebits::device::slices;
use samebits::ops::{Elements, Matrix, Shape, WeightsSource};
use samebits::{Device, DeviceOptions, bf16};

fn main() -> samebits::Result<()> {
    let (rows, inputs, outputs) = (300, 1000, 200);
    let x: Vec<f32> = (0..rows * inputs).map(|i| (i % 97) as f32 / 7.0 - 6.0).collect();
    let w: Vec<bf16> = (0..outputs * inputs).map(|i| bf16::from_f32((i % 89) as f32 / 300.0 - 0.1)).collect();

    // Weights have a row for each output, and are packed once for their device.
    let mut device = Device::open(DeviceOptions::default())?;
    let matrix = Matrix { elements: Elements::Bf16(&w), shape: Shape::new(outputs, inputs) };
    let weights = device.weights(&WeightsSource::new(&[matrix]))?;

    let together = slices::matmul(&mut device, &x, Shape::new(rows, inputs), &weights)?;
    let alone = slices::matmul(&mut device, &x[..inputs], Shape::new(1, inputs), &weights)?;
    assert!(alone.iter().zip(&together).all(|(a, b)| a.to_bits() == b.to_bits()));
    println!("{}: row 0 has the same bits alone as among {rows} rows", device.name());
    Ok(())
}
