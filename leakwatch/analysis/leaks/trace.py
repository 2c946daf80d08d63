"""Finds the traced lines whose live bytes grow along with the measured total."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from leakwatch.analysis.leaks.growth import (
    WINDOW_RATIO,
    Growth,
    middle_slope,
    steady_at_any_pace,
    windows,
)
from leakwatch.analysis.leaks.metrics import Metric
from leakwatch.analysis.leaks.verdict import SUSPECT_SECONDS, has_lasted
from leakwatch.model.readings import IMPORTING, ORDINARY, Line, Moment, Reading, Source

# A trace keeps this many readings. Beyond that, neighbours are merged.
MOST_ROWS = 96
# A window of a trace needs this many readings, since fewer rise by chance too often.
LEAST_ROWS = 24
# Lines must be traced long enough to give LEAST_ROWS, and for this share of the time that the total
# grew, so that a moment's growth is not blamed for an hour's.
SHORTEST_TRACE_SECONDS = 8.0
LEAST_TRACED_SHARE = 0.2
# A source with fewer samples than this, or below this share of the metric's least amount, is too
# noisy to judge alone. It is pooled with others from its file, and a pool needs a third as much.
FEW_SAMPLES, SMALL_SHARE = 24, 1 / 6
# Growing lines must account for this much of the measured growth.
LEAST_EXPLAINED = 0.5


@dataclass(frozen=True)
class Suspect:
    """Measured growth that needs explaining, with the lines that grow along with it, if any."""

    metric: Metric
    measured: Growth
    lines: Mapping[Line, float] = field(default_factory=dict)  # each line's gain per second
    sources: frozenset[Source] = frozenset()  # the sources within those lines that grow
    room_bytes: float = 0  # allocated by malloc, and not yet written
    is_height: bool = False  # `measured` is the height of a sawtooth, not growth
    is_early: bool = False  # too young for a verdict, unless the run ends
    is_total_clear: bool = False  # the total clearly grows, whether or not the lines do
    noise: float = 0  # the relative sampling error of the lines' sum

    @property
    def compiler_threads(self) -> set[Line]:
        """A compiler's native threads. They work for some line of the program, and get no finding."""
        return {it.line for it in self.sources if not it.line.line and it.warm_up != ORDINARY}


class Trace:
    """The readings taken since the tracer was armed, as a column for each source."""

    def __init__(self, metrics: Iterable[Metric], call_began: float = -math.inf) -> None:
        self.explained: dict[Metric, set[Line]] = defaultdict(set)  # lines already inspected
        self._call_began = call_began
        self._outliving_calls: Collection[Line] = ()
        self._moments: list[Moment] = []
        self._sample_bytes = 0
        self._totals: dict[Metric, list[float]] = {each: [] for each in metrics if each.pools}
        self._columns: dict[Source, list[float]] = {}
        self._row_seconds = 0.0

    @property
    def seconds(self) -> float:
        return self._moments[-1].seconds - self._moments[0].seconds

    def add(self, reading: Reading) -> None:
        traced, moments = reading.traced or {}, self._moments
        self._sample_bytes = reading.sample_bytes
        for source in traced:  # in order, so that no conclusion depends on the hash seed
            if source not in self._columns:
                self._columns[source] = [0.0] * len(moments)
        moments.append(reading.moment)
        for source, column in self._columns.items():
            column.append(traced.get(source, 0.0))
        for metric, column in self._totals.items():
            value, last = metric.read(reading.vitals), column[-1] if column else 0.0
            column.append(last if value is None else value)
        if len(moments) > 3 and moments[-2].seconds - moments[-3].seconds < self._row_seconds:
            self._merge(len(moments) - 3)
        if len(moments) > MOST_ROWS:
            for row in range(MOST_ROWS - 2, 0, -2):
                self._merge(row)
            self._row_seconds = self.seconds / len(moments)
            self._columns = {key: column for key, column in self._columns.items() if column[-1]}

    def note_call(self, began: float, outliving: Collection[Line]) -> None:
        """A new watched call has begun. Growth that spans calls counts only at the `outliving` lines."""
        self._call_began, self._outliving_calls = began, outliving

    def _counts_since(self, source: Source, metric: Metric, start: Moment) -> bool:
        is_within_call = start.seconds >= self._call_began
        return is_within_call or metric.is_count or source.line in self._outliving_calls

    def _merge(self, row: int) -> None:
        del self._moments[row + 1]
        for column in (*self._columns.values(), *self._totals.values()):
            column[row] = min(column[row], column.pop(row + 1))

    def live(self, lines: Collection[Line]) -> float:
        return sum(column[-1] for source, column in self._columns.items() if source.line in lines)

    def suspect(
        self, metric: Metric, total: Growth | None, shortest: float, least: Callable[[float], float]
    ) -> Suspect | None:
        """The lines that explain growth in `metric`. `total` is its growth, which may predate the trace."""
        coarsest = self._moments[-1].seconds - self._moments[-LEAST_ROWS:][0].seconds
        shortest = max(shortest, SHORTEST_TRACE_SECONDS, coarsest)
        for length in windows(self.seconds, shortest, WINDOW_RATIO**2):
            first = self._row_at(length)
            groups = _of_clear_lines(self._growing(metric, first, _parts(total, length)))
            if not groups:
                continue
            measured = (
                self._measured(metric, {s for group in groups for s in group}, first) or total
            )
            for lasting in (total, measured):
                if not (measured and lasting and _is_conclusive(lasting, least, length)):
                    continue
                recurring = {it: g for it, g in groups.items() if _has_recurred(it, g, lasting)}
                if found := self._suspect_from(metric, recurring, first, measured, lasting):
                    return found
        return None

    def suspect_so_far(self, metric: Metric, total: Growth) -> Suspect | None:
        """The lines that have grown with a young total, however short the trace."""
        return self._suspect_from(metric, self._growing(metric, 0, 3), 0, total, total)

    def largest(self, metric: Metric) -> tuple[Line, float] | None:
        """The line with the most live bytes just now."""
        sizes: dict[Line, float] = defaultdict(float)
        for source in self._sources(metric):
            sizes[source.line] += self._columns[source][-1] * (source.warm_up == ORDINARY)
        return max(sizes.items(), key=lambda item: item[1], default=None)

    def has_sources(self, metric: Metric) -> bool:
        return any(self._columns[source][-1] for source in self._sources(metric))

    def has_new_growth(self, metric: Metric) -> bool:
        """Whether lines that were not inspected yet have gained half of what counts as growth."""
        groups = self._growing(metric, 0, 3).items()
        fresh = (
            growth.amount
            for group, growth in groups
            if growth.is_clear and group[0].line not in self.explained[metric]
        )
        return sum(fresh) >= metric.least(self.seconds) / 2

    def is_new(self, suspect: Suspect) -> bool:
        known = self.explained[suspect.metric]
        fresh = [rate for line, rate in suspect.lines.items() if line not in known]
        seconds = suspect.measured.seconds
        is_large = sum(fresh) * seconds >= suspect.metric.least(seconds)
        return len(fresh) == len(suspect.lines) or is_large

    def _measured(self, metric: Metric, growing: set[Source], first: int) -> Growth | None:
        """The growth of the total after subtracting the other sources, which removes their sawtooth
        and one-offs. Their sampling noise remains, and may leave only the slope measurable."""
        moments, raw = self._moments[first:], self._totals[metric][first:]
        others = self._sum((each for each in self._sources(metric) if each not in growing), first)
        quiet = [value - other for value, other in zip(raw, others, strict=True)]
        if exact := steady_at_any_pace(moments, quiet) or steady_at_any_pace(moments, raw):
            return exact
        traced = steady_at_any_pace(moments, self._sum(growing, first))
        slope = traced and middle_slope(moments, quiet)
        return traced.part(min(slope / traced.per_second, 1.0)) if traced and slope else None

    def untraced_share(self, metric: Metric, total: Growth) -> float:
        """The share of the growth that no source has. Inspected lines are left out, being turnover."""
        first = self._row_at(total.seconds)
        sources = (it for it in self._sources(metric) if it.line not in self.explained[metric])
        gain = sum(self._gain(source, first) for source in sources)
        return 1 - gain / (total.per_second * min(self.seconds, total.seconds))

    def _suspect_from(
        self,
        metric: Metric,
        groups: Mapping[tuple[Source, ...], Growth],
        first: int,
        measured: Growth,
        lasting: Growth,
    ) -> Suspect | None:
        """`measured` gives the present rate, and `lasting` shows that the growth has gone on long
        enough."""
        rates: dict[Source, float] = {}
        per_step = 0.0
        for group, growth in groups.items():
            if any(self._counts_since(source, metric, lasting.start) for source in group):
                gains = {source: self._gain(source, first) for source in group}
                per_gain = growth.per_second / sum(gains.values())
                rates |= {source: gain * per_gain for source, gain in gains.items()}
                per_step += growth.per_step or 0
        if measured.per_second < LEAST_EXPLAINED**2 * lasting.per_second:
            measured = lasting  # the trace has seen only the slope between two stairs
        traced, needed = sum(rates.values()), LEAST_EXPLAINED * measured.per_second
        if traced < max(needed, LEAST_EXPLAINED**2 * lasting.per_second):
            return None
        lines: dict[Line, float] = defaultdict(float)
        for source, rate in rates.items():
            lines[source.line] += rate
        is_clear = all(each.is_clear for each in groups.values())
        per_second = _at_the_lines_pace(measured, traced, per_step)
        growth = replace(
            lasting, per_second=per_second, per_step=measured.per_step, is_clear=is_clear
        )
        samples = sum(self._gain(source, first) for source in rates) / (self._sample_bytes or 1)
        noise = 0 if metric.is_count else 2 / math.sqrt(samples)
        return Suspect(
            metric,
            growth,
            dict(lines),
            frozenset(rates),
            noise=noise,
            is_total_clear=lasting.is_clear,
        )

    def _growing(self, metric: Metric, first: int, parts: int) -> dict[tuple[Source, ...], Growth]:
        """The sources that grow steadily from a row on, each alone or in a pool of small ones."""
        few = max(
            FEW_SAMPLES * self._sample_bytes * (not metric.is_count),
            metric.least_amount * SMALL_SHARE,
        )
        pools: dict[object, list[Source]] = defaultdict(list)
        for source in self._sources(metric):
            counts = self._counts_since(source, metric, self._moments[first])
            if counts and source.warm_up != IMPORTING and (gain := self._gain(source, first)):
                key = source if gain >= few else (source.inner.file, source.warm_up)
                pools[key].append(source)
        groups, rest = {}, []
        for sources in pools.values():
            if sum(self._gain(source, first) for source in sources) < few / 3:
                rest += sources
            elif growth := steady_at_any_pace(
                self._moments[first:], self._sum(sources, first), parts
            ):
                groups[tuple(sources)] = growth
        # Tiny sources are typical of warm-up and prove nothing alone, but they add to the rate.
        if groups and (growth := steady_at_any_pace(self._moments[first:], self._sum(rest, first))):
            is_clear = any(each.is_clear for each in groups.values())
            groups[tuple(rest)] = replace(growth, is_clear=is_clear)
        return groups

    def _sources(self, metric: Metric) -> list[Source]:
        return [source for source in self._columns if source.pool in metric.pools]

    def _gain(self, source: Source, first: int) -> float:
        column = self._columns[source]
        return column[-1] and column[-1] - min(column[first:])

    def _sum(self, sources: Iterable[Source], first: int) -> list[float]:
        columns = (self._columns[source][first:] for source in sources)
        return list(
            map(math.fsum, zip([0.0] * (len(self._moments) - first), *columns, strict=True))
        )

    def _row_at(self, seconds_ago: float) -> int:
        start = self._moments[-1].seconds - seconds_ago
        return max(bisect_right(self._moments, start, key=lambda moment: moment.seconds) - 1, 0)


def _at_the_lines_pace(total: Growth, per_second: float, per_step: float) -> float:
    """The total's gain per second, given that of its lines. If it was measured before they were
    traced and the steps have slowed since, the lines would seem to explain only a part of it."""
    if not (total.per_step and per_step):
        return total.per_second
    return min(total.per_second, per_second * max(total.per_step / per_step, 1))


def _of_clear_lines(groups: dict[tuple[Source, ...], Growth]) -> dict[tuple[Source, ...], Growth]:
    """If some lines clearly grow, drops the others. A line such as `fit` has many sources, of which
    the largest may be the least even."""
    lines = {group[0].line for group, growth in groups.items() if growth.is_clear}
    own = ((group, it) for group, it in groups.items() if group[0].line in lines)
    return {group: replace(it, is_clear=True) for group, it in own} or groups


def _is_conclusive(growth: Growth, least: Callable[[float], float], traced_seconds: float) -> bool:
    """Whether the growth is large and lasting, and was traced for too long to be one sawtooth's rise."""
    needed = max(
        SHORTEST_TRACE_SECONDS + growth.pause_seconds,
        LEAST_TRACED_SHARE * growth.seconds,
        0 if growth.is_clear else SUSPECT_SECONDS,
    )
    is_large = growth.amount >= least(growth.seconds)
    return is_large and has_lasted(growth) and traced_seconds >= needed


def _parts(total: Growth | None, seconds: float) -> int:
    """Into how many parts to cut a trace. If the total has shown three jumps, two more are enough."""
    return 2 if total and total.is_clear and seconds < 3 * total.pause_seconds else 3


def _has_recurred(group: Sequence[Source], growth: Growth, total: Growth) -> bool:
    """False while the growth may be one long compilation, or the few compilations that any run makes."""
    patience = sorted(source.warm_up for source in group)[len(group) // 2]
    if total.recurrences:
        return max(growth.recurrences, total.recurrences) >= patience.recurrences
    return total.seconds >= patience.seconds
