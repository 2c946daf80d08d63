"""The ways into a child process. Every child imports this, so it imports next to nothing.

A later child is entered by the fork hook or, under spawn and forkserver, by a ticket that
multiprocessing unpickles in it. A child that is running already is sent a ticket through its
vector env's pipe or, failing that and only once it grows, a knock.
"""

from __future__ import annotations

import _thread
import os
import signal
import sys
import threading  # noqa: F401 - the thread that first imports it is taken for the main one
import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from leakwatch.report import Report

# A process that does not handle this signal ignores it, so a knock can do no harm there.
KNOCK = getattr(signal, "SIGURG", 0)
_CONFIG_KEY = "leakwatch"

_offered: str | None = None  # the spool that this process's children report to
_upwards: str | None = None  # the spool that this process reports to
_agent: object = None  # changes when the running agent must end
_is_forked = False
_hosts_run = False


class Ticket:
    """Unpickling this starts a watch in that process, and gives `text`."""

    def __init__(self, spool: str, text: str = "") -> None:
        self.spool, self.text = spool, text

    def __reduce__(self) -> tuple[Any, ...]:
        return _redeem, (self.spool, self.text)


def _redeem(spool: str, text: str) -> str:
    enter(spool)
    return text


def offer(spool: str | None) -> None:
    """Has every later child report to `spool`."""
    global _offered
    _offered = spool
    import multiprocessing

    # Private, but copied into each Process and pickled with it on every supported Python.
    config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    if spool:
        config[_CONFIG_KEY] = Ticket(spool)
    else:
        config.pop(_CONFIG_KEY, None)


def enter(spool: str | None) -> None:
    """Starts this process's agent. With no spool, it looks for an ancestor's."""
    global _agent, _offered, _upwards
    is_served = _agent is not None and (_upwards is None or os.path.exists(_upwards))
    if _hosts_run or (is_served and spool in (None, _upwards)):
        return
    _agent, _offered, _upwards = object(), spool, spool
    try:
        # Not `threading`, whose locks may be held where a signal handler or fork hook runs.
        _thread.start_new_thread(_serve, (spool, _agent))
    except RuntimeError:  # out of threads: it is still measured from outside
        _agent = None


def _serve(spool: str | None, agent: object) -> None:
    global _agent, _offered, _upwards
    time.sleep(0.5)  # a child that only runs another program is spared the rest
    from leakwatch.boundary import Boundary

    with Boundary():
        from leakwatch.workers import agent as body
        from leakwatch.workers.spool import find_ancestors_spool

        spool = spool or find_ancestors_spool()
        if spool and _agent is agent:
            _offered = _upwards = spool
            body.serve_spool(spool, _is_forked, lambda: _agent is agent)
    if _agent is agent:
        _agent = None


def stop_agent() -> None:
    """This process is starting a watch of its own, which will report upwards in its place."""
    global _agent, _hosts_run
    _agent, _hosts_run = None, True


def post_upwards(report: Report) -> None:
    if _upwards:
        from leakwatch.workers.spool import post

        post(_upwards, report)


def is_forked() -> bool:
    return _is_forked


def _after_fork() -> None:
    global _agent, _hosts_run, _is_forked, _upwards
    _agent, _hosts_run, _is_forked, _upwards = None, False, True, None
    if _offered:
        enter(_offered)


def _on_knock(*_: object) -> None:
    enter(None)


def listen() -> None:
    """Run on import, so that workers made before the watch can still be entered."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_after_fork)
    if sys.platform == "linux" and signal.getsignal(KNOCK) == signal.SIG_DFL:
        try:
            signal.signal(KNOCK, _on_knock)
        except ValueError:  # not the main thread
            return
        signal.siginterrupt(KNOCK, False)


def offered() -> str | None:
    return _offered
