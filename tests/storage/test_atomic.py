"""Replacing a file on file systems that refuse some operations."""

import errno
import os
import stat
from pathlib import Path

import pytest

import fastlogit as fl
from fastlogit._model_file import atomic

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
requires_root = pytest.mark.skipif(
    os.name != "posix" or os.geteuid() != 0, reason="needs the privilege to change a file's owner"
)


@pytest.fixture
def target(tmp_path):
    path = tmp_path / "m.fl"
    path.write_bytes(b"old")
    path.chmod(0o600)
    return path


@pytest.fixture
def inject_error(monkeypatch):
    """Makes a function of `os` fail, for the arguments that satisfy `condition`."""

    def patch_function(name, error_number, condition=lambda *_: True):
        original = getattr(os, name)

        def call_or_raise(*arguments, **options):
            if condition(*arguments):
                raise OSError(error_number, os.strerror(error_number))
            return original(*arguments, **options)

        monkeypatch.setattr(os, name, call_or_raise)

    return patch_function


def replace_content(path):
    with atomic.open_replacement(path) as file:
        file.write(b"new")


def assert_replaced(path):
    assert path.read_bytes() == b"new"
    assert list(path.parent.iterdir()) == [path]


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("refused_functions", [["replace"], ["replace", "rename", "chmod"]])
@pytest.mark.parametrize("name", ["m.fl", "😀" * 63], ids=["short", "longest"])
def test_refused_rename_keeps_and_names_new_content(target, inject_error, refused_functions, name):
    target = target.rename(target.with_name(name))
    for function_name in refused_functions:
        inject_error(function_name, errno.EPERM)
    with pytest.raises(PermissionError) as raised:
        replace_content(target)
    atomic.remove_temporary_files(target)
    (recovered,) = set(target.parent.iterdir()) - {target}
    assert str(recovered) in str(raised.value)
    assert raised.value.filename == str(target)
    assert recovered.read_bytes() == b"new"
    assert get_mode(recovered) == 0o600
    assert target.read_bytes() == b"old"


def test_temporary_file_is_named_if_it_cannot_be_copied(target, inject_error):
    inject_error("replace", errno.EROFS)
    inject_error("rename", errno.EROFS)
    inject_error("open", errno.EROFS, lambda path, *_: str(path).endswith(".recovered"))
    with pytest.raises(OSError, match="Read-only") as raised:
        replace_content(target)
    (temporary_path,) = set(target.parent.iterdir()) - {target}
    assert str(temporary_path) in str(raised.value)
    assert temporary_path.read_bytes() == b"new"


@pytest.mark.slow
def test_train_names_recovered_model_and_next_run_keeps_it(shell, inject_error, monkeypatch):
    Path("a.svm").write_text("1 1:1\n0 2:1\n" * 10)
    original_replace = os.replace
    inject_error("replace", errno.EBUSY, lambda _, destination: Path(destination).name == "m")
    assert shell.run("train a.svm --model m --epochs 2 -q") == (1, "")
    monkeypatch.setattr(os, "replace", original_replace)
    recovered = Path(shell.progress.split(" is in ")[1].strip())
    shell("train a.svm --model m --epochs 2")
    assert recovered.read_bytes() == Path("m").read_bytes()
    assert fl.load(recovered).n_features_in_ == 3


def test_refused_chmod_and_chown_keep_file_private(target, inject_error):
    inject_error("chmod", errno.ENOTSUP)
    inject_error("chown", errno.EPERM)
    replace_content(target)
    assert_replaced(target)
    assert get_mode(target) == 0o600


@pytest.mark.parametrize("mode", [0o666, 0o444])
def test_mode_is_kept_regardless_of_umask(target, mode):
    target.chmod(mode)
    replace_content(target)
    assert_replaced(target)
    assert get_mode(target) == mode


@pytest.mark.parametrize("error_number", [errno.EINVAL, errno.EIO])
def test_refused_directory_fsync_is_ignored(target, inject_error, error_number):
    inject_error(
        "fsync", error_number, lambda descriptor: stat.S_ISDIR(os.fstat(descriptor).st_mode)
    )
    replace_content(target)
    assert_replaced(target)


def test_unreadable_directory_is_ignored(target, inject_error):
    inject_error("open", errno.EACCES, lambda path, *_: os.path.isdir(path))
    replace_content(target)
    assert_replaced(target)


def test_unsupported_file_fsync_is_ignored(target, inject_error):
    inject_error("fsync", errno.EINVAL)
    replace_content(target)
    assert_replaced(target)


def test_failed_file_fsync_keeps_old_content(target, inject_error):
    inject_error("fsync", errno.EIO)
    with pytest.raises(OSError, match="m.fl"):
        replace_content(target)
    assert target.read_bytes() == b"old"
    assert list(target.parent.iterdir()) == [target]


@requires_root
def test_owner_and_group_are_kept(target):
    os.chown(target, 1234, 5678)
    replace_content(target)
    assert (target.stat().st_uid, target.stat().st_gid) == (1234, 5678)


@requires_root
def test_group_is_kept_if_owner_is_refused(target, inject_error):
    os.chown(target, 1234, 5678)
    inject_error("chown", errno.EPERM, lambda _, owner, group: owner != -1)
    replace_content(target)
    assert (target.stat().st_uid, target.stat().st_gid) == (0, 5678)
