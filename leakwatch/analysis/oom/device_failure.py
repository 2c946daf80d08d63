"""Why an allocation on a device failed. Each reason gives None if that is not it."""

from __future__ import annotations

from collections.abc import Sequence

from leakwatch.analysis.leaks.causes import cause_of_holding
from leakwatch.analysis.oom import why
from leakwatch.analysis.oom.device_needs import fixed_needs, largest_need
from leakwatch.analysis.oom.device_parts import passes_through, total
from leakwatch.analysis.oom.device_state import REMEDIES, DeviceState, Reason, of_largest_holder
from leakwatch.analysis.oom.device_uses import pins_of, uses_of
from leakwatch.analysis.oom.uses import OTHERS
from leakwatch.model.device_memory import GARBAGE, Failure
from leakwatch.report import Finding, OutOfMemory, Use
from leakwatch.support.units import size

# With less than this share of the limit cached and unused, the run would soon have failed anyway.
FRAGMENTED_SHARE = 0.1


def explain_failure(
    failure: Failure, steps_made: int = 0, findings: Sequence[Finding] = ()
) -> OutOfMemory:
    """The steps and the findings stand in for the books where there are none."""
    state, device = DeviceState(failure, steps_made), failure.device
    reason = _leak(state) if failure.book else _known_leak(state, findings)
    for other in (_gathering, _neighbours, _fragmentation, fixed_needs):
        reason = reason or other(state)
    reason = reason or largest_need(state)
    pins = pins_of(failure) if reason.why == "fragmentation" else {}
    *uses, rest = uses_of(failure, state.parts, reason.leaked, pins)
    if reason.why == "neighbours":
        uses.insert(0, Use(_others_bytes(state), holder=OTHERS))
    evidence = "The allocator refused this request, and the program did not recover from the error."
    if failure.has_unwound:
        evidence = (
            "The run ended with this error. The sizes were measured after the stack had unwound."
        )
    if state.has_stepped and not failure.book:
        evidence += " Without the allocator's hooks, a fast leak cannot be told from a peak."
    found = OutOfMemory(
        "gpu",
        reason.why,
        device.name,
        time=failure.time,
        requested=failure.requested_bytes,
        used=sum(use.bytes for use in (*uses, rest)),
        limit=device.limit_bytes,
        limit_source=device.limit_source,
        at=failure.at,
        uses=(*uses, rest),
        evidence=evidence,
        cause=reason.cause,
        fix=reason.fix,
        frees=None if reason.freed_bytes is None else round(reason.freed_bytes),
    )
    # Once the stack has unwound, the last traceback may be this very error's.
    return found if failure.has_unwound else why.with_leftovers(found)


def _known_leak(state: DeviceState, findings: Sequence[Finding]) -> Reason | None:
    """One that is as large as the rest of the activations, among which it may be counted."""
    name, passing = state.failure.device.name, state.bytes_of("activations") + state.requested_bytes
    leaks = [it for it in findings if it.verdict == "leak" and it.device == name]
    leaks = [it for it in leaks if (it.size or 0) >= max(passing / 2, state.least_bytes)]
    return next((Reason("leak", it.cause or "", it.fix or "", it.size) for it in leaks), None)


def _leak(state: DeviceState) -> Reason | None:
    """The floor has risen with the steps, by more than this step has added, and blocks show for it."""
    book, surge = state.failure.book, state.surge_bytes
    assert book is not None
    gained = max(
        why.gained_with_steps(floors, surge) for floors in (book.latest_floors, book.spread_floors)
    )
    kept = [part for part in state.parts if part.is_left_over]
    # A tensor that is replaced by a longer one at each step is always new.
    replaced = of_largest_holder(
        [it for it in state.parts if not it.role and (it.turn or 0) >= book.turn - 1]
    )
    if total(replaced) > total(kept) < gained / 2:
        kept = replaced
    if not state.has_stepped or min(gained, total(kept)) < max(surge, state.least_bytes):
        return None
    kept = of_largest_holder(kept)
    name, freed = kept[0].holder, total(kept)
    holder = state.owners.holders.get(name or "")
    if holder and holder.filled:
        return Reason(*why.BUFFER)
    cause, fix = cause_of_holding(holder, name == GARBAGE, freed)
    addresses = frozenset(part.address for part in kept)
    return Reason("leak", cause, f"{fix} That frees about {size(freed)}.", freed, addresses)


def _gathering(state: DeviceState) -> Reason | None:
    """By a library that is known to gather a whole evaluation's outputs."""
    for remedy in (each for each in REMEDIES if each.situation == "gathering"):
        makers = {
            it for it in {part.maker for part in state.parts} if passes_through(it, remedy.calls)
        }
        gathered = total(part for part in state.parts if part.maker in makers)
        gathered += state.requested_bytes * state.is_within(remedy.calls)
        if gathered > max(state.bytes_of("activations"), state.least_bytes):
            cause = "An evaluation gathers every batch's outputs on the device, and copies them all each time."
            return Reason("peak", cause, remedy.text.format(freed=size(gathered)), gathered)
    return None


def _others_bytes(state: DeviceState) -> int:
    """What is neither free nor the allocator's. Where it is not known, less was free than was asked for."""
    free = state.failure.free_bytes
    free = state.requested_bytes if free is None else free
    return max(state.limit_bytes - free - state.failure.device.reserved_bytes, 0)


def _neighbours(state: DeviceState) -> Reason | None:
    others, needed = (
        _others_bytes(state),
        state.failure.device.allocated_bytes + state.requested_bytes,
    )
    if others <= state.limit_bytes / 2 or needed > state.limit_bytes:
        return None
    cause = f"Other processes, or other libraries in this one, have {size(others)} of the device."
    return Reason(
        "neighbours",
        cause,
        "Find them with `nvidia-smi`, and end them or use another device.",
        others,
    )


def may_be_fragmented(failure: Failure) -> bool:
    """Whether the request would have fitted if the allocator's free memory were in one piece."""
    device, limit = failure.device, failure.device.limit_bytes or 0
    unused, room = device.reserved_bytes - device.allocated_bytes, limit - device.reserved_bytes
    room = room if failure.free_bytes is None else min(room, failure.free_bytes)
    return unused >= FRAGMENTED_SHARE * limit and unused + room >= (failure.requested_bytes or 0)


def _fragmentation(state: DeviceState) -> Reason | None:
    """Any large pass leaves gaps on its way up. They are the reason only if they outweigh it."""
    failure = state.failure
    unused = failure.device.reserved_bytes - failure.device.allocated_bytes
    rising = total(
        it
        for it in state.parts
        if it.role == "activations" or (it.maker and it.maker is failure.maker)
    )
    if not may_be_fragmented(failure) or unused < min(
        rising and rising + state.requested_bytes, state.surge_bytes
    ):
        return None
    cause = f"The allocator has {size(unused)} free, but "
    pieces = [piece for segment in failure.segments for piece in segment.free_bytes]
    cause += (
        f"in {len(pieces):,} pieces of {size(max(pieces))} at most."
        if pieces
        else "could not use it."
    )
    pins = pins_of(failure)
    pinning = of_largest_holder(
        [it._replace(bytes=round(pins[it.address])) for it in state.parts if it.address in pins]
    )
    if pinning and pinning[0].holder:
        cause += f" Tensors in {pinning[0].holder} lie among {size(total(pinning))} of that, and keep it apart."
    return state.advise("fragmentation", cause, "fragmentation", unused)
