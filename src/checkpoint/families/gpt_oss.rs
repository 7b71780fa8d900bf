//! gpt-oss: sinks, a window in every other layer, and experts with biases and a clamped SwiGLU, in bf16 or MXFP4.

use serde_json::json;

use super::Family;
use super::llama_like::{Biases, Defaults, LlamaLike, module, sliding_window};
use super::mixture::Routing;
use crate::Result;
use crate::checkpoint::description::{Activation, AttentionSpec, Description, FeedForward, Layout, VectorSpec};
use crate::checkpoint::fields::Fields;
use crate::numerics::math::SWIGLU_LIMIT;
use crate::ops::{BlockType, Storage};

pub(super) const FAMILY: Family =
    Family { obeys: &["quantization_config"], ..Family::new("gpt_oss", &["GptOssForCausalLM"], describe) };

fn describe(config: &Fields) -> Result<Description> {
    let config = &config.with_defaults(json!({
        "attention_bias": true, "rms_norm_eps": 1e-5, "sliding_window": 128, "rope_theta": 150_000,
        "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096},
    }));
    config.only("swiglu_limit", SWIGLU_LIMIT)?;
    config.only("swiglu_alpha", 1.702)?;
    let is_mxfp4 = match config.object("quantization_config")? {
        Some(quantisation) if quantisation.or("quant_method", String::new())? == "mxfp4" => true,
        Some(_) => {
            return Err(config.error("quantization_config marks a quantised checkpoint; only mxfp4 is supported"));
        }
        None => false,
    };
    let defaults = Defaults { context: 131_072, kv_heads: Some(8), head_dim: Some(64) };
    let mut model = LlamaLike::read(config, defaults, Biases::read(config)?)?;
    if is_mxfp4
        && ![model.hidden, model.intermediate].iter().all(|size| size.is_multiple_of(BlockType::Mxfp4.weights()))
    {
        return Err(config.error("with mxfp4, hidden_size and intermediate_size must be multiples of 32"));
    }
    model.activation = Activation::ClampedSwiGlu;
    let windows = model.windows_where(config, sliding_window(config)?, |layer| layer % 2 == 0)?;
    let routing =
        Routing::read(config, model.layers, ("num_local_experts", Some(128)), ("num_experts_per_tok", Some(4)))?;

    Ok(model.description(|layer| {
        let attention = model.attention(layer, windows[layer]);
        let sinks = Some(VectorSpec::new(module(layer, "self_attn.sinks"), attention.heads));
        let mut experts = model.stacked_experts(&module(layer, "mlp.experts"), routing.experts, model.intermediate);
        experts.up.interleaved = true;
        for matrix in [&mut experts.up, &mut experts.down] {
            matrix.bias = true;
            if is_mxfp4 {
                (matrix.layout, matrix.storage) = (Layout::Mxfp4Experts, Storage::Blocks(BlockType::Mxfp4));
            } else {
                matrix.transposed = true;
            }
        }
        let mut mixture = routing.mixture(module(layer, "mlp.router"), experts);
        mixture.router.bias = true;
        (AttentionSpec { sinks, ..attention }, FeedForward::Mixture(mixture))
    }))
}
