"""Shapes, dtypes, weights and `out=` for the functions of logits."""

from fractions import Fraction
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from support.datasets import make_read_only

import fastlogit as fl

FUNCTIONS = [fl.softplus, fl.sigmoid, fl.log_sigmoid, fl.logit]
PARALLEL_SIZE = 50_003  # enough rows for two threads, with a partial last block
each_function = pytest.mark.parametrize("function", FUNCTIONS)


def make_inputs(size):
    """Return soft labels, logits and weights."""
    rng = np.random.default_rng(size)
    return rng.random(size), rng.normal(0, 4, size), rng.uniform(0, 3, size)


def make_unaligned(array):
    shifted = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    shifted[...] = array
    return shifted


CONVERTERS = {
    "list": np.ndarray.tolist,
    "fortran": np.asfortranarray,
    "strided": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "reversed": lambda array: array[::-1].copy()[::-1],
    "swapped bytes": lambda array: array.astype(array.dtype.newbyteorder()),
    "read-only": make_read_only,
    "unaligned": make_unaligned,
    "objects": lambda array: array.astype(object),
    "long double": lambda array: array.astype(np.longdouble),
    "frame": pd.DataFrame,
    "nullable frame": lambda array: pd.DataFrame(array, dtype="Float64"),
    "masked": np.ma.masked_invalid,
}


@pytest.mark.parametrize("array_format", CONVERTERS)
def test_every_array_format_gives_the_same_result(backend, array_format):
    y, z, weight = (array.reshape(5, 6) for array in make_inputs(30))
    convert = CONVERTERS[array_format]
    for function in FUNCTIONS:
        assert_array_equal(np.asarray(function(convert(y))), function(y), strict=True)
    loss, grad = fl.logistic_loss_and_grad(convert(y), convert(z), sample_weight=convert(weight))
    expected = fl.logistic_loss_and_grad(y, z, sample_weight=weight)
    assert loss == expected[0]
    assert_array_equal(grad, expected[1], strict=True)


@pytest.mark.parametrize(
    ("input_dtype", "result_dtype"),
    [
        ("f2", "f4"),
        ("f4", "f4"),
        (">f4", "f4"),
        ("f8", "f8"),
        ("i1", "f8"),
        ("u8", "f8"),
        ("?", "f8"),
    ],
)
def test_result_dtype(backend, input_dtype, result_dtype):
    x = np.array([0, 1], input_dtype)
    for function in FUNCTIONS:
        assert_array_equal(function(x), function(x.astype(result_dtype)), strict=True)
    loss, grad = fl.logistic_loss_and_grad([0.0, 1.0], x)
    assert (type(loss), grad.dtype) == (float, result_dtype)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (2, 3, 4)])
def test_any_shape(backend, shape):
    x = np.full(shape, 0.25)
    results = [function(x) for function in FUNCTIONS]
    results += [
        *fl.logistic_loss_and_grad(x, x, reduction="none"),
        *fl.logistic_grad_and_hess(x, x),
    ]
    assert {result.shape for result in results} == {shape}
    assert fl.logistic_loss(x, x, reduction="sum") == pytest.approx(x.size * 0.7634394198788436)


@each_function
@pytest.mark.parametrize("dtype", ["float32", "float64", "Float64"])
def test_pandas_input_keeps_its_labels(function, dtype):
    values = make_inputs(6)[0].astype(dtype.lower()).reshape(3, 2)
    expected = pd.DataFrame(function(values), index=[7, 7, 2], columns=["a", "b"])
    frame = pd.DataFrame(values, index=expected.index, columns=expected.columns, dtype=dtype)
    pd.testing.assert_frame_equal(function(frame), expected, check_exact=True)
    pd.testing.assert_series_equal(function(frame["b"]), expected["b"], check_exact=True)
    pd.testing.assert_index_equal(function(pd.Index(frame["b"])), pd.Index(expected["b"]))
    out = np.empty_like(values)
    assert function(frame, out=out) is out


def test_scalar_input_gives_a_scalar(backend):
    assert isinstance(fl.sigmoid(0), float)
    assert fl.logit(Fraction(1, 2)) == 0


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", "i4", "u4", "i8", "f2", "f4", ">i4"])
def test_label_dtypes(kernels, dtype):
    y, z, _ = make_inputs(300)
    y = y.round()
    expected = fl.logistic_loss_and_grad(y, z)
    for labels in (y, 2 * y - 1) if np.dtype(dtype).kind in "if" else (y,):
        loss, grad = fl.logistic_loss_and_grad(labels.astype(dtype), z)
        assert loss == pytest.approx(expected[0], rel=1e-15)
        assert_array_equal(grad, expected[1])


def test_float64_label_near_one_is_not_rounded_to_float32(kernels):
    loss = fl.logistic_loss([1 - 2.0**-40], np.float32([200]))
    assert loss == pytest.approx(200 * 2.0**-40, rel=1e-6, abs=0)


@pytest.mark.parametrize("size", [1, 255, 257, 4097, PARALLEL_SIZE])
def test_each_reduction_matches_numpy(kernels, size):
    y, z, weight = make_inputs(size)
    losses = weight * (y * np.logaddexp(0, -z) + (1 - y) * np.logaddexp(0, z))
    gradients = weight * (1 / (1 + np.exp(-z)) - y)
    for reduction, expected, scale in [
        ("none", losses, 1),
        ("sum", losses.sum(), 1),
        ("mean", losses.sum() / weight.sum(), 1 / weight.sum()),
    ]:
        options = {"sample_weight": weight, "reduction": reduction}
        loss, grad = fl.logistic_loss_and_grad(y, z, **options)
        assert_allclose(loss, expected, rtol=1e-13)
        assert_allclose(fl.logistic_loss(y, z, **options), expected, rtol=1e-13)
        assert_allclose(grad, scale * gradients, rtol=1e-13, atol=scale * 2e-15)


def test_results_are_bitwise_identical_at_any_thread_count(kernels):
    y, z, weight = make_inputs(4 * PARALLEL_SIZE)
    results = []
    for threads in (1, 2, 5):
        with fl.config_context(threads=threads):
            results.append((*fl.logistic_loss_and_grad(y, z, sample_weight=weight), fl.softplus(z)))
    np.testing.assert_equal(results[1:], [results[0]] * 2)


def test_integer_weights_are_repeated_rows(kernels):
    y, z, weight = make_inputs(100)
    counts = weight.astype(int)
    repeated = fl.logistic_loss(y.repeat(counts), z.repeat(counts))
    assert fl.logistic_loss(y, z, sample_weight=counts) == pytest.approx(repeated, rel=1e-14)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_weight_zero_gives_zero_for_any_logit(kernels, dtype):
    y = np.ones(40, dtype)
    z = np.tile(dtype([0, -np.inf, np.nan, 3]), 10)
    weight = np.tile(dtype([1, 0, 0, -0.0]), 10)
    loss, grad = fl.logistic_loss_and_grad(y, z, sample_weight=weight)
    assert loss == pytest.approx(np.log(2))
    assert_allclose(grad, -0.05 * weight, rtol=1e-6)
    assert_allclose(fl.logistic_loss(y, z, sample_weight=weight, reduction="none"), loss * weight)
    assert_array_equal(fl.logistic_grad_and_hess(y, z, sample_weight=weight)[1], 0.25 * weight)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_float32_mean_is_invariant_to_the_weight_scale(kernels, scale):
    y, z, weight = make_inputs(100)
    z = z.astype(np.float32)
    expected = fl.logistic_loss_and_grad(y, z, sample_weight=weight)
    loss, grad = fl.logistic_loss_and_grad(y, z, sample_weight=scale * weight)
    assert loss == pytest.approx(expected[0], rel=1e-14)
    assert_allclose(grad, expected[1], rtol=3e-7)


def generate_input_output_pairs(values):
    """Pairs of an input that equals `values` and an `out` for it."""
    size = values.size
    aliased = values.copy()
    strided = values.repeat(2)[::2]
    padded_right = np.append(values, 0)
    padded_left = np.append(0, values)
    mirrored = values.copy()
    yield values.copy(), np.empty(size)
    yield values.copy(), np.empty(2 * size)[::2]
    yield values.copy(), make_unaligned(values)
    yield aliased, aliased
    yield strided, strided
    yield padded_right[:-1], padded_right[1:]
    yield padded_left[1:], padded_left[:-1]
    yield mirrored, mirrored[::-1]


@each_function
def test_out_may_overlap_the_input(kernels, function):
    values = make_inputs(PARALLEL_SIZE)[0]
    for x, out in generate_input_output_pairs(values):
        assert function(x, out=out) is out
        assert_array_equal(out, function(values))


@pytest.mark.parametrize("name", ["y", "z", "sample_weight"])
def test_out_may_overlap_any_input_of_a_loss(kernels, name):
    inputs = dict(zip(("y", "z", "sample_weight"), make_inputs(PARALLEL_SIZE), strict=True))
    loss, grad = fl.logistic_loss_and_grad(**inputs)
    for array, out in generate_input_output_pairs(inputs[name]):
        result = fl.logistic_loss_and_grad(**{**inputs, name: array}, out=out)
        assert result[0] == loss
        assert result[1] is out
        assert_array_equal(out, grad)
    expected = fl.logistic_grad_and_hess(**inputs)
    for order in (1, -1):
        for array, out in generate_input_output_pairs(inputs[name]):
            pair = (out, np.empty(PARALLEL_SIZE))[::order]
            fl.logistic_grad_and_hess(**{**inputs, name: array}, out=pair)
            assert_array_equal(pair, expected)


def test_inputs_are_unchanged_and_results_share_no_memory(kernels):
    inputs = make_inputs(PARALLEL_SIZE)
    y, z, weight = inputs
    results = [function(y) for function in FUNCTIONS]
    results += fl.logistic_loss_and_grad(y, z, sample_weight=weight, reduction="none")
    results += fl.logistic_grad_and_hess(y, z, sample_weight=weight)
    assert_array_equal(inputs, make_inputs(PARALLEL_SIZE))
    assert not any(np.shares_memory(*pair) for pair in combinations([*inputs, *results], 2))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_any_floats_match_the_reference(kernels, dtype):
    info = np.finfo(dtype)

    @settings(max_examples=30, derandomize=True, deadline=None, database=None)
    @given(st.data(), st.integers(0, 300))
    def check_against_reference(data, size):
        z = data.draw(arrays(dtype, size, elements=st.floats(width=info.bits)))
        y = data.draw(arrays(dtype, size, elements=st.sampled_from([0, 1])))

        def compute_results():
            values = [function(z) for function in FUNCTIONS]
            return [*values, *fl.logistic_loss_and_grad(y, z, reduction="none")]

        with fl.config_context(backend="numpy"):
            expected = compute_results()
        assert_allclose(
            compute_results(), expected, rtol=6 * info.eps, atol=6 * info.smallest_subnormal
        )

    check_against_reference()
