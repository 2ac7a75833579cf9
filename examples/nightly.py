"""A nightly job: score the current model on a day's click log, update it, and export it.

python examples/nightly.py monday.csv --model clicks.fl --export serving.fl --cross site:ad
python examples/nightly.py tuesday.parquet --model clicks.fl --export serving.fl

Other flags go to `fastlogit train`. A server then needs only:

    predictor = fastlogit.load_predictor("serving.fl")
    predictor.predict_proba_one({"site": "news", "ad": "shoes"})
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any


def run_fastlogit(*arguments: str | Path) -> dict[str, Any]:
    """Return the command's result. If it fails, it has printed why, and this job exits too."""
    command = [sys.executable, "-m", "fastlogit", *arguments, "--json"]
    process = subprocess.run(command, stdout=subprocess.PIPE)
    if process.returncode:
        sys.exit(process.returncode)
    return json.loads(process.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("log", type=Path, help="CSV, TSV or Parquet")
    parser.add_argument("--model", type=Path, required=True, help="updated, or created if absent")
    parser.add_argument("--export", type=Path, required=True, help="the model file for serving")
    parser.add_argument("--label", default="click", help="the label column (default: click)")
    args, train_flags = parser.parse_known_args()
    data_flags = [args.log, "--label", args.label, "--model", args.model]
    if args.model.exists():
        # The model has not seen these rows yet, so they are a test set.
        metrics = run_fastlogit("evaluate", *data_flags)
        print("before the update:", json.dumps(metrics))
        train_flags = ["--init-model", args.model, *train_flags]
    summary = run_fastlogit("train", *data_flags, "--epochs", "1", "--resume", *train_flags)
    print(f"trained on {summary['rows']:,} rows, with loss {summary['training_loss']:.4f}")
    exported = run_fastlogit("export", args.model, args.export)
    print(f"wrote {args.export}: {exported['bytes']:,} bytes")


if __name__ == "__main__":
    main()
