"""Where this process reports to, and how its children learn where they will.

Every worker imports this, so it imports next to nothing. It also runs on the program's threads, so
it asks `os.access`, where `os.path.exists` would swallow a signal handler's `TimeoutError`.
"""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

from leakwatch.probes import torch_loaders

if TYPE_CHECKING:
    from collections.abc import Callable

    from leakwatch.model.flight import DeviceRefusal
    from leakwatch.transports.link import Link

_CONFIG_KEY = "leakwatch"
_PID_NAMESPACE = "/proc/self/ns/pid"
# A child may have another Python, with no leakwatch in it, so a ticket names only built-ins.
_REDEEM = """
try:
    from leakwatch.attach import entry
    from leakwatch.probes import torch_loaders
except ImportError:
    pass
else:
    torch_loaders.data_set_number = {}
    entry.{}({!r})
"""

upwards: str | None = None  # the spool that this process reports to
offered: str | None = None  # the spool that its children report to
far_link: Link | None = None  # to a collector that may be on another host; it replaces `upwards`
far_refusals: Callable[[DeviceRefusal], None] | None = None  # tells it of a failure on a GPU
hosts_watch = False  # while the program has a watch of its own here, which sends the snapshots
guest_in: int | None = None  # this process's pid, while `leakwatch attach` has a watch in it


class Ticket:
    """Unpickling this calls a function of `attach.entry` in that process, and gives `text`."""

    def __init__(self, function: str, spool: str, text: str = "") -> None:
        self._call, self._text = (function, spool), text

    def __reduce__(self) -> tuple[Any, ...]:
        source = _REDEEM.format(torch_loaders.number_the_worker_being_started(), *self._call)
        return eval, (f"exec({source!r}, {{}}) or {self._text!r}", {})


def offer(spool: str | None) -> None:
    """Tells every child that is started from now on to report to `spool`."""
    global offered
    if is_guest():
        return
    offered = spool
    # Private, but copied into each Process and pickled with it on every supported Python.
    config = sys.modules["multiprocessing"].current_process()._config
    if spool:
        config[_CONFIG_KEY] = Ticket("expect", spool)
    else:
        config.pop(_CONFIG_KEY, None)


def is_guest() -> bool:
    return guest_in == os.getpid()


def reports_upwards() -> bool:
    return upwards is not None and os.access(upwards, os.F_OK)


def invitation_path(pid: int | str) -> str:
    """A link there, to a spool, asks that process to report to it. Looking for it cannot block."""
    folder = "/dev/shm" if os.access("/dev/shm", os.W_OK) else "/tmp"
    # Containers can share that folder, and have the same pids.
    namespace = os.stat(_PID_NAMESPACE).st_ino if os.access(_PID_NAMESPACE, os.F_OK) else 0
    return f"{folder}/leakwatch-invitation-{namespace}-{pid}"
