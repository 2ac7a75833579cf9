"""Memory follows the entries of the files, and not their largest index or their class count."""

import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics
from support.command_line import QUICK_FM, make_clicks, write_libsvm

import fastlogit as fl

pytestmark = pytest.mark.slow

CLEAR_REFS = Path("/proc/self/clear_refs")
TYPES = ["--type sgd", f"--type {QUICK_FM}", "--type exact", "--multiclass"]


def read_peak_rss():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def write_with_outlier_index(index, flags):
    write_libsvm("a.svm", *make_clicks(100, 3 if "multiclass" in flags else 2))
    with open("a.svm", "a") as file:
        file.write(f"1 3:1 {index}:1\n")


@pytest.mark.skipif(not CLEAR_REFS.exists(), reason="needs /proc to reset the peak RSS")
@pytest.mark.parametrize(
    "index, flags", [(200_000_000, "--type sgd"), *((20_000_000, flags) for flags in TYPES[1:])]
)
def test_outlier_index_costs_little_memory(shell, index, flags):
    def run_commands(index):
        write_with_outlier_index(index, flags)
        shell(f"train a.svm --model m {flags}")
        assert shell.predict("a.svm --model m").shape[0] == 101
        assert shell.json("evaluate a.svm --model m")["accuracy"] > 0.5
        assert shell.json("info m")["columns"] == index + 1
        shell("train a.svm --model updated --init-model m")

    run_commands(1_000_000)  # compiles the kernels
    CLEAR_REFS.write_text("5")
    before = read_peak_rss()
    run_commands(index)
    assert read_peak_rss() - before < 50 << 20  # one float64 a column would take 160 MB
    assert Path("m").stat().st_size < 1 << 20


@pytest.mark.parametrize("flags", TYPES)
def test_index_past_the_limit_names_its_line_in_training_only(shell, flags):
    write_with_outlier_index(2, flags)
    shell(f"train a.svm --model m {flags}")
    write_with_outlier_index(2_000_000_000, flags)
    message = shell.error(f"train a.svm --model m {flags}")
    assert "a.svm, line 101: '2000000000:1' has an index past the limit" in message
    assert shell.predict("a.svm --model m").shape[0] == 101
    assert shell.json("evaluate a.svm --model m")["rows"] == 101


def write_multiclass_rows(name, row_count, n_classes):
    rng = np.random.default_rng(0)
    y = rng.permutation(row_count) % n_classes
    noise = rng.integers(20, 40, row_count)
    Path(name).write_text("".join(map("{} {}:1 {}:1\n".format, y, y % 20, noise)))


def measure_peak_allocation(function, *arguments):
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_multiclass_memory_does_not_grow_with_rows_times_classes(shell):
    """The rows fit the buffer, and one array of all their logits would take 240 MB."""
    train = "train a.svm --model m --multiclass --buffer-mb 32 --epochs 1"
    commands = f"{train} --validation a.svm", "evaluate a.svm --model m"
    write_multiclass_rows("a.svm", 1000, 500)
    for command in commands:  # compiles the kernels
        shell(command)
    write_multiclass_rows("a.svm", 60_000, 500)
    for command in commands:
        assert measure_peak_allocation(shell, command) < 200 << 20


def test_evaluate_in_batches_matches_scikit_learn(shell):
    write_multiclass_rows("a.svm", 12_000, 100)  # three batches
    shell("train a.svm --model m --multiclass --epochs 1")
    X, y = fl.load_libsvm("a.svm")
    probabilities = fl.load("m").predict_proba(X)
    result = shell.json("evaluate a.svm --model m")
    assert_allclose(result["log_loss"], metrics.log_loss(y, probabilities))
    assert_allclose(result["auc"], metrics.roc_auc_score(y, probabilities, multi_class="ovr"), 1e-4)
    assert result["accuracy"] == np.mean(probabilities.argmax(axis=1) == y)
