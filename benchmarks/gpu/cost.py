"""Host CPU time of a GPT-2 training step, over that of a bare run on the same core at the same time.

As in `benchmarks.cost`, each side gets half of the core, so the watch's timers fire twice as often
per step as they would alone. Start-up is left out. `bare` against itself shows the noise.
"""

import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import trial
from benchmarks.cost import LAST_CORE, pieces
from benchmarks.gpu.cases import ENVIRONMENT
from benchmarks.suite import ROOT, Case, Figures, Result, as_said, median_and_range

MODES = {
    "bare": "bare: the noise",
    "watched": "watched",
    "history-state": 'torch\'s `_record_memory_history("state")` with Python stacks',
    "history": "the same at its defaults",
}
SIMULATED = {"SIMULATED_CUDA_MIB": "16384", "SIMULATED_CUDA_DEVICES": "1"}
# The first steps make the optimizer's state and fill the allocator's cache.
WARM_UP_STEPS = 10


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


def compare(mode, core, pairs, seconds, folder):
    found = [pair(mode, core, seconds) for _ in range(pairs)]
    step_seconds, _, allocations = map(median, zip(*found, strict=True))
    return Result(
        f"{median_and_range([other / bare for bare, other, _ in found])}, {pairs} pairs of "
        f"{seconds:.0f} s; a bare step takes {1000 * step_seconds:.0f} ms, "
        f"with {allocations:,.0f} allocations"
    )


def gpu_cost(pairs=5, seconds=30.0, core=LAST_CORE):
    """The host's CPU time for a training step of GPT-2, over that of a bare run."""
    for mode, row in MODES.items():
        case = Case(mode, partial(compare, mode, core, pairs, seconds), environment=ENVIRONMENT)
        yield Figures("gpu-cost", row, [case], as_said)
