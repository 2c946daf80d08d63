"""The explain stage for one set of suspects: a copy of the heap, and a later look."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import partial

from leakwatch.analysis.leaks.judge import Judge
from leakwatch.analysis.leaks.trace import Suspect
from leakwatch.model.heap import Paths
from leakwatch.model.readings import Attempt, Inspection, Line, Moment
from leakwatch.probes import handles
from leakwatch.probes.handles import inspect_from_outside
from leakwatch.probes.heap.paths import total_length
from leakwatch.probes.holder_owner import find_users_lines, with_owner
from leakwatch.probes.tracer import Tracer
from leakwatch.process.holder_search import stopped_clock
from leakwatch.process.inspector import Inspector, inspect
from leakwatch.process.survivors import SurvivorTracker
from leakwatch.report import Finding
from leakwatch.support.budget import Budget
from leakwatch.support.extension import AVAILABLE

if AVAILABLE:
    from leakwatch.process import closer_look

# The second look comes this long after the copy, so that a holder has had time to grow.
LOOK_AFTER_SECONDS = 1.0
# If the lines have not allocated by then, the first answer waits this much longer at most.
PATIENCE_SECONDS = 2.0
# To see whether a container grows, the look waits this many times the gap between two jumps.
PAUSES_PER_LOOK = 1.25
# A better answer is still waited for until this long after the copy.
LINGER_SECONDS = 30.0
# The first answer waits this long for a closer look, beyond the wait for the next jump.
CLOSER_PATIENCE_SECONDS = 8.0
# The lines have allocated once they have gained this many samples.
ENOUGH_SAMPLES = 6
# Of this many lines, the fastest, the stacks and symbols are looked up.
MOST_LINES = 12
# Copies of the heap may take this share of a core, once this much time is spent.
COPY_SHARE = 0.02
COPY_BURST_SECONDS = 4.0
# The source is searched for the lines that store into this many holders.
MOST_OWNED = 4
# A holder with no more parts than this, such as a list in each env, is measured again for each report.
MOST_REMEASURED = 16
HOLDERS, CLOSER_LOOK = "the search for holders", "the look at single calls"


class Explainer:
    def __init__(
        self,
        judge: Judge,
        tracer: Tracer,
        now: Callable[[], Moment],
        attempt: Attempt,
        budget: Budget,
    ) -> None:
        """All of a process's explainers share one budget."""
        self._judge, self._tracer, self._now, self._attempt = judge, tracer, now, attempt
        self._budget = budget
        self._paths_to: dict[str, list[Paths]] = {}  # the findings' holders, by name
        self.room_bytes: int | None = None  # this process's part of what is left under the limit
        self.survivors = SurvivorTracker(tracer)
        self.has_answered = False
        self.hurry = False  # the run is ending: answer with what there is

    def explain(self, suspects: list[Suspect]) -> Iterator[None]:
        """Yields whenever it needs time to pass."""
        self.has_answered = False
        held = {finding.holder for finding in self._judge.findings}
        self._paths_to = {name: ways for name, ways in self._paths_to.items() if name in held}
        lines = {line for suspect in suspects for line in suspect.lines}
        described = describe_lines(suspects, self._tracer)
        for suspect in [each for each in suspects if not _needs_copy(each)]:
            reserves = inspect_from_outside(suspect.metric.kind, os.getpid()).reserves
            yield from self._answer([suspect], replace(described, reserves=reserves), Inspector())
        suspects = [each for each in suspects if _needs_copy(each)]
        if not suspects:
            return
        self.has_answered = False
        untraced = _lacks_lines(suspects, described)
        began_with = self._traced(lines)
        is_garbage = all(each.metric.kind == "garbage" for each in suspects)
        while not (self._budget.is_open or self.hurry):
            yield
        with self._budget.spending():
            # A job of many quick steps is looked at again if it lasts, so its scan can wait.
            can_wait = all(each.is_early and each.measured.recurrences for each in suspects)
            may_scan = self.hurry or not can_wait
            now = stopped_clock if is_garbage else self._now
            search = partial(inspect, self._tracer, lines, untraced, self.room_bytes, may_scan, now)
            inspector = self._attempt(HOLDERS, search) or Inspector()
        inspector.old_samples = self.survivors.old_samples(self._judge.history.trace)
        copied = self._now()
        if is_garbage:  # which may be gone in a moment
            found = self._attempt(HOLDERS, partial(inspector.look, conclusive=False))
            self._conclude(suspects, self._completed(suspects, found or Inspection(), described))
            return
        yield  # for a fresh reading
        start = self._traced(lines)
        # If the leak comes in jumps that are far apart, the first answer does not wait for the next.
        pause = max(suspect.measured.pause_seconds for suspect in suspects)
        answer_by = LOOK_AFTER_SECONDS + PATIENCE_SECONDS * (
            pause < LOOK_AFTER_SECONDS + PATIENCE_SECONDS
        )
        # A container may gain its entry at any point between two jumps.
        is_patient = inspector.is_in_doubt or any(it.metric.kind == "allocator" for it in suspects)
        least_wait = max(LOOK_AFTER_SECONDS, PAUSES_PER_LOOK * pause * is_patient)
        answer_by = max(answer_by, least_wait) if least_wait < LINGER_SECONDS else answer_by
        while (waited := self._now().seconds - copied.seconds) < LINGER_SECONDS + answer_by:
            if self._traced(lines) < began_with / 2:  # given back meanwhile
                return
            grown = waited >= least_wait and self._have_grown(suspects, start)
            if grown or (not self.has_answered and (waited >= answer_by or self.hurry)):
                found = self._attempt(HOLDERS, partial(inspector.look, conclusive=grown))
                self._paths_to |= inspector.paths_to
                found = self._completed(suspects, found or Inspection(), described)
                has_looked_closer = yield from self._answer(suspects, found, inspector)
                if grown or has_looked_closer or all(each.is_early for each in suspects):
                    return
            yield

    def up_to_date(self, finding: Finding) -> Finding:
        """With its holder's length as it is now, and its size in proportion."""
        detail, ways = finding.holder_detail, self._paths_to.get(finding.holder or "", [])
        is_followed = finding.active and 0 < len(ways) <= MOST_REMEASURED
        if not (is_followed and detail and detail.length):
            return finding
        length = self._attempt(HOLDERS, partial(total_length, ways)) or detail.length
        size = detail.bytes and detail.bytes * length // detail.length
        size = size and min(size, round(self._judge.history.process_bytes))
        return replace(finding, holder_detail=replace(detail, length=length, bytes=size))

    def _traced(self, lines: set[Line]) -> float:
        trace = self._judge.history.trace
        return trace.live(lines) if trace else 0.0

    def _have_grown(self, suspects: list[Suspect], start: float) -> bool:
        lines = {line for suspect in suspects for line in suspect.lines}
        are_counts = all(each.metric.is_count for each in suspects)
        enough = 1 if are_counts else ENOUGH_SAMPLES * self._tracer.sample_bytes
        return not lines or self._traced(lines) - start >= enough

    def _answer(
        self, suspects: list[Suspect], found: Inspection, inspector: Inspector
    ) -> Generator[None, None, bool]:
        """Gives the judge what was found, after a closer look if one is called for."""
        closer = None
        if AVAILABLE and not self.hurry:
            begin = partial(closer_look.begin, self._tracer, suspects, found, inspector)
            closer = self._attempt(CLOSER_LOOK, begin)
        if closer:
            began = self._now().seconds
            patience = CLOSER_PATIENCE_SECONDS + max(it.measured.pause_seconds for it in suspects)
            start = self._traced({line for suspect in suspects for line in suspect.lines})
            try:
                while not self.hurry and (waited := self._now().seconds - began) < LINGER_SECONDS:
                    grown = self._have_grown(suspects, start)
                    if waited >= LOOK_AFTER_SECONDS and closer.has_seen_enough(grown):
                        break
                    if waited >= patience and not self.has_answered:
                        self._conclude(suspects, found)
                    yield
                with self._budget.spending():
                    found = self._attempt(CLOSER_LOOK, partial(closer.add_to, found)) or found
            finally:  # an explanation can be dropped for a newer one
                closer.stepping.stop()
        self._conclude(suspects, found)
        return closer is not None

    def _completed(
        self, suspects: list[Suspect], found: Inspection, described: Inspection
    ) -> Inspection:
        if _lacks_lines(suspects, described) and any(h.grew for h in found.holders):
            held = [line for each in found.holders if each.grew for line in each.shares]
            more = _origins([*held, *found.blocks][: 2 * MOST_LINES], suspects, self._tracer)
            sites, context = (
                {**more.sites, **described.sites},
                {**more.context, **described.context},
            )
            described = replace(described, sites=sites, context=context)
        return self._attempt(HOLDERS, partial(with_lines, found, described)) or described

    def _conclude(self, suspects: list[Suspect], found: Inspection) -> None:
        for suspect in suspects:
            self._judge.conclude(suspect, found)
        self.has_answered = True


def _needs_copy(suspect: Suspect) -> bool:
    return bool(suspect.lines) or suspect.metric.kind in ("filling", "gpu", "allocator")


def _lacks_lines(suspects: list[Suspect], described: Inspection) -> bool:
    is_frameless = any(site.file is None for site in described.sites.values())
    return is_frameless or not all(suspect.lines for suspect in suspects)


def _origins(lines: list[Line], suspects: list[Suspect], tracer: Tracer) -> Inspection:
    growing = {source for suspect in suspects for source in suspect.sources}
    origins = {
        line: each for line in lines if tracer.armed and (each := tracer.origin(line, growing))
    }
    return Inspection(
        sites={line: origin.site for line, origin in origins.items()},
        frames={line: origin.frames for line, origin in origins.items()},
        context={line: origin.context for line, origin in origins.items()},
        beneath={line: origin.beneath for line, origin in origins.items()},
    )


def describe_lines(suspects: list[Suspect], tracer: Tracer) -> Inspection:
    lines = []
    for suspect in suspects:
        ranked = sorted(suspect.lines.items(), key=lambda item: -item[1])
        lines += [line for line, _ in ranked[:MOST_LINES]]
    kinds = {suspect.metric.kind for suspect in suspects}
    return replace(
        _origins(lines, suspects, tracer),
        commonest_thread=handles.commonest_thread() if "threads" in kinds else None,
        commonest_descriptor=(
            handles.commonest_descriptor(os.getpid()) if "descriptors" in kinds else None
        ),
    )


def with_lines(found: Inspection, described: Inspection) -> Inspection:
    """What the copy found, together with what `describe_lines` did."""
    frames = frozenset().union(*described.frames.values())
    owned = (with_owner(holder, frames) for holder in found.holders[:MOST_OWNED])
    return replace(
        found,
        holders=(*owned, *found.holders[MOST_OWNED:]),
        beneath=described.beneath,
        users_lines=find_users_lines(frames),
        sites=described.sites,
        frames=described.frames,
        context=described.context,
        commonest_thread=described.commonest_thread,
        commonest_descriptor=described.commonest_descriptor,
    )
