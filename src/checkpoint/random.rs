//! Seeded random checkpoints in the shapes of real models, for benchmarks and for machines with no network.

pub(super) mod blocks;

use rayon::prelude::*;
use serde_json::{Value, json};

use crate::{Error, Result};

pub(super) const PREFIX: &str = "random:";
/// The names of the random models. A tag makes one quantised, as in `random:qwen3-8b:Q4_K_M`.
pub const RANDOM_MODELS: [&str; 9] = [
    "random:tiny",
    "random:qwen3-0.6b",
    "random:qwen3-8b",
    "random:llama-3.2-1b",
    "random:qwen3-30b-a3b-cut",
    "random:qwen3.5-0.8b",
    "random:qwen3.5-9b",
    "random:gemma-4-e2b",
    "random:gpt-oss-20b-cut",
];

const TEMPLATE: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
                        {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// What follows a random model's own name.
pub(super) fn tag(name: &str) -> Option<&str> {
    name.splitn(3, ':').nth(2)
}

pub(super) fn config(name: &str) -> Result<Value> {
    let qwen3 = |layers: u32, hidden: u32, intermediate: u32, heads: u32, tied: bool| {
        json!({
            "model_type": "qwen3", "vocab_size": 151_936, "max_position_embeddings": 40_960, "rope_theta": 1e6,
            "num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": intermediate, "head_dim": 128,
            "num_attention_heads": heads, "num_key_value_heads": 8, "tie_word_embeddings": tied, "eos_token_id": 258,
        })
    };
    let with = |mut config: Value, changes: Value| {
        changes.as_object().into_iter().flatten().for_each(|(key, value)| config[key] = value.clone());
        config
    };
    let qwen3_5 = |qwen3: Value, kv_heads: u32, value_heads: u32| {
        let changes = json!({
            "model_type": "qwen3_5_text", "vocab_size": 248_320, "max_position_embeddings": 262_144, "rope_theta": 1e7,
            "head_dim": 256, "num_key_value_heads": kv_heads, "linear_num_value_heads": value_heads,
        });
        with(qwen3, changes)
    };
    Ok(match name.split(':').nth(1).unwrap_or_default() {
        "tiny" => {
            with(qwen3(2, 128, 384, 4, true), json!({"vocab_size": 259, "head_dim": 32, "num_key_value_heads": 2}))
        }
        // For tests of K-quants, whose blocks are wider than the rows of `tiny`.
        "tiny-256" => {
            with(qwen3(2, 256, 512, 4, true), json!({"vocab_size": 259, "head_dim": 64, "num_key_value_heads": 2}))
        }
        "qwen3-0.6b" => qwen3(28, 1024, 3072, 16, true),
        "qwen3-8b" => qwen3(36, 4096, 12_288, 32, false),
        "qwen3-30b-a3b-cut" => with(
            qwen3(4, 2048, 6144, 32, false),
            json!({
                "model_type": "qwen3_moe", "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
                "moe_intermediate_size": 768, "norm_topk_prob": true,
            }),
        ),
        "qwen3.5-0.8b" => qwen3_5(qwen3(24, 1024, 3584, 8, true), 2, 16),
        "qwen3.5-9b" => qwen3_5(qwen3(32, 4096, 12_288, 16, false), 4, 32),
        "llama-3.2-1b" => with(
            qwen3(16, 2048, 8192, 32, true),
            json!({
                "model_type": "llama", "vocab_size": 128_256, "max_position_embeddings": 131_072, "head_dim": 64,
                "rms_norm_eps": 1e-5, "rope_theta": 5e5,
                "rope_scaling": {
                    "rope_type": "llama3", "factor": 32, "low_freq_factor": 1, "high_freq_factor": 4,
                    "original_max_position_embeddings": 8192,
                },
            }),
        ),
        "gemma-4-e2b" => json!({
            "model_type": "gemma4_text", "num_hidden_layers": 35, "hidden_size": 1536, "intermediate_size": 6144,
            "num_key_value_heads": 1, "num_kv_shared_layers": 20, "use_double_wide_mlp": true, "eos_token_id": 258,
            "final_logit_softcapping": 30,
            "layer_types": (1..=35).map(|count| if count % 5 == 0 { "full_attention" } else { "sliding_attention" }).collect::<Value>(),
        }),
        "gpt-oss-20b-cut" => json!({
            "model_type": "gpt_oss", "vocab_size": 201_088, "num_hidden_layers": 4, "hidden_size": 2880,
            "intermediate_size": 2880, "num_attention_heads": 64, "num_local_experts": 32, "eos_token_id": 258,
            "quantization_config": {"quant_method": "mxfp4"},
        }),
        _ => return Err(Error::Model(format!("there is no {name:?}; these exist: {}", RANDOM_MODELS.join(", ")))),
    })
}

/// The text of one of a random model's files.
pub(super) fn text(config: &Value, file: &str) -> Option<String> {
    match file {
        super::CONFIG => Some(config.to_string()),
        super::TOKENIZER => Some(tokenizer().to_string()),
        // Without a class of its own, a config in Qwen's shape would get Qwen's special tokens.
        "tokenizer_config.json" => Some(json!({"tokenizer_class": "TokenizersBackend"}).to_string()),
        super::TEMPLATE => Some(TEMPLATE.into()),
        _ => None,
    }
}

/// Token i is the byte i, and three special tokens follow.
fn tokenizer() -> Value {
    let vocab: serde_json::Map<_, _> = byte_alphabet().zip(0..).map(|(c, id)| (c.to_string(), json!(id))).collect();
    let special = |(id, content): (u32, &str)| {
        json!({
            "id": id, "content": content, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    };
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    json!({
        "version": "1.0",
        "added_tokens": (256..).zip(["<|endoftext|>", "<|im_start|>", "<|im_end|>"]).map(special).collect::<Value>(),
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    })
}

/// The character that stands for each byte in a byte-level vocabulary.
pub(crate) fn byte_alphabet() -> impl Iterator<Item = char> {
    let mut stand_ins = '\u{100}'..;
    (0..=u8::MAX).filter_map(move |byte| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => Some(char::from(byte)),
        _ => stand_ins.next(),
    })
}

/// Part of a bf16 tensor, four numbers to a word. Vectors are ones. A matrix is uniform, and scaled to keep the
/// variance of what it multiplies.
pub(super) fn words(seed: u64, shape: &[usize], first: usize, count: usize) -> Vec<u64> {
    const CHUNK: usize = 1 << 14;
    let &[.., _, cols] = shape else { return vec![0x3f80_3f80_3f80_3f80; count] };
    let scale = (3.0 / cols as f32).sqrt() / 32_768.0;
    let mut words = vec![0; count];
    words.par_chunks_mut(CHUNK).enumerate().for_each(|(chunk, words)| {
        for (word, index) in words.iter_mut().zip((first + chunk * CHUNK) as u64..) {
            *word = split_mix(seed << 40 | index);
        }
        for number in bytemuck::cast_slice_mut::<u64, i16>(words) {
            *number = ((f32::from(*number) * scale).to_bits() >> 16) as i16;
        }
    });
    words
}

/// The same for the codes of a matrix in MXFP4, which have four axes, or for its scales.
pub(super) fn mxfp4_words(seed: u64, shape: &[usize], first: usize, count: usize) -> Vec<u64> {
    match *shape {
        // The mean square of a code's value is about 8.
        [_, _, blocks] => vec![u64::from_le_bytes([127 - (8 * 32 * blocks).ilog2() as u8 / 2; 8]); count],
        _ => (first..first + count).into_par_iter().map(|index| split_mix(seed << 40 | index as u64)).collect(),
    }
}

fn split_mix(counter: u64) -> u64 {
    let x = counter.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}
