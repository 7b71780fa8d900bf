//! The tensors that a step works in. They are kept from step to step, and grow only when a step needs more rows.

use super::program::{BufferId, Phase, Program};
use crate::ops::{Format, Shape, Tensor};
use crate::{Device, Result};

pub(super) struct Activations {
    /// A tensor for each of the program's buffers.
    pub buffers: Vec<Tensor<'static>>,
    /// Room for some rows of each of the tail's inputs.
    pub tail_inputs: Vec<Tensor<'static>>,
    /// Room for some rows of each of the head's inputs.
    pub head_inputs: Vec<Tensor<'static>>,
    /// The most rows in a step.
    pub capacity: usize,
    /// The most rows that the head takes at once.
    pub head_capacity: usize,
}

impl Activations {
    /// Only the last of a model's devices has room for logits.
    pub fn new(device: &mut Device, program: &Program, capacity: usize, is_last: bool) -> Result<Self> {
        let vocabulary = program.buffers[program.logits].cols;
        let head_capacity = if is_last { capacity.min(most_logit_rows(device, vocabulary)) } else { 1 };
        let mut allocate = |id: BufferId, rows: usize| {
            let buffer = program.buffers[id];
            let format = match buffer.input_of {
                Some(storage) => storage.input_format(device.numerics())?,
                None => Format::Plain,
            };
            device.zeros(Shape::new(rows, buffer.cols), format)
        };
        let mut inputs_of =
            |phase: &Phase, rows| phase.inputs.iter().map(|&id| allocate(id, rows)).collect::<Result<_>>();
        let (tail_inputs, head_inputs) =
            (inputs_of(&program.tail, capacity)?, inputs_of(&program.head, head_capacity)?);
        let rows_of = |id| if id == program.logits { head_capacity } else { capacity };
        let buffers = (0..program.buffers.len()).map(|id| allocate(id, rows_of(id))).collect::<Result<_>>()?;
        Ok(Self { buffers, tail_inputs, head_inputs, capacity, head_capacity })
    }

    /// Gives each buffer the rows of a step in which all are outputs. A GPU may replay such a step, and then no
    /// instruction does this.
    pub fn set_rows(&mut self, rows: usize) -> Result<()> {
        self.buffers.iter_mut().try_for_each(|buffer| buffer.set_rows(rows.min(buffer.capacity())))
    }
}

/// The most rows of logits that exist at once: enough to keep the output matmul busy, and little memory.
fn most_logit_rows(device: &Device, vocabulary: usize) -> usize {
    let (bytes, most) = if device.is_cpu() { (40 << 20, 128) } else { (512 << 20, 1024) };
    (bytes / (4 * vocabulary) / 16 * 16).clamp(16, most)
}
