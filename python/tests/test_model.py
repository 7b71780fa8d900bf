import dataclasses
import doctest
import json
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import samebits
from samebits import Model, SamplingParams

SAMPLED = SamplingParams(temperature=0.9, top_p=0.9, seed=7, max_tokens=12, ignore_eos=True)
ENDLESS = SamplingParams(n=100_000, max_tokens=200, ignore_eos=True)


def output_of(command, *args):
    done = subprocess.run([command, *map(str, args), "--device=cpu", "--json"], capture_output=True, check=True)
    return done.stdout.decode()


@pytest.mark.parametrize(
    "flags, params, options",
    [
        ([], SamplingParams(), {}),
        (["--raw", "--max-tokens=9", "--stop=e"], SamplingParams(max_tokens=9, stop="e"), {"raw": True}),
        (
            ["--temperature=1.3", "--seed=5", "--n=3", "--top-k=0", "--presence-penalty=0.3", "--system=Be brief"],
            SamplingParams(temperature=1.3, seed=5, n=3, top_k=-1, presence_penalty=0.3),
            {"system": "Be brief"},
        ),
    ],
)
def test_receipts_equal_the_commands(command, tiny_llama, flags, params, options):
    printed = output_of(command, "generate", "--model", tiny_llama, "--prompt=Héllo", *flags)
    receipts = Model(tiny_llama, device="cpu").generate("Héllo", params, **options)
    assert receipts == [json.loads(line) for line in printed.splitlines()]


def test_a_call_comes_as_a_message_that_can_be_sent_back(tiny_llama, tmp_path):
    shutil.copytree(tiny_llama, tmp_path, dirs_exist_ok=True)
    template = (
        '{{ reasoning_effort }}{{ tools }}<tool_call>"arguments":{{ messages | map(attribute="content") | join }}'
    )
    (tmp_path / "chat_template.jinja").write_text(template)
    model, question = Model(tmp_path, device="cpu"), {"role": "user", "content": "Toss"}
    schema = {"properties": {"side": {"enum": ["heads", "tails"]}}, "required": ["side"]}
    chat = {"tools": [{"name": "toss", "parameters": schema}], "parallel_tool_calls": False, "reasoning_effort": "low"}
    [first] = model.generate([question], SamplingParams(prompt_logprobs=0), tool_choice="required", **chat)
    [call] = first["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"])["side"] in ("heads", "tails")
    assert first["prompt"]["chat"]["arguments"]["reasoning_effort"] == "low"
    assert len(first["prompt_logprobs"]) == len(first["prompt_token_ids"])
    result = {"role": "tool", "tool_call_id": call["id"], "content": "won"}
    second = model.generate([question, first["message"], result], SamplingParams(max_tokens=4), **chat)
    assert all(model.verify([first, *second]))


def test_scores_and_audits_equal_the_commands(command, model, tmp_path):
    assert model.score("Hello") == [json.loads(output_of(command, "score", "--model=random:tiny", "--text=Hello"))]
    printed = json.loads(output_of(command, "audit", "--model=random:tiny", "--runs=20"))
    report = model.audit(runs=20, html=tmp_path / "report.html")
    assert (report["verdict"], report["digest"], report["runs"]) == ("identical", printed["digest"], 20)
    assert report["digest"] in (tmp_path / "report.html").read_text()
    assert model.audit(runs=100, control=True)["verdict"] == "diverged"


def test_every_form_of_a_prompt_gives_one_digest_in_any_batch(model):
    (alone,) = model.generate("Hi", SAMPLED)
    ids, messages = alone["prompt_token_ids"], [{"role": "user", "content": "Hi"}]
    for prompt in [ids, np.array(ids), list(np.array(ids)), messages]:
        assert [receipt["digest"] for receipt in model.generate(prompt, SAMPLED)] == [alone["digest"]]
    batch = model.generate(iter(["Other", ids, messages]), [SamplingParams(n=2, max_tokens=3), SAMPLED, SAMPLED])
    assert [receipt["index"] for receipt in batch] == [0, 0, 1, 2]
    assert batch[2]["digest"] == batch[3]["digest"] == alone["digest"]
    assert model.generate([]) == model.score([]) == model.verify([]) == []


def test_a_drawn_seed_is_reported_and_repeats_the_output(model):
    first, second = (model.generate("Hi", SamplingParams(temperature=1, max_tokens=9))[0] for _ in range(2))
    assert first["sampling"]["seed"] != second["sampling"]["seed"]
    assert model.generate("Hi", SamplingParams(temperature=1, max_tokens=9, seed=int(first["sampling"]["seed"]))) == [
        first
    ]


def test_verify_names_what_was_changed(model, tiny_llama, tmp_path):
    (good,) = model.generate("Hi", SAMPLED)
    changed = {**good, "token_ids": [*good["token_ids"][:3], good["token_ids"][3] ^ 1, *good["token_ids"][4:]]}
    verdicts = model.verify([good, changed, "{"])
    assert [(verdict.kind, bool(verdict)) for verdict in verdicts] == [("verified", 1), ("diverged", 0), ("error", 0)]
    assert (verdicts[1].field, verdicts[1].step) == ("token_ids", 3)
    assert Model(tiny_llama, device="cpu").verify([good])[0].kind == "other_model"

    (tmp_path / "saved").write_bytes(f"\ufeff{json.dumps(good)}\r\n\r\n{json.dumps(good)}".encode())
    with open(tmp_path / "saved", encoding="utf-8") as lines:
        assert [verdict.kind for verdict in model.verify(lines)] == ["verified"] * 2


def test_int8_has_bits_of_its_own_in_any_batch_and_its_receipts_verify():
    model = Model("random:tiny", device="cpu", numerics="int8")
    [alone], together = model.generate(["Hi"], SAMPLED), model.generate(["Hello there", "Hi"], SAMPLED)
    assert (alone["numerics"]["profile"], alone["numerics"]["operand"]) == ("int8", "int8")
    [portable] = Model("random:tiny", device="cpu").generate(["Hi"], SAMPLED)
    assert alone["digest"] == together[1]["digest"] != portable["digest"]
    assert [verdict.kind for verdict in model.verify(together)] == ["verified"] * 2


@pytest.mark.parametrize(
    "call, kind, words",
    [
        (lambda model: Model("./no/such/folder"), OSError, "no/such/folder"),
        (lambda model: Model("random:tiny", device="tpu"), ValueError, "device"),
        (lambda model: Model("random:tiny", numerics="fast"), ValueError, "numerics"),
        (lambda model: Model("random:tiny", device="cuda:99"), RuntimeError, "driver"),
        (lambda model: model.generate(["Hi", ""]), ValueError, "prompt 1: the prompt is empty"),
        (lambda model: model.generate([[1], [10**6]]), ValueError, "prompt 1"),
        (lambda model: model.generate([1, -2]), ValueError, "token ids"),
        (lambda model: model.generate({"prompt": "Hi"}), TypeError, "dict"),
        (lambda model: model.generate("Hi", SamplingParams(top_p=float("nan"))), ValueError, "top_p"),
        (lambda model: model.generate("Hi", SamplingParams(max_tokens=-1)), ValueError, "max_tokens"),
        (lambda model: model.generate("Hi", SamplingParams(seed="one")), TypeError, "seed"),
        (lambda model: model.generate("Hi", SamplingParams(n=0)), ValueError, "n must"),
        (lambda model: model.generate(["a", "b"], [SAMPLED]), ValueError, "batch of 2"),
        (lambda model: model.score(["Hi", ""]), ValueError, "prompt 1"),
        (lambda model: model.verify("receipts.jsonl"), TypeError, "open file"),
        (lambda model: model.audit(runs=0), ValueError, "runs"),
        (lambda model: model.audit(html="/no/such/page.html"), FileNotFoundError, "page.html"),
    ],
)
def test_bad_input_raises_with_its_cause_and_the_model_lives_on(model, call, kind, words):
    with pytest.raises(kind, match=words):
        call(model)
    assert all(model.verify(model.generate("Hi", SAMPLED)))


def test_keep_going_records_a_failure_in_its_place(model):
    records = model.generate(["", "Hi", [10**6]], SAMPLED, keep_going=True)
    assert [sorted(record) == ["error", "index"] for record in records] == [True, False, True]


def test_keep_going_makes_one_error_of_a_bad_parameter_or_type(model):
    bad = [SamplingParams(top_p=2), SamplingParams(seed="one"), SamplingParams(n=0), SamplingParams(stop=object())]
    records = model.generate(["Hi"] * 5 + [[b"Hi"]], [*bad, SAMPLED, SAMPLED], keep_going=True)
    causes = [record.get("error", "none").split()[0] for record in records]
    assert causes == ["top_p", "seed", "n", "stop", "none", "prompt"]


def test_equal_prompts_are_independent_samples_unless_a_seed_is_stated(model):
    for seed, distinct in [(None, 4), (1, 1)]:
        receipts = model.generate(["Hi"] * 4, SamplingParams(temperature=2, max_tokens=8, seed=seed))
        assert len({receipt["digest"] for receipt in receipts}) == distinct


def test_parameters_are_those_of_files_and_take_their_values(model):
    assert {field.name for field in dataclasses.fields(SamplingParams)} == {
        "n",
        "prompt_logprobs",
        "logprobs",
        "processed_logprobs",
        *samebits._native.PARAMETERS,
    }
    given = SamplingParams(
        temperature=np.float32(1), top_k=-1, seed=1.0, max_tokens=np.int64(2), logit_bias={np.int64(5): 2}
    )
    plain = SamplingParams(temperature=1, top_k=0, seed="1", max_tokens=2, logit_bias={5: 2})
    assert model.generate("Hi", given) == model.generate("Hi", plain)


def test_a_recommendation_that_is_not_applied_is_a_warning(tiny_llama, tmp_path):
    shutil.copytree(tiny_llama, tmp_path / "model")
    (tmp_path / "model" / "generation_config.json").write_text('{"num_beams": 4}')
    with pytest.warns(RuntimeWarning, match="num_beams"):
        Model(tmp_path / "model", device="cpu")


def test_a_page_replaces_no_file_of_another_kind(model, tmp_path):
    (tmp_path / "receipts").write_text("{}")
    with pytest.raises(FileExistsError, match="not an HTML page"):
        model.audit(runs=20, html=tmp_path / "receipts")
    assert (tmp_path / "receipts").read_text() == "{}"


@pytest.mark.parametrize("work", [lambda model: model.generate("Hi", ENDLESS), lambda model: model.audit(runs=100_000)])
def test_ctrl_c_from_a_python_thread_stops_the_work(model, work):
    # The timer's thread can run only because the GIL is released.
    before = model.generate("Hi", SAMPLED)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        work(model)
    signal.signal(signal.SIGINT, usual)
    assert model.generate("Hi", SAMPLED) == before


def test_threads_that_share_a_model_get_their_own_results(model):
    prompts = [f"Prompt {number}" for number in range(16)]
    with ThreadPoolExecutor(4) as pool:
        digests = list(pool.map(lambda prompt: model.generate(prompt, SAMPLED)[0]["digest"], prompts))
    assert digests == [receipt["digest"] for receipt in model.generate(prompts, SAMPLED)]


@pytest.mark.parametrize("name", ["_model", "kernels", "testing", "torch"])
def test_the_examples_in_docstrings_run(name):
    failed, attempted = doctest.testmod(getattr(samebits, name))
    assert attempted > 0 and failed == 0
