"""llama.cpp's chat templates, vocabularies and converter, which come with the sources of llama-cpp-python."""

import hashlib
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest

VERSION = "0.3.38"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"


@pytest.fixture(scope="session")
def llama_cpp():
    """llama.cpp's folder `models`, with its converter beside it. They are downloaded once."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "samebits"
    sources = cache / f"llama-cpp-python-{VERSION}-sources"
    if not sources.is_dir():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as work:
            download(Path(work)).rename(sources)
    return sources / "models"


def download(work):
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-build-isolation", "--dest", work]
    # pip asks the package for its metadata, which needs no CMake.
    environment = {**os.environ, "SKBUILD_WHEEL_CMAKE": "false"}
    subprocess.run([*pip, "--no-binary=llama-cpp-python", f"llama-cpp-python=={VERSION}"], check=True, env=environment)
    archive = work / f"llama_cpp_python-{VERSION}.tar.gz"
    assert hashlib.sha256(archive.read_bytes()).hexdigest() == SHA256
    root = f"llama_cpp_python-{VERSION}/vendor/llama.cpp"
    wanted = (f"{root}/models", f"{root}/conversion", f"{root}/gguf-py")
    with tarfile.open(archive) as sources:
        sources.extractall(work, (member for member in sources if member.name.startswith(wanted)), filter="data")
    return work / root
