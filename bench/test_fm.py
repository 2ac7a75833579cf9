"""A whole fit of the factorization machine, against the training loop of one in PyTorch."""

from functools import partial

import pytest

import fastlogit as fl
from bench.baselines.factorization_machine import TorchFM
from bench.harness.implementations import DTYPES, FAST_BACKENDS, make_params
from bench.harness.problems import Problem, compute_mean_loss
from bench.harness.timing import Target

N_FACTORS = 8
BATCH_SIZE = 8192
EPOCHS = 3
FACTOR_ALPHAS = {"fixed_alpha": 1e-3, "auto_alpha": "auto"}  # PyTorch does not search for it


@pytest.mark.parametrize(
    "workload, dtype, variant, implementation",
    [
        param
        for dtype in DTYPES
        for variant in FACTOR_ALPHAS
        for param in make_params(
            "ctr",
            dtype,
            variant,
            peers=["torch"],
            backends=FAST_BACKENDS,
            quick=dtype == "float64" and variant == "fixed_alpha",
        )
    ],
)
def test_fm_fit(timer, bench_config, workload, dtype, variant, implementation):
    problem = Problem(bench_config, workload, "held_out", dtype)
    X, y = problem.load_training_data()
    timer.result.target = Target(3, 3) if variant == "fixed_alpha" else None
    if implementation == "torch":
        peer = TorchFM(X, y, N_FACTORS, BATCH_SIZE)
        epoch_seconds = timer.measure_baseline(partial(peer.train, 1))
        timer.measure(partial(peer.train, EPOCHS), EPOCHS * epoch_seconds)
        logits = peer.compute_logits(peer.indices[:BATCH_SIZE]).detach().numpy()
    else:
        model = fl.FMClassifier(
            N_FACTORS,
            alpha=1 / (problem.C * len(y)),
            factor_alpha=FACTOR_ALPHAS[variant],
            batch_size=BATCH_SIZE,
            max_iter=EPOCHS,
            tol=None,
            random_state=0,
        )
        logits = timer.measure(partial(model.fit, X, y)).decision_function(X[:BATCH_SIZE])
    y = y[:BATCH_SIZE]
    constant_model_loss = compute_mean_loss(y, fl.logit(y.mean()))
    assert compute_mean_loss(y, logits) < constant_model_loss
