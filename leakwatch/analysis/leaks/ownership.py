"""Which of the growing containers in the heap holds a line's memory."""

from __future__ import annotations

import re

from leakwatch.analysis.leaks.metrics import LEAST_BYTES
from leakwatch.analysis.leaks.trace import Suspect
from leakwatch.libraries import ARRAY_TYPES, GRAPH_BINARIES, LIBRARIES, MODEL_TYPES
from leakwatch.model.readings import MIB, ORDINARY, Blocks, Holder, Inspection, Line
from leakwatch.report import Site

# Holders get a whole line once this share of its samples is found in them. The other samples are
# taken to be inner parts of their entries, which the heap copy cannot match.
LEAST_FOUND = 0.15
# Any line may leave this much garbage between two collections.
LEAST_GARBAGE_BYTES = MIB // 2


def is_garbage(line: Line, inspection: Inspection) -> bool:
    """Whether a line's memory is garbage. Its native memory is assumed to go with its objects."""
    blocks = inspection.blocks.get(line, Blocks())
    # A stale pointer in some garbage can lead to a few of the blocks that a container keeps.
    may_grow = (it for it in inspection.holders if it.grew is not False)
    if sum(it.shares.get(line, 0) for it in may_grow) > blocks.garbage_bytes:
        return False
    mostly_garbage = blocks.garbage_bytes > max(blocks.object_bytes / 2, LEAST_GARBAGE_BYTES)
    return mostly_garbage or blocks.garbage_bytes > LEAST_FOUND * blocks.bytes


def holders_of(line: Line, suspect: Suspect, inspection: Inspection) -> list[tuple[Holder, float]]:
    """The holders of a line's memory, each with its share of the line."""
    blocks = inspection.blocks.get(line, Blocks())
    if is_garbage(line, inspection):
        return []
    # Compiling fills dozens of capped caches. Only one that the user's code names may bound the line.
    compiles = any(it.line == line and it.warm_up != ORDINARY for it in suspect.sources)
    holders = [
        it
        for it in inspection.holders
        if not (compiles and it.filled) or _is_named_at(it, line, inspection)
    ]
    indirect = [each for each in holders if _owns_indirectly(each, line, suspect, inspection)]
    found = [each for each in holders if each.shares.get(line)]
    # What is compiled for a model is cached under a weak key, so the model keeps it.
    if compiles and (of_models := list(filter(_gathers_models, found))):
        return _with_shares(of_models, line)
    # A library's variable may be its registry of the objects that a growing container keeps open.
    is_librarys = blocks.is_lost or (blocks.is_kept_by_a_variable and not indirect)
    # A graph's head is replaced at each step, so a scan finds only stale pointers to it.
    if is_librarys and not (suspect.metric.is_count or any(each.has_graph for each in indirect)):
        return []
    # A variable may name the newest entry of the container that has the others.
    in_containers = sum(each.shares[line] for each in found if not each.is_native_container)
    if in_containers > LEAST_FOUND * blocks.bytes or any(each.grew for each in indirect):
        found = [each for each in found if not each.is_native_container]
    growing = [holder for holder in found if holder.grew is not False and holder.filled != 1]
    weight = sum(holder.shares[line] for holder in found)
    cut_short = not inspection.complete and blocks.object_bytes > blocks.native_bytes
    if weight < LEAST_FOUND * blocks.bytes and not cut_short:
        found = growing = [
            each
            for each in growing
            if each.owns_native and not each.is_native_container
            if _has_objects_of(each, line, inspection)
        ]
    if suspect.metric.is_count:
        # Handles take few bytes, so which of their containers got a sample is a matter of chance.
        possible = [holder for holder in growing if holder.grew] + indirect
        named = [holder for holder in possible if _is_named_at(holder, line, inspection)]
        # A thread or process stays alive by running, not because some registry refers to it.
        others = possible * (suspect.metric.kind == "descriptors")
        return [(holder, 1.0) for holder in (named or others)[:1]]
    if chosen := growing or found:
        return _with_shares(chosen, line)
    return (
        [(max(indirect, key=lambda each: (each.has_graph, each.length or 0)), 1.0)]
        if indirect
        else []
    )


def _with_shares(holders: list[Holder], line: Line) -> list[tuple[Holder, float]]:
    weight = sum(holder.shares[line] for holder in holders)
    return [(holder, holder.shares[line] / weight) for holder in holders]


def _gathers_models(holder: Holder) -> bool:
    """Whether the user's code adds models to it, and it may be growing."""
    may_grow = holder.grew is not False and not holder.filled
    return bool(holder.stored_at) and may_grow and not MODEL_TYPES.isdisjoint(holder.entry_types)


def _owns_indirectly(holder: Holder, line: Line, suspect: Suspect, inspection: Inspection) -> bool:
    """Whether a growing holder owns a line's memory although no sample of the line was found in it."""
    if holder.is_opaque:
        contexts = (call.context for call in inspection.keepers)
        is_named = any(is_named_in(holder.name, code) for code in contexts)
        return is_named or _is_named_at(holder, line, inspection)
    if not holder.grew:
        return False
    site = inspection.sites.get(line)
    is_on_device = suspect.metric.kind == "gpu"
    if holder.has_graph and (is_on_device or binary_of(site).startswith(GRAPH_BINARIES)):
        return True
    mentioned = _is_named_at(holder, line, inspection)
    blocks = inspection.blocks.get(line, Blocks())
    if holder.owns_native:
        shares_a_line = any(_has_objects_of(holder, each, inspection) for each in suspect.lines)
        return mentioned or shares_a_line or _holds_arrays_of(holder, site, blocks)
    if suspect.metric.is_count and _is_of_a_package_called(holder, line, inspection):
        return mentioned
    if holder.filled and not inspection.has_samples:  # with no samples, assume the capped holder
        return mentioned or (holder.deep_bytes or 0) > LEAST_BYTES
    return mentioned and not blocks.native_bytes and (holder.is_buffer or not blocks.object_bytes)


def _has_objects_of(holder: Holder, line: Line, inspection: Inspection) -> bool:
    """Whether the holder has a real share of the line's objects, and not just a stray one."""
    objects = inspection.blocks.get(line, Blocks()).object_bytes
    return holder.shares.get(line, 0) > LEAST_FOUND * objects


def _is_of_a_package_called(holder: Holder, line: Line, inspection: Inspection) -> bool:
    """Whether the type of the holder's entries comes from a package on the line's stacks."""
    packages = {name.partition(".")[0] for name in holder.entry_types}
    frames = inspection.frames.get(line, ())
    return any(packages.intersection(re.split(r"[/\\]", frame.file)) for frame in frames)


def _holds_arrays_of(holder: Holder, site: Site | None, blocks: Blocks) -> bool:
    """Whether the holder's arrays come from the site's library, whose blocks the copy cannot match."""
    binary = binary_of(site)
    is_its_maker = any(
        set(library.array_types).intersection(holder.entry_types)
        and any(name in binary for name in library.array_binaries)
        for library in LIBRARIES
    )
    return is_its_maker and (holder.deep_bytes or 0) > blocks.native_bytes / 2


def may_pin_holes(holder: Holder, inspection: Inspection) -> bool:
    """Whether it gains entries that take small blocks from malloc, as a float or a short string does not."""
    has_blocks = any(inspection.blocks.get(line, Blocks()).native_bytes for line in holder.shares)
    has_arrays = not ARRAY_TYPES.isdisjoint(holder.entry_types)
    is_gaining = bool(holder.entries_per_second) and not holder.filled
    return is_gaining and (has_arrays or has_blocks or holder.owns_native)


def binary_of(site: Site | None) -> str:
    """The native library that asked for a site's memory."""
    return ((site and site.native) or "").partition(":")[0]


def sites_around(holder: Holder, inspection: Inspection) -> list[Site]:
    """Sites for memory that has no line: those whose objects are in the holder, or that name it."""
    lines = sorted(holder.shares, key=holder.shares.__getitem__, reverse=True)
    lines += [line for line in inspection.sites if _is_named_at(holder, line, inspection)]
    return [inspection.sites[line] for line in dict.fromkeys(lines) if line in inspection.sites]


def _is_named_at(holder: Holder, line: Line, inspection: Inspection) -> bool:
    return is_named_in(holder.name, inspection.context.get(line, ""))


def is_named_in(holder: str, code: str) -> bool:
    names = re.findall(r"[A-Za-z_]\w*", holder.partition(" (local")[0].partition("[")[0])
    return bool(names and re.search(rf"\b{names[-1]}\b", code))
