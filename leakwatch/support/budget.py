"""A share of CPU time for work that can be put off."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

from leakwatch.support.clock import monotonic


class Budget:
    """Time spent inside `spending` is earned back at `share` of the time that passes."""

    def __init__(self, share: float, burst_seconds: float) -> None:
        self._share, self._burst = share, burst_seconds
        self._balance, self._updated = burst_seconds, monotonic()

    @property
    def is_open(self) -> bool:
        now = monotonic()
        self._balance = min(self._burst, self._balance + (now - self._updated) * self._share)
        self._updated = now
        return self._balance > 0

    @contextmanager
    def spending(self) -> Iterator[None]:
        began = time.thread_time()
        try:
            yield
        finally:
            self._balance -= time.thread_time() - began
