"""One descendant of the main process: the kernel's figures for it, and its own latest snapshot."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import re
from collections import deque
from dataclasses import replace

import psutil

from leakwatch.analysis.leaks.copy_on_write import CopyOnWriteTracker
from leakwatch.analysis.leaks.judge import Judge
from leakwatch.analysis.oom.peaks import CLOSE, HighWater
from leakwatch.analysis.roster import fallen_silent, relabel
from leakwatch.analysis.usage.level import level_of
from leakwatch.libraries import LIBRARIES
from leakwatch.model.readings import MIB, Moment, Reading
from leakwatch.probes import liveness, procfs, torch_loaders, vitals
from leakwatch.probes.handles import inspect_from_outside
from leakwatch.process.recording import new_judge
from leakwatch.report import Breakdown, Peak, Process, Report, Vitals
from leakwatch.run.outside_usage import OutsideUsage
from leakwatch.support.clock import monotonic, timestamp
from leakwatch.support.masking import masked_source
from leakwatch.transports import routes
from leakwatch.transports.flight_files import read_record
from leakwatch.transports.spool import nearest_spool, owner_of

# To "enter" a child is to start a watch inside it. This much growth is far from a verdict, but is
# reason enough to do that.
ENTER_AT_BYTES = 1 * MIB
ENTER_AT_DESCRIPTORS = 8
# Its flight recorder saves no new peak for less than this.
NEW_HEIGHT_BYTES = 4 * MIB
# Its private memory is not read again until it has touched this many pages.
LEAST_NEW_FAULTS = 512
# Imports from a network disk on a busy machine can take this long.
START_UP_SECONDS = 900.0
# Importing reads about as many bytes as it keeps. A leak reads less than this share of them.
READ_SHARE = 0.02
_DAEMONS = dict(daemon for library in LIBRARIES for daemon in library.daemons)


class Child:
    def __init__(self, process: psutil.Process, is_older: bool = False) -> None:
        """One that `is_older` than the watch may have data of its own by the time it is first seen."""
        self.pid, self._identity = process.pid, liveness.identity_of(process.pid)
        self.heard_at = math.inf  # not silent until heard from: an idle worker may never answer
        self.inside: Report | None = None  # the latest snapshot from its own watch
        self.vitals: Vitals | None = None
        self.readings = 0
        self._process = process
        self._judge: Judge | None = new_judge(f"outside-{self.pid}", can_trace=False)
        self._command, self._seen = "", monotonic()
        self._read_bytes: deque[tuple[int, int]] = deque(maxlen=16)  # read, and kept
        self._first_vitals: Vitals | None = None
        self._rollup: procfs.Rollup | None = None
        self._rollup_faults, self._anonymous_at_rollup = -LEAST_NEW_FAULTS, 0
        self._copying: CopyOnWriteTracker | None = None
        self._high_water, self._peak_read_at_bytes = HighWater(), 0
        self._is_older, self._forked_with_bytes = is_older, 0
        self._usage = OutsideUsage(self.pid)

    @property
    def is_urgent(self) -> bool:
        """Whether its verdict depends on our readings from outside. If not, one per report will do."""
        return not self.inside and self._command not in _DAEMONS

    @property
    def inherited_bytes(self) -> int | None:
        return self._rollup.inherited_bytes if self._rollup else None

    def read(self, moment: Moment) -> bool:
        """Reads it from outside. Returns False once it has ended."""
        seen = vitals.read_other(self.pid)
        if seen is None or liveness.exists(self._identity) is False:  # pids are reused
            return False
        self.vitals, self.readings = seen, self.readings + 1
        self._first_vitals = self._first_vitals or seen
        self._high_water.add(timestamp(), moment.step or None, seen)
        if self.readings <= 2:  # it may have run another program since it was first seen
            with contextlib.suppress(psutil.Error):
                self._command = _command(self._process)
            if not (self._is_older and self._rollup):
                is_forked = procfs.is_forked(self.pid)
                self._forked_with_bytes = self._inherited_at_fork() if is_forked else 0
        if self.inside:
            self._judge = None
        elif self._judge:
            self._read_bytes.append((procfs.count_read_bytes(self.pid), seen.anonymous_bytes))
            self._judge.add(Reading(moment, seen, is_fresh_start=self._is_starting_up()))
            for suspect in self._judge.review():
                if not self._has_a_run_of_its_own():
                    inspection = inspect_from_outside(suspect.metric.kind, self.pid)
                    self._judge.conclude(suspect, inspection)
        return True

    def read_peak(self, spool: str, has_ended: bool) -> None:
        """Reads its flight recorder's file if it may have a higher peak than it has reported."""
        told = [
            each.bytes
            for each in (self.inside.peaks if self.inside else ())
            if each.pid == self.pid and not each.device
        ]
        highest = (self.vitals and self.vitals.high_water_bytes) or 0
        if has_ended or max([*told, self._peak_read_at_bytes]) < highest - NEW_HEIGHT_BYTES:
            self._peak_read_at_bytes = highest
            self._high_water.record = (
                read_record(spool, self.pid, "peak") or self._high_water.record
            )

    def read_private(self, moment: Moment) -> None:
        faults = procfs.count_faults(self.pid)
        if self.vitals is None or faults is None:
            return
        if faults - self._rollup_faults >= LEAST_NEW_FAULTS:
            self._rollup, self._rollup_faults = procfs.read_rollup(self.pid) or self._rollup, faults
            self._anonymous_at_rollup = self.vitals.anonymous_bytes
        if self._rollup is None:
            return
        if self._copying is None:
            if self._is_older:
                self._forked_with_bytes = self._rollup.inherited_bytes
            # Under `attach` the fork may be days old, and today's sizes tell nothing of it.
            is_recent_fork = self._rollup.inherited_bytes and routes.guest_in is None
            self._copying = CopyOnWriteTracker(self._inherited_at_fork() if is_recent_fork else 0)
        ours = self.inside.processes[0].own_faults if self.inside else 0
        page = mmap.PAGESIZE
        self._copying.add(moment, self._rollup.inherited_bytes, faults * page, ours * page)

    def account_from_outside(self, request: int, spool: str) -> None:
        """Answers a request in its place, if it does not do so itself."""
        self._usage.answer(request, self.inside, self._own_bytes, spool)

    def account_at_end(self, spool: str) -> None:
        self._usage.take_if_none(self.inside, self._own_bytes, spool)

    @property
    def _own_bytes(self) -> int:
        size = self.vitals.anonymous_bytes if self.vitals else 0
        return size - (self.inherited_bytes or 0)

    def snapshot(self, role: tuple[str, int] | None) -> Report:
        snapshot = self.inside or self._from_outside()
        if not snapshot.has_ended and liveness.state_of(True, self.heard_at) == "silent":
            snapshot = fallen_silent(snapshot)
        process = snapshot.processes[0]
        labels: dict[str, object] = {"vitals": self._merged_vitals(process.vitals)}
        if role:
            labels |= {"role": role[0], "index": role[1], "command": None}
        elif process.role == "other" and self._command == torch_loaders.PROCESS_NAME:
            labels |= {"role": torch_loaders.ROLE, "command": None}
        elif process.role == "main" or (process.role == "other" and not process.command):
            labels |= {"role": "other", "command": self._command}
        if copied := self._copying and self._copying.finding:
            snapshot = replace(snapshot, findings=(*snapshot.findings, copied))
        peaks, usage = self._peaks(snapshot.peaks), self._usage.with_own(snapshot.usage)
        return relabel(replace(snapshot, peaks=peaks, usage=usage), **labels)

    def _peaks(self, told: tuple[Peak, ...]) -> tuple[Peak, ...]:
        """Prefers the peak that its own watch reported, which has more detail, unless we saw a higher."""
        own = next((each for each in told if each.pid == self.pid), Peak())
        for seen in self._high_water.peak(self.pid, ""):
            if own.with_leakwatch and CLOSE * seen.bytes <= own.with_leakwatch:
                return told
            is_told = own.bytes >= CLOSE * seen.bytes
            peak = replace(own, bytes=max(own.bytes, seen.bytes)) if is_told else seen
            if seen.bytes > own.bytes:
                peak = replace(peak, breakdown=self._breakdown(own, seen))
            return peak, *(each for each in told if each is not own)
        return told

    def _breakdown(self, own: Peak, seen: Peak) -> Breakdown:
        """Of a peak that we saw, and that is higher than the one that it reported."""
        parts = seen.breakdown or Breakdown()
        if self._high_water.record and seen.bytes > own.bytes + NEW_HEIGHT_BYTES:
            return replace(parts, holders=own.breakdown.holders if own.breakdown else None)
        known = own.breakdown or Breakdown(inherited_bytes=self._forked_with_bytes)
        return replace(known, mapped_bytes=parts.mapped_bytes, shared_bytes=parts.shared_bytes)

    def _is_starting_up(self) -> bool:
        """Whether its growth is imports, or a known daemon's capped log. From outside there is no trace."""
        assert self.vitals and self._first_vitals
        if self._command in _DAEMONS:
            allowed: int = _DAEMONS[self._command]
            return self.vitals.anonymous_bytes - self._first_vitals.anonymous_bytes < allowed
        (first_read, first_kept), (last_read, last_kept) = self._read_bytes[0], self._read_bytes[-1]
        read, gained = last_read - first_read, last_kept - first_kept
        is_young = monotonic() - self._seen < START_UP_SECONDS
        return is_young and gained > MIB and read > READ_SHARE * gained and self._is_python()

    def _has_a_run_of_its_own(self) -> bool:
        """Whether it hosts another run or is a worker of one. That run then judges it."""
        spool = nearest_spool(self.pid)
        return spool is not None and owner_of(spool) != liveness.own_identity()

    def _is_python(self) -> bool:
        with contextlib.suppress(OSError):
            return os.path.samefile(f"/proc/{self.pid}/exe", "/proc/self/exe")
        return False

    def _from_outside(self) -> Report:
        assert self._judge is not None
        growth_per_second, growing_seconds = self._judge.history.measured_growth()
        process = Process(
            self.pid,
            "other",
            watched="outside",
            identity=self._identity,
            verdict=self._judge.verdict,
            growth_per_second=growth_per_second,
            growing_seconds=growing_seconds,
            rising=self._judge.is_rising,
            level_bytes=level_of(self._judge.history),
        )
        return Report(findings=tuple(self._judge.findings), processes=(process,))

    def _merged_vitals(self, inner: Vitals | None) -> Vitals | None:
        if self.vitals is None:
            return inner
        rollup, fresh = self._rollup, self.vitals
        since = fresh.anonymous_bytes - self._anonymous_at_rollup
        return replace(
            vitals.refreshed(inner, fresh) if inner else replace(fresh, heap_bytes=None),
            private_bytes=rollup and max(rollup.private_bytes + since, 0),
            proportional_bytes=rollup and max(rollup.proportional_bytes + since, 0),
        )

    def _inherited_at_fork(self) -> int:
        """An upper bound on what it shares with its parent: the smaller of their two sizes."""
        parent = procfs.read_status(procfs.read_parent(self.pid))
        return (
            min(parent.anonymous_bytes, self.vitals.anonymous_bytes)
            if parent and self.vitals
            else 0
        )

    @property
    def is_worth_entering(self) -> bool:
        """A single-threaded process is entered only once something in it grows, since our thread
        would keep it from calling `unshare`."""
        first, now = self._first_vitals, self.vitals
        if self.inside or first is None or now is None:
            return False
        copied = self._copying and self._copying.finding
        gained = (
            now.anonymous_bytes
            + (now.shared_bytes or 0)
            - first.anonymous_bytes
            - (first.shared_bytes or 0)
        )
        opened = (now.descriptors or 0) - (first.descriptors or 0)
        return (
            (now.threads or 0) > 1
            or self._usage.is_awaited
            or bool(copied)
            or gained >= ENTER_AT_BYTES
            or opened >= ENTER_AT_DESCRIPTORS
        )


def _command(process: psutil.Process) -> str:
    """A program's name or, for Python, that of its script or module."""
    name, words = process.name(), [each for each in process.cmdline()[1:] if each[:1] != "-"]
    if not (name.startswith("python") and words):
        return name
    imported = re.match(r"(?:from|import) ([\w.]+)", words[0])
    return (
        imported[1]
        if imported
        else os.path.basename(masked_source(words[0].partition("\n")[0]))[:40]
    )
