"""The staging area: a private temporary folder in which runs write what is meant for a bucket.

The runs of one process, or a job's ranks on one host, share an area and its uploader. That is a
process of its own: a bucket's library is large and does not survive a fork, and a thread could
not upload during the very call that keeps the GIL while it takes the last of the memory.

    NAME/         the run's folder for one URL
    NAME.json     that URL, and the subfolder of it that is this run's own
    NAME.send     a run whose trackers are to get its post-mortem, if it dies
    clients/      a file for each process that uses the area; the uploader ends after the last
    requests/     a file for each client that waits, removed once all has been uploaded
    messages/     what the uploader has to say, for a client to print
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from leakwatch.probes import liveness
from leakwatch.support.buckets import Bucket
from leakwatch.support.files import read_plain, write_bytes
from leakwatch.transports.spool import is_this_users, temporary_folder

RUN_PREFIX = "run-"
_PREFIX = "leakwatch-upload-"


class Destination(NamedTuple):
    bucket: Bucket
    subfolder: str  # these sort by the time at which their runs began


class Tracked(NamedTuple):
    """A run with `send_to`. Its folder may be anywhere."""

    folder: str
    identity: str
    send_to: list[str]


class Staging:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._clients, self._requests = path / "clients", path / "requests"
        self._messages = path / "messages"

    @classmethod
    def around(cls, folder: Path) -> Staging | None:
        """The area that this folder is in, if any."""
        area = next((each for each in folder.parents if each.name.startswith(_PREFIX)), None)
        return cls(area) if area else None

    @classmethod
    def join(cls, launch: str) -> Staging:
        """Makes this process a client of its launch's area, which it creates if it is the first."""
        for number in itertools.count():
            area = cls(Path(temporary_folder(), f"{_PREFIX}{os.geteuid()}-{launch}-{number}"))
            if not os.path.lexists(area.path):
                area._create()
            if is_this_users(area.path) and not area.path.is_symlink():
                with contextlib.suppress(FileNotFoundError):  # its uploader is ending
                    write_bytes(area._clients / liveness.own_identity(), b"")
                    return area
        raise AssertionError("the count has no end")

    def _create(self) -> None:
        """It appears whole, since another rank may join it at once."""
        draft = Staging(Path(tempfile.mkdtemp(prefix=_PREFIX, dir=self.path.parent)))
        for folder in (draft._clients, draft._requests, draft._messages):
            folder.mkdir()
        try:
            draft.path.rename(self.path)
        except OSError:
            shutil.rmtree(draft.path)
            if not os.path.lexists(self.path):  # otherwise another rank was quicker
                raise

    def folder_for(self, bucket: Bucket) -> Path:
        import hashlib  # it loads OpenSSL, which a run with no bucket is spared

        folder = self.path / hashlib.sha256(os.fsencode(bucket.url)).hexdigest()[:16]
        subfolder = (
            f"{RUN_PREFIX}{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(3).hex()}"
        )
        draft = self.path / f"{os.getpid()}.draft"
        write_bytes(draft, json.dumps([bucket.url, subfolder]).encode())
        with contextlib.suppress(FileExistsError):  # the first one stands
            os.link(draft, folder.with_suffix(".json"))
        draft.unlink()
        return folder

    def folders(self) -> set[Path]:
        return {each.with_suffix("") for each in self.path.glob("*.json")}

    def destination(self, folder: Path) -> Destination:
        name = folder.relative_to(self.path).parts[0]
        url, subfolder = json.loads(read_plain(self.path / f"{name}.json"))
        return Destination(Bucket(url), subfolder)

    def add_tracked(self, run: Tracked) -> None:
        """It replaces the process's earlier one, which has ended."""
        write_bytes(draft := self.path / f"{run.identity}.draft", json.dumps(run).encode())
        draft.rename(self.path / f"{run.identity}.send")

    def tracked(self) -> list[Tracked]:
        return [Tracked(*json.loads(read_plain(each))) for each in self.path.glob("*.send")]

    def close_if_unused(self) -> bool:
        """Whether the last client has ended. From then on, no other can join."""
        for client in self._clients.glob("*"):
            if liveness.exists(client.name):
                return False
            client.unlink()
        with contextlib.suppress(OSError):  # one has just joined
            self._clients.rmdir()
        return not self._clients.exists()

    def request_upload(self) -> Path:
        """The file exists until all that has been written so far is in the bucket."""
        write_bytes(request := self._requests / os.urandom(8).hex(), b"")
        return request

    def requests(self) -> list[Path]:
        return list(self._requests.iterdir())

    def post(self, level: int, text: str) -> None:
        draft = self.path / "message.draft"
        write_bytes(draft, json.dumps([level, text]).encode())
        draft.rename(self._messages / str(time.time_ns()))

    def take_messages(self) -> Iterator[tuple[int, str]]:
        """Each goes to only one of the clients."""
        for path in sorted(self._messages.glob("*")):
            with contextlib.suppress(OSError):
                level, text = json.loads(read_plain(path))
                path.unlink()
                yield level, text


def name_of(folder: Path) -> str:
    """What the user calls a run's folder: its URL, if it is bound for a bucket."""
    with contextlib.suppress(OSError):  # the user's own folder may have such a name
        if area := Staging.around(folder):
            return str(area.destination(folder).bucket)
    return str(folder)
