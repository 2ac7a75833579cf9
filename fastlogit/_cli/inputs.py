"""Turns the flags about reading into a job's input."""

import contextlib
import warnings
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from fastlogit._cli import paths
from fastlogit._cli.arguments import ENCODER_FLAGS, LIBSVM_FLAGS, TABLE_FLAGS
from fastlogit._io.errors import LibsvmSyntaxError
from fastlogit._io.tables.options import ColumnRoles, TableOptions, is_table_path
from fastlogit._jobs.inputs import DataInput
from fastlogit._jobs.reporting import Reporter
from fastlogit._model_file.contents import ModelContents


def _get_values(args: Namespace, *names: str) -> dict[str, Any]:
    """Those of these flags that the command has, and that were passed or have a default."""
    return {name: value for name in names if (value := vars(args).get(name)) is not None}


def _create_libsvm_input(args: Namespace, model: ModelContents | None) -> DataInput:
    from fastlogit._jobs.libsvm_input import LibsvmInput, LibsvmRequest

    for name in _get_values(args, *TABLE_FLAGS):
        reason = "needs --label" if model is None else "needs a model that was trained on a table"
        raise ValueError(f"{TABLE_FLAGS[name]} is for CSV, TSV and Parquet files, and {reason}")
    names = "n_features", "one_based", "zero_based", "hashed", "sum_duplicates"
    request = LibsvmRequest(
        **_get_values(args, *names, "drop_extra_columns"),
        has_labels=not vars(args).get("no_labels"),
        has_weights=args.weights,
    )
    return LibsvmInput(args.files, request, model, is_training=args.command == "train")


def _create_table_input(
    args: Namespace, model: ModelContents | None, reporter: Reporter
) -> DataInput:
    from fastlogit._jobs.table_input import TableInput

    for name, flag in LIBSVM_FLAGS.items():
        if vars(args).get(name):
            hint = "; see --weight-column" if name == "weights" else ""
            raise ValueError(f"{flag} is for LIBSVM text, not for tables{hint}")
    stored = {} if model is None else model.attributes.get("table_columns_", {})
    roles = ColumnRoles(offset=args.offset_column, ids=tuple(vars(args).get("ids") or ()))
    if args.command != "predict":
        roles = roles._replace(label=args.label or stored.get("label"), weight=args.weight_column)
        if roles.label is None:
            raise ValueError("the model does not store the name of its label column; pass --label")
    # An omitted flag would otherwise change the result unnoticed.
    for role in ("weight", "offset") if args.command == "train" else ():
        if stored.get(role) and getattr(roles, role) is None:
            warnings.warn(
                f"the initial model was trained with --{role}-column {stored[role]}, "
                "which this command omits",
                stacklevel=1,
            )
    options = TableOptions(
        **_get_values(args, "separator", "header", "column_names", "decimal", "encoding")
    )
    encoder_settings = _get_values(args, "n_features", *ENCODER_FLAGS)
    if "numeric" in encoder_settings:
        encoder_settings["numeric"] = dict(encoder_settings["numeric"])
    return TableInput(args.files, options, roles, encoder_settings, model, reporter)


@contextlib.contextmanager
def open_input(
    args: Namespace, model: ModelContents | None, reporter: Reporter
) -> Iterator[DataInput]:
    """The model decides between tables and LIBSVM text. Without one, --label does."""
    if args.label is not None if model is None else model.schema is not None:
        yield _create_table_input(args, model, reporter)
        return
    try:
        yield _create_libsvm_input(args, model)
    except LibsvmSyntaxError as error:
        if any(map(is_table_path, paths.list_data_files(args))):
            remedy = "pass --label COLUMN" if model is None else "the model must be trained on one"
            error.add_note(f"(The files were read as LIBSVM text. To read a table, {remedy}.)")
        raise
