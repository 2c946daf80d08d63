"""Host CPU time of a GPT-2 training step, over that of a bare run on the same core at the same time.

As in `benchmarks.cost`, each side gets half of the core, so the watch's timers fire twice as often
per step as they would alone. Start-up is left out. `bare` against itself shows the noise.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks import trial
from benchmarks.cost import pieces

MODES = ("bare", "watched", "history-state", "history")
SIMULATED = {"SIMULATED_CUDA_MIB": "16384", "SIMULATED_CUDA_DEVICES": "1"}
# The first steps make the optimizer's state and fill the allocator's cache.
WARM_UP_STEPS = 10
ROOT = Path(__file__).parents[2]


def side(mode, core, folder):
    command = ["-m", "benchmarks.gpu.workload", mode, core]
    return trial.running(command, folder, cwd=ROOT, PYTHONHASHSEED="0", **SIMULATED)


def step_times(sides):
    """Each side's CPU time at the end of every step so far."""
    for process, output in sides:
        if process.poll() is not None:
            raise SystemExit(output.read_text(errors="replace"))
    return [pieces(output) for _, output in sides]


def pair(mode, core, seconds):
    """The CPU seconds of a bare step and of one in this mode, and the allocations in a step."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folders = Path(scratch, "bare"), Path(scratch, "other")
        with side("bare", core, folders[0]) as bare, side(mode, core, folders[1]) as other:
            sides = [(bare, folders[0] / "output"), (other, folders[1] / "output")]
            while min(counts := [len(each) for each in step_times(sides)]) < WARM_UP_STEPS:
                time.sleep(0.5)
            time.sleep(seconds)
            times = [
                each[count - 1 :] for each, count in zip(step_times(sides), counts, strict=True)
            ]
            (allocations,) = pieces(sides[1][1], "allocations ")
    if min(map(len, times)) < 2:
        raise SystemExit(f"no step ended within {seconds} s")
    return *((each[-1] - each[0]) / (len(each) - 1) for each in times), allocations


def summary(pairs):
    ratios = [other / bare for bare, other, _ in pairs]
    bare, _, allocations = map(median, zip(*pairs, strict=True))
    return (
        f"{median(ratios):.3f}  ({min(ratios):.3f} to {max(ratios):.3f} in {len(pairs)} pairs;"
        f" a bare step takes {1000 * bare:.0f} ms; {allocations:,.0f} allocations a step)"
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.cost", description=__doc__)
    parser.add_argument("modes", nargs="*", default=MODES, help=f"any of {', '.join(MODES)}")
    parser.add_argument("--core", type=int, default=max(os.sched_getaffinity(0)))
    parser.add_argument("--pairs", type=int, default=5, help="for each mode")
    parser.add_argument("--seconds", type=float, default=30.0, help="measured in each pair")
    options = parser.parse_args()
    if unknown := set(options.modes) - set(MODES):
        parser.error(f"there is no mode {', '.join(unknown)}")
    for mode in options.modes:
        pairs = [pair(mode, options.core, options.seconds) for _ in range(options.pairs)]
        print(f"{mode:14} {summary(pairs)}", flush=True)


if __name__ == "__main__":
    main()
