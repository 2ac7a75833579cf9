"""Reading CSV, TSV and Parquet files as people save them."""

import bz2
import gzip
import io
import lzma

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal

import fastlogit as fl
from fastlogit._io.tables.options import ColumnRoles, TableOptions, is_table_path
from fastlogit._io.tables.reader import TableReader
from fastlogit._tables.inference import EncoderSettings, infer_schema

TEXT = "click,site,price\n1,é,0.5\n0,00123,\n1,b c,12.25\n"
COLUMNS = {"site": ["é", "00123", "b c"], "price": [0.5, None, 12.25]}
SMALL_CHUNK_BYTES = 2**16


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="a.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return write_content


def read_chunks(paths, roles=None, settings=None, **options):
    reader = TableReader(paths, TableOptions(**options), roles or ColumnRoles("click"))
    settings = settings or EncoderSettings()
    schema = infer_schema(reader.read_sample(settings), settings)
    return list(reader.read_chunks(schema, SMALL_CHUNK_BYTES))


def assert_encodes(chunks, table):
    expected = fl.TableEncoder().fit_transform(table)
    assert abs(sp.vstack([chunk.X.copy() for chunk in chunks]) - expected).max() == 0


def serialize_parquet(table, **options):
    pyarrow.parquet.write_table(table, file := io.BytesIO(), **options)
    return file.getvalue()


VARIANTS = {
    "plain": (TEXT, {}, [2, 3, 4]),
    "bom_crlf": ("\ufeff" + TEXT.replace("\n", "\r\n"), {}, [2, 3, 4]),
    "cr": (TEXT.replace("\n", "\r"), {}, [2, 3, 4]),
    "no_final_newline": (TEXT.rstrip(), {}, [2, 3, 4]),
    **{name: (TEXT.replace(",", name), {}, [2, 3, 4]) for name in ["\t", ";", "|", ", ", " , "]},
    "other_separator": (TEXT.replace(",", "^"), {"separator": "^"}, [2, 3, 4]),
    "quoted": ('"' + TEXT.replace(",", '","').replace("\n", '"\n"')[:-1], {}, [2, 3, 4]),
    "spaced_quotes": (TEXT.replace(",", ", ").replace("b c", '"b c"'), {}, [2, 3, 4]),
    "index_column": (TEXT.replace("\n", "\n7,")[:-2].replace("click", ",click"), {}, [2, 3, 4]),
    "trailing_separator": (TEXT.replace("\n", ",\n"), {}, [2, 3, 4]),
    "title": ('click\n"Monday,\nall sites",,\n\n' + TEXT, {}, [6, 7, 8]),
    "empty_rows": (TEXT.replace("0.5\n", "0.5\n\n,,\n  \n") + "\n,\n", {}, [2, 6, 7]),
    "no_header": (TEXT[17:], {"column_names": ["click", "site", "price"]}, [1, 2, 3]),
    "decimal_comma": (TEXT.replace(",", ";").replace(".", ","), {"decimal": ","}, [2, 3, 4]),
    "utf16": (TEXT.encode("utf-16"), {"encoding": "utf-16"}, [2, 3, 4]),
    "cp1252": (TEXT.encode("cp1252"), {"encoding": "cp1252"}, [2, 3, 4]),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_dialects_give_the_same_rows(write_file, name):
    content, options, lines = VARIANTS[name]
    chunks = read_chunks(write_file(content), **options)
    assert_encodes(chunks, COLUMNS)
    assert np.concatenate([chunk.labels.numbers for chunk in chunks]).tolist() == [1, 0, 1]
    assert np.concatenate([chunk.lines for chunk in chunks]).tolist() == lines


def test_default_column_names_imply_no_header(write_file):
    (chunk,) = read_chunks(write_file("25, a, <=50K\n38, b, >50K\n"), ColumnRoles("column_3"))
    assert_encodes([chunk], {"column_1": [25, 38], "column_2": ["a", "b"]})
    assert [chunk.labels.names[code] for code in chunk.labels.codes] == ["<=50K", ">50K"]


@pytest.fixture(scope="module")
def large_table():
    rng = np.random.default_rng(0)
    notes = ["plain", 'has "quotes"', "two\nlines", "a,b", "ends\n", None]
    return pa.table(
        {
            "click": rng.integers(0, 2, 12_000).astype(np.int8),
            "note": rng.choice(np.array(notes), 12_000),
            "count": pa.array(rng.poisson(9, 12_000), mask=rng.random(12_000) < 0.1),
            "user": [f"u{value:x}" for value in rng.integers(0, 2**40, 12_000)],
        }
    )


@pytest.mark.parametrize("thread_count", [1, 2])
@pytest.mark.parametrize(
    "name", ["a.csv", "a.csv.gz", "stream", "a.parquet", "a.parquet.gz", "a.pq.bz2"]
)
def test_formats_and_chunks_give_the_same_rows(write_file, large_table, name, thread_count):
    pyarrow.csv.write_csv(large_table, text := io.BytesIO())
    content = (
        text.getvalue() if "csv" in name else serialize_parquet(large_table, row_group_size=5000)
    )
    compress = {"a.csv.gz": lambda data: gzip.compress(data, 1), "a.pq.bz2": bz2.compress}
    path = io.BytesIO(text.getvalue())
    if name != "stream":
        path = write_file(compress.get(name, bytes)(content), name)
    with fl.config_context(threads=thread_count):
        chunks = read_chunks(path)
    assert len(chunks) > 1 or name == "stream"
    assert_encodes(chunks, large_table.drop_columns("click"))
    labels = np.concatenate([chunk.labels.numbers for chunk in chunks])
    assert_array_equal(labels, large_table["click"])
    line_count = text.getvalue().count(b"\n") - (large_table["note"][-1].as_py() or "").count("\n")
    assert chunks[-1].lines[-1] == (line_count if chunks[0].unit == "line" else 12_000)
    assert chunks[-1].total_bytes in (None, chunks[-1].bytes_read)


def test_files_may_differ_in_format_and_column_order(write_file):
    parquet = serialize_parquet(pa.table({**COLUMNS, "extra": [[1]] * 3, "click": [True] * 3}))
    paths = [
        write_file("click,site,price\n", "header.csv"),
        write_file(lzma.compress(TEXT.encode()), "a.csv.xz"),
        write_file("", "empty.csv"),
        write_file(parquet, "b.parquet"),
    ]
    assert all(map(is_table_path, paths)) and not is_table_path("a.svm.gz")
    assert_encodes(read_chunks(paths), {name: values * 2 for name, values in COLUMNS.items()})


def test_literal_quote_does_not_stop_chunking(write_file):
    chunks = read_chunks(write_file('click,item\n1,5" disk\n' + f"0,{'x' * 200}\n" * 12_000))
    assert sum(chunk.lines.size for chunk in chunks) == 12_001
    assert max(chunk.lines.size for chunk in chunks) < 6000


def test_role_columns_are_not_features(write_file):
    path = write_file("id,click,w,shift,site\n007,1,2,-0.5,a\n,0.25,0,1e-1,b\n")
    (chunk,) = read_chunks(path, ColumnRoles("click", "w", "shift", ("id",)))
    assert_encodes([chunk], {"site": ["a", "b"]})
    assert chunk.labels.numbers.tolist() == [1, 0.25]
    assert chunk.weight.tolist() == [2, 0]
    assert chunk.offset.tolist() == [-0.5, 0.1]
    assert chunk.ids[0].to_pylist() == ["007", ""]


@pytest.mark.parametrize(
    "content, options, message",
    [
        ("", {}, "there are no rows in .*a.csv"),
        (TEXT.replace("click", "Click"), {}, "no column 'click'; its columns are 'Click', 'site'"),
        (TEXT[17:], {}, "pass header=False"),
        (TEXT.replace("price", "site"), {}, "2 columns named 'site'"),
        ("1,a,2\n0,b,3\n" + TEXT, {}, "line 3: the header follows 2 rows of data"),
        ("\n" * 60 + TEXT, {}, "starts with 50 empty rows"),
        (serialize_parquet(pa.table({"click": [1], "tags": [[1]]})), {}, "'tags' has type list"),
        (TEXT + "1,a\n", {}, "a.csv, line 5: the row has 2 fields, expected 3"),
        (TEXT + '1,"a\nb",1\n\n1,a,1,1\n', {}, "line 8: the row has 4 fields"),
        ('click,site\n1,a\n0,"b\n1,c\n', {}, "line 3: a quote is not closed"),
        (TEXT + ",a,1\n", {}, "line 5: column 'click' has no value, expected a label"),
        ("click,site\n+,a\n-,b\n", {}, "line 3: column 'click' has '-', .* are missing values"),
        (TEXT.encode("cp1252"), {}, "line 2 is not utf-8 text .* pass its encoding"),
        (TEXT.encode("utf-16"), {}, "line 1 is not utf-8 text"),
        (TEXT, {"encoding": "ascii"}, "a.csv is not ascii text"),
        (TEXT, {"encoding": "hex"}, "encoding='hex' is no text encoding"),
        (TEXT, {"separator": "ab"}, "separator must be one ASCII character"),
        (TEXT.replace(",", ";").replace(".", ","), {}, "'0,5'; .* decimal=','"),
        ("click;price\n1;1,5\n0;1.234\n", {"decimal": ","}, "line 3: .* point is ambiguous"),
        ("click,site\n1," + "a" * 2**22, {}, "line 2: a row is longer than 1048576 bytes"),
        (b"PAR1 truncated", {}, "a.csv cannot be read as Parquet"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_invalid_file_is_rejected(write_file, content, options, message):
    with pytest.raises(ValueError, match=message):
        read_chunks(write_file(content), **options)


def test_errors_after_the_sample_name_their_location(write_file):
    valid = "click,count,w\n" + "1,5,1\n0,6,1\n" * 11_000
    roles = ColumnRoles("click", "w")
    with fl.config_context(threads=2):
        with pytest.raises(ValueError, match="line 22002: column 'count' is numeric, .* 'many'"):
            read_chunks(write_file(valid + "1,many,1\n"), roles)
        with pytest.raises(ValueError, match="line 22002: column 'w' has '-1'"):
            read_chunks(write_file(valid + "1,1,-1\n"), roles)
        with pytest.raises(ValueError, match="b.csv has no column 'count'"):
            read_chunks([write_file(valid), write_file("click,w\n1,1\n", "b.csv")], roles)
    with pytest.raises(ValueError, match="'click' is the label"):
        read_chunks(write_file(TEXT), settings=EncoderSettings(crosses=["click:site"]))
