"""Judges thousands of hours of made-up training, shaped after the recordings of real programs."""

import argparse
import math
import random
import statistics
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import groupby, pairwise
from pathlib import Path

from benchmarks import recording
from benchmarks.made_up import MIB, Run, slope, stairs, teeth, walk
from leakwatch.analysis.forecast import Pace, forecast
from leakwatch.analysis.leaks.series import floor_of, troughs
from leakwatch.report import Limit, Node, Process

RECORDINGS = Path(__file__).parent.parent / "tests" / "core" / "recordings"
HOURS_PER_RUN = 4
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
    return [fit(path) for path in sorted(RECORDINGS.glob("healthy-*"))]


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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=int, default=10_000, help="of healthy training")
    parser.add_argument(
        "--leaks", type=int, default=500, help="for the bound, and for the forecast"
    )
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    with ProcessPoolExecutor(options.jobs) as pool:
        for name, trial in (('"no leak faster than"', bounds), ("the forecast's range", forecasts)):
            marks = [mark for each in pool.map(trial, range(options.leaks)) for mark in each]
            print(f"{name} held {sum(marks)} times of {len(marks)}", flush=True)
        counts = list(pool.map(healthy, range(options.hours // HOURS_PER_RUN), chunksize=10))
    suspected, confirmed = map(sum, zip(*counts, strict=True))
    print(
        f"{len(counts)} healthy runs of {HOURS_PER_RUN} h: {suspected} suspicions, {confirmed} confirmed"
    )


if __name__ == "__main__":
    main()
