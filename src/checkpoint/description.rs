//! A model as a list of layers. A family's file makes a description, and nothing after that knows the family.
//!
//! A `Spec` names tensors and gives their sizes. The type of the same name in [`ops`](crate::ops) holds the numbers.

mod weights;

pub(crate) use self::weights::{Layout, MatrixSpec, NormSpec, Part, VectorForm, VectorSpec, WeightSpec};
use super::rope::Rope;
use crate::Operand;
use crate::ops::{DeltaNetShape, Epilogue, KvSource, MAX_HEAD_DIM, NormScope, Storage};

/// A decoder: an embedding, layers that each add to the residual stream, a norm and the matrix that makes logits.
#[derive(Clone, Debug)]
pub(crate) struct Description {
    /// The most positions in a sequence.
    pub context: usize,
    /// A row for each token.
    pub embedding: MatrixSpec,
    pub embedding_factor: f32,
    /// A row for each position, added to the token's.
    pub positions: Option<MatrixSpec>,
    pub layer_embeddings: Option<LayerEmbeddingsSpec>,
    pub layers: Vec<Layer>,
    pub final_norm: NormSpec,
    pub output: MatrixSpec,
    /// Whether the embedding is used in place of `output`.
    pub tied: bool,
    pub logit_factor: f32,
    /// A soft cap on the logits, after their factor.
    pub logit_cap: Option<f32>,
    /// How the names begin of tensors that make no part of the logits of text, such as those of a vision tower.
    pub unloaded: Vec<String>,
}

/// A further embedding of the token for each layer, side by side: `table[token] + norm(projection(h)) * factor`, where
/// h is the first residual stream and the norm takes each layer's part alone.
#[derive(Clone, Debug)]
pub(crate) struct LayerEmbeddingsSpec {
    pub table: MatrixSpec,
    pub projection: MatrixSpec,
    pub norm: NormSpec,
    pub factor: f32,
}

/// `h += post_norm(projection(gelu(gate(h)) * factor * the layer's embedding))`.
#[derive(Clone, Debug)]
pub(crate) struct LayerInputSpec {
    pub gate: MatrixSpec,
    pub factor: f32,
    pub projection: MatrixSpec,
    pub post_norm: NormSpec,
}

/// Two branches, the mixer and the feed-forward, each of which takes `h += post_norm(branch(norm(h))) * branch_factor`.
#[derive(Clone, Debug)]
pub(crate) struct Layer {
    pub mixer_norm: Option<NormSpec>,
    pub mixer: Mixer,
    /// An RMSNorm, as every norm after a branch is.
    pub mixer_post_norm: Option<NormSpec>,
    pub feed_forward_norm: Option<NormSpec>,
    pub feed_forward: FeedForward,
    pub feed_forward_post_norm: Option<NormSpec>,
    pub branch_factor: f32,
    /// A third branch, in a model that has [`LayerEmbeddingsSpec`].
    pub layer_input: Option<LayerInputSpec>,
    /// One number, which multiplies the residual stream last.
    pub output_factor: Option<VectorSpec>,
    pub state: State,
}

/// The part of a layer in which a position sees those before it.
#[derive(Clone, Debug)]
pub(crate) enum Mixer {
    Attention(AttentionSpec),
    DeltaNet(DeltaNetSpec),
}

/// Gated DeltaNet, between its two matmuls. The other fields are those of [`DeltaNet`](crate::ops::DeltaNet).
#[derive(Clone, Debug)]
pub(crate) struct DeltaNetSpec {
    pub input: MatrixSpec,
    pub shape: DeltaNetShape,
    pub convolution: VectorSpec,
    pub rate: VectorSpec,
    pub bias: VectorSpec,
    pub gain: VectorSpec,
    pub epsilon: f32,
    pub projection: MatrixSpec,
}

/// Causal grouped-query attention, between its two matmuls.
#[derive(Clone, Debug)]
pub(crate) struct AttentionSpec {
    /// Makes the query heads, then the key heads and the value heads, as far as `source` has them.
    pub qkv: MatrixSpec,
    pub source: KvSource,
    /// Whether each query head is followed by a gate, whose sigmoid multiplies the head's result.
    pub gated: bool,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub head_norms: Option<HeadNormsSpec>,
    pub rope: Option<Rope>,
    /// A factor on the queries of each position, from [`Scaling::Queries`](super::rope::Scaling::Queries).
    pub query_factors: Option<Rope>,
    /// The factor on each score.
    pub scale: f32,
    pub soft_cap: Option<f32>,
    /// For each head, the score of a further position whose value is 0.
    pub sinks: Option<VectorSpec>,
    /// If set, a position sees only this many, its own included.
    pub window: Option<usize>,
    pub projection: MatrixSpec,
}

/// RMSNorm of queries and keys, before RoPE.
#[derive(Clone, Debug)]
pub(crate) struct HeadNormsSpec {
    pub query: VectorSpec,
    /// Absent from a layer that makes no keys.
    pub key: Option<VectorSpec>,
    pub epsilon: f32,
    pub scope: NormScope,
}

/// The part of a layer that takes each position alone.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "there is one for each layer")]
pub(crate) enum FeedForward {
    Mlp(MlpSpec),
    Mixture(MixtureSpec),
}

/// Each position goes through the `top_k` experts with the highest logits from `router`.
#[derive(Clone, Debug)]
pub(crate) struct MixtureSpec {
    pub router: MatrixSpec,
    /// Its matrices have a group for each expert.
    pub experts: MlpSpec,
    pub top_k: usize,
    /// Whether the weights of the chosen experts are scaled to a sum of 1.
    pub normalise: bool,
    /// A factor on each expert's weight.
    pub scales: Option<VectorSpec>,
    pub dense: Option<Box<Dense>>,
}

/// An MLP that every position goes through, and that is added to a mixture. It takes the layer's `feed_forward_norm`.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "there is one for each layer")]
pub(crate) enum Dense {
    /// Qwen's shared expert, `mlp(x) * sigmoid(gate(x))`. The gate has one output.
    Shared { mlp: MlpSpec, gate: MatrixSpec },
    /// Gemma 4's. The router and the experts have their own norms of the residual stream, and both results have one.
    Parallel {
        mlp: MlpSpec,
        mlp_post_norm: NormSpec,
        router_norm: NormSpec,
        /// Multiplies the router's input.
        router_factor: f32,
        experts_norm: NormSpec,
        experts_post_norm: NormSpec,
    },
}

/// `down(activation(up(x)))`.
#[derive(Clone, Debug)]
pub(crate) struct MlpSpec {
    pub up: MatrixSpec,
    pub activation: Activation,
    pub down: MatrixSpec,
}

/// As the [`Epilogue`]s of these names. All but `Gelu` take a [gated](MatrixSpec::gated) matrix.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Activation {
    SwiGlu,
    GeGlu,
    ClampedSwiGlu,
    Gelu,
}

/// What a layer keeps of a sequence from one step to the next.
#[derive(Clone, Copy, Debug)]
pub(crate) enum State {
    /// The key and the value of every position, in pages of the cache.
    Paged { operand: Operand },
    /// Nothing: it reads the pages of this earlier layer, which has the same heads and window.
    Borrowed { layer: usize },
    /// One slot, whatever the length of the sequence.
    Recurrent,
}

/// A list of weights that can be changed in place.
#[derive(Default)]
pub(crate) struct Listed<'a>(Vec<WeightSpec<&'a mut MatrixSpec, &'a mut VectorSpec>>);

impl Description {
    /// A decoder with none of the options, and an `output` of its own.
    pub fn new(context: usize, embedding: MatrixSpec, layers: Vec<Layer>, final_norm: NormSpec) -> Self {
        Self {
            context,
            output: MatrixSpec::new("lm_head", embedding.outputs(), embedding.inputs),
            embedding,
            embedding_factor: 1.0,
            positions: None,
            layer_embeddings: None,
            layers,
            final_norm,
            tied: false,
            logit_factor: 1.0,
            logit_cap: None,
            unloaded: Vec::new(),
        }
    }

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
    pub fn weights_mut(&mut self) -> Vec<WeightSpec<&mut MatrixSpec, &mut VectorSpec>> {
        let mut list = Listed::default();
        // The largest matrices come first, so that a source and its packed copy coexist while little else is loaded.
        if let Some(LayerEmbeddingsSpec { table, projection, norm, .. }) = &mut self.layer_embeddings {
            list.matrices([table, projection]).norms([norm]);
        }
        list.matrices([&mut self.embedding]).matrices((!self.tied).then_some(&mut self.output));
        list.matrices(&mut self.positions);
        self.layers.iter_mut().for_each(|layer| layer.list(&mut list));
        list.norms([&mut self.final_norm]);
        list.0
    }

    /// A copy of each of those.
    pub fn weights(&self) -> Vec<WeightSpec> {
        copies(self.clone().weights_mut())
    }

    /// The matrices among them.
    pub fn matrices_mut(&mut self) -> impl Iterator<Item = &mut MatrixSpec> {
        self.weights_mut().into_iter().filter_map(|weight| match weight {
            WeightSpec::Matrix(matrix) => Some(matrix),
            WeightSpec::Vector(_) => None,
        })
    }

    /// The name and the stored shape of every tensor that the checkpoint must have.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let tensors = |weight: WeightSpec| match weight {
            WeightSpec::Vector(vector) => vec![(vector.name, vector.shape)],
            WeightSpec::Matrix(matrix) => matrix.parts.iter().flat_map(|part| matrix.tensors(part)).collect(),
        };
        self.weights().into_iter().flat_map(tensors).collect()
    }

    /// The count of numbers in all the tensors.
    pub fn parameters(&self) -> usize {
        let numbers = |weight: WeightSpec| match weight {
            WeightSpec::Matrix(matrix) => matrix.rows().saturating_mul(matrix.inputs + usize::from(matrix.bias)),
            WeightSpec::Vector(vector) => vector.len,
        };
        self.weights().into_iter().map(numbers).fold(0, usize::saturating_add)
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
            let routers = description.layers.iter_mut().flat_map(|layer| layer.feed_forward.routers());
            let floats = routers.chain(&mut description.positions).filter(|matrix| matrix.storage == Storage::Int8);
            floats.for_each(|matrix| matrix.storage = Storage::F32);
        }
        description
    }

    fn store_floats_as(&mut self, stored: Operand) {
        let floats = self.matrices_mut().filter(|matrix| !matches!(matrix.storage, Storage::Blocks(_)));
        floats.for_each(|matrix| matrix.storage = stored.into());
        for layer in &mut self.layers {
            if let State::Paged { operand } = &mut layer.state {
                *operand = stored;
            }
        }
    }

    /// The first reason that the kernels can't run it, if there is one.
    pub fn unsupported(&self) -> Option<String> {
        let pages = |layer: &Layer| layer.attention().map(|it| (it.kv_heads, it.head_dim, it.window));
        self.layers.iter().find_map(|layer| match layer.state {
            State::Borrowed { layer: lender } if pages(layer) != pages(&self.layers[lender]) => {
                Some(format!("layer {lender} and a layer that reads its cache differ in their heads"))
            }
            _ => layer.unsupported(),
        })
    }
}

fn copies(weights: Vec<WeightSpec<&mut MatrixSpec, &mut VectorSpec>>) -> Vec<WeightSpec> {
    let copy = |weight: WeightSpec<&mut MatrixSpec, &mut VectorSpec>| match weight {
        WeightSpec::Matrix(matrix) => WeightSpec::Matrix(matrix.clone()),
        WeightSpec::Vector(vector) => WeightSpec::Vector(vector.clone()),
    };
    weights.into_iter().map(copy).collect()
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
        Self::with_mixer(mixer_norm, Mixer::Attention(attention), state, feed_forward_norm, feed_forward)
    }

    /// A layer with a norm before each branch, and no other option.
    pub fn with_mixer(
        mixer_norm: NormSpec,
        mixer: Mixer,
        state: State,
        feed_forward_norm: NormSpec,
        feed_forward: FeedForward,
    ) -> Self {
        Self {
            mixer_norm: Some(mixer_norm),
            mixer,
            mixer_post_norm: None,
            feed_forward_norm: Some(feed_forward_norm),
            feed_forward,
            feed_forward_post_norm: None,
            branch_factor: 1.0,
            layer_input: None,
            output_factor: None,
            state,
        }
    }

    /// A copy of each of its weights.
    pub fn weights(&self) -> Vec<WeightSpec> {
        let (mut layer, mut list) = (self.clone(), Listed::default());
        layer.list(&mut list);
        copies(list.0)
    }

    pub fn attention(&self) -> Option<&AttentionSpec> {
        match &self.mixer {
            Mixer::Attention(attention) => Some(attention),
            Mixer::DeltaNet(_) => None,
        }
    }

    fn list<'a>(&'a mut self, list: &mut Listed<'a>) {
        list.norms(&mut self.mixer_norm);
        self.mixer.list(list);
        list.norms(&mut self.mixer_post_norm).norms(&mut self.feed_forward_norm);
        self.feed_forward.list(list);
        list.norms(&mut self.feed_forward_post_norm).vectors(&mut self.output_factor);
        if let Some(LayerInputSpec { gate, projection, post_norm, .. }) = &mut self.layer_input {
            list.matrices([gate, projection]).norms([post_norm]);
        }
    }

    fn unsupported(&self) -> Option<String> {
        match &self.mixer {
            Mixer::Attention(attention) => attention.unsupported(),
            Mixer::DeltaNet(delta_net) => delta_net.shape.problem(),
        }
    }
}

impl Mixer {
    fn list<'a>(&'a mut self, list: &mut Listed<'a>) {
        match self {
            Self::Attention(AttentionSpec { head_norms, sinks, qkv, projection, .. }) => {
                if let Some(HeadNormsSpec { query, key, .. }) = head_norms {
                    list.vectors([query]).vectors(key);
                }
                list.vectors(sinks).matrices([qkv, projection]);
            }
            Self::DeltaNet(DeltaNetSpec { input, convolution, rate, bias, gain, projection, .. }) => {
                list.vectors([convolution, rate, bias, gain]).matrices([input, projection]);
            }
        }
    }
}

impl AttentionSpec {
    /// Attention with the usual scale, and no RoPE or other option.
    pub fn new(qkv: MatrixSpec, [heads, kv_heads, head_dim]: [usize; 3], projection: MatrixSpec) -> Self {
        Self {
            qkv,
            source: KvSource::KeysAndValues,
            gated: false,
            heads,
            kv_heads,
            head_dim,
            head_norms: None,
            rope: None,
            query_factors: None,
            scale: (1.0 / (head_dim as f64).sqrt()) as f32,
            soft_cap: None,
            sinks: None,
            window: None,
            projection,
        }
    }

    fn unsupported(&self) -> Option<String> {
        let Self { heads, kv_heads, head_dim, .. } = *self;
        if !heads.is_multiple_of(kv_heads) {
            return Some(format!("{heads} attention heads can't share {kv_heads} key heads equally"));
        }
        if !(1..=MAX_HEAD_DIM).contains(&head_dim) {
            return Some(format!("a head size of {head_dim} is not supported; it must be from 1 to {MAX_HEAD_DIM}"));
        }
        self.rope.as_ref()?.unsupported(head_dim)
    }
}

impl FeedForward {
    /// The matrices that decide how much of each expert a token gets.
    pub fn routers(&mut self) -> Vec<&mut MatrixSpec> {
        match self {
            Self::Mlp(_) => Vec::new(),
            Self::Mixture(MixtureSpec { router, dense, .. }) => match dense.as_deref_mut() {
                Some(Dense::Shared { gate, .. }) => vec![router, gate],
                _ => vec![router],
            },
        }
    }

    fn list<'a>(&'a mut self, list: &mut Listed<'a>) {
        match self {
            Self::Mlp(mlp) => list.mlp(mlp),
            Self::Mixture(MixtureSpec { router, experts, scales, dense, .. }) => {
                list.matrices([router]).mlp(experts).vectors(scales);
                match dense.as_deref_mut() {
                    None => list,
                    Some(Dense::Shared { mlp, gate }) => list.mlp(mlp).matrices([gate]),
                    Some(Dense::Parallel {
                        mlp, mlp_post_norm, router_norm, experts_norm, experts_post_norm, ..
                    }) => list.mlp(mlp).norms([mlp_post_norm, router_norm, experts_norm, experts_post_norm]),
                }
            }
        };
    }
}

impl<'a> Listed<'a> {
    pub fn matrices(&mut self, matrices: impl IntoIterator<Item = &'a mut MatrixSpec>) -> &mut Self {
        self.0.extend(matrices.into_iter().map(WeightSpec::Matrix));
        self
    }

    pub fn vectors(&mut self, vectors: impl IntoIterator<Item = &'a mut VectorSpec>) -> &mut Self {
        self.0.extend(vectors.into_iter().map(WeightSpec::Vector));
        self
    }

    fn norms(&mut self, norms: impl IntoIterator<Item = &'a mut NormSpec>) -> &mut Self {
        self.vectors(norms.into_iter().flat_map(|norm| std::iter::once(&mut norm.gain).chain(&mut norm.bias)))
    }

    fn mlp(&mut self, mlp: &'a mut MlpSpec) -> &mut Self {
        self.matrices([&mut mlp.up, &mut mlp.down])
    }
}

impl Activation {
    pub fn epilogue(self) -> Epilogue {
        match self {
            Self::SwiGlu => Epilogue::SwiGlu,
            Self::GeGlu => Epilogue::GeGlu,
            Self::ClampedSwiGlu => Epilogue::ClampedSwiGlu,
            Self::Gelu => Epilogue::Gelu,
        }
    }
}
