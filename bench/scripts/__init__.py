"""Command-line tools, run as `python -m bench.scripts.NAME`."""
