"""Checks of the paths in a command's arguments, so that no output destroys a file."""

import os
import stat
import sys
from argparse import Namespace

from fastlogit._model_file import archive, atomic


def list_data_files(args: Namespace) -> list[str]:
    return [path for name in ("files", "validation") for path in vars(args).get(name) or []]


def require_separate_stdout(args: Namespace) -> None:
    if sys.stdout is None:
        raise ValueError("standard output is closed")
    output_status = os.fstat(1)
    if not stat.S_ISREG(output_status.st_mode):
        return
    paths = [vars(args).get(name) for name in ("model", "init_model", "plot", "output")]
    for path in filter(None, [*paths, *list_data_files(args)]):
        source = 0 if path == "-" else path
        if os.path.exists(source) and os.path.samestat(os.stat(source), output_status):
            raise ValueError(f"standard output is redirected to {path}, which this command uses")


def require_model_name(path: str, argument_name: str) -> None:
    if path == "-":
        raise ValueError(f"{argument_name} needs a file name: a model cannot go to standard output")
    if not os.path.basename(path):
        raise ValueError(f"{argument_name} needs a file name, got {path!r}")


def require_replaceable_model(path: str | os.PathLike) -> None:
    atomic.require_replaceable(path)
    if os.path.exists(path) and os.path.getsize(path) and not archive.is_model_file(path):
        raise ValueError(f"refusing to overwrite {path}, which is not a fastlogit model file")


def is_same_path(first: str | os.PathLike, second: str | os.PathLike) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)


def require_not_data_file(path: str | os.PathLike, args: Namespace) -> None:
    """An empty data file passes the checks of an output's contents."""
    if any(is_same_path(path, data_path) for data_path in list_data_files(args)):
        raise ValueError(f"refusing to overwrite {path}, which is among the data files")
