"""The implementations that are timed: fastlogit's backends and the peers."""

from collections.abc import Iterable
from importlib import metadata
from typing import Any, NamedTuple

import pytest

# "fl_c" rather than "c", which `-k` would match in nearly every test name.
BACKENDS = {"fl_c": "c", "fl_numba": "numba", "fl_reference": "numpy"}
FAST_BACKENDS = ["fl_c", "fl_numba"]
DTYPES = ["float64", "float32"]


class Peer(NamedTuple):
    package: str
    display_name: str


PEERS = {
    "adelie": Peer("adelie", "adelie"),
    "cyanure": Peer("cyanure", "Cyanure"),
    "dask_glm": Peer("dask-glm", "dask-glm"),
    "dask_ml": Peer("dask-ml", "dask-ml"),
    "glum": Peer("glum", "glum"),
    "jax": Peer("jax", "JAX"),
    "liblinear": Peer("liblinear-multicore", "LIBLINEAR"),
    "numba_loop": Peer("numba", "a Numba loop"),
    "numpy": Peer("numpy", "NumPy"),
    "scipy": Peer("scipy", "SciPy"),
    "skglm": Peer("skglm", "skglm"),
    "sklearn": Peer("scikit-learn", "scikit-learn"),
    "sklearn_sgd": Peer("scikit-learn", "SGDClassifier"),
    "snapml": Peer("snapml", "Snap ML"),
    "tabmat": Peer("tabmat", "tabmat"),
    "torch": Peer("torch", "PyTorch"),
    "torch_compile": Peer("torch", "torch.compile"),
    "vowpalwabbit": Peer("vowpalwabbit", "Vowpal Wabbit"),
    "xgboost": Peer("xgboost-cpu", "XGBoost"),
}
_FULL_ONLY_PEERS = {"torch_compile"}  # compiles for several seconds in each case


def get_peer_version(peer: str) -> str | None:
    """Return None if the peer is not installed."""
    try:
        return metadata.version(PEERS[peer].package)
    except metadata.PackageNotFoundError:
        return None


def make_params(
    *case: str, peers: Iterable[str] = (), backends: Iterable[str] = BACKENDS, quick: bool = True
) -> list[Any]:
    """Return `(*case, implementation)` for each implementation, so that they run consecutively.

    With `quick=False`, `--quick` deselects the case.
    """
    return [
        pytest.param(
            *case,
            name,
            marks=[] if quick and name not in _FULL_ONLY_PEERS else [pytest.mark.full_only],
        )
        for name in (*backends, *peers)
    ]
