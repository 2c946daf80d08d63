"""The one clock. Tests run it faster, so that a verdict which takes 15 s comes in 3.

Every interval and timestamp of the watch comes from here. Two things stay in real time, since a
faster clock does not make them shorter: CPU time, and how long training waits for a thread of ours.
"""

from __future__ import annotations

import os
import time

# A speed, and the Unix time from which it applies. Child processes inherit it.
VARIABLE = "_LEAKWATCH_CLOCK"

_speed, _since = map(float, os.environ.get(VARIABLE, "1 0").split())
_ahead = 0.0  # keeps `monotonic` from jumping when the speed changes


def monotonic() -> float:
    """Seconds since some moment, for intervals within this process."""
    return time.monotonic() * _speed + _ahead


def timestamp(unix_time: float | None = None) -> float:
    """Now, or a time that the kernel has noted. At the normal speed this is Unix time."""
    return _since + ((time.time() if unix_time is None else unix_time) - _since) * _speed


def real_seconds(seconds: float) -> float:
    """How long to sleep for so many seconds to pass on this clock."""
    return seconds / _speed


def set_speed(speed: float) -> None:
    """For this process, and those that it starts from now on. Call it while no watch is running."""
    global _speed, _since, _ahead
    _ahead += time.monotonic() * (_speed - speed)
    _speed, _since = speed, time.time()
    os.environ[VARIABLE] = f"{_speed} {_since}"
