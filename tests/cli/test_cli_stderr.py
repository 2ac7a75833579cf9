"""A standard error that cannot be written never aborts a command."""

import errno
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import fastlogit as fl


class FailingStream(io.StringIO):
    def __init__(self, error_number, is_terminal=False):
        super().__init__()
        self.error_number = error_number
        self.is_terminal = is_terminal

    def isatty(self):
        return self.is_terminal

    def write(self, text):
        raise OSError(self.error_number, os.strerror(self.error_number))


def create_closed_stream():
    stream = io.StringIO()
    stream.close()
    return stream


STREAMS = {
    "absent": lambda: None,
    "closed": create_closed_stream,
    "full": lambda: FailingStream(errno.ENOSPC),
    "broken_pipe": lambda: FailingStream(errno.EPIPE),
    "blocked_terminal": lambda: FailingStream(errno.EAGAIN, is_terminal=True),  # shows the bars
}


@pytest.fixture(autouse=True)
def training_file(shell):
    Path("a.svm").write_text("1 1:1\n0 2:1\n" * 10)


@pytest.mark.parametrize("stream_name", STREAMS)
@pytest.mark.parametrize("flags", ["--epochs 2", "--type exact -C inf"], ids=["notes", "warning"])
def test_commands_succeed_with_failing_stderr(shell, monkeypatch, stream_name, flags):
    shell(f"train a.svm --model expected {flags}")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", STREAMS[stream_name]())
        assert shell.json(f"train a.svm --model m {flags}")["rows"] == 20
        assert len(shell.predict("a.svm --model m")) == 20
        assert shell.run("train absent.svm --model m") == (1, "")
    assert Path("m").read_bytes() == Path("expected").read_bytes()


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_process_saves_model_with_unwritable_stderr(redirection):
    script = f'"$0" -m fastlogit train a.svm --model m --epochs 2 --json {redirection}'
    environment = os.environ | {"PYTHONPATH": str(Path(fl.__file__).parents[1])}
    output = subprocess.check_output(["sh", "-c", script, sys.executable], env=environment)
    assert json.loads(output)["rows"] == 20
    assert fl.load("m").n_features_in_ == 3


def test_closed_standard_input_is_an_error(shell, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    assert "standard input is closed" in shell.error("train - --model m")
