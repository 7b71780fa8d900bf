//! Ministral 3: a Mistral whose queries grow with their position past the context that it was first trained with.

use serde_json::json;

use super::llama_like::{Biases, Defaults, LlamaLike, sliding_window};
use super::{Family, mistral};
use crate::Result;
use crate::checkpoint::description::{AttentionSpec, Description};
use crate::checkpoint::fields::Fields;
use crate::checkpoint::rope::{Rope, Scaling};

pub(super) const FAMILY: Family =
    Family { obeys: &["llama_4_scaling_beta"], ..Family::new("ministral3", &["Ministral3ForCausalLM"], describe) };

/// Mistral Small 3.1 and 3.2 hold a Mistral.
pub(super) const MULTIMODAL: Family =
    Family::multimodal("mistral3", &["Mistral3ForConditionalGeneration"], &[mistral::FAMILY, FAMILY]);

fn describe(config: &Fields) -> Result<Description> {
    let config = &config.with_defaults(json!({"rms_norm_eps": 1e-5, "sliding_window": null}));
    let defaults = Defaults { context: 262_144, kv_heads: Some(8), head_dim: Some(128) };
    let model = LlamaLike::read(config, defaults, Biases::default())?;
    let rope = Rope::fields(config)?.ok_or_else(|| config.error("rope_parameters is missing"))?;
    let beta = rope.get("llama_4_scaling_beta")?.ok_or_else(|| config.error("llama_4_scaling_beta is missing"))?;
    let original = rope.size("original_max_position_embeddings", None)?;
    let factors = Rope { scaling: Scaling::Queries { beta, original }, ..Rope::new(2.0) };
    let window = sliding_window(config)?;
    Ok(model.description(|layer| {
        (AttentionSpec { query_factors: Some(factors.clone()), ..model.attention(layer, window) }, model.mlp(layer))
    }))
}
