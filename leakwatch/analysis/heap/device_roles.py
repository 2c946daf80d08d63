"""Which of a device's tensors in a copy of the heap are a model's or an optimizer's."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from leakwatch.analysis.heap.tree import HeapTree
from leakwatch.libraries import MODELS
from leakwatch.model.heap import DeviceTensor, Flag, ObjectType
from leakwatch.model.shapes import Shape
from leakwatch.report import Role

MOST_MODULES = 4000
MOST_PARTS = 200_000  # of all models, and of all optimizers


def is_one_of(names: Collection[str]) -> Callable[[ObjectType], bool]:
    return lambda kind: not set(names).isdisjoint(kind.lineage)


is_module = is_one_of(MODELS.module_types)
_is_parameter, is_optimizer = is_one_of(MODELS.parameter_types), is_one_of(MODELS.optimizer_types)


def ranks_of(tree: HeapTree, test: Callable[[ObjectType], bool], end: int) -> list[int]:
    return sorted(tree.largest(tree.weights(test), MOST_MODULES, 0, end))


class Claim(NamedTuple):
    role: Role
    owner: int | None  # the rank of its model or optimizer
    bytes: int
    shape: Shape | None


class Roles:
    def __init__(self, tree: HeapTree, tensors: Mapping[int, DeviceTensor]) -> None:
        """`tensors` are those for the device, by rank."""
        self._tree, self._tensors = tree, tensors
        self._ranks = {tensor.identity: rank for rank, tensor in tensors.items()}
        self.claims: dict[int, Claim] = {}  # by the block's address
        self.modules = ranks_of(tree, is_module, tree.named_end)
        self.trainable: set[int] = set()  # the blocks of parameters that get a gradient
        self.updated: set[int] = set()  # those of them that an optimizer has
        self.optimizers: dict[int, list[DeviceTensor]] = {}  # what each updates, by its rank
        self.unmoved_bytes = 0  # as in `Owners`
        met: set[int] = set()
        for module in self.modules:  # a model comes before its layers
            if module not in met:
                self._claim_for_model(module, met)
        for rank in tensors:
            if _is_parameter(tree.type_at(rank)) and rank < tree.named_end:
                self._claim_parameter(rank, None)
        met = set()
        for optimizer in ranks_of(tree, is_optimizer, tree.named_end):
            self._claim_for_optimizer(optimizer, met)

    def _with_memory(self, rank: int | None) -> list[DeviceTensor]:
        """The tensor itself or, if it only wraps others, those."""
        if rank is None or rank not in self._tensors:
            return []
        ranks = [rank] if self._tensors[rank].data else self._tree.within_containers(rank)
        return [it for it in map(self._tensors.get, ranks) if it and it.data]

    def _is_weight(self, rank: int) -> bool:
        """A wrapper that is made a parameter keeps its own class."""
        is_wrapper = rank in self._tensors and not self._tensors[rank].data
        return is_wrapper or _is_parameter(self._tree.type_at(rank))

    def weights_behind(self, rank: int) -> list[DeviceTensor]:
        """For one of a module's members."""
        return self._with_memory(rank) if rank in self._tensors and self._is_weight(rank) else []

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

    def _claim(self, rank: int | None, role: Role, owner: int | None) -> None:
        for each in self._with_memory(rank):
            self.claims.setdefault(each.data, Claim(role, owner, each.bytes, each.shape))

    def _claim_parameter(self, rank: int, owner: int | None) -> None:
        tensor = self._tensors[rank]
        self._claim(rank, "parameters", owner)
        if tensor.is_trainable:
            self.trainable.update(each.data for each in self._with_memory(rank))
        if tensor.gradient_data:
            gradient = Claim("gradients", owner, tensor.gradient_bytes, tensor.shape)
            self.claims.setdefault(tensor.gradient_data, gradient)
        else:
            self._claim(self._ranks.get(tensor.gradient_identity), "gradients", owner)

    def _claim_for_model(self, model: int, met: set[int]) -> None:
        tree = self._tree
        found = list(filter(self._is_weight, self._parts(model, met)))
        here = [rank for rank in found if rank in self._tensors]
        for rank in here:
            self._claim_parameter(rank, model)
        for rank in found if here else ():
            if rank not in self._tensors and Flag.ON_DEVICE not in tree.flags_at(rank):
                self.unmoved_bytes += round(tree.copy.sizes[tree.nodes[rank]])

    def _claim_for_optimizer(self, optimizer: int, met: set[int]) -> None:
        updated: dict[int, DeviceTensor] = {}
        for rank in filter(self._tensors.__contains__, self._parts(optimizer, met)):
            if self._tensors[rank].is_trainable:  # it need be no `Parameter`
                self._claim_parameter(rank, None)
                updated |= {each.data: each for each in self._with_memory(rank)}
            self._claim(rank, "optimizer", optimizer)
        if updated:
            self.updated.update(updated)
            self.optimizers[optimizer] = list(updated.values())
