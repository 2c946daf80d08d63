"""What takes one process's memory, on the host and on its GPUs: taken on request, and rarely unasked."""

from __future__ import annotations

import os
import sys
import time
from dataclasses import replace

from leakwatch.analysis.usage.host import at_peak, named_bytes
from leakwatch.model.flight import Record
from leakwatch.model.readings import MIB
from leakwatch.probes import procfs, recorder
from leakwatch.probes.spare_memory import ROOM_SHARE, borrowing
from leakwatch.process import device_usage
from leakwatch.process.devices import Devices
from leakwatch.process.host_usage import HostLook
from leakwatch.report import Usage, Use, Vitals
from leakwatch.support.budget import Budget
from leakwatch.support.clock import monotonic, timestamp
from leakwatch.transports import routes

# However often it is asked, a process spends no more than this share of its time on answers, once
# this much is spent. It then repeats its last answer.
ASKED_SHARE, ASKED_BURST_SECONDS = 0.01, 10.0
# A run's variables may be gone by its end, and it may be killed. So it is also looked at unasked:
# once it is this old, and again whenever it has grown by this factor.
UNASKED_AFTER_SECONDS, UNASKED_FACTOR = 120.0, 1.5
UNASKED_SHARE, UNASKED_BURST_SECONDS = 0.001, 0.3
# An unasked look borrows no more than this share of the process's size, or else this much.
BORROWED_SHARE, LEAST_BORROWED_BYTES = 0.1, 16 * MIB
# A worker looks for the holders of what it had before its watch only if that is this much of its
# own, since with a framework loaded the look leaves it about 10 MiB larger.
LEAST_OLDER_BYTES = 40 * MIB


class ProcessAccounts:
    def __init__(self, devices: Devices) -> None:
        self.entries: tuple[Usage, ...] = ()
        self.older_holders: tuple[Use, ...] | None = None
        self._has_looked_for_older = False
        self.request = 0  # the last that was answered
        self._devices, self._began = devices, monotonic()
        self._asked = Budget(ASKED_SHARE, ASKED_BURST_SECONDS)
        self._unasked = Budget(UNASKED_SHARE, UNASKED_BURST_SECONDS)
        self._looked_at_bytes = 0

    def answer(self, request: int, step: int | None, vitals: Vitals, room: int | None) -> None:
        """`room` is this process's part of the memory that is left under the run's limit."""
        self.request = request
        if self._asked.is_open or not self.entries:
            with self._asked.spending():
                self.entries = self._look(step, vitals, _share_of(room), is_asked=True)
        self.entries = tuple(replace(each, request=request) for each in self.entries)

    def look_if_due(self, step: int | None, vitals: Vitals, room: int | None) -> None:
        if self._has_grown(vitals) and monotonic() - self._began >= UNASKED_AFTER_SECONDS:
            self.entries = self._look_unasked(step, vitals, room) or self.entries

    def look_for_older_holders(self, step: int | None, vitals: Vitals, room: int | None) -> None:
        """Once, in a worker, which gets no look at its end. What it had before its watch has no lines."""
        if self._has_looked_for_older:
            return
        self._has_looked_for_older, record = True, recorder.record_now()
        if record and record.older_bytes - record.inherited_bytes >= LEAST_OLDER_BYTES:
            for host in self._look_unasked(step, vitals, room)[:1]:
                held = (it for it in host.uses if it.holder and not (it.kind or it.sites))
                self.older_holders = tuple(
                    Use(it.bytes, holder=it.holder, assigned_at=it.assigned_at) for it in held
                )

    def look_at_end(
        self, step: int | None, vitals: Vitals, room: int | None, freed: int, peak: Record | None
    ) -> None:
        """`freed` is what the program has let go of since its last reading, as it does on returning
        from its main function. If that was most of its data, an earlier account says more."""
        if self.request and not self._has_grown(vitals):
            return  # an answer names more than the quicker look would
        last = self._look_unasked(step, vitals, room)
        if last and freed <= named_bytes(last[0]):
            self.entries = last
        elif not self.entries:
            self.entries = (at_peak(peak), *last[1:]) if peak and peak.lines else last

    def _has_grown(self, vitals: Vitals) -> bool:
        return vitals.anonymous_bytes >= UNASKED_FACTOR * self._looked_at_bytes

    def _look_unasked(
        self, step: int | None, vitals: Vitals, room: int | None
    ) -> tuple[Usage, ...]:
        if not self._unasked.is_open:
            return ()
        most = max(int(BORROWED_SHARE * vitals.rss_bytes), LEAST_BORROWED_BYTES)
        with self._unasked.spending():
            (host,) = self._look(step, vitals, min(most, _share_of(room)), is_asked=False)
        # A GPU's account is only taken on request, as its peak has one.
        return host, *self.entries[1:]

    def _look(
        self, step: int | None, vitals: Vitals, most_bytes: int, is_asked: bool
    ) -> tuple[Usage, ...]:
        began, now, self._looked_at_bytes = time.thread_time(), timestamp(), vitals.anonymous_bytes
        has_parent_in_run = routes.reports_upwards() and procfs.is_forked(os.getpid())
        with borrowing():
            devices = [device_usage.begin(each) for each in self._devices.monitors if is_asked]
            host = HostLook(not has_parent_in_run, most_bytes, is_thorough=is_asked)
            for each in devices:
                each.note_blocks()
            found = [host.usage(vitals), *(each.usage(host.copy) for each in devices)]
        seconds = round(time.thread_time() - began - host.unpaused_seconds, 4)
        return tuple(
            replace(it, step=step, time=now, paused_seconds=seconds, request=self.request)
            for it in found
        )


def _share_of(room: int | None) -> int:
    return sys.maxsize if room is None else int(ROOM_SHARE * room)
