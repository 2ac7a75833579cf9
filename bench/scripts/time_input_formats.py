"""Times every function and command on each input format, to find slow paths.

It covers tiny and large inputs, each backend, and 1 and 2 threads. An output line gives the
milliseconds of the first format, then the time of each other format as a multiple of that.
"""

import argparse
import gzip
import itertools
import re
import timeit
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
from numpy.random import Generator
from sklearn.datasets import dump_svmlight_file

import fastlogit as fl
from bench.harness.processes import run_python

Calls = dict[str, Callable[[], Any]]  # by input format
NameFilter = Callable[[str], Any]

CONFIGS = [("c", 2), ("c", 1), ("numba", 2), ("numba", 1), ("numpy", 1)]  # backend and threads
ROW_COUNTS = {"tiny": 37, "large": 61_000}
N_CLASSES = 7


class Case(NamedTuple):
    name: str
    calls: Calls


def _to_strided(array: np.ndarray) -> np.ndarray:
    return np.repeat(array, 2, axis=-1)[..., ::2]


def _to_pandas(array: np.ndarray) -> Any:
    return pd.DataFrame(array).add_prefix("x") if array.ndim == 2 else pd.Series(array)


ARRAY_CONVERTERS = {
    "float64": np.asarray,
    "float32": partial(np.asarray, dtype=np.float32),
    "strided": _to_strided,
    "fortran": np.asfortranarray,
    "pandas": _to_pandas,
}


def _bind_each_format(function: Callable, *arrays: np.ndarray) -> Calls:
    """Only floating-point arrays are converted."""
    return {
        name: partial(
            function, *(convert(array) if array.dtype.kind == "f" else array for array in arrays)
        )
        for name, convert in ARRAY_CONVERTERS.items()
    }


def generate_function_cases(rng: Generator, row_count: int) -> Iterator[Case]:
    logits = rng.normal(size=(row_count, N_CLASSES))
    p, q, weight = rng.random((3, row_count, N_CLASSES))
    y = (rng.random(logits.shape) < p).astype(float)
    class_indices = rng.integers(N_CLASSES, size=row_count)
    for function in fl.softplus, fl.sigmoid, fl.log_sigmoid, fl.logit:
        x = p if function is fl.logit else logits
        calls = _bind_each_format(function, x)
        calls["out"] = partial(function, x, out=np.zeros_like(x))
        yield Case(function.__name__, calls)

    label_formats = {"bool": y > 0, "int64": y.astype(int), "uint8": y.astype("u1")}
    label_formats["signs"] = 2 * y - 1
    losses = fl.logistic_loss, fl.logistic_loss_and_grad, fl.logistic_grad_and_hess
    for function in (*losses, fl.binary_cross_entropy):
        x = p if function is fl.binary_cross_entropy else logits
        calls = _bind_each_format(function, y, x)
        calls |= {name: partial(function, labels, x) for name, labels in label_formats.items()}
        calls["weights"] = partial(function, y, x, sample_weight=weight)
        yield Case(function.__name__, calls)

    function = fl.softmax_loss_and_grad
    calls = _bind_each_format(function, class_indices, logits)
    calls["soft"] = partial(function, p / p.sum(axis=1, keepdims=True), logits)
    calls["weights"] = partial(function, class_indices, logits, sample_weight=weight[:, 0].copy())
    yield Case(function.__name__, calls)

    for function in fl.entropy, fl.cross_entropy, fl.kl_divergence:
        arrays = [p] if function is fl.entropy else [p, q]
        calls = _bind_each_format(function, *arrays)
        calls["axis0"] = partial(function, *arrays, axis=0)
        calls["counts"] = partial(function, *((9 * array + 1).astype(int) for array in arrays))
        calls["broadcast"] = partial(function, p, *(array[0] for array in arrays[1:]))
        yield Case(function.__name__, calls)


def make_dense_formats(rng: Generator, row_count: int) -> dict[str, Any]:
    X = rng.normal(size=(row_count, 27)) * rng.uniform(0.5, 5, 27)
    return {name: convert(X) for name, convert in ARRAY_CONVERTERS.items()} | {
        "sliced": np.c_[X, X[:, 0]][:, :-1],
        "mixed": _to_pandas(X).astype({"x0": np.float32, "x1": int, "x2": bool}),
        "integers": X.astype(int),
    }


def make_sparse_formats(rng: Generator, row_count: int) -> dict[str, Any]:
    n_features = 5 * row_count
    row_length = 23
    indices = (n_features ** rng.random(row_count * row_length)).astype(np.int32)
    indptr = np.arange(row_count + 1, dtype=np.int32) * row_length
    data = rng.random(indices.size)
    with_duplicates = sp.csr_array((data, indices, indptr), (row_count, n_features))
    X = with_duplicates.copy()
    X.sum_duplicates()
    with_int64_indices = X.copy()
    with_int64_indices.indices = X.indices.astype(np.int64)
    with_int64_indices.indptr = X.indptr.astype(np.int64)
    return {
        "float64": X,
        "float32": X.astype(np.float32),
        "int64": with_int64_indices,
        "duplicates": with_duplicates,
        "counts": (3 * X).ceil().astype(int),
        "csc": X.tocsc(),
        "coo": X.tocoo(),
    }


def _make_coef(X: Any) -> np.ndarray:
    return np.full(X.shape[1], 0.01)


def _bind_fit(model: Any, n_classes: int, X: Any, logits: np.ndarray, **options: Any) -> Callable:
    y = logits.argsort().argsort() * n_classes // len(logits)
    return partial(model.fit, X, y, **options)


def _bind_loss_and_grad(X: Any, logits: np.ndarray, **options: Any) -> Callable:
    return partial(fl.loss_and_grad, _make_coef(X), X, logits > 0, **options)


def _bind_objective_setup(X: Any, logits: np.ndarray, **options: Any) -> Callable:
    return partial(fl.Objective, X, logits > 0, **options)


def _bind_objective_call(X: Any, logits: np.ndarray, **options: Any) -> Callable:
    return partial(fl.Objective(X, logits > 0, **options), _make_coef(X))


def _bind_hessp(X: Any, logits: np.ndarray, **options: Any) -> Callable:
    return partial(fl.Objective(X, logits > 0, **options).hessp, _make_coef(X), _make_coef(X))


def _bind_predict_proba(
    X: Any, logits: np.ndarray, sample_weight: Any = None, **options: Any
) -> Callable:
    model = fl.LogisticRegression(max_iter=1).fit(X, logits > 0)
    return partial(model.predict_proba, X, **options)


def _bind_partial_fit(X: Any, logits: np.ndarray, **options: Any) -> Callable:
    return partial(fl.LogisticSGD().partial_fit, X, logits > 0, classes=[False, True], **options)


_SGD_OPTIONS = {"max_iter": 2, "tol": None, "random_state": 0}
# Each takes X, noisy logits and per-row options, and returns the call to time.
MODEL_CALL_BINDERS = {
    "loss_and_grad": _bind_loss_and_grad,
    "objective_setup": _bind_objective_setup,
    "objective_call": _bind_objective_call,
    "hessp": _bind_hessp,
    "predict_proba": _bind_predict_proba,
    "fit_l2": partial(_bind_fit, fl.LogisticRegression(), 2),
    "fit_l1": partial(_bind_fit, fl.LogisticRegression(l1_ratio=1), 2),
    "fit_multiclass": partial(_bind_fit, fl.LogisticRegression(), 3),
    "sgd": partial(_bind_fit, fl.LogisticSGD(**_SGD_OPTIONS), 2),
    "sgd_multiclass": partial(_bind_fit, fl.LogisticSGD(**_SGD_OPTIONS), 3),
    "partial_fit": _bind_partial_fit,
    "fm": partial(_bind_fit, fl.FMClassifier(**_SGD_OPTIONS), 2),
}


def generate_model_cases(rng: Generator, row_count: int, is_selected: NameFilter) -> Iterator[Case]:
    for storage, make_formats in ("dense", make_dense_formats), ("sparse", make_sparse_formats):
        matrices = make_formats(rng, row_count)
        X = matrices["float64"]
        logits = X @ rng.normal(size=X.shape[1])
        logits = 2 * (logits - logits.mean()) / logits.std() + rng.logistic(size=row_count)
        for name, bind_call in MODEL_CALL_BINDERS.items():
            if not is_selected(f"{name} {storage}"):
                continue
            calls = {key: bind_call(matrix, logits) for key, matrix in matrices.items()}
            calls["weights"] = bind_call(X, logits, sample_weight=rng.uniform(0.5, 2, row_count))
            if "multiclass" not in name:
                calls["offset"] = bind_call(X, logits, offset=rng.normal(size=row_count))
            yield Case(f"{name} {storage}", calls)


def generate_file_cases(rng: Generator, row_count: int, is_selected: NameFilter) -> Iterator[Case]:
    if not any(map(is_selected, ("load_libsvm", "model_file", "commands"))):
        return
    X = make_sparse_formats(rng, row_count)["float64"]
    y = rng.random(row_count) < 0.3
    with TemporaryDirectory() as directory:
        plain_path = Path(directory, "plain.svm")
        crlf_path = Path(directory, "crlf.svm")
        gzip_path = Path(directory, "plain.svm.gz")
        model_path = Path(directory, "model")
        dump_svmlight_file(X, y, str(plain_path))
        crlf_path.write_bytes(plain_path.read_bytes().replace(b"\n", b"\r\n"))
        gzip_path.write_bytes(gzip.compress(plain_path.read_bytes(), 1))
        calls = {
            "plain": partial(fl.load_libsvm, plain_path),
            "crlf": partial(fl.load_libsvm, crlf_path),
            "gzip": partial(fl.load_libsvm, gzip_path),
            "hashed": partial(fl.load_libsvm, plain_path, hashed=True, n_features=1 << 20),
            "chunks": lambda: list(fl.iter_libsvm(plain_path)),
        }
        yield Case("load_libsvm", calls)

        save = partial(fl.save, fl.LogisticSGD(max_iter=1).fit(X, y), model_path)
        yield Case("model_file", {"save": save, "load": partial(fl.load, model_path)})

        def bind_command(name: str, *options: Any) -> Callable:
            arguments = [name, plain_path, "--model", model_path, "--quiet", *options]
            return partial(run_python, "-m", "fastlogit", *arguments)

        calls = {
            "train": bind_command("train", "--epochs", 2),
            "train_fm": bind_command("train", "--epochs", 2, "--type", "fm"),
            "train_exact": bind_command("train", "--type", "exact"),
            "predict": bind_command("predict"),
            "evaluate": bind_command("evaluate"),
            "info": partial(run_python, "-m", "fastlogit", "info", model_path),
        }
        yield Case("commands", calls)


def measure_min_seconds(call: Callable[[], Any]) -> float:
    """There are at least two runs, because the first may compile."""
    times = timeit.repeat(call, number=1, repeat=2)
    return min(times + timeit.repeat(call, number=1, repeat=min(30, int(0.01 / times[1]))))


def print_timings(prefix: str, row_count: int, pattern: str, seed: int) -> None:
    def is_selected(name: str) -> Any:
        return re.search(pattern, f"{prefix} {name}")

    rng = np.random.default_rng(seed)
    for name, calls in itertools.chain(
        generate_function_cases(rng, row_count),
        generate_model_cases(rng, row_count, is_selected),
        generate_file_cases(rng, row_count, is_selected),
    ):
        if is_selected(name):
            seconds = {key: measure_min_seconds(call) for key, call in calls.items()}
            first_seconds = seconds.pop(next(iter(seconds)))
            ratios = "  ".join(f"{key} {time / first_seconds:.1f}" for key, time in seconds.items())
            print(f"{prefix} {name:24} {1e3 * first_seconds:8.3f}  {ratios}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="searched for in each line's label")
    parser.add_argument("--seed", type=int, default=7)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for (size, row_count), (backend, threads) in itertools.product(ROW_COUNTS.items(), CONFIGS):
        with fl.config_context(backend=backend, threads=threads):
            prefix = f"{size} {backend} {threads}"
            print_timings(prefix, row_count, arguments.pattern, arguments.seed)


if __name__ == "__main__":
    main()
