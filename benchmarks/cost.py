"""CPU time over that of a bare run, with the two running on one core at the same time.

Runs made one after the other differ by more than what is being measured. Sharing a core, each
gets half of it, so the watch's timers fire twice as often per second of work as they would alone.
"""

import argparse
import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

from benchmarks.trial import end, on_this_host

# These do a fixed amount of work, in several pairs. The others run for a fixed time, in one.
WHOLE_RUNS = ("ppo-whole", "allocate-whole")
WORKLOADS = ("ppo-cartpole", "ppo-images", "keras-fit", "rllib-ppo", "allocate")
SECONDS = {
    "bare": 80,
    "watched": 240,
    "armed": 40,
    "tracemalloc": 30,
    "memray": 30,
    "rllib-tracking": 120,
}
PLAN = [
    *(f"{name} {mode}" for name in WHOLE_RUNS for mode in ("watched against-idle-thread", "watched")),
    *(f"{name} {mode} short" for name in WHOLE_RUNS for mode in ("memray", "tracemalloc")),
    "ppo-whole bare",
    "ppo-whole watched spiky",
    *(f"{name} {mode}" for name in WORKLOADS for mode in ("bare", "watched", "armed", "tracemalloc", "memray")),
    "rllib-ppo rllib-tracking old-stack",  # the new stack's episodes lack what it writes to
    "32-workers watched 32",
    "32-workers watched 8",
    "ppo-cartpole watched leaky",
]  # fmt: skip
LEAKY_SECONDS = 600
STRETCHES = 4
PAIRS = 5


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


def whole_runs(name, mode, rest, core):
    ratios, own = [], []
    baseline = "idle-thread" if "against-idle-thread" in rest else "bare"
    for _ in range(PAIRS):
        with (
            side([name, baseline, *rest], core) as bare,
            side([name, mode, *rest], core) as watched,
        ):
            if not start_together((bare, watched)) or bare[0].wait() or watched[0].wait():
                return f"did not run: {watched[1].read_text().strip().splitlines()[-1]}"
            whole = pieces(bare[1])[-1]
            ratios.append(pieces(watched[1])[-1] / whole)
            own += pieces(watched[1], "own ")
    each = " ".join(f"{ratio:.3f}" for ratio in ratios)
    return f"{median(ratios):.3f}  (by pair: {each}; own {median(own):.2f} s of {whole:.0f} s)"


def compare(entry, core, seconds):
    name, mode, *rest = entry.split()
    if name in WHOLE_RUNS:
        return whole_runs(name, mode, rest, core)
    seconds = seconds or (LEAKY_SECONDS if "leaky" in rest else SECONDS[mode])
    with side([name, "bare", *rest], core) as bare, side([name, mode, *rest], core) as other:
        sides = bare, other
        if start_together(sides):
            time.sleep(seconds)
        if failed := [output for process, output in sides if process.poll() is not None]:
            return f"did not run: {failed[0].read_text().strip().splitlines()[-1]}"
        pairs = [(0.0, 0.0), *zip(*(pieces(output) for _, output in sides), strict=False)]
        memory = (
            f"; {private_mib(other[0]) - private_mib(bare[0]):+.1f} MiB a worker"
            if "workers" in name
            else ""
        )
    if len(pairs) < 2:
        return "did not finish one piece of work"
    cuts = sorted({round(n * (len(pairs) - 1) / STRETCHES) for n in range(STRETCHES + 1)})
    ratios = [
        (pairs[b][1] - pairs[a][1]) / (pairs[b][0] - pairs[a][0])
        for a, b in itertools.pairwise(cuts)
    ]
    spread = " ".join(f"{ratio:.3f}" for ratio in ratios)
    return f"{pairs[-1][1] / pairs[-1][0]:.3f}  (by quarter: {spread}; {seconds:.0f} s{memory})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "only", nargs="*", help='parts of entries, such as "ppo-cartpole" or "armed"'
    )
    parser.add_argument("--core", type=int, default=max(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float)
    options = parser.parse_args()
    for entry in PLAN:
        if not options.only or any(part in f"{entry}." for part in options.only):
            print(f"{entry:45} {compare(entry, options.core, options.seconds)}", flush=True)


if __name__ == "__main__":
    main()
