"""Stopping, error handling and resumed training."""

import copy
import functools
import inspect
import os
import pickle
import signal
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from support.stochastic import (
    compute_loss,
    each_model,
    each_optimizer,
    fit_stream,
    get_parameters,
    make_counts,
    make_dense,
    make_model,
    pad_columns,
)

import fastlogit as fl


def assert_same_training_state(model, reference, X, y):
    assert model.loss_history_ == reference.loss_history_
    assert_array_equal(get_parameters(model), get_parameters(reference))
    assert_array_equal(
        get_parameters(model.partial_fit(X, y)), get_parameters(reference.partial_fit(X, y))
    )


@each_model
@each_optimizer
def test_two_warm_fits_of_two_epochs_equal_four_epochs(kind, optimizer):
    X, y = make_counts(kind)
    weight = np.arange(len(y)) % 3
    alpha = "auto" if optimizer == "ftrl" else 1e-3
    settings = {"alpha": alpha, "optimizer": optimizer, "l1_ratio": 0.3}
    model = (
        make_model(kind, max_iter=2, warm_start=True, **settings)
        .fit(X, y, weight)
        .fit(X, y, weight)
    )
    assert model.n_iter_ == 2
    assert_same_training_state(
        model, make_model(kind, max_iter=4, **settings).fit(X, y, weight), X, y
    )


@each_model
@each_optimizer
def test_reading_a_model_does_not_change_its_training(kind, optimizer):
    X, y = make_counts(kind)
    observed, unobserved = (make_model(kind, optimizer=optimizer, l1_ratio=0.3) for _ in range(2))
    for scale, rows in zip([0, 1, 1, 100, 1], np.split(np.arange(len(y)), 5), strict=True):
        for model in observed, unobserved:
            model.partial_fit(X[rows] * scale, y[rows], classes=np.unique(y))
        observed.predict(X)
    assert_same_training_state(observed, unobserved, X, y)
    assert_same_training_state(
        observed.fit(X, y, callback=lambda m: m.coef_ is None), unobserved.fit(X, y), X, y
    )


@each_optimizer
def test_single_row_stream_equals_batch_size_one(optimizer):
    X, y = make_counts(n_rows=100)
    settings = {"optimizer": optimizer, "learning_rate": 0.1, "alpha": 0.01, "l1_ratio": 0.5}
    whole = make_model(batch_size=1, shuffle=False, max_iter=1, **settings).fit(X, y)
    assert_allclose(
        get_parameters(fit_stream(make_model(**settings), X, y, 1)),
        get_parameters(whole),
        atol=1e-12,
    )


@pytest.mark.parametrize(
    "y, classes",
    [([0], [0, 1]), ([-1], [-1, 1]), ([True], [False, True]), ([0.25], [0, 1])],
)
def test_first_batch_with_one_class(y, classes):
    assert make_model().partial_fit([[1.0]], y).classes_.tolist() == classes


def test_classes_in_a_stream():
    X = np.eye(2)
    for y in [1, 1], ["a", "b"]:
        with pytest.raises(ValueError, match="classes must be passed"):
            make_model().partial_fit(X, y)
    model = make_model().partial_fit(X, ["b", "b"], classes=["b", "a"])
    assert model.predict(X).tolist() == ["b", "b"]
    for _ in range(30):
        model.partial_fit(X, [0.1, 0.9])
    assert model.predict(X).tolist() == ["a", "b"]
    with pytest.raises(ValueError, match="'c' is not among the classes"):
        model.partial_fit(X, ["a", "c"])
    with pytest.raises(ValueError, match="not the same as on the first call"):
        model.partial_fit(X, ["a", "b"], classes=["a", "b", "c"])
    with pytest.raises(ValueError, match="class_weight, got 'balanced'"):
        make_model(class_weight="balanced").partial_fit(X, [0, 1])


@each_model
def test_zero_weight_batch_changes_nothing(kind):
    X, y = make_counts(kind)
    model = make_model(kind)
    reference = make_model(kind).partial_fit(X, y, np.unique(y))
    model.partial_fit(X, y, np.unique(y), sample_weight=0)
    assert_allclose(model.predict_proba(X), 1 / (y.max() + 1))
    model.partial_fit(X, y).partial_fit(X, y, sample_weight=np.zeros(len(y)))
    assert_same_training_state(model, reference, X, y)


def run_with_interrupt(function, call_index=None):
    """Raises KeyboardInterrupt at that Python call, as SIGINT can. Returns the number of calls."""
    call_count = 0

    def count_call(frame, event, argument):
        nonlocal call_count
        # An exception in a finalizer or a generator that is being closed would be discarded.
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        if event == "call" and not is_generator and frame.f_code.co_name != "__del__":
            call_count += 1
            if call_count == call_index:
                raise KeyboardInterrupt

    sys.setprofile(count_call)
    try:
        function()
    finally:
        sys.setprofile(None)
    return call_count


@pytest.mark.parametrize("kind, n_columns", [("linear", 60), ("softmax", 20_000), ("fm", 20_000)])
@pytest.mark.parametrize("method", ["fit", "warm fit", "partial_fit", "edited partial_fit"])
def test_interrupted_call_leaves_the_model_unchanged(kind, n_columns, method):
    X, y = make_counts(kind)
    X = pad_columns(X, n_columns)
    model = make_model(kind, alpha=1e-3, max_iter=2, warm_start=method == "warm fit")
    model.fit(X, y)
    if method.startswith("edited"):
        model.coef_[0, 1] = 5
    reference = copy.deepcopy(model)

    def prepare_call(model):
        return functools.partial(getattr(model, method.split()[-1]), X * 50, y)

    prepare_call(copy.deepcopy(model))()  # compiles
    call_count = run_with_interrupt(prepare_call(copy.deepcopy(model)))
    for fraction in 0.1, 0.4, 0.7, 0.9:
        with pytest.raises(KeyboardInterrupt):
            run_with_interrupt(prepare_call(model), int(fraction * call_count))
    assert_same_training_state(model, reference, X, y)


def test_sigint_interrupts_the_first_fit():
    X, y = make_dense(n_rows=20_000)
    model = make_model(max_iter=10**9)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for delay in np.linspace(0.005, 0.015, 30):  # so that some signals arrive inside a kernel
            timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))
            with pytest.raises(KeyboardInterrupt):
                model.fit(
                    X, y, callback=lambda model, timer=timer: model.n_iter_ == 1 and timer.start()
                )
    finally:
        signal.signal(signal.SIGINT, before)
    assert not hasattr(model, "coef_")


@each_model
@each_optimizer
@pytest.mark.parametrize("rate", [1e6, 1e300])
def test_divergence_raises(kind, optimizer, rate):
    X, y = make_dense(kind)
    model = make_model(kind, optimizer=optimizer, learning_rate=0.01, alpha=0).fit(X, y)
    reference = pickle.loads(pickle.dumps(model))
    for method in model.fit, model.partial_fit:
        model.set_params(learning_rate=rate)
        with pytest.raises(fl.DivergenceError, match="diverged.*learning_rate"):
            method(X, y)
    assert_same_training_state(model.set_params(learning_rate=0.01), reference, X, y)


def test_overflow_in_the_last_step_is_divergence():
    model = make_model(optimizer="sgd", learning_rate=1e300, batch_size=999, max_iter=1)
    X, y = make_dense()
    with pytest.raises(fl.DivergenceError):
        model.fit(X * 1e30, y)


@each_model
def test_small_batch_memory_is_independent_of_the_column_count(kind):
    X, y = make_counts(kind, n_rows=40)
    n_columns = 300_000
    model = make_model(kind)
    narrow = make_model(kind).partial_fit(X, y, np.unique(y))
    wide = pad_columns(X, n_columns)
    model.partial_fit(wide, y, np.unique(y)).partial_fit(wide, y).predict(wide)
    tracemalloc.start()
    try:
        probabilities = model.partial_fit(wide, y).predict_proba(wide)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < n_columns  # under one byte for each column
    assert_allclose(
        probabilities, narrow.partial_fit(X, y).partial_fit(X, y).predict_proba(X), 1e-10
    )


@each_model
def test_widen_equals_training_with_empty_columns(kind):
    X, y = make_counts(kind)
    model = make_model(kind).fit(X[:, :3], y)
    with pytest.raises(ValueError, match="X has 60 features, but .* is expecting 3"):
        model.partial_fit(X, y)
    for n_columns in 4, 5, 60, 60:
        model.widen(n_columns)
    assert not model.coef_[:, 3:].any()
    assert_same_training_state(model, make_model(kind).fit(pad_columns(X[:, :3], 60), y), X, y)
    assert model.coef_[:, 3:].any()
    for n_columns, message in (59, "at least 60"), (2**31, "at most"):
        with pytest.raises(ValueError, match=message):
            model.widen(n_columns)
    with pytest.raises(NotFittedError):
        make_model(kind).widen(9)


@each_model
def test_early_stopping_keeps_the_best_epoch_and_resumes_from_it(kind):
    X, y = make_dense(kind, n_rows=400, n_columns=60)
    model = make_model(kind, tol=1e-3, max_iter=200, n_iter_no_change=4, alpha=0)
    history = model.fit(X[:100], y[:100], validation_data=(X[100:], y[100:])).validation_history_
    assert model.n_iter_ == len(history) == len(model.loss_history_) < 20
    assert compute_loss(model, X[100:], y[100:]) == pytest.approx(min(history))
    assert history[-1] > 1.02 * min(history)
    model.partial_fit(X[:1], y[:1], sample_weight=1e-9)
    assert compute_loss(model, X[100:], y[100:]) == pytest.approx(min(history), rel=0.01)


def test_callback_sees_each_epoch_and_can_stop():
    X, y = make_dense()
    seen = []

    def callback(model):
        seen.append(model.coef_)
        return model.n_iter_ == 3

    assert (
        make_model(alpha=1e-3, max_iter=9, tol=0).fit(X, y, callback=callback).n_iter_
        == len(seen)
        == 3
    )
    for epochs, coef in enumerate(seen, 1):
        assert_array_equal(coef, make_model(alpha=1e-3, max_iter=epochs).fit(X, y).coef_)


def test_reaching_max_iter_warns():
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        make_model(max_iter=2, tol=1e-3).fit(*make_dense())


def test_only_verbose_prints(capsys):
    make_model().fit(*make_dense())
    assert capsys.readouterr() == ("", "")
    make_model(verbose=1).fit(*make_dense())
    assert "720/720" in capsys.readouterr().err


@each_model
@each_optimizer
@pytest.mark.parametrize("started", [True, False])
def test_training_resumes_from_assigned_coefficients(kind, optimizer, started):
    X, y = make_counts(kind)
    model = make_model(kind, optimizer=optimizer, alpha=1e-4, l1_ratio=0.5)
    model.partial_fit(X, y, np.unique(y), sample_weight=float(started))
    earlier = model.coef_
    kept = model.coef_.copy()
    source = make_model(kind, alpha=0.01, l1_ratio=1, max_iter=20, random_state=1).fit(X, y)
    for name in ("coef_", "intercept_", "factors_")[: 2 + (kind == "fm")]:
        setattr(model, name, getattr(source, name))
    assert_array_equal(earlier, kept)
    assert_array_equal(model.predict_proba(X), source.predict_proba(X))
    if started:  # on a row of negligible weight
        model.partial_fit(X[:1], y[:1], sample_weight=1e-9)
        tolerance = 0.15 if optimizer == "adam" else 0.02  # its momentum is kept
        assert_allclose(model.coef_, source.coef_, atol=tolerance)
    else:
        model.set_params(batch_size=len(y)).partial_fit(X, y)
        assert model.loss_history_[-1] == pytest.approx(compute_loss(source, X, y), rel=0.01)


def test_in_place_edit_equals_assignment():
    X, y = make_counts()
    assigned = make_model().fit(X, y)
    edited = make_model().fit(X, y)
    assigned.coef_ = np.r_[0, assigned.coef_[0, 1:]]
    edited.coef_[0, 0] = 0
    assert_same_training_state(assigned, edited, X, y)

    def shift_intercept(model):
        model.intercept_ += 9 * (model.n_iter_ == 2)

    losses = make_model().fit(X, y, callback=shift_intercept).loss_history_
    assert losses[2] > 2 * losses[1]


def test_invalid_coefficients_are_rejected():
    X, y = make_dense()
    model = make_model().fit(X, y)
    with pytest.raises(ValueError, match=r"coef_ must have shape \(1, 6\)"):
        model.coef_ = np.ones(5)
    with pytest.raises(ValueError, match="intercept_ must be finite"):
        model.intercept_ = np.nan
    model.coef_[0, 0] = np.nan
    with pytest.raises(ValueError, match="coefficients were set to NaN"):
        model.partial_fit(X, y)
    with pytest.raises(NotFittedError):
        make_model().coef_ = np.ones(6)


@each_model
@pytest.mark.parametrize(
    "change", [{"alpha": 1e-9}, {"optimizer": "adam"}, {"learning_rate": 0.1}, {"average": True}]
)
def test_changed_settings_start_from_the_current_coefficients(kind, change):
    X, y = make_counts(kind)
    model = make_model(kind, alpha=0.05, l1_ratio=0.2, warm_start=True).fit(X, y)
    before = compute_loss(model, X, y)
    model.set_params(**change, batch_size=len(y), max_iter=1).fit(X, y)
    # FTRL takes its gradients under the mean total penalty of the pass.
    assert model.loss_history_[-1] == pytest.approx(before, rel=0.02 if kind == "fm" else 1e-3)


@pytest.mark.slow
def test_warm_started_regularization_path():
    X, y = make_counts()
    model = make_model(l1_ratio=1, warm_start=True, max_iter=50)
    for alpha in 0.1, 0.02, 0.004:
        cold = make_model(alpha=alpha, l1_ratio=1, max_iter=50).fit(X, y)
        assert_allclose(model.set_params(alpha=alpha).fit(X, y).coef_, cold.coef_, atol=0.05)


def test_changing_fit_intercept_or_n_factors():
    X, y = make_dense()
    model = make_model("fm").fit(X, y)
    assert model.set_params(fit_intercept=False).partial_fit(X, y).intercept_ == 0
    with pytest.raises(ValueError, match="n_factors changed from 8 to 2"):
        model.set_params(n_factors=2).partial_fit(X, y)
