//! Gemma 2 and 3, and what Gemma 4 shares with them: a norm on both sides of each branch, GeGLU, and a scaled embedding.

use serde_json::json;

use super::Family;
use super::llama_like::{Biases, Defaults, LlamaLike, module, sliding_window};
use crate::Result;
use crate::checkpoint::description::{Activation, AttentionSpec, Description, FeedForward};
use crate::checkpoint::fields::Fields;
use crate::checkpoint::rope::RopeByKind;

pub(super) const GEMMA2: Family = Family {
    obeys: &["attn_logit_softcapping", "final_logit_softcapping", "query_pre_attn_scalar"],
    ..Family::new("gemma2", &["Gemma2ForCausalLM"], describe_2)
};
pub(super) const GEMMA3: Family = Family {
    obeys: &["final_logit_softcapping", "query_pre_attn_scalar"],
    ..Family::new("gemma3_text", &["Gemma3ForCausalLM"], describe_3)
};
pub(super) const GEMMA3_MULTIMODAL: Family =
    Family::multimodal("gemma3", &["Gemma3ForConditionalGeneration"], &[GEMMA3]);

fn describe_2(config: &Fields) -> Result<Description> {
    let config = &config.with_defaults(json!({
        "vocab_size": 256_000, "max_position_embeddings": 8192, "final_logit_softcapping": 30, "attn_logit_softcapping": 50,
    }));
    config.only("use_bidirectional_attention", false)?;
    let mut model = read(config)?;
    model.gains_plus_one = true;
    let (scale, soft_cap) = (scale(config)?, cap(config, "attn_logit_softcapping")?);
    let windows = model.windows_where(config, sliding_window(config)?, |layer| layer % 2 == 0)?;
    description(config, &model, |layer| {
        (AttentionSpec { scale, soft_cap, ..model.attention(layer, windows[layer]) }, model.mlp(layer))
    })
}

fn describe_3(config: &Fields) -> Result<Description> {
    let config = &config.with_defaults(json!({"vocab_size": 262_208}));
    config.only("use_bidirectional_attention", false)?;
    let mut model = read(&config.without(&RopeByKind::FIELDS))?;
    model.gains_plus_one = true;
    let thetas = [config.positive("rope_theta", Some(1e6))?, config.positive("rope_local_base_freq", Some(1e4))?];
    let (ropes, scale) = (RopeByKind::read(config, model.context, thetas)?, scale(config)?);
    let period = config.size("sliding_window_pattern", Some(6))?;
    let windows = model.windows_where(config, sliding_window(config)?, |layer| !(layer + 1).is_multiple_of(period))?;
    let description = description(config, &model, |layer| {
        let attention = model.normed_attention(layer, windows[layer]);
        (AttentionSpec { scale, rope: ropes.of(windows[layer]), ..attention }, model.mlp(layer))
    })?;
    Ok(Description { context: ropes.context(model.context), ..description })
}

/// The text part of a published multimodal config leaves out every size that has its default.
pub(super) fn read(config: &Fields) -> Result<LlamaLike> {
    config.one_of("hidden_activation", &super::TANH_GELU)?;
    let config = &config.without(&["hidden_act"]).with_defaults(json!({
        "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
        "tie_word_embeddings": true,
    }));
    let defaults = Defaults { context: 131_072, kv_heads: Some(4), head_dim: Some(256) };
    let mut model = LlamaLike::read(config, defaults, Biases { mlp: false, ..Biases::read(config)? })?;
    model.activation = Activation::GeGlu;
    Ok(model)
}

pub(super) fn description(
    config: &Fields,
    model: &LlamaLike,
    parts: impl Fn(usize) -> (AttentionSpec, FeedForward),
) -> Result<Description> {
    let mut description = model.description(parts);
    for (index, layer) in description.layers.iter_mut().enumerate() {
        layer.feed_forward_norm = Some(model.norm(&module(index, "pre_feedforward_layernorm")));
        model.add_post_norms(index, layer);
    }
    description.embedding_factor = (model.hidden as f64).sqrt() as f32;
    description.logit_cap = cap(config, "final_logit_softcapping")?;
    Ok(description)
}

fn scale(config: &Fields) -> Result<f32> {
    Ok((1.0 / config.positive("query_pre_attn_scalar", Some(256.0))?.sqrt()) as f32)
}

fn cap(config: &Fields, key: &str) -> Result<Option<f32>> {
    config.value(key).map(|_| Ok(config.positive(key, None)? as f32)).transpose()
}
