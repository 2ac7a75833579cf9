"""Stochastic training on Dask collections, with a thread of this process for each worker."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

pytest.importorskip("distributed")
pytest.importorskip("dask.dataframe")
import dask
import dask.array as da
import dask.dataframe as dd
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from support.on_dask import (
    assert_same_model,
    make_clicks,
    make_problem,
    split_rows,
    stack_blocks,
)

import fastlogit as fl

pytestmark = pytest.mark.filterwarnings("error")
ALPHA = 2e-3
EPOCHS_ONLY = {"alpha": ALPHA, "tol": None, "max_iter": 8, "random_state": 0}  # no exact solver
STREAMING = {"fastlogit.memory-fraction": 0}


@pytest.fixture(autouse=True)
def use_threads():
    with dask.config.set(scheduler="threads"), fl.config_context(threads=2):
        yield


def sort_by_label(X, y):
    order = np.argsort(y, kind="stable")
    return X[order], y[order]


def compute_objective(model, X, y, weight=None, offset=None, l1_ratio=0.0):
    loss = log_loss(y, model.predict_proba(X, offset=offset), sample_weight=weight)
    coef = model.coef_
    return loss + ALPHA * (l1_ratio * abs(coef).sum() + (1 - l1_ratio) * (coef**2).sum() / 2)


def compute_gap(model, X, y, weight=None, offset=None, l1_ratio=0.0, **options):
    """The objective's relative distance from its minimum."""
    total_weight = y.size if weight is None else weight.sum()
    exact = fl.LogisticRegression(C=1 / (ALPHA * total_weight), l1_ratio=l1_ratio, **options)
    exact.fit(X, y, weight, offset=offset)
    arguments = X, y, weight, offset, l1_ratio
    return compute_objective(model, *arguments) / compute_objective(exact, *arguments) - 1


@pytest.mark.parametrize(
    "sparse, n_classes, worker_count",
    [(True, 2, 2), (True, 2, 32), (False, 2, 8), (True, 3, 8), (False, 3, 2)],
)
def test_epochs_reach_the_minimum_on_blocks_of_one_class(sparse, n_classes, worker_count):
    X, y = sort_by_label(*make_problem(2000, 1500 if sparse else 6, sparse, n_classes))
    with fl.config_context(threads=worker_count):
        model = fl.LogisticSGD(**EPOCHS_ONLY).fit(split_rows(X, worker_count), y)
    assert compute_gap(model, X, y) < 1e-3
    assert len(model.loss_history_) == model.n_iter_ == 8
    assert model.loss_history_[-1] == pytest.approx(log_loss(y, model.predict_proba(X)))


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "sgd"},
        {"optimizer": "adagrad"},
        {"optimizer": "adam"},
        {"learning_rate": 0.1},
        {"optimizer": "sgd", "learning_rate": 0.1, "batch_size": 1},
        {"batch_size": 10_000},
        {"fit_intercept": False},
        {"l1_ratio": 0.5},
    ],
    ids=str,
)
def test_options(options):
    X, y = sort_by_label(*make_problem(1000, 1000, sparse=True))
    model = fl.LogisticSGD(**EPOCHS_ONLY | options).fit(split_rows(X), y)
    shared = {name: options[name] for name in options.keys() & {"fit_intercept", "l1_ratio"}}
    assert compute_gap(model, X, y, **shared) < 5e-3
    assert model.intercept_.any() == model.fit_intercept
    assert (np.mean(model.coef_ == 0) > 0.4) == (model.l1_ratio > 0)


@pytest.mark.parametrize("tol", [None, 1e-3])
def test_weights_and_offsets_in_uneven_blocks(tol):
    X, y = make_problem(1000, 1000, sparse=True)
    rng = np.random.default_rng(0)
    weight = rng.uniform(0, 200, y.size) * (np.arange(y.size) >= 150)
    offset = rng.normal(size=y.size)
    sections = [0, 150, 151, 151, 600]  # empty blocks, one of weight 0, and one of a single row
    model = fl.LogisticSGD(**EPOCHS_ONLY | {"tol": tol, "max_iter": 10})
    model.fit(split_rows(X, sections), split_rows(y), split_rows(weight), offset=offset)
    assert compute_gap(model, X, y, weight, offset) < 1e-3


@pytest.mark.parametrize("options", [{}, {"class_weight": "balanced"}, {"half_life": 200}], ids=str)
def test_default_fit_matches_the_fit_in_memory(options):
    X, y = make_problem()
    y = np.array(["no", "yes"])[y]
    model = fl.LogisticSGD(random_state=0, **options).fit(split_rows(X), split_rows(y))
    expected = fl.LogisticSGD(random_state=0, **options).fit(X, y)
    assert model.alpha_ == pytest.approx(expected.alpha_)
    assert_same_model(model, expected, 0.02)


def test_soft_labels():
    X, _ = make_problem()
    y = fl.sigmoid(X @ np.arange(6) / 5 - 1)
    model = fl.LogisticSGD(**EPOCHS_ONLY | {"alpha": 0}).fit(split_rows(X), y)
    np.testing.assert_allclose(model.coef_[0], np.arange(6) / 5, atol=0.01)


def test_rare_class_in_more_rows_than_the_sample_holds():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500_000, 8)).astype(np.float32)
    X, y = sort_by_label(X, rng.random(len(X)) < fl.sigmoid(X[:, 0] * 2.0 - 10))
    model = fl.LogisticSGD(**EPOCHS_ONLY | {"alpha": 0, "max_iter": 4}).fit(split_rows(X), y)
    assert_same_model(model, fl.LogisticRegression(C=np.inf).fit(X, y), 0.02)


def test_very_wide_model():
    X, y = make_problem(300, 50, sparse=True)
    wide = sp.csr_array((X.data, X.indices * 2**24, X.indptr), shape=(300, 2**30))
    options = {"alpha": ALPHA, "random_state": 0}
    logits = fl.LogisticSGD(**options).fit(split_rows(wide), y).decision_function(wide)
    expected = fl.LogisticSGD(**options).fit(X, y).decision_function(X)
    np.testing.assert_allclose(logits, expected, atol=0.02)


def test_factorization_machine_learns_interactions_from_blocks_of_one_class():
    rng = np.random.default_rng(0)
    pairs = rng.integers(20, size=(6000, 2)) + [0, 20]
    signs = np.resize([-1.5, 1.5], 40)
    rate = fl.sigmoid(signs[pairs].prod(axis=1))
    X = sp.csr_array((np.ones(pairs.size), pairs.ravel(), np.arange(0, pairs.size + 1, 2)))
    lazy_X, y = sort_by_label(X, rng.random(rate.size) < rate)
    model = fl.FMClassifier(n_factors=2, random_state=0).fit(split_rows(lazy_X), y)
    assert abs(model.predict_proba(X)[:, 1] - rate).mean() < 0.04  # a linear model has 0.4


@pytest.mark.parametrize("is_lazy", [False, True])
def test_validation_data_selects_the_best_epoch(is_lazy):
    X, y = make_problem(600, 3000, sparse=True)
    held_out = X[300:], y[300:], np.linspace(0, 2, 300)
    validation_data = tuple(map(split_rows, held_out)) if is_lazy else held_out
    model = fl.LogisticSGD(**EPOCHS_ONLY | {"alpha": 1e-5, "max_iter": 4})
    model.fit(split_rows(X[:300]), y[:300], validation_data=validation_data)
    loss = log_loss(y[300:], model.predict_proba(X[300:]), sample_weight=held_out[2])
    assert loss == pytest.approx(min(model.validation_history_))
    assert loss < model.validation_history_[-1]


def test_result_is_an_ordinary_model(tmp_path):
    X, y = make_problem(1000, 1000, sparse=True)
    model = fl.LogisticSGD(**EPOCHS_ONLY).fit(split_rows(X), y)
    assert_same_model(model, fl.LogisticSGD(**EPOCHS_ONLY).fit(split_rows(X), y), 0)
    fl.save(model, tmp_path / "model.npz")
    copies = fl.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))
    model.partial_fit(X[:100], y[:100])
    assert compute_gap(model, X, y) < 0.01
    for copy in copies:
        assert_same_model(copy.partial_fit(X[:100], y[:100]), model, 1e-12)


def test_warm_start():
    X, y = make_problem(1000, 3000, sparse=True)
    model = fl.LogisticSGD(**EPOCHS_ONLY, warm_start=True).fit(X, y)
    model.set_params(max_iter=1).fit(split_rows(X), y)
    assert len(model.loss_history_) == 9
    assert compute_gap(model, X, y) < 1e-3
    # The objective is now over other rows, which lack many of the features.
    model.set_params(max_iter=10).fit(split_rows(X[:300]), 1 - y[:300])
    assert compute_gap(model, X[:300], 1 - y[:300]) < 1e-3
    with pytest.raises(ValueError, match="3000 features"):
        model.fit(split_rows(X[:, :5]), y)


def test_callback_can_edit_coefficients_and_stop_training():
    X, y = make_problem(600, 8000, sparse=True)
    gaps = []

    def negate_coefficients(model):
        gaps.append(compute_gap(model, X, y))
        if model.n_iter_ == 3:
            model.coef_ = 0.01 - model.coef_
        return model.n_iter_ == 4

    model = fl.LogisticSGD(**EPOCHS_ONLY).fit(split_rows(X), y, callback=negate_coefficients)
    assert model.n_iter_ == 4
    assert gaps[3] > 2 * gaps[2]


def test_streaming_reads_blocks_in_each_round_and_gives_the_same_model():
    X, y = make_problem(600, 900, sparse=True)
    read_counts = [0] * 4

    def read_block(block, block_id=None):
        read_counts[block_id[0]] += 1
        return block

    lazy_X = split_rows(X).map_blocks(read_block, meta=X[:0])
    expected = fl.LogisticSGD(**EPOCHS_ONLY).fit(lazy_X, y)
    assert max(read_counts) == 2  # some are read to measure their size
    with dask.config.set(STREAMING):
        assert_same_model(fl.LogisticSGD(**EPOCHS_ONLY).fit(lazy_X, y), expected, 0)
    assert min(read_counts) > 2 * 8


def test_streaming_from_a_file_handle(tmp_path):
    X, y = make_problem()
    np.save(tmp_path / "X.npy", X)
    slices = []

    class FileArray:
        shape, dtype, ndim = X.shape, X.dtype, X.ndim

        def __getitem__(self, index):
            slices.append(index)
            return np.load(tmp_path / "X.npy")[index]

    with dask.config.set(STREAMING):
        model = fl.LogisticSGD(**EPOCHS_ONLY).fit(
            da.from_array(FileArray(), (200, -1), name=False), y
        )
    assert len(slices) > 3 * 2 * 8
    assert compute_gap(model, X, y) < 1e-3


def test_streaming_rejects_a_block_that_changes():
    X, y = make_problem(40, 9000, sparse=True)
    starts = iter(range(0, 10**6, 7))

    def read_other_columns(block):
        return block[:, np.roll(np.arange(9000), next(starts))]

    lazy_X = split_rows(X, 1).map_blocks(read_other_columns, meta=X[:0])
    with dask.config.set(STREAMING), pytest.raises(ValueError, match="block 0 of X: .* changed"):
        fl.LogisticSGD(**EPOCHS_ONLY).fit(lazy_X, y)


@pytest.mark.parametrize("sparse", [False, True])
def test_errors_name_the_block_and_leave_the_model_unfitted(sparse):
    X, y = make_problem()
    invalid = X.copy()
    invalid[310, 2] = np.nan
    convert = sp.csr_array if sparse else np.asarray
    lazy_X = split_rows(convert(X))
    lazy_invalid = split_rows(convert(invalid))
    model = fl.LogisticSGD()
    with pytest.raises(ValueError, match=r"in block 2 of X.*X\[10, 2\] = nan"):
        model.fit(lazy_invalid, y)
    with pytest.raises(ValueError, match=r"validation_data: in block 2 of X.*X\[10, 2\] = nan"):
        model.fit(lazy_X, y, validation_data=(lazy_invalid, y))
    with pytest.raises(ValueError, match="weight"):
        model.fit(lazy_X, y, np.zeros(y.size))
    with pytest.raises(ValueError, match="only one class"):
        model.fit(lazy_X, 0 * y)
    assert not hasattr(model, "classes_")


def test_blocks_of_mixed_storage():
    X, y = make_problem()
    X[:, 3] = 0
    lazy_X = stack_blocks([X[:200], sp.csr_array(X[200:400]), X[400:].astype(np.float32)])
    assert compute_gap(fl.LogisticSGD(alpha=ALPHA, random_state=0).fit(lazy_X, y), X, y) < 1e-3


def test_high_learning_rate_diverges():
    X, y = make_problem()
    with pytest.raises(fl.DivergenceError):
        fl.LogisticSGD(optimizer="sgd", learning_rate=1e12, alpha=0).fit(split_rows(X), y)


@pytest.mark.parametrize("settings", [{}, STREAMING], ids=["resident", "streamed"])
def test_pipeline_from_parquet_to_a_model_file(tmp_path, settings):
    clicks = make_clicks()
    dd.from_pandas(clicks, npartitions=4).to_parquet(tmp_path / "clicks")
    frame = dd.read_parquet(tmp_path / "clicks")

    def fit(table):
        encoder = fl.TableEncoder(256, drop=["click"])
        model = fl.LogisticSGD(**EPOCHS_ONLY | {"tol": 1e-4, "max_iter": 20})
        return make_pipeline(encoder, model).fit(table, table["click"])

    with dask.config.set(settings):
        fl.save(fit(frame), tmp_path / "model.npz")
    pipeline = fl.load(tmp_path / "model.npz")
    expected = fit(clicks).predict_proba(clicks)
    np.testing.assert_allclose(pipeline.predict_proba(clicks), expected, atol=0.01)
    assert np.array_equal(pipeline.predict_proba(frame).compute(), pipeline.predict_proba(clicks))
    assert pipeline.score(frame, frame["click"]) == pipeline.score(clicks, clicks["click"])


def test_encoded_rows_stay_paired_after_a_shuffle():
    clicks = make_clicks()
    encoder = fl.TableEncoder(256, drop=["click"]).fit(clicks)
    frame = dd.from_pandas(clicks, npartitions=4).shuffle("site", npartitions=20)  # some are empty
    with dask.config.set(STREAMING):  # which a shuffle rules out
        model = fl.LogisticSGD(**EPOCHS_ONLY).fit(encoder.transform(frame), frame["click"])
    assert compute_gap(model, encoder.transform(clicks), clicks["click"].to_numpy()) < 1e-3


def test_table_encoder_on_partitions():
    table = pd.DataFrame({"price": np.arange(40.0).astype(str), "site": list("ab") * 20})
    encoder = fl.TableEncoder(64).fit(table)
    X = encoder.transform(dd.from_pandas(table, npartitions=4))
    assert (X.compute() != encoder.transform(table)).nnz == 0
    with pytest.raises(ValueError, match="price"):
        encoder.transform(dd.from_pandas(table[["site"]], npartitions=4))
    with pytest.raises(TypeError, match="must be a Dask DataFrame"):
        encoder.transform(X)
    table.loc[25, "price"] = "free"
    X = encoder.transform(dd.from_pandas(table, npartitions=4))
    with pytest.raises(ValueError, match=r"(?s)free.*in partition 2 of X"):
        X.compute()
    with pytest.raises(ValueError, match=r"(?s)free.*in partition 2 of X"):
        fl.LogisticSGD().fit(X, np.arange(40) % 2)
