//! llama.cpp's architectures: the family that each is, and what its metadata leaves unsaid.

use serde_json::{Value, json};

use super::Gguf;
use super::config::{Translation, layer_types};
use crate::Result;

pub(super) struct Architecture {
    /// `general.architecture`.
    pub name: &'static str,
    /// The family, unless `translate` finds that it is another.
    pub model_type: &'static str,
    /// Sets the fields of config.json that aren't common to all.
    pub translate: fn(&mut Translation) -> Result<()>,
    /// Whether the converter has reordered each query and key head, so that RoPE's pairs are neighbours.
    pub pairs_are_neighbours: bool,
}

const ARCHITECTURES: [Architecture; 17] = [
    Architecture::new("llama", "llama", llama).with_neighbouring_pairs(),
    Architecture::new("mistral3", "mistral", mistral3).with_neighbouring_pairs(),
    Architecture::new("smollm3", "smollm3", smollm3).with_neighbouring_pairs(),
    Architecture::new("granite", "granite", granite).with_neighbouring_pairs(),
    Architecture::new("qwen2", "qwen2", |model| model.rope()),
    Architecture::new("qwen3", "qwen3", |model| model.rope()),
    Architecture::new("qwen3moe", "qwen3_moe", qwen3_moe),
    Architecture::new("qwen3next", "qwen3_next", qwen_hybrid),
    Architecture::new("qwen35", "qwen3_5_text", qwen_hybrid),
    Architecture::new("qwen35moe", "qwen3_5_moe_text", qwen_hybrid),
    Architecture::new("gemma2", "gemma2", gemma2),
    Architecture::new("gemma3", "gemma3_text", gemma3),
    Architecture::new("gemma4", "gemma4_text", gemma4),
    Architecture::new("gpt-oss", "gpt_oss", gpt_oss),
    Architecture::new("phi3", "phi3", phi3),
    Architecture::new("olmo2", "olmo2", olmo),
    Architecture::new("gpt2", "gpt2", gpt2),
];

impl Architecture {
    const fn new(name: &'static str, model_type: &'static str, translate: fn(&mut Translation) -> Result<()>) -> Self {
        Self { name, model_type, translate, pairs_are_neighbours: false }
    }

    const fn with_neighbouring_pairs(self) -> Self {
        Self { pairs_are_neighbours: true, ..self }
    }

    pub fn of(gguf: &Gguf) -> Result<&'static Self> {
        let metadata = &gguf.metadata;
        if metadata.value("general.type").is_some_and(|kind| kind == "adapter") {
            return Err(metadata.error("it is an adapter; merge it into its model with llama-export-lora"));
        }
        metadata.one_of("general.architecture", &ARCHITECTURES.map(|known| known.name))?;
        let name = metadata.or("general.architecture", String::new())?;
        let known = ARCHITECTURES.iter().find(|known| known.name == name);
        known.ok_or_else(|| metadata.error("general.architecture is missing"))
    }
}

/// Also Mistral, whose window the converter drops, and Mixtral.
fn llama(model: &mut Translation) -> Result<()> {
    if has_experts(model)? {
        model.set(json!({
            "model_type": "mixtral", "sliding_window": null,
            "num_local_experts": model.value("expert_count"), "num_experts_per_tok": model.value("expert_used_count"),
        }));
    }
    model.rope()
}

fn mistral3(model: &mut Translation) -> Result<()> {
    let mut rope = model.rope_parameters()?;
    if let Some(beta) = model.get::<f64>("attention.temperature_scale")?.filter(|&beta| beta != 0.0) {
        rope["llama_4_scaling_beta"] = beta.into();
        model.set(json!({"model_type": "ministral3"}));
    }
    model.set(json!({"rope_parameters": rope, "sliding_window": null}));
    Ok(())
}

fn smollm3(model: &mut Translation) -> Result<()> {
    let rotates = model.per_layer("attention.rope_pattern")?.unwrap_or_else(|| model.all_but_every(4));
    model.set(json!({"no_rope_layers": rotates.into_iter().map(u8::from).collect::<Vec<_>>()}));
    model.rope()
}

fn granite(model: &mut Translation) -> Result<()> {
    // This is how a Granite says that it has no RoPE.
    model.gguf.metadata.only("granite.rope.scaling.finetuned", true)?;
    model.set(json!({
        "attention_multiplier": model.get("attention.scale")?.unwrap_or(1.0 / (model.head_dim as f64).sqrt()),
        "embedding_multiplier": model.value("embedding_scale"),
        "residual_multiplier": model.value("residual_scale"),
        "logits_scaling": model.value("logit_scale"),
    }));
    model.rope()
}

fn qwen3_moe(model: &mut Translation) -> Result<()> {
    let is_dense = |layer: &usize| model.gguf.tensor(&format!("blk.{layer}.ffn_gate_inp.weight")).is_none();
    model.set(json!({
        "num_experts": model.value("expert_count"),
        "num_experts_per_tok": model.value("expert_used_count"),
        "moe_intermediate_size": model.value("expert_feed_forward_length"),
        "norm_topk_prob": true,
        "mlp_only_layers": (0..model.layers).filter(is_dense).collect::<Vec<_>>(),
    }));
    model.rope()
}

/// Qwen3-Next and Qwen3.5, whose DeltaNet layers are described with the keys of a state-space model.
fn qwen_hybrid(model: &mut Translation) -> Result<()> {
    let period = model.size("full_attention_interval", Some(4))?;
    let is_recurrent = model.per_layer("attention.recurrent_layers")?.unwrap_or_else(|| model.all_but_every(period));
    let value_heads = model.size("ssm.time_step_rank", None)?;
    if has_experts(model)? {
        qwen3_moe(model)?;
        model.set(json!({"shared_expert_intermediate_size": model.value("expert_shared_feed_forward_length")}));
    }
    let mut rope = model.rope_parameters()?;
    // The family's default is a quarter.
    or_default(&mut rope["partial_rotary_factor"], 1);
    model.set(json!({
        "rope_parameters": rope,
        "layer_types": layer_types(&is_recurrent, "linear_attention"),
        "linear_conv_kernel_dim": model.size("ssm.conv_kernel", None)?,
        "linear_num_key_heads": model.size("ssm.group_count", None)?,
        "linear_key_head_dim": model.size("ssm.state_size", None)?,
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": model.size("ssm.inner_size", None)? / value_heads,
    }));
    Ok(())
}

/// The metadata has no factor for a Gemma's scores. Only the model of 27B, known by its layers, has an unusual one.
fn scale_scores(model: &mut Translation, layers_of_27b: usize) {
    let scalar = if model.layers == layers_of_27b { model.hidden / model.heads } else { model.head_dim };
    model.set(json!({"query_pre_attn_scalar": scalar}));
}

fn gemma2(model: &mut Translation) -> Result<()> {
    scale_scores(model, 46);
    model.set(json!({
        "attn_logit_softcapping": model.get("attn_logit_softcapping")?.unwrap_or(50.0),
        "final_logit_softcapping": model.get("final_logit_softcapping")?.unwrap_or(30.0),
    }));
    // The first of these files had no key for the window.
    if model.window()?.is_some() {
        model.sliding_layers(2)?;
    }
    model.rope()
}

fn gemma3(model: &mut Translation) -> Result<()> {
    scale_scores(model, 62);
    gemma(model, model.rope_parameters()?).map(drop)
}

fn gemma4(model: &mut Translation) -> Result<()> {
    // The pairs that don't turn have a huge divisor.
    let divisors = model.factors("rope_freqs.weight")?.unwrap_or_default();
    let turning = divisors.iter().take_while(|&divisor| *divisor == 1.0).count();
    if 2 * divisors.len() != model.head_dim || divisors[turning..].iter().any(|divisor| divisor.as_f64() < Some(1e20)) {
        return Err(model.gguf.metadata.error("rope_freqs.weight must have 1 or 1e30 for each pair of a head"));
    }
    let fraction = (turning as f64 / divisors.len() as f64).next_up().min(1.0);
    let full = json!({"rope_type": "proportional", "partial_rotary_factor": fraction, "rope_theta": model.value("rope.freq_base")});
    let slides = gemma(model, full)?;

    let kv_heads: Vec<usize> = model.per_layer("attention.head_count_kv")?.unwrap_or_default();
    let kv_heads_if = |sliding| slides.iter().zip(&kv_heads).find(|layer| *layer.0 == sliding).map(|layer| layer.1);
    let widths: Vec<usize> = model.per_layer("feed_forward_length")?.unwrap_or_default();
    let has = |layer, name| model.gguf.tensor(&format!("blk.{layer}.{name}.weight")).is_some();
    let head_dim = model.size("attention.key_length_swa", None)?;
    model.gguf.metadata.only("gemma4.rope.dimension_count_swa", head_dim)?;
    model.set(json!({
        "head_dim": head_dim,
        "global_head_dim": model.head_dim,
        "num_key_value_heads": kv_heads_if(true).or(kv_heads_if(false)),
        "num_global_key_value_heads": kv_heads_if(false),
        "attention_k_eq_v": (0..model.layers).any(|layer| has(layer, "attn_k") && !has(layer, "attn_v")),
        "num_kv_shared_layers": model.value("attention.shared_kv_layers"),
        "intermediate_size": widths.first(),
        "use_double_wide_mlp": widths.first() != widths.last(),
        "hidden_size_per_layer_input": model.get("embedding_length_per_layer_input")?.unwrap_or(0_usize),
        "vocab_size_per_layer_input": model.gguf.tensor("per_layer_token_embd.weight").map(|table| table.shape[0]),
        "enable_moe_block": has_experts(model)?,
        "num_experts": model.value("expert_count"),
        "top_k_experts": model.value("expert_used_count"),
        "moe_intermediate_size": model.value("expert_feed_forward_length"),
    }));
    Ok(())
}

/// What Gemma 3 and 4 have. `full` is the RoPE of the layers without a window. Returns which layers slide.
fn gemma(model: &mut Translation, mut full: Value) -> Result<Vec<bool>> {
    or_default(&mut full["rope_theta"], 1e6);
    let sliding = json!({"rope_type": "default", "rope_theta": model.get("rope.freq_base_swa")?.unwrap_or(1e4)});
    model.set(json!({
        "rope_parameters": {"full_attention": full, "sliding_attention": sliding},
        "final_logit_softcapping": model.get::<f64>("final_logit_softcapping")?.filter(|&cap| cap != 0.0),
    }));
    model.sliding_layers(6)
}

fn gpt_oss(model: &mut Translation) -> Result<()> {
    let mut rope = model.rope_parameters()?;
    if rope["rope_type"] == "yarn" {
        // The model's own setting, which older converters drop.
        or_default(&mut rope["truncate"], false);
    }
    model.set(json!({
        "rope_parameters": rope,
        "intermediate_size": model.value("expert_feed_forward_length"),
        "num_local_experts": model.value("expert_count"),
        "num_experts_per_tok": model.value("expert_used_count"),
    }));
    model.sliding_layers(2).map(drop)
}

fn phi3(model: &mut Translation) -> Result<()> {
    model.set(json!({
        "sliding_window": model.window()?,
        "original_max_position_embeddings": model.size("rope.scaling.original_context_length", Some(model.context))?,
    }));
    model.rope()
}

/// OLMo 3 is an OLMo 2 with windows.
fn olmo(model: &mut Translation) -> Result<()> {
    if model.window()?.is_none() {
        return model.rope();
    }
    let mut full = model.rope_parameters()?;
    or_default(&mut full["rope_theta"], 1e4);
    let sliding = json!({"rope_theta": model.get::<f64>("rope.freq_base_swa")?.or(full["rope_theta"].as_f64())});
    model
        .set(json!({"model_type": "olmo3", "rope_parameters": {"full_attention": full, "sliding_attention": sliding}}));
    model.sliding_layers(4).map(drop)
}

fn gpt2(model: &mut Translation) -> Result<()> {
    // The converter writes four times the hidden size, whatever the model has.
    let width = model.gguf.required("blk.0.ffn_up.weight")?.shape[0];
    model.set(json!({"n_inner": width, "layer_norm_epsilon": model.value("attention.layer_norm_epsilon")}));
    Ok(())
}

fn has_experts(model: &Translation) -> Result<bool> {
    Ok(model.get::<usize>("expert_count")?.is_some_and(|experts| experts > 0))
}

fn or_default(field: &mut Value, default: impl Into<Value>) {
    if field.is_null() {
        *field = default.into();
    }
}
