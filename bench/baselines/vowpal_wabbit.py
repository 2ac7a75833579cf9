"""A click log in Vowpal Wabbit's text format, binned beforehand, and its command lines."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

HASH_BITS = 22
LEARNING_RATES = (0.1, 0.2, 0.5)  # its default is 0.5
# Only the columns of the planted crosses need namespaces of their own.
NAMESPACES = {"C1": "a", "C2": "b", "C3": "c", "C4": "d"}
CROSS_OPTIONS = ("-q", "ab", "-q", "cd")


def _format_tokens(name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    """A count is replaced by its half-octave bin. A missing value is a level."""
    if pa.types.is_integer(column.type):
        column = pc.floor(pc.multiply(pc.log2(pc.add(column, 1)), 2))
    prefix = f"|{NAMESPACES[name]} " if name in NAMESPACES else f"{name}="
    return pc.binary_join_element_wise(prefix, column.cast(pa.string()).fill_null("_"), "")


def write_click_log(table: pa.Table, path) -> None:
    names = sorted(table.column_names[1:], key=lambda name: name in NAMESPACES)
    with open(path, "w") as file:
        for batch in table.to_batches(100_000):
            labels = pa.array(np.where(batch["click"], "1 |", "-1 |"))
            tokens = (_format_tokens(name, batch[name]) for name in names)
            lines = pc.binary_join_element_wise(labels, *tokens, " ")
            file.writelines(f"{line}\n" for line in lines.to_pylist())


def get_train_arguments(data_path, model_path, learning_rate: float, has_crosses: bool) -> list:
    options = ["-b", HASH_BITS, "-l", learning_rate, "--loss_function=logistic", "--quiet"]
    crosses = CROSS_OPTIONS if has_crosses else ()
    return ["-m", "vowpalwabbit", "-d", data_path, "-f", model_path, *options, *crosses]


def get_predict_arguments(data_path, model_path, logits_path) -> list:
    options = ["-t", "-p", logits_path, "--quiet"]
    return ["-m", "vowpalwabbit", "-d", data_path, "-i", model_path, *options]
