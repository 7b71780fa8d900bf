//! OLMo 2 and 3: the norms follow each branch, and queries and keys are normalised over all their heads together.

use serde_json::json;

use super::Family;
use super::llama_like::{Biases, Defaults, LlamaLike, module, sliding_window};
use crate::Result;
use crate::checkpoint::description::{AttentionSpec, Description, HeadNormsSpec};
use crate::checkpoint::fields::Fields;
use crate::checkpoint::rope::RopeByKind;
use crate::ops::NormScope;

pub(super) const OLMO2: Family = Family::new("olmo2", &["Olmo2ForCausalLM"], describe_2);
pub(super) const OLMO3: Family = Family::new("olmo3", &["Olmo3ForCausalLM"], describe_3);

const OLMO3_THETA: f64 = 500_000.0;

fn describe_2(config: &Fields) -> Result<Description> {
    let model = read(config)?;
    Ok(description(&model, |layer| model.attention(layer, None)))
}

/// Three layers in four have a window, and only the others' RoPE is scaled.
fn describe_3(config: &Fields) -> Result<Description> {
    // transformers would give any other value to the full layers alone, which is not what such a config means.
    config.only("rope_theta", OLMO3_THETA)?;
    let model = read(&config.without(&RopeByKind::FIELDS))?;
    let ropes = RopeByKind::read(config, model.context, [OLMO3_THETA; 2])?;
    let windows = model.windows_where(config, sliding_window(config)?, |layer| layer % 4 != 3)?;
    let attention = |layer| AttentionSpec { rope: ropes.of(windows[layer]), ..model.attention(layer, windows[layer]) };
    Ok(Description { context: ropes.context(model.context), ..description(&model, attention) })
}

fn read(config: &Fields) -> Result<LlamaLike> {
    let defaults = Defaults { context: 2048, kv_heads: None, head_dim: None };
    let biases = Biases { mlp: false, ..Biases::read(config)? };
    LlamaLike::read(&config.with_defaults(json!({"rms_norm_eps": 1e-5})), defaults, biases)
}

fn description(model: &LlamaLike, attention: impl Fn(usize) -> AttentionSpec) -> Description {
    let mut description = model.description(|layer| {
        let attention = attention(layer);
        let gain = |name, heads: usize| model.gain(&module(layer, name), heads * attention.head_dim);
        let norms = HeadNormsSpec {
            query: gain("self_attn.q_norm", attention.heads),
            key: Some(gain("self_attn.k_norm", attention.kv_heads)),
            epsilon: model.epsilon,
            scope: NormScope::Row,
        };
        (AttentionSpec { head_norms: Some(norms), ..attention }, model.mlp(layer))
    });
    for (index, layer) in description.layers.iter_mut().enumerate() {
        (layer.mixer_norm, layer.feed_forward_norm) = (None, None);
        model.add_post_norms(index, layer);
    }
    description
}
