"""The `samebits_check` fixture, which holds a model's answers to a snapshot. pytest loads it by itself."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest

from ._model import Model
from ._types import Prompt, SamplingParams


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--samebits-update", action="store_true", help="write the snapshots of samebits_check")


class Checker:
    """Checks prompts for one test. Each call has a snapshot of its own."""

    def __init__(self, stem: Path, update: bool) -> None:
        self._stem = stem
        self._update = update
        self._calls = 0

    def __call__(
        self,
        model: Model,
        prompts: Prompt | Iterable[Prompt] | Mapping[str, Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        snapshot: str | os.PathLike[str] | None = None,
        **framing: Any,
    ) -> None:
        """Fails the test if an answer has changed. The arguments are those of `Model.check`."""
        __tracebackhide__ = True
        self._calls += 1
        path = Path(snapshot or f"{self._stem}{f'.{self._calls}' if self._calls > 1 else ''}.jsonl")
        if self._update:
            path.parent.mkdir(parents=True, exist_ok=True)
        elif not path.exists():
            pytest.fail(f"the snapshot {path} doesn't exist; create it with pytest --samebits-update")
        report = model.check(prompts, sampling_params, snapshot=path, update=self._update, **framing)
        if report["changes"] and not self._update:
            pytest.fail(f"{report['text']}\nTo accept the changes, run pytest --samebits-update")


@pytest.fixture
def samebits_check(request: pytest.FixtureRequest) -> Checker:
    """Compares a model's answers with `snapshots/MODULE/TEST.jsonl`, beside the test's file."""
    name = request.node.nodeid.partition("::")[2]
    # Other characters, and names that differ only in case, don't make distinct files on every system.
    plain = re.sub(r"[^a-z0-9_]+", "-", name.lower())[:100]
    if plain != name:
        plain = f"{plain.strip('-')}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return Checker(
        request.path.parent / "snapshots" / request.path.stem / plain, request.config.getoption("--samebits-update")
    )
