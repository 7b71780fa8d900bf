"""The lists of log-probabilities beside a receipt."""

import copy
import dataclasses
import json
import shutil
import subprocess

import pytest
import torch
import transformers

from samebits import Model, SamplingParams

PLAIN = SamplingParams(temperature=0.8, top_p=0.9, repetition_penalty=1.2, seed=7, max_tokens=6, ignore_eos=True)
LISTING = dataclasses.replace(PLAIN, logprobs=3, processed_logprobs=True, prompt_logprobs=1)
FLAGS = ["--temperature=0.8", "--top-p=0.9", "--repetition-penalty=1.2", "--seed=7", "--max-tokens=6", "--ignore-eos"]
LISTS = ["prompt_logprobs", "top_logprobs", "processed_logprobs", "processed_top_logprobs"]


def generate(command, lines, *flags):
    arguments = [command, "generate", "--model=random:tiny", "--device=cpu", "--prompts=-", *FLAGS, *flags]
    text = lines if isinstance(lines, str) else "\n".join(map(json.dumps, lines))
    return subprocess.run(arguments, input=text, capture_output=True, text=True, check=False)


def test_the_lists_are_those_of_transformers_logits_processors(tiny_llama, tmp_path):
    shutil.copytree(tiny_llama, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors*"))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama, dtype=torch.float32)
    theirs.save_pretrained(tmp_path)
    ours, prompt, stop = Model(tmp_path, device="cpu"), [5, 6, 7, 5], 9
    for temperature, top_k, top_p, min_p in [(1.0, 259, 1.0, 0.0), (0.6, 40, 0.8, 0.0), (1.5, 259, 0.95, 0.4)]:
        filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
        others = {"logit_bias": {stop: 2}, "suppress_tokens": [3], "stop_token_ids": [stop], "min_tokens": 4}
        [receipt] = ours.generate(prompt, dataclasses.replace(LISTING, logprobs=20, **filters, **others))
        processors = transformers.LogitsProcessorList(
            [
                transformers.SequenceBiasLogitsProcessor([[[stop], 2.0]]),
                transformers.RepetitionPenaltyLogitsProcessor(1.2),
                transformers.MinNewTokensLengthLogitsProcessor(len(prompt), 4, stop),
                transformers.SuppressTokensLogitsProcessor([3]),
                transformers.TemperatureLogitsWarper(temperature),
                transformers.TopKLogitsWarper(top_k),
                transformers.TopPLogitsWarper(top_p),
                transformers.MinPLogitsWarper(min_p),
            ]
        )
        ids = torch.tensor([prompt + receipt["token_ids"]])
        all_logits = theirs(ids).logits.detach()
        for step, token in enumerate(receipt["token_ids"]):
            end = len(prompt) + step
            logits = all_logits[:, end - 1]
            for prefix, scores in [("", logits), ("processed_", processors(ids[:, :end], logits.clone()))]:
                exact, listed = scores[0].double().log_softmax(0), receipt[f"{prefix}top_logprobs"][step]
                likeliest = [other for other in exact.topk(20).indices.tolist() if exact[other].isfinite()]
                ranks = {token: None} | {other: rank for rank, other in enumerate(likeliest, 1)}
                assert [(int(key), item["rank"]) for key, item in listed.items()] == list(ranks.items())
                logprobs = [item["logprob"] for item in listed.values()]
                assert logprobs == pytest.approx(exact[list(ranks)].tolist(), abs=5e-5)
                assert receipt[f"{prefix}logprobs"][step] == logprobs[0]


def test_a_list_is_there_only_if_it_is_asked_for_and_changes_nothing_else(model):
    asked = [{}, {"logprobs": 0}, {"processed_logprobs": True}, {"logprobs": 2, "processed_logprobs": True}]
    plain, *others = (model.generate("Hi", dataclasses.replace(PLAIN, **keys))[0] for keys in asked)
    assert [[key for key in receipt if key not in plain] for receipt in others] == [LISTS[1:2], LISTS[2:3], LISTS[1:]]
    assert all(plain.items() < receipt.items() for receipt in others)
    assert not plain.keys() & set(LISTS)


def test_flags_lines_sheets_and_python_give_the_same_lists(command, model):
    def lists(lines, *flags):
        records = map(json.loads, generate(command, lines, "--json", *flags).stdout.splitlines())
        return [[record.get(key) for key in LISTS[1:]] for record in records]

    [receipt] = model.generate("Hi", LISTING)
    wanted, none, line = [receipt[key] for key in LISTS[1:]], [None] * 3, {"prompt": "Hi", "processed_logprobs": True}
    assert lists([line | {"logprobs": 3}, line | {"logprobs": True, "top_logprobs": 3}]) == [wanted] * 2
    assert lists("Prompt,Logprobs,Processed logprobs\nHi,3,TRUE\nHi,,\n") == [wanted, none]
    lines = [{"prompt": "Hi"}, line | {"processed_logprobs": False}]
    assert lists(lines, "--logprobs=3", "--processed-logprobs") == [wanted, [wanted[0], None, None]]
    assert "--json" in generate(command, lines, "--logprobs=3").stderr

    columns = {"logprob": -1.5, "logprobs": [-1, -0.5]}
    assert json.loads(generate(command, [{"prompt": "Hi"} | columns], "--json").stdout)["extra"] == columns


def test_a_bad_count_is_refused_by_name(model):
    for keys in [{"logprobs": 21}, {"logprobs": -1}, {"logprobs": [3]}, {"processed_logprobs": 3}]:
        with pytest.raises(ValueError, match=f"^{next(iter(keys))} "):
            model.generate("Hi", SamplingParams(**keys))


def test_a_list_verifies_in_any_order_of_keys_and_a_changed_one_does_not(model):
    [receipt] = model.generate("Hi", LISTING)
    assert all(model.verify([receipt, json.dumps(receipt, sort_keys=True)]))
    for key in LISTS:
        shorter, changed = copy.deepcopy(receipt), [copy.deepcopy(receipt) for _ in range(4)]
        shorter[key].pop()
        if key == "processed_logprobs":
            changed = [receipt | {key: receipt[key][:2] + receipt["logprobs"][2:]}]
        else:
            for one, edit in zip(changed, [{"logprob": -0.5}, {"rank": 0}, {"decoded_token": "other"}], strict=False):
                next(iter(one[key][2].values())).update(edit)
            changed[3][key][2].popitem()
        verdicts = [(verdict.kind, verdict.field, verdict.step) for verdict in model.verify([shorter, *changed])]
        assert verdicts == [("diverged", key, len(shorter[key]))] + [("diverged", key, 2)] * len(changed)


def test_keys_beside_a_receipt_of_version_1_are_the_users_own(tiny_llama):
    stored = (tiny_llama.parents[2] / "receipts/v1-portable.jsonl").read_text().splitlines()[1]
    assert all(Model(tiny_llama, device="cpu").verify([json.loads(stored) | dict.fromkeys(LISTS, "mine")]))


def test_a_job_resumes_only_with_the_lists_that_it_began_with(command, tmp_path):
    lines, output, flags = (
        [{"prompt": "a"}, {"prompt": "b"}],
        tmp_path / "out",
        ["--logprobs=2", "--processed-logprobs"],
    )
    whole = generate(command, lines, "--json", *flags).stdout
    output.write_text(whole[:-30])
    for others, name in [(["--logprobs=3", flags[1]], "logprobs"), (flags[:1], "processed_logprobs")]:
        assert f"other settings ({name})" in generate(command, lines, f"--output={output}", *others).stderr
    assert "resuming after 1" in generate(command, lines, f"--output={output}", *flags).stderr
    assert output.read_text() == whole
