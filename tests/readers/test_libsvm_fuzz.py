"""Random files, valid and corrupted, against a reference parser in Python."""

import io
import itertools
import math
import random
import re

import pytest

from fastlogit._io.libsvm.options import ReadOptions
from fastlogit._io.libsvm.partitions import PARTITION_BYTES
from fastlogit._io.libsvm.reading import read_all_rows, read_chunks


def parse_number(token, convert, minimum, maximum):
    if not (re.fullmatch(rb"[-+.\deE]+", token) and minimum <= convert(token) <= maximum):
        raise ValueError
    return convert(token)


def parse_real(token):
    return parse_number(token, float, -1.7976931348623157e308, 1.7976931348623157e308)


def parse_column(token, options):
    if not options.hashed:
        last = 2**63 - 1 if options.drop_extra_columns else options.max_column_count - 1
        return (
            parse_number(token, int, options.one_based, last + options.one_based)
            - options.one_based
        )
    mixed = (parse_number(token, int, -(2**63), 2**64 - 1) + 0x9E3779B97F4A7C15) % 2**64
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB % 2**64
    return (mixed ^ mixed >> 31) * options.n_features >> 64


def parse_reference_row(tokens, options):
    label = weight = qid = None
    if options.has_labels:
        label, *rest = map(parse_real, tokens.pop(0).split(b":", options.has_weights))
        weight = [*rest, 1.0][0] if options.has_weights else None
    if tokens and tokens[0].startswith(b"qid:"):
        qid = parse_number(tokens.pop(0)[4:], int, -(2**63), 2**63 - 1)
    entries = {}
    for index, value in (token.split(b":") for token in tokens):
        column = parse_column(index, options)
        value = parse_real(value)
        if column in entries and not (options.sum_duplicates or options.hashed):
            raise ValueError
        if column < options.max_column_count:
            entries[column] = entries.get(column, 0) + value
    is_finite = all(map(math.isfinite, entries.values()))
    if not is_finite or (weight or 0) < 0 or (options.return_qid and qid is None):
        raise ValueError
    return sorted(entries.items()), label, weight, qid if options.return_qid else None


def parse_reference(text, options):
    """The rows, each ending in its line's number, or the number of the first invalid line."""
    rows = []
    for line, content in enumerate(text.splitlines(), 1):
        words = re.findall(rb"[^ \t]+", content.removeprefix(b"\xef\xbb\xbf"))
        if tokens := list(itertools.takewhile(lambda word: not word.startswith(b"#"), words)):
            try:
                rows.append((*parse_reference_row(tokens, options), line))
            except ValueError:
                return line
    return rows


def draw_options(rng):
    hashed = rng.random() < 0.3
    has_labels = rng.random() < 0.8
    n_features = rng.choice([50, 10**6] if hashed else [None, 10**6])
    return ReadOptions(
        n_features=n_features,
        hashed=hashed,
        one_based=not hashed and rng.random() < 0.3,
        drop_extra_columns=bool(n_features) and rng.random() < 0.5,
        sum_duplicates=rng.random() < 0.5,
        has_labels=has_labels,
        has_weights=has_labels and rng.random() < 0.3,
        return_qid=rng.random() < 0.2,
    )


def draw_value(rng):
    value = rng.gauss(0, 1) * 10 ** rng.randint(-6, 6)
    return rng.choice(["1", "1", "7", "+1", "0", "12", repr(value), f"{value:g}", f"{value:.22f}"])


def draw_line(rng, options):
    tokens = [draw_value(rng)] * options.has_labels
    if options.has_weights and rng.random() < 0.8:
        tokens[0] += f":{rng.random():.2}"
    if options.return_qid or rng.random() < 0.1:
        tokens.append(f"qid:{rng.randint(-9, 2 ** rng.randint(1, 62))}")
    bits = 64 if options.hashed else 24 if options.drop_extra_columns else 19
    indices = [rng.randrange(1, 2 ** rng.randint(1, bits)) for _ in range(rng.choice([0, 1, 4, 9]))]
    indices += rng.sample(range(1, 400), rng.choice([0] * 20 + [70, 150]))
    if not options.sum_duplicates:
        indices = list(dict.fromkeys(indices))
    if rng.random() < 0.5:
        indices.sort()
    tokens += [f"{index}:{draw_value(rng)}" for index in indices]
    start = rng.choice([""] * 8 + [" ", "\ufeff", "\n", "# a:b\n"])
    end = rng.choice(["", "", " ", "\t#", " # é 1:1"]) + rng.choice(["\n", "\n", "\r\n", "\r"])
    return start + rng.choice([" ", " ", "\t", "  "]).join(tokens) + end


def corrupt(rng, text):
    position = rng.randint(0, len(text))
    inserts = [bytes([byte]) for byte in b"0159::  \t\r\n#+-.eE,_/;\0\xff"] + [b"", b"9" * 12]
    return (
        text[:position]
        + rng.choice([*inserts, b"qid:", b"nan"])
        + text[position + rng.randint(0, 2) :]
    )


def to_lists(rows):
    X = rows.X
    per_row = rows.y, rows.weight, rows.qid, rows.lines
    entries = list(zip(X.indices.tolist(), X.data.tolist(), strict=True))
    return [
        (entries[X.indptr[k] : X.indptr[k + 1]], *(a if a is None else a[k] for a in per_row))
        for k in range(X.shape[0])
    ]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_matches_reference_parser(seed):
    rng = random.Random(seed)
    error_count = 0
    for _ in range(250):
        options = draw_options(rng)
        text = "".join(draw_line(rng, options) for _ in range(rng.randint(0, 12))).encode()
        for _ in range(rng.choice([0, 1, 1, 3])):
            text = corrupt(rng, text)
        # After this comment, a boundary between two partitions falls at a random byte of the text.
        comment = b"#" * (PARTITION_BYTES - 1 - rng.randint(0, len(text))) + b"\n"
        padded_file = io.BytesIO(comment + text)
        text = b"#\n" + text
        chunks = read_chunks(io.BytesIO(text), options, rng.choice([3, 50, 1000]) + len(text) // 40)
        expected = parse_reference(text, options)
        if isinstance(expected, int):
            error_count += 1
            with pytest.raises(ValueError, match=f"^the stream, line {expected}: "):
                read_all_rows(padded_file, options)
            with pytest.raises(ValueError, match=f"^the stream, line {expected}: "):
                list(chunks)
            continue
        assert [row for chunk in chunks for row in to_lists(chunk.rows)] == expected, text
        all_rows = read_all_rows(padded_file, options)
        assert to_lists(all_rows) == [(*row[:-1], None) for row in expected], text
        last = max((column for entries, *_ in expected for column, _ in entries), default=-1)
        assert all_rows.X.shape[1] == (options.n_features or last + 1)
    assert 40 < error_count < 170
