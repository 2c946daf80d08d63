"""The ways into a child process. Every child imports this, so it imports next to nothing.

A child gets no thread and no signal until it is entered. It only listens, from the moment that it is
forked or imports leakwatch, for the main process to knock. A vector env's worker is sent a ticket
through the env's own pipe instead.

Most of this runs on the program's threads, so it asks `os.access`, where `os.path.exists` would
swallow a signal handler's `TimeoutError`.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from leakwatch.probes import torch_loaders
from leakwatch.support import background
from leakwatch.support.extension import AVAILABLE, native
from leakwatch.support.forks import register_at_fork

if TYPE_CHECKING:
    from leakwatch.report import Report

OFF_WORDS = ("0", "false", "no", "off")
_CONFIG_KEY = "leakwatch"
_PID_NAMESPACE = "/proc/self/ns/pid"
# A child may have another Python, with no leakwatch in it, so a ticket names only built-ins.
_REDEEM = """
try:
    from leakwatch.attach import entry
    from leakwatch.probes import torch_loaders
except ImportError:
    pass
else:
    torch_loaders.data_set_number = {}
    entry.{}({!r})
"""
# Without the extension: a child that only runs another program is spared the rest.
_SETTLE_SECONDS = 0.5

_offered: str | None = None  # the spool that this process's children report to
_upwards: str | None = None  # the spool that this process reports to
_agent: object = None  # changes when the running agent must end
_importing_threads: set[int] = set()  # those of ours that load the rest of leakwatch
_hosts_run = _is_switched_off = False


class Ticket:
    """Unpickling this calls a function of this module in that process, and gives `text`."""

    def __init__(self, function: str, spool: str, text: str = "") -> None:
        self._call, self._text = (function, spool), text

    def __reduce__(self) -> tuple[Any, ...]:
        source = _REDEEM.format(torch_loaders.number_the_worker_being_started(), *self._call)
        return eval, (f"exec({source!r}, {{}}) or {self._text!r}", {})


def knock_path(pid: int | str) -> str:
    """A link there, to a spool, asks that process to report to it. Looking for it cannot block."""
    folder = "/dev/shm" if os.access("/dev/shm", os.W_OK) else "/tmp"
    # Containers can share that folder, and have the same pids.
    namespace = os.stat(_PID_NAMESPACE).st_ino if os.access(_PID_NAMESPACE, os.F_OK) else 0
    return f"{folder}/leakwatch-knock-{namespace}-{pid}"


def offer(spool: str | None) -> None:
    """Has every later child know of `spool`."""
    global _offered
    _offered = spool
    # Private, but copied into each Process and pickled with it on every supported Python.
    config = sys.modules["multiprocessing"].current_process()._config
    if spool:
        config[_CONFIG_KEY] = Ticket("expect", spool)
    else:
        config.pop(_CONFIG_KEY, None)


def offered() -> str | None:
    return _offered


def expect(spool: str | None) -> None:
    """This process is a child of the run that has this spool or, with none, of an ancestor's."""
    global _offered, _upwards
    _offered = _upwards = spool
    if AVAILABLE:
        record(spool)
        _listen()
    else:  # it cannot listen, and so is entered now
        enter(spool, _SETTLE_SECONDS)


def enter(spool: str | None, after_seconds: float = 0.0) -> None:
    """Starts this process's agent."""
    global _agent
    is_served = _agent is not None and (_upwards is None or reports_upwards())
    if _hosts_run or (is_served and spool in (None, _upwards)):
        return
    _agent = object()
    _stop_listening()
    if not background.start_thread(partial(_serve, spool, _agent, after_seconds)):
        _agent = None  # it is still measured from outside


def record(spool: str | None, at_once: bool = False) -> None:
    """Starts this worker's flight recorder. Unless `at_once`, it has no thread until memory rises."""
    if AVAILABLE and spool and not _hosts_run:
        native.start_recording(os.fsencode(spool), at_once)


def _listen() -> None:
    if AVAILABLE and _agent is None and not (_hosts_run or _is_switched_off):
        native.start_listening(os.fsencode(knock_path(os.getpid())), _answer)


def _stop_listening() -> None:
    if AVAILABLE:
        native.stop_listening()


def _answer() -> None:
    global _agent
    path, spool = knock_path(os.getpid()), None
    with contextlib.suppress(OSError):
        spool = os.readlink(path)
        os.unlink(path)
    if spool and _agent is None and not _hosts_run:
        _agent = object()
        _serve(_upwards if reports_upwards() else spool, _agent)  # a further run may have knocked
    else:
        _listen()


def _serve(spool: str | None, agent: object, after_seconds: float = 0.0) -> None:
    global _agent, _offered, _upwards
    _importing_threads.add(background.get_ident())
    background.sleep(after_seconds)
    # An import that is under way as gevent patches `get_ident` fails to release its locks, which then go.
    with contextlib.suppress(RuntimeError):
        import_module("leakwatch.process.agent")
    from leakwatch.support.boundary import Boundary

    with Boundary():
        from leakwatch.process import agent as body
        from leakwatch.transports.spool import find_ancestors_spool

        spool = spool or find_ancestors_spool()
        if spool and _agent is agent:
            _offered = _upwards = spool
            record(spool, at_once=True)
            body.serve_spool(spool, lambda: _agent is agent)
    if _agent is agent:
        if AVAILABLE:
            native.stop_recording()
        _agent = None
        _listen()


def stop_agent() -> None:
    """This process is starting a watch of its own, which will report upwards in its place."""
    global _agent, _hosts_run, _is_switched_off
    _agent, _hosts_run, _is_switched_off = None, True, False
    _stop_listening()


def switch_off() -> None:
    """The program has disabled its watch, so no knock will come, unless it is another run's worker."""
    global _is_switched_off
    if not (_hosts_run or _upwards):
        _is_switched_off = True
        _stop_listening()


def reports_upwards() -> bool:
    return _upwards is not None and os.access(_upwards, os.F_OK)


def _watch_device_failures() -> None:
    """At the program's first allocation on a GPU: the last may follow within a moment."""
    thread = background.BackgroundThread()
    thread.submit(_attach_observer)
    thread.wait()


def _attach_observer() -> None:
    _importing_threads.add(background.get_ident())
    from leakwatch.support.boundary import Boundary

    with Boundary():
        from leakwatch.process import device_failures

        device_failures.watch()


def post_upwards(report: Report) -> None:
    if _upwards:
        from leakwatch.transports.spool import post

        post(_upwards, report)


def _abandon_imports() -> None:
    """A fork may come while a thread of ours is importing. The child has no such thread, and
    would wait for ever for the lock of any module that it left unfinished."""
    locks = sys.modules["_frozen_importlib"]._module_locks
    gone = _importing_threads - {background.get_ident()}
    for name, reference in list(locks.items()):
        if (lock := reference()) and lock.owner in gone:
            if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
                del sys.modules[name]
            del locks[name]


def _before_fork() -> None:
    if not _is_switched_off:
        torch_loaders.number_the_worker_being_started()


def _after_fork_in_parent() -> None:
    """A signal that comes during a fork is handled in the first Python code after it. Without this,
    that would be the hook of `logging`, which we import, and its exception would be lost."""


def _after_fork() -> None:
    global _agent, _hosts_run, _upwards
    if _importing_threads:
        _abandon_imports()
    _agent, _hosts_run, _upwards = None, False, _offered
    record(_offered)
    _listen()
    if _offered and not AVAILABLE and (workers := sys.modules.get("multiprocessing.util")):
        # Only if it turns out to be one of multiprocessing's, rather than a bare fork.
        workers.register_after_fork(_after_fork, lambda _: expect(_offered))


def prepare() -> None:
    """Run on import, so that workers made before the watch can still be entered."""
    global _is_switched_off
    _is_switched_off = os.environ.get("LEAKWATCH_ENABLED", "").strip().lower() in OFF_WORDS
    register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork
    )
    if AVAILABLE:
        atexit.register(native.stop_listening)
        native.call_at_next_device_allocation(_watch_device_failures)
    _listen()
