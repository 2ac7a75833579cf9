"""`fastlogit evaluate`."""

import math
from argparse import Namespace
from typing import Any

from fastlogit._cli import plot, report
from fastlogit._cli.inputs import open_input
from fastlogit._jobs.scoring import ScoringJob
from fastlogit._model_file.contents import read_model


def _replace_nan(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_replace_nan, value))
    return None if math.isnan(value) else value


def run_command(args: Namespace) -> None:
    if args.plot:
        plot.check_plot_path(args)
    model = read_model(args.model, resumable=False)
    reporter = report.ConsoleReporter(args.quiet)
    with open_input(args, model, reporter) as data:
        job = ScoringJob(model, data, args.offset, reporter)
        accumulator = job.accumulate_metrics()
    result: dict[str, Any] = {"rows": accumulator.row_count}
    if len(job.classes) == 2 and job.classes.dtype.kind not in "fiub":
        result["positive_class"] = job.classes[1]
    result |= {name: _replace_nan(value) for name, value in accumulator.compute_metrics().items()}
    if result["auc"] is None:
        reporter.print_note("the AUC is undefined, since the rows have only one class")
    report.print_result(result, args.json)
    if args.plot:
        curve = accumulator.compute_calibration_curve()
        plot.draw_calibration_curve(args.plot, curve.predicted, curve.observed)
