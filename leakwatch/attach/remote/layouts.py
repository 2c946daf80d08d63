"""Where CPython keeps what we read and write, on 64-bit Linux. A test compares this with its headers."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Layout:
    """Offsets in bytes. They are the same in each micro release of a version."""

    # In _PyRuntimeState.
    initialized: int
    finalizing: int
    main_interpreter: int
    main_thread_id: int
    # In PyInterpreterState.
    runtime: int
    queue: int
    # In the queue, a `struct _pending_calls`. The index after the last call follows `first`.
    lock: int
    to_do: int  # a flag, or from 3.13 the number of calls
    calls: int
    first: int
    # In PyInterpreterState, or from 3.13 in PyThreadState.
    breaker: int
    slots: int = 32
    slot_bytes: int = 16


_3_10 = Layout(
    initialized=12,
    finalizing=16,
    main_interpreter=40,
    main_thread_id=72,
    runtime=16,
    queue=80,
    lock=0,
    to_do=8,
    calls=16,
    first=528,
    breaker=68,
)
_3_11 = replace(
    _3_10,
    initialized=16,
    finalizing=24,
    main_interpreter=48,
    main_thread_id=80,
    runtime=40,
    queue=112,
    breaker=100,
)
_3_12 = replace(
    _3_11,
    main_thread_id=64,
    runtime=96,
    queue=400,
    lock=8,
    to_do=16,
    calls=24,
    first=536,
    breaker=368,
)
_3_13 = Layout(
    initialized=600,
    finalizing=608,
    main_interpreter=640,
    main_thread_id=656,
    runtime=7376,
    queue=32,
    lock=8,
    to_do=12,
    calls=24,
    first=7224,
    breaker=24,
    slots=300,
    slot_bytes=24,
)
_3_14 = replace(
    _3_13, initialized=776, finalizing=784, main_interpreter=816, main_thread_id=832, runtime=7384
)
LAYOUTS = {(3, 10): _3_10, (3, 11): _3_11, (3, 12): _3_12, (3, 13): _3_13, (3, 14): _3_14}

# From 3.13.
FIRST_THREAD = 7344  # in PyInterpreterState
NEXT_THREAD, THREAD_INTERPRETER, THREAD_ID = 8, 16, 152  # in PyThreadState
QUEUE_LIMIT = 16  # in the queue
# From 3.14, in _PyRuntimeState: the offset in PyInterpreterState of `config.remote_debug`.
REMOTE_DEBUG_OFFSET = 728
