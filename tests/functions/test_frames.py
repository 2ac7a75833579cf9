"""Column types and column names of pandas, Polars and Arrow input, in every entry point."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastlogit as fl

ROW_COUNT = 12
AGE = np.linspace(0.1, 0.9, ROW_COUNT)
COUNTS = np.arange(ROW_COUNT) % 5 + 1
LABELS = np.arange(ROW_COUNT) % 2
NUMERIC_FRAME = pd.DataFrame({"age": AGE, "visit": COUNTS * 1.0})
ESTIMATORS = [fl.LogisticRegression, fl.LogisticSGD, fl.FMClassifier]
NON_NUMERIC_COLUMNS = {
    "datetime": pd.Series(COUNTS).astype("datetime64[ns]"),
    "datetime_utc": pd.Series(COUNTS).astype("datetime64[ns]").dt.tz_localize("UTC"),
    "date": pd.Series([datetime.date(2020, 1, day) for day in COUNTS]),
    "time": pd.Series([datetime.time(hour) for hour in COUNTS]),
    "timedelta": pd.Series(COUNTS).astype("timedelta64[ns]"),
    "category": pd.Series(COUNTS).astype("category"),
    "text": pd.Series(["a", "b"] * (ROW_COUNT // 2)),
    "digits": pd.Series(COUNTS).astype(str),
}

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture(params=["pandas", "pandas_arrow", "polars", "arrow_table", "arrow_batch"])
def convert_frame(request):
    """Convert a pandas frame to each library's type."""
    if request.param == "pandas":
        return lambda frame: frame
    pyarrow = pytest.importorskip("pyarrow")
    if request.param == "pandas_arrow":
        return lambda frame: pyarrow.table(frame).to_pandas(types_mapper=pd.ArrowDtype)
    if request.param == "polars":
        polars = pytest.importorskip("polars")
        # Polars has categories of text only.
        return lambda frame: polars.from_pandas(
            frame.apply(lambda c: c.cat.rename_categories(str) if c.dtype == "category" else c)
        )
    return pyarrow.table if request.param == "arrow_table" else pyarrow.record_batch


def list_estimator_calls(estimator_class, make_valid_frame):
    """Every method of the estimator that takes a feature matrix, as a function of that matrix."""
    valid = make_valid_frame(NUMERIC_FRAME)
    fitted = estimator_class().fit(valid, LABELS)
    calls = [
        lambda X: estimator_class().fit(X, LABELS),
        lambda X: fitted.score(X, LABELS),
        fitted.predict,
        fitted.predict_proba,
        fitted.predict_log_proba,
        fitted.decision_function,
    ]
    if hasattr(fitted, "partial_fit"):
        calls += [
            lambda X: estimator_class().partial_fit(X, LABELS),
            lambda X: fitted.partial_fit(X, LABELS),
            lambda X: estimator_class().fit(valid, LABELS, validation_data=(X, LABELS)),
        ]
    return calls


HALVES = np.full((ROW_COUNT, 2), 0.5)
MATRIX_FUNCTIONS = [
    lambda X: fl.Objective(X, LABELS)(np.ones(2))[1],
    lambda X: fl.Objective(X, LABELS, n_classes=2)(np.eye(2))[1],
    lambda X: fl.loss_and_grad(np.ones(2), X, LABELS)[1],
    lambda X: fl.logistic_loss(HALVES, X),
    lambda X: fl.logistic_loss_and_grad(HALVES, HALVES - 1, sample_weight=X)[1],
    lambda X: fl.softmax_loss_and_grad(LABELS, X)[1],
    lambda X: fl.kl_divergence(HALVES, X),
    fl.entropy,
    fl.sigmoid,
]
VECTOR_FUNCTIONS = [
    fl.softplus,
    lambda vector: fl.logistic_loss(LABELS, vector),
    lambda vector: fl.binary_cross_entropy(LABELS, AGE, sample_weight=vector),
    lambda vector: fl.Objective(HALVES, LABELS, offset=vector).loss(np.ones(2)),
    lambda vector: fl.LogisticRegression().fit(NUMERIC_FRAME, LABELS, vector).coef_,
]


@pytest.mark.parametrize("estimator_class", ESTIMATORS)
def test_estimators_reject_non_numeric_column(convert_frame, estimator_class):
    calls = list_estimator_calls(estimator_class, convert_frame)
    for column in NON_NUMERIC_COLUMNS.values():
        frame = convert_frame(NUMERIC_FRAME.assign(visit=column))
        for call in calls:
            with pytest.raises(TypeError, match="X must hold real numbers, but column 'visit' has"):
                call(frame)


@pytest.mark.parametrize("kind", NON_NUMERIC_COLUMNS)
def test_functions_reject_non_numeric_column(convert_frame, kind):
    frame = convert_frame(NUMERIC_FRAME.assign(visit=NON_NUMERIC_COLUMNS[kind]))
    for function in MATRIX_FUNCTIONS:
        with pytest.raises(TypeError, match="must hold real numbers, but column 'visit' has"):
            function(frame)
    for function in VECTOR_FUNCTIONS:
        with pytest.raises(TypeError, match="must hold real numbers, but (it|column 'visit') has"):
            function(frame["visit"])


@pytest.mark.parametrize("dtype", ["datetime64[ns]", "timedelta64[ns]", "timedelta64[D]"])
def test_numpy_time_values_are_rejected(dtype):
    times = np.c_[COUNTS, COUNTS].astype(dtype)
    scalars = [[0.5, value] for value in times[:, 0]]
    for X in (times, list(times), np.array(scalars, object)):
        for function in (*MATRIX_FUNCTIONS, lambda X: fl.LogisticRegression().fit(X, LABELS)):
            with pytest.raises(TypeError, match=f"must hold real numbers.*{dtype[:8]}"):
                function(X)


@pytest.mark.parametrize(
    "column",
    [COUNTS, COUNTS > 2, COUNTS.astype(np.float32), [Decimal(int(count)) for count in COUNTS]],
    ids=["integer", "bool", "float32", "decimal"],
)
def test_numeric_columns_give_the_result_of_an_array(convert_frame, column):
    frame = convert_frame(NUMERIC_FRAME.assign(visit=column))
    array = np.c_[AGE, np.array(column, float)]
    for function in (*MATRIX_FUNCTIONS, lambda X: fl.LogisticRegression().fit(X, LABELS).coef_):
        assert_allclose(function(frame), function(array), rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("estimator_class", ESTIMATORS)
def test_non_finite_value_error_names_the_column(convert_frame, estimator_class):
    model = fl.LogisticRegression().fit(convert_frame(NUMERIC_FRAME), LABELS)
    if not hasattr(model, "feature_names_in_"):
        pytest.skip("scikit-learn records no feature names for this type")
    calls = list_estimator_calls(estimator_class, convert_frame)
    for value in (np.nan, -np.inf):  # Arrow and Polars turn the NaN into a null
        frame = NUMERIC_FRAME.copy()
        frame.loc[3, "visit"] = value
        for call in calls:
            with pytest.raises(ValueError, match=rf"X\[3, 1\] = {value} \(column 'visit'\)$"):
                call(convert_frame(frame))


@pytest.mark.parametrize("value", ["n/a", None, pd.NA, np.timedelta64(1, "ns")], ids=repr)
def test_object_column_error_names_the_column_and_row(value):
    frame = NUMERIC_FRAME.astype(object)
    frame["visit"] = pd.Series([*COUNTS[:3], value, *COUNTS[4:]], dtype=object)
    for function in (*MATRIX_FUNCTIONS, lambda X: fl.LogisticRegression().fit(X, LABELS)):
        with pytest.raises(TypeError, match="column 'visit' has .* in row 3"):
            function(frame)


def test_null_in_arrow_bool_column_error_names_the_column():
    table = pytest.importorskip("pyarrow").table({"age": [1.0, 2.0], "visit": [True, None]})
    with pytest.raises(TypeError, match=r"X\[1, 1\] = None \(column 'visit'\)"):
        fl.Objective(table, [0, 1])


def test_invalid_value_error_names_the_column(convert_frame):
    frame = pd.DataFrame(HALVES, columns=["age", "visit"])
    frame.loc[3, "visit"] = np.inf
    functions = [
        lambda value: fl.logistic_loss(value, HALVES),
        lambda value: fl.logistic_grad_and_hess(HALVES, HALVES, sample_weight=value),
        lambda value: fl.binary_cross_entropy(HALVES, value),
        lambda value: fl.softmax_loss_and_grad(value, HALVES),
        lambda value: fl.Objective(HALVES, value, n_classes=2),
        lambda value: fl.cross_entropy(HALVES, value),
    ]
    for function in functions:
        with pytest.raises(ValueError, match=r"\[3, 1\] = inf \(column 'visit'\)") as raised:
            function(convert_frame(frame))
        assert str(raised.value).count("visit") == 1


@pytest.mark.parametrize(
    "y",
    [
        LABELS.astype(object),
        (LABELS == 1).astype(object),
        np.array(list(LABELS == 1), object),
        pd.Series(LABELS, dtype=object),
        pd.Series(LABELS, dtype="boolean"),
        pd.Series(LABELS, dtype=pd.CategoricalDtype([1, 0])),
    ],
    ids=["int", "bool", "numpy_bool", "series", "nullable", "category"],
)
def test_object_and_categorical_labels_are_accepted(y):
    Z = NUMERIC_FRAME.to_numpy()
    functions = [
        lambda y: fl.logistic_loss(y, AGE),
        lambda y: fl.logistic_grad_and_hess(y, AGE),
        lambda y: fl.binary_cross_entropy(y, AGE),
        lambda y: fl.softmax_loss_and_grad(y, Z)[1],
        lambda y: fl.loss_and_grad(np.ones(2), Z, y)[1],
        lambda y: fl.Objective(Z, y)(np.ones(2))[1],
        lambda y: fl.Objective(Z, y, n_classes=3)(np.eye(2, 3))[1],
    ]
    for function in functions:
        assert_allclose(function(y), function(LABELS), rtol=1e-14)


def test_missing_object_label_error_names_the_index():
    with pytest.raises(TypeError, match=r"y must hold real numbers, got y\[1\] = None"):
        fl.logistic_loss(np.array([True, None]), [0.0, 0.0])


@pytest.fixture(params=["numpy", "torch"])
def to_bfloat16(request):
    if request.param == "numpy":
        bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
        return lambda array: array.astype(bfloat16)
    torch = pytest.importorskip("torch")
    return lambda array: torch.tensor(array, dtype=torch.bfloat16)


def test_bfloat16_gives_the_result_of_float32(backend, to_bfloat16):
    X = np.c_[COUNTS / 8, COUNTS[::-1]].astype(np.float32)  # exact in bfloat16
    cases = [
        *((function, X) for function in MATRIX_FUNCTIONS),
        *((function, X[:, 0]) for function in VECTOR_FUNCTIONS),
        (lambda y: fl.logistic_loss(y, AGE), X[:, 0]),
        (lambda y: fl.softmax_loss_and_grad(y, HALVES)[1], LABELS.astype(np.float32)),
        (lambda w: fl.loss_and_grad(w, X, LABELS)[1], X[0]),
        (lambda w: fl.Objective(X, LABELS).hessp(w, w), X[0]),
    ]
    for function, array in cases:
        assert_allclose(function(to_bfloat16(array)), function(array), rtol=1e-6, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("estimator_class", ESTIMATORS)
def test_estimators_accept_bfloat16(to_bfloat16, estimator_class):
    X = np.c_[COUNTS / 8, COUNTS[::-1]].astype(np.float32)
    model = estimator_class(random_state=0).fit(to_bfloat16(X), LABELS)
    expected = estimator_class(random_state=0).fit(X, LABELS).predict_proba(X)
    assert_allclose(model.predict_proba(to_bfloat16(X)), expected, rtol=1e-4)
    X[3, 1] = np.nan
    for call in (model.predict, lambda X: model.fit(X, LABELS)):
        with pytest.raises(ValueError, match=r"X contains NaN: X\[3, 1\]"):
            call(to_bfloat16(X))


def test_frame_with_bfloat16_column():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    frame = pd.DataFrame({"age": (COUNTS / 8).astype(bfloat16), "visit": COUNTS[::-1]})
    array = np.c_[COUNTS / 8, COUNTS[::-1]]
    assert_array_equal(fl.sigmoid(frame), fl.sigmoid(array))
    expected = fl.LogisticRegression().fit(array, LABELS).coef_
    assert_allclose(fl.LogisticRegression().fit(frame, LABELS).coef_, expected, rtol=1e-4)
