"""Recognizes Dask collections, with no import of Dask for other input."""

from typing import Any


def is_dask(value: Any) -> bool:
    if not hasattr(value, "__dask_graph__"):
        return False
    from dask.base import is_dask_collection  # xarray has that method whatever it holds

    return is_dask_collection(value)


def reject_dask_input(X: Any, estimator_name: str) -> None:
    if is_dask(X):
        raise TypeError(
            f"{estimator_name} takes a Dask collection only in fit with a Dask X, and to predict. "
            "Use fit with warm_start=True to continue training, or call X.compute() if X fits in "
            "memory"
        )
