"""Which need to cut on a device that was too small: the model, the optimizer, the batch or what is kept."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from leakwatch.analysis.oom.device_parts import (
    Part,
    has_many_passes,
    is_updating,
    of_largest_holder,
    parts_of,
    passes_through,
    total,
)
from leakwatch.analysis.oom.why import BUFFER, PEAK, Reason
from leakwatch.libraries import LIBRARIES, LOADER_FILES, MODELS
from leakwatch.libraries.library import Situation, is_within
from leakwatch.model.device_memory import Caller, Failure, Owners
from leakwatch.report import Role, Why
from leakwatch.support.units import size

# Activations with this share of the limit are worth a smaller batch, which is the easiest change.
BATCH_SHARE = 0.2
# An optimizer whose state has this share of its full size has made all of it.
COMPLETE = 0.95
# What an optimizer's state loses in going from 32 bits to 8.
EIGHT_BIT_SAVING = 0.75
REMEDIES = [remedy for library in LIBRARIES for remedy in library.remedies]
NOT_THE_BATCH = " A smaller batch will not help."
UNSPLIT = Reason(
    "size",
    "It did not fit. With no copy of the heap, the memory could not be split by role.",
    "Use a smaller batch if it failed within a pass, and otherwise a smaller model or optimizer.",
)


class DeviceState:
    """The facts about one failure that advice is drawn from."""

    def __init__(self, failure: Failure) -> None:
        device, totals = failure.device, failure.totals
        self.failure = failure
        self.owners = failure.owners or Owners()
        self.parts = parts_of(failure)
        self.limit_bytes = device.limit_bytes or 0
        self.requested_bytes = failure.requested_bytes or 0
        # How far this iteration went beyond all that had fitted.
        survived = totals.survived_bytes if totals else 0
        self.surge_bytes = device.allocated_bytes + self.requested_bytes - survived
        place = failure.caller or failure.at
        self.stack = place.stack if place else ()

    def is_within(self, places: Iterable[str]) -> bool:
        """Whether the allocation that failed was made in one of these."""
        return is_within(self.stack, places)

    def bytes_of(self, *roles: Role) -> int:
        return total(part for part in self.parts if part.role in roles)

    def advise(self, reason: Why, cause: str, situation: Situation, freed_bytes: float) -> Reason:
        """With the first library's remedy that applies."""
        remedy = next(
            each
            for each in REMEDIES
            if each.situation == situation and (not each.calls or self.is_within(each.calls))
        )
        return Reason(reason, cause, remedy.text.format(freed=size(freed_bytes)), freed_bytes)


def _is_data(part: Part) -> bool:
    """Neither the model's nor the optimizer's, even for a moment."""
    is_theirs = part.caller and (
        is_updating(part.caller.stack) or passes_through(part.caller, LOADER_FILES)
    )
    return not (part.role or is_theirs)


def fixed_needs(state: DeviceState) -> Reason | None:
    """What the model and its optimizer need whatever the batch, if that is what does not fit."""
    owners, limit, weights = state.owners, state.limit_bytes, state.bytes_of("parameters")
    data = total(of_largest_holder([part for part in state.parts if _is_data(part)]))
    loading = weights + max(owners.unmoved_bytes, state.requested_bytes)
    if state.is_within(LOADER_FILES) and loading >= data:
        return state.advise(
            "size",
            f"The parameters alone need {size(loading)} or more.{NOT_THE_BATCH}",
            "model",
            loading / 2,
        )
    gradients = max(state.bytes_of("gradients"), owners.trainable_bytes)
    if weights + gradients > limit:
        cause = (
            f"The parameters and their gradients need {size(weights + gradients)}.{NOT_THE_BATCH}"
        )
        return state.advise("size", cause, "model", (weights + gradients) / 2)
    moments = max(state.bytes_of("optimizer"), owners.full_state_bytes)
    is_in_step = is_updating(state.stack) and max(moments, gradients) >= data
    if weights + gradients + moments <= limit and not is_in_step:
        return None
    needs = f"The parameters ({size(weights)}), their gradients ({size(gradients)})"
    needs += f" and the optimizer's state ({size(moments)})"
    if is_in_step and state.bytes_of("optimizer") >= COMPLETE * owners.full_state_bytes > 0:
        cause = f"{needs} fit, but not with the optimizer's working copy.{NOT_THE_BATCH}"
        return state.advise("size", cause, "working copy", gradients)
    return state.advise(
        "size",
        f"{needs} do not fit together.{NOT_THE_BATCH}",
        "optimizer",
        EIGHT_BIT_SAVING * moments,
    )


def largest_need(state: DeviceState, is_peak: bool) -> Reason:
    """In a peak, only what the last iteration has added counts."""
    totals, caller, requested = state.failure.totals, state.failure.caller, state.requested_bytes
    if state.failure.owners is None:
        return PEAK if is_peak else UNSPLIT
    reason: Why = "peak" if is_peak else "size"
    parts = (
        [it for it in state.parts if it.iteration == totals.iteration]
        if is_peak and totals
        else state.parts
    )
    held = of_largest_holder([part for part in parts if not part.role])
    activations = [part for part in parts if part.role == "activations"]
    moments, weights = state.bytes_of("optimizer"), state.bytes_of("parameters", "gradients")
    fixed = 0 if is_peak else max(moments, weights)
    is_in_pass = state.is_within(MODELS.call_files) or bool(caller and caller.is_in_backward)
    is_in_pass |= total(activations) > max(total(held), requested / 2)
    for_passes = total(activations) + requested * is_in_pass
    if not is_in_pass and requested > max(2 * total(held), fixed):
        return state.advise(reason, f"One tensor needs {size(requested)}.", "one tensor", requested)
    if for_passes >= max(total(held), min(BATCH_SHARE * state.limit_bytes, fixed)):
        return _activations(state, reason, activations, for_passes)
    if total(held) >= fixed:
        return _held(state, reason, held)
    left = size(max(state.limit_bytes - moments - weights, 0))
    if moments >= weights / 2:
        cause = f"The model and its optimizer leave only {left} for all else."
        return state.advise("size", cause, "optimizer", EIGHT_BIT_SAVING * moments)
    return state.advise("size", f"The model leaves only {left} for all else.", "model", weights / 2)


def _is_mostly(parts: Sequence[Part], test: Callable[[Caller], object]) -> bool:
    return 2 * total(part for part in parts if part.caller and test(part.caller)) > total(parts)


def _activations(state: DeviceState, reason: Why, parts: Sequence[Part], amount: int) -> Reason:
    owners, totals = state.owners, state.failure.totals
    has_graphs = any(each.has_graph for each in owners.blocks.values())
    is_evaluating = has_graphs and _is_mostly(
        parts, lambda it: it.module_address in owners.evaluating
    )
    if owners.graph_holder and has_many_passes(parts):
        cause = f"The autograd graphs of many forward passes are kept by {owners.graph_holder}."
        return state.advise(
            "peak", cause, "evaluation" if is_evaluating else "graphs", total(parts)
        )
    if is_evaluating:
        cause = "A model in evaluation mode is saving its activations for a backward pass."
        return state.advise(reason, cause, "evaluation", total(parts))
    if reason == "size":
        return state.advise(
            reason, f"One batch's activations need {size(amount)} or more.", "batch", amount / 2
        )
    cause = (
        f"The steps had been fitting, and then {{}} needed {size(amount)} or more for activations."
    )
    if totals and _is_mostly(parts, lambda it: it.first_iteration == totals.iteration):
        return state.advise(reason, cause.format("another phase"), "other phase", amount / 2)
    return state.advise(
        reason, cause.format("one batch"), "longer batch", min(state.surge_bytes, amount)
    )


def _held(state: DeviceState, reason: Why, parts: Sequence[Part]) -> Reason:
    """A model's outputs that pile up came from batches that fitted, whether or not steps were counted."""
    name = parts[0].holder if parts else None
    if (holder := state.owners.holders.get(name or "")) and holder.filled:
        return BUFFER
    subject = f"Tensors in {name} take" if name else "Tensors whose holder was not found take"
    reason = "peak" if _is_mostly(parts, lambda it: it.module_address) else reason
    return state.advise(
        reason, f"{subject} {size(total(parts))} of the device.", "held", total(parts)
    )
