"""The flight recorder's records, which `native/record.c` writes, with each stack attributed to a line."""

from __future__ import annotations

import json
import os
import threading
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from typing import Any

from leakwatch.model.flight import Record, RecordedLine, Refusal
from leakwatch.model.readings import IMPORTING, Line, Pool, Source
from leakwatch.probes import code
from leakwatch.probes.tracer import Origin, origin_of
from leakwatch.report import Frame, Site
from leakwatch.support.clock import timestamp
from leakwatch.support.extension import AVAILABLE, native

MOST_LINES = 16
LARGE_SHARE = 0.02


_started_in: int | None = None  # a pid


def is_on() -> bool:
    return _started_in == os.getpid()


def start(spool: str | None) -> None:
    global _started_in
    _started_in = os.getpid()
    if AVAILABLE:
        native.start_recording(os.fsencode(spool or ""), True)


def stop() -> None:
    global _started_in
    _started_in = None
    if AVAILABLE:
        native.stop_recording()
        native.follow_steps(None)


def search_new_libraries() -> None:
    """The recorder's own thread hooks them too, but may not allocate, as finding C++'s `new` does."""
    if AVAILABLE:
        native.search_new_libraries()


def follow_steps(steps: native.Steps) -> None:
    if AVAILABLE:
        native.follow_steps(steps)


def keep_records(folder: os.PathLike[str], from_bytes: int) -> None:
    """In this folder as well as in the spool, while RSS is at least so large."""
    if AVAILABLE:
        native.keep_records(os.fsencode(folder), from_bytes)


def record_now() -> Record | None:
    text = native.record_now() if AVAILABLE else b""
    return parse_record(text) if text else None


def record_of_peak(above_bytes: int) -> Record | None:
    text = native.record_of_peak(above_bytes) if AVAILABLE else b""
    return parse_record(text) if text else None


def take_fullest_record() -> Record | None:
    text = native.take_fullest_record() if AVAILABLE else b""
    return parse_record(text) if text else None


def parse_record(text: bytes, script: str | None = None) -> Record:
    """`script` is the run's main one, which a worker may know only by value."""
    stored = json.loads(text)
    frames = {int(at): _in_script(Frame(*each), script) for at, each in stored["frames"].items()}
    for site in filter(None, (*stored["sites"], stored.get("refusal"))):
        site["stack"] = tuple(frames[number] for number in site["stack"])
        site["binary"] = os.path.basename(site["binary"])

    def as_run(site: Site) -> Site:
        source = stored.get("sources", {}).get(f"{site.file}:{site.line}")
        return replace(site, source=source) if source else site

    refusal = None
    if refused := stored.get("refusal"):
        origin = _origin(refused["stack"], refused["binary"])
        refusal = Refusal(refused["bytes"], timestamp(refused["time"] / 1000), as_run(origin.site))
    return Record(
        stored["pid"],
        timestamp(stored["time"] / 1000),
        stored["rss"],
        stored["anonymous"],
        step=stored["step"] if stored["step"] >= 0 else None,
        address_space_bytes=stored["address_space"],
        inherited_bytes=stored["inherited"],
        lines=[replace(line, site=as_run(line.site)) for line in _lines(stored["sites"])],
        recorded_bytes=_total(stored["sites"], "resident"),
        imported_bytes=_total(filter(_is_importing, stored["sites"]), "resident"),
        older_bytes=stored.get("older", 0),
        refusal=refusal,
        generation=stored["generation"],
        leakwatch_resident_bytes=stored.get("own_resident"),
        leakwatch_address_space_bytes=stored.get("own_address_space"),
        name=stored.get("name", ""),
    )


def with_sources(text: bytes) -> bytes:
    """A record with the user's source lines in it, for a reader that does not have their files."""
    stored = json.loads(text)
    lines = {(file, line) for file, line, _ in stored["frames"].values() if code.is_users(file)}
    stored["sources"] = {f"{file}:{line}": _shown_line(file, line) for file, line in lines}
    return json.dumps(stored).encode()


_shown_line = lru_cache(maxsize=1024)(code.shown_line)


def _total(sites: Iterable[Any], key: str) -> int:
    return sum(site[key] for site in sites)


def _source_of(site: Any) -> Source:
    return code.source_of(Pool.MALLOC, site["stack"], site["binary"])


def _is_importing(site: Any) -> bool:
    return _source_of(site).warm_up == IMPORTING


def _lines(sites: list[Any]) -> list[RecordedLine]:
    """A line such as `trainer.train()` makes many things, so its large sources stay apart."""
    by_source: dict[Source, list[Any]] = defaultdict(list)
    for site in sites:
        by_source[_source_of(site)].append(site)
    least = LARGE_SHARE * _total(sites, "resident")
    groups: dict[object, list[Any]] = defaultdict(list)
    for source, own in by_source.items():
        if source.warm_up != IMPORTING:
            groups[source if _total(own, "allocated") >= least else source.line] += own
    ranked = (
        sorted(groups, key=lambda group: -_total(groups[group], key))[:MOST_LINES]
        for key in ("resident", "allocated")
    )
    return [_line(groups[group]) for group in dict.fromkeys(chain(*ranked))]


def _line(sites: list[Any]) -> RecordedLine:
    main = max(sites, key=lambda site: site["resident"])
    origin, resident = _origin(main["stack"], main["binary"]), _total(sites, "resident")
    return RecordedLine(
        origin.site,
        resident,
        _total(sites, "allocated"),
        max(site["largest"] for site in sites),
        timestamp(max(site["time"] for site in sites) / 1000),
        origin.context,
        tuple(site["number"] for site in sites),
        is_in_arenas=2 * _total((it for it in sites if it["is_mapping"]), "resident") > resident,
    )


def _in_script(frame: Frame, script: str | None) -> Frame:
    if (
        frame.file == code.BY_VALUE
        and script
        and code.function_at(script, frame.line) == frame.function
    ):
        return replace(frame, file=script)
    return code.original(frame)


def _origin(stack: tuple[Frame, ...], binary: str = "") -> Origin:
    frame = stack[code.blamed(stack)] if stack else Frame(binary, 0, "")
    return origin_of(Line(frame.file, frame.line, frame.function), [stack])


def site_of(stack: tuple[Frame, ...]) -> Site | None:
    """`stack` is innermost first."""
    return _origin(tuple(map(code.original, stack))).site if stack else None


def main_threads_stack() -> tuple[Frame, ...]:
    main = threading.main_thread().ident
    return tuple(
        Frame(file, line, name.rpartition(".")[2])
        for thread, file, name, line in (native.list_frames() if AVAILABLE else ())
        if thread == main
    )
