"""L1 paths at equal accuracy, and cross-validation against scikit-learn's."""

import math
from functools import partial

import numpy as np
import pytest
from sklearn import datasets, linear_model

import fastlogit as fl
from bench import workloads
from bench.baselines.paths import MAX_GAP, PATH_PEERS, compute_objectives, to_column_major
from bench.harness.cache import get_or_compute, load_workload
from bench.harness.implementations import FAST_BACKENDS, make_params
from bench.harness.timing import Target

PENALTY_RATIO = 0.01
FILE_NAMES = {"rcv1": "rcv1_1000.svm", "sms_spam": "sms_spam.svm"}
# glum allocates a Hessian for all features, so it runs only on narrow data.
PATH_CASES = {
    "wide_dense": ["adelie", "skglm"],
    "tall_dense": ["adelie", "skglm", "glum"],
    "imdb": ["adelie", "skglm"],
    "rcv1": ["adelie", "skglm"],
    "sms_spam": ["adelie", "skglm", "glum"],
}
CV_TARGETS = {
    "text": 4,
    "dense": 4,
    "small": 1,
    "iris": 1,
    "wine": 1,
    "breast_cancer": 1,
    "digits": 1,
}


def load_path_data(config, name):
    if name == "wide_dense":
        rng = np.random.default_rng(0)
        X = rng.normal(size=(1000, max(20, int(20_000 * config.scale))))
        return X, 1.0 * (rng.logistic(size=1000) < X[:, :20] @ rng.normal(size=20))
    if name == "tall_dense":
        return workloads.make_workload("dense", scale=config.scale / 4)
    if name == "imdb":
        return load_workload(config, name)
    path = workloads.get_dataset_path("imdb").with_name(FILE_NAMES[name])
    if not path.exists():
        pytest.skip(f"{path} does not exist: set FASTLOGIT_DATA")
    X, y = fl.load_libsvm(path)
    return X.astype(np.float64), 1.0 * (y > 0)


def load_cv_data(config, name):
    if name == "text":
        return workloads.make_workload(name, scale=config.scale / 4)
    if name in ("dense", "small"):
        return load_workload(config, name)
    return getattr(datasets, f"load_{name}")(return_X_y=True)


@pytest.mark.parametrize(
    "name, implementation",
    [
        param
        for name, peers in PATH_CASES.items()
        for param in make_params(name, peers=peers, backends=FAST_BACKENDS, quick=name != "imdb")
    ],
)
def test_l1_path(timer, bench_config, name, implementation):
    X, y = load_path_data(bench_config, name)
    reference = fl.compute_regularization_path(X, y, penalty_ratio=PENALTY_RATIO, tol=1e-11)
    minima = compute_objectives(X, y, reference.Cs, reference)

    def compute_gap(path):
        return np.abs(compute_objectives(X, y, reference.Cs, path) / minima - 1).max()

    timer.result.target = Target(2, 2)
    if implementation in FAST_BACKENDS:
        path = timer.measure(
            partial(fl.compute_regularization_path, X, y, penalty_ratio=PENALTY_RATIO)
        )
        assert compute_gap(path) <= MAX_GAP
    else:
        peer = PATH_PEERS[implementation]
        alphas = 1 / (reference.Cs * len(y))
        compute = partial(peer.compute, to_column_major(X), y, alphas, threads=bench_config.threads)

        def find_tolerance():
            accurate = (tol for tol in peer.tolerances if compute_gap(compute(tol)) <= MAX_GAP)
            return next(accurate, peer.tolerances[-1])

        key = f"{name}-{implementation}-scale{bench_config.scale}"
        tol = get_or_compute(bench_config, "path-tolerances", key, find_tolerance)
        path = timer.measure(partial(compute, tol))
    timer.result.note = f"gap {compute_gap(path):.0e}"


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:lbfgs failed to converge")
@pytest.mark.parametrize(
    "name, implementation",
    [
        param
        for name in CV_TARGETS
        for param in make_params(name, peers=["sklearn"], backends=FAST_BACKENDS)
    ],
)
def test_cross_validation(timer, bench_config, name, implementation):
    X, y = load_cv_data(bench_config, name)
    timer.result.target = Target(CV_TARGETS[name], CV_TARGETS[name])
    is_peer = implementation == "sklearn"
    model = (linear_model if is_peer else fl).LogisticRegressionCV(scoring="neg_log_loss")
    is_slow = is_peer and name in ("text", "dense")
    timer.measure(partial(model.fit, X, y), math.inf if is_slow else None)
    score = model.scores_[model.classes_[-1]].mean(axis=0).max()
    timer.result.note = f"held-out loss {-score:.4f}"
    assert -score < np.log(len(model.classes_))
