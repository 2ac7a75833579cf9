"""The stochastic estimators inside meta-estimators and constrained processes."""

import errno
import io
import pickle
import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.ensemble import BaggingClassifier
from sklearn.feature_selection import SelectFromModel
from support.stochastic import (
    draw_binary_labels,
    each_model,
    fit_stream,
    get_parameters,
    make_counts,
    make_default_model,
    make_dense,
    make_model,
)

import fastlogit as fl

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_select_from_model_keeps_the_nonzero_coefficients(method):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, 10))
    y = draw_binary_labels(rng, X[:, :3] @ [5, -0.6, 0.6])  # two are below the mean magnitude
    selector = SelectFromModel(make_default_model(alpha=0.02, l1_ratio=1))
    getattr(selector, method)(X, y)
    assert selector.get_support(indices=True).tolist() == [0, 1, 2]


@each_model
@pytest.mark.slow
def test_weights_that_leave_one_class(kind):
    X, y = make_dense(kind)
    model = make_default_model(kind).fit(X, y, y == 1)
    assert_array_equal(model.classes_, np.unique(y))
    assert model.predict_proba(X)[:, 1].min() > 0.99


@each_model
@pytest.mark.slow
def test_bagging_with_rare_classes(kind):
    X = make_dense(n_rows=40)[0]
    y = np.zeros(40, int)
    y[:2] = [1, 2 if kind == "softmax" else 0]
    bagging = BaggingClassifier(make_default_model(kind), 5, max_samples=20, random_state=0)
    bagging.fit(X, y)
    assert any(not y[rows].any() for rows in bagging.estimators_samples_)
    assert_allclose(bagging.predict_proba(X).sum(axis=1), 1)
    assert not bagging.predict(X)[y == 0].any()


@each_model
@pytest.mark.parametrize("batch_rows", [None, 50], ids=["fit", "stream"])
def test_stray_index_needs_little_memory(tmp_path, kind, batch_rows):
    narrow, y = make_counts(kind, n_rows=100, n_columns=10)
    narrow = sparse.hstack([narrow, np.eye(100, 1)], format="csr")
    indices = np.where(narrow.indices == 10, 200_000_000, narrow.indices)
    wide = sparse.csr_array((narrow.data, indices, narrow.indptr))

    def train_and_predict(X):
        model = make_default_model(kind)
        model = model.fit(X, y) if batch_rows is None else fit_stream(model, X, y, batch_rows)
        fl.save(pickle.loads(pickle.dumps(model)), tmp_path / "model.fl")
        return fl.load(tmp_path / "model.fl").predict_proba(X)

    expected = train_and_predict(narrow)
    train_and_predict(wide)  # compiles
    tracemalloc.start()
    try:
        probabilities = train_and_predict(wide)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 20e6
    # The initial factors of a feature depend on its index.
    assert_allclose(probabilities, expected, atol=0.05 if kind == "fm" else 1e-6)


class FullStream(io.StringIO):
    def write(self, text):
        raise OSError(errno.ENOSPC, "No space left on device")


def make_closed_stream():
    stream = io.StringIO()
    stream.close()
    return stream


@pytest.mark.parametrize("kind", ["linear", "fm"])
@pytest.mark.parametrize(
    "stream", [FullStream(), make_closed_stream(), None], ids=["full", "closed", "None"]
)
def test_verbose_fit_survives_a_broken_standard_error(monkeypatch, kind, stream):
    X, y = make_dense()
    expected = get_parameters(make_model(kind).fit(X, y))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        model = make_model(kind, verbose=1).fit(X, y)
    assert_array_equal(get_parameters(model), expected)


@pytest.fixture(params=["ml_dtypes", "torch"])
def to_bfloat16(request):
    library = pytest.importorskip(request.param)
    if request.param == "torch":
        return lambda array: library.tensor(array, dtype=library.bfloat16)
    return lambda array: array.astype(library.bfloat16)


@pytest.mark.parametrize("values", [[0, 1], [-1, 1], [0.25, 0.75], [0, 1, 2]], ids=str)
def test_bfloat16_labels(to_bfloat16, values):
    X, indices = make_dense("softmax" if len(values) > 2 else "linear")
    y = np.array(values, np.float32)[indices]

    def train_all(convert):
        exact = fl.LogisticRegression().fit(X, convert(y))
        model = make_model().fit(X, convert(y), validation_data=(X, convert(y)))
        streamed = make_model().partial_fit(X, convert(y), convert(model.classes_))
        streamed.partial_fit(X, convert(y))
        parts = [get_parameters(each) for each in (exact, model, streamed)]
        return np.r_[np.concatenate(parts), model.classes_, model.score(X, convert(y))]

    assert_array_equal(train_all(to_bfloat16), train_all(np.asarray))


def test_many_declared_classes_give_no_warning():
    model = make_default_model().partial_fit(np.eye(3), [0, 1, 2], classes=range(50))
    assert_array_equal(model.classes_, np.arange(50))
