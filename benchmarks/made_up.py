"""Made-up readings and reports, on a made-up clock."""

import random

from leakwatch.analysis.leaks.judge import Judge
from leakwatch.model.readings import (
    COMPILING,
    IMPORTING,
    ORDINARY,
    Blocks,
    Inspection,
    Line,
    Moment,
    Pool,
    Reading,
    Source,
)
from leakwatch.process.states import TraceSchedule
from leakwatch.report import Finding, Limit, Node, Process, Report, Site, Vitals

MIB = 1024**2
BASE = 300 * MIB
STEPS_PER_SECOND = 100
SAMPLE_BYTES = 32 * 1024

PATIENCE = {"import": IMPORTING, "compile": COMPILING}


class Run:
    """A process whose lines hold `lines[name](seconds)` bytes, as the tracer would see them.

    What a line in `rings` allocates replaces older memory, so it adds nothing to the total.
    `untraced` is heap that no line accounts for, and `resident` pages taken within the heap.
    """

    def __init__(self, lines=(), rings=(), untraced=None, resident=None, can_trace=True, seed=0):
        self.lines, self.rings = dict(lines), dict(rings)
        self.untraced, self.resident = untraced or (lambda _: 0), resident or (lambda _: 0)
        self.judge, self.watching = Judge(can_trace), TraceSchedule()
        self.seconds = self.traced_seconds = 0.0
        self.cycle_seconds = float("inf")
        self.steps = lambda seconds: 1 + seconds * STEPS_PER_SECOND
        self.free = lambda _: 0  # what malloc keeps, beside the heap
        self.work = lambda _: 0  # the call stack that the steps come from
        self.first_leak = None
        self.inspection = None
        self._random, self._baseline = random.Random(seed), None
        self._next_review, self._samples = 0.0, {}

    @property
    def is_tracing(self):
        return self.watching.trace_began is not None

    def until(self, seconds):
        """As a monitor runs its judge, but that a look at the heap takes no time."""
        while self.seconds < seconds:
            self.judge.add(self._reading())
            if self.seconds >= self._next_review:
                self._review()
            self.watching.advance(self.seconds, self.judge.need, is_explaining=False)
            gap = self.watching.reading_seconds(self.seconds) * self._random.uniform(0.75, 1.25)
            self.traced_seconds += gap * self.is_tracing
            self.seconds += gap
        return self

    def end(self):
        """As a monitor does when its run is over."""
        self.judge.add(self._reading())
        for suspect in self.judge.review():
            if suspect.is_early:
                self._explain(suspect)
        self.judge.close()
        return self

    def _explain(self, suspect):
        self.judge.conclude(suspect, self.inspection or inspection_of(suspect.lines))

    def _review(self):
        self._next_review = self.seconds + self.watching.review_seconds(self.seconds)
        for suspect in self.judge.review():
            self._explain(suspect)
            if self.first_leak is None and self.judge.verdict == "leak":
                self.first_leak = self.seconds

    def _reading(self):
        now = self.seconds
        held = {name: amount(now) for name, amount in (self.lines | self.rings).items()}
        heap = int(BASE + sum(held[name] for name in self.lines) + self.untraced(now))
        anonymous = int(heap + self.resident(now) + self.free(now))
        traced = None
        if self.is_tracing:
            # What a line held before the trace is not seen. A drop frees all of that.
            old, last = (self._baseline, self._held) if self._baseline else (held, held)
            self._baseline = {name: old[name] * (held[name] >= last[name]) for name in held}
            traced = {
                _source(name): self._sampled(name, held[name] - self._baseline[name])
                for name in held
            }
        else:
            self._baseline, self._samples = None, {}
        self._held = held
        moment = Moment(now, int(self.steps(now)), int(now / self.cycle_seconds), self.work(now))
        vitals = Vitals(anonymous, anonymous, heap_bytes=heap, allocator_free_bytes=self.free(now))
        return Reading(moment, vitals, traced, SAMPLE_BYTES)

    def _sampled(self, name, amount):
        """What is allocated is sampled at random, and what is freed takes the newest samples along."""
        stack = self._samples.setdefault(name, [(0.0, 0.0)])
        while stack[-1][0] > max(amount, 0):
            stack.pop()
        below, sampled = stack[-1]
        if amount > below:
            expected = (amount - below) / SAMPLE_BYTES
            drawn = max(self._random.gauss(expected, expected**0.5), 0) if expected > 4 else sum(
                self._random.random() < expected / 16 for _ in range(16)
            )  # fmt: skip
            stack.append((amount, sampled + drawn * SAMPLE_BYTES))
        return stack[-1][1]


def slope(per_second, start=0.0, end=float("inf")):
    return lambda seconds: per_second * (min(max(seconds, start), end) - start)


def stairs(per_second, gap, phase=0.0):
    return lambda seconds: per_second * gap * ((seconds + phase * gap) // gap)


def teeth(height, period):
    return lambda seconds: height * (seconds / period % 1)


def walk(height, stride, seed):
    """A random walk between 0 and `height`, which strays by about `stride` in a second."""
    generator, last = random.Random(seed), [0.0, 0.0]

    def amount(seconds):
        last[:] = seconds, last[1] + generator.gauss(0, stride * (seconds - last[0]) ** 0.5)
        return abs((last[1] + height) % (2 * height) - height)

    return amount


def line(name):
    return Line(f"/app/{name}.py", 7, name)


def _source(name):
    return Source(Pool.PYTHON, line(name), line(name), PATIENCE.get(name, ORDINARY))


def inspection_of(lines):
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
