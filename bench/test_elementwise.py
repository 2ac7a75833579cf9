"""The elementwise functions of logits, input checks included."""

from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import pytest

import fastlogit as fl
from bench.baselines.elementwise import load_library
from bench.harness.implementations import BACKENDS, DTYPES, make_params
from bench.harness.reference import assert_matches_reference
from bench.harness.timing import Target


class Comparison(NamedTuple):
    peers: list[str]
    target: Target


FRAMEWORKS = ["torch", "torch_compile", "jax"]
LARGE_INPUT_COMPARISONS = {
    "logistic_loss_and_grad": Comparison([*FRAMEWORKS, "sklearn"], Target(3, 2)),
    "softplus": Comparison([*FRAMEWORKS, "scipy"], Target(2, 1.5)),
    "log_sigmoid": Comparison([*FRAMEWORKS, "scipy"], Target(2, 1.5)),
    "sigmoid": Comparison([*FRAMEWORKS, "scipy"], Target(1, None)),
}
SMALL_INPUT_COMPARISONS = dict.fromkeys(
    [*LARGE_INPUT_COMPARISONS, "logit", "logistic_loss", "logistic_grad_and_hess"],
    Comparison(["numpy"], Target(1, None)),
)
COMPARISONS = {
    "256": SMALL_INPUT_COMPARISONS,
    "1e5": LARGE_INPUT_COMPARISONS,
    "1e7": LARGE_INPUT_COMPARISONS,
}


@lru_cache(maxsize=1)
def make_arguments(function, size, dtype):
    rng = np.random.default_rng(0)
    length = int(float(size))
    if function == "logit":
        return [rng.uniform(0.001, 0.999, length).astype(dtype)]
    logits = (3 * rng.normal(size=length)).astype(dtype)
    if function.startswith("logistic"):
        return [rng.integers(0, 2, length).astype(dtype), logits]
    return [logits]


@pytest.mark.parametrize(
    "function, size, dtype, implementation",
    [
        param
        for size, comparisons in COMPARISONS.items()
        for function, comparison in comparisons.items()
        for dtype in DTYPES
        for param in make_params(function, size, dtype, peers=comparison.peers, quick=size != "1e7")
    ],
)
def test_elementwise(timer, bench_config, function, size, dtype, implementation):
    arrays = make_arguments(function, size, dtype)
    call = fastlogit_call = partial(getattr(fl, function), *arrays)
    if implementation not in BACKENDS:
        library = load_library(implementation, bench_config.threads)
        call = partial(library.functions[function], *map(library.to_array, arrays))
    timer.result.target = COMPARISONS[size][function].target
    assert_matches_reference(timer.result.case, timer.measure(call), fastlogit_call, dtype)
