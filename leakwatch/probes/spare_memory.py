"""How much memory a probe may borrow without making the run fail."""

from __future__ import annotations

import re

from leakwatch.model.readings import KIB
from leakwatch.probes.limits import address_space_limits, read_limit
from leakwatch.probes.procfs import HAS_PROC, read_small

# The program keeps allocating meanwhile, so a probe takes only this share of the free room.
ROOM_SHARE = 0.25
_SIZES = re.compile(rb"\n(Vm\w+):\s+(\d+) kB")
_HELD_AGAINST = {"ulimit -v": b"VmSize", "ulimit -d": b"VmData"}


def spare_bytes() -> int:
    """A share of the room that the tightest limit would leave if the process returned to its peak."""
    status = read_small("/proc/self/status") if HAS_PROC else b""
    sizes = {name: int(size) * KIB for name, size in _SIZES.findall(status)}

    def below_peak(peak: bytes, now: bytes) -> int:
        return sizes[peak] - sizes[now] if peak in sizes else 0  # gVisor gives no peaks

    limit = read_limit()
    rooms = [_at_peak(limit.bytes - limit.used_bytes, below_peak(b"VmHWM", b"VmRSS"))]
    for source, most in address_space_limits().items():
        room = most - sizes.get(_HELD_AGAINST[source], 0)
        rooms.append(_at_peak(room, below_peak(b"VmPeak", b"VmSize")))
    return max(int(ROOM_SHARE * min(rooms)), 0)


def _at_peak(room: int, rise: int) -> int:
    """The room left at the peak. A peak that no longer fits is ignored, as we could not save it anyway."""
    return room - rise if rise <= room else room
