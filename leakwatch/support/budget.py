"""A share of CPU time for work that can be put off."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

from leakwatch.support.clock import monotonic


class Budget:
    """A token bucket of CPU time: `spending` drains it, and it refills at `share` of the time that
    passes."""

    def __init__(self, share: float, burst_seconds: float) -> None:
        self._share, self._burst = share, burst_seconds
        self._balance, self._updated = burst_seconds, monotonic()

    @property
    def is_open(self) -> bool:
        return self._balance_at(monotonic()) > 0

    def _balance_at(self, now: float) -> float:
        return min(self._burst, self._balance + (now - self._updated) * self._share)

    @contextmanager
    def spending(self) -> Iterator[None]:
        began, now = time.thread_time(), monotonic()
        self._balance, self._updated = self._balance_at(now), now
        try:
            yield
        finally:
            self._balance -= time.thread_time() - began
