//! Phi-3 and Phi-4: a Llama whose matrices are stored stacked, and whose RoPE may be partial or `longrope`.

use serde_json::json;

use super::Family;
use super::llama_like::{Biases, Defaults, LlamaLike, module, sliding_window};
use crate::Result;
use crate::checkpoint::description::{Description, MatrixSpec};
use crate::checkpoint::fields::Fields;
use crate::checkpoint::rope::Scaling;

pub(super) const FAMILY: Family =
    Family { obeys: &["partial_rotary_factor"], ..Family::new("phi3", &["Phi3ForCausalLM"], describe) };

fn describe(config: &Fields) -> Result<Description> {
    let defaults = json!({"original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "sliding_window": null});
    let config = &config.with_defaults(defaults);
    let model = LlamaLike::read(config, Defaults { context: 4096, kv_heads: None, head_dim: None }, Biases::default())?;
    if model.rope.iter().any(|rope| !matches!(rope.scaling, Scaling::None | Scaling::Long { .. })) {
        return Err(config.error("the RoPE type of phi3 must be default or longrope"));
    }
    let window = sliding_window(config)?;
    Ok(model.description(|layer| {
        let mut attention = model.attention(layer, window);
        attention.qkv = MatrixSpec::new(module(layer, "self_attn.qkv_proj"), attention.qkv.outputs(), model.hidden);
        let modules = ["mlp.gate_up_proj", "mlp.down_proj"].map(|name| module(layer, name));
        (attention, model.fused_mlp(modules, model.intermediate))
    }))
}
