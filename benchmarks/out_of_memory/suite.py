"""Runs programs out of memory, and their twins near it, and marks what leakwatch says."""

from functools import partial

from benchmarks.marking import answer
from benchmarks.out_of_memory import scoring
from benchmarks.out_of_memory.cases import CASES, MIB
from benchmarks.out_of_memory.confinement import missing
from benchmarks.suite import CannotRun, Case, Figures, Result, right_and_misses

AT_ONCE = 2


def _attempt(shortage, run, folder):
    if lacking := missing(shortage):
        raise CannotRun(", ".join(lacking))
    outcome = run(shortage, folder)
    used = (outcome.measured.highest_bytes + outcome.measured.neighbour_bytes) / MIB
    ending = f"{scoring.ending(shortage, outcome)} at {used:.0f} of {shortage.limit // MIB} MiB"
    memray = outcome.memray_bytes and f"memray {outcome.memray_bytes / MIB:.0f} MiB"
    return Result(answer(outcome.report, memray, ending), outcome.wrong)


def out_of_memory(bare=False, memray=True):
    """Programs that run out of memory, and their twins that come near the limit and live.

    `bare` leaves leakwatch out and checks only the endings. `memray` compares each twin's largest use.
    """
    run = scoring.run_bare if bare else partial(scoring.run, memray=memray)
    fatal = {name: each for name, each in CASES.items() if each.why}
    for row, tag, shortages in (
        ("programs that run out", "fatal", fatal),
        ("their twins", "healthy", {f"{name} fixed": it.fixed() for name, it in fatal.items()}),
        ("other endings", "healthy", {name: it for name, it in CASES.items() if not it.why}),
    ):
        cases = [
            Case(name, partial(_attempt, each, run), (tag,), AT_ONCE)
            for name, each in shortages.items()
        ]
        yield Figures("out-of-memory", row, cases, right_and_misses)
