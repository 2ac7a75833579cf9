"""The softmax loss, the information measures and the PyTorch loss."""

from functools import lru_cache, partial

import numpy as np
import pytest

import fastlogit as fl
from bench.baselines.elementwise import compile_with_torch
from bench.baselines.softmax import SOFTMAX_BUILDERS
from bench.harness.implementations import BACKENDS, DTYPES, make_params
from bench.harness.reference import assert_matches_reference
from bench.harness.timing import Target

SHAPES = {"10": (10,), "1e6": (10**6,), "1e5x10": (10**5, 10), "1e3x1e3": (1000, 1000)}


@pytest.mark.parametrize(
    "n_classes, dtype, implementation",
    [
        param
        for n_classes in (3, 20, 1000)
        for dtype in DTYPES
        for param in make_params(n_classes, dtype, peers=SOFTMAX_BUILDERS)
    ],
)
def test_softmax(timer, bench_config, n_classes, dtype, implementation):
    rng = np.random.default_rng(0)
    n_samples = int(1e6 * bench_config.scale) // n_classes
    y = rng.integers(0, n_classes, n_samples)
    logits = (3 * rng.normal(size=(n_samples, n_classes))).astype(dtype)
    call = fastlogit_call = partial(fl.softmax_loss_and_grad, y, logits)
    if implementation not in BACKENDS:
        call = SOFTMAX_BUILDERS[implementation](y, logits, bench_config.threads)
    timer.result.target = Target(2, 2)
    assert_matches_reference(timer.result.case, timer.measure(call), fastlogit_call, dtype)


@lru_cache(maxsize=1)
def make_uniform_pair(shape):
    return np.random.default_rng(0).random((2, *SHAPES[shape]))


@pytest.mark.parametrize(
    "function, shape, implementation",
    [
        param
        for shape in SHAPES
        for function in ("entropy", "cross_entropy", "kl_divergence")
        for param in make_params(function, shape, peers=["scipy"], quick=len(SHAPES[shape]) == 1)
    ],
)
def test_information(timer, function, shape, implementation):
    from scipy.stats import entropy

    p, q = make_uniform_pair(shape)
    arrays = [p] if function == "entropy" else [p, q]
    call = fastlogit_call = partial(getattr(fl, function), *arrays)
    if implementation not in BACKENDS:
        call = {
            "entropy": lambda: entropy(p, axis=-1),
            "cross_entropy": lambda: entropy(p, axis=-1) + entropy(p, q, axis=-1),
            "kl_divergence": lambda: entropy(p, q, axis=-1),
        }[function]
    timer.result.target = Target(1, 1) if shape == "10" else Target(5, 5)
    assert_matches_reference(timer.result.case, timer.measure(call), fastlogit_call)


@pytest.mark.parametrize(
    "size, implementation",
    [param for size in ("10", "1e6") for param in make_params(size, peers=["sklearn"])],
)
def test_binary_cross_entropy(timer, size, implementation):
    from sklearn.metrics import log_loss

    probabilities, draws = make_uniform_pair(size)
    y = (draws < probabilities).astype(int)
    fastlogit_call = partial(fl.binary_cross_entropy, y, probabilities)
    call = fastlogit_call if implementation in BACKENDS else partial(log_loss, y, probabilities)
    timer.result.target = Target(1, 1) if size == "10" else Target(20, 20)
    assert_matches_reference(timer.result.case, timer.measure(call), fastlogit_call)


@pytest.mark.parametrize(
    "size, weighting, dtype, implementation",
    [
        param
        for size, weighting in [
            ("1e6", "plain"),
            ("1e6", "weight"),
            ("1e6", "pos_weight"),
            ("256", "plain"),
        ]
        for dtype in DTYPES
        for param in make_params(
            size, weighting, dtype, peers=["torch", "torch_compile"], quick=weighting == "plain"
        )
    ],
)
def test_autograd(timer, bench_config, size, weighting, dtype, implementation):
    torch = pytest.importorskip("torch")
    from fastlogit.torch import logistic_loss

    def to_tensor(array):
        return torch.from_numpy(array.astype(dtype))

    torch.set_num_threads(bench_config.threads)
    rng = np.random.default_rng(0)
    length = int(float(size))
    logits = to_tensor(3 * rng.normal(size=length))
    y = to_tensor(rng.integers(0, 2, length))
    options = {
        "plain": {},
        "weight": {"weight": to_tensor(rng.random(length))},
        "pos_weight": {"pos_weight": to_tensor(np.array([3]))},
    }[weighting]

    def run_forward_and_backward(loss_function):
        inputs = logits.detach().requires_grad_()
        loss = loss_function(inputs, y, **options)
        loss.backward()
        return loss.item(), inputs.grad.numpy()

    def compute_torch_loss(*args, **kwargs):
        return torch.nn.functional.binary_cross_entropy_with_logits(*args, **kwargs)

    call = fastlogit_call = partial(run_forward_and_backward, logistic_loss)
    if implementation == "torch":
        eager_loss = torch.nn.functional.binary_cross_entropy_with_logits
        call = partial(run_forward_and_backward, eager_loss)
    elif implementation == "torch_compile":
        call = partial(run_forward_and_backward, compile_with_torch(compute_torch_loss))
    timer.result.target = Target(2, 2) if size == "1e6" else None
    assert_matches_reference(timer.result.case, timer.measure(call), fastlogit_call, dtype)
