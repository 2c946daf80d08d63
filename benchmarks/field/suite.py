"""Scores leakwatch on other people's training programs."""

from functools import partial
from pathlib import Path

from benchmarks.field import runs
from benchmarks.field.catalog import PROGRAMS
from benchmarks.suite import ROOT, Case, Figures, count_right, make, misses, runs_at_once

# How many run at once, on the two cores of the machine in the docs: one for each core, or two.
LOADS = {"idle": 2, "busy": 4}
MODES = {"run": "`leakwatch run`", "callback": "the callback", "bare": "unwatched"}
SOAKED = {"zoo_ppo": "rl_zoo3's PPO", "trl_sft": "TRL's SFT"}


def _case(program, part, mode, load, at_once, **settings):
    return Case(
        f"{program.name} {part} {mode} {load}",
        partial(runs.run, program, part, mode, **settings),
        (program.origin,),
        at_once,
        install=partial(make, f"{program.environment}/ready"),
    )


def _rest(results):
    shares = [each.values["rest"] for each in results if each.values["rest"] is not None]
    return {
        "the rest, at most": f"{max(shares):.0%}, in {len(shares)} of the runs" if shares else ""
    }


def _healthy_cells(results):
    cells = {"right": count_right(results), "misses": misses(results), **_rest(results)}
    return {**runs_at_once(results), **cells}


def _planted_cells(results):
    found = count_right(results, "trained", "report", "found", "line", "holder", "one leak")
    return {
        **runs_at_once(results),
        "one leak, with its line and holder": found,
        "rate within 25%": count_right(results, "rate"),
        **_rest(results),
    }


def field(seconds=180.0, bare=False, record=False, checkout=""):
    """Other people's programs, healthy and with a planted leak, on an idle and a busy machine.

    `seconds` count from the first sign of training. `bare` leaves leakwatch out, and `checkout`
    takes it from another folder. With `record` and --keep, each run leaves its recordings.
    """
    settings = {"seconds": seconds, "record": record, "checkout": Path(checkout or ROOT).resolve()}
    groups = (
        [("bare", None)] if bare else [("run", "shipped"), ("run", "driver"), ("callback", None)]
    )
    for load, at_once in LOADS.items():
        for part, cells in ("healthy", _healthy_cells), ("planted", _planted_cells):
            for mode, origin in groups:
                cases = [
                    _case(program, part, mode, load, at_once, **settings)
                    for program in PROGRAMS
                    if origin in (None, program.origin)
                    and (part == "healthy" or program.plant)
                    and (mode != "callback" or program.callback)
                ]
                row = ", ".join(filter(None, (MODES[mode], origin, load)))
                yield Figures(f"field-{part}", row, cases, cells)


def _soak_cells(results):
    (result,) = results
    alarms = "an alarm" if {"no leak", "no alarm"} & set(result.wrong) else "no alarm"
    told = f"{result.values['step']:,} steps, {alarms}"
    return {"result": "did not train" if "trained" in result.wrong else told}


def soak(seconds=3630.0):
    """Two of the field's programs, for over an hour each."""
    for program in (each for each in PROGRAMS if each.name in SOAKED):
        settings = {"seconds": seconds, "record": False, "checkout": ROOT}
        case = _case(program, "healthy", "run", "long", len(SOAKED), **settings)
        yield Figures("soak", SOAKED[program.name], [case], _soak_cells)
