"""What a run's session asks of each watch that takes part in it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from leakwatch.process.progress import Progress
from leakwatch.report import Report
from leakwatch.run.publisher import Publisher
from leakwatch.settings import Settings
from leakwatch.transports.ray.connection import NamedActors


class Subject(NamedTuple):
    """What is watched under `leakwatch run` or `attach`, where that is not simply this process."""

    command: str | None = None  # which tells this one from a shell script's other programs
    watched_pid: int | None = None  # a process that this one only watches
    watched_identity: str | None = None


class Member(Protocol):
    """A `LeakWatch` or callback. All that are active in a process share one session."""

    settings: Settings
    progress: Progress
    publisher: Publisher | None
    actors: NamedActors | None
    subject: Subject
    loggers: Sequence[object]  # the framework's own, of which some may have a tracker's run
    logs_headline_to_events: bool  # through the framework's own TensorBoard logger

    def receive(self, report: Report) -> None: ...

    def hear_limit_is_imminent(self, is_across_steps: bool) -> None: ...

    def stop_at_exit(self, error: BaseException | None) -> None: ...


def publishers_of(members: Iterable[Member]) -> list[Publisher]:
    return list(dict.fromkeys(each.publisher for each in members if each.publisher))
