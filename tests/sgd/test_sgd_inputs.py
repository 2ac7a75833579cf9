"""The formats of X, y and weights that the stochastic estimators accept or reject."""

import pickle

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import parametrize_with_checks
from support.stochastic import (
    compute_loss,
    compute_objective,
    draw_labels,
    each_model,
    each_optimizer,
    encode_one_hot,
    get_parameters,
    make_counts,
    make_dense,
    make_model,
)

import fastlogit as fl

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def convert_to_int64_indices(X):
    X = X.copy()
    X.indices = X.indices.astype(np.int64)
    X.indptr = X.indptr.astype(np.int64)
    return X


FORMATS = {
    "dense": lambda X: X.toarray(),
    "fortran": lambda X: X.toarray(order="F"),
    "strided": lambda X: np.repeat(X.toarray(), 2, axis=1)[:, ::2],
    "integers": lambda X: X.toarray().astype(np.int16),
    "float32": lambda X: X.astype(np.float32),
    "csc": sparse.csc_matrix,
    "coo": sparse.coo_array,
    "int64": convert_to_int64_indices,
    "frame": lambda X: pd.DataFrame(X.toarray()).add_prefix("x"),
}


@each_model
@pytest.mark.parametrize("n_rows, batch_size", [(300, "auto"), (30_000, 15_000)])
def test_every_input_format_gives_the_same_fit(kind, n_rows, batch_size):
    X, y = make_counts(kind, n_rows, n_columns=30)
    expected = make_model(kind, max_iter=1, batch_size=batch_size).fit(X, y)
    for name, convert in FORMATS.items():
        model = make_model(kind, max_iter=1, batch_size=batch_size).fit(convert(X), y)
        assert_allclose(get_parameters(model), get_parameters(expected), atol=1e-8, err_msg=name)
        assert_allclose(model.predict_proba(convert(X)), expected.predict_proba(X), atol=1e-6)


@pytest.mark.slow
def test_large_wide_matrix_in_place_in_any_dtype_and_on_any_thread_count():
    """Over a million entries, so they are not converted, and gradients are taken in float32."""
    rng = np.random.default_rng(0)
    X = encode_one_hot(rng.zipf(1.2, (60_000, 20)) % 4000 + 4000 * np.arange(20), 80_000)
    X.data[::5000] = 2
    y = draw_labels(X)
    alpha = 10 / len(y)
    minimum = compute_objective(fl.LogisticRegression(0.1, tol=1e-4).fit(X, y), X, y, alpha)
    results = []
    for thread_count in 1, 3, 3:
        with fl.config_context(threads=thread_count):
            model = make_model(alpha=alpha, batch_size=5000, max_iter=6)
            results.append(model.fit(convert_to_int64_indices(X.astype(np.float32)), y).coef_)
        assert compute_objective(model, X, y, alpha) < 1.01 * minimum
    assert_allclose(results[0], results[1], atol=1e-4)
    assert_array_equal(results[1], results[2])


@each_model
def test_read_only_memory_maps_and_pickles(tmp_path, kind):
    X, y = make_counts(kind)
    model = make_model(kind).fit(X, y)
    joblib.dump((model, X, y), tmp_path / "job")
    mapped, X_mapped, y_mapped = joblib.load(tmp_path / "job", mmap_mode="r")
    unpickled = pickle.loads(pickle.dumps(model))
    assert_array_equal(mapped.predict_proba(X_mapped), model.predict_proba(X))
    for each in model, mapped, unpickled:
        each.partial_fit(X_mapped, y_mapped)
        assert_array_equal(get_parameters(each), get_parameters(model))


@each_model
def test_inputs_are_not_changed(kind):
    X, y = make_counts(kind)
    X.indices[:2] = X.indices[1::-1].copy()
    weight = np.arange(len(y)) % 3 * 1.0
    before = pickle.dumps((X.data, X.indices, X.indptr, y, weight))
    make_model(kind, class_weight="balanced").fit(X, y, weight, validation_data=(X, y, weight))
    assert pickle.dumps((X.data, X.indices, X.indptr, y, weight)) == before


@pytest.mark.parametrize(
    "names", [[-1, 1], [False, True], [1, 2], ["ham", "spam"], ["cat", "dog", "eel"]], ids=str
)
@pytest.mark.parametrize("container", [list, np.array, pd.Series, pd.Categorical])
def test_label_types_and_containers(names, container):
    X, y = make_dense("softmax" if len(names) > 2 else "linear")
    model = make_model().fit(X, container([names[k] for k in y]))
    numbered = make_model().fit(X, y)
    assert model.classes_.tolist() == names
    assert_array_equal(get_parameters(model), get_parameters(numbered))
    assert model.predict(X).tolist() == [names[k] for k in numbered.predict(X)]


@each_model
def test_weights_are_relative_and_zero_removes_a_row(kind):
    X, y = make_counts(kind)
    weight = np.arange(len(y)) % 4
    kept = weight > 0
    expected = get_parameters(make_model(kind).fit(X[kept], y[kept], weight[kept] * 1e-30))
    assert_allclose(get_parameters(make_model(kind).fit(X, y, weight)), expected, atol=1e-9)


def test_reported_loss_is_the_weighted_mean_of_its_own_call():
    X, y = make_dense()
    model = make_model(batch_size=len(y)).partial_fit(X, y, sample_weight=100)
    expected = compute_loss(model, X, y)
    assert model.partial_fit(X, y).loss_history_[-1] == pytest.approx(expected, rel=1e-3)


@each_model
def test_class_weights_multiply_sample_weights(kind):
    X, y = make_dense(kind)
    weight = np.linspace(1, 2, len(y))
    balanced = 1 / np.bincount(y, weight)[y]
    for class_weight, by_row in [({0: 3}, np.where(y == 0, 3, 1)), ("balanced", balanced)]:
        model = make_model(kind, class_weight=class_weight).fit(X, y, weight)
        assert_allclose(
            get_parameters(model), get_parameters(make_model(kind).fit(X, y, weight * by_row)), 1e-8
        )


@pytest.mark.parametrize("class_weight", [None, {0: 0.3, 1: 2}, "balanced"])
def test_soft_label_equals_two_weighted_rows(class_weight):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 3))
    impressions = rng.integers(1, 9, 100)
    clicks = rng.binomial(impressions, fl.sigmoid(X[:, 0] - 1))
    model = make_model(
        class_weight=class_weight, alpha=0.01, optimizer="sgd", learning_rate=1, batch_size=999
    )
    split = np.r_[X, X], np.repeat([1, 0], 100), np.r_[clicks, impressions - clicks]
    expected = get_parameters(model.fit(*split))
    accuracy = model.score(*split)
    assert_allclose(
        get_parameters(model.fit(X, clicks / impressions, impressions)), expected, rtol=1e-10
    )
    assert model.classes_.tolist() == [0, 1]
    assert model.score(X, clicks / impressions, impressions) == pytest.approx(accuracy)


@pytest.mark.parametrize("kind", ["linear", "fm"])
def test_offset_is_added_to_the_logit(kind):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 2))
    offset = 2 * X[:, 1] + rng.normal(size=2000)
    soft_labels = fl.sigmoid(X[:, 0] + offset - 1)
    model = make_model(kind, alpha=0, max_iter=10)
    model.fit(X, soft_labels, offset=offset, validation_data=(X, soft_labels, None, offset))
    assert_allclose(get_parameters(model)[:3], [-1, 1, 0], atol=1e-3)
    assert_allclose(model.predict_proba(X, offset=offset)[:, 1], soft_labels, atol=1e-3)
    assert_array_equal(model.predict(X, offset=99), 1)
    minimum = fl.logistic_loss(soft_labels, fl.logit(soft_labels))
    assert min(model.validation_history_) == pytest.approx(minimum, rel=1e-5)


@each_optimizer
@pytest.mark.parametrize("batch_size", [1, "auto", 10**6])
def test_downsampled_negatives_give_the_true_rate(optimizer, batch_size):
    X = np.random.default_rng(0).normal(size=(1180, 2))
    y = np.arange(1180) < 200  # of 10,000 rows, with a tenth of the negatives kept
    model = make_model(optimizer=optimizer, batch_size=batch_size, max_iter=20)
    by_weight = model.fit(X, y, np.where(y, 1, 10)).predict_proba(X)[:, 1].mean()
    by_offset = model.fit(X, y, offset=np.log(10)).predict_proba(X)[:, 1].mean()
    assert (by_weight, by_offset) == pytest.approx((0.02, 0.02), rel=0.04)


@pytest.mark.slow
def test_weights_of_single_rows_are_relative_to_the_stream():
    model = make_model()
    rng = np.random.default_rng(0)
    for positive in rng.permutation(np.arange(590) < 100):
        model.partial_fit([[0.0]], [positive], sample_weight=[1 if positive else 10])
    assert model.predict_proba([[0.0]])[0, 1] == pytest.approx(0.02, rel=0.2)


@each_model
@pytest.mark.parametrize(
    "batch_size, sort_key", [("auto", "feature"), (1, "label"), (1024, "label")]
)
def test_one_epoch_on_sorted_rows(kind, batch_size, sort_key):
    X, y = make_counts(kind, n_rows=30_000, n_columns=20)
    expected = compute_loss(fl.LogisticRegression().fit(X, y), X, y)
    order = np.argsort(y if sort_key == "label" else X.toarray()[:, 0], kind="stable")
    model = make_model(kind, batch_size=batch_size, max_iter=1).fit(X[order], y[order])
    assert compute_loss(model, X, y) < 1.01 * expected


@each_model
@pytest.mark.parametrize("convert", [np.zeros, sparse.csr_array])
@pytest.mark.parametrize("n_rows", [60, 12_000])
def test_all_zero_x_learns_the_rates(kind, convert, n_rows):
    X = convert((n_rows, 4))
    y = np.arange(n_rows) % 6 // (2 if kind == "softmax" else 4)
    model = make_model(kind, alpha=1e-4, batch_size=n_rows, max_iter=30).fit(X, y)
    assert_allclose(model.predict_proba(X)[0], np.bincount(y) / n_rows, atol=1e-3)
    assert not model.coef_.any()


@each_model
def test_empty_sparse_rows_equal_dense_zeros(kind):
    X, y = make_counts(kind)
    models = [
        make_model(kind).fit(X, y).partial_fit(convert((3, X.shape[1])), [0, 1, 1])
        for convert in (np.zeros, sparse.csr_array)
    ]
    assert_allclose(*map(get_parameters, models), atol=1e-12)


@each_optimizer
@pytest.mark.parametrize("constant", [1, 0.1, -3e8])
def test_constant_column_has_no_effect(optimizer, constant):
    X, y = make_dense()
    model = make_model(optimizer=optimizer, max_iter=30)
    expected = compute_loss(model.fit(X, y), X, y)
    padded = np.c_[X, np.full(len(y), constant)]
    assert compute_loss(model.fit(padded, y), padded, y) == pytest.approx(expected, rel=1e-3)
    assert abs(model.coef_[0, -1] * constant) < 1e-3


@each_model
@each_optimizer
def test_predictions_are_invariant_to_column_scale(kind, optimizer):
    X, y = make_dense(kind)
    scaled = X * [1e-60, 1e-9, 1, -7, 1e12, 1e60]
    model = make_model(kind, alpha=0, optimizer=optimizer)
    expected = model.fit(X, y).predict_proba(X)
    if kind == "fm":  # a sign flip changes the initial interactions
        scaled[:, 3] *= -1
    assert_allclose(model.fit(scaled, y).predict_proba(scaled), expected, atol=0.04)


@each_optimizer
def test_predictions_are_invariant_to_column_mean(optimizer):
    X, y = make_dense()
    model = make_model(optimizer=optimizer)
    expected = model.fit(X, y).predict_proba(X)
    assert_allclose(model.fit(X + 1e5, y).predict_proba(X + 1e5), expected, atol=1e-4)


@each_model
@each_optimizer
@pytest.mark.parametrize("scale", [1e-320, 1e-170, 1e-9])
def test_numeric_l1_penalty_zeroes_a_tiny_column(kind, optimizer, scale):
    X, y = make_dense(kind)
    X[:, 0] *= scale
    model = make_model(kind, optimizer=optimizer, alpha=1e-4, l1_ratio=0.5).fit(X, y)
    assert model.coef_[0, 0] == 0
    assert compute_loss(model, X, y) < 0.9 * np.log(y.max() + 1)


@each_model
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("value, name", [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_non_finite_values_are_rejected(kind, convert, value, name):
    X, y = make_dense(kind)
    model = make_model(kind).fit(X, y)
    bad = X.copy()
    bad[7, 2] = value
    calls = [
        lambda X: model.fit(X, y),
        lambda X: model.partial_fit(X, y),
        lambda X: model.fit(X, y, np.arange(len(y)) != 7),
        model.predict,
    ]
    for call in calls:
        with pytest.raises(ValueError, match=rf"X contains {name}: X\[7, 2\]"):
            call(convert(bad))
    with pytest.raises(ValueError, match=f"validation_data: X contains {name}"):
        model.fit(X, y, validation_data=(convert(bad), y))


@each_model
@pytest.mark.parametrize("index", [-1, 60, 2**30])
def test_out_of_range_indices_are_rejected(kind, index):
    X, y = make_counts(kind)
    model = make_model(kind).fit(X, y)
    X.indices[5] = index
    for call in model.fit, model.partial_fit, model.score:
        with pytest.raises(ValueError, match=rf"X.indices\[5\] = {index}"):
            call(X, y)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"y": np.ones(240)}, "only one class"),
        ({"y": np.arange(239) % 2}, r"y must have shape \(240,\)"),
        ({"y": np.linspace(0, 2, 240)}, "continuous"),
        ({"y": np.r_[np.nan, np.arange(239) % 2]}, "y contains NaN"),
        ({"y": ["a", "b"] * 119 + ["a", None]}, r"y\[239\] = None"),
        ({"y": pd.Series(["a", "b"] * 119 + ["a", np.nan])}, r"y\[239\] = nan"),
        ({"X": np.full((240, 2), 1e200)}, "too large"),
        ({"sample_weight": np.zeros(240)}, "all zero"),
        ({"sample_weight": -np.ones(240)}, "sample_weight must be finite and not negative"),
        ({"offset": np.inf}, "offset must be finite"),
        ({"offset": 1, "y": np.arange(240) % 3}, "offset needs two classes"),
        ({"validation_data": np.ones((2, 6))}, "validation_data must be"),
        ({"validation_data": (np.ones((1, 5)), [1])}, "validation_data: X has 5 features"),
        ({"validation_data": (np.ones((1, 6)), [4])}, r"validation_data: y\[0\] = 4"),
        ({"callback": 3}, "callback must be"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    X, y = make_dense()
    model = make_model()
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(**{"X": X, "y": y, **arguments})
    assert vars(model) == vars(make_model())


@pytest.mark.parametrize(
    "settings",
    [
        {"alpha": -1},
        {"alpha": "optimal"},
        {"half_life": 0},
        {"l1_ratio": 2},
        {"optimizer": "lbfgs"},
        {"learning_rate": 0},
        {"learning_rate": "optimal"},
        {"batch_size": 0},
        {"batch_size": 2.5},
        {"schedule": "inverse"},
        {"decay_steps": 0},
        {"momentum": 0.5},
        {"momentum": 1, "optimizer": "sgd"},
        {"average": 10},
        {"max_iter": 0},
        {"tol": -1},
        {"n_iter_no_change": 0},
        {"class_weight": {"spam": 2}},
        {"n_factors": 0},
        {"factor_alpha": -1},
        {"random_state": "seven"},
    ],
    ids=str,
)
def test_invalid_setting_is_named_in_the_error(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        make_model("fm", **settings).fit(*make_dense())


EXPECTED_FAILED_CHECKS = {
    f"check_sample_weight_equivalence_on_{layout}_data": "repeated rows make more steps"
    for layout in ("dense", "sparse")
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(
    [fl.LogisticSGD(max_iter=5), fl.FMClassifier(alpha=1e-3, factor_alpha=0.1, max_iter=5)],
    expected_failed_checks=lambda _: EXPECTED_FAILED_CHECKS,
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_grid_search_over_a_pipeline():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.choice(list("abcd"), 400) for name in ("site", "advert")})
    y = np.where(frame.site == frame.advert, "click", "none")
    pipeline = make_pipeline(OneHotEncoder(), make_model(max_iter=10))
    grid = {"logisticsgd": [make_model(max_iter=10), make_model("fm", max_iter=10)]}
    search = GridSearchCV(pipeline, grid, scoring="neg_log_loss", cv=2).fit(frame, y)
    assert search.best_index_ == 1
    assert search.predict(frame).tolist() == y.tolist()


def test_column_names_are_checked():
    X, y = make_dense()
    frame = pd.DataFrame(X, columns=list("abcdef"))
    model = make_model().fit(frame, y)
    for call in model.partial_fit, model.score:
        with pytest.raises(ValueError, match="same order"):
            call(frame[list("bacdef")], y)
