"""The ways into a child process. Every child imports this, so it imports next to nothing.

A child gets no thread and no signal until it is entered. It only listens, from the moment that it is
forked or imports leakwatch, for an invitation from the main process. A vector env's worker is sent a
ticket through the env's own pipe instead.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from functools import partial
from importlib import import_module

from leakwatch.probes import torch_loaders
from leakwatch.startup import OFF_WORDS
from leakwatch.support import background
from leakwatch.support.extension import AVAILABLE, native
from leakwatch.support.forks import register_at_fork
from leakwatch.transports import routes

# Without the extension: a child that only runs another program is spared the rest.
_SETTLE_SECONDS = 0.5

_agent: object = None  # changes when the running agent must end
_importing_threads: set[int] = set()  # those of ours that load the rest of leakwatch
_has_other_watch = False  # the program's own, or that of a Ray actor
_is_switched_off = False


def is_disabled_by_variable() -> bool:
    return os.environ.get("LEAKWATCH_ENABLED", "").strip().lower() in OFF_WORDS


def expect(spool: str | None) -> None:
    """This process is a child of the run that has this spool or, with none, of an ancestor's."""
    routes.offered = routes.upwards = spool
    if AVAILABLE:
        _start_recorder(spool)
        _listen()
    else:  # it cannot listen, and so is entered now
        enter(spool, _SETTLE_SECONDS)


def enter(spool: str | None, after_seconds: float = 0.0) -> None:
    """Starts this process's agent."""
    global _agent
    is_served = _agent is not None and (routes.upwards is None or routes.reports_upwards())
    if _has_other_watch or (is_served and spool in (None, routes.upwards)):
        return
    _agent = object()
    _stop_listening()
    if not background.start_thread(partial(_serve, spool, _agent, after_seconds)):
        _agent = None  # it is still measured from outside


def _start_recorder(spool: str | None, at_once: bool = False) -> None:
    """Unless `at_once`, the flight recorder has no thread until memory rises."""
    if AVAILABLE and spool and not _has_other_watch:
        native.start_recording(os.fsencode(spool), at_once)


def _listen() -> None:
    if AVAILABLE and _agent is None and not (_has_other_watch or _is_switched_off):
        path = routes.invitation_path(os.getpid())
        native.start_listening(os.fsencode(path), _accept_invitation)


def _stop_listening() -> None:
    if AVAILABLE:
        native.stop_listening()


def _accept_invitation() -> None:
    global _agent
    path, spool = routes.invitation_path(os.getpid()), None
    with contextlib.suppress(OSError):
        spool = os.readlink(path)
        os.unlink(path)
    if spool and _agent is None and not _has_other_watch:
        _agent = object()
        # The nearest run comes first, though one further up may have sent the invitation.
        _serve(routes.upwards if routes.reports_upwards() else spool, _agent)
    else:
        _listen()


def _serve(spool: str | None, token: object, after_seconds: float = 0.0) -> None:
    global _agent
    _importing_threads.add(background.get_ident())
    background.sleep(after_seconds)
    # An import that is under way as gevent patches `get_ident` fails to release its locks, which then go.
    with contextlib.suppress(RuntimeError):
        import_module("leakwatch.process.agent")
    from leakwatch.support.boundary import Boundary

    with Boundary():
        from leakwatch.probes import liveness
        from leakwatch.process import agent
        from leakwatch.transports.spool import SpoolLink, find_ancestors_spool, owner_of

        spool = spool or find_ancestors_spool()
        if spool and _agent is token:
            routes.offered = routes.upwards = spool
            _start_recorder(spool, at_once=True)
            agent.serve(SpoolLink(spool), lambda: _agent is token)
            if liveness.exists(owner_of(spool)) is False:
                from leakwatch.run.post_mortem import tell_of_main_process  # few workers need it

                tell_of_main_process(spool)
    if _agent is token:
        if AVAILABLE:
            native.stop_recording()
        _agent = None
        _listen()


def stop_agent() -> None:
    """This process is starting another watch, which will send its snapshots in the agent's place."""
    global _agent, _has_other_watch, _is_switched_off
    _agent, _has_other_watch, _is_switched_off = None, True, False
    _stop_listening()


def leave() -> None:
    """After `leakwatch attach`. Neither this process nor its children wait for an invitation."""
    global _agent, _has_other_watch, _is_switched_off
    _agent, _has_other_watch, _is_switched_off = None, False, True
    routes.offered = routes.upwards = None
    _stop_listening()


def switch_off() -> None:
    """The program has disabled its watch, so it expects no invitation, unless it is a run's worker."""
    global _is_switched_off
    if not (_has_other_watch or routes.upwards):
        _is_switched_off = True
        _stop_listening()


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
    global _agent, _has_other_watch
    if _importing_threads:
        _abandon_imports()
    _agent, _has_other_watch = None, False
    routes.upwards, routes.far_link, routes.hosts_watch = routes.offered, None, False
    routes.far_refusals = None
    _start_recorder(routes.offered)
    _stop_listening() if _is_switched_off else _listen()  # a thread of ours may have been working
    if routes.offered and not AVAILABLE and (workers := sys.modules.get("multiprocessing.util")):
        # Only if it turns out to be one of multiprocessing's, rather than a bare fork.
        workers.register_after_fork(_after_fork, lambda _: expect(routes.offered))


def prepare() -> None:
    """Run on import, so that workers made before the watch can still be entered."""
    global _is_switched_off
    _is_switched_off = is_disabled_by_variable()
    register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork
    )
    if AVAILABLE:
        atexit.register(native.stop_listening)
        native.call_at_next_device_allocation(_watch_device_failures)
    _listen()
