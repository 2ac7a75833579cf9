"""Threads that read a model during training see a consistent model, and change nothing."""

import copy
import pickle
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.stochastic import get_parameters, make_counts, make_model

import fastlogit as fl


@pytest.fixture(autouse=True)
def switch_threads_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def save_and_load(model, path):
    fl.save(model, path)
    return fl.load(path)


def describe_model(model, X):
    """Includes the training state, through the result of one more update."""
    y = np.arange(X.shape[0]) % 2
    counts = model.n_iter_, len(model.loss_history_)
    return np.r_[counts, get_parameters(model), get_parameters(model.partial_fit(X, y))]


READERS = {
    "predict_proba": lambda model, X, path: model.predict_proba(X),
    "coef_": lambda model, X, path: model.coef_.copy(),
    "pickle": lambda model, X, path: describe_model(pickle.loads(pickle.dumps(model)), X),
    "save": lambda model, X, path: describe_model(save_and_load(model, path), X),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    "kind, method",
    [("linear", "partial_fit"), ("fm", "partial_fit"), ("softmax", "fit"), ("linear", "warm fit")],
)
def test_reader_sees_the_model_between_two_calls(tmp_path, kind, reader, method):
    X, y = make_counts(kind, n_rows=800, n_columns=100)
    batches = [(X[rows], y[rows]) for rows in np.split(np.arange(len(y)), 4)]
    model = make_model(kind, alpha=1e-3, max_iter=1, warm_start=method == "warm fit")
    model.fit(*batches[0])
    reference = copy.deepcopy(model)
    method = method.removeprefix("warm ")

    def read(model):
        return READERS[reader](model, X[:8], tmp_path / "model.fl")

    def train():
        for batch in batches[1:]:
            getattr(model, method)(*batch)

    expected = [read(reference)]
    expected += [read(getattr(reference, method)(*batch)) for batch in batches[1:]]
    observed = []
    with ThreadPoolExecutor(1) as executor:
        training = executor.submit(train)
        while not (observed and training.done()):
            observed.append(read(model))
            time.sleep(1e-4)  # or the reader would starve training of the lock
        training.result()
    for value in observed:
        assert any(
            value.shape == other.shape and np.allclose(value, other, rtol=1e-12, atol=0)
            for other in expected
        )
    assert_array_equal(describe_model(model, X[:8]), describe_model(reference, X[:8]))


def test_pickle_is_consistent_at_every_call_inside_partial_fit():
    X, y = make_counts(n_rows=40, n_columns=5)
    model = make_model(alpha=1e-3).partial_fit(X, y)
    expected = [describe_model(copy.deepcopy(model), X)]
    futures = []

    def pickle_in_another_thread(frame, event, argument):
        if event == "call":
            futures.append(executor.submit(pickle.dumps, model))
            wait(futures[-1:], timeout=0.005)  # the training thread may hold a lock

    with ThreadPoolExecutor(1) as executor:
        sys.setprofile(pickle_in_another_thread)
        try:
            model.partial_fit(X, 1 - y)
        finally:
            sys.setprofile(None)
    expected.append(describe_model(model, X))
    for pickled in {future.result() for future in futures}:
        observed = describe_model(pickle.loads(pickled), X)
        assert any(np.array_equal(observed, other) for other in expected)
