"""Replaces a file atomically: a killed process or a full disk leaves the old file intact."""

import contextlib
import errno
import os
import shutil
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

_FSYNC_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
_MAX_STEM_LENGTH = 48  # characters of up to 4 bytes, in a file name of at most 255 bytes


class _Paths(NamedTuple):
    target: Path  # with symbolic links resolved
    temporary: Path  # in the same directory


def _get_temporary_prefix(target: Path) -> str:
    """Of fixed length, since the target's name may already have the maximum length."""
    return f".fastlogit-{zlib.crc32(os.fsencode(target.name)):08x}"


def _choose_paths(path: str | os.PathLike) -> _Paths:
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError(f"{os.fspath(path)} is not a regular file, so it cannot be replaced")
    target = Path(os.path.realpath(path))
    temporary_name = f"{_get_temporary_prefix(target)}-{os.urandom(6).hex()}.draft"
    return _Paths(target, target.with_name(temporary_name))


@contextlib.contextmanager
def _name_path_in_errors(path: str | os.PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        error.filename = os.fspath(path)
        raise


def _copy_permissions(source: os.stat_result, descriptor: int) -> None:
    """Copy the mode, group and owner, each only if the file system and privileges allow it."""
    with contextlib.suppress(OSError):
        os.chown(descriptor, -1, source.st_gid)
    with contextlib.suppress(OSError):
        os.chmod(descriptor, stat.S_IMODE(source.st_mode))
    with contextlib.suppress(OSError):  # last, since only the owner may change the other two
        os.chown(descriptor, source.st_uid, -1)


@contextlib.contextmanager
def _create_synced(path: Path, target: Path) -> Iterator[BinaryIO]:
    """Create `path` with the permissions of `target`. It is synced, or removed after an error."""
    existing = target.stat() if target.exists() else None
    # Passing the mode to `open` keeps a private file private even if chmod is refused.
    mode = existing.st_mode & 0o777 if existing else 0o666
    try:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if existing and os.name == "posix":
                _copy_permissions(existing, file.fileno())
            yield file
            file.flush()
            try:
                os.fsync(file.fileno())
            except OSError as error:
                if error.errno not in _FSYNC_UNSUPPORTED:
                    raise
    except BaseException:
        with contextlib.suppress(OSError):
            path.unlink()
        raise


def _preserve_temporary_file(temporary_path: Path, target: Path) -> Path:
    """Move a complete file to a name that `remove_temporary_files` ignores, and return its path."""
    name = f"{target.name[:_MAX_STEM_LENGTH]}.{os.urandom(4).hex()}.recovered"
    recovered = target.with_name(name)

    def copy_content(*_: object) -> None:
        with temporary_path.open("rb") as source, _create_synced(recovered, target) as file:
            shutil.copyfileobj(source, file)

    with contextlib.suppress(OSError):
        shutil.move(temporary_path, recovered, copy_content)  # copies if this rename is refused too
    return recovered if recovered.exists() else temporary_path


def _sync_directory(directory: Path) -> None:
    """Make a rename durable. The file is already replaced, so a failure here is no error."""
    with contextlib.suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def require_replaceable(path: str | os.PathLike) -> None:
    temporary_path = _choose_paths(path).temporary
    with _name_path_in_errors(path):
        temporary_path.touch(exist_ok=False)
        temporary_path.unlink()


@contextlib.contextmanager
def open_replacement(path: str | os.PathLike) -> Iterator[BinaryIO]:
    """What the block writes is on the disk, under `path`, once it ends without an error.

    If only the rename fails, the OSError names the file that holds the new content.
    """
    target, temporary_path = _choose_paths(path)
    with _name_path_in_errors(path), _create_synced(temporary_path, target) as file:
        yield file
    try:
        temporary_path.replace(target)
    except OSError as error:
        reason = error.strerror or str(error)
        if (preserved := _preserve_temporary_file(temporary_path, target)).exists():
            reason += f"; the file was not replaced, and its new content is in {preserved}"
        raise OSError(error.errno, reason, os.fspath(path)) from error
    finally:
        _sync_directory(target.parent)


def remove_temporary_files(path: str | os.PathLike) -> None:
    """Remove the temporary files that killed writers of `path` left, where that is permitted."""
    target = Path(os.path.realpath(path))
    for temporary_path in target.parent.glob(f"{_get_temporary_prefix(target)}-*.draft"):
        with contextlib.suppress(OSError):
            temporary_path.unlink()
