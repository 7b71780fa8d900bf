//! The ops over row-major slices in host memory, one call each. A CPU reads the inputs in place.
//!
//! ```
//! use samebits::device::slices;
//! use samebits::ops::{Shape, Softmax};
//!
//! let mut device = samebits::Device::cpu()?;
//! let probabilities = slices::softmax(&mut device, &[3.0, 3.0], Shape::new(1, 2), Softmax::Probabilities)?;
//! assert_eq!(probabilities, [0.5, 0.5]);
//! # Ok::<(), samebits::Error>(())
//! ```

use super::Device;
use crate::ops::{
    Draw, Epilogue, Format, Indices, Norm, Outcome, Pick, Readout, Reduction, Shape, Softmax, Tensor, Unpacked, Weights,
};
use crate::{Error, Result};

/// `x` times the transpose of `weights`, plus their bias; through SwiGLU if they are gated.
pub fn matmul(device: &mut Device, x: &[f32], shape: Shape, weights: &Weights) -> Result<Vec<f32>> {
    let operands = operands(device, x, shape, weights.input_format)?;
    let epilogue = if weights.gated { Epilogue::SwiGlu } else { Epilogue::Store };
    let result = Shape::new(shape.rows, weights.outputs());
    collect(device, result, |device, out| device.matmul(&operands, weights, epilogue, out))
}

/// The same on weights that were never packed; see [`Device::matmul_unpacked`].
pub fn matmul_unpacked(device: &mut Device, x: &[f32], shape: Shape, weights: &Unpacked) -> Result<Vec<f32>> {
    let operands = operands(device, x, shape, device.format_for_unpacked(weights.elements.storage())?)?;
    collect(device, Shape::new(shape.rows, weights.shape.rows), |device, out| {
        device.matmul_unpacked(&operands, weights, out)
    })
}

/// The rows `ids` of `table`.
pub fn embed(device: &mut Device, table: &Weights, ids: &[u32]) -> Result<Vec<f32>> {
    let mut indices = Indices::default();
    device.set_indices(&mut indices, ids)?;
    let result = Shape::new(ids.len(), table.shape.cols);
    collect(device, result, |device, out| device.embed(table, &indices, Epilogue::Store, out))
}

/// One number for each row.
pub fn reduce(device: &mut Device, x: &[f32], shape: Shape, reduction: Reduction) -> Result<Vec<f32>> {
    let x = device.view(x, shape)?;
    collect(device, Shape::new(shape.rows, 1), |device, out| device.reduce(&x, reduction, out))
}

/// For each row, the column of its first NaN, or else of its first largest element.
pub fn argmax(device: &mut Device, x: &[f32], shape: Shape) -> Result<Vec<usize>> {
    let x = device.view(x, shape)?;
    device.argmax(&x)
}

/// The softmax or log-softmax of each row.
pub fn softmax(device: &mut Device, x: &[f32], shape: Shape, form: Softmax) -> Result<Vec<f32>> {
    let x = device.view(x, shape)?;
    collect(device, shape, |device, out| device.softmax(&x, form, out))
}

/// RMSNorm of each row.
pub fn rms_norm(device: &mut Device, x: &[f32], shape: Shape, gain: &[f32], epsilon: f32) -> Result<Vec<f32>> {
    let (x, gain) = (device.view(x, shape)?, device.view(gain, Shape::new(1, gain.len()))?);
    collect(device, shape, |device, out| device.norm(&x, Norm { gain: &gain, bias: None, epsilon }, out))
}

/// RoPE of each head of each row; see [`Device::rope`].
pub fn rope(device: &mut Device, x: &[f32], shape: Shape, rotation: &[f32], head_dim: usize) -> Result<Vec<f32>> {
    let (x, rotation) = (device.view(x, shape)?, device.view(rotation, Shape::new(shape.rows, head_dim))?);
    collect(device, shape, |device, out| device.rope(&x, &rotation, out))
}

/// SiLU(gate) * up, element by element.
pub fn swiglu(device: &mut Device, gate: &[f32], up: &[f32], shape: Shape) -> Result<Vec<f32>> {
    let (gate, up) = (device.view(gate, shape)?, device.view(up, shape)?);
    collect(device, shape, |device, out| device.swiglu(&gate, &up, out))
}

/// Draws a token from one row of logits, of a language model or of anything else.
pub fn sample(device: &mut Device, logits: &[f32], draw: Draw) -> Result<Outcome> {
    let logits = device.view(logits, Shape::new(1, logits.len()))?;
    device.read_out(&logits, &[Readout { pick: Pick::Sample(draw), top_logprobs: 0, digest: false }])?.remove(0)
}

fn operands(device: &mut Device, x: &[f32], shape: Shape, format: Format) -> Result<Tensor<'static>> {
    let (x, mut operands) = (device.view(x, shape)?, device.zeros(shape, format)?);
    device.copy_rows(&x, None, &mut operands)?;
    Ok(operands)
}

fn collect(
    device: &mut Device,
    shape: Shape,
    op: impl FnOnce(&mut Device, &mut Tensor) -> Result<()>,
) -> Result<Vec<f32>> {
    let mut values = bytemuck::try_zeroed_vec(shape.elements())
        .map_err(|()| Error::OutOfMemory { what: "a result", bytes: shape.elements().saturating_mul(4) })?;
    device.fill(&mut values, shape, op)?;
    Ok(values)
}
