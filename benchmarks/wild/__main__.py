"""Scores leakwatch, tracemalloc and memray on real leaks in released libraries.

Exits with 1 if a run fails or any of leakwatch's answers is wrong.
"""

import argparse
import dataclasses
import json
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.wild import results
from benchmarks.wild.catalog import SETS
from benchmarks.wild.parts import PARTS
from benchmarks.wild.releases import Release
from benchmarks.wild.runs import RunFailed


def parse():
    def folder(text):
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="of cases; all of the set by default")
    add("--set", choices=SETS, default="all")
    add("--part", nargs="+", choices=PARTS, default=["faulty", "fixed", "peers"])
    add("--install", action="store_true", help="install the releases, and run nothing")
    add("--jobs", type=int, default=1)
    add("--seconds", type=int, help="of each run, in place of the case's own")
    add("--keep", type=folder, metavar="DIR", help="for each run's folder, and results.json")
    add("--leakwatch", type=folder, metavar="DIR", help="holds another copy of the package")
    add("--known-leaks", action="store_true", help="let leakwatch use its table of releases")
    options = parser.parse_args()
    known = {case.command: case for case in SETS[options.set]}
    if unknown := set(options.names) - known.keys():
        parser.error(f"the set has no {', '.join(sorted(unknown))}")
    if not known:
        parser.error("the set is empty")
    if options.leakwatch and not (options.leakwatch / "leakwatch").is_dir():
        parser.error(f"there is no leakwatch in {options.leakwatch}")
    cases = [known[name] for name in dict.fromkeys(options.names or known)]
    if options.seconds:
        cases = [dataclasses.replace(case, seconds=options.seconds) for case in cases]
    return options, cases


def attempt(case, name, root, options):
    folder = root / case.command / name
    shutil.rmtree(folder, ignore_errors=True)  # an earlier run's report would be read as this one's
    try:
        return PARTS[name](case, folder, options)
    except RunFailed as failure:
        return {"failure": str(failure)}


def main():
    options, cases = parse()
    if options.install:
        for case in cases:
            for is_fixed in (False, True):
                Release.of(case, is_fixed).install()
        return
    done = {}
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        root = options.keep or Path(scratch)
        root.mkdir(parents=True, exist_ok=True)
        pending = {
            case: {
                name: pool.submit(attempt, case, name, root, options)
                for name in PARTS
                if name in options.part
            }
            for case in cases
        }
        try:
            for case, parts in pending.items():
                done[case.command] = {name: part.result() for name, part in parts.items()}
                print(results.row(case, done[case.command]), flush=True)
                (root / "results.json").write_text(json.dumps(done, indent=1))
        finally:
            pool.shutdown(cancel_futures=True)
    print(results.totals(list(done.values())))
    raise SystemExit(
        any(
            results.failures(each) or not all(results.marks(each, ("faulty", "fixed")).values())
            for each in done.values()
        )
    )


if __name__ == "__main__":
    main()
