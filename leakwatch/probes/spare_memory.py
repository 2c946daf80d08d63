"""How much memory a probe may borrow without making the run fail."""

from __future__ import annotations

import os

from leakwatch.probes.limits import address_space_limits, read_limit
from leakwatch.probes.procfs import Status, read_status

# The program keeps allocating meanwhile, so a probe takes only this share of the free room.
ROOM_SHARE = 0.25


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
