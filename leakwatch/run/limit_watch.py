"""Measures a run against its limits. Each measurement is a "look", and they quicken near a limit."""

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

# The least time between two looks, while memory reaches new heights and while it does not.
HURRIED_SECONDS, CALM_SECONDS = 0.1, 0.25
# No program writes faster than this, so the next look can wait until the room could be gone.
FASTEST_BYTES_PER_SECOND = 6000 * MIB
# With many processes, looks are spaced out to cost no more than these shares of a core.
HURRIED_SHARE, CALM_SHARE = 0.03, 0.002
# A rise by this share of the limit gets a report of its own, and so a point on the curve.
NEWS_SHARE = 0.1
# The searches for the largest holders may together take this share of the limit. None begins if
# the limit is fewer than this many seconds away.
LOOK_SHARE, LOOK_SECONDS = 0.02, 1.5


class LimitWatch:
    def __init__(self, children: ChildProcesses) -> None:
        self.run_usage: RunUsage | None = None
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
        usage, reported = self.tightest, last.nodes[0].limit if last.nodes else None
        gain = usage.used_bytes - reported.used_bytes if usage and reported else 0
        has_leapt = self.is_changing and usage and gain > NEWS_SHARE * usage.limit_bytes
        return bool(has_leapt) or self.deaths.out_of_memory not in (None, last.out_of_memory)

    @property
    def tightest(self) -> LimitUsage | None:
        return min(
            (it.usage for it in self._of_memory()), key=lambda it: it.room_bytes, default=None
        )

    @property
    def room_for_each_bytes(self) -> int | None:
        usage = self.tightest
        return (
            usage and self.run_usage and max(usage.room_bytes, 0) // len(self.run_usage.processes)
        )

    @property
    def look_bytes(self) -> int:
        """The memory that each process may use to search for its largest holders. 0 means no search."""
        usage, rises = self.tightest, (each.rise for each in self.pressures if each.rise)
        if not (usage and self.run_usage and self.is_in_sight):
            return 0
        if any(rise.seconds_left < LOOK_SECONDS for rise in rises):
            return 0
        large = sum(
            each.own_bytes > LOOK_SHARE * usage.used_bytes for each in self.run_usage.processes
        )
        return int(min(LOOK_SHARE * usage.limit_bytes, usage.room_bytes / 4)) // max(large, 1)

    def _of_memory(self) -> list[Pressure]:
        return [each for each in self.pressures if each.usage.kind != "shared_memory"]

    def look(
        self, clock: RunClock, machine: Limit | None, memory_limit: int | None, last: Report
    ) -> None:
        """`last` is the latest report, which names the processes."""
        began, now = time.thread_time(), timestamp()
        progress, before = clock.progress, self.run_usage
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
            self._timelines[name].add(now, usage, steps_made, steps_made + progress.stop_checks)
            for name, usage in _usage_of_each_limit(processes, machine, memory_limit)
        ]
        count_file = limits.kill_count_file()
        self.run_usage = RunUsage(
            now,
            [each.usage for each in self.pressures],
            processes,
            step if progress.counts_steps else None,
            step - steps_made,
            bool(independent) or any(it.rank is not None for it in here),
            limits.read_kill_count(count_file),
            count_file,
            self._children.spool_path,
            getattr(sys.modules.get("__main__"), "__dict__", {}).get("__file__"),
            self._look_at_main_thread() if self.is_changing else None,
        )
        self._children.set_room(self.room_for_each_bytes, self.look_bytes)
        if before:  # a process that has since begun a watch of its own has not died
            still_ours = [each for each in before.processes if each.pid not in independent]
            self.deaths.examine_workers(before._replace(processes=still_ours), self.run_usage, last)
        self._costs.append(time.thread_time() - began)
        self.next_look = monotonic() + self._wait(min(self._costs))

    def _look_at_main_thread(self) -> Site | None:
        """Returns the main thread's line. If it is importing, the rise so far is forgotten, as imports end."""
        stack = recorder.main_threads_stack()
        if any(frame.file.startswith("<frozen importlib") for frame in stack):
            for timeline in self._timelines.values():
                timeline.forget_looks()
        return recorder.site_of(stack[blamed(stack) :]) if stack and self.is_in_sight else None

    def uses(self, last: Report) -> Sequence[Use]:
        usage = self.tightest
        if not (usage and self.run_usage):
            return ()
        uses = uses_under(usage, recordings_at(self.run_usage), last)
        most_own = usage.own_bytes * (1 if self.run_usage.has_other_ranks else 2)
        return with_others(uses, usage, self.run_usage) if usage.used_bytes > most_own else uses

    def leakwatch_bytes(self) -> int | None:
        usage = self.tightest
        return (
            usage and self.run_usage and leakwatch_bytes_under(usage, recordings_at(self.run_usage))
        )

    def _wait(self, cost_seconds: float) -> float:
        if self.is_changing:
            return max(HURRIED_SECONDS, cost_seconds / HURRIED_SHARE)
        room = self.tightest.room_bytes if self.tightest else FASTEST_BYTES_PER_SECOND
        return max(CALM_SECONDS, room / FASTEST_BYTES_PER_SECOND, cost_seconds / CALM_SHARE)


def _usage_of_each_limit(
    processes: Sequence[ProcessUsage], machine: Limit | None, memory_limit: int | None
) -> Iterator[tuple[str, LimitUsage]]:
    """Each limit, under a name that stays the same. The one at which the kernel kills comes first."""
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
