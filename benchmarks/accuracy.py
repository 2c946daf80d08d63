"""Runs the scenarios and their healthy twins as a user would, and marks each answer."""

import statistics
from functools import partial
from typing import NamedTuple

from benchmarks import advice, trial
from benchmarks.catalog import ELSEWHERE, GROUPS
from benchmarks.marking import answer, leaks
from benchmarks.suite import (
    Case,
    Figures,
    Result,
    count_right,
    misses,
    right_and_misses,
    runs_at_once,
)
from leakwatch.support import clock

# Each answer is read at its deadline, counted from the first step, and again this much later.
DEADLINE_SECONDS, STEPLESS_DEADLINE_SECONDS, LATER_SECONDS = 30, 90, 10
# Time for a suspicion to be raised and withdrawn.
WITHDRAWAL_SECONDS = 150
# The quick form waits this many deadlines for a right answer. It checks answers, not their speed.
QUICK_PATIENCE = 4

# Each row's groups of scenarios, and how many of them run at once.
ROWS = {
    "Python, tensor graphs, native code and libraries": (
        ("python", "graphs", "native", "libraries", "no-leak"),
        8,
    ),
    "SB3, env and loader workers, Keras, Lightning and Transformers": (
        ("sb3", "workers", "trainers"),
        2,
    ),
    "ranks under torchrun, `spawn` and Lightning; Ray's actors and Ray Train": (
        ("ranks", "ray"),
        2,
    ),
    "RLlib: PPO, IMPALA, the old API stack, a learner and two nodes": (("rllib",), 1),
}


class Pace(NamedTuple):
    speed: float  # of the clock, in the quick form
    at_once: int


# Most scenarios sleep between their steps, and so keep up with a fast clock. A busy one does not:
# the faster the clock, the slower its leak seems, until it passes for stable.
SLEEPING, BUSY_AND_HEALTHY = Pace(5, 6), Pace(4, 3)
BUSY_GROUPS = {
    **dict.fromkeys(("graphs", "sb3", "trainers"), Pace(3, 2)),
    **dict.fromkeys(("ranks", "ray", "rllib"), Pace(2, 2)),
}
BUSY_SCRIPTS = {
    **dict.fromkeys(("closed_figures", "vector_env", "loader_cache", "kept_labels"), Pace(3, 3)),
    "piling_workers": Pace(2, 3),
    "sb3_workers": Pace(1.5, 2),
}


def deadline(scenario):
    if scenario.passes_as_leak:
        return WITHDRAWAL_SECONDS
    return DEADLINE_SECONDS if scenario.has_steps else STEPLESS_DEADLINE_SECONDS


def with_twin(scenario):
    return [scenario, scenario.fixed()] if scenario.twin else [scenario]


def name_of(scenario):
    return scenario.command.replace("--", "")


def _health(scenario):
    return "leak" if scenario.verdict == "leak" else "healthy"


def _result(outcome):
    report = {"findings": outcome.false_alarms} if outcome.false_alarms else outcome.report
    seconds = outcome.seconds and round(outcome.seconds, 1)
    fixes = [each["fix"] or "" for each in leaks(outcome.report)]
    return Result(
        answer(report, seconds and f"after {seconds} s"),
        outcome.wrong + outcome.wrong_earlier,
        {"seconds": seconds, "watched_seconds": round(outcome.watched_seconds), "fixes": fixes},
    )


def _at_deadline(scenario, seed, rate, folder):
    first = deadline(scenario) / min(rate, 1)
    options = ["--seed", seed, "--rate", rate]
    return _result(trial.score(scenario, folder, [first, first + LATER_SECONDS], options))


def _leak_cells(results):
    seconds = [each.values["seconds"] for each in results if each.values["seconds"]]
    return {
        **runs_at_once(results),
        "right": count_right(results),
        "median time": f"{statistics.median(seconds):.0f} s" if seconds else "",
        "misses": misses(results),
    }


def _healthy_cells(results):
    minutes = sum(each.values["watched_seconds"] for each in results) / 60
    right = f"{count_right(results)}, in {minutes:.0f} min"
    return {**runs_at_once(results), "right": right, "misses": misses(results)}


def _leaks_and_healthy(table, row, cases):
    leaking = [case for case in cases if "leak" in case.tags]
    healthy = [case for case in cases if "healthy" in case.tags]
    yield Figures(table, row, leaking, _leak_cells)
    yield Figures(table, f"{row}: healthy runs", healthy, _healthy_cells)


def accuracy(seeds=(0,), rates=(1.0,)):
    """Our own scenarios and their twins, in real time, scored at fixed deadlines.

    `rates` are in MiB/s. Scenarios that cannot follow a rate, and healthy ones, get only the first.
    """

    def cases(scenario, group, at_once):
        for seed in seeds:
            for rate in rates if scenario.paced and scenario.verdict == "leak" else rates[:1]:
                name = name_of(scenario) + f" seed-{seed}" * (len(seeds) > 1)
                name += f" rate-{rate}" * (len(rates) > 1)
                run = partial(_at_deadline, scenario, seed, rate)
                yield Case(name, run, (group, _health(scenario)), at_once)

    for row, (groups, at_once) in ROWS.items():
        runs = [(it, group) for group in groups for each in GROUPS[group] for it in with_twin(each)]
        found = [case for run in runs for case in cases(*run, at_once)]
        yield from _leaks_and_healthy("accuracy", row, found)


def old_frameworks():
    """As `accuracy`, for the two frameworks that need an environment of their own."""
    for row, (environment, scenario) in ELSEWHERE.items():
        cases = [
            Case(name_of(it), partial(_at_deadline, it, 0, 1.0), (_health(it),), 1, environment)
            for it in with_twin(scenario)
        ]
        yield from _leaks_and_healthy("old-frameworks", row, cases)


def _on_fast_clock(scenario, speed, variables, folder):
    clock.set_speed(speed)
    variables = {**variables, "_LEAKWATCH_RECORD": str(folder / "recording")}
    limit = QUICK_PATIENCE * deadline(scenario)
    return _result(trial.run(scenario, folder, limit, deadline(scenario), **variables))


def _pace(scenario, group):
    script = scenario.script.stem
    if group not in BUSY_GROUPS and script not in BUSY_SCRIPTS:
        return SLEEPING
    if not scenario.kind:  # there is no growth to wait for
        return BUSY_AND_HEALTHY
    return BUSY_SCRIPTS.get(script) or BUSY_GROUPS[group]


def advice_cells(results):
    by_name = {each.case: each for each in results}
    reasons = {
        name: advice.why_missed(
            it, by_name[name].values.get("fixes", ()), by_name.get(name_of(it.fixed()))
        )
        for it in advice.LEAKING
        if (name := name_of(it)) in by_name
    }
    return right_and_misses(
        [Result(wrong=[why] if why else [], case=name) for name, why in reasons.items()]
    )


def quick():
    """Every scenario and its twin, on a faster clock. A leak's run ends once its answer is right.

    With --keep, each run leaves the recordings of its processes.
    """
    from tests.programs import variables_for  # shortens the imports

    def case(scenario, group):
        pace = _pace(scenario, group)
        variables = variables_for(scenario.script, *scenario.arguments)
        run = partial(_on_fast_clock, scenario, pace.speed, variables)
        return Case(name_of(scenario), run, (group, _health(scenario)), pace.at_once)

    by_name = {}
    for row, (groups, _) in ROWS.items():
        cases = [
            case(it, group) for group in groups for each in GROUPS[group] for it in with_twin(each)
        ]
        cases.sort(key=lambda case: case.at_once)  # like shares fill the machine best
        by_name |= {case.name: case for case in cases}
        yield Figures("quick", row, cases, right_and_misses)
    pairs = [by_name[name_of(it)] for each in advice.LEAKING for it in with_twin(each)]
    yield Figures(
        "quick", "**the advice**, applied as written, ends the growth", pairs, advice_cells
    )
