"""Runs programs out of memory, and their twins near it, and marks what leakwatch says."""

import argparse
import shutil
from functools import partial
from pathlib import Path

from benchmarks.out_of_memory import scoring
from benchmarks.out_of_memory.cases import CASES, MIB
from benchmarks.out_of_memory.confinement import missing
from benchmarks.tally import run_chosen


def chosen(options):
    for name, case in CASES.items():
        if options.only and not any(part in name for part in options.only):
            continue
        if lacking := missing(case):
            print(f"{name:26} skipped: it needs {', '.join(lacking)}")
            continue
        if options.part != "twins":
            yield name, case
        if options.part != "cases" and case.fixed():
            yield f"{name}-fixed", case.fixed()


def answer(outcome):
    report = outcome.report or {}
    found = report.get("out_of_memory") or (report.get("peaks") or [None])[0]
    if not found:
        return ""
    largest = (found["uses"] or [{}])[0]
    site = found.get("at") or (largest.get("sites") or [{}])[0]
    parts = (
        found.get("why") or f"a peak of {found['bytes'] / MIB:.0f} MiB",
        site.get("file") and f"{Path(site['file']).name}:{site['line']}",
        largest.get("holder"),
        largest and f"largest use {largest['bytes'] / MIB:.0f} MiB",
        outcome.memray_bytes and f"memray {outcome.memray_bytes / MIB:.0f} MiB",
    )
    return ": " + ", ".join(filter(None, parts))


def attempt(name, case, options, root):
    folder = root / name
    shutil.rmtree(folder, ignore_errors=True)  # or the report of an earlier run could be read
    run = scoring.run_bare if options.bare else partial(scoring.run, memray=options.memray)
    outcome = run(case, folder)
    measured = outcome.measured
    used = (measured.highest_bytes + measured.neighbour_bytes) / MIB
    status = f"WRONG ({', '.join(outcome.wrong)})" if outcome.wrong else "right"
    print(
        f"{name:26} {scoring.ending(case, outcome):13} {used:4.0f} MiB,"
        f" {case.limit_source:>12} {case.limit // MIB:4}  {status}{answer(outcome)}",
        flush=True,
    )
    return not outcome.wrong


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.out_of_memory", description=__doc__)
    parser.add_argument("only", nargs="*", help=f"parts of these names: {', '.join(CASES)}")
    parser.add_argument("--part", choices=["cases", "twins"])
    parser.add_argument("--jobs", type=int, default=1, help="runs at once")
    parser.add_argument("--keep", type=Path, help="a folder for the runs' output")
    parser.add_argument("--memray", action="store_true", help="compare each twin's largest use")
    parser.add_argument("--bare", action="store_true", help="leakwatch off: check only the endings")
    run_chosen(parser, chosen, attempt)


if __name__ == "__main__":
    main()
