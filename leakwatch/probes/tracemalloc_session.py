"""Starts and ends a tracemalloc session of our own, beside a program that may want one too."""

from __future__ import annotations

import _thread
import ctypes
import os
import struct
import sys
import sysconfig
import tracemalloc

start, stop, is_tracing = tracemalloc.start, tracemalloc.stop, tracemalloc.is_tracing

# NumPy reports its arrays to tracemalloc without the GIL. Before these releases such a report waits
# for the GIL, and crashes if `stop` has freed its buffer meanwhile (CPython gh-128679).
_CAN_STOP = sys.version_info >= (3, 13, 2) or (3, 12, 9) <= sys.version_info < (3, 13)
_IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
# A debug build asserts that the buffer was freed before it starts again.
CAN_RUN = _CAN_STOP or not (_IS_FREE_THREADED or hasattr(sys, "gettotalrefcount"))
_RAW_DOMAIN, _PYTHONS_DOMAINS = 0, (1, 2)
_Allocator = ctypes.c_void_p * 5  # PyMemAllocatorEx: a context, and four functions

_changing = _thread.RLock()  # the program may start its session as ours begins or ends
_owner: object = None
_frames = 0
_replaced: list[int | None] = []  # where tracemalloc keeps the allocators that it has wrapped


def begin(owner: object, frames: int, is_hidden: bool) -> None:
    """Does nothing if there is a session already. A hidden one is none as far as the program sees."""
    global _owner, _frames
    if is_tracing() or not CAN_RUN:
        return
    with _changing:
        # A second `start` does nothing, so the program's own session would be lost when ours ends.
        tracemalloc.start = _start_for_the_program
        if is_tracing():  # the program was quicker
            tracemalloc.start = start
            return
        tracemalloc.stop, tracemalloc.is_tracing = _end, bool if is_hidden else is_tracing
        _owner, _frames = owner, frames
        if _CAN_STOP:
            start(frames)
        else:
            _start_without_raw_hooks(frames)


def end(owner: object) -> None:
    if _owner is owner:
        _end()


def _end() -> None:
    global _owner
    with _changing:
        if _owner is None:
            return
        _owner = None
        if _CAN_STOP:
            stop()
        elif is_tracing():
            _switch_off()
        tracemalloc.start, tracemalloc.stop, tracemalloc.is_tracing = start, stop, is_tracing


def _start_for_the_program(frames: int = 1, /) -> None:
    with _changing:
        _end()
        start(frames)


def _allocator(domain: int) -> ctypes.Array[ctypes.c_void_p]:
    allocator = _Allocator()
    ctypes.pythonapi.PyMem_GetAllocator(domain, allocator)
    return allocator


def _start_without_raw_hooks(frames: int) -> None:
    """The hooks on the raw allocator run without the GIL, and could not be taken out safely later."""
    plain = _allocator(_RAW_DOMAIN)
    start(frames)
    # The default functions ignore their context, and a hook in mid-call still needs its own.
    plain[0] = plain[0] or _allocator(_RAW_DOMAIN)[0]
    ctypes.pythonapi.PyMem_SetAllocator(_RAW_DOMAIN, plain)
    _replaced[:] = [_allocator(domain)[0] for domain in _PYTHONS_DOMAINS]
    tracemalloc.clear_traces()  # those that arrived as the last session was switched off


def _switch_off() -> None:
    """All that `stop` does, but for freeing the buffer. `start` works as ever afterwards."""
    api = ctypes.pythonapi
    # The state begins with three ints: initialised, tracing, and the number of frames.
    symbol, span = (
        ("_PyRuntime", 16384) if sys.version_info >= (3, 12) else ("_Py_tracemalloc_config", 12)
    )
    address = ctypes.addressof(ctypes.c_char.in_dll(api, symbol))
    offset = ctypes.string_at(address, span).index(struct.pack("iii", 1, 1, _frames))
    for domain, replaced in zip(_PYTHONS_DOMAINS, _replaced, strict=True):
        api.PyMem_SetAllocator(domain, ctypes.c_void_p(replaced))
    if sys.version_info >= (3, 13):
        api.PyRefTracer_SetTracer(None, None)
    tracemalloc.clear_traces()
    ctypes.c_int.from_address(address + offset + 4).value = 0


def _end_in_child() -> None:
    _end()
    _changing.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_changing.acquire, after_in_parent=_changing.release, after_in_child=_end_in_child
    )
