"""Dask arrays give the same results as arrays in memory, on the threaded scheduler."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("distributed")
pytest.importorskip("dask.dataframe")
import cloudpickle
import dask
import dask.array as da
from dask.callbacks import Callback
from sklearn.exceptions import ConvergenceWarning
from support.datasets import make_labels
from support.on_dask import assert_same_model, make_problem, split_rows, stack_blocks

import fastlogit as fl
from fastlogit._dask import placement
from fastlogit._dask.bitmap_vector import BitmapVector
from fastlogit._dask.dataset import DistributedDataset
from fastlogit._estimators.dask_training import build_dask_data_term

pytestmark = pytest.mark.filterwarnings("error")
UNEVEN_SECTIONS = [0, 1, 150, 150, 420]  # two blocks are empty, and one has a single row


@pytest.fixture(autouse=True)
def use_threads():
    with dask.config.set(scheduler="threads"), fl.config_context(threads=2):
        yield


def fit_on_dask_and_locally(X, y, sections=UNEVEN_SECTIONS, options=None, **per_row):
    options = {"tol": 1e-14, **(options or {})}
    lazy_per_row = {name: split_rows(value, sections) for name, value in per_row.items()}
    model = fl.LogisticRegression(**options)
    model.fit(split_rows(X, sections), split_rows(y, sections), **lazy_per_row)
    return model, fl.LogisticRegression(**options).fit(X, y, **per_row)


@pytest.mark.parametrize("sparse, n_classes", [(False, None), (True, None), (True, 3)])
def test_objective_matches_local_objective(backend, sparse, n_classes):
    X, y = make_problem(sparse=sparse, n_classes=n_classes or 2)
    rng = np.random.default_rng(1)
    row_shape = (n_classes,) if n_classes else ()
    weight = np.where(np.arange(600) >= 150, rng.random(600), 0)
    offset = rng.normal(size=(600, *row_shape))
    options = {"l2": 0.3, "fit_intercept": True, "n_classes": n_classes, "sample_weight": weight}
    w, v, other_w = rng.normal(size=(3, 7, *row_shape))

    def call_all_methods(objective):
        hessian = objective.hessian(w)
        return [
            objective.n_parameters,
            *objective(w),
            objective.loss(w),
            hessian @ v.ravel(),
            objective.hessp(other_w, v),
            hessian.diagonal(),  # the blocks now cache the curvature at other_w
        ]

    objective = fl.Objective(
        split_rows(X, UNEVEN_SECTIONS), split_rows(y, 7), offset=split_rows(offset, 2), **options
    )
    assert objective.nbytes > 0
    expected_results = call_all_methods(fl.Objective(X, y, offset=offset, **options))
    for actual, expected in zip(call_all_methods(objective), expected_results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-11, strict=True)


def test_objective_keeps_float32_copies_labels_and_writes_in_place():
    X, y = make_problem()
    X = X.astype(np.float32)
    objective = fl.Objective(split_rows(X), y, reduction="sum", l2=2.0)
    w = np.linspace(-1, 1, 6, dtype=np.float32)
    expected_loss, expected_gradient = fl.loss_and_grad(w, X, y, reduction="sum", l2=2.0)
    y[:] = 0
    loss, gradient = objective(w, out=w)
    assert gradient is w
    assert type(loss) is float
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-3, strict=True)
    with pytest.raises(ValueError, match=r"w must have shape \(6,\)"):
        objective(np.zeros(7))


# With 4 classes, the L1 optimum is not unique.
@pytest.mark.parametrize("sparse, n_classes", [(False, 2), (True, 3)])
@pytest.mark.parametrize(
    "options",
    [{}, {"fit_intercept": False}, {"l1_ratio": 1.0, "C": 0.1}, {"class_weight": "balanced"}],
    ids=str,
)
def test_fit_with_blocks_of_one_class_or_zero_weight(sparse, n_classes, options):
    X, y = make_problem(sparse=sparse, n_classes=n_classes)
    order = np.argsort(y, kind="stable")
    weight = np.random.default_rng(2).random(600)
    weight[:40] = 0
    models = fit_on_dask_and_locally(
        X[order], y[order], [0, 1, 40, 40, 420], options, sample_weight=weight
    )
    assert_same_model(*models, 1e-5)


def test_fit_with_weight_on_one_class_only():
    X, y = make_problem()
    model, expected = fit_on_dask_and_locally(X, y, sample_weight=y.astype(float))
    assert_same_model(model, expected)
    assert model.predict(X).all()


@pytest.mark.slow
@pytest.mark.parametrize("l1_ratio", [0.0, 0.5])
def test_wide_fit_with_a_different_layout_in_each_block(l1_ratio):
    rng = np.random.default_rng(0)
    indices = (20_000 * rng.random(240_000) ** 3).astype(np.int32)  # low indices are frequent
    values = rng.normal(size=indices.size)
    indices[160_000:] = 19_999 - indices[160_000:]  # in the last block, high indices are
    X = sp.csr_array((values, indices, np.arange(0, 240_001, 8, np.int32)), (30_000, 20_000))
    X.sum_duplicates()
    X.data[: X.indptr[10_000]] = 1  # the first block is binary
    options = {"l1_ratio": l1_ratio, "C": 0.2, "tol": 1e-11}
    model, expected = fit_on_dask_and_locally(X, make_labels(X), 3, options)
    assert_same_model(model, expected, 1e-3)
    assert model.n_iter_ <= expected.n_iter_ * 1.2 + 2


@pytest.mark.parametrize(
    "classes",
    [
        np.array(["no", "yes"]),
        np.array(["no", "yes"], object),
        np.array([False, True]),
        np.array([-1.0, 1.0], np.float32),
        np.array([3, 70], np.uint8),
    ],
    ids=lambda classes: str(classes.dtype),
)
def test_label_dtypes_with_class_weights_and_offsets(classes):
    X, y = make_problem()
    options = {"class_weight": {classes.tolist()[1]: 3.0}}
    offset = np.linspace(-1, 1, 600)
    assert_same_model(*fit_on_dask_and_locally(X, classes[y], options=options, offset=offset))


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_soft_labels_in_one_block_only(class_weight):
    X, y = make_problem()
    y = np.where(np.arange(600) >= 420, 0.2 + 0.7 * y, y)
    model, expected = fit_on_dask_and_locally(X, y, options={"class_weight": class_weight})
    assert_same_model(model, expected)
    assert model.score(split_rows(X, UNEVEN_SECTIONS), y) == pytest.approx(expected.score(X, y))


def test_small_block_of_distinct_labels_does_not_warn():
    X, _ = make_problem(n_columns=2)
    assert_same_model(*fit_on_dask_and_locally(X, np.arange(600) % 30, [25]), 1e-5)


def test_inference_and_warm_start():
    X, y = make_problem()
    options = {"C": np.inf, "inference": True, "warm_start": True}
    offset = np.linspace(-1, 1, 600)
    model, expected = fit_on_dask_and_locally(X, y, options=options, offset=offset)
    for name in ("coef_", "coef_se_", "intercept_se_", "log_likelihood_", "null_log_likelihood_"):
        np.testing.assert_allclose(getattr(model, name), getattr(expected, name), rtol=1e-8)
    assert_same_model(model.fit(split_rows(X), y, offset=0.5), expected.fit(X, y, offset=0.5))


def test_separation_is_reported():
    X, y = make_problem()
    X[:, 0] = (np.arange(600) > 500) & (y == 1)
    with pytest.warns(fl.SeparationWarning):
        fl.LogisticRegression(C=np.inf).fit(split_rows(X), y)


def test_input_formats():
    X, y = make_problem()
    X = X.round()
    expected = fl.LogisticRegression(tol=1e-14).fit(X, y)
    csr = sp.csr_array(X)
    lazy_X = da.from_array(X, (170, 4))
    lazy_y = da.from_array(y, 170)
    mask = lazy_y >= 0
    mixed = [X[:99].astype(np.int16), csr[99:200].tocoo(), sp.csc_matrix(X[200:400]), csr[400:]]
    for features, labels in [
        (lazy_X, y.tolist()),
        (lazy_X.map_blocks(sp.csr_matrix), pd.Series(y)),
        (lazy_X[mask], lazy_y[mask]),  # unknown chunk sizes
        (stack_blocks(mixed), lazy_y),
    ]:
        model = fl.LogisticRegression(tol=1e-14).fit(features, labels, sample_weight=1.0)
        assert_same_model(model, expected)
        np.testing.assert_allclose(model.predict_proba(features).compute(), model.predict_proba(X))


@pytest.mark.parametrize(
    "estimator, n_classes",
    [(fl.LogisticRegression, 2), (fl.LogisticRegression, 3), (fl.LogisticSGD, 2)],
)
def test_predictions_are_lazy_and_unaffected_by_a_refit(estimator, n_classes):
    X, y = make_problem(sparse=True, n_classes=n_classes)
    y = np.array(["a", "bb", "c"])[y]
    offset = np.linspace(-1, 1, 600) if n_classes == 2 else None
    model = estimator(random_state=0).fit(X, y)
    computed_blocks = []
    lazy_X = split_rows(X, UNEVEN_SECTIONS).map_blocks(
        lambda block: computed_blocks.append(block) or block, meta=X[:0]
    )
    methods = "decision_function", "predict", "predict_proba", "predict_log_proba"
    results = [getattr(model, name)(lazy_X, offset=offset) for name in methods]
    expected_results = [getattr(model, name)(X, offset=offset) for name in methods]
    assert not computed_blocks
    weight = np.arange(600.0) // 150
    assert model.score(lazy_X, y, weight) == pytest.approx(model.score(X, y, weight))
    model.fit(X[::2], y[::2])
    for result, expected in zip(results, expected_results, strict=True):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(result.compute(), expected, rtol=1e-12)
        else:
            np.testing.assert_array_equal(result.compute(), expected)


def test_invalid_prediction_input_is_rejected():
    X, y = make_problem()
    with pytest.raises(ValueError, match="not fitted"):
        fl.LogisticRegression().predict(split_rows(X))
    model = fl.LogisticRegression().fit(X, y)
    with pytest.raises(ValueError, match="X has 5 features"):
        model.predict(split_rows(X[:, :5]))
    with pytest.raises(ValueError, match="y mixes soft labels"):
        model.score(split_rows(X), np.repeat([0.5, 2], 300))
    with pytest.raises(ValueError, match="sample_weight is all zero"):
        model.score(split_rows(X), y, np.zeros(600))
    X[310, 2] = np.nan
    with pytest.raises(ValueError, match=r"in block 2 of X.*X\[10, 2\] = nan"):
        model.predict_proba(split_rows(X)).compute()


@pytest.mark.parametrize("estimator", [fl.LogisticSGD, fl.FMClassifier])
def test_partial_fit_rejects_dask_input(estimator):
    X, y = make_problem()
    lazy_X = split_rows(X).map_blocks(lambda _: pytest.fail("X was computed"), meta=X[:0])
    with pytest.raises(TypeError, match=f"{estimator.__name__} takes a Dask collection only in"):
        estimator().partial_fit(lazy_X, y)


def test_loss_and_grad_rejects_dask_input():
    X, y = make_problem()
    with pytest.raises(TypeError, match="Objective"):
        fl.loss_and_grad(np.zeros(6), split_rows(X), y)


def corrupt_row(array, value):
    array = array.astype(float)
    array[310] = value
    return array


def test_error_names_the_invalid_block():
    X, y = make_problem()
    ones = np.ones(600)
    model = fl.LogisticRegression().fit(X, y)
    original_state = pickle.dumps(model)
    corrupt_blocks = [sp.csr_array(block) for block in np.split(X, 4)]
    corrupt_blocks[2].indices[5] = 99
    for message, arguments in [
        (r"X\[10, 0\] = nan", {"X": split_rows(corrupt_row(X, np.nan))}),
        (r"X.indices\[5\] = 99", {"X": stack_blocks(corrupt_blocks)}),
        (r"has shape \(300, 5\)", {"X": stack_blocks([X[:150], X[150:300], X[300:, :5]])}),
        (r"y\[10\] = nan", {"y": corrupt_row(y, np.nan)}),
        ("continuous", {"y": corrupt_row(y, 2.5)}),
        (r"sample_weight\[10\] = -1", {"sample_weight": corrupt_row(ones, -1)}),
        (r"offset\[10\] = inf", {"offset": corrupt_row(ones, np.inf)}),
    ]:
        with pytest.raises(ValueError, match=rf"in block 2 of X \(.* row 300\): .*{message}"):
            model.fit(**{"X": split_rows(X), "y": y, **arguments})
        assert pickle.dumps(model) == original_state


def test_errors_that_span_several_blocks():
    X, y = make_problem()
    X = split_rows(X, 2)
    zeros = np.zeros(600)
    fit = fl.LogisticRegression().fit
    for message, call in [
        ("mixes labels.*block 0.*block 1", lambda: fl.Objective(X, np.repeat([-1, 0], 300))),
        ("all zero", lambda: fl.Objective(X, y, sample_weight=zeros)),
        ("continuous", lambda: fit(X, np.repeat([0.5, 2], 300))),
        ("only one class", lambda: fit(X, zeros)),
        ("all zero", lambda: fit(X, y, zeros)),
        ("offset needs two classes", lambda: fit(X, np.arange(600) // 200, offset=y)),
        ("requires y", lambda: fit(X, None)),
        ("y must have 600 rows", lambda: fit(X, y[1:])),
        ("no rows", lambda: fit(X[:0], y[:0])),
        ("two dimensions", lambda: fit(X[:, 0], y)),
        ("compute_chunk_sizes", lambda: fit(X[split_rows(y, 2) >= 0], y)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def make_callback_that_runs_tasks_twice():
    return Callback(pretask=lambda key, graph, state: graph[key](state["cache"]))


def make_callback_that_copies_tasks():
    """A copied task has copied blocks, as on another worker, and the originals become stale."""
    rng = np.random.default_rng(0)

    def copy_random_task(graph):
        if rng.random() < 0.5:
            key = list(graph)[rng.integers(len(graph))]
            graph[key] = pickle.loads(cloudpickle.dumps(graph[key]))

    return Callback(start=copy_random_task)


@pytest.mark.parametrize("n_classes, l1_ratio", [(2, 0.0), (2, 1.0), (3, 1.0)])
def test_tasks_can_run_twice_or_on_copies(n_classes, l1_ratio):
    X, y = make_problem(1000, 1500, sparse=True, n_classes=n_classes)

    def fit_few_iterations():
        """An unconverged result depends on every step."""
        with pytest.warns(ConvergenceWarning):
            return fl.LogisticRegression(l1_ratio=l1_ratio, max_iter=8, tol=0).fit(split_rows(X), y)

    expected = fit_few_iterations()
    with make_callback_that_runs_tasks_twice():
        assert_same_model(fit_few_iterations(), expected, 0)
    with make_callback_that_copies_tasks():
        assert_same_model(fit_few_iterations(), expected, 1e-8)


def test_sampled_hessian_uses_rows_of_every_small_block():
    X, y = make_problem(4000)
    data_term, _ = build_dask_data_term(fl.LogisticRegression(), split_rows(X, 40), y, None, None)
    data_term.set_parameters(np.zeros(7))
    centers = X.mean(axis=0)
    hessian = data_term.compute_hessian_blocks(np.arange(6), centers[:, None], 0.002)[0]
    expected_diagonal = 0.25 * len(y) * np.r_[X.var(axis=0), 1]
    np.testing.assert_allclose(hessian.diagonal(), expected_diagonal, rtol=0.3)


@pytest.mark.parametrize("scheduler, expected_threads", [("threads", 2), ("sync", 4)])
def test_tasks_use_the_callers_backend_and_share_its_threads(scheduler, expected_threads):
    X, y = make_problem()
    with dask.config.set(scheduler=scheduler, num_workers=2), fl.config_context("numpy", 4):
        dataset = DistributedDataset(split_rows(X), y, None, None)
        configs = dataset.map_reduce(lambda _: [fl.get_config()])
    assert configs == [{"backend": "numpy", "threads": expected_threads}] * 4


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.one_of(st.just(0.0), st.floats()), max_size=200))
def test_bitmap_vector_is_lossless(values):
    vector = np.array(values)
    restored = pickle.loads(pickle.dumps(BitmapVector(vector)))
    np.testing.assert_array_equal(restored.to_array(), vector)


def test_blocks_are_assigned_by_capacity_and_location():
    assign = placement.assign_blocks
    capacities = {"a": 1, "b": 1}
    assert assign([5] * 4, capacities, {}) == {"a": [0, 2], "b": [1, 3]}
    assert assign([5] * 4, {"a": 3, "b": 1}, {}) == {"a": [0, 1, 2], "b": [3]}
    assert assign([5], capacities, {0: ["b"]}) == {"b": [0]}
    assert assign([5] * 4, capacities, dict.fromkeys(range(4), "b")) == {"a": [2, 3], "b": [0, 1]}


def test_groups_move_only_from_lost_or_shared_workers():
    assert placement.reassign_groups(["a", "lost", "c"], ["a", "c"]) == ["a", "a", "c"]
    assert placement.reassign_groups(["a", "a", "c"], ["c", "a"]) == ["a", "a", "c"]
    assert placement.reassign_groups(["a", "a", "c"], ["a", "c", "new"]) == ["a", "new", "c"]


def test_tasks_before_a_shuffle_are_not_pinned_to_one_block():
    graph = {
        "read-0": 0,
        "read-1": 1,
        "barrier": (max, "read-0", "read-1"),
        "unpack-0": (abs, "barrier"),
        "unpack-1": (abs, "barrier"),
        "block-0": (abs, "unpack-0"),
        "block-1": (abs, "unpack-1"),
    }
    inputs = placement.find_block_inputs(graph, ["block-0", "block-1"])
    assert inputs.block_indices == {"block-0": 0, "unpack-0": 0, "block-1": 1, "unpack-1": 1}
    assert inputs.cross_block_keys == {"unpack-0", "unpack-1"}


@pytest.mark.slow
def test_in_memory_input_does_not_import_dask(run_python):
    run_python("""
        import sys
        import fastlogit as fl

        X = [[0.0], [1.0], [2.0]]
        y = [0, 1, 0]
        fl.Objective(X, y)
        fl.LogisticRegression().fit(X, y).predict(X)
        assert not {"dask", "fastlogit._dask"} & set(sys.modules)
        fl.load_libsvm_dask
        assert "dask" not in sys.modules
    """)
