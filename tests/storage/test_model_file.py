"""What `save` and `load` preserve."""

import copy
import gzip
import io
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn.exceptions import NotFittedError

import fastlogit as fl

STOCHASTIC_KINDS = ["LogisticSGD", "FMClassifier"]
MODEL_KINDS = [*STOCHASTIC_KINDS, "LogisticRegression"]


def make_data(n_classes=2, n_features=60, seed=0):
    rng = np.random.default_rng(seed)
    X = sp.random_array((200, 50), density=0.1, format="csr", rng=rng)
    y = (X @ rng.normal(size=(50, n_classes)) + rng.gumbel(size=(200, n_classes))).argmax(axis=1)
    X.resize(200, n_features)
    return X, y


def create_model(kind, **settings):
    defaults = {"max_iter": 2, "tol": None, "random_state": 0} if kind in STOCHASTIC_KINDS else {}
    return getattr(fl, kind)(**defaults | settings)


@pytest.fixture
def round_trip(tmp_path):
    def save_and_load(model, **options):
        fl.save(model, tmp_path / "model.fl", **options)
        return fl.load(tmp_path / "model.fl")

    return save_and_load


def get_public_attributes(model):
    names = [name for name in dir(model) if name.endswith("_") and not name.startswith("_")]
    return model.get_params() | {name: getattr(model, name) for name in names}


def assert_identical(a, b):
    """Assert equal types and bitwise identical values."""
    assert type(a) is type(b)
    if hasattr(a, "get_params"):
        a = get_public_attributes(a)
        b = get_public_attributes(b)
    if isinstance(a, dict):
        by_key = (sorted(d.items(), key=lambda item: repr(item[0])) for d in (a, b))
        assert_identical(*by_key)
    elif isinstance(a, np.ndarray) and a.dtype != object:
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    elif isinstance(a, list | tuple | np.ndarray):
        for pair in zip(a, b, strict=True):
            assert_identical(*pair)
    else:
        assert repr(a) == repr(b)


@pytest.mark.parametrize("kind", MODEL_KINDS)
@pytest.mark.parametrize(
    "labels",
    [
        np.array([-1, 1], np.int8),
        np.array([3, 2**63], np.uint64),
        np.array([0.0, 1.0], np.float32),
        np.array([False, True]),
        np.array(["", '=näh\n"\udc80']),
        np.array(["1", "nan"], object),
    ],
    ids=lambda labels: labels.dtype.name,
)
def test_round_trip_preserves_every_attribute(round_trip, kind, labels):
    X, y = make_data()
    model = create_model(kind, class_weight={labels[0]: 2, labels.tolist()[1]: np.float32(0.1)})
    loaded = round_trip(model.fit(X, labels[y]))
    assert type(loaded) is type(model)
    assert_identical(loaded, model)
    assert_identical(loaded.predict(X), model.predict(X))
    assert_identical(loaded.predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize("kind", MODEL_KINDS)
def test_loaded_model_checks_feature_names(round_trip, kind):
    X, y = make_data()
    frame = pd.DataFrame(X[:, :3].toarray(), columns=["größe", "a/b", "1"])
    loaded = round_trip(create_model(kind).fit(frame, pd.Series(y).map({0: "no", 1: "yes"})))
    assert_identical(loaded.feature_names_in_, np.array(["größe", "a/b", "1"], object))
    with pytest.raises(ValueError, match="feature names should match"):
        loaded.predict(frame[["1", "a/b", "größe"]])


def test_parameters_keep_their_types(round_trip):
    model = create_model(
        "LogisticSGD", alpha=np.float32(0.1), max_iter=np.int16(2), shuffle=np.True_
    )
    model.fit(*make_data()).set_params(tol=np.inf, momentum=(1, [np.nan, {"array": None}]))
    assert_identical(round_trip(model).get_params(), model.get_params())


@pytest.mark.parametrize("generator_type", [np.random.RandomState, np.random.Generator])
@pytest.mark.parametrize("bit_generator", ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"])
def test_random_generator_keeps_its_state(round_trip, generator_type, bit_generator):
    model = create_model(
        "LogisticSGD", random_state=generator_type(getattr(np.random, bit_generator)(5))
    ).fit(*make_data())
    model.random_state.normal()  # RandomState then caches a second deviate
    loaded = round_trip(model)
    assert type(loaded.random_state) is generator_type
    assert_identical(loaded.random_state.normal(size=3), model.random_state.normal(size=3))
    assert_identical(loaded.fit(*make_data()).coef_, model.fit(*make_data()).coef_)


@pytest.mark.parametrize(
    "kind, n_classes", [("LogisticSGD", 2), ("LogisticSGD", 3), ("FMClassifier", 2)]
)
@pytest.mark.parametrize(
    "settings",
    [
        {"l1_ratio": 0.5, "half_life": 300},
        {"optimizer": "adagrad", "learning_rate": 0.1},
        {"optimizer": "adam", "fit_intercept": False},
        {"optimizer": "sgd", "momentum": 0.5, "batch_size": 1},
    ],
    ids=lambda settings: settings.get("optimizer", "ftrl"),
)
@pytest.mark.slow
def test_resumed_training_is_bitwise_identical(round_trip, kind, n_classes, settings):
    X, y = make_data(n_classes)
    shifted = sp.hstack([sp.csr_array((200, 17)), X], format="csr")  # reaches unseen columns
    stages = [
        lambda model: model.partial_fit(X, y, np.unique(y), np.zeros(200)),
        lambda model: model.partial_fit(X, y, sample_weight=1 + y),
        lambda model: model.widen(63),
        lambda model: model.widen(77),
        lambda model: model.fit(shifted, y, validation_data=(shifted[:50], y[50:100])),
        lambda model: model.partial_fit(shifted[:9], y[:9]),
    ]
    uninterrupted = create_model(kind, warm_start=True, **settings)
    reloaded = copy.deepcopy(uninterrupted)
    unpickled = copy.deepcopy(uninterrupted)
    for stage in stages:
        stage(uninterrupted)
        reloaded = round_trip(stage(reloaded))
        unpickled = pickle.loads(pickle.dumps(stage(unpickled)))
    assert_identical(reloaded.predict_proba(shifted), uninterrupted.predict_proba(shifted))
    assert_identical(reloaded, uninterrupted)
    assert_identical(unpickled, uninterrupted)


def test_exact_model_keeps_classes_inference_and_sparsity(round_trip):
    multiclass = fl.LogisticRegression(warm_start=True).fit(*make_data(4))
    loaded = round_trip(multiclass)
    assert_identical(loaded, multiclass)
    assert_identical(
        loaded.fit(*make_data(4, seed=1)).coef_, multiclass.fit(*make_data(4, seed=1)).coef_
    )
    X, y = make_data()
    inferred = fl.LogisticRegression(C=np.inf, inference=True).fit(X[:, :3], y)
    assert round_trip(inferred).summary() == inferred.summary()
    lasso = fl.LogisticRegression(l1_ratio=1).fit(X, y).sparsify()
    assert_identical(round_trip(lasso).coef_.toarray(), lasso.coef_.toarray())


def test_parameters_set_after_fit_do_not_change_coefficients(round_trip):
    X, y = make_data()
    model = (
        create_model("FMClassifier", n_factors=3)
        .fit(X, y)
        .set_params(n_factors=5, optimizer="adam")
    )
    assert_identical(round_trip(model), model)


def test_edited_coefficients_are_stored(round_trip):
    model = create_model("LogisticSGD").fit(*make_data())
    model.coef_[0, -1] = 4  # of a column that was never seen
    assert round_trip(model).coef_[0, -1] == 4


@pytest.mark.parametrize("kind", MODEL_KINDS)
def test_unseen_features_do_not_increase_file_size(round_trip, tmp_path, kind):
    sizes = []
    for n_features in 60, 2**17:
        model = create_model(kind, **{"n_factors": 1} if kind == "FMClassifier" else {})
        assert_identical(round_trip(model.fit(*make_data(n_features=n_features))), model)
        sizes.append((tmp_path / "model.fl").stat().st_size)
    assert sizes[1] < sizes[0] + 100


def test_round_trip_with_many_features(round_trip):
    X = sp.random_array((400, 60_000), density=0.002, format="csr", rng=np.random.default_rng(0))
    model = create_model("LogisticSGD").fit(X, np.arange(400) % 2)
    assert_identical(round_trip(model), model)


@pytest.mark.parametrize("kind", MODEL_KINDS)
def test_equal_models_give_equal_bytes(round_trip, tmp_path, kind):
    loaded = round_trip(create_model(kind).fit(*make_data()))
    fl.save(pickle.loads(pickle.dumps(loaded)), str(tmp_path / "again"))
    assert (tmp_path / "again").read_bytes() == (tmp_path / "model.fl").read_bytes()


def test_unsupported_model_is_rejected_before_writing(tmp_path):
    class LogisticSGD(fl.LogisticSGD):
        pass

    path = tmp_path / "model.fl"
    fitted = create_model("LogisticSGD").fit(*make_data())
    with pytest.raises(NotFittedError):
        fl.save(fl.FMClassifier(), path)
    with pytest.raises(TypeError, match="must be one of fastlogit's .* got .*test_model_file"):
        fl.save(LogisticSGD(), path)
    with pytest.raises(TypeError, match="must be one of"):
        fl.save(path, fitted)
    with pytest.raises(TypeError, match="class_weight holds a set"):
        fl.save(copy.copy(fitted).set_params(class_weight={1}), path)
    fitted.coef_[0, 0] = np.nan
    with pytest.raises(ValueError, match="cannot be saved: its coefficients are not finite"):
        fl.save(fitted, path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", MODEL_KINDS)
def test_predict_only_file_predicts_the_same_and_warm_starts(round_trip, kind):
    X, y = make_data()
    model = create_model(kind, warm_start=True).fit(X, y)
    loaded = round_trip(model, predict_only=True)
    assert_identical(loaded.predict_proba(X), model.predict_proba(X))
    initial_loss = fl.logistic_loss(y, model.decision_function(X))
    assert fl.logistic_loss(y, loaded.fit(X, y).decision_function(X)) < 1.1 * initial_loss


def test_predict_only_file_stores_only_nonzero_coefficients(tmp_path):
    model = create_model("LogisticSGD", alpha=0.005, l1_ratio=1.0).fit(*make_data())
    fl.save(model, tmp_path / "model.fl", predict_only=True)
    with np.load(tmp_path / "model.fl") as file:
        assert set(file) == {"fastlogit.json", "rows", "weights", "classes_"}
        assert 1 < file["rows"].size == 1 + np.count_nonzero(model.coef_) < 50


def test_file_objects_hold_the_same_bytes_as_a_path(tmp_path):
    model = create_model("LogisticSGD").fit(*make_data())
    fl.save(model, tmp_path / "model.fl")
    with gzip.open(tmp_path / "model.gz", "wb") as file:  # which cannot seek backwards
        file.write(b"prefix")
        fl.save(model, file)
    with gzip.open(tmp_path / "model.gz") as file:
        assert file.read() == b"prefix" + (tmp_path / "model.fl").read_bytes()
        file.seek(len(b"prefix"))
        assert_identical(fl.load(file), model)
    with pytest.raises(TypeError, match="binary mode, got StringIO"):
        fl.save(model, io.StringIO())
    with pytest.raises(ValueError, match="the stream is not a fastlogit model file: it is empty"):
        fl.load(io.BytesIO())
