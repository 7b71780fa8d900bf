"""The official client drives tools, reasoning, typed output and responses. Its types must accept every reply."""

# Import sorters take `openai` for the folder src/openai.
# isort: skip_file
import json

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter, create_model
from scripted import PLAN, ROME_CALL, TEXT, THOUGHT

QUESTION = {"role": "user", "content": "How warm are Paris and Rome?"}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Tells the weather.", "parameters": PARAMETERS}
CHAT = {"model": "any", "messages": [QUESTION], "tools": [{"type": "function", "function": FUNCTION}]}
RESPONSE = {"model": "any", "input": [QUESTION], "tools": [{"type": "function", **FUNCTION}]}
ANSWER = "".join(TEXT)
EVENT = TypeAdapter(ResponseStreamEvent)


class Weather(BaseModel):
    city: str
    degrees: int


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=server.url, max_retries=0, timeout=120) as client:
        yield client


def chat(client, **request):
    """A chat's one choice, which must be the same whole and streamed."""
    whole = ChatCompletion.model_validate(client.chat.completions.create(**request).to_dict())
    stream = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    *chunks, last = (ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in stream)
    [choice], deltas = whole.choices, [chunk.choices[0].delta.to_dict() for chunk in chunks]
    message = choice.message.to_dict()
    for name in ("content", "reasoning_content"):
        assert "".join(delta.get(name) or "" for delta in deltas) == (message.get(name) or "")
    calls = [call for delta in deltas for call in delta.get("tool_calls", [])]
    assert calls == [call | {"index": index} for index, call in enumerate(message.get("tool_calls", []))]
    assert (chunks[-1].choices[0].finish_reason, last.usage) == (choice.finish_reason, whole.usage)
    return choice


def respond(client, **request):
    """A response, which a stream's events must build too."""
    whole = Response.model_validate(client.responses.create(**request).to_dict())
    events = [EVENT.validate_python(event.to_dict()) for event in client.responses.create(**request, stream=True)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    assert (events[-1].response.output, events[-1].response.usage) == (whole.output, whole.usage)
    assert [event.item for event in events if event.type == "response.output_item.done"] == whole.output
    for index, item in enumerate(whole.output):
        deltas = [event for event in events if event.type.endswith(".delta") and event.output_index == index]
        assert all(event.item_id == item.id for event in deltas)
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(event.delta for event in deltas) == text
    return whole


def post(client, path, **body):
    return client.post(str(client.base_url.join(path)), body=body, cast_to=object)


def cities(calls):
    return [json.loads(call.arguments)["city"] for call in calls]


def test_a_chat_reasons_calls_two_tools_and_answers_from_their_results(client):
    first = chat(client, **CHAT)
    calls = first.message.tool_calls
    assert (first.finish_reason, first.message.content, first.message.reasoning_content) == ("tool_calls", None, PLAN)
    assert cities(call.function for call in calls) == ["Paris", "Rome"]
    assert len({call.id for call in calls}) == 2
    other = chat(client, **CHAT | {"messages": [QUESTION | {"content": "And now?"}]}).message.tool_calls
    assert {call.id for call in calls}.isdisjoint(call.id for call in other)

    results = [{"role": "tool", "tool_call_id": call.id, "content": "21"} for call in calls]
    second = chat(client, **CHAT | {"messages": [QUESTION, first.message, *results]})
    assert (second.finish_reason, second.message.content, second.message.tool_calls) == ("stop", ANSWER, None)


def test_the_stream_helpers_put_calls_together(client):
    strict = openai.pydantic_function_tool(create_model("City", city=str), name="get_weather")
    with client.chat.completions.stream(**CHAT | {"tools": [strict]}) as stream:
        calls = stream.get_final_completion().choices[0].message.tool_calls
    assert [call.function.parsed_arguments.city for call in calls] == ["Paris", "Rome"]
    with client.responses.stream(**RESPONSE) as stream:
        assert cities(stream.get_final_response().output[1:]) == ["Paris", "Rome"]


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        ({"parallel_tool_calls": False}, ["Paris"]),
        ({"tool_choice": "required"}, ["Paris", "Rome"]),
        ({"tool_choice": {"type": "function", "function": {"name": "get_weather"}}}, ["Paris"]),
    ],
)
def test_a_limit_on_calls_holds_after_the_reasoning(client, limit, expected):
    message = chat(client, **CHAT, **limit).message
    assert (cities(call.function for call in message.tool_calls), message.reasoning_content) == (expected, PLAN)


def test_a_required_call_comes_at_once_from_a_model_that_would_have_answered(client):
    result = {"name": "final_result", "parameters": Weather.model_json_schema()}
    request = CHAT | {"tools": [*CHAT["tools"], {"type": "function", "function": result}]}
    call = {"id": "1", "type": "function", "function": {"name": "get_weather", "arguments": "{}"}}
    request["messages"] = [QUESTION, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "21"}]
    assert chat(client, **request).message.content == ANSWER
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "final_result"}}]}
    for choice in ("required", {"type": "allowed_tools", "allowed_tools": allowed}):
        message = chat(client, **request, tool_choice=choice).message
        assert (message.content, [call.function.name for call in message.tool_calls]) == (None, ["final_result"])


def test_no_call_is_made_under_the_choice_none(client):
    message = chat(client, **CHAT, tool_choice="none", max_tokens=20).message
    assert message.tool_calls is None
    assert "<tool_call>" not in message.content


def test_a_call_that_is_cut_off_stays_text(client):
    choice = chat(client, **CHAT, max_tokens=6)
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    assert choice.message.content == '<tool_call>\n{"name": "get_'


def test_a_stop_string_ends_the_answer_after_its_first_call(client):
    message = chat(client, **CHAT, stop="".join(ROME_CALL)).message
    assert (message.content, cities(call.function for call in message.tool_calls)) == (None, ["Paris"])


def test_reasoning_effort_reaches_the_template(client, server):
    for effort, reasoning in [("high", THOUGHT), ("none", None)]:
        message = chat(client, model="any", messages=[QUESTION], reasoning_effort=effort).message
        assert (message.to_dict().get("reasoning_content"), message.content) == (reasoning, ANSWER)
        assert (
            f"Effort: {effort}"
            in post(client, "/detokenize", tokens=server.receipts()[-1]["prompt_token_ids"])["prompt"]
        )


def test_a_typed_output_follows_the_reasoning(client):
    expected = Weather(city="Paris", degrees=21)
    message = (
        client.chat.completions.parse(model="any", messages=[QUESTION], response_format=Weather).choices[0].message
    )
    assert (message.parsed, message.reasoning_content) == (expected, THOUGHT)
    response = client.responses.parse(model="any", input="How warm?", text_format=Weather, reasoning={"effort": "low"})
    assert (response.output_parsed, response.output[0].content[0].text) == (expected, THOUGHT)
    anything = respond(client, model="any", input="How warm?", text={"format": {"type": "json_object"}})
    assert json.loads(anything.output_text) == expected.model_dump()
    assert anything.usage.output_tokens_details.reasoning_tokens == 2


def test_a_response_calls_tools_and_has_the_bits_of_a_chat(client, server):
    first = respond(client, **RESPONSE, instructions="Be brief.")
    reasoning, *calls = first.output
    assert (reasoning.content[0].text, cities(calls)) == (PLAN, ["Paris", "Rome"])
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "21"} for call in calls]
    second = respond(client, **RESPONSE | {"input": [QUESTION, *first.output, *results]}, instructions="Be brief.")
    assert (second.status, second.output_text) == ("completed", ANSWER)
    digest = server.receipts()[-1]["digest"]

    messages = [{"role": "system", "content": "Be brief."}, QUESTION]
    message = chat(client, **CHAT | {"messages": messages}).message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "21"} for call in message.tool_calls]
    chat(client, **CHAT | {"messages": [*messages, message, *results]})
    assert server.receipts()[-1]["digest"] == digest


def test_a_response_that_is_cut_off_says_so(client):
    response = respond(client, model="any", input="How warm?", max_output_tokens=3)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output[-1].status, response.output_text) == ("incomplete", TEXT[0])


IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,"}


@pytest.mark.parametrize(
    ("request_", "parameter", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stored state"),
        ({"conversation": "conv_1"}, "conversation", "stored state"),
        ({"background": True}, "background", "stored state"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]", "stored state"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input", "no images"),
        (
            {"input": [QUESTION, {"type": "function_call_output", "call_id": "1", "output": [IMAGE]}]},
            "input",
            "no images",
        ),
        ({"tools": [{"type": "web_search"}]}, "tools", "only functions"),
        ({"tools": RESPONSE["tools"] * 2}, "tools", "twice"),
        ({"tool_choice": {"type": "function", "name": "other"}}, "tool_choice", "not among the tools"),
        ({"tools": [], "tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tools": [{"type": "function", "name": "f", "parameters": {"not": {}}, "strict": True}]}, "tools", "not"),
        (
            {"text": {"format": {"type": "json_schema", "name": "a", "schema": {"uniqueItems": True}}}},
            "text.format",
            "uniqueItems",
        ),
        ({"text": {"verbosity": "terse"}}, "text.verbosity", "one of"),
        ({"reasoning": {"effort": "great"}}, "reasoning.effort", "one of"),
        ({"max_output_tokens": 0}, "max_output_tokens", "at least 1"),
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
    ],
)
def test_what_cannot_be_done_is_named(client, request_, parameter, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        client.responses.create(**RESPONSE | request_)
    assert caught.value.param == parameter


def test_an_endpoint_that_is_lacking_says_why(client):
    for call in (lambda: client.responses.retrieve("resp_1"), client.conversations.create, client.files.list):
        with pytest.raises(openai.NotFoundError, match="stored state"):
            call()
    with pytest.raises(openai.NotFoundError, match="is not supported; this server has"):
        client.embeddings.create(model="any", input="a")


def test_the_tokenizers_endpoints_agree_with_prompts(client, server):
    tokenized = post(client, "/tokenize", prompt="é<|im_end|>", add_special_tokens=False, return_token_strs=True)
    assert (tokenized["count"], tokenized["max_model_len"]) == (3, 8192)
    assert tokenized["token_strs"] == ["bytes:\\xc3", "bytes:\\xa9", "<|im_end|>"]
    assert post(client, "/detokenize", tokens=tokenized["tokens"]) == {"prompt": "é<|im_end|>"}
    client.chat.completions.create(**CHAT)
    assert post(client, "/tokenize", **CHAT)["tokens"] == server.receipts()[-1]["prompt_token_ids"]
    info = client.get(str(client.base_url.join("/tokenizer_info")), cast_to=object)
    assert (info["eos_token"], info["chat_template"]) == (
        "<|im_end|>",
        (server.model / "chat_template.jinja").read_text(),
    )
    with pytest.raises(openai.BadRequestError, match="tokens"):
        post(client, "/detokenize", tokens=[1 << 20])


def test_min_tokens_keeps_an_answer_going(client):
    request = {"model": "any", "messages": [QUESTION], "max_tokens": 30}
    plain, longer = (client.chat.completions.create(**request, extra_body={"min_tokens": least}) for least in (0, 12))
    assert (plain.usage.completion_tokens, longer.usage.completion_tokens) == (5, 13)


def test_prompt_logprobs_are_the_scores_of_score(client, server):
    receipt = client.chat.completions.create(**CHAT, extra_body={"receipt": True}).choices[0].receipt
    ids = receipt["prompt_token_ids"]
    extra = {"extra_body": {"prompt_logprobs": 2}}
    listed = client.chat.completions.create(**CHAT, n=2, **extra).prompt_logprobs
    [completion] = post(client, "/v1/completions", prompt=ids, prompt_logprobs=2, logprobs=1)["choices"]
    [record] = server.run(
        "generate", "--prompts", "-", stdin=json.dumps({"token_ids": ids, "prompt_logprobs": 2})
    ).stdout.splitlines()
    assert listed == completion["prompt_logprobs"] == json.loads(record)["prompt_logprobs"]
    assert {len(top) for top in completion["logprobs"]["top_logprobs"]} == {1}

    echoed = post(client, "/v1/completions", prompt=ids, echo=True, logprobs=0, max_tokens=0)
    own = [position and position[str(token)]["logprob"] for position, token in zip(listed, ids, strict=True)]
    assert own == echoed["choices"][0]["logprobs"]["token_logprobs"]
    assert all({1, 2} <= {token["rank"] for token in position.values()} for position in listed[1:])


def test_the_file_has_each_answers_receipt_as_generate_makes_it(client, server):
    request = CHAT | {
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "reasoning_effort": "low",
        "max_tokens": 99,
    }
    response = client.chat.completions.create(**request)
    saved = server.receipts()[-1]
    assert (saved.pop("id"), saved.pop("system_fingerprint")) == (response.id, response.system_fingerprint)
    assert saved["message"] | {"refusal": None} == response.choices[0].message.to_dict()
    del request["model"]
    assert json.loads(server.run("generate", "--prompts", "-", stdin=json.dumps(request)).stdout) == saved
    assert server.verdict(server.receipt_file.read_text()) == "identical"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("endpoint", ["chat", "responses"])
def test_verify_holds_saved_calls_and_reasoning_to_their_receipt(client, server, endpoint, stream):
    api, request = (client.chat.completions, CHAT) if endpoint == "chat" else (client.responses, RESPONSE)
    with api.with_streaming_response.create(**request, stream=stream, extra_body={"receipt": True}) as response:
        saved = response.text()
    assert server.verdict(saved) == "identical"
    for shown, forged in [('{\\"city\\": \\"Rome\\"}"', '{\\"city\\": \\"Oslo\\"}"'), (f'"{PLAN}"', '"I guess."')]:
        assert shown in saved
        assert server.verdict(saved.replace(shown, forged)) == "diverged"
