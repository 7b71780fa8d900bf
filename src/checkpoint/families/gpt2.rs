//! GPT-2: learned positions, LayerNorm and GELU.

use super::{Family, TANH_GELU, layer_count};
use crate::Result;
use crate::checkpoint::description::{
    Activation, AttentionSpec, Description, FeedForward, Layer, MatrixSpec, MlpSpec, NormSpec,
};
use crate::checkpoint::fields::Fields;

pub(super) const FAMILY: Family = Family {
    aliases: &[
        ("n_embd", "hidden_size"),
        ("n_head", "num_attention_heads"),
        ("n_layer", "num_hidden_layers"),
        ("n_positions", "max_position_embeddings"),
    ],
    ..Family::new("gpt2", &["GPT2LMHeadModel", "GPT2DoubleHeadsModel"], describe)
};

fn describe(config: &Fields) -> Result<Description> {
    config.one_of("activation_function", &TANH_GELU)?;
    let (hidden, heads) = (config.size("n_embd", None)?, config.size("n_head", None)?);
    if !hidden.is_multiple_of(heads) {
        return Err(config.error(format_args!("n_embd = {hidden} is not a multiple of n_head = {heads}")));
    }
    let head_dim = hidden / heads;
    let intermediate = config.size("n_inner", Some(4 * hidden))?;
    let epsilon = config.positive("layer_norm_epsilon", Some(1e-5))? as f32;
    let scale = if config.or("scale_attn_weights", true)? { 1.0 / (head_dim as f64).sqrt() } else { 1.0 };
    let scale_by_layer = config.or("scale_attn_by_inverse_layer_idx", false)?;

    let layer = |index: usize| {
        let norm = |name| NormSpec::layer_norm(&format!("h.{index}.{name}"), hidden, epsilon);
        let conv1d = |name, outputs, inputs| MatrixSpec {
            bias: true,
            transposed: true,
            ..MatrixSpec::new(format!("h.{index}.{name}"), outputs, inputs)
        };
        let (qkv, projection) = (conv1d("attn.c_attn", 3 * hidden, hidden), conv1d("attn.c_proj", hidden, hidden));
        let attention = AttentionSpec {
            scale: if scale_by_layer { scale / (index + 1) as f64 } else { scale } as f32,
            ..AttentionSpec::new(qkv, [heads, heads, head_dim], projection)
        };
        let mlp = MlpSpec {
            up: conv1d("mlp.c_fc", intermediate, hidden),
            activation: Activation::Gelu,
            down: conv1d("mlp.c_proj", hidden, intermediate),
        };
        Layer::new(norm("ln_1"), attention, norm("ln_2"), FeedForward::Mlp(mlp))
    };
    let (vocabulary, context) = (config.size("vocab_size", None)?, config.size("n_positions", Some(1024))?);
    let layers = (0..layer_count(config, "n_layer")?).map(layer).collect();
    let final_norm = NormSpec::layer_norm("ln_f", hidden, epsilon);
    Ok(Description {
        positions: Some(MatrixSpec::new("wpe", context, hidden)),
        tied: config.or("tie_word_embeddings", true)?,
        ..Description::new(context, MatrixSpec::new("wte", vocabulary, hidden), layers, final_norm)
    })
}
