"""The commands on files that fit in memory, against the library and scikit-learn."""

import errno
import io
import math
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics
from support.command_line import QUICK_FM, make_clicks, write_libsvm

import fastlogit as fl
from fastlogit._cli import arguments
from fastlogit._cli.float_format import format_probabilities
from fastlogit._estimators.stochastic_settings import get_default_parameters


@pytest.fixture
def data(shell):
    X, y = make_clicks(600)
    X.data = np.random.default_rng(0).integers(1, 9, X.nnz) / 7
    write_libsvm("a.svm", X, y)
    return fl.load_libsvm("a.svm")


@pytest.mark.parametrize(
    "flags, kind, settings",
    [
        ("", "LogisticSGD", {}),
        ("--epochs 1 --seed 3", "LogisticSGD", {"max_iter": 1, "tol": None, "random_state": 3}),
        (
            "--alpha 0.01 --l1-ratio 1 --tol 0.01",
            "LogisticSGD",
            {"alpha": 0.01, "l1_ratio": 1, "tol": 0.01},
        ),
        ("--alpha auto --half-life 200", "LogisticSGD", {"half_life": 200}),
        (
            "--epochs 3 --optimizer sgd",
            "LogisticSGD",
            {"max_iter": 3, "tol": None, "optimizer": "sgd"},
        ),
        ("--type fm --factors 2 --tol 0.1", "FMClassifier", {"n_factors": 2, "tol": 0.1}),
        ("--class-weight balanced", "LogisticSGD", {"class_weight": "balanced"}),
        (
            "--class-weight 1:3 --no-shuffle",
            "LogisticSGD",
            {"class_weight": {1: 3}, "shuffle": False},
        ),
        (
            "--optimizer adam --learning-rate 0.01 --batch-size 50 --no-intercept",
            "LogisticSGD",
            {"optimizer": "adam", "learning_rate": 0.01, "batch_size": 50, "fit_intercept": False},
        ),
        (
            "--type fm --factors 3 --factor-alpha 0.05",
            "FMClassifier",
            {"n_factors": 3, "factor_alpha": 0.05},
        ),
        ("--type exact -C 0.3 --l1-ratio 0.5", "LogisticRegression", {"C": 0.3, "l1_ratio": 0.5}),
    ],
)
def test_commands_match_python_bitwise(shell, data, flags, kind, settings):
    X, y = data
    summary = shell.json(f"train a.svm --model m {flags}")
    assert f"classes: 0 ({sum(y == 0)} rows), 1 ({sum(y == 1)} rows)\n" in shell.progress
    assert summary.items() >= {"model": kind, "classes": [0, 1], "rows": 600}.items()
    model = getattr(fl, kind)(**{"random_state": 0} | settings).fit(X, y)
    p = model.predict_proba(X)[:, 1]
    assert_array_equal(shell.predict("a.svm --model m"), p)
    baseline = metrics.log_loss(y, np.full(600, y.mean()))
    assert shell.json("evaluate a.svm --model m") == pytest.approx(
        {
            "rows": 600,
            "log_loss": metrics.log_loss(y, p),
            "auc": metrics.roc_auc_score(y, p),
            "accuracy": model.score(X, y),
            "baseline_log_loss": baseline,
            "normalized_entropy": metrics.log_loss(y, p) / baseline,
            "predicted_rate": p.mean(),
            "observed_rate": y.mean(),
            "calibration": p.mean() / y.mean(),
        },
        rel=1e-12,
    )
    info = shell.json("info m")
    assert (info["model"], info["columns"]) == (kind, X.shape[1])
    assert info["nonzero_weights"] == np.count_nonzero(model.coef_)
    assert info["intercept"] == model.intercept_.tolist()
    assert sorted(os.listdir()) == ["a.svm", "m"]


def test_text_output(shell, data):
    trained = shell("train a.svm --model m --epochs 2 --quiet")
    assert re.fullmatch(r"model: LogisticSGD\nclasses: 0, 1\n.*epochs: 2\n.*", trained, re.S)
    assert shell.progress == ""
    scores = shell("evaluate a.svm --model m")
    assert re.fullmatch(r"rows: 600\nlog loss: 0\.\d+\n([a-z ]+: [\d.]+\n){7}", scores)
    assert "rows trained on: 1200\n" in shell("info m") == shell("info --model m")


@pytest.mark.parametrize("kind", ["sgd", "exact"])
def test_multiclass_commands_match_scikit_learn(shell, kind):
    X, y = make_clicks(600, n_classes=3)
    write_libsvm("a.svm", X, y := np.array([7, -1, 3])[y])
    assert "pass --multiclass" in shell.error(f"train a.svm --model m --type {kind}")
    summary = shell.json(f"train a.svm --model m --type {kind} --multiclass")
    assert summary["classes"] == [-1, 3, 7]
    p = shell.predict("a.svm --model m")
    assert_array_equal(p, fl.load("m").predict_proba(X[:, : summary["columns"]]))
    scores = shell.json("evaluate a.svm --model m")
    assert scores["log_loss"] == pytest.approx(metrics.log_loss(y, p))
    assert scores["auc"] == pytest.approx(metrics.roc_auc_score(y, p, multi_class="ovr"))
    assert scores["accuracy"] == np.mean(np.array([-1, 3, 7])[p.argmax(axis=1)] == y) > 0.6
    assert "offset needs two classes" in shell.error("predict a.svm --model m --offset 1")


@pytest.mark.parametrize("kind", ["sgd", "exact"])
def test_weighted_soft_labels_equal_repeated_rows(shell, kind):
    Path("grouped.svm").write_text("0.25:4 1:1\n0.75:4 2:1\n1:0 1:1\n" * 50)
    Path("single.svm").write_text(("1 1:1\n0 2:1\n" + "0 1:1\n1 2:1\n" * 3) * 50)
    shell(f"train grouped.svm --weights --model m --type {kind}")
    assert_allclose(shell.predict("grouped.svm --weights --model m")[:2], [0.25, 0.75], atol=0.01)
    grouped = shell.json("evaluate grouped.svm --weights --model m")
    assert grouped | {"rows": 400} == pytest.approx(shell.json("evaluate single.svm --model m"))
    assert grouped["auc"] == grouped["accuracy"] == 0.75


@pytest.mark.parametrize("kind", ["sgd", QUICK_FM, "exact"])
def test_offset_corrects_negative_downsampling(shell, kind):
    Path("sampled.svm").write_text("1 1:1\n" * 200 + "0 1:1\n" * 980)  # 2%, a tenth of the 0s kept
    shell(f"train sampled.svm --model m --type {kind} --offset {math.log(10)}")
    assert_allclose(shell.predict("sampled.svm --model m"), 0.02, rtol=0.05)
    shell(f"train sampled.svm --model m --type {kind}")
    assert_allclose(shell.predict(f"sampled.svm --model m --offset {-math.log(10)}"), 0.02, 0.05)


def test_validation_keeps_the_best_epoch_and_is_plotted(shell, data):
    pytest.importorskip("matplotlib")
    write_libsvm(
        "v.svm", *make_clicks(300, seed=1, n_features=408)
    )  # with columns that training lacks
    held_out = fl.load_libsvm("v.svm", n_features=data[0].shape[1], drop_extra_columns=True)
    summary = shell.json("train a.svm --model m --validation v.svm --plot curve.svg")
    model = fl.LogisticSGD(random_state=0).fit(*data, validation_data=held_out)
    assert summary["epochs"] == model.n_iter_ > np.argmin(model.validation_history_) + 1
    assert_array_equal(fl.load("m").coef_, model.coef_)
    loss = shell.json("evaluate v.svm --model m")["log_loss"]
    assert summary["validation_loss"] == pytest.approx(loss)
    assert "validation" in Path("curve.svg").read_text()
    shifted = shell.json("train a.svm --model m --validation v.svm --validation-offset 1")
    loss = shell.json("evaluate v.svm --model m --offset 1")["log_loss"]
    assert shifted["validation_loss"] == pytest.approx(loss)


@pytest.mark.parametrize("kind", ["sgd", QUICK_FM])
def test_init_model_continues_with_its_settings_and_new_columns(shell, data, kind):
    shell(f"train a.svm --model m --type {kind} --alpha 0.01 --no-shuffle")
    model = fl.load("m")
    X, _ = make_clicks(100, seed=1, n_features=800)
    write_libsvm("b.svm", X, [1] * 100)  # one class is enough now
    assert shell.json("train b.svm --init-model m --model m")["epochs"] == 1
    X = X[:, : X.indices.max() + 1]
    model.widen(X.shape[1]).partial_fit(X, np.ones(100))
    assert_array_equal(shell.predict("b.svm --model m"), model.predict_proba(X)[:, 1])
    assert 3 < shell.json("train a.svm --init-model m --model m --tol 0.01")["epochs"] < 200


@pytest.mark.parametrize("kind", ["sgd", QUICK_FM, "exact"])
def test_unseen_columns_are_ignored(shell, kind):
    Path("a.svm").write_text("1 1:1 5:1\n0 2:1 5:1\n" * 20)
    Path("b.svm").write_text("1:1 5:1\n1:1 3:9 5:1\n1:1 5:1 6:9 99999999999:9\n")
    shell(f"train a.svm --model m --type {kind}")
    p = shell.predict("b.svm --model m --no-labels")
    assert p[0] == p[1] == p[2] > 0.8


@pytest.mark.parametrize(
    "flags, options, conflicts",
    [
        ("", {}, ["--one-based", "--hashed", "--n-features 9"]),
        ("--one-based", {"one_based": True}, ["--hashed"]),
        (
            "--hashed --n-features 64",
            {"hashed": True, "n_features": 64},
            ["--one-based", "--n-features 65"],
        ),
    ],
)
def test_model_stores_its_read_options(shell, data, flags, options, conflicts):
    write_libsvm("a.svm", *data, first_index=1)
    shell(f"train a.svm --model m {flags}")
    shell("train a.svm --model m --init-model m")
    model = fl.load("m")
    X = fl.load_libsvm("a.svm", **options)[0]
    assert (fl.load_libsvm("a.svm", **model.read_options_)[0] != X).nnz == 0
    for repeated in ("", flags):
        p = shell.predict(f"a.svm --model m {repeated}")
        assert_array_equal(p, model.predict_proba(X)[:, 1])
    for flag in conflicts:
        for command in ("predict", "evaluate", "train --init-model m"):
            assert f"{flag} conflicts" in shell.error(f"{command} a.svm --model m {flag}")


def test_model_from_python_uses_the_flags(shell, data):
    X, y = data
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(X.toarray()).add_prefix("x")
    model = fl.LogisticSGD(random_state=np.random.RandomState(0), alpha=np.float32(0.01))
    fl.save(model.fit(frame, np.where(y, "yes\n", "no")), "m")
    write_libsvm("b.svm", X, y, first_index=1)
    assert_allclose(shell.predict("b.svm --model m --one-based"), model.predict_proba(frame)[:, 1])
    assert shell.progress == ""
    assert shell.json("train a.svm --init-model m --model n")["classes"] == ["no", "yes\n"]
    assert shell.json("info m")["settings"]["alpha"] == pytest.approx(0.01)
    assert "classes: no, 'yes\\n'\n" in shell("info m")


def test_standard_input_and_empty_input(shell, data, monkeypatch):
    shell("train a.svm --model m")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("a.svm").read_bytes())))
    shell("train - --model n")
    assert Path("m").read_bytes() == Path("n").read_bytes()
    Path("empty").touch()
    assert shell("predict empty --model m") == ""
    Path("one").write_text("1 3:1\n")
    assert shell.json("evaluate one --model m")["auc"] is None


def test_unbuffered_output_loses_no_rows_to_a_short_write(shell, data, monkeypatch):
    class ShortWriter(io.FileIO):
        def write(self, text):
            return super().write(text[:100])

    shell("train a.svm --model m --epochs 1")
    with ShortWriter("p.txt", "w") as raw, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", io.TextIOWrapper(raw, write_through=True))
        shell("predict a.svm --model m")
    assert Path("p.txt").read_text() == shell("predict a.svm --model m")


def test_probabilities_are_written_exactly():
    rng = np.random.default_rng(0)
    edges = np.concatenate([10.0 ** -np.arange(324), 0.5 ** np.arange(1075)])
    random_bits = rng.integers(0, np.float64(1).view(np.int64), 30_000).view(np.float64)
    p = np.concatenate(
        [edges, np.nextafter(edges, 0), np.nextafter(edges, 1), random_bits, rng.random(30_000)]
    )
    assert list(map(float, bytes(format_probabilities(p[:, None])).splitlines())) == p.tolist()
    samples = np.array([[0, 1, 0.25], [2**-13, 2**-14, 1e-100]])
    assert format_probabilities(samples) == b"0 1 0.25\n0.0001220703125 6.103515625e-05 1e-100\n"


def test_help_has_the_defaults_of_the_estimators(shell):
    text = " ".join(shell("train --help").split())
    defaults = fl.LogisticRegression().get_params() | fl.FMClassifier().get_params()
    flags = arguments.MODEL_FLAGS | arguments.STREAMING_FLAGS
    for name in flags.keys() & defaults.keys() - {
        "tol",
        "class_weight",
        "half_life",
        "shuffle",
        "fit_intercept",
    }:
        documented = re.search(rf" {flags[name]}[ ,].*?default: ([\w.]+)", text)[1]
        assert documented == str(defaults[name])


def test_default_parameters_are_those_of_the_estimators():
    assert get_default_parameters(has_factors=False) == fl.LogisticSGD().get_params()
    assert get_default_parameters(has_factors=True) == fl.FMClassifier().get_params()


@pytest.mark.parametrize("kind", ["sgd", QUICK_FM, "exact"])
def test_model_file_is_that_of_save(shell, data, kind):
    shell(f"train a.svm --model m --type {kind} --tol 0.1")
    fl.save(fl.load("m"), "copy")
    assert Path("copy").read_bytes() == Path("m").read_bytes()


def test_new_columns_drop_the_feature_names_of_the_initial_model(shell):
    frame = pytest.importorskip("pandas").DataFrame({"a": [1, 0], "b": [0, 1]})
    fl.save(fl.LogisticSGD().partial_fit(frame, [0, 1]), "m")
    Path("a.svm").write_text("1 0:1 5:1\n")
    assert shell.json("train a.svm --model m --init-model m")["columns"] == 6


@pytest.mark.parametrize("kind", ["sgd", QUICK_FM, "exact"])
def test_export_predicts_the_same_and_cannot_resume(shell, data, kind):
    shell(f"train a.svm --model m --type {kind} --l1-ratio 1 --tol 0.1")
    summary = shell.json("export m small")
    assert summary["bytes"] == os.path.getsize("small") <= os.path.getsize("m")
    assert shell("predict a.svm --model small") == shell("predict a.svm --model m")
    assert shell.json("info small")["nonzero_weights"] == shell.json("info m")["nonzero_weights"]
    if kind != "exact":
        assert "predict-only" in shell.error("train a.svm --model m --init-model small")


def test_manual_has_every_flag(shell):
    manual = (Path(__file__).parents[2] / "docs" / "command-line.md").read_text()
    helps = "".join(
        shell(f"{name} --help") for name in ("train", "predict", "evaluate", "export", "info")
    )
    assert set(re.findall(r"^  (--[\w-]+)", helps, re.M)) <= set(re.findall(r"--[\w-]+", manual))


@pytest.mark.parametrize("n_classes, offset", [(2, 0.5), (3, None)])
def test_weighted_rows_give_bitwise_the_model_of_fit(shell, n_classes, offset):
    X, y = make_clicks(600, n_classes)
    write_libsvm("a.svm", X, [f"{label}:{row % 4}" for row, label in enumerate(y)])
    flag = f"--offset {offset}" if offset else "--multiclass"
    summary = shell.json(f"train a.svm --model m --weights {flag}")
    rows = fl.load_libsvm("a.svm", has_weights=True)
    expected = fl.LogisticSGD(random_state=0).fit(*rows, offset=offset)
    model = fl.load("m")
    assert_array_equal(model.coef_, expected.coef_)
    assert_array_equal(model.intercept_, expected.intercept_)
    assert model.loss_history_ == expected.loss_history_
    assert summary["alpha"] == model.alpha_ == expected.alpha_


def test_alpha_flag_overrides_the_initial_model(shell, data):
    assert shell.json("train a.svm --model m --alpha 0.001")["alpha"] == 0.001
    assert shell.json("train a.svm --model m --init-model m")["alpha"] == 0.001
    assert shell.json("train a.svm --model m --init-model m --alpha auto")["alpha"] != 0.001
    assert shell.json("info m")["settings"]["alpha"] == "auto"


@pytest.mark.parametrize("kind", ["sgd", QUICK_FM, "exact"])
def test_weights_that_leave_one_class_fit(shell, kind):
    Path("a.svm").write_text("1:1 1:1\n0:0 2:1\n" * 20)
    shell(f"train a.svm --model m --weights --type {kind}")
    assert shell.predict("a.svm --model m --weights").min() > 0.9


def test_model_is_saved_before_the_plot_fails(shell, data, monkeypatch):
    figure = pytest.importorskip("matplotlib.figure")

    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(figure.Figure, "savefig", raise_disk_full)
    assert shell.run("train a.svm --model m --plot curve.png -q")[0] == 1
    assert "curve.png: No space left" in shell.progress and "saved to m" in shell.progress
    shell("train a.svm --model expected")
    assert Path("m").read_bytes() == Path("expected").read_bytes()
