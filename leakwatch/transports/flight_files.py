"""The flight recorder's files: in the spool, and in the run's folder, which outlives a container."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, TypeVar

from leakwatch.model.codec import check_format, from_plain, to_plain
from leakwatch.model.flight import Holdings, Record, Recordings, RunUsage
from leakwatch.probes import liveness
from leakwatch.probes.recorder import parse_record
from leakwatch.support.clock import timestamp
from leakwatch.support.files import read_plain, refuse_planted_links, remove_folder, write_bytes

FORMAT = 1
FLIGHT_FOLDER = ".leakwatch.flight"
RUN_USAGE = "run.flight"

_Stored = TypeVar("_Stored")


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_name(f"{path.name}.new")
    write_bytes(draft, data)
    os.replace(draft, path)


def _save(path: Path, value: RunUsage | Holdings) -> None:
    _replace(path, json.dumps({"format": FORMAT, **to_plain(value)}).encode())


def save_run_usage(folder: str | Path, run_usage: RunUsage) -> None:
    _save(Path(folder, RUN_USAGE), run_usage)


def save_holdings(spool: str, holdings: Holdings) -> None:
    with contextlib.suppress(OSError):
        _save(Path(spool, f"{os.getpid()}.holdings"), holdings)


def lead_workers_to(spool: str | None, kept: Path | None) -> None:
    """Links the spool to the run's flight folder, where workers then save their records themselves."""
    if spool is None:
        return
    link = Path(spool, "kept")
    with contextlib.suppress(OSError):
        if link.is_symlink() and link.readlink() != kept:
            link.unlink()
        if kept:
            link.symlink_to(kept)


class FlightKeeper:
    """Keeps the run's folder up to date, and leaves nothing there of a run that has finished."""

    def __init__(self) -> None:
        self._copied: dict[str, int] = {}

    def keep(self, folder: Path, run_usage: RunUsage, with_records: bool) -> Path:
        kept = folder / FLIGHT_FOLDER
        refuse_planted_links(folder)
        if kept.is_symlink():
            kept.unlink()
        if not kept.is_dir():
            kept.mkdir()
            self._copied = {}
        save_run_usage(kept, run_usage)
        liveness.note_lock(kept)
        pids = {str(each.pid) for each in run_usage.processes}
        for path in _files([run_usage.spool], "record", "holdings") if with_records else ():
            with contextlib.suppress(FileNotFoundError):
                version = path.stat().st_mtime_ns
                if path.stem in pids and self._copied.get(path.name) != version:
                    _replace(kept / f"{path.stem}.copy{path.suffix}", read_plain(path))
                    self._copied[path.name] = version
        for path in _files([kept], "record", "holdings"):
            # A newer file is that of a worker that started after `run_usage` was measured.
            if (
                path.name.partition(".")[0] not in pids
                and timestamp(path.stat().st_mtime) < run_usage.time
            ):
                path.unlink()
                self._copied.pop(path.name.replace(".copy", ""), None)
        return kept


def highest_in(name: str, data: bytes) -> int | None:
    """How much memory was in use when this file was saved. None for a list of holders."""
    if name.endswith(RUN_USAGE):
        return sum(each.used_bytes for each in _load(RunUsage, data).gauges)
    return int(json.loads(data)["rss"]) if name.endswith(".record") else None


def remove_flight(folder: Path) -> None:
    with contextlib.suppress(OSError):
        refuse_planted_links(folder)
        remove_folder(folder / FLIGHT_FOLDER)


def _files(folders: Sequence[str | Path | None], *kinds: str) -> Iterator[Path]:
    for folder in filter(None, folders):
        with contextlib.suppress(OSError):
            yield from (
                Path(folder, it) for it in os.listdir(folder) if it.rpartition(".")[2] in kinds
            )


def _contents(folders: Sequence[str | Path | None], kind: str) -> Iterator[tuple[Path, bytes]]:
    """A file that the machine's own death has left empty is passed over."""
    for path in _files(folders, kind):
        with contextlib.suppress(OSError):
            if (data := read_plain(path)).rstrip().endswith(b"}"):
                yield path, data


def _load(kind: type[_Stored], data: bytes) -> _Stored:
    stored = json.loads(data)
    check_format("the flight folder", stored["format"], FORMAT)
    return from_plain(kind, stored)


def read_records(run_usage: RunUsage, *also: Path) -> Recordings:
    """Each process's newest record and holders, from the spool and from these folders."""
    folders = [*also, run_usage.spool]
    records: dict[int, Record] = {}
    for record in sorted(
        (parse_record(data, run_usage.script) for _, data in _contents(folders, "record")),
        key=lambda record: record.time,
    ):
        records[record.pid] = record
    holdings = {
        int(path.name.partition(".")[0]): _load(Holdings, data)
        for path, data in _contents(folders, "holdings")
    }
    return Recordings(run_usage, records, holdings)


def read_record(spool: str, pid: int, kind: Literal["record", "peak"]) -> Record | None:
    """A worker's latest record, or that of its peak."""
    try:
        return parse_record(read_plain(f"{spool}/{pid}.{kind}"))
    except OSError:
        return None


def read_recordings(folder: Path) -> Recordings | None:
    """What a run that could not finish has left in its folder."""
    kept = folder / FLIGHT_FOLDER
    usages = [_load(RunUsage, data) for _, data in _contents([kept], "flight")]
    usages += [
        _load(RunUsage, data) for _, data in _contents([it.spool for it in usages], "flight")
    ]
    return read_records(max(usages, key=lambda each: each.time), kept) if usages else None
