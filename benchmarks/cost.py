"""CPU time over that of a bare run, with the two running on one core at the same time.

Runs made one after the other differ by more than what is being measured. Sharing a core, each
gets half of it, so the watch's timers fire twice as often per second of work as they would alone.
"""

import contextlib
import itertools
import os
import time
from functools import partial
from statistics import median

import numpy as np
import psutil

from benchmarks import trial
from benchmarks.gpu.cases import ENVIRONMENT
from benchmarks.marking import output_in
from benchmarks.suite import ROOT, Case, Figures, Result, as_said
from leakwatch.support.boundary import RAISE_VARIABLE

# An entry is a workload, a mode and the workload's options, as `benchmarks.workloads` takes them.
# These two do a fixed amount of work, in several pairs. The others run for a fixed time, in one.
WHOLE_RUNS = {
    "ppo-whole": "healthy PPO on CartPole",
    "allocate-whole": "a loop that only allocates",
}
WHOLE_RUN_MODES = {
    "watched against-idle-thread": "leakwatch, against a bare run with one sleeping thread, as most real programs have",
    "watched": "leakwatch, against a bare run with no second thread",
    "memray short": "memray, against the latter",
    "tracemalloc short": "tracemalloc with one frame, against the latter",
}
WORKLOADS = {
    "ppo-cartpole": "PPO on CartPole",
    "ppo-images": "PPO on images",
    "keras-fit": "Keras `fit`, TensorFlow",
    "rllib-ppo": "RLlib PPO; the peers see only its driver",
    "allocate": "a loop that only allocates",
}
MODES = {
    "bare": "bare: the noise",
    "watched": "watched, healthy",
    "armed": "sampler always armed",
    "tracemalloc": "tracemalloc, one frame",
    "memray": "memray",
}
OTHER_ENTRIES = {
    "ppo-whole bare": "whole runs of PPO, both bare: the noise",
    "ppo-whole watched spiky": "whole runs of PPO, with a spike of 500 MiB after each rollout",
    "ppo-cartpole watched leaky": "PPO with a leak, diagnosis included",
    "32-workers watched 8": "PPO with 8 forked workers",
    "32-workers watched 32": "PPO with 32 forked workers",
    # The new stack's episodes lack what it writes to.
    "rllib-ppo rllib-tracking old-stack": "RLlib's own memory tracking, on the old API stack",
}
GPU_MODES = {
    "bare": "bare: the noise",
    "watched": "watched",
    "history-state": 'torch\'s `_record_memory_history("state")` with Python stacks',
    "history": "the same at its defaults",
}
VARIABLES = {
    "PYTHONHASHSEED": "0",
    RAISE_VARIABLE: "",
    "SIMULATED_CUDA_MIB": "16384",
    "SIMULATED_CUDA_DEVICES": "1",
}
SECONDS = {"bare": 80, "watched": 240, "armed": 40, "tracemalloc": 30, "memray": 30, "rllib-tracking": 120}  # fmt: skip
LEAKY_SECONDS = 600
LAST_CORE = max(os.sched_getaffinity(0))
STRETCHES = 4


@contextlib.contextmanager
def pair(name, modes, rest, core, folder):
    """Two sides on one core, started together once both are ready: each one's process and folder."""
    with contextlib.ExitStack() as stack:
        sides = []
        for number, mode in enumerate(modes):
            own, command = folder / str(number), ["-m", "benchmarks.workloads", name, mode, *rest]
            running = trial.running(command, own, ROOT, core=core, **VARIABLES)
            sides.append((stack.enter_context(running), own))
        while not all("ready\n" in output_in(own) for _, own in sides):
            stop_if_failed(sides)
            time.sleep(0.2)
        for process, _ in sides:
            process.stdin.write(b"\n")
            process.stdin.flush()
        yield sides
        stop_if_failed(sides)


def stop_if_failed(sides):
    for process, folder in sides:
        if process.poll():
            raise SystemExit(output_in(folder))


def pieces(folder, word="cpu "):
    lines = output_in(folder).splitlines()
    return [float(line.split()[1]) for line in lines if line.startswith(word)]


def median_and_range(ratios):
    return f"{median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"


def private_mib(process):
    workers = psutil.Process(process.pid).children()
    return sum(each.memory_full_info().uss for each in workers) / len(workers) / 2**20


def own_threads_seconds(process):
    """The CPU time of the watch's threads so far."""
    total = 0.0
    for thread in psutil.Process(process.pid).threads():
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(thread.id).name() == "leakwatch":
                total += thread.user_time + thread.system_time
    return total


def whole_runs(entry, core, pairs, folder):
    name, mode, *rest = entry.split()
    ratios, own = [], []
    modes = "idle-thread" if "against-idle-thread" in rest else "bare", mode
    for number in range(pairs):
        with pair(name, modes, rest, core, folder / str(number)) as (bare, other):
            bare[0].wait(), other[0].wait()
        whole = pieces(bare[1])[-1]
        ratios.append(pieces(other[1])[-1] / whole)
        own += pieces(other[1], "own ")
    print(f"{entry}: the watch's own threads took {median(own):.2f} s of {whole:.0f} s")
    return Result(median_and_range(ratios))


def timed_pair(entry, core, seconds, folder):
    """Each side's CPU time at the start and after each piece of work, the part of the second side's
    that the watch's threads took, and any note on memory."""
    name, mode, *rest = entry.split()
    with pair(name, ("bare", mode), rest, core, folder) as (bare, other):
        own_before = own_threads_seconds(other[0])
        time.sleep(seconds)
        times = [[0.0, *pieces(side[1])] for side in (bare, other)]
        stop_if_failed((bare, other))
        own = own_threads_seconds(other[0]) - own_before
        more = "workers" in name and private_mib(other[0]) - private_mib(bare[0])
    if min(map(len, times)) < 2:
        raise SystemExit(f"no piece of work ended within {seconds} s")
    return times, own, f"; {more:+.1f} MiB a worker" if more else ""


def ratios_in_stretches(bare, other, stretches):
    """How many times as much work the bare side did in each stretch of CPU time. To compare the same
    pieces instead would be to compare different moments, and the machine's speed drifts."""
    cuts = np.linspace(0, min(bare[-1], other[-1]), stretches + 1)
    done = [np.diff(np.interp(cuts, side, range(len(side)))) for side in (bare, other)]
    return list(done[0] / done[1])


def timed_run(entry, core, seconds, folder):
    seconds = seconds or (LEAKY_SECONDS if "leaky" in entry else SECONDS[entry.split()[1]])
    times, _, note = timed_pair(entry, core, seconds, folder)
    (whole,), ratios = ratios_in_stretches(*times, 1), ratios_in_stretches(*times, STRETCHES)
    return Result(f"{whole:.3f} ({min(ratios):.3f} to {max(ratios):.3f}){note}")


def gpu_pairs(mode, core, pairs, seconds, folder):
    runs = [timed_pair(f"gpt2 {mode}", core, seconds, folder / str(n)) for n in range(pairs)]
    ratios = [ratios_in_stretches(*times, 1)[0] for times, _, _ in runs]
    step_seconds = median(bare[-1] / (len(bare) - 1) for (bare, _), _, _ in runs)
    own_share = median(own / bare[-1] for (bare, _), own, _ in runs)
    of_threads = f"{own_share:.3f} of that is the watch's threads; " if own_share else ""
    (allocations,) = pieces(folder / "0" / "1", "allocations ")
    return Result(
        f"{median_and_range(ratios)}, {pairs} pairs of {seconds:.0f} s; {of_threads}"
        f"a bare step takes {1000 * step_seconds:.0f} ms, with {allocations:,.0f} allocations"
    )


def gpu_cost(pairs=5, seconds=30.0, core=LAST_CORE):
    """The host's CPU time for a training step of GPT-2, over that of a bare run."""
    for mode, row in GPU_MODES.items():
        case = Case(mode, partial(gpu_pairs, mode, core, pairs, seconds), environment=ENVIRONMENT)
        yield Figures("gpu-cost", row, [case], as_said)


def cost(seconds=0.0, pairs=5, core=LAST_CORE):
    """CPU time over that of a bare run, beside tracemalloc's and memray's.

    `seconds` replaces the time of each timed run, and `pairs` is for the whole runs.
    """

    def figures(table, row, column, entry):
        run, amount = (
            (whole_runs, pairs) if entry.split()[0] in WHOLE_RUNS else (timed_run, seconds)
        )
        case = Case(entry, partial(run, entry, core, amount))
        return Figures(table, row, [case], partial(as_said, column=column))

    for (mode, row), (name, column) in itertools.product(
        WHOLE_RUN_MODES.items(), WHOLE_RUNS.items()
    ):
        yield figures("cost-whole", row, column, f"{name} {mode}")
    for (name, row), (mode, column) in itertools.product(WORKLOADS.items(), MODES.items()):
        yield figures("cost-timed", row, column, f"{name} {mode}")
    for entry, row in OTHER_ENTRIES.items():
        yield figures("cost-other", row, "ratio", entry)
