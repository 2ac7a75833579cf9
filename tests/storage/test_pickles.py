"""Pickles hold a format version and plain data, under public paths."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import fastlogit as fl

X = np.random.default_rng(0).normal(size=(60, 4))
y = (X[:, 0] + np.random.default_rng(1).logistic(size=60) > 0).astype(int)


def round_trip(value):
    content = pickle.dumps(value)
    assert b"fastlogit._" not in content
    return pickle.loads(content)


def assert_same_objective(objective, expected):
    w = np.sin(np.arange(expected.n_parameters))
    assert_allclose(objective.loss(w), expected.loss(w), rtol=1e-13)
    assert_allclose(objective(w)[1], expected(w)[1], rtol=1e-11, atol=1e-13)
    assert_allclose(objective.hessp(w, w), expected.hessp(w, w), rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("name", [name for name in fl.__all__ if name[0].isupper()])
def test_public_class_has_a_public_path(name):
    assert round_trip(getattr(fl, name)) is getattr(fl, name)


@pytest.mark.parametrize("name", ["LogisticRegression", "LogisticSGD", "FMClassifier"])
def test_estimator_pickle_has_no_private_path(name):
    model = round_trip(getattr(fl, name)()).fit(X, y)
    assert (round_trip(model).predict_proba(X) == model.predict_proba(X)).all()


def make_sparse_matrix(layout, dtype):
    """Large enough to be laid out, with duplicate and unsorted entries."""
    rng = np.random.default_rng(0)
    width = 3000 if layout == "csr" else 200_000
    uniform = rng.random(70_000)
    indices = (width**uniform - 1 if "packed" in layout else width * uniform).astype(np.int32)
    values = np.ones(indices.size) if "ones" in layout else rng.normal(size=indices.size)
    matrix = sp.csr_array((values.astype(dtype), indices, np.arange(5001) * 14), (5000, width))
    if "ones" in layout:
        matrix.sum_duplicates()
        matrix.data[:] = 1
    return matrix


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("layout", ["dense", "csr", "tiles", "packed", "packed_ones"])
def test_objective_pickle_holds_plain_data(layout, dtype):
    matrix = np.asfortranarray(X, dtype) if layout == "dense" else make_sparse_matrix(layout, dtype)
    rows = np.arange(matrix.shape[0])
    settings = {"l2": 0.1, "fit_intercept": True, "sample_weight": rows % 3, "offset": np.cos(rows)}
    objective = fl.Objective(matrix, rows % 2 * 2 - 1, **settings)
    assert_same_objective(round_trip(objective), objective)


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_multiclass_objective_pickle(convert):
    labels = np.arange(60) % 4
    objective = fl.Objective(convert(X), labels, n_classes=4, offset=X, reduction="sum")
    objective.description = "set by the user"
    restored = round_trip(objective)
    assert_same_objective(restored, objective)
    assert restored.description == objective.description
    assert_same_objective(copy.deepcopy(objective), objective)


def test_dask_objective_is_restored_in_memory():
    da = pytest.importorskip("dask.array")
    blocks = da.from_array(X, ((25, 0, 35), 4))
    objective = fl.Objective(blocks, y, sample_weight=1 + y, l2=0.1, fit_intercept=True)
    assert b"dask" not in pickle.dumps(objective)
    assert_same_objective(round_trip(objective), objective)


@pytest.mark.slow
def test_objective_on_a_cluster_is_not_pickled():
    da = pytest.importorskip("dask.array")
    distributed = pytest.importorskip("distributed")
    with distributed.Client(processes=False, n_workers=1, dashboard_address=None):
        objective = fl.Objective(da.from_array(X, 30), y)
        with pytest.raises(TypeError, match="on a Dask cluster cannot be pickled"):
            pickle.dumps(objective)


@pytest.mark.parametrize("create", [lambda: fl.Objective(X, y), fl.LogisticSGD])
def test_newer_pickle_is_rejected(create):
    value = create()
    with pytest.raises(ValueError, match="format version 3, .* upgrade fastlogit"):
        value.__setstate__(value.__getstate__() | {"_format_version": 3})
