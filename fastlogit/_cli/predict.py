"""`fastlogit predict`."""

import shutil
import sys
import tempfile
from argparse import Namespace
from typing import IO

from fastlogit._cli.float_format import format_probabilities
from fastlogit._cli.inputs import open_input
from fastlogit._cli.report import ConsoleReporter
from fastlogit._jobs.scoring import ScoringJob
from fastlogit._model_file.contents import read_model

_MAX_PENDING_BYTES = 2**24  # more goes to a temporary file


def _flush_pending(pending: IO[bytes], output: IO[bytes]) -> None:
    pending.seek(0)
    shutil.copyfileobj(pending, output)
    pending.seek(0)
    pending.truncate()


def _write_lines(job: ScoringJob, output: IO[bytes]) -> None:
    # Holds the predictions that the feature check may still reject.
    with tempfile.SpooledTemporaryFile(_MAX_PENDING_BYTES) as pending:
        for batch in job.read_batches():
            probabilities = job.predict_proba(batch)
            text = format_probabilities(
                probabilities[:, 1:] if len(job.classes) == 2 else probabilities
            )
            if job.has_valid_features:
                _flush_pending(pending, output)
                output.write(text)
                output.flush()
            else:
                pending.write(text)
        _flush_pending(pending, output)


def run_command(args: Namespace) -> None:
    model = read_model(args.model, resumable=False)
    reporter = ConsoleReporter(args.quiet or sys.stdout.isatty())  # a bar would garble the rows
    with (
        open_input(args, model, reporter) as data,
        # Under PYTHONUNBUFFERED, sys.stdout.buffer may write only a part and raise nothing.
        open(sys.stdout.fileno(), "wb", closefd=False) as output,
    ):
        job = ScoringJob(model, data, args.offset, reporter)
        if args.ids:
            from fastlogit._cli.csv_output import write_predictions

            write_predictions(job, args.ids, output)
        else:
            _write_lines(job, output)
