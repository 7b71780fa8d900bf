"""The official `openai` package drives every endpoint. SAMEBITS is the path of the binary.

SAMEBITS_TEST_MODEL names another model than the tiny one.
"""

# Import sorters take `openai` for the folder src/openai.
# isort: skip_file
import json
import os
import subprocess
from pathlib import Path

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from prometheus_client.parser import text_string_to_metric_families

BINARY = os.environ["SAMEBITS"]
MODEL = os.environ.get("SAMEBITS_TEST_MODEL", str(Path(__file__).parents[1] / "fixtures/reference/tiny/llama"))
PROMPT = "Naïve question: why is the sky blue? 空"
CHAT = {"model": "any name", "messages": [{"role": "user", "content": PROMPT}]}
TEXT = {"model": "any name", "prompt": PROMPT}
SAMPLED = {"temperature": 0.9, "seed": 42, "max_tokens": 24}

# The package marks `client.completions` as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def client():
    command = [BINARY, "serve", "--model", MODEL, "--port", "0"]
    environment = os.environ | {"SAMEBITS_API_KEY": "sesame"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("listening on")).split()[-1]
            assert url.startswith("http://127.0.0.1:")
            http = openai.DefaultHttpxClient(trust_env=False)
            with openai.OpenAI(base_url=url, api_key="sesame", max_retries=0, timeout=120, http_client=http) as client:
                yield client
        finally:
            server.kill()


def samebits(*arguments, **flags):
    """The JSON lines that a command prints."""
    spelt = [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in flags.items()]
    output = subprocess.check_output([BINARY, *arguments, *spelt, "--model", MODEL, "--json"], timeout=120)
    return [json.loads(line) for line in output.splitlines()]


def generate(**flags):
    receipts = samebits("generate", prompt=PROMPT, **flags)
    return [{key: value for key, value in receipt.items() if key != "index"} for receipt in receipts]


def checked(kind, response):
    """The client builds its objects without validating them."""
    return kind.model_validate(response.to_dict())


@pytest.mark.parametrize(
    ("standard", "extra"),
    [
        ({"temperature": 0, "max_tokens": 24}, {}),
        (SAMPLED | {"n": 3}, {}),
        (SAMPLED | {"top_p": 0.7, "frequency_penalty": 0.5, "presence_penalty": -0.5, "stop": "e"}, {}),
        (SAMPLED, {"top_k": 20, "min_p": 0.05, "repetition_penalty": 1.3, "ignore_eos": True}),
    ],
)
def test_a_chat_is_the_same_streamed_whole_and_from_generate(client, standard, extra):
    receipts = generate(**standard, **extra)
    request = CHAT | standard | {"logprobs": True, "top_logprobs": 2, "extra_body": extra | {"receipt": True}}
    whole = checked(ChatCompletion, client.chat.completions.create(**request))
    stream = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    *chunks, last = (checked(ChatCompletionChunk, chunk) for chunk in stream)

    assert [choice.receipt for choice in whole.choices] == receipts
    for choice, receipt in zip(whole.choices, receipts, strict=True):
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.delta.content for piece in pieces) == choice.message.content == receipt["text"]
        assert [token for piece in pieces for token in piece.logprobs.content] == choice.logprobs.content
        assert [token.logprob for token in choice.logprobs.content] == receipt["logprobs"]
        assert {len(token.top_logprobs) for token in choice.logprobs.content} == {2}
        assert [piece.delta.role for piece in pieces if piece.delta.role] == ["assistant"]
        assert [piece.finish_reason for piece in pieces if piece.finish_reason] == [receipt["finish_reason"]]
        assert (choice.finish_reason, pieces[-1].receipt) == (receipt["finish_reason"], receipt)
    assert (last.choices, last.usage) == ([], whole.usage)
    assert whole.usage.prompt_tokens == len(receipts[0]["prompt_token_ids"])
    assert whole.usage.completion_tokens == sum(len(receipt["token_ids"]) for receipt in receipts)
    stamps = {(chunk.system_fingerprint, chunk.seed, chunk.model) for chunk in [whole, *chunks, last]}
    assert stamps == {(whole.system_fingerprint, standard.get("seed", 0), MODEL)}


@pytest.mark.parametrize("echo", [False, True])
def test_a_completion_is_the_same_streamed_whole_and_from_generate(client, echo):
    [receipt] = generate(raw=True, **SAMPLED)
    request = TEXT | SAMPLED | {"logprobs": 3, "echo": echo, "extra_body": {"receipt": True}}
    [choice] = client.completions.create(**request).choices
    pieces = [chunk.choices[0] for chunk in client.completions.create(**request, stream=True)]

    assert choice.receipt == receipt
    assert "".join(piece.text for piece in pieces) == choice.text == PROMPT * echo + receipt["text"]
    for name, column in choice.logprobs.to_dict().items():
        assert [value for piece in pieces for value in getattr(piece.logprobs, name)] == column
    outputs = len(receipt["logprobs"])
    assert choice.logprobs.token_logprobs[-outputs:] == receipt["logprobs"]
    assert choice.logprobs.text_offset[-outputs] == len(PROMPT)


def test_the_stream_helper_assembles_an_answer_that_can_be_sent_back(client):
    with client.chat.completions.stream(**CHAT, **SAMPLED) as stream:
        message = stream.until_done().current_completion_snapshot.choices[0].message

    def follow(answer):
        messages = [*CHAT["messages"], answer, {"role": "user", "content": "Why?"}]
        return client.chat.completions.create(model="", messages=messages, logprobs=True, **SAMPLED).choices

    assert message.content == generate(**SAMPLED)[0]["text"]
    assert follow(message.model_dump()) == follow({"role": "assistant", "content": message.content})


def test_echo_scores_prompts_as_an_evaluation_harness_reads_them(client):
    [greedy] = generate(raw=True, temperature=0, max_tokens=8, ignore_eos=True)
    context, likeliest = greedy["prompt_token_ids"], greedy["token_ids"]
    prompts = [context + likeliest, context + [token ^ 1 for token in likeliest]]
    scored = client.completions.create(model="", prompt=prompts, temperature=0, max_tokens=1, logprobs=1, echo=True)

    def read(choice):
        continuation = slice(len(context), -1)
        logprobs, tops = choice.logprobs.token_logprobs[continuation], choice.logprobs.top_logprobs[continuation]
        return logprobs, logprobs == [max(top.values()) for top in tops]

    assert read(scored.choices[0]) == (greedy["logprobs"], True)
    assert not read(scored.choices[1])[1]


def test_echo_with_no_output_equals_score(client):
    [choice] = client.completions.create(**TEXT, max_tokens=0, logprobs=0, echo=True).choices
    assert (choice.text, choice.finish_reason) == (PROMPT, "length")
    assert choice.logprobs.token_logprobs == [None, *samebits("score", text=PROMPT)[0]["logprobs"]]
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert token.startswith(("bytes:", "<|")) or PROMPT.startswith(token, offset)


def test_choices_run_through_the_samples_of_each_prompt(client):
    def texts(prompt):
        response = checked(Completion, client.completions.create(model="", prompt=prompt, n=2, **SAMPLED))
        assert [choice.index for choice in response.choices] == list(range(len(response.choices)))
        return [choice.text for choice in response.choices]

    ids = generate(raw=True, max_tokens=1)[0]["prompt_token_ids"]
    assert texts(["One", PROMPT]) == texts("One") + texts(ids)
    assert len(set(texts("One"))) == 2


def test_other_spellings_of_a_chat_give_the_same_answer(client):
    def answer(role, content, **limit):
        messages = [{"role": role, "content": "Be brief."}, {"role": "user", "content": content}]
        return client.chat.completions.create(
            model="", messages=messages, temperature=0, logprobs=True, **limit
        ).choices

    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    assert answer("developer", parts, max_completion_tokens=5) == answer("system", "One\nTwo", max_tokens=5)


def test_template_arguments_reach_the_template(client):
    extra = {"receipt": True, "chat_template_kwargs": {"add_generation_prompt": False}}
    receipt = client.chat.completions.create(**CHAT, **SAMPLED, extra_body=extra).choices[0].receipt
    assert [receipt] == generate(**SAMPLED, template_arg="add_generation_prompt=false")
    assert receipt["prompt_token_ids"] != generate(**SAMPLED)[0]["prompt_token_ids"]


def test_a_bias_forces_a_token_for_the_default_16_steps(client):
    response = client.completions.create(**TEXT, logit_bias={"100": 100}, extra_body={"receipt": True})
    assert response.choices[0].receipt["token_ids"] == [100] * 16


def test_a_drawn_seed_is_reported_and_repeats_the_answer(client):
    first, second = (client.completions.create(**TEXT, temperature=1) for _ in range(2))
    assert first.seed != second.seed
    assert client.completions.create(**TEXT, temperature=1, seed=first.seed).choices == first.choices


def test_errors_become_the_clients_exceptions(client):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(**CHAT, web_search_options={}, stream=True)
    assert (caught.value.param, caught.value.code) == ("web_search_options", "unsupported_parameter")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("another")


def test_models_health_and_metrics(client):
    [model] = client.models.list()
    assert model.id == MODEL
    assert client.models.retrieve(MODEL) == model
    assert client.get(str(client.base_url.join("/health")), cast_to=object) == {"status": "ok"}

    def metrics():
        families = text_string_to_metric_families(client.get(str(client.base_url.join("/metrics")), cast_to=str))
        return {sample.name: sample.value for family in families for sample in family.samples}

    before, usage, after = metrics(), client.completions.create(**TEXT).usage, metrics()
    assert after["samebits_output_tokens_total"] - before["samebits_output_tokens_total"] == usage.completion_tokens
    first_tokens = "samebits_time_to_first_token_seconds_count"
    assert after[first_tokens] - before[first_tokens] == 1


def test_processed_logprobs_are_those_of_generate_and_verify_checks_them(client):
    [record] = generate(**SAMPLED, top_p=0.8, logprobs=2, processed_logprobs=True)
    request = CHAT | SAMPLED | {"top_p": 0.8, "extra_body": {"processed_logprobs": True, "receipt": True}}
    whole = client.chat.completions.create(**request, logprobs=True, top_logprobs=2).to_dict()
    for key in ["processed_logprobs", "processed_top_logprobs"]:
        assert whole["choices"][0][key] == record[key]
    assert [token["logprob"] for token in whole["choices"][0]["logprobs"]["content"]] == record["logprobs"]
    chunks = [chunk.to_dict() for chunk in client.chat.completions.create(**request, stream=True)]
    streamed = [logprob for chunk in chunks for logprob in chunk["choices"][0]["processed_logprobs"]]
    assert streamed == record["processed_logprobs"]

    saved = [json.dumps(response) for response in [whole, *chunks]]
    whole["choices"][0]["processed_logprobs"][3] -= 1
    lines = "\n".join([*saved, json.dumps(whole)])
    done = subprocess.run(
        [BINARY, "verify", "-", "--model", MODEL, "--json"], input=lines, text=True, capture_output=True, check=False
    )
    report = json.loads(done.stdout)
    assert report["verified"] == 2
    assert [(problem["field"], problem["step"]) for problem in report["problems"]] == [("processed_logprobs", 3)]
