"""One process's account: the kernel's figures, divided among what was found in its heap."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from leakwatch.analysis.oom.account import NAMES, account
from leakwatch.analysis.oom.host_uses import leakwatch_bytes
from leakwatch.analysis.oom.peaks import briefly
from leakwatch.analysis.usage.sharing import count_once
from leakwatch.model.flight import Record
from leakwatch.model.readings import MIB
from leakwatch.model.usage import HeapRows, MappedBuffer, Region
from leakwatch.report import SharedPages, Usage, Use, UseKind

# More rows than a post-mortem has, since here the reader can scroll.
MOST_USES, LEAST_SHARE = 20, 0.003
# A file or a segment with this much resident is named, and matched with the same in other processes.
LARGE_MAPPING_BYTES, MOST_LARGE_MAPPINGS = 8 * MIB, 32


def usage_of(
    regions: Sequence[Region],
    family: int,
    counts_inherited: bool,
    heap: HeapRows,
    background: Mapping[UseKind, int],
    holes_bytes: int = 0,
) -> Usage:
    """`family` is the same for the processes that may have anonymous pages in common. One of them
    `counts_inherited`. `background` has estimates."""

    def own_bytes(region: Region) -> int:
        return region.anonymous_bytes - region.inherited_bytes * (not counts_inherited)

    imports = heap.library_bytes + sum(own_bytes(it) for it in regions if it.kind == "code")
    # The surest first, since each gets only what the others have left.
    rows = [
        _row("garbage", heap.garbage_bytes),
        _row("imports", imports),
        _row("leakwatch", background.get("leakwatch", 0)),
        _row("allocator", holes_bytes),
        _row("imports", background.get("imports", 0) - imports),
    ]
    uses = account(
        heap.uses,
        sum(map(own_bytes, regions)),
        background=rows,
        most_uses=MOST_USES,
        least_share=LEAST_SHARE,
    )
    inherited = SharedPages(
        f"forked from {family}",
        sum(each.inherited_bytes for each in regions),
        sum(each.proportional_inherited_bytes for each in regions),
        None if counts_inherited else _row("inherited"),
    )
    shared = (it for it in (inherited, *_mapped(regions, heap.mapped)) if it.bytes)
    return count_once([Usage(uses=tuple(map(briefly, uses)), shared=tuple(shared))])[0]


def by_line(record: Record | None) -> HeapRows:
    """What is known of a process with no look at its heap."""
    lines = record.lines if record else ()
    sites = (replace(it.site, bytes=it.resident_bytes) for it in lines)
    return HeapRows([Use(it.bytes or 0, sites=(it,)) for it in sites])


def known_background(record: Record | None) -> dict[UseKind, int]:
    if record is None:
        return {}
    return {"leakwatch": leakwatch_bytes(record) or 0, "imports": record.imported_bytes}


def at_peak(record: Record) -> Usage:
    """For a run whose variables were gone before any look at its heap."""
    whole = Region(0, 0, "private", anonymous_bytes=record.anonymous_bytes)
    code = Region(0, 0, "code", file_bytes=max(record.rss_bytes - record.anonymous_bytes, 0))
    found = usage_of([whole, code], record.pid, True, by_line(record), known_background(record))
    note = "This is its peak, by line: most of its variables were gone when the watch ended."
    return replace(found, time=record.time, note=note)


def named_bytes(usage: Usage) -> int:
    return sum(use.bytes for use in usage.uses[:-1] if not use.kind)


def _row(kind: UseKind, size: int = 0) -> Use:
    return Use(size, holder=NAMES[kind], kind=kind)


def _mapped(regions: Sequence[Region], buffers: Sequence[MappedBuffer]) -> Iterator[SharedPages]:
    """Files and shared memory, each under the name of the array that lies in it, if one does."""
    sizes = Counter[str]()
    for region in regions:
        sizes[region.file_id] += region.file_bytes * (region.kind in ("file", "shared"))
    large = {
        it for it, size in sizes.most_common(MOST_LARGE_MAPPINGS) if size >= LARGE_MAPPING_BYTES
    }

    def key_and_row(region: Region) -> tuple[str, Use]:
        row = _row("shared" if region.kind == "shared" else "mapped")
        if region.file_id not in large:
            return str(row.kind), row
        return region.file_id, row if row.kind == "shared" else replace(row, holder=region.path)

    resident, proportional = Counter[tuple[str, Use]](), Counter[tuple[str, Use]]()
    for region in regions:
        resident[key_and_row(region)] += region.file_bytes
        proportional[key_and_row(region)] += region.proportional_file_bytes
    held: dict[tuple[str, Use], Counter[Use]] = defaultdict(Counter)
    for address, size, holder in buffers:
        region = regions[bisect_right(regions, address, key=lambda it: it.start) - 1]
        key, row = key_and_row(region)
        file = row.holder if region.file_id in large else "files"
        where = "in shared memory" if row.kind == "shared" else f"mapped from {file}"
        held[key, row][replace(holder, kind=row.kind, detail=f"{holder.detail}, {where}")] += size
    for (key, row), whole in resident.items():
        left, share = whole, proportional[key, row] / max(whole, 1)
        for use, size in (*held[key, row].items(), (row, whole)):
            size, left = min(size, left), left - min(size, left)
            yield SharedPages(key, size, round(size * share), use)
