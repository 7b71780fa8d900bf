//! config.json, read with transformers' defaults. A field that changes the arithmetic is obeyed or refused.

use serde_json::Value;

use super::fields::Fields;
use super::rope::Rope;
use crate::Result;
use crate::ops::MAX_HEAD_DIM;

const MAX_LAYERS: usize = 1024;
const MAX_EXPERTS_IN_ALL: usize = 1 << 17;

/// Fields by which other architectures, some of them labelled `llama`, change the arithmetic.
const FOREIGN_FIELDS: [&str; 17] = [
    "attention_chunk_size",
    "attention_multiplier",
    "attn_logit_softcapping",
    "clip_qkv",
    "dim_model_base",
    "dual_chunk_attention_config",
    "embedding_multiplier",
    "final_logit_softcapping",
    "llama_4_scaling",
    "logit_scale",
    "logits_scaling",
    "no_rope_layers",
    "per_layer_config",
    "query_pre_attn_scalar",
    "residual_multiplier",
    "scale_depth",
    "scale_emb",
];

/// A kind of decoder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Family {
    /// Llama 2 and 3, and SmolLM2.
    Llama,
    /// Mistral.
    Mistral,
    /// Qwen2 and Qwen2.5.
    Qwen2,
    /// Qwen3.
    Qwen3,
    /// Qwen3's mixture of experts.
    Qwen3Moe,
    /// GPT-2.
    Gpt2,
}

/// Each family with its `model_type` and its architecture.
const FAMILIES: [(Family, &str, &str); 6] = [
    (Family::Llama, "llama", "LlamaForCausalLM"),
    (Family::Mistral, "mistral", "MistralForCausalLM"),
    (Family::Qwen2, "qwen2", "Qwen2ForCausalLM"),
    (Family::Qwen3, "qwen3", "Qwen3ForCausalLM"),
    (Family::Qwen3Moe, "qwen3_moe", "Qwen3MoeForCausalLM"),
    (Family::Gpt2, "gpt2", "GPT2LMHeadModel"),
];

/// The sizes and settings of a decoder.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// The kind of decoder.
    pub family: Family,
    /// Logits in a row. The tokenizer may have fewer tokens.
    pub vocabulary: usize,
    /// The most positions in a sequence.
    pub context: usize,
    /// Layers.
    pub layers: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Elements in a head.
    pub head_dim: usize,
    /// The width of a dense MLP.
    pub intermediate: usize,
    pub(crate) epsilon: f32,
    pub(crate) tied: bool,
    pub(crate) qkv_bias: bool,
    pub(crate) projection_bias: bool,
    pub(crate) mlp_bias: bool,
    /// Without it, positions are learned.
    pub(crate) rope: Option<Rope>,
    pub(crate) mixture: Option<Mixture>,
    pub(crate) each_layer: Vec<LayerConfig>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Mixture {
    pub experts: usize,
    pub top_k: usize,
    pub intermediate: usize,
    pub normalise: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LayerConfig {
    /// The factor on attention scores.
    pub scale: f32,
    pub window: Option<usize>,
    /// Whether its MLP is a mixture of experts.
    pub sparse: bool,
}

impl Config {
    pub(super) fn read(fields: &Fields) -> Result<Self> {
        let family = family(fields)?;
        if let Some(key) = ["quantization_config", "quantization"].into_iter().find(|key| fields.value(key).is_some()) {
            let problem = format!("{key} marks a quantised checkpoint; only bf16, f16 and f32 weights are supported");
            return Err(fields.error(problem));
        }
        FOREIGN_FIELDS.into_iter().try_for_each(|key| fields.only(key, Value::Null))?;
        fields.only("is_causal", true)?;
        fields.only("add_cross_attention", false)?;
        let config = if family == Family::Gpt2 { Self::gpt2(fields) } else { Self::llama_like(family, fields) }?;

        let Self { heads, kv_heads, head_dim, .. } = config;
        if !heads.is_multiple_of(kv_heads) {
            return Err(fields.error(format_args!("{heads} attention heads can't share {kv_heads} key heads equally")));
        }
        if head_dim > MAX_HEAD_DIM || (config.rope.is_some() && !head_dim.is_multiple_of(2)) {
            let supported = format!("it must be at most {MAX_HEAD_DIM}, and even with RoPE");
            return Err(fields.error(format_args!("a head size of {head_dim} is not supported; {supported}")));
        }
        Ok(config)
    }

    fn llama_like(family: Family, fields: &Fields) -> Result<Self> {
        one_of(fields, "hidden_act", &["silu", "swish"])?;
        let (hidden, heads) = (fields.size("hidden_size", None)?, fields.size("num_attention_heads", None)?);
        let layers = layer_count(fields, "num_hidden_layers")?;
        let (context, kv_heads) = match family {
            Family::Llama => (2048, heads),
            Family::Mistral => (131_072, 8),
            Family::Qwen3Moe => (32_768, 4),
            _ => (32_768, 32),
        };
        let kv_heads = if fields.mentions("num_key_value_heads") { heads } else { kv_heads };
        let head_dim = fields.size("head_dim", Some(if family == Family::Qwen3 { 128 } else { hidden / heads }))?;
        let context = fields.size("max_position_embeddings", Some(context))?;
        let rope = Rope::read(fields, context)?;
        let attention_bias = fields.or("attention_bias", false)?;
        let mixture = (family == Family::Qwen3Moe).then(|| mixture(fields, layers)).transpose()?;

        let (sparse_step, dense) =
            (fields.size("decoder_sparse_step", Some(1))?, fields.or("mlp_only_layers", vec![])?);
        let each_layer = windows(family, fields, layers)?.into_iter().enumerate().map(|(layer, window)| LayerConfig {
            scale: (1.0 / (head_dim as f64).sqrt()) as f32,
            window,
            sparse: mixture.is_some() && (layer + 1).is_multiple_of(sparse_step) && !dense.contains(&layer),
        });
        Ok(Self {
            family,
            vocabulary: fields.size("vocab_size", None)?,
            context: rope.context(context),
            layers,
            hidden,
            heads,
            kv_heads: fields.size("num_key_value_heads", Some(kv_heads))?,
            head_dim,
            intermediate: fields.size("intermediate_size", None)?,
            epsilon: fields.positive("rms_norm_eps", Some(1e-6))? as f32,
            tied: fields.or("tie_word_embeddings", false)?,
            qkv_bias: attention_bias || family == Family::Qwen2,
            projection_bias: attention_bias && family != Family::Qwen2,
            mlp_bias: fields.or("mlp_bias", false)?,
            rope: Some(rope),
            mixture,
            each_layer: each_layer.collect(),
        })
    }

    fn gpt2(fields: &Fields) -> Result<Self> {
        one_of(fields, "activation_function", &["gelu_new", "gelu_pytorch_tanh", "gelu_fast"])?;
        let (hidden, heads) = (fields.size("n_embd", None)?, fields.size("n_head", None)?);
        if !hidden.is_multiple_of(heads) {
            return Err(fields.error(format_args!("n_embd = {hidden} is not a multiple of n_head = {heads}")));
        }
        let layers = layer_count(fields, "n_layer")?;
        let scale = if fields.or("scale_attn_weights", true)? { 1.0 / ((hidden / heads) as f64).sqrt() } else { 1.0 };
        let by_layer = fields.or("scale_attn_by_inverse_layer_idx", false)?;
        let layer = |layer: usize| {
            let scale = if by_layer { scale / (layer + 1) as f64 } else { scale } as f32;
            LayerConfig { scale, window: None, sparse: false }
        };
        Ok(Self {
            family: Family::Gpt2,
            vocabulary: fields.size("vocab_size", None)?,
            context: fields.size("n_positions", Some(1024))?,
            layers,
            hidden,
            heads,
            kv_heads: heads,
            head_dim: hidden / heads,
            intermediate: fields.size("n_inner", Some(4 * hidden))?,
            epsilon: fields.positive("layer_norm_epsilon", Some(1e-5))? as f32,
            tied: fields.or("tie_word_embeddings", true)?,
            qkv_bias: true,
            projection_bias: true,
            mlp_bias: true,
            rope: None,
            mixture: None,
            each_layer: (0..layers).map(layer).collect(),
        })
    }
}

fn family(fields: &Fields) -> Result<Family> {
    let model_type: String = fields.or("model_type", String::new())?;
    let architectures: Vec<String> = fields.or("architectures", vec![])?;
    let fits = |&(_, name, architecture): &(Family, &str, &str)| {
        name == model_type && architectures.iter().all(|listed| listed.eq_ignore_ascii_case(architecture))
    };
    FAMILIES.into_iter().find(fits).map(|(family, ..)| family).ok_or_else(|| {
        let supported = FAMILIES.map(|(.., architecture)| architecture).join(", ");
        fields.error(format_args!(
            "the architecture {architectures:?} of model_type {model_type:?} is not supported; these are: {supported}"
        ))
    })
}

fn one_of(fields: &Fields, key: &str, supported: &[&str]) -> Result<()> {
    match fields.get::<String>(key)? {
        Some(name) if !supported.contains(&name.as_str()) => {
            Err(fields.error(format_args!("{key} = {name:?} is not supported; these are: {}", supported.join(", "))))
        }
        _ => Ok(()),
    }
}

fn layer_count(fields: &Fields, key: &str) -> Result<usize> {
    match fields.size(key, None)? {
        layers @ ..=MAX_LAYERS => Ok(layers),
        layers => Err(fields.error(format_args!("{key} must be at most {MAX_LAYERS}, not {layers}"))),
    }
}

fn mixture(fields: &Fields, layers: usize) -> Result<Mixture> {
    let experts = fields.size("num_experts", Some(fields.size("num_local_experts", Some(128))?))?;
    let top_k = fields.size("num_experts_per_tok", Some(8))?;
    if top_k > experts {
        return Err(fields.error(format_args!("num_experts_per_tok = {top_k} is more than the {experts} experts")));
    }
    if experts * layers > MAX_EXPERTS_IN_ALL {
        let problem = format!("{layers} layers of {experts} experts are more than {MAX_EXPERTS_IN_ALL} experts in all");
        return Err(fields.error(problem));
    }
    let intermediate = fields.size("moe_intermediate_size", Some(768))?;
    Ok(Mixture { experts, top_k, intermediate, normalise: fields.or("norm_topk_prob", false)? })
}

/// Each layer's sliding window.
fn windows(family: Family, fields: &Fields, layers: usize) -> Result<Vec<Option<usize>>> {
    let enabled = match family {
        Family::Llama => fields.only("sliding_window", Value::Null).map(|()| false)?,
        Family::Mistral => true,
        _ => fields.or("use_sliding_window", false)?,
    };
    let switched_off = fields.mentions("sliding_window") && fields.value("sliding_window").is_none();
    let window = (enabled && !switched_off).then(|| fields.size("sliding_window", Some(4096))).transpose()?;
    let Some(types) = fields.get::<Vec<String>>("layer_types")? else {
        let first =
            if matches!(family, Family::Qwen2 | Family::Qwen3) { fields.or("max_window_layers", 28)? } else { 0 };
        return Ok((0..layers).map(|layer| window.filter(|_| layer >= first)).collect());
    };
    if types.len() != layers {
        return Err(fields.error(format_args!("layer_types has {} entries for {layers} layers", types.len())));
    }
    let of_type = |name: &String| match name.as_str() {
        "full_attention" => Ok(None),
        "sliding_attention" if window.is_some() => Ok(window),
        _ => Err(fields.error(format_args!(
            "layer_types holds {name:?}; only full_attention, and sliding_attention with a window, are supported"
        ))),
    };
    types.iter().map(of_type).collect()
}
