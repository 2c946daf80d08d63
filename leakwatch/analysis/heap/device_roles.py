"""Which of a device's tensors in a copy of the heap are a model's or an optimizer's."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from leakwatch.analysis.heap.tree import HeapTree
from leakwatch.libraries import MODELS
from leakwatch.model.heap import DeviceTensor, Flag, ObjectType
from leakwatch.report import Role

MOST_MODULES = 4000
MOST_PARTS = 200_000  # of all models, and of all optimizers


def _is(names: Collection[str]) -> Callable[[ObjectType], bool]:
    return lambda kind: not set(names).isdisjoint(kind.lineage)


is_module = _is(MODELS.module_types)
_is_parameter, _is_optimizer = _is(MODELS.parameter_types), _is(MODELS.optimizer_types)


class Claim(NamedTuple):
    role: Role
    owner: int | None  # the rank of its model or optimizer
    bytes: int


class Roles:
    def __init__(self, tree: HeapTree, tensors: Mapping[int, DeviceTensor]) -> None:
        """`tensors` are those on the device, by rank."""
        self._tree, self._tensors = tree, tensors
        self.claims: dict[int, Claim] = {}  # by the block's address
        self.modules = self._ranks_of(is_module)
        self.trainable_bytes = self.full_state_bytes = self.unmoved_bytes = 0  # as in `Owners`
        met: set[int] = set()
        for module in self.modules:  # a model comes before its layers
            if module not in met:
                self._claim_for_model(module, met)
        for rank, tensor in tensors.items():
            if _is_parameter(tree.type_at(rank)) and rank < tree.named_end:
                self._claim_parameter(tensor, None)
        met = set()
        for optimizer in self._ranks_of(_is_optimizer):
            self._claim_for_optimizer(optimizer, met)

    def _ranks_of(self, test: Callable[[ObjectType], bool]) -> list[int]:
        tree = self._tree
        return sorted(tree.largest(tree.weights(test), MOST_MODULES, 0, tree.named_end))

    def _parts(self, owner: int, met: set[int]) -> Iterator[int]:
        """All that it has through containers and layers, whichever path the search has taken there."""
        tree, waiting = self._tree, [owner]
        has_layers = is_module(tree.type_at(owner))
        met.add(owner)
        while waiting and len(met) < MOST_PARTS:
            for rank in tree.referents(waiting.pop(), MOST_PARTS):
                if rank not in met:
                    met.add(rank)
                    yield rank
                    kind = tree.type_at(rank)
                    if kind.role == "container" or (has_layers and is_module(kind)):
                        waiting.append(rank)

    def _claim_parameter(self, tensor: DeviceTensor, owner: int | None) -> None:
        self.claims.setdefault(tensor.data, Claim("parameters", owner, tensor.bytes))
        if tensor.gradient_data:
            gradient = Claim("gradients", owner, tensor.gradient_bytes)
            self.claims.setdefault(tensor.gradient_data, gradient)

    def _claim_for_model(self, model: int, met: set[int]) -> None:
        tree = self._tree
        found = [rank for rank in self._parts(model, met) if _is_parameter(tree.type_at(rank))]
        here = [self._tensors[rank] for rank in found if rank in self._tensors]
        for tensor in here:
            self._claim_parameter(tensor, model)
        for rank in found if here else ():
            if Flag.ON_DEVICE not in tree.flags_at(rank):
                self.unmoved_bytes += round(tree.copy.sizes[tree.nodes[rank]])

    def _claim_for_optimizer(self, optimizer: int, met: set[int]) -> None:
        trainable: dict[int, int] = {}
        for tensor in filter(None, map(self._tensors.get, self._parts(optimizer, met))):
            if tensor.is_trainable:  # it need be no `Parameter`
                self._claim_parameter(tensor, None)
                trainable[tensor.data] = tensor.bytes
            self.claims.setdefault(tensor.data, Claim("optimizer", optimizer, tensor.bytes))
        copies = MODELS.state_copies.get(self._tree.type_at(optimizer).lineage[0], 0)
        self.trainable_bytes += sum(trainable.values())
        self.full_state_bytes += copies * sum(trainable.values())
