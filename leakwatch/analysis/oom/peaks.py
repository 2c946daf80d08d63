"""A process's high-water mark, when it came, and what made it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from leakwatch.analysis.oom.account import account
from leakwatch.analysis.oom.host_uses import BUSY_SECONDS, background_of, uses_of_process
from leakwatch.model.flight import Holdings, ProcessUsage, Record, RecordedLine, Recordings
from leakwatch.model.readings import MIB
from leakwatch.report import Breakdown, Finding, Peak, Report, Site, Use, Vitals

# A peak stands out when it is above the floor by this much, and by this share of the floor.
LEAST_HEIGHT_BYTES, LEAST_HEIGHT_SHARE = 64 * MIB, 0.15
# A record with this share of a peak's bytes describes that peak, whenever it was taken.
CLOSE = 0.9
# Every report has each process's peak, so its stacks are cut short.
MOST_FRAMES = 3
# A breakdown leaves out the lines that have less than this share of the peak.
LEAST_LINE_SHARE = 0.004
# The flight recorder has every block of this size, and one sample for so many bytes of smaller ones.
SAMPLE_BYTES = MIB // 2


class HighWater:
    def __init__(self) -> None:
        self.record: Record | None = None  # the highest that there is
        self._fullest: Record | None = None
        self._peak: Peak | None = None
        self._vitals: Vitals | None = None  # the first that were read since the peak
        self._floor_bytes = self._free_bytes = 0
        self._first_step: int | None = None
        self._has_stepped = self._counts_steps = False
        self._read_at, self._rose_after = 0.0, math.inf

    def add(self, time: float, step: int | None, vitals: Vitals) -> None:
        self._counts_steps = step is not None
        self._free_bytes = max(self._free_bytes, vitals.allocator_free_bytes or 0)
        highest = max(vitals.high_water_bytes or 0, vitals.rss_bytes)
        if self._peak is None:
            is_now = vitals.rss_bytes >= CLOSE * highest
            self._peak = (
                Peak(bytes=highest, step=step, time=time) if is_now else Peak(bytes=highest)
            )
            self._floor_bytes, self._first_step, self._vitals = vitals.rss_bytes, step or 0, vitals
        elif highest > self._peak.bytes:
            self._peak, self._rose_after = Peak(bytes=highest, step=step, time=time), self._read_at
            self._vitals = vitals
        # Until its first step the process was starting up, and had no floor.
        if not self._has_stepped and (step or 0) != self._first_step:
            self._has_stepped, self._floor_bytes = True, vitals.rss_bytes
        self._floor_bytes, self._read_at = min(self._floor_bytes, vitals.rss_bytes), time

    def note_fullest(self, record: Record | None) -> None:
        """Keeps the record with the most recorded bytes, and may raise the peak.

        One that is higher than `self.record` was taken while a probe had borrowed memory. The
        program goes on meanwhile, so its own part may be a new peak.
        """
        if record is None:
            return
        if record.recorded_bytes > (self._fullest.recorded_bytes if self._fullest else 0):
            self._fullest = record
        if self.record and record.rss_bytes > self.record.rss_bytes:
            own_part = _without_borrowed(record, self.record.leakwatch_resident_bytes or 0)
            self.record = max(self.record, own_part, key=lambda it: it.rss_bytes)

    @property
    def completed_record(self) -> Record | None:
        """With the pages that the kernel counted after it was written."""
        record = self.record
        if record is None or self._peak is None:
            return record
        missed = max(self._peak.bytes - record.rss_bytes, 0)
        return replace(
            _completed(record, missed),
            rss_bytes=record.rss_bytes + missed,
            anonymous_bytes=record.anonymous_bytes + missed,
        )

    def peak(
        self,
        pid: int,
        name: str,
        holdings: Holdings | None = None,
        findings: Sequence[Finding] = (),
    ) -> tuple[Peak, ...]:
        """Empty before the first reading."""
        if self._peak is None:
            return ()
        record = self.record
        breakdown = breakdown_of(self._peak.bytes, record, self._vitals)
        breakdown = replace(breakdown, free_bytes=self._free_bytes)
        if record and self._fullest and self._fullest.recorded_bytes > record.recorded_bytes:
            lines = _large_lines(self._fullest.lines, self._peak.bytes)
            breakdown = replace(breakdown, fullest_lines=tuple(map(_site_of, lines)))
        peak = replace(self._peak, pid=pid, process=name, breakdown=breakdown)
        if record is None or (
            record.rss_bytes < CLOSE * peak.bytes and record.time < self._rose_after
        ):
            return (peak,)
        step = record.step if self._counts_steps else None
        peak = replace(peak, bytes=max(peak.bytes, record.rss_bytes), time=record.time, step=step)
        # With no steps, the first reading may be of the peak. What no line made is then the floor.
        unrecorded = math.inf if self._has_stepped else record.rss_bytes - record.recorded_bytes
        floor = min(self._floor_bytes, unrecorded)
        if peak.bytes - floor < max(LEAST_HEIGHT_BYTES, LEAST_HEIGHT_SHARE * floor):
            return (peak,)
        return (_with_uses(peak, record, self._vitals, holdings, findings),)


def _without_borrowed(record: Record, usual_bytes: int) -> Record:
    """`usual_bytes` is what leakwatch has between two probes. A probe also makes Python objects,
    which cannot be told from holes, so both are left out."""
    not_ours = record.anonymous_bytes - (record.leakwatch_resident_bytes or 0)
    programs = min(not_ours, record.recorded_bytes + record.older_bytes)
    borrowed = max(record.anonymous_bytes - programs - usual_bytes, 0)
    return replace(
        record,
        rss_bytes=record.rss_bytes - borrowed,
        anonymous_bytes=record.anonymous_bytes - borrowed,
        leakwatch_resident_bytes=usual_bytes,
    )


def with_last_records(report: Report, recordings: Recordings) -> tuple[Peak, ...]:
    """The peaks of a run that was killed, which may have gone higher after its last report."""
    peaks = []
    for peak in report.peaks:
        record = recordings.records.get(peak.pid)
        if record and not peak.device and record.rss_bytes > peak.bytes:
            step = None if report.step is None else record.step
            has_leapt = record.rss_bytes - peak.bytes >= LEAST_HEIGHT_BYTES
            peak = replace(peak, bytes=record.rss_bytes, time=record.time, step=step)
            vitals = next((it.vitals for it in report.processes if it.pid == peak.pid), None)
            peak = replace(peak, breakdown=breakdown_of(peak.bytes, record, vitals))
            if peak.uses or has_leapt:
                own = [each for each in report.findings if each.pid == peak.pid]
                peak = _with_uses(peak, record, vitals, recordings.holdings.get(peak.pid), own)
        peaks.append(peak)
    return tuple(peaks)


def breakdown_of(peak_bytes: int, record: Record | None, vitals: Vitals | None) -> Breakdown:
    """`record` is the highest that there is, and `vitals` the first that were read since the peak."""
    mapped = (vitals and vitals.file_bytes) or 0
    if record is None:
        return Breakdown(mapped_bytes=mapped, shared_bytes=(vitals and vitals.shared_bytes) or 0)
    # A record does not tell files from shared memory, and the pages that it missed may be files' too.
    both, missed = record.rss_bytes - record.anonymous_bytes, max(peak_bytes - record.rss_bytes, 0)
    mapped = mapped or both
    # An older block with unwritten pages is a buffer that fills, and did not make a brief peak.
    lines = [it for it in record.lines if record.time - it.time >= BUSY_SECONDS]
    busy = replace(record, lines=[it for it in record.lines if it not in lines])
    lines += _completed(busy, max(missed - max(mapped - both, 0), 0)).lines
    lines = _large_lines(lines, peak_bytes)
    return Breakdown(
        tuple(map(_site_of, lines)),
        mapped,
        max(both - mapped, 0),
        record.inherited_bytes,
        max(record.older_bytes - record.inherited_bytes, 0),
        record.imported_bytes,
        record.leakwatch_resident_bytes or 0,
        sampled=tuple(at for at, it in enumerate(lines) if it.largest_block_bytes < SAMPLE_BYTES),
    )


def _large_lines(lines: Sequence[RecordedLine], peak_bytes: int) -> list[RecordedLine]:
    large = (it for it in lines if it.resident_bytes >= LEAST_LINE_SHARE * peak_bytes)
    return sorted(large, key=lambda line: -line.resident_bytes)


def _site_of(line: RecordedLine) -> Site:
    return replace(line.site, bytes=line.resident_bytes, stack=line.site.stack[:MOST_FRAMES])


def _with_uses(
    peak: Peak,
    record: Record,
    vitals: Vitals | None,
    holdings: Holdings | None,
    findings: Sequence[Finding],
) -> Peak:
    missed = peak.bytes - record.rss_bytes
    anonymous, shared = record.anonymous_bytes + missed, (vitals and vitals.shared_bytes) or 0
    shared = min(shared, max(peak.bytes - anonymous, 0))
    process = ProcessUsage(peak.pid, peak.process, peak.bytes, anonymous, shared)
    uses = uses_of_process(process, _completed(record, missed), holdings, findings)
    background = background_of(process, replace(record, inherited_bytes=0), vitals, uses, findings)
    *named, rest = account(uses, peak.bytes, [peak.process], background=background)
    return replace(peak, uses=(*map(briefly, named), rest) if named else ())


def _completed(record: Record, missed_bytes: int) -> Record:
    """A block that was being written at the last record took the pages that came after it."""
    newest = max(
        (line for line in record.lines if line.unwritten_bytes >= missed_bytes / 2),
        key=lambda line: line.time,
        default=None,
    )
    if newest is None:
        return record
    written = replace(
        newest, resident_bytes=min(newest.resident_bytes + missed_bytes, newest.allocated_bytes)
    )
    return replace(record, lines=[written if line is newest else line for line in record.lines])


def briefly(use: Use) -> Use:
    return replace(use, sites=tuple(replace(it, stack=it.stack[:MOST_FRAMES]) for it in use.sites))
