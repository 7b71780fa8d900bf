"""One server for all the tests, with the scripted model. SAMEBITS is the path of the binary."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
import scripted

# The frameworks read these as they are imported.
os.environ |= {
    "OPENAI_API_KEY": "none",
    "NO_PROXY": "127.0.0.1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_TELEMETRY": "False",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
}


@dataclass
class Server:
    url: str
    model: Path
    receipt_file: Path

    def receipts(self):
        return [json.loads(line) for line in self.receipt_file.read_text().splitlines()]

    def run(self, *arguments, stdin=""):
        """A command of samebits on the same model."""
        command = [os.environ["SAMEBITS"], *arguments, "--model", self.model, "--json"]
        return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120, check=False)

    def verdict(self, saved):
        return json.loads(self.run("verify", "-", stdin=saved).stdout)["verdict"]


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    model = scripted.write(tmp_path_factory.mktemp("scripted"))
    receipts = tmp_path_factory.mktemp("receipts") / "receipts.jsonl"
    command = [os.environ["SAMEBITS"], "serve", model, "--port", "0", "--threads", "1", "--receipts", receipts]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stderr if line.startswith(("listening on", "error"))).split()[-1]
            assert url.startswith("http://127.0.0.1:")
            os.environ["OPENAI_BASE_URL"] = url
            yield Server(url, model, receipts)
        finally:
            process.kill()
