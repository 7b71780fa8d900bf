"""The package's `samebits` command does what the binary does."""

import json
import os
import signal
import subprocess
import sys

import pytest

PACKAGE = [sys.executable, "-m", "samebits"]
TINY = ["--model", "random:tiny", "--device", "cpu"]
AUDIT = ["audit", *TINY, "--runs", "20", "--max-tokens", "4", "--max-batch", "8"]


@pytest.fixture(params=["package", "binary"])
def program(request, command):
    return PACKAGE if request.param == "package" else [command]


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["--version"], 0),
        (["generate", "--help"], 0),
        ([], 2),
        (["generate", "--no-such-flag"], 2),
        (["score", *TINY, "--text", "Héllo", "--json"], 0),
        (["score", *TINY, "--text", b"not \xff UTF-8"], 2),
    ],
)
def test_output_and_status_are_the_binarys(command, arguments, status):
    ours, theirs = (
        subprocess.run([*start, *arguments], check=False, capture_output=True) for start in (PACKAGE, [command])
    )
    assert (ours.returncode, ours.stdout, ours.stderr) == (status, theirs.stdout, theirs.stderr)
    assert theirs.returncode == status


def test_a_report_repeats_the_commands_flags_and_not_pythons():
    report = json.loads(subprocess.run([*PACKAGE, *AUDIT, "--json"], capture_output=True, check=True).stdout)
    assert report["command"].startswith("samebits audit ") and "--runs=20" in report["command"]


def test_a_files_name_need_not_be_utf_8(program, tmp_path):
    page = os.fsencode(tmp_path) + b"/\xff.html"
    subprocess.run([*program, *AUDIT, "--html", page], capture_output=True, check=True)
    assert os.listdir(os.fsencode(tmp_path)) == [b"\xff.html"]


def test_a_closed_pipe_ends_it_quietly(program):
    reader, writer = os.pipe()
    os.close(reader)
    ended = subprocess.run([*program, "--help"], check=False, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (141, b"")


def start(arguments, **streams):
    # A shell's background job inherits an ignored SIGINT.
    return subprocess.Popen(["env", "--default-signal=INT", *arguments], **streams)


def test_ctrl_c_kills_a_command_that_doesnt_catch_it(program, tmp_path):
    os.mkfifo(receipts := tmp_path / "receipts")
    # Opening the pipe waits until the command has opened it too.
    with start([*program, "diff", receipts, receipts], stderr=subprocess.PIPE) as process, open(receipts, "w"):
        process.send_signal(signal.SIGINT)
        assert (process.wait(60), process.stderr.read()) == (-signal.SIGINT, b"")


def test_ctrl_c_stops_the_server_in_good_order(program):
    with start([*program, "serve", *TINY, "--port", "0"], stderr=subprocess.PIPE) as process:
        assert any(b"listening on" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0


def test_no_file_takes_the_place_of_a_closed_stream(program):
    closed = ["sh", "-c", 'exec "$@" <&- >&-', "sh", *program, "serve", *TINY, "--port", "0"]
    with start(closed, stderr=subprocess.PIPE) as process:
        assert any(b"listening on" in line for line in process.stderr)
        streams = [os.readlink(f"/proc/{process.pid}/fd/{number}") for number in (0, 1)]
        process.kill()
    assert streams == [os.devnull] * 2


def test_it_starts_without_importing_an_array_library():
    traced = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "samebits", "-V"], check=True, capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in traced.stderr.splitlines()}
    assert "samebits._native" in imported and not imported & {"numpy", "torch"}
