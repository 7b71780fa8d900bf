"""The engine."""

import json
import logging
import os
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import _native
from ._types import Numerics, Prompt, Receipt, SamplingParams, Score, Verdict

if TYPE_CHECKING:
    from torch import Tensor

    from .torch._stored import Weights

CHAT_KEYS = ("tools", "tool_choice", "parallel_tool_calls", "reasoning_effort")
"""The arguments of `generate` that are keys of each prompt's request."""


class Model:
    """A language model whose results don't depend on the batch or the device.

    Calls release the GIL and answer Ctrl-C. Those from several threads take turns.

    >>> model = Model("random:tiny")
    >>> receipts = model.generate("Hello", SamplingParams(temperature=0.8, seed=1, max_tokens=8))
    >>> all(model.verify(receipts))
    True
    """

    def __init__(
        self,
        name_or_path: str | os.PathLike[str] = _native.DEFAULT_MODEL,
        *,
        device: str = "auto",
        numerics: Numerics | None = None,
        revision: str | None = None,
        threads: int | None = None,
        max_batch: int | None = None,
        cache_memory: int | None = None,
    ) -> None:
        """Loads a Hugging Face id, a folder or a GGUF. The options are the command's; `cache_memory` is in MiB."""
        self._name = os.fspath(name_or_path)
        self._engine = _native.Engine(self._name, revision, (str(device), numerics, threads), (max_batch, cache_memory))
        # Memory for `load_weights` to convert into. New pages would take longer than all the rest of each call.
        self._room: Sequence[Tensor] = ()
        self._loading = threading.Lock()
        for warning in self._engine.warnings:
            warnings.warn(warning, RuntimeWarning, stacklevel=2)
        if faster := self._engine.faster_profile:
            logging.getLogger("samebits").warning(
                'numerics="%s" would be faster on this GPU, with other bits than "portable"', faster
            )

    def __repr__(self) -> str:
        return f"<samebits.Model {self._name} on {self._engine.device}>"

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        raw: bool = False,
        system: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        date: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        reasoning_effort: str | None = None,
        keep_going: bool = False,
    ) -> list[Receipt]:
        """Completes one prompt or many, and returns a receipt for each sample of each, in order.

        Text gets the chat template unless `raw`. A prompt or a parameter that can't be run raises, or with
        `keep_going` gets a record of its `error`. `tools` and the three after it are as in the OpenAI protocol, and a
        receipt's `message` has the calls and the reasoning.
        """
        framing = framing_json(raw, system, chat_template_kwargs, date)
        chat = dict(zip(CHAT_KEYS, (tools, tool_choice, parallel_tool_calls, reasoning_effort), strict=True))
        lines = request_lines(prompts, sampling_params, keep_going, chat)
        return self._generate(lines, framing, keep_going, _native.random_seed())

    def _generate(self, lines: list[str], framing: str, keep_going: bool, seed: int, first: int = 0) -> list[Receipt]:
        return [json.loads(line) for line in self._engine.generate(lines, framing, keep_going, seed, first)]

    def check(
        self,
        prompts: Prompt | Iterable[Prompt] | Mapping[str, Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        snapshot: str | os.PathLike[str],
        update: bool = False,
        raw: bool = False,
        system: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        date: str | None = None,
    ) -> dict[str, Any]:
        """Compares answers with a file of receipts, and returns what `samebits check --json` prints.

        The keys of a mapping are its prompts' ids. The result's `text` is the report for people. With `update`, the
        file gets the new answers.
        """
        if isinstance(prompts, Mapping):
            unnamed = request_lines(list(prompts.values()), sampling_params, keep_going=False)
            lines = [f'{{"id": {to_json(name)}, {line[1:]}' for name, line in zip(prompts, unnamed, strict=True)]
        else:
            lines = request_lines(prompts, sampling_params, keep_going=False)
        if not lines:
            raise ValueError("there are no prompts to check")
        path = Path(snapshot)
        records = [] if update and not path.exists() else path.read_text("utf-8-sig").split("\n")
        framing = framing_json(raw, system, chat_template_kwargs, date)
        report, text = self._engine.check(
            lines, framing, [one.strip() for one in records], str(path) if update else None
        )
        return {**json.loads(report), "text": text}

    def load_weights(self, weights: "Weights", *, save: str | os.PathLike[str] | None = None) -> None:
        """Replaces the weights in place, from a transformers or PEFT model or from a `state_dict`, on any device.

        Each is rounded to the type that the checkpoint stores, after any LoRA adapters are merged. A wrong name or
        shape changes nothing. `save` names a new folder for the checkpoint, from which later receipts can be verified.
        """
        from .torch._stored import room_for, stored_tensors

        wanted = self._engine.stored_tensors()
        with self._loading:
            self._room = self._room or room_for(wanted)
            tensors = stored_tensors(weights, wanted, self._engine.own_name, self._room)
            self._engine.load_weights(tensors, None if save is None else os.fspath(save))

    def score(self, prompts: Prompt | Iterable[Prompt]) -> list[Score]:
        """The log-probability of each next token of one prompt or many. Text gets no chat template."""
        lines = self._engine.score([to_json(prompt) for prompt in batch(prompts)])
        return [json.loads(line) for line in lines]

    def verify(self, receipts: Iterable[Receipt | str]) -> list[Verdict]:
        """Recomputes receipts, which may be the lines of a file, and returns a verdict for each, in order."""
        return [Verdict(**json.loads(line)) for line in self._engine.verify(receipt_lines(receipts))]

    def audit(
        self,
        prompt: Prompt = "Tell me about Richard Feynman",
        sampling_params: SamplingParams | None = None,
        *,
        runs: int = 1000,
        max_batch: int = 64,
        control: bool = False,
        html: str | os.PathLike[str] | None = None,
        raw: bool = False,
        system: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        date: str | None = None,
    ) -> dict[str, Any]:
        """Runs one prompt many times in changing batches, and returns what `samebits audit --json` prints.

        By default it generates 100 tokens at temperature 0. `control` audits kernels that aren't batch-invariant, and
        `html` names a file for the report as a page.
        """
        page = None if html is None else os.fspath(html)
        framing = framing_json(raw, system, chat_template_kwargs, date)
        params = sampling_params or SamplingParams()
        return dict(json.loads(self._engine.audit(to_json(prompt), params, framing, (runs, max_batch, control), page)))


def batch(prompts: Prompt | Iterable[Prompt]) -> list[Any]:
    """The prompts as a list, even if there is just one."""
    if isinstance(prompts, str):
        return [prompts]
    if isinstance(prompts, Mapping | bytes):
        raise TypeError(f"a prompt is text, token ids or a list of messages, not {type(prompts).__name__}")
    items: list[Any] = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    is_one = items and (isinstance(items[0], Mapping) or not isinstance(items[0], Iterable))
    return [items] if is_one else items


def for_each(params: SamplingParams | Sequence[SamplingParams] | None, count: int) -> Sequence[SamplingParams]:
    """The parameters of each of `count` prompts or rows."""
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    if not all(isinstance(one, SamplingParams) for one in params):
        raise TypeError("sampling_params must be a samebits.SamplingParams or a list of them")
    if len(params) != count:
        raise ValueError(f"{len(params)} sampling_params don't fit a batch of {count}")
    return params


def request_lines(
    prompts: Prompt | Iterable[Prompt],
    params: SamplingParams | Sequence[SamplingParams] | None,
    keep_going: bool,
    chat: Mapping[str, Any] | None = None,
) -> list[str]:
    """Each prompt with its parameters and those in `chat`, as a line of a file of prompts."""
    shared = to_json({name: value for name, value in (chat or {}).items() if value is not None})[1:-1]

    def members_of(params: SamplingParams) -> str:
        if not keep_going:
            _native.check_params(params)
        return params._json()[1:-1]

    def line(prompt: object, params: SamplingParams) -> str:
        try:
            text = to_json(prompt)
        except (TypeError, ValueError, RecursionError):
            if not keep_going:
                raise
            # The parser refuses this in the prompt's place, and quotes it.
            text = json.dumps({"type": type(prompt).__name__})
        members = [f'"prompt": {text}', stated[id(params)], shared]
        return "{" + ", ".join(filter(None, members)) + "}"

    items = batch(prompts)
    each = for_each(params, len(items))
    stated = {key: members_of(one) for key, one in {id(one): one for one in each}.items()}
    return [line(*pair) for pair in zip(items, each, strict=True)]


def framing_json(
    raw: bool = False,
    system: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    date: str | None = None,
) -> str:
    """How text and messages become prompts."""
    return to_json([raw, system, chat_template_kwargs or {}, date])


def receipt_lines(receipts: Iterable[Receipt | str]) -> list[str]:
    """Each receipt as JSON. A file's BOM and blank lines are left out."""
    if isinstance(receipts, str | bytes | Mapping):
        raise TypeError("receipts must be a list of receipts, or an open file of them")
    lines = (one.lstrip("\ufeff").strip() if isinstance(one, str) else to_json(one) for one in receipts)
    return [line for line in lines if line]


def to_json(value: object) -> str:
    """JSON that also takes arrays, NumPy's numbers and any mapping or sequence."""

    def plain(other: Any) -> object:
        if hasattr(other, "tolist"):
            return other.tolist()
        if isinstance(other, Mapping):
            return dict(other)
        if isinstance(other, Sequence) and not isinstance(other, bytes):
            return list(other)
        raise TypeError(f"{type(other).__name__} can't be part of a prompt or a receipt")

    return json.dumps(value, default=plain)
