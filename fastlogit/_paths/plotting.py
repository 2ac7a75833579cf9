"""Plots of a path and of a validation curve. Matplotlib is imported only to create axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

MAX_LINES = 200
MAX_LABELS = 10


def _create_axes() -> Any:
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def plot_coefficients(
    Cs: np.ndarray,
    coefs: np.ndarray,
    classes: np.ndarray,
    feature_names: Sequence[Any] | np.ndarray | None,
    ax: Any,
) -> Any:
    """`coefs` has shape (n_Cs, n_logits, n_features)."""
    ax = _create_axes() if ax is None else ax
    order = np.argsort(Cs)
    magnitudes = np.maximum(coefs.max(axis=0), -coefs.min(axis=0))
    largest = np.argsort(-magnitudes, axis=None, kind="stable")[:MAX_LINES]
    for rank, index in enumerate(largest[magnitudes.flat[largest] > 0]):
        logit, feature = divmod(index, coefs.shape[2])
        label = f"x{feature}" if feature_names is None else str(feature_names[feature])
        if coefs.shape[1] > 1:
            label = f"{label} (class {classes[logit]})"
        style = {"label": label} if rank < MAX_LABELS else {"color": "0.8", "zorder": 1}
        ax.plot(Cs[order], coefs[order, logit, feature], **style)
    ax.set(xscale="log", xlabel="C", ylabel="coefficient")
    if magnitudes.any():
        ax.legend()
    return ax


def plot_scores(
    Cs: np.ndarray,
    means: np.ndarray,
    standard_errors: np.ndarray,
    l1_ratios: np.ndarray,
    score_name: str,
    ax: Any,
) -> Any:
    """`means` and `standard_errors` have shape (n_l1_ratios, n_Cs)."""
    ax = _create_axes() if ax is None else ax
    order = np.argsort(Cs)
    for l1_ratio, mean, error in zip(l1_ratios, means, standard_errors, strict=True):
        label = f"l1_ratio = {l1_ratio:g}"
        ax.errorbar(Cs[order], mean[order], error[order], marker=".", capsize=2, label=label)
    ax.set(xscale="log", xlabel="C", ylabel=f"held-out {score_name}")
    return ax


def mark_chosen_penalty(C: float, ax: Any) -> Any:
    ax.axvline(C, color="black", linestyle=":", label=f"C = {C:.3g}")
    ax.legend()
    return ax
