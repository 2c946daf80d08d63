"""The host's memory, and its shared memory, as they were when they ran out."""

from __future__ import annotations

import re

from leakwatch.analysis.oom.host_uses import NOT_MEMORY, uses_under, with_others
from leakwatch.analysis.oom.why import BUFFER, PEAK, Growth, MemorySource, Reason, gained_with_steps
from leakwatch.model.flight import LimitUsage, Recordings
from leakwatch.report import Report, Use

# Rates within this factor are the same.
SAME_PACE = 1.5
# A finding says this while the run lives. After its death it is known not to fit.
_IF_IT_FITS = re.compile(r"[Nn]othing, if it fits(; otherwise |\.)")

LEAK = Reason(
    "leak",
    "Memory grew from step to step until no room was left.",
    "Stop keeping what the growing line makes, or cap what holds it.",
)
ONE_ALLOCATION = Reason(
    "size",
    "One allocation asked for more than the whole limit.",
    "Check the shape and type of what this line makes. If they are right, make it in pieces or map it from a file.",
)
WORKERS = Reason(
    "size",
    "Several processes each have their own copy of the same thing.",
    "Use fewer workers, or build it once and share it, as an array mapped from a file.",
)
NEW_WORKERS = WORKERS._replace(
    cause="Workers that had just been started did not fit beside the rest."
)
BEFORE_THE_STEPS = Reason(
    "size",
    "It did not fit before its steps had begun.",
    "Load the data in pieces or map it from a file, use a smaller model or batch, or raise the limit.",
)
NO_STEPS = BEFORE_THE_STEPS._replace(
    cause="It did not fit. No step was counted, so this is taken for loading, which a leak can look like."
)
TOO_TIGHT = Reason(
    "size",
    "The steps needed nearly all of the limit throughout.",
    "Use a smaller model, batch or data set, or raise the limit.",
)
NEIGHBOURS = Reason(
    "neighbours",
    "Processes outside the run took the room.",
    "End them, or give the run a limit of its own that they do not share.",
)
SHARED_MEMORY = Reason(
    "size",
    "/dev/shm is too small for what the processes pass to each other through it.",
    "Enlarge it, with Docker's `--shm-size` or a Kubernetes `emptyDir` in memory, "
    "or use fewer workers or smaller batches.",
)
SHARED_MEMORY_LEAK = Reason(
    "leak",
    "Shared memory grew from step to step until /dev/shm was full.",
    "Keep copies of what the workers send, and unlink each segment once it is used.",
)


class HostMemory(MemorySource):
    def __init__(
        self, usage: LimitUsage, recordings: Recordings, report: Report, requested_bytes: int | None
    ) -> None:
        """`report` is the last one before the end."""
        run, findings = recordings.run_usage, (*report.findings, *report.ignored)
        super().__init__("memory", usage.limit, requested_bytes, (run.step or 0) - run.first_step)
        self._usage, self._run = usage, run
        self._uses = uses_under(usage, recordings, report)
        self._data = [use for use in self._uses[:-1] if not use.kind]
        growing = [it for it in findings if it.verdict != "bounded" and it.kind not in NOT_MEMORY]
        self._leaks = [it for it in growing if it.per_second or it.verdict == "leak"]
        self._worst = max(self._leaks, key=lambda each: each.size or 0, default=None)
        self._leaked = leaked = sum(each.size or 0 for each in self._leaks)
        surge = usage.own_bytes - usage.survived_bytes
        self._gained = gained = gained_with_steps(usage.floors, surge)
        if not self.has_stepped:
            surge = usage.own_bytes - leaked
        self.growth = Growth(
            max(gained, leaked),
            0 if self._has_kept_its_pace(surge) else surge,
            is_known_leak=bool(self._leaks),
            fills_a_buffer=self._filled_bytes(report) > max(gained / 2, leaked)
            or bool(self._worst and self._worst.kind == "filling"),
        )
        last_floor = usage.floors[-1][1] if usage.floors else 0
        self.peak_bytes = usage.own_bytes + self.requested_bytes - last_floor
        if usage.kind == "memory" and not run.has_other_ranks:
            self.others_bytes = usage.used_bytes - self._most_own_bytes()
            self.others_gained_bytes = self.others_bytes - max(usage.others_at_start_bytes, 0)
            self.own_gained_bytes = max(gained, leaked, 0) + max(surge, 0) + self.requested_bytes

    def _has_kept_its_pace(self, surge: int) -> bool:
        """Growth that went on no faster in one long last step is the same growth."""
        if self._gained < self.least_bytes:
            return False
        first, last = self._usage.floors[0][0], self._usage.floors[-1][0]
        return surge * (last - first) <= SAME_PACE * self._gained * (self._run.time - last)

    def _filled_bytes(self, report: Report) -> int:
        """What went into buffers. If no new block took the growth, an old one's unwritten pages did."""
        filled = sum(use.bytes for use in self._uses if use.ceiling)
        if sum(use.bytes for use in self._data) >= self._gained / 2:
            return filled
        inside = (it.vitals for it in report.processes if it.alive and it.watched == "inside")
        unwritten = sum(max((it.heap_bytes or 0) - it.anonymous_bytes, 0) for it in inside if it)
        return filled + min(self._gained, unwritten)

    def _most_own_bytes(self) -> int:
        """Whatever may be the run's is taken for the run's: pages shared by forks, and shared memory."""
        shared = sum(it.used_bytes for it in self._run.gauges if it.kind == "shared_memory")
        anonymous = sum(each.anonymous_bytes for each in self._run.processes)
        return max(self._usage.own_bytes, shared + anonymous)

    def account(self, reason: Reason) -> tuple[Use, ...]:
        is_shared = self._run.has_other_ranks and self._usage.used_bytes > self._usage.own_bytes
        if reason.why == "neighbours" or is_shared:
            return with_others(self._uses, self._usage, self._run)
        return self._uses

    def leak(self) -> Reason:
        worst = self._worst
        if worst and worst.cause and self._leaked > self._gained / 4:
            return Reason("leak", worst.cause, worst.fix or "")
        return LEAK

    def buffer(self) -> Reason:
        reason = BUFFER
        if name := next((use.holder for use in self._data if use.ceiling), None):
            reason = reason._replace(fix=reason.fix.replace("the buffer", f"`{name}`"))
        if self._worst and self._worst.kind == "filling":
            fix = _IF_IT_FITS.sub("", self._worst.fix or "")
            is_general = not fix or "the capacity of this" in fix
            fix = reason.fix if is_general else f"{fix[0].upper()}{fix[1:]}"
            return Reason("size", f"{self._worst.cause} That does not fit.", fix)
        return reason

    def known_cause(self) -> Reason | None:
        if self.requested_bytes <= self.limit.bytes:
            is_filling = self._worst and self._worst.kind == "filling"
            return self.buffer() if is_filling and self._leaked > self.least_bytes else None
        return ONE_ALLOCATION._replace(why="peak" if self.has_stepped else "size")

    def too_much(self, is_peak: bool) -> Reason:
        run = self._run
        if not self.has_stepped:
            if self._data and len(self._data[0].processes) > 1:
                return WORKERS
            return NO_STEPS if run.step is None else BEFORE_THE_STEPS
        new_workers = sum(it.own_bytes for it in run.processes[1:] if it.first_step == run.step)
        if new_workers > max(self.peak_bytes / 2, self.least_bytes):
            return NEW_WORKERS
        return PEAK if is_peak else TOO_TIGHT

    def neighbours(self, is_gradual: bool) -> Reason:
        return NEIGHBOURS


class SharedMemory(MemorySource):
    """A segment belongs to no one process, so all that is known is the total at each step."""

    def __init__(self, usage: LimitUsage) -> None:
        super().__init__("shared_memory", usage.limit, None, steps_made=0)
        gained = gained_with_steps(usage.floors, usage.own_bytes - usage.survived_bytes)
        self.growth = Growth(gained, usage.limit_bytes // 2 + 1)  # a leak has most of it

    def account(self, reason: Reason) -> tuple[Use, ...]:
        return (Use(self.limit.used_bytes),)

    def leak(self) -> Reason:
        return SHARED_MEMORY_LEAK

    def too_much(self, is_peak: bool) -> Reason:
        return SHARED_MEMORY
