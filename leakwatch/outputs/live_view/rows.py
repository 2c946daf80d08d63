"""The view's rows, from a report and what was measured first. Their text is not yet escaped."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Literal

from leakwatch.outputs.phrases import node_name, place
from leakwatch.outputs.usage_text import use_details, use_name
from leakwatch.report import Finding, Limit, Piece, Report, Site, Usage, Use
from leakwatch.support import units

Sort = Literal["size", "change", "name"]
UsageKey = tuple[str | None, int, str | None]  # node, pid and device
Path = tuple[Hashable, ...]  # the keys from a process down to a row
# Whatever the sort, rows under one parent come in this order.
NOTES, DATA, LINES, LAST = range(4)


@dataclass(frozen=True)
class Item:
    """Something that takes memory, as one measurement saw it."""

    key: Hashable  # the same in every measurement
    name: str
    bytes: int | None = None  # None for a row that is only text
    detail: str = ""
    source: str = ""
    mark: str = ""  # a word after the name, such as "leak"
    is_quiet: bool = False
    group: int = DATA
    time: float | None = None  # when a process or a GPU was measured
    # A function, so that the closed rows of hundreds of processes cost nothing.
    contents: Callable[[], Iterable[Item]] | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Row:
    item: Item
    path: Path
    share: float | None  # of its process or GPU. Theirs is of all processes, or of all GPUs.
    change_bytes: int
    is_open: bool


@dataclass(frozen=True)
class Baseline:
    """What changes are counted from: the first measurement of each process and GPU."""

    time: float  # when the view was opened
    keys: frozenset[UsageKey] = frozenset()  # what existed then. Anything else counts from 0.
    usage: Mapping[UsageKey, Usage] = field(default_factory=dict)

    def updated(self, report: Report) -> Baseline:
        keys = self.keys or frozenset(_keys_in(report))
        # A measurement from before the view was opened stands in until there is a newer one.
        final = {key: it for key, it in self.usage.items() if (it.time or self.time) >= self.time}
        latest = {key_of(it): it for it in report.usage if key_of(it) in keys}
        return Baseline(self.time, keys, {**self.usage, **latest, **final})


def key_of(usage: Usage) -> UsageKey:
    return usage.node, usage.pid, usage.device


def _keys_in(report: Report) -> Iterator[UsageKey]:
    yield from map(key_of, report.usage)
    for process in report.processes:
        for device in (None, *(it.name for it in process.devices)):
            yield process.node, process.pid, device


def visible_rows(
    baseline: Baseline, report: Report, opened: Collection[Path], sort: Sort
) -> list[Row]:
    """The tree from top to bottom, without what is inside closed rows."""
    present = {key_of(it): it for it in report.usage}
    on_host = sum(it.bytes for it in report.usage if not it.device)
    on_gpus = sum(it.bytes for it in report.usage if it.device)
    totals: dict[Hashable, int] = {
        key: on_gpus if it.device else on_host for key, it in present.items()
    }

    def rows(
        then: Iterable[Item], now: Iterable[Item], parent: Path, whole: int | None
    ) -> Iterator[Row]:
        before, after = _by_key(then), _by_key(now)
        gone = [_as_gone(it) for key, it in before.items() if key not in after and it.bytes]
        level = []
        for item in (*after.values(), *gone):
            path, old = (*parent, item.key), before.get(item.key)
            total = whole if parent else totals.get(item.key)
            share = item.bytes / total if item.bytes and total else None
            change = 0 if item.bytes is None else item.bytes - ((old and old.bytes) or 0)
            level.append(Row(item, path, share, change, bool(item.contents) and path in opened))
        for row in sorted(level, key=partial(_order, sort)):
            yield row
            if row.is_open:
                old, total = before.get(row.item.key), whole if parent else row.item.bytes
                yield from rows(_contents(old), _contents(row.item), row.path, total)

    first = (_process(usage) for usage in baseline.usage.values())
    return list(rows(first, _processes(report, present), (), None))


def _order(sort: Sort, row: Row) -> tuple[int, int, int, str]:
    if row.item.bytes is None:
        return row.item.group, 1, 0, ""  # text keeps its order
    size = 0 if sort == "name" else row.item.bytes
    change = abs(row.change_bytes) if sort == "change" else 0
    group = DATA if change and row.item.group == LAST else row.item.group
    # The padding puts "worker 2" before "worker 10".
    name = " ".join(it.zfill(10) if it.isdigit() else it for it in row.item.name.split(" ", 8))
    return group, -change, -size, name.casefold()


def _by_key(items: Iterable[Item]) -> dict[Hashable, Item]:
    """Items with one key become one, such as a holder that is listed once for each of its lines."""
    found: dict[Hashable, Item] = {}
    for item in items:
        first = found.get(item.key)
        if first and first.bytes is not None:
            both = partial(_contents, first, item) if first.contents or item.contents else None
            item = replace(first, bytes=first.bytes + (item.bytes or 0), contents=both)
        found[item.key] = item
    return found


def _contents(*items: Item | None) -> list[Item]:
    return [inner for item in items if item and item.contents for inner in item.contents()]


def _as_gone(item: Item) -> Item:
    # It can still be opened, to see what it had.
    contents = tuple if item.contents else None
    detail = "freed, or too small to list" if item.time is None else ""
    return replace(
        item, bytes=0, detail=detail, mark="gone", is_quiet=True, time=None, contents=contents
    )


def _processes(report: Report, present: Mapping[UsageKey, Usage]) -> Iterator[Item]:
    leaks: dict[UsageKey, list[Finding]] = {}
    for finding in report.findings:
        if finding.verdict == "leak":
            leaks.setdefault((finding.node, finding.pid, finding.device), []).append(finding)
    ended = {(it.node, it.pid) for it in report.processes if not it.alive}
    for key, usage in present.items():
        item = _process(usage, leaks.get(key, ()))
        has_ended_early = key[:2] in ended and not report.has_ended
        yield replace(item, mark="ended", is_quiet=True) if has_ended_early else item
    for process in report.processes:
        key = (process.node, process.pid, None)
        if process.alive and key not in present:
            detail = "not measured" if report.has_ended else "waiting for its answer"
            name = _process_name(process.name, key)
            yield Item(key, name, detail=detail, is_quiet=True, group=LAST)


def _process_name(name: str, key: UsageKey) -> str:
    node, pid, device = key
    where = f"pid {pid} on {node_name(node)}" if node else f"pid {pid}"
    return (f"{device} in " if device else "") + f"{name.removesuffix(f' [{pid}]')} ({where})"


def _process(usage: Usage, leaks: Sequence[Finding] = ()) -> Item:
    def contents() -> Iterator[Item]:
        if usage.note:
            yield Item("note", f"note: {usage.note}", is_quiet=True, group=NOTES)
        for use in usage.uses:
            yield _use(use, leaks)

    return Item(
        key_of(usage),
        _process_name(usage.process, key_of(usage)),
        usage.bytes,
        detail=_against(usage.bytes, usage.limit) if usage.limit else "",
        source=f"limit: {usage.limit.source}" if usage.limit else "",
        mark=_leak_mark(leaks),
        time=usage.time,
        contents=contents,
    )


def _against(size: int, limit: Limit) -> str:
    return f"{percent(size / max(limit.bytes, 1))} of {units.size(limit.bytes)}"


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.01 else f"{share:.0%}"


def _leak_mark(leaks: Iterable[Finding]) -> str:
    confidences = {it.confidence for it in leaks}
    return "leak" if "confirmed" in confidences else "suspected leak" if confidences else ""


def _is_about(finding: Finding, use: Use) -> bool:
    if finding.holder and use.holder:
        # A finding may name a container inside the use's holder.
        inside = tuple(use.holder + it for it in ".[")
        return finding.holder == use.holder or finding.holder.startswith(inside)
    return bool(finding.sites and use.sites) and _line(finding.sites[0]) == _line(use.sites[0])


def _line(site: Site) -> Hashable:
    return (site.file, site.line) if site.file else site.native


def _use(use: Use, leaks: Sequence[Finding]) -> Item:
    # A holder's largest line may change, so only a use with no other name is known by its line.
    is_named = bool(use.holder or use.role)
    site = use.sites[0] if use.sites else None
    details = (
        use.detail,
        use.ceiling and f"filling to {units.size(use.ceiling)}",
        use.pins and f"pinning {units.size(use.pins)}",
    )
    source = (is_named and place(site), site.source) if site else ()
    has_contents = use.pieces or use.sites or use_details(use)
    is_rest = not (is_named or site or use.kind)
    return Item(
        (use.kind, use.role, use.holder, _line(site) if site and not is_named else None),
        use_name(replace(use, sites=()) if is_named else use),
        use.bytes,
        detail=", ".join(it for it in details if it),
        source="  ".join(it for it in source if it),
        mark=_leak_mark(it for it in leaks if _is_about(it, use)),
        is_quiet=bool(use.kind) or is_rest,
        group=LAST if is_rest else DATA,
        contents=partial(_inside_use, use) if has_contents else None,
    )


def _inside_use(use: Use) -> Iterator[Item]:
    yield from _pieces(use.pieces)
    for site in use.sites:
        name = f"from {place(site)}"
        yield Item(
            ("line", _line(site)),
            name,
            site.bytes,
            site.native or "",
            site.source or "",
            group=LINES,
        )
    # The lines have rows of their own.
    for text in use_details(replace(use, sites=())):
        yield Item(text.partition(":")[0], text, is_quiet=True, group=LAST)


def _pieces(pieces: Sequence[Piece]) -> Iterator[Item]:
    """The outermost of these, each with those that follow it as its contents."""
    starts = [at for at, piece in enumerate(pieces) if piece.depth <= pieces[0].depth]
    for start, end in pairwise([*starts, len(pieces)]):
        piece, inside = pieces[start], pieces[start + 1 : end]
        contents = partial(_pieces, inside) if inside else None
        yield Item(
            ("piece", piece.name), piece.name, piece.bytes, piece.detail or "", contents=contents
        )
