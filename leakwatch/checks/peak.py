"""Holds one call's peak against a limit, on the host and on each GPU, and names the lines that took it."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from leakwatch.analysis.oom.peak_step import Replay
from leakwatch.model.device_peak import PeakStep
from leakwatch.model.flight import RecordedLine
from leakwatch.outputs.phrases import indented, plain
from leakwatch.outputs.usage_text import use_rows
from leakwatch.probes.devices import cuda_peak
from leakwatch.probes.devices.counters import Counters
from leakwatch.probes.devices.cuda_high_water import DeviceHighWater
from leakwatch.probes.high_water import HighWater
from leakwatch.report import Peak, Site, Use
from leakwatch.support import units
from leakwatch.support.boundary import Boundary


class PeakMeter:
    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._boundary = Boundary()
        self._peaks: list[Peak] = []
        self._doubts: list[str] = []
        self.has_measured = False

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Starting a GPU's driver takes hundreds of MiB of the host's memory, in whichever call comes
        first. After such a call, `has_measured` is still False."""
        attempt, self._doubts, self._peaks = self._boundary.attempt, [], []
        if gc.isenabled():  # or older garbage, freed meanwhile, would make room
            gc.collect()
        devices, host = attempt("the GPUs' peaks", DeviceHighWater), attempt("the peak", HighWater)
        try:
            yield
        finally:
            self.has_measured = not (devices and devices.has_started_driver)
            if devices:  # first, since their blocks go when the recorder stops
                attempt("the GPUs' peaks", lambda: self._finish_devices(devices))
            if host:
                attempt("the peak", lambda: self._finish_host(host))

    def _finish_host(self, host: HighWater) -> None:
        rise, lines = host.finish()
        if not self.has_measured:
            self._doubts.append(
                "its peak on the host is not known, since it started a GPU's driver"
            )
            return
        self._peaks.append(Peak(bytes=rise, uses=_uses(rise, _filled(lines, rise))))
        if not host.is_exact and rise <= self._limit_bytes:
            self._doubts.append(
                "a brief peak may have been missed: this system keeps no mark of it"
            )

    def _finish_devices(self, devices: DeviceHighWater) -> None:
        for name, rise, step in devices.finish():
            sites, workspace = _device_lines(step, devices.older) if step else ([], 0)
            rise -= workspace
            self._peaks.append(Peak("gpu", name, bytes=rise, uses=_uses(rise, sites)))
        self._doubts += [
            f"its peak on {each.device.name} is not known, since only torch's can be measured"
            for each in Counters(self._boundary.attempt).read()
            if each.framework != devices.FRAMEWORK
        ]

    def excesses(self, name: str) -> list[str]:
        """A message for each peak that is over the limit."""
        return [self._message(name, it) for it in self._peaks if it.bytes > self._limit_bytes]

    def doubts(self) -> list[str]:
        return [*self._doubts, *self._boundary.notes]

    def _message(self, name: str, peak: Peak) -> str:
        device = f" on {peak.device}" if peak.device else ""
        headline = (
            f"leakwatch: peak in {name}: {units.size(peak.bytes)}{device} above what it started "
            f"with, over the limit of {units.size(self._limit_bytes)}"
        )
        rows = use_rows(peak.uses) or [("at", "no line was seen to allocate it")]
        return "\n".join([plain(headline), *indented(rows)])


def _filled(lines: list[RecordedLine], rise: int) -> list[tuple[Site, int]]:
    """The last record comes a moment before the peak, so the rest goes to blocks that were filling."""
    missing = max(rise - sum(line.resident_bytes for line in lines), 0)
    unwritten = sum(line.unwritten_bytes for line in lines)
    share = min(missing / unwritten, 1) if unwritten > 0 else 0
    return [(it.site, it.resident_bytes + round(share * it.unwritten_bytes)) for it in lines]


def _device_lines(step: PeakStep, older: set[int]) -> tuple[list[tuple[Site, int]], int]:
    """The lines, and the bytes of cuBLAS's workspace, which only the first call to use it makes."""
    blocks = [block for at, block in Replay(step).blocks.items() if at not in older]
    sites = cuda_peak.sites_of(blocks)
    own = (it for it in blocks if it.caller.source in sites and not it.is_workspace)
    workspace = sum(block.bytes for block in blocks if block.is_workspace)
    return [(sites[block.caller.source], block.bytes) for block in own], workspace


def _uses(rise: int, amounts: Iterable[tuple[Site, int]]) -> tuple[Use, ...]:
    """They add up to the rise, with the largest first and the rest last."""
    sizes = Counter[Site]()
    for site, size in amounts:
        sizes[site] += size
    scale = min(max(rise, 0) / (sizes.total() or 1), 1)
    uses = [Use(int(size * scale), sites=(site,)) for site, size in sizes.most_common()]
    return (*uses, Use(rise - sum(use.bytes for use in uses)))
