//! Gemma 4. Its full layers have larger heads than its sliding ones, and a model may also have an embedding for each
//! layer, last layers that read earlier ones' caches, and a mixture of experts beside each MLP.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::json;

use super::llama_like::{LlamaLike, module};
use super::mixture::Routing;
use super::{Family, gemma};
use crate::Result;
use crate::checkpoint::description::{
    AttentionSpec, Dense, Description, FeedForward, LayerEmbeddingsSpec, LayerInputSpec, MatrixSpec, MixtureSpec,
    MlpSpec, NormSpec, State, VectorSpec,
};
use crate::checkpoint::fields::Fields;
use crate::checkpoint::rope::RopeByKind;
use crate::ops::{KvSource, NormScope};

pub(super) const FAMILY: Family = Family {
    obeys: &["final_logit_softcapping", "per_layer_config"],
    ..Family::new("gemma4_text", &["Gemma4ForCausalLM"], describe)
};
/// The same decoder, without per-layer embeddings or a mixture.
pub(super) const UNIFIED: Family = Family {
    obeys: FAMILY.obeys,
    ..Family::new("gemma4_unified_text", &["Gemma4UnifiedForCausalLM"], describe_unified)
};
pub(super) const MULTIMODAL: Family = Family::multimodal("gemma4", &["Gemma4ForConditionalGeneration"], &[FAMILY]);
pub(super) const UNIFIED_MULTIMODAL: Family =
    Family::multimodal("gemma4_unified", &["Gemma4UnifiedForConditionalGeneration"], &[UNIFIED]);

/// Where a layer's heads differ from the config's.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Heads {
    head_dim: Option<u16>,
    num_key_value_heads: Option<u16>,
}

fn describe_unified(config: &Fields) -> Result<Description> {
    config.only("hidden_size_per_layer_input", 0)?;
    config.only("enable_moe_block", false)?;
    let defaults =
        json!({"max_position_embeddings": 262_144, "sliding_window": 1024, "hidden_size_per_layer_input": 0});
    describe(&config.with_defaults(defaults))
}

fn describe(config: &Fields) -> Result<Description> {
    let config = &config.with_defaults(json!({
        "vocab_size": 262_144, "num_hidden_layers": 30, "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            "sliding_attention": {"rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    }));
    // Only the tokens of an image see each other both ways.
    config.only("use_bidirectional_attention", "vision")?;
    config.only("rope_scaling", serde_json::Value::Null)?;
    let model = gemma::read(&config.without(&RopeByKind::FIELDS))?;
    let ropes = RopeByKind::read(config, model.context, [1e6, 1e4])?;
    let window = config.size("sliding_window", Some(512))?;
    let mut windows = model.windows_where(config, Some(window), |layer| layer % 6 != 5)?;
    // transformers makes the last layer a full one, whatever the config says.
    windows[model.layers - 1] = None;
    let (heads, lenders) = (heads(config, &windows)?, lenders(config, &windows)?);
    let keys_are_values = config.or("attention_k_eq_v", false)?;
    let doubles_width = config.or("use_double_wide_mlp", false)?;
    let mixture = if config.or("enable_moe_block", false)? {
        let routing = Routing::read(config, model.layers, ("num_experts", None), ("top_k_experts", None))?;
        Some((routing, config.size("moe_intermediate_size", None)?))
    } else {
        None
    };

    let mut description = gemma::description(config, &model, |layer| {
        let (window, borrows) = (windows[layer], lenders[layer].is_some());
        let source = match window {
            _ if borrows => KvSource::Cache,
            None if keys_are_values => KvSource::Keys,
            _ => KvSource::KeysAndValues,
        };
        let attention = attention(&model, layer, heads[layer], source);
        let width = if borrows && doubles_width { 2 * model.intermediate } else { model.intermediate };
        let mlp = model.swiglu(&[module(layer, "mlp")], width);
        let feed_forward = match mixture {
            Some((routing, width)) => FeedForward::Mixture(beside_experts(&model, layer, mlp, routing, width)),
            None => FeedForward::Mlp(mlp),
        };
        (AttentionSpec { window, rope: ropes.of(window), ..attention }, feed_forward)
    })?;
    for (index, layer) in description.layers.iter_mut().enumerate() {
        layer.output_factor = Some(VectorSpec::new(module(index, "layer_scalar"), 1));
        if let Some(lender) = lenders[index] {
            layer.state = State::Borrowed { layer: lender };
            // Published checkpoints have these, though nothing reads them.
            let unused = ["k_proj", "v_proj", "k_norm"].map(|name| module(index, &format!("self_attn.{name}.")));
            description.unloaded.extend(unused);
        }
    }
    if config.or("hidden_size_per_layer_input", 0)? != 0 {
        add_layer_embeddings(config, &model, &mut description)?;
    }
    Ok(description)
}

/// Each layer's heads: from `per_layer_config`, as transformers saves them, or else as they are published.
fn heads(config: &Fields, windows: &[Option<usize>]) -> Result<Vec<Heads>> {
    if config.mentions("per_layer_config") {
        let mut heads = vec![Heads::default(); windows.len()];
        for (key, layer) in config.or("per_layer_config", BTreeMap::<String, Heads>::new())? {
            let place = key.parse().ok().and_then(|index: usize| heads.get_mut(index));
            *place.ok_or_else(|| config.error(format_args!("per_layer_config names the layer {key:?}")))? = layer;
        }
        return Ok(heads);
    }
    let keys_are_values = config.or("attention_k_eq_v", false)?;
    let full = Heads {
        head_dim: Some(config.or("global_head_dim", 512)?),
        num_key_value_heads: config.get("num_global_key_value_heads")?.filter(|_| keys_are_values),
    };
    Ok(windows.iter().map(|window| if window.is_none() { full } else { Heads::default() }).collect())
}

/// For each of the last `num_kv_shared_layers` layers, the last layer of its kind before them all.
fn lenders(config: &Fields, windows: &[Option<usize>]) -> Result<Vec<Option<usize>>> {
    let owners = windows.len().saturating_sub(config.or("num_kv_shared_layers", 0)?);
    let lender = |(layer, window)| match windows[..owners].iter().rposition(|other| other == window) {
        _ if layer < owners => Ok(None),
        None => Err(config.error(format_args!("num_kv_shared_layers leaves no cache for layer {layer} to read"))),
        lender => Ok(lender),
    };
    windows.iter().enumerate().map(lender).collect()
}

fn attention(model: &LlamaLike, layer: usize, heads: Heads, source: KvSource) -> AttentionSpec {
    let mut model = model.clone();
    model.head_dim = heads.head_dim.map_or(model.head_dim, usize::from);
    model.kv_heads = heads.num_key_value_heads.map_or(model.kv_heads, usize::from);
    let mut attention = AttentionSpec { scale: 1.0, source, ..model.normed_attention(layer, None) };
    attention.qkv.parts.truncate(match source {
        KvSource::Cache => 1,
        KvSource::Keys => 2,
        KvSource::KeysAndValues => 3,
    });
    if let Some(norms) = &mut attention.head_norms {
        norms.scope = NormScope::HeadAndValue;
        norms.key.take_if(|_| source == KvSource::Cache);
    }
    attention
}

fn beside_experts(model: &LlamaLike, layer: usize, mlp: MlpSpec, routing: Routing, width: usize) -> MixtureSpec {
    let norm = |name| model.norm(&module(layer, name));
    let dense = Dense::Parallel {
        mlp,
        mlp_post_norm: norm("post_feedforward_layernorm_1"),
        router_norm: NormSpec { gain: VectorSpec::new(module(layer, "router.scale"), model.hidden), ..norm("router") },
        router_factor: (1.0 / (model.hidden as f64).sqrt()) as f32,
        experts_norm: norm("pre_feedforward_layernorm_2"),
        experts_post_norm: norm("post_feedforward_layernorm_2"),
    };
    let experts = model.stacked_experts(&module(layer, "experts"), routing.experts, width);
    MixtureSpec {
        scales: Some(VectorSpec::new(module(layer, "router.per_expert_scale"), routing.experts)),
        dense: Some(dense.into()),
        ..routing.mixture(module(layer, "router.proj"), experts)
    }
}

/// transformers has `(table * sqrt(width) + norm(projection / sqrt(hidden))) / sqrt(2)`. Here the factor inside the norm
/// moves into its epsilon, and the table's factor to where each layer takes its part.
fn add_layer_embeddings(config: &Fields, model: &LlamaLike, description: &mut Description) -> Result<()> {
    let (hidden, width) = (model.hidden, config.size("hidden_size_per_layer_input", None)?);
    let tokens = config.size("vocab_size_per_layer_input", Some(262_144))?;
    if tokens < description.vocabulary() || !width.is_multiple_of(4) {
        let supported = "a row for each token, and a hidden_size_per_layer_input that is a multiple of 4";
        return Err(config.error(format_args!("per-layer embeddings need {supported}")));
    }
    description.layer_embeddings = Some(LayerEmbeddingsSpec {
        table: MatrixSpec::new("model.embed_tokens_per_layer", tokens, model.layers * width),
        projection: MatrixSpec::new("model.per_layer_model_projection", model.layers * width, hidden),
        norm: NormSpec::rms("model.per_layer_projection_norm", width, model.epsilon * hidden as f32),
        factor: (1.0 / (width as f64).sqrt()) as f32,
    });
    for (index, layer) in description.layers.iter_mut().enumerate() {
        layer.layer_input = Some(LayerInputSpec {
            gate: MatrixSpec::new(module(index, "per_layer_input_gate"), width, hidden),
            factor: (width as f64 / 2.0).sqrt() as f32,
            projection: MatrixSpec::new(module(index, "per_layer_projection"), hidden, width),
            post_norm: model.norm(&module(index, "post_per_layer_input_norm")),
        });
    }
    Ok(())
}
