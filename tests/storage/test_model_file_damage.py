"""Files that `load` must reject, and failures during `save`."""

import io
import json
import os
import pickle
import signal
import stat
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastlogit as fl
from fastlogit._model_file import atomic

RELEASED = Path(__file__).parents[1] / "stored" / "dd1eda8"
VERSION_1_FILES = {
    "LogisticSGD": RELEASED / "sgd_ftrl.fl",
    "FMClassifier": RELEASED / "fm.fl",
    "LogisticRegression": RELEASED / "exact.fl",
}


@pytest.fixture(scope="module")
def model_paths(tmp_path_factory):
    """The path of a valid file for each format version and estimator."""
    directory = tmp_path_factory.mktemp("models")
    rng = np.random.default_rng(0)
    X = rng.integers(0, 4, (100, 4)) * [1.0, 0.5, 0.0, 10.0]
    y = X[:, 0] + rng.logistic(size=100) > 1.5
    for kind in VERSION_1_FILES:
        settings = {} if kind == "LogisticRegression" else {"max_iter": 3, "tol": None}
        fl.save(getattr(fl, kind)(random_state=0, **settings).fit(X, y), directory / kind)
    return {1: VERSION_1_FILES, 2: {kind: directory / kind for kind in VERSION_1_FILES}}


@pytest.fixture
def valid_path(model_paths):
    return model_paths[2]["LogisticSGD"]


def rewrite_archive(source, target, changes, compression=zipfile.ZIP_STORED):
    """With valid checksums. A key is an array's name, or a dotted path in the header."""
    with np.load(source) as file:
        arrays = dict(file)
    header = json.loads(arrays.pop("fastlogit.json"))
    for key, change in changes.items():
        container = arrays
        name = key
        if key not in arrays:
            container = header
            *parents, name = key.split(".", 1 if "training_state" in key else -1)
            for parent in parents:
                container = container[parent]
        container[name] = change(container[name]) if callable(change) else change
        if change is ...:
            del container[name]
    with zipfile.ZipFile(target, "w", compression) as archive:
        archive.writestr("fastlogit.json", json.dumps(header))
        for name, array in arrays.items():
            np.save(content := io.BytesIO(), array)
            archive.writestr(f"{name}.npy", content.getvalue())
    return target


def test_unchanged_rewrite_loads(valid_path, tmp_path):
    assert_array_equal(
        fl.load(rewrite_archive(valid_path, tmp_path / "m", {})).coef_, fl.load(valid_path).coef_
    )


def encode_generator(name, **state):
    return {"generator": {"dict": [["bit_generator", name], ["state", {"dict": [*state.items()]}]]}}


INCONSISTENCIES = [
    ("LogisticSGD", "format_version", "1", "format_version is '1'"),
    ("LogisticSGD", "model", "os.system", "unknown model"),
    ("LogisticSGD", "settings.color", 1, "color"),
    ("LogisticSGD", "settings.alpha", {"pickle": ""}, "unknown tag"),
    ("LogisticSGD", "settings.random_state", encode_generator("seed"), "bit_generator is 'seed'"),
    ("LogisticSGD", "settings.random_state", encode_generator("MT19937", pos=10**6), "position"),
    ("LogisticSGD", "attributes.predict", 1, "attribute 'predict'"),
    ("LogisticSGD", "attributes.n_features_in_", 2, "rows does not ascend"),
    ("LogisticSGD", "attributes.n_features_in_", 99, "feature counts disagree"),
    ("LogisticSGD", "attributes.n_features_in_", 4.0, "n_features_in_ is"),
    ("LogisticSGD", "attributes.feature_names_in_", ["a"], "feature_names_in_ has 1"),
    ("LogisticSGD", "attributes.loss_history_", 3, "history"),
    ("LogisticSGD", "classes_", np.array(["a", "b", "c"]), "weights is not an array"),
    ("LogisticSGD", "classes_", np.array(["a", "a"]), "distinct labels"),
    ("LogisticSGD", "classes_", np.array([print, 1]), "holds a pickle"),
    ("LogisticSGD", "rows", lambda a: a * 1000, "rows does not ascend"),
    ("LogisticSGD", "rows", lambda a: a * 0, "rows does not ascend"),
    ("LogisticSGD", "rows", lambda a: a[1:], "intercept's row"),
    ("LogisticSGD", "weights", lambda a: np.hstack([a, a]), "weights is not an array"),
    ("LogisticSGD", "weights", lambda a: a + np.inf, "coefficients are not finite"),
    ("LogisticSGD", "states", ..., "states"),
    ("LogisticSGD", "states", lambda a: a[..., :3], "states is not an array of float64"),
    ("LogisticSGD", "states", lambda a: a.astype(">f8"), "states is not an array of float64"),
    ("LogisticSGD", "states", lambda a: a * np.nan, "states is not finite"),
    ("FMClassifier", "weights", lambda a: a[:, :1], "weights is not an array"),
    ("FMClassifier", "weights", lambda a: a[:, :2], "states is not an array of float64"),
    ("FMClassifier", "classes_", np.arange(3), "classes_ has 3 elements"),
    ("LogisticRegression", "attributes.n_features_in_", 2, "rows does not ascend"),
    ("LogisticRegression", "attributes.n_features_in_", 2**40, "n_features_in_ is"),
    ("LogisticRegression", "attributes.coef_", 1, "attribute 'coef_'"),
    ("LogisticRegression", "classes_", np.arange(3), "weights is not an array"),
]
VERSION_1_INCONSISTENCIES = [
    ("trainer", ..., "lacks 'trainer'"),
    ("trainer.model", "fm", "not that of a linear model"),
    ("trainer.n_columns", 10**9, "feature counts disagree"),
    ("trainer.clock", -1, "clock is -1"),
    ("trainer.clock", 2**70, "clock is"),
    ("trainer.steps", 1.5, "steps is 1.5"),
    ("trainer.seed", ..., "lacks 'seed'"),
    ("trainer.row_length", 0.0, "row_length"),
    ("trainer.total_weight", {"float": "nan"}, "total_weight is nan"),
    ("trainer.options.optimizer", "newton", "optimizer is 'newton'"),
    ("trainer.options.batch_size", 0, "impossible"),
    ("trainer.options.l2", "0", "l2 is '0'"),
    ("centred", lambda a: a + 1000, "centred does not ascend"),
    ("centred", lambda a: a - 1000, "centred does not ascend"),
    ("centred", lambda a: a * 0, "centred does not ascend"),
    ("centred", lambda a: a * 1.0, "centred is not an array of int64"),
    ("centres", lambda a: a[1:], "centres is not an array of float64"),
]
VERSION_2_INCONSISTENCIES = [
    ("training_state", ..., "lacks 'training_state'"),
    ("training_state.model", "fm", "not that of a linear model"),
    ("training_state.n_features", 10**9, "feature counts disagree"),
    ("training_state.time", -1.0, "time is -1"),
    ("training_state.pass_count", 2**70, "pass_count is"),
    ("training_state.pass_count", 1.5, "pass_count is 1.5"),
    ("training_state.seed", ..., "lacks 'seed'"),
    ("training_state.auto_learning_rate", 0.0, "auto_learning_rate is 0"),
    ("training_state.total_weight", {"float": "nan"}, "total_weight is nan"),
    ("training_state.options.optimizer", "newton", "optimizer is 'newton'"),
    ("training_state.options.optimizer", "adam", "states is not an array"),
    ("training_state.options.batch_size", 0, "impossible"),
    ("training_state.options.half_life", 0.0, "impossible"),
    ("training_state.options.alpha", "0", "alpha is '0'"),
    ("training_state.options.l1_ratio", 2.0, "impossible"),
    ("training_state.preconditioner.rank", 99, "rank is 99"),
    ("training_state.sketch.match_count", -1, "match_count is -1"),
    ("frequent.features", lambda a: a + 1000, "not distinct features"),
    ("frequent.features", lambda a: a * 0, "not distinct features"),
    ("frequent.features", lambda a: a * 1.0, "not an array of int32"),
    ("frequent.frequency", lambda a: a[1:], "frequency is not an array"),
    ("moments.covariances", lambda a: a[1:], "covariances is not an array"),
    ("statistics.scale", lambda a: np.tile(a, 3), "scale is not an array"),
    ("statistics.scale", lambda a: -a, "scale is negative"),
    ("sketch.hashes", lambda a: a * 1.0, "hashes is not an array of int64"),
]


@pytest.mark.parametrize(
    "version, kind, key, change, message",
    [(version, *case) for version in (1, 2) for case in INCONSISTENCIES]
    + [(1, "LogisticSGD", *case) for case in VERSION_1_INCONSISTENCIES]
    + [(2, "LogisticSGD", *case) for case in VERSION_2_INCONSISTENCIES],
)
def test_inconsistent_file_is_rejected(model_paths, tmp_path, version, kind, key, change, message):
    path = rewrite_archive(model_paths[version][kind], tmp_path / "m.fl", {key: change})
    with pytest.raises(ValueError, match=f"m.fl is a damaged model file: .*{message}"):
        fl.load(path)


def test_newer_format_version_is_rejected(valid_path, tmp_path):
    path = rewrite_archive(valid_path, tmp_path / "m.fl", {"format_version": 3, "model": ...})
    with pytest.raises(ValueError, match="m.fl has format version 3, .* upgrade fastlogit"):
        fl.load(path)


def test_compressed_member_is_rejected(valid_path, tmp_path):
    with pytest.raises(ValueError, match="is compressed"):
        fl.load(rewrite_archive(valid_path, tmp_path / "m.fl", {}, zipfile.ZIP_DEFLATED))


def test_other_file_types_are_rejected(valid_path, tmp_path):
    np.savez(arrays := io.BytesIO(), weights=np.zeros(3))
    for content in (b"", b"1 2:3\n" * 20, pickle.dumps(fl.load(valid_path)), arrays.getvalue()):
        (tmp_path / "m.fl").write_bytes(content)
        with pytest.raises(ValueError, match="m.fl is not a fastlogit model file"):
            fl.load(tmp_path / "m.fl")
    with pytest.raises(FileNotFoundError):
        fl.load(tmp_path / "absent")


def test_truncated_file_is_rejected(valid_path, tmp_path):
    content = valid_path.read_bytes()
    for size in [*range(50, len(content), 211), len(content) - 1]:
        (tmp_path / "m.fl").write_bytes(content[:size])
        with pytest.raises(ValueError, match="damaged model file: .*truncated"):
            fl.load(tmp_path / "m.fl")


def test_flipped_bit_is_rejected_or_has_no_effect(valid_path):
    content = valid_path.read_bytes()
    original = pickle.dumps(fl.load(valid_path))
    rng = np.random.default_rng(0)
    rejected_count = 0
    for position in rng.permutation(len(content))[:150]:
        damaged = bytearray(content)
        damaged[position] ^= 1 << rng.integers(8)
        try:
            assert pickle.dumps(fl.load(io.BytesIO(damaged))) == original
        except ValueError as error:
            assert str(error).startswith("the stream is ")
            rejected_count += 1
    assert rejected_count > 90


@pytest.mark.slow
def test_failed_or_killed_write_keeps_old_file(valid_path, run_python, tmp_path):
    pytest.importorskip("resource")
    (tmp_path / "out").mkdir()
    path = tmp_path / "out" / "m.fl"
    path.write_bytes(b"the old file")
    output = run_python(f"""
        import os, resource, signal
        import fastlogit as fl

        model = fl.load({str(valid_path)!r})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        try:
            fl.save(model, "out/m.fl")
        except OSError as error:
            print(error.filename, os.listdir("out"), flush=True)
        if not os.fork():
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # the limit now kills in mid-write
            fl.save(model, "out/m.fl")
        print(os.WTERMSIG(os.wait()[1]))
    """)
    assert output == f"out/m.fl ['m.fl']\n{signal.SIGXFSZ:d}\n"
    assert path.read_bytes() == b"the old file"
    assert len(list(path.parent.iterdir())) == 2
    atomic.remove_temporary_files(path)
    assert list(path.parent.iterdir()) == [path]


def test_file_is_synced_before_rename_and_directory_after(valid_path, tmp_path, monkeypatch):
    path = tmp_path / "m.fl"
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd), path.exists())))
    fl.save(fl.load(valid_path), path)
    (file, existed_before_rename), (directory, existed_after_rename) = synced
    assert (file.st_ino, file.st_size) == (path.stat().st_ino, path.stat().st_size)
    assert directory.st_ino == tmp_path.stat().st_ino
    assert existed_after_rename and not existed_before_rename


def test_symlink_is_followed_and_mode_is_kept(valid_path, tmp_path):
    target = tmp_path / ("m" * 255)
    link = tmp_path / "latest"
    target.touch(0o600)
    link.symlink_to(target)
    fl.save(fl.load(valid_path), link)
    assert link.is_symlink() and stat.S_IMODE(target.stat().st_mode) == 0o600
    assert_array_equal(fl.load(target).coef_, fl.load(valid_path).coef_)


def test_unwritable_paths_are_rejected(valid_path, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(ValueError, match="is not a regular file"):
            fl.save(fl.load(valid_path), path)
    with pytest.raises(FileNotFoundError, match="absent/m.fl"):
        fl.save(fl.load(valid_path), tmp_path / "absent" / "m.fl")
