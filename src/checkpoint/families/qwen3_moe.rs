//! Qwen3's mixture of experts.

use super::Family;
use super::llama_like::{Biases, Defaults, LlamaLike, module, sliding_window_if_used};
use super::mixture::{Routing, sparse_layers};
use crate::Result;
use crate::checkpoint::description::{Description, FeedForward, MixtureSpec};
use crate::checkpoint::fields::Fields;

pub(super) const FAMILY: Family = Family {
    aliases: &[("num_experts", "num_local_experts")],
    ..Family::new("qwen3_moe", &["Qwen3MoeForCausalLM"], describe)
};

fn describe(config: &Fields) -> Result<Description> {
    let defaults = Defaults { context: 32_768, kv_heads: Some(4), head_dim: None };
    let model = LlamaLike::read(config, defaults, Biases::read(config)?)?;
    let windows = model.windows(config, sliding_window_if_used(config)?, 0)?;

    let routing = Routing::read(config, model.layers, ("num_experts", Some(128)), ("num_experts_per_tok", Some(8)))?;
    let width = config.size("moe_intermediate_size", Some(768))?;
    let normalise = config.or("norm_topk_prob", false)?;
    let mixture = |layer| {
        let modules: Vec<_> =
            (0..routing.experts).map(|expert| module(layer, &format!("mlp.experts.{expert}"))).collect();
        let mixture = routing.mixture(module(layer, "mlp.gate"), model.swiglu(&modules, width));
        FeedForward::Mixture(MixtureSpec { normalise, ..mixture })
    };

    let is_sparse = sparse_layers(config)?;
    Ok(model.description(|layer| {
        (
            model.normed_attention(layer, windows[layer]),
            if is_sparse(layer) { mixture(layer) } else { model.mlp(layer) },
        )
    }))
}
