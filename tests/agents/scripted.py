"""A checkpoint that follows a script, so that clients meet a model that reasons and calls tools by its own choice.

Its layer adds nothing, so the next token depends only on the last. Whole phrases are tokens, and the template ends a
prompt with one that tells which part of the script comes next. A token's later choices are for when a mask forbids
its first.
"""

import json
import shutil
from pathlib import Path

import numpy as np

TINY = Path(__file__).parents[1] / "fixtures/reference/tiny/llama"
END = "<|im_end|>"
TEMPLATE = r"""
{%- if tools %}<|im_start|>system
Call these like <tool_call>{"name": NAME, "arguments": OBJECT}</tool_call>: {{ tools | tojson }}<|im_end|>
{% endif %}
{%- if reasoning_effort is defined %}Effort: {{ reasoning_effort }}
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.reasoning_content }}{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>{{ call.id }} {{ call.function.name }} {{ call.function.arguments }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
{% if messages[-1].role == "tool" or (enable_thinking is false and not tools) %}<|answer|>
{%- elif tools %}{{ "<|act|>" if enable_thinking is false else "<|plan|>" }}
{%- else %}{{ "<think>\n" }}{% endif %}"""

TEXT = ["It is 21 degrees", " in Paris."]
TYPED = ['{"city": "Paris",', ' "degrees": 21}']
RESULT_CALL = ["<tool_call>\n", '{"name": "final_result", "arguments": {"city": "Paris", "degrees": 21}}\n</tool_call>']
PARIS_CALL = ["<tool_call>", '\n{"name": "get_', 'weather", "arguments": {"city": "Par', 'is"}}\n', "</tool_call>"]
ROME_CALL = ["\n<tool", '_call>\n{"name": "get_weather", ', '"arguments": {"city": "Rome"}}\n</tool_', "call>"]
PLAN, THOUGHT = "I need the weather.", "I know this one."
RUNS = [
    ["<|plan|>", "<think>", f"\n{PLAN}\n", "</think>", "\n\n", *PARIS_CALL, *ROME_CALL, END],
    ["<|act|>", PARIS_CALL[0]],
    ["</tool_call>", END],
    *(["<|answer|>", *answer, END] for answer in (TEXT, TYPED, RESULT_CALL)),
    *(["<think>\n", THOUGHT, "\n</think>\n\n", answer[0]] for answer in (TEXT, TYPED, RESULT_CALL)),
]
# The template writes these, so they must be tokens in a prompt too.
ADDED = {
    "<|plan|>": True,
    "<|act|>": True,
    "<|answer|>": True,
    "<think>": False,
    "<think>\n": False,
    "<tool_call>": False,
}
WIDTH = 64


def write(folder):
    shutil.copytree(TINY, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids = add_tokens(tokenizer, dict.fromkeys(token for run in RUNS for token in run))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    count = max(ids.values()) + 1
    embedding, output = np.zeros((count, WIDTH)), np.zeros((count, WIDTH))
    # A token of the script has a dimension of its own. After any other, the output ends.
    place = {token: index for index, token in enumerate(ids, 1)}
    embedding[:, 0], output[ids[END], 0] = 1, 20
    for token, index in place.items():
        embedding[ids[token]] = np.eye(WIDTH)[index]
        choices = dict.fromkeys(run[run.index(token) + 1] for run in RUNS if token in run[:-1])
        for rank, choice in enumerate(choices):
            output[ids[choice], index] = 20 - 4 * rank

    matrices = [*(f"self_attn.{name}" for name in "qkvo"), *(f"mlp.{name}" for name in ("gate", "up", "down"))]
    norms = ["layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"]
    tensors = {"model.embed_tokens": embedding, "lm_head": output}
    tensors |= {f"model.layers.0.{name}_proj": np.zeros((WIDTH, WIDTH)) for name in matrices}
    tensors |= {f"model.{name}": np.ones(WIDTH) for name in norms}
    save(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config |= {"vocab_size": count, "hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 4, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 8192}))
    return folder


def add_tokens(tokenizer, tokens):
    """Gives each token an id, and returns them all."""
    vocabulary, added = tokenizer["model"]["vocab"], tokenizer["added_tokens"]
    vocabulary |= {token["content"]: token["id"] for token in added}
    ids = {}
    for token in tokens:
        spelt = token if token in ADDED else token.replace(" ", "Ġ").replace("\n", "Ċ")
        ids[token] = vocabulary.setdefault(spelt, len(vocabulary))
        if token in ADDED:
            added.append(added[0] | {"id": ids[token], "content": token, "special": ADDED[token]})
    return ids


def save(tensors, path):
    header, data = {}, b""
    for name, tensor in tensors.items():
        start, data = len(data), data + tensor.astype("<f4").tobytes()
        header[f"{name}.weight"] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
