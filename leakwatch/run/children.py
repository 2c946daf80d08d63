"""Every descendant of the main process: found, measured from outside, and heard from inside."""

from __future__ import annotations

import contextlib
import multiprocessing  # noqa: F401 - for `entry.offer`, which must not import on our thread
import os
import time
from collections import deque
from collections.abc import Collection
from pathlib import Path

import psutil

from leakwatch.attach import entry
from leakwatch.model.readings import Moment
from leakwatch.process.progress import Progress
from leakwatch.report import Report
from leakwatch.run.child import Child
from leakwatch.run.descendants import Descendants
from leakwatch.run.roster import Departed
from leakwatch.support.budget import Budget
from leakwatch.support.clock import monotonic
from leakwatch.transports.spool import Clock, Spool

# Finding descendants lists every process on the host, and private memory reads every page.
SEARCH_SHARE = 0.0005
PRIVATE_SHARE = 0.001
READ_SECONDS = 0.7


class ChildProcesses:
    def __init__(self) -> None:
        self.descendants = Descendants()
        self._spool: Spool | None = None
        self._children: dict[int, Child] = {}
        self._turns: deque[Child] = deque()
        self._roles: dict[int, tuple[str, int]] = {}
        self._invited: set[int] = set()
        self._knocked: set[int] = set()
        self._departed = Departed()
        self._search, self._private = Budget(SEARCH_SHARE, 0.1), Budget(PRIVATE_SHARE, 0.15)
        self._began, self._run = monotonic(), time.monotonic_ns()
        self._read_at = 0.0
        self._searched_pids: list[int] = []
        self._elsewhere: Collection[int] = ()
        self._room_bytes, self._look_bytes = -1, 0
        self._still_needed: Collection[int] = ()

    @property
    def size(self) -> int:
        return len(self._searched_pids)

    @property
    def is_open(self) -> bool:
        return self._spool is not None

    @property
    def spool_path(self) -> str | None:
        return self._spool.path if self._spool else None

    @property
    def inherited_bytes(self) -> dict[int, int]:
        known = ((pid, child.inherited_bytes) for pid, child in self._children.items())
        return {pid: amount for pid, amount in known if amount is not None}

    def find(self, still_needed: Collection[int]) -> list[int]:
        """Every descendant. The files of the processes that are `still_needed` outlast them."""
        self._still_needed = still_needed
        self._search_if_affordable()
        return self._searched_pids

    def set_room(self, room_bytes: int | None, look_bytes: int) -> None:
        """Rounded down to a power of two, so that the clock is not written for each small change."""
        self._room_bytes = -1 if room_bytes is None else 2 ** room_bytes.bit_length() // 2
        self._look_bytes = 2 ** max(look_bytes, 0).bit_length() // 2

    def name_folder(self, folder: Path) -> None:
        if self._spool:
            self._spool.name_folder(folder)

    def open(self, progress: Progress) -> None:
        is_new, self._spool = self._spool is None, self._spool or Spool()
        self.tell(progress)
        entry.offer(self._spool.path)
        for child in self._children.values() if is_new else ():
            if child.inside:  # its watch ended with the last call
                self._spool.knock(child.pid)

    def stand_apart(self) -> None:
        """This process is one part of a job, whose report covers it by way of its folder."""
        if self._spool and not entry.reports_upwards():
            self._spool.set_apart(os.getpid())

    def close(self, keep_workers: bool) -> None:
        if self._spool and not keep_workers:
            if entry.offered() == self._spool.path:
                entry.offer(None)
            self._spool.close()
            self._spool, self._invited, self._knocked = None, set(), set()

    def invite(self, pid: int | None, role: str, index: int, as_text: str) -> entry.Ticket | None:
        """Names a running child, and gives a ticket to send it unless it has had one."""
        if pid is None or self._spool is None or pid in self._invited:
            return None
        self._roles[pid] = role, index
        self._invited.add(pid)
        return entry.Ticket("enter", self._spool.path, as_text)

    def tick(self, progress: Progress) -> None:
        self._search_if_affordable()
        urgent = [child for child in self._children.values() if child.is_urgent]
        if urgent and monotonic() - self._read_at >= READ_SECONDS:
            self._read_at = monotonic()
            self._read(urgent, progress)

    def gather(self, progress: Progress, elsewhere: Collection[int]) -> list[Report]:
        """`elsewhere` are the pids whose reports come by another way."""
        nested = (c.inside.processes[1:] for c in self._children.values() if c.inside)
        self._elsewhere = {*elsewhere, *(process.pid for part in nested for process in part)}
        self._search_if_affordable()
        for pid in self._children.keys() & self._elsewhere:
            self._drop(pid)
        children = list(self._children.values())
        self._read([each for each in children if not (each.is_urgent and each.readings)], progress)
        self._read_private(self._moment(progress))
        # One that was seen only once, such as a shell command, is not worth a line.
        lasting = [c for c in self._children.values() if c.readings > 1 or c.pid in self._roles]
        return [
            child.report(self._roles.get(child.pid)) for child in lasting
        ] + self._departed.reports

    def tell(self, progress: Progress) -> None:
        if self._spool:
            workers, counts = max(len(self._children), len(self._invited)), progress.counts_steps
            clock = Clock(progress.step, progress.cycle, workers, counts, run=self._run)
            self._spool.tell(
                clock._replace(room_bytes=self._room_bytes, look_bytes=self._look_bytes)
            )

    def _moment(self, progress: Progress) -> Moment:
        return Moment(monotonic() - self._began, progress.step, progress.cycle)

    def _search_if_affordable(self) -> None:
        if self._search.is_open:
            with self._search.spending():
                self._find_new()

    def _drop(self, pid: int) -> None:
        del self._children[pid]
        self._invited.discard(pid)
        if self._spool and pid in self._knocked:
            self._knocked.remove(pid)
            self._spool.stop_knocking(pid)

    def _find_new(self) -> None:
        pids = self.descendants.find()
        for pid in self._children.keys() & self.descendants.apart:
            self._drop(pid)
        if pids == self._searched_pids:
            return
        for pid in pids:
            if pid not in self._children and pid not in self._elsewhere:
                with contextlib.suppress(psutil.Error):
                    self._children[pid] = Child(psutil.Process(pid))
                    self._turns.appendleft(self._children[pid])
        self._searched_pids = pids
        if self._spool and pids:
            self._spool.keep_only({*self._children, *self._still_needed})

    def _read(self, children: list[Child], progress: Progress) -> None:
        moment = self._moment(progress)
        for child in children:
            child.inside = (self._spool and self._spool.news(child.pid)) or child.inside
            is_alive = child.read(moment)
            if self._spool:
                child.read_peak(self._spool.path)
            if not is_alive:
                self._drop(child.pid)
                role = self._roles.pop(child.pid, None)
                if child.inside or child.readings > 2 or role:
                    self._departed.add(child.report(role))
            elif self._spool and child.is_worth_entering and child.pid not in self._knocked:
                self._knocked.add(child.pid)
                self._spool.knock(child.pid)

    def _read_private(self, moment: Moment) -> None:
        self._turns = deque(
            child for child in self._turns if self._children.get(child.pid) is child
        )
        for _ in range(len(self._turns)):
            if not self._private.is_open:
                return
            with self._private.spending():
                self._turns[0].read_private(moment)
            self._turns.rotate(-1)
