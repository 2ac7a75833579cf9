"""Reads and encodes a list of tables, in chunks."""

import collections
import contextlib
import functools
import itertools
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from fastlogit._config import config_context, get_active_config
from fastlogit._io.errors import Option, OptionError, create_no_rows_error
from fastlogit._io.shards import Shard, compute_total_size, find_shards
from fastlogit._io.tables import delimited, roles
from fastlogit._io.tables.batches import Batch, PendingBatch
from fastlogit._io.tables.options import ColumnRoles, TableOptions
from fastlogit._tables.columns import convert_to_text, encode_table
from fastlogit._tables.inference import SAMPLE_ROWS, EncoderSettings
from fastlogit._tables.plan import Plan, create_plan
from fastlogit._tables.schema import Schema, check_columns, check_limits

ResultT = TypeVar("ResultT")

CHUNK_BYTES = 2**22
_MIN_CHUNK_BYTES = 2**16
_MAX_WORKERS = 8  # each holds a chunk, and one thread cannot feed more
_PARQUET_MAGIC = b"PAR1"
_INDEX_COLUMNS = ("", "__index_level_0__")  # as pandas writes its index to CSV and to Parquet


class TableChunk(NamedTuple):
    X: Any  # as `EncodedRows.to_csr` returns it
    labels: roles.Labels | None
    weight: np.ndarray | None
    offset: np.ndarray | None
    ids: list[pa.StringArray]
    source: str
    lines: np.ndarray
    unit: str
    bytes_read: int
    total_bytes: int | None


def _run_serially(task: Callable[[], ResultT]) -> ResultT:
    with config_context(threads=1):
        return task()


def _run_ahead(tasks: Iterator[Callable[[], ResultT]], thread_count: int) -> Iterator[ResultT]:
    """Yield the results, and raise the errors, in the order of the tasks."""
    if thread_count == 1:
        yield from (task() for task in tasks)
        return
    futures: collections.deque[Future[ResultT]] = collections.deque()
    with ThreadPoolExecutor(thread_count, "fastlogit-reader") as executor:
        while True:
            try:
                futures.append(executor.submit(_run_serially, next(tasks)))
            except StopIteration:
                break
            except Exception as error:
                futures.append(Future())
                futures[-1].set_exception(error)
                break
            if len(futures) > thread_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()


def _read_byte_chunks(shard: Shard, chunk_bytes: int) -> Generator[bytearray, None, None]:
    with shard.open():
        while True:
            byte_chunk = bytearray(chunk_bytes)
            size = shard.read_into(np.frombuffer(byte_chunk, np.uint8))
            if size < chunk_bytes:
                yield byte_chunk[:size]
                return
            yield byte_chunk


def _is_plain_parquet(shard: Shard) -> bool:
    """pandas names such a file .parquet.gz if its pages are compressed."""
    if shard.size is None:
        return False
    with open(shard.name, "rb") as file:
        return file.read(len(_PARQUET_MAGIC)) == _PARQUET_MAGIC


def _concatenate_tables(tables: list[pa.Table]) -> pa.Table:
    if any(table.schema != tables[0].schema for table in tables):  # files of different formats
        names = tables[0].column_names
        tables = [
            pa.table([convert_to_text(table[name], name) for name in names], names=names)
            for table in tables
        ]
    return pa.concat_tables(tables)


class TableReader:
    def __init__(self, paths: Any, options: TableOptions, column_roles: ColumnRoles) -> None:
        self._paths = paths if isinstance(paths, list | tuple) else [paths]
        self._total_bytes = compute_total_size(find_shards(self._paths))
        self._options = options
        self._roles = column_roles
        self._unread_streams: dict[int, tuple[Shard, Iterator[bytearray]]] = {}

    def _read_file(
        self, index: int, required: Sequence[str], chunk_bytes: int, is_sampling: bool
    ) -> Generator[PendingBatch, None, None]:
        shard = Shard(self._paths[index])
        with contextlib.ExitStack() as stack:
            parquet_file: Any = shard.name if _is_plain_parquet(shard) else None
            if parquet_file is None:
                byte_chunks: Iterator[bytearray] = _read_byte_chunks(shard, chunk_bytes)
                if index in self._unread_streams:
                    shard, byte_chunks = self._unread_streams.pop(index)
                elif is_sampling and shard.size is None:
                    byte_chunks = self._record_stream(index, shard, byte_chunks)
                else:
                    stack.enter_context(contextlib.closing(byte_chunks))  # type: ignore[type-var]
                first = next(byte_chunks)
                byte_chunks = itertools.chain([first], byte_chunks)
                if not first.startswith(_PARQUET_MAGIC):
                    yield from delimited.read_delimited(
                        byte_chunks, lambda: shard.position, self._options, required, shard.name
                    )
                    return
                if shard.size is None:
                    raise ValueError(f"{shard.name} is Parquet, which needs a regular file")
                parquet_file = stack.enter_context(tempfile.TemporaryFile())
                parquet_file.writelines(byte_chunks)
            from fastlogit._io.tables.parquet import read_parquet

            use_threads = get_active_config().thread_count >= pa.cpu_count()
            size = shard.size or 0
            yield from read_parquet(
                parquet_file, size, required, is_sampling, chunk_bytes, use_threads, shard.name
            )

    def _record_stream(
        self, index: int, shard: Shard, byte_chunks: Iterator[bytearray]
    ) -> Iterator[bytearray]:
        """A stream cannot be reopened, so what the sample consumes is kept for `read_chunks`."""
        recorded: list[bytearray] = []
        self._unread_streams[index] = shard, itertools.chain(recorded, byte_chunks)
        for byte_chunk in byte_chunks:
            recorded.append(byte_chunk)
            yield byte_chunk

    def _replace_decimal_commas(
        self, batch: Batch, names: Iterable[str], numeric_names: Iterable[str]
    ) -> Batch:
        if self._options.decimal == "." or batch.unit != "line":
            return batch
        import pyarrow.compute

        for name in numeric_names:
            has_point = pyarrow.compute.match_substring(batch.table[name], ".")
            if (row := has_point.index(True).as_py()) >= 0:
                raise OptionError(
                    f"{batch.format_location(row)}: column {name!r} has "
                    f"{batch.table[name][row].as_py()!r:.80}, whose point is ambiguous under ",
                    Option("decimal", ","),
                    "; remove thousands separators",
                )
        columns = {name: delimited.replace_decimal_commas(batch.table[name]) for name in names}
        return batch._replace(table=pa.Table.from_arrays(list(columns.values()), list(columns)))

    def read_sample(self, settings: EncoderSettings) -> pa.Table:
        """Return the first SAMPLE_ROWS rows of the columns that may become features."""
        role_names = self._roles.get_names()
        dropped = settings.get_dropped()
        encoded = settings.get_encoded_names()
        # An id column is a feature only if the settings ask for it.
        excluded = {*role_names, *dropped, *_INDEX_COLUMNS}.difference(
            set(encoded) & set(self._roles.ids)
        )
        if conflicts := [name for name in encoded if name in role_names and name in excluded]:
            raise ValueError(
                f"column {conflicts[0]!r} is the label, weight or offset, so it is not a feature"
            )
        required = [*role_names, *encoded, *dropped]
        names = None
        tables = []
        row_count = 0
        for index in range(len(self._paths)):
            batches = self._read_file(index, required, CHUNK_BYTES, is_sampling=True)
            with contextlib.closing(batches):
                for pending in batches:
                    batch = pending.parse()
                    if names is None:
                        names = [name for name in batch.table.column_names if name not in excluded]
                        check_limits(len(names), len(settings.get_crosses()))
                        check_columns(batch.table.column_names, names, batch.source)
                        required = [*role_names, *names]
                    batch = self._replace_decimal_commas(batch, names, ())
                    tables.append(batch.table.select(names).slice(0, SAMPLE_ROWS - row_count))
                    row_count += batch.lines.size
                    if row_count >= SAMPLE_ROWS:
                        return _concatenate_tables(tables)
        if not row_count:
            raise create_no_rows_error([shard.name for shard in find_shards(self._paths)])
        return _concatenate_tables(tables)

    def _encode_batch(
        self, pending: PendingBatch, plan: Plan, bytes_read: int
    ) -> TableChunk | None:
        batch = pending.parse()
        if not batch.lines.size:
            return None
        label, weight, offset, id_names = self._roles
        ids = [roles.read_texts(batch, name) for name in id_names]
        schema = plan.schema
        number_roles = [name for name in (weight, offset) if name is not None]
        batch = self._replace_decimal_commas(
            batch,
            [*schema.column_names, *self._roles.get_names()],
            [*(column.name for column in schema.numeric), *number_roles],
        )
        return TableChunk(
            encode_table(plan, batch.table, batch.format_location).to_csr(schema.n_features),
            None if label is None else roles.read_labels(batch, label),
            None if weight is None else roles.read_weights(batch, weight),
            None if offset is None else roles.read_offsets(batch, offset),
            ids,
            batch.source,
            batch.lines,
            batch.unit,
            bytes_read,
            self._total_bytes,
        )

    def _create_tasks(
        self, schema: Schema, chunk_bytes: int
    ) -> Generator[Callable[[], TableChunk | None], None, None]:
        plan = create_plan(schema)
        required = [*self._roles.get_names(), *schema.column_names]
        # Crosses multiply the entries that a row's bytes become.
        chunk_bytes = chunk_bytes * len(schema.column_names) // plan.entry_count
        chunk_bytes = max(chunk_bytes, _MIN_CHUNK_BYTES)
        earlier_bytes = 0
        for index, shard in enumerate(find_shards(self._paths)):
            batches = self._read_file(index, required, chunk_bytes, is_sampling=False)
            with contextlib.closing(batches):
                for pending in batches:
                    yield functools.partial(
                        self._encode_batch, pending, plan, earlier_bytes + pending.position
                    )
            earlier_bytes += shard.size or 0

    def read_chunks(
        self, schema: Schema, chunk_bytes: int = CHUNK_BYTES
    ) -> Generator[TableChunk, None, None]:
        """No chunk is empty. Other threads parse and encode a few chunks ahead."""
        thread_count = min(get_active_config().thread_count, _MAX_WORKERS)
        with contextlib.closing(self._create_tasks(schema, chunk_bytes)) as tasks:
            yield from (chunk for chunk in _run_ahead(tasks, thread_count) if chunk is not None)
