"""The shapes and the jobs that are timed."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TINY_MODELS = Path(__file__).resolve().parents[2] / "tests/fixtures/reference/tiny"


@dataclass(frozen=True)
class Job:
    """Requests that arrive together, with prompts that all differ, and that each make exactly `tokens` tokens."""

    model: str
    requests: int
    prompt_tokens: int
    tokens: int

    def prompts(self) -> list[list[int]]:
        """Token ids that every model here has."""
        return [random.Random(seed).choices(range(256), k=self.prompt_tokens) for seed in range(self.requests)]

    def __str__(self) -> str:
        return f"{self.model}, {self.requests} x ({self.prompt_tokens} + {self.tokens})"


@dataclass(frozen=True)
class Sizes:
    """Matmuls are outputs x inputs, and heads are query heads, key heads and their size."""

    small_matmuls: list[str]
    large_matmuls: list[str]
    few_rows: list[int]
    middling_rows: list[int]
    many_rows: list[int]
    hidden: int
    rows_of_a_large_tensor: int
    heads: list[str]
    depth: int
    small_model: str
    dense_model: str
    mixture_model: str
    # A model with recurrent layers, and how many matmuls of each shape one row of its prefill takes.
    hybrid_model: str
    hybrid_matmuls: dict[str, int]
    block_types: list[str]
    decode_steps: int
    milliseconds: int
    long_job: Job
    # It has enough requests for the largest batch of the sweep.
    sweep_job: Job
    sweep: list[str]
    transformers_job: Job
    # The shape of that job's model, as a configuration of transformers.
    transformers_config: dict[str, Any]
    # Each of its requests is sampled this many times, by a model with random weights of this configuration.
    training_job: Job
    training_samples: int
    training_config: dict[str, Any]

    @property
    def blocks_model(self) -> str:
        """The dense model, in the types of a GGUF."""
        return f"{self.dense_model}:Q4_K_M"


def qwen3(layers: int, hidden: int, intermediate: int, heads: tuple[int, int, int], vocabulary: int) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": intermediate}
    attention = dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True))
    return {"model_type": "qwen3", "vocab_size": vocabulary} | sizes | attention


# The matmuls are those of Qwen3-0.6B and Qwen3-8B: QKV, the projection, gate with up, and down.
FULL = Sizes(
    small_matmuls=["4096x1024", "1024x2048", "6144x1024", "1024x3072"],
    large_matmuls=["6144x4096", "4096x4096", "24576x4096", "4096x12288"],
    few_rows=[1, 8, 16, 32, 64],
    middling_rows=[96, 256, 640],
    many_rows=[1024, 4096],
    hidden=4096,
    rows_of_a_large_tensor=32768,
    heads=["16,8,128", "32,8,128"],
    depth=2048,
    small_model="random:qwen3-0.6b",
    dense_model="random:qwen3-8b",
    mixture_model="random:qwen3-30b-a3b-cut",
    hybrid_model="random:qwen3.5-9b",
    # The inputs of 24 recurrent and 8 attention layers. The last layer's other matmuls take only the last row.
    hybrid_matmuls={"12352x4096": 24, "10240x4096": 8, "4096x4096": 31, "24576x4096": 31, "4096x12288": 31},
    block_types=[
        *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "MXFP4"),
        *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "Q4_K_M"),
    ],
    decode_steps=32,
    milliseconds=20,
    long_job=Job("random:qwen3-8b", 256, 1024, 1024),
    sweep_job=Job("random:qwen3-8b", 512, 256, 128),
    sweep=[
        *(f"--max-batch {requests}" for requests in (128, 512)),
        *(f"--mixed-chunk {rows}" for rows in (256, 1024, 2048)),
        *(f"--chunk {rows} --mixed-chunk {rows}" for rows in (1024, 4096, 8192)),
    ],
    transformers_job=Job("random:qwen3-8b", 32, 128, 128),
    transformers_config=qwen3(36, 4096, 12288, (32, 8, 128), 151_936),
    training_job=Job("Qwen3-0.6B's shape", 4, 128, 256),
    training_samples=8,
    training_config=qwen3(28, 1024, 3072, (16, 8, 128), 151_936),
)
SMALL = Sizes(
    small_matmuls=["32x64"],
    large_matmuls=["160x96"],
    few_rows=[1, 8],
    middling_rows=[12],
    many_rows=[20],
    hidden=64,
    rows_of_a_large_tensor=40,
    heads=["4,2,16"],
    depth=20,
    small_model="random:tiny",
    dense_model="random:tiny",
    mixture_model=str(TINY_MODELS / "qwen3_moe"),
    hybrid_model="random:tiny",
    hybrid_matmuls={"256x128": 2, "128x384": 1},
    block_types=["Q4_K_M"],
    decode_steps=1,
    milliseconds=1,
    long_job=Job("random:tiny", 3, 5, 3),
    sweep_job=Job("random:tiny", 3, 5, 3),
    sweep=["--max-batch 2 --chunk 4 --mixed-chunk 2"],
    transformers_job=Job("random:tiny", 2, 5, 3),
    transformers_config=qwen3(2, 128, 384, (4, 2, 32), 259),
    training_job=Job("a tiny shape", 1, 3, 2),
    training_samples=2,
    training_config=qwen3(1, 64, 128, (2, 1, 32), 259),
)
