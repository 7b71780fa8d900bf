//! The forward pass of a description, as a list of instructions. The order of the ops is stated here and nowhere else.
//!
//! A step runs the list. The weights to load, the activations, the cache's shape and bench's counts are read off it.

use std::collections::HashMap;

use super::Op;
use crate::checkpoint::description::{
    Activation, AttentionSpec, Description, FeedForward, Layer, MatrixSpec, Mixer, MlpSpec, NormSpec, State,
    VectorSpec, WeightSpec,
};
use crate::checkpoint::rope::Rope;
use crate::ops::{DeltaNetShape, Epilogue, KvShape, Storage};

/// An index into [`Program::buffers`].
pub(crate) type BufferId = usize;
/// An index into [`Program::matrices`].
pub(crate) type MatrixId = usize;
/// An index into [`Program::vectors`].
pub(crate) type VectorId = usize;

#[derive(Default)]
pub(crate) struct Program {
    /// Up to the last mixer. It runs on every row of a step, since later steps need their state.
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
    /// The different RoPEs, each with its size of head.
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
    Experts { input: BufferId, router: BufferId, gate_up: MatrixId, down: MatrixId, top_k: usize, normalise: bool },
}

#[derive(Clone, Copy)]
pub(crate) struct Attend {
    pub qkv: BufferId,
    /// An index into [`Program::cache`].
    pub cache_layer: usize,
    pub heads: usize,
    pub scale: f32,
    pub window: Option<usize>,
    /// The gains of query heads, those of key heads, and epsilon.
    pub head_norms: Option<(VectorId, VectorId, f32)>,
    /// An index into [`Program::ropes`].
    pub rope: Option<usize>,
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
}

impl Program {
    pub fn new(description: &Description) -> Self {
        let mut builder = Builder::new(description);
        let residual = builder.residual;
        builder.embed(description);
        let (mut trunk_len, mut carried) = (builder.instructions.len(), vec![residual]);
        for (index, layer) in description.layers.iter().enumerate() {
            builder.layer = Some(index);
            let (mixed, projection) = builder.mix(layer);
            (trunk_len, carried) = (builder.instructions.len(), vec![residual, mixed]);
            builder.matmul(Op::Projection, mixed, projection, Epilogue::Add, residual);
            builder.feed_forward(layer);
        }
        builder.layer = None;
        let normed = builder.norm(Op::FinalNorm, &description.final_norm, description.head());
        let head_start = builder.instructions.len();
        let logits = builder.plain(Role::Logits, description.vocabulary());
        builder.matmul(Op::Logits, normed, description.head(), Epilogue::Store, logits);

        let Builder { program, mut instructions, .. } = builder;
        let head = Phase { inputs: vec![normed], instructions: instructions.split_off(head_start) };
        let tail = Phase { inputs: carried, instructions: instructions.split_off(trunk_len) };
        Self { trunk: Phase { inputs: Vec::new(), instructions }, tail, head, logits, ..program }
    }
}

/// A program in the making.
struct Builder<'a> {
    program: Program,
    instructions: Vec<Instruction>,
    /// The id of each matrix and each vector, by name.
    ids: HashMap<&'a str, usize>,
    residual: BufferId,
    /// The layer that new instructions belong to.
    layer: Option<usize>,
}

impl<'a> Builder<'a> {
    fn new(description: &'a Description) -> Self {
        let (mut program, mut ids) = (Program::default(), HashMap::new());
        for weight in description.weights() {
            match weight {
                WeightSpec::Matrix(matrix) => {
                    ids.insert(matrix.name(), program.matrices.len());
                    program.matrices.push(matrix.clone());
                }
                WeightSpec::Vector(vector) => {
                    ids.insert(vector.name.as_str(), program.vectors.len());
                    program.vectors.push(vector.clone());
                }
            }
        }
        let residual = Buffer { role: Role::Residual, cols: description.hidden(), input_of: None };
        let residual = find_or_add(&mut program.buffers, residual);
        Self { program, instructions: Vec::new(), ids, residual, layer: None }
    }

    fn embed(&mut self, description: &Description) {
        let tokens = self.matrix(&description.embedding);
        let positions = description.positions.as_ref().map(|table| self.matrix(table));
        self.push(Op::Embed, Action::Embed { tokens, positions }, self.residual);
    }

    /// A layer's mixer, as far as it uses the state. Returns the result, and the matrix that projects it.
    fn mix<'l>(&mut self, layer: &'l Layer) -> (BufferId, &'l MatrixSpec) {
        match &layer.mixer {
            Mixer::Attention(attention) => {
                let normed = self.norm(Op::AttentionNorm, &layer.mixer_norm, &attention.qkv);
                (self.attention(normed, attention, layer.state), &attention.projection)
            }
        }
    }

    fn attention(&mut self, input: BufferId, attention: &AttentionSpec, state: State) -> BufferId {
        let AttentionSpec { heads, kv_heads, head_dim, scale, window, .. } = *attention;
        let qkv = self.plain(Role::Qkv, attention.qkv.outputs());
        self.matmul(Op::Qkv, input, &attention.qkv, Epilogue::Store, qkv);

        let cache_layer = match state {
            State::Paged { operand } => {
                self.program.cache.push(KvShape { kv_heads, head_dim, operand });
                self.program.cache.len() - 1
            }
        };
        let head_norms = attention.head_norms.as_ref();
        let head_norms = head_norms.map(|norms| (self.vector(&norms.query), self.vector(&norms.key), norms.epsilon));
        let rope = attention.rope.map(|rope| find_or_add(&mut self.program.ropes, (rope, head_dim)));
        let attended = self.input_of(Role::Attended, &attention.projection);
        let attend = Attend { qkv, cache_layer, heads, scale, window, head_norms, rope };
        self.push(Op::Attention, Action::Attend(attend), attended);
        attended
    }

    fn feed_forward(&mut self, layer: &Layer) {
        match &layer.feed_forward {
            FeedForward::Mlp(MlpSpec { up, activation, down }) => {
                let normed = self.norm(Op::MlpNorm, &layer.feed_forward_norm, up);
                let activated = self.input_of(Role::Activated, down);
                let epilogue = match activation {
                    Activation::SwiGlu => Epilogue::SwiGlu,
                    Activation::Gelu => Epilogue::Gelu,
                };
                self.matmul(Op::GateUp, normed, up, epilogue, activated);
                self.matmul(Op::Down, activated, down, Epilogue::Add, self.residual);
            }
            &FeedForward::Mixture { ref router, ref experts, top_k, normalise } => {
                let mut input = self.norm(Op::MlpNorm, &layer.feed_forward_norm, router);
                let logits = self.plain(Role::Router, router.outputs());
                self.matmul(Op::Router, input, router, Epilogue::Store, logits);
                if router.storage != experts.up.storage {
                    input = self.norm(Op::MlpNorm, &layer.feed_forward_norm, &experts.up);
                }
                let (gate_up, down) = (self.matrix(&experts.up), self.matrix(&experts.down));
                let action = Action::Experts { input, router: logits, gate_up, down, top_k, normalise };
                self.push(Op::Experts, action, self.residual);
            }
        }
    }

    /// A norm of the residual stream, as an input for `reader`.
    fn norm(&mut self, op: Op, norm: &NormSpec, reader: &MatrixSpec) -> BufferId {
        let (gain, bias) = (self.vector(&norm.gain), norm.bias.as_ref().map(|bias| self.vector(bias)));
        let normed = self.input_of(Role::Normed, reader);
        self.push(op, Action::Norm { input: self.residual, gain, bias, epsilon: norm.epsilon }, normed);
        normed
    }

    fn matmul(&mut self, op: Op, input: BufferId, matrix: &MatrixSpec, epilogue: Epilogue, output: BufferId) {
        self.push(op, Action::Matmul { input, matrix: self.matrix(matrix), epilogue }, output);
    }

    fn push(&mut self, op: Op, action: Action, output: BufferId) {
        self.instructions.push(Instruction { index: self.instructions.len(), layer: self.layer, op, action, output });
    }

    fn plain(&mut self, role: Role, cols: usize) -> BufferId {
        find_or_add(&mut self.program.buffers, Buffer { role, cols, input_of: None })
    }

    fn input_of(&mut self, role: Role, reader: &MatrixSpec) -> BufferId {
        find_or_add(&mut self.program.buffers, Buffer { role, cols: reader.inputs, input_of: Some(reader.storage) })
    }

    fn matrix(&self, matrix: &MatrixSpec) -> MatrixId {
        self.ids[matrix.name()]
    }

    fn vector(&self, vector: &VectorSpec) -> VectorId {
        self.ids[vector.name.as_str()]
    }
}

fn find_or_add<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|known| *known == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}
