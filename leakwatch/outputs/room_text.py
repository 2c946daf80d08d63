"""The wording of a GPU's peak in a run that fitted: what took the memory, and how much is left."""

from __future__ import annotations

import math
from typing import NamedTuple

from leakwatch.outputs import usage_text
from leakwatch.outputs.phrases import indented, plain
from leakwatch.report import Device, Peak, Report, StepMoment
from leakwatch.support import units

# Activations with less than this share of the peak say little of how a batch's memory grows.
LEAST_ACTIVATIONS_SHARE = 0.001
# Room for less than this much more is no room for a larger batch, given the allocator's gaps.
LEAST_FACTOR = 1.1


class Room(NamedTuple):
    peak: Peak
    limit_bytes: int
    spare_bytes: int  # at the peak
    factor: float | None  # by which the activations and inputs of that step could grow


def device_of(report: Report, node: str | None, pid: int, name: str | None) -> Device | None:
    owners = (each for each in report.processes if (each.node, each.pid) == (node, pid))
    return next((it for each in owners for it in each.devices if it.name == name), None)


def total_of(moment: StepMoment) -> int:
    fixed = moment.parameters + moment.gradients + moment.optimizer
    return fixed + moment.activations + moment.other


def room_at(report: Report, peak: Peak) -> Room | None:
    """None unless the peak is exact, and says what the run needs: a leak's goes on rising."""
    device = device_of(report, peak.node, peak.pid, peak.device)
    is_rising = any(it.active and it.device == peak.device for it in report.findings)
    if report.out_of_memory or is_rising or not (peak.uses and device and device.limit_bytes):
        return None
    usable = device.limit_bytes
    if device.total_bytes:
        usable = min(usable, device.total_bytes - (device.outside_bytes or 0))
    inputs = _input_bytes(peak)
    # The top of a larger batch may come at another moment than this one's.
    factors = (
        1 + max(usable - total_of(each), 0) / (each.activations + min(max(each.other, 0), inputs))
        for each in peak.through_step
        if each.activations > max(LEAST_ACTIVATIONS_SHARE * peak.bytes, 0)
    )
    return Room(peak, device.limit_bytes, max(usable - peak.bytes, 0), min(factors, default=None))


def _input_bytes(peak: Peak) -> int:
    """Tensors with no role grow with the batch too if they are as long as the activations."""
    lengths = {it.shape[:1] for use in peak.uses if use.role == "activations" for it in use.tensors}
    others = (it for use in peak.uses if not use.role for it in use.tensors)
    return max(sum(it.bytes for it in others if it.shape[:1] in lengths), 0)


def tightest_room(report: Report) -> Room | None:
    """That of the device which a larger batch would fill first."""
    rooms = filter(None, (room_at(report, peak) for peak in report.peaks if peak.device))
    return min(rooms, key=lambda it: (it.factor or math.inf, it.spare_bytes), default=None)


def peaks_in_brief(report: Report) -> list[str]:
    phrases, room = usage_text.peaks_in_brief(report), tightest_room(report)
    if room is None:
        return phrases
    spare = f"{_spare(room)} on {_name(report, room.peak)}"
    if room.factor and room.factor >= LEAST_FACTOR:
        spare += f", so the activations would fit about {_times(room.factor)}"
    return [*phrases, spare]


def room_rows(room: Room | None) -> list[tuple[str, str]]:
    if room is None:
        return []
    rows = [("room", _spare(room))]
    others = room.limit_bytes - room.peak.bytes - room.spare_bytes
    if others > 0:
        rows = [("room", f"{_spare(room)}, after {units.size(others)} outside the allocator")]
    if room.factor and room.factor < LEAST_FACTOR:
        rows.append(("batch", "There is no room for a larger one."))
    elif room.factor:
        batch = (
            f"This step's activations would fit about {_times(room.factor)}. If they all grow with the "
            "batch, it can be up to that much larger. Start lower, since the allocator leaves gaps."
        )
        rows.append(("batch", batch))
    return rows


def peak_accounts(report: Report) -> list[str]:
    """A table for the fullest device, and one for the tightest if that is another."""
    room, blocks = tightest_room(report), []
    for peak in dict.fromkeys((usage_text.leading_peak(report, "gpu"), room and room.peak)):
        if peak and (rows := usage_text.use_rows(peak.uses)):
            step = "" if peak.step is None or not report.step else f" at step {peak.step:,}"
            title = f"the peak of {units.size(peak.bytes)} on {_name(report, peak)}{step}"
            rows += room_rows(room_at(report, peak))
            blocks.append("\n".join([f"leakwatch: {title}", *indented(rows)]))
    return blocks


def _name(report: Report, peak: Peak) -> str:
    is_main = all((it.node, it.pid) == (peak.node, peak.pid) for it in report.processes[:1])
    return plain(f"{peak.device}" if is_main else f"{peak.device} in {peak.process}")


def _spare(room: Room) -> str:
    return f"{units.size(room.spare_bytes)} to spare of {units.size(room.limit_bytes)}"


def _times(factor: float) -> str:
    """Rounded down, since a batch that is a little too large fails."""
    factor = math.floor(factor * 10) / 10 if factor < 10 else math.floor(factor)
    return f"{units.number(factor)} times"
