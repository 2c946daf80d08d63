"""The life of a finding: suspected, confirmed, stopped, and perhaps withdrawn."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import count

from leakwatch.analysis.accounts import Account
from leakwatch.analysis.diagnosis import Diagnosis
from leakwatch.analysis.series import Series
from leakwatch.analysis.trend import LEAST_SPACINGS, Rise, find_rise, recent_gain, trough_spacing
from leakwatch.readings import Line, Moment
from leakwatch.report import Finding

CONFIRM_CYCLES = 3
CONFIRM_SECONDS = 300.0
# Growth has stopped when a whole window brings less than this share of what was expected.
STOPPED_BELOW = 0.15
# Memory is given back when no more than this share of the growth is left.
RETURNED_BELOW = 0.35
# How long the run must go on after giving memory back. A teardown is over sooner.
GOES_ON_SECONDS = 3.0
# A suspicion from the run's start was warm-up once the run has been level for this many times
# as long, and for this many seconds.
WARM_UP_RATIO = 4
WARM_UP_SECONDS = 90.0
# Findings cover the measured growth while the two are within this factor.
COVERED_WITHIN = 1.4
# Explaining a finding takes memory too, so the readings just after it give no rate.
SETTLE_SECONDS = 3.0


@dataclass
class Case:
    account: Account
    finding: Finding
    lines: frozenset[Line]
    rise: Rise  # as last attributed
    start: Moment
    start_level: float
    noise: float  # how far the lowest reading may lie above the floor
    window_seconds: float  # long enough to show this growth
    attributed: Moment
    updated: Moment
    gained: float = 0.0
    stopped: Moment | None = None
    returned: Moment | None = None


class Ledger:
    def __init__(self) -> None:
        self.cases: list[Case] = []
        self._ids = count(1)

    def of(self, account: Account) -> list[Case]:
        return [case for case in self.cases if case.account is account]

    def active(self, account: Account) -> list[Case]:
        return [case for case in self.of(account) if case.finding.active]

    def enter(self, account: Account, diagnoses: list[Diagnosis], series: Series) -> None:
        """Makes these the account's growth. Earlier cases that they do not renew have stopped."""
        now, earlier = series.moments[-1], self.of(account)
        for diagnosis in diagnoses:
            finding, rise = diagnosis.finding, diagnosis.rise
            noise = _noise(series, rise)
            case = next((case for case in earlier if _is_same(case, diagnosis)), None)
            if case is None:
                level = series.lowest(rise.start.seconds)
                finding = replace(finding, id=next(self._ids))
                case = Case(
                    account, finding, frozenset(), rise, rise.start, level, noise, 0, now, now
                )
                self.cases.append(case)
            else:
                earlier.remove(case)
                if case.stopped:  # it only paused: wait longer next time
                    case.window_seconds += 2 * (rise.start.seconds - case.stopped.seconds)
                old = case.finding
                size = finding.size if finding.ceiling else max(finding.size or 0, old.size or 0)
                case.finding = replace(finding, id=old.id, confidence=old.confidence, size=size)
            case.lines, case.rise = diagnosis.lines, rise
            case.attributed = case.updated = now
            case.gained = max(case.gained, rise.amount)
            case.stopped = case.returned = None
            case.window_seconds = max(case.window_seconds, _window_for(account, rise, noise))
        for case in earlier if diagnoses else ():
            if case.finding.kind == "unexplained":
                self.cases.remove(case)
            elif case.finding.active:
                _stop(case, now)

    def withdraw_turning(self, account: Account, rising: Mapping[Line, Rise]) -> None:
        """A stopped leak whose lines allocate as before is a cache that has reached its size."""
        for case in self.of(account):
            rate = sum(rising[line].per_second for line in case.lines if line in rising)
            if case.stopped and case.finding.verdict == "leak" and rate > case.rise.per_second / 3:
                self.cases.remove(case)

    def follow(self, account: Account, series: Series, counts_steps: bool) -> bool:
        """Keeps the account's findings current. False if they no longer cover its growth."""
        now, covered = series.moments[-1], True
        if active := self.active(account):
            covered = _follow_rate(active, series)
        for case in self.of(account):
            if case.finding.active:
                _grow(case, now)
            if _is_withdrawn(case, series, counts_steps):
                self.cases.remove(case)
        return covered


def _noise(series: Series, rise: Rise) -> float:
    """The trace may have shown a rise that the total alone is too noisy to show."""
    first = bisect_left(series.times, rise.start.seconds)
    return LEAST_SPACINGS * trough_spacing(
        series.times[first:], series.values[first:], rise.per_second
    )


def _window_for(account: Account, rise: Rise, noise: float) -> float:
    # The noise falls as the window grows, and readings are three times rarer without a trace.
    above_noise = math.sqrt(3 * noise * rise.seconds / rise.per_second)
    enough = min(rise.seconds, account.least(0) / rise.per_second)
    return max(8.0, 2.5 * rise.pause_seconds, enough, above_noise)


def _is_same(case: Case, diagnosis: Diagnosis) -> bool:
    old, new = case.finding, diagnosis.finding
    if old.holder and new.holder and old.verdict != new.verdict:
        return old.holder == new.holder
    return bool(
        (old.holder and old.holder == new.holder)
        or case.lines & diagnosis.lines
        or not (case.lines or diagnosis.lines)
    )


def _stop(case: Case, now: Moment) -> None:
    case.finding = replace(case.finding, active=False)
    case.stopped = now


def _follow_rate(active: list[Case], series: Series) -> bool:
    now = series.moments[-1]
    window = max(2 * series.tooth_seconds, *(case.window_seconds for case in active))
    expected = sum(case.rise.per_second for case in active)
    is_watched = now.seconds - min(case.start.seconds for case in active) >= window
    if is_watched and recent_gain(series, window) < STOPPED_BELOW * expected * window:
        for case in active:
            _stop(case, now)
        return True
    # The longer the window, the better the rate; a change of rate shows within a few of them.
    known_for = now.seconds - max(case.attributed.seconds for case in active) - SETTLE_SECONDS
    if known_for < window:
        return True
    shortest = min(max(window, known_for * 0.9), 8 * window)
    measured = find_rise(series, lambda _: 0.0, shortest, known_for)
    if measured is None:
        return True
    if any(case.lines and case.finding.size == case.finding.ceiling for case in active):
        return False  # it should have stopped by now
    by_time = measured.per_second / expected
    expected_per_step = sum(case.rise.per_step or 0 for case in active)
    by_step = (measured.per_step or 0) / expected_per_step if expected_per_step else 0
    explained = sum(case.finding.explains or 1 / len(active) for case in active)
    if not any(
        1 / COVERED_WITHIN < ratio < COVERED_WITHIN / min(explained, 1.0)
        for ratio in (by_time, by_step)
    ):
        return False
    # A part that the findings never explained stays out of their rates.
    share = explained if explained < 0.85 else 1.0
    for case in active:
        part = measured.part(share * case.rise.per_second / expected)
        case.finding = replace(case.finding, per_second=part.per_second, per_step=part.per_step)
    return True


def _grow(case: Case, now: Moment) -> None:
    finding = case.finding
    gain = (finding.per_second or 0) * (now.seconds - case.updated.seconds)
    case.gained += gain
    size = (finding.size or 0) + gain
    # The first cycle had begun before the growth did.
    proven = (
        finding.verdict != "leak"
        or now.cycle - case.start.cycle > CONFIRM_CYCLES
        or now.seconds - case.start.seconds >= CONFIRM_SECONDS
    )
    size = min(size, finding.ceiling or size)
    scale = size / finding.size if finding.size else 1.0
    case.updated = now
    case.finding = replace(
        finding,
        size=round(size),
        sites=tuple(replace(s, bytes=s.bytes and round(s.bytes * scale)) for s in finding.sites),
        confidence="confirmed" if proven else finding.confidence,
    )


def _is_withdrawn(case: Case, series: Series, counts_steps: bool) -> bool:
    now, level = series.moments[-1], series.values[-1]

    def went_on(since: Moment, seconds: float) -> bool:
        if now.seconds - since.seconds < seconds:
            return False
        stepless = not counts_steps or now.step == 0
        return stepless or any(
            since.step < moment.step < now.step and moment.seconds > since.seconds
            for moment in series.moments
        )

    left = level - case.start_level + case.noise
    if not case.returned and left < RETURNED_BELOW * case.gained:
        case.returned = now
    if case.returned and went_on(case.returned, GOES_ON_SECONDS):
        return True
    if not case.stopped or case.finding.confidence == "confirmed":
        return False
    lasted = case.stopped.seconds - case.start.seconds
    from_the_start = case.start.seconds - series.times[0] < lasted
    return from_the_start and went_on(case.stopped, max(WARM_UP_SECONDS, WARM_UP_RATIO * lasted))
