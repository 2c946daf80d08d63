"""Made-up readings and reports, on a made-up clock."""

import random

from leakwatch.analysis.judge import Judge
from leakwatch.readings import Blocks, Inspection, Line, Moment, Pool, Reading, Source
from leakwatch.report import Finding, Limit, Node, Process, Report, Site, Vitals

MIB = 1024**2
BASE = 300 * MIB
STEPS_PER_SECOND = 100


class Run:
    """A process whose lines hold `lines[name](seconds)` bytes, as the tracer would see them.

    What a line in `rings` allocates replaces older memory, so it adds nothing to the total.
    `untraced` is heap that no line accounts for, and `resident` pages taken within the heap.
    """

    def __init__(self, lines=(), rings=(), untraced=None, resident=None, can_trace=True, seed=0):
        self.lines, self.rings = dict(lines), dict(rings)
        self.untraced, self.resident = untraced or (lambda _: 0), resident or (lambda _: 0)
        self.judge = Judge(can_trace, trace_at_once=True)
        self.judge.counts_steps = True
        self.seconds = self.traced_seconds = 0.0
        self.cycle_seconds = float("inf")
        self.steps = lambda seconds: seconds * STEPS_PER_SECOND
        self.first_leak = None
        self.inspection = None
        self._random, self._baseline = random.Random(seed), None

    def until(self, seconds):
        while self.seconds < seconds:
            young = self.judge.wants_trace and self.traced_seconds < 40
            gap = (0.3 if young else 1.0) * self._random.uniform(0.75, 1.25)
            self.judge.add(self._reading())
            for suspect in self.judge.review():
                self.judge.conclude(suspect, self.inspection or _inspection(suspect.lines))
            if self.first_leak is None and self.judge.verdict == "leak":
                self.first_leak = self.seconds
            self.traced_seconds += gap * self.judge.wants_trace
            self.seconds += gap
        return self

    def _reading(self):
        now = self.seconds
        held = {name: amount(now) for name, amount in (self.lines | self.rings).items()}
        heap = int(BASE + sum(held[name] for name in self.lines) + self.untraced(now))
        anonymous = int(heap + self.resident(now))
        traced = None
        if self.judge.wants_trace:
            # What a line held before the trace is not seen. A drop frees all of that.
            old, last = (self._baseline, self._held) if self._baseline else (held, held)
            self._baseline = {name: old[name] * (held[name] >= last[name]) for name in held}
            traced = {_source(name): held[name] - self._baseline[name] for name in held}
        else:
            self._baseline = None
        self._held = held
        moment = Moment(now, int(self.steps(now)), int(now / self.cycle_seconds))
        return Reading(
            moment, Vitals(anonymous, anonymous, 0, 0, heap, 0, 0, threads=1), traced, 32 * 1024
        )


def line(name):
    return Line(f"/app/{name}.py", 7, name)


def _source(name):
    return Source(Pool.PYTHON, line(name), line(name), phase="import" if name == "import" else None)


def _inspection(lines):
    return Inspection(
        sites={each: Site(each.file, each.line, each.function) for each in lines},
        blocks={each: Blocks(object_bytes=MIB) for each in lines},
    )


def process_report(pid, role="env runner", index=None, node=None, findings=(), **more):
    vitals = Vitals(
        500 * MIB, 400 * MIB, 100 * MIB, 0, 380 * MIB, 10 * MIB, 5 * MIB, threads=9, descriptors=40
    )
    process = Process(pid, role, index, node=node, vitals=vitals, **{"verdict": "stable", **more})
    found = tuple(
        Finding(**{**each, "pid": pid, "process": process.name, "node": node}) for each in findings
    )
    return Report(
        findings=found,
        processes=(process,),
        nodes=(Node(node, Limit("machine", 16 * 1024 * MIB, 4096 * MIB)),),
    )


def leak(**changes):
    """The fields of a finding."""
    site = Site(
        "/app/maze.py", 31, "step", bytes=50 * MIB, source="self.trace[self.t] = obs.copy()"
    )
    fields = {
        "verdict": "leak",
        "kind": "retained",
        "per_second": 3.0 * MIB,
        "per_step": 4800.0,
        "id": 1,
    }
    return {**fields, "sites": (site,), "holder": "Maze.trace", "size": 50 * MIB, **changes}
