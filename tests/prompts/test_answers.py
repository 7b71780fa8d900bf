"""Calls in the form of each real template: what it writes is read back, and a required call fits its schema."""

import json
import operator
import os
import re
import shutil
import subprocess
from itertools import accumulate, takewhile
from pathlib import Path

import jsonschema
import pytest

BINARY = os.environ.get("SAMEBITS", Path(__file__).parents[2] / "target/debug/samebits")
TINY = Path(__file__).parents[1] / "fixtures/reference/tiny/llama"
# Each with whether its markers are special tokens. A GGUF may have them as ordinary ones.
TEMPLATES = [
    ("Qwen-Qwen3-0.6B", False),
    ("Qwen3-Coder", False),
    ("Qwen3.5-4B", False),
    ("meta-llama-Llama-3.2-3B-Instruct", True),
    ("mistralai-Mistral-Nemo-Instruct-2407", True),
    ("Mistral-Small-3.2-24B-Instruct-2506", False),
    ("mistralai-Ministral-3-14B-Reasoning-2512", True),
    ("google-gemma-4-31B-it", True),
    ("google-gemma-4-31B-it", False),
    ("openai-gpt-oss-120b", True),
    ("ibm-granite-granite-3.3-2B-Instruct", True),
    ("ibm-granite-granite-4.0", True),
    ("like Phi-4-mini", True),
    ("like SmolLM3", False),
    ("like OLMo 3", False),
]
# llama.cpp has no template that takes tools as these do.
TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}MORE<|im_end|>{% endfor %}<|im_start|>assistant\n"
)
LIKE_OTHERS = {
    "like Phi-4-mini": TURNS.replace("MORE", "{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}"),
    "like SmolLM3": '{{ xml_tools }}<tool_call>{"name": 0, "arguments": 0}</tool_call>' + TURNS.replace("MORE", ""),
    "like OLMo 3": "<functions>{{ tools }}</functions>"
    + TURNS.replace(
        "MORE",
        "{% if m.tool_calls %}<function_calls>{% for c in m.tool_calls %}{{ c.function.name }}("
        "{% for k, v in c.function.arguments.items() %}{{ ', ' if not loop.first }}{{ k }}={{ v | tojson }}{% endfor %})"
        "{{ '\n' if not loop.last }}{% endfor %}</function_calls>{% endif %}",
    ),
}
MARKERS = re.findall(
    r"\S+",
    """<tool_call> </tool_call> <think> </think> [TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK] <|tool_call|> <|/tool_call|>
<|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|>
<function_calls> </function_calls> </parameter>""",
)
# They take the places of bytes that UTF-8 or these texts never have.
SPARE_BYTES = [*range(14, 32), *range(1, 9)]
END = 258
OPENERS = {
    **{token: token for token in ("<tool_call>", "[TOOL_CALLS]", "<|tool_call|>", "<|tool_call>", "<function_calls>")},
    "<|tool|>": "<|tool_call|>",
}
END_OF_TURN = re.compile(r"<\|(im_end|eot_id|end_of_text|call)\|>|<\|tool_response>")

STOP = {"type": "object", "properties": {"at": {"type": "string"}, "hours": {"type": "number"}}, "required": ["at"]}
PLAN = {
    "type": "object",
    "properties": {
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "city": {"type": "string"},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "days": {"type": "integer", "minimum": 1, "maximum": 30},
        "mode": {"enum": ["rail", "rail pass", "1"]},
        "flag": {"type": "boolean"},
        "either": {"type": ["string", "integer"], "minimum": 10, "maxLength": 3},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}},
        "pair": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "minItems": 1, "maxItems": 2},
        "extra": {"type": "object"},
    },
    "required": ["city", "code", "days", "mode"],
    "$defs": {"stop": STOP},
}
SCHEMAS = {"plan": PLAN, "plan_nothing": {"type": "object", "properties": {}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Plans.", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
ARGUMENTS = {
    "note": None,
    "city": 'São "Paulo",\n{2} <b>',
    "code": "12",
    "days": 3,
    "mode": "1",
    "flag": True,
    "stops": [{"at": "007", "hours": -1.5}],
    "extra": {"a": [], "b": {}},
}
QUESTION = {"role": "user", "content": "Plan it."}


@pytest.fixture(params=TEMPLATES, ids=str)
def model(request, llama_cpp, tmp_path):
    """Random weights, with the template and with a token for each marker."""
    name, are_special = request.param
    template = LIKE_OTHERS.get(name) or (llama_cpp / f"templates/{name}.jinja").read_text()
    shutil.copytree(TINY, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text(template)
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    vocabulary, added = tokenizer["model"]["vocab"], tokenizer["added_tokens"]
    for marker, byte in zip(MARKERS, SPARE_BYTES, strict=False):
        vocabulary[marker] = vocabulary.pop(chr(0x100 + byte))
        added.append(added[0] | {"id": vocabulary[marker], "content": marker, "special": are_special})
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    edit(tmp_path / "tokenizer_config.json", bos_token="<|endoftext|>")
    edit(tmp_path / "config.json", max_position_embeddings=16_384)
    return Model(tmp_path, template, vocabulary | {token["content"]: token["id"] for token in added})


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


class Model:
    def __init__(self, folder, template, ids):
        self.folder, self.template, self.ids = folder, template, ids
        self.spellings = {id: token for token, id in ids.items()}

    def spell(self, ids):
        """Near enough for what is ASCII."""
        return "".join(self.spellings[id] for id in ids).replace("Ġ", " ").replace("Ċ", "\n")

    def length_before(self, ids, pattern):
        """How many tokens come before the first match."""
        end = pattern.search(self.spell(ids)).start()
        return list(accumulate(len(self.spellings[id]) for id in ids)).index(end) + 1

    def generate(self, *requests):
        command = [BINARY, "generate", "--model", self.folder, "--threads=1", "--prompts=-", "--json"]
        lines = "\n".join(json.dumps({"tools": TOOLS, "messages": [QUESTION]} | request) for request in requests)
        done = subprocess.run(command, input=lines, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.split("\n")[:-1]]


def calls_of(record):
    return [
        (call["function"]["name"], json.loads(call["function"]["arguments"]))
        for call in record["message"].get("tool_calls", [])
    ]


def test_the_calls_that_a_template_writes_are_read_back(model):
    calls = [("plan", ARGUMENTS), ("plan_nothing", {})]
    if "<|start_header_id|>" in model.template or "<|call|>" in model.template:
        calls.pop()
    message = {"role": "assistant", "reasoning_content": "Let me see.", "tool_calls": []}
    for number, (name, arguments) in enumerate(calls):
        function = {"name": name, "arguments": json.dumps(arguments)}
        message["tool_calls"].append({"id": f"call_{number}", "type": "function", "function": function})
    thinks = {"chat_template_kwargs": {"enable_thinking": True}}
    called = {"messages": [QUESTION, message], "add_generation_prompt": False}
    before, after = (
        record["prompt_token_ids"]
        for record in model.generate(*(thinks | more | {"max_tokens": 1} for more in ({}, called)))
    )
    turn = after[len(list(takewhile(bool, map(operator.eq, before, after)))) :]
    turn = turn[: model.length_before(turn, END_OF_TURN)]

    # A grammar with this heading is the whole answer, so it makes the model say just that.
    script = "// A whole answer, in the form of the chat template\nstart: " + " ".join(f"<[{id}]>" for id in turn)
    [record] = model.generate(thinks | {"grammar": script, "max_tokens": len(turn) + 1})
    assert calls_of(record) == calls, model.spell(turn)
    reasoning = "Let me see." if "Let me see." in model.spell(turn) else None
    assert (record["message"]["content"], record["message"].get("reasoning_content")) == (None, reasoning)


def nudged(model):
    """Sampling under which random weights end their strings, lists and reasoning."""
    closers = ['"', "]", "}", ")", ",", "</parameter>", '<|"|>', "</think>", "[/THINK]", "<channel|>", "<|end|>"]
    bias = {model.ids[token]: 5 for token in closers} | {model.ids["Ġ"]: -5, model.ids["Ċ"]: -5, END: 3}
    return {"temperature": 1, "seed": 1, "n": 2, "max_tokens": 2000, "logit_bias": bias}


def test_a_required_call_comes_at_once_fits_its_schema_and_can_be_sent_back(model):
    sampled = nudged(model)
    named = {"type": "function", "function": {"name": "plan"}}
    records = model.generate(sampled | {"tool_choice": named}, sampled | {"tool_choice": "required"})
    for record in records:
        assert (record["finish_reason"], record["message"]["content"]) == ("stop", None), model.spell(
            record["token_ids"]
        )
        for name, arguments in calls_of(record):
            jsonschema.validate(arguments, SCHEMAS[name] | {"additionalProperties": False})
    assert [[name for name, _ in calls_of(record)] for record in records[:2]] == [["plan"]] * 2

    message = max((record["message"] for record in records), key=lambda message: len(message["tool_calls"]))
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"Result {number}"}
        for number, call in enumerate(message["tool_calls"])
    ]
    [record] = model.generate({"messages": [QUESTION, message, *results], "max_tokens": 4})
    prompt = model.spell(record["prompt_token_ids"])
    assert "Plans." in prompt
    assert all(result["content"] in prompt for result in results)
    assert message["tool_calls"][0]["function"]["name"] in prompt.partition("Plan it.")[2]


def test_a_strict_call_fits_when_the_model_chooses_it_and_a_typed_output_is_the_content(model):
    schema = {"type": "object", "properties": {"days": PLAN["properties"]["days"]}, "required": ["days"]}
    strict = [{"type": "function", "function": {"name": "wait", "parameters": schema, "strict": True}}]
    sampled = nudged(model) | {"n": 1, "tools": strict, "parallel_tool_calls": False}
    # The token that begins a call, or for gpt-oss the first letter of its channel.
    opener = model.ids[next((token for sign, token in OPENERS.items() if sign in model.template), "c")]
    keen = sampled | {"logit_bias": sampled["logit_bias"] | {opener: 9}, "reasoning_effort": "none"}
    chosen, typed = model.generate(keen, sampled | {"guided_json": {"enum": [7]}, "tool_choice": "none"})
    assert typed.get("message", {"content": typed["text"]})["content"].strip() == "7"
    # Llama's calls have no opener, so its random text is never one.
    if "<|start_header_id|>" not in model.template:
        [(name, arguments)] = calls_of(chosen)
        jsonschema.validate({name: arguments}, {"properties": {"wait": schema}, "additionalProperties": False})
