"""The reader's grammar, options and errors, and files that other tools wrote."""

import dataclasses
import io
import json
import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from sklearn.datasets import load_svmlight_file

import fastlogit as fl
from fastlogit._io.libsvm.options import ReadOptions

CLEAN = "1 0:1 2:0.5\n-1\n1 1:-20 3:1\n"


def load_text(text, **options):
    return fl.load_libsvm(io.BytesIO(text.encode()), **options)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        "\ufeff# a comment\n" + CLEAN.replace("\n", "\n\ufeff"),
        CLEAN.replace(" ", "\t"),
        " " + CLEAN.replace(" ", " \t ").replace("\n", "  \n\t"),
        "\n" + CLEAN.replace("\n", "\n\n \n"),
        CLEAN.replace("\n", " # café 7:1\n#:::\n"),
        CLEAN.replace("\n", "\t#1:1\n"),
        CLEAN.replace("\n", " # N/A\n#N/A.\n#VALUE!!\n#\n"),
        CLEAN.rstrip(),
        "+1 0:+1 2:.5\n-1.0\n1. 01:-20.0 3:1.\n",
        "1e0 0:10E-1 2:5e-01\n-0.1e+1\n1 1:-2e1 3:1\n",
        "1 2:0.5 0:1\n-1\n1 3:1 1:-20\n",
        "1 qid:4 0:1 2:0.5\n-1 qid:4\n1 qid:5 1:-20 3:1\n",
    ],
)
def test_equivalent_formats_give_the_same_matrix(text):
    X, y = load_text(text)
    assert isinstance(X, sp.csr_array) and X.shape == (3, 4)
    assert (X.dtype, X.indices.dtype, X.indptr.dtype, y.dtype) == ("f8", "i4", "i4", "f8")
    assert X.indptr.tolist() == [0, 2, 2, 4] and X.indices.tolist() == [0, 2, 1, 3]
    assert X.data.tolist() == [1, 0.5, -20, 1] and y.tolist() == [1, -1, 1]


@pytest.mark.parametrize("text", ["", "\n", "\ufeff", "# nothing: at all"])
def test_text_without_rows(text):
    X, y = load_text(text, n_features=3)
    assert X.shape == (0, 3) and y.shape == (0,)
    assert load_text(text)[0].shape == (0, 0)


def test_index_base_is_never_inferred():
    assert load_text("1 1:5 2:6")[0].toarray().tolist() == [[0, 5, 6]]
    assert load_text("1 1:5 2:6", one_based=True)[0].toarray().tolist() == [[5, 6]]


def test_column_count():
    assert load_text("1 1:5 4:0")[0].shape == (1, 5)
    assert load_text("1 1:5", n_features=9)[0].shape == (1, 9)
    assert load_text("1 268435455:1")[0].shape == (1, 2**28)
    X, _ = load_text("1 2147483646:1 5:2", n_features=2**31 - 1)
    assert X.indices.tolist() == [5, 2**31 - 2]
    X, _ = load_text(
        "1 2:5 99999999999:1 1:4 3:6", n_features=2, one_based=True, drop_extra_columns=True
    )
    assert X.toarray().tolist() == [[4, 5]]


def test_weights_qids_and_absent_labels():
    text = "1:0.5 qid:9223372036854775807 1:1\n0 qid:-9223372036854775808\n"
    X, y, weight, qid = load_text(text, has_weights=True, return_qid=True)
    assert X.toarray().tolist() == [[0, 1], [0, 0]] and y.tolist() == [1, 0]
    assert weight.tolist() == [0.5, 1] and qid.tolist() == [2**63 - 1, -(2**63)]
    X, y, qid = load_text("qid:3 1:1 2:4\n\nqid:4 0:2\n", has_labels=False, return_qid=True)
    assert X.toarray().tolist() == [[0, 1, 4], [2, 0, 0]] and y is None and qid.tolist() == [3, 4]


def test_duplicates_are_summed_in_text_order():
    X, _ = load_text("1 3:1e16 1:2 3:-1e16 3:1 1:3\n", sum_duplicates=True)
    assert X.indices.tolist() == [1, 3] and X.data.tolist() == [5, 1]


@pytest.mark.parametrize("length", [2, 63, 64, 65, 128, 129, 257, 5000])
def test_long_rows_are_sorted(length):
    columns = np.random.default_rng(length).integers(0, 2 * length, length)
    text = "1 " + " ".join(f"{column}:{k + 1}" for k, column in enumerate(columns))
    X, _ = load_text(text, sum_duplicates=True)
    assert_array_equal(X.indices, np.unique(columns))
    assert_array_equal(X.toarray()[0], np.bincount(columns, np.arange(length) + 1))


def test_float32():
    X, y = load_text("0.1 2:0.1 1:3", dtype=np.float32)
    assert X.dtype == np.float32 and X.data.tolist() == [3, np.float32(0.1)] and y.tolist() == [0.1]
    with pytest.raises(ValueError, match="line 1: '1:1e39' .* finite in float32"):
        load_text("1 1:1e39", dtype="float32")


# SplitMix64's first outputs for these seeds.
@pytest.mark.parametrize(
    "identifier, hash64",
    [
        (0, 0xE220A8397B1DCDAF),
        (1, 0x910A2DEC89025CC1),
        (1234567, 0x599ED017FB08FC85),
        (2**64 - 1, 0xE4D971771B652C20),
        (-1, 0xE4D971771B652C20),
    ],
)
@pytest.mark.parametrize("width", [1, 1000, 2**20, 2**31 - 1])
def test_hash_vectors(identifier, hash64, width):
    X, _ = load_text(f"1 {identifier}:1", hashed=True, n_features=width)
    assert X.shape == (1, width) and X.indices.tolist() == [hash64 * width >> 64]


def test_hash_collisions_are_summed():
    assert load_text("1 5:1 6:2 5:4", hashed=True, n_features=1)[0].data.tolist() == [7]


HASHED = {"hashed": True, "n_features": 8}
DROPPING = {"drop_extra_columns": True, "n_features": 8}


@pytest.mark.parametrize(
    "line, token, message, options",
    [
        ("yes 1:1", "yes", "not a label", {}),
        ("nan 1:1", "nan", "not a label", {}),
        ("1e999 1:1", "1e999", "not a label", {}),
        ("1,0 1:1", "1,0", "multilabel", {}),
        ("1:1 7:1", "1:1", "has_weights=True .* has_labels=False", {}),
        ("qid:1 7:1", "qid:1", "has_labels=False", {}),
        ("1 7:1", "1", "if it is a label", {"has_labels": False}),
        ("1:-2 7:1", "1:-2", "weight", {"has_weights": True}),
        ("1: 7:1", "1:", "weight", {"has_weights": True}),
        ("1:2:3 7:1", "1:2:3", "weight", {"has_weights": True}),
        ("1 qid:a 7:1", "qid:a", "64-bit integer", {}),
        ("1 qid:9223372036854775808", "qid:9223372036854775808", "64-bit integer", {}),
        ("1 7:1 qid:1", "qid:1", "before the entries", {}),
        ("1 7:1", "7:1", "needs qid", {"return_qid": True}),
        ("1 2:1 7", "7", "not index:value", {}),
        ("1 7 :1", "7", "not index:value", {}),
        ("1 :1", ":1", "an integer", {}),
        ("1 age:1", "age:1", "an integer", {}),
        ("1 1.0:1", "1.0:1", "an integer", {}),
        ("1 -3:1", "-3:1", "negative", {}),
        ("1 -3:1", "-3:1", "negative", DROPPING),
        ("1 9223372036854775808:1", "9223372036854775808:1", "63 bits", DROPPING),
        ("1 0:1", "0:1", "one_based=True", {"one_based": True}),
        ("1 0:1", "0:1", "one_based=True", {"one_based": True, **DROPPING}),
        ("1 8:1", "8:1", "past 7, the last for n_features=8", {"n_features": 8}),
        ("1 268435456:1", "268435456:1", "limit of 268435455", {}),
        ("1 4294967297:1", "4294967297:1", "limit of 268435455", {}),
        ("1 18446744073709551617:1", "18446744073709551617:1", "limit of 268435455", {}),
        ("1 18446744073709551616:1", "18446744073709551616:1", "64 bits", HASHED),
        ("1 29999999999999999999:1", "29999999999999999999:1", "64 bits", HASHED),
        ("1 -9223372036854775809:1", "-9223372036854775809:1", "64 bits", HASHED),
        ("1 2:1 3:1 02:5 4:1", "02:5", "sum_duplicates=True", {}),
        ("1 1:1.#INF 2:1", "1:1.#INF", "contains '#'", {}),
        ("1 1:-1.#IND00", "1:-1.#IND00", "contains '#'", {}),
        ("1 1:1#comment", "1:1#comment", "a comment must follow a space", {}),
        ("1.#QNAN 1:1", "1.#QNAN", "contains '#'", {}),
        ("1:1.#INF 1:1", "1:1.#INF", "contains '#'", {"has_weights": True}),
        ("1 qid:4#2 1:1", "qid:4#2", "contains '#'", {}),
        ("#N/A\t1:1", "#N/A", "spreadsheet error value", {}),
        ("#DIV/0! 1:1", "#DIV/0!", "spreadsheet error value", {}),
        ("1 1:1 #VALUE! 3:1", "#VALUE!", "spreadsheet error value", {}),
        ("1 #REF!", "#REF!", "spreadsheet error value", {}),
        ("1 4#2:1", "4#2:1", "contains '#'", {}),
        ("1 1:2:0.5", "1:2:0.5", "LIBFFM", {}),
        *[
            (f"1 2:1 7:{value} 9:1", f"7:{value}", "needs a value", {})
            for value in ["", "x", ".", "-", "--1", "1e", "1e+", "e5", "1.2.3", "1,5", "1_0"]
            + ["0x10", "nan", "inf", "-Infinity", "1e309", "１", "1\xa0"]
        ],
    ],
)
def test_errors_name_the_file_the_line_and_the_token(tmp_path, line, token, message, options):
    path = tmp_path / "day 1.svm"
    path.write_bytes(f"# header\r\n\n\r{line}\nalso bad\n".encode())
    with pytest.raises(ValueError, match=message) as error_info:
        fl.load_libsvm(path, **options)
    assert str(error_info.value).startswith(f"{path}, line 4: ") and repr(token) in str(
        error_info.value
    )


def test_syntax_error_survives_pickling():
    """Dask sends it from a worker."""
    with pytest.raises(ValueError) as error_info:
        load_text("1 1:1 1:1")
    assert str(pickle.loads(pickle.dumps(error_info.value))) == str(error_info.value)


def test_overflowing_sum_raises():
    with pytest.raises(ValueError, match="line 2: the sum of the values that share a column"):
        load_text("1\n1 1:1e308 1:1e308", sum_duplicates=True)


def test_long_token_is_truncated_in_the_message():
    with pytest.raises(ValueError, match=r"line 1: '9{60}'\.\.\. has an index past"):
        load_text(f"1 {'9' * 100_000}:1")


@pytest.mark.parametrize(
    "options, message",
    [
        ({"n_features": 0}, "n_features must be"),
        ({"n_features": 2**31}, "n_features must be"),
        ({"n_features": 4.0}, "n_features must be"),
        ({"one_based": "auto"}, "one_based must be True or False"),
        ({"hashed": 2**20}, "hashed must be True or False"),
        ({"hashed": True}, "needs n_features"),
        ({"drop_extra_columns": True}, "needs n_features"),
        ({"one_based": True, **HASHED}, "omit one_based"),
        ({"has_weights": True, "has_labels": False}, "conflicts with has_labels=False"),
        ({"dtype": int}, "float32 or float64"),
    ],
)
@pytest.mark.parametrize("read", [fl.load_libsvm, fl.iter_libsvm])
def test_invalid_options_raise(read, options, message):
    with pytest.raises(ValueError, match=message):
        read(io.BytesIO(), **options)


def test_options_round_trip_through_json():
    options = ReadOptions(n_features=np.int64(8), hashed=np.True_, dtype=np.float32)
    assert ReadOptions(**json.loads(json.dumps(dataclasses.asdict(options)))) == options


@pytest.mark.parametrize(
    "name",
    [
        "formats/lightgbm_categorical.data",
        "formats/sklearn_svmlight_classification.txt",
        "formats/spark_sample_libsvm_data.txt",
        "formats/xgboost_doc_qid.txt",
        "sets/a9a.t",
        "sets/agaricus.txt.test",
        "sets/criteo_tiny.svm",
        "sets/heart_scale",
        "sets/rcv1_1000.svm",
        "sets/sms_spam.svm",
    ],
)
def test_public_files_read_as_in_scikit_learn(data_dir, name):
    X, y, *qid = fl.load_libsvm(data_dir / name, return_qid="qid" in name)
    expected, *per_row = load_svmlight_file(data_dir / name, zero_based=True, query_id=bool(qid))
    assert X.shape == expected.shape
    for part in ("data", "indices", "indptr"):
        assert_array_equal(getattr(X, part), getattr(expected, part))
    assert_array_equal([y, *qid], per_row)


def test_public_files_that_scikit_learn_rejects(data_dir):
    X, _ = fl.load_libsvm(data_dir / "formats/sklearn_svmlight_invalid_order.txt")
    assert X.indices.tolist() == [2, 5, 15] and X.data.tolist() == [-5.2, 2.5, 1.5]
    path = data_dir / "formats/xgboost_doc_label_weight.txt"
    X, y, weight = fl.load_libsvm(path, has_weights=True)
    assert y.tolist() == [1, 0, 0, 1, 0] and weight.tolist() == [1, 0.5, 0.5, 1, 0.5]
    assert X.nnz == 11 and X[1, 10002] == 400


@pytest.mark.parametrize(
    "name, message",
    [
        ("sklearn_svmlight_invalid.txt", "line 1: 'python' is not a label"),
        ("sklearn_svmlight_multilabel.txt", "line 2: '1,0' .* multilabel"),
        ("xgboost_doc_label_weight.txt", "line 1: '1:1.0' .* has_weights"),
        ("xlearn_criteo_small_test.ffm", "line 1: '1:7759:0.3651' .* LIBFFM"),
    ],
)
def test_invalid_public_files_raise(data_dir, name, message):
    with pytest.raises(ValueError, match=f"{name}, {message}"):
        fl.load_libsvm(data_dir / "formats" / name)
