"""Judges thousands of hours of made-up training, shaped after the recordings of real programs."""

import math
import os
import random
import statistics
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby, pairwise

from benchmarks import recording, recordings
from benchmarks.made_up import MIB, Run, slope, stairs, teeth, walk
from benchmarks.suite import Case, Figures, Result
from leakwatch.analysis.forecast import Pace, forecast
from leakwatch.analysis.leaks.series import floor_of, troughs
from leakwatch.report import Limit, Node, Process

HOURS_PER_RUN = 4
SEEDS_PER_CASE = 100
# The recorded programs are small, so each run scales their sizes and times by a factor in these ranges.
SIZES, TIMES = (0.5, 8), (0.5, 2)
TROUGH_SECONDS = 10
MOST_STAIRS = 8
CYCLE_SECONDS = 5


@dataclass(frozen=True)
class Shape:
    tooth_bytes: float
    tooth_seconds: float
    stairs: tuple[tuple[float, float], ...]  # the bytes and time of each
    walk_bytes: float
    walk_stride: float
    has_steps: bool


def fit(path):
    readings = [each for _, each in recording.readings(recording.rows(path))]
    # Without what comes before the first step, and without the teardown.
    readings = ([each for each in readings if each.moment.step] or readings)[:-3]
    times = [each.moment.seconds - readings[0].moment.seconds for each in readings]
    heap = [each.vitals.heap_bytes for each in readings]
    floor, lows = floor_of(heap), troughs(times, heap, round(times[-1] / TROUGH_SECONDS))
    above = [value - low for value, low in zip(heap, floor, strict=True)]
    height = statistics.quantiles(above, n=20)[-1]
    # A tooth spends half of its time in its upper half.
    highs = groupby(zip(above, pairwise(times), strict=False), lambda it: it[0] > height / 2)
    halves = [sum(b - a for _, (a, b) in stretch) for is_high, stretch in highs if is_high]
    jumps = [(later - low, at) for (low, later), at in zip(pairwise(floor), times[1:], strict=True)]
    falls = [low - later for low, later in pairwise(lows) if later < low] or [0]
    return Shape(
        tooth_bytes=height,
        tooth_seconds=2 * statistics.median(halves or [1]),
        stairs=tuple(sorted(jumps)[-MOST_STAIRS:]),
        walk_bytes=max(low - level for low, level in zip(lows, floor_of(lows), strict=True)) + 1,
        walk_stride=math.hypot(*falls) / math.sqrt(len(falls) * TROUGH_SECONDS),
        has_steps=readings[-1].moment.step > 0,
    )


@cache
def shapes():
    return [fit(path) for path in sorted(recordings.FIELD.glob("healthy-*"))]


def between(generator, low, high):
    return low * (high / low) ** generator.random()


def made_up(generator, **leaking):
    shape = generator.choice(shapes())
    size, time = between(generator, *SIZES), between(generator, *TIMES)

    def warm_up(own):
        return lambda now: size * sum(amount for amount, at in own if now > at * time)

    lines = {
        "rollout": teeth(size * shape.tooth_bytes, time * shape.tooth_seconds),
        "queue": walk(size * shape.walk_bytes, size * shape.walk_stride, generator.random()),
        **{f"warm_up{n}": warm_up(shape.stairs[n::2]) for n in range(2)},
    }
    run = Run(lines | leaking, seed=generator.random())
    if shape.has_steps:
        run.cycle_seconds = CYCLE_SECONDS
    else:
        run.steps = slope(0)
    return run


def healthy(seed, hours=HOURS_PER_RUN):
    """How many leaks it suspected, and how many of them it confirmed."""
    run, suspected, confirmed = made_up(random.Random(seed)), set(), set()
    while run.seconds < hours * 3600:
        leaks = [
            each for each in run.until(run.seconds + 2).judge.findings if each.verdict == "leak"
        ]
        suspected.update(each.id for each in leaks)
        confirmed.update(each.id for each in leaks if each.confidence == "confirmed")
    return len(suspected), len(confirmed)


def bounds(seed):
    """For each time at which a slow leak passed for stable, whether the bound was true."""
    generator = random.Random(seed)
    rate = between(generator, 0.1, 30) * MIB / 60
    leak = generator.choice(
        [slope(rate), stairs(rate, between(generator, 1, 30), generator.random())]
    )
    run = made_up(generator, leak=leak)
    found = (run.until(seconds).judge.rules_out_per_second for seconds in (30, 60, 180, 600))
    return [bound >= rate for bound in found if bound]


def forecasts(seed):
    """For each forecast, whether the limit was reached within its range. Training's pace drifts by
    a fifth either way."""
    generator = random.Random(seed)
    rate, period = between(generator, 0.3, 10) * MIB, between(generator, 20, 600)
    shape = generator.choice(
        [slope(rate), stairs(rate, between(generator, 1, 10), generator.random())]
    )
    ends, phase = between(generator, 400, 7200), generator.uniform(0, math.tau)

    def leak(now):
        return shape(now + period / math.tau * (1 + math.sin(now / period * math.tau + phase)) / 5)

    run, held = made_up(generator, leak=leak), []
    for seconds in (30, 60, 120, 240):
        judge, used = run.until(seconds).judge, int(leak(run.seconds))
        per_second, growing_seconds = judge.history.measured_growth()
        process = Process(0, "main", growth_per_second=per_second, growing_seconds=growing_seconds)
        node = Node(None, Limit("made up", int(leak(ends)), used))
        if (found := forecast(judge.findings, [process], [node], Pace())) and found.seconds:
            held.append(found.seconds_range[0] <= ends - run.seconds <= found.seconds_range[1])
    return held


def _count_alarms(seeds, folder):
    suspected, confirmed = map(sum, zip(*map(healthy, seeds), strict=True))
    return Result(values={"runs": len(seeds), "suspected": suspected, "confirmed": confirmed})


def _count_true(trial, seeds, folder):
    marks = [mark for seed in seeds for mark in trial(seed)]
    return Result(values={"true": sum(marks), "all": len(marks)})


def _cells(wording, results):
    totals = {key: sum(each.values[key] for each in results) for key in results[0].values}
    return {"result": wording.format(**totals)}


def simulate(hours=10_000, leaks=500):
    """Thousands of hours of made-up training, shaped after the recordings of real programs."""
    alarms = "{suspected} suspicions in {runs:,} runs, of which {confirmed} were confirmed"
    held = "held {true:,} times of {all:,}"
    for name, row, count, run, wording in (
        ("healthy", f"{hours:,} healthy hours", hours // HOURS_PER_RUN, _count_alarms, alarms),
        ("bounds", '"no leak faster than"', leaks, partial(_count_true, bounds), held),
        ("forecasts", "the forecast's range", leaks, partial(_count_true, forecasts), held),
    ):
        batches = (range(count)[at : at + SEEDS_PER_CASE] for at in range(0, count, SEEDS_PER_CASE))
        cases = [
            Case(f"{name} {seeds[0]}-{seeds[-1]}", partial(run, seeds), at_once=os.cpu_count())
            for seeds in batches
        ]
        yield Figures("simulate", row, cases, partial(_cells, wording))
