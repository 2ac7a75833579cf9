"""The time from process start to the first result, with a full and an empty compile cache."""

import math
from functools import partial

import pytest

from bench.harness.implementations import FAST_BACKENDS
from bench.harness.processes import run_python
from bench.harness.report import format_target

pytestmark = pytest.mark.child_process

MAX_IMPORT_SECONDS = 0.15  # with the C backend
MAX_COMPILE_SECONDS = 10
FIRST_CALL = "import numpy, fastlogit; assert fastlogit.softplus(numpy.zeros(256)).all()"
SETUP = """
import numpy as np, scipy.sparse as sp, fastlogit as fl
rng = np.random.default_rng(0)
indices = (200_000 ** rng.random(600_000)).astype(np.int32)
X = sp.csr_array((rng.random(600_000), indices, np.arange(20_001, dtype=np.int32) * 30))
y = np.arange(20_000)
table = rng.normal(size=(20_000, 30))
"""
JOBS = {
    "loss_and_grad": "fl.loss_and_grad(np.zeros(X.shape[1]), X, y % 2)",
    "objective": "w = np.zeros(X.shape[1]); f = fl.Objective(X, y % 2); f(w); f.hessp(w, w)",
    "l2": "fl.LogisticRegression(C=0.01).fit(X, y % 2).predict_proba(X)",
    "l1": "fl.LogisticRegression(l1_ratio=1).fit(table, y % 2).predict_proba(table)",
    "multinomial": "fl.LogisticRegression(C=0.01).fit(X, y % 3).predict_proba(X)",
    "sgd": "fl.LogisticSGD(max_iter=3).fit(X, y % 2).predict_proba(X)",
    "fm": "fl.FMClassifier(max_iter=1).fit(X, y % 2).predict_proba(X)",
    "train": r"""
import runpy, sys
with open("a.svm", "w") as file:
    file.writelines(f"{k % 2} {k % 7}:1 {k + 9}:0.5\n" for k in range(20_000))
sys.argv[1:] = "train a.svm --model m --epochs 2".split()
runpy.run_module("fastlogit", run_name="__main__")
""",
}


@pytest.mark.parametrize("implementation", FAST_BACKENDS)
def test_import(timer, implementation):
    timer.measure(partial(run_python, "-c", FIRST_CALL))
    numpy_seconds = timer.measure_baseline(partial(run_python, "-c", "import numpy"))
    overhead = timer.result.seconds - numpy_seconds
    timer.result.note = f"{overhead:.3f} s more than importing NumPy"
    if implementation == "fl_c":
        target = format_target(f"at most {MAX_IMPORT_SECONDS}", overhead <= MAX_IMPORT_SECONDS)
        timer.result.note += f" {target}"


@pytest.mark.full_only
@pytest.mark.parametrize("implementation", FAST_BACKENDS)
@pytest.mark.parametrize("job", JOBS)
def test_cold_start(timer, tmp_path, job, implementation):
    """A whole process with an empty compile cache. A second run shows the compilation's part."""

    def run_job():
        code = SETUP + JOBS[job]
        run_python("-W", "ignore", "-c", code, cwd=tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "jit"))

    def get_cache_timestamps():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc")}

    timer.measure(run_job, expected_seconds=math.inf)
    timestamps = get_cache_timestamps()
    seconds = max(0, timer.result.seconds - timer.measure_baseline(run_job, math.inf))
    assert get_cache_timestamps() == timestamps, "the second run compiled again"
    target = format_target(f"at most {MAX_COMPILE_SECONDS}", seconds <= MAX_COMPILE_SECONDS)
    timer.result.note = f"{seconds:.1f} s of compilation {target}"
