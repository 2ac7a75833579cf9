"""Prints a table for docs/benchmarks.md from the files that --benchmark-json wrote."""

import argparse
import re
from pathlib import Path

from bench.harness.implementations import FAST_BACKENDS, PEERS
from bench.harness.report import (
    CaseResults,
    compute_speedup,
    find_fastest_peer,
    format_duration,
    format_speedup,
    group_by_case,
    load_results,
)

HEADER = "| Case | C | Fastest peer | C speedup | Numba speedup |\n|---|---|---|---|---|"


def format_row(case: str, results: CaseResults) -> str | None:
    """Return None unless a peer and the C backend have results."""
    peer = find_fastest_peer(results)
    if peer is None or "fl_c" not in results:
        return None
    cells = [
        case.removeprefix("elementwise ").removeprefix("information "),
        format_duration(results["fl_c"].seconds),
        f"{PEERS[peer.implementation].display_name} {format_duration(peer.seconds)}",
    ]
    for backend in FAST_BACKENDS:
        speedup = compute_speedup(results.get(backend), peer)
        if speedup is None:
            cells.append("-")
        else:
            cells.append(format_speedup(speedup) if speedup >= 1 else f"**{speedup:.2f}**")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="a later file overrides an earlier")
    parser.add_argument("--cases", default="", help="a regular expression")
    arguments = parser.parse_args()
    passed_results = (result for result in load_results(arguments.results) if not result.failed)
    print(HEADER)
    for case, results in group_by_case(passed_results).items():
        if re.match(arguments.cases, case) and (row := format_row(case, results)):
            print(row)


if __name__ == "__main__":
    main()
