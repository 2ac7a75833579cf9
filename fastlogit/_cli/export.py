"""`fastlogit export`."""

import os
from argparse import Namespace

import numpy as np

from fastlogit._cli import paths, report
from fastlogit._model_file.contents import read_model, write_model


def run_command(args: Namespace) -> None:
    contents = read_model(args.model, resumable=False)
    paths.require_model_name(args.output, "OUTPUT")
    if paths.is_same_path(args.model, args.output):
        raise ValueError(f"refusing to overwrite {args.model}, which would lose its training state")
    paths.require_replaceable_model(args.output)
    write_model(args.output, contents, predict_only=True)
    summary = {
        "model": contents.kind,
        "nonzero_features": np.count_nonzero(contents.weights[1:].any(axis=1)),
        "bytes": os.path.getsize(args.output),
    }
    report.print_result(summary, args.json)
