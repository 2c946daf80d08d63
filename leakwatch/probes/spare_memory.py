"""How much memory a probe may borrow without making the run fail."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from leakwatch.probes.limits import address_space_limits, read_limit
from leakwatch.probes.procfs import Status, read_status
from leakwatch.support.extension import AVAILABLE, native

# The program keeps allocating meanwhile, so a probe takes only this share of the free room.
ROOM_SHARE = 0.25

_borrowed_heights: dict[
    int, tuple[int, int]
] = {}  # by pid, since a forked child has a mark of its own


@contextmanager
def borrowing() -> Iterator[None]:
    """Around a probe that takes much memory for a moment, so that this is not taken for the program's peak."""
    before = _high_water_bytes()
    _set_borrowing(True)
    try:
        yield
    finally:
        _set_borrowing(False)
        if (after := _high_water_bytes()) > before:
            _borrowed_heights[os.getpid()] = programs_high_water(before), after


def _set_borrowing(is_borrowing: bool) -> None:
    if AVAILABLE:
        native.set_borrowing(is_borrowing)


def programs_high_water(kernels_bytes: int) -> int:
    """The kernel's high-water mark of this process or, if a probe set that, the mark before the probe."""
    before, borrowed = _borrowed_heights.get(os.getpid(), (0, 0))
    return before if 0 < kernels_bytes <= borrowed else kernels_bytes


def _high_water_bytes() -> int:
    status = read_status(os.getpid())
    return (status and status.high_water_bytes) or 0


def spare_bytes() -> int:
    """A share of the room that the tightest limit would leave if the process returned to its peak."""
    status, limit = read_status(os.getpid()) or Status(0, 0, 0), read_limit()
    size = status.address_space_bytes or 0
    held = {"ulimit -v": size, "ulimit -d": status.data_bytes or 0}
    rooms = [_at_peak(limit.bytes - limit.used_bytes, status.high_water_bytes, status.rss_bytes)]
    for source, most in address_space_limits().items():
        rooms.append(_at_peak(most - held[source], status.highest_address_space_bytes, size))
    return max(int(ROOM_SHARE * min(rooms)), 0)


def _at_peak(room: int, peak: int | None, now: int) -> int:
    """The room left at the peak. A peak that no longer fits is ignored, as we could not save it anyway."""
    rise = peak - now if peak else 0  # gVisor gives no peaks
    return room - rise if rise <= room else room
