"""What earlier releases stored must load, predict the same and resume training.

stored/dd1eda8 has files of that release. tools/write_model_fixtures.py, run with the same release,
wrote stored/v1.zip.
"""

import json
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.metrics import log_loss

import fastlogit as fl

RELEASED = Path(__file__).parents[1] / "stored" / "dd1eda8"
ARCHIVE = RELEASED.with_name("v1.zip")
EXPECTED = json.loads(zipfile.Path(ARCHIVE, "expected.json").read_text())


def load_stored(path):
    return pickle.loads(path.read_bytes()) if path.suffix == ".pickle" else fl.load(path)


@pytest.fixture(scope="module")
def released_data():
    with np.load(RELEASED / "expected.npz") as file:
        return dict(file)


@pytest.fixture(scope="module")
def archive_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("v1")
    shutil.unpack_archive(ARCHIVE, directory)
    return directory


@pytest.mark.parametrize("suffix", [".fl", ".pickle"])
@pytest.mark.parametrize("name", sorted(path.stem for path in RELEASED.glob("*.fl")))
def test_released_model_predicts_the_same_and_resumes_training(
    released_data, tmp_path, name, suffix
):
    X = released_data["X"]
    y = released_data["multiclass" if "multiclass" in name else "binary"]
    model = load_stored(RELEASED / f"{name}{suffix}")
    assert clone(model).get_params() == model.get_params()
    fl.save(model, tmp_path / "m.fl")
    for copy in model, fl.load(tmp_path / "m.fl"), pickle.loads(pickle.dumps(model)):
        assert_allclose(copy.predict_proba(X), released_data[name], rtol=1e-12)
    refitted = clone(model).fit(X, y)
    if hasattr(model, "partial_fit"):
        model.partial_fit(X, y)
        refitted.partial_fit(X, y)
        assert not np.allclose(model.predict_proba(X), released_data[name], rtol=1e-6, atol=0)
    else:
        model.set_params(warm_start=True).fit(X, y)
    assert log_loss(y, model.predict_proba(X)) < 1.01 * log_loss(y, refitted.predict_proba(X))


def test_released_inference_has_its_summary():
    summaries = [load_stored(path).summary() for path in RELEASED.glob("exact.*")]
    assert summaries[0] == summaries[1] and "deviance" in summaries[0]


@pytest.mark.parametrize("name", ["dense", "multiclass", "packed"])
def test_released_objective_has_the_same_loss(released_data, name):
    objective = load_stored(RELEASED / f"objective_{name}.pickle")
    assert type(objective) is fl.Objective
    loss = objective(np.sin(np.arange(objective.n_parameters)))[0]
    assert_allclose(loss, released_data[f"objective_{name}"], rtol=1e-12)


@pytest.mark.slow
def test_released_checkpoint_resumes(shell):
    for name in "rows.svm", "resumed.fl.checkpoint":
        shutil.copyfile(RELEASED / name, name)
    assert shell.json("info resumed.fl.checkpoint")["rows_trained_on"] == 800
    summary = shell.json("train rows.svm --model resumed.fl --epochs 2000 --threads 1 --resume")
    assert "resuming in epoch 2" in shell.progress
    model = fl.load("resumed.fl")
    assert summary["epochs"] == len(model.loss_history_) == 2000
    assert model.loss_history_[0] == 0.5151428183220473
    X, y = fl.load_libsvm("rows.svm")
    exact = fl.LogisticRegression(C=1 / (model.alpha * y.size)).fit(X, y)
    assert log_loss(y, model.predict_proba(X)) < 1.01 * log_loss(y, exact.predict_proba(X))


@pytest.mark.filterwarnings("ignore:these features are empty or collinear")
@pytest.mark.parametrize("suffix", [".fl", ".pickle"])
@pytest.mark.parametrize("name", EXPECTED["models"])
def test_resumed_version_1_model_keeps_held_out_loss(archive_directory, name, suffix):
    path = archive_directory / f"{name}{suffix}"
    model = load_stored(path)
    with np.load(archive_directory / "data.npz") as file:
        X = sp.csr_array(file["large_means"][:, : model.n_features_in_], dtype=float)
        y = file[EXPECTED["models"][name]["labels"]].astype(int)
    assert_allclose(model.decision_function(X[-5:]), EXPECTED["models"][name]["logits"], atol=1e-11)
    start = EXPECTED["training_rows"]

    def compute_held_out_loss(model):
        return log_loss(y[2 * start :], model.predict_proba(X[2 * start :]))

    initial_loss = compute_held_out_loss(model)
    if hasattr(model, "partial_fit"):
        for first, last in (0, 1), (1, 40), (40, start):
            model.partial_fit(X[start + first : start + last], y[start + first : start + last])
            assert compute_held_out_loss(model) < 1.003 * initial_loss
        assert compute_held_out_loss(model) < initial_loss
        model = load_stored(path).set_params(max_iter=1, tol=None)
    else:
        model = load_stored(path)
    model.set_params(warm_start=True).fit(X[:start], y[:start])
    assert compute_held_out_loss(model) < 1.003 * initial_loss


@pytest.mark.slow
def test_unfitted_version_1_pickles_keep_their_settings(archive_directory, released_data):
    sgd, fm, exact = load_stored(archive_directory / "unfitted.pickle")
    assert (sgd.alpha, fm.n_factors, exact.C) == (0.5, 3, 2.0)
    for model in sgd, fm, exact:
        assert model.get_params().keys() == type(model)().get_params().keys()
        assert model.fit(released_data["X"], released_data["binary"]).coef_.shape == (1, 30)


@pytest.mark.parametrize("name", EXPECTED["objectives"])
def test_version_1_objective_has_the_same_loss_and_gradient(archive_directory, name):
    if "dask" in name:
        pytest.importorskip("dask")
    objective = load_stored(archive_directory / f"objective_{name}.pickle")
    w = np.sin(np.arange(objective.n_parameters))
    for copy in objective, pickle.loads(pickle.dumps(objective)):
        loss, gradient = copy(w)
        result = {"loss": loss, "gradient_dot_w": gradient @ w}
        assert result == pytest.approx(EXPECTED["objectives"][name], rel=1e-11)


@pytest.mark.parametrize("name", EXPECTED["checkpoints"])
def test_version_1_checkpoint_matches_uninterrupted_loss(shell, archive_directory, name):
    for input_name in "train.svm.xz", "validation.svm.xz", "ftrl_large_means.fl":
        shutil.copy(archive_directory / input_name, input_name)
    shutil.copy(archive_directory / f"{name}.checkpoint", "m.checkpoint")
    history = fl.load("m.checkpoint").loss_history_
    expected = EXPECTED["checkpoints"][name]
    shell(f"{expected['command']} --resume")
    assert "resuming in epoch" in shell.progress
    assert shell.json("evaluate validation.svm.xz --model m")["log_loss"] < 1.01 * expected["loss"]
    losses = fl.load("m").loss_history_
    assert losses[: len(history)] == history
    assert max(losses[len(history) :]) < 0.5  # validation would hide a damaged epoch


@pytest.mark.slow
def test_version_1_paths_resolve_without_their_modules(archive_directory, run_python, tmp_path):
    """In a copy of the package, every module that the pickles name is moved or replaced."""
    pytest.importorskip("dask")
    package = tmp_path / "fastlogit"  # the directory of the script comes first in sys.path
    shutil.copytree(Path(fl.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    moved = {"_estimators": "_moved_estimators", "_objectives": "_moved_objectives"}
    for path in package.rglob("*.py"):
        if path.name != "_migrations.py":
            text = path.read_text(encoding="utf-8")
            for old, new in moved.items():
                text = text.replace(f"fastlogit.{old}", f"fastlogit.{new}")
                text = text.replace(f'"{old}.', f'"{new}.')
            path.write_text(text, encoding="utf-8")
    for old, new in moved.items():
        (package / old).rename(package / new)
    (package / "_objectives").mkdir()
    unrelated = "class {}:\n    def __new__(cls, unrelated):\n        return 'live'\n"
    for module, name in [
        ("_objectives/public", "Objective"),
        ("_objectives/binary", "BinaryLoss"),
        ("_sgd/state", "Options"),
    ]:
        (package / f"{module}.py").write_text(unrelated.format(name))
    output = run_python(f"""
        import io, pickle, sys
        from pathlib import Path

        # An editable install would supply the moved modules.
        sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder)]
        import fastlogit as fl

        assert Path(fl.__file__).parent.samefile("fastlogit")
        directory = Path({str(archive_directory)!r})
        for load in pickle.load, pickle._load:  # joblib uses the second
            for name in "fm", "streamed", "objective_multiclass", "objective_csr":
                print(type(load(io.BytesIO((directory / f"{{name}}.pickle").read_bytes()))))
        public = pickle.loads((directory / "public_names.pickle").read_bytes())
        assert all(value is getattr(fl, name) for name, value in public.items())

        from fastlogit._sgd.state import Options
        print(Options(None))
    """)
    names = ["FMClassifier", "LogisticSGD", "Objective", "Objective"] * 2
    assert output.splitlines() == [*(f"<class 'fastlogit.{name}'>" for name in names), "live"]
