"""`history.jsonl`: a run's readings, one record a line. docs/formats.md describes it."""

from __future__ import annotations

import contextlib
import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from leakwatch.model.codec import check_format
from leakwatch.model.readings import KIB, MIB
from leakwatch.outputs.output import Update
from leakwatch.report import Process, Report
from leakwatch.support.files import append, opener, plain_opener, write_bytes

HISTORY = "history.jsonl"
FORMAT = 1
COLUMNS = (
    "rss_bytes", "anonymous_bytes", "file_bytes", "shared_bytes", "heap_bytes",
    "allocator_free_bytes", "private_bytes", "gpu_allocated_bytes", "threads", "descriptors",
)  # fmt: skip
# Every report is recorded at first, and later one every LATER_SECONDS: 13 MB for a week.
YOUNG_SECONDS = 600.0
LATER_SECONDS = 5.5
# This many processes get their own row. The smaller ones are summed into one.
MOST_PROCESSES = 12
MOST_DEVICES = 8
REST = "other processes"
# How our lines begin. A crash may have cut the last one short, or left it as zeros.
_HEADER = re.compile(rb'\{"format":\d+,"started":')
_RECORD = re.compile(rb"\[[\d.]+,(\d+|null),\{|\[[\d.]*(,\w*,?)?$|\0")
_LONGEST_LINE_BYTES = 16 * KIB
_MOST_INDENTED_LINES = 1000  # the most for one record, which has a few hundred numbers


@dataclass(frozen=True)
class Record:
    seconds: float
    step: int | None
    processes: dict[str, dict[str, int | None]]  # by name, then by column; sizes in bytes


class HistoryWriter:
    def __init__(self) -> None:
        self._next_seconds = 0.0

    def write(self, folder: Path, update: Update) -> None:
        report = update.report
        seconds = (report.updated or 0) - (report.started or 0)
        if seconds < self._next_seconds and report.state == "running":
            return
        header = {"format": FORMAT, "started": report.started, "columns": COLUMNS}
        append(
            folder / HISTORY, _line([round(seconds, 1), report.step, _rows(report)]), _line(header)
        )
        self._next_seconds = seconds + LATER_SECONDS * (seconds > YOUNG_SECONDS)


def _line(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def _is_ours(line: bytes) -> bool:
    return bool(_HEADER.match(line) or _RECORD.match(line))


def is_foreign(folder: Path) -> bool:
    """Whether the folder's history.jsonl is someone else's, or has someone else's lines added."""
    try:
        with open(folder / HISTORY, "rb", opener=plain_opener) as file:
            if _HEADER.match(file.read(100)):
                file.seek(max(file.seek(0, os.SEEK_END) - _LONGEST_LINE_BYTES, 0))
                # Check two lines, since we may have appended one just after theirs.
                if all(map(_is_ours, file.read().splitlines()[-2:])):
                    return False
        return not _was_saved_by_an_editor(folder)
    except FileNotFoundError:
        return False
    except PermissionError:
        return True


def _was_saved_by_an_editor(folder: Path) -> bool:
    """Whether the file has only our records, but in an editor's encoding or layout."""
    with open(folder / HISTORY, "rb", opener=plain_opener) as file:
        values = (value for _, value in _values(file))
        return _columns(next(values, None)) is not None and all(map(_is_record, values))


def move_ours(folder: Path, subfolder: Path) -> None:
    """Moves our lines to `subfolder`. The program's lines stay in the same file, which it may have open."""
    if not is_foreign(folder):
        with contextlib.suppress(FileNotFoundError):
            (folder / HISTORY).rename(subfolder / HISTORY)
        return
    with (
        contextlib.suppress(PermissionError),  # a link, or another user's file
        open(folder / HISTORY, "r+b", buffering=0, opener=opener) as file,
    ):
        lines = file.read().splitlines(keepends=True)
        if lines and _HEADER.match(lines[0]):
            write_bytes(subfolder / HISTORY, b"".join(line for line in lines if _is_ours(line)))
            theirs = b"".join(line for line in lines if not _is_ours(line)) + file.read()
            file.seek(0)
            file.truncate(file.write(theirs))


def _rows(report: Report) -> dict[str, list[int | None]]:
    growing = {(finding.node, finding.pid) for finding in report.findings}

    def priority(process: Process) -> tuple[bool, int]:
        size = process.vitals.own_bytes if process.vitals else 0
        return (process.node, process.pid) not in growing, -size

    main, *others = report.processes
    rows: dict[str, list[int | None]] = {}
    for place, process in enumerate([main, *sorted((p for p in others if p.alive), key=priority)]):
        if process.vitals is None:
            continue
        values = [(name, getattr(process.vitals, name)) for name in COLUMNS]
        row = [
            value and value // KIB if name.endswith("_bytes") else value for name, value in values
        ]
        name = process.name if place < MOST_PROCESSES else REST
        if name in rows:
            row = [
                None if a is None or b is None else a + b
                for a, b in zip(rows[name], row, strict=True)
            ]
        rows[name] = row
    devices = [
        (process, device)
        for process in report.processes
        if process.alive
        for device in process.devices
    ]
    for process, device in sorted(devices, key=lambda pair: priority(pair[0]))[:MOST_DEVICES]:
        amount = device.allocated_bytes // KIB
        rows[device_row(process.name, device.name)] = [
            amount if it == "gpu_allocated_bytes" else None for it in COLUMNS
        ]
    return rows


def device_row(process: str, device: str) -> str:
    return f"{device} in {process}"


def read_history(
    folder: Path, on_unreadable: Callable[[int], object] = lambda line: None
) -> Iterator[Record]:
    """Skips each line that is cut short or is not ours, and calls `on_unreadable` with its number."""
    if not (folder / HISTORY).is_file():
        return
    columns: list[str] | None = None
    with open(folder / HISTORY, "rb") as file:
        if not file.peek(1):  # the file is empty, without even a header
            on_unreadable(1)
        for line, value in _values(file):
            if (named := _columns(value)) is not None:
                columns = named
                check_format("the history", value["format"], FORMAT)
            elif columns and (record := _record(value, columns)):
                yield record
            else:
                on_unreadable(line)


def _values(file: io.BufferedReader) -> Iterator[tuple[int, Any]]:
    """Each JSON value with the number of its first line. Invalid JSON gives None."""
    with io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors="replace") as text:
        # Limit the line's length, since someone else's file may have no line ends at all.
        for number, written in _value_texts(iter(lambda: text.readline(MIB), "")):
            try:
                yield number, json.loads(written)
            except (ValueError, RecursionError):
                yield number, None


def _value_texts(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """The text of each value. That is one line, unless a tool such as `jq` has indented it."""
    numbered = enumerate(lines, 1)
    for number, line in numbered:
        parts = [line]
        if line.strip() in ("[", "{"):
            closing = line.rstrip().replace("[", "]").replace("{", "}")
            for _, part in islice(numbered, _MOST_INDENTED_LINES):
                parts.append(part)
                if part.rstrip() == closing:
                    break
        if line.strip():
            yield number, "".join(parts)


def _columns(value: object) -> list[str] | None:
    """The column names if `value` is a header, and otherwise None."""
    match value:
        case {"format": int() | float(), "columns": list(names)}:
            return [str(name) for name in names]
    return None


def _is_record(value: object) -> bool:
    match value:
        case [int() | float(), int() | float() | None, dict()]:
            return True
    return False


def _record(value: Any, columns: list[str]) -> Record | None:
    if _is_record(value):
        seconds, step, rows = value
        with contextlib.suppress(ValueError, TypeError, OverflowError):
            processes = {name: _named(columns, row) for name, row in rows.items()}
            return Record(seconds, None if step is None else int(step), processes)
    return None


def _named(columns: list[str], row: list[int | None]) -> dict[str, int | None]:
    return dict.fromkeys(COLUMNS) | {
        name: None if value is None else int(value) * (KIB if name.endswith("_bytes") else 1)
        for name, value in zip(columns, row, strict=True)
    }
