"""The flags and their help. A flag that sets a library parameter has its name as `dest`.

Checkpoints store the `dest` names and values of `train`, so a new flag must default to None.
"""

import argparse
from collections.abc import Callable
from typing import Any, NoReturn

from fastlogit._cli import argument_types as types
from fastlogit._io.errors import Option

MODEL_KINDS = {"sgd": "LogisticSGD", "fm": "FMClassifier", "exact": "LogisticRegression"}
DEFAULT_BUFFER_MB = 512
DEFAULT_CHECKPOINT_SECONDS = 60

_EXAMPLES = """examples:
  fastlogit train monday.csv --label click --cross site:ad --model clicks.fl
  fastlogit train tuesday.csv.gz --init-model clicks.fl --model clicks.fl
  fastlogit evaluate wednesday.parquet --model clicks.fl --json
  fastlogit predict wednesday.parquet --model clicks.fl --id request > probabilities.csv
  fastlogit export clicks.fl serving.fl
  fastlogit train rows.svm --model other.fl"""

AddFlag = Callable[..., Any]


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _add_json_flag(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print the result as JSON")


def _add_libsvm_flags(add: AddFlag) -> None:
    add("--one-based", action="store_true", help="index 1 is column 0; by default it is column 1")
    add("--hashed", action="store_true", help="indices are 64-bit ids, hashed into --n-features")
    add("--sum-duplicates", action="store_true", help="sum the values of a repeated index")
    add(
        "--zero-based",
        action="store_true",
        default=None,
        help="index 0 is column 0; for a model saved from Python, if the files do not show it",
    )
    add("--weights", action="store_true", help="rows start with label:weight")


def _add_role_flags(add: AddFlag) -> None:
    add("--label", metavar="COLUMN", help="the column of labels; the model stores its name")
    add("--weight-column", metavar="COLUMN", help="the column of row weights")


def _add_table_format_flags(add: AddFlag) -> None:
    add("--offset-column", metavar="COLUMN", help="a column to add to each row's logit")
    add(
        "--separator",
        type=types.parse_separator,
        metavar="CHAR",
        help="one character, or tab; by default the one of , tab ; | that gives the columns",
    )
    add(
        "--no-header",
        dest="header",
        action="store_false",
        default=None,
        help="the first line is data, and the columns are column_1, column_2, ...",
    )
    add(
        "--column-names",
        type=types.parse_names,
        metavar="NAMES",
        help="comma-separated names for the columns of a file without a header",
    )
    add("--decimal", choices=(".", ","), metavar="CHAR", help="the decimal mark: . or ,")
    add("--encoding", metavar="NAME", help="of the text (default: utf-8)")


def _add_encoder_flags(add: AddFlag) -> None:
    names: dict[str, Any] = {"action": "extend", "type": types.parse_names, "metavar": "COLUMNS"}
    add("--categorical", **names, help="hash these columns' values, also if they are numbers")
    add(
        "--numeric",
        **names | {"type": types.parse_numeric_columns},
        help="treat these columns as quantities; write NAME=bins, NAME=linear or NAME=log to "
        "choose the transform",
    )
    add("--drop", **names, help="ignore these columns")
    add(
        "--cross",
        dest="crosses",
        **names | {"metavar": "A:B"},
        help="add a feature for each combination of these columns' values",
    )


def _add_model_flags(add: AddFlag) -> None:
    add(
        "--type",
        choices=MODEL_KINDS,
        help="sgd: linear, streamed (the default); fm: factorization machine, streamed; "
        "exact: linear, solved to the optimum in memory",
    )
    add(
        "--multiclass",
        action="store_true",
        default=None,
        help="allow more than two classes (sgd, exact)",
    )
    add(
        "--alpha",
        type=types.allow_auto(types.FINITE_NON_NEGATIVE),
        help="penalty strength for the mean loss (sgd, fm; default: auto, chosen by held-out loss)",
    )
    add(
        "--C",
        "-C",
        type=types.NON_NEGATIVE,
        help="inverse penalty strength, inf for none (exact; default: 1.0)",
    )
    add(
        "--l1-ratio",
        type=types.FRACTION,
        metavar="R",
        help="the L1 fraction of the penalty (default: 0.0)",
    )
    add(
        "--no-intercept",
        dest="fit_intercept",
        action="store_false",
        default=None,
        help="fix the intercept at 0",
    )
    add(
        "--class-weight",
        type=types.parse_class_weight,
        metavar="W",
        help="balanced, or pairs such as 0:1,1:5; for label -1 write --class-weight=-1:5",
    )
    add(
        "--factors",
        dest="n_factors",
        type=types.COUNT,
        metavar="K",
        help="latent factors per feature (fm; default: 8)",
    )
    add(
        "--factor-alpha",
        type=types.allow_auto(types.FINITE_NON_NEGATIVE),
        metavar="A",
        help="the factors' penalty strength (fm; default: auto)",
    )
    add(
        "--tol",
        type=types.FINITE_NON_NEGATIVE,
        help="stopping tolerance; sgd and fm stop after 3 epochs with a smaller relative decrease",
    )


def _add_streaming_flags(add: AddFlag) -> None:
    add(
        "--epochs",
        type=types.COUNT,
        metavar="N",
        help="passes over the data; by default until the loss converges, or 1 with --init-model",
    )
    add("--init-model", metavar="MODEL", help="warm start from this model of any type")
    add(
        "--validation",
        action="append",
        metavar="FILE",
        help="stop early by this file's loss, and keep the best epoch; may be repeated",
    )
    add(
        "--validation-offset",
        type=types.FINITE,
        metavar="X",
        help="for that file (default: --offset)",
    )
    add("--plot", metavar="IMAGE", help="draw the learning curve to a .png, .svg or .pdf file")
    add("--optimizer", choices=("ftrl", "adagrad", "adam", "sgd"), help="default: ftrl")
    add(
        "--learning-rate",
        type=types.allow_auto(types.POSITIVE),
        metavar="RATE",
        help="default: auto",
    )
    add("--batch-size", type=types.allow_auto(types.COUNT), metavar="ROWS", help="default: auto")
    add(
        "--half-life",
        type=types.POSITIVE,
        metavar="ROWS",
        help="a row's weight halves after this many later rows; by default weights do not decay",
    )
    add(
        "--seed",
        type=types.create_integer_type(0, 2**32 - 1),
        metavar="N",
        help="of all shuffling (default: 0)",
    )
    add(
        "--no-shuffle",
        dest="shuffle",
        action="store_false",
        default=None,
        help="train on the rows in the order of the files",
    )
    add(
        "--buffer-mb",
        type=types.create_integer_type(1, 2**15),
        metavar="MB",
        help=f"memory for rows, in addition to the model (default: {DEFAULT_BUFFER_MB})",
    )
    add(
        "--temp-dir",
        metavar="DIR",
        help="for rows that exceed the buffer (default: MODEL's directory)",
    )
    add(
        "--checkpoint-every",
        type=types.NON_NEGATIVE,
        metavar="SECONDS",
        help="write MODEL.checkpoint this often, inf for never "
        f"(default: {DEFAULT_CHECKPOINT_SECONDS})",
    )
    add(
        "--resume",
        action="store_true",
        default=None,
        help="resume from the checkpoint, if there is one; files and flags must be unchanged",
    )


def _list_flags(add_flags: Callable[[AddFlag], None]) -> dict[str, str]:
    """Map the `dest` of each flag of a group to its spelling."""
    flags = {}

    def record_flag(flag: str, *_: str, **settings: Any) -> None:
        flags[settings.get("dest", flag[2:].replace("-", "_"))] = flag

    add_flags(record_flag)
    return flags


MODEL_FLAGS = _list_flags(_add_model_flags)
STREAMING_FLAGS = _list_flags(_add_streaming_flags)
LIBSVM_FLAGS = _list_flags(_add_libsvm_flags) | {
    "drop_extra_columns": "--drop-extra-columns",
    "no_labels": "--no-labels",
}
ENCODER_FLAGS = _list_flags(_add_encoder_flags)
TABLE_FLAGS = {
    **_list_flags(_add_role_flags),
    **_list_flags(_add_table_format_flags),
    **ENCODER_FLAGS,
    "ids": "--id",
}
_SPELLINGS = {
    **MODEL_FLAGS,
    **STREAMING_FLAGS,
    **TABLE_FLAGS,
    "has_labels": "--no-labels (predict only)",
    "has_weights": "--weights",
}


def format_option(option: Option) -> str:
    """The flag that sets a parameter of the library, with its value."""
    flag = _SPELLINGS.get(option.name, f"--{option.name.replace('_', '-')}")
    if option.value is None or isinstance(option.value, bool):
        return flag
    values = option.value if isinstance(option.value, list | tuple) else [option.value]
    text = ",".join(map(str, values))
    return f"{flag} {text if text[:1].isalnum() and ' ' not in text else repr(text)}"


def _add_data_command(
    commands: Any, name: str, summary: str, model_help: str
) -> tuple[argparse.ArgumentParser, AddFlag, AddFlag]:
    """Return the subcommand, and the functions that add a flag for tables and for LIBSVM text."""
    command = commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        usage="%(prog)s FILE... --model MODEL [options]",
    )
    add = command.add_argument
    add(
        "files",
        nargs="+",
        metavar="FILE",
        help="CSV, TSV or Parquet, with --label or a model that was trained on a table; otherwise "
        "LIBSVM text. .gz, .bz2 and .xz are decompressed, and - is standard input",
    )
    add("--model", required=True, help=model_help)
    add(
        "--offset",
        type=types.FINITE,
        metavar="X",
        help="add X to each row's logit. If one negative in k was kept, train with X = ln k, and "
        "the model predicts true rates with no offset",
    )
    add(
        "--n-features",
        type=types.COUNT,
        metavar="N",
        help="the size of the hash space, or the number of LIBSVM columns; the model stores it",
    )
    add("--threads", type=types.COUNT, metavar="N", help="default: every CPU that is allowed")
    add("--quiet", "-q", action="store_true", help="show no progress on standard error")
    add_table_flag = command.add_argument_group("tables").add_argument
    if name != "predict":
        _add_role_flags(add_table_flag)
    _add_table_format_flags(add_table_flag)
    add_libsvm_flag = command.add_argument_group(
        "LIBSVM text", "A model stores the first four, and rejects flags that conflict with them."
    ).add_argument
    _add_libsvm_flags(add_libsvm_flag)
    return command, add_table_flag, add_libsvm_flag


def _add_train_command(commands: Any) -> None:
    model_help = "the file to write; it is replaced only on success"
    command, _, add_libsvm_flag = _add_data_command(commands, "train", "fit a model", model_help)
    add_libsvm_flag(
        "--drop-extra-columns", action="store_true", help="ignore indices past --n-features"
    )
    _add_json_flag(command)
    description = "Each takes a comma-separated list, and may be repeated. The model stores them."
    _add_encoder_flags(command.add_argument_group("table encoding", description).add_argument)
    _add_model_flags(command.add_argument_group("model").add_argument)
    _add_streaming_flags(command.add_argument_group("streaming (sgd, fm)").add_argument)


def _add_scoring_commands(commands: Any) -> None:
    summary = "print each row's probability of the last class, or of each of over two classes"
    _, add_table_flag, add_libsvm_flag = _add_data_command(
        commands, "predict", summary, "the model to use"
    )
    add_table_flag(
        "--id",
        dest="ids",
        action="extend",
        type=types.parse_names,
        metavar="COLUMNS",
        help="write CSV with a header, and these columns before the probabilities",
    )
    add_libsvm_flag("--no-labels", action="store_true", help="rows start with their entries")

    summary = "print a model's log loss, AUC, accuracy and calibration"
    command = _add_data_command(commands, "evaluate", summary, "the model to use")[0]
    command.add_argument(
        "--plot", metavar="IMAGE", help="draw the calibration curve to a .png, .svg or .pdf file"
    )
    _add_json_flag(command)


def _add_model_commands(commands: Any) -> None:
    export = commands.add_parser(
        "export",
        help="write a model's nonzero coefficients only, for serving",
        description="Write a model without its training state. The copy can only predict.",
    )
    export.add_argument("model", metavar="MODEL")
    export.add_argument("output", metavar="OUTPUT")
    _add_json_flag(export)

    info = commands.add_parser("info", help="describe a model", description="Describe a model.")
    model = info.add_mutually_exclusive_group(required=True)
    model.add_argument("model", nargs="?", metavar="MODEL", default=argparse.SUPPRESS)
    model.add_argument("--model", default=argparse.SUPPRESS, help="the same, as a flag")
    _add_json_flag(info)


def create_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="fastlogit",
        description="Train and use logistic models on CSV, TSV, Parquet and LIBSVM files.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _add_train_command(commands)
    _add_scoring_commands(commands)
    _add_model_commands(commands)
    return parser
