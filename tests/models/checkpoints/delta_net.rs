//! Qwen3.5 and Qwen3-Next.

use safetensors::Dtype;
use samebits::bf16;
use serde_json::json;

use super::{assert_refused, bits, with_tensors};
use crate::accuracy::error_and_bar;
use crate::families::with_text_config;
use crate::support::{copy_of, load, read_json, score, tiny};

const FIXTURES: [&str; 3] = ["qwen3_5", "qwen3_5_moe", "qwen3_next"];

/// So the accuracy bar would catch a state that was lost or spoilt some positions back.
#[test]
fn the_fixtures_remember_far_enough_for_the_state_to_matter() {
    for name in FIXTURES {
        // With this lowest `A_log`, a head's state shrinks by a factor of e in about 25 positions.
        let forgetful = with_tensors(name, |stored| {
            for (_, (dtype, _, data)) in stored.iter_mut().filter(|(name, _)| name.ends_with("A_log")) {
                let values: Vec<f32> = match dtype {
                    Dtype::F32 => data.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(),
                    _ => data.as_chunks().0.iter().map(|&bytes| bf16::from_le_bytes(bytes).into()).collect(),
                };
                (*dtype, *data) = (Dtype::F32, values.iter().flat_map(|x| x.max(-3.0).to_le_bytes()).collect());
            }
        });
        let (error, bar, _) = error_and_bar(&mut load(forgetful.path()).unwrap(), &tiny(name).join("expected.json"));
        assert!(error > 10.0 * bar, "{name}: the error is {error}, and the bar {bar}");
    }
}

#[test]
fn a_state_carried_over_chunks_of_any_size_gives_the_bits_of_one_prefill() {
    let ids: Vec<u32> = (0..120).collect();
    for name in FIXTURES {
        let mut model = load(&tiny(name)).unwrap();
        let [whole, chunks @ ..] = [120, 1, 7, 33].map(|chunk| score(&mut model, &ids, chunk));
        assert!(chunks.iter().all(|outcomes| *outcomes == whole), "{name}");
    }
}

#[test]
fn the_text_model_alone_has_the_bits_of_the_multimodal_checkpoint() {
    for (name, class) in [("qwen3_5", "Qwen3_5ForCausalLM"), ("qwen3_5_moe", "Qwen3_5MoeForCausalLM")] {
        let alone = with_tensors(name, |stored| {
            stored.retain(|name, _| !name.starts_with("mtp.") && !name.starts_with("model.visual."));
            *stored =
                stored.iter().map(|(name, tensor)| (name.replace("language_model.", ""), tensor.clone())).collect();
        });
        let mut config = read_json(&tiny(name).join("config.json"))["text_config"].take();
        config["architectures"] = json!([class]);
        std::fs::write(alone.path().join("config.json"), config.to_string()).unwrap();
        assert_eq!(bits(&alone), bits(&copy_of(name)), "{name}");
    }
}

#[test]
fn a_setting_that_the_layers_lack_is_refused() {
    for (name, changes, cause) in [
        ("qwen3_5", json!({"attn_output_gate": false}), "attn_output_gate"),
        ("qwen3_5", json!({"output_gate_type": "sigmoid"}), "output_gate_type"),
        ("qwen3_5", json!({"layer_types": ["linear_attention"]}), "1 entries for 3 layers"),
        ("qwen3_5", json!({"layer_types": ["mamba", "full_attention", "mamba"]}), "mamba"),
        ("qwen3_5", json!({"linear_num_value_heads": 3}), "3 value heads can't share 2 key heads"),
        ("qwen3_5", json!({"linear_key_head_dim": 256}), "not 256"),
        ("qwen3_5", json!({"linear_conv_kernel_dim": 3}), "conv1d.weight"),
        ("qwen3_5_moe", json!({"norm_topk_prob": false}), "norm_topk_prob"),
        ("qwen3_5_moe", json!({"mlp_only_layers": [0]}), "mlp_only_layers"),
    ] {
        assert_refused(&with_text_config(name, changes), &[cause]);
    }
}
