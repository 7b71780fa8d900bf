"""What the engine takes and gives."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypedDict

Numerics: TypeAlias = Literal["portable", "hopper", "ampere", "int8"]

Prompt: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text, token ids, or messages with a `role` and a `content`."""


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose tokens, with vLLM's names. What is None comes from the model's generation_config.json."""

    n: int = 1
    temperature: float | None = None
    top_k: int | None = None
    """0 or -1 keeps all."""
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    suppress_tokens: Sequence[int] | None = None
    seed: int | None = None
    """If None, each prompt gets its own, which its receipts report."""
    max_tokens: int | None = None
    ignore_eos: bool | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    min_tokens: int | None = None
    structured_outputs: Mapping[str, Any] | None = None
    """One of `json` (a schema), `json_object`, `choice`, `regex` and `grammar`, like `{"choice": ["yes", "no"]}`."""
    prompt_logprobs: int | None = None
    """Scores the prompt too, and lists this many of the likeliest tokens at each of its own."""
    logprobs: int | None = None
    """Lists this many of the likeliest tokens at each token of the output, in the receipt's `top_logprobs`."""
    processed_logprobs: bool | None = None
    """Also reports the distribution that each token was drawn from, after penalties, masks, temperature and filters."""

    def _json(self) -> str:
        """The parameters as a request would state them. The native parser judges them."""
        return json.dumps({name: _as_json(value) for name, value in vars(self).items() if value is not None})


def _as_json(value: Any) -> object:
    """What JSON can't hold becomes a value that the parser refuses under its parameter's name."""
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, float):
        return str(value)
    if hasattr(value, "tolist"):
        return _as_json(value.tolist())
    if isinstance(value, Mapping):
        return {str(_as_json(key)): _as_json(item) for key, item in value.items()}
    if isinstance(value, Sequence | set) and not isinstance(value, bytes):
        return [_as_json(item) for item in value]
    return _as_json(float(value)) if hasattr(value, "__float__") else {"type": type(value).__name__}


class Receipt(TypedDict, total=False):
    """One line of `samebits generate --json`. The record of a prompt that failed has only `index` and `error`."""

    index: int
    version: int
    numerics: dict[str, Any]
    model: dict[str, Any]
    prompt: dict[str, Any]
    prompt_token_ids: list[int]
    sampling: dict[str, Any]
    token_ids: list[int]
    text: str
    finish_reason: Literal["stop", "length"]
    logprobs: list[float]
    """The model's own, whatever the sampling parameters."""
    step_digests: list[str]
    digest: str
    message: dict[str, Any]
    """The output as an assistant's message, if the conversation has tools or the model reasons."""
    prompt_logprobs: list[dict[str, Any] | None]
    top_logprobs: list[dict[str, Any]]
    """For each token, its id and those of the likeliest there, with their `logprob`, `rank` and `decoded_token`."""
    processed_logprobs: list[float]
    """Each token's log-probability in the distribution that it was drawn from."""
    processed_top_logprobs: list[dict[str, Any]]
    """The `top_logprobs` of those distributions."""
    error: str


class Score(TypedDict):
    """What `samebits score --json` prints. There is a log-probability for each token after the first."""

    token_ids: list[int]
    logprobs: list[float]
    total_logprob: float
    digest: str


@dataclass(frozen=True)
class Verdict:
    """What recomputing a receipt showed. It is true only if the receipt was verified."""

    kind: Literal["verified", "diverged", "other_model", "error"]
    message: str = ""
    field: str | None = None
    """The first field of the receipt that is wrong."""
    step: int | None = None

    def __bool__(self) -> bool:
        return self.kind == "verified"
