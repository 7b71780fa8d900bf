//! SmolLM3: a Llama in which some layers have no RoPE.

use serde_json::json;

use super::Family;
use super::llama_like::{Biases, Defaults, LlamaLike, sliding_window_if_used};
use crate::Result;
use crate::checkpoint::description::Description;
use crate::checkpoint::fields::Fields;

pub(super) const FAMILY: Family =
    Family { obeys: &["no_rope_layers"], ..Family::new("smollm3", &["SmolLM3ForCausalLM"], describe) };

fn describe(config: &Fields) -> Result<Description> {
    let config = &config.with_defaults(json!({"rope_theta": 2e6, "tie_word_embeddings": true, "sliding_window": null}));
    let defaults = Defaults { context: 32_768, kv_heads: Some(4), head_dim: None };
    let model = LlamaLike::read(config, defaults, Biases::read(config)?)?;
    let interval = config.size("no_rope_layer_interval", Some(4))?;
    // Despite its name, the list holds 1 for a layer that has RoPE.
    let has_rope: Vec<bool> = match config.get::<Vec<u8>>("no_rope_layers")? {
        Some(flags) if flags.len() < model.layers => {
            return Err(config.error(format_args!("no_rope_layers has fewer entries than the {} layers", model.layers)));
        }
        Some(flags) => flags.into_iter().map(|flag| flag != 0).collect(),
        None => (1..=model.layers).map(|count| !count.is_multiple_of(interval)).collect(),
    };
    let windows = model.windows_where(config, sliding_window_if_used(config)?, |layer| !has_rope[layer])?;
    Ok(model.description(|layer| {
        let mut attention = model.attention(layer, windows[layer]);
        attention.rope.take_if(|_| !has_rope[layer]);
        (attention, model.mlp(layer))
    }))
}
