"""`load_libsvm_dask` returns the same data as `load_libsvm`."""

import gzip
import io
import math

import numpy as np
import pytest

pytest.importorskip("dask.array")
import dask

import fastlogit as fl

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def use_threads():
    with dask.config.set(scheduler="threads"):
        yield


def format_lines(rows, ending="\n"):
    lines = (f"{k % 2}:{k % 3 + 1} qid:{k} {k % 7 + 1}:0.5 {k + 8}:2" for k in rows)
    return ending.join(lines).encode()


@pytest.mark.parametrize(
    "ending, block_bytes",
    [("\n", 200), ("\n", 10**6), ("\r\n", 23), ("\r", 200), ("\n\n# comment\n", 23)],
)
def test_result_matches_load_libsvm(tmp_path, ending, block_bytes):
    paths = [tmp_path / name for name in ("a.svm", "empty.svm", "b.svm.gz")]
    paths[0].write_bytes(b"\xef\xbb\xbf" + format_lines(range(20), ending))
    paths[1].write_bytes(b"")
    paths[2].write_bytes(gzip.compress(format_lines(range(20, 30), ending)))
    options = {"has_weights": True, "return_qid": True, "one_based": True, "dtype": np.float32}
    lazy = fl.load_libsvm_dask(paths, block_bytes=block_bytes, **options)
    expected = fl.load_libsvm(paths, **options)
    assert [(array.shape, array.dtype) for array in lazy] == [
        (array.shape, array.dtype) for array in expected
    ]
    X, *vectors = dask.compute(*lazy)
    np.testing.assert_array_equal(X.toarray(), expected[0].toarray(), strict=True)
    np.testing.assert_array_equal(vectors, expected[1:])


@pytest.mark.parametrize("persist", [True, False])
def test_fit_and_predict(tmp_path, monkeypatch, persist):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.svm").write_bytes(format_lines(range(60)))
    options = {"has_weights": True, "n_features": 70}
    X, y, weight = fl.load_libsvm_dask("a.svm", block_bytes=400, persist=persist, **options)
    local = fl.load_libsvm("a.svm", **options)
    monkeypatch.chdir(tmp_path.parent)
    assert X.numblocks == (4, 1) and math.isnan(X.shape[0]) != persist
    actual = fl.LogisticRegression().fit(X, y, weight).predict_proba(X).compute()
    expected = fl.LogisticRegression().fit(*local).predict_proba(local[0])
    np.testing.assert_allclose(actual, expected, atol=1e-8)


def test_file_without_labels(tmp_path):
    (tmp_path / "a.svm").write_text("1:1 7:1\n")
    X, y = fl.load_libsvm_dask(tmp_path / "a.svm", has_labels=False)
    assert X.shape == (1, 8) and y is None


def test_invalid_input_is_rejected(tmp_path):
    path = tmp_path / "a.svm"
    path.write_text("1 1:1\n" * 90 + "1 1:x\n" + "0 2:1\n" * 9)
    with pytest.raises(ValueError, match=r"a\.svm, line 91: '1:x'"):
        fl.load_libsvm_dask(path, block_bytes=100)
    with pytest.raises(ValueError, match="needs n_features"):
        fl.load_libsvm_dask(path, persist=False)
    with pytest.raises(ValueError, match="block_bytes must be .* got 0"):
        fl.load_libsvm_dask(path, block_bytes=0)
    with pytest.raises(ValueError, match="workers cannot read"):
        fl.load_libsvm_dask(io.BytesIO(b"1 1:1\n"))
    with pytest.raises(FileNotFoundError):
        fl.load_libsvm_dask([path, tmp_path / "missing"])
    X, _ = fl.load_libsvm_dask(path, n_features=3, persist=False)
    path.write_text("1 1:1\n")
    with pytest.raises(ValueError, match="has changed"):
        X.compute()
