//! Packing weights into the panels that `kernels/matmul.cuh` describes.

use rayon::prelude::*;

use super::Cuda;
use super::driver::Buffer;
use super::view::DEPTH_UNIT;
use crate::Result;
use crate::numerics::Operand;
use crate::ops::WeightsSource;

/// Outputs in a panel.
pub const PANEL: usize = 16;
/// The inputs of one output that lie together.
pub const CHUNK_BYTES: usize = 16;
/// Panels are packed about this many bytes at a time, so the host never holds a second copy of a matrix.
const BATCH_BYTES: usize = 16 << 20;

pub struct Packed {
    pub weights: Buffer,
    /// In the order of the packed outputs.
    pub bias: Option<Buffer>,
    /// Of one group.
    pub panels: usize,
    /// Inputs, with their padding.
    pub depth: usize,
}

/// Which row of the source goes where.
struct Order {
    panels: usize,
    /// The matrices that share each panel: a gate and an up, or else one.
    parts: usize,
    /// Of one part.
    outputs: usize,
}

impl Order {
    fn new(source: &WeightsSource) -> Self {
        let parts = 1 + usize::from(source.gated);
        let outputs = source.group_shape().rows / parts;
        Self { panels: outputs.div_ceil(PANEL / parts), parts, outputs }
    }

    /// The row of the stack at a slot of a panel, counting panels over all groups, unless the slot is padding.
    fn row(&self, panel: usize, slot: usize) -> Option<usize> {
        let width = PANEL / self.parts;
        let output = panel % self.panels * width + slot % width;
        (output < self.outputs).then(|| (panel / self.panels * self.parts + slot / width) * self.outputs + output)
    }
}

impl Cuda {
    pub(super) fn pack_weights(&mut self, source: &WeightsSource) -> Result<Packed> {
        let order = Order::new(source);
        let (panels, depth) = (order.panels * source.groups, source.group_shape().cols.next_multiple_of(DEPTH_UNIT));
        let panel_bytes = PANEL * depth * source.operand.size();
        let weights = Buffer::new(&self.context, panels * panel_bytes, "weights on the GPU")?;
        if panel_bytes > 0 {
            let at_once = BATCH_BYTES.div_ceil(panel_bytes);
            let mut packed = Vec::new();
            for first in (0..panels).step_by(at_once) {
                packed.clear();
                packed.resize(at_once.min(panels - first) * panel_bytes / CHUNK_BYTES, [0; CHUNK_BYTES]);
                let each = packed.par_chunks_mut(panel_bytes / CHUNK_BYTES).enumerate();
                each.for_each(|(index, chunks)| pack_panel(source, &order, first + index, chunks));
                self.stream.upload(weights.address.offset(first * panel_bytes), &packed)?;
            }
        }
        let bias = source.bias.map(|bias| -> Result<Buffer> {
            let value = |index| order.row(index / PANEL, index % PANEL).map_or(0.0, |row| bias[row]);
            let packed: Vec<f32> = (0..panels * PANEL).map(value).collect();
            let buffer = Buffer::new(&self.context, size_of_val(&packed[..]), "weights on the GPU")?;
            self.stream.upload(buffer.address, &packed).map(|()| buffer)
        });
        Ok(Packed { weights, bias: bias.transpose()?, panels: order.panels, depth })
    }
}

/// Fills a panel of zeros.
fn pack_panel(source: &WeightsSource, order: &Order, panel: usize, chunks: &mut [[u8; CHUNK_BYTES]]) {
    let cols = source.parts[0].shape.cols;
    let mut values = vec![0.0; cols.next_multiple_of(DEPTH_UNIT)];
    for slot in 0..PANEL {
        let Some(row) = order.row(panel, slot) else { continue };
        let (elements, start) = source.locate(row);
        elements.widen(start, &mut values[..cols]);
        let chunks = chunks[slot..].iter_mut().step_by(PANEL);
        match source.operand {
            Operand::F32 => chunks.zip(values.as_chunks::<4>().0).for_each(|(to, &from)| *to = bytemuck::cast(from)),
            Operand::Bf16 => {
                let narrow = |x: f32| (Operand::Bf16.round(x).to_bits() >> 16) as u16;
                chunks.zip(values.as_chunks::<8>().0).for_each(|(to, from)| *to = bytemuck::cast(from.map(narrow)));
            }
        }
    }
}
