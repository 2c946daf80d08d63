"""What is sent to a tracker, and what each tracker's client must be able to do."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any, NamedTuple, Protocol

from leakwatch.support.masking import masked

VERDICT_KEY, DIAGNOSIS_KEY = "leakwatch/verdict", "leakwatch/diagnosis"
DIAGNOSIS_FILE = "leakwatch/diagnosis.txt"
# Once a run's process has died, the tracker has this long to answer each request.
ANSWER_SECONDS = 5


class Point(NamedTuple):
    step: int
    unix_time: float
    figures: Mapping[str, float]


class Diagnosis(NamedTuple):
    verdict: str
    text: str


class Address(NamedTuple):
    """How another process can find a run. It holds no secret."""

    tracker: str
    server: str  # a URL, or a local database or folder
    run: str
    folder: str | None = None  # the run's own, if it is kept on this machine only


class TrackerRun(Protocol):
    """A run that the program has opened. Only the methods that send may block."""

    address: Address
    has_local_locks: bool  # whether sending takes locks that a forked child would inherit

    def add_point(self, point: Point) -> None: ...

    def send_points(self, is_last: bool) -> None: ...

    def send_diagnosis(self, diagnosis: Diagnosis) -> bool:
        """False if the run has been finished, and this process can no longer reach it."""

    def send_alert(self, title: str, text: str) -> None: ...

    def send_to_neighbour(self, address: Address, diagnosis: Diagnosis) -> None:
        """For an ended run on the same server, with this run's credentials."""

    def release(self) -> None:
        """Takes our hooks out of the program's objects."""


# Runs a job for a run on the thread that sends.
CallSoon = Callable[[TrackerRun, Callable[[], object]], None]


class Client(Protocol):
    """Finds the program's runs. It imports the tracker's library only to send."""

    def open_runs(self) -> Mapping[str, Any]:
        """The oldest first, each under a key that it keeps. Each value is for `join`."""

    def add_loggers(self, loggers: Sequence[object]) -> None:
        """A framework's own loggers, some of which may have a run."""

    def reads_events(self) -> bool:
        """Whether the tracker gets what the program writes for TensorBoard."""

    def join(
        self, found: Any, before_finish: Callable[[], None], call_soon: CallSoon
    ) -> TrackerRun:
        """If the run takes nothing once it is finished, `before_finish` is called just before that."""

    def release(self) -> None: ...

    def before_watch(self) -> None:
        """Called on the program's thread."""

    def send_to_ended(self, address: Address, diagnosis: Diagnosis) -> None:
        """In a process that exists only for this. The run's status stays as it is."""


def client_for(tracker: str) -> Client:
    client: Client = import_module(f"leakwatch.trackers.{tracker}_client").Client()
    return client


def loaded(module: str, name: str) -> Any:
    """A global of a module that the program has imported, or None. It never imports anything."""
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)


def without_secrets(url: str) -> str:
    """Drops the user, the password and the query. A password may have any character in it."""
    return masked(re.sub(r"://.*@", "://", url, flags=re.DOTALL).partition("?")[0])
