"""Each error is one line that names its cause, and changes no file."""

import os
from pathlib import Path

import pytest
from support.command_line import QUICK_FM

import fastlogit as fl
from fastlogit._jobs.labels import MAX_CLASSES

VALID = "1 1:1\n0 2:1\n" * 10
FILES = {
    "a.svm": VALID,
    "b.svm": VALID,
    "data.png": VALID,
    "empty": "",
    "third_class": "7 1:1\n" + VALID,
    "signs": VALID + "-1 1:1\n",
    "prices": VALID + "2.5 1:1\n",
    "soft": "0.25 1:1\n-1 1:1\n",
    "ones": "1 1:1\n" * 3,
    "nan": VALID + "1 1:nan\n",
    "unlabeled": "1:1 7:1\n",
    "duplicate": "1 1:1 1:1\n",
    "wide": "1 99999999999:1\n",
    "zero_weights": "1:0 1:1\n0:0 2:1\n",
}
ERROR_CASES = [
    ("train absent --model m", "absent: No such file"),
    ("train . --model m", "Is a directory"),
    ("train empty --model m", "there are no rows in empty"),
    ("train empty --model m --epochs 1", "there are no rows in empty"),
    ("train empty --model m --type exact", "there are no rows in empty"),
    (
        "train third_class --model m",
        "third_class, line 1: label 7 is the rarest of more than two classes",
    ),
    ("train signs --model m --epochs 1", "-1 (1 row), 0 (10 rows), 1 (10 rows)"),
    ("train signs --model m --type exact", "signs, line 21: label -1"),
    ("train prices --model m --multiclass", "prices, line 21: label 2.5 is neither a class"),
    ("train soft --model m", "line 1: label 0.25 is a soft label"),
    ("train ones --model m --epochs 1", "needs two classes, but found only 1 (3 rows)"),
    ("train a.svm nan --model m", "nan, line 21: '1:nan' needs a value"),
    (
        "train unlabeled --model m",
        "pass --weights if it is label:weight, or --no-labels (predict only)",
    ),
    ("train duplicate --model m", "pass --sum-duplicates to"),
    ("train wide --model m", "pass --n-features to allow more columns, and --hashed if"),
    ("train a.svm --model m --n-features 2", "--n-features 2; pass --drop-extra-columns to"),
    ("train a.svm --model m --hashed", "--hashed needs --n-features"),
    ("train a.svm --model m --hashed --n-features 9 --one-based", "omit --one-based"),
    ("train zero_weights --model m --weights --epochs 1", "every row has weight 0"),
    ("train - - --model m", "only once"),
    # Outputs
    ("train a.svm --model a.svm", "refusing to overwrite a.svm"),
    ("train a.svm --model b.svm", "refusing to overwrite b.svm"),
    ("train a.svm --model link", "refusing to overwrite link"),
    ("train a.svm empty --model empty", "refusing to overwrite empty"),
    ("train a.svm --model m --plot data.png", "would overwrite data.png"),
    ("train a.svm --model m --plot b.svm", "ends in .png"),
    ("train a.svm --model m.png --plot m.png", "the same file"),
    ("train a.svm --model absent/m", "absent/m: No such file"),
    ("train a.svm --model .", "not a regular file"),
    ("train a.svm --model -", "needs a file name"),
    ("train a.svm --model new/", "needs a file name, got 'new/'"),
    ("train a.svm --model m --temp-dir absent", "not a directory"),
    # Settings
    ("train a.svm", "required: --model"),
    ("train a.svm --model m --epochs 0", "--epochs: expected an integer from 1"),
    ("train a.svm --model m --offset nan", "--offset: expected a finite number"),
    ("train a.svm --model m --class-weight 5", "LABEL:WEIGHT"),
    ("train a.svm --model m --class-weight 2:1", "class_weight has keys [2]"),
    ("train a.svm --model m --l1-ratio 2", "--l1-ratio: expected a number from 0 to 1"),
    ("train a.svm --model m --half-life 0", "--half-life: expected a finite positive number"),
    (
        "train a.svm --model m --alpha best",
        "--alpha: expected a finite non-negative number or auto",
    ),
    ("train a.svm --model m --threads 5000", "threads must be"),
    ("train a.svm --model m -C 1", "--C does not apply to --type sgd"),
    ("train a.svm --model m --factors 2", "--factors does not apply to --type sgd"),
    ("train a.svm --model m --type exact --alpha 1", "--alpha does not apply to --type exact"),
    ("train a.svm --model m --type exact --resume", "--resume does not apply to --type exact"),
    ("train a.svm --model m --type fm --multiclass", "--multiclass does not apply to --type fm"),
    ("train a.svm --model m --validation-offset 1", "needs --validation"),
    ("train a.svm --model m --validation signs", "line 21: label -1 is not among the model's"),
    ("train a.svm --model m --validation empty", "no rows in empty"),
    ("train - --model m --resume", "--resume needs regular files"),
    ("train a.svm --model m --optimizer sgd --learning-rate 1e300", "training diverged"),
    # Models
    ("train signs --model m --init-model m", "label -1 is not among the model's classes, [0, 1]"),
    ("train a.svm --model m --init-model m --type fm", "--type fm conflicts with m"),
    ("train a.svm --model m --init-model m --type exact", "--type exact conflicts with m"),
    ("train a.svm --model m --init-model exact --type exact", "--init-model does not apply"),
    ("train a.svm --model m --init-model fm --factors 2", "--factors 2 conflicts with fm"),
    ("train a.svm --model m --init-model m --factors 2", "--factors does not apply"),
    ("predict a.svm --model b.svm", "b.svm is not a fastlogit model file"),
    ("predict a.svm --model truncated", "truncated is a damaged model file"),
    ("predict unlabeled --model m", "--no-labels"),
    ("predict unlabeled --model m --no-labels --weights", "so it conflicts with --no-labels"),
    (
        "evaluate third_class --model m",
        "third_class, line 1: label 7 is not among the model's classes",
    ),
    ("evaluate empty --model m", "no rows in empty"),
    ("evaluate zero_weights --model m --weights", "weight"),
    ("info truncated", "truncated is a damaged model file"),
    ("export m a.svm", "refusing to overwrite a.svm"),
    ("export m m", "would lose its training state"),
    ("export m -", "needs a file name"),
    ("export truncated n", "truncated is a damaged model file"),
    ("evaluate a.svm --model m --plot data.png", "would overwrite data.png"),
    ("info absent", "absent: No such file"),
    ("info", "required"),
]


@pytest.fixture
def files(shell):
    for name, text in FILES.items():
        Path(name).write_text(text)
    os.symlink("a.svm", "link")
    shell("train a.svm --model m --epochs 1")
    Path("truncated").write_bytes(Path("m").read_bytes()[:-100])


@pytest.mark.parametrize("command, cause", ERROR_CASES, ids=[command for command, _ in ERROR_CASES])
def test_error_message(shell, files, command, cause):
    for kind in ("exact", "fm"):
        if f"--init-model {kind}" in command:
            shell(f"train a.svm --model {kind} --type {QUICK_FM if kind == 'fm' else kind}")
    assert cause in shell.error(command)


@pytest.mark.parametrize("estimator_class", [fl.FMClassifier, fl.LogisticSGD])
def test_overflowing_logit_is_never_printed(shell, estimator_class):
    model = estimator_class(random_state=0).partial_fit([[1, 2], [2, 5]], [0, 1])
    model.coef_ = [1e10, -1e10]
    fl.save(model, "m")
    Path("huge").write_text("1 0:1\n1 0:1e308 1:1e308\n")
    for command in ("predict", "evaluate"):
        assert "huge, line 2: the values are so large" in shell.error(f"{command} huge --model m")


def test_damaged_or_empty_model_may_be_replaced(shell, files):
    for name in ("truncated", "empty"):
        shell(f"train a.svm --model {name}")
        assert shell.json(f"info {name}")["classes"] == [0, 1]


def test_class_count_has_a_limit(shell):
    Path("ids").write_text("".join(f"{k} 1:1\n" for k in range(MAX_CLASSES + 1)))
    assert "limit of 10000 classes" in shell.error("train ids --model m --multiclass")
    assert "and 9989 more" in shell.error("train ids --model m")


def test_warning_is_one_line(shell, files):
    shell("train a.svm --model m --type exact -C inf -q")
    assert shell.progress.startswith("fastlogit: warning: the classes are separable")
    assert shell.progress.count("\n") == 1
