"""The examples that use the loss outside fastlogit's own models."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(capsys):
    """Return the numbers on each line that an example prints, keyed by the line's label."""

    def run(name):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        lines = (line.rpartition(":") for line in capsys.readouterr().out.splitlines())
        return {label: np.array(numbers.split(), float) for label, _, numbers in lines}

    return run


def test_three_views_train_the_same_coefficients(run_example):
    data = runpy.run_path(str(EXAMPLES / "three_views.py"))
    X = data["X"]
    optimum = np.zeros(3)
    for _ in range(20):  # Newton's method
        proba = expit(X @ optimum)
        hessian = X.T * (proba * (1 - proba)) @ X
        optimum -= np.linalg.solve(hessian, X.T @ (proba - data["t"]))
    assert_allclose(list(run_example("three_views.py").values()), [optimum] * 4, atol=1e-5)


@pytest.mark.slow
def test_network_separates_the_rings(run_example):
    pytest.importorskip("torch")
    printed = run_example("train_network.py")
    assert printed["held-out loss"] < 0.05 and printed["held-out accuracy"] > 0.98


@pytest.mark.slow
def test_xgboost_matches_its_built_in_objective(run_example):
    pytest.importorskip("xgboost")
    printed = run_example("xgboost_objective.py")
    assert printed["loss with fastlogit"] < 0.5
    assert printed["largest difference in a logit"] < 1e-5
