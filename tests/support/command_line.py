"""A runner and data for the tests of the command line."""

import json
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import scipy.sparse as sp

from fastlogit._cli.main import main
from support.datasets import sample_labels

# For `--type`. With fixed penalties and epochs, it needs no search.
QUICK_FM = "fm --alpha 0.001 --factor-alpha 0.01 --epochs 10"


def read_directory():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


class Shell:
    """Runs `fastlogit` in this process. A command is split at spaces.

    `progress` has the standard error of the last command.
    """

    def __init__(self, capture):
        self._capture = capture

    def run(self, command):
        try:
            status = main(command.split())
        except SystemExit as exit_request:
            status = exit_request.code
        output, self.progress = self._capture.readouterr()
        return status, output

    def __call__(self, command):
        status, output = self.run(command)
        assert status == 0, self.progress
        return output

    def json(self, command):
        return json.loads(self(f"{command} --json"), parse_constant=pytest.fail)

    def predict(self, arguments):
        return np.loadtxt(self(f"predict {arguments}").splitlines())

    def error(self, command):
        """The one line of a command that must fail and change no file."""
        before = read_directory()
        has_progress = not command.startswith(("info", "export"))
        status, output = self.run(f"{command} -q" if has_progress else command)
        assert status != 0 and not output
        assert read_directory() == before
        (line,) = self.progress.splitlines()
        return line


def run_until_checkpoint(shell, command):
    """Interrupt a command once it has written a checkpoint. Return False if it ends first."""
    replace = os.replace

    def replace_and_interrupt(source, target):
        replace(source, target)
        if str(target).endswith(".checkpoint"):
            raise KeyboardInterrupt

    with mock.patch("os.replace", replace_and_interrupt):
        status, _ = shell.run(f"{command} --checkpoint-every 0")
    assert status in (0, 130), shell.progress
    return status == 130


def make_clicks(row_count, n_classes=2, seed=0, n_features=400):
    """Eight one-hot fields, with labels from a planted model that no seed changes."""
    rng = np.random.default_rng(seed)
    levels = n_features // 8
    columns = (levels ** rng.random((row_count, 8))).astype(np.int32) + np.arange(8) * levels
    indices = columns.ravel().astype(np.int32)
    indptr = np.arange(row_count + 1, dtype=np.int32) * 8
    X = sp.csr_array((np.ones(indices.size), indices, indptr), shape=(row_count, n_features))
    z = X @ np.random.default_rng(0).normal(scale=0.5, size=(n_features, n_classes))
    z = z - z.mean(axis=0) - 1.5 * np.arange(n_classes)
    return X, sample_labels(z, rng)


def write_libsvm(name, X, labels, first_index=0):
    entries = list(map("{}:{!r}".format, (X.indices + first_index).tolist(), X.data.tolist()))
    rows = zip(labels, X.indptr.tolist(), X.indptr[1:].tolist(), strict=False)
    Path(name).write_text("".join(f"{y} {' '.join(entries[a:b])}\n" for y, a, b in rows))
