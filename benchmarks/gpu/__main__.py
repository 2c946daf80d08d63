"""Runs the GPU scenarios and their healthy twins, and marks what leakwatch says."""

import argparse
import shutil
from pathlib import Path

from benchmarks.gpu import runs, scoring
from benchmarks.gpu.cases import CASES, KIB, MIB, TWINS
from benchmarks.tally import run_chosen


def chosen(options):
    parts = {"cases": CASES, "twins": TWINS, None: CASES | TWINS}
    for name, case in parts[options.part].items():
        if options.only and not any(part in f"{name}." for part in options.only):
            continue
        if lacking := runs.missing(case):
            print(f"{name:32} skipped: it needs {lacking}")
        else:
            yield name, case


def answer(case, outcome):
    report = outcome.report or {}
    if found := report.get("out_of_memory"):
        use = (found["uses"] or [{}])[0]
        parts = [found["why"], found["device"], place(use), use.get("holder")]
        if outcome.truth and outcome.truth.failure:
            parts += [
                f"{role} {scoring.role_bytes(found, role) / MIB:.0f} of {size / MIB:.0f} MiB"
                for role, size in outcome.truth.failure["roles"].items()
            ]
    elif leaks := scoring.gpu_leaks(report):
        leak = leaks[0]
        rate = f"{(leak['per_step'] or 0) / KIB:.0f} of {(case.per_step or 0) / KIB:.0f} KiB a step"
        parts = ["leak", leak.get("device"), place(leak), leak["holder"], rate]
    else:
        parts = [report.get("verdict")]
    return ", ".join(filter(None, parts))


def place(use):
    site = (use.get("sites") or [{}])[0]
    return site.get("file") and f"{Path(site['file']).name}:{site['line']}"


def facts(truth):
    parts = [f"{len(truth.after_steps)} steps"]
    if truth.per_step is not None:
        parts.append(f"{truth.per_step / KIB:+.0f} KiB a step")
    if truth.failure:
        sizes = {**truth.failure, **truth.failure["roles"]}
        parts += [f"{name} {size / MIB:.0f} MiB" for name, size in sizes.items() if name != "roles"]
    return ", ".join(parts)


def attempt(name, case, options, root):
    folder = root / name
    shutil.rmtree(folder, ignore_errors=True)  # or the report of an earlier run could be read
    outcome = runs.run_bare(case, folder) if options.bare else runs.run(case, folder, options.limit)
    seconds = "" if outcome.seconds is None else f"{outcome.seconds:.1f} s"
    status = f"WRONG ({', '.join(outcome.wrong)})" if outcome.wrong else "right"
    said = facts(outcome.truth) if options.bare else answer(case, outcome)
    print(f"{name:32} {seconds:>7}  {status}: {said}", flush=True)
    return not outcome.wrong


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "only", nargs="*", help=f'parts of these names, where "." is the end: {", ".join(CASES)}'
    )
    parser.add_argument("--part", choices=["cases", "twins"])
    parser.add_argument("--jobs", type=int, default=1, help="runs at once")
    parser.add_argument("--limit", type=float, default=60.0, help="seconds to find a slow leak")
    parser.add_argument("--keep", type=Path, help="a folder for the runs' output")
    parser.add_argument("--bare", action="store_true", help="leakwatch off: check the catalog")
    run_chosen(parser, chosen, attempt)


if __name__ == "__main__":
    main()
