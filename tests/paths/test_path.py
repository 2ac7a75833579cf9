"""`compute_regularization_path` against an independent minimizer."""

import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from support.datasets import make_classification, make_labels, make_read_only
from support.path_reference import ReferenceProblem

import fastlogit as fl

pytestmark = pytest.mark.filterwarnings("error")

# One shape for each method: a dense Hessian, screening of dense columns, and sparse columns.
SHAPES = {"tall": (200, 8, None), "wide": (40, 300, None), "sparse": (80, 300, 0.05)}


def make_data(shape, n_classes=2, seed=0):
    n_samples, n_features, density = SHAPES[shape]
    return make_classification(
        n_samples, n_features, n_classes=n_classes, density=density, seed=seed
    )


def check_path(X, y, Cs=5, **options):
    path = fl.compute_regularization_path(X, y, Cs, penalty_ratio=0.02, **options)
    ReferenceProblem(X, y, **options).assert_optimal(path.Cs, path.coefs, path.intercepts)
    return path


@pytest.mark.parametrize("l1_ratio", [1.0, 0.5, 0.0])
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_point_is_optimal(shape, n_classes, l1_ratio):
    X, y = make_data(shape, n_classes)
    path = check_path(X, y, l1_ratio=l1_ratio)
    class_axis = (n_classes,) if n_classes > 2 else ()
    assert path.coefs.shape == (5, *class_axis, X.shape[1])
    assert path.intercepts.shape == (5, *class_axis)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("shape", SHAPES)
def test_random_options_are_optimal(shape, seed):
    rng = np.random.default_rng(seed)
    n_classes = 3 if seed == 3 else 2
    X, y = make_data(shape, n_classes, seed)
    n_samples, n_features = X.shape
    factors = rng.uniform(0.5, 2, n_features)
    factors[0] = 0
    lower = rng.choice([-np.inf, -0.1, 0], n_features)
    lower[1] = 0.05
    check_path(
        X,
        rng.uniform(0.8, 1, n_samples) * y if seed == 2 else y,
        l1_ratio=[1.0, 0.3, 0.0, 1.0][seed],
        sample_weight=rng.integers(0, 4, n_samples),
        fit_intercept=seed != 1,
        penalty_factor=factors,
        lower_bounds=lower,
        upper_bounds=rng.choice([np.inf, 0.2], n_features),
        **({"offset": rng.normal(size=n_samples)} if n_classes == 2 else {}),
    )


@pytest.mark.parametrize("l1_ratio", [1.0, 0.5])
@pytest.mark.parametrize("shape", SHAPES)
def test_grid_starts_at_largest_useful_penalty(shape, l1_ratio):
    X, y = make_data(shape)
    factors = np.linspace(0, 2, X.shape[1]).clip(0.5)
    factors[0] = 0
    offset = np.sin(np.arange(y.size))
    options = {"l1_ratio": l1_ratio, "penalty_factor": factors, "offset": offset}
    (first_C,) = fl.compute_regularization_path(X, y, 1, **options).Cs
    path = check_path(X, y, [first_C, 1.001 * first_C], **options)
    assert np.count_nonzero(path.coefs[:, 1:], axis=1).tolist() == [0, 1]


@pytest.mark.slow
def test_default_grid_depends_on_shape():
    for shape, expected_ratio in (("tall", 1e4), ("wide", 1e2)):
        Cs = fl.compute_regularization_path(*make_data(shape)).Cs
        np.testing.assert_allclose(Cs, Cs[0] * np.geomspace(1, expected_ratio, 50))


def test_feature_that_screening_discards_is_found():
    # Feature 1 is uncorrelated with y, and matters only to cancel the noise in feature 0.
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 300))
    y = (X[:, 0] > 0).astype(int)
    noise = X[:, 1] - np.polyval(np.polyfit(y, X[:, 1], 1), y)
    X[:, 0] = 10 * (X[:, 0] + noise)
    X[:, 1] = 30 * noise
    assert check_path(X, y, 12).coefs[-1, 1] < 0


@pytest.mark.parametrize("n_features", [6, 300])
def test_nearly_collinear_columns_with_large_means(n_features):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, n_features))
    y = make_labels(X[:, :1], logit_std=3)
    start_times = 1e6 * X[:, 1] + 1.7e9
    X[:, :3] = np.column_stack((start_times + 100 * X[:, 0], start_times, np.full(100, 7.0)))
    path = fl.compute_regularization_path(X, y, [0.01, 0.1, 1.0])
    problem = ReferenceProblem(X, y)
    for C, coef, intercept in zip(path.Cs, path.coefs, path.intercepts, strict=True):
        expected = fl.LogisticRegression(C=C, l1_ratio=1, tol=1e-9).fit(X, y)
        minimum = problem.compute_objective(C, expected.coef_, expected.intercept_)
        assert problem.compute_objective(C, coef, intercept) <= minimum * (1 + 1e-6)
        assert coef[0] * coef[1] < 0


def test_sampled_hessian_misses_rare_feature():
    X, y = make_classification(30_000, 4)
    X[3:, 0] = 0
    check_path(X, y, [1e-3, 1.0, 100.0], l1_ratio=0.0)


@pytest.mark.parametrize("shape", SHAPES)
def test_results_follow_order_of_grid(shape):
    X, y = make_data(shape)
    Cs = [3.0, 1e-6, 0.5, 3.0, 100.0]
    assert check_path(X, y, Cs).Cs.tolist() == Cs


def test_grid_may_end_without_penalty():
    X, y = make_data("tall")
    path = fl.compute_regularization_path(X, y, [1.0, np.inf], tol=1e-12)
    expected = fl.LogisticRegression(C=np.inf).fit(X, y)
    np.testing.assert_allclose(path.coefs[1], expected.coef_[0], atol=1e-6)


def add_duplicate_entries(X):
    X = sparse.csr_array(X)
    return sparse.csr_array((X.data.repeat(2) / 2, X.indices.repeat(2), 2 * X.indptr), X.shape)


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        make_read_only,
        lambda X: X.astype(np.int64),
        lambda X: X.repeat(2, axis=1)[:, ::2],
        np.ndarray.tolist,
        sparse.csc_matrix,
        sparse.coo_array,
        add_duplicate_entries,
    ],
)
def test_storage_does_not_change_path(convert):
    X, y = make_data("sparse")
    X = np.rint(3 * X.toarray()) + np.eye(*X.shape)
    expected = fl.compute_regularization_path(X, y, 4, 0.9, tol=1e-12)
    path = fl.compute_regularization_path(convert(X), y, 4, 0.9, tol=1e-12)
    np.testing.assert_allclose(path.coefs, expected.coefs, atol=1e-4)


def test_class_weight_multiplies_sample_weight():
    X, y = make_data("tall")
    labels = np.array(["no", "yes"])[y]
    path = fl.compute_regularization_path(X, labels, 3, class_weight={"no": 1, "yes": 3})
    expected = fl.compute_regularization_path(X, y, 3, sample_weight=1 + 2 * y)
    np.testing.assert_array_equal(path.coefs, expected.coefs)
    assert path.classes.tolist() == ["no", "yes"]


@pytest.mark.parametrize("shape", SHAPES)
def test_class_without_weight_gets_no_probability(shape):
    X, y = make_data(shape, n_classes=3)
    path = check_path(X, y, sample_weight=y != 1)
    assert not path.coefs[:, 1].any()


@pytest.mark.parametrize("X", [np.zeros((4, 2)), np.ones((4, 300)), sparse.csr_array((4, 300))])
def test_uninformative_features_give_null_model(X):
    path = fl.compute_regularization_path(X, [0, 1, 1, 1], 3)
    assert not path.coefs.any()
    np.testing.assert_allclose(path.intercepts, np.log(3))


@pytest.mark.parametrize("shape", SHAPES)
def test_max_iter_warns(shape):
    with pytest.warns(ConvergenceWarning, match=r"C in \[100.0\].*max_iter=1 "):
        path = fl.compute_regularization_path(*make_data(shape), [1e-6, 100], max_iter=1)
    assert path.n_iter.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"Cs": []}, r"Cs must be a non-empty .* got \[\]"),
        ({"Cs": [1, -2]}, r"Cs\[1\] = -2.0"),
        ({"Cs": [np.nan]}, r"Cs\[0\] = nan"),
        ({"Cs": 0}, "Cs .* got 0"),
        ({"Cs": 0.5}, "Cs .* got 0.5"),
        ({"l1_ratio": 2}, "l1_ratio .* got 2"),
        ({"penalty_ratio": 0}, "penalty_ratio .* got 0"),
        ({"penalty_ratio": 5}, "penalty_ratio .* got 5"),
        ({"penalty_factor": [1, 1]}, r"penalty_factor must have shape \(8,\).* got \(2,\)"),
        ({"lower_bounds": 1, "upper_bounds": 0}, "lower_bounds = 1.0 and upper_bounds = 0.0"),
        ({"class_weight": {0: 0, 1: 1}}, r"two classes with weight, got \[1\]"),
        ({"tol": -1}, "tol .* got -1"),
    ],
)
def test_invalid_parameter_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        fl.compute_regularization_path(*make_data("tall"), **options)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e200, 1e20])
@pytest.mark.parametrize("l1_ratio", [1.0, 0.0])
@pytest.mark.parametrize("shape", SHAPES)
def test_invalid_value_is_located(shape, l1_ratio, value):
    X, y = make_data(shape)
    X = X.tolil() if shape == "sparse" else X
    X[2, 5] = value
    with pytest.raises(ValueError, match=r"X\[2, 5\]"):
        fl.compute_regularization_path(X, y, [1.0], l1_ratio)


@pytest.mark.parametrize(("n_classes", "density"), [(3, None), (2, 0.03)])
def test_single_wide_l1_fit_is_optimal(n_classes, density):
    X, y = make_classification(
        *((400, 2000) if density else (70, 300)), n_classes=n_classes, density=density
    )
    options = {"penalty_factor": np.linspace(0.5, 2, X.shape[1]), "upper_bounds": 0.3}
    problem = ReferenceProblem(X, y, 0.9, **options)
    model = fl.LogisticRegression(l1_ratio=0.9, warm_start=True, **options)
    for C in (1.0, 0.5):
        model.set_params(C=C).fit(X, y)
        problem.assert_optimal([C], [model.coef_], [model.intercept_])
    with pytest.warns(ConvergenceWarning, match="max_iter=1 "):
        model.set_params(C=100, max_iter=1).fit(X, y)


def test_progress_bar_counts_fits(capsys):
    fl.compute_regularization_path(*make_data("wide"), 7, verbose=1)
    assert "7/7" in capsys.readouterr().err


def test_pickled_path_plots_named_coefficients():
    X, y = make_data("tall")
    path = fl.compute_regularization_path(pd.DataFrame(X, columns=list("abcdefgh")), y, 6)
    lines = pickle.loads(pickle.dumps(path)).plot(Figure().subplots()).get_lines()
    plotted = {line.get_label(): line.get_ydata() for line in lines}
    np.testing.assert_array_equal([plotted[name] for name in "abcdefgh"], path.coefs.T)
