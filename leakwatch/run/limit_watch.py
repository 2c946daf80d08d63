"""Holds a run against its limits, more often the nearer they are."""

from __future__ import annotations

import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

from leakwatch.analysis.oom.host_uses import leakwatch_bytes_under, uses_under, with_others
from leakwatch.analysis.oom.timeline import Pressure, Timeline
from leakwatch.model.flight import LimitUsage, ProcessUsage, RunUsage
from leakwatch.model.readings import MIB
from leakwatch.probes import limits, recorder
from leakwatch.probes.code import blamed
from leakwatch.process.progress import RunClock
from leakwatch.report import Limit, Report, Site, Use
from leakwatch.run.children import ChildProcesses
from leakwatch.run.deaths import Deaths, recordings_at
from leakwatch.run.meter import Meter
from leakwatch.support.clock import monotonic, timestamp

# Between two looks, while memory reaches new heights and while it does not.
HURRIED_SECONDS, CALM_SECONDS = 0.1, 0.25
# With much room they are further apart: at this rate, more than a program writes, it would all be taken.
FASTEST_BYTES_PER_SECOND = 6000 * MIB
# And with many processes, so that they take no more than these shares of a core.
HURRIED_SHARE, CALM_SHARE = 0.03, 0.002
# A rise by this share of the limit gets a report of its own, and so a point on the curve.
NEWS_SHARE = 0.1
# All processes' looks for their largest holders may take this share of the limit together, and none
# begins with less time left than this.
LOOK_SHARE, LOOK_SECONDS = 0.02, 1.5


class LimitWatch:
    def __init__(self, children: ChildProcesses) -> None:
        self.flight: RunUsage | None = None
        self.pressures: Sequence[Pressure] = ()
        self.next_look = 0.0
        self._children, self._meter = children, Meter()
        self._timelines: dict[str, Timeline] = defaultdict(Timeline)
        self._costs: deque[float] = deque(maxlen=2)  # one slow look must not put off the next
        self.deaths = Deaths(self._meter)

    @property
    def is_in_sight(self) -> bool:
        return any(each.is_in_sight for each in self._of_memory())

    @property
    def is_changing(self) -> bool:
        return any(each.is_changing for each in self.pressures)

    def has_news_since(self, last: Report) -> bool:
        """Whether a worker has run out, or memory has risen too far to wait for the next report."""
        gauge, reported = self.tightest, last.nodes[0].limit if last.nodes else None
        gain = gauge.used_bytes - reported.used_bytes if gauge and reported else 0
        has_leapt = self.is_changing and gauge and gain > NEWS_SHARE * gauge.limit_bytes
        return bool(has_leapt) or self.deaths.out_of_memory not in (None, last.out_of_memory)

    @property
    def tightest(self) -> LimitUsage | None:
        return min(
            (it.gauge for it in self._of_memory()), key=lambda it: it.room_bytes, default=None
        )

    @property
    def room_for_each_bytes(self) -> int | None:
        gauge = self.tightest
        return gauge and self.flight and max(gauge.room_bytes, 0) // len(self.flight.processes)

    @property
    def look_bytes(self) -> int:
        """What each process may take to look for its largest holders. 0 if none should."""
        gauge, rises = self.tightest, (each.rise for each in self.pressures if each.rise)
        if not (gauge and self.flight and self.is_in_sight):
            return 0
        if any(rise.seconds_left < LOOK_SECONDS for rise in rises):
            return 0
        large = sum(
            each.own_bytes > LOOK_SHARE * gauge.used_bytes for each in self.flight.processes
        )
        return int(min(LOOK_SHARE * gauge.limit_bytes, gauge.room_bytes / 4)) // max(large, 1)

    def _of_memory(self) -> list[Pressure]:
        return [each for each in self.pressures if each.gauge.kind != "shared_memory"]

    def look(
        self, clock: RunClock, machine: Limit | None, memory_limit: int | None, last: Report
    ) -> None:
        """`last` is the latest report, which names the processes."""
        began, now, progress, before = time.thread_time(), timestamp(), clock.progress, self.flight
        step, steps_made = progress.step, clock.now().step
        here = [it for it in last.processes if it.alive and it.node == last.processes[0].node]
        earlier = [each.pid for each in before.processes] if before else []
        found = self._children.find({*earlier, *self.deaths.vanished})
        self._meter.forget(independent := self._children.descendants.independent)
        processes = self._meter.measure(
            [*found, *(each.pid for each in here if each.pid not in independent)],
            step,
            {each.pid: each.name for each in here},
            self._children.inherited_bytes,
        )
        self.pressures = [
            self._timelines[name].add(now, gauge, steps_made, steps_made + progress.stop_checks)
            for name, gauge in _gauges(processes, machine, memory_limit)
        ]
        count_file = limits.kill_count_file()
        self.flight = RunUsage(
            now,
            [each.gauge for each in self.pressures],
            processes,
            step if progress.counts_steps else None,
            step - steps_made,
            bool(independent - {self._children.descendants.helper})
            or any(it.rank is not None for it in here),
            limits.read_kill_count(count_file),
            count_file,
            self._children.spool_path,
            getattr(sys.modules.get("__main__"), "__dict__", {}).get("__file__"),
            self._look_at_main_thread() if self.is_changing else None,
        )
        self._children.set_room(self.room_for_each_bytes, self.look_bytes)
        if before:
            self.deaths.examine_workers(before, self.flight, last)
        self._costs.append(time.thread_time() - began)
        self.next_look = monotonic() + self._wait(min(self._costs))

    def _look_at_main_thread(self) -> Site | None:
        """Its line. Imports rise fast and far, but they end, so they are no rise to warn of."""
        stack = recorder.main_threads_stack()
        if any(frame.file.startswith("<frozen importlib") for frame in stack):
            for timeline in self._timelines.values():
                timeline.forget_looks()
        return recorder.site_of(stack[blamed(stack) :]) if stack and self.is_in_sight else None

    def uses(self, last: Report) -> Sequence[Use]:
        gauge = self.tightest
        if not (gauge and self.flight):
            return ()
        uses = uses_under(gauge, recordings_at(self.flight), (*last.findings, *last.ignored))
        return with_others(uses, gauge) if gauge.used_bytes > 2 * gauge.own_bytes else uses

    def leakwatch_bytes(self) -> int | None:
        gauge = self.tightest
        return gauge and self.flight and leakwatch_bytes_under(gauge, recordings_at(self.flight))

    def _wait(self, cost_seconds: float) -> float:
        if self.is_changing:
            return max(HURRIED_SECONDS, cost_seconds / HURRIED_SHARE)
        room = self.tightest.room_bytes if self.tightest else FASTEST_BYTES_PER_SECOND
        return max(CALM_SECONDS, room / FASTEST_BYTES_PER_SECOND, cost_seconds / CALM_SHARE)


def _gauges(
    processes: Sequence[ProcessUsage], machine: Limit | None, memory_limit: int | None
) -> Iterator[tuple[str, LimitUsage]]:
    """The one at which the kernel kills comes first. Its source may change, but not its name."""
    own = sum(each.own_bytes for each in processes)
    if machine:
        used = machine.used_bytes
        yield "machine", LimitUsage("memory", machine.source, machine.bytes, used, min(own, used))
    if memory_limit:
        yield "memory_limit", LimitUsage("memory", "memory_limit", memory_limit, own, own)
    for source, limit in limits.address_space_limits().items():
        figure = "address_space_bytes" if source == "ulimit -v" else "data_bytes"
        size, pid = max((getattr(each, figure), each.pid) for each in processes)
        yield source, LimitUsage("address_space", source, max(limit, 1), size, size, pid)
    if shared := limits.read_shared_memory_limit():
        used = shared.used_bytes
        yield shared.source, LimitUsage("shared_memory", shared.source, shared.bytes, used, used)
