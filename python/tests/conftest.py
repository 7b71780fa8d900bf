import os
import sys
from pathlib import Path

import pytest

import samebits

ROOT = Path(__file__).parents[2]
# The tests' own helpers, and not the package's source.
sys.path.insert(0, str(Path(__file__).parent))


@pytest.fixture(scope="session")
def tiny_llama() -> Path:
    return ROOT / "tests/fixtures/reference/tiny/llama"


@pytest.fixture(scope="session")
def model() -> samebits.Model:
    return samebits.Model("random:tiny", device="cpu")


@pytest.fixture(scope="session")
def command() -> str:
    return os.environ.get("SAMEBITS", str(ROOT / "target/debug/samebits"))
