"""Whether a file's indices match a model: the index base, and files that share no feature."""

import io
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from support.command_line import QUICK_FM, make_clicks, write_libsvm

import fastlogit as fl
from fastlogit._io.chunks import CHUNK_BYTES
from fastlogit._jobs.scoring import MAX_BATCH_OUTPUTS

COMMANDS = ["predict {} --model m", "evaluate {} --model m", "train {} --init-model m --model n"]
CHUNK_BREAK = "#" * CHUNK_BYTES + "\n"  # the rows after it are in another chunk
ESTIMATORS = [fl.LogisticSGD, fl.FMClassifier, fl.LogisticRegression]

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def make_dense_rows(row_count=200):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 3))
    return sp.csr_array(X), (X @ [3, -3, 3] + rng.logistic(size=row_count) > 0).astype(int)


def save_model(X, y, estimator_class=fl.LogisticSGD, **settings):
    if estimator_class is not fl.LogisticRegression:
        settings |= {"max_iter": 1, "tol": None}
    model = estimator_class(random_state=0, **settings).fit(X, y)
    fl.save(model, "m")
    return model


def assert_predicts(shell, arguments, model, X):
    assert_allclose(shell.predict(f"{arguments} --model m"), model.predict_proba(X)[:, 1])


@pytest.mark.parametrize("estimator_class", ESTIMATORS)
@pytest.mark.parametrize(
    "make_rows", [make_dense_rows, lambda: make_clicks(600)], ids=["dense", "wide"]
)
def test_python_model_on_one_based_file_requires_flag(shell, estimator_class, make_rows):
    X, y = make_rows()
    model = save_model(X, y, estimator_class)
    write_libsvm("a.svm", X, y, first_index=1)
    for command in COMMANDS[: 2 if estimator_class is fl.LogisticRegression else 3]:
        assert "Pass --one-based if" in shell.error(command.format("a.svm"))
        shell(command.format("a.svm --one-based"))
    assert_predicts(shell, "a.svm --one-based", model, X)


@pytest.mark.parametrize("estimator_class", ESTIMATORS)
@pytest.mark.parametrize(
    "make_rows", [make_dense_rows, lambda: make_clicks(600)], ids=["dense", "wide"]
)
@pytest.mark.parametrize("first_index", [0, 1])
def test_python_model_needs_no_flag_on_file_read_with_defaults(
    shell, estimator_class, make_rows, first_index
):
    write_libsvm("a.svm", *make_rows(), first_index=first_index)
    X, y = fl.load_libsvm("a.svm")
    model = save_model(X, y, estimator_class)
    assert_predicts(shell, "a.svm", model, X)
    assert shell.json("evaluate a.svm --model m")["accuracy"] == pytest.approx(model.score(X, y))
    if estimator_class is not fl.LogisticRegression:
        shell("train a.svm --init-model m --model n")
        assert fl.load("n").read_options_["one_based"] is False


def test_rare_new_features_do_not_require_flag(shell):
    """As in text: index 1 is frequent, and each other index is new and follows a trained one."""
    Path("a.svm").write_text("".join(f"{k % 2} 1:1 {4 * k + 3}:1\n" for k in range(21)))
    Path("b.svm").write_text("".join(f"{k % 2} 1:1 {4 * k + 4}:1\n" for k in range(19)))
    X, y = fl.load_libsvm("a.svm")
    model = save_model(X, y, fl.LogisticRegression, fit_intercept=False)
    assert_predicts(shell, "b.svm", model, fl.load_libsvm("b.svm", n_features=X.shape[1])[0])


def test_file_without_first_and_last_index_requires_flag(shell):
    model = save_model(*make_dense_rows())
    Path("a.svm").write_text("1 1:1\n0 2:1\n")
    for command in COMMANDS:
        assert "or --zero-based if" in shell.error(command.format("a.svm"))
        shell(command.format("a.svm --zero-based"))
    assert_predicts(shell, "a.svm --zero-based", model, np.eye(3)[1:])
    assert_predicts(shell, "a.svm --one-based", model, np.eye(3)[:2])


def test_zero_first_coefficient_does_not_hide_one_based_file(shell):
    X, y = make_dense_rows()
    model = fl.LogisticRegression().fit(X, y)
    model.coef_[0, 0] = 0
    fl.save(model, "m")
    write_libsvm("a.svm", X, y, first_index=1)
    assert "--one-based" in shell.error("predict a.svm --model m")
    Path("a.svm").write_text("1 1:1\n" * 20)
    for settings in ({"l1_ratio": 1}, {"l1_ratio": 0, "penalty": "l1"}):
        fl.save(model.set_params(**settings), "m")
        assert "--one-based" in shell.error("predict a.svm --model m")


def test_zero_based_flag_conflicts(shell):
    write_libsvm("a.svm", *make_dense_rows(), first_index=1)
    shell("train a.svm --model m --one-based --epochs 1")
    for command in COMMANDS:
        assert "conflicts with the model" in shell.error(command.format("a.svm --zero-based"))
    for command in (*COMMANDS, "train {} --model n"):
        message = shell.error(command.format("a.svm --zero-based --one-based"))
        assert "--zero-based conflicts with --one-based" in message


def test_predict_withholds_output_until_index_zero(shell, monkeypatch):
    model = save_model(*make_dense_rows())
    text = ("1 1:1\n0 2:1\n" * 50 + CHUNK_BREAK).encode()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text)))
    assert "--one-based" in shell.error("predict - --model m")  # also asserts an empty output
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text + b"1 0:1\n" + text)))
    assert_predicts(shell, "-", model, np.eye(3)[[1, 2] * 50 + [0] + [1, 2] * 50])


@pytest.mark.parametrize("kind", ["sgd", QUICK_FM])
@pytest.mark.parametrize("index", [3, 6, 2**62], ids=["unseen", "past_width", "id"])
def test_file_without_shared_feature_raises(shell, kind, index):
    Path("a.svm").write_text("1 1:1 4:1\n0 2:1 5:1\n" * 20)
    Path("b.svm").write_text(f"1 {index}:1\n0 {index}:2\n" * 20)
    shell(f"train a.svm --model m --type {kind}")
    for command in COMMANDS[: 2 if index == 2**62 else 3]:
        for files in ("b.svm", "b.svm a.svm"):
            assert "b.svm shares no feature with the model" in shell.error(command.format(files))
    assert "b.svm shares no feature" in shell.error("evaluate a.svm b.svm --model m")


def test_one_shared_feature_or_no_entries_is_accepted(shell):
    Path("a.svm").write_text("1 1:1\n0 2:1\n" * 20)
    Path("late.svm").write_text("1 9:1\n" * 50 + CHUNK_BREAK + "1 1:1\n")
    Path("labels.svm").write_text("1\n0\n")
    shell("train a.svm --model m")
    X = np.zeros((55, 3))
    X[52, 1] = 1
    assert_predicts(shell, "labels.svm late.svm labels.svm", fl.load("m"), X)


def test_feature_with_zero_l1_coefficient_is_shared(shell):
    Path("a.svm").write_text("1 1:1\n0 2:1\n" * 20 + "1 3:0.001\n")
    Path("b.svm").write_text("1 3:1\n")
    shell("train a.svm --model m --type exact --l1-ratio 1")
    assert fl.load("m").coef_[0, 3] == 0
    assert_predicts(shell, "b.svm", fl.load("m"), np.eye(4)[3:])


@pytest.mark.slow
def test_predict_batches_keep_row_order_and_line_numbers(shell):
    model = save_model(*make_dense_rows(), fl.FMClassifier)
    repeat_count = MAX_BATCH_OUTPUTS // 6 + 10  # a few rows more than one batch
    text = "1 0:1\n1 1:1\n1 2:1\n" * repeat_count
    Path("a.svm").write_text(text)
    expected = np.tile(model.predict_proba(sp.csr_array(np.eye(3)))[:, 1], repeat_count)
    assert_array_equal(shell.predict("a.svm --model m"), expected)
    Path("a.svm").write_text(text + "1 0:1e308 1:1e308\n")
    assert shell.run("predict a.svm --model m")[0] == 1
    assert f"a.svm, line {3 * repeat_count + 1}: the values are so large" in shell.progress


@pytest.mark.slow
def test_predict_memory_does_not_grow_with_rows_times_classes(shell, monkeypatch):
    class_count = 1000
    row_count = 8000  # their probabilities take 64 MB
    model = fl.LogisticRegression()
    model.classes_ = np.arange(class_count)
    model.coef_ = np.zeros((class_count, 1))
    model.intercept_ = np.r_[1000.0, np.zeros(class_count - 1)]  # keeps the output short
    fl.save(model, "m")
    Path("one.svm").write_text("1 0:1\n")
    Path("a.svm").write_text("1 0:1\n" * row_count)
    shell("predict one.svm --model m")  # compiles the kernels
    with open("output", "w") as output, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", output)
        tracemalloc.start()
        try:
            shell("predict a.svm --model m")
            peak_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert Path("output").stat().st_size == 2 * row_count * class_count
    assert peak_bytes < 40 * 2**20
