"""The container: an uncompressed ZIP archive of a JSON header and NumPy arrays."""

import contextlib
import io
import json
import math
import os
import shutil
import zipfile
from collections.abc import Iterator
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.lib import format as npy

from fastlogit._migrations import FORMAT_VERSION
from fastlogit._model_file import atomic

PathOrFile: TypeAlias = str | os.PathLike | IO[bytes]

HEADER_NAME = "fastlogit.json"
_FIRST_NAME_OFFSET = 30  # of the first member's name in a ZIP archive
_SIGNATURE_SIZE = _FIRST_NAME_OFFSET + len(HEADER_NAME)
_PATH_TYPES = (str, bytes, os.PathLike)


class _NewerVersionError(ValueError):
    pass


def check_condition(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _has_signature(prefix: bytes) -> bool:
    return prefix.startswith(b"PK") and prefix[_FIRST_NAME_OFFSET:] == HEADER_NAME.encode()


def is_model_file(path: str | os.PathLike) -> bool:
    """Also true of a damaged model file."""
    with open(path, "rb") as file:
        return _has_signature(file.read(_SIGNATURE_SIZE))


def _get_display_name(path: PathOrFile) -> str:
    name = path if isinstance(path, _PATH_TYPES) else getattr(path, "name", None)
    return os.fsdecode(name) if isinstance(name, _PATH_TYPES) else "the stream"


def _check_binary_file(file: Any, method_name: str) -> None:
    if isinstance(file, io.TextIOBase) or not hasattr(file, method_name):
        raise TypeError(
            f"path must be a path or a file opened in binary mode, got {type(file).__name__}"
        )


@contextlib.contextmanager
def _open_for_writing(path: PathOrFile) -> Iterator[IO[bytes]]:
    if isinstance(path, _PATH_TYPES):
        with atomic.open_replacement(os.fsdecode(path)) as file:
            yield file
        return
    _check_binary_file(path, "write")
    buffer = io.BytesIO()  # `zipfile` seeks, which pipes and compressed streams cannot
    yield buffer
    buffer.seek(0)
    shutil.copyfileobj(buffer, path)


def _open_for_reading(path: PathOrFile) -> IO[bytes]:
    if isinstance(path, _PATH_TYPES):
        return open(path, "rb")
    _check_binary_file(path, "read")
    return io.BytesIO(path.read())


def write_archive(path: PathOrFile, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **header}, indent=1, allow_nan=False)
    with _open_for_writing(path) as file, zipfile.ZipFile(file, "w") as zip_file:
        # A bare ZipInfo has a fixed date, so equal models give equal bytes.
        zip_file.writestr(zipfile.ZipInfo(HEADER_NAME), text)
        for name, array in arrays.items():
            with zip_file.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                npy.write_array(member, array, version=(1, 0), allow_pickle=False)


class Archive:
    """Reading a member verifies its checksum."""

    def __init__(self, zip_file: zipfile.ZipFile, file_size: int) -> None:
        self.zip_file = zip_file
        for member in zip_file.infolist():
            check_condition(
                member.compress_type == zipfile.ZIP_STORED and member.file_size <= file_size,
                f"member {member.filename!r} is compressed, or larger than the file",
            )
        self.header = json.loads(zip_file.read(HEADER_NAME))

    def read_array(self, name: str) -> np.ndarray:
        with self.zip_file.open(f"{name}.npy") as member:
            check_condition(npy.read_magic(member) == (1, 0), f"{name} is not in .npy format 1.0")
            shape, _, dtype = npy.read_array_header_1_0(member)
            check_condition(not dtype.hasobject, f"{name} holds a pickle")
            size = self.zip_file.getinfo(f"{name}.npy").file_size - member.tell()
            expected_size = math.prod(shape) * dtype.itemsize
            check_condition(
                size == expected_size, f"{name} has {size} bytes, expected {expected_size}"
            )
            member.seek(0)
            return npy.read_array(member, allow_pickle=False)


@contextlib.contextmanager
def report_damage(path: PathOrFile) -> Iterator[None]:
    """Attribute any error in the block to the file: corrupt data fails in too many ways to list."""
    try:
        yield
    except (_NewerVersionError, MemoryError, ImportError):
        raise
    except Exception as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{_get_display_name(path)} is a damaged model file: {cause}") from error


@contextlib.contextmanager
def open_archive(path: PathOrFile) -> Iterator[Archive]:
    """The block runs under `report_damage`."""
    name = _get_display_name(path)
    with _open_for_reading(path) as file:
        prefix = file.read(_SIGNATURE_SIZE)
        if not _has_signature(prefix):
            cause = "" if prefix else ": it is empty"
            raise ValueError(f"{name} is not a fastlogit model file{cause}")
        with report_damage(path):
            check_condition(
                zipfile.is_zipfile(file), "it has no ZIP directory, and may be truncated"
            )
            archive = Archive(zipfile.ZipFile(file), file.seek(0, os.SEEK_END))
            version = archive.header["format_version"]
            check_condition(type(version) is int and version >= 1, f"format_version is {version!r}")
            if version > FORMAT_VERSION:
                raise _NewerVersionError(
                    f"{name} has format version {version}, but this fastlogit reads up to "
                    f"{FORMAT_VERSION}; upgrade fastlogit"
                )
            yield archive
