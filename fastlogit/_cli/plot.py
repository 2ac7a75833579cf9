"""Draws the learning curve and the calibration curve."""

import contextlib
import importlib.util
import os
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastlogit._cli import paths
from fastlogit._model_file import atomic

_MAGIC_NUMBERS = {".png": b"\x89PNG", ".svg": b"<?xml", ".pdf": b"%PDF"}


def _get_suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def check_plot_path(args: Namespace) -> None:
    path = args.plot
    if _get_suffix(path) not in _MAGIC_NUMBERS:
        raise ValueError(
            f"--plot needs a name that ends in {', '.join(_MAGIC_NUMBERS)}, got {path}"
        )
    if not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: pip install matplotlib")
    if paths.is_same_path(path, args.model):
        raise ValueError("--plot and --model name the same file")
    paths.require_not_data_file(path, args)
    atomic.require_replaceable(path)
    if os.path.exists(path):
        with open(path, "rb") as file:
            prefix = file.read(8)
        if prefix and not prefix.startswith(_MAGIC_NUMBERS[_get_suffix(path)]):
            raise ValueError(f"--plot would overwrite {path}, which is not an image of that type")


@contextlib.contextmanager
def _create_plot(path: str) -> Iterator[Any]:
    """Provide the axes, and save their figure on exit."""
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    yield axes
    axes.grid(alpha=0.3)
    axes.legend()
    with atomic.open_replacement(path) as file:
        figure.savefig(file, format=_get_suffix(path)[1:], dpi=150)


def draw_learning_curve(
    path: str, curve: list[tuple[int, float]], epoch_rows: int, validation_losses: list[float]
) -> None:
    """`curve` has each buffer's row count and mean loss, and `validation_losses` each epoch's."""
    row_counts, losses = np.transpose(curve)
    with _create_plot(path) as axes:
        axes.plot(row_counts.cumsum() / epoch_rows, losses, marker=".", label="training")
        if validation_losses:
            epochs = np.arange(len(validation_losses)) + 1
            axes.plot(epochs, validation_losses, marker="o", label="validation")
        axes.set(xlabel="epochs", ylabel="log loss", xlim=(0, None))


def draw_calibration_curve(path: str, predicted: np.ndarray, observed: np.ndarray) -> None:
    """The arrays have the mean predicted probability and the observed rate of each bin."""
    with _create_plot(path) as axes:
        axes.axline((0, 0), slope=1, color="gray", linestyle="--", label="perfect calibration")
        axes.plot(predicted, observed, marker="o", label="model")
        limits = 0, min(1.0, 1.05 * max(predicted.max(), observed.max()) or 1.0)
        axes.set(xlabel="predicted probability", ylabel="observed rate", xlim=limits, ylim=limits)
