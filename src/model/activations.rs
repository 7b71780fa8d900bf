//! The tensors that a step works in. They are kept from step to step, and grow only when a step needs more rows.

use crate::checkpoint::Config;
use crate::ops::{Batch, Format, Indices, Shape, Tensor};
use crate::{Device, Operand, Result};

/// What the caller says about a step, on the device.
#[derive(Default)]
pub(super) struct Inputs {
    pub tokens: Indices,
    /// Only for learned positions.
    pub positions: Indices,
    /// The rows that go on past the last attention, and later those of one group of logits.
    pub selection: Indices,
    pub batch: Batch,
}

pub(super) struct Activations {
    pub rotation: Tensor<'static>,
    pub qkv: Tensor<'static>,
    /// Every row of the step.
    pub all: Stream,
    /// The output rows, once the others are dropped.
    pub outputs: Stream,
    pub scratch: Scratch,
    /// One group of the final norm's rows.
    pub group: Tensor<'static>,
    pub logits: Tensor<'static>,
}

/// What is live after attention.
pub(super) struct Stream {
    pub residual: Tensor<'static>,
    pub attended: Tensor<'static>,
}

pub(super) struct Scratch {
    pub normed: Tensor<'static>,
    pub router: Tensor<'static>,
    pub activated: Tensor<'static>,
}

impl Activations {
    /// Room for steps of up to `rows` rows.
    pub fn new(device: &mut Device, config: &Config, operand: Operand, rows: usize) -> Result<Self> {
        let Config { hidden, heads, kv_heads, head_dim, vocabulary, .. } = *config;
        let (plain, operand) = (Format::Plain, Format::Operand(operand));
        let group = rows.min(logit_rows(device, vocabulary));
        let dense = config.each_layer.iter().any(|layer| !layer.sparse);
        let mut tensor = |rows, cols, format| device.zeros(Shape::new(rows, cols), format);
        let mut stream = || -> Result<Stream> {
            Ok(Stream { residual: tensor(rows, hidden, plain)?, attended: tensor(rows, heads * head_dim, operand)? })
        };
        Ok(Self {
            all: stream()?,
            outputs: stream()?,
            rotation: tensor(rows, head_dim, plain)?,
            qkv: tensor(rows, (heads + 2 * kv_heads) * head_dim, plain)?,
            scratch: Scratch {
                normed: tensor(rows, hidden, operand)?,
                router: tensor(rows, config.mixture.map_or(1, |mixture| mixture.experts), plain)?,
                activated: tensor(rows, if dense { config.intermediate } else { 1 }, operand)?,
            },
            group: tensor(group, hidden, operand)?,
            logits: tensor(group, vocabulary, plain)?,
        })
    }

    pub fn capacity(&self) -> usize {
        self.qkv.capacity()
    }

    pub fn set_rows(&mut self, rows: usize, outputs: usize) -> Result<()> {
        self.rotation.set_rows(rows)?;
        self.qkv.set_rows(rows)?;
        self.all.set_rows(rows)?;
        self.scratch.set_rows(rows)?;
        self.outputs.set_rows(outputs)?;
        self.logits.set_rows(outputs.min(self.logits.capacity()))
    }
}

impl Stream {
    fn set_rows(&mut self, rows: usize) -> Result<()> {
        self.residual.set_rows(rows)?;
        self.attended.set_rows(rows)
    }
}

impl Scratch {
    pub fn set_rows(&mut self, rows: usize) -> Result<()> {
        [&mut self.normed, &mut self.router, &mut self.activated].into_iter().try_for_each(|x| x.set_rows(rows))
    }
}

/// The most rows of logits that exist at once: enough to keep the output matmul busy, and little memory.
fn logit_rows(device: &Device, vocabulary: usize) -> usize {
    let (bytes, most) = if device.is_cpu() { (40 << 20, 128) } else { (512 << 20, 1024) };
    (bytes / (4 * vocabulary) / 16 * 16).clamp(16, most)
}
