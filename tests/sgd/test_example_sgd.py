import re
import runpy
import sys
from pathlib import Path

import pytest

import fastlogit as fl

SCRIPT = str(Path(__file__).parents[2] / "examples" / "train_sgd.py")


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [SCRIPT, *map(str, arguments)])
        runpy.run_path(SCRIPT, run_name="__main__")
        output, progress = capsys.readouterr()
        assert f"backend: {fl.runtime_info()['backend']}" in output
        assert re.search(r"[\d,]+ rows a second", output)
        assert "100%" in progress
        return float(re.search(r"held-out loss: (.*)", output)[1])

    return run


@pytest.mark.slow
def test_generated_click_log(run_example):
    assert run_example("--rows", 20_000) < 0.47  # the click rate alone gives 0.51


@pytest.mark.parametrize("name, loss", [("a9a", 0.34), ("imdb_25k.svm.gz", 0.28)])
@pytest.mark.slow
def test_real_file(run_example, data_dir, name, loss):
    assert run_example(data_dir / "sets" / name) < loss


def test_missing_file_is_named_in_the_error(run_example, tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        run_example(tmp_path / "absent.svm")
    assert "absent.svm" in capsys.readouterr().err
