//! The families of models. Each has a file that turns config.json into a [`Description`], with transformers' defaults.
//!
//! A field that changes the arithmetic is obeyed or refused, never ignored.

mod gemma;
mod gemma4;
mod gpt2;
mod gpt_oss;
mod granite;
mod llama;
mod llama_like;
mod ministral;
mod ministral3;
mod mistral;
mod mixtral;
mod mixture;
mod olmo;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod smollm3;

use serde_json::Value;

use super::description::Description;
use super::fields::Fields;
use super::rope::Rope;
use crate::Result;

const FAMILIES: &[Family] = &[
    llama::FAMILY,
    smollm3::FAMILY,
    mistral::FAMILY,
    ministral::FAMILY,
    ministral3::FAMILY,
    ministral3::MULTIMODAL,
    mixtral::FAMILY,
    qwen2::FAMILY,
    qwen3::FAMILY,
    qwen3_moe::FAMILY,
    qwen3_5::NEXT,
    qwen3_5::DENSE,
    qwen3_5::DENSE_MULTIMODAL,
    qwen3_5::MIXTURE,
    qwen3_5::MIXTURE_MULTIMODAL,
    gemma::GEMMA2,
    gemma::GEMMA3,
    gemma::GEMMA3_MULTIMODAL,
    gemma4::FAMILY,
    gemma4::MULTIMODAL,
    gemma4::UNIFIED,
    gemma4::UNIFIED_MULTIMODAL,
    gpt_oss::FAMILY,
    granite::FAMILY,
    granite::HYBRID_FAMILY,
    olmo::OLMO2,
    olmo::OLMO3,
    phi3::FAMILY,
    gpt2::FAMILY,
];

/// transformers' names for GELU in its tanh form.
const TANH_GELU: [&str; 5] = ["gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_accurate", "gelu_python_tanh"];

/// The modules of multimodal checkpoints that turn images and sound into embeddings, with or without `model.` before them.
const TOWERS: [&str; 8] = [
    "audio_tower",
    "embed_audio",
    "embed_vision",
    "multi_modal_projector",
    "vision_embedder",
    "vision_model",
    "vision_tower",
    "visual",
];

pub(super) const MAX_LAYERS: usize = 1024;

/// Fields by which other architectures, some of them labelled `llama`, change the arithmetic.
const FOREIGN_FIELDS: [&str; 13] = [
    "attention_chunk_size",
    "attention_multiplier",
    "attn_logit_softcapping",
    "clip_qkv",
    "dim_model_base",
    "dual_chunk_attention_config",
    "final_logit_softcapping",
    "llama_4_scaling",
    "no_rope_layers",
    "per_layer_config",
    "query_pre_attn_scalar",
    "scale_depth",
    "scale_emb",
];
/// More of them, which change nothing when they are 1.
const FOREIGN_FACTORS: [&str; 4] = ["embedding_multiplier", "logit_scale", "logits_scaling", "residual_multiplier"];
/// Settings of RoPE that only some families have. Each changes nothing when it has this value.
const FOREIGN_ROPE_FIELDS: [(&str, Option<u8>); 4] = [
    ("partial_rotary_factor", Some(1)),
    ("llama_4_scaling_beta", None),
    ("mrope_interleaved", None),
    ("mrope_section", None),
];

pub(super) struct Family {
    /// config.json's `model_type`.
    pub model_type: &'static str,
    /// The classes that config.json may list under `architectures`. Messages name the first.
    architectures: &'static [&'static str],
    /// The foreign fields that this family obeys. The rest are refused.
    obeys: &'static [&'static str],
    /// Each field that transformers also takes under another name, with that name.
    pub aliases: &'static [(&'static str, &'static str)],
    decoder: Decoder,
}

#[derive(Clone, Copy)]
enum Decoder {
    Own(fn(&Fields) -> Result<Description>),
    /// `text_config` is that of one of these families: the first, unless it names another.
    Nested(&'static [Family]),
}

impl Family {
    const fn new(
        model_type: &'static str,
        architectures: &'static [&'static str],
        describe: fn(&Fields) -> Result<Description>,
    ) -> Self {
        Self { model_type, architectures, obeys: &[], aliases: &[], decoder: Decoder::Own(describe) }
    }

    /// A model that also takes images or sound, of which only the text model is read.
    const fn multimodal(
        model_type: &'static str,
        architectures: &'static [&'static str],
        text: &'static [Self],
    ) -> Self {
        Self { model_type, architectures, obeys: &[], aliases: &[], decoder: Decoder::Nested(text) }
    }

    /// The family that a config belongs to.
    pub fn of(config: &Fields) -> Result<&'static Self> {
        let model_type: String = config.or("model_type", String::new())?;
        let listed: Vec<String> = config.or("architectures", vec![])?;
        let fits = |family: &&Self| {
            let is_known = |name: &String| family.architectures.iter().any(|known| name.eq_ignore_ascii_case(known));
            family.model_type == model_type && listed.iter().all(is_known)
        };
        FAMILIES.iter().find(fits).ok_or_else(|| {
            let supported: Vec<_> = FAMILIES.iter().map(|family| family.architectures[0]).collect();
            config.error(format_args!(
                "the architecture {listed:?} of model_type {model_type:?} is not supported; these are: {}",
                supported.join(", ")
            ))
        })
    }

    /// The model that a config of this family describes, if the kernels can run it.
    pub fn read(&self, config: &Fields) -> Result<Description> {
        self.refuse_foreign_fields(config)?;
        let description = match self.decoder {
            Decoder::Own(describe) => describe(&config.with_aliases(self.aliases))?,
            Decoder::Nested(families) => return text_model(config, families),
        };
        match description.unsupported() {
            Some(problem) => Err(config.error(problem)),
            None => Ok(description),
        }
    }

    fn refuse_foreign_fields(&self, config: &Fields) -> Result<()> {
        let foreign = |key: &&str| !self.obeys.contains(key);
        for key in ["quantization_config", "quantization"].into_iter().filter(foreign) {
            if config.value(key).is_some() {
                let supported = "only bf16, f16 and f32 weights are supported";
                return Err(config.error(format_args!("{key} marks a quantised checkpoint; {supported}")));
            }
        }
        for key in FOREIGN_FIELDS.into_iter().filter(foreign) {
            config.only(key, Value::Null)?;
        }
        for key in FOREIGN_FACTORS.into_iter().filter(foreign) {
            config.only(key, 1)?;
        }
        for fields in [config].into_iter().chain(&Rope::fields(config)?) {
            for (key, neutral) in FOREIGN_ROPE_FIELDS.into_iter().filter(|(key, _)| foreign(key)) {
                fields.only(key, neutral)?;
            }
        }
        config.only("is_causal", true)?;
        config.only("add_cross_attention", false)
    }
}

fn text_model(config: &Fields, families: &[Family]) -> Result<Description> {
    const TIED: &str = "tie_word_embeddings";
    let text = config.object("text_config")?.ok_or_else(|| config.error("text_config is missing"))?;
    let types: Vec<_> = families.iter().map(|family| family.model_type).collect();
    text.one_of("model_type", &types)?;
    let model_type: String = text.or("model_type", types[0].into())?;
    let mut description = families[types.iter().position(|&known| known == model_type).unwrap_or(0)].read(&text)?;
    // Either config may state the tie. Assuming one is safe, since a stored `lm_head` that differs is used regardless.
    description.tied |= config.or(TIED, text.or(TIED, true)?)?;
    description.unloaded.extend(TOWERS.iter().flat_map(|tower| [format!("{tower}."), format!("model.{tower}.")]));
    Ok(description)
}

fn layer_count(config: &Fields, key: &str) -> Result<usize> {
    match config.size(key, None)? {
        layers @ ..=MAX_LAYERS => Ok(layers),
        layers => Err(config.error(format_args!("{key} must be at most {MAX_LAYERS}, not {layers}"))),
    }
}
