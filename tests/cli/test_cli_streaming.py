"""Training on files larger than the buffer, and resuming after a kill."""

import gzip
import io
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.metrics import log_loss
from support.command_line import make_clicks, run_until_checkpoint, write_libsvm

import fastlogit as fl

pytestmark = pytest.mark.slow

TRAIN = "train a.svm --model m --buffer-mb 1"  # which holds 2,730 rows
ROW_COUNT = 30_000


def make_training_set(n_classes=2):
    return make_clicks(ROW_COUNT, n_classes)


def compute_held_out_loss(model, n_classes=2):
    X, y = make_clicks(20_000, n_classes, seed=1)
    return log_loss(y, model.predict_proba(X[:, : model.n_features_in_]))


ORDERS = {
    "mixed": lambda y: np.arange(y.size),
    "sorted": lambda y: y.argsort(stable=True),
    "reversed": lambda y: (-y).argsort(stable=True),
    "sorted_days": lambda y: np.lexsort((y, np.arange(y.size) // 7000)),
    "late_positives": lambda y: np.argsort((y == 1) & (np.arange(y.size) % 2 == 0), stable=True),
}


@pytest.mark.parametrize(
    "order, flags, kind, n_classes",
    [(order, "--epochs 1", "LogisticSGD", 2) for order in ORDERS]
    + [
        ("sorted", "", "LogisticSGD", 2),
        ("sorted", "--type fm --epochs 1", "FMClassifier", 2),
        ("sorted", "--multiclass --epochs 1", "LogisticSGD", 3),
    ],
)
def test_any_order_trains_as_well_as_a_fit_in_memory(shell, order, flags, kind, n_classes):
    X, y = make_training_set(n_classes)
    rows = ORDERS[order](y)
    write_libsvm("a.svm", X[rows], y[rows])
    shell(f"{TRAIN} {flags}")
    assert ("temporary file" in shell.progress) == (order != "mixed")
    one_pass = {"max_iter": 1, "tol": None} if "--epochs" in flags else {}
    in_memory = getattr(fl, kind)(random_state=0, **one_pass).fit(X, y)
    streamed = fl.load("m")
    # Over seeds, the ratio after one epoch has a mean of 1 and a standard deviation of 0.0015.
    assert compute_held_out_loss(streamed, n_classes) < 1.006 * compute_held_out_loss(
        in_memory, n_classes
    )
    assert shell.json("info m")["rows_trained_on"] == ROW_COUNT * streamed.n_iter_
    assert sorted(os.listdir()) == ["a.svm", "m"]


def test_concatenated_copies_of_a_file_do_not_remove_the_penalty(shell):
    X, y = make_clicks(6000)
    write_libsvm("a.svm", X, y)
    shell(f"{TRAIN} --epochs 1")
    single = fl.load("m")
    Path("a.svm").write_text(Path("a.svm").read_text() * 5)
    shell(f"{TRAIN} --epochs 1")
    assert compute_held_out_loss(fl.load("m")) < 1.02 * compute_held_out_loss(single)


@pytest.mark.parametrize("seed", range(2))
def test_one_epoch_on_a_file_sorted_by_a_feature_is_as_if_shuffled(shell, seed):
    """The effect of feature 1 depends on feature 0, so the last rows alone mislead."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(30_000, 3)).round(3)
    y = 1 * (X[:, 1] * (0.3 + np.sign(X[:, 0])) + X[:, 2] / 2 + rng.logistic(size=len(X)) > 0)
    losses = []
    for rows in np.arange(20_000), X[:20_000, 0].argsort(stable=True):
        write_libsvm("a.svm", sp.csr_array(X[rows]), y[rows])
        shell(f"{TRAIN} --epochs 1")
        losses.append(log_loss(y[20_000:], fl.load("m").predict_proba(X[20_000:])))
    assert losses[1] < 1.003 * losses[0]


@pytest.mark.parametrize(
    "flags, uses_spill_file",
    [
        ("--epochs 1", False),
        ("--epochs 1 --batch-size 8192", False),
        ("--epochs 3", True),
        ("--epochs 1 --multiclass", True),
    ],
)
def test_rare_class_is_calibrated(shell, flags, uses_spill_file):
    X, common = make_clicks(60_000)
    rng = np.random.default_rng(0)
    logits = X @ rng.normal(0, 0.3, X.shape[1])
    is_rare = rng.random(logits.size) < fl.sigmoid(logits - logits.mean() - 6.1)  # 0.3%
    write_libsvm("a.svm", X, np.where(is_rare, 2, common if "multiclass" in flags else 0))
    shell(f"{TRAIN} {flags}")
    assert ("temporary file" in shell.progress) == uses_spill_file
    assert fl.load("m").predict_proba(X)[:, -1].mean() == pytest.approx(is_rare.mean(), rel=0.1)


SOURCES = {
    "memory": "--buffer-mb 64",
    "memory_one_epoch": "--buffer-mb 64 --epochs 1",
    "stream": "--epochs 1",
    "spill_file": "--epochs 3",
}


@pytest.mark.parametrize("source", SOURCES)
def test_half_life_forgets_old_rows(shell, source):
    """The last 6 half-lives follow the held-out distribution, and earlier rows are permuted."""
    X, y = make_training_set()
    write_libsvm("a.svm", X, np.append(np.roll(y[:18_000], 1), y[18_000:]))
    shell(f"{TRAIN} {SOURCES[source]} --half-life 2000")
    assert ("temporary file" in shell.progress) == (source == "spill_file")
    # An exponential window has the effective size of 2 / ln 2 half-lives.
    recent = fl.LogisticRegression().fit(X[-5770:], y[-5770:])
    assert compute_held_out_loss(fl.load("m")) < 1.03 * compute_held_out_loss(recent)
    shell(f"{TRAIN} {SOURCES[source]}")
    assert compute_held_out_loss(fl.load("m")) > 1.08 * compute_held_out_loss(recent)


@pytest.fixture(scope="module")
def best_exact_loss():
    models = (fl.LogisticRegression(C).fit(*make_training_set()) for C in 2.0 ** np.arange(-4, 3))
    return min(map(compute_held_out_loss, models))


@pytest.mark.parametrize("source", SOURCES)
def test_auto_alpha_is_within_one_percent_of_the_best(shell, best_exact_loss, source):
    write_libsvm("a.svm", *make_training_set())
    summary = shell.json(f"{TRAIN} {SOURCES[source]} --alpha auto")
    model = fl.load("m")
    assert summary["alpha"] == model.alpha_ and model.alpha == "auto"
    assert compute_held_out_loss(model) < 1.01 * best_exact_loss


@pytest.mark.parametrize(
    "row_count, flags, n_classes",
    [
        (1, "", 2),
        (200, "", 2),
        (200, "--type fm", 2),
        (200, "", 3),
        (6000, "", 2),
        (200, "--epochs 3", 2),
        (6000, "--epochs 3", 2),
    ],
)
def test_init_model_keeps_an_exact_model(shell, row_count, flags, n_classes):
    exact = fl.LogisticRegression().fit(*make_training_set(n_classes))
    fl.save(exact, "exact")
    write_libsvm("a.svm", *make_clicks(row_count, n_classes, seed=2))
    summary = shell.json(f"{TRAIN} --init-model exact --zero-based {flags}")
    assert summary["model"] == ("FMClassifier" if "fm" in flags else "LogisticSGD")
    model = fl.load("m")
    assert not np.array_equal(model.coef_, exact.coef_)
    assert compute_held_out_loss(model, n_classes) < 1.003 * compute_held_out_loss(exact, n_classes)


@pytest.mark.parametrize("source", SOURCES)
def test_disjoint_validation_file_is_refused_before_training(shell, source):
    write_libsvm("a.svm", *make_clicks(9000))
    write_libsvm("shared.svm", *make_clicks(100, seed=1))
    write_libsvm("v.svm", *make_clicks(100, seed=1), first_index=1000)
    flags = "--validation shared.svm --validation v.svm --checkpoint-every 0"
    message = shell.error(f"{TRAIN} {SOURCES[source]} {flags}")  # so no checkpoint was written
    assert "--validation v.svm shares no feature with the model" in message


def test_validation_features_may_come_from_a_late_buffer_or_the_initial_model(shell):
    write_libsvm("a.svm", *make_clicks(9000))
    write_libsvm("v.svm", *make_clicks(100, seed=1), first_index=1000)
    shell("train a.svm v.svm --model first --buffer-mb 1 --epochs 1 --validation v.svm")
    assert shell.json(f"{TRAIN} --init-model first --validation v.svm")["validation_loss"] > 0


@pytest.mark.parametrize("flags", ["--epochs 1", "--epochs 3", "--epochs 1 --class-weight 1:0.1"])
def test_weights_hold_across_buffers(shell, flags):
    """2% positives, with a tenth of the negatives kept. Some buffers have no weight at all."""
    negative, positive = (
        ("0:1 1:1\n", "1:1 1:1\n") if "class" in flags else ("0:10 1:1\n", "1 1:1\n")
    )
    rows = [negative] * 19_600 + [positive] * 4000
    np.random.default_rng(0).shuffle(rows)
    Path("a.svm").write_text("".join(rows[:9000] + ["1:0 1:1\n"] * 14_000 + rows[9000:]))
    shell(f"{TRAIN} --weights {flags}")
    assert shell.predict("a.svm --weights --model m")[0] == pytest.approx(0.02, rel=0.05)
    assert shell.json("info m")["rows_trained_on"] == len(rows) * fl.load("m").n_iter_


@pytest.mark.parametrize("flags", ["--epochs 1", "--epochs 2 --type fm", "--epochs 2 --no-shuffle"])
def test_columns_first_seen_late_are_learned(shell, flags):
    Path("a.svm").write_text("0 1:1\n1 1:1\n" * 10_000 + "0 70000:2.5\n1 90000:1\n" * 500)
    shell(f"{TRAIN} {flags}")
    early, *_, low, high = shell.predict("a.svm --model m")
    assert low < 0.1 and early == pytest.approx(0.5, abs=0.05) and high > 0.9


def test_invalid_label_in_a_late_buffer_leaves_the_old_model(shell):
    write_libsvm("a.svm", *make_training_set())
    shell(f"{TRAIN} --epochs 1")
    with open("a.svm", "a") as file:
        file.write("11 1:1\n")
    assert f"a.svm, line {ROW_COUNT + 1}: label 11" in shell.error(f"{TRAIN} --epochs 1")


def test_later_epochs_do_not_parse_again(shell, monkeypatch):
    def record_open(path, *arguments, **options):
        if str(path).endswith(".svm"):
            opened.append(path)
        return io.open(path, *arguments, **options)  # noqa: UP020

    write_libsvm("a.svm", *make_clicks(9000))
    write_libsvm("v.svm", *make_clicks(3000, seed=1))
    opened = []
    monkeypatch.setattr("builtins.open", record_open)
    summary = shell.json(f"{TRAIN} --epochs 3 --validation v.svm")
    assert summary["epochs"] == 3 and sorted(opened) == ["a.svm", "v.svm"]
    loss = shell.json("evaluate v.svm --model m")["log_loss"]
    assert summary["validation_loss"] == pytest.approx(loss)


@pytest.mark.parametrize("epochs", [1, 2])
def test_model_does_not_depend_on_the_text_format(shell, monkeypatch, epochs):
    write_libsvm("a.svm", *make_clicks(9000))
    shell(f"{TRAIN} --epochs {epochs}")
    text = Path("a.svm").read_text()
    lines = text.replace(":1.0", ":1").splitlines()
    Path("b.svm").write_text("\ufeff# saved\r\n" + "\r\n\r\n".join(lines[:4000]), encoding="utf-8")
    Path("c.gz").write_bytes(gzip.compress(" \n".join(lines[4000:]).encode(), 1))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    for files in ["b.svm c.gz", "-"][:epochs]:  # one pass over a stream uses the temporary file
        shell(f"train {files} --model n --buffer-mb 1 --epochs {epochs}")
        assert Path("n").read_bytes() == Path("m").read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and sets RLIMIT_DATA")
def test_file_three_times_the_memory_limit(shell, run_python):
    limit = 24 << 20
    write_libsvm("a.svm", *make_training_set())
    lines = Path("a.svm").read_bytes().splitlines(keepends=True)
    with open("large.svm", "wb") as file:
        for label in b"01":
            rows = b"".join(line for line in lines if line[0] == label)
            file.writelines([rows] * (3 * limit // os.path.getsize("a.svm") + 1))
    # Compiling needs more than the limit, so this too must spill and take large and small steps.
    Path("start.svm").write_bytes(b"".join(lines) * (limit // 8 // os.path.getsize("a.svm") + 2))
    output = run_python(f"""
        import re, resource
        import fastlogit as fl
        from fastlogit._cli.main import main

        flags = "--model m --buffer-mb 8 --epochs 2 --batch-size 8192 --threads 1".split()
        assert main(["train", "start.svm", *flags]) == 0  # loads the libraries and kernels
        fl.set_config(threads=1)  # with more, reading a large file would compile another kernel
        used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
        resource.setrlimit(resource.RLIMIT_DATA, (used + {limit}, used + {limit}))
        print(main(["train", "large.svm", *flags, "-q"]))
        try:
            fl.load_libsvm("large.svm")
        except MemoryError:
            print("too large to load")
    """)
    assert output.endswith("0\ntoo large to load\n")
    assert compute_held_out_loss(fl.load("m")) < 1.003 * compute_held_out_loss(
        fl.LogisticSGD().fit(*make_training_set())
    )
    os.remove("large.svm")


def test_full_disk_names_the_temporary_file(shell, monkeypatch):
    class FullFile(io.BytesIO):
        def write(self, _):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: FullFile())
    write_libsvm("a.svm", *make_clicks(6000))
    assert "(see --temp-dir): No space left" in shell.error(TRAIN)


@pytest.mark.parametrize(
    "order, flags",
    [
        ("mixed", "--epochs 1 --buffer-mb 1 --optimizer sgd"),
        ("late_positives", "--epochs 1 --buffer-mb 1"),
        ("sorted", "--epochs 2 --buffer-mb 1 --type fm --class-weight balanced"),
        ("sorted", "--buffer-mb 1 --tol 0.05 --init-model first --epochs 9 --alpha 0.001"),
        ("sorted", "--validation v.svm --offset 0.5"),
    ],
)
def test_resuming_after_every_buffer_gives_the_uninterrupted_model(shell, order, flags):
    X, y = make_clicks(9000)
    rows = ORDERS[order](y)
    write_libsvm("a.svm", X[rows], y[rows])
    write_libsvm("v.svm", *make_clicks(500, seed=1))
    shell("train v.svm --model first")
    shell(f"train a.svm --model uninterrupted {flags}")
    interruption_count = 0
    while run_until_checkpoint(shell, f"train a.svm --model m {flags} --resume"):
        assert not os.path.exists("m") and interruption_count < 50
        interruption_count += 1
    assert interruption_count >= 4 and "resuming in epoch" in shell.progress
    assert Path("m").read_bytes() == Path("uninterrupted").read_bytes()
    assert not os.path.exists("m.checkpoint")


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_resuming_after_a_kill_in_the_middle_of_a_checkpoint(shell, run_python):
    write_libsvm("a.svm", *make_training_set())
    shell(f"{TRAIN} --epochs 2")
    output = run_python(f"""
        import contextlib, itertools, os, signal, sys
        from pathlib import Path
        import fastlogit._cli.train
        from fastlogit._cli.main import main

        command = "{TRAIN} --epochs 3".split()
        old = Path("m").read_bytes()
        if not os.fork():
            calls = itertools.count()
            os.fsync = lambda _: next(calls) == 30 and os.kill(os.getpid(), signal.SIGKILL)
            main([*command, "--checkpoint-every", "0"])
        assert os.WTERMSIG(os.wait()[1]) == signal.SIGKILL
        assert Path("m").read_bytes() == old and list(Path().glob(".*.draft"))
        with contextlib.redirect_stderr(sys.stdout):
            main([*command, "--resume"])
        main([*command, "--model", "uninterrupted"])
    """)
    assert "resuming in epoch 2" in output
    assert Path("m").read_bytes() == Path("uninterrupted").read_bytes()
    assert not list(Path().glob(".*.draft"))


def test_resume_refuses_changed_inputs_and_settings(shell):
    for name in ("a.svm", "v.svm"):
        write_libsvm(name, *make_clicks(9000))
    shell("train v.svm --model first --epochs 1")
    command = f"{TRAIN} --validation v.svm --init-model first --threads 1"
    assert run_until_checkpoint(shell, command)
    for flag, cause in {
        "--alpha 0.1": "--alpha was omitted, and is now 0.1",
        "--buffer-mb 2": "--buffer-mb was 1, and is now 2",
        "--no-shuffle": "--no-shuffle has changed",
        "--weights": "--weights has changed",
        "--threads 2": "--threads was 1, and is now 2",
        "--validation a.svm": "--validation has changed",
        "--init-model m.checkpoint": "--init-model has changed",
    }.items():
        assert f"cannot resume from m.checkpoint: {cause}" in shell.error(
            f"{command} --resume {flag}"
        )
    text = Path("a.svm").read_text()
    status = os.stat("a.svm")
    Path("a.svm").write_text(text[:-2] + "1\n")  # in rows not yet read, at the same size and time
    os.utime("a.svm", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "the training data has changed" in shell.error(f"{command} --resume")
    Path("a.svm").write_text(text)  # a fresh copy is no change
    shell(f"{command} --resume")
    assert "resuming in epoch 1, buffer 2" in shell.progress
