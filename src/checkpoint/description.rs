//! A model as a list of layers. A family's file makes a description, and nothing after that knows the family.
//!
//! A `Spec` names tensors and gives their sizes. The type of the same name in [`ops`](crate::ops) holds the numbers.

use super::rope::Rope;
use crate::Operand;
use crate::ops::{MAX_HEAD_DIM, Shape, Storage};

/// A decoder: an embedding, layers that each add to the residual stream, a norm and the matrix that makes logits.
#[derive(Clone, Debug)]
pub(crate) struct Description {
    /// The most positions in a sequence.
    pub context: usize,
    /// A row for each token.
    pub embedding: MatrixSpec,
    /// A row for each position, added to the token's.
    pub positions: Option<MatrixSpec>,
    pub layers: Vec<Layer>,
    pub final_norm: NormSpec,
    pub output: MatrixSpec,
    /// Whether the embedding is used in place of `output`.
    pub tied: bool,
}

/// `h += mixer(mixer_norm(h))`, and then `h += feed_forward(feed_forward_norm(h))`.
#[derive(Clone, Debug)]
pub(crate) struct Layer {
    pub mixer_norm: NormSpec,
    pub mixer: Mixer,
    pub feed_forward_norm: NormSpec,
    pub feed_forward: FeedForward,
    pub state: State,
}

/// The part of a layer in which a position sees those before it.
#[derive(Clone, Debug)]
pub(crate) enum Mixer {
    Attention(AttentionSpec),
}

/// Causal grouped-query attention, between its two matmuls.
#[derive(Clone, Debug)]
pub(crate) struct AttentionSpec {
    /// Makes the query heads, then the key heads, then the value heads.
    pub qkv: MatrixSpec,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub head_norms: Option<HeadNormsSpec>,
    pub rope: Option<Rope>,
    /// The factor on each score.
    pub scale: f32,
    /// If set, a position sees only this many, its own included.
    pub window: Option<usize>,
    pub projection: MatrixSpec,
}

/// RMSNorm over each query head and each key head, before RoPE.
#[derive(Clone, Debug)]
pub(crate) struct HeadNormsSpec {
    pub query: VectorSpec,
    pub key: VectorSpec,
    pub epsilon: f32,
}

/// The part of a layer that takes each position alone.
#[derive(Clone, Debug)]
pub(crate) enum FeedForward {
    Mlp(MlpSpec),
    /// Each position goes through the `top_k` experts with the highest logits from `router`.
    Mixture {
        router: MatrixSpec,
        /// Its matrices have a group for each expert.
        experts: MlpSpec,
        top_k: usize,
        /// Whether the weights of the chosen experts are scaled to a sum of 1.
        normalise: bool,
    },
}

/// `down(activation(up(x)))`.
#[derive(Clone, Debug)]
pub(crate) struct MlpSpec {
    pub up: MatrixSpec,
    pub activation: Activation,
    pub down: MatrixSpec,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Activation {
    /// SiLU of the gate, times up. It takes a [gated](MatrixSpec::gated) matrix.
    SwiGlu,
    /// GELU in its tanh form.
    Gelu,
}

/// What a layer keeps of a sequence from one step to the next.
#[derive(Clone, Copy, Debug)]
pub(crate) enum State {
    /// The key and the value of every position, in pages of the cache.
    Paged { operand: Operand },
}

/// RMSNorm, or LayerNorm if it has a bias.
#[derive(Clone, Debug)]
pub(crate) struct NormSpec {
    pub gain: VectorSpec,
    pub bias: Option<VectorSpec>,
    pub epsilon: f32,
}

/// A tensor of one dimension, which is widened to f32.
#[derive(Clone, Debug)]
pub(crate) struct VectorSpec {
    pub name: String,
    pub len: usize,
}

/// One or more of a checkpoint's matrices, stacked so that one matmul applies them all.
#[derive(Clone, Debug)]
pub(crate) struct MatrixSpec {
    pub parts: Vec<Part>,
    pub inputs: usize,
    /// Whether each part has a bias.
    pub bias: bool,
    /// Whether the checkpoint stores each part inputs by outputs.
    pub transposed: bool,
    /// The stack is this many matrices of equal height: one for each expert, or else 1.
    pub groups: usize,
    /// Whether each group is a gate matrix above an up matrix.
    pub gated: bool,
    /// How the device keeps it. It is the narrowest until the checkpoint's tensors have been seen.
    pub storage: Storage,
}

/// The tensors `MODULE.weight` and, with a bias, `MODULE.bias`.
#[derive(Clone, Debug)]
pub(crate) struct Part {
    pub module: String,
    pub outputs: usize,
}

/// Anything of a description that is loaded from the checkpoint.
#[derive(Clone, Copy)]
pub(crate) enum WeightSpec<'a> {
    Matrix(&'a MatrixSpec),
    Vector(&'a VectorSpec),
}

impl Description {
    pub fn vocabulary(&self) -> usize {
        self.embedding.outputs()
    }

    /// The width of the residual stream.
    pub fn hidden(&self) -> usize {
        self.embedding.inputs
    }

    /// The matrix that makes the logits.
    pub fn head(&self) -> &MatrixSpec {
        if self.tied { &self.embedding } else { &self.output }
    }

    /// Every weight, once. A random model's seeds count along this list, so the order is part of its bits.
    pub fn weights(&self) -> Vec<WeightSpec<'_>> {
        // The largest matrices come first, so that a source and its packed copy coexist while little else is loaded.
        let tables = [Some(&self.embedding), (!self.tied).then_some(&self.output), self.positions.as_ref()];
        let mut weights: Vec<_> = tables.into_iter().flatten().map(WeightSpec::Matrix).collect();
        weights.extend(self.layers.iter().flat_map(Layer::weights));
        weights.extend(self.final_norm.weights());
        weights
    }

    /// The name and the stored shape of every tensor that the checkpoint must have.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let mut tensors = Vec::new();
        for weight in self.weights() {
            match weight {
                WeightSpec::Vector(vector) => tensors.push((vector.name.clone(), vec![vector.len])),
                WeightSpec::Matrix(matrix) => {
                    for part in &matrix.parts {
                        let Shape { rows, cols } = matrix.stored_shape(part);
                        tensors.push((part.weight(), vec![rows, cols]));
                        tensors.extend(matrix.bias.then(|| (part.bias(), vec![part.outputs])));
                    }
                }
            }
        }
        tensors
    }

    /// The count of numbers in all the tensors.
    pub fn parameters(&self) -> usize {
        let elements = |(_, shape): (String, Vec<usize>)| shape.into_iter().fold(1, usize::saturating_mul);
        self.tensors().into_iter().map(elements).fold(0, usize::saturating_add)
    }

    /// Stores every matrix of floats, and every layer's state, as f32.
    pub fn widen(&mut self) {
        self.store_floats_as(Operand::F32);
    }

    /// The description as a profile runs it. In `int8`, floats are quantised, except for routers and learned positions:
    /// they are small, and a router's error would change which experts a token gets.
    pub fn in_profile(&self, numerics: crate::Numerics) -> Self {
        let mut description = self.clone();
        if numerics == crate::Numerics::Int8 {
            description.store_floats_as(Operand::Int8);
            let routers = description.layers.iter_mut().filter_map(|layer| match &mut layer.feed_forward {
                FeedForward::Mixture { router, .. } => Some(router),
                FeedForward::Mlp(_) => None,
            });
            let floats = routers.chain(&mut description.positions).filter(|matrix| matrix.storage == Storage::Int8);
            floats.for_each(|matrix| matrix.storage = Storage::F32);
        }
        description
    }

    fn store_floats_as(&mut self, stored: Operand) {
        let mut matrices = vec![&mut self.embedding, &mut self.output];
        matrices.extend(&mut self.positions);
        for layer in &mut self.layers {
            match &mut layer.mixer {
                Mixer::Attention(attention) => matrices.extend([&mut attention.qkv, &mut attention.projection]),
            }
            match &mut layer.feed_forward {
                FeedForward::Mlp(mlp) => matrices.extend([&mut mlp.up, &mut mlp.down]),
                FeedForward::Mixture { router, experts, .. } => {
                    matrices.extend([router, &mut experts.up, &mut experts.down]);
                }
            }
            match &mut layer.state {
                State::Paged { operand } => *operand = stored,
            }
        }
        for matrix in matrices.into_iter().filter(|matrix| !matches!(matrix.storage, Storage::Blocks(_))) {
            matrix.storage = stored.into();
        }
    }

    /// The first reason that the kernels can't run it, if there is one.
    pub fn unsupported(&self) -> Option<String> {
        self.layers.iter().find_map(Layer::unsupported)
    }
}

impl<'a> WeightSpec<'a> {
    /// What tells it from the model's other weights.
    pub fn name(self) -> &'a str {
        match self {
            Self::Matrix(matrix) => matrix.name(),
            Self::Vector(vector) => &vector.name,
        }
    }

    /// The memory that it takes on a device.
    pub fn bytes(self) -> usize {
        match self {
            Self::Matrix(matrix) => matrix.bytes(),
            Self::Vector(vector) => Storage::F32.bytes(vector.len),
        }
    }
}

impl Layer {
    /// A layer of attention, which keeps its own keys and values.
    pub fn new(
        mixer_norm: NormSpec,
        attention: AttentionSpec,
        feed_forward_norm: NormSpec,
        feed_forward: FeedForward,
    ) -> Self {
        let state = State::Paged { operand: Operand::Bf16 };
        Self { mixer_norm, mixer: Mixer::Attention(attention), feed_forward_norm, feed_forward, state }
    }

    /// Its weights, in the order of [`Description::weights`].
    pub fn weights(&self) -> Vec<WeightSpec<'_>> {
        let mixer = self.mixer_norm.weights().chain(self.mixer.weights());
        mixer.chain(self.feed_forward_norm.weights()).chain(self.feed_forward.weights()).collect()
    }

    fn unsupported(&self) -> Option<String> {
        if matches!(&self.feed_forward, FeedForward::Mixture { experts, .. } if experts.activation != Activation::SwiGlu)
        {
            return Some("only SwiGLU experts are supported".into());
        }
        match &self.mixer {
            Mixer::Attention(attention) => attention.unsupported(),
        }
    }
}

impl Mixer {
    fn weights(&self) -> Vec<WeightSpec<'_>> {
        match self {
            Self::Attention(attention) => {
                let gains = attention.head_norms.iter().flat_map(|norms| [&norms.query, &norms.key]);
                let matrices = [&attention.qkv, &attention.projection];
                gains.map(WeightSpec::Vector).chain(matrices.map(WeightSpec::Matrix)).collect()
            }
        }
    }
}

impl AttentionSpec {
    fn unsupported(&self) -> Option<String> {
        let Self { heads, kv_heads, head_dim, .. } = *self;
        if !heads.is_multiple_of(kv_heads) {
            return Some(format!("{heads} attention heads can't share {kv_heads} key heads equally"));
        }
        if head_dim > MAX_HEAD_DIM || (self.rope.is_some() && !head_dim.is_multiple_of(2)) {
            let supported = format!("it must be at most {MAX_HEAD_DIM}, and even with RoPE");
            return Some(format!("a head size of {head_dim} is not supported; {supported}"));
        }
        None
    }
}

impl FeedForward {
    fn weights(&self) -> Vec<WeightSpec<'_>> {
        match self {
            Self::Mlp(mlp) => [&mlp.up, &mlp.down].map(WeightSpec::Matrix).into(),
            Self::Mixture { router, experts, .. } => {
                [router, &experts.up, &experts.down].map(WeightSpec::Matrix).into()
            }
        }
    }
}

impl NormSpec {
    /// RMSNorm with the gains `MODULE.weight`.
    pub fn rms(module: &str, len: usize, epsilon: f32) -> Self {
        Self { gain: VectorSpec { name: format!("{module}.weight"), len }, bias: None, epsilon }
    }

    /// LayerNorm with `MODULE.weight` and `MODULE.bias`.
    pub fn layer_norm(module: &str, len: usize, epsilon: f32) -> Self {
        Self { bias: Some(VectorSpec { name: format!("{module}.bias"), len }), ..Self::rms(module, len, epsilon) }
    }

    pub fn weights(&self) -> impl Iterator<Item = WeightSpec<'_>> {
        std::iter::once(&self.gain).chain(&self.bias).map(WeightSpec::Vector)
    }
}

impl MatrixSpec {
    /// One `torch.nn.Linear` or `Embedding`, with no bias.
    pub fn new(module: impl Into<String>, outputs: usize, inputs: usize) -> Self {
        Self::stacked([(module.into(), outputs)], inputs)
    }

    /// Several that take the same input, each with its count of outputs.
    pub fn stacked(parts: impl IntoIterator<Item = (String, usize)>, inputs: usize) -> Self {
        let parts = parts.into_iter().map(|(module, outputs)| Part { module, outputs }).collect();
        Self { parts, inputs, bias: false, transposed: false, groups: 1, gated: false, storage: Storage::Bf16 }
    }

    /// What tells it from the model's other matrices.
    pub fn name(&self) -> &str {
        &self.parts[0].module
    }

    /// Outputs by inputs, of one group. The rows of a gated matrix count both gate and up.
    pub fn shape(&self) -> Shape {
        Shape::new(self.rows() / self.groups, self.inputs)
    }

    /// Columns in the result of a matmul.
    pub fn outputs(&self) -> usize {
        if self.gated { self.shape().rows / 2 } else { self.shape().rows }
    }

    /// The memory that all its groups take on a device.
    pub fn bytes(&self) -> usize {
        self.storage.bytes(self.rows().saturating_mul(self.inputs))
    }

    /// The shape that one of its parts has in the checkpoint.
    pub fn stored_shape(&self, part: &Part) -> Shape {
        if self.transposed { Shape::new(self.inputs, part.outputs) } else { Shape::new(part.outputs, self.inputs) }
    }

    fn rows(&self) -> usize {
        self.parts.iter().map(|part| part.outputs).sum()
    }
}

impl Part {
    pub fn weight(&self) -> String {
        format!("{}.weight", self.module)
    }

    pub fn bias(&self) -> String {
        format!("{}.bias", self.module)
    }
}
