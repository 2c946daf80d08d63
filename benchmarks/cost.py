"""CPU time over that of a bare run, with the two running on one core at the same time.

Runs made one after the other differ by more than what is being measured. Sharing a core, each
gets half of it, so the watch's timers fire twice as often per second of work as they would alone.
"""

import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import psutil

from benchmarks.suite import Case, Figures, Result, as_said, median_and_range
from benchmarks.trial import end, on_this_host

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
SECONDS = {"bare": 80, "watched": 240, "armed": 40, "tracemalloc": 30, "memray": 30, "rllib-tracking": 120}  # fmt: skip
LEAKY_SECONDS = 600
LAST_CORE = max(os.sched_getaffinity(0))
STRETCHES = 4


@contextlib.contextmanager
def side(arguments, core):
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        open(Path(folder, "output"), "wb") as output,
    ):
        process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.workloads", *arguments],
            env={**on_this_host(folder), "LEAKWATCH_LOG_DIR": folder, "PYTHONHASHSEED": "0"},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            # Not a new session, which the scheduler would give a share of its own.
            preexec_fn=lambda: (os.setpgid(0, 0), os.sched_setaffinity(0, [core])),
        )
        try:
            yield process, Path(output.name)
        finally:
            end(process)


def pieces(output, word="cpu "):
    lines = output.read_text(errors="replace").splitlines()
    return [float(line.split()[1]) for line in lines if line.startswith(word)]


def private_mib(process):
    workers = psutil.Process(process.pid).children()
    return sum(each.memory_full_info().uss for each in workers) / len(workers) / 2**20


def start_together(sides):
    """False if one has ended instead."""
    while not all(b"ready\n" in output.read_bytes() for _, output in sides):
        if any(process.poll() is not None for process, _ in sides):
            return False
        time.sleep(0.2)
    for process, _ in sides:
        process.stdin.write(b"\n")
        process.stdin.flush()
    return True


def whole_runs(name, mode, rest, core, pairs):
    ratios, own = [], []
    baseline = "idle-thread" if "against-idle-thread" in rest else "bare"
    for _ in range(pairs):
        with (
            side([name, baseline, *rest], core) as bare,
            side([name, mode, *rest], core) as watched,
        ):
            if not start_together((bare, watched)) or bare[0].wait() or watched[0].wait():
                raise SystemExit(bare[1].read_text() + watched[1].read_text())
            whole = pieces(bare[1])[-1]
            ratios.append(pieces(watched[1])[-1] / whole)
            own += pieces(watched[1], "own ")
    print(f"{name} {mode}: the watch's own threads took {median(own):.2f} s of {whole:.0f} s")
    return median_and_range(ratios)


def timed_run(name, mode, rest, core, seconds):
    seconds = seconds or (LEAKY_SECONDS if "leaky" in rest else SECONDS[mode])
    with side([name, "bare", *rest], core) as bare, side([name, mode, *rest], core) as other:
        sides = bare, other
        if start_together(sides):
            time.sleep(seconds)
        if failed := [output for process, output in sides if process.poll() is not None]:
            raise SystemExit(failed[0].read_text())
        pairs = [(0.0, 0.0), *zip(*(pieces(output) for _, output in sides), strict=False)]
        memory = (
            f"; {private_mib(other[0]) - private_mib(bare[0]):+.1f} MiB a worker"
            if "workers" in name
            else ""
        )
    if len(pairs) < 2:
        raise SystemExit(f"no piece of work ended within {seconds} s")
    cuts = sorted({round(n * (len(pairs) - 1) / STRETCHES) for n in range(STRETCHES + 1)})
    ratios = [
        (pairs[b][1] - pairs[a][1]) / (pairs[b][0] - pairs[a][0])
        for a, b in itertools.pairwise(cuts)
    ]
    return f"{pairs[-1][1] / pairs[-1][0]:.3f} ({min(ratios):.3f} to {max(ratios):.3f}){memory}"


def compare(entry, core, seconds, pairs, folder):
    name, mode, *rest = entry.split()
    if name in WHOLE_RUNS:
        return Result(whole_runs(name, mode, rest, core, pairs))
    return Result(timed_run(name, mode, rest, core, seconds))


def cost(seconds=0.0, pairs=5, core=LAST_CORE):
    """CPU time over that of a bare run, beside tracemalloc's and memray's.

    `seconds` replaces the time of each timed run, and `pairs` is for the whole runs.
    """

    def figures(table, row, column, entry):
        case = Case(entry, partial(compare, entry, core, seconds, pairs))
        return Figures(table, row, [case], partial(as_said, column=column))

    for (mode, row), (name, column) in itertools.product(
        WHOLE_RUN_MODES.items(), WHOLE_RUNS.items()
    ):
        yield figures("cost-whole", row, column, f"{name} {mode}")
    for (name, row), (mode, column) in itertools.product(WORKLOADS.items(), MODES.items()):
        yield figures("cost-timed", row, column, f"{name} {mode}")
    for entry, row in OTHER_ENTRIES.items():
        yield figures("cost-other", row, "ratio", entry)
