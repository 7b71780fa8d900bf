//! Qwen3-Next and Qwen3.5: gated DeltaNet in most layers, gated attention in the rest, and norms that add 1 to their gains.

use serde_json::json;

use super::Family;
use super::llama_like::{Biases, Defaults, LlamaLike, layer_types, module};
use super::mixture::{Routing, sparse_layers};
use crate::Result;
use crate::checkpoint::description::{
    DeltaNetSpec, Dense, Description, FeedForward, Layer, MatrixSpec, Mixer, MixtureSpec, State, VectorForm, VectorSpec,
};
use crate::checkpoint::fields::Fields;
use crate::ops::{DeltaNetLayout, DeltaNetShape};

/// Multimodal RoPE gives each token three positions, which for text are equal. It is then the ordinary one.
const ROPE_FIELDS: &[&str] = &["partial_rotary_factor", "mrope_interleaved", "mrope_section"];

pub(super) const NEXT: Family =
    Family { obeys: &["partial_rotary_factor"], ..Family::new("qwen3_next", &["Qwen3NextForCausalLM"], describe_next) };
pub(super) const DENSE: Family =
    Family { obeys: ROPE_FIELDS, ..Family::new("qwen3_5_text", &["Qwen3_5ForCausalLM"], describe_dense) };
pub(super) const MIXTURE: Family =
    Family { obeys: ROPE_FIELDS, ..Family::new("qwen3_5_moe_text", &["Qwen3_5MoeForCausalLM"], describe_mixture) };
pub(super) const DENSE_MULTIMODAL: Family =
    Family::multimodal("qwen3_5", &["Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM"], &[DENSE]);
pub(super) const MIXTURE_MULTIMODAL: Family =
    Family::multimodal("qwen3_5_moe", &["Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"], &[MIXTURE]);

fn describe_dense(config: &Fields) -> Result<Description> {
    let model = read(config, 4)?;
    description(config, &model, DeltaNetLayout::Stacked, |layer| model.mlp(layer))
}

fn describe_mixture(config: &Fields) -> Result<Description> {
    // transformers has no such settings for this family, though other engines would obey them.
    config.only("norm_topk_prob", true)?;
    config.only("decoder_sparse_step", 1)?;
    config.only("mlp_only_layers", json!([]))?;
    // No layer has a dense MLP, so the config need not give its width.
    let model = read(&config.without(&["intermediate_size"]).with_defaults(json!({"intermediate_size": 1})), 2)?;
    description(config, &model, DeltaNetLayout::Stacked, mixture(config, &model, [256, 8])?)
}

fn describe_next(config: &Fields) -> Result<Description> {
    let model = read(config, 2)?;
    let (mixture, is_sparse) = (mixture(config, &model, [512, 10])?, sparse_layers(config)?);
    let feed_forward = |layer| if is_sparse(layer) { mixture(layer) } else { model.mlp(layer) };
    description(config, &model, DeltaNetLayout::ByKeyHead, feed_forward)
}

fn read(config: &Fields, kv_heads: usize) -> Result<LlamaLike> {
    config.only("attn_output_gate", true)?;
    config.one_of("output_gate_type", &["silu", "swish"])?;
    config.only("use_sliding_window", false)?;
    let defaults = Defaults { context: 32_768, kv_heads: Some(kv_heads), head_dim: Some(256) };
    let config = &config.with_defaults(json!({"partial_rotary_factor": 0.25}));
    let mut model = LlamaLike::read(config, defaults, Biases { mlp: false, ..Biases::read(config)? })?;
    model.gains_plus_one = true;
    Ok(model)
}

fn description(
    config: &Fields,
    model: &LlamaLike,
    layout: DeltaNetLayout,
    feed_forward: impl Fn(usize) -> FeedForward,
) -> Result<Description> {
    let shape = DeltaNetShape {
        key_heads: config.size("linear_num_key_heads", Some(16))?,
        value_heads: config.size("linear_num_value_heads", Some(32))?,
        key_dim: config.size("linear_key_head_dim", Some(128))?,
        value_dim: config.size("linear_value_head_dim", Some(128))?,
        taps: config.size("linear_conv_kernel_dim", Some(4))?,
        layout,
    };
    if let Some(problem) = shape.problem() {
        return Err(config.error(problem));
    }
    let mut description = model.description(|layer| (model.gated_attention(layer), feed_forward(layer)));
    for (index, is_recurrent) in recurrent_layers(config, model.layers)?.into_iter().enumerate() {
        if is_recurrent {
            let Layer { mixer, state, .. } = &mut description.layers[index];
            (*mixer, *state) = (Mixer::DeltaNet(delta_net(model, index, shape)), State::Recurrent);
        }
    }
    // The heads that predict further tokens.
    description.unloaded.push("mtp.".into());
    Ok(description)
}

/// Whether each layer has DeltaNet in place of attention.
fn recurrent_layers(config: &Fields, layers: usize) -> Result<Vec<bool>> {
    let Some(types) = layer_types(config, layers)? else {
        let interval = config.size("full_attention_interval", Some(4))?;
        return Ok((1..=layers).map(|number| !number.is_multiple_of(interval)).collect());
    };
    let is_recurrent = |name: &String| match name.as_str() {
        "linear_attention" => Ok(true),
        "full_attention" => Ok(false),
        _ => Err(config
            .error(format_args!("layer_types holds {name:?}; only linear_attention and full_attention are supported"))),
    };
    types.iter().map(is_recurrent).collect()
}

fn delta_net(model: &LlamaLike, layer: usize, shape: DeltaNetShape) -> DeltaNetSpec {
    let name = |name: &str| module(layer, &format!("linear_attn.{name}"));
    let (channels, outputs, heads) = (shape.channels(), shape.outputs(), shape.value_heads);
    let parts = if shape.layout == DeltaNetLayout::ByKeyHead {
        vec![("in_proj_qkvz", channels + outputs), ("in_proj_ba", 2 * heads)]
    } else {
        vec![("in_proj_qkv", channels), ("in_proj_z", outputs), ("in_proj_b", heads), ("in_proj_a", heads)]
    };
    let convolution = VectorSpec::shaped(name("conv1d.weight"), vec![channels, 1, shape.taps]);
    DeltaNetSpec {
        shape,
        input: MatrixSpec::stacked(parts.into_iter().map(|(part, rows)| (name(part), rows)), model.hidden),
        convolution: VectorSpec { form: VectorForm::ByChannel { taps: shape.taps }, ..convolution },
        rate: VectorSpec { form: VectorForm::LogOfNegated, ..VectorSpec::new(name("A_log"), heads) },
        bias: VectorSpec::new(name("dt_bias"), heads),
        // This norm alone has its gains as they are used.
        gain: VectorSpec::new(name("norm.weight"), shape.value_dim),
        epsilon: model.epsilon,
        projection: MatrixSpec::new(name("out_proj"), model.hidden, outputs),
    }
}

/// Each layer's experts and its shared expert, given the family's defaults for the counts of experts.
fn mixture(config: &Fields, model: &LlamaLike, [experts, top_k]: [usize; 2]) -> Result<impl Fn(usize) -> FeedForward> {
    let routing =
        Routing::read(config, model.layers, ("num_experts", Some(experts)), ("num_experts_per_tok", Some(top_k)))?;
    let width = config.size("moe_intermediate_size", Some(512))?;
    let shared_width = config.size("shared_expert_intermediate_size", Some(512))?;
    let normalise = config.or("norm_topk_prob", true)?;
    Ok(move |layer| {
        let name = |name: &str| module(layer, &format!("mlp.{name}"));
        let mlp = model.swiglu(&[name("shared_expert")], shared_width);
        let shared = Dense::Shared { mlp, gate: MatrixSpec::new(name("shared_expert_gate"), 1, model.hidden) };
        let mixture = routing.mixture(name("gate"), model.stacked_experts(&name("experts"), routing.experts, width));
        FeedForward::Mixture(MixtureSpec { normalise, dense: Some(Box::new(shared)), ..mixture })
    })
}
