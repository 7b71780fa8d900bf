"""`generate` and `verify` over a Ray cluster, with Ray Data.

A receipt depends only on its request. So the results are the same for any number of workers, and Ray can recompute a
lost batch anywhere.
"""

import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import ray.data
from ray import cloudpickle

from . import _native
from ._model import CHAT_KEYS, Model, framing_json, receipt_lines, request_lines
from ._types import Prompt, Receipt, SamplingParams, Verdict

__all__ = ["Workers", "generate", "verify"]

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workers:
    """The processes that each hold a copy of the model. Nothing here changes a result but `model_options["numerics"]`."""

    count: int = 1
    cpus: int = 1
    """Cores of each."""
    gpu: bool = False
    """Whether each has a GPU."""
    batch_size: int = 256
    """The most prompts or receipts that one takes at a time."""
    model_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """More arguments for `Model`."""

    def __post_init__(self) -> None:
        for name in ("count", "cpus", "batch_size"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)}")


def generate(
    model: str | os.PathLike[str],
    prompts: Prompt | Iterable[Prompt],
    sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
    *,
    workers: Workers | None = None,
    **framing: Any,
) -> list[Receipt]:
    """What `Model(model).generate(prompts, sampling_params, keep_going=True, **framing)` returns."""
    chat = {name: framing.pop(name, None) for name in CHAT_KEYS}
    # The job's seed is drawn here, so that a prompt that has none gets the same on every worker and in every retry.
    frame, seed = framing_json(**framing), _native.random_seed()

    def work(engine: Model, first: int, part: list[str]) -> list[Receipt]:
        return engine._generate(part, frame, True, seed, first)

    lines = request_lines(prompts, sampling_params, keep_going=True, chat=chat)
    return _spread(model, lines, work, workers or Workers())


def verify(
    model: str | os.PathLike[str], receipts: Iterable[Receipt | str], *, workers: Workers | None = None
) -> list[Verdict]:
    """What `Model(model).verify(receipts)` returns."""
    return _spread(model, receipt_lines(receipts), lambda engine, _, part: engine.verify(part), workers or Workers())


class _Worker:
    """Ray starts one in each process, and again after a process dies."""

    def __init__(self, model: str, options: Mapping[str, Any], work: Callable[..., list[Any]]) -> None:
        self.model, self.work = Model(model, **options), work

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        first = int(row["first"])
        return {
            "first": first,
            "results": cloudpickle.dumps(self.work(self.model, first, cloudpickle.loads(row["items"]))),
        }


def _spread(
    model: str | os.PathLike[str],
    items: list[_Item],
    work: Callable[[Model, int, list[_Item]], list[_Result]],
    workers: Workers,
) -> list[_Result]:
    """Calls `work` on batches of the items, each with the index of its first, and joins the results in order."""
    if not items:
        return []
    size = min(workers.batch_size, math.ceil(len(items) / workers.count))
    # A row is a whole batch as bytes, since Arrow's columns would change the types in prompts and receipts.
    rows = [{"first": at, "items": cloudpickle.dumps(items[at : at + size])} for at in range(0, len(items), size)]
    name = os.path.abspath(model) if os.path.isdir(model) else os.fspath(model)
    options = {"device": "cuda" if workers.gpu else "cpu", "threads": workers.cpus, **workers.model_options}
    done = ray.data.from_items(rows, override_num_blocks=len(rows)).map(
        _Worker,
        fn_constructor_args=(name, options, work),
        compute=ray.data.ActorPoolStrategy(size=min(workers.count, len(rows))),
        num_cpus=workers.cpus,
        num_gpus=int(workers.gpu),
    )
    batches = sorted(done.iter_rows(), key=lambda row: row["first"])
    return [result for row in batches for result in cloudpickle.loads(row["results"])]
