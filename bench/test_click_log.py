"""A whole process that trains for one pass over a raw click log of 2M rows, and saves the model.

Vowpal Wabbit reads text that was binned for it beforehand, at its best learning rate.
"""

import json
import math
from functools import partial

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest

from bench.baselines import vowpal_wabbit
from bench.harness.cache import get_or_compute
from bench.harness.implementations import FAST_BACKENDS, get_peer_version, make_params
from bench.harness.problems import compute_mean_loss
from bench.harness.processes import run_python
from bench.harness.timing import Target
from bench.workloads import make_click_log

pytestmark = pytest.mark.child_process

TRAINING_ROWS = 2_000_000
HELD_OUT_ROWS = 200_000
CROSS_FLAGS = ("--cross", "C1:C2,C3:C4")
TARGETS = {("csv", "plain"): 3, ("parquet", "plain"): 5, ("csv", "crosses"): 3}


def get_data_path(bench_config, name):
    return bench_config.cache_directory / f"click-log-scale{bench_config.scale}-{name}"


def load_held_out_labels(bench_config):
    """The first call writes all the data files."""
    get_path = partial(get_data_path, bench_config)
    if not get_path("labels.npy").exists():
        table = make_click_log(scale=(TRAINING_ROWS + HELD_OUT_ROWS) / 1e6 * bench_config.scale)
        row_count = int(TRAINING_ROWS * bench_config.scale)
        training = table[:row_count]
        held_out = table[row_count:]
        unquoted = pyarrow.csv.WriteOptions(quoting_style="none")
        pyarrow.csv.write_csv(training, get_path("training.csv"), unquoted)
        for split, rows in ("training", training), ("held_out", held_out):
            pyarrow.parquet.write_table(rows, get_path(f"{split}.parquet"))
            vowpal_wabbit.write_click_log(rows, get_path(f"{split}.vw"))
        np.save(get_path("labels.npy"), held_out["click"].to_numpy())
    return np.load(get_path("labels.npy"))


def train_vw(bench_config, model_path, learning_rate, features):
    data_path = get_data_path(bench_config, "training.vw")
    has_crosses = features == "crosses"
    run_python(
        *vowpal_wabbit.get_train_arguments(data_path, model_path, learning_rate, has_crosses)
    )


def tune_vw(bench_config, model_path, features):
    """Return its lowest held-out loss, and the learning rate that gives it."""

    def run_trial(learning_rate):
        train_vw(bench_config, model_path, learning_rate, features)
        data_path = get_data_path(bench_config, "held_out.vw")
        logits_path = model_path.with_suffix(".logits")
        run_python(*vowpal_wabbit.get_predict_arguments(data_path, model_path, logits_path))
        y = load_held_out_labels(bench_config)
        return compute_mean_loss(y, np.loadtxt(logits_path)), learning_rate

    def find_best_trial():
        return min(map(run_trial, vowpal_wabbit.LEARNING_RATES))

    key = f"click-log-{features}-{get_peer_version('vowpalwabbit')}-scale{bench_config.scale}"
    return get_or_compute(bench_config, "vowpalwabbit", key, find_best_trial)


@pytest.mark.parametrize(
    "file_format, features, implementation",
    [
        params
        for case in TARGETS
        for params in make_params(*case, peers=["vowpalwabbit"], backends=FAST_BACKENDS)
    ],
)
def test_one_pass_from_click_log(
    timer, bench_config, tmp_path, file_format, features, implementation
):
    load_held_out_labels(bench_config)
    model_path = tmp_path / "model"
    speedup = TARGETS[file_format, features]
    timer.result.target = Target(speedup, speedup)
    if implementation == "vowpalwabbit":
        loss, learning_rate = tune_vw(bench_config, model_path, features)
        get_data_path(bench_config, "training.vw").read_bytes()  # fills the page cache
        timer.measure(
            partial(train_vw, bench_config, model_path, learning_rate, features), math.inf
        )
        timer.result.note = f"held-out loss {loss:.4f}, -l {learning_rate}"
        return

    def run_command(command, name, *flags):
        data_path = get_data_path(bench_config, name)
        return run_python(
            "-m", "fastlogit", command, data_path, "--model", model_path, "-q", *flags
        )

    flags = "--label", "click", "--epochs", 1, *(CROSS_FLAGS if features == "crosses" else ())
    timer.measure(partial(run_command, "train", f"training.{file_format}", *flags))
    loss = json.loads(run_command("evaluate", "held_out.parquet", "--json"))["log_loss"]
    timer.result.note = f"held-out loss {loss:.4f}"
    if get_peer_version("vowpalwabbit") and bench_config.is_full_size:
        assert loss <= tune_vw(bench_config, tmp_path / "peer", features)[0]
