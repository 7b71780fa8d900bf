//! The forward pass of a description, as a list of instructions.
//!
//! A step runs the list. The weights to load, the activations, the cache's shape and bench's counts are read off it.

mod builder;

use std::collections::BTreeSet;

use self::builder::Builder;
use super::Op;
use crate::checkpoint::description::{Description, MatrixSpec, VectorSpec};
use crate::checkpoint::rope::Rope;
use crate::ops::{DeltaNetShape, Epilogue, GateForm, KvShape, KvSource, NormScope, Storage};

/// An index into [`Program::buffers`].
pub(crate) type BufferId = usize;
/// An index into [`Program::matrices`].
pub(crate) type MatrixId = usize;
/// An index into [`Program::vectors`].
pub(crate) type VectorId = usize;

#[derive(Default)]
pub(crate) struct Program {
    /// Up to the last mixer that keeps a state of its own. It runs on every row of a step, since later steps need their state.
    pub trunk: Phase,
    /// From there to the final norm. It runs only on the rows whose logits are wanted.
    pub tail: Phase,
    /// The logits. It runs on as many of those rows at a time as there is room for.
    pub head: Phase,
    /// Where the head leaves the logits.
    pub logits: BufferId,
    pub buffers: Vec<Buffer>,
    pub matrices: Vec<MatrixSpec>,
    pub vectors: Vec<VectorSpec>,
    /// The different RoPEs, each with the count of elements that it rotates.
    pub ropes: Vec<(Rope, usize)>,
    /// The layers of the KV cache.
    pub cache: Vec<KvShape>,
    /// The recurrent layers.
    pub recurrent: Vec<DeltaNetShape>,
}

/// Instructions that run on the same rows.
#[derive(Default)]
pub(crate) struct Phase {
    /// What it takes over from the phase before.
    pub inputs: Vec<BufferId>,
    pub instructions: Vec<Instruction>,
}

/// One op, which writes one buffer.
#[derive(Clone)]
pub(crate) struct Instruction {
    /// Its place in the whole pass, from 0.
    pub index: usize,
    pub layer: Option<usize>,
    pub op: Op,
    pub action: Action,
    pub output: BufferId,
}

/// The method of [`Device`](crate::Device) that an instruction calls, with its arguments.
#[derive(Clone, Copy)]
pub(crate) enum Action {
    Embed { tokens: MatrixId, positions: Option<MatrixId> },
    Norm { input: BufferId, gain: VectorId, bias: Option<VectorId>, epsilon: f32 },
    Matmul { input: BufferId, matrix: MatrixId, epilogue: Epilogue },
    Attend(Attend),
    DeltaNet(Recur),
    Experts(Mix),
    Copy { input: BufferId },
    Rescale(Rescaling),
}

/// The fields of [`Experts`](crate::ops::Experts), and its input.
#[derive(Clone, Copy)]
pub(crate) struct Mix {
    pub input: BufferId,
    pub router: BufferId,
    pub gate_up: MatrixId,
    pub down: MatrixId,
    pub top_k: usize,
    pub normalise: bool,
    pub scales: Option<VectorId>,
    pub activation: Epilogue,
    pub add: bool,
}

/// The fields of [`Rescale`](crate::ops::Rescale), and its input, without which the output changes in place.
#[derive(Clone, Copy)]
pub(crate) struct Rescaling {
    pub input: Option<BufferId>,
    pub norm: Option<(VectorId, f32)>,
    pub factor: f32,
    pub gate: Option<(GateSource, GateForm)>,
    pub soft_cap: Option<f32>,
    pub add: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum GateSource {
    Buffer(BufferId),
    Vector(VectorId),
    /// An index into [`Program::ropes`].
    Rotations(usize),
}

#[derive(Clone, Copy)]
pub(crate) struct Attend {
    pub qkv: BufferId,
    /// An index into [`Program::cache`].
    pub cache_layer: usize,
    pub heads: usize,
    pub scale: f32,
    pub window: Option<usize>,
    /// The gains of queries, those of keys, epsilon, and what is normalised together.
    pub head_norms: Option<(VectorId, VectorId, f32, NormScope)>,
    /// An index into [`Program::ropes`].
    pub rope: Option<usize>,
    pub soft_cap: Option<f32>,
    pub sinks: Option<VectorId>,
    pub gated: bool,
    pub source: KvSource,
}

/// The fields of [`DeltaNet`](crate::ops::DeltaNet), and its input.
#[derive(Clone, Copy)]
pub(crate) struct Recur {
    pub input: BufferId,
    /// An index into [`Program::recurrent`].
    pub state_layer: usize,
    pub shape: DeltaNetShape,
    /// The convolution, the rate, the bias and the gain.
    pub weights: [VectorId; 4],
    pub epsilon: f32,
}

/// A tensor with a row for each token. Layers that need equal buffers share one.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Buffer {
    role: Role,
    pub cols: usize,
    /// The storage of the matrix that reads it, which decides its format. `None` for plain f32.
    pub input_of: Option<Storage>,
}

/// Keeps apart the buffers that are in use at the same time.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Residual,
    Normed,
    Qkv,
    Attended,
    Router,
    Activated,
    Logits,
    /// A branch that has a norm or a factor before it joins the residual stream.
    Branch,
    Dense,
    Mixed,
    Gate,
    LayerEmbeddings,
}

impl Program {
    pub fn new(description: &Description) -> Self {
        Builder::new(description).build()
    }
}

impl Rescaling {
    /// Multiplies the output by a factor, in place.
    fn by(factor: f32) -> Self {
        Self { input: None, norm: None, factor, gate: None, soft_cap: None, add: false }
    }
}

impl Instruction {
    /// The buffers whose contents it uses, its output among them if it only changes that.
    pub fn reads(&self) -> Vec<BufferId> {
        let (mut inputs, changes_output) = match self.action {
            Action::Embed { .. } => (vec![], false),
            Action::Norm { input, .. } | Action::Copy { input } | Action::DeltaNet(Recur { input, .. }) => {
                (vec![input], false)
            }
            Action::Matmul { input, epilogue, .. } => (vec![input], epilogue == Epilogue::Add),
            Action::Attend(Attend { qkv, .. }) => (vec![qkv], false),
            Action::Experts(Mix { input, router, add, .. }) => (vec![input, router], add),
            Action::Rescale(Rescaling { input, gate, add, .. }) => {
                let gate = if let Some((GateSource::Buffer(gate), _)) = gate { Some(gate) } else { None };
                (input.into_iter().chain(gate).collect(), add || input.is_none())
            }
        };
        inputs.extend(changes_output.then_some(self.output));
        inputs
    }
}

/// The buffers that a run of instructions takes over from those before it.
pub(crate) fn live_before(instructions: &[Instruction]) -> Vec<BufferId> {
    let mut live = BTreeSet::new();
    for instruction in instructions.iter().rev() {
        live.remove(&instruction.output);
        live.extend(instruction.reads());
    }
    live.into_iter().collect()
}
