"""Turns the parser's error code and position into an exception."""

import re

from fastlogit._io.errors import LibsvmSyntaxError, Option
from fastlogit._io.libsvm import parser, partitions
from fastlogit._io.libsvm.blocks import Block
from fastlogit._io.libsvm.options import ReadOptions

_MAX_QUOTED_BYTES = 60
_TOKEN = re.compile(rb"[^ \t]+")
_ROW_END = re.compile(rb"[\r\n]|[ \t]#")
_INDEX = re.compile(rb"(?P<sign>[+-]?)0*(?P<digits>[1-9]\d*|0):")
# Control bytes, UTF-16 byte-order marks, and the magic numbers of bzip2 and xz.
_BINARY_DATA = re.compile(rb"[\x00-\x08\x1f]|^(?:\xff\xfe|\xfe\xff|BZh\d|\xfd7z)")
_NO_LABELS = Option("has_labels", False)
_HASHED = Option("hashed", True)

_MessageParts = list[str | Option]


def raise_first_error(block: Block, options: ReadOptions) -> None:
    """Raise for the first error that the parser found in the block, if any."""
    failed = block.partition_table[:, partitions.ERROR_CODE].nonzero()[0]
    if not len(failed):
        return
    partition = block.partition_table[failed[0]].tolist()
    position = partition[partitions.ERROR_POSITION]
    # With the extra byte, a position at the start of a line counts that line too.
    text_before = block.text[partition[partitions.BEGIN] : position].tobytes() + b"."
    line = block.first_line + partition[partitions.LINES_BEFORE] + len(text_before.splitlines()) - 1
    text_after = block.text[position : partition[partitions.END]].tobytes()
    row_tail = _ROW_END.split(text_after, maxsplit=1)[0]
    description = _describe_error(partition[partitions.ERROR_CODE], row_tail, options)
    raise LibsvmSyntaxError(f"{block.source}, line {line}: ", *description)


def _describe_error(code: int, row_tail: bytes, options: ReadOptions) -> _MessageParts:
    """`row_tail` is the row from the error's position on."""
    if code == parser.SUM_OVERFLOW:
        return [f"the sum of the values that share a column overflows {options.dtype}"]
    if code == parser.DUPLICATE_INDEX:
        token = _find_first_duplicate(row_tail)
    else:
        match = _TOKEN.search(row_tail)
        token = match[0] if match else b""
    quoted = repr(token[:_MAX_QUOTED_BYTES].decode(errors="replace"))
    if len(token) > _MAX_QUOTED_BYTES:
        quoted += "..."
    if code == parser.MISSING_QID:
        actual = quoted if token and not token.startswith(b"#") else "the end of the row"
        return [f"return_qid=True needs qid:NUMBER before each row's entries, got {actual}"]
    return [f"{quoted} ", *_describe_token(code, token, options)]


def _find_first_duplicate(entries: bytes) -> bytes:
    seen = set()
    for token in _TOKEN.finditer(entries):
        index = token[0].partition(b":")[0].lstrip(b"+-0")
        if index in seen:
            break
        seen.add(index)
    return token[0]


def _describe_token(code: int, token: bytes, options: ReadOptions) -> _MessageParts:
    if _BINARY_DATA.search(token):
        return [
            "is not ASCII or UTF-8 text; compressed data is read only from a file "
            "whose name ends in .gz, .bz2 or .xz"
        ]
    if code == parser.SPREADSHEET_ERROR:
        return ["is a spreadsheet error value; if it starts a comment, put a space after the '#'"]
    if b"#" in token:
        return ["contains '#': numbers must be finite decimals, and a comment must follow a space"]
    match code:
        case parser.INVALID_LABEL:
            return _describe_label(token, options)
        case parser.INVALID_INDEX:
            return _describe_index(token, options)
        case parser.INVALID_VALUE if token.count(b":") == 2:
            return ["looks like LIBFFM's field:index:value, but LIBSVM has index:value"]
        case parser.INVALID_VALUE:
            return [f"needs a value that is a decimal number, finite in {options.dtype}"]
        case parser.INVALID_WEIGHT:
            return ["needs a weight that is a finite decimal number and not negative"]
        case parser.INVALID_QID:
            return ["needs a qid that is a signed 64-bit integer"]
    return ["repeats an index of its row; pass ", Option("sum_duplicates", True), " to sum them"]


def _describe_label(token: bytes, options: ReadOptions) -> _MessageParts:
    if b"," in token:
        return ["is not one label: LIBSVM text has no multilabel rows, CSV or decimal commas"]
    if token.startswith(b"qid:"):
        return ["is in the label's position; pass ", _NO_LABELS, " if rows have no label"]
    if b":" in token and not options.has_weights:
        return [
            "is in the label's position; pass ",
            Option("has_weights", True),
            " if it is label:weight, or ",
            _NO_LABELS,
            " if rows have no label",
        ]
    return ["is not a label, which must be a finite decimal number"]


def _describe_index(token: bytes, options: ReadOptions) -> _MessageParts:
    index = _INDEX.match(token)
    if token.startswith(b"qid:"):
        return ["must come once in a row, before the entries"]
    if b":" not in token and options.has_labels:
        return ["is not index:value"]
    if b":" not in token:
        return ["is not index:value; omit ", _NO_LABELS, " if it is a label"]
    if not index:
        return ["needs an index that is an integer"]
    if options.hashed:
        return ["has an id that does not fit in 64 bits"]
    if index["digits"] == b"0":
        return ["has index 0, but with ", Option("one_based", True), " indices start at 1"]
    if index["sign"] == b"-":
        return ["has a negative index; pass ", _HASHED, " if indices are ids"]
    max_index = options.max_column_count - 1 + options.first_index
    if options.n_features is None:
        return [
            f"has an index past the limit of {max_index}; pass ",
            Option("n_features"),
            " to allow more columns, and ",
            _HASHED,
            " if indices are ids",
        ]
    if options.drop_extra_columns:
        return ["has an index that does not fit in 63 bits"]
    return [
        f"has an index past {max_index}, the last for ",
        Option("n_features", options.n_features),
        "; pass ",
        Option("drop_extra_columns", True),
        " to ignore such entries",
    ]
