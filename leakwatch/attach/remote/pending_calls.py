"""Adds a call of the stub to another interpreter's queue of pending calls.

The queue's lock cannot be taken from outside. From 3.12 that hardly matters: we use the interpreter's
own queue, which any of its threads serves, and `Py_AddPendingCall` writes to another. Before that
there is only one queue, which only the main thread serves. So we wait until nobody else is using it,
and put our call in front, which changes nothing that another writer changes.
"""

from __future__ import annotations

import struct
import time
from typing import NamedTuple

from leakwatch.attach.remote.errors import USE_RUN, CannotEnter
from leakwatch.attach.remote.interpreter import Interpreter, check_is_running
from leakwatch.attach.remote.process import Process
from leakwatch.attach.remote.stub import Stub

_SECONDS_BETWEEN_LOOKS = 0.002
# For a queue that others have used. It is longer than a busy machine keeps a thread waiting.
_QUIET_LOOKS = 25
_MOST_LOOKS = 500
# From 3.13 the breaker is a set of bits, which we cannot change one by one. So we also set those for
# signals and asynchronous exceptions, which must not be lost and are harmless when there is none. The
# bits that this clears, to drop the GIL and to collect garbage, are set again by whoever wants them.
_SIGNALS, _CALLS, _ASYNCHRONOUS_EXCEPTION = 2, 4, 8


class _Contents(NamedTuple):
    first: int
    end: int
    functions: tuple[int, ...]  # of every slot; before 3.12, a call stays there after it has run
    waiting: tuple[int, ...]
    is_locked: bool


class PendingCalls:
    def __init__(self, process: Process, interpreter: Interpreter, stub: Stub) -> None:
        self._process, self._interpreter = process, interpreter
        self._stub, self._function = stub, stub.function
        self._queue, self._layout = interpreter.queue, interpreter.layout
        self._is_counted = interpreter.version >= (3, 13)

    def has_ours(self) -> bool:
        return self._function in self._read().waiting

    def add_ours(self) -> None:
        """Waits for a quiet moment. A call of ours that is still there from earlier will do."""
        before, quiet_looks = None, 0
        for _ in range(_MOST_LOOKS):
            now = self._read()
            is_free = not (now.waiting or now.is_locked)
            was_never_used = now.end == 0 and set(now.functions) <= {0, self._function}
            quiet_looks = quiet_looks + 1 if is_free and now == before else 0
            is_quiet = is_free and (was_never_used or quiet_looks >= _QUIET_LOOKS)
            if self._function in now.waiting or (is_quiet and self._put_in_front(now)):
                self.wake()
                return
            before = now
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        raise CannotEnter(
            f"Process {self._process.pid} keeps using Python's queue of pending calls, "
            f"which leakwatch cannot safely share. {USE_RUN}"
        )

    def _put_in_front(self, seen: _Contents) -> bool:
        """False if the queue has changed since it was seen."""
        process, layout = self._process, self._layout
        slot = (seen.end - 1) % layout.slots
        call = struct.pack("Q", self._function).ljust(layout.slot_bytes, b"\0")
        # Before 3.13, the interpreter may run the call as soon as `first` changes. The kernel may
        # store a value of several bytes twice, which would undo the interpreter's own change to it.
        first = struct.pack("H" if self._is_counted else "B", slot)
        indices, expected = self._queue + layout.first, struct.pack("II", seen.first, seen.end)
        self._stub.write(process)
        if self._read() != seen:
            return False
        process.write(self._queue + layout.calls + slot * layout.slot_bytes, call)
        if process.read(indices, len(expected)) != expected:
            return False
        process.write(indices, first)
        if self._is_counted:
            process.write(self._queue + layout.to_do, b"\1")
        return True

    def wake(self) -> None:
        """Makes the interpreter look at its queue. It may overwrite this at once, so repeat it."""
        if self._is_counted:
            bits = _SIGNALS | _CALLS | _ASYNCHRONOUS_EXCEPTION
            self._process.write(self._interpreter.breaker, bytes([bits]))
        else:
            self._process.write(self._queue + self._layout.to_do, b"\1")
            self._process.write(self._interpreter.breaker, b"\1")

    def _read(self) -> _Contents:
        process, layout = self._process, self._layout
        check_is_running(process, self._interpreter.runtime, layout)
        data = process.read(self._queue, layout.first + 8)
        first, end = struct.unpack_from("II", data, layout.first)
        slots = memoryview(data)[layout.calls : layout.first]
        functions = tuple(slots.cast("Q")[:: layout.slot_bytes // 8])
        if self._is_counted:
            count, is_locked = struct.unpack_from("I", data, layout.to_do)[0], data[layout.lock] > 0
        else:
            count = (end - first) % layout.slots
            is_locked = process.integer(struct.unpack_from("Q", data, layout.lock)[0]) == 0
        waiting = (functions[first:] + functions[:first])[:count]
        return _Contents(first, end, functions, waiting, is_locked)
