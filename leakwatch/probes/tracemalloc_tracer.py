"""The tracer built on tracemalloc. It gives exact figures, and replaces the sampler if that is not
built."""

from __future__ import annotations

import tracemalloc
from collections import defaultdict
from collections.abc import Collection, Mapping

from leakwatch.model.readings import IMPORTING, KIB, MIB, Line, LineStat, Pool, Sample, Source
from leakwatch.probes import code, tracemalloc_session
from leakwatch.probes.spare_memory import spare_bytes
from leakwatch.probes.tracer import Origin, origin_of
from leakwatch.report import Frame
from leakwatch.support.extension import AVAILABLE

# Enough to reach the user's line from inside most library calls; each one costs time.
FRAMES = 12
TOP_LINES = 10
# Tables larger than this would pause training for too long at each snapshot.
MOST_TABLE_BYTES = 32 * MIB
# A snapshot copies the tables, and then makes a tuple of each trace.
SNAPSHOT_BYTES_PER_TABLE_BYTE = 5
BESIDE_SUBINTERPRETERS = (
    "Going without tracemalloc's snapshots, since Python can crash if it traces a subinterpreter."
)
OUT_OF_ROOM = (
    "Some of tracemalloc's snapshots were left out, since too little memory was left for them."
)

_Frames = tuple[tuple[str, int], ...]  # innermost first


class TracemallocTracer:
    """Starts tracemalloc unless the user has, and stops only a session that it started."""

    sample_bytes = 4 * KIB

    def __init__(self, always: bool = False) -> None:
        """With `always`, the user has asked for tracemalloc, however long it takes."""
        self.armed, self._always = False, always
        self.notes: list[str] = []  # for the report
        self._totals: dict[Line, tuple[int, int]] = {}
        self._logged: dict[Line, tuple[int, int]] = {}
        self._stacks: dict[Line, tuple[Frame, ...]] = {}
        self._known: dict[_Frames, tuple[Source, tuple[Frame, ...]]] = {}

    @property
    def is_affordable(self) -> bool:
        size = tracemalloc.get_tracemalloc_memory()
        is_quick = self._always or size < MOST_TABLE_BYTES
        return is_quick and size * SNAPSHOT_BYTES_PER_TABLE_BYTE < spare_bytes()

    def arm(self) -> None:
        self.armed, self._totals, self._logged = True, {}, {}
        if tracemalloc_session.is_tracing() or not tracemalloc_session.may_meet_subinterpreter():
            tracemalloc_session.begin(self, FRAMES, is_brief=not self._always)
        else:
            self._note(BESIDE_SUBINTERPRETERS)

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def disarm(self) -> None:
        self.armed, self._stacks, self._known = False, {}, {}
        tracemalloc_session.end(self)

    def renew(self) -> bool:
        if not AVAILABLE and tracemalloc_session.may_meet_subinterpreter():
            tracemalloc_session.end(self)
        return tracemalloc_session.is_tracing() and self.is_affordable

    def capture(self) -> object:
        return None  # a snapshot is too slow to take between two steps

    def by_source(self, captured: object) -> Mapping[Source, float]:
        # Use the raw traces: `take_snapshot`'s objects are slow to group, since they are traced too.
        sizes: dict[_Frames, list[int]] = defaultdict(list)
        is_affordable = self.is_affordable
        if self._always and not is_affordable:
            self._note(OUT_OF_ROOM)
        traces = tracemalloc._get_traces() if is_affordable else ()  # type: ignore[attr-defined]
        for _, size, frames, _ in traces:
            sizes[frames].append(size)
        by_source: dict[Source, float] = defaultdict(float)
        known, self._known, self._totals, self._stacks = self._known, {}, {}, {}
        for frames in sorted(sizes, key=lambda frames: -sum(sizes[frames])):
            source, stack = self._known[frames] = known.get(frames) or _describe(frames)
            amount = sum(sizes[frames])
            by_source[source] += amount
            if source.warm_up != IMPORTING:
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

    def samples(
        self, lines: Collection[Line] | None, blocks: bytes | None = None
    ) -> dict[int, Sample]:
        return {}  # tracemalloc gives no addresses

    def origin(self, line: Line, only: Collection[Source] = ()) -> Origin | None:
        return origin_of(line, [self._stacks[line]]) if line in self._stacks else None


def _describe(frames: _Frames) -> tuple[Source, tuple[Frame, ...]]:
    stack = tuple(code.original(Frame(file, line, "")) for file, line in frames)
    stack = code.without_checker(stack)
    return code.source_of(Pool.PYTHON, stack), stack
