"""From a copy of the heap to the role of each tensor on a device, and the paths that name its holder."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from leakwatch.analysis.heap import choice
from leakwatch.analysis.heap.holders import NUMBERED_KEY, holder_of
from leakwatch.analysis.heap.largest import holders_beneath
from leakwatch.analysis.heap.path_nodes import PathNode, build_nodes
from leakwatch.analysis.heap.survey import MOST_OF_EACH, contents_at, paths_to
from leakwatch.analysis.heap.tracing import Tracing, zeros
from leakwatch.device_memory import GARBAGE, Owned, Owners
from leakwatch.heap import DeviceTensor, Flag, HeapCopy, ObjectType, Seen
from leakwatch.libraries import MODELS
from leakwatch.readings import Holder, Moment
from leakwatch.report import Role

MOST_MODULES = 4000
MOST_PARTS = 200_000  # of one model or optimizer


def _is(names: Collection[str]) -> Callable[[ObjectType], bool]:
    return lambda kind: not set(names).isdisjoint(kind.lineage)


_is_parameter, _is_module = _is(MODELS.parameter_types), _is(MODELS.module_types)
_is_optimizer = _is(MODELS.optimizer_types)


class DeviceSurvey:
    """First `paths`, which are followed through the live heap, and then `owners`."""

    def __init__(self, copy: HeapCopy, device: int, modules: Collection[int]) -> None:
        """`modules` are the addresses of those whose names are wanted."""
        self._tracing = tracing = Tracing(copy, is_final=True)
        tensors = (each for each in copy.device_tensors if each.device == device)
        self._tensors = {tracing.ranks[each.node]: each for each in tensors}
        self._claims: dict[
            int, tuple[Role | None, int | None, int]
        ] = {}  # role, owner's rank, bytes
        self._trainable_bytes = self._full_state_bytes = self._unmoved_bytes = 0
        all_modules = self._ranks_of(_is_module)
        self._claim_for_models(all_modules)
        self._claim_for_optimizers()
        self._others = self._unclaimed()
        beneath = zeros(len(tracing.nodes), "f")
        for address, rank in self._others.items():
            beneath[rank] += self._tensors[rank].bytes * (address not in self._claims)
        tracing.beneath(beneath)
        self._call_depths = self._depths_of_calls()
        graphs = [
            rank
            for rank in sorted(self._tensors)
            if rank < tracing.named_end and self._has_graph(rank)
        ]
        self.paths, self._ranks = paths_to(
            tracing,
            {
                *tracing.largest(beneath, MOST_OF_EACH, 0, tracing.named_end),
                *graphs[:MOST_OF_EACH],
                *(rank for _, rank, _ in self._claims.values() if rank is not None),
                *(rank for rank in all_modules if self._address(rank) in modules),
            },
        )
        named = {
            address: rank for address, rank in self._others.items() if rank < tracing.named_end
        }
        self._contents = contents_at(tracing, self._ranks, named)
        for contents, rank in zip(self._contents, self._ranks, strict=True):
            contents.bytes = beneath[rank]

    def _ranks_of(self, test: Callable[[ObjectType], bool]) -> list[int]:
        tracing = self._tracing
        return sorted(tracing.largest(tracing.weights(test), MOST_MODULES, 0, tracing.named_end))

    def _address(self, rank: int) -> int:
        return int(self._tracing.copy.addresses[self._tracing.nodes[rank]]) % 2**48

    def _has_graph(self, rank: int) -> bool:
        return Flag.HAS_GRAPH in self._tracing.flags_at(rank)

    def _parts(self, owner: int, met: set[int]) -> Iterator[int]:
        """All that it has through containers and modules, whichever path the search has taken there."""
        tracing, waiting = self._tracing, [owner]
        while waiting and len(met) < MOST_PARTS:
            for rank in tracing.referents(waiting.pop(), MOST_PARTS):
                if rank not in met:
                    met.add(rank)
                    yield rank
                    kind = tracing.type_at(rank)
                    if kind.role == "container" or (
                        _is_module(kind) and _is_module(tracing.type_at(owner))
                    ):
                        waiting.append(rank)

    def _claim(self, tensor: DeviceTensor, owner: int | None) -> None:
        self._claims.setdefault(tensor.data, ("parameters", owner, tensor.bytes))
        if tensor.gradient_data:
            self._claims.setdefault(
                tensor.gradient_data, ("gradients", owner, tensor.gradient_bytes)
            )

    def _claim_for_models(self, modules: Sequence[int]) -> None:
        tracing, met = self._tracing, set[int]()
        for model in modules:
            if model not in met:
                met.add(model)
                found = [
                    rank for rank in self._parts(model, met) if _is_parameter(tracing.type_at(rank))
                ]
                for rank in filter(self._tensors.__contains__, found):
                    self._claim(self._tensors[rank], model)
                on_host = (rank for rank in found if Flag.ON_DEVICE not in tracing.flags_at(rank))
                if not self._tensors.keys().isdisjoint(found):
                    self._unmoved_bytes += sum(
                        round(tracing.copy.sizes[tracing.nodes[rank]]) for rank in on_host
                    )
        for rank, tensor in self._tensors.items():
            if _is_parameter(tracing.type_at(rank)) and rank < tracing.named_end:
                self._claim(tensor, None)

    def _claim_for_optimizers(self) -> None:
        met: set[int] = set()
        for optimizer in self._ranks_of(_is_optimizer):
            tensors = [
                self._tensors[rank] for rank in self._parts(optimizer, met) if rank in self._tensors
            ]
            for tensor in tensors:
                if tensor.is_trainable:  # it need be no `Parameter`
                    self._claim(tensor, None)
                self._claims.setdefault(tensor.data, ("optimizer", optimizer, tensor.bytes))
            trainable = sum(
                {each.data: each.bytes for each in tensors if each.is_trainable}.values()
            )
            copies = MODELS.state_copies.get(self._tracing.type_at(optimizer).lineage[0], 0)
            self._trainable_bytes += trainable
            self._full_state_bytes += copies * trainable

    def _unclaimed(self) -> dict[int, int]:
        """The rank of the first tensor that has each of the other blocks."""
        by_rank = sorted(self._tensors.items(), reverse=True)
        return {tensor.data: rank for rank, tensor in by_rank if tensor.data not in self._claims}

    def _depths_of_calls(self) -> dict[int, int]:
        """For each thread that is calling a module, the depth of the outermost such frame."""
        calls = (
            root
            for _, root in self._tracing.copy.roots
            if root.is_local and root.name in MODELS.call_names
        )
        return {root.thread: root.depth for root in sorted(calls, key=lambda root: -root.depth)}

    def _is_within_a_call(self, rank: int) -> bool:
        *_, top = self._tracing.upwards(rank)
        root = self._tracing.roots[self._tracing.nodes[top]]
        return root.is_local and root.depth >= self._call_depths.get(root.thread, root.depth + 1)

    def owners(
        self, look: Sequence[Seen | None], count_graph: Callable[[int], int | None]
    ) -> Owners:
        """`look` is what the paths lead to, and `count_graph` gives the nodes behind a step's tensor."""
        roots = build_nodes(self.paths, self._contents, look)
        nodes = {
            self._ranks[node.step]: node
            for root in roots
            for node in root.below()
            if node.step >= 0
        }
        found = (
            each for root in roots for child in root.children for each in holders_beneath(child)
        )
        alike = _grouped(
            (node for node in found if node.contents.bytes and _has_a_name(node)), choice.name_of
        )
        never = (Moment(0.0), Moment(0.0))
        holders = [
            (holder_of(name, these, {}, never, False), these) for name, these in alike.items()
        ]
        names = {
            address: holder.name
            for holder, these in holders
            for node in these
            for below in node.below()
            for address in below.contents.samples
        }
        models = _grouped(
            (
                nodes[rank]
                for rank in {rank for _, rank, _ in self._claims.values()}
                if rank in nodes
            ),
            _owners_name,
        )
        model_names = {
            self._ranks[node.step]: name for name, these in models.items() for node in these
        }
        blocks = {
            address: Owned(size, role, model_names.get(rank or -1))
            for address, (role, rank, size) in self._claims.items()
        }
        blocks |= dict(self._owned_without_a_claim(names))
        modules = {node.seen.address: node for node in nodes.values() if _is_module(node.type)}
        return Owners(
            blocks,
            {
                name: Holder(name, these[0].type.name, entry_types=these[0].type.lineage)
                for name, these in models.items()
            }
            | {holder.name: holder for holder, _ in holders},
            self._graph_holder(nodes, names, count_graph),
            {address: _module_name(node) for address, node in modules.items()},
            frozenset(address for address, node in modules.items() if _is_evaluating(node)),
            self._trainable_bytes,
            self._full_state_bytes,
            self._unmoved_bytes,
        )

    def _owned_without_a_claim(self, names: Mapping[int, str]) -> Iterator[tuple[int, Owned]]:
        """A tensor that only native code holds, as autograd does those that it saves, has no owner."""
        tracing = self._tracing
        for address, rank in self._others.items():
            size, has_graph = self._tensors[rank].bytes, self._has_graph(rank)
            if rank < tracing.named_end and self._is_within_a_call(rank):
                yield address, Owned(size, "activations", None, has_graph)
            elif rank < tracing.named_end:
                yield address, Owned(size, None, names.get(address), has_graph)
            elif rank >= tracing.garbage_start and tracing.copy.is_whole:
                yield address, Owned(size, None, GARBAGE)

    def _graph_holder(
        self,
        nodes: Mapping[int, PathNode],
        names: Mapping[int, str],
        count_graph: Callable[[int], int | None],
    ) -> str | None:
        """One graph of each holder is counted, and stands for its others."""
        held: dict[str, list[int]] = {}
        for rank, tensor in self._tensors.items():
            is_named = tensor.data in names and rank < self._tracing.named_end
            if is_named and self._has_graph(rank) and not self._is_within_a_call(rank):
                held.setdefault(names[tensor.data], []).append(rank)

        def size(name: str) -> int:
            example = next((nodes[rank] for rank in held[name] if rank in nodes), None)
            return len(held[name]) * ((example and count_graph(example.step)) or 1)

        return max(held, key=size, default=None)


def _grouped(
    nodes: Iterable[PathNode], name_of: Callable[[PathNode], str]
) -> dict[str, list[PathNode]]:
    """By name. Those that differ only in an index are one."""
    alike: dict[str, list[PathNode]] = {}
    for node in nodes:
        alike.setdefault(NUMBERED_KEY.sub("[*]", name_of(node)), []).append(node)
    return {name if len(these) > 1 else name_of(these[0]): these for name, these in alike.items()}


def _has_a_name(node: PathNode) -> bool:
    """Once the stack has unwound, the way to a local is through a traceback, and tells nothing."""
    return all("builtins.traceback" not in each.type.lineage for each in node.path())


def _owners_name(node: PathNode) -> str:
    """A model that is still being built has no name but its class's."""
    name = choice.name_of(node)
    return node.type.name if name.startswith(("self ", "<")) or not _has_a_name(node) else name


def _is_evaluating(module: PathNode) -> bool:
    return module.seen.members is not None and not module.seen.members.numbers.get(
        MODELS.training_flag, True
    )


def _module_name(module: PathNode) -> str:
    """Its path within its model, with the layers of a stack as one, and its class."""
    path = module.path()
    first = next(at for at, node in enumerate(path) if _is_module(node.type))
    keys = (str(node.seen.label) for node in path[first + 1 :] if _is_module(node.type))
    name = ".".join("*" if key.isdecimal() else key for key in keys)
    return f"{name} ({module.type.name})" if name.strip("*.") else module.type.name
