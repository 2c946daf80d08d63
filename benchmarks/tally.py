"""Runs the cases that a benchmark's command line chooses, and counts the right answers."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def run_chosen(parser, chosen, attempt):
    """`parser` has the options `--jobs` and `--keep`. Exits with 1 if any answer is wrong."""
    options = parser.parse_args()
    plans = list(chosen(options))
    if not plans:
        parser.error("there is no such case that can run here")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        root = options.keep or Path(scratch)
        results = list(pool.map(lambda plan: attempt(*plan, options, root), plans))
    print(f"right: {sum(results)} of {len(results)}")
    raise SystemExit(not all(results))
