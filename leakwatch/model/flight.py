"""What the flight recorder knows of a run, as plain data: enough to say why it died. Times are Unix's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from leakwatch.libraries.device_errors import DeviceError
from leakwatch.report import Limit, OutOfMemory, Resource, Site, Tensors


@dataclass(frozen=True)
class RecordedLine:
    """What one line has allocated since the watch began, and has not freed."""

    site: Site
    resident_bytes: int
    allocated_bytes: int
    largest_block_bytes: int = 0
    time: float = 0.0  # when it last allocated
    context: str = ""  # the user's code near it
    numbers: tuple[int, ...] = ()  # of its sites in the recorder's table
    is_in_arenas: bool = False  # small objects, which cannot be matched to the heap's copy

    @property
    def place(self) -> str:
        """The user's line and the innermost one, since one call may make several things in a library."""
        inner = "".join(f" {frame.file}:{frame.line}" for frame in self.site.stack[:1])
        return f"{self.site.file or self.site.native}:{self.site.line}{inner}"

    @property
    def unwritten_bytes(self) -> int:
        return self.allocated_bytes - self.resident_bytes


class Refusal(NamedTuple):
    """An allocation that failed."""

    bytes: int
    time: float
    site: Site


@dataclass(frozen=True)
class Record:
    """One process at one moment."""

    pid: int
    time: float
    rss_bytes: int
    anonymous_bytes: int
    step: int | None = None
    address_space_bytes: int = 0
    inherited_bytes: int = 0  # the anonymous memory that it was forked with
    lines: Sequence[RecordedLine] = ()  # the largest first
    recorded_bytes: int = 0  # resident, of these lines and of those too small to list
    imported_bytes: int = 0  # the part of those that imports allocated
    older_bytes: int = 0  # the least anonymous memory that it has had since the watch began
    refusal: Refusal | None = None
    generation: int = 0  # changes when the sites get new numbers
    # What leakwatch's tables, copies and stacks take, if the record says so.
    leakwatch_resident_bytes: int | None = None
    leakwatch_address_space_bytes: int | None = None
    name: str = ""  # of the process, as the kernel shows it


class Holding(NamedTuple):
    """One of a process's largest holders: a name that keeps much memory alive."""

    name: str
    resident_bytes: int
    ceiling_bytes: int | None = None  # if it has yet to fill
    shares: Mapping[str, float] = {}  # the recorded bytes that were found in it, by place
    places: Sequence[str] = ()  # of the lines that have half of their bytes in it


class Holdings(NamedTuple):
    """A process's largest holders, when its heap was last searched."""

    items: Sequence[Holding] = ()
    unrecorded_bytes: int = 0  # the anonymous memory that was in no recorded line at that time


class ProcessUsage(NamedTuple):
    """The kernel's figures for one of the run's processes."""

    pid: int
    name: str
    own_bytes: int  # for a worker, without the pages that it shares with the main process
    anonymous_bytes: int
    shared_bytes: int = 0
    address_space_bytes: int = 0
    data_bytes: int = 0
    first_step: int = 0  # at which it was first seen


class LimitUsage(NamedTuple):
    """A limit, how much of it is taken, and how much of that by the run."""

    kind: Literal["memory", "address_space", "shared_memory"]
    source: str
    limit_bytes: int
    used_bytes: int
    own_bytes: int
    pid: int | None = None  # for a limit on each process, the one that is nearest to it
    # The run's lowest use in each step, and its highest use before the present step.
    floors: Sequence[tuple[float, int]] = ()
    survived_bytes: int = 0
    others_at_start_bytes: int = 0
    is_rising: bool = False

    @property
    def room_bytes(self) -> int:
        return self.limit_bytes - self.used_bytes

    @property
    def limit(self) -> Limit:
        return Limit(self.source, self.limit_bytes, self.used_bytes)


class RunUsage(NamedTuple):
    """The run's use of each limit and by each process, when the main process last measured it."""

    time: float
    gauges: Sequence[LimitUsage]  # one for each limit; stored files have this key
    processes: Sequence[ProcessUsage]  # the main process first
    step: int | None = None
    first_step: int = 0
    has_other_ranks: bool = False  # whose memory cannot be told from that of other programs
    kill_count: int | None = None
    kill_count_file: str | None = None
    spool: str | None = None
    script: str | None = None
    waiting_at: Site | None = None  # the main thread's line, once a limit is in sight


@dataclass(frozen=True)
class Recordings:
    """Everything that a post-mortem is made from. Records and holdings are by pid."""

    run_usage: RunUsage
    records: Mapping[int, Record] = field(default_factory=dict)
    holdings: Mapping[int, Holdings] = field(default_factory=dict)


class Raised(NamedTuple):
    """An exception that ended the run."""

    type: str
    at: Site | None = None
    resource: Resource | None = None  # if it says that something ran out
    requested_bytes: int | None = None
    device: int | None = None
    mappings: Limit | None = None  # their count and its limit, if those are what ran out
    # The rest is for a GPU.
    ending: str = ""  # how the run ended, as a clause of a sentence
    is_exit: bool = False  # the program ended itself, and no error is known
    known_as: DeviceError | None = None
    tensor: Tensors | None = None  # that was requested
    is_caught: bool = False  # the program ended while it was handling this
    is_relayed: bool = False  # it was first raised in another process or thread
    is_pinning: bool = False  # it came from pinning memory on the host


class DeviceRefusal(NamedTuple):
    """A process's last failed allocation on a GPU, explained in case it proves to end the run."""

    explanation: OutOfMemory
    stands: bool = True  # False once the process has gone on with its work


class Ending(NamedTuple):
    """What is known of how a process ended."""

    pid: int
    time: float | None = None
    status: int | None = None  # negative for a signal
    raised: Raised | None = None
    kill_count: int | None = None  # the cgroup's, just afterwards
    shared_memory: Limit | None = None  # likewise
    may_be_orderly: bool = False  # all that is known is that a worker is gone
    descriptors_per_second: float = 0.0  # between its last two reports
