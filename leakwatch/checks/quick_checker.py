"""A check for each of a suite's many tests. Most are healthy, so it ends as soon as memory is level."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import psutil

from leakwatch.analysis.leaks.metrics import ANONYMOUS, GPU, HEAP, Metric
from leakwatch.checks import checker
from leakwatch.checks.checker import MOST_ROUNDS, Checker, free_caches_and_garbage, share_of_cap
from leakwatch.model.device_memory import DeviceReading
from leakwatch.probes.sampler import Sampler
from leakwatch.report import Finding, Vitals
from leakwatch.support import units

# Memory is level if, over this many rounds, it moves too slowly for a whole check to show growth.
LEVEL_ROUNDS = 3
# The trace is paid for once memory has not been level for this many rounds.
MOST_UNTRACED_ROUNDS = 2 * LEVEL_ROUNDS
# Rounds are made longer, up to this many times, to give as many times the least growth that counts.
MOST_STRETCH = 4
# Memory that still rises after a trace has found nothing gets one more, which is longer.
MOST_TRACES = 2
# The kernel's figure also shows what takes memory past the allocators.
_METRICS = (*checker.METRICS, replace(GPU, least_amount=checker.LEAST_DEVICE_BYTES), ANONYMOUS)


@dataclass(frozen=True)
class _Rounds:
    """Some rounds with no trace, by the readings around them."""

    readings: list[Vitals]
    calls_in_each: int
    seconds_of_last: float = 0.0

    @property
    def count(self) -> int:
        return len(self.readings) - 1

    @property
    def recent(self) -> _Rounds:
        return replace(self, readings=self.readings[-1 - LEVEL_ROUNDS :])

    @property
    def share_of_cap(self) -> float:
        return share_of_cap(self.readings[0], self.readings[-1])

    def gain_per_round(self, metric: Metric) -> float:
        first, last = (metric.read(self.readings[at]) or 0 for at in (0, -1))
        return (last - first) / self.count

    def pace(self, metric: Metric) -> float:
        """How many times the least growth that counts it would gain in a whole check."""
        return self.gain_per_round(metric) * MOST_ROUNDS / metric.least_amount

    @property
    def is_level(self) -> bool:
        """A falling heap is not level, since what is being freed could hide a leak."""
        if self.count < LEVEL_ROUNDS:
            return False
        return self.recent.pace(HEAP) > -1 and all(self.recent.pace(it) < 1 for it in _METRICS)

    def rising_metric(self) -> Metric | None:
        """Of those that rose in both halves of these rounds, the one that gained the most."""
        parts = self.readings[: (self.count + 1) // 2 + 1], self.readings[self.count // 2 :]
        halves = [replace(self, readings=part) for part in parts]
        rising = (it for it in _METRICS if all(half.pace(it) >= 1 for half in halves))
        return None if self.is_level else max(rising, key=self.gain_per_round, default=None)

    def most_stretch(self, seconds: float) -> int:
        """How many times longer the rounds can be, for a whole check to keep to this time and the caps."""
        share = max(self.seconds_of_last / seconds, self.share_of_cap / self.count)
        return int(1 / (share * MOST_ROUNDS))


class _FineSampler(Sampler):
    """It never samples less often to save time. Few calls are traced, and those may leak very little."""

    def arm(self) -> None:
        super().arm()
        self._counted = math.inf, 0  # so the rate of samples is never due to be measured


class QuickChecker(Checker):
    SECONDS = 2.0
    SAMPLER = _FineSampler

    @cached_property
    def doubts(self) -> list[str]:
        """Why a call with no finding cannot be called free of leaks."""
        return []

    def _search(
        self, call: Callable[[], object], calls_per_round: int, settle: Callable[[], object]
    ) -> list[Finding]:
        def thaw_and_settle() -> None:
            gc.unfreeze()
            settle()

        try:
            rounds = self._run_until_level(call, calls_per_round)
            if rounds.is_level:
                return []
            stretch = math.ceil(MOST_STRETCH / max(*map(rounds.recent.pace, _METRICS), 1))
            for _ in range(MOST_TRACES):
                calls_per_round *= stretch
                found = self._has_room and super()._search(call, calls_per_round, thaw_and_settle)
                if found or self._fills_capped_holder:  # one with a low cap gets no finding
                    return found or []
                if self._has_room:
                    rounds = self._run_until_level(call, calls_per_round)
                if not rounds.rising_metric():
                    return []
                # Growth that has no line needs several MiB to count, so go on as long as is allowed.
                stretch = rounds.most_stretch(MOST_STRETCH * self._seconds)
                if stretch < 2 or not self._has_room:
                    break
            self._note_rise(rounds)
            return []
        finally:
            gc.unfreeze()

    def _run_round(self, call: Callable[[], object], calls: int) -> None:
        """pytest makes cycles in each run, and a test's garbage would hide a small leak."""
        super()._run_round(call, calls)
        free_caches_and_garbage()

    def _vitals(self, devices: Iterable[DeviceReading] | None = None) -> Vitals:
        return replace(super()._vitals(devices), children=len(psutil.Process().children()))

    def _run_until_level(self, call: Callable[[], object], calls_per_round: int) -> _Rounds:
        free_caches_and_garbage()
        gc.freeze()  # later collections then take next to no time, however much has been imported
        rounds = _Rounds([self._on_own_thread(self._vitals)], calls_per_round)
        while rounds.count < MOST_UNTRACED_ROUNDS and not rounds.is_level:
            began = self.now()
            self._run_round(call, calls_per_round)
            readings = [*rounds.readings, self._on_own_thread(self._vitals)]
            rounds = _Rounds(readings, calls_per_round, self.now() - began)
            if rounds.share_of_cap > MOST_UNTRACED_ROUNDS / MOST_ROUNDS or not self._has_room:
                break
        return rounds

    def _note_rise(self, rounds: _Rounds) -> None:
        metric = rounds.rising_metric() or HEAP
        gain = rounds.gain_per_round(metric) / rounds.calls_in_each
        amount = f"{units.number(gain)} {metric.kind}" if metric.is_count else units.size(gain)
        why = "no line grew steadily with it" if self._has_room else "memory was running out"
        self.doubts.append(
            f"after {self._progress.step:,} runs it still gained {amount} in each, and {why}"
        )
