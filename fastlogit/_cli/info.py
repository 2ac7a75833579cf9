"""`fastlogit info`. It builds no estimator, which would import scikit-learn and Numba."""

from argparse import Namespace

import numpy as np

from fastlogit import _migrations
from fastlogit._cli import report
from fastlogit._matrices.dataset import get_logit_count
from fastlogit._model_file import archive
from fastlogit._model_file.contents import read_model


def run_command(args: Namespace) -> None:
    with archive.open_archive(args.model) as file:
        corrupt_name = file.zip_file.testzip()
        archive.check_condition(
            corrupt_name is None, f"its member {corrupt_name!r} fails its checksum"
        )
        format_version = file.header["format_version"]
        trained_row_count = _migrations.get_trained_row_count(file.header)
    model = read_model(args.model, resumable=False)
    attributes = model.attributes
    linear_weights = model.weights[:, : get_logit_count(len(attributes["classes_"]))]
    summary = {
        "model": model.kind,
        "format_version": format_version,
        "classes": attributes["classes_"],
        "columns": attributes["n_features_in_"],
        "nonzero_weights": np.count_nonzero(linear_weights[1:]),
        "intercept": linear_weights[0],
        "rows_trained_on": trained_row_count,
        "training_loss": [None, *attributes.get("loss_history_", ())][-1],
        "reading": attributes.get("read_options_", attributes.get("table_columns_")),
        "encoding": None if model.schema is None else "; ".join(model.schema.describe()),
        "settings": model.settings,
    }
    report.print_result(summary, args.json)
