from functools import cache

import mpmath
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax, softmax

import fastlogit as fl
from fastlogit._backends.contract import ABSENT, INVALID_WEIGHT
from fastlogit._config import get_active_config

INF = np.inf
NAN = np.nan
DTYPES = [np.float32, np.float64]
# Both sides of each threshold between the kernel's vectorization strategies.
CLASS_COUNTS = [1, 2, 3, 4, 5, 20, 32, 33, 100, 2500]


def make_problem(n_rows, n_classes, dtype=np.float64, is_soft=False):
    rng = np.random.default_rng(n_classes)
    y = (
        rng.dirichlet(np.ones(n_classes), n_rows).astype(dtype)
        if is_soft
        else rng.integers(0, n_classes, n_rows)
    )
    return y, (3 * rng.normal(size=(n_rows, n_classes))).astype(dtype), rng.uniform(0, 2, n_rows)


def pad_classes(rows, n_classes, dtype=np.float64, fill=-INF):
    """Append masked classes, up to `n_classes` in all."""
    rows = np.array(rows, dtype)
    return np.pad(rows, [(0, 0), (0, n_classes - rows.shape[1])], constant_values=fill)


@pytest.mark.parametrize("is_soft", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_matches_scipy(kernels, dtype, is_soft):
    tolerances = {"rtol": 30 * np.finfo(dtype).eps, "atol": 30 * np.finfo(dtype).eps}
    for n_classes in CLASS_COUNTS:
        y, Z, weight = make_problem(30_000 // n_classes + 1, n_classes, dtype, is_soft)
        targets = y.astype(float) if is_soft else y[:, None] == np.arange(n_classes)
        z = Z.astype(float)
        losses = -weight * (targets * log_softmax(z, axis=1)).sum(axis=1)
        gradients = weight[:, None] * (softmax(z, axis=1) - targets)
        for reduction, scale in [("none", 1), ("sum", 1), ("mean", 1 / weight.sum())]:
            loss, grad = fl.softmax_loss_and_grad(y, Z, sample_weight=weight, reduction=reduction)
            assert grad.dtype == dtype
            assert loss.dtype == dtype if reduction == "none" else type(loss) is float
            assert_allclose(
                loss / scale, losses if reduction == "none" else losses.sum(), **tolerances
            )
            assert_allclose(grad / scale, gradients, **tolerances)


@cache
@mpmath.workprec(1200)
def compute_exact_cases(n_classes, dtype):
    """Logits on a grid, so that their differences are exact, out to where exp underflows."""
    rng = np.random.default_rng(n_classes)
    n_rows = 600 // n_classes + 12
    Z = rng.uniform(-1, 1, (n_rows, n_classes)) * rng.choice([0.1, 1, 3], (n_rows, 1))
    y = rng.integers(0, n_classes, n_rows)
    logit_gap = rng.uniform(-1, 1, n_rows) * rng.choice(
        [3, 30, -0.85 * np.log(np.finfo(dtype).tiny)], n_rows
    )
    Z[np.arange(n_rows), y] += logit_gap
    Z = (np.round(Z * 1024) / 1024).astype(dtype)
    exponentials = np.frompyfunc(lambda z: mpmath.exp(float(z)), 1, 1)(Z)
    p = exponentials / exponentials.sum(axis=1, keepdims=True)
    losses = [float(-mpmath.log(probability)) for probability in p[np.arange(n_rows), y]]
    return y, Z, losses, (p - np.eye(n_classes, dtype=int)[y]).astype(float)


@pytest.mark.parametrize("n_classes", [2, 3, 20, 100])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_result_has_full_relative_accuracy(kernels, dtype, n_classes):
    y, Z, losses, gradients = compute_exact_cases(n_classes, dtype)
    for labels in (y, np.eye(n_classes)[y]):
        loss, grad = fl.softmax_loss_and_grad(labels, Z, reduction="none")
        assert_allclose(loss, losses, rtol=4 * np.finfo(dtype).eps)
        assert_allclose(grad, gradients, rtol=4 * np.finfo(dtype).eps)


TAIL = 1.9287498479639178e-22


@pytest.mark.parametrize(
    "logits, label, loss, grad",
    [
        ([2, -INF, 2], 0, np.log(2), [-0.5, 0, 0.5]),
        ([2, -INF, 2], 1, INF, [0.5, -1, 0.5]),
        ([0, -50, -INF], 0, TAIL, [-TAIL, TAIL, 0]),
        ([0, -800, -INF], 1, 800, [1, -1, 0]),
        ([-1e30, -1e30, -2e30], 1, np.log(2), [0.5, -0.5, 0]),
        ([0.0, -0.0, -1e-30], 2, np.log(3), [1 / 3, 1 / 3, -2 / 3]),
        ([1, INF, 2], 1, 0, [0, 0, 0]),
        ([1, INF, 2], 0, INF, [-1, 1, 0]),
    ],
)
def test_known_values(kernels, logits, label, loss, grad):
    for n_classes in (3, 7, 70):
        for dtype in DTYPES:
            for y in ([label], np.eye(n_classes)[[label]]):
                result = fl.softmax_loss_and_grad(y, pad_classes([logits], n_classes, dtype))
                assert_allclose(result[0], loss, rtol=3 * np.finfo(dtype).eps)
                assert_allclose(
                    result[1], pad_classes([grad], n_classes, fill=0), rtol=3 * np.finfo(dtype).eps
                )


@pytest.mark.parametrize("n_classes", [3, 7, 70])
def test_undefined_rows_give_nan_unless_their_weight_is_zero(kernels, n_classes):
    rows = [[NAN, 0, 1], [0, 1, NAN], [0, -NAN, 1], [INF, NAN, 0], [INF, INF, 0], [-INF] * 3]
    Z = pad_classes([*rows, [0, 0, -INF]], n_classes)
    classes = np.zeros(7, int)
    for y in (classes, np.eye(n_classes)[classes]):
        loss, grad = fl.softmax_loss_and_grad(y, Z, reduction="none")
        assert np.isnan(loss[:-1]).all() and np.isnan(grad[:-1]).all()
        assert np.isfinite(loss[-1]) and np.isfinite(grad[-1]).all()
        loss, grad = fl.softmax_loss_and_grad(y, Z, sample_weight=[0] * 6 + [3])
        assert loss == pytest.approx(np.log(2), rel=1e-15)
        assert not grad[:-1].any()


def test_two_classes_are_the_logistic_loss(kernels):
    y, Z, weight = make_problem(500, 2, is_soft=True)
    loss, grad = fl.softmax_loss_and_grad(y, Z, sample_weight=weight)
    binary = fl.logistic_loss_and_grad(y[:, 1], Z[:, 1] - Z[:, 0], sample_weight=weight)
    assert loss == pytest.approx(binary[0], rel=1e-14)
    assert_allclose(grad[:, 1], binary[1], atol=1e-17)


def test_integer_weights_are_repeated_rows(backend):
    y, Z, _ = make_problem(50, 4)
    counts = np.arange(50) % 3
    repeated = fl.softmax_loss_and_grad(y.repeat(counts), Z.repeat(counts, axis=0))[0]
    assert fl.softmax_loss_and_grad(y, Z, sample_weight=counts)[0] == pytest.approx(repeated, 1e-14)


@pytest.mark.parametrize("n_classes", [3, 100])
def test_results_are_bitwise_identical_at_any_thread_count(backend, n_classes):
    y, Z, weight = make_problem(100_000 // n_classes, n_classes)
    loss, grad = fl.softmax_loss_and_grad(y, Z, sample_weight=weight)
    with fl.config_context(threads=1):
        serial = fl.softmax_loss_and_grad(y, Z, sample_weight=weight)
    assert loss == serial[0]
    assert_array_equal(grad, serial[1])


@pytest.mark.parametrize("is_soft", [False, True])
@pytest.mark.parametrize("n_classes", [3, 20, 100])
def test_kernel_gives_probabilities_and_works_in_place(kernels, n_classes, is_soft):
    y, Z, weight = make_problem(700, n_classes, is_soft=is_soft)
    loss, gradients = fl.softmax_loss_and_grad(y, Z, sample_weight=weight, reduction="sum")

    def run_kernel(y, Z, grad, proba, weight=weight):
        return get_active_config().run_kernel(
            10**6,
            get_active_config().kernels.evaluate_softmax_loss,
            y,
            Z,
            weight,
            2.0,
            ABSENT,
            grad,
            proba,
        )

    for overwritten in (0, 1):
        grad = Z.copy()
        proba = Z.copy()
        result = run_kernel(y, (grad, proba)[overwritten], grad, proba)
        assert (result.loss, result.weight_sum) == pytest.approx((loss, weight.sum()), rel=1e-14)
        assert result.status == 0
        assert_array_equal(grad, 2 * gradients)
        assert_allclose(proba, softmax(Z, axis=1), rtol=1e-14)
    for labels, expected in [(y, loss), (ABSENT, 0)]:
        in_place = Z.copy()
        assert run_kernel(labels, in_place, ABSENT, in_place).loss == pytest.approx(
            expected, rel=1e-14, abs=0
        )
        assert_array_equal(in_place, proba)
    assert run_kernel(y, Z, grad, ABSENT, -weight).status == INVALID_WEIGHT


def test_input_formats(backend):
    y, Z, _ = make_problem(12, 5)
    loss, grad = fl.softmax_loss_and_grad(y, Z)
    read_only = np.frombuffer(Z.tobytes()).reshape(Z.shape)
    for labels, logits in [
        (y.tolist(), Z.tolist()),
        (pd.Series(y), pd.DataFrame(Z)),
        (y.astype(np.uint8), np.asfortranarray(Z)),
        (y.astype(np.float16), Z.astype(">f8")),
        (y.repeat(2)[::2], read_only),
        (y.reshape(3, 4), Z.reshape(3, 4, 5)),
    ]:
        result = fl.softmax_loss_and_grad(labels, logits)
        assert result[0] == loss
        assert_array_equal(result[1], grad.reshape(np.shape(logits)))
    one_hot = pd.get_dummies(pd.Categorical(y, range(5)))
    assert_allclose(fl.softmax_loss_and_grad(one_hot, Z)[1], grad, rtol=1e-14)
    one_row = fl.softmax_loss_and_grad(0, [0, -50], sample_weight=2, reduction="none")
    assert_allclose([one_row[0], *one_row[1]], [2 * TAIL, -2 * TAIL, 2 * TAIL], rtol=1e-15)
    loss, grad = fl.softmax_loss_and_grad([], np.empty((0, 3)), reduction="sum")
    assert loss == 0 and grad.shape == (0, 3)


@pytest.mark.parametrize(
    "y, options, message",
    [
        ([0, 3], {}, r"from 0 to 2, got y\[1\] = 3"),
        ([-1, 0], {}, r"y\[0\] = -1"),
        ([0, 2**32], {}, r"y\[1\] = 4294967296"),
        (np.array([0, 2**64 - 1], np.uint64), {}, r"y\[1\] = 18446744073709551615"),
        ([0, 1.5], {}, r"y\[1\] = 1.5"),
        ([NAN, 1], {}, r"y\[0\] = nan"),
        ([INF, 1], {}, r"y\[0\] = inf"),
        ([0, 1, 2], {}, r"shape \(2,\) for class indices or \(2, 3\)"),
        ([[0], [1]], {}, r"got \(2, 1\)"),
        ([[1, 0, 0], [0.6, 0.6, -0.2]], {}, r"probabilities, got y\[1, 2\] = -0.2"),
        ([[1, 0, 0], [NAN, 0, 1]], {}, r"y\[1, 0\] = nan"),
        ([[1, 0, 0], [INF, 0, 1]], {}, r"y\[1, 0\] = inf"),
        ([[1, 0, 0], [1, 0, 1]], {}, r"sum to 1, got the sum of y\[1\] = 2.0"),
        ([[0, 0, 0], [1, 0, 0]], {}, r"sum of y\[0\] = 0.0"),
        ([0, 1], {"sample_weight": [1, -1]}, r"sample_weight\[1\] = -1"),
        ([0, 1], {"sample_weight": [0, 0]}, "all zero"),
        ([0, 1], {"sample_weight": [1, 1, 1]}, "the rows of Z"),
        ([0, 1], {"reduction": "max"}, "reduction"),
    ],
)
def test_invalid_input_is_named(kernels, y, options, message):
    with pytest.raises(ValueError, match=message):
        fl.softmax_loss_and_grad(y, np.zeros((2, 3)), **options)


def test_invalid_label_is_found_in_large_input(kernels):
    y, Z, _ = make_problem(1000, 50)
    targets = np.eye(50)[y]
    y[-1] = 50
    targets[-1, :2] += [-2, 2]
    for labels in (y, targets):
        with pytest.raises(ValueError, match=r"y\[999"):
            fl.softmax_loss_and_grad(labels, Z)


def test_missing_classes_or_rows_raise():
    for Z in (1.0, np.empty((2, 0))):
        with pytest.raises(ValueError, match="one or more classes"):
            fl.softmax_loss_and_grad([0, 0], Z)
    with pytest.raises(ValueError, match="no rows"):
        fl.softmax_loss_and_grad([], np.empty((0, 3)))
