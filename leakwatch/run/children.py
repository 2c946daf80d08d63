"""Every descendant of the main process: found, measured from outside, and heard from inside."""

from __future__ import annotations

import contextlib
import math
import multiprocessing  # noqa: F401 - for `routes.offer`, which must not import on our thread
from collections import deque
from collections.abc import Collection, Sequence
from pathlib import Path

import psutil

from leakwatch.analysis.roster import Departed
from leakwatch.model.readings import Moment
from leakwatch.probes import liveness
from leakwatch.process.progress import Progress
from leakwatch.report import Report
from leakwatch.run.child import Child
from leakwatch.run.child_peaks import remove_peak, take_unseen
from leakwatch.run.descendants import Descendants
from leakwatch.support.budget import Budget
from leakwatch.support.clock import monotonic, timestamp
from leakwatch.transports import routes, spool
from leakwatch.transports.link import Instructions

# Shares of a core for the two costly reads: finding descendants lists every process on the host,
# and measuring private memory visits every page.
SEARCH_SHARE = 0.0005
PRIVATE_SHARE = 0.001
READ_SECONDS = 0.7
# And for the records of workers that nobody saw alive, of which a pool may leave thousands.
UNSEEN_SHARE = 0.0005


class ChildProcesses:
    def __init__(self, departed: Departed, root: int | None) -> None:
        self.descendants, self._departed = Descendants(root), departed
        self._spool: spool.Spool | None = None
        self._children: dict[int, Child] = {}
        self._awaiting_private_read: deque[Child] = deque()
        self._roles: dict[int, tuple[str, int]] = {}
        self._ticketed: set[int] = set()
        self._invited: set[int] = set()
        self._search, self._private = Budget(SEARCH_SHARE, 0.1), Budget(PRIVATE_SHARE, 0.15)
        self._unseen = Budget(UNSEEN_SHARE, 0.15)
        self._began = monotonic()
        self._noted_folder: Path | None = None
        self._published_folder: Path | None = None
        self._read_at = 0.0
        self._searched_pids: list[int] = []
        self._has_new_count = self._has_searched = False
        self._reported_by_others: Collection[int | None] = ()
        self._ever_covered: set[int] = set()  # by others or by themselves, until they have ended
        self._room_bytes, self._look_bytes, self._request = -1, 0, 0
        self._still_needed: Collection[int] = ()

    @property
    def size(self) -> int:
        return len(self._searched_pids)

    @property
    def spool_path(self) -> str | None:
        return self._spool.path if self._spool else None

    @property
    def inherited_bytes(self) -> dict[int, int]:
        known = ((pid, child.inherited_bytes) for pid, child in self._children.items())
        return {pid: amount for pid, amount in known if amount is not None}

    def find(self, still_needed: Collection[int]) -> list[int]:
        """Returns every descendant's pid. The spool keeps the files of `still_needed` even if they end."""
        self._still_needed = still_needed
        self._search_if_affordable()
        return self._searched_pids

    def take_new_count(self) -> int | None:
        """The number of descendants, if there was a search since the last call. Searches can be
        far apart, and an old count that is repeated would look like growth that has stopped."""
        is_new, self._has_new_count = self._has_new_count, False
        return self.size if is_new else None

    def set_room(self, room_bytes: int | None, look_bytes: int) -> None:
        """Rounded down to a power of two, so that the instructions are not written for each small change."""
        self._room_bytes = -1 if room_bytes is None else 2 ** room_bytes.bit_length() // 2
        self._look_bytes = 2 ** max(look_bytes, 0).bit_length() // 2

    def note_folder(self, folder: Path) -> None:
        if self._spool and folder != self._noted_folder:
            spool.note_folder(self._spool.path, folder)
            self._noted_folder = folder

    def publish_folder(self, folder: Path) -> None:
        if self._spool and folder != self._published_folder:
            self._spool.publish_folder(folder)
            self._published_folder = folder

    def open(self, instructions: Instructions) -> None:
        is_new, self._spool = self._spool is None, self._spool or spool.Spool()
        self.tell(instructions)
        routes.offer(self._spool.path)
        for child in self._children.values() if is_new else ():
            if child.inside:  # its watch ended with the last call
                child.heard_at = math.inf
                self._spool.invite(child.pid)

    def declare_independent(self) -> None:
        """Tells ancestors not to measure this process, which reports to its job through a subfolder."""
        if self._spool and not routes.reports_upwards():
            self._spool.declare_independent()

    def close(self) -> None:
        if self._spool:
            if routes.offered == self._spool.path:
                routes.offer(None)
            spool.remove(self._spool.path)
            self._spool = self._noted_folder = self._published_folder = None
            self._ticketed, self._invited = set(), set()

    def ticket_for(self, pid: int | None, role: str, index: int, text: str) -> routes.Ticket | None:
        """Names a running child, and gives a ticket to send it unless it has had one."""
        if pid is None or self._spool is None or pid in self._ticketed:
            return None
        self._roles[pid] = role, index
        self._ticketed.add(pid)
        return routes.Ticket("enter", self._spool.path, text)

    def tick(self, progress: Progress) -> None:
        self._search_if_affordable()
        urgent = [child for child in self._children.values() if child.is_urgent]
        if urgent and monotonic() - self._read_at >= READ_SECONDS:
            self._read_at = monotonic()
            self._read(urgent, progress)

    def snapshots(self, progress: Progress, others: Sequence[Report]) -> list[Report]:
        """Leaves out the descendants that `others` cover, which came by another transport."""
        known = [process for each in others for process in each.processes]
        known += [it for c in self._children.values() if c.inside for it in c.inside.processes[1:]]
        self._reported_by_others = {
            liveness.local_pid(each.identity) for each in known if each.alive
        }
        if self._spool:
            self._spool.keep_alive()
        self._search_if_affordable()
        for pid in self._children.keys() & self._reported_by_others:
            self._drop(pid)
        children = list(self._children.values())
        self._read([each for each in children if not (each.is_urgent and each.readings)], progress)
        self._read_private(self._moment(progress))
        self._note_unseen()
        # One that was seen only once, such as a shell command, is not worth a line.
        lasting = [c for c in self._children.values() if c.readings > 1 or c.pid in self._roles]
        if self._spool:
            for child in lasting:
                child.account_from_outside(self._request, self._spool.path)
        return [child.snapshot(self._roles.get(child.pid)) for child in lasting]

    def account_at_end(self) -> None:
        if self._spool:
            for child in self._children.values():
                child.account_at_end(self._spool.path)

    def search_now(self, progress: Progress) -> None:
        self._adopt(self.descendants.find())
        self._read([each for each in self._children.values() if not each.readings], progress)

    def tell(self, instructions: Instructions) -> None:
        self._request = instructions.request
        if self._spool:
            workers = max(len(self._children), len(self._ticketed))
            self._spool.tell(
                instructions._replace(
                    workers=workers, room_bytes=self._room_bytes, look_bytes=self._look_bytes
                )
            )

    def _moment(self, progress: Progress) -> Moment:
        return Moment(monotonic() - self._began, progress.step, progress.cycle)

    def _search_if_affordable(self) -> None:
        if self._search.is_open:
            with self._search.spending():
                pids = self.descendants.find()
            # Not on the budget: it costs the same whenever it is done, so putting it off would
            # only make each search dearer, and the next one later still.
            self._adopt(pids)
            self._has_new_count = True

    def _drop(self, pid: int) -> None:
        del self._children[pid]
        self._ticketed.discard(pid)
        if self._spool and pid in self._invited:
            self._invited.remove(pid)
            self._spool.withdraw_invitation(pid)

    def _adopt(self, pids: list[int]) -> None:
        is_first, self._has_searched = not self._has_searched, True
        for pid in self._children.keys() & self.descendants.independent:
            self._drop(pid)
        if pids == self._searched_pids:
            return
        for pid in pids:
            if pid not in self._children and pid not in self._reported_by_others:
                with contextlib.suppress(psutil.Error):
                    self._children[pid] = Child(psutil.Process(pid), is_first)
                    self._awaiting_private_read.appendleft(self._children[pid])
        self._searched_pids = pids
        if self._spool and pids:
            self._note_unseen()
            self._spool.keep_only({*self._children, *self._still_needed})

    def _note_unseen(self) -> None:
        """A short epoch's workers may all come and go between two searches."""
        self._ever_covered.update(
            filter(None, self._reported_by_others), self.descendants.independent
        )
        if self._spool and self._unseen.is_open:
            with self._unseen.spending():
                still_there = set(filter(psutil.pid_exists, self._ever_covered))
                for snapshot in take_unseen(self._spool.path, self._children, self._ever_covered):
                    self._departed.add(snapshot)
                self._ever_covered = still_there

    def _read(self, children: list[Child], progress: Progress) -> None:
        moment = self._moment(progress)
        for child in children:
            if news := self._spool and self._spool.news(child.pid):
                child.inside, child.heard_at = news, timestamp()
            is_alive = child.read(moment)
            if self._spool:
                child.read_peak(self._spool.path, has_ended=not is_alive)
            if not is_alive:
                self._drop(child.pid)
                role = self._roles.pop(child.pid, None)
                if child.inside or child.readings > 2 or role:
                    self._departed.add(child.snapshot(role))
                    if self._spool:
                        remove_peak(self._spool.path, child.pid)
            elif self._spool and child.pid not in self._invited and child.is_worth_entering:
                self._invited.add(child.pid)
                self._spool.invite(child.pid)

    def _read_private(self, moment: Moment) -> None:
        self._awaiting_private_read = deque(
            child for child in self._awaiting_private_read if self._children.get(child.pid) is child
        )
        for _ in range(len(self._awaiting_private_read)):
            if not self._private.is_open:
                return
            with self._private.spending():
                self._awaiting_private_read[0].read_private(moment)
            self._awaiting_private_read.rotate(-1)
