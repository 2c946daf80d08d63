"""tracemalloc: exact figures for Python's memory, and the tracer where the sampler is not built."""

from __future__ import annotations

import ctypes
import os
import tracemalloc
from collections import defaultdict
from collections.abc import Collection, Mapping

from leakwatch.probes import code
from leakwatch.probes.tracer import Origin, Sample, origin_of
from leakwatch.readings import KIB, MIB, Line, LineStat, Pool, Source
from leakwatch.report import Frame

# Enough to reach the user's line from inside most library calls; each one costs time.
FRAMES = 12
TOP_LINES = 10
# A user's session with tables this large would pause training for too long at each snapshot.
MOST_TABLE_BYTES = 32 * MIB

_Frames = tuple[tuple[str, int], ...]  # innermost first
_start = tracemalloc.start
_owner: Snapshots | None = None


class Snapshots:
    """Starts tracemalloc unless the user has, and stops only a session that it started."""

    sample_bytes = 4 * KIB

    def __init__(self) -> None:
        self.armed = False
        self._totals: dict[Line, tuple[int, int]] = {}
        self._logged: dict[Line, tuple[int, int]] = {}
        self._stacks: dict[Line, tuple[Frame, ...]] = {}
        self._known: dict[_Frames, tuple[Source, tuple[Frame, ...]]] = {}

    @property
    def is_affordable(self) -> bool:
        return tracemalloc.get_tracemalloc_memory() < MOST_TABLE_BYTES

    def arm(self) -> None:
        global _owner
        self.armed, self._totals, self._logged = True, {}, {}
        if not tracemalloc.is_tracing():
            _start_without_raw_hooks()
            _owner = self
            # A second `start` does nothing, so a user's would be lost when we stop.
            tracemalloc.start = _hand_over

    def disarm(self) -> None:
        self.armed, self._stacks, self._known = False, {}, {}
        if _owner is self:
            _stop_own_session()

    def renew(self) -> bool:
        return tracemalloc.is_tracing()

    def capture(self) -> object:
        return None  # a snapshot is too slow to take between two steps

    def by_source(self, captured: object) -> Mapping[Source, float]:
        # What `take_snapshot` wraps. Its wrappers are slow to group, since they are traced too.
        sizes: dict[_Frames, list[int]] = defaultdict(list)
        for _, size, frames, _ in tracemalloc._get_traces():  # type: ignore[attr-defined]
            sizes[frames].append(size)
        by_source: dict[Source, float] = defaultdict(float)
        known, self._known, self._totals, self._stacks = self._known, {}, {}, {}
        for frames in sorted(sizes, key=lambda frames: -sum(sizes[frames])):
            source, stack = self._known[frames] = known.get(frames) or _describe(frames)
            amount = sum(sizes[frames])
            by_source[source] += amount
            if source.phase != "import":
                size, count = self._totals.get(source.line, (0, 0))
                self._totals[source.line] = size + amount, count + len(sizes[frames])
                self._stacks.setdefault(source.line, stack)
        return by_source

    def top_lines(self) -> list[LineStat]:
        """The lines of the last snapshot that changed most since this was last called."""
        stats = []
        for line, (size, count) in self._totals.items():
            old_size, old_count = self._logged.get(line, (0, 0))
            stats.append(
                LineStat(line.file, line.line, size, count, size - old_size, count - old_count)
            )
        self._logged = self._totals
        return sorted(stats, key=lambda stat: (-abs(stat.bytes_diff), -stat.bytes))[:TOP_LINES]

    def samples(self, lines: Collection[Line] | None) -> dict[int, Sample]:
        return {}  # tracemalloc gives no addresses

    def origin(self, line: Line, without: Collection[Source] = ()) -> Origin | None:
        return origin_of(line, [self._stacks[line]], None) if line in self._stacks else None


def _describe(frames: _Frames) -> tuple[Source, tuple[Frame, ...]]:
    stack = tuple(code.original(Frame(file, line, "")) for file, line in frames)
    stack = code.without_checker(stack)
    return code.source_of(Pool.PYTHON, stack), stack


def _start_without_raw_hooks() -> None:
    """tracemalloc's hooks on the raw allocator wait for the GIL, and before Python 3.12.9 and
    3.13.2 crash if it is stopped meanwhile (CPython gh-128679). So they are taken out again."""
    raw_domain, api = 0, ctypes.pythonapi
    plain, hooked = (ctypes.c_void_p * 5)(), (ctypes.c_void_p * 5)()
    api.PyMem_GetAllocator(raw_domain, plain)
    _start(FRAMES)
    api.PyMem_GetAllocator(raw_domain, hooked)
    # The default functions ignore their context, and a hook in mid-call still needs its own.
    plain[0] = plain[0] or hooked[0]
    api.PyMem_SetAllocator(raw_domain, plain)


def _stop_own_session() -> None:
    global _owner
    if _owner is not None:
        _owner, tracemalloc.start = None, _start
        tracemalloc.stop()


def _hand_over(frames: int = 1, /) -> None:
    _stop_own_session()
    _start(frames)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_own_session)
