"""Scores leakwatch on real training programs: python -m benchmarks.field [names] [options]"""

import argparse
import json
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict
from functools import partial
from pathlib import Path

from benchmarks.field import results
from benchmarks.field.catalog import PROGRAMS

# Twice the cores of the machine that the published figures come from.
BUSY_JOBS = 4


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.field", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="programs whose names contain any of these")
    add("--set", choices=("design", "held-out", "all"), default="all")
    add("--part", choices=("healthy", "planted"), action="append", help="default: both")
    add("--mode", choices=("run", "callback", "bare"), action="append", help="default: not bare")
    add("--jobs", type=int, action="append", help=f"runs at once; default: 1, then {BUSY_JOBS}")
    add("--seconds", type=float, default=180, help="of training, from its first sign")
    add("--leakwatch", type=Path, default=Path(__file__).parents[2], help="another checkout")
    add("--keep", type=Path, help="a folder for each run's output, reports and truth")
    add("--record", action="store_true", help="have leakwatch record each run; needs --keep")
    add("--list", action="store_true", help="name the runs, and start none")
    options = parser.parse_args()
    if options.record and not options.keep:
        parser.error("--record needs --keep")
    if not cases(options):
        parser.error("no run matches")
    return options


def cases(options):
    return [
        (program, part, mode)
        for part in options.part or ("healthy", "planted")
        for mode in options.mode or ("run", "callback")
        for program in PROGRAMS
        if any(name in program.name for name in options.names or [""])
        and options.set in ("all", "held-out" if program.held_out else "design")
        and (part == "healthy" or program.plant)
        and (mode != "callback" or program.callback)
    ]


def run_all(options, library, keep):
    # `benchmarks.trial` imports leakwatch, which has to be the chosen one.
    sys.path.insert(0, str(library))
    from benchmarks.field import following, runs

    run = partial(
        runs.run, seconds=options.seconds, library=library, keep=keep, record=options.record
    )
    for jobs in options.jobs or (1, BUSY_JOBS):
        pool = ThreadPoolExecutor(jobs)
        try:
            for done in as_completed([pool.submit(run, *case, jobs) for case in cases(options)]):
                yield done.result()
        except BaseException:
            following.cancelled.set()
            raise
        finally:
            pool.shutdown(cancel_futures=True)


def main():
    options, finished = parse(), []
    if options.list:
        print("\n".join(f"{each.name} {part} {mode}" for each, part, mode in cases(options)))
        return 0
    with tempfile.TemporaryDirectory(prefix="field-") as scratch:
        library, keep = Path(scratch, "library"), (options.keep or Path(scratch)).resolve()
        # A copy, so that the rest of the checkout shadows nothing and edits change no later run.
        shutil.copytree(options.leakwatch / "leakwatch", library / "leakwatch")
        for result in run_all(options, library, keep):
            finished.append(result)
            print(results.line(result), flush=True)
            (keep / "results.json").write_text(json.dumps([*map(asdict, finished)], indent=1))
    print(f"\n{results.summary(finished)}")
    return int(any(each.wrong for each in finished))


if __name__ == "__main__":
    sys.exit(main())
