"""The long forms of the stress tests."""

import sys
import textwrap
from collections import Counter
from functools import partial

from benchmarks.stress import arming, events, kills, mix
from benchmarks.suite import CannotRun, Case, Figures, Result, count_right, misses

MOST_HARMS_SHOWN = 5
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def _mix(seed, forks, signals, without, hang_seconds, folder):
    """The bare twin must come through unharmed too, or the watched run would prove nothing."""
    wrong = []
    for twin, ingredients in (("bare", mix.BARE), ("watched", mix.WATCHED)):
        chosen = [each for each in ingredients if each not in without]
        tally = mix.run(seed, forks, signals, chosen, hang_seconds)
        wrong += [f"{twin}: {harm}" for harm in mix.HARMS if tally.counts[harm]]
        for harm in tally.harms[:MOST_HARMS_SHOWN]:
            print(textwrap.indent(f"seed {seed}, {twin}: {harm}", "    "))
    return Result(str(tally), wrong, dict(tally.counts))


def _mix_cells(results):
    total = mix.Tally(sum((Counter(each.values) for each in results), Counter()))
    counts = {
        "forks": total.forks,
        "hung": total.counts[mix.HUNG_FORK],
        "signals": total.signals,
        "of those, inside leakwatch": total.counts[events.SIGNAL_IN_LEAKWATCH],
        "lost": total.counts[events.SIGNAL_LOST],
        "crashes": total.counts[mix.CRASH],
    }
    return {**{name: f"{count:,}" for name, count in counts.items()}, "misses": misses(results)}


def _arm(setting, cycles, folder):
    process = arming.churn(setting, cycles)
    if process is None:
        raise CannotRun(setting)
    print(f"{process.stdout}{process.stderr}".strip())
    return Result(wrong=[f"status {process.returncode}"] * bool(process.returncode))


def _kill(seed, folder):
    return Result(wrong=["no record"] * (kills.kill_at_random(seed) == 0))


def _cells(what, results):
    return {"result": f"{count_right(results)} {what} {misses(results)}"}


def stress(
    seeds=20,
    forks=500,
    signals=500,
    without=(),
    hang_seconds=mix.HANG_SECONDS,
    cycles=1000,
    killed_runs=30,
):
    """Races: a random mix of forks, signals and threads; arming again and again; random kills.

    `forks` and `signals` are for each seed of the mix, and `without` leaves ingredients out of it.
    """
    if unknown := set(without) - set(mix.WATCHED):
        raise SystemExit(f"the mix has no {', '.join(unknown)}: it has {', '.join(mix.WATCHED)}")
    settings = forks, signals, without, hang_seconds
    cases = [Case(f"mix {n} on {PYTHON}", partial(_mix, n, *settings)) for n in range(seeds)]
    yield Figures("stress-mix", f"Python {PYTHON}", cases, _mix_cells)
    cases = [Case(f"arming {it} on {PYTHON}", partial(_arm, it, cycles)) for it in arming.SETTINGS]
    yield Figures("stress", "arming", cases, partial(_cells, f"settings passed {cycles:,} cycles"))
    cases = [Case(f"kills {n} on {PYTHON}", partial(_kill, n)) for n in range(killed_runs)]
    yield Figures("stress", "kills", cases, partial(_cells, "left files that open"))
