"""Why an allocation on a device failed, what to change, and how much that would free."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from leakwatch.analysis import why
from leakwatch.analysis.causes import cause_of_holding
from leakwatch.analysis.device_uses import (
    Part,
    has_many_passes,
    parts_of,
    passes_through,
    pins_of,
    uses_of,
)
from leakwatch.analysis.uses import OTHERS
from leakwatch.device_memory import GARBAGE, Failure, Owners
from leakwatch.libraries import LIBRARIES, LOADER_FILES, MODELS
from leakwatch.libraries.library import Situation, is_within
from leakwatch.report import Finding, OutOfMemory, Use, Why
from leakwatch.units import size

# With less than this share of the limit cached and unused, the run would soon have failed anyway.
FRAGMENTED_SHARE = 0.1
# Activations with this share of the limit are worth a smaller batch, which is the easiest change.
BATCH_SHARE = 0.2
# An optimizer whose state has this share of its full size has made all of it.
COMPLETE = 0.95
NO_USE = " A smaller batch will not help."
_REMEDIES = [remedy for library in LIBRARIES for remedy in library.remedies]


class _Reason(NamedTuple):
    why: Why
    cause: str
    fix: str
    freed_bytes: float | None = None


def may_be_fragmented(failure: Failure) -> bool:
    device, requested = failure.device, failure.requested_bytes or 0
    unused, limit = device.reserved_bytes - device.allocated_bytes, device.limit_bytes or 0
    room = limit - device.reserved_bytes
    room = room if failure.free_bytes is None else min(room, failure.free_bytes)
    return unused >= FRAGMENTED_SHARE * limit and unused + room >= requested


def explain_failure(
    failure: Failure, steps_made: int = 0, findings: Sequence[Finding] = ()
) -> OutOfMemory:
    """The steps and the findings stand in for the books where there are none."""
    state = _State(failure, steps_made)
    reason = (
        state.leak(findings) or state.gathering() or state.neighbours() or state.fragmentation()
    )
    reason = reason or state.fixed_needs() or state.largest_need()
    device, pins = failure.device, pins_of(failure) if reason.why == "fragmentation" else {}
    uses = uses_of(failure, state.parts, reason.why == "leak", pins)
    others = state.others_bytes * (reason.why == "neighbours")
    if others:
        uses = (
            *sorted([Use(others, holder=OTHERS), *uses[:-1]], key=lambda use: -use.bytes),
            uses[-1],
        )
    evidence = "The allocator refused this request, and the error ended the run."
    if failure.has_unwound:
        evidence = (
            "The run ended with this error. The sizes were measured after the stack had unwound."
        )
    if not failure.book:
        evidence += " Without the allocator's hooks, a fast leak cannot be told from a peak."
    return OutOfMemory(
        "gpu",
        reason.why,
        device.name,
        time=failure.time,
        requested=failure.requested_bytes,
        used=sum(use.bytes for use in uses),
        limit=device.limit_bytes,
        limit_source=device.limit_source,
        at=failure.at,
        uses=uses,
        evidence=evidence,
        cause=reason.cause,
        fix=reason.fix,
        frees=None if reason.freed_bytes is None else round(reason.freed_bytes),
    )


class _State:
    """Each method gives its reason, or None if that is not it."""

    def __init__(self, failure: Failure, steps_made: int) -> None:
        self._failure, book = failure, failure.book
        self._owners = failure.owners or Owners()
        self.parts = parts_of(failure)
        self._limit, self._requested = failure.device.limit_bytes or 0, failure.requested_bytes or 0
        self._stack = (
            failure.maker.stack if failure.maker else failure.at.stack if failure.at else ()
        )
        self._has_stepped = (book.turns_made if book else steps_made) >= why.LEAST_STEPS
        self._surge = (
            failure.device.allocated_bytes + self._requested - (book.survived_bytes if book else 0)
        )
        self._roles = Counter[str | None]()
        for part in self.parts:
            self._roles[part.role] += part.bytes

    @property
    def others_bytes(self) -> int:
        """What is neither free nor the allocator's. The driver says no more than that it has none left."""
        free = self._failure.free_bytes
        free = free if free is not None else self._requested
        return max(self._limit - free - self._failure.device.reserved_bytes, 0)

    def _is_in(self, files: Sequence[str]) -> bool:
        return is_within(self._stack, files)

    def _advise(self, reason: Why, cause: str, situation: Situation, freed: float) -> _Reason:
        remedy = next(
            each
            for each in _REMEDIES
            if each.situation == situation and (not each.calls or self._is_in(each.calls))
        )
        return _Reason(reason, cause, remedy.text.format(freed=size(freed)), freed)

    def _largest_holder(self, parts: Sequence[Part]) -> tuple[str | None, int]:
        amounts = Counter[str | None]()
        for part in parts:
            amounts[part.holder] += part.bytes
        return next(iter(amounts.most_common(1)), (None, 0))

    def leak(self, findings: Sequence[Finding]) -> _Reason | None:
        book, name = self._failure.book, self._failure.device.name
        if book is None:
            leaks = (
                each
                for each in findings
                if each.verdict == "leak" and each.device == name and each.active
            )
            return next(
                (_Reason("leak", it.cause or "", it.fix or "", it.size) for it in leaks), None
            )
        gained = max(
            why.gained_with_steps(it, self._surge)
            for it in (book.latest_floors, book.spread_floors)
        )
        # One tensor that is replaced by a longer one each time has only its last turn.
        replaced = [it for it in self.parts if not it.role and it.turn and it.turn >= book.turn - 1]
        kept = max(
            ([it for it in self.parts if it.is_left_over], replaced),
            key=lambda these: sum(it.bytes for it in these),
        )
        leaked = min(gained, sum(part.bytes for part in kept))
        step_bytes = (
            self._surge if kept is not replaced else min(self._surge, self._surge - self._requested)
        )
        if not self._has_stepped or leaked < max(step_bytes, why.LEAST_SHARE * self._limit):
            return None
        holder_name, freed = self._largest_holder(kept)
        self.parts = [
            it._replace(is_left_over=True)
            if kept is replaced and it.holder == holder_name and it in kept
            else it
            for it in self.parts
        ]
        holder = self._owners.holders.get(holder_name or "")
        if holder and holder.filled:
            return _Reason(*why.BUFFER)
        cause, fix = cause_of_holding(holder, holder_name == GARBAGE, freed)
        return _Reason("leak", cause, f"{fix} That frees about {size(freed)}.", freed)

    def gathering(self) -> _Reason | None:
        """A library that is known to gather a whole evaluation's outputs."""
        for remedy in _REMEDIES:
            if remedy.situation == "gathering":
                makers = {part.maker for part in self.parts if part.maker}
                makers = {maker for maker in makers if passes_through(maker, remedy.calls)}
                gathered = sum(part.bytes for part in self.parts if part.maker in makers)
                gathered += self._requested * self._is_in(remedy.calls)
                if gathered > max(self._roles["activations"], why.LEAST_SHARE * self._limit):
                    cause = "An evaluation gathers every batch's outputs on the device, and copies them all each time."
                    return _Reason(
                        "peak", cause, remedy.text.format(freed=size(gathered)), gathered
                    )
        return None

    def neighbours(self) -> _Reason | None:
        needed = self._failure.device.allocated_bytes + self._requested
        if self.others_bytes <= self._limit / 2 or needed > self._limit:
            return None
        cause = f"{size(self.others_bytes)} of the device is taken by other processes, or by other libraries in this one."
        return _Reason(
            "neighbours",
            cause,
            "See them with `nvidia-smi`, and end them or use another device.",
            self.others_bytes,
        )

    def fragmentation(self) -> _Reason | None:
        if not may_be_fragmented(self._failure):
            return None
        device, pins = self._failure.device, pins_of(self._failure)
        unused = device.reserved_bytes - device.allocated_bytes
        pieces = [piece for segment in self._failure.segments for piece in segment.free_bytes]
        cause = f"The allocator has {size(unused)} free"
        cause += (
            f", but in {len(pieces):,} pieces of {size(max(pieces))} at most."
            if pieces
            else ", but could not use it."
        )
        holder, pinned = self._largest_holder(
            [it._replace(bytes=round(pins.get(it.address, 0))) for it in self.parts]
        )
        if holder and pinned:
            cause += f" Tensors in {holder} lie among {size(pinned)} of that, and keep it from being joined."
        return self._advise("fragmentation", cause, "fragmentation", unused)

    def fixed_needs(self) -> _Reason | None:
        """What the model and its optimizer need, whatever the batch."""
        owners, roles = self._owners, self._roles
        weights = roles["parameters"] + owners.unmoved_bytes * self._is_in(LOADER_FILES)
        data = self._largest_holder(
            [
                it
                for it in self.parts
                if not it.role
                and not passes_through(it.maker, (*MODELS.optimizer_files, *LOADER_FILES))
            ]
        )[1]
        if self._is_in(LOADER_FILES) and max(weights, self._requested) >= data:
            weights = max(weights, roles["parameters"] + self._requested)
            cause = f"The parameters alone need {size(weights)} or more.{NO_USE}"
            return self._advise("size", cause, "model", weights / 2)
        gradients, state = (
            max(roles["gradients"], owners.trainable_bytes),
            max(roles["optimizer"], owners.full_state_bytes),
        )
        is_stepping = self._is_in(MODELS.optimizer_files)
        if weights + gradients > self._limit:
            cause = f"The parameters and their gradients need {size(weights + gradients)}.{NO_USE}"
            return self._advise("size", cause, "model", (weights + gradients) / 2)
        if weights + gradients + state <= self._limit and not (
            is_stepping and max(state, gradients) >= data
        ):
            return None
        cause = f"The parameters ({size(weights)}), their gradients ({size(gradients)}) and the optimizer's state ({size(state)})"
        if is_stepping and roles["optimizer"] >= COMPLETE * owners.full_state_bytes > 0:
            cause += f" fit, but not with the optimizer's working copy.{NO_USE}"
            return self._advise("size", cause, "working copy", gradients)
        return self._advise(
            "size", f"{cause} do not fit together.{NO_USE}", "optimizer", 0.75 * state
        )

    def largest_need(self) -> _Reason:
        """After steps that fitted, only what this one has added counts."""
        book, maker = self._failure.book, self._failure.maker
        is_peak = self._has_stepped and self._surge >= why.LEAST_SHARE * self._limit
        parts = [
            it for it in self.parts if not (is_peak and book) or (book and it.turn == book.turn)
        ]
        holder, held = self._largest_holder([part for part in parts if not part.role])
        activations = sum(part.bytes for part in parts if part.role == "activations")
        is_in_pass = (
            activations > held
            or self._is_in(MODELS.call_files)
            or bool(maker and maker.is_in_backward)
        )
        reason: Why = "peak" if is_peak else "size"
        activations += self._requested * is_in_pass
        state, weights = (
            self._roles["optimizer"],
            self._roles["parameters"] + self._roles["gradients"],
        )
        if not is_in_pass and self._requested > max(held, 0 if is_peak else max(state, weights)):
            return _Reason(
                reason,
                f"One tensor needs {size(self._requested)}.",
                "Check the shape and type of what this line makes. If they are right, make it in pieces.",
                self._requested,
            )
        if activations >= held and (
            is_peak or activations >= min(BATCH_SHARE * self._limit, max(state, weights))
        ):
            return self._activations(reason, parts, activations)
        if is_peak or held >= max(state, weights):
            return self._held(
                reason,
                [part for part in parts if not part.role and part.holder == holder],
                holder,
                held,
            )
        left = size(max(self._limit - state - weights, 0))
        cause = f"The model{' and its optimizer leave' if state else ' leaves'} only {left} for all else."
        if state >= weights / 2:
            return self._advise("size", cause, "optimizer", 0.75 * state)
        return self._advise("size", cause, "model", weights / 2)

    def _activations(self, reason: Why, parts: Sequence[Part], amount: int) -> _Reason:
        owners, book = self._owners, self._failure.book
        made = [
            (part.maker, part.bytes) for part in parts if part.role == "activations" and part.maker
        ]

        def is_most(chosen: Sequence[int]) -> bool:
            return 2 * sum(chosen) > sum(size for _, size in made) > 0

        has_graphs = any(each.has_graph for each in owners.blocks.values())
        is_evaluating = has_graphs and is_most(
            [size for it, size in made if it.module_address in owners.evaluating]
        )
        if has_graphs and has_many_passes(parts):
            keeper = f"{owners.graph_holder} keeps" if owners.graph_holder else "Something keeps"
            cause = (
                f"{keeper} the autograd graphs of many forward passes, with all their activations."
            )
            return self._advise(
                "peak" if is_evaluating else reason,
                cause,
                "evaluation" if is_evaluating else "graphs",
                amount,
            )
        if is_evaluating:
            cause = "A model in evaluation mode saves its activations for a backward pass."
            return self._advise(reason, cause, "evaluation", amount - self._requested)
        if reason == "size":
            return self._advise(
                reason, f"One batch's activations need {size(amount)} or more.", "batch", amount / 2
            )
        if book and is_most([size for it, size in made if it.first_turn == book.turn]):
            cause = f"The steps had been fitting, and then another phase needed {size(amount)} or more for one batch."
            return self._advise(reason, cause, "other phase", amount / 2)
        cause = f"The steps had been fitting, and then one batch needed {size(amount)} or more for its activations."
        return self._advise(reason, cause, "longer batch", min(self._surge, amount))

    def _held(self, reason: Why, parts: Sequence[Part], holder: str | None, amount: int) -> _Reason:
        known = self._owners.holders.get(holder or "")
        if known and known.filled:
            return _Reason(*why.BUFFER)
        are_outputs = (
            2 * sum(it.bytes for it in parts if it.maker and it.maker.module_address) > amount
        )
        subject = f"{holder} keeps" if holder else "Tensors whose holder was not found take"
        return self._advise(
            "peak" if are_outputs else reason,
            f"{subject} {size(amount)} on the device.",
            "held",
            amount,
        )
