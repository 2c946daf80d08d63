"""From a trace to the lines whose live bytes go on rising along with the measured total."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from leakwatch.analysis.accounts import TRACED, Account
from leakwatch.analysis.series import floor_of
from leakwatch.analysis.trend import LEAST_SHARE, Rise, rise_of, windows
from leakwatch.readings import Line, Moment, Reading, Source
from leakwatch.report import COUNTED_KINDS

# A trace keeps this many readings; beyond it, neighbours are merged.
MOST_ROWS = 96
# A window of fewer rows than this cannot show how noisy they are.
LEAST_ROWS = 16
# The least time for which a line is watched, when the total has been rising for longer.
LEAST_TRACE_SECONDS = 5.0
# A line with fewer samples than this has no shape, and is judged together with its like.
LEAST_SAMPLES = 8
# The lines must explain this much of the measured rise.
LEAST_EXPLAINED = 0.5
# A library's growth counts if it recurs at this many steps, or else lasts this many seconds.
# A healthy run compiles at its first step, its last short batch and its first evaluation.
PROOF_OF_RECURRENCE = {None: (2, 60.0), "compile": (6, 300.0)}
# In a program that counts no steps, compiling for this long is taken for recompiling.
STEPLESS_COMPILE_SECONDS = 45.0


@dataclass(frozen=True)
class Suspect:
    """A measured rise, with the lines that rise beside it. There may be none."""

    account: Account
    measured: Rise
    lines: Mapping[Line, Rise] = field(default_factory=dict)
    settled: frozenset[Source] = frozenset()  # no longer rising, as after a first compilation


class Trace:
    """The readings taken since the tracer was armed, as a column for each source."""

    def __init__(self, accounts: Iterable[Account] = TRACED) -> None:
        self.moments: list[Moment] = []
        self.sample_bytes = 0
        self._totals: dict[Account, list[float]] = {account: [] for account in accounts}
        self._columns: dict[Source, list[float]] = {}
        self._row_seconds = 0.0

    @property
    def seconds(self) -> float:
        return self.moments[-1].seconds - self.moments[0].seconds if self.moments else 0.0

    def add(self, reading: Reading) -> None:
        traced = reading.traced or {}
        self.sample_bytes = reading.sample_bytes
        for source in traced.keys() - self._columns.keys():
            self._columns[source] = [0.0] * len(self.moments)
        self.moments.append(reading.moment)
        for source, column in self._columns.items():
            column.append(traced.get(source, 0.0))
        for account, column in self._totals.items():
            column.append(account.read(reading.vitals) or 0.0)
        if len(self.moments) > 3 and (
            self.moments[-2].seconds - self.moments[-3].seconds < self._row_seconds
        ):
            self._merge(len(self.moments) - 3)
        if len(self.moments) > MOST_ROWS:
            for row in range(MOST_ROWS - 2, 0, -2):
                self._merge(row)
            self._row_seconds = self.seconds / len(self.moments)
            self._columns = {key: column for key, column in self._columns.items() if column[-1]}

    def _merge(self, row: int) -> None:
        del self.moments[row + 1]
        for column in (*self._columns.values(), *self._totals.values()):
            column[row] = min(column[row], column.pop(row + 1))

    def live(self, lines: Iterable[Line]) -> float:
        wanted = set(lines)
        return sum(column[-1] for source, column in self._columns.items() if source.line in wanted)

    def share_of(self, account: Account, rise: Rise, only_imports: bool = False) -> float:
        """How much of a rise is traced at all, imports and one-offs included."""
        first = self._first_row(rise.seconds)
        gain = sum(
            column[-1] - min(column[first:])
            for source, column in self._columns.items()
            if source.pool in account.pools and (source.phase == "import" or not only_imports)
        )
        return gain / (rise.amount * min(1.0, self.seconds / rise.seconds))

    def has_jumped(self, account: Account) -> bool:
        """Whether a line has just gained a stair, which the total may hide under its teeth."""
        before, after = self._first_row(4.0), self._first_row(1.5)
        gains = (floor[after] - floor[before] for floor in self._floors(account).values())
        return max(gains, default=0.0) >= account.least_amount / 4

    def rising_lines(self, account: Account, seconds: float) -> dict[Line, Rise]:
        """The lines that rise over the last `seconds`, whatever the total does."""
        first = self._first_row(seconds)
        return self._rising(account, self._floors(account), first)[0]

    def suspect(
        self, account: Account, shortest: float, longer: Rise | None, counts_steps: bool
    ) -> Suspect | None:
        """`longer` is the rise of the total, if it has one; it may have begun before the trace."""
        floors = self._floors(account)
        total = _sum(floors.values(), len(self.moments))
        coarsest = self.moments[-1].seconds - self.moments[-LEAST_ROWS:][0].seconds
        lengths = list(windows(max(shortest, coarsest), self.seconds))[::-1]
        if longer and self.seconds >= max(LEAST_TRACE_SECONDS, longer.seconds / 5):
            lengths = lengths or [self.seconds]
        for length in lengths:
            first = self._first_row(length)
            # Two stairs may both miss the middle, but then one is in each half.
            middle = self._first_row(length / 2)
            halfway = total[middle]
            if min(halfway - total[first], total[-1] - halfway) < account.least_amount / 30:
                continue
            lines, rest = self._rising(account, floors, first, counts_steps)
            if not lines:
                continue
            raw = self._totals[account][first:]
            # Taking out the other lines' teeth and one-off jumps leaves a quieter total.
            quiet = [value - other for value, other in zip(raw, rest, strict=True)]
            rises = [rise_of(self.moments[first:], values) for values in (quiet, raw)]
            measured = [rise for rise in rises if rise and rise.amount >= account.least(length)]
            if longer and longer.seconds > self.seconds and length == lengths[0]:
                measured.append(longer)
            for rise in measured:
                paced = _at_the_pace_of(rise, lines) if rise is longer else lines
                if _share_by_time(paced, rise) >= LEAST_EXPLAINED:
                    return Suspect(account, rise, paced, self._settled(middle))
        return None

    def _settled(self, row: int) -> frozenset[Source]:
        return frozenset(
            source for source, column in self._columns.items() if column[-1] <= min(column[row:])
        )

    def _first_row(self, seconds: float) -> int:
        start = self.moments[-1].seconds - seconds
        return max(bisect_right(self.moments, start, key=lambda moment: moment.seconds) - 1, 0)

    def _floors(self, account: Account) -> dict[Source, list[float]]:
        return {
            source: floor_of(column)
            for source, column in self._columns.items()
            if source.pool in account.pools and column[-1] and source.phase != "import"
        }

    def _rising(
        self,
        account: Account,
        floors: Mapping[Source, list[float]],
        first: int,
        counts_steps: bool = False,
    ) -> tuple[dict[Line, Rise], list[float]]:
        """The rising lines from a row on, and the sum of everything else that was traced."""
        moments = self.moments[first:]
        # Counts are exact. Of bytes, a few samples or a few kilobytes show nothing.
        sample = 0 if account.kind in COUNTED_KINDS else self.sample_bytes
        small = max(LEAST_SAMPLES * sample, account.least_amount / 24)
        groups: dict[Line, list[Source]] = defaultdict(list)
        for source, floor in floors.items():
            gain = floor[-1] - floor[first]
            if gain > 0 and (gain < small or not _is_one_off(moments, floor[first:])):
                groups[source.line].append(source)

        def gain_of(sources: Iterable[Source]) -> float:
            return sum(floors[source][-1] - floors[source][first] for source in sources)

        def rise_for(sources: list[Source]) -> Rise | None:
            values = _sum((self._columns[source][first:] for source in sources), len(moments))
            rise = rise_of(moments, values) or rise_of(moments, values, stairs=2)
            gains = {source: gain_of([source]) for source in sources}
            enough = rise and rise.amount >= small and _recurs(rise, gains, counts_steps)
            return rise if enough else None

        lines, faint = {}, []
        for line, sources in groups.items():
            if rise := gain_of(sources) >= small and rise_for(sources):
                lines[line] = rise
            elif gain_of(sources) < 4 * small:
                faint.append(line)
        together = [source for line in faint for source in groups[line]]
        if rise := rise_for(together):
            total = gain_of(together)
            lines |= {line: rise.part(gain_of(groups[line]) / total) for line in faint}

        rising = {source for line in lines for source in groups[line]}
        others = (
            column[first:]
            for source, column in self._columns.items()
            if source.pool in account.pools and source not in rising
        )
        return lines, _sum(others, len(moments))


def _sum(columns: Iterable[Sequence[float]], length: int) -> list[float]:
    return list(map(sum, zip([0.0] * length, *columns, strict=True)))


def _share_by_time(lines: Mapping[Line, Rise], total: Rise) -> float:
    return sum(rise.per_second for rise in lines.values()) / total.per_second


def _at_the_pace_of(total: Rise, lines: dict[Line, Rise]) -> dict[Line, Rise]:
    """Training may have changed its speed since the total began to rise. Lines that match the total
    better by the step than by the second get the rates that they had at the earlier speed."""
    by_time = _share_by_time(lines, total)
    by_step = sum(rise.per_step or 0 for rise in lines.values()) / (total.per_step or math.inf)
    if not (by_step and by_time) or abs(math.log(by_time)) <= abs(math.log(by_step)):
        return lines
    return {
        line: replace(rise, per_second=rise.per_second * by_step / by_time)
        for line, rise in lines.items()
    }


def _is_one_off(moments: Sequence[Moment], floor: Sequence[float]) -> bool:
    """Whether nearly all of a source's gain came within a sixth of the window."""
    gain = floor[-1] - floor[0]
    first, last = (
        bisect_right(floor, floor[0] + share * gain) for share in (LEAST_SHARE, 1 - LEAST_SHARE)
    )
    window = moments[-1].seconds - moments[0].seconds
    return moments[last].seconds - moments[first].seconds < window / 6


def _recurs(rise: Rise, gains: Mapping[Source, float], counts_steps: bool) -> bool:
    """False while a rise may still be one long call that warms up."""

    def share(test: Callable[[Source], object]) -> float:
        return sum(gain for source, gain in gains.items() if test(source)) / sum(gains.values())

    compiling = share(lambda source: source.phase == "compile") > 1 / 3
    if not counts_steps:
        return not compiling or rise.seconds >= STEPLESS_COMPILE_SECONDS
    if not compiling and (rise.end.step == 0 or share(lambda source: source.by_user) > 1 / 2):
        return True
    may_compile = share(lambda source: source.phase) > 1 / 3
    steps, seconds = PROOF_OF_RECURRENCE["compile" if may_compile else None]
    return rise.distinct_steps >= steps or rise.seconds >= seconds
