"""What the watch costs besides CPU time: a step, a start, pauses, a month's memory, a merge."""

import gc
import json
import os
import random
import re
import tempfile
import threading
import time
import timeit
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.heap_shapes import SHAPES
from benchmarks.suite import Case, Figures, Result, as_said, failed

MIB = 1024**2


def _size_mib(field):
    pages = int(Path("/proc/self/statm").read_text().split()[field])
    return pages * os.sysconf("SC_PAGESIZE") / MIB


resident_mib, address_space_mib = partial(_size_mib, 1), partial(_size_mib, 0)


def start():
    before, mapped, began = resident_mib(), address_space_mib(), time.perf_counter()
    from leakwatch import LeakWatch

    with LeakWatch() as watch:
        seconds = time.perf_counter() - began
        time.sleep(5)
        resident, calm = resident_mib() - before, address_space_mib() - mapped
        kept, most = [], 0
        while not watch.report.findings:
            kept.append(os.urandom(MIB // 64))
            watch.step(), time.sleep(0.01)
            most = max(most, address_space_mib() - mapped - len(kept) / 64)
    return (
        f"{seconds:.2f} s, {resident:.1f} MiB; address space: {calm:.0f} MiB, "
        f"and {most:.0f} MiB at most while a leak is found in a small heap"
    )


def step():
    from leakwatch import LeakWatch

    def nothing():
        pass

    with LeakWatch() as watch:
        ours, call = (
            min(timeit.repeat(f, timer=time.thread_time, number=10**6, repeat=5)) * 1000
            for f in (watch.step, nothing)
        )
    return f"{ours:.0f} ns, {ours / call:.1f} times an empty call"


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
    return f"{longest:.0f} ms, among {len(gc.get_objects()):,} tracked objects"


def explaining_pause(objects):
    import ctypes

    def lose_references():
        while True:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(b"x" * (16384 + os.getpid() % 2)))
            time.sleep(0.01)

    heap = [[number] for number in range(int(objects))]
    gc.collect()
    threading.Thread(target=lose_references, daemon=True).start()
    longest, report = _longest_pause(30, MIB)
    said = f"{longest:.0f} ms with {len(heap):,} more objects"
    return Result(said, failed({"both leaks are found": len(report.findings) == 2}))


def _peak_mib():
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def copy(what):
    """A copy of the heap with its analysis, beside the collector's own pass over the same objects."""
    from leakwatch.probes.heap.copy import copy_heap
    from leakwatch.probes.sampler import Sampler
    from leakwatch.process.inspector import inspect
    from leakwatch.support.background import start_thread

    if what == "frameworks":
        import tensorflow  # noqa: F401
        import torch  # noqa: F401
    heap = [[number] for number in range(int(what) if what.isdigit() else 0)]
    began = time.thread_time()
    gc.collect()
    collection = time.thread_time() - began
    sampler = Sampler()
    sampler.arm()
    heap.append([os.urandom(50_000) for _ in range(200)])
    lines = {source.line for source in sampler.by_source(sampler.capture())}
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, began, pauses, done = resident_mib(), time.perf_counter(), [0.0], []
    last = time.perf_counter()
    start_thread(lambda: done.append(inspect(sampler, lines)))
    while not done:
        time.sleep(0.001)
        pauses[0], last = max(pauses[0], time.perf_counter() - last), time.perf_counter()
    seconds, peak, kept = last - began, _peak_mib() - before, resident_mib() - before
    heap_copy, _ = copy_heap(2**40)
    return (
        f"{len(heap_copy.types):,} objects: a pause of {pauses[0]:.2f} s, "
        f"{pauses[0] / collection:.1f} times a full collection; {seconds:.2f} s with the analysis; "
        f"{peak * MIB / len(heap_copy.types):.0f} bytes an object at the peak, and {kept:.1f} MiB afterwards"
    ) + "; the copy was cut short" * (not done[0].search.survey.is_whole)


def _longest_hold(job):
    """What a job on a thread of ours gives, and the most CPU time for which it kept this one waiting."""
    from leakwatch.support.background import start_thread

    def others():
        return time.process_time() - time.thread_time()

    done, longest, last = [], 0.0, others()
    start_thread(lambda: done.append(job()))
    while not done:
        time.sleep(0.001)
        used = others()
        longest, last = max(longest, used - last), used
    return done[0], longest


def hold(shape):
    """All that looks at the heap, on a heap or a stack of an awkward shape."""
    from leakwatch.probes.census import Census
    from leakwatch.probes.cloudpickle_frames import with_files
    from leakwatch.probes.code import BY_VALUE
    from leakwatch.probes.sampler import Sampler
    from leakwatch.process.inspector import inspect
    from leakwatch.report import Frame

    def measure():
        sampler = Sampler()
        sampler.arm()
        leaked = [os.urandom(50_000) for _ in range(200)]
        lines = {source.line for source in sampler.by_source(sampler.capture())}
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident_mib()
        inspector, copying = _longest_hold(lambda: inspect(sampler, lines))
        leaked.append(None)
        found, looking = _longest_hold(lambda: inspector.look(conclusive=True))
        _, counting = _longest_hold(
            lambda: (Census().take(), with_files((Frame(BY_VALUE, 1, ""),)))
        )
        said = (
            f"{copying:.2f} s to copy, {looking:.2f} s to look again, "
            f"{counting:.2f} s to count and search; {_peak_mib() - before:.0f} MiB at the peak; "
            f"whole: {inspector.search.survey.is_whole}; found {[each.name for each in found.holders if each.grew]}"
        )
        return Result(said, values={"seconds": round(max(copying, looking, counting), 2)})

    gc.disable()  # or making the shape would take minutes
    return SHAPES[shape](measure)


def traced_call(depth, objects):
    """One call that makes many objects and keeps the GIL, during the brief tracemalloc session."""
    from benchmarks.heap_shapes import at_depth
    from leakwatch.probes.tracemalloc_tracer import TracemallocTracer

    def call():
        began = time.thread_time()
        return list(range(int(objects))), time.thread_time() - began

    def measure():
        snapshots, bare = TracemallocTracer(), call()[1]
        bare_mib = _peak_mib()
        snapshots.arm()
        kept, seconds = call()
        _, longest = _longest_hold(lambda: (snapshots.by_source(None), snapshots.disarm()))
        return (
            f"for {len(kept):,} objects, {seconds - bare:.2f} s longer under "
            f"tracemalloc, then a hold of {longest:.2f} s; {_peak_mib() - bare_mib:.0f} MiB more at the peak"
        )

    return at_depth(int(depth), measure)


def forked_worker():
    """The private memory that a diagnosis costs a worker whose parent has 1 GiB of small objects."""
    import multiprocessing

    import psutil

    from leakwatch import LeakWatch

    def work(leaked):
        kept = []
        while True:
            kept.append(os.urandom(40_000))
            leaked.value += 40_000
            time.sleep(0.02)

    gc.disable()  # the worker's own collections would copy its parent's pages
    heap = []
    while resident_mib() < 1024:
        heap += [{"id": number, "path": f"{number:0200}"} for number in range(50_000)]
    context = multiprocessing.get_context("fork")
    leaked = context.RawValue("q")
    with LeakWatch() as watch:
        worker = context.Process(target=work, args=(leaked,), daemon=True)
        worker.start()
        while not watch.report.findings:
            time.sleep(0.2)
        private = psutil.Process(worker.pid).memory_full_info().uss - leaked.value
    has_holder = any(each.holder for each in watch.report.findings)
    said = f"{private / MIB:.1f} MiB of private memory beyond its leak"
    return Result(said, failed({"holder": has_holder}))


def holes():
    """A healthy loop beside 2 GiB of records, of which every other one was dropped."""
    from leakwatch import LeakWatch

    records = [b"x" * (600 + number % 64) for number in range(3_100_000)]
    random.Random(0).shuffle(records)
    del records[len(records) // 2 :]
    gc.collect()  # or the next collection would go over the new list, watched or not
    in_steps = longest = 0.0
    began = last = time.perf_counter()
    others = time.process_time() - time.thread_time()
    with LeakWatch() as watch:
        while last - began < 90:
            sum(range(2000)), bytes(2000)
            if watch._watch.progress.request_reading:
                started = time.thread_time()
                watch.step()
                in_steps += time.thread_time() - started
            longest, last = max(longest, time.perf_counter() - last), time.perf_counter()
    share = (time.process_time() - time.thread_time() - others + in_steps) / (last - began)
    said = f"{share:.1%} of a core, and a longest pause of {longest:.2f} s"
    return Result(said, failed({"verdict": watch.report.verdict == "stable"}))


def month():
    from pympler.asizeof import asizeof

    from benchmarks.made_up import Run

    run, sizes = Run({"rollout": lambda seconds: seconds % 7.3 * 50 * MIB}), []
    for day in range(1, 31):
        run.until(run.seconds + 300)  # five minutes of each day; the rest passes between readings
        run.seconds = day * 86400.0
        sizes.append(asizeof(run.judge) / 1024)
    return f"{sizes[0]:.0f}, {sizes[9]:.0f} and {sizes[29]:.0f} KiB"


def history():
    from benchmarks.made_up import process_report
    from leakwatch.outputs.history import HistoryWriter
    from leakwatch.outputs.output import Update

    writer, report = HistoryWriter(), process_report(1, "main")
    with tempfile.TemporaryDirectory() as folder:
        for seconds in range(0, 7 * 86400, 3):
            later = replace(report, started=0, updated=seconds + 0.1, step=seconds * 5000)
            writer.write(Path(folder), Update(later))
        return f"{Path(folder, 'history.jsonl').stat().st_size / 1e6:.1f} MB"


def merge(runners):
    from benchmarks.made_up import leak, process_report
    from leakwatch.analysis.merge import merge
    from leakwatch.outputs.output import Update
    from leakwatch.outputs.scalars import Scalars
    from leakwatch.report import Report

    posts = [
        process_report(
            n, index=n, node=f"node{n // 50}", findings=[leak()] * (n % 10 == 1)
        ).to_json()
        for n in range(int(runners))
    ]
    began = time.process_time()
    report = merge([Report.from_dict(json.loads(post)) for post in posts])
    seconds, tags = time.process_time() - began, Scalars().of(Update(report))
    return f"{seconds * 1000:.0f} ms, {len(tags)} tags"


def _longest_holds(results):
    longest = sorted(results, key=lambda each: -each.values["seconds"])[:3]
    said = (f"{it.values['seconds']} s for the shape `{it.case.split()[1]}`" for it in longest)
    return {"result": "; ".join(said)}


# Each row's measurements: the name of a function above, then its arguments.
ROWS = {
    "`step()`": ["step"],
    "import and start": ["start"],
    "longest pause of healthy training": ["healthy_pause"],
    "longest pause while a leak is explained": [
        "explaining_pause 300000",
        "explaining_pause 5000000",
    ],
    "the copy of a heap with torch and TensorFlow loaded": ["copy frameworks"],
    "the copy of 5 million containers": ["copy 5000000"],
    "the copy of 20 million containers": ["copy 20000000"],
    "one call during the brief tracemalloc session": ["traced_call 1 10000000"],
    "the same, 100,000 frames deep": ["traced_call 100000 20000"],
    "a forked worker after its diagnosis, under a parent of 1 GiB": ["forked_worker"],
    "a healthy run on a heap of 2 GiB that is full of holes": ["holes"],
    "the analysis's state on days 1, 10 and 30 of made-up readings": ["month"],
    "a week's history of one process": ["history"],
    "reading and merging the reports of 100 and 1,000 runners": ["merge 100", "merge 1000"],
}


def _measure(entry, folder):
    os.environ["LEAKWATCH_LOG_DIR"] = str(folder)
    name, *arguments = entry.split()
    found = globals()[name](*arguments)
    return Result(found) if isinstance(found, str) else found


def footprint():
    """What the watch costs besides CPU time: a step, a start, pauses, a month's memory, a merge."""

    def cases(entries):
        return [Case(entry, partial(_measure, entry)) for entry in entries]

    for row, entries in ROWS.items():
        yield Figures("footprint", row, cases(entries), as_said)
    holds = cases(f"hold {shape}" for shape in SHAPES)
    row = f"longest holds of the GIL over {len(SHAPES)} awkward heaps and stacks, in CPU time"
    yield Figures("footprint", row, holds, _longest_holds)
