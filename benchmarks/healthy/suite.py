"""Runs each healthy program to its end, and marks what leakwatch said against the kernel's curve."""

import json
import math
import re
from functools import partial

from benchmarks import trial
from benchmarks.field import following, staging, truth
from benchmarks.healthy.catalog import PROGRAMS
from benchmarks.marking import MIB, alarms, answer, leaks, output_in
from benchmarks.suite import CannotRun, Case, Figures, Result, count_right, failed, misses
from leakwatch.support.boundary import RAISE_VARIABLE

# What each program prints before it trains, and after.
BEGINNING, END = r"(?m)^training begins", r"(?m)^training is done"
# A floor that rises more slowly than this is level. One plot takes 3 MiB, and malloc may keep them.
LEVEL_MIB_PER_MINUTE = 10.0


def run(program, folder, *, seconds, bare):
    if not program.release.is_installed:
        raise CannotRun(f"{program.package} {program.version}, which --install sets up")
    launcher = [] if bare else ["-m", "leakwatch", "run"]
    variables = {
        **staging.OFFLINE_ON_ONE_THREAD,
        "PYTHONPATH": str(program.release.folder),
        "MPLBACKEND": "agg",
        RAISE_VARIABLE: "",  # as for a user, a fault in the watch is not raised
    }
    work = folder / "work"
    work.mkdir()
    with trial.running([*launcher, program.script, seconds], folder, work, **variables) as process:
        observed = following.follow(process, folder, BEGINNING, math.inf)
    (folder / "curve.json").write_text(json.dumps(observed.curve))
    (folder / "reports.jsonl").write_text("".join(f"{json.dumps(it)}\n" for it in observed.seen))
    return _mark(program, observed, output_in(folder), process.returncode, seconds, bare)


def _lasting_mib_per_minute(curve, seconds):
    """The floor's slope in the middle third of training or in the last, whichever is less. A leak
    rises in both, and a single jump in only one."""
    # The slope is taken over the last two thirds of the time given, which here is each third in turn.
    moved = ([(at - start, size) for at, size in curve] for start in (seconds / 6, seconds / 2))
    slopes = [truth.floor_bytes_per_second(each, seconds / 2) for each in moved]
    return None if None in slopes else min(slopes) * 60 / MIB


def _mark(program, observed, output, status, seconds, bare):
    rate = _lasting_mib_per_minute(observed.curve, seconds)
    sizes = [size / MIB for at, size in observed.curve if seconds / 3 <= at < seconds] or [0]
    marks = {
        "trained": status == 0 and bool(re.search(END, output)),
        "level": rate is not None and rate < LEVEL_MIB_PER_MINUTE,
    }
    said = [
        "no truth" if rate is None else f"truth {rate:+.1f} MiB/min",
        f"{min(sizes):.0f} to {max(sizes):.0f} MiB",
    ]
    final = observed.reports["exit"] or {}
    if not bare:
        first_leak = next(filter(leaks, observed.seen), None)
        marks |= {
            "no alarm": not first_leak and not alarms(output),
            "verdict": final.get("verdict") in program.verdicts,
        }
        said += [f"{final.get('step') or 0:,} steps", f"end: {answer(final) or 'no report'}"]
        said += [f"first alarm: {answer(first_leak)}"] if first_leak else alarms(output)[:1]
    values = {"mib_per_minute": rate, "verdict": final.get("verdict"), "step": final.get("step")}
    return Result(", ".join(said), failed(marks), values)


def _cells(bare, results):
    watched = {
        "no alarm at any time": count_right(results, "trained", "no alarm"),
        "right at the end": count_right(results, "trained", "verdict"),
    }
    level = count_right(results, "trained", "level")
    return {**({} if bare else watched), "level, by the kernel": level, "misses": misses(results)}


def healthy(seconds=90.0, bare=False):
    """Healthy programs of our own, on six further libraries.

    Each trains for `seconds`, and then ends by itself. `bare` leaves leakwatch out.
    """
    cases = [
        Case(
            f"{program.name} {'bare' if bare else 'run'}",
            partial(run, program, seconds=seconds, bare=bare),
            at_once=2,
            install=program.release.install,
        )
        for program in PROGRAMS
    ]
    row = "unwatched" if bare else "`leakwatch run`"
    yield Figures("healthy", row, cases, partial(_cells, bare))
