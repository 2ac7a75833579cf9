"""Runs a subcommand, and turns an exception into one line and an exit status."""

import contextlib
import gc
import importlib
import os
import signal
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from typing import TextIO

from fastlogit._cli import arguments, paths
from fastlogit._config import config_context, get_config
from fastlogit._console.streams import BestEffortStream
from fastlogit._exceptions import DivergenceError
from fastlogit._io.errors import OptionError, SpillFileError

_INTERRUPTED_STATUS = 130  # 128 + SIGINT
_BROKEN_PIPE_STATUS = 141  # 128 + SIGPIPE


def _format_error(error: object) -> str:
    match error:
        case OptionError():
            return error.format_message(arguments.format_option)
        case DivergenceError():
            return "training diverged. Lower --learning-rate, set it to auto, or scale the features"
        case SpillFileError():
            return f"the temporary file in {error.filename} (see --temp-dir): {error.strerror}"
        case OSError() if error.strerror:
            return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        case MemoryError():
            return f"out of memory. {error}"
    return str(error)


def _print_error(severity: str, error: object) -> None:
    line = " ".join([*_format_error(error).splitlines(), *getattr(error, "__notes__", ())])
    print(f"fastlogit: {severity}: {line}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    # Notes, warnings and progress bars must not abort a command whose standard error fails.
    with contextlib.redirect_stderr(BestEffortStream(sys.stderr)):
        return _run_command(arguments.create_parser().parse_args(argv))


def _run_command(args: Namespace) -> int:
    thread_count = getattr(args, "threads", None) or get_config()["threads"]
    try:
        with warnings.catch_warnings(), config_context(threads=thread_count):
            warnings.showwarning = lambda message, *_, **__: _print_error("warning", message)
            paths.require_separate_stdout(args)
            importlib.import_module(f"fastlogit._cli.{args.command}").run_command(args)
            sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`
        return _BROKEN_PIPE_STATUS
    except (OSError, ValueError, MemoryError, ImportError) as error:
        _print_error("error", error)
        return 1
    except KeyboardInterrupt:
        _print_error("error", "interrupted")
        return _INTERRUPTED_STATUS
    return 0


def _reserve_standard_descriptors() -> None:
    """A file that got a closed standard error's descriptor would receive C libraries' messages."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def _flush_or_discard(stream: TextIO) -> None:
    """Otherwise Python reports a failed write again at exit, and changes the exit status."""
    try:
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def run_as_program() -> None:
    _reserve_standard_descriptors()
    # The imports create many objects and no garbage, so collecting them is wasted time.
    gc.set_threshold(100_000)
    status = main()
    gc.freeze()
    for stream in filter(None, (sys.stdout, sys.stderr)):  # None if closed from the start
        _flush_or_discard(stream)
    if status == _INTERRUPTED_STATUS:  # a shell loop stops only if the signal kills the command
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    sys.exit(status)
