"""`TableEncoder`: the hash, the equivalence of input types, and errors."""

import datetime
import decimal
import math
import pickle
import struct
import zlib

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import fastlogit as fl

N_FEATURES = 2**22


def assert_same_matrix(actual, expected):
    assert actual.shape == expected.shape
    for name in "indptr", "indices", "data":
        assert_array_equal(getattr(actual, name), getattr(expected, name))


def compute_reference_feature(canonical):
    return zlib.crc32(b"site=" + canonical) % (N_FEATURES - 1)


@pytest.fixture(scope="module")
def site_encoder():
    return fl.TableEncoder(N_FEATURES, categorical=["site"]).fit({"site": ["a"]})


def encode_both_ways(encoder, name, values):
    """Through Arrow and through records, which have separate kernels."""
    X = encoder.transform({name: values})
    assert_same_matrix(encoder.transform([{name: value} for value in values]), X)
    return X


def test_hash_test_vectors():
    """Stored models depend on these features."""
    table = {"site": ["news.example", "7", None], "ad": ["ü", "00123", "0.5"], "age": [1, 5, None]}
    encoder = fl.TableEncoder(N_FEATURES, numeric={"age": [3]}, crosses=["site:ad", "age:site"])
    assert encoder.fit_transform(table).indices.reshape(3, 5).tolist() == [
        [1, 511622, 1568941, 2650101, 3551783],
        [2, 139783, 1562781, 2814980, 4063316],
        [0, 710561, 759159, 2410774, 3647055],
    ]


@pytest.mark.parametrize(
    "canonical, spellings",
    [
        (b"7", [7, 7.0, "7", "7.0", " 7\t", "7.", "0.7e1", np.int8(7), decimal.Decimal("7.00")]),
        (b"0", [0, -0.0, False, "false", "-0.0", np.False_]),
        (b"1", [1, True, "True", "TRUE"]),
        (b"", [None, math.nan, "", " ", "NA", "?", "null", "\\N", pd.NA, pd.NaT]),
        (b"-9223372036854775808", [-(2**63), "-9223372036854775808"]),
        (b"9007199254740993", [2**53 + 1, "9007199254740993"]),
        (b"18446744073709551615", [2**64 - 1, np.uint64(2**64 - 1)]),
        (struct.pack("<d", 0.1), [0.1, "0.10", "1e-01", ".1", np.float32(0.1)]),
        (struct.pack("<d", math.inf), [math.inf, "inf"]),
        (b"2024-02-29", [datetime.date(2024, 2, 29), "2024-02-29", b"2024-02-29"]),
        *(
            (text.encode(), [text])
            for text in ["00123", "1e345678", "12e3", "+49", "1.2.3", "01.5"]
        ),
    ],
)
def test_spellings_of_one_category(site_encoder, canonical, spellings):
    expected = compute_reference_feature(canonical)
    for values in spellings, *([value] for value in spellings):
        X = encode_both_ways(site_encoder, "site", values)
        assert X.indices.tolist() == [expected] * len(values)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.text(st.characters(codec="utf-8"), max_size=30), min_size=1, max_size=5))
def test_text_hash_is_crc32(site_encoder, texts):
    texts = [f"x{text}x" for text in texts]
    expected = [compute_reference_feature(text.encode()) for text in texts]
    assert encode_both_ways(site_encoder, "site", texts).indices.tolist() == expected


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.floats() | st.integers(-(10**9), 10**9), min_size=1, max_size=9))
def test_numbers_equal_their_text(site_encoder, numbers):
    edges = np.append(-(4.0 ** np.arange(20, -20, -1)), 3.0 ** np.arange(-5, 30))
    binning_encoder = fl.TableEncoder(numeric={"site": edges}).fit({"site": [0]})
    for encoder in site_encoder, binning_encoder:
        X = encode_both_ways(encoder, "site", numbers)
        assert_same_matrix(encode_both_ways(encoder, "site", list(map(repr, numbers))), X)
    expected = np.where(np.isnan(numbers), 0, 1 + edges.searchsorted(numbers, "right"))
    assert_array_equal(X.indices, expected)


def test_sequential_ids_collide_no_more_than_random_ones():
    encoder = fl.TableEncoder(2**16, categorical=["id"])
    used_count = np.unique(encoder.fit_transform({"id": np.arange(2**15)}).indices).size
    assert used_count > 0.97 * 2**16 * (1 - math.exp(-0.5))


def make_columns(row_count):
    rng = np.random.default_rng(0)

    def add_missing(values):
        return [None if rng.random() < 0.2 else value for value in values.tolist()]

    return {
        "site": add_missing(rng.choice(["a", "news.example", "00123", "é" * 20], row_count)),
        "ad": add_missing(rng.integers(0, 9, row_count) * 100_003),
        "count": add_missing(rng.poisson(5, row_count)),
        "price": add_missing(rng.lognormal(size=row_count).round(3)),
        "flag": add_missing(rng.random(row_count) < 0.5),
    }


def cast_columns(columns, **types):
    return pa.table({name: pa.array(values).cast(types[name]) for name, values in columns.items()})


def split_into_chunks(columns):
    table = pa.table(columns)
    table = table.set_column(0, "site", table["site"].dictionary_encode())
    return pa.concat_tables([table[:3], table[3:3], table[3:]])


CONVERSIONS = {
    "records": lambda columns: pa.table(columns).to_pylist(),
    "pandas": pd.DataFrame,
    "pandas_object": lambda columns: pd.DataFrame(columns, dtype=object),
    "pandas_nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "pandas_category": lambda columns: pd.DataFrame(columns, dtype="category"),
    "pandas_rows": lambda columns: pd.DataFrame(columns).to_dict("records"),
    "polars": pl.DataFrame,
    "polars_categorical": lambda columns: pl.DataFrame(columns).cast({"site": pl.Categorical}),
    "reversed": lambda columns: dict(reversed(columns.items())),
    "chunked": split_into_chunks,
    "sliced": lambda columns: pa.table({k: [None] * 11 + v for k, v in columns.items()})[11:],
    "record_batch": pa.record_batch,
    "text": lambda columns: cast_columns(columns, **dict.fromkeys(columns, pa.large_string())),
    "narrow": lambda columns: cast_columns(
        columns, site=pa.string_view(), ad="uint64", count="int8", price="float32", flag="uint8"
    ),
}


@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_input_type_changes_neither_schema_nor_features(conversion):
    columns = make_columns(300)
    expected = fl.TableEncoder(crosses=["site:ad", ("count", "flag", "site")]).fit(columns)
    table = CONVERSIONS[conversion](columns)
    assert clone(expected).fit(table).schema_ == expected.schema_
    assert_same_matrix(expected.transform(table), expected.transform(columns))


def test_threads_and_batches_do_not_change_features():
    table = pa.table(make_columns(1000))
    encoder = fl.TableEncoder(numeric={"price": "bins", "count": "bins"}).fit(table)
    with fl.config_context(threads=2):
        X = encoder.transform(pa.concat_tables([table] * 140))
    assert_same_matrix(X[-1000:], encoder.transform(table))


def test_colliding_entries_are_added():
    columns = {name: list("abcdefgh") for name in "xyz"}
    X = fl.TableEncoder(3).fit_transform(columns)
    assert X.has_canonical_format and X.data.max() > 1
    assert_array_equal(X.sum(axis=1), 3)


@pytest.mark.parametrize("encoding, transform", [("linear", np.positive), ("log", np.log1p)])
def test_scaled_column_is_standardized(encoding, transform):
    values = np.array([0.0, 1.0, 5.0, 30.0])
    encoder = fl.TableEncoder(numeric={"x": encoding}).fit({"x": values})
    X = encode_both_ways(encoder, "x", [*values.tolist(), 100.0, None, math.inf])[:, :3].toarray()
    transformed = transform(np.append(values, 100))
    assert_allclose(X[:5, 2], (transformed - transformed[:4].mean()) / transformed[:4].std())
    assert X[5].tolist() == [1, 0, 0]
    assert X[4, 2] < X[6, 2] < math.inf


def test_pickle_and_empty_table():
    columns = make_columns(50)
    encoder = fl.TableEncoder().fit(columns)
    content = pickle.dumps(encoder)
    assert b"fastlogit._" not in content
    assert_same_matrix(pickle.loads(content).transform(columns), encoder.transform(columns))
    for empty in [], pa.table(columns)[:0]:
        assert encoder.transform(empty).shape == (0, encoder.schema_.n_features)


@pytest.mark.parametrize(
    "table, error, message",
    [
        ({"site": ["a"]}, ValueError, "X has no column 'count'; its columns are 'site'"),
        ([{"site": "a", "count": 1}, {"site": "a"}], ValueError, "record 1 has no column 'count'"),
        ({"site": ["a", "b"], "count": ["1", "1x"]}, ValueError, "row 1: column 'count' .* '1x'"),
        ([{"site": "a", "count": "1e999"}], ValueError, "record 0: column 'count' .* '1e999'"),
        ({"site": ["a"], "count": ["1,5"]}, ValueError, "decimal commas with decimal=','"),
        ({"site": [[1]], "count": [1]}, TypeError, "column 'site' has type list"),
        ([{"site": [1], "count": 1}], TypeError, "column 'site' has .* of type list"),
        ([{"site": "\udc80", "count": 1}], ValueError, "column 'site' .* not UTF-8"),
        ({"site": "a", "count": 1}, TypeError, r"pass one record as \[record\]"),
        ([["a", 1]], TypeError, "record 0 must be a dict"),
        (np.zeros((1, 2)), TypeError, "X must be a pandas"),
        (pd.DataFrame([[1] * 3], columns=["site", "count", "site"]), ValueError, "2 columns named"),
    ],
)
def test_invalid_table_is_rejected(table, error, message):
    encoder = fl.TableEncoder().fit({"site": ["a", "b"], "count": [1, 2]})
    with pytest.raises(error, match=message):
        encoder.transform(table)


@pytest.mark.parametrize(
    "parameters, message",
    [
        ({"categorical": "a"}, "categorical must be a list"),
        ({"drop": ["c"]}, "no column 'c'"),
        ({"drop": ["a", "b"]}, "no column to encode"),
        ({"drop": ["a"], "crosses": ["a:b"]}, "'a' is both dropped and given an encoding"),
        ({"crosses": ["a:a"]}, "2 to 8 distinct columns"),
        ({"crosses": "a:b"}, "crosses must be a list"),
        ({"numeric": {"a": "sqrt"}}, "column 'a' must be one of"),
        ({"numeric": {"a": [2, 1]}}, "increasing bin edges"),
        ({"n_features": 2}, "n_features must be an integer from 5"),
        ({"n_features": 0.5}, "n_features must be an integer"),
    ],
)
def test_invalid_parameter_is_rejected(parameters, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fl.TableEncoder(**parameters).fit({"a": [1, 2], "b": ["x", "y"]})


def test_limits_and_unfitted_encoder():
    with pytest.raises(ValueError, match="at most 2048 columns"):
        fl.TableEncoder().fit({str(index): [1] for index in range(2049)})
    crosses = [(str(first), str(second)) for first in range(50) for second in range(first)]
    with pytest.raises(ValueError, match="at most 1024 crosses"):
        fl.TableEncoder(crosses=crosses).fit({str(index): [1] for index in range(50)})
    with pytest.raises(NotFittedError):
        fl.TableEncoder().transform({"a": [1]})
