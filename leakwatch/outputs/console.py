"""What the console is told: a leak, a limit in sight, and one line at the end."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from leakwatch.outputs import text, usage_text
from leakwatch.outputs.ranks_text import peers_of
from leakwatch.report import Finding, Forecast, Limit, OutOfMemory, Report, Use

# A worker's finding waits this long for the same one in its siblings.
FOLD_SECONDS = 3.0
# Ranks do the same work, so a finding in some waits longer while others are undecided.
PEERS_SECONDS = 12.0
# A forecast of no more than this was the warning that the limit is near.
SOON_SECONDS = 300.0


@dataclass
class _Told:
    """A leak that has had its message."""

    key: object  # of `text.fold`, as it was told
    group: list[Finding]
    is_confirmed: bool
    is_withdrawn: bool = False


class Console:
    def __init__(
        self,
        say: Callable[[int, str], object],
        uses: Callable[[], Sequence[Use]] = tuple,
        leakwatch_bytes: Callable[[], int | None] = lambda: None,
    ) -> None:
        """`uses` finds what takes the run's memory now, and `leakwatch_bytes` how much is ours."""
        self._say, self._uses, self._leakwatch_bytes = say, uses, leakwatch_bytes
        self._near: set[str] = set()  # the resources that were said to be near their limits
        self._out_of_memory: OutOfMemory | None = None
        self._first_seen: dict[object, float] = {}
        self._told: list[_Told] = []
        self._warned_of: object = None
        self._last_verdict: object = None
        # The identities of the silent processes reported so far.
        self._silent: set[str | None] = set()

    def take_as_told(self, report: Report) -> None:
        """Notes what another process has already said of the run, so that it is not said again."""
        say, self._say = self._say, lambda level, text: None
        self.update(report, 0.0, may_wait=False)
        self._say = say

    def take_death_as_told(self, death: OutOfMemory) -> None:
        self._out_of_memory = death

    def tell_only_of_death(self, report: Report) -> None:
        """For a rank or program of a job, whose other messages come once, from the job's report."""
        if report.out_of_memory not in (None, self._out_of_memory):
            self._tell_of_death(report)

    def update(self, report: Report, now: float, may_wait: bool = True) -> None:
        is_over = report.has_ended
        self._tell_of_leaks(report, now, may_wait and not is_over)
        self._tell_of_silence(report)
        if report.out_of_memory not in (None, self._out_of_memory):
            self._tell_of_death(report)
        elif not is_over:
            self._warn_of_limit(report)
        # A callback that serves many calls to `fit` speaks again only if it knows something new.
        verdict = _standing(report)
        knows_less = self._last_verdict and report.verdict == "undecided"
        if is_over and verdict != self._last_verdict and not knows_less:
            self._last_verdict = verdict
            self._say(
                logging.WARNING
                if report.verdict == "leak" or report.out_of_memory
                else logging.INFO,
                text.summary(report),
            )

    def warn_of_nearness(self, limit: Limit, per_second: float | None, is_shared: bool) -> None:
        """Warns only once, since a healthy run may stay close to its limit."""
        if (resource := "shared_memory" if is_shared else "memory") not in self._near:
            self._near.add(resource)
            uses, ours = ((), None) if is_shared else (self._uses(), self._leakwatch_bytes())
            self._say(logging.WARNING, usage_text.near_the_limit(limit, per_second, uses, ours))

    def _tell_of_silence(self, report: Report) -> None:
        """Once for each process, since a long call that keeps the GIL may come again and again."""
        if new := [it for it in report.processes if it.silent and it.identity not in self._silent]:
            self._silent.update(each.identity for each in new)
            self._say(logging.WARNING, f"leakwatch: {text.silence(new)}")

    def _note_warning(self, forecast: Forecast | None) -> None:
        self._warned_of = forecast and forecast.resource
        if forecast and forecast.seconds is not None and forecast.seconds <= SOON_SECONDS:
            self._near.add(forecast.resource)

    def _tell_of_death(self, report: Report) -> None:
        assert report.out_of_memory
        self._out_of_memory = report.out_of_memory
        self._say(logging.ERROR, usage_text.post_mortem(report.out_of_memory))
        if report.has_ended:  # it needs no closing line after that
            self._last_verdict = _standing(report)

    def _tell_of_leaks(self, report: Report, now: float, may_wait: bool) -> None:
        """A leak gets one message, and one more when it is confirmed. It may be withdrawn once."""
        groups = text.fold(each for each in report.findings if each.verdict == "leak")
        self._first_seen = {key: self._first_seen.get(key, now) for key in groups}
        standing = {each.key for each in report.ignored}
        for key, group in groups.items():
            standing.update(each.key for each in group)
            if told := self._told_as(key, group):
                self._tell_if_confirmed(told, key, group, report)
            elif not may_wait or now - self._first_seen[key] >= _wait(group, report):
                self._told.append(_Told(key, group, not text.is_suspicion(group)))
                if not _is_told_by(report.out_of_memory, group[0]):
                    self._tell_in_full(group, report)
        for told in self._told:
            if not told.is_withdrawn and standing.isdisjoint(each.key for each in told.group):
                told.is_withdrawn, told.is_confirmed = True, False
                news = f"withdrawn: {text.what(told.group)}; it proved temporary or bounded"
                self._say(logging.INFO, f"leakwatch: {news}")

    def _told_as(self, key: object, group: list[Finding]) -> _Told | None:
        """The same leak may since have been explained better, or have been found anew."""
        keys = {each.key for each in group}
        same = (it for it in self._told if it.key == key or keys & {each.key for each in it.group})
        return next(same, None)

    def _tell_if_confirmed(
        self, told: _Told, key: object, group: list[Finding], report: Report
    ) -> None:
        """The whole message is given again only if it has changed, and then at the latest at the end."""
        told.group = group
        is_news = not (told.is_confirmed or text.is_suspicion(group))
        if (told.key != key or told.is_withdrawn) and (is_news or report.has_ended):
            told.key, told.is_withdrawn = key, False
            self._tell_in_full(group, report)
        elif is_news and not report.has_ended:
            news = f"confirmed: {text.what(group)}: {text.rate(group)}"
            self._say(logging.WARNING, f"leakwatch: {news}")
        told.is_confirmed |= is_news

    def _tell_in_full(self, group: list[Finding], report: Report) -> None:
        self._say(logging.WARNING, text.message(group, report.forecast, report.processes))
        self._note_warning(report.forecast)

    def _warn_of_limit(self, report: Report) -> None:
        """For growth that is no leak, or is ignored, but will not fit all the same."""
        forecast = report.forecast
        if not forecast or forecast.seconds is None or forecast.fits or report.verdict == "leak":
            return
        if forecast.resource not in (self._warned_of, *self._near):
            self._note_warning(forecast)
            self._say(logging.WARNING, text.limit_in_sight(report, forecast, self._uses()))


def _is_told_by(death: OutOfMemory | None, leak: Finding) -> bool:
    """A post-mortem on a device has the line, the holder and the cause of the leak that filled it."""
    return (
        death is not None
        and leak.device is not None
        and (death.why, death.device) == ("leak", leak.device)
    )


def _standing(report: Report) -> object:
    leaks = text.fold(each for each in report.findings if each.verdict == "leak")
    return report.verdict, list(leaks), report.out_of_memory


def _wait(group: Sequence[Finding], report: Report) -> float:
    if any(
        each.alive and each.verdict == "undecided" for each in peers_of(group, report.processes)
    ):
        return PEERS_SECONDS
    role = next(each.role for each in report.processes if each.name == group[0].process)
    siblings = sum(each.role == role and each.alive for each in report.processes)
    return FOLD_SECONDS if siblings > len(group) else 0.0
