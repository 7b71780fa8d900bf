//! Dense Granite: a Llama with factors on the embedding, the scores, each branch and the logits.

use super::Family;
use super::llama_like::{Biases, Defaults, LlamaLike, module};
use crate::Result;
use crate::checkpoint::description::{AttentionSpec, Description, FeedForward};
use crate::checkpoint::fields::Fields;

pub(super) const FAMILY: Family = Family {
    obeys: &["attention_multiplier", "embedding_multiplier", "logits_scaling", "residual_multiplier"],
    ..Family::new("granite", &["GraniteForCausalLM"], describe)
};

/// Granite 4.0's dense models have the type of its hybrids, with no experts and no Mamba layers.
pub(super) const HYBRID_FAMILY: Family = Family {
    obeys: FAMILY.obeys,
    aliases: &[("layer_types", "layers_block_type")],
    ..Family::new("granitemoehybrid", &["GraniteMoeHybridForCausalLM"], describe_hybrid)
};

const DEFAULTS: Defaults = Defaults { context: 2048, kv_heads: None, head_dim: None };

fn describe(config: &Fields) -> Result<Description> {
    let model = LlamaLike::read(config, DEFAULTS, Biases::read(config)?)?;
    with_factors(config, &model, |layer| model.mlp(layer))
}

fn describe_hybrid(config: &Fields) -> Result<Description> {
    let mut model = LlamaLike::read(config, DEFAULTS, Biases { mlp: false, ..Biases::read(config)? })?;
    let types: Vec<String> = config.or("layer_types", vec![])?;
    let attends = |name: &String| matches!(name.as_str(), "attention" | "full_attention");
    if config.or("num_local_experts", 8)? != 0 || types.len() != model.layers || !types.iter().all(attends) {
        return Err(
            config.error("only dense Granite is supported: num_local_experts must be 0, and all layer_types attention")
        );
    }
    if config.get::<String>("position_embedding_type")?.as_deref() != Some("rope") {
        model.rope = None;
    }
    let width = config.size("shared_intermediate_size", Some(1024))?;
    with_factors(config, &model, |layer| {
        model.fused_mlp(
            ["input_linear", "output_linear"].map(|name| module(layer, &format!("shared_mlp.{name}"))),
            width,
        )
    })
}

fn with_factors(config: &Fields, model: &LlamaLike, mlp: impl Fn(usize) -> FeedForward) -> Result<Description> {
    let factor = |key| config.positive(key, Some(1.0));
    let (scale, branch_factor) = (factor("attention_multiplier")? as f32, factor("residual_multiplier")? as f32);
    let mut description =
        model.description(|layer| (AttentionSpec { scale, ..model.attention(layer, None) }, mlp(layer)));
    description.layers.iter_mut().for_each(|layer| layer.branch_factor = branch_factor);
    description.embedding_factor = factor("embedding_multiplier")? as f32;
    description.logit_factor = (1.0 / factor("logits_scaling")?) as f32;
    Ok(description)
}
