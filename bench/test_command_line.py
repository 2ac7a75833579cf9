"""A whole process that trains for one pass over 3M rows of `ctr` as text, and saves the model."""

import itertools
import math
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from scipy.special import logit

from bench.harness.cache import get_or_compute
from bench.harness.implementations import FAST_BACKENDS, get_peer_version
from bench.harness.problems import compute_mean_loss
from bench.harness.processes import run_python
from bench.harness.timing import Target
from bench.workloads import make_workload

pytestmark = pytest.mark.child_process


class TextFormat(NamedTuple):
    """A program's shortest notation for the two labels, and for an entry whose value is 1."""

    labels: tuple[str, str]
    entry_template: str


TRAINING_ROWS = 3_000_000
HELD_OUT_ROWS = 300_000
HASH_BITS = 20
TEXT_FORMATS = {"svm": TextFormat(("0", "1"), "{}:1"), "vw": TextFormat(("-1 |", "1 |"), "{}")}
VW_LEARNING_RATES = (0.1, 0.2, 0.5, 1.0)  # its default is 0.5


def get_data_path(bench_config, split, extension):
    return bench_config.cache_directory / f"ctr3M-scale{bench_config.scale}-{split}.{extension}"


def write_data_files(bench_config):
    X, y = make_workload("ctr", scale=(TRAINING_ROWS + HELD_OUT_ROWS) / 1e6 * bench_config.scale)
    training_rows = int(TRAINING_ROWS * bench_config.scale)
    for extension, (labels, entry_template) in TEXT_FORMATS.items():
        tokens = np.array(list(map(entry_template.format, range(2**HASH_BITS))), object)
        lines = (
            f"{labels[int(label)]} {' '.join(tokens[X.indices[start:stop]])}\n"
            for label, (start, stop) in zip(y, itertools.pairwise(X.indptr), strict=True)
        )
        for split, line_count in (("training", training_rows), ("held_out", None)):
            with get_data_path(bench_config, split, extension).open("w") as file:
                file.writelines(itertools.islice(lines, line_count))
    np.save(get_data_path(bench_config, "held_out", "npy"), y[training_rows:])


def load_held_out_labels(bench_config):
    """The first call writes all the data files."""
    path = get_data_path(bench_config, "held_out", "npy")
    if not path.exists():
        write_data_files(bench_config)
    return np.load(path)


def run_quietly(module, *arguments):
    return run_python("-m", module, *arguments, "--quiet")


def train_vw(bench_config, model_path, learning_rate):
    data_path = get_data_path(bench_config, "training", "vw")
    options = ["-b", HASH_BITS, "-l", learning_rate, "--loss_function=logistic"]
    run_quietly("vowpalwabbit", "-d", data_path, "-f", model_path, *options)


def compute_vw_loss(bench_config, model_path):
    data_path = get_data_path(bench_config, "held_out", "vw")
    logits_path = model_path.with_suffix(".logits")
    run_quietly("vowpalwabbit", "-d", data_path, "-i", model_path, "-t", "-p", logits_path)
    return compute_mean_loss(load_held_out_labels(bench_config), np.loadtxt(logits_path))


class VWTrial(NamedTuple):
    loss: float
    learning_rate: float


def tune_vw(bench_config, model_path):
    def run_trial(learning_rate):
        train_vw(bench_config, model_path, learning_rate)
        return VWTrial(compute_vw_loss(bench_config, model_path), learning_rate)

    def find_best_trial():
        return min(map(run_trial, VW_LEARNING_RATES))

    key = f"{get_peer_version('vowpalwabbit')}-scale{bench_config.scale}"
    return VWTrial(*get_or_compute(bench_config, "vowpalwabbit", key, find_best_trial))


@pytest.mark.parametrize("implementation", [*FAST_BACKENDS, "vowpalwabbit"])
def test_one_pass_from_text(timer, bench_config, tmp_path, implementation):
    y = load_held_out_labels(bench_config)
    model_path = tmp_path / "model"
    timer.result.target = Target(1, 1)
    if implementation == "vowpalwabbit":
        learning_rate = tune_vw(bench_config, model_path).learning_rate
        get_data_path(bench_config, "training", "vw").read_bytes()  # fills the page cache
        timer.measure(partial(train_vw, bench_config, model_path, learning_rate), math.inf)
        loss = compute_vw_loss(bench_config, model_path)
        timer.result.note = f"held-out loss {loss:.4f}, -l {learning_rate}"
        return

    def run_command(command, split, *options):
        data_path = get_data_path(bench_config, split, "svm")
        return run_quietly("fastlogit", command, data_path, "--model", model_path, *options)

    timer.measure(partial(run_command, "train", "training", "--epochs", 1))
    probabilities = np.array(run_command("predict", "held_out").split(), float)
    loss = compute_mean_loss(y, logit(probabilities))
    timer.result.note = f"held-out loss {loss:.4f}"
    if get_peer_version("vowpalwabbit"):
        assert loss <= tune_vw(bench_config, tmp_path / "peer").loss
