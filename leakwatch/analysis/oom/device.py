"""A GPU's memory as it was when an allocation failed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from leakwatch.analysis.leaks.causes import cause_of_holding
from leakwatch.analysis.oom.account import OTHERS
from leakwatch.analysis.oom.device_needs import REMEDIES, DeviceState, fixed_needs, largest_need
from leakwatch.analysis.oom.device_parts import Part, of_largest_holder, passes_through, total
from leakwatch.analysis.oom.device_uses import uses_of
from leakwatch.analysis.oom.why import Growth, MemorySource, Reason, explain, gained_with_steps
from leakwatch.model.device_memory import GARBAGE, DeviceTotals, Failure
from leakwatch.report import Finding, Limit, OutOfMemory, Use
from leakwatch.support.units import size

# With less than this share of the limit cached and unused, the run would soon have failed anyway.
FRAGMENTED_SHARE = 0.1


def explain_failure(
    failure: Failure, steps_made: int = 0, findings: Sequence[Finding] = ()
) -> OutOfMemory:
    """The steps and the findings are used only where the allocator could not be hooked."""
    source = DeviceMemory(failure, steps_made, findings)
    evidence = (
        "The run ended with this error. The sizes were measured after the stack had unwound."
        if failure.has_unwound
        else "The allocator refused this request, and the program did not recover from the error."
    )
    if source.has_stepped and not failure.totals:
        evidence += " Without the allocator's hooks, a fast leak cannot be told from a peak."
    # Once the stack has unwound, the traceback that a shell keeps may be this very error's.
    found = explain(source, failure.time, failure.at, evidence, not failure.has_unwound)
    return replace(found, device=failure.device.name)


def may_be_fragmented(failure: Failure) -> bool:
    """Whether the request would have fitted if the allocator's free memory were in one piece."""
    device, limit = failure.device, failure.device.limit_bytes or 0
    unused, room = device.reserved_bytes - device.allocated_bytes, limit - device.reserved_bytes
    room = room if failure.free_bytes is None else min(room, failure.free_bytes)
    return unused >= FRAGMENTED_SHARE * limit and unused + room >= (failure.requested_bytes or 0)


class DeviceMemory(MemorySource):
    def __init__(self, failure: Failure, steps_made: int, findings: Sequence[Finding]) -> None:
        device, totals = failure.device, failure.totals
        self._failure = failure
        self._state = state = DeviceState(failure)
        limit = Limit(device.limit_source or "", state.limit_bytes, device.allocated_bytes)
        steps_made = totals.iterations_made if totals else steps_made
        super().__init__("gpu", limit, failure.requested_bytes, steps_made)
        self._kept: list[Part] = []  # the blocks that a leak would be
        self._finding: Finding | None = None
        self.growth = self._growth_of_blocks(totals) if totals else self._known_growth(findings)
        # Steps can come before any training, as an agent's first rollout does.
        is_first_update = state.owners.full_state_bytes and not state.bytes_of("optimizer")
        self.peak_bytes = 0 if is_first_update else state.surge_bytes
        # If the free memory is not known, it was less than the request.
        free = self.requested_bytes if failure.free_bytes is None else failure.free_bytes
        self.others_bytes = max(limit.bytes - free - device.reserved_bytes, 0)
        # Each block in use pins its share of the free memory in its segment.
        self._pins = {
            address: sum(segment.free_bytes) / len(segment.addresses)
            for segment in failure.segments
            for address in segment.addresses
        }

    def _growth_of_blocks(self, totals: DeviceTotals) -> Growth:
        """The floor's rise counts only as far as there are blocks to show for it."""
        parts, surge = self._state.parts, self._state.surge_bytes
        all_floors = (totals.latest_floors, totals.spread_floors)
        gained = max(gained_with_steps(floors, surge) for floors in all_floors)
        kept = [part for part in parts if part.is_left_over]
        # A tensor that is replaced by a longer one at each step is always new.
        replaced = of_largest_holder(
            [it for it in parts if not it.role and (it.iteration or 0) >= totals.iteration - 1]
        )
        if total(replaced) > total(kept) < gained / 2:
            kept = replaced
        if not (kept and self.has_stepped):
            return Growth(0, surge)
        self._kept = of_largest_holder(kept)
        holder = self._state.owners.holders.get(self._kept[0].holder or "")
        is_buffer = bool(holder and holder.filled)
        return Growth(min(gained, total(kept)), surge, fills_a_buffer=is_buffer)

    def _known_growth(self, findings: Sequence[Finding]) -> Growth:
        """A leak may be counted among the activations, so it must be half of those."""
        sudden = (self._state.bytes_of("activations") + self.requested_bytes) / 2
        for each in findings:
            is_here = each.verdict == "leak" and each.device == self._failure.device.name
            if is_here and (each.size or 0) >= max(sudden, self.least_bytes):
                self._finding = each
                return Growth(each.size or 0, sudden)
        return Growth(0, sudden)

    def account(self, reason: Reason) -> tuple[Use, ...]:
        leaked = set(self._kept if reason.why == "leak" else ())
        pins = self._pins if reason.why == "fragmentation" else {}
        uses = uses_of(self._failure, self._state.parts, leaked, pins)
        others = Use(self.others_bytes, holder=OTHERS)
        return (others, *uses) if reason.why == "neighbours" else uses

    def leak(self) -> Reason:
        if known := self._finding:
            return Reason("leak", known.cause or "", known.fix or "", known.size)
        name, freed = self._kept[0].holder, total(self._kept)
        holder = self._state.owners.holders.get(name or "")
        cause, fix = cause_of_holding(holder, name == GARBAGE, freed)
        return Reason("leak", cause, f"{fix} That frees about {size(freed)}.", freed)

    def known_cause(self) -> Reason | None:
        """A library that is known to gather a whole evaluation's outputs."""
        state = self._state
        callers = {part.caller for part in state.parts}
        for remedy in (each for each in REMEDIES if each.situation == "gathering"):
            gathering = {each for each in callers if passes_through(each, remedy.calls)}
            gathered = total(part for part in state.parts if part.caller in gathering)
            gathered += self.requested_bytes * state.is_within(remedy.calls)
            if gathered > max(state.bytes_of("activations"), self.least_bytes):
                cause = "An evaluation gathers every batch's outputs on the device, and copies them all each time."
                return Reason("peak", cause, remedy.text.format(freed=size(gathered)), gathered)
        return None

    def fragmentation(self) -> Reason | None:
        """Any large pass leaves gaps as it grows. They are the reason only if they outweigh it."""
        failure, state, pins = self._failure, self._state, self._pins
        unused = failure.device.reserved_bytes - failure.device.allocated_bytes
        of_pass = total(
            it
            for it in state.parts
            if it.role == "activations" or (it.caller and it.caller is failure.caller)
        )
        least = min(of_pass and of_pass + self.requested_bytes, state.surge_bytes)
        if not may_be_fragmented(failure) or unused < least:
            return None
        cause = f"The allocator has {size(unused)} free, but "
        if pieces := [piece for segment in failure.segments for piece in segment.free_bytes]:
            cause += f"in {len(pieces):,} pieces of {size(max(pieces))} at most."
        else:
            cause += "could not use it."
        pinning = of_largest_holder(
            [it._replace(bytes=round(pins[it.address])) for it in state.parts if it.address in pins]
        )
        if pinning and pinning[0].holder:
            cause += f" Tensors in {pinning[0].holder} lie among {size(total(pinning))} of that, and keep it apart."
        return state.advise("fragmentation", cause, "fragmentation", unused)

    def too_much(self, is_peak: bool) -> Reason:
        return fixed_needs(self._state) or largest_need(self._state, is_peak)

    def neighbours(self, is_gradual: bool) -> Reason | None:
        if is_gradual or self.limit.used_bytes + self.requested_bytes > self.limit.bytes:
            return None
        others = self.others_bytes
        cause = (
            f"Other processes, or other libraries in this one, have {size(others)} of the device."
        )
        return self._state.advise("neighbours", cause, "neighbours", others)
