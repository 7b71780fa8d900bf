"""Runs llama.cpp's converter on many checkpoints in one process: convert.py SOURCES JOBS.

JOBS is a JSON list of [folder, output file, the converter's options].
"""

import json
import sys
from pathlib import Path

sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]

import gguf
from conversion import ModelBase, ModelType, get_model_architecture, get_model_class


def write_vocabulary(model):
    """The converter knows a tokenizer by a hash of its behaviour, and it has never seen the tiny models'."""
    file = json.loads((model.dir_model / "tokenizer.json").read_text())
    added = {token["content"]: token["id"] for token in file["added_tokens"]}
    ids = file["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    model.gguf_writer.add_tokenizer_model("gpt2")
    model.gguf_writer.add_tokenizer_pre("gpt-2")
    model.gguf_writer.add_token_list(tokens)
    model.gguf_writer.add_token_types([3 if token in added else 1 for token in tokens])
    model.gguf_writer.add_token_merges(["no merge"])


# The tiny Qwen3-Next has a dense layer, which no published one has.
gguf.MODEL_TENSORS[gguf.MODEL_ARCH.QWEN3NEXT] += [gguf.MODEL_TENSOR[f"FFN_{name}"] for name in ("GATE", "UP", "DOWN")]

for folder, output, options in json.loads(sys.argv[2]):
    architecture = get_model_architecture(ModelBase.load_hparams(Path(folder), False), ModelType.TEXT)
    converter = get_model_class(architecture)
    converter.set_vocab = write_vocabulary
    file_type = gguf.LlamaFileType[options.pop("type", "MOSTLY_BF16")]
    gguf.Keys.Rope.SCALING_YARN_ATTN_FACTOR = "{arch}.rope.scaling." + options.pop("yarn_key", "yarn_attn_factor")
    converter(Path(folder), file_type, Path(output), eager=True, **options).write()
