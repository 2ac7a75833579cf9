"""One step of a user's own SGD loop: the loss and gradient of a shuffled mini-batch of `ctr`."""

from functools import lru_cache, partial
from itertools import cycle

import numba
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.special import expit

import fastlogit as fl
from bench.harness.cache import load_workload
from bench.harness.implementations import BACKENDS, FAST_BACKENDS, make_params
from bench.harness.reference import assert_close
from bench.harness.timing import Target

BATCH_COUNT = 100  # so that a batch's rows have left the cache when it recurs


def widen_columns(X, n_features):
    """Spread the columns over a larger power of two, by an injective hash."""
    indices = X.indices.view(np.uint32) * np.uint32(2654435761) & np.uint32(n_features - 1)
    return sp.csr_array((X.data, indices.view(np.int32), X.indptr), (X.shape[0], n_features))


@lru_cache(maxsize=1)
def make_problem(bench_config, feature_bits):
    X, y = load_workload(bench_config, "ctr", "float32")
    w = np.random.default_rng(1).standard_normal(2**feature_bits, np.float32) / 6
    return w, widen_columns(X, w.size), y


@numba.njit
def run_serial_loop(w, data, indices, indptr, y, rows, sums, is_used, used_columns):
    """`sums` and `is_used` have an element for each feature, and are left zeroed."""
    loss = 0.0
    count = 0
    for row in rows:
        logit = 0.0
        for k in range(indptr[row], indptr[row + 1]):
            logit += data[k] * w[indices[k]]
        decay = np.exp(-abs(logit))
        loss += np.log1p(decay) + max(logit, 0.0) - y[row] * logit
        residual = ((1.0 if logit > 0 else decay) / (1 + decay) - y[row]) / rows.size
        for k in range(indptr[row], indptr[row + 1]):
            column = indices[k]
            if not is_used[column]:
                is_used[column] = True
                used_columns[count] = column
                count += 1
            sums[column] += residual * data[k]
    values = np.empty(count, w.dtype)
    for k in range(count):
        column = used_columns[k]
        values[k] = sums[column]
        sums[column] = 0
        is_used[column] = False
    return loss / rows.size, used_columns[:count].copy(), values


def build_numba_loop(w, X, y):
    """The work arrays are allocated once, outside the timed call."""
    work_arrays = np.zeros_like(w), np.zeros(w.size, bool), np.empty(w.size, np.int32)
    return lambda rows: run_serial_loop(w, X.data, X.indices, X.indptr, y, rows, *work_arrays)


def compute_with_scipy(w, X, y, rows):
    batch = X[rows]
    labels = y[rows]
    logits = batch @ w
    loss = np.mean(np.logaddexp(0, logits) - labels * logits)
    return loss, batch.T @ ((expit(logits) - labels) / rows.size).astype(w.dtype)


def measure_batches(timer, function, n_samples, batch_size):
    """Time `function(rows)` on successive batches, and return the first batch."""
    batches = list(np.random.default_rng(2).integers(0, n_samples, (BATCH_COUNT, batch_size)))
    get_next_batch = cycle(batches).__next__
    timer.measure(lambda: function(get_next_batch()))
    return batches[0]


def list_cases(peer, batch_sizes):
    return [
        param
        for bits in (20, 25, 26)
        for size in batch_sizes
        for param in make_params(
            str(bits), str(size), peers=[peer], backends=FAST_BACKENDS, quick=bits == 20
        )
    ]


@pytest.mark.parametrize(
    "feature_bits, batch_size, implementation", list_cases("numba_loop", [100, 10_000])
)
def test_minibatch_sparse(timer, bench_config, feature_bits, batch_size, implementation):
    w, X, y = make_problem(bench_config, int(feature_bits))

    def call_fastlogit(rows):
        loss, grad = fl.loss_and_grad(w, X, y, rows=rows, sparse_output=True)
        return loss, grad.coords[0], grad.data

    function = call_fastlogit if implementation in BACKENDS else build_numba_loop(w, X, y)
    timer.result.target = Target(2, 2) if batch_size == "10000" else None
    rows = measure_batches(timer, function, y.size, int(batch_size))
    loss, indices, values = function(rows)
    grad = sp.coo_array((values, (indices,)), w.shape).toarray()
    assert_close((loss, grad), compute_with_scipy(w, X, y, rows), "float32")


@pytest.mark.parametrize(
    "feature_bits, batch_size, implementation", list_cases("scipy", [1, 10_000])
)
def test_minibatch_dense(timer, bench_config, feature_bits, batch_size, implementation):
    w, X, y = make_problem(bench_config, int(feature_bits))

    def call_fastlogit(rows):
        return fl.loss_and_grad(w, X, y, rows=rows)

    call_scipy = partial(compute_with_scipy, w, X, y)
    function = call_fastlogit if implementation in BACKENDS else call_scipy
    timer.result.target = Target(1, 1)
    rows = measure_batches(timer, function, y.size, int(batch_size))
    assert_close(call_fastlogit(rows), call_scipy(rows), "float32")
