"""The explain stage for one set of suspects, run in slices so that the watch stays responsive."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator
from dataclasses import replace

from leakwatch.analysis import accounts
from leakwatch.analysis.attribution import Suspect
from leakwatch.analysis.judge import Judge
from leakwatch.probes import handles
from leakwatch.probes.holders.inspector import Inspector
from leakwatch.probes.kernel import inspect_from_outside
from leakwatch.probes.tracer import Tracer
from leakwatch.readings import Inspection, Line, Moment
from leakwatch.report import COUNTED_KINDS

# The second look comes this long after the walk, so that a holder has had time to grow.
LOOK_AFTER_SECONDS = 1.0
# If the lines have not allocated by then, the first answer waits this much longer at most.
PATIENCE_SECONDS = 2.0
# A better answer is still waited for until this long after the walk.
LINGER_SECONDS = 30.0
# The lines have allocated once they have gained this many samples.
ENOUGH_SAMPLES = 6
# Of this many lines, the fastest, the stacks and symbols are looked up.
MOST_LINES = 12

WORKING, WAITING = True, False


class Explainer:
    """`may_walk_again` is False in a forked child, where each walk copies the parent's pages."""

    def __init__(
        self, judge: Judge, tracer: Tracer, now: Callable[[], Moment], may_walk_again: bool
    ) -> None:
        self._judge, self._tracer, self._now = judge, tracer, now
        self._may_walk_again = may_walk_again
        self._inspector: Inspector | None = None
        self.has_answered = False
        self.hurry = False  # the run is ending: answer with what there is

    def explain(self, suspects: list[Suspect]) -> Generator[bool, None, None]:
        """Yields WORKING between slices of work, and WAITING when it needs time to pass."""
        self.has_answered = False
        lines = [line for suspect in suspects for line in suspect.lines]
        described = describe_lines(suspects, self._tracer)
        for suspect in [each for each in suspects if not self._needs_walk(each)]:
            reserves = inspect_from_outside(suspect.account.kind, os.getpid()).reserves
            self._judge.conclude(suspect, replace(described, reserves=reserves))
        suspects = [each for each in suspects if self._needs_walk(each)]
        if not suspects:
            return
        untraced = _lacks_lines(suspects, described)
        began_with = self._judge.traced_amount(lines) or 0.0
        if self._inspector is None or self._may_walk_again:
            self._inspector = Inspector()
            for _ in self._inspector.walk(self._tracer, set(lines), also_others=untraced):
                yield WORKING
        walked = self._now()
        yield WAITING  # for a fresh reading
        start = self._judge.traced_amount(lines) or 0.0
        enough = (
            1 if all(map(_is_counted, suspects)) else ENOUGH_SAMPLES * self._tracer.sample_bytes
        )
        # Stairs far apart use up the time allowed, and cannot be waited for.
        pause = max(suspect.measured.pause_seconds for suspect in suspects)
        answer_by = LOOK_AFTER_SECONDS + PATIENCE_SECONDS * (pause < 1.5 * PATIENCE_SECONDS)
        while (waited := self._now().seconds - walked.seconds) < LINGER_SECONDS + answer_by:
            amount = self._judge.traced_amount(lines) or 0.0
            if amount < began_with / 2:  # given back meanwhile
                return
            grown = waited >= LOOK_AFTER_SECONDS and (not lines or amount - start >= enough)
            if grown or (not self.has_answered and (waited >= answer_by or self.hurry)):
                for _ in self._inspector.look(walked, self._now(), grown):
                    yield WORKING
                self._conclude(suspects, self._inspector.found, described)
                if grown:
                    return
            yield WAITING

    def _needs_walk(self, suspect: Suspect) -> bool:
        if suspect.account is accounts.TOUCHED:
            return self._may_walk_again
        return bool(suspect.lines) or suspect.account is accounts.GPU

    def _conclude(self, suspects: list[Suspect], found: Inspection, described: Inspection) -> None:
        if _lacks_lines(suspects, described) and any(h.grew for h in found.holdings):
            held = [line for each in found.holdings if each.grew for line in each.shares]
            more = _origins([*held, *found.blocks][: 2 * MOST_LINES], suspects, self._tracer)
            sites, context = (
                {**more.sites, **described.sites},
                {**more.context, **described.context},
            )
            described = replace(described, sites=sites, context=context)
        found = with_lines(found, described)
        for suspect in suspects:
            self._judge.conclude(suspect, found)
        self.has_answered = True


def _lacks_lines(suspects: list[Suspect], described: Inspection) -> bool:
    is_frameless = any(site.file is None for site in described.sites.values())
    return is_frameless or not all(suspect.lines for suspect in suspects)


def _is_counted(suspect: Suspect) -> bool:
    return suspect.account.kind in COUNTED_KINDS


def _origins(lines: list[Line], suspects: list[Suspect], tracer: Tracer) -> Inspection:
    settled = {source for suspect in suspects for source in suspect.settled}
    origins = {
        line: each for line in lines if tracer.armed and (each := tracer.origin(line, settled))
    }
    return Inspection(
        sites={line: origin.site for line, origin in origins.items()},
        frames={line: origin.frames for line, origin in origins.items()},
        context={line: origin.context for line, origin in origins.items()},
    )


def describe_lines(suspects: list[Suspect], tracer: Tracer) -> Inspection:
    lines = []
    for suspect in suspects:
        ranked = sorted(suspect.lines.items(), key=lambda item: -item[1].per_second)
        lines += [line for line, _ in ranked[:MOST_LINES]]
    kinds = {suspect.account.kind for suspect in suspects}
    return replace(
        _origins(lines, suspects, tracer),
        commonest_thread=handles.commonest_thread() if "threads" in kinds else None,
        commonest_descriptor=(
            handles.commonest_descriptor(os.getpid()) if "descriptors" in kinds else None
        ),
    )


def with_lines(found: Inspection, described: Inspection) -> Inspection:
    """What the walk found, together with what `describe_lines` did."""
    return replace(
        found,
        sites=described.sites,
        frames=described.frames,
        context=described.context,
        commonest_thread=described.commonest_thread,
        commonest_descriptor=described.commonest_descriptor,
    )
