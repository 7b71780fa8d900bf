//! Checkpoints as they really come, and the refusal of those that can't be run exactly.

mod delta_net;

use std::collections::BTreeMap;
use std::fs;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use samebits::model::Model;
use samebits::numerics::digest::Digest;
use samebits::{Device, Numerics, Operand};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{copy_of, digest, load, load_on, open, patch, score, tiny};

const WEIGHTS: &str = "model.safetensors";
pub type Stored = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

/// A copy of a tiny model with its tensors changed, in one file.
pub fn with_tensors(name: &str, change: impl FnOnce(&mut Stored)) -> TempDir {
    let (model, mut stored) = (copy_of(name), Stored::new());
    for path in fs::read_dir(model.path()).unwrap().map(|entry| entry.unwrap().path()) {
        if path.extension().unwrap() == "safetensors" {
            for (name, view) in SafeTensors::deserialize(&fs::read(&path).unwrap()).unwrap().iter() {
                stored.insert(name.into(), (view.dtype(), view.shape().into(), view.data().into()));
            }
        }
    }
    change(&mut stored);
    fs::write(model.path().join(WEIGHTS), serialized(&stored)).unwrap();
    model
}

pub fn serialized(stored: &Stored) -> Vec<u8> {
    let views =
        stored.iter().map(|(name, (dtype, shape, data))| (name, TensorView::new(*dtype, shape.clone(), data).unwrap()));
    safetensors::serialize(views, None).unwrap()
}

pub fn with_config(name: &str, changes: Value) -> TempDir {
    let model = copy_of(name);
    patch(&model, "config.json", changes);
    model
}

pub fn bits(model: &TempDir) -> Digest {
    bits_of(load(model.path()).unwrap())
}

fn bits_of(mut model: Model) -> Digest {
    let ids: Vec<u32> = (0..120).collect();
    digest(&ids, &score(&mut model, &ids, 120))
}

#[track_caller]
pub fn assert_refused(model: &TempDir, causes: &[&str]) {
    let error = load(model.path()).err().expect("the model loaded").to_string();
    assert!(causes.iter().all(|cause| error.contains(cause)) && !error.contains('\n'), "{causes:?}: {error}");
}

#[test]
fn both_spellings_of_the_config_give_the_same_bits() {
    let llama3 = json!({
        "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
        "original_max_position_embeddings": 256,
    });
    let yarn = json!({"type": "yarn", "factor": 8, "original_max_position_embeddings": 256});
    for (name, theta, scaling) in [("llama", 100_000, Value::Null), ("llama3", 500_000, llama3), ("yarn", 10_000, yarn)]
    {
        let old = json!({
            "rope_parameters": null, "rope_theta": theta, "rope_scaling": scaling, "dtype": null,
            "torch_dtype": "bfloat16", "head_dim": null, "layer_types": null,
        });
        assert_eq!(bits(&with_config(name, old)), bits(&copy_of(name)), "{name}");
    }
}

#[test]
fn a_supported_field_that_changes_the_arithmetic_changes_the_bits() {
    let yarn = |key: &str, value: Value| json!({"rope_parameters": {"rope_type": "yarn", "factor": 8, "original_max_position_embeddings": 256, key: value}});
    let cases = [
        ("llama", json!({"rms_norm_eps": 1e-5})),
        ("llama", json!({"rope_scaling": {"type": "linear", "factor": 2, "rope_theta": 1e5}})),
        ("mistral", json!({"sliding_window": null})),
        (
            "qwen3",
            json!({"use_sliding_window": true, "sliding_window": 9, "max_window_layers": 1, "layer_types": null}),
        ),
        ("qwen3_moe", json!({"norm_topk_prob": false})),
        ("qwen3_moe", json!({"num_experts_per_tok": 3})),
        ("yarn", yarn("attention_factor", json!(1))),
        ("yarn", yarn("beta_fast", json!(2))),
        ("yarn", yarn("truncate", json!(false))),
        ("gpt2", json!({"scale_attn_weights": false})),
        ("gpt2", json!({"scale_attn_by_inverse_layer_idx": true})),
    ];
    for (name, changes) in cases {
        assert_ne!(bits(&with_config(name, changes.clone())), bits(&copy_of(name)), "{changes}");
    }
}

#[test]
fn an_unsupported_config_is_refused_by_name() {
    let cases: [(Value, &[&str]); 18] = [
        (
            json!({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}),
            &["MambaForCausalLM", "Qwen3ForCausalLM"],
        ),
        (json!({"architectures": ["LlamaForSequenceClassification"]}), &["LlamaForSequenceClassification"]),
        (json!({"hidden_act": "relu"}), &["relu", "silu"]),
        (json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), &["dynamic", "yarn"]),
        (json!({"rope_parameters": {"rope_type": "default", "mrope_section": [1]}}), &["mrope_section"]),
        (json!({"partial_rotary_factor": 0.5}), &["partial_rotary_factor"]),
        (json!({"rope_interleaved": true}), &["rope_interleaved"]),
        (json!({"quantization_config": {"quant_method": "awq"}}), &["quantised", "bf16"]),
        (json!({"final_logit_softcapping": 30}), &["final_logit_softcapping"]),
        (json!({"logit_scale": 0.5}), &["logit_scale"]),
        (json!({"sliding_window": 8}), &["sliding_window"]),
        (json!({"layer_types": ["full_attention", "linear_attention"]}), &["linear_attention"]),
        (json!({"head_dim": 1024}), &["1024", "512"]),
        (json!({"num_attention_heads": 0}), &["num_attention_heads"]),
        (json!({"num_key_value_heads": 4}), &["4 key heads"]),
        (json!({"hidden_size": "wide"}), &["hidden_size"]),
        (json!({"attention_bias": true}), &["q_proj.bias", "missing"]),
        (json!({"intermediate_size": 301}), &["gate_proj", "[300, 96]", "[301, 96]"]),
    ];
    for (changes, causes) in cases {
        assert_refused(&with_config("llama", changes), causes);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_model_too_large_for_memory_is_refused_before_its_weights_are_looked_for() {
    let model = with_config("llama", json!({"hidden_size": 1 << 22, "intermediate_size": 1 << 22}));
    fs::remove_file(model.path().join(WEIGHTS)).unwrap();
    assert_refused(&model, &["too large for memory", "GiB"]);
}

#[test]
fn a_missing_unexpected_or_quantised_weight_is_refused_by_name() {
    let extra = (Dtype::BF16, vec![1], vec![0; 2]);
    assert_refused(
        &with_tensors("llama", |all| drop(all.remove("model.norm.weight"))),
        &["model.norm.weight", "missing"],
    );
    assert_refused(
        &with_tensors("llama", |all| drop(all.insert("model.norm.bias".into(), extra))),
        &["model.norm.bias", "unexpected"],
    );
    let integers = with_tensors("llama", |all| all.get_mut("model.norm.weight").unwrap().0 = Dtype::I16);
    assert_refused(&integers, &["model.norm.weight", "I16", "bf16"]);
}

#[test]
fn a_head_left_from_training_changes_no_bit() {
    for (name, head) in [("llama", "v_head.summary"), ("qwen3", "value_head"), ("gpt2", "multiple_choice_head.summary")]
    {
        let trained = with_tensors(name, |all| {
            all.insert(format!("{head}.weight"), (Dtype::F32, vec![1, 96], vec![1; 4 * 96]));
            all.insert(format!("{head}.bias"), (Dtype::F32, vec![1], vec![1; 4]));
        });
        assert_eq!(bits(&trained), bits(&copy_of(name)), "{name}");
    }
}

#[test]
fn a_decoder_saved_without_its_prefix_or_with_only_its_output_matrix_gives_the_same_bits() {
    for (old, new) in [("model.", ""), ("model.embed_tokens", "lm_head")] {
        let renamed = with_tensors("qwen3", |all| {
            *all = all.iter().map(|(name, tensor)| (name.replace(old, new), tensor.clone())).collect();
        });
        assert_eq!(bits(&renamed), bits(&copy_of("qwen3")), "{old}");
    }
}

#[test]
fn a_field_that_transformers_ignores_or_reads_as_an_alias_changes_no_bit() {
    let yarn = |key: &str, value: f64| json!({"rope_scaling": {"rope_type": "yarn", "factor": 8, "original_max_position_embeddings": 256, key: value}});
    let cases = [
        ("yarn", yarn("attn_factor", 0.878)),
        ("yarn", yarn("extrapolation_factor", 1.0)),
        ("yarn", yarn("low_freq_factor", 1.0)),
        ("llama", json!({"sliding_window": 2048})),
        ("llama", json!({"logit_scale": 1.0, "residual_multiplier": 1})),
        ("gpt2", json!({"n_head": null, "num_attention_heads": 3, "hidden_size": 72})),
        ("gpt2", json!({"architectures": ["GPT2DoubleHeadsModel"], "activation_function": "gelu_accurate"})),
        ("llama", json!({"transformers_weights": "model.safetensors"})),
    ];
    for (name, changes) in cases {
        assert_eq!(bits(&with_config(name, changes.clone())), bits(&copy_of(name)), "{changes}");
    }
}

#[test]
fn an_unsupported_adapter_or_a_field_that_overrides_the_model_is_refused_unless_overrides_are_ignored() {
    let adapted = copy_of("llama");
    fs::write(adapted.path().join("adapter_config.json"), r#"{"peft_type": "IA3"}"#).unwrap();
    let cases = [
        ("llama", adapted, "merge_and_unload"),
        ("llama", with_config("llama", json!({"transformers_weights": "tuned.safetensors"})), "tuned.safetensors"),
        ("llama", with_config("llama", json!({"configuration_files": ["config.4.0.0.json"]})), "configuration_files"),
        ("gpt2", with_config("gpt2", json!({"num_attention_heads": 6})), "num_attention_heads = 6"),
    ];
    for (name, model, cause) in cases {
        assert_refused(&model, &[cause]);
        let checkpoint = open(model.path()).unwrap().ignoring_overrides();
        assert_eq!(bits_of(Model::load(&checkpoint, Device::cpu().unwrap()).unwrap()), bits(&copy_of(name)), "{cause}");
        assert!(checkpoint.refuse_overrides().is_err(), "{cause}");
    }
}

#[test]
fn an_adapter_with_no_base_or_among_the_weights_is_refused() {
    let alone = TempDir::new().unwrap();
    fs::write(alone.path().join("adapter_config.json"), r#"{"peft_type": "LORA"}"#).unwrap();
    assert_refused(&alone, &["adapter_config.json", "base_model_name_or_path is missing"]);
    let name = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight";
    let among = with_tensors("llama", |all| drop(all.insert(name.into(), (Dtype::BF16, vec![1], vec![0; 2]))));
    assert_refused(&among, &["lora_A", "unexpected"]);
}

#[test]
fn damaged_and_foreign_files_are_refused_by_name() {
    let model = copy_of("llama");
    let (path, whole) = (model.path().join(WEIGHTS), fs::read(tiny("llama").join(WEIGHTS)).unwrap());
    for length in [0, 5, 100, whole.len() - 1] {
        fs::write(&path, &whole[..length]).unwrap();
        assert_refused(&model, &[WEIGHTS, "truncated"]);
    }
    fs::rename(&path, model.path().join("pytorch_model.bin")).unwrap();
    assert_refused(&model, &["pickle", "safetensors"]);
    assert!(open(&model.path().join("pytorch_model.bin")).err().unwrap().to_string().contains("a pickle file"));
    fs::write(model.path().join("config.json"), "{").unwrap();
    assert_refused(&model, &["config.json is damaged"]);
}

#[test]
fn a_shard_must_exist_inside_the_folder() {
    let model = copy_of("llama3");
    fs::remove_file(model.path().join("model-00002-of-00004.safetensors")).unwrap();
    assert_refused(&model, &["model-00002-of-00004.safetensors", "missing"]);
    for outside in [tiny("llama").join(WEIGHTS).to_str().unwrap(), "../model.safetensors", "a/../../b"] {
        patch(&model, "model.safetensors.index.json", json!({"weight_map": {"x": outside}}));
        assert_refused(&model, &["outside the model's folder"]);
    }
}

#[test]
fn sharding_changes_neither_the_bits_nor_the_hash_of_the_weights() {
    let (sharded, merged) = (copy_of("llama3"), with_tensors("llama3", |_| {}));
    let hash = |model: &TempDir| open(model.path()).unwrap().weights_digest().unwrap();
    assert_eq!((bits(&merged), hash(&merged)), (bits(&sharded), hash(&sharded)));
    assert_ne!(hash(&with_tensors("llama3", |all| all.get_mut("lm_head.weight").unwrap().2[999] ^= 1)), hash(&merged));
}

#[test]
fn data_at_an_odd_offset_gives_the_same_bits() {
    let (model, mut bytes) = (copy_of("gpt2"), fs::read(tiny("gpt2").join(WEIGHTS)).unwrap());
    let header = u64::from_le_bytes(bytes[..8].try_into().unwrap());
    bytes.insert(8 + header as usize, b' ');
    bytes[..8].copy_from_slice(&(header + 1).to_le_bytes());
    fs::write(model.path().join(WEIGHTS), bytes).unwrap();
    assert_eq!(bits(&model), bits(&copy_of("gpt2")));
}

#[test]
fn gpt2_loads_without_its_prefix_and_with_its_old_mask_buffers() {
    let old = with_tensors("gpt2", |all| {
        *all = all.iter().map(|(name, tensor)| (name.replace("transformer.", ""), tensor.clone())).collect();
        all.insert("h.0.attn.bias".into(), (Dtype::BOOL, vec![1, 1, 2, 2], vec![1, 0, 1, 1]));
    });
    assert_eq!(bits(&old), bits(&copy_of("gpt2")));
}

#[test]
fn a_stored_output_matrix_of_a_tied_model_is_used_if_it_differs() {
    let with_output = |flip: u8| {
        with_tensors("qwen3", |all| {
            let mut output = all["model.embed_tokens.weight"].clone();
            output.2[0] ^= flip;
            all.insert("lm_head.weight".into(), output);
        })
    };
    assert_eq!(bits(&with_output(0)), bits(&copy_of("qwen3")));
    assert_ne!(bits(&with_output(1)), bits(&copy_of("qwen3")));
}

#[test]
fn one_wide_matrix_widens_every_operand_but_a_wide_vector_does_not() {
    let widened = |name: &str| {
        with_tensors("llama", |all| {
            let (dtype, _, data) = all.get_mut(name).unwrap();
            (*dtype, *data) = (Dtype::F32, data.chunks(2).flat_map(|x| [0, 0, x[0], x[1]]).collect());
        })
    };
    assert_eq!(bits(&widened("model.norm.weight")), bits(&copy_of("llama")));
    let wide = widened("model.layers.1.self_attn.k_proj.weight");
    assert_eq!(load(wide.path()).unwrap().operand(), Operand::F32);
    let hopper = load_on(wide.path(), Device::reference(Numerics::Hopper).unwrap());
    assert!(hopper.err().unwrap().to_string().contains("hopper takes only bf16"));
}

#[test]
fn end_tokens_come_from_the_generation_config_and_else_from_the_config() {
    let model = copy_of("llama");
    patch(&model, "generation_config.json", json!({"eos_token_id": [256, 257]}));
    assert_eq!(open(model.path()).unwrap().end_tokens(), [256, 257]);
    fs::remove_file(model.path().join("generation_config.json")).unwrap();
    assert_eq!(open(model.path()).unwrap().end_tokens(), [258]);
}

#[test]
fn a_byte_order_mark_and_crlf_change_no_hash() {
    let model = copy_of("llama");
    let hashes = || {
        let checkpoint = open(model.path()).unwrap();
        let tokenizer = samebits::text::Tokenizer::load(&checkpoint).unwrap();
        (checkpoint.config_digest(), tokenizer.digest(), tokenizer.template_digest().unwrap())
    };
    let clean = hashes();
    for file in
        ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
    {
        let path = model.path().join(file);
        fs::write(&path, format!("\u{feff}{}", fs::read_to_string(&path).unwrap().replace('\n', "\r\n"))).unwrap();
    }
    assert_eq!(hashes(), clean);
}
