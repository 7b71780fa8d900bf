//! The families whose tiny checkpoints are laid out as their published ones: accuracy, digests, and each option's weight.

use std::fs;

use safetensors::Dtype;
use samebits::model::Step;
use samebits::ops::{PAGE, Pick, Readout, Sequence};
use samebits::{Isa, Numerics, Operand};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::accuracy::{accurate_digest, cpu, error_and_bar};
use crate::checkpoints::{assert_refused, bits, with_config, with_tensors};
use crate::support::{copy_of, load, load_on, open, patch, read_json, score, tiny, token_ids};

const PROFILES: [Numerics; 4] = [Numerics::Portable, Numerics::Hopper, Numerics::Ampere, Numerics::Int8];

/// The start of `samebits score`'s digest of each model's expected.json, in each of those.
const GOLDEN: [(&str, [&str; 4]); 17] = [
    ("gemma2", ["e7f6da093ad240c2", "0fed7e276450c4a2", "ec2d0893ff8227e3", "e70c72c60289a6f4"]),
    ("gemma3", ["5b8ab7e4e54aad29", "fd07ac9522ac360e", "d66c81eb0b58e996", "d8d2f283e04674e4"]),
    ("gemma4", ["9d7fd17632e6793c", "7ce3391786d2d69a", "8fab83c5e4557f1d", "ff5a79d99207b7f4"]),
    ("gemma4_moe", ["c6d7182845a75dc8", "6228df75668fbf4e", "86db221dd42c51b1", "fa8364dd608f90ea"]),
    ("gpt_oss", ["f9cca7b985fc93de", "8a11a33196cee802", "4a03f1f7b34b6801", "ad96d387917f060c"]),
    ("gpt_oss_mxfp4", ["e64851768a3f4603", "45d8ddb23c12cf6f", "8739580756d382ff", "613d25b5c38919a3"]),
    ("granite", ["d311df2f457fc261", "93f0af56256db424", "227872bd62fb8591", "834140188b73fd9d"]),
    ("granite4", ["3a336778b86484c6", "5ff69113d2be5f65", "3d943fc6a282eb2a", "03e7a0572d8ff58f"]),
    ("ministral3", ["316b659c2a23f38b", "6d9728daf05c71e1", "0aad491d14693825", "a71f390a0d3f1576"]),
    ("mixtral", ["0629879768ae4540", "80c16ca82a8083d7", "22a90b5f502b7b66", "8781ac7e3cc3517b"]),
    ("olmo2", ["1ca0f7a92ae00a02", "eb0a9591d418eb18", "a3adafbf0c1a5904", "17a7f0b2220598fb"]),
    ("olmo3", ["b5e103a2e7a2fbe5", "3036869b51e15fd2", "7a42c14dd6dd4c4d", "607de07f93bc5b68"]),
    ("phi3", ["94d2282b388326f1", "4984119b0f7f37c9", "acef0c2973788e0d", "0258966a59dbd3d3"]),
    ("qwen3_5", ["1351c6fabfdf31b1", "05d1047db8b4be74", "bac7ca644bd9da9f", "8a82ce1012958107"]),
    ("qwen3_5_moe", ["de9dd601bf8a3fad", "562965d33534b72a", "db6570a850107cf0", "740671bd0eb6dcb6"]),
    ("qwen3_next", ["f60ccdbbdeef50ec", "d41cb33f0334b834", "ce776c5e74a4cdaa", "957362fbc34d9c28"]),
    ("smollm3", ["feab900e9e4109be", "3210a74f7ad04ec1", "bb126eb16ba146c6", "49102285e7433fe6"]),
];

#[test]
fn each_is_accurate_and_has_its_digest_in_every_profile_on_every_instruction_set() {
    for (name, golden) in GOLDEN {
        for (numerics, golden) in PROFILES.into_iter().zip(golden) {
            // The scalar reference is slowest at the tensor cores' dot product, which no family changes.
            let spared = |&isa: &Isa| isa == Isa::Scalar && matches!(numerics, Numerics::Hopper | Numerics::Ampere);
            for isa in Isa::available().into_iter().filter(|isa| !spared(isa)) {
                let model = load_on(&tiny(name), cpu(isa, numerics)).unwrap();
                let digest = accurate_digest(model, &tiny(name).join("expected.json"));
                assert_eq!(digest, golden, "{name} in {numerics} on {isa}");
            }
        }
    }
}

/// This bar is far lower than that of bf16, and no rounding changes a token's experts. MXFP4 has no f32 form.
#[test]
fn each_is_accurate_with_f32_operands() {
    for (name, _) in GOLDEN.into_iter().filter(|&(name, _)| name != "gpt_oss_mxfp4") {
        let wide = with_tensors(name, |all| {
            for (dtype, _, data) in all.values_mut().filter(|(dtype, ..)| *dtype == Dtype::BF16) {
                (*dtype, *data) = (Dtype::F32, data.chunks(2).flat_map(|x| [0, 0, x[0], x[1]]).collect());
            }
        });
        let model = load(wide.path()).unwrap();
        assert_eq!(model.operand(), Operand::F32);
        accurate_digest(model, &tiny(name).join("expected.json"));
    }
}

/// A copy of a tiny model with the config of its text model changed.
pub fn with_text_config(name: &str, changes: Value) -> TempDir {
    let Value::Object(mut text) = read_json(&tiny(name).join("config.json"))["text_config"].take() else {
        return with_config(name, changes);
    };
    text.extend(changes.as_object().unwrap().clone());
    with_config(name, json!({"text_config": text}))
}

/// A copy in which every number of the bf16 tensors that have `part` in their names is changed.
fn with_numbers(name: &str, part: &str, change: fn(f32) -> f32) -> TempDir {
    with_tensors(name, |all| {
        for (_, (_, _, data)) in all.iter_mut().filter(|(name, _)| name.contains(part)) {
            for bytes in data.chunks_exact_mut(2) {
                let changed = change(f32::from_le_bytes([0, 0, bytes[0], bytes[1]]));
                bytes.copy_from_slice(&changed.to_le_bytes()[2..]);
            }
        }
    })
}

#[track_caller]
fn assert_far_from_the_bar(name: &str, model: &TempDir, what: impl std::fmt::Display) {
    let (error, bar, _) = error_and_bar(&mut load(model.path()).unwrap(), &tiny(name).join("expected.json"));
    assert!(error > 2.0 * bar, "{name} with {what}: the error is {error}, and the bar {bar}");
}

#[test]
fn switching_off_any_option_misses_the_accuracy_bar() {
    let plain = json!({"rope_type": "default", "rope_theta": 1e6});
    let mut no_factors = read_json(&tiny("ministral3").join("config.json"))["text_config"]["rope_parameters"].take();
    no_factors["llama_4_scaling_beta"] = 0.into();
    let long = |factors: Vec<f64>, magnitude: Value| json!({"rope_scaling": {"type": "longrope", "short_factor": factors, "attention_factor": magnitude}});
    let cases = [
        ("gemma2", json!({"attn_logit_softcapping": null})),
        ("gemma2", json!({"final_logit_softcapping": null})),
        ("gemma2", json!({"sliding_window": null})),
        ("gemma3", json!({"query_pre_attn_scalar": 16})),
        ("gemma3", json!({"rope_scaling": null})),
        ("gemma3", json!({"rope_local_base_freq": 1e6})),
        ("gemma3", json!({"sliding_window": 41})),
        ("gemma4", json!({"final_logit_softcapping": null})),
        ("gemma4", json!({"sliding_window": 200})),
        ("gemma4", json!({"rope_parameters": {"full_attention": plain}})),
        ("gemma4_moe", json!({"top_k_experts": 4})),
        ("gpt_oss", json!({"sliding_window": 200})),
        ("gpt_oss", json!({"rope_scaling": plain})),
        ("granite", json!({"attention_multiplier": 0.2})),
        ("granite", json!({"embedding_multiplier": 1})),
        ("granite", json!({"residual_multiplier": 1})),
        ("granite", json!({"logits_scaling": 1})),
        ("granite4", json!({"position_embedding_type": "nope"})),
        ("ministral3", json!({"rope_parameters": no_factors})),
        ("mixtral", json!({"sliding_window": 40})),
        ("olmo3", json!({"rope_scaling": null})),
        ("olmo3", json!({"sliding_window": 200})),
        ("phi3", json!({"sliding_window": null})),
        ("phi3", long(vec![1.0; 9], Value::Null)),
        ("phi3", long((0..9).map(|pair| 1.0 + f64::from(pair) / 3.0).collect(), 1.into())),
        ("qwen3_5", json!({"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5}})),
        ("qwen3_5_moe", json!({"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25}})),
        ("qwen3_next", json!({"norm_topk_prob": false})),
        ("smollm3", json!({"no_rope_layers": [1, 1]})),
    ];
    for (name, changes) in cases {
        assert_far_from_the_bar(name, &with_text_config(name, changes.clone()), changes);
    }
}

#[test]
fn making_any_special_weight_neutral_misses_the_accuracy_bar() {
    let [zero, one]: [fn(f32) -> f32; 2] = [|_| 0.0, |_| 1.0];
    let cases = [
        ("gemma4", "embed_tokens_per_layer", zero),
        ("gemma4", "per_layer_model_projection", zero),
        ("gemma4", "layer_scalar", one),
        ("gemma4_moe", "per_expert_scale", one),
        ("gemma4_moe", "router.scale", one),
        ("gemma4_moe", "experts.down_proj", zero),
        ("gpt_oss", "sinks", |_| -100.0),
        ("gpt_oss", "router.bias", zero),
        ("gpt_oss", "gate_up_proj_bias", zero),
        ("gpt_oss_mxfp4", "sinks", |_| -100.0),
        ("gpt_oss_mxfp4", "down_proj_bias", zero),
        ("olmo2", "k_norm", one),
        ("qwen3_5", "dt_bias", zero),
        ("qwen3_5_moe", "shared_expert_gate", zero),
    ];
    for (name, part, change) in cases {
        assert_far_from_the_bar(name, &with_numbers(name, part, change), part);
    }
}

#[test]
fn layers_that_read_another_s_cache_give_the_same_bits_on_any_choice_of_rows() {
    let (mut model, ids) = (load(&tiny("gemma4")).unwrap(), token_ids(&tiny("gemma4").join("expected.json")));
    let all = score(&mut model, &ids, 200);
    // Two sequences, of 100 rows and of 70.
    let (tokens, pages) = ([&ids[..100], &ids[..70]].concat(), 100_usize.div_ceil(PAGE) as u32);
    let sequence = |rows, first| Sequence { start: 0, rows, pages: (first..first + pages).collect() };
    for outputs in [vec![169], vec![0, 2, 3, 50, 99, 100, 101, 168], (30..160).collect()] {
        let position = |&row: &u32| row as usize % 100;
        let readout = |row| Readout { pick: Pick::Given(ids[position(row) + 1]), top_logprobs: 0, digest: true };
        let (sequences, readouts) = (vec![sequence(100, 0), sequence(70, pages)], outputs.iter().map(readout));
        let step = Step { tokens: &tokens, sequences, outputs: &outputs, readouts: &readouts.collect::<Vec<_>>() };
        let mut cache = model.cache(2 * pages as usize, 2).unwrap();
        for (row, outcome) in outputs.iter().zip(model.step_in(step, &mut cache).unwrap()) {
            assert_eq!(outcome.unwrap(), all[position(row)], "row {row}");
        }
    }
}

#[test]
fn the_spelling_that_transformers_saves_gives_the_same_bits() {
    let (types, scaled) = (["sliding_attention", "full_attention"], json!({"rope_type": "linear", "factor": 8}));
    let cases = [
        (
            "gemma3",
            json!({"layer_types": types, "sliding_window_pattern": null, "rope_scaling": null, "rope_parameters": {"full_attention": scaled}}),
        ),
        (
            "gemma4_moe",
            json!({"global_head_dim": 8, "per_layer_config": {"01": {"head_dim": 512, "num_key_value_heads": 1}}}),
        ),
        ("granite4", json!({"layer_types": ["full_attention", "full_attention"]})),
    ];
    for (name, changes) in cases {
        assert_eq!(bits(&with_text_config(name, changes)), bits(&copy_of(name)), "{name}");
    }
}

#[test]
fn a_text_model_alone_has_the_bits_and_the_hash_of_its_multimodal_checkpoint() {
    for name in ["gemma3", "gemma4", "ministral3"] {
        let alone = with_tensors(name, |all| {
            let text = all.iter().filter(|(name, _)| name.contains("language_model."));
            *all = text.map(|(name, tensor)| (name.replace("language_model.", ""), tensor.clone())).collect();
        });
        let config = read_json(&alone.path().join("config.json"));
        fs::write(alone.path().join("config.json"), config["text_config"].to_string()).unwrap();
        let identity = |model: &TempDir| (bits(model), open(model.path()).unwrap().weights_digest().unwrap());
        assert_eq!(identity(&alone), identity(&copy_of(name)), "{name}");
    }
}

#[test]
fn a_shard_that_holds_only_a_tower_is_not_looked_for() {
    let model = copy_of("gemma4");
    fs::rename(model.path().join("model.safetensors"), model.path().join("text.safetensors")).unwrap();
    let index =
        |other: &str| json!({"weight_map": {"model.language_model.norm.weight": "text.safetensors", other: "absent"}});
    fs::write(model.path().join("model.safetensors.index.json"), index("model.audio_tower.x").to_string()).unwrap();
    assert_eq!(bits(&model), bits(&copy_of("gemma4")));
    patch(&model, "model.safetensors.index.json", index("model.language_model.x"));
    assert_refused(&model, &["absent", "missing"]);
}

#[test]
fn a_module_for_each_expert_gives_the_bits_of_one_tensor_for_all() {
    let apart = with_tensors("gemma4_moe", |all| {
        let stacks: Vec<_> = all.extract_if(.., |name, _| name.contains(".experts.")).collect();
        for (name, (dtype, shape, data)) in stacks {
            let (module, matrix) = name.rsplit_once('.').unwrap();
            let names: &[&str] = if matrix == "down_proj" { &["down_proj"] } else { &["gate_proj", "up_proj"] };
            for (index, data) in data.chunks(data.len() / shape[0] / names.len()).enumerate() {
                let name = format!("{module}.{}.{}.weight", index / names.len(), names[index % names.len()]);
                all.insert(name, (dtype, vec![shape[1] / names.len(), shape[2]], data.into()));
            }
        }
    });
    assert_eq!(bits(&apart), bits(&copy_of("gemma4_moe")));
}

#[test]
fn longrope_s_context_ends_where_its_short_factors_do() {
    assert_eq!(open(&tiny("phi3")).unwrap().config().context, 2048);
}

#[test]
fn a_setting_that_is_not_applied_is_refused_by_name() {
    let cases = [
        ("gemma3", json!({"use_bidirectional_attention": true}), "use_bidirectional_attention"),
        ("gemma3", json!({"attn_logit_softcapping": 50}), "attn_logit_softcapping"),
        ("gemma3", json!({"model_type": "gemma3n_text"}), "gemma3n_text"),
        ("gemma3", json!({"hidden_activation": "gelu"}), "hidden_activation"),
        ("gemma4", json!({"use_bidirectional_attention": "all"}), "use_bidirectional_attention"),
        ("gemma4", json!({"num_kv_shared_layers": 3}), "num_kv_shared_layers"),
        ("gemma4", json!({"global_head_dim": 0}), "head size of 0"),
        ("gemma4", json!({"per_layer_config": {"1": {"intermediate_size": 8}}}), "intermediate_size"),
        ("gemma4", json!({"per_layer_config": {"3": {"head_dim": 8}}}), "differ in their heads"),
        ("gemma4", json!({"per_layer_config": {"4": {}}}), "per_layer_config"),
        ("gemma4", json!({"vocab_size_per_layer_input": 100}), "a row for each token"),
        ("gpt_oss", json!({"swiglu_limit": 10}), "swiglu_limit"),
        ("gpt_oss", json!({"quantization_config": {"quant_method": "bitsandbytes"}}), "only mxfp4"),
        ("gpt_oss_mxfp4", json!({"intermediate_size": 48}), "multiples of 32"),
        ("granite4", json!({"layer_types": ["mamba", "attention"]}), "dense Granite"),
        ("olmo3", json!({"rope_parameters": {"rope_type": "yarn"}}), "rope_parameters"),
        ("phi3", json!({"partial_rotary_factor": 0.5}), "short_factor"),
        ("smollm3", json!({"no_rope_layers": [1]}), "no_rope_layers"),
    ];
    for (name, changes, cause) in cases {
        assert_refused(&with_text_config(name, changes), &[cause]);
    }
    assert_refused(&with_config("ministral3", json!({"quantization_config": {"quant_method": "fp8"}})), &["quantised"]);
    let signed = with_tensors("gpt_oss_mxfp4", |all| {
        all.get_mut("model.layers.0.mlp.experts.down_proj_scales").unwrap().0 = Dtype::I8;
    });
    assert_refused(&signed, &["down_proj_scales", "U8"]);
}
