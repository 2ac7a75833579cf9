"""Plots the speedups over the fastest peer from the files that --benchmark-json wrote."""

import argparse
import re
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from bench.harness.implementations import FAST_BACKENDS
from bench.harness.report import compute_speedup, find_fastest_peer, group_by_case, load_results

HEADLINE_CASES = (
    r"elementwise logistic_loss_and_grad 1e|objective_total |sgd_to_target_loss|fit_"
    r"|softmax 20 |load_libsvm"
)


def collect_speedups(paths: list[Path], pattern: str) -> dict[str, list[float]]:
    """Return the speedup of each fast backend, for each case that matches `pattern`."""
    speedups = {}
    passed_results = (result for result in load_results(paths) if not result.failed)
    for case, results in group_by_case(passed_results).items():
        peer = find_fastest_peer(results)
        values = [compute_speedup(results.get(backend), peer) for backend in FAST_BACKENDS]
        if re.match(pattern, case) and None not in values:
            speedups[case] = values
    return speedups


def plot_speedups(speedups: dict[str, list[float]], output_path: Path) -> None:
    figure = Figure(figsize=(8, 1 + 0.27 * len(speedups)), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="speedup over the fastest peer")
    for index, (label, marker) in enumerate([("C", "o"), ("Numba", "x")]):
        values = [pair[index] for pair in speedups.values()]
        axes.plot(values, list(speedups), marker, label=label)
    axes.axvline(1, color="black", linewidth=1)
    ticks = [1, 2, 3, 5, 10, 20]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper right", ncols=2)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fastlogit"}):
        figure.savefig(output_path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="a later file overrides an earlier")
    parser.add_argument("output", type=Path, help="an .svg or .png file")
    parser.add_argument("--cases", default=HEADLINE_CASES, help="a regular expression")
    arguments = parser.parse_args()
    plot_speedups(collect_speedups(arguments.results, arguments.cases), arguments.output)


if __name__ == "__main__":
    main()
