"""Seeded workloads on which fastlogit's speed targets are stated.

    X, y = make_workload("ctr", seed=0, scale=1.0)  # y in {0, 1}; X is float64, CSR or C-ordered
    table = make_click_log(seed=0, scale=1.0)       # a raw click log, as an Arrow table

`scale` multiplies the row count. Labels come from a planted model with noise, so that no synthetic
workload is separable.
"""

import os
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.sparse as sp
from numpy.random import Generator

Matrix: TypeAlias = np.ndarray | sp.csr_array

COLLISION_RATE = 1 / 5_000


class Dataset(NamedTuple):
    X: Matrix
    y: np.ndarray

    def astype(self, dtype: str) -> "Dataset":
        return Dataset(self.X.astype(dtype, copy=False), self.y.astype(dtype, copy=False))


def _sample_zipf(rng: Generator, size: int, level_count: int, exponent: float) -> np.ndarray:
    weights = 1.0 / np.arange(1, level_count + 1) ** exponent
    cumulative = np.cumsum(weights / weights.sum())
    return np.searchsorted(cumulative, rng.random(size)).clip(0, level_count - 1)


def _build_csr(
    data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, n_features: int
) -> sp.csr_array:
    shape = (len(indptr) - 1, n_features)
    X = sp.csr_array((data, indices.astype(np.int32), indptr.astype(np.int32)), shape=shape)
    X.sum_duplicates()
    return X


def make_ctr(rng: Generator, scale: float, n_features: int = 2**20) -> sp.csr_array:
    """Click logs: 39 one-hot fields of 4 to 1M levels, hashed into `n_features` columns."""
    n_samples = int(1_000_000 * scale)
    level_counts = np.geomspace(4, 1_000_000, 39).astype(int)
    indices = np.empty((n_samples, len(level_counts)), np.int32)
    for field, level_count in enumerate(level_counts):
        hashes = rng.integers(0, n_features, level_count)
        indices[:, field] = hashes[_sample_zipf(rng, n_samples, level_count, 1.1)]
    indptr = np.arange(n_samples + 1) * len(level_counts)
    X = _build_csr(np.ones(indices.size), indices.ravel(), indptr, n_features)
    X.data[:] = 1.0
    return X


def make_collisions(rng: Generator, scale: float) -> Matrix:
    """Nearly binary: `ctr` with one value in 5,000 equal to 2, as hash collisions produce."""
    X = make_ctr(rng, scale)
    X.data[rng.random(X.nnz) < COLLISION_RATE] = 2.0
    return X


def make_text(rng: Generator, scale: float) -> Matrix:
    """Documents: Zipf-distributed words, log-normal lengths, tf-idf rows of unit norm."""
    n_samples = int(300_000 * scale)
    n_features = 50_000
    lengths = rng.lognormal(4.4, 0.7, n_samples).astype(int).clip(1, 3000)
    words = rng.permutation(n_features)[_sample_zipf(rng, lengths.sum(), n_features, 1.0)]
    X = _build_csr(np.ones(len(words)), words, np.r_[0, np.cumsum(lengths)], n_features)
    idf = np.log((1 + n_samples) / (1 + np.bincount(X.indices, minlength=n_features))) + 1
    X.data = (1 + np.log(X.data)) * idf[X.indices]
    X.data /= np.repeat(np.sqrt(np.add.reduceat(X.data**2, X.indptr[:-1])), np.diff(X.indptr))
    return X


def make_dense(rng: Generator, scale: float) -> Matrix:
    """A typical table: 100 correlated columns, neither centered nor scaled."""
    n_samples = int(400_000 * scale)
    n_features = 100
    X = rng.normal(size=(n_samples, n_features))
    X += rng.normal(size=(n_samples, 5)) @ rng.normal(size=(5, n_features)) * 0.5
    return (X + rng.normal(size=n_features)) * 10 ** rng.uniform(-1, 1, n_features)


def _make_normal(rng: Generator, scale: float, n_samples: int, n_features: int) -> Matrix:
    return rng.normal(size=(int(n_samples * scale), n_features))


def _make_uniform_sparse(rng: Generator, row_lengths: np.ndarray, n_features: int) -> Matrix:
    """Uniformly distributed column indices and normally distributed values."""
    indptr = np.r_[0, np.cumsum(row_lengths)]
    nnz = indptr[-1]
    return _build_csr(rng.normal(size=nnz), rng.integers(0, n_features, nnz), indptr, n_features)


def _make_equal_rows(
    rng: Generator, scale: float, n_samples: int, n_features: int, row_length: int
) -> Matrix:
    return _make_uniform_sparse(rng, np.full(int(n_samples * scale), row_length), n_features)


def _make_huge_rows(rng: Generator, scale: float) -> Matrix:
    """Four adjacent rows hold half of the non-zeros, which unbalances a partition by row count."""
    row_lengths = np.full(int(500_000 * scale), 10)
    row_lengths[:4] = row_lengths.sum() // 4
    return _make_uniform_sparse(rng, row_lengths, 4_000_000)


def _make_empty_rows(rng: Generator, scale: float) -> Matrix:
    """95% of the rows are empty."""
    row_lengths = np.where(rng.random(int(3_000_000 * scale)) < 0.05, 40, 0)
    return _make_uniform_sparse(rng, row_lengths, 100_000)


# No name contains a main workload's name, so that `-k` can select each separately.
UNUSUAL_SHAPES = {
    "2_per_row": partial(_make_equal_rows, n_samples=3_000_000, n_features=100_000, row_length=2),
    "5000_per_row": partial(_make_equal_rows, n_samples=2000, n_features=100_000, row_length=5000),
    "300_columns": partial(_make_equal_rows, n_samples=500_000, n_features=300, row_length=20),
    "10M_columns": partial(_make_equal_rows, n_samples=1000, n_features=10**7, row_length=1000),
    "huge_rows": _make_huge_rows,
    "empty_rows": _make_empty_rows,
    "table_of_3": partial(_make_normal, n_samples=4_000_000, n_features=3),
    "table_of_5000": partial(_make_normal, n_samples=5000, n_features=5000),
    "fortran": lambda rng, scale: np.asfortranarray(make_dense(rng, scale)),
}
BINARY_WORKLOADS = {
    "ctr": make_ctr,
    "collisions": make_collisions,
    "text": make_text,
    # No frequent columns, so the coefficients miss every CPU cache.
    "wide": partial(_make_equal_rows, n_samples=500_000, n_features=4_000_000, row_length=30),
    "dense": make_dense,
    # Call overhead dominates.
    "small": partial(_make_normal, n_samples=1000, n_features=20),
    **UNUSUAL_SHAPES,
    "tenfold": lambda rng, scale: make_text(rng, 10 * scale),
}
CLICK_WORKLOADS = {"ctr", "collisions"}  # imbalanced classes, and a stronger penalty
PUBLIC_DATASETS = {"imdb": "imdb_25k.svm.gz", "a9a": "a9a"}


def make_topics(rng: Generator, scale: float) -> Dataset:
    """50,000 documents like those of `text`, in 20 classes from a planted softmax model."""
    X = make_text(rng, scale / 6)
    logits = X @ rng.normal(size=(X.shape[1], 20))
    logits = 3.0 * (logits - logits.mean(axis=0)) / logits.std(axis=0)
    return Dataset(X, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1).astype(np.float64))


def _load_sklearn_dataset(rng: Generator, scale: float, name: str) -> Dataset:
    """A small UCI data set that scikit-learn ships, with all its rows and unscaled columns."""
    from sklearn import datasets

    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    return Dataset(np.ascontiguousarray(X), y.astype(np.float64))


MULTICLASS_WORKLOADS = {
    "topics": make_topics,
    **{name: partial(_load_sklearn_dataset, name=name) for name in ("digits", "iris", "wine")},
}


def _sample_labels(rng: Generator, logits: np.ndarray) -> np.ndarray:
    return rng.random(len(logits)) < 1 / (1 + np.exp(-logits))


def make_workload(name: str, seed: int = 0, scale: float = 1.0) -> Dataset:
    rng = np.random.default_rng(seed)
    if name in MULTICLASS_WORKLOADS:
        return MULTICLASS_WORKLOADS[name](rng, scale)
    X = BINARY_WORKLOADS[name](rng, scale)
    coef = rng.normal(size=X.shape[1])
    logits = X @ (coef if sp.issparse(X) else coef / X.std(axis=0))
    intercept = -2.0 if name in CLICK_WORKLOADS else 0.0
    logits = 2.0 * (logits - logits.mean()) / logits.std() + intercept
    return Dataset(X, _sample_labels(rng, logits).astype(np.float64))


def make_click_log(seed: int = 0, scale: float = 1.0) -> Any:
    """A raw log shaped like Criteo's: `click`, 13 count columns and 26 string columns, with nulls.

    The label depends on the logarithm of each count, on each category, and on the pairs
    C1 x C2 and C3 x C4.
    """
    import pyarrow as pa

    rng = np.random.default_rng(seed)
    row_count = int(1_000_000 * scale)
    columns = {}
    logits = np.zeros(row_count)
    codes = []
    for index in range(13):
        counts = rng.lognormal(rng.uniform(0, 4), rng.uniform(0.7, 2), row_count).astype(np.int64)
        is_null = rng.random(row_count) < rng.choice([0, 0.05, 0.4])
        logits += np.where(is_null, rng.normal(), np.log1p(counts) * rng.normal() * 0.7)
        columns[f"I{index + 1}"] = pa.array(counts, mask=is_null)
    for index, level_count in enumerate(np.geomspace(10, 1_000_000, 26).astype(int)):
        codes.append(_sample_zipf(rng, row_count, level_count, 1.1))
        levels = pa.array([f"{value:08x}" for value in rng.integers(0, 2**32, level_count)])
        is_null = rng.random(row_count) < rng.choice([0, 0, 0.1])
        logits += np.where(is_null, 0, rng.normal(size=level_count)[codes[-1]])
        columns[f"C{index + 1}"] = levels.take(pa.array(codes[-1], mask=is_null))
    for first, second in (codes[:2], codes[2:4]):
        logits += 1.5 * rng.normal(size=(first.max() + 1, second.max() + 1))[first, second]
    logits = 1.5 * (logits - logits.mean()) / logits.std() - 1.5
    return pa.table({"click": _sample_labels(rng, logits).astype(np.int8), **columns})


def get_dataset_path(name: str) -> Path:
    default_directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    data_directory = Path(os.environ.get("FASTLOGIT_DATA", default_directory))
    return data_directory / "sets" / PUBLIC_DATASETS[name]


def read_dataset(name: str, scale: float = 1.0) -> Dataset:
    """Read one of `PUBLIC_DATASETS`. A `scale` below 1 keeps a seeded sample of its rows."""
    from sklearn.datasets import load_svmlight_file

    X, y = load_svmlight_file(get_dataset_path(name))
    rows = np.sort(np.random.default_rng(0).permutation(len(y))[: int(len(y) * scale)])
    X = X[rows]
    labels = (y[rows] > 0).astype(np.float64)
    return Dataset(_build_csr(X.data, X.indices, X.indptr, X.shape[1]), labels)
