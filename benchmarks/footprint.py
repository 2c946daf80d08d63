"""What the watch costs besides CPU time: a step, a start, pauses, a month's memory, a merge."""

import argparse
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from dataclasses import replace
from pathlib import Path

MIB = 1024**2


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / MIB


def start():
    before, began = resident_mib(), time.perf_counter()
    from leakwatch import LeakWatch

    with LeakWatch():
        seconds = time.perf_counter() - began
        time.sleep(5)
        return f"import and start: {seconds:.2f} s, {resident_mib() - before:.1f} MiB"


def step():
    from leakwatch import LeakWatch

    def nothing():
        pass

    with LeakWatch() as watch:
        ours, call = (
            min(timeit.repeat(f, timer=time.thread_time, number=10**6, repeat=5)) * 1000
            for f in (watch.step, nothing)
        )
    return f"step(): {ours:.0f} ns, {ours / call:.1f} times an empty call"


def _longest_pause(seconds, leak_bytes_per_second, until=lambda watch: False):
    from leakwatch import LeakWatch

    def others():
        return time.process_time() - time.thread_time()

    kept, longest, theirs = [], 0.0, others()
    with LeakWatch() as watch:
        began = last = time.perf_counter()
        while last - began < seconds and not until(watch):
            if len(kept) * 8192 < (last - began) * leak_bytes_per_second:
                kept.append(b"x" * (8192 + len(kept) % 2))
            watch.step()
            # A gap counts as far as our thread used it: the rest is the machine's other work.
            now, used = time.perf_counter(), others()
            longest, last, theirs = max(longest, min(now - last, used - theirs)), now, used
    return longest * 1000, watch.report


def healthy_pause():
    import stable_baselines3  # noqa: F401 - for a heap of a real size

    longest, _ = _longest_pause(30, 0)
    return (
        f"longest pause, healthy, among {len(gc.get_objects()):,} tracked objects: {longest:.0f} ms"
    )


def explaining_pause(objects):
    """A lost reference makes the walk go on for as long as it may."""
    import ctypes
    import threading

    def lose_references():
        while True:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(b"x" * (16384 + os.getpid() % 2)))
            time.sleep(0.01)

    heap = [[number] for number in range(int(objects))]
    gc.collect()
    threading.Thread(target=lose_references, daemon=True).start()
    longest, report = _longest_pause(30, MIB)
    holders = [finding.holder or finding.kind for finding in report.findings]
    return f"longest pause, explaining, with {len(heap):,} more objects: {longest:.0f} ms; found {holders}"


def walk(objects):
    from leakwatch.probes.holders.walk import Walk
    from leakwatch.probes.tracer import Sample

    heap = [[[0] for _ in range(1000)] for _ in range(int(objects) // 1000)]
    before, began = resident_mib(), time.process_time()
    search = Walk({2**60: Sample(None, 100, 100, True)}, [None])  # a sample that it can never find
    for _ in search.run():
        pass
    seconds, memory = time.process_time() - began, resident_mib() - before
    return f"walk of {1000 * len(heap):,} objects: reached {len(search.ids):,} in {seconds:.2f} s and {memory:.0f} MiB"


def month():
    from pympler.asizeof import asizeof

    from benchmarks.made_up import Run

    run, sizes = Run({"rollout": lambda seconds: seconds % 7.3 * 50 * MIB}), []
    for day in range(1, 31):
        run.until(run.seconds + 300)  # five minutes of each day; the rest passes between readings
        run.seconds = day * 86400.0
        sizes.append(asizeof(run.judge) / 1024)
    return f"analysis state on days 1, 10 and 30: {sizes[0]:.0f}, {sizes[9]:.0f} and {sizes[29]:.0f} KiB"


def history():
    from benchmarks.made_up import process_report
    from leakwatch.outputs.history import HistoryWriter

    writer, report = HistoryWriter(), process_report(1, "main")
    with tempfile.TemporaryDirectory() as folder:
        for seconds in range(0, 7 * 86400, 3):
            writer.append(
                Path(folder), replace(report, started=0, updated=seconds + 0.1, step=seconds * 5000)
            )
        return f"a week's history: {Path(folder, 'history.jsonl').stat().st_size / 1e6:.1f} MB"


def merge(runners):
    from benchmarks.made_up import leak, process_report
    from leakwatch.analysis.merge import merge
    from leakwatch.outputs.tensorboard import Board
    from leakwatch.report import Report

    posts = [
        process_report(
            n, index=n, node=f"node{n // 50}", findings=[leak()] * (n % 10 == 1)
        ).to_json()
        for n in range(int(runners))
    ]
    began = time.process_time()
    report = merge([Report.from_dict(json.loads(post)) for post in posts])
    seconds, tags = time.process_time() - began, set()
    board = Board()
    board._file.write = lambda folder, step, scalars, texts: tags.update(scalars)
    board.log_report(Path(), 0, report, None)
    return f"reading and merging {len(posts):,} runners' reports: {seconds * 1000:.0f} ms, {len(tags)} tags"


PLAN = [
    "start", "step", "healthy_pause", "explaining_pause 300000", "explaining_pause 5000000",
    "walk 500000", "walk 1000000", "walk 5000000", "month", "history", "merge 100", "merge 1000",
]  # fmt: skip

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entry", nargs="*", help=f"one of: {', '.join(PLAN)}")
    entry = parser.parse_args().entry
    if entry:
        print(globals()[entry[0]](*entry[1:]), flush=True)
    for planned in [] if entry else PLAN:  # each in a fresh process
        with tempfile.TemporaryDirectory() as logs:
            command = [sys.executable, "-m", "benchmarks.footprint", *planned.split()]
            subprocess.run(
                command,
                env={**os.environ, "LEAKWATCH_LOG_DIR": logs},
                stderr=subprocess.DEVNULL,
                check=True,
            )
