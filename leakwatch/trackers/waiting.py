"""Makes a client's request without slowing the program while it waits."""

from __future__ import annotations

from collections.abc import Callable

from leakwatch.support.background import new_lock, start_thread
from leakwatch.support.extension import AVAILABLE, native

# A healthy tracker has answered by then.
QUICK_SECONDS = 0.5


def make_request(request: Callable[[], object]) -> None:
    """While any thread of ours is at work, Python's allocators are wrapped, so that our threads set
    off no collection. That slows the program by a few percent, and a request may hang for minutes.
    So this thread counts as idle, and a second one stands in for it, but not for long."""
    if not AVAILABLE:
        request()
        return
    has_begun, is_over = new_lock(), new_lock()
    has_begun.acquire()
    is_over.acquire()

    def stand_in() -> None:
        has_begun.release()
        is_over.acquire(timeout=QUICK_SECONDS)

    if start_thread(stand_in):
        has_begun.acquire(timeout=QUICK_SECONDS)
    try:
        native.call_while_idle(request, ())
    finally:
        is_over.release()
