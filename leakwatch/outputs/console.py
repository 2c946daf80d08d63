"""What the console is told: a leak, a limit in sight, and one line at the end."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

from leakwatch.outputs import text, usage_text
from leakwatch.outputs.ranks_text import peers_of
from leakwatch.report import Finding, Forecast, Limit, OutOfMemory, Report, Use

# A worker's finding waits this long for the same one in its siblings.
FOLD_SECONDS = 3.0
# Ranks do the same work, so a finding in some waits longer while others are undecided.
PEERS_SECONDS = 12.0
# A forecast of no more than this was the warning that the limit is near.
SOON_SECONDS = 300.0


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
        self._told: dict[object, list[Finding]] = {}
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
        leaks = [each for each in report.findings if each.verdict == "leak"]
        groups, is_over = text.fold(leaks), report.has_ended
        standing = {finding.key for finding in (*leaks, *report.ignored)}
        for key in self._told.keys() - groups.keys():
            told = self._told.pop(key)
            if not any(each.key in standing for each in told):
                news = f"leakwatch: withdrawn: {text.what(told)}; it proved temporary or bounded"
                self._say(logging.INFO, news)
        self._first_seen = {key: self._first_seen.get(key, now) for key in groups}
        for key, group in groups.items():
            if key in self._told:
                self._tell_change(self._told[key], group, is_over)
            elif _is_told_by(report.out_of_memory, group[0]):
                pass
            elif is_over or not may_wait or now - self._first_seen[key] >= _wait(group, report):
                self._say(logging.WARNING, text.message(group, report.forecast, report.processes))
                self._note_warning(report.forecast)
            else:
                continue
            self._told[key] = group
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

    def _tell_change(self, old: list[Finding], new: list[Finding], is_over: bool) -> None:
        def state(group: list[Finding]) -> tuple[bool, bool]:
            return any(f.active for f in group), any(f.confidence == "confirmed" for f in group)

        if state(old) != state(new) and not is_over:
            news = "confirmed: " if state(new)[1] > state(old)[1] else ""
            self._say(logging.WARNING, f"leakwatch: {news}{text.what(new)}: {text.rate(new)}")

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
