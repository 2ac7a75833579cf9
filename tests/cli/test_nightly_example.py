"""examples/nightly.py, from raw CSV logs to a served model."""

import csv
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fastlogit as fl

EXAMPLE = Path(__file__).parents[2] / "examples" / "nightly.py"
RATES = {"news": 0.05, 'a "quoted", site': 0.1, "météo": 0.3}


@pytest.fixture
def run_nightly(shell, monkeypatch, capfd):
    """Runs the example, and its commands in this process."""

    def run_command(command, stdout):
        assert command[:3] == [sys.executable, "-m", "fastlogit"]
        capfd.readouterr()  # discards what the example has printed
        return subprocess.CompletedProcess(command, *shell.run(" ".join(map(str, command[3:]))))

    def run(*arguments):
        flags = "--model", "m.fl", "--export", "serving.fl"
        monkeypatch.setattr(sys, "argv", ["nightly.py", *arguments, *flags])
        runpy.run_path(EXAMPLE, run_name="__main__")

    monkeypatch.setattr(subprocess, "run", run_command)
    return run


def write_log(name, sites, encoding):
    rng = np.random.default_rng(len(sites))
    rows = [(int(rng.random() < RATES[site]), site, "phone") for site in rng.choice(sites, 30_000)]
    with open(name, "w", newline="", encoding=encoding) as file:
        csv.writer(file).writerows([("click", "site", "device"), *rows])


def predict_rates():
    predictor = fl.load_predictor("serving.fl")
    return [predictor.predict_proba_one({"site": site, "device": "phone"}) for site in RATES]


def test_two_nights(run_nightly):
    write_log("monday.csv", list(RATES)[:2], "utf-8")
    write_log("tuesday.csv", list(RATES), "utf-8-sig")  # with a new site
    run_nightly("monday.csv", "--cross", "site:device", "--n-features", "4096")
    assert predict_rates()[2] < 0.15
    run_nightly("tuesday.csv")
    assert len(fl.load("m.fl")[-1].loss_history_) == 2
    assert predict_rates() == pytest.approx(list(RATES.values()), rel=0.15)


def test_malformed_log_stops_the_job(run_nightly, shell):
    Path("log.csv").write_text("clicked,site\n1,a\n0,b\n")
    with pytest.raises(SystemExit, match="1"):
        run_nightly("log.csv")
    assert "'click'" in shell.progress and not Path("serving.fl").exists()
