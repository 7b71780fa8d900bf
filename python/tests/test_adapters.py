"""Adapters that PEFT has saved, against PEFT's own forward pass and the merge's definition."""

import re
import shutil

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from training import TINY, load, sample, sequences, stock_logprobs
from transformers import AutoModelForCausalLM, AutoTokenizer

from samebits import Model, _native, kernels

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def trained(base, config):
    torch.manual_seed(0)
    model = get_peft_model(base, config)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += torch.randn_like(weight) * 0.05
    return model.eval()


def save(family, model, folder):
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(TINY / family).save_pretrained(folder)


def weights_hash(folder):
    return sample(Model(folder, device="cpu"), [1], max_tokens=1)[0]["model"]["weights"]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True, "lora_alpha": 3}),
        ("llama", {"rank_pattern": {"1.self_attn.q_proj": 3}, "alpha_pattern": {"v_proj": 24, "^model.*": 5}}),
        ("llama", {"target_modules": ["embed_tokens"]}),
        ("llama", {"target_modules": ["lm_head"]}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}),
        ("llama", {"modules_to_save": ["lm_head", "norm"]}),
        ("llama", {"modules_to_save": ["embed_tokens"]}),
        ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"target_modules": r"(?!.*layers\.0).*_proj", "init_lora_weights": "gaussian"}),
        ("llama3", {"target_modules": ["embed_tokens", "lm_head", "up_proj"], "exclude_modules": ["0.mlp.up_proj"]}),
        ("qwen2", {"bias": "all", "layers_to_transform": 1}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "wpe"], "bias": "lora_only"}),
        ("gemma3", {"target_modules": ["q_proj", "down_proj", "embed_tokens"]}),
        ("qwen3_5", {"target_modules": "all-linear"}),
    ],
)
def test_an_adapter_gives_the_log_probabilities_of_peft(family, options, tmp_path):
    # In f32, no rounding of the merged weights can hide a mistake.
    save(family, load(family), tmp_path / "base")
    base, batch = AutoModelForCausalLM.from_pretrained(tmp_path / "base"), sequences(40)
    with torch.no_grad():
        before = stock_logprobs(base, batch)
        model = trained(base, LoraConfig(task_type="CAUSAL_LM", **options))
        expected = stock_logprobs(model, batch)
    model.save_pretrained(tmp_path / "adapter")
    ours = torch.tensor(Model(tmp_path / "adapter", device="cpu").score(batch)[0]["logprobs"][-39:])
    assert (ours - expected).abs().max() < 1e-4
    assert (before - expected).abs().max() > 1e-2


@pytest.mark.parametrize(
    ("family", "dtype", "targets"),
    [
        ("llama3", torch.bfloat16, ["q_proj", "down_proj", "embed_tokens"]),
        ("qwen2", torch.float16, ["k_proj"]),
        ("gpt2", torch.float32, ["c_fc"]),
        ("qwen3_moe", torch.bfloat16, ["o_proj"]),
        ("gpt_oss_mxfp4", torch.bfloat16, ["v_proj"]),
    ],
)
def test_an_adapter_has_the_hash_of_the_merged_model_that_transformers_saves(family, dtype, targets, tmp_path):
    check_hash(family, TINY / family, dtype, targets, tmp_path)


def test_a_merged_tensor_that_is_hashed_in_several_pieces_has_that_hash_too(tmp_path):
    base = load("llama3", torch.bfloat16)
    base.resize_token_embeddings((5 << 20) // (2 * base.config.hidden_size), mean_resizing=False)
    save("llama3", base, tmp_path / "base")
    check_hash("llama3", tmp_path / "base", torch.bfloat16, ["embed_tokens"], tmp_path)


def check_hash(family, folder, dtype, targets, tmp_path):
    # The rank is longer than one segment of the dot product.
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    model = trained(base, LoraConfig(r=300, lora_alpha=70, target_modules=targets))
    model.save_pretrained(tmp_path / "adapter")
    with torch.no_grad():
        for module in model.modules():
            if getattr(module, "scaling", None) == {"default": 70 / 300}:
                if module.lora_embedding_A:
                    delta = kernels.matmul(
                        *(x["default"].float() for x in (module.lora_embedding_B, module.lora_embedding_A))
                    ).T
                else:
                    delta = kernels.matmul(*(x["default"].weight.float() for x in (module.lora_B, module.lora_A)))
                    delta = delta.T if module.fan_in_fan_out else delta
                module.weight.copy_(module.weight.float() + delta * torch.tensor(70 / 300))
    save(family, model.unload(), tmp_path / "merged")
    assert weights_hash(tmp_path / "adapter") == weights_hash(tmp_path / "merged") != weights_hash(folder)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (LoraConfig(use_dora=True), "use_dora"),
        (LoraConfig(lora_bias=True), "lora_bias"),
        (LoraConfig(init_lora_weights="pissa"), "init_lora_weights"),
        (LoraConfig(init_lora_weights="olora"), "init_lora_weights"),
        (LoraConfig(trainable_token_indices=[3]), "trainable_token_indices"),
        (LoraConfig(layer_replication=[(0, 2), (1, 2)]), "layer_replication"),
        (LoraConfig(target_modules=[], target_parameters=["q_proj.weight"]), "target_parameters"),
        (LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[3]), "alora_invocation_tokens"),
        (IA3Config(), 'peft_type = "IA3"'),
    ],
)
def test_an_adapter_that_is_no_plain_lora_is_refused_by_name(config, cause, tmp_path):
    get_peft_model(load("llama"), config).save_pretrained(tmp_path)
    with pytest.raises(OSError, match=re.escape(cause)):
        Model(tmp_path, device="cpu")


def test_the_extension_takes_exactly_the_stored_tensors(tmp_path):
    folder = TINY / "llama"
    engine, tensors = Model(folder, device="cpu")._engine, load_file(folder / "model.safetensors")
    listed = engine.stored_tensors()
    assert listed == _native.stored_tensors(str(folder), None)
    assert sorted(listed) == sorted((name, list(x.shape), "bfloat16") for name, x in tensors.items())
    name = "model.layers.0.mlp.up_proj.weight"
    right = tensors[name]
    for wrong in [right.T.contiguous().T, right.float(), right.int(), right.bool(), right[:0], None]:
        with pytest.raises(ValueError, match=name):
            engine.load_weights(tensors | {name: wrong}, None)
    engine.load_weights(tensors, str(tmp_path))
    assert weights_hash(tmp_path) == weights_hash(folder)


@pytest.mark.parametrize(("old", "new"), [("model.", ""), ("model.embed_tokens.", "lm_head.")])
def test_the_stored_tensors_have_the_names_that_transformers_saves_whatever_the_files_call_them(old, new, tmp_path):
    tensors = load_file(TINY / "llama/model.safetensors")
    shutil.copytree(TINY / "llama", tmp_path, dirs_exist_ok=True)
    save_file({name.replace(old, new): x for name, x in tensors.items()}, tmp_path / "model.safetensors")
    model = Model(tmp_path, device="cpu")
    model._engine.load_weights(tensors, None)
    assert all(Model(TINY / "llama", device="cpu").verify(sample(model)))
