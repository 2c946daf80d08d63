"""A process's findings over all its metrics, reconciled so that no byte is reported twice."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from leakwatch.analysis.leaks import verdict
from leakwatch.analysis.leaks.attribution import COVERED_WITHIN
from leakwatch.analysis.leaks.evidence import Evidence
from leakwatch.analysis.leaks.finding_tracker import FindingTracker, TrackedFinding
from leakwatch.analysis.leaks.growth import Growth
from leakwatch.analysis.leaks.history import History
from leakwatch.analysis.leaks.holes import large_holes
from leakwatch.analysis.leaks.metrics import (
    CHILDREN,
    DESCRIPTORS,
    FALLBACK_METRICS,
    FREE,
    HEAP,
    MAPPINGS,
    MEMORY_METRICS,
    RESIDENT,
    THREADS,
    TOUCHED,
    Metric,
)
from leakwatch.analysis.leaks.resident_growth import (
    KernelShares,
    as_the_kernel_counts,
    kernel_shares,
    with_share_of_all,
)
from leakwatch.model.readings import Moment
from leakwatch.report import Finding


class Findings:
    def __init__(self, metrics: Sequence[Metric], history: History) -> None:
        self.trackers = {metric: FindingTracker(metric) for metric in metrics}
        self._history = history
        self._shares = KernelShares()
        self._large_holes: Finding | None = None

    def of(self, *metrics: Metric) -> list[TrackedFinding]:
        trackers = filter(None, map(self.trackers.get, metrics))
        return [tracked for tracker in trackers for tracked in tracker.all]

    def active(self, *metrics: Metric) -> list[TrackedFinding]:
        return [tracked for tracked in self.of(*metrics) if not tracked.stopped]

    def growing_since(self, start: Moment) -> set[Metric]:
        """The metrics whose growth since then has a finding."""
        now = self._history.now
        return {it for it in self.trackers if any((f.stopped or now) > start for f in self.of(it))}

    def is_within_ceilings(self, metric: Metric, growth: Growth) -> bool:
        """Whether this growth is only that of buffers, which are looked at again as they become full."""
        filling = [each for each in self.active(metric) if each.finding.ceiling]
        if not filling or metric not in self._history.series:
            return False
        start = min(each.start_level for each in filling)
        gain = self._history.series[metric].values[-1] - start
        return gain <= COVERED_WITHIN * sum(it.finding.ceiling or 0 for it in filling) and (
            growth.per_second <= COVERED_WITHIN * sum(it.per_second for it in filling)
        )

    @property
    def includes_holes(self) -> bool:
        """Whether new holes come with a finding on the heap, and so are part of its rate."""
        return any(verdict.is_worth_reporting(each.finding) for each in self.active(HEAP))

    def record(self, metric: Metric, decided: Sequence[tuple[Finding, Evidence]]) -> None:
        # A holder that already has a heap finding gets no second finding for its pages.
        named = {it.finding.holder for it in self.active(HEAP) if metric is TOUCHED} - {None}
        found = [
            (finding, evidence) for finding, evidence in decided if finding.holder not in named
        ]
        replaced: list[TrackedFinding] = []
        if found and metric in (HEAP, MAPPINGS):
            has_leak = any(finding.verdict == "leak" for finding, _ in found)
            for each in self.trackers.keys() & {*FALLBACK_METRICS, *[FREE] * has_leak}:
                replaced, self.trackers[each].all = replaced + self.of(each), []
        self.trackers[metric].record(found, self._history.series[metric].moments[-1], replaced)

    def follow_the_kernel(self) -> None:
        if RESIDENT in self.trackers and self._history.series:
            self._shares = kernel_shares(self.active(HEAP, MAPPINGS), self._history, self._shares)
            kinds = {each.finding.kind for each in self.of(*self.trackers)}
            are_told = "allocator" in kinds or (self._shares.holes and self.of(HEAP))
            self._large_holes = None if are_told else large_holes(self._history)

    def reported(self, unexplained: Collection[Metric]) -> list[Finding]:
        # Hide pipes and threads while children grow unexplained: they may belong to that finding.
        hidden = (
            {THREADS, DESCRIPTORS} if CHILDREN in unexplained and not self.of(CHILDREN) else set()
        )
        hidden |= {TOUCHED} if self.active(RESIDENT) else set()
        found = [
            (metric, self._as_the_kernel_counts(metric, tracked))
            for metric in self.trackers
            for tracked in self.of(metric)
            if metric not in hidden and not self._is_compiled_code(metric, tracked)
        ]

        def beside(metric: Metric) -> float:
            others = (it for other, it in found if other is not metric and other in MEMORY_METRICS)
            return sum(
                it.per_second or 0 for it in others if it.active and metric in MEMORY_METRICS
            )

        whole = [with_share_of_all(finding, beside(metric)) for metric, finding in found]
        return list(filter(verdict.is_worth_reporting, filter(None, [*whole, self._large_holes])))

    def _as_the_kernel_counts(self, metric: Metric, tracked: TrackedFinding) -> Finding:
        if metric not in (HEAP, MAPPINGS):
            return tracked.finding
        has_holes = metric is HEAP and not self.active(FREE)
        shares = self._shares if has_holes else self._shares._replace(holes=0)
        return as_the_kernel_counts(tracked.finding, shares)

    def _is_compiled_code(self, metric: Metric, tracked: TrackedFinding) -> bool:
        """Whether this mapping is a compiler's output, which a heap finding already covers."""
        is_from_compiler = metric is MAPPINGS and tracked.evidence.is_compiler_thread
        return is_from_compiler and any(each.evidence.lines for each in self.of(HEAP))
