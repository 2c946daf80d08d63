"""The flight recorder's files: in the spool, and in the run's folder, which outlives a container."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from leakwatch.model.codec import check_format, from_plain, to_plain
from leakwatch.model.flight import Holdings, Record, Recordings, RunUsage
from leakwatch.probes import liveness
from leakwatch.probes.recorder import parse_record
from leakwatch.support.clock import timestamp
from leakwatch.support.files import read_plain, refuse_planted_links, write_bytes

FORMAT = 1
FLIGHT_FOLDER = ".leakwatch.flight"
_FLIGHT = "run.flight"

_Stored = TypeVar("_Stored")


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_name(f"{path.name}.new")
    write_bytes(draft, data)
    os.replace(draft, path)


def _save(path: Path, value: RunUsage | Holdings) -> None:
    _replace(path, json.dumps({"format": FORMAT, **to_plain(value)}).encode())


def save_flight(folder: str | Path, flight: RunUsage) -> None:
    _save(Path(folder, _FLIGHT), flight)


def save_holdings(spool: str, holdings: Holdings) -> None:
    with contextlib.suppress(OSError):
        _save(Path(spool, f"{os.getpid()}.holdings"), holdings)


def lead_workers_to(spool: str | None, kept: Path | None) -> None:
    """Workers then save each new height there themselves, however busy the main process is."""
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

    def keep(self, folder: Path, flight: RunUsage, with_records: bool) -> Path:
        kept = folder / FLIGHT_FOLDER
        refuse_planted_links(folder)
        if kept.is_symlink():
            kept.unlink()
        if not kept.is_dir():
            kept.mkdir()
            self._copied = {}
        save_flight(kept, flight)
        liveness.note_lock(kept)
        pids = {str(each.pid) for each in flight.processes}
        for path in _files([flight.spool], "record", "holdings") if with_records else ():
            with contextlib.suppress(FileNotFoundError):
                version = path.stat().st_mtime_ns
                if path.stem in pids and self._copied.get(path.name) != version:
                    _replace(kept / f"{path.stem}.copy{path.suffix}", read_plain(path))
                    self._copied[path.name] = version
        for path in _files([kept], "record", "holdings"):
            # A later one is of a worker that the look did not yet know.
            if (
                path.name.partition(".")[0] not in pids
                and timestamp(path.stat().st_mtime) < flight.time
            ):
                path.unlink()
                self._copied.pop(path.name.replace(".copy", ""), None)
        return kept


def remove_flight(folder: Path) -> None:
    with contextlib.suppress(OSError):
        refuse_planted_links(folder)
        shutil.rmtree(folder / FLIGHT_FOLDER, ignore_errors=True)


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


def read_records(flight: RunUsage, *also: Path) -> Recordings:
    """The newest of each process, from the spool and from these folders."""
    folders = [*also, flight.spool]
    records: dict[int, Record] = {}
    for record in sorted(
        (parse_record(data, flight.script) for _, data in _contents(folders, "record")),
        key=lambda record: record.time,
    ):
        records[record.pid] = record
    holdings = {
        int(path.name.partition(".")[0]): _load(Holdings, data)
        for path, data in _contents(folders, "holdings")
    }
    return Recordings(flight, records, holdings)


def read_peak_record(spool: str, pid: int) -> Record | None:
    try:
        return parse_record(read_plain(f"{spool}/{pid}.peak"))
    except OSError:
        return None


def read_recordings(folder: Path) -> Recordings | None:
    """What a run that could not finish has left in its folder."""
    kept = folder / FLIGHT_FOLDER
    flights = [_load(RunUsage, data) for _, data in _contents([kept], "flight")]
    flights += [
        _load(RunUsage, data) for _, data in _contents([it.spool for it in flights], "flight")
    ]
    return read_records(max(flights, key=lambda each: each.time), kept) if flights else None
