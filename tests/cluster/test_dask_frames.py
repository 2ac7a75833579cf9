"""Dask DataFrames give the same results as pandas, on the threaded scheduler."""

import numpy as np
import pandas as pd
import pytest

pytest.importorskip("distributed")
pytest.importorskip("dask.dataframe")
import dask
import dask.array as da
import dask.dataframe as dd
from support.on_dask import (
    FEATURES,
    REORDERINGS,
    assert_rows_paired,
    assert_same_model,
    make_events,
    make_users,
)

import fastlogit as fl

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.slow]
DIFFERENT_ORDERS = r"X and \w+ may have different row orders.*without to_dask_array"


@pytest.fixture(autouse=True)
def use_threads():
    with dask.config.set({"scheduler": "threads", "dataframe.shuffle.method": "disk"}):
        yield


@pytest.fixture
def events():
    return make_events()


@pytest.fixture
def frame(events):
    return dd.from_pandas(events, npartitions=4)


@pytest.fixture
def parquet_frame(events, tmp_path):
    padded = events.assign(**{f"unused_{index}": events["a"] for index in range(2)})
    dd.from_pandas(padded, npartitions=16).to_parquet(tmp_path)
    return dd.read_parquet(tmp_path)


def fit_columns(frame):
    model = fl.LogisticRegression(tol=1e-14)
    return model.fit(frame[FEATURES], frame["y"], frame["weight"], offset=frame["offset"])


def score_columns(model, frame):
    return model.score(frame[FEATURES], frame["y"], frame["weight"], offset=frame["offset"])


@pytest.mark.parametrize(
    "source, operation",
    [("frame", operation) for operation in REORDERINGS]
    + [("parquet_frame", None), ("parquet_frame", "merge")],
)
def test_fit_and_score_match_pandas(request, events, source, operation):
    frame = request.getfixturevalue(source)
    if operation:
        frame = REORDERINGS[operation](frame)
    model = fit_columns(frame)
    assert_same_model(model, fit_columns(events), 1e-5)
    assert list(model.feature_names_in_) == FEATURES
    assert score_columns(model, frame) == pytest.approx(score_columns(model, events))


def test_rows_stay_paired_when_the_optimizer_would_copy_a_shuffle(frame, events):
    shuffled = frame.shuffle("user")
    y = shuffled.map_partitions(lambda partition: partition["y"])  # needs every column
    assert_rows_paired(shuffled[FEATURES], y, events)


def test_unselected_parquet_columns_are_not_read(parquet_frame, monkeypatch):
    from dask.dataframe.io.parquet.arrow import ArrowDatasetEngine

    read_partition = ArrowDatasetEngine.read_partition
    column_sets = []

    def record_columns(filesystem, pieces, columns, *args, **kwargs):
        column_sets.append(set(columns))
        return read_partition(filesystem, pieces, columns, *args, **kwargs)

    merged = REORDERINGS["merge"](parquet_frame)
    monkeypatch.setattr(ArrowDatasetEngine, "read_partition", record_columns)
    fl.Objective(merged[FEATURES], merged["y"])
    assert column_sets == [{"a", "b", "user", "y"}] * 16


@pytest.mark.parametrize("operation", REORDERINGS)
def test_separate_conversions_of_a_disk_shuffle_are_rejected(frame, events, operation):
    reordered = REORDERINGS[operation](frame)
    X = reordered[FEATURES].to_dask_array()
    model = fl.LogisticRegression().fit(events[FEATURES].to_numpy(), events["y"])
    for call in (
        lambda: model.fit(X, reordered["y"]),
        lambda: model.fit(2 * X, reordered["y"].to_dask_array().astype(int)),
        lambda: model.fit(X.compute_chunk_sizes(), reordered["y"].compute()),
        lambda: model.score(X, reordered["y"]),
        lambda: model.predict(X, offset=reordered["offset"]),
        lambda: fl.Objective(reordered[FEATURES], reordered["y"].to_dask_array()),
        lambda: fl.Objective(reordered[FEATURES], reordered["y"], sample_weight=frame["weight"]),
        lambda: fl.Objective(*dask.persist(X, reordered["y"].to_dask_array())),
    ):
        with pytest.raises(ValueError, match=DIFFERENT_ORDERS):
            call()


@pytest.mark.parametrize("operation", ["merge", "set_index"])
def test_separately_persisted_frames_without_a_unique_index_are_rejected(frame, operation):
    reordered = REORDERINGS[operation](frame)
    with pytest.raises(ValueError, match=DIFFERENT_ORDERS):
        fl.Objective(reordered[FEATURES].persist(), reordered["y"].persist())


def test_separately_persisted_frames_are_compared_by_their_unique_index(frame, events):
    def shuffle_and_persist(columns, seed):
        return frame.sample(frac=1.0, random_state=seed)[columns].persist()

    X = shuffle_and_persist(FEATURES, seed=0)
    assert_rows_paired(X, shuffle_and_persist("y", seed=0), events)
    with pytest.raises(ValueError, match=DIFFERENT_ORDERS):
        fl.Objective(X, shuffle_and_persist("y", seed=1))


def test_separate_conversions_with_different_parquet_partitions(parquet_frame, events):
    columns = [*FEATURES, "offset", "weight", "unused_0"]
    X = parquet_frame[columns].to_dask_array()[:, :2]
    y = parquet_frame["y"].to_dask_array()
    with pytest.raises(
        ValueError, match="y does not have the . blocks of X.*without to_dask_array"
    ):
        fl.Objective(X, y)
    assert_rows_paired(X.compute_chunk_sizes(), y.compute_chunk_sizes(), events)
    # The order after a broadcast join depends on those partitions.
    merged = parquet_frame.merge(make_users(2), broadcast=True)
    X = merged[columns].to_dask_array().compute_chunk_sizes()
    with pytest.raises(ValueError, match=DIFFERENT_ORDERS):
        fl.Objective(X, merged["y"].to_dask_array().compute_chunk_sizes())


@pytest.mark.parametrize(
    "operation, reorder",
    [
        ("shuffle", lambda frame: frame.shuffle("user", shuffle_method="tasks")),
        ("shuffle", lambda frame: frame.shuffle("user", shuffle_method="p2p")),
        ("merge", lambda frame: frame.merge(make_users(), broadcast=False, shuffle_method="p2p")),
        ("merge", lambda frame: frame.merge(make_users(), broadcast=True)),
        ("merge", lambda frame: make_users(1).merge(frame)),
        ("sort", lambda frame: frame.repartition(npartitions=1).sort_values("user")),
        ("sample", lambda frame: frame.sample(frac=1.0)),
        ("random split", lambda frame: frame.random_split([0.5, 0.5])[0]),
    ],
)
def test_reordering_of_X_alone_is_rejected(frame, operation, reorder):
    X = reorder(frame)[FEATURES]
    for features in (X, X.to_dask_array()):
        with pytest.raises(ValueError, match=f"do not come from the same {operation}"):
            fl.Objective(features, frame["y"])


def add_broadcast_value(frame):
    """The shuffle of `nunique` reaches X only as a broadcast number."""
    return frame.assign(b=frame["b"] + 0 * frame["user"].nunique())


ORDER_PRESERVING_CONVERSIONS = {
    "plain": lambda frame: frame,
    "repartition": lambda frame: frame.repartition(npartitions=3),
    "broadcast value": add_broadcast_value,
    "lookup join": lambda frame: frame.merge(make_users(1)),
    "task shuffle": lambda frame: frame.shuffle("user", shuffle_method="tasks"),
    "sample": lambda frame: frame.sample(frac=1.0, random_state=0),
    "persisted merge": lambda frame: REORDERINGS["merge"](frame).persist(),
}


@pytest.mark.parametrize("operation", ORDER_PRESERVING_CONVERSIONS)
def test_separate_conversions_with_one_row_order_are_accepted(frame, events, operation):
    frame = ORDER_PRESERVING_CONVERSIONS[operation](frame)
    assert_rows_paired(frame[FEATURES].to_dask_array(), frame["y"], events)
    X = frame[FEATURES].to_dask_array(lengths=True)
    assert_rows_paired(X, frame["y"].to_dask_array(lengths=True), events)
    assert_rows_paired(X, frame["y"].compute(), events)


def test_slices_of_one_conversion_are_accepted(frame, events):
    array = REORDERINGS["merge"](frame)[[*FEATURES, "y"]].astype(float).to_dask_array()
    assert_rows_paired(array[:, :2], array[:, 2], events)


def test_a_random_partition_function_runs_once(frame, events):
    frame = frame.map_partitions(lambda partition: partition.sample(frac=1.0))
    assert_rows_paired(frame[FEATURES], frame["y"], events)
    assert_rows_paired(frame[FEATURES].to_dask_array(), frame["y"], events)


def test_dataframe_with_labels_from_other_sources(frame, events):
    labels = events["y"].to_numpy()
    for y in (labels, events["y"], da.from_array(labels, 70), frame["y"].to_dask_array()):
        assert_rows_paired(frame[FEATURES], y, events)
    assert_rows_paired(frame[FEATURES].persist(), frame["y"].persist(), events)


def test_partitions_with_different_rows_are_rejected(frame, events):
    reversed_labels = dd.from_pandas(events["y"][::-1], npartitions=4, sort=False)
    for y, message in [
        (reversed_labels, r"partition \d of X: X and y have different indexes"),
        (frame["y"][frame["a"] > 0], r"partition \d of X: y has \d+ rows, but X has 100"),
        (frame["y"].repartition(npartitions=2), "y does not have the 4 blocks of X"),
        (events["y"][1:], "y must have 400 rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            fl.LogisticRegression().fit(frame[FEATURES], y)


@pytest.mark.parametrize("dtype", ["string", "category", "Int64", "boolean"])
def test_extension_dtypes_and_empty_partitions(events, dtype):
    events = events.assign(
        b=events["b"].round().astype("Int16"),
        a=events["a"].astype("double[pyarrow]"),
        y=events["y"].astype(dtype),
        row=np.arange(400),
    )
    frame = dd.from_pandas(events, npartitions=4)
    model = fit_columns(frame[frame["row"] >= 150])
    assert_same_model(model, fit_columns(events[150:]), 1e-5)
    assert score_columns(model, frame[frame["row"] >= 150]) == pytest.approx(
        score_columns(model, events[150:])
    )


def test_multiclass_objective_with_a_dataframe_of_probabilities(events):
    events = events.assign(p=0.25, q=0.75 * events["y"], r=0.75 * ~events["y"])
    frame = REORDERINGS["shuffle"](dd.from_pandas(events, npartitions=4))
    w = np.arange(6.0).reshape(2, 3)
    actual, expected = (
        fl.Objective(table[FEATURES], table[["p", "q", "r"]], n_classes=3)(w)[1]
        for table in (frame, events)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize("estimator", [fl.LogisticRegression, fl.LogisticSGD])
def test_predictions_are_lazy_and_have_the_partitions_of_X(parquet_frame, events, estimator):
    calls = []
    model = estimator(random_state=0).fit(events[FEATURES], events["y"])
    X = parquet_frame[FEATURES]
    X = X.map_partitions(lambda partition: calls.append(1) or partition, meta=X._meta)
    methods = "decision_function", "predict", "predict_proba", "predict_log_proba"
    results = [getattr(model, name)(X, offset=parquet_frame["offset"]) for name in methods]
    assert not calls
    for name, result in zip(methods, results, strict=True):
        expected = getattr(model, name)(events[FEATURES], offset=events["offset"])
        assert result.numblocks[0] == parquet_frame.npartitions
        np.testing.assert_allclose(result.compute(), expected, atol=1e-12, strict=True)


def test_feature_names_are_checked_once_at_the_call(frame, events):
    model = fit_columns(frame)
    with pytest.raises(ValueError, match="feature names should match"):
        model.predict(frame[["b", "a"]])
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        predictions = model.predict(frame[FEATURES].to_dask_array())
    np.testing.assert_array_equal(predictions.compute(), model.predict(events[FEATURES]))
    model.fit(frame[FEATURES].to_dask_array(), frame["y"])
    assert not hasattr(model, "feature_names_in_")


def test_a_partition_with_other_columns_is_rejected(events):
    frame = dd.from_map(
        lambda names: events[names], [["a", "b"], ["b", "a"]], enforce_metadata=False
    )
    with pytest.raises(ValueError, match=r"partition 1 of X: .* has columns \['b', 'a'\]"):
        fit_columns(events).predict(frame).compute()


@pytest.mark.parametrize("dtype", ["datetime64[s]", "timedelta64[s]", "category", "string"])
def test_non_numeric_columns_are_rejected_by_name(events, dtype):
    model = fl.LogisticRegression().fit(events[["a", "user"]], events["y"])
    events = events.astype({"user": dtype})
    frame = dd.from_pandas(events, npartitions=2)
    X = frame[["a", "user"]]
    for call in (
        lambda: model.predict(X).compute(),
        lambda: model.score(X, frame["y"]),
        lambda: model.fit(X, frame["y"]),
        lambda: fl.Objective(X, frame["y"]),
        lambda: model.fit(frame[FEATURES], frame["y"], offset=frame["user"]),
        lambda: model.fit(frame[FEATURES], frame["y"], sample_weight=events["user"]),
    ):
        with pytest.raises(TypeError, match="column 'user'"):
            call()


def test_a_missing_value_is_reported_with_partition_and_column(events):
    model = fit_columns(events)
    events["b"] = events["b"].astype("Float64")
    events.loc[210, "b"] = pd.NA
    frame = dd.from_pandas(events, npartitions=4)
    for call in (
        lambda: fit_columns(frame),
        lambda: model.predict(frame[FEATURES]).compute(),
    ):
        with pytest.raises(ValueError, match=r"partition 2 .*X\[10, 1\] = nan \(column 'b'\)$"):
            call()


def test_a_series_is_rejected_as_X(frame):
    with pytest.raises(ValueError, match="two dimensions, rows and columns, got a Series"):
        fl.LogisticRegression().fit(frame["a"], frame["y"])
