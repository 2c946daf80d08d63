"""The watch in a process that `leakwatch attach` has entered. It lasts as long as that command wants it.

It prints nothing, since the command speaks for it. Nor does it hand itself down to new children: the
command enters those too, so that each has a thread which will take the watch out again.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from leakwatch.attach import entry
from leakwatch.attach.orders import Orders
from leakwatch.model.codec import from_plain
from leakwatch.probes import liveness, procfs, ranks, recorder
from leakwatch.process import agent
from leakwatch.run.member import Subject
from leakwatch.run.publisher import Publisher
from leakwatch.run.session import Session, watch_thread
from leakwatch.settings import Settings
from leakwatch.startup.program import ProgramWatch, subfolder_name
from leakwatch.support import background, messages
from leakwatch.support.boundary import Boundary
from leakwatch.support.extension import native
from leakwatch.support.files import plain_opener
from leakwatch.support.forks import register_at_fork
from leakwatch.transports import routes
from leakwatch.transports.spool import SpoolLink, owner_of, published_spool, remove

# It looks this often whether it is still wanted.
LOOK_SECONDS = 0.2

_locks: dict[int, background.Lock] = {}  # by pid, since a forked child needs its own


def serve(text: str) -> None:
    """Runs on a thread of ours. The guest of an earlier command leaves first."""
    orders = from_plain(Orders, json.loads(text))
    with _locks.setdefault(os.getpid(), background.new_lock()):
        if not Session.current:  # the program may have just begun a watch of its own
            with _as_guest(), Boundary():
                _watch_program(orders) if orders.is_program else _watch_worker(orders)
        if liveness.exists(owner_of(orders.spool)) is False:  # the command was killed
            remove(orders.spool)
            _remove_lapsed_requests()


def _remove_lapsed_requests() -> None:
    """Those for processes that have ended or are blocked. A command locks each that it waits for."""
    for path in Path(routes.invitation_path("")).parent.glob("leakwatch-call-*"):
        with contextlib.suppress(OSError), open(path, "rb", opener=plain_opener) as file:
            if os.fstat(file.fileno()).st_size:  # an empty one is about to be locked
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                if os.path.samestat(os.fstat(file.fileno()), path.lstat()):
                    path.unlink()


@contextlib.contextmanager
def _as_guest() -> Iterator[None]:
    routes.guest_in = messages.muted_in = os.getpid()
    try:
        yield
    finally:
        if not Session.current:
            entry.leave()
            native.disarm()
            recorder.stop()
        routes.guest_in = messages.muted_in = None


def _leave_child() -> None:
    """The command may never enter a child, which then has no thread to take the hooks out later."""
    if routes.guest_in is not None:
        native.unhook_child()
        recorder.stop()
        entry.leave()
        routes.guest_in = None


def _watch_program(orders: Orders) -> None:
    folder, rank = Path(orders.folder), ranks.current()
    settings = Settings(
        snapshots=orders.snapshots,
        ignore=orders.ignore,
        memory_limit=orders.memory_limit,
        stop_before_limit=orders.stop_before_limit,
        send_to=orders.send_to,
    )
    watch = ProgramWatch(settings, counts_steps=False, is_inferred=True)
    watch.given_publisher = Publisher(folder, rank, watch.boundary, subfolder_name())
    watch.subject = Subject(None if rank else orders.name)
    if Session.latest:  # what a watch of the program's own has left for its next call
        Session.latest.end()
    try:
        watch.start()
        watch.stop_with_other_ranks(rank)
        if session := watch.session:
            watch_thread.submit(partial(watch.boundary.run, session.ask, orders.request))
        while watch.is_running and orders.still_hold:
            background.sleep(LOOK_SECONDS)
    finally:
        watch.stop(for_good=True)
        # That does not wait if the program's exit has stopped it first, and its last words are muted
        # only until we return.
        while watch.is_running:
            background.sleep(LOOK_SECONDS)
        watch_thread.wait()
        if watch.stop_signal:
            watch.stop_signal.close()
        if watch.session and not Session.current:
            watch.session.end()


def _watch_worker(orders: Orders) -> None:
    """The program above it may be entered later than it, so it keeps looking for that."""

    def wanted_spool() -> str | None:
        above = filter(None, map(published_spool, procfs.ancestors(os.getpid())))
        return next(above, orders.spool) if orders.still_hold and not Session.current else None

    entry.stop_agent()
    while spool := wanted_spool():
        with _agent_reporting_to(spool):
            while wanted_spool() == spool:
                background.sleep(LOOK_SECONDS)


@contextlib.contextmanager
def _agent_reporting_to(spool: str) -> Iterator[None]:
    is_wanted, thread = True, background.BackgroundThread()
    routes.upwards = spool
    recorder.start(spool)
    thread.submit(partial(Boundary().run, agent.serve, SpoolLink(spool), lambda: is_wanted))
    try:
        yield
    finally:
        is_wanted, routes.upwards = False, None
        agent.wake()
        thread.wait()


register_at_fork(after_in_child=_leave_child)
