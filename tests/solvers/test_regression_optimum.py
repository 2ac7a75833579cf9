"""With its defaults, `LogisticRegression` ends within 1e-6 of an independently found optimum."""

import numpy as np
import pytest
from scipy import sparse
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from support.datasets import make_labels, make_sparse_matrix, sample_labels
from support.optimum import NO_NEWTON, ReferenceProblem, make_one_hot, make_problem, solve_problem

import fastlogit as fl

pytestmark = pytest.mark.filterwarnings("error")
PENALTIES = [(1.0, 0.0), (1e4, 0.0), (np.inf, 0.0), (1.0, 1.0), (1e4, 0.5)]


def make_correlated_table(rng, n_rows, n_columns):
    low_rank = rng.normal(size=(n_rows, 2)) @ rng.normal(size=(2, n_columns))
    return rng.normal(size=(n_rows, n_columns)) + low_rank


# Large enough for different solvers: Newton's method alone, or L-BFGS first.
MATRICES = {
    "small table": lambda rng: make_correlated_table(rng, 300, 8),
    "tall table": lambda rng: make_correlated_table(rng, 2100, 9),
    "sparse": lambda rng: abs(make_sparse_matrix(2000, 40, 0.25)),
}


def append_columns(X, *columns):
    return sparse.hstack([X, np.c_[*columns]], "csr") if sparse.issparse(X) else np.c_[X, *columns]


def make_informative_column(rng, y):
    return rng.normal(size=y.size) + np.where(y == 1, 0.5, 0)


def append_large_means(rng, X, y):
    first, second = (make_informative_column(rng, y) for _ in range(2))
    return append_columns(X, first + 1e6, second - 1e6)


def append_constant(rng, X, y):
    return append_columns(X, 1e6 + make_informative_column(rng, y), np.ones(y.size))


def append_redundant(rng, X, y):
    return append_columns(X, X.sum(axis=1), *(np.full(y.size, value) for value in (0.1, 0.3, 0)))


def append_near_duplicates(rng, X, y):
    common = 1e4 * rng.normal(size=y.size)
    return append_columns(X, common, common + make_informative_column(rng, y))


def append_outlier(rng, X, y):
    column = make_informative_column(rng, y)
    column[(y == 1).argmax()] = 1e9
    return append_columns(X, column)


COLUMN_TRANSFORMS = {
    "none": lambda rng, X, y: X,
    "scaled": lambda rng, X, y: X * np.geomspace(1e-6, 1e6, X.shape[1]),
    "large means": append_large_means,
    "constant": append_constant,
    "redundant": append_redundant,
    "heavy tails": lambda rng, X, y: X * np.exp(3 * rng.normal(size=X.shape)),
    "near duplicates": append_near_duplicates,
    "outlier": append_outlier,
}
ROW_ARGUMENTS = {
    "rare positives": lambda rng, X, y: {"y": sample_labels(X[:, 0] - 6, rng)},
    "soft labels": lambda rng, X, y: {"y": 0.6 * y + 0.4 * rng.random(y.size)},
    "large offsets": lambda rng, X, y: {"offset": 30 * rng.normal(size=y.size)},
    "shifted offsets": lambda rng, X, y: {"offset": 1000 + rng.normal(size=y.size)},
    "log-uniform weights": lambda rng, X, y: {"weight": 10 ** rng.uniform(-8, 8, y.size)},
    "tiny weights": lambda rng, X, y: {"weight": 1e-30 * rng.integers(0, 3, y.size)},
    "huge weights": lambda rng, X, y: {"weight": 1e30 * rng.integers(0, 3, y.size)},
}


def assert_reaches_minimum(
    X, y, C=1.0, l1_ratio=0.0, fit_intercept=True, weight=None, offset=None, max_iter=100
):
    model = fl.LogisticRegression(C, l1_ratio, fit_intercept, max_iter=max_iter)
    model.fit(X, y, weight, offset=offset)
    reference = ReferenceProblem(X, y, C, l1_ratio, fit_intercept, weight, offset)
    results = [model]
    if not l1_ratio:  # the estimator may not have needed the general solver
        problem = make_problem(X, y, 0.0, 1 / C, weight, offset)
        results.append(solve_problem(problem._replace(fit_intercept=fit_intercept), 1e-6, max_iter))
    minimum = reference.compute_minimum()
    for result in results:
        assert -1e-7 < reference.compute_objective(result) / minimum - 1 < 1e-6


def fit_with_and_without_newton(X, y, C, l1_ratio, **options):
    problem = make_problem(X, y, l1_ratio / C, (1 - l1_ratio) / C)
    solution = solve_problem(problem, limits=NO_NEWTON, **options)
    assert solution.stopping_rule.is_converged
    return solution, fl.LogisticRegression(C, l1_ratio, **options).fit(X, y)


def assert_gaps_within(tolerance, reference, models):
    """The first model gives a lower bound on the minimum, which is slow to find."""
    objectives = np.array([reference.compute_objective(model) for model in models])
    lower_bound = objectives[0] / (1 + reference.compute_gap(models[0]))
    assert objectives.max() / lower_bound - 1 <= tolerance


@pytest.mark.parametrize("transform", COLUMN_TRANSFORMS)
@pytest.mark.parametrize("matrix", MATRICES)
def test_ill_conditioned_columns(matrix, transform):
    rng = np.random.default_rng(0)
    X = MATRICES[matrix](rng)
    y = make_labels(X)
    X = COLUMN_TRANSFORMS[transform](rng, X, y)
    X = X.tocsr() if sparse.issparse(X) else X
    # Each transform meets each penalty with and without an intercept, on some matrix.
    for index, (C, l1_ratio) in enumerate(PENALTIES, list(MATRICES).index(matrix)):
        assert_reaches_minimum(X, y, C, l1_ratio, fit_intercept=index % 2 == 0)


@pytest.mark.slow
@pytest.mark.parametrize("transform", COLUMN_TRANSFORMS)
@pytest.mark.parametrize("n_rows, container", [(300, sparse.csr_array), (2501, np.asarray)])
def test_ill_conditioned_columns_multiclass(n_rows, container, transform):
    rng = np.random.default_rng(1)
    X = make_correlated_table(rng, n_rows, 7)
    y = make_labels(X, 3)
    X = container(COLUMN_TRANSFORMS[transform](rng, X, y))
    for index, (C, l1_ratio) in enumerate(PENALTIES, n_rows):
        assert_reaches_minimum(X, y, C, l1_ratio, fit_intercept=index % 2 == 0)


@pytest.mark.parametrize("n_rows, n_classes, C", [(8000, 2, 1), (4000, 3, 100)])
def test_nearly_identical_timestamps(n_rows, n_classes, C):
    rng = np.random.default_rng(0)
    start = 1.7e9 + 3e7 * rng.random(n_rows)
    latent = rng.normal(size=(n_rows, 4))
    y = make_labels(latent * [0.5, 1, 1, 1], n_classes)
    X = np.c_[start, start + 0.03 * (5 + latent[:, 0]), latent[:, 1:]]
    assert_reaches_minimum(X, y, C, max_iter=150)


def test_l1_finds_a_weak_signal_in_the_difference_of_near_duplicates():
    rng = np.random.default_rng(0)
    start = 3e7 * rng.random(4000)
    latent = rng.normal(size=(4000, 4))
    y = sample_labels(latent @ [0.1, 1, -1, 1], rng)
    X = np.c_[start, start + 0.003 * latent[:, 0], latent[:, 1:]]
    model = fl.LogisticRegression(1e9, 1.0).fit(X, y)
    differences = np.c_[X[:, 1] - start, start, latent[:, 1:]]
    expected = ReferenceProblem(differences, y, np.inf).compute_minimum()
    objective = ReferenceProblem(X, y, 1e9, 1.0).compute_objective(model)
    assert objective == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("name", ROW_ARGUMENTS)
def test_extreme_labels_weights_and_offsets(name):
    rng = np.random.default_rng(2)
    X = MATRICES["tall table"](rng)
    y = make_labels(X)
    arguments = {"y": y} | ROW_ARGUMENTS[name](rng, X, y)
    for fit_intercept in True, False:
        for C, l1_ratio in [(1e-4, 0.0), (1.0, 0.0), (np.inf, 0.0), (1e-2, 1.0)]:
            assert_reaches_minimum(
                X, C=C, l1_ratio=l1_ratio, fit_intercept=fit_intercept, **arguments
            )


@pytest.mark.parametrize("C, l1_ratio", [(1.0, 0.0), (1e3, 0.0), (100.0, 1.0), (1.0, 0.5)])
@pytest.mark.parametrize("transform", ["none", "scaled", "large means"])
def test_more_columns_than_rows(transform, C, l1_ratio):
    rng = np.random.default_rng(3)
    X = make_correlated_table(rng, 40, 120 if l1_ratio else 1500)
    y = make_labels(X)
    X = X + 1e6 if transform == "large means" else COLUMN_TRANSFORMS[transform](rng, X, y)
    for fit_intercept in True, False:
        assert_reaches_minimum(X, y, C, l1_ratio, fit_intercept, max_iter=400)


def test_line_search_with_offsets_and_huge_columns():
    rng = np.random.default_rng(4)
    X = make_correlated_table(rng, 60, 200)
    assert_reaches_minimum(1e6 * X, make_labels(X), offset=30 * rng.normal(size=60), max_iter=400)


def make_wide_sparse_data(transform):
    rng = np.random.default_rng(5)
    if transform == "one-hot":
        X = make_one_hot(rng, 3000, [2, 3, 5, 10, 30, 100, 200, 400])
        return X, make_labels(X)
    X = abs(make_sparse_matrix(2000, 700, 0.015))
    y = make_labels(X)
    return sparse.csr_array(COLUMN_TRANSFORMS[transform](rng, X, y)), y


@pytest.mark.slow
@pytest.mark.parametrize("C, l1_ratio", [(1.0, 0.0), (1e3, 0.0), (0.5, 1.0)])
@pytest.mark.parametrize(
    "transform", ["one-hot", "scaled", "large means", "near duplicates", "outlier"]
)
def test_wide_sparse_data(transform, C, l1_ratio):
    X, y = make_wide_sparse_data(transform)
    models = fit_with_and_without_newton(X, y, C, l1_ratio, max_iter=400)
    assert_gaps_within(1e-6, ReferenceProblem(X, y, C, l1_ratio), models)


@pytest.mark.parametrize("C, l1_ratio", [(1.0, 0.0), (1e3, 0.0), (1.0, 1.0), (10.0, 0.5)])
def test_one_hot_fields_multiclass(C, l1_ratio):
    X = make_one_hot(np.random.default_rng(6), 1000, [2, 3, 10, 25])
    y = make_labels(X, 3)
    models = fit_with_and_without_newton(X, y, C, l1_ratio, max_iter=400)
    assert_gaps_within(1e-6, ReferenceProblem(X, y, C, l1_ratio), models)


@pytest.mark.parametrize("C, l1_ratio", [(1.0, 0.0), (1e4, 0.0), (1.0, 1.0), (1e4, 1.0)])
@pytest.mark.parametrize(
    "name", ["iris", "wine", "breast_cancer", pytest.param("digits", marks=pytest.mark.slow)]
)
def test_sklearn_datasets(name, C, l1_ratio):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    X = X[y < 6]
    y = y[y < 6]
    model = fl.LogisticRegression(C, l1_ratio, max_iter=150).fit(X, y)
    assert ReferenceProblem(X, y, C, l1_ratio).compute_gap(model) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, max_iter",
    [
        ("a9a.t", 15),
        ("agaricus.txt.test", 25),
        ("agaricus.txt.train", 25),
        ("criteo_tiny.svm", 70),
        ("heart_scale", 10),
        ("imdb_25k.svm.gz", 110),
        ("rcv1_1000.svm", 25),
        ("sms_spam.svm", 40),
    ],
)
def test_public_datasets(name, max_iter, data_dir):
    X, y = fl.load_libsvm(data_dir / "sets" / name)
    for l1_ratio in (0.0,) if "imdb" in name else (0.0, 1.0):
        model = fl.LogisticRegression(l1_ratio=l1_ratio, max_iter=max_iter).fit(X, y)
        assert ReferenceProblem(X, y > 0, l1_ratio=l1_ratio).compute_gap(model) < 1e-6


@pytest.mark.parametrize("l1_ratio", [0.5, 1.0])
def test_zeros_are_exact(l1_ratio):
    X, y = make_wide_sparse_data("scaled")
    reference = ReferenceProblem(X, y, 0.5, l1_ratio)
    for model in fit_with_and_without_newton(X, y, 0.5, l1_ratio):
        residuals = reference.evaluate_loss(X @ model.coef_.T + model.intercept_).residuals
        is_inactive = np.abs(X.T @ residuals[:, 0]) < 0.8 * reference.l1
        assert is_inactive.sum() > 250
        assert not model.coef_[0, is_inactive].any()


def test_every_backend_reaches_the_minimum(backend):
    X = make_one_hot(np.random.default_rng(7), 9000, [3, 5, 8, 9, 10, 11, 12, 13])
    assert_reaches_minimum(X, make_labels(X))
    assert_reaches_minimum(X[:500, :16].astype(np.float32), make_labels(X[:500], 3), l1_ratio=0.5)


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_warm_starts_reach_the_minimum(n_classes, l1_ratio):
    X = MATRICES["tall table"](np.random.default_rng(8))
    y = make_labels(X, n_classes)
    model = fl.LogisticRegression(l1_ratio=l1_ratio, warm_start=True)
    start = None
    # A path in small steps, then data for which the previous solution is worse than 0.
    for C, scale in [(0.01, 1), (0.0105, 1), (100, 1), (1, -1e6)]:
        reference = ReferenceProblem(scale * X, y, C, l1_ratio)
        problem = make_problem(scale * X, y, reference.l1, reference.l2)
        solution = solve_problem(problem, start=start, limits=NO_NEWTON)
        start = solution.parameters.copy()
        model.set_params(C=C).fit(scale * X, y)
        assert_gaps_within(1e-6, reference, [model, solution])


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
@pytest.mark.parametrize("tol", [0, 1e-10, 1e-2])
def test_tol_is_relative_to_the_objective(tol, l1_ratio):
    X, y = make_wide_sparse_data("one-hot")
    models = fit_with_and_without_newton(X, y, 0.3, l1_ratio, tol=tol)
    assert_gaps_within(max(tol, 1e-11), ReferenceProblem(X, y, 0.3, l1_ratio), models)


@pytest.mark.parametrize("C", [1e-300, 1e300])
@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
@pytest.mark.parametrize("matrix", MATRICES)
def test_extreme_penalties(matrix, l1_ratio, C):
    X = MATRICES[matrix](np.random.default_rng(9))
    y = make_labels(X)
    model = fl.LogisticRegression(C, l1_ratio).fit(X, y)
    limit = ReferenceProblem(X, y, np.inf) if C > 1 else ReferenceProblem(0 * X[:, :1], y)
    objective = ReferenceProblem(X, y, C, l1_ratio).compute_objective(model)
    assert objective == pytest.approx(limit.compute_minimum(), rel=1e-6)


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_reaching_max_iter_warns(l1_ratio):
    X, y = make_wide_sparse_data("one-hot")
    for max_iter in 0, 1, 3:
        with pytest.warns(ConvergenceWarning, match=f"max_iter={max_iter}"):
            model = fl.LogisticRegression(l1_ratio=l1_ratio, max_iter=max_iter).fit(X, y)
        assert model.n_iter_[0] == max_iter


@pytest.mark.parametrize("seed", range(24))
def test_random_combinations(seed):
    rng = np.random.default_rng(seed)
    X = make_correlated_table(rng, *[(200, 6), (2300, 8), (30, 60)][seed % 3])
    y = make_labels(X, seed=seed)
    X = COLUMN_TRANSFORMS[rng.choice(list(COLUMN_TRANSFORMS))](rng, X, y)
    arguments = {"y": y} | ROW_ARGUMENTS[rng.choice(list(ROW_ARGUMENTS)[1:5])](rng, X, y)
    C = 10 ** rng.uniform(-4, 4)
    assert_reaches_minimum(X, C=C, l1_ratio=seed % 4 / 3, max_iter=400, **arguments)
