//! Packing weights into the panels that `kernels/matmul.cuh` describes.

use rayon::prelude::*;

use super::Cuda;
use super::codes::Runs;
use super::driver::Buffer;
use super::view::DEPTH_UNIT;
use crate::Result;
use crate::numerics::{Numerics, Operand, SEGMENT};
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
    /// Of weights that are quantised.
    pub runs: Option<Runs>,
}

/// Which row of the source goes to each slot of each panel. `kernels/arrays.cu` mirrors it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct PanelRows {
    /// Of one group.
    pub panels: usize,
    /// The matrices that share each panel: a gate and an up, or else one.
    parts: usize,
    /// Of one part.
    outputs: usize,
}

impl PanelRows {
    pub fn new(source: &WeightsSource) -> Self {
        Self::of_group(source.group_shape().rows, source.gated)
    }

    pub fn of_group(rows: usize, gated: bool) -> Self {
        let parts = 1 + usize::from(gated);
        let outputs = rows / parts;
        Self { panels: outputs.div_ceil(PANEL / parts), parts, outputs }
    }

    /// The row of the stack at a slot of a panel, counting panels over all groups, unless the slot is padding.
    pub fn row(&self, panel: usize, slot: usize) -> Option<usize> {
        let width = PANEL / self.parts;
        let output = panel % self.panels * width + slot % width;
        (output < self.outputs).then(|| (panel / self.panels * self.parts + slot / width) * self.outputs + output)
    }
}

fn runs_of(source: &WeightsSource) -> Option<Runs> {
    (source.storage.operand() == Operand::Int8).then(|| Runs::new(source, &PanelRows::new(source)))
}

impl Cuda {
    pub(super) fn pack_weights(&mut self, source: &WeightsSource) -> Result<Packed> {
        let packed = self.allocate_weights(source)?;
        self.fill_weights(source, &packed)?;
        Ok(packed)
    }

    pub(super) fn allocate_weights(&mut self, source: &WeightsSource) -> Result<Packed> {
        let (panels, runs) = (PanelRows::new(source).panels, runs_of(source));
        let unit = if runs.is_some() && self.numerics == Numerics::Int8 { SEGMENT } else { DEPTH_UNIT };
        let (outputs, depth) = (source.groups * panels * PANEL, source.group_shape().cols.next_multiple_of(unit));
        let allocate = |bytes| Buffer::new(&self.context, bytes, "weights on the GPU");
        let weights =
            allocate(runs.map_or(source.storage.bytes(outputs * depth), |runs| source.groups * runs.expert_bytes))?;
        let bias = source.bias.map(|_| allocate(outputs * size_of::<f32>())).transpose()?;
        Ok(Packed { weights, bias, panels, depth, runs })
    }

    /// The copies follow earlier ops on the stream, and no address changes, so graphs stay valid. Only blocks whose
    /// types have changed need new memory, and freeing the old drops the graphs.
    pub(super) fn refill_weights(&mut self, source: &WeightsSource, packed: &mut Packed) -> Result<()> {
        if runs_of(source) == packed.runs {
            return self.fill_weights(source, packed);
        }
        *packed = self.pack_weights(source)?;
        Ok(())
    }

    fn fill_weights(&mut self, source: &WeightsSource, packed: &Packed) -> Result<()> {
        let (rows, panels) = (PanelRows::new(source), packed.panels * source.groups);
        let pack = |panel| match &packed.runs {
            Some(runs) => runs.pack_panel(source, &rows, panel),
            None => pack_floats(source, &rows, panel),
        };
        let at_once = BATCH_BYTES.div_ceil(source.storage.bytes(PANEL * packed.depth).max(1));
        let mut next = packed.weights.address;
        for first in (0..panels).step_by(at_once) {
            let batch = (first..panels.min(first + at_once)).into_par_iter().map(pack).collect::<Vec<_>>().concat();
            self.stream.upload(next, &batch)?;
            next = next.offset(batch.len());
        }
        self.fill_bias(source, packed)
    }

    pub(super) fn fill_bias(&mut self, source: &WeightsSource, packed: &Packed) -> Result<()> {
        let (rows, panels) = (PanelRows::new(source), packed.panels * source.groups);
        if let Some((bias, buffer)) = source.bias.zip(packed.bias.as_ref()) {
            let value = |index| rows.row(index / PANEL, index % PANEL).map_or(0.0, |row| bias[row]);
            self.stream.upload(buffer.address, &(0..panels * PANEL).map(value).collect::<Vec<f32>>())?;
        }
        Ok(())
    }
}

/// The bytes of a panel of bf16 or f32.
fn pack_floats(source: &WeightsSource, rows: &PanelRows, panel: usize) -> Vec<u8> {
    let cols = source.parts[0].shape.cols;
    let mut values = vec![0.0; cols.next_multiple_of(DEPTH_UNIT)];
    let mut bytes = vec![0; source.storage.bytes(PANEL * values.len())];
    for slot in 0..PANEL {
        let Some(row) = rows.row(panel, slot) else { continue };
        let (elements, start) = source.locate(row);
        elements.widen(start, &mut values[..cols]);
        let chunks = bytes.as_chunks_mut::<CHUNK_BYTES>().0.iter_mut().skip(slot).step_by(PANEL);
        if source.storage.operand() == Operand::F32 {
            chunks.zip(values.as_chunks::<4>().0).for_each(|(to, &from)| *to = bytemuck::cast(from));
        } else {
            let narrow = |x: f32| (Operand::Bf16.round(x).to_bits() >> 16) as u16;
            chunks.zip(values.as_chunks::<8>().0).for_each(|(to, from)| *to = bytemuck::cast(from.map(narrow)));
        }
    }
    bytes
}
