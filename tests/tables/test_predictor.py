"""`load_predictor`, and pipelines in model files."""

import collections
import io
import json
import pickle
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MaxAbsScaler

import fastlogit as fl

RELEASED = Path(__file__).parents[1] / "stored" / "dd1eda8"
# name: (estimator, class count, n_features). Narrow models have hash collisions within a row.
MODELS = {
    "linear": (lambda: fl.LogisticSGD(max_iter=3, tol=None, random_state=0), 2, 2**20),
    "lasso": (lambda: fl.LogisticRegression(l1_ratio=1.0), 2, 2**12),
    "multiclass": (fl.LogisticRegression, 3, 24),
    "fm": (lambda: fl.FMClassifier(3, factor_alpha=0.0, max_iter=3, tol=None), 2, 24),
}


def make_table(seed, n_classes=2):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "site": rng.choice(["a", "b", "c", None], 200),
            "ad": rng.integers(0, 60, 200),
            "price": np.where(rng.random(200) < 0.1, np.nan, rng.lognormal(size=200)),
        }
    )
    scores = (table["site"] == "a") + table["price"].fillna(0) + rng.normal(size=200)
    return table, np.array(["no", "yes", "zzz"])[pd.qcut(scores, n_classes, labels=False)]


def fit_pipeline(name):
    create_estimator, n_classes, n_features = MODELS[name]
    encoder = fl.TableEncoder(n_features, categorical=["ad"], crosses=["site:ad"])
    return Pipeline([("encode", encoder), ("fit", create_estimator())]).fit(
        *make_table(0, n_classes)
    )


def save_to_stream(model, **options):
    fl.save(model, file := io.BytesIO(), **options)
    return io.BytesIO(file.getvalue())


@pytest.fixture(scope="module")
def predictor():
    return fl.load_predictor(save_to_stream(fit_pipeline("linear")))


@pytest.mark.parametrize("name", MODELS)
def test_every_entry_point_agrees_with_the_pipeline(name):
    pipeline = fit_pipeline(name)
    table = make_table(1)[0]
    expected = pipeline.predict_proba(table)
    loaded = fl.load(save_to_stream(pipeline))
    assert repr(loaded) == repr(pipeline)
    assert_array_equal(loaded.predict_proba(table), expected)

    predictor = fl.load_predictor(save_to_stream(pipeline, predict_only=True))
    records = table.to_dict("records")
    assert_array_equal(predictor.classes_, pipeline.classes_)
    for X in table, records, pipeline[0].transform(table):
        assert_allclose(predictor.predict_proba(X), expected, rtol=1e-12)
    expected = expected if name == "multiclass" else expected[:, 1]
    assert_allclose(list(map(predictor.predict_proba_one, records)), expected, rtol=1e-11)
    sums = [sum(predictor.explain(record).values()) for record in records[:30]]
    assert_allclose(sums, pipeline.decision_function(table)[:30], atol=1e-11)


def test_explanation_names_each_column_and_cross(predictor):
    contributions = predictor.explain({"site": None, "ad": 7.0, "price": 0.5, "unused": []})
    names = {"intercept", "site=missing", "ad=7", "price=0.5", "ad=7:site=missing"}
    assert contributions.keys() == names
    magnitudes = list(map(abs, contributions.values()))
    assert magnitudes == sorted(magnitudes, reverse=True)
    assert predictor.explain({"site": "unseen", "ad": 7, "price": 0.5})["site=unseen"] == 0


def test_record_types_and_offset(predictor):
    record = {"site": "a", "ad": 7, "price": 0.5}
    expected = predictor.predict_proba_one(record)
    assert type(expected) is float
    numpy_record = {"site": np.str_("a"), "ad": np.int32(7), "price": np.float32(0.5)}
    for other in numpy_record, pd.Series(record), collections.ChainMap(record):
        assert predictor.predict_proba_one(other) == expected
    assert pickle.loads(pickle.dumps(predictor)).predict_proba_one(record) == expected
    for offset in -2, 1.5, -800.0:
        shifted = fl.sigmoid(fl.logit(expected) + offset)
        assert predictor.predict_proba_one(record, offset) == pytest.approx(shifted)
        assert predictor.predict_proba([record], offset)[0, 1] == pytest.approx(shifted)


def test_invalid_record_is_rejected(predictor):
    with pytest.raises(ValueError, match="the record has no column 'ad'"):
        predictor.predict_proba_one({"site": "a", "price": 1})
    with pytest.raises(ValueError, match="column 'price' is numeric, but has the value 'free'"):
        predictor.predict_proba_one({"site": "a", "ad": 1, "price": "free"})
    with pytest.raises(TypeError, match="the record must be a dict"):
        predictor.predict_proba_one(["a", 1, 1])
    with pytest.raises(ValueError, match="offset"):
        predictor.predict_proba_one({"site": "a", "ad": 1, "price": 1}, np.nan)


def test_threads_share_a_predictor(predictor):
    records = make_table(2)[0].to_dict("records") * 5
    unused = pickle.loads(pickle.dumps(predictor))
    with ThreadPoolExecutor(8) as executor:
        results = list(executor.map(unused.predict_proba_one, records))
    assert results == list(map(predictor.predict_proba_one, records))


@pytest.mark.parametrize("name", ["sgd_ftrl", "sgd_multiclass", "fm", "exact"])
def test_version_1_model_without_a_schema(name):
    with np.load(RELEASED / "expected.npz") as file:
        X = file["X"]
        expected = file[name]
    predictor = fl.load_predictor(RELEASED / f"{name}.fl")
    assert_allclose(predictor.predict_proba(X), expected, rtol=1e-12)
    sparse_record = {int(index): X[0, index] for index in X[0].nonzero()[0]}
    for record in X[0], sparse_record:
        first = expected[0] if "multiclass" in name else expected[0, 1]
        assert_allclose(predictor.predict_proba_one(record), first, rtol=1e-12)
        logit = predictor.decision_function(X[:1])[0]
        assert_allclose(sum(predictor.explain(record).values()), logit)
    with pytest.raises(ValueError, match="X has 2 features, expected 30"):
        predictor.predict_proba(X[:, :2])


def test_named_features_are_matched_by_name():
    frame = pd.DataFrame({"a": [0.0, 1, 2, 3], "b": [1.0, 0, 5, 2]})
    model = fl.LogisticRegression().fit(frame, [0, 0, 1, 1])
    predictor = fl.load_predictor(save_to_stream(model))
    assert_allclose(predictor.predict_proba(frame[["b", "a"]]), model.predict_proba(frame))
    assert_allclose(predictor.predict_proba_one({"b": 1, "a": 0}), model.predict_proba(frame)[0, 1])
    assert predictor.explain({"b": 2, "a": 0})["b=2"] == pytest.approx(2 * model.coef_[0, 1])


def test_memory_does_not_depend_on_the_width():
    X = sp.csr_array(([1.0, 1.0], np.int32([5, 2**30]), np.int32([0, 1, 2])), (2, 2**31 - 2))
    model = fl.LogisticSGD(alpha=0.1).partial_fit(X, [0, 1])
    expected = model.predict_proba(X)
    file = save_to_stream(model)
    fl.load_predictor(save_to_stream(model)).predict_proba(X)  # imports and compiles
    tracemalloc.start()
    try:
        assert_allclose(fl.load_predictor(file).predict_proba(X), expected)
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_serving_imports_no_training_library(run_python, tmp_path):
    fl.save(fit_pipeline("linear"), tmp_path / "model.fl")
    output = run_python("""
        import sys
        import fastlogit as fl

        predictor = fl.load_predictor("model.fl")
        print(sorted({"numba", "scipy", "pyarrow", "pandas", "sklearn"} & sys.modules.keys()))
        predictor.predict_proba_one({"site": "a", "ad": 7, "price": 0.5})
        print(sorted({"pyarrow", "pandas", "sklearn"} & sys.modules.keys()))
    """)
    assert output.split() == ["[]", "[]"]


def test_other_pipelines_are_rejected():
    with pytest.raises(TypeError, match=r"got \['MaxAbsScaler', 'LogisticRegression'\]"):
        save_to_stream(make_pipeline(MaxAbsScaler(), fl.LogisticRegression()))
    pipeline = fit_pipeline("multiclass")
    pipeline[0].set_params(n_features=99).fit(make_table(0)[0])
    with pytest.raises(ValueError, match="n_features=99, expected n_features_in_=24"):
        save_to_stream(pipeline)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"n_features": 3}, "n_features must be"),
        ({"crosses": [["site", "absent"]]}, "column 'absent'"),
        ({"categorical": ["ad"] * 9000 + ["site"]}, "distinct strings"),
        ({"numeric": [{"name": "price", "edges": [2, 1], "scaling": None}]}, "increasing"),
    ],
)
def test_inconsistent_schema_is_rejected(change, message):
    damaged = io.BytesIO()
    source = zipfile.ZipFile(save_to_stream(fit_pipeline("multiclass")))
    with source, zipfile.ZipFile(damaged, "w") as target:
        header = json.loads(source.read("fastlogit.json"))
        header["schema"] |= change
        target.writestr("fastlogit.json", json.dumps(header))
        for name in source.namelist()[1:]:
            target.writestr(name, source.read(name))
    with pytest.raises(ValueError, match=f"damaged model file: .*{message}"):
        fl.load_predictor(io.BytesIO(damaged.getvalue()))
