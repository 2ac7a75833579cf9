"""LogisticRegressionCV against scikit-learn's, and against fits on each fold's own rows."""

import pickle

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import sparse
from sklearn import linear_model, metrics
from sklearn.model_selection import GroupKFold, KFold, LeaveOneOut, StratifiedKFold
from sklearn.utils.estimator_checks import parametrize_with_checks
from support.datasets import make_classification
from support.path_reference import ReferenceProblem

import fastlogit as fl

CS = [0.01, 0.3, 10.0]


def fit_model(X, y, fit_options=None, **options):
    options = {"Cs": CS, "cv": 3, "use_legacy_attributes": False} | options
    return fl.LogisticRegressionCV(**options).fit(X, y, **(fit_options or {}))


@parametrize_with_checks([fl.LogisticRegressionCV(Cs=[0.1, 10], cv=2)])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("n_classes", "options"),
    [
        (2, {"scoring": "neg_log_loss"}),
        (2, {"scoring": "roc_auc", "l1_ratios": [0], "fit_intercept": False}),
        (3, {"scoring": None, "refit": False, "l1_ratios": [0]}),
        (3, {"scoring": "neg_log_loss", "class_weight": "balanced"}),
    ],
)
def test_attributes_match_sklearn(n_classes, options):
    X, y = make_classification(90, 4, n_classes=n_classes)
    y = np.array(["a", "b", "c"])[y]
    weight = np.linspace(0.5, 2, y.size)
    options = options | {"Cs": 3, "cv": 3, "tol": 1e-10}
    model = fl.LogisticRegressionCV(**options).fit(X, y, weight)
    expected = linear_model.LogisticRegressionCV(solver="newton-cg", **options).fit(X, y, weight)
    for name in ("Cs_", "C_", "coef_", "intercept_"):
        np.testing.assert_allclose(getattr(model, name), getattr(expected, name), atol=1e-4)
    for name in ("scores_", "coefs_paths_"):
        assert list(getattr(model, name)) == list(getattr(expected, name))
        for key, values in getattr(expected, name).items():
            np.testing.assert_allclose(getattr(model, name)[key], values, atol=1e-4, strict=True)
    assert model.l1_ratio_.tolist() == expected.l1_ratio_.tolist()
    assert model.l1_ratios_.tolist() == expected.l1_ratios_.tolist()
    assert model.n_iter_.shape == expected.n_iter_.shape
    assert model.score(X, y) == pytest.approx(expected.score(X, y), abs=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("shape", "density", "n_classes", "fold_count", "options"),
    [
        ((90, 5), None, 2, 3, {"lower_bounds": -0.2, "penalty_factor": np.arange(5)}),
        ((45, 300), None, 3, 2, {}),
        ((90, 1100), 0.02, 2, 9, {}),  # eight folds share their passes, and one is left over
        ((90, 1100), 0.02, 2, 2, {"fit_intercept": False}),
    ],
)
@pytest.mark.slow
def test_fits_are_optimal_and_scored_on_held_out_rows(
    shape, density, n_classes, fold_count, options
):
    X, y = make_classification(*shape, n_classes=n_classes, density=density)
    rng = np.random.default_rng(0)
    by_row = {"sample_weight": rng.uniform(0, 2, y.size)}
    if n_classes == 2:
        by_row["offset"] = rng.normal(size=y.size)
    l1_ratios = [0.0, 1.0]
    model = fit_model(X, y, by_row, cv=fold_count, l1_ratios=l1_ratios, **options)

    def create_problem(rows, l1_ratio):
        selected = {name: values[rows] for name, values in by_row.items()}
        return ReferenceProblem(X[rows], y[rows], l1_ratio, **selected, **options)

    splits = list(StratifiedKFold(fold_count).split(X, y))
    for fold_index in {0, fold_count - 2, fold_count - 1}:
        train, test = splits[fold_index]
        for ratio_index, l1_ratio in enumerate(l1_ratios):
            path = model.coefs_paths_[fold_index, ratio_index]
            coefs = path[..., : shape[1]]
            intercepts = path[..., shape[1] :].sum(axis=-1)
            create_problem(train, l1_ratio).assert_optimal(CS, coefs, intercepts)
            held_out = create_problem(test, l1_ratio)
            pairs = zip(coefs, intercepts, strict=True)
            losses = np.array([held_out.evaluate_loss(*pair)[0] for pair in pairs])
            expected = -losses / held_out.weight.sum()
            np.testing.assert_allclose(model.scores_[fold_index, ratio_index], expected)
    means = model.scores_.mean(axis=0)
    assert means[l1_ratios.index(model.l1_ratio_), CS.index(model.C_)] == means.max()
    whole = create_problem(slice(None), model.l1_ratio_)
    whole.assert_optimal([model.C_], [model.coef_], [model.intercept_])


def test_sparse_column_that_float32_cannot_resolve():
    X, y = make_classification(60, 1100, density=0.02)
    centered = sparse.hstack((X, (y + np.sin(np.arange(60)))[:, None]), format="csr")
    shifted = sparse.hstack((X, centered[:, [-1]].toarray() + 1e8), format="csr")
    expected = fit_model(centered, y, cv=2).scores_
    np.testing.assert_allclose(fit_model(shifted, y, cv=2).scores_, expected, atol=1e-2)


def test_scorers_see_offset():
    X, y = make_classification(90, 4)
    fit_options = {"offset": 2.0 * y - 1, "sample_weight": np.linspace(0.5, 2, 90)}
    scorer = metrics.make_scorer(
        metrics.log_loss, greater_is_better=False, response_method="predict_proba"
    )
    model = fit_model(X, y, fit_options, scoring=scorer)
    expected = fit_model(X, y, fit_options, scoring="neg_log_loss")
    np.testing.assert_allclose(model.scores_, expected.scores_)
    assert model.score(X, y, **fit_options) == pytest.approx(expected.score(X, y, **fit_options))


def test_default_scoring_selects_by_log_loss_and_reports_accuracy():
    X, y = make_classification(90, 4)
    model = fit_model(X, y)
    np.testing.assert_array_equal(model.scores_, fit_model(X, y, scoring="neg_log_loss").scores_)
    assert model.score(X, y) == np.mean(model.predict(X) == y)


def test_groups_reach_splitter():
    X, y = make_classification(90, 4)
    groups = np.arange(90) % 7
    model = fit_model(X, y, {"groups": groups}, cv=GroupKFold(3))
    expected = fit_model(X, y, cv=GroupKFold(3).split(X, y, groups))
    np.testing.assert_array_equal(model.scores_, expected.scores_)


def test_repeated_training_rows_count_repeatedly():
    X, y = make_classification(60, 4)
    train = np.random.default_rng(0).integers(0, 40, 40)
    model = fit_model(X, y, cv=[(train, np.arange(60) >= 40)])
    path = model.coefs_paths_[0, 0]
    ReferenceProblem(X[train], y[train], 0.0).assert_optimal(CS, path[..., :-1], path[..., -1])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scoring", ["auto", "neg_brier_score"])
def test_folds_may_lack_classes(scoring):
    X, _ = make_classification(9, 2)
    model = fit_model(X, [0, 1] * 4 + [2], cv=LeaveOneOut(), scoring=scoring)
    assert np.isfinite(model.scores_).all()


def test_soft_labels_recover_coefficients():
    X, _ = make_classification(60, 2)
    model = fit_model(X, fl.sigmoid(X @ [1.0, -2.0]), Cs=[0.1, 1e6])
    np.testing.assert_allclose(model.coef_, [[1, -2]], atol=1e-3)


@pytest.mark.parametrize("refit", [True, False])
def test_one_standard_error_rule(refit):
    X, y = make_classification(150, 10)
    Cs = np.geomspace(100, 0.001, 16)
    model = fit_model(X, y, Cs=Cs, cv=5, selection_rule="one_standard_error", refit=refit)
    scores = model.scores_[:, 0]
    best = scores.mean(axis=0).argmax()
    threshold = scores[:, best].mean() - scores[:, best].std(ddof=1) / np.sqrt(5)
    assert model.C_ == Cs[scores.mean(axis=0) >= threshold].min() < Cs[best]


def test_penalty_parameter_selects_l1():
    X, y = make_classification(90, 4)
    model = fit_model(X, y, penalty="l1", solver="saga")
    np.testing.assert_array_equal(model.scores_, fit_model(X, y, l1_ratios=[1]).scores_)


@pytest.mark.filterwarnings("ignore:Only one class")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"Cs": []}, r"Cs .* got \[\]"),
        ({"Cs": [-1]}, r"Cs\[0\] = -1.0"),
        ({"l1_ratios": [0.5, 2]}, r"l1_ratios .* got \[0.5, 2\]"),
        ({"penalty": "elasticnet"}, "needs l1_ratios"),
        ({"scoring": "best"}, "scoring .* got 'best'"),
        ({"selection_rule": "1se"}, "selection_rule .* got '1se'"),
        ({"penalty_factor": [1]}, r"penalty_factor .* got \(1,\)"),
        ({"lower_bounds": [0, 2], "upper_bounds": 1}, r"lower_bounds\[1\] = 2.0"),
        ({"cv": KFold(2)}, r"training set of fold 0 of cv=KFold.* got \[1\]"),
        ({"cv": []}, r"cv=\[\] produced no folds"),
        ({"cv": [([0, 19], [])]}, "test set of fold 0 .* is empty"),
        ({"cv": [([0, 20], [1])]}, "training set of fold 0 .* index 20"),
        ({"cv": KFold(4), "scoring": "roc_auc"}, "scoring='roc_auc' gave NaN .* fold 0"),
        ({"cv": [([0, 19], [1])], "selection_rule": "one_standard_error"}, "2 folds, got 1"),
    ],
)
def test_invalid_parameter_is_named_and_model_is_kept(options, message):
    X, _ = make_classification(20, 2)
    y = np.arange(20) // 10
    model = fit_model(X, y)
    expected = model.predict_proba(X)
    with pytest.raises(ValueError, match=message):
        model.set_params(**options).fit(X, y)
    np.testing.assert_array_equal(model.predict_proba(X), expected)


def test_progress_bar_counts_fits(capsys):
    fit_model(*make_classification(60, 2), l1_ratios=[0, 1], verbose=1)
    assert "19/19" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [
        {"use_legacy_attributes": True},
        {"use_legacy_attributes": True, "l1_ratios": [0.5, 1]},
        {"l1_ratios": [0.5, 1], "scoring": metrics.get_scorer("neg_log_loss")},
    ],
)
def test_saved_model_predicts_and_plots(tmp_path, options):
    X, y = make_classification(60, 3, n_classes=3)
    model = fit_model(X, y, cv=KFold(3), **options)
    fl.save(model, tmp_path / "model.fl")
    expected = fit_model(X, y, cv=KFold(3), l1_ratios=options.get("l1_ratios", [0]))
    ratio_index = expected.l1_ratios_.tolist().index(expected.l1_ratio_)
    mean_coefs = expected.coefs_paths_[:, ratio_index].mean(axis=0)
    for loaded in (fl.load(tmp_path / "model.fl"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))
        curve_axes, path_axes = Figure().subplots(2)
        curves = loaded.plot_validation_curve(curve_axes).containers
        means = [curve.lines[0].get_ydata().astype(float) for curve in curves]
        np.testing.assert_allclose(means, expected.scores_.mean(axis=0))
        lines = {line.get_label(): line for line in loaded.plot_path(path_axes).get_lines()}
        np.testing.assert_allclose(lines["x1 (class 2)"].get_ydata(), mean_coefs[:, 2, 1])
        assert f"C = {expected.C_:.3g}" in lines
