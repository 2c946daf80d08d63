"""The watched process's side of the uploader: it starts it, gives it work, and waits for it at the exit."""

from __future__ import annotations

import atexit
import contextlib
import json
import logging
import os
import signal
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from leakwatch import startup
from leakwatch.outputs.phrases import plain
from leakwatch.probes import liveness
from leakwatch.probes.ranks import Rank
from leakwatch.support.buckets import Bucket
from leakwatch.support.messages import say, wait_for_messages
from leakwatch.transports.staging import Staging, Tracked

# A pod ends with its first process, so the exit waits this long at most for the last upload.
EXIT_SECONDS = 10.0
LOOK_SECONDS = 0.02
# It leaves its parent at once, so that the program has no child that it did not start, and lets go
# of the descriptors that it has inherited. The working folder may hide modules, so it is not searched.
_LAUNCH = """\
import os, sys
if os.fork():
    os._exit(0)
os.closerange(3, os.sysconf("SC_OPEN_MAX"))
sys.path[:] = filter(None, sys.path + sys.argv[2:])
from leakwatch.run.uploader import main
main(sys.argv[1])
"""

_areas: dict[int, Staging] = {}  # by pid, since a forked child has not joined its parent's
_latest_buckets: dict[int, Bucket] = {}


def local_folder(place: Path | Bucket, rank: Rank | None) -> Path:
    """Where to write what is meant for this place."""
    if isinstance(place, Path):
        return place
    folder = _own_area(rank).folder_for(place)
    _latest_buckets[os.getpid()] = place
    return folder


def send_if_killed(folder: Path, send_to: Iterable[str]) -> None:
    """Has the post-mortem of the run in this folder sent to its trackers, should this process die."""
    _own_area(None).add_tracked(Tracked(str(folder), liveness.own_identity(), list(send_to)))


def _own_area(rank: Rank | None) -> Staging:
    if os.getpid() not in _areas:
        area = Staging.join(rank.launch if rank else liveness.own_identity())
        _start_uploader(area)
        _areas[os.getpid()] = area
    return _areas[os.getpid()]


def _start_uploader(area: Staging) -> None:
    import posix  # gevent replaces these two functions in `os`

    variables = startup.without_variables(os.environ)
    # What the program has put in fsspec's settings, such as an endpoint, goes along.
    for scheme, options in getattr(sys.modules.get("fsspec.config"), "conf", {}).items():
        with contextlib.suppress(TypeError):  # an object cannot
            variables[f"FSSPEC_{scheme.upper()}"] = json.dumps(options)
    command = [sys.executable, "-c", _LAUNCH, str(area.path), *map(str, sys.path)]
    pid = posix.posix_spawn(
        sys.executable,
        command,
        variables,
        file_actions=[(os.POSIX_SPAWN_OPEN, it, os.devnull, os.O_RDWR, 0) for it in range(3)],
        setsid=True,
        setsigmask=signal.valid_signals(),  # a scheduler signals each process of a job that it ends
    )
    with contextlib.suppress(ChildProcessError):  # the program reaps all its children
        posix.waitpid(pid, 0)


def pass_on_messages(folder: Path) -> None:
    """Prints what the uploader has to say, if this folder has one."""
    if area := Staging.around(folder):
        for level, text in area.take_messages():
            say(level, text)


@atexit.register  # before any watch's own handler, and so run after it
def wait_for_upload() -> None:
    if (bucket := _latest_buckets.pop(os.getpid(), None)) is None:
        return
    area = _areas[os.getpid()]
    try:
        request = area.request_upload()
    except FileNotFoundError:
        trouble = f"its temporary folder {area.path} was deleted"
    else:
        for _ in range(int(EXIT_SECONDS / LOOK_SECONDS)):
            if not request.exists():
                break
            time.sleep(LOOK_SECONDS)
        pass_on_messages(request)
        trouble = f"they are in {area.path}, and the upload goes on for a while" * request.exists()
    if trouble:
        say(
            logging.WARNING,
            plain(f"leakwatch: the last files have not reached {bucket}: {trouble}"),
        )
    wait_for_messages()
