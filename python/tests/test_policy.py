"""The trainer's log-probabilities are the sampler's, and their gradients are transformers'."""

import copy
import importlib.util
import shutil
import statistics

import peft
import pytest
import torch
from training import (
    FAMILIES,
    TINY,
    assert_no_gap,
    bits,
    distance,
    gradients,
    load,
    sample,
    sequences,
    stock_logprobs,
    update,
)
from transformers import AutoConfig, AutoModelForCausalLM

from samebits import Model, SamplingParams
from samebits.torch import Policy, batch_invariant


def engine_of(family, **options):
    return Model(TINY / family, device="cpu", threads=1, **options)


def with_lora(model, targets="all-linear", **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=3, target_modules=targets, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_has_no_gap_before_or_after_an_update_in_any_float_profile(family):
    model, engines = load(family), {"portable": engine_of(family)}
    before = sample(engines["portable"])
    if before[0]["numerics"]["operand"] == "bf16":
        engines |= {profile: engine_of(family, numerics=profile) for profile in ("hopper", "ampere")}
    policies = {profile: Policy(model, profile) for profile in engines}
    update(model, sum(assert_no_gap(policies[profile], sample(engines[profile])) for profile in engines))
    for profile, engine in engines.items():
        engine.load_weights(model.state_dict())
        assert_no_gap(policies[profile], sample(engine))
    assert sample(engines["portable"])[0]["logprobs"] != before[0]["logprobs"]


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_are_as_close_to_transformers_f32_as_its_bf16_ones(family):
    model, narrow, ratios = load(family), load(family, torch.bfloat16), []
    policy = Policy(model)
    for ids in sequences(6, 7, 8):
        exact, theirs = (gradients(one, stock_logprobs(one, [ids])) for one in (model, narrow))
        ratios.append(distance(gradients(model, policy.logprobs([ids])[0]), exact) / distance(theirs, exact))
    # On either side, one token that rounding sends to another expert outweighs all other error in its sequence.
    assert statistics.median(ratios) <= 1

    # In float32 nothing hides a wrong term, even in the smallest tensor.
    model.config.name_or_path, batch = "", sequences(140, 2, 9)
    batch += [batch[0][:7] + batch[2], batch[2]]
    exact = gradients(model, stock_logprobs(model, batch))
    wide = gradients(model, torch.cat(Policy(model).logprobs(batch)))
    scale = max(x.norm() for x in exact.values())
    for name, expected in exact.items():
        assert (wide[name] - expected).norm() <= 1e-3 * expected.norm() + 1e-6 * scale, name


@pytest.mark.parametrize("family", ["gemma4_moe", "gpt2", "gpt_oss", "qwen3_next"])
def test_gradients_have_the_same_bits_for_any_threads_with_checkpoints_and_in_the_block(family, threads):
    model, batch = load(family), [[1] * 20 + ids for ids in sequences(*range(56, 64))]

    def run(count, **options):
        threads(count)
        return gradients(model, torch.cat(Policy(model, **options).logprobs(batch)))

    expected = run(1)
    for other in [run(3, gradient_checkpointing=True), batch_invariant()(run)(2)]:
        assert [name for name in expected if not torch.equal(other[name], expected[name])] == []


def test_checkpoints_keep_little_and_nothing_keeps_logits():
    model = load("llama")
    parameters = {x.data_ptr() for x in model.parameters()}

    def saved(**options):
        shapes = {}

        def pack(x):
            if x.data_ptr() not in parameters:
                shapes[x.data_ptr()] = x.shape
            return x.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            kept = Policy(model, **options).logprobs(sequences(101))
        assert kept[0].requires_grad
        return list(shapes.values())

    plain = saved()
    assert (100, 300) in plain and not any(259 in shape for shape in plain)
    assert (100, 300) not in saved(gradient_checkpointing=True)
    model.activation_checkpointing_enable()
    assert (100, 300) not in saved()


@pytest.mark.parametrize("family", ["gpt2", "gemma4", "ministral3", "qwen3_next"])
def test_samples_of_one_prompt_share_its_rows_and_have_no_gap(family):
    policy, receipts = Policy(load(family)), sample(engine_of(family), [40, 5], n=3)
    assert_no_gap(policy, receipts)
    assert [bits(one.logprobs) for one in policy.replay(receipts)] == [bits(one["logprobs"]) for one in receipts]
    assert len(policy._forward.batch.sharing.firsts) <= 40 + 5 + 6 * 5


def test_a_backward_pass_may_follow_another_batchs_forward():
    model = load("gemma4")
    policy = Policy(model, gradient_checkpointing=True)
    expected = gradients(model, policy.logprobs(sequences(20))[0])
    (first,) = policy.logprobs(sequences(20))
    policy.logprobs(sequences(5, 90))
    assert distance(gradients(model, first), expected) == 0


SETTINGS = [
    {"temperature": 0.7},
    {"temperature": 0.0},
    {"temperature": 1.3, "top_k": 2},
    {"top_k": 40, "top_p": 0.8, "min_p": 0.1},
    {"repetition_penalty": 1.4, "frequency_penalty": 0.5, "presence_penalty": 0.3, "logit_bias": {7: 4.0, 9: -2.0}},
    {"ignore_eos": False, "min_tokens": 3, "logit_bias": {258: 9.0}, "suppress_tokens": [5]},
    {"ignore_eos": False, "structured_outputs": {"regex": "[a-m]{2}[0-9]+"}, "top_p": 0.9},
]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_replay_has_the_receipts_top_and_sampled_log_probabilities(family):
    engine = engine_of(family)
    receipts = [one for of in SETTINGS for one in sample(engine, [8], logprobs=3, processed_logprobs=True, **of)]
    for receipt, replay in zip(receipts, Policy(load(family)).replay(receipts, top=3), strict=True):
        for prefix in ("", "processed_"):
            assert bits(getattr(replay, f"{prefix}logprobs")) == bits(receipt[f"{prefix}logprobs"])
            ids, logprobs = getattr(replay, f"{prefix}top_token_ids"), getattr(replay, f"{prefix}top_logprobs")
            for row, listed in enumerate(receipt[f"{prefix}top_logprobs"]):
                ranked = sorted((of["rank"] or 4, int(token), bits(of["logprob"])) for token, of in listed.items())
                expected = [(token, logprob) for rank, token, logprob in ranked if rank <= 3]
                expected += [(-1, bits(-torch.inf))] * (3 - len(expected))
                assert list(zip(ids[row].tolist(), bits(logprobs[row]), strict=True)) == expected


def test_the_gradients_of_sampled_and_top_log_probabilities_are_those_of_transformers_processors(tmp_path):
    import transformers as t

    load("gemma2").save_pretrained(tmp_path)
    shutil.copy(TINY / "gemma2/tokenizer.json", tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    params = {"temperature": 0.7, "top_k": 9, "repetition_penalty": 1.6, "logit_bias": {7: 3.0}, "suppress_tokens": [5]}
    (receipt,) = sample(Model(tmp_path, device="cpu", threads=1), [150], top_p=1.0, **params)
    (replay,) = Policy(model).replay([receipt], top=2)
    tables = replay.processed_logprobs[:, None], replay.processed_top_logprobs, replay.top_logprobs
    ours = gradients(model, torch.cat(tables, 1))

    ids, rows = torch.tensor([receipt["prompt_token_ids"] + receipt["token_ids"]]), []
    penalty = t.RepetitionPenaltyLogitsProcessor(1.6)
    processors = t.LogitsProcessorList([penalty, t.TemperatureLogitsWarper(0.7), t.TopKLogitsWarper(9)])
    bias = torch.zeros(model.config.vocab_size).index_put((torch.tensor([7, 5]),), torch.tensor([3.0, -torch.inf]))
    for step, logits in enumerate(model(ids[:, :-1]).logits[0, 149:]):
        # The penalty would count the gradient of a repeated token twice.
        sampled = processors(ids[:, : 150 + step].unique()[None], (logits + bias)[None])[0].log_softmax(0)
        listed = sampled[ids[0, 150 + step]][None], sampled.topk(2).values, logits.log_softmax(0).topk(2).values
        rows.append(torch.cat(listed))
    torch.testing.assert_close(torch.cat(tables, 1), torch.stack(rows), rtol=0, atol=1e-4)
    assert distance(ours, gradients(model, torch.stack(rows))) < 1e-4


def test_the_head_has_the_same_gradients_when_it_takes_its_rows_a_few_at_a_time(monkeypatch):
    model = load("gemma2")
    policy, receipts = Policy(model), sample(engine_of("gemma2"), [3, 5], n=4, max_tokens=51, top_k=9)

    def found():
        return gradients(model, torch.cat([one.logprobs + one.processed_logprobs for one in policy.replay(receipts)]))

    at_once = found()
    monkeypatch.setattr("samebits.torch.policy._head.CPU_LOGITS", 1)
    assert 0 < distance(found(), at_once) < 1e-5


@pytest.mark.parametrize(
    "family, options",
    [
        ("llama", {}),
        ("gpt2", {"targets": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
        (
            "mixtral",
            {"targets": ["q_proj", "embed_tokens", "lm_head"], "modules_to_save": ["norm"], "use_rslora": True},
        ),
    ],
)
def test_lora_has_no_gap_has_pefts_gradients_and_verifies_as_a_saved_adapter(family, options, tmp_path):
    model, engine = with_lora(load(family), **options).eval(), engine_of(family)
    policy, base = Policy(model), sample(engine)
    with model.disable_adapter():
        assert_no_gap(policy, base)

    wide, batch = copy.deepcopy(model), sequences(30, 9)
    wide.config.name_or_path = ""
    expected = gradients(wide, stock_logprobs(wide, batch))
    assert distance(gradients(wide, torch.cat(Policy(wide).logprobs(batch))), expected) < 1e-4

    for _ in range(2):
        engine.load_weights(model)
        update(model, assert_no_gap(policy, sample(engine)))
    engine.load_weights(model)
    model.save_pretrained(tmp_path)
    assert all(Model(tmp_path, device="cpu", threads=1).verify(sample(engine)))


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "gpt_oss_mxfp4"])
def test_new_weights_have_the_hash_of_what_transformers_saves(family, tmp_path):
    model, engine = load(family, "auto"), engine_of(family)
    update(model, Policy(model).logprobs(sequences(9))[0])
    engine.load_weights(model)
    for name, x in model.named_parameters():
        # These checkpoints keep a few vectors in float32, which transformers narrows as it loads them.
        if family.startswith("qwen3_5") and name.endswith(("A_log", "linear_attn.norm.weight")):
            x.data = x.data.float()
    model.save_pretrained(tmp_path)
    shutil.copy(TINY / family / "tokenizer.json", tmp_path)
    (ours,), (saved,) = (sample(one, [9]) for one in (engine, Model(tmp_path, device="cpu", threads=1)))
    assert (ours["model"]["weights"], ours["digest"]) == (saved["model"]["weights"], saved["digest"])


def test_wrong_weights_are_refused_and_change_nothing():
    model, engine = load("llama"), engine_of("llama")
    before, good = sample(engine), {name: x + 1 for name, x in model.state_dict().items()}
    last = "model.norm.weight"
    for weights, error, message in [
        ({name: x for name, x in good.items() if name != last}, ValueError, f"'{last}' is missing"),
        (good | {"model.extra.weight": good[last]}, ValueError, "'model.extra.weight' is unexpected"),
        (good | {last: good[last][1:]}, ValueError, r"shape \[95\], not \[96\]"),
        (good | {last: good[last].long()}, ValueError, "whole tensor of floats"),
        (good | {last: good[last].to("meta")}, ValueError, "on meta"),
        (good | {last: [1.0] * 96}, TypeError, "must be a tensor"),
        (good | {"lm_head.weight": good["lm_head.weight"] * 2}, ValueError, "ties its embedding"),
        (with_lora(load("llama")).state_dict(), ValueError, "pass the PEFT model"),
        (with_lora(load("llama"), use_dora=True), ValueError, "plain LoRA"),
        (list(good.items()), TypeError, "a model or its state_dict"),
    ]:
        with pytest.raises(error, match=message):
            engine.load_weights(weights)
    assert sample(engine) == before
    engine.load_weights({f"module._orig_mod.{name}": x for name, x in good.items()})
    assert sample(engine) != before


@pytest.mark.parametrize(
    "family, change, message",
    [
        ("mixtral", {"num_experts_per_tok": 1}, "the top_k of experts, which is 1"),
        ("llama", {"rms_norm_eps": 0.01}, "the epsilon of attention_norm"),
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}, "its RoPE"),
        ("llama", {"num_hidden_layers": 1}, "its layers"),
        ("llama", {"vocab_size": 300, "ignore_mismatched_sizes": True}, "the width of logits"),
    ],
)
def test_a_config_that_is_not_the_samplers_is_refused(family, change, message):
    with pytest.raises(ValueError, match=message):
        Policy(load(family, **change))


@pytest.mark.parametrize("setting", ["modules_to_save", "targets"])
def test_a_tied_sampler_takes_an_adapter_only_if_that_keeps_the_tie(setting):
    with pytest.raises(ValueError, match="ensure_weight_tying"):
        Policy(with_lora(load("llama"), **{setting: ["lm_head"]}))
    options = {"targets": ["q_proj"], setting: ["embed_tokens", "lm_head"]}
    policy, engine = Policy(with_lora(load("llama"), ensure_weight_tying=True, **options)), engine_of("llama")
    for _ in range(2):
        engine.load_weights(policy)
        update(policy, assert_no_gap(policy, sample(engine)))


def test_a_copy_is_a_policy_of_its_own_and_the_default_type_changes_no_gradient():
    policy = Policy(load("qwen3_next"))
    (receipt,) = sample(engine_of("qwen3_next"), [9], repetition_penalty=1.3, temperature=0.7)
    expected, other = gradients(policy, policy.replay(receipt)[0].processed_logprobs), copy.deepcopy(policy)
    update(policy, policy([[1, 2, 3]])[0])
    incoming = torch.randn(6, generator=torch.Generator().manual_seed(0))
    torch.set_default_dtype(torch.bfloat16)
    try:
        other.zero_grad()
        other([receipt])[0].processed_logprobs.backward(incoming)
    finally:
        torch.set_default_dtype(torch.float32)
    assert distance({name: x.grad for name, x in other.named_parameters()}, expected) == 0


def test_bad_input_is_refused_by_name():
    model = load("llama")
    policy, (receipt,) = Policy(model), sample(engine_of("llama", numerics="hopper"), [3])
    for call, error, message in [
        (lambda: policy.logprobs([[1], []]), ValueError, "sequence 1 has 0 tokens"),
        (lambda: policy.logprobs([[0] * 2049]), ValueError, "from 1 to 2048"),
        (lambda: policy.logprobs([[1, 259]]), ValueError, "the token 259"),
        (lambda: policy.logprobs([1, 2]), TypeError, "list of token ids"),
        (lambda: policy.logprobs(["Hi"]), TypeError, "list of token ids"),
        (lambda: policy.score([[1, 2]], top=-1), ValueError, "top must"),
        (lambda: policy.replay([receipt]), ValueError, "sampled in hopper"),
        (lambda: policy.replay([{"index": 0, "error": "no"}]), ValueError, "not a receipt"),
        (lambda: Policy(model, "int8"), ValueError, "int8"),
        (lambda: Policy(model.state_dict()), TypeError, "transformers or PEFT model"),
        (lambda: policy.logprobs([[1, 2]])[0].sum().backward(create_graph=True), NotImplementedError, "second"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert policy.logprobs([]) == []
    assert [len(own) for own in policy.logprobs([[5], [5, 6], [7]])] == [0, 1, 0]
    assert [len(own) for own in policy.logprobs(torch.tensor([[5], [6]]))] == [0, 0]
    model.model.layers[0].extra = torch.nn.Linear(1, 1)
    with pytest.raises(ValueError, match=r"extra\.weight' is unexpected"):
        policy.logprobs([[1, 2]])


def test_the_grpo_example_learns_with_no_gap_and_ends_with_one_hash_for_any_threads(tmp_path, capsys, threads):
    # Large enough that PyTorch shares each matrix among five threads.
    sizes = {"hidden_size": 200, "intermediate_size": 900, "num_hidden_layers": 1}
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(
        AutoConfig.from_pretrained(TINY / "llama", **sizes | {"num_attention_heads": 4}), dtype=torch.bfloat16
    ).save_pretrained(tmp_path)
    shutil.copy(TINY / "llama/tokenizer.json", tmp_path)
    spec = importlib.util.spec_from_file_location("grpo", TINY.parents[3] / "examples/grpo.py")
    spec.loader.exec_module(grpo := importlib.util.module_from_spec(spec))

    def run(count):
        flags = {
            "model": tmp_path,
            "threads": count,
            "steps": 12,
            "learning-rate": 0.003,
            "save": tmp_path / str(count),
        }
        grpo.main([f"--{name}={value}" for name, value in flags.items()])
        return capsys.readouterr().out.splitlines()

    *steps, _, weights = lines = run(1)
    assert run(2) == run(5) == lines
    assert len(steps) == 12 and all(line.endswith(", gap 0.0") for line in steps)
    rewards = [float(line.split()[3].rstrip(",")) for line in steps]
    assert rewards[-1] > rewards[0] + 0.2
    (receipt,) = Model(tmp_path / "5", device="cpu").generate("Hi", SamplingParams(max_tokens=1))
    assert weights == f"weights {receipt['model']['weights']}"
