"""The encodings that `TableEncoder` chooses without settings."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn.preprocessing import OneHotEncoder

import fastlogit as fl

TABLES = Path(__file__).parents[3] / "shared" / "data" / "tables"


def describe_column(values):
    """Return the encodings of `values`, as words."""
    lines = fl.TableEncoder().fit({"x": values, "other": ["a"] * len(values)}).schema_.describe()
    return [line.split(":")[0] for line in lines if line.endswith(("x", "x, other"))]


def draw_zipf(rng, levels, row_count):
    return rng.choice(levels, row_count, p=(p := 1 / np.arange(1, len(levels) + 1)) / p.sum())


COLUMNS = {
    "counts": (lambda rng: rng.lognormal(3, 1.5, 3000).astype(int), ["numeric (bins + log)"]),
    "many_counts": (lambda rng: rng.lognormal(3, 1, 20_000).astype(int), ["numeric (bins)"]),
    "normal": (lambda rng: rng.normal(size=3000) * 100 + 200, ["numeric (bins + linear)"]),
    "duplicate_rows": (
        lambda rng: rng.lognormal(12, 2, 1500).astype(int).repeat(2),
        ["numeric (bins + log)"],
    ),
    "flags": (lambda rng: rng.random(3000) < 0.5, ["numeric (bins)"]),
    "ids": (lambda rng: draw_zipf(rng, rng.integers(0, 10**6, 500), 3000), ["categorical"]),
    "64_bit_ids": (lambda rng: rng.integers(0, 2**63, 3000), ["categorical"]),
    "padded_ids": (lambda rng: [f"{i:05}" for i in rng.integers(0, 10**5, 300)], ["categorical"]),
    "hex_ids": (lambda rng: [f"{i:04x}" for i in rng.integers(0, 2**16, 3000)], ["categorical"]),
    "addresses": (lambda rng: ["192.168.100.200", "10.100.200.250"], ["categorical"]),
    "all_missing": (lambda rng: [None] * 10, ["categorical"]),
    "late_text": (lambda rng: ["1", "2"] * 15_000 + ["x"], ["categorical"]),
    "local_dates": (lambda rng: ["1/31/2024 9:05", "31.01.2024", "2024/01/31"], ["dropped"]),
    "row_numbers": (lambda rng: np.arange(3000) + 7, ["dropped"]),
    "timestamps": (lambda rng: pd.date_range("2024", periods=9, freq="h"), ["dropped"]),
    "timestamp_texts": (lambda rng: ["2024-01-01T10:00:00Z", "2024-01-02"], ["dropped"]),
}


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("name", COLUMNS)
def test_inferred_encoding(name, seed):
    create_column, expected = COLUMNS[name]
    assert describe_column(create_column(np.random.default_rng(seed))) == expected


@pytest.mark.parametrize("seed", [0, 1])
def test_ambiguous_integers_get_both_encodings(seed):
    rng = np.random.default_rng(seed)
    consecutive_ids = rng.integers(0, 300, 3000)
    round_prices = rng.lognormal(4, 1, 3000).astype(int) * 100
    for values in consecutive_ids, round_prices:
        numeric, categorical = describe_column(values)
        assert numeric.startswith("numeric") and categorical == "categorical"


def test_frequent_value_has_its_own_bin_and_leaves_bins_for_the_rest():
    values = np.append(np.zeros(9500), np.arange(1, 501))
    (column,) = fl.TableEncoder(numeric={"x": "bins"}).fit({"x": values}).schema_.numeric
    assert column.edges[0] == 1 and len(column.edges) > 16


@pytest.mark.parametrize(
    "values, message",
    [
        (["1,5", "2", "3,25"], "formatted numbers, such as '1,5'"),
        (["1,234,567", "2"], "remove thousands separators"),
        (
            ["$5.50", "(3)", "1\xa0200", "1\u202f049,43", "12%", "\N{MINUS SIGN}3", "1.234,5 €"],
            "formatted numbers",
        ),
        ([*map(str, np.arange(50) / 7), "unknown"], "real numbers, but also 'unknown'"),
    ],
)
def test_numbers_that_would_be_misread_as_categories_are_rejected(values, message):
    with pytest.raises(ValueError, match=f"column 'x' .*{message}"):
        describe_column(values)
    assert fl.TableEncoder(categorical=["x"]).fit_transform({"x": values}).nnz == len(values)


def test_extreme_numbers_give_finite_features():
    values = [1e300, -1e300, 0.5, np.inf, -np.inf, 5e-324]
    assert np.isfinite(fl.TableEncoder().fit_transform({"x": values}).data).all()


def encode_adult(table):
    scaled = table[[0, 2, 4, 12]]
    scaled = (scaled - scaled.mean()) / scaled.std()
    return sp.hstack([OneHotEncoder().fit_transform(table.drop(columns=2)), scaled.to_numpy()])


def encode_criteo(table):
    counts = table.filter(like="I").drop(columns="Id")
    logs = np.log1p(counts.clip(0))
    scaled = ((logs - logs.mean()) / logs.std()).fillna(0).to_numpy()
    return sp.hstack([OneHotEncoder().fit_transform(table.filter(like="C")), scaled])


@pytest.mark.slow
@pytest.mark.skipif(not TABLES.exists(), reason=f"needs the public tables in {TABLES}")
@pytest.mark.parametrize(
    "name, label, encode, C",
    [
        ("adult_test", 14, encode_adult, 3.0),
        ("amazon_access", "ACTION", OneHotEncoder().fit_transform, 1.0),
        ("criteo_tiny", "Label", encode_criteo, 0.03),
    ],
)
def test_default_encoding_is_within_2_percent_of_a_manual_one(name, label, encode, C):
    table = pd.read_csv(TABLES / f"{name}.csv", header=None if label == 14 else 0)
    y = pd.factorize(table.pop(label))[0]
    is_test = np.arange(y.size) % 4 == 0
    losses = []
    for X in fl.TableEncoder().fit(table[~is_test]).transform(table), sp.csr_array(encode(table)):
        model = fl.LogisticRegression(C=C).fit(X[~is_test], y[~is_test])
        losses.append(fl.logistic_loss(y[is_test], model.decision_function(X[is_test])))
    assert losses[0] < 1.02 * losses[1]
