"""Peak resident memory of a process that trains on a wide model and predicts."""

import math
from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp

from bench.harness.implementations import FAST_BACKENDS
from bench.harness.processes import run_python
from bench.harness.report import format_target
from bench.workloads import make_ctr

pytestmark = [pytest.mark.child_process, pytest.mark.full_only]

ENTRY_COUNT = 4_000_000
MAX_GIGABYTES = 1.2
# VmHWM rather than ru_maxrss, which a child inherits from this much larger process.
SCRIPT = """
import re, sys
import numpy as np, scipy.sparse as sp, fastlogit as fl
X = sp.load_npz("X.npz")
y = np.random.default_rng(0).random(X.shape[0]) < 0.2
getattr(fl, sys.argv[1])(random_state=0).partial_fit(X, y).predict_proba(X)
print(re.search(r"VmHWM:\\s*(\\d+) kB", open("/proc/self/status").read())[1])
"""


@pytest.mark.parametrize("implementation", FAST_BACKENDS)
@pytest.mark.parametrize("estimator, bits", [("LogisticSGD", 25), ("FMClassifier", 24)])
def test_peak_memory(timer, bench_config, tmp_path, estimator, bits, implementation):
    """`partial_fit` and `predict_proba` on 4M entries of `ctr`, hashed into 2**bits features."""
    scale = bench_config.scale * ENTRY_COUNT / 39e6
    X = make_ctr(np.random.default_rng(0), scale, n_features=2**bits)
    sp.save_npz(tmp_path / "X.npz", X, compressed=False)
    run_script = partial(run_python, "-c", SCRIPT, estimator, cwd=tmp_path)
    run_script()  # fills the compile cache, since compiling needs memory too
    gigabytes = int(timer.measure(run_script, expected_seconds=math.inf)) * 1024 / 1e9
    target = format_target(f"at most {MAX_GIGABYTES}", gigabytes <= MAX_GIGABYTES)
    timer.result.note = f"{gigabytes:.2f} GB {target}"
