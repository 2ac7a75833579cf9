"""Writes model files, pickles and checkpoints of the imported fastlogit, with expected results.

    python tools/write_model_fixtures.py tests/stored/v2.zip

Run it when a format version is released, and never change the files afterwards. It uses only
interfaces that every release has, so PYTHONPATH may select an older one. tests/test_stored_data.py
reads the archive.
"""

import argparse
import contextlib
import io
import json
import lzma
import pickle
import shutil
import tempfile
import warnings
import zipfile
from pathlib import Path
from unittest import mock

import dask.array as da
import numpy as np
import scipy.sparse as sp
from sklearn.datasets import dump_svmlight_file

import fastlogit as fl
from fastlogit._cli.main import main

ROW_COUNT = 12_000  # models train on the first TRAINING_ROWS, and tests use the others
TRAINING_ROWS = 4000
NUMERIC_RATES = {"ftrl": 0.1, "adagrad": 0.1, "adam": 0.003, "sgd": 0.05}

# name: (estimator, settings, matrix, method). The labels are binary unless the name says otherwise.
MODELS = {
    **{
        f"{optimizer}_{matrix}": ("LogisticSGD", {"optimizer": optimizer}, matrix, "fit")
        for optimizer in NUMERIC_RATES
        for matrix in ("sparse", "large_means")
    },
    **{
        f"{optimizer}_numeric_rate": (
            "LogisticSGD",
            {"optimizer": optimizer, "learning_rate": rate},
            "sparse",
            "partial_fit",
        )
        for optimizer, rate in NUMERIC_RATES.items()
    },
    "ftrl_l1": ("LogisticSGD", {"alpha": 2e-3, "l1_ratio": 1.0}, "sparse", "partial_fit"),
    "adagrad_l1": (
        "LogisticSGD",
        {"alpha": 2e-3, "l1_ratio": 0.5, "optimizer": "adagrad"},
        "sparse",
        "partial_fit",
    ),
    "no_intercept": ("LogisticSGD", {"fit_intercept": False, "average": False}, "sparse", "fit"),
    "streamed": ("LogisticSGD", {}, "large_means", "partial_fit"),
    "multiclass": ("LogisticSGD", {}, "large_means", "partial_fit"),
    "fm": ("FMClassifier", {"n_factors": 2}, "sparse", "fit"),
    "fm_streamed": (
        "FMClassifier",
        {"n_factors": 2, "factor_alpha": 0.01},
        "sparse",
        "partial_fit",
    ),
    "fm_adam": ("FMClassifier", {"n_factors": 2, "optimizer": "adam"}, "large_means", "fit"),
    "exact_l1": ("LogisticRegression", {"C": 0.1, "l1_ratio": 1.0}, "sparse", "fit"),
    "inference": ("LogisticRegression", {"C": np.inf, "inference": True}, "large_means", "fit"),
}

# name: (flags, the number of the checkpoint that is kept). A buffer holds about 3,000 rows.
CHECKPOINTS = {
    "stream": ("--epochs 1", 2),
    "first_epoch": ("--epochs 2 --class-weight balanced --optimizer adagrad", 1),
    "validation": ("--validation validation.svm.xz --offset 0.5", 6),
    "init_model": ("--init-model ftrl_large_means.fl --n-features 64", 1),
    "init_model_epochs": ("--init-model ftrl_large_means.fl --epochs 3 --tol 0.001", 6),
    "fm": ("--type fm --factors 2 --epochs 3", 6),
}


def make_data(rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Four one-hot fields of 15 levels. "large_means" has three dense columns as well."""
    columns = (16 ** rng.random((ROW_COUNT, 4))).astype(int) - 1 + 15 * np.arange(4)
    one_hot = np.zeros((ROW_COUNT, 60), np.int16)
    np.put_along_axis(one_hot, columns, 1, axis=1)
    dense = rng.integers(-5, 6, (ROW_COUNT, 3))
    logits = one_hot @ rng.normal(0, 0.7, (60, 3)) + dense @ rng.normal(0, 0.15, (3, 3))
    logits += rng.gumbel(size=logits.shape) - logits.mean(axis=0)
    large_means = np.hstack([one_hot, dense * [1, 1, 20] + [2000, 50, 300]]).astype(np.int16)
    return {
        "large_means": np.asfortranarray(large_means),
        "binary": logits[:, 0] > logits[:, 1],
        "multiclass": logits.argmax(axis=1).astype(np.int8),
    }


def write_models(data: dict[str, np.ndarray]) -> dict[str, dict]:
    expected = {}
    for name, (kind, settings, matrix, method) in MODELS.items():
        X = sp.csr_array(data["large_means"][:, : 60 if matrix == "sparse" else None], dtype=float)
        labels = "multiclass" if name == "multiclass" else "binary"
        y = data[labels].astype(int)
        model = getattr(fl, kind)(random_state=0, **settings)
        if method == "fit":
            model.fit(X[:TRAINING_ROWS], y[:TRAINING_ROWS])
        else:
            for rows in np.split(np.arange(TRAINING_ROWS), 4):
                model.partial_fit(X[rows], y[rows], np.unique(y))
        Path(f"{name}.pickle").write_bytes(pickle.dumps(model))  # before coefficients are read
        fl.save(model, f"{name}.fl")
        expected[name] = {"labels": labels, "logits": model.decision_function(X[-5:]).tolist()}
    unfitted = [fl.LogisticSGD(0.5), fl.FMClassifier(3), fl.LogisticRegression(2.0)]
    Path("unfitted.pickle").write_bytes(pickle.dumps(unfitted))
    public = {name: getattr(fl, name) for name in fl.__all__}
    Path("public_names.pickle").write_bytes(pickle.dumps(public))
    return expected


def write_objectives(rng: np.random.Generator) -> dict[str, dict]:
    dense = rng.integers(-3, 4, (12, 3)).astype(float)
    y = rng.integers(0, 2, 12)
    per_row = {"sample_weight": rng.random(12), "offset": rng.normal(size=12)}
    soft_labels = rng.dirichlet(np.ones(3), 12)
    # Rows that repeat keep the files small. Tiles need 65,536 entries.
    skewed = np.tile(np.append(np.arange(13), 50_000), (5000, 1))
    skewed[:, -1] += np.arange(5000) * 7

    def make_wide(indices: np.ndarray, values: list[float], row_count: int) -> tuple:
        indptr = np.arange(row_count + 1) * (indices.size // row_count)
        arrays = np.resize(values, indices.size), indices.ravel(), indptr
        return sp.csr_array(arrays, shape=(row_count, 300_000)), np.arange(row_count) % 2

    objectives = {
        "fortran": fl.Objective(np.asfortranarray(dense, np.float32), 2 * y - 1, **per_row),
        "csr": fl.Objective(sp.csr_array(dense * (dense > 2)), y, l2=0.5, reduction="sum"),
        "multiclass": fl.Objective(dense, soft_labels, offset=dense, n_classes=3),
        "packed_ones": fl.Objective(*make_wide(skewed, [1.0], 5000), fit_intercept=True),
        "packed_values": fl.Objective(*make_wide(skewed, [0.1, -2.0, 1.0], 5000)),
        "tiles": fl.Objective(*make_wide(np.arange(66_000) * 4, [0.5, 2.0], 6600)),
        "dask": fl.Objective(da.from_array(dense, 3), y, l2=0.1, fit_intercept=True, **per_row),
        "dask_multiclass": fl.Objective(
            da.from_array(dense, 5).map_blocks(sp.csr_array), y + 1, n_classes=3, reduction="sum"
        ),
    }
    expected = {}
    for name, objective in objectives.items():
        Path(f"objective_{name}.pickle").write_bytes(pickle.dumps(objective))
        w = np.sin(np.arange(objective.n_parameters))
        loss, gradient = objective(w)
        expected[name] = {"loss": loss, "gradient_dot_w": float(gradient @ w)}
    return expected


def write_checkpoint(command: str, name: str, checkpoint_number: int) -> float:
    """Returns the validation loss of the model that the uninterrupted command gives."""
    save = fl.save
    paths = []

    def save_and_copy(model: object, path: str) -> None:
        save(model, path)
        paths.append(path)
        if len(paths) == checkpoint_number:
            shutil.copy(path, f"{name}.checkpoint")

    with mock.patch.object(fl, "save", save_and_copy):
        assert main([*command.split(), "--checkpoint-every", "0", "-q"]) == 0
    assert len(paths) > checkpoint_number + 1
    X, y = fl.load_libsvm("validation.svm.xz", **fl.load("m").read_options_)
    loss = fl.logistic_loss(y, fl.load("m").decision_function(X))
    Path("m").unlink()
    return loss


def write_checkpoints(data: dict[str, np.ndarray]) -> dict[str, dict]:
    for name, rows in ("train", slice(10_000)), ("validation", slice(10_000, None)):
        text = io.BytesIO()
        dump_svmlight_file(data["large_means"][rows], data["binary"][rows].astype(int), text)
        Path(f"{name}.svm.xz").write_bytes(lzma.compress(text.getvalue()))
    expected = {}
    for name, (flags, number) in CHECKPOINTS.items():
        command = f"train train.svm.xz --model m --buffer-mb 1 --threads 1 {flags}"
        expected[name] = {"command": command, "loss": write_checkpoint(command, name, number)}
    return expected


def write_fixtures(output_path: Path) -> None:
    rng = np.random.default_rng(0)
    data = make_data(rng)
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        np.savez("data.npz", **data)
        with warnings.catch_warnings(action="ignore"):
            expected = {
                "training_rows": TRAINING_ROWS,
                "models": write_models(data),
                "objectives": write_objectives(rng),
                "checkpoints": write_checkpoints(data),
            }
        Path("expected.json").write_text(json.dumps(expected, indent=1))
        with zipfile.ZipFile(output_path, "x", zipfile.ZIP_LZMA) as archive:
            for path in sorted(Path().iterdir()):
                archive.write(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output_path", type=Path, help="the ZIP archive to create")
    write_fixtures(parser.parse_args().output_path.resolve())
