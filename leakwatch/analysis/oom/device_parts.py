"""Each block on a device that ran out, with its role, its holder and whether it was left over."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from leakwatch.libraries import CACHE_FILES, LOADER_FILES, MODELS
from leakwatch.libraries.library import is_within
from leakwatch.model.device_memory import CACHE, WORKSPACE, Caller, Failure, Owned, Owners
from leakwatch.model.readings import Holder
from leakwatch.model.shapes import Shape
from leakwatch.report import Frame, Role

# An optimizer from elsewhere allocates within this many frames of the wrapper that its step gets.
OPTIMIZER_DEPTH = 4
# Views of this share of their storage, or less, are worth copying.
SMALL_VIEW = 0.25


class Part(NamedTuple):
    """One block, with all that is known of it."""

    address: int
    bytes: int
    role: Role | None
    holder: str | None
    caller: Caller | None = None  # None if it is older than the watch
    iteration: int | None = None
    # It is from an earlier iteration, and its line leaves blocks behind in each iteration.
    is_left_over: bool = False
    shape: Shape | None = None
    owned: Owned | None = None

    @property
    def is_a_small_view(self) -> bool:
        viewed = self.owned.viewed_bytes if self.owned else None
        return viewed is not None and viewed <= SMALL_VIEW * self.bytes


def total(parts: Iterable[Part]) -> int:
    return sum(part.bytes for part in parts)


def of_largest_holder(parts: Sequence[Part]) -> list[Part]:
    """Blocks with no known holder count as one holder's."""
    amounts = Counter[str | None]()
    for part in parts:
        amounts[part.holder] += part.bytes
    largest = max(amounts, key=amounts.__getitem__, default=None)
    return [part for part in parts if part.holder == largest]


def passes_through(caller: Caller | None, files: Sequence[str]) -> bool:
    return caller is not None and is_within(caller.stack, files)


def is_updating(stack: Sequence[Frame]) -> bool:
    """Whether this is an optimizer's own work. It may also run a whole pass, through a closure."""
    return is_within(stack[:OPTIMIZER_DEPTH], MODELS.optimizer_files)


def parts_of(failure: Failure) -> list[Part]:
    owners, blocks = failure.owners or Owners(), failure.blocks
    now, recurring = failure.totals.iteration if failure.totals else 0, _recurring_callers(failure)
    has_graphs = any(each.has_graph for each in owners.blocks.values())
    is_in_backward = failure.caller and failure.caller.is_in_backward
    callers = {block.caller for block in blocks.values()} if failure.owners else ()
    known = {each: _use_by_caller(each, has_graphs) for each in callers}
    parts = [
        Part(address, it.bytes, *_role_and_holder(it), shape=it.shape, owned=it)
        for address, it in owners.blocks.items()
        if address not in blocks
    ]
    for address, (size, caller, iteration, shape, is_workspace) in blocks.items():
        owned, is_left_over = owners.blocks.get(address), caller in recurring and iteration < now
        by_caller = (None, WORKSPACE) if is_workspace else known.get(caller, _UNKNOWN)
        role, holder = _role_and_holder(owned, by_caller)
        if is_in_backward and caller.is_in_backward and iteration == now and owned and not role:
            role, holder = "activations", None  # a local of a backward function in Python
        if role == "activations" and address in failure.earlier_blocks:
            holder = owners.failed_pass_holder or holder
        shape = owned.shape if owned and (owned.role == "parameters" or not shape) else shape
        parts.append(
            Part(address, size, role, holder, caller, iteration, is_left_over, shape, owned)
        )
    # What neither the hooks nor a tensor tell of is for the most part what autograd has saved.
    if has_graphs and (owners.failed_pass_holder or not failure.totals):
        unseen = failure.device.allocated_bytes - total(parts)
        parts.append(Part(0, max(unseen, 0), "activations", owners.failed_pass_holder))
    return _with_graph_holder(parts, owners)


_Use = tuple[Role | None, str | None]  # a role and a holder
_UNKNOWN: _Use = (None, None)


def _use_by_caller(caller: Caller, has_graphs: bool) -> _Use:
    """For its blocks that no name leads to."""
    if is_within(caller.stack[:1], MODELS.bucket_files):
        return "gradients", MODELS.buckets_name
    if not has_graphs and passes_through(caller, CACHE_FILES):
        return None, CACHE
    if passes_through(caller, LOADER_FILES) or is_updating(caller.stack):
        return _UNKNOWN
    is_of_a_pass = caller.stack and not is_within(caller.stack[:1], MODELS.buffer_files)
    return ("activations", None) if is_of_a_pass else _UNKNOWN


def _role_and_holder(owned: Owned | None, by_caller: _Use = _UNKNOWN) -> _Use:
    if by_caller[1] == CACHE:
        return by_caller
    if owned:
        return "activations" if owned.has_graph and not owned.role else owned.role, owned.holder
    return by_caller


def _recurring_callers(failure: Failure) -> set[Caller]:
    """Those with live blocks of several iterations, one of which has outlasted a whole later iteration."""
    iterations: dict[Caller, set[int]] = defaultdict(set)
    for block in failure.blocks.values():
        iterations[block.caller].add(block.iteration)
    now = failure.totals.iteration if failure.totals else 0
    return {caller for caller, made in iterations.items() if len(made) > 1 and min(made) < now - 1}


def _repeating_callers(parts: Iterable[Part]) -> dict[Caller, bool]:
    """Each caller that made activations, with whether they are from several iterations or calls."""
    made: dict[Caller, list[Part]] = defaultdict(list)
    for part in parts:
        if part.role == "activations" and part.caller:
            made[part.caller].append(part)

    def repeats(own: list[Part]) -> bool:
        """One operation may make two blocks of a size, as dropout does its result and its mask."""
        sizes = sorted(part.bytes for part in own)
        return any(part.is_left_over for part in own) or (
            len(own) > 2 and 4 * sizes[-3] > sizes[-1]
        )

    return {caller: repeats(own) for caller, own in made.items()}


def has_many_passes(parts: Sequence[Part], owners: Owners) -> bool:
    """One pass repeats a line too, in a loop over its layers, but not most lines in each module.

    In evaluation mode no backward pass frees a graph, so there it is enough that most bytes repeat.
    """
    callers = _repeating_callers(parts)
    repeating = {caller for caller, repeats in callers.items() if repeats and caller.module_address}
    evaluating = {caller for caller in repeating if caller.module_address in owners.evaluating}
    is_most_bytes = 2 * total(it for it in parts if it.caller in evaluating) > total(parts)
    is_most_lines = bool(repeating) and 2 * sum(callers.values()) >= len(callers)
    return bool(owners.graph_holder) and (is_most_lines or is_most_bytes)


def _with_graph_holder(parts: list[Part], owners: Owners) -> list[Part]:
    """One pass's activations belong to the pass, and those of many to whatever keeps their graphs."""
    in_use = [part for part in parts if part.holder not in owners.leftovers]
    callers, are_many = _repeating_callers(in_use), has_many_passes(in_use, owners)

    def holder(part: Part) -> str | None:
        if part.holder in owners.leftovers:
            return part.holder
        kept_in = owners.holders.get(part.holder or "", Holder("", ""))
        if part.is_left_over or (are_many and part.caller and callers[part.caller]):
            return part.holder if kept_in.length else owners.graph_holder
        is_one_of_several = kept_in.length and (kept_in.deep_bytes or 0) > 2 * part.bytes
        return part.holder if is_one_of_several else None

    return [it._replace(holder=holder(it)) if it.role == "activations" else it for it in parts]
