//! Packing weights into the panels that `kernels/matmul.cuh` describes.

use rayon::prelude::*;

use super::Cuda;
use super::driver::Buffer;
use super::view::DEPTH_UNIT;
use crate::Result;
use crate::numerics::Operand;
use crate::ops::{Storage, WeightsSource};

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

/// Which row of the source goes to each slot of each panel.
struct PanelRows {
    panels: usize,
    /// The matrices that share each panel: a gate and an up, or else one.
    parts: usize,
    /// Of one part.
    outputs: usize,
}

impl PanelRows {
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
        if source.storage.operand() == Operand::Int8 {
            return Err(crate::Error::Device("the GPU has no integer matmuls yet".into()));
        }
        let (panels, depth) = (PanelRows::new(source).panels, source.group_shape().cols.next_multiple_of(DEPTH_UNIT));
        let outputs = source.groups * panels * PANEL;
        let allocate = |bytes| Buffer::new(&self.context, bytes, "weights on the GPU");
        let weights = allocate(source.storage.bytes(outputs * depth))?;
        let bias = source.bias.map(|_| allocate(outputs * size_of::<f32>())).transpose()?;
        let packed = Packed { weights, bias, panels, depth };
        self.fill_weights(source, &packed)?;
        Ok(packed)
    }

    /// The copies follow earlier ops on the stream, and no address changes, so graphs stay valid.
    pub(super) fn fill_weights(&mut self, source: &WeightsSource, packed: &Packed) -> Result<()> {
        let (rows, panels) = (PanelRows::new(source), packed.panels * source.groups);
        let panel_bytes = source.storage.bytes(PANEL * packed.depth);
        if panel_bytes > 0 {
            let at_once = BATCH_BYTES.div_ceil(panel_bytes);
            let mut batch = Vec::new();
            for first in (0..panels).step_by(at_once) {
                batch.clear();
                batch.resize(at_once.min(panels - first) * panel_bytes / CHUNK_BYTES, [0; CHUNK_BYTES]);
                let each = batch.par_chunks_mut(panel_bytes / CHUNK_BYTES).enumerate();
                each.for_each(|(index, chunks)| pack_panel(source, &rows, first + index, chunks));
                self.stream.upload(packed.weights.address.offset(first * panel_bytes), &batch)?;
            }
        }
        if let Some((bias, buffer)) = source.bias.zip(packed.bias.as_ref()) {
            let value = |index| rows.row(index / PANEL, index % PANEL).map_or(0.0, |row| bias[row]);
            self.stream.upload(buffer.address, &(0..panels * PANEL).map(value).collect::<Vec<f32>>())?;
        }
        Ok(())
    }
}

/// Fills a panel of zeros.
fn pack_panel(source: &WeightsSource, rows: &PanelRows, panel: usize, chunks: &mut [[u8; CHUNK_BYTES]]) {
    let cols = source.parts[0].shape.cols;
    let mut values = vec![0.0; cols.next_multiple_of(DEPTH_UNIT)];
    for slot in 0..PANEL {
        let Some(row) = rows.row(panel, slot) else { continue };
        let (elements, start) = source.locate(row);
        elements.widen(start, &mut values[..cols]);
        let chunks = chunks[slot..].iter_mut().step_by(PANEL);
        match source.storage {
            Storage::F32 => chunks.zip(values.as_chunks::<4>().0).for_each(|(to, &from)| *to = bytemuck::cast(from)),
            Storage::Int8 | Storage::Blocks(_) => unreachable!("packing refuses such weights"),
            Storage::Bf16 => {
                let narrow = |x: f32| (Operand::Bf16.round(x).to_bits() >> 16) as u16;
                chunks.zip(values.as_chunks::<8>().0).for_each(|(to, from)| *to = bytemuck::cast(from.map(narrow)));
            }
        }
    }
}
