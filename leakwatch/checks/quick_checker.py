"""A check for each of a suite's many tests. Most are healthy, so it ends as soon as memory is level."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property

import psutil

from leakwatch.analysis.leaks.metrics import ANONYMOUS, GPU, HEAP, Metric
from leakwatch.checks import checker
from leakwatch.checks.checker import MOST_ROUNDS, Checker, share_of_cap
from leakwatch.model.device_memory import DeviceReading
from leakwatch.report import Finding, Vitals
from leakwatch.support import units

# Memory is level if, over this many rounds, it moves too slowly for a whole check to show growth.
LEVEL_ROUNDS = 3
# The trace is paid for once memory has not been level for this many rounds.
MOST_UNTRACED_ROUNDS = 2 * LEVEL_ROUNDS
# Rounds are made longer, up to this many times, to give as many times the least growth that counts.
MOST_STRETCH = 4
# The kernel's figure also shows what takes memory past the allocators.
_METRICS = (*checker.METRICS, replace(GPU, least_amount=checker.LEAST_DEVICE_BYTES), ANONYMOUS)


class QuickChecker(Checker):
    SECONDS = 2.0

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
            _freeze_old_objects()
            readings = self._run_until_level(call, calls_per_round)
            if _is_level(readings):
                return []
            pace = max(_pace(metric, readings[-1 - LEVEL_ROUNDS :]) for metric in _METRICS)
            calls_per_round *= math.ceil(MOST_STRETCH / max(pace, 1))
            found = super()._search(call, calls_per_round, thaw_and_settle)
            if found or self._fills_capped_holder:  # one with a low cap is not worth a finding
                return found
            _freeze_old_objects()
            if self._has_room:
                readings = self._run_until_level(call, calls_per_round)
            self._note_rise(readings, calls_per_round)
            return []
        finally:
            gc.unfreeze()

    def _run_round(self, call: Callable[[], object], calls: int) -> None:
        """pytest makes cycles in each run, and a test's garbage would hide a small leak."""
        super()._run_round(call, calls)
        if gc.isenabled():
            gc.collect()

    def _vitals(self, devices: Iterable[DeviceReading] | None = None) -> Vitals:
        return replace(super()._vitals(devices), children=len(psutil.Process().children()))

    def _run_until_level(self, call: Callable[[], object], calls_per_round: int) -> list[Vitals]:
        readings = [self._on_own_thread(self._vitals)]
        while len(readings) <= MOST_UNTRACED_ROUNDS and not _is_level(readings):
            self._run_round(call, calls_per_round)
            readings.append(self._on_own_thread(self._vitals))
            is_costly = share_of_cap(readings[0], readings[-1]) > MOST_UNTRACED_ROUNDS / MOST_ROUNDS
            if is_costly or not self._has_room:
                break
        return readings

    def _note_rise(self, readings: list[Vitals], calls_per_round: int) -> None:
        halves = readings[: len(readings) // 2 + 1], readings[(len(readings) - 1) // 2 :]
        rising = (it for it in _METRICS if all(_pace(it, half) >= 1 for half in halves))
        if not _is_level(readings) and (metric := next(rising, None)):
            gain = _gain(metric, readings) / (len(readings) - 1) / calls_per_round
            amount = f"{units.number(gain)} {metric.kind}" if metric.is_count else units.size(gain)
            why = "no line grew steadily with it" if self._has_room else "memory was running out"
            self.doubts.append(
                f"after {self._progress.step:,} runs it still gained {amount} in each, and {why}"
            )


def _freeze_old_objects() -> None:
    """Later collections then take next to no time, however much has been imported."""
    if gc.isenabled():
        gc.collect()
    gc.freeze()


def _gain(metric: Metric, readings: list[Vitals]) -> float:
    return (metric.read(readings[-1]) or 0) - (metric.read(readings[0]) or 0)


def _pace(metric: Metric, readings: list[Vitals]) -> float:
    """How many times the least growth that counts it would gain in a whole check."""
    return _gain(metric, readings) / (len(readings) - 1) * MOST_ROUNDS / metric.least_amount


def _is_level(readings: list[Vitals]) -> bool:
    """A falling heap is not level, since what is being freed could hide a leak."""
    recent = readings[-1 - LEVEL_ROUNDS :]
    if len(recent) <= LEVEL_ROUNDS:
        return False
    return _pace(HEAP, recent) > -1 and all(_pace(metric, recent) < 1 for metric in _METRICS)
