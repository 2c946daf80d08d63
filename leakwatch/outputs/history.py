"""`history.jsonl`: a run's readings, one record a line. docs/formats.md describes it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from leakwatch.outputs.folder import HISTORY, append
from leakwatch.readings import KIB
from leakwatch.report import Process, Report

FORMAT = 1
COLUMNS = (
    "rss_bytes", "anonymous_bytes", "file_bytes", "shared_bytes", "heap_bytes",
    "allocator_free_bytes", "private_bytes", "gpu_allocated_bytes", "threads", "descriptors",
)  # fmt: skip
# Every report is kept at first, and later one in this many seconds: 13 MB for a week.
YOUNG_SECONDS = 600.0
LATER_SECONDS = 5.5
# Beyond the main process and the largest of the others, processes are summed.
MOST_PROCESSES = 12
REST = "other processes"


@dataclass(frozen=True)
class Record:
    seconds: float
    step: int | None
    processes: dict[str, dict[str, int | None]]  # by name, then by column; sizes in bytes


class HistoryWriter:
    def __init__(self) -> None:
        self._next_seconds = 0.0

    def append(self, folder: Path, report: Report) -> None:
        seconds = (report.updated or 0) - (report.started or 0)
        if seconds < self._next_seconds and report.state == "running":
            return
        self._next_seconds = seconds + LATER_SECONDS * (seconds > YOUNG_SECONDS)
        records: list[object] = [[round(seconds, 1), report.step, _rows(report)]]
        if not (folder / HISTORY).exists() or not (folder / HISTORY).stat().st_size:
            records.insert(0, {"format": FORMAT, "started": report.started, "columns": COLUMNS})
        lines = (json.dumps(record, separators=(",", ":")) + "\n" for record in records)
        append(folder / HISTORY, "".join(lines).encode())


def _rows(report: Report) -> dict[str, list[int | None]]:
    growing = {(finding.node, finding.pid) for finding in report.findings}

    def priority(process: Process) -> tuple[bool, int]:
        return (process.node, process.pid) not in growing, -(
            process.vitals.own_bytes if process.vitals else 0
        )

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
    return rows


def read_history(folder: Path) -> Iterator[Record]:
    """A line that was cut short loses only itself. A folder with no history gives nothing."""
    if not (folder / HISTORY).exists():
        return
    columns: list[str] = []
    with open(folder / HISTORY, "rb") as file:
        for line in file:
            try:
                record = json.loads(line)
            except ValueError:
                continue
            if isinstance(record, dict):
                if record["format"] > FORMAT:
                    raise ValueError(
                        f"the history has format {record['format']} and this leakwatch reads up to "
                        f"format {FORMAT}: upgrade leakwatch-ml"
                    )
                columns = record["columns"]
            elif columns:
                seconds, step, rows = record
                yield Record(
                    seconds, step, {name: _named(columns, row) for name, row in rows.items()}
                )


def _named(columns: list[str], row: list[int | None]) -> dict[str, int | None]:
    return {
        name: value and value * KIB if name.endswith("_bytes") else value
        for name, value in zip(columns, row, strict=True)
    }
