"""Model.check, and the pytest fixture."""

import subprocess
import sys

import pytest

from samebits import SamplingParams

PARAMS = SamplingParams(temperature=0.9, max_tokens=6)
TEST = """
import pytest, samebits

@pytest.mark.parametrize("name", ["a/b", "a:b"])
def test_answers(samebits_check, name):
    model = samebits.Model("random:tiny")
    samebits_check(model, {"first": name + "PROMPT"}, samebits.SamplingParams(max_tokens=4))
    samebits_check(model, ["Hi", "Ho"], samebits.SamplingParams(max_tokens=4), system="Be brief")
"""


def test_the_command_reads_the_snapshot_that_python_writes(model, command, tmp_path):
    snapshot, prompts = tmp_path / "snapshot.jsonl", {"a": "One", "b": "Two"}
    with pytest.raises(FileNotFoundError):
        model.check(prompts, PARAMS, snapshot=snapshot)
    assert model.check(prompts, PARAMS, snapshot=snapshot, update=True)["causes"] == {"added": 2}
    assert model.check(prompts, PARAMS, snapshot=snapshot)["changes"] == []
    (change,) = model.check({**prompts, "b": "Three"}, PARAMS, snapshot=snapshot)["changes"]
    assert (change["id"], change["cause"]) == ("b", "prompt")
    with pytest.raises(ValueError, match="empty"):
        model.check({"a": ""}, PARAMS, snapshot=snapshot)

    flags = ["--model", "random:tiny", "--temperature", "0.9", "--max-tokens", "6", "--snapshot", snapshot]
    subprocess.run([command, "check", "-", *flags], input=b"id,prompt\nb,Two\na,One\n", check=True)


def test_the_fixture_fails_until_its_snapshots_are_updated(tmp_path):
    def run(prompt, *flags):
        (tmp_path / "test_prompts.py").write_text(TEST.replace("PROMPT", prompt))
        pytest_command = [sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:cacheprovider", *flags]
        return subprocess.run(pytest_command, cwd=tmp_path, capture_output=True, text=True, check=False).stdout

    assert "2 failed" in (printed := run("old")) and "--samebits-update" in printed
    assert "2 passed" in run("old", "--samebits-update")
    assert len(list(tmp_path.glob("snapshots/test_prompts/*.jsonl"))) == 4
    assert "2 passed" in run("old")
    assert "2 failed" in (printed := run("new")) and "first: the prompt changed" in printed
