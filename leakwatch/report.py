"""The report's data types. Their fields are the keys of `report.json`; sizes are bytes."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from leakwatch.model.codec import check_format, from_plain

FORMAT = 1

Verdict = Literal["leak", "bounded", "stable", "undecided"]
WORST_FIRST: tuple[Verdict, ...] = ("leak", "bounded", "stable", "undecided")

Kind = Literal[
    "retained", "unowned", "garbage", "native", "threads", "descriptors", "processes", "filling",
    "allocator", "copy_on_write", "mapped", "shared", "gpu", "unexplained",
]  # fmt: skip
# The rates of these kinds count things, not bytes.
COUNTED_KINDS = ("threads", "descriptors", "processes")

State = Literal["running", "silent", "finished", "killed"]
Resource = Literal["memory", "gpu", "shared_memory", "descriptors", "mappings"]
UseKind = Literal[
    "allocator", "garbage", "leakwatch", "mapped", "imports", "older", "outside", "shared", "inherited"
]  # fmt: skip
Role = Literal["parameters", "gradients", "optimizer", "activations"]
Why = Literal["leak", "peak", "size", "fragmentation", "neighbours"]
Action = Literal["allocates", "keeps", "stores", "touches"]


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str


@dataclass(frozen=True)
class Site:
    """A line with a part in growing memory. A thread that Python did not start has no file."""

    file: str | None
    line: int | None
    function: str | None
    native: str | None = None
    bytes: int | None = None
    stack: tuple[Frame, ...] = ()  # innermost first
    source: str | None = None
    native_stack: tuple[str, ...] = ()  # innermost first
    action: Action = "allocates"


@dataclass(frozen=True)
class Package:
    """An installed distribution."""

    name: str
    version: str


@dataclass(frozen=True)
class HolderDetail:
    type: str
    length: int | None = None
    entries_per_step: float | None = None
    entries_per_second: float | None = None
    bytes: int | None = None
    path: tuple[tuple[str, str], ...] = ()  # each name from the root on, with its type


@dataclass(frozen=True)
class TypeGrowth:
    """In a check, the objects of one type that a holder gains with each call."""

    type: str
    objects: float
    bytes: float
    inside: tuple[str, ...] = ()  # the types between the holder and the first that was found


@dataclass(frozen=True)
class Finding:
    """One thing that grows, in one process."""

    verdict: Verdict
    kind: Kind
    confidence: Literal["suspected", "confirmed"] = "suspected"
    active: bool = True
    pid: int = 0
    process: str = ""
    node: str | None = None
    per_step: float | None = None
    per_second: float | None = None
    ceiling: int | None = None
    size: int | None = None
    explains: float | None = None
    sites: tuple[Site, ...] = ()
    holder: str | None = None
    holder_detail: HolderDetail | None = None
    cause: str | None = None
    fix: str | None = None
    call: str | None = None  # in a check, the call that it comes with; a step is then one call
    id: int = 0  # with the node and pid, names this finding for as long as it stands
    device: str | None = None
    package: Package | None = None  # if the fault lies in it, and not in the user's code
    link: str | None = None  # to the upstream report of a known leak
    cycle: str | None = None  # the references that lead from an object back to itself
    # These two are what comes with processes that pile up.
    bytes_per_second: float | None = None
    descriptors_per_second: float | None = None
    types: tuple[TypeGrowth, ...] = ()  # the most bytes first
    other_holders: tuple[str, ...] = ()  # containers that grow along with the holder
    native_holder: str | None = None  # the C++ object or the library's variable that keeps it
    lost: bool | None = None  # whether no pointer leads to it; None if that is not known
    holes: float | None = None  # the share of the rate that is free memory between its blocks

    @property
    def key(self) -> tuple[str | None, int, int]:
        return self.node, self.pid, self.id

    @property
    def place(self) -> tuple[object, ...]:
        """The same for one leak in several processes, or found by two watches."""
        return self.kind, self.device, *((site.file, site.line) for site in self.sites[:1])


@dataclass(frozen=True)
class Vitals:
    """One process's figures at one moment. What cannot be read there is None."""

    rss_bytes: int
    anonymous_bytes: int  # swapped pages included
    file_bytes: int | None = None
    shared_bytes: int | None = None
    heap_bytes: int | None = None  # in use, from malloc and Python's allocator
    allocator_free_bytes: int | None = None
    mapping_bytes: int | None = None  # private writable memory that is no allocator's
    python_blocks: int | None = None
    threads: int | None = None
    descriptors: int | None = None
    children: int | None = None
    private_bytes: int | None = None
    proportional_bytes: int | None = None
    gpu_allocated_bytes: int | None = None
    gpu_reserved_bytes: int | None = None
    high_water_bytes: int | None = None  # the highest RSS so far, as the kernel has it
    imported_bytes: int | None = None  # about what the imports since the watch began have taken
    closed_segment_bytes: int | None = None  # shared memory that it closed without unlinking

    @property
    def own_bytes(self) -> int:
        """What would be freed if the process ended."""
        return self.anonymous_bytes if self.private_bytes is None else self.private_bytes


@dataclass(frozen=True)
class Device:
    """One process's part of one GPU, as its framework counts it."""

    name: str
    allocated_bytes: int
    reserved_bytes: int
    high_bytes: int  # the most that was allocated of late
    limit_bytes: int | None = None
    limit_source: str | None = None
    # What the driver counts beyond `reserved_bytes`: contexts, other libraries and other processes.
    outside_bytes: int | None = None
    total_bytes: int | None = None  # the whole device, whatever the limit


@dataclass(frozen=True)
class Process:
    pid: int
    role: str
    index: int | None = None
    command: str | None = None  # for the role "other"
    node: str | None = None
    rank: int | None = None
    alive: bool = True
    watched: Literal["inside", "outside"] = "inside"
    verdict: Verdict = "undecided"
    rules_out_per_second: float | None = None
    growth_per_second: float | None = None
    vitals: Vitals | None = None
    descriptor_limit: int | None = None
    own_faults: int = 0  # page faults that explaining caused
    growing_seconds: float | None = None  # how long `growth_per_second` has been steady
    devices: tuple[Device, ...] = ()
    identity: str | None = None  # unlike its pid, no other process has had it
    silent: bool = False  # its watch has stopped reporting
    rising: bool = False  # its memory still grows, and no finding says where that ends
    gained_bytes: int | None = None  # how far its floor has risen since its first step
    level_bytes: int | None = None  # its usual anonymous memory in the later half of its watch
    most_workers: int | None = None  # that it has had at once, of those that multiprocessing starts
    name: str = field(init=False)

    def __post_init__(self) -> None:
        rank = "" if self.rank is None else f"rank {self.rank} "
        index = "" if self.index is None else f" {self.index}"
        command = f" ({self.command})" if self.command else ""
        object.__setattr__(self, "name", rank + self.role + index + command)


@dataclass(frozen=True)
class Limit:
    """A bound on memory, and how much of it is taken, by this run and any other under it."""

    source: str
    bytes: int
    used_bytes: int


@dataclass(frozen=True)
class Node:
    name: str | None
    limit: Limit | None = None
    object_store_bytes: int | None = None
    host: str | None = None


@dataclass(frozen=True)
class Forecast:
    """When a limit will be reached. The times are None if growth ends before that."""

    resource: Literal["memory", "gpu", "descriptors"]
    limit: int
    limit_source: str
    used: int
    node: str | None = None
    seconds: float | None = None
    seconds_range: tuple[float, float] | None = None
    step: int | None = None
    step_range: tuple[int, int] | None = None
    planned_steps: int | None = None
    fits: bool | None = None
    device: str | None = None


@dataclass(frozen=True)
class Tensors:
    """A device's tensors of one shape and type."""

    shape: tuple[int, ...]
    dtype: str
    count: int = 1
    bytes: int = 0  # of them all


@dataclass(frozen=True)
class Piece:
    """Something inside a holder. A list of these is a tree, with each before those inside it."""

    name: str  # as it follows its parent's, such as ".images" or "['train']"
    bytes: int
    detail: str | None = None  # as in `Use`
    depth: int = 0  # 0 for those directly in the holder


@dataclass(frozen=True)
class Use:
    """One thing that takes memory. The last of a list is the rest, with no holder and no site."""

    bytes: int
    role: Role | None = None
    holder: str | None = None
    sites: tuple[Site, ...] = ()
    processes: tuple[str, ...] = ()
    ceiling: int | None = None  # of a buffer that has yet to fill
    kind: UseKind | None = None  # for memory that is none of the program's own data
    detail: str | None = None  # what its holder is, such as "a list of 2,000,000 str"
    pieces: tuple[Piece, ...] = ()  # the largest things in its holder
    assigned_at: Site | None = None  # found in the source, for a holder that has no sites
    # The rest is for a GPU.
    modules: tuple[tuple[str, int], ...] = ()  # the largest makers of activations, with their bytes
    leaked: int | None = None  # the part that earlier steps left
    pins: int | None = None  # free memory that the allocator cannot join because of it
    tensors: tuple[Tensors, ...] = ()  # the shapes that take the most


@dataclass(frozen=True)
class Fix:
    """One change to a program that ran out of a GPU's memory."""

    name: str  # the kind of change, the same in every framework
    text: str
    frees: int | None = None  # about how much lower the run's highest need would be
    fits: bool | None = None  # whether this change alone should be enough
    value: int | None = None  # the number that the text names, such as a batch size


@dataclass(frozen=True)
class StepMoment:
    """What was allocated on a device at one moment of a step."""

    seconds: float  # since the step began
    parameters: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    other: int = 0


@dataclass(frozen=True)
class Breakdown:
    """What a process had on the host at its peak, in the parts that two runs are compared by."""

    lines: tuple[Site, ...] = ()  # the largest first
    mapped_bytes: int = 0  # libraries' code and other files, which the kernel can take back
    shared_bytes: int = 0
    inherited_bytes: int = 0  # the anonymous memory that it was forked with
    older_bytes: int = 0  # what it had before the watch, beyond that
    imported_bytes: int = 0  # what imports have allocated during the watch
    leakwatch_bytes: int = 0  # its tables and stacks
    free_bytes: int = 0  # the most that its allocators were seen to hold unused, at any time
    sampled: tuple[int, ...] = ()  # the indices of the lines whose bytes are estimates
    fullest_lines: tuple[Site, ...] = ()  # when the lines had the most, if that was not at the peak
    holders: tuple[Use, ...] | None = None  # of a worker's older bytes, if it looked for them


@dataclass(frozen=True)
class Peak:
    """A process's high-water mark. It has uses if it stands well above the process's floor."""

    resource: Resource = "memory"
    device: str | None = None
    pid: int = 0
    process: str = ""
    node: str | None = None
    bytes: int = 0
    step: int | None = None
    time: float | None = None  # Unix time; None if it came before the watch
    uses: tuple[Use, ...] = ()
    with_leakwatch: int | None = None  # the kernel's higher mark, if a look at the heap set that
    breakdown: Breakdown | None = None  # on the host
    through_step: tuple[StepMoment, ...] = ()  # on a GPU, the step that had this peak
    # On a GPU, equal stretches of the run: each one's first step, and the least and the most in it.
    through_run: tuple[tuple[int, int, int], ...] = ()

    @property
    def own_bytes(self) -> int:
        """Without what the process was forked with."""
        return self.bytes - (self.breakdown.inherited_bytes if self.breakdown else 0)


@dataclass(frozen=True)
class SharedPages:
    """Pages that other processes may have too: a mapped file, or what a fork has left in common."""

    key: str  # the same in each process that has them
    bytes: int  # all that this process has of them
    proportional_bytes: int  # with each page divided among the processes that have it
    use: Use | None = None  # the row that they get. None if they are within the other rows.


@dataclass(frozen=True)
class Usage(Peak):
    """What took one process's memory, or its part of one GPU, at the moment `time`."""

    limit: Limit | None = None  # the tightest, with all that was in use under it
    request: int = 0  # the number of the request that it answers; 0 if nobody asked
    paused_seconds: float = 0.0  # the program was held up for about this long to take it
    note: str | None = None  # what could not be seen, and why
    shared: tuple[SharedPages, ...] = ()  # `bytes` has only those that no earlier process has


@dataclass(frozen=True)
class OutOfMemory:
    """Why the run, or one of its workers, ended for lack of memory."""

    resource: Resource
    why: Why
    device: str | None = None
    pid: int = 0
    process: str = ""
    node: str | None = None
    step: int | None = None
    time: float | None = None  # Unix time at which `used` was measured
    requested: int | None = None
    used: int | None = None
    limit: int | None = None
    limit_source: str | None = None
    at: Site | None = None
    uses: tuple[Use, ...] = ()
    evidence: str | None = None  # how it is known that this is what ended it
    cause: str | None = None
    fix: str | None = None
    frees: int | None = None  # about how much the fix would
    used_by_leakwatch: int | None = None  # about how much of `used` is its own
    # The rest is for a GPU.
    requested_tensor: Tensors | None = None
    options: tuple[tuple[str, str], ...] = ()  # the settings that matter, each with its state
    needs: int | None = None  # an estimate of the run's highest need, had it gone on
    fixes: tuple[Fix, ...] = ()  # the best first, which `fix` and `frees` repeat


@dataclass(frozen=True)
class Report:
    """What is known about a run, over all its processes."""

    format: int = FORMAT
    verdict: Verdict = "undecided"
    findings: tuple[Finding, ...] = ()
    processes: tuple[Process, ...] = ()
    forecast: Forecast | None = None
    ignored: tuple[Finding, ...] = ()
    nodes: tuple[Node, ...] = ()
    state: State = "running"
    step: int | None = None
    started: float | None = None  # Unix times
    updated: float | None = None
    notes: tuple[str, ...] = ()
    peaks: tuple[Peak, ...] = ()
    out_of_memory: OutOfMemory | None = None
    usage: tuple[Usage, ...] = ()  # the last that was taken of each process and GPU
    command: str | None = None  # as a shell would take it, with secrets masked
    python: str | None = None  # its version
    packages: tuple[Package, ...] = ()

    @property
    def has_ended(self) -> bool:
        return self.state in ("finished", "killed")

    def to_json(self) -> str:
        return json.dumps(self, default=vars)

    def to_dict(self) -> dict[str, Any]:
        return dict(json.loads(self.to_json()))

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Report:
        check_format("the report", from_plain(int, data["format"], "format"), FORMAT)
        return from_plain(cls, data, "the report")


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=WORST_FIRST.index, default="undecided")
