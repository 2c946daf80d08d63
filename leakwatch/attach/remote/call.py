"""Asks another Python process to call a function on a new thread."""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
import marshal
import os
from functools import cache
from pathlib import Path
from typing import Any

from leakwatch.attach.remote import bootstrap
from leakwatch.attach.remote.errors import USE_RUN, CannotEnter
from leakwatch.attach.remote.interpreter import Interpreter, interpreter_in
from leakwatch.attach.remote.pending_calls import PendingCalls
from leakwatch.attach.remote.process import Process
from leakwatch.attach.remote.request import Request
from leakwatch.attach.remote.stub import plan_stub
from leakwatch.support import clock

_HERE = Path(__file__).resolve().parent
_STARTER = str(_HERE / "_starter.abi3.so")
# What the watch imports from outside the standard library, each after those that it needs.
_DEPENDENCIES = ("psutil",)
# For the stub to load the starter, which may lie on a slow network disk.
_LOADING_SECONDS = 20.0


class Call:
    """`function` is "module:name". The process calls it with `argument`, at its next safe point."""

    def __init__(self, interpreter: Interpreter, function: str, argument: str) -> None:
        self._left_queue_at: float | None = None
        self._is_closed = False
        with contextlib.ExitStack() as undo:
            self._process = process = Process(interpreter.pid, for_writing=True)
            undo.callback(process.close)
            with process.explaining_errors(), process.sole_writer():
                if process.start_ticks() != interpreter.start_ticks:
                    raise ProcessLookupError
                interpreter = interpreter_in(process)  # it may have executed another program since
                _check_can_load_starter(process)
                stub = plan_stub(process, interpreter, _STARTER)
                self._queue = PendingCalls(process, interpreter, stub)
                self._request = Request(process, _content(interpreter, function, argument))
                undo.callback(self._request.close)
                self._queue.add_ours()
            self._undo = undo.pop_all()

    def has_started(self) -> bool:
        """Never blocks. Raises CannotEnter once it is clear that the function will not be called."""
        if self._is_closed:  # its descriptors' numbers may now be those of other files
            raise ValueError("the call is closed")
        try:
            with self._process.explaining_errors():
                self._keep_waiting()
        except CannotEnter:
            if self._request.state() not in (bootstrap.STARTED, bootstrap.FAILED):
                raise
        state = self._request.state()
        if state == bootstrap.FAILED:
            reason = self._request.reason() or "It has no thread or no memory to spare."
            raise CannotEnter(f"leakwatch could not start in process {self._process.pid}. {reason}")
        return state == bootstrap.STARTED

    def close(self) -> None:
        """Withdraws the call, unless the function has started."""
        self._is_closed = True
        self._undo.close()

    def _keep_waiting(self) -> None:
        is_queued = self._queue.has_ours()  # which also notices the end of the process
        if self._request.state() != bootstrap.WAITING:
            return
        if is_queued:
            self._queue.wake()
        elif self._left_queue_at is None or self._process.is_stopped():
            self._left_queue_at = clock.monotonic()
        elif clock.real_seconds(clock.monotonic() - self._left_queue_at) > _LOADING_SECONDS:
            raise CannotEnter(
                f"Process {self._process.pid} could not load {_STARTER}, or read its request. {USE_RUN}"
            )


def _check_can_load_starter(process: Process) -> None:
    if not os.path.exists(_STARTER):
        raise CannotEnter(
            "This leakwatch was installed without its C extensions. Install it again with a C compiler."
        )
    if not process.sees_same_file(_STARTER):
        raise CannotEnter(
            f"Process {process.pid} cannot see this leakwatch's files, so it may be in a container. "
            "Install leakwatch in that container, and run it there."
        )
    if not process.may_read(_STARTER):
        raise CannotEnter(
            f"The user of process {process.pid} may not read {_STARTER}. "
            "Run a leakwatch that is installed where that user can read it."
        )


def _content(interpreter: Interpreter, function: str, argument: str) -> bytes:
    source, installation = _bootstrap()
    # Every supported Python reads version 4 of the format.
    return (
        source
        + b"\0"
        + marshal.dumps((function, argument, interpreter.main_thread_id, *installation), 4)
    )


@cache
def _bootstrap() -> tuple[bytes, tuple[Any, ...]]:
    """Its source, and what it must know of this installation."""
    try:
        version = importlib.metadata.version(bootstrap.DISTRIBUTION)
    except importlib.metadata.PackageNotFoundError:
        version = "unknown"
    specs = filter(None, map(importlib.util.find_spec, _DEPENDENCIES))
    files = {spec.name: spec.origin for spec in specs}
    files["leakwatch"] = str(_HERE.parent.parent / "__init__.py")
    return Path(bootstrap.__file__).read_bytes(), (bootstrap.PYTHON, version, files)
