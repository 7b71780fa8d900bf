//! The parts of a description that Llama and its relatives share, under transformers' names for fields and tensors.

use crate::Result;
use crate::checkpoint::description::{
    Activation, AttentionSpec, Description, FeedForward, HeadNormsSpec, Layer, MatrixSpec, MlpSpec, NormSpec,
    VectorSpec,
};
use crate::checkpoint::fields::Fields;
use crate::checkpoint::rope::Rope;
use crate::ops::NormScope;

/// What a family's config class assumes where config.json is silent.
pub(super) struct Defaults {
    /// `max_position_embeddings`.
    pub context: usize,
    /// `num_key_value_heads`; `None` for one to each query head.
    pub kv_heads: Option<usize>,
    /// `head_dim`; `None` for the hidden size over the heads.
    pub head_dim: Option<usize>,
}

/// Which matrices of a layer have a bias.
#[derive(Clone, Copy, Default)]
pub(super) struct Biases {
    pub qkv: bool,
    pub projection: bool,
    pub mlp: bool,
}

impl Biases {
    /// As `attention_bias` and `mlp_bias` say.
    pub fn read(config: &Fields) -> Result<Self> {
        let attention = config.or("attention_bias", false)?;
        Ok(Self { qkv: attention, projection: attention, mlp: config.or("mlp_bias", false)? })
    }
}

/// A config's sizes. Its methods make a Llama's parts, which a family changes where it differs.
#[derive(Clone)]
pub(super) struct LlamaLike {
    pub layers: usize,
    pub hidden: usize,
    pub context: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub intermediate: usize,
    pub epsilon: f32,
    pub rope: Option<Rope>,
    pub activation: Activation,
    /// Whether the checkpoint stores each norm's gains less 1.
    pub gains_plus_one: bool,
    vocabulary: usize,
    heads: usize,
    tied: bool,
    biases: Biases,
}

impl LlamaLike {
    pub fn read(config: &Fields, defaults: Defaults, biases: Biases) -> Result<Self> {
        config.one_of("hidden_act", &["silu", "swish"])?;
        let hidden = config.size("hidden_size", None)?;
        let heads = config.size("num_attention_heads", None)?;
        // A null stands for one to each query head, whatever the family's default is.
        let default_kv_heads = defaults.kv_heads.filter(|_| !config.mentions("num_key_value_heads")).unwrap_or(heads);
        let stated_context = config.size("max_position_embeddings", Some(defaults.context))?;
        let rope = Rope::read(config, stated_context)?;
        Ok(Self {
            layers: super::layer_count(config, "num_hidden_layers")?,
            hidden,
            context: rope.context(stated_context),
            vocabulary: config.size("vocab_size", None)?,
            heads,
            kv_heads: config.size("num_key_value_heads", Some(default_kv_heads))?,
            head_dim: config.size("head_dim", defaults.head_dim.or(Some(hidden / heads)))?,
            intermediate: config.size("intermediate_size", None)?,
            epsilon: config.positive("rms_norm_eps", Some(1e-6))? as f32,
            rope: Some(rope),
            activation: Activation::SwiGlu,
            gains_plus_one: false,
            tied: config.or("tie_word_embeddings", false)?,
            biases,
        })
    }

    /// The whole model. `parts` gives the attention and the feed-forward of the layer with each index.
    pub fn description(&self, parts: impl Fn(usize) -> (AttentionSpec, FeedForward)) -> Description {
        let layer = |index| {
            let ((attention, feed_forward), norm) = (parts(index), |name| self.norm(&module(index, name)));
            Layer::new(norm("input_layernorm"), attention, norm("post_attention_layernorm"), feed_forward)
        };
        self.of_layers((0..self.layers).map(layer).collect())
    }

    /// The whole model, with any layers.
    pub fn of_layers(&self, layers: Vec<Layer>) -> Description {
        let embedding = MatrixSpec::new("model.embed_tokens", self.vocabulary, self.hidden);
        Description { tied: self.tied, ..Description::new(self.context, embedding, layers, self.norm("model.norm")) }
    }

    /// An RMSNorm of the residual stream, or of a branch.
    pub fn norm(&self, module: &str) -> NormSpec {
        NormSpec { gain: self.gain(module, self.hidden), bias: None, epsilon: self.epsilon }
    }

    /// The gains of any RMSNorm.
    pub fn gain(&self, module: &str, len: usize) -> VectorSpec {
        VectorSpec { plus_one: self.gains_plus_one, ..VectorSpec::new(format!("{module}.weight"), len) }
    }

    /// Puts a norm after each of a layer's branches. In such a family `post_attention_layernorm` is one of those.
    pub fn add_post_norms(&self, index: usize, layer: &mut Layer) {
        layer.mixer_post_norm = Some(self.norm(&module(index, "post_attention_layernorm")));
        layer.feed_forward_post_norm = Some(self.norm(&module(index, "post_feedforward_layernorm")));
    }

    /// A layer's attention, with RoPE.
    pub fn attention(&self, layer: usize, window: Option<usize>) -> AttentionSpec {
        let Self { hidden, heads, kv_heads, head_dim, biases, .. } = *self;
        let linear = |name: &str| module(layer, &format!("self_attn.{name}"));
        let (queries, keys) = (heads * head_dim, kv_heads * head_dim);
        let qkv = [(linear("q_proj"), queries), (linear("k_proj"), keys), (linear("v_proj"), keys)];
        let qkv = MatrixSpec { bias: biases.qkv, ..MatrixSpec::stacked(qkv, hidden) };
        let projection = MatrixSpec { bias: biases.projection, ..MatrixSpec::new(linear("o_proj"), hidden, queries) };
        AttentionSpec {
            rope: self.rope.clone(),
            window,
            ..AttentionSpec::new(qkv, [heads, kv_heads, head_dim], projection)
        }
    }

    /// The same, with `q_norm` and `k_norm` over each head.
    pub fn normed_attention(&self, layer: usize, window: Option<usize>) -> AttentionSpec {
        let [query, key] =
            ["self_attn.q_norm", "self_attn.k_norm"].map(|name| self.gain(&module(layer, name), self.head_dim));
        let norms = HeadNormsSpec { query, key: Some(key), epsilon: self.epsilon, scope: NormScope::Head };
        AttentionSpec { head_norms: Some(norms), ..self.attention(layer, window) }
    }

    /// The same, where `q_proj` also makes a gate for each head.
    pub fn gated_attention(&self, layer: usize) -> AttentionSpec {
        let mut attention = AttentionSpec { gated: true, ..self.normed_attention(layer, None) };
        attention.qkv.parts[0].outputs *= 2;
        attention
    }

    /// A layer's dense MLP.
    pub fn mlp(&self, layer: usize) -> FeedForward {
        FeedForward::Mlp(self.swiglu(&[module(layer, "mlp")], self.intermediate))
    }

    /// A dense MLP whose first module holds the gate above up.
    pub fn fused_mlp(&self, [gate_up, down]: [String; 2], width: usize) -> FeedForward {
        let up = MatrixSpec { gated: true, ..MatrixSpec::new(gate_up, 2 * width, self.hidden) };
        FeedForward::Mlp(MlpSpec { up, activation: self.activation, down: MatrixSpec::new(down, self.hidden, width) })
    }

    /// Gated MLPs of one width, with a group for each of `modules`.
    pub fn swiglu(&self, modules: &[String], width: usize) -> MlpSpec {
        self.named_mlps(modules, ["gate_proj", "up_proj", "down_proj"], width)
    }

    /// The same, with other names for the three matrices.
    pub fn named_mlps(&self, modules: &[String], [gate, up, down]: [&str; 3], width: usize) -> MlpSpec {
        let (groups, bias) = (modules.len(), self.biases.mlp);
        let up = modules.iter().flat_map(|mlp| [gate, up].map(|name| (format!("{mlp}.{name}"), width)));
        let down = modules.iter().map(|mlp| (format!("{mlp}.{down}"), self.hidden));
        MlpSpec {
            up: MatrixSpec { groups, bias, gated: true, ..MatrixSpec::stacked(up, self.hidden) },
            activation: self.activation,
            down: MatrixSpec { groups, bias, ..MatrixSpec::stacked(down, width) },
        }
    }

    /// Each layer's window. `layer_types` says which layers have `window`; without it, those from `first` on do.
    pub fn windows(&self, config: &Fields, window: Option<usize>, first: usize) -> Result<Vec<Option<usize>>> {
        self.windows_where(config, window, |layer| layer >= first)
    }

    /// The same, with any rule in place of `layer_types`.
    pub fn windows_where(
        &self,
        config: &Fields,
        window: Option<usize>,
        slides: impl Fn(usize) -> bool,
    ) -> Result<Vec<Option<usize>>> {
        let layers = self.layers;
        let Some(types) = layer_types(config, layers)? else {
            return Ok((0..layers).map(|layer| window.filter(|_| slides(layer))).collect());
        };
        let of_type = |name: &String| match name.as_str() {
            "full_attention" => Ok(None),
            "sliding_attention" if window.is_some() => Ok(window),
            _ => Err(config.error(format_args!(
                "layer_types holds {name:?}; only full_attention, and sliding_attention with a window, are supported"
            ))),
        };
        types.iter().map(of_type).collect()
    }
}

/// `layer_types`, which must have an entry for each layer if it is given.
pub(super) fn layer_types(config: &Fields, layers: usize) -> Result<Option<Vec<String>>> {
    match config.get::<Vec<String>>("layer_types")? {
        Some(types) if types.len() != layers => {
            Err(config.error(format_args!("layer_types has {} entries for {layers} layers", types.len())))
        }
        types => Ok(types),
    }
}

/// The full name of a module in a layer.
pub(super) fn module(layer: usize, name: &str) -> String {
    format!("model.layers.{layer}.{name}")
}

/// `sliding_window`, which is 4,096 if it is absent, and off if it is null.
pub(super) fn sliding_window(config: &Fields) -> Result<Option<usize>> {
    if config.mentions("sliding_window") && config.value("sliding_window").is_none() {
        return Ok(None);
    }
    config.size("sliding_window", Some(4096)).map(Some)
}

/// The same, for a family in which `use_sliding_window` turns it on.
pub(super) fn sliding_window_if_used(config: &Fields) -> Result<Option<usize>> {
    if config.or("use_sliding_window", false)? { sliding_window(config) } else { Ok(None) }
}
