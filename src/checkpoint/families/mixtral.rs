//! Mixtral: a Mistral with a mixture of experts in every layer.

use serde_json::json;

use super::Family;
use super::llama_like::{Biases, Defaults, LlamaLike, module, sliding_window};
use super::mixture::Routing;
use crate::Result;
use crate::checkpoint::description::{Description, FeedForward};
use crate::checkpoint::fields::Fields;

pub(super) const FAMILY: Family = Family {
    aliases: &[("num_local_experts", "num_experts")],
    ..Family::new("mixtral", &["MixtralForCausalLM"], describe)
};

fn describe(config: &Fields) -> Result<Description> {
    let config = &config.with_defaults(json!({"rope_theta": 1e6, "rms_norm_eps": 1e-5, "sliding_window": null}));
    let defaults = Defaults { context: 131_072, kv_heads: Some(8), head_dim: None };
    let model = LlamaLike::read(config, defaults, Biases::default())?;
    let window = sliding_window(config)?;
    let routing =
        Routing::read(config, model.layers, ("num_local_experts", Some(8)), ("num_experts_per_tok", Some(2)))?;
    Ok(model.description(|layer| {
        let name = |name: &str| module(layer, &format!("block_sparse_moe.{name}"));
        let modules: Vec<_> = (0..routing.experts).map(|expert| name(&format!("experts.{expert}"))).collect();
        let experts = model.named_mlps(&modules, ["w1", "w3", "w2"], model.intermediate);
        (model.attention(layer, window), FeedForward::Mixture(routing.mixture(name("gate"), experts)))
    }))
}
