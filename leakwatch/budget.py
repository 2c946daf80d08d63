"""A share of CPU time for work that can be put off."""

from __future__ import annotations

import time
from types import TracebackType


class Budget:
    """Time spent inside `with budget:` is earned back at `share` of the time that passes."""

    def __init__(self, share: float, burst_seconds: float) -> None:
        self._share, self._burst = share, burst_seconds
        self._balance, self._updated = burst_seconds, time.monotonic()
        self._began = 0.0

    @property
    def is_open(self) -> bool:
        now = time.monotonic()
        self._balance = min(self._burst, self._balance + (now - self._updated) * self._share)
        self._updated = now
        return self._balance > 0

    def __enter__(self) -> None:
        self._began = time.thread_time()

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        self._balance -= time.thread_time() - self._began
