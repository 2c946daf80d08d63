"""How the use of one limit has moved: quickly of late, and from step to step."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from leakwatch.model.flight import LimitUsage
from leakwatch.model.readings import MIB

MOST_POINTS = 300
MOST_FLOORS = 64
# A rise shows in three stretches of time in a row, of one of these lengths in seconds.
STRETCH_SECONDS = (0.3, 0.6, 1.2, 2.5, 5.0, 10.0)
LEAST_GAIN_BYTES = MIB
# Neither stretch gains less than this share of the other, so that one jump is no rise.
EVEN = 0.25
# A new height counts if it takes this share of the room.
CHANGE_SHARE = 0.02
# A run is warned of from this share of its limit, or this long before a rise reaches it.
NEAR_SHARE, WARNING_SECONDS = 0.9, 10.0
# From this share on the limit is "in sight", and what a post-mortem would need is gathered.
IN_SIGHT_SHARE = 0.5
# A rise may end at any time, so it is trusted for this share of the time that it has lasted, within
# these bounds in seconds.
TRUSTED_SHARE, LEAST_LEAD_SECONDS, MOST_LEAD_SECONDS = 0.15, 1.0, 10.0


class _Point(NamedTuple):
    time: float
    used_bytes: int
    stop_checks: int  # how often the program has had the chance to stop
    highest_bytes: int  # of this point and all before it


class Rise(NamedTuple):
    """Both the floor and the top go up, to a height that has not been reached before."""

    per_second: float
    gained_bytes: int
    room_bytes: int
    jump_bytes: int  # what is added at once
    could_stop: bool  # the program had chances to stop all through it

    @property
    def seconds_left(self) -> float:
        return max(self.room_bytes, 0) / self.per_second

    @property
    def is_threatening(self) -> bool:
        """Loading is a rise too, so it must have taken half of the room that there was."""
        return self.room_bytes <= self.gained_bytes and self.seconds_left <= WARNING_SECONDS

    @property
    def is_about_to_cross(self) -> bool:
        trusted = TRUSTED_SHARE * self.gained_bytes / self.per_second
        lead = min(max(trusted, LEAST_LEAD_SECONDS), MOST_LEAD_SECONDS)
        return self.seconds_left < lead or self.room_bytes < 2 * self.jump_bytes


class Pressure(NamedTuple):
    """The use of one limit, and how it is moving."""

    usage: LimitUsage
    rise: Rise | None
    excess_bytes: int = 0  # over the highest of all earlier points

    @property
    def is_changing(self) -> bool:
        """Ups and downs below a height that the run has survived do not count."""
        least = max(CHANGE_SHARE * self.usage.room_bytes, LEAST_GAIN_BYTES)
        return self.rise is not None or self.excess_bytes > least

    @property
    def is_near(self) -> bool:
        is_full = self.usage.used_bytes >= NEAR_SHARE * self.usage.limit_bytes
        return is_full or bool(self.rise and self.rise.is_threatening)

    @property
    def is_in_sight(self) -> bool:
        return self.is_near or self.usage.used_bytes >= IN_SIGHT_SHARE * self.usage.limit_bytes


class Timeline:
    def __init__(self) -> None:
        self._points: deque[_Point] = deque(maxlen=MOST_POINTS)
        self._floors: list[tuple[float, int]] = []
        self._step: int | None = None
        self._highest = self._own_highest = self._survived = 0
        self._others_at_start: int | None = None

    def add(self, time: float, usage: LimitUsage, step: int, stop_checks: int) -> Pressure:
        """The result has `usage` with what a post-mortem needs to know of its past."""
        excess = usage.used_bytes - self._highest if self._highest else 0
        self._highest = max(self._highest, usage.used_bytes)
        self._points.append(_Point(time, usage.used_bytes, stop_checks, self._highest))
        if self._others_at_start is None:
            self._others_at_start = usage.used_bytes - usage.own_bytes
        self._follow_steps(time, usage.own_bytes, step)
        rise = self._rise(usage.limit_bytes)
        return Pressure(
            usage._replace(
                floors=tuple(self._floors),
                survived_bytes=self._survived,
                others_at_start_bytes=self._others_at_start,
                is_rising=rise is not None,
            ),
            rise,
            excess,
        )

    def _follow_steps(self, time: float, own: int, step: int) -> None:
        """What came before the first step has no floor."""
        if self._step not in (None, step):
            self._floors.append((time, own))
            self._survived = self._own_highest
        elif self._floors:
            self._floors[-1] = min(self._floors[-1], (time, own), key=lambda floor: floor[1])
        self._step, self._own_highest = step, max(self._own_highest, own)
        if len(self._floors) > MOST_FLOORS:  # the closest two in time become one
            times = [time for time, _ in self._floors]
            at = min(range(1, MOST_FLOORS - 1), key=lambda at: times[at + 1] - times[at - 1])
            self._floors[at : at + 2] = [min(self._floors[at : at + 2], key=lambda floor: floor[1])]

    def forget_looks(self) -> None:
        """What has risen so far is no part of a rise to come."""
        self._points.clear()

    def _rise(self, limit: int) -> Rise | None:
        """Only one that may have covered a third or more of its way to the limit."""
        room = limit - self._highest
        if room > 2 * (self._highest - min(point.used_bytes for point in self._points)):
            return None
        rises = [it for seconds in STRETCH_SECONDS if (it := self._rise_over(seconds, room))]
        return max(rises, key=lambda rise: (rise.could_stop, rise.is_threatening), default=None)

    def _rise_over(self, seconds: float, room: int) -> Rise | None:
        stretches = _rising_stretches(self._points, seconds)
        if len(stretches) < 3 or _top(stretches[0]) < self._highest:
            return None
        newest, middle, oldest = stretches[:3]
        has_lasted = newest[-1].time - self._points[0].time >= 2.5 * seconds
        if not has_lasted or _bottom(newest) <= oldest[-1].highest_bytes:
            return None
        gains = [
            level(later) - level(earlier)
            for level in (_bottom, _top)
            for later, earlier in pairwise(stretches[:3])
        ]
        first, last = (min(each, key=_used) for each in (oldest, newest))
        jumps = sorted(_used(b) - _used(a) for a, b in pairwise([*oldest, *middle, *newest]))
        if min(gains) < EVEN * max(gains) or -jumps[0] > min(gains):  # ups and downs, not a rise
            return None
        return Rise(
            (last.used_bytes - first.used_bytes) / (last.time - first.time),
            self._highest - _bottom(stretches[-1]),
            room,
            min(jumps[-2], max(gains)),
            oldest[0].stop_checks < middle[-1].stop_checks < newest[-1].stop_checks,
        )


def _rising_stretches(points: Sequence[_Point], seconds: float) -> list[list[_Point]]:
    """From the newest back, for as long as each is lower than the next."""
    stretches: list[list[_Point]] = []
    for age, group in groupby(
        reversed(points), lambda point: (points[-1].time - point.time) // seconds
    ):
        stretch = list(group)[::-1]
        if stretches and _bottom(stretches[-1]) - _bottom(stretch) < LEAST_GAIN_BYTES:
            break
        if age != len(stretches) < 3:  # there are too few points for stretches this short
            break
        stretches.append(stretch)
    return stretches


def _used(point: _Point) -> int:
    return point.used_bytes


def _bottom(points: list[_Point]) -> int:
    return min(map(_used, points))


def _top(points: list[_Point]) -> int:
    return max(map(_used, points))
