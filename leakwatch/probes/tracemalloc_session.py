"""Starts and ends our own tracemalloc session, giving way if the program wants one too."""

from __future__ import annotations

import _thread
import ctypes
import functools
import struct
import sys
import sysconfig
import tracemalloc
from collections.abc import Callable

from leakwatch.support.extension import AVAILABLE, native
from leakwatch.support.forks import register_at_fork

start, stop, is_tracing = tracemalloc.start, tracemalloc.stop, tracemalloc.is_tracing

# NumPy reports its arrays to tracemalloc without the GIL. Before these releases such a report waits
# for the GIL, and crashes if `stop` has freed its buffer meanwhile (CPython gh-128679).
_CAN_STOP = sys.version_info >= (3, 13, 2) or (3, 12, 9) <= sys.version_info < (3, 13)
_IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
# A debug build asserts that `stop` freed the buffer, so `_switch_off` cannot be used there.
CAN_RUN = _CAN_STOP or not (_IS_FREE_THREADED or hasattr(sys, "gettotalrefcount"))
_RAW_DOMAIN, _PYTHONS_DOMAINS = 0, (1, 2)
_Allocator = ctypes.c_void_p * 5  # PyMemAllocatorEx: a context, and four functions
# A brief session has this many traces at most. With a snapshot of them, each takes about 300 bytes.
MOST_BLOCKS = 2**16
# A brief session stops tracing once it has cost this long, even within one hold of the GIL.
MOST_SECONDS = 0.8
# Without the extension, a subinterpreter cannot be kept out of a session that has begun.
_MAKERS_OF_INTERPRETERS = ("_xxsubinterpreters", "_interpqueues", "_interpchannels")

_changing = _thread.RLock()  # the program may start its session as ours begins or ends
_owner: object = None
_frames = 0


@functools.cache
def _getter(name: str) -> Callable[[], int]:
    """A ctypes function, made once since each is garbage that the program's collector must clear."""
    return ctypes.PYFUNCTYPE(ctypes.c_void_p)((name, ctypes.pythonapi))


def may_meet_subinterpreter() -> bool:
    """Whether tracing is unsafe: tracemalloc keeps a subinterpreter's file names, and later frees
    them in the wrong interpreter (CPython gh-110029 and gh-134604)."""
    if sys.implementation.name != "cpython":
        return False
    newest, main = (_getter(f"PyInterpreterState_{which}")() for which in ("Head", "Main"))
    is_expected = not AVAILABLE and any(name in sys.modules for name in _MAKERS_OF_INTERPRETERS)
    return newest != main or is_expected


def begin(owner: object, frames: int, is_brief: bool) -> None:
    """Starts a session unless one is running. A brief session is hidden from the program."""
    global _owner, _frames
    if is_tracing() or not CAN_RUN:
        return
    with _changing:
        # A second `start` does nothing, so the program's own session would be lost when ours ends.
        tracemalloc.start = _start_for_the_program
        if is_tracing():  # the program started its own first
            tracemalloc.start = start
            return
        _owner, _frames = owner, frames
        tracemalloc.stop, tracemalloc.is_tracing = _end, bool if is_brief else is_tracing
        if AVAILABLE:
            native.start_tracemalloc(start, frames, MOST_BLOCKS * is_brief, MOST_SECONDS)
        elif _CAN_STOP:
            start(frames)
        else:
            _start_without_raw_hooks(frames)
        if not is_tracing():  # a subinterpreter appeared first
            _end()
        elif not _CAN_STOP:
            _replaced_allocators()
            tracemalloc.clear_traces()  # traces that arrived as the last session was switched off


def end(owner: object) -> None:
    if _owner is owner:
        _end()


def _end() -> None:
    """Ends our session. It is safe to repeat, since a fork at any line makes the child call it again."""
    global _owner
    with _changing:
        was_ours = _owner is not None
        if was_ours and is_tracing():
            stop() if _CAN_STOP else _switch_off()
        _owner = None
        if was_ours or tracemalloc.start is _start_for_the_program:
            tracemalloc.stop, tracemalloc.is_tracing, tracemalloc.start = stop, is_tracing, start


def _start_for_the_program(frames: int = 1, /) -> None:
    with _changing:
        _end()
        start(frames)


def _allocator(domain: int) -> ctypes.Array[ctypes.c_void_p]:
    allocator = _Allocator()
    ctypes.pythonapi.PyMem_GetAllocator(domain, allocator)
    return allocator


def _start_without_raw_hooks(frames: int) -> None:
    """Leaves the raw allocator unhooked: its hooks run without the GIL, so cannot be removed safely."""
    plain = _allocator(_RAW_DOMAIN)
    start(frames)
    # The default functions ignore their context, and a hook in mid-call still needs its own.
    plain[0] = plain[0] or _allocator(_RAW_DOMAIN)[0]
    ctypes.pythonapi.PyMem_SetAllocator(_RAW_DOMAIN, plain)


@functools.cache
def _replaced_allocators() -> list[int | None]:
    """The addresses where tracemalloc keeps the allocators that it wrapped. They never change."""
    return [_allocator(domain)[0] for domain in _PYTHONS_DOMAINS]


def _switch_off() -> None:
    """Does all that `stop` does except freeing the buffer. `start` works normally afterwards."""
    api = ctypes.pythonapi
    # The state begins with three ints: initialised, tracing, and the number of frames.
    symbol, span = (
        ("_PyRuntime", 16384) if sys.version_info >= (3, 12) else ("_Py_tracemalloc_config", 12)
    )
    address = ctypes.addressof(ctypes.c_char.in_dll(api, symbol))
    offset = ctypes.string_at(address, span).index(struct.pack("iii", 1, 1, _frames))
    for domain, replaced in zip(_PYTHONS_DOMAINS, _replaced_allocators(), strict=True):
        api.PyMem_SetAllocator(domain, ctypes.c_void_p(replaced))
    if sys.version_info >= (3, 13):
        api.PyRefTracer_SetTracer(None, None)
    tracemalloc.clear_traces()
    ctypes.c_int.from_address(address + offset + 4).value = 0


def _end_in_child() -> None:
    global _changing
    _changing = _thread.RLock()  # its holder may be a thread that the child does not have
    _end()


register_at_fork(after_in_child=_end_in_child)
