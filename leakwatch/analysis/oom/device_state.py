"""The facts about one failure on a device that its cause and its fixes are drawn from."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from leakwatch.analysis.oom.device_parts import (
    Part,
    has_many_passes,
    is_updating,
    of_largest_holder,
    parts_of,
    passes_through,
    total,
)
from leakwatch.analysis.oom.why import LEAST_STEPS
from leakwatch.libraries import CHUNKED_LOSS_FILES, LOADER_FILES, MODELS, SETTINGS
from leakwatch.libraries.library import is_within
from leakwatch.model.device_memory import CACHE, WORKSPACE, Caller, Failure, Model, Owners
from leakwatch.model.readings import Holder
from leakwatch.model.shapes import Shape
from leakwatch.report import Role

# Inputs that are shorter than this, or images with a shorter side, are not worth cutting.
LEAST_LENGTH = 64
# Tensors below this share of the largest may be tables or masks that the whole batch shares.
SIDE_SHARE = 0.02


def is_mostly(parts: Sequence[Part], test: Callable[[Caller], object]) -> bool:
    return 2 * total(part for part in parts if part.caller and test(part.caller)) > total(parts)


def main_dtype(parts: Iterable[Part]) -> str | None:
    amounts = Counter[str]()
    for part in parts:
        if part.shape:
            amounts[part.shape.dtype] += part.bytes
    return max(amounts, key=amounts.__getitem__, default=None)


class DeviceState:
    def __init__(self, failure: Failure) -> None:
        device, totals = failure.device, failure.totals
        self.failure = failure
        self.owners = failure.owners or Owners()
        self.parts = parts_of(failure)
        # For a small tensor, the allocator tells of the whole segment that it wanted.
        shape = failure.requested_shape
        self.requested_bytes = shape.bytes if shape else failure.requested_bytes or 0
        # How far this iteration went beyond all that had fitted.
        self.survived_bytes = totals.survived_bytes if totals else 0
        self.surge_bytes = device.allocated_bytes + self.requested_bytes - self.survived_bytes
        self.has_stepped = bool(totals and totals.iterations_made >= LEAST_STEPS)
        place = failure.caller or failure.at
        self.stack = place.stack if place else ()
        self.weights = self.of_role("parameters")
        self.weight_shapes = {it.shape.sizes: it.shape for it in self.weights if it.shape}
        self.pool_bytes = sum(sum(it.free_bytes) for it in failure.segments if it.is_for_a_graph)
        self.gap_bytes = device.reserved_bytes - device.allocated_bytes - self.pool_bytes

        self.limit_bytes = self.room_bytes = device.limit_bytes or 0
        self.outside_bytes = 0  # beyond the allocator, if the device is full before any fraction is
        if failure.free_bytes is not None:
            self.room_bytes = min(self.limit_bytes, device.reserved_bytes + failure.free_bytes)
        if self.room_bytes < self.limit_bytes:
            self.limit_bytes = max(device.total_bytes or 0, self.limit_bytes)
            self.outside_bytes = self.limit_bytes - self.room_bytes

    def is_within(self, places: Iterable[str]) -> bool:
        """Whether the allocation that failed was made in one of these."""
        return is_within(self.stack, places)

    def of_role(self, role: Role | None) -> list[Part]:
        return [part for part in self.parts if part.role == role]

    def of_holder(self, *names: str) -> list[Part]:
        return [part for part in self.parts if part.holder in names]

    def setting(self, name: str) -> float | None:
        """None unless the library that has this setting is at work."""
        applies = any(
            it.name == name and (not it.calls or self.is_within(it.calls)) for it in SETTINGS
        )
        return self.owners.settings.get(name) if applies else None

    @cached_property
    def is_in_backward(self) -> bool:
        caller = self.failure.caller
        return caller.is_in_backward if caller else self.is_within(MODELS.backward_files)

    @cached_property
    def is_loading(self) -> bool:
        return self.is_within(LOADER_FILES)

    @cached_property
    def activations(self) -> list[Part]:
        """Those of the present passes, with their inputs. A slice of a data set is no input of its own."""
        return [
            it
            for it in self.parts
            if (it.role == "activations" and it.holder not in self.owners.leftovers)
            or (not it.role and it.owned and it.owned.is_input and not it.is_a_small_view)
        ]

    @cached_property
    def half_activations(self) -> list[Part]:
        return [it for it in self.activations if it.shape and "float16" in it.shape.dtype]

    @cached_property
    def data(self) -> list[Part]:
        """What is neither the model's, the optimizer's nor a pass's, even for a moment."""
        of_pass = {part.address for part in self.activations}
        return [
            it
            for it in self.of_role(None)
            if it.address not in of_pass
            and it.holder != CACHE
            and not (it.caller and not it.holder and is_updating(it.caller.stack))
        ]

    @cached_property
    def largest_data(self) -> list[Part]:
        spoken_for = (*self.owners.leftovers, WORKSPACE)
        return of_largest_holder([it for it in self.data if it.holder not in spoken_for])

    @cached_property
    def buffer(self) -> Holder | None:
        """The largest holder of data, if it has a capacity that it has yet to reach."""
        name = self.largest_data[0].holder if self.largest_data else None
        holder = self.owners.holders.get(name or "")
        return holder if holder and holder.filled else None

    @property
    def full_data_bytes(self) -> float:
        return total(self.largest_data) / ((self.buffer and self.buffer.filled) or 1)

    @cached_property
    def is_in_pass(self) -> bool:
        """Whether the request was for a forward or a backward pass, or for its loss."""
        if self.is_in_backward or self.is_within(MODELS.call_files):
            return not self.is_loading
        is_large = total(self.activations) > max(total(self.largest_data), self.requested_bytes / 2)
        return is_large and not is_updating(self.stack) and not self.is_loading

    @cached_property
    def has_graphs(self) -> bool:
        leftovers = self.owners.leftovers
        blocks = self.owners.blocks.values()
        is_seen = any(it.has_graph and it.holder not in leftovers for it in blocks)
        return is_seen or self.is_in_backward or self.is_compiled_training

    @cached_property
    def is_compiled_training(self) -> bool:
        """Its tensors get their graph only once the whole of it has run."""
        return self.is_within(MODELS.compiled_training_files)

    @cached_property
    def has_many_passes(self) -> bool:
        return has_many_passes(self.activations, self.owners)

    @cached_property
    def is_evaluating(self) -> bool:
        return is_mostly(self.activations, lambda it: it.module_address in self.owners.evaluating)

    @cached_property
    def is_another_phase(self) -> bool:
        """Whether steps have been made, and none of them ran this pass's code."""
        totals = self.failure.totals
        # Compiling runs backward passes on pretended tensors, which are no steps.
        is_first_pass = self.is_compiled_training and not self.of_role("optimizer")
        if not totals or not totals.iterations_made or is_first_pass:
            return False
        return is_mostly(self.activations, lambda it: it.first_iteration == totals.iteration)

    def model_of(self, caller: Caller | None) -> Model | None:
        place = self.owners.places.get(caller.module_address) if caller else None
        return self.owners.models[place.model] if place else None

    @cached_property
    def model(self) -> Model | None:
        """The one that was running or, after its call, that made the most activations."""
        largest_first = sorted(self.activations, key=lambda part: -part.bytes)
        callers = (self.failure.caller, *(part.caller for part in largest_first))
        return next(filter(None, map(self.model_of, callers)), None)

    @cached_property
    def needless_graphs(self) -> list[Part]:
        """Activations that a model in evaluation mode saves for a backward pass that will not come.

        A model with frozen weights is left out: it has a graph only if gradients must flow through it.
        """
        if self.is_in_backward or not self.has_graphs:
            return []
        if self.is_evaluating and (self.is_another_phase or self.has_many_passes):
            return self.activations
        has_trained = self.owners.optimizers or self.of_role("gradients")
        if self.has_many_passes and not has_trained:
            return self.activations
        needless = [
            it
            for it in self.activations
            if it.caller and it.caller.module_address in self.owners.evaluating
            if (model := self.model_of(it.caller)) and model.is_trainable and not model.is_updated
        ]
        is_all = needless and not self.owners.optimizers and self.is_evaluating
        return self.activations if is_all else needless

    @cached_property
    def is_training(self) -> bool:
        """Whether a backward pass follows the present forward pass."""
        return self.has_graphs and self.needless_graphs is not self.activations

    @cached_property
    def is_checkpointing(self) -> bool:
        callers = {self.failure.caller, *(part.caller for part in self.activations)}
        is_set = bool(self.setting("checkpointing")) and not self.is_evaluating
        return is_set or any(passes_through(each, MODELS.checkpoint_files) for each in callers)

    @cached_property
    def chunks_its_loss(self) -> bool:
        callers = {self.failure.caller, *(part.caller for part in self.activations)}
        is_seen = any(passes_through(each, CHUNKED_LOSS_FILES) for each in callers)
        return is_seen or bool(self.setting("chunked loss"))

    @cached_property
    def input(self) -> Shape | None:
        """The model's first input or, once its call has ended, a tensor that begins with the batch."""
        if given := [each for each in self.owners.inputs if len(each.sizes) > 1]:
            return given[0]
        shapes = [it.shape for it in self.activations if it.shape and len(it.shape.sizes) > 1]
        least = SIDE_SHARE * max((each.bytes for each in shapes), default=0)
        shapes = [it for it in shapes if it.sizes not in self.weight_shapes and it.bytes >= least]
        batch = math.gcd(*(each.sizes[0] for each in shapes))
        # Attention's tensors have more dimensions than a sequence has, and look like images.
        with_batch = (each for each in shapes if each.sizes[0] == batch)
        return min(with_batch, key=lambda it: (len(it.sizes) == 2, len(it.sizes)), default=None)

    @cached_property
    def batch_size(self) -> int | None:
        if stated := self.setting("evaluation batch") or self.setting("training batch"):
            return int(stated)
        if self.input is None or self._is_mostly_pairs_of(self.input.sizes[0]):
            return None
        # Guidance runs each image twice, with its prompt and without.
        half = (1, *self.input.sizes[1:])
        halves = (it for it in self.owners.blocks.values() if it.shape and it.shape.sizes == half)
        return 1 if self.input.sizes[0] == 2 and any(halves) else self.input.sizes[0]

    def _is_mostly_pairs_of(self, rows: int) -> bool:
        """Rows that all meet each other, as the nodes of one graph may, cannot be run in batches."""
        if rows < LEAST_LENGTH or any(rows in each for each in self.weight_shapes):
            return False
        leading = ((it, it.shape.sizes[:2]) for it in self.activations if it.shape)
        pairs = (it for it, sizes in leading if sizes == (rows, rows) or sizes[:1] == (rows**2,))
        return self.length != rows and 2 * total(pairs) > total(self.activations)

    @cached_property
    def length(self) -> int | None:
        """Of the sequences: tokens, or frames of features."""
        if self.input is None:
            return None
        sizes, is_tokens = self.input.sizes, "int" in self.input.dtype
        if len(sizes) != (2 if is_tokens else 3):
            return None
        # A waveform has its channels first.
        length = sizes[1] if sizes[1] >= LEAST_LENGTH or is_tokens else sizes[-1]
        is_width = length != sizes[1] and any(length in each for each in self.weight_shapes)
        return length if length >= LEAST_LENGTH and not is_width else None

    @cached_property
    def side(self) -> int | None:
        """The longest of an image's or a volume's."""
        sides = self.input.sizes[2:] if self.input else ()
        return max(sides) if len(sides) > 1 and max(sides) >= LEAST_LENGTH else None

    @cached_property
    def options(self) -> tuple[tuple[str, str], ...]:
        """Those whose state is known."""
        weights, halves = main_dtype(self.weights), main_dtype(self.half_activations)
        precision = weights and f"{weights} weights"
        if precision and halves not in (None, weights):
            precision += f", mixed with {halves}"
        checkpointing = "on" if self.is_checkpointing else "off"
        if self.setting("checkpointing") and not self.is_checkpointing:
            checkpointing = "set, but idle in evaluation mode"
        optimizers = dict.fromkeys(
            "fused " * bool(it.settings.get("fused")) + it.type.rpartition(".")[2]
            for it in self.owners.optimizers
        )
        is_seen = self.is_training and self.is_in_pass and self.failure.totals
        states = {
            "precision": precision,
            "batch": str(self.batch_size or ""),
            "checkpointing": checkpointing if is_seen else None,
            "loss": "in chunks" if self.chunks_its_loss else None,
            "optimizer": " and ".join(optimizers),
            "allocator": self.failure.allocator,
        }
        return tuple((name, state) for name, state in states.items() if state)
