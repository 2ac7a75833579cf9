"""Runs Python in a child process that imports this copy of fastlogit."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import fastlogit as fl


def run_python(*arguments: Any, cwd: Path | None = None, **variables: str) -> str:
    """Return the child's standard output. It inherits this process's backend and thread count."""
    runtime = fl.runtime_info()
    search_path = [str(Path(fl.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
        "FASTLOGIT_BACKEND": runtime["backend"],
        "FASTLOGIT_NUM_THREADS": str(runtime["threads"]),
        **variables,
    }
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, env=environment, cwd=cwd, text=True)
