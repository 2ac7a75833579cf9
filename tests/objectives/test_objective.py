"""`Objective`'s interface, binary and multiclass."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, softmax
from support.linear_model import (
    as_int64,
    assert_results_close,
    compute_reference_loss,
    make_problem,
    make_strided,
    replace_sparse_arrays,
)

import fastlogit as fl

INPUT_FORMATS = {
    "array": np.asarray,
    "fortran": np.asfortranarray,
    "strided": make_strided,
    "reversed": lambda X: X[::-1].copy()[::-1],
    "float32": lambda X: X.astype(np.float32),
    "float16": lambda X: X.astype(np.float16),
    "int8": lambda X: X.astype(np.int8),
    "big-endian": lambda X: X.astype(">f8"),
    "read-only": lambda X: np.broadcast_to(X, X.shape),
    "lists": np.ndarray.tolist,
    "frame": pd.DataFrame,
    "mixed frame": lambda X: pd.DataFrame(X).astype({0: "int16", 1: "Float64"}),
    **{
        f"{name}_{kind}": getattr(sparse, f"{name}_{kind}")
        for name in ("csr", "csc", "coo", "lil", "dok", "bsr", "dia")
        for kind in ("array", "matrix")
    },
    "int64 indices": lambda X: replace_sparse_arrays(X, indices=as_int64, indptr=as_int64),
    "mixed indices": lambda X: replace_sparse_arrays(X, indptr=as_int64),
    "strided arrays": lambda X: replace_sparse_arrays(
        X, data=make_strided, indices=make_strided, indptr=make_strided
    ),
    "integer csc": lambda X: sparse.csc_array(X.astype(np.int16)),
}


def compute_reference_hessian(w, X, sample_weight, offset, l2, fit_intercept):
    U = np.c_[X, np.ones(len(X))]
    z = U @ w + offset
    h = sample_weight / sample_weight.sum() * expit(z) * expit(-z)
    return U.T @ (U * h[:, None]) + np.diag([l2] * X.shape[1] + [0])


def make_multiclass_problem(n_rows, n_columns, n_classes):
    _, X, _, options = make_problem(n_rows, n_columns)
    rng = np.random.default_rng(1)
    options.update(offset=rng.normal(size=(n_rows, n_classes)), n_classes=n_classes)
    W = rng.normal(size=(n_columns + 1, n_classes)) / np.sqrt(n_columns + 1)
    return W, X, rng.integers(0, n_classes, n_rows), options


def compute_softmax_reference(W, X, y, sample_weight, offset, l2, fit_intercept, n_classes):
    """The loss, the gradient and the Hessian."""
    U = np.c_[X, np.ones(len(X))]
    weight = sample_weight / sample_weight.sum()
    Z = U @ W + offset
    targets = np.eye(n_classes)[y] if y.ndim == 1 else y
    P = softmax(Z, axis=1)
    l2_strengths = l2 * np.r_[np.ones_like(W[1:]), np.zeros_like(W[:1])]
    loss = (l2_strengths * W * W).sum() / 2 - weight @ (targets * log_softmax(Z, axis=1)).sum(
        axis=1
    )
    row_hessians = P[:, :, None] * (np.eye(n_classes) - P[:, None, :])
    hessian = np.einsum("i,ia,ib,ikm->akbm", weight, U, U, row_hessians).reshape(W.size, W.size)
    grad = U.T @ (weight[:, None] * (P - targets)) + l2_strengths * W
    return loss, grad, hessian + np.diag(l2_strengths.ravel())


def assert_hessian(objective, w, expected):
    hessian = objective.hessian(w)
    v = np.cos(np.arange(w.size))
    assert_allclose(hessian @ np.eye(w.size), expected, atol=1e-12)
    assert_allclose(hessian.diagonal(), expected.diagonal(), atol=1e-12)
    assert_allclose(hessian.T @ v, expected @ v, atol=1e-12)
    assert_allclose(objective.hessp(w, v), expected @ v, atol=1e-12)


# Conversion precedes the backend, which test_degenerate_shapes and test_layouts.py vary.
@pytest.mark.parametrize("input_format", INPUT_FORMATS)
def test_binary_input_formats(input_format):
    w, X, y, options = make_problem(30, 8)
    objective = fl.Objective(INPUT_FORMATS[input_format](X), y, **options)
    assert_results_close(objective(w), compute_reference_loss(w, X, y, **options))
    assert objective.loss(w) == pytest.approx(objective(w)[0], rel=1e-14)
    assert_hessian(objective, w, compute_reference_hessian(w, X, **options))


@pytest.mark.parametrize("input_format", INPUT_FORMATS)
def test_multiclass_input_formats(input_format):
    W, X, y, options = make_multiclass_problem(30, 8, 3)
    objective = fl.Objective(INPUT_FORMATS[input_format](X), y, **options)
    *expected, hessian = compute_softmax_reference(W, X, y, **options)
    assert_results_close(objective(W), expected)
    assert objective.loss(W) == pytest.approx(expected[0], rel=1e-13)
    assert_hessian(objective, W, hessian)


@pytest.mark.parametrize("input_format", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (5, 0), (30, 8), (4100, 3)])
def test_degenerate_shapes(shape, input_format, backend):
    w, X, y, options = make_problem(*shape)
    objective = fl.Objective(input_format(X), y, **options)
    assert_results_close(objective(w), compute_reference_loss(w, X, y, **options))
    assert_hessian(objective, w, compute_reference_hessian(w, X, **options))
    W, X, y, options = make_multiclass_problem(*shape, 4)
    objective = fl.Objective(input_format(X), y, **options)
    *expected, hessian = compute_softmax_reference(W, X, y, **options)
    assert_results_close(objective(W), expected)
    assert_hessian(objective, W, hessian)


@pytest.mark.parametrize("n_classes", [None, 3])
@pytest.mark.parametrize("input_format", [np.asarray, sparse.csr_array])
def test_zero_rows_allow_sum_and_reject_mean(input_format, n_classes, backend):
    X = input_format(np.zeros((0, 2)))
    w = np.ones(2 * (n_classes or 1))
    objective = fl.Objective(X, [], l2=2.0, reduction="sum", n_classes=n_classes)
    assert_results_close(objective(w), (w.size, 2 * w))
    assert_hessian(objective, w, 2 * np.eye(w.size))
    with pytest.raises(ValueError, match="no rows"):
        fl.Objective(X, [], n_classes=n_classes)


def test_objective_with_zero_nnz(backend):
    objective = fl.Objective(sparse.csr_array((4, 3)), [0, 1, 1, 1])
    assert_results_close(objective(np.ones(3)), (np.log(2), np.zeros(3)))
    assert_hessian(objective, np.ones(3), np.zeros((3, 3)))


@pytest.mark.parametrize("labels", [lambda y: y, lambda y: 2 * y - 1, lambda y: y > 0, pd.Series])
def test_label_encodings(labels, backend):
    w, X, y, _ = make_problem(20, 4)
    y = (y > 0.5).astype(int)
    objective = fl.Objective(X, labels(y), reduction="sum")
    assert_results_close(objective(w[1:]), compute_reference_loss(w[1:], X, y, reduction="sum"))


def test_soft_labels_and_flat_coefficients(backend):
    W, X, _, options = make_multiclass_problem(20, 4, 5)
    y = np.random.default_rng(2).dirichlet(np.ones(5), 20)
    objective = fl.Objective(X, np.asfortranarray(y), **options)
    loss, grad, _ = compute_softmax_reference(W, X, y, **options)
    assert objective.n_parameters == W.size
    assert_results_close(objective(W.ravel()), (loss, grad.ravel()))
    assert_results_close(objective(np.asfortranarray(W)), (loss, grad))


def test_two_class_softmax_equals_binary_loss(backend):
    w, X, y, _ = make_problem(20, 5)
    W = np.c_[np.zeros(5), w[1:]]
    y = (y > 0.5).astype(int)
    loss, grad = fl.Objective(X, y, n_classes=2)(W)
    assert_results_close((loss, grad[:, 1]), fl.Objective(X, y)(w[1:]))


@pytest.mark.parametrize("n_classes", [None, 3])
def test_integer_weights_equal_repeated_rows(n_classes, backend):
    w, X, y, _ = make_multiclass_problem(20, 4, 3) if n_classes else make_problem(20, 4)
    counts = np.arange(20) % 4
    options = {"fit_intercept": True, "n_classes": n_classes}
    weighted = fl.Objective(X, y, sample_weight=counts, **options)
    repeated = fl.Objective(X.repeat(counts, axis=0), y.repeat(counts), **options)
    assert_results_close(weighted(w), repeated(w))
    assert_allclose(weighted.hessp(w, w), repeated.hessp(w, w), rtol=1e-11, atol=1e-13)


def test_extreme_logits(backend):
    assert_results_close(fl.Objective([[1.0]], [1])([-800.0]), (800, [-1]))
    objective = fl.Objective([[1.0], [1.0]], [1, 1], offset=[0, -np.inf], sample_weight=[1, 0])
    assert_results_close(objective([0.0]), (np.log(2), [-0.5]))
    assert np.isnan(fl.Objective([[np.nan]], [1]).loss([1.0]))
    masked = fl.Objective([[1.0]], [0], offset=[[0, -np.inf, 0]], n_classes=3)
    assert_results_close(masked(np.ones(3)), (np.log(2), [-0.5, 0, 0.5]))
    assert_allclose(masked.hessian(np.ones(3)).diagonal(), [0.25, 0, 0.25])


@pytest.mark.parametrize("n_classes", [None, 3])
def test_results_have_the_dtype_of_w(n_classes, backend):
    w, X, y, options = make_multiclass_problem(30, 6, 3) if n_classes else make_problem(30, 6)
    objective = fl.Objective(X, y, **options)
    w_float32 = w.astype(np.float32).ravel()
    loss, grad = objective(w_float32)
    assert type(loss) is type(objective.loss(w_float32)) is float
    results = grad, objective.hessp(w_float32, w_float32), objective.hessian(w_float32).diagonal()
    w = w_float32.astype(np.float64)
    float64_results = objective(w)[1], objective.hessp(w, w), objective.hessian(w).diagonal()
    for result, expected in zip(results, float64_results, strict=True):
        assert result.dtype == np.float32
        assert_allclose(result, expected, rtol=1e-6, atol=1e-7)
    assert objective.hessian(np.zeros(w.size, int)).dtype == np.float64


@pytest.mark.parametrize("n_classes", [None, 3])
def test_w_may_change_in_place(n_classes, backend):
    w, X, y, options = make_multiclass_problem(30, 6, 3) if n_classes else make_problem(30, 6)
    objective = fl.Objective(X, y, **options)
    v = np.ones(w.size)
    hessian = objective.hessian(w)
    before = objective.hessp(w, v)
    _, grad = objective(w)
    grad_copy = grad.copy()
    w *= 3
    fresh = fl.Objective(X, y, **options)
    assert_array_equal(objective.hessp(w, v), fresh.hessp(w, v))
    assert_array_equal(hessian @ v, before)
    expected = fresh(w)[1]
    assert objective(w, out=w)[1] is w
    assert_array_equal(w, expected)
    assert_array_equal(grad, grad_copy)


@pytest.mark.parametrize("n_classes", [None, 3])
def test_inputs_are_copied_and_pickled(n_classes, backend):
    w, X, y, options = make_multiclass_problem(30, 6, 3) if n_classes else make_problem(30, 6)
    X = sparse.csr_array(X)
    objective = fl.Objective(X, y, **options)
    before = objective(w)
    for array in X.data, X.indices, X.indptr, y, options["sample_weight"], options["offset"]:
        array[...] = 10**6
    assert_results_close(objective(w), before)
    assert_results_close(pickle.loads(pickle.dumps(objective))(w), before)


@pytest.mark.parametrize("n_classes", [None, 3])
@pytest.mark.parametrize("method", ["L-BFGS-B", "Newton-CG", "trust-ncg", "trust-constr"])
def test_scipy_minimize_converges(method, n_classes):
    _, X, y, options = make_multiclass_problem(80, 6, 3) if n_classes else make_problem(80, 6)
    objective = fl.Objective(X, y, **options)
    second_order = {
        "L-BFGS-B": {},
        "trust-constr": {"hess": objective.hessian},
    }.get(method, {"hessp": objective.hessp})
    start = np.zeros(objective.n_parameters)
    solution = minimize(objective, start, jac=True, method=method, **second_order)
    assert np.abs(objective(solution.x)[1]).max() < 1e-3 * np.abs(objective(start)[1]).max()


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"y": [0, 2, 1]}, r"y\[1\] = 2"),
        ({"y": [0, -1, 1]}, "mixes labels"),
        ({"y": [0, 1]}, "y must have shape"),
        ({"X": [1, 2, 3]}, "two dimensions"),
        ({"sample_weight": [1, -1, 1]}, r"sample_weight\[1\]"),
        ({"sample_weight": [0, 0, 0]}, "all zero"),
        ({"offset": [1, 2]}, "offset must have shape"),
        ({"l2": -1}, "l2 must"),
        ({"reduction": "none"}, "reduction must"),
        ({"n_classes": 1}, "n_classes must"),
        ({"n_classes": 2.0}, "n_classes must"),
        ({"n_classes": 3, "y": [0, 3, 1]}, r"y\[1\] = 3"),
        ({"n_classes": 3, "y": [0, 0.5, 1]}, r"y\[1\] = 0.5"),
        ({"n_classes": 3, "y": [0, 1]}, "y must have shape.*rows of X"),
        ({"n_classes": 3, "y": np.ones((3, 3))}, "sum to 1"),
        ({"n_classes": 3, "offset": [1, 2, 3]}, "offset must have shape"),
        ({"n_classes": 3, "sample_weight": [1, np.nan, 1]}, r"sample_weight\[1\]"),
    ],
)
def test_constructor_rejects_invalid_input(changes, message, backend):
    with pytest.raises(ValueError, match=message):
        fl.Objective(**{"X": np.ones((3, 2)), "y": [0, 1, 1], **changes})


@pytest.mark.parametrize("n_classes", [None, 3])
def test_methods_reject_wrong_shapes(n_classes):
    objective = fl.Objective(np.ones((3, 2)), [0, 1, 1], n_classes=n_classes)
    w = np.zeros(objective.n_parameters)
    for call in objective, objective.loss, objective.hessian:
        with pytest.raises(ValueError, match="w must have shape"):
            call(w[1:])
    with pytest.raises(ValueError, match="v must have shape"):
        objective.hessp(w, w[1:])
    with pytest.raises(ValueError, match="out must have shape"):
        objective(w, out=w[1:])


def test_softmax_curvature_of_saturated_row(backend):
    objective = fl.Objective([[1.0]], [0], n_classes=2)
    W = np.array([[0.0, -50.0]])
    assert_allclose(objective.hessian(W).diagonal(), np.exp([-50, -50]), rtol=1e-14)
    assert_allclose(objective.hessp(W, [[1.0, 0.0]]), np.exp(-50) * np.array([[1, -1]]), rtol=1e-14)


def test_zero_weight_row_has_no_curvature(backend):
    W, X, y, options = make_multiclass_problem(9, 4, 3)
    options["sample_weight"][0] = 0
    expected = fl.Objective(X, y, **options).hessian(W)
    options["offset"][0] = -np.inf
    hessian = fl.Objective(X, y, **options).hessian(W)
    assert_array_equal(hessian @ W.ravel(), expected @ W.ravel())
    assert_array_equal(hessian.diagonal(), expected.diagonal())


def test_int16_is_stored_as_float32():
    X = np.arange(600, dtype=np.int16).reshape(-1, 3)
    assert fl.Objective(X, X[:, 0] % 2).nbytes == 4 * X.size
