"""The manual's command for lm-evaluation-harness."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_the_harness_gets_the_log_probabilities_that_score_gives(server, tmp_path):
    written = re.search(r"^lm_eval (.*?)\n```", (ROOT / "docs/check.md").read_text(), re.DOTALL | re.MULTILINE)[1]
    flags = shlex.split(written.replace("\\\n", "").replace("http://127.0.0.1:8000/v1", server.url))
    environment = {**os.environ, "HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "lm_eval", *flags, "--log_samples", "--output_path", tmp_path / "results"]
    subprocess.run(command, cwd=ROOT, env=environment, timeout=600, check=True)

    (samples,) = tmp_path.glob("results/**/samples_capitals_*.jsonl")
    samples = [json.loads(line) for line in samples.read_text().splitlines()]
    assert len(samples) == 4
    context, continuation = samples[0]["arguments"]["gen_args_0"].values()
    texts = "\n".join(json.dumps({"text": text}) for text in (context, context + continuation))
    before, after = (json.loads(line) for line in server.run("score", "--texts", "-", stdin=texts).stdout.splitlines())
    assert float(samples[0]["resps"][0][0][0]) == pytest.approx(
        after["total_logprob"] - before["total_logprob"], rel=1e-5
    )
