"""The data that probes hand to the analysis. None of it refers to an object of the user's."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, Protocol, TypeVar

from leakwatch.report import Frame, Package, Site, Vitals

KIB = 1024
MIB = 1024 * KIB


_Result = TypeVar("_Result")


class Attempt(Protocol):
    """Runs one probe so that its failure affects no other. Returns None if the probe failed."""

    def __call__(self, name: str, probe: Callable[[], _Result], /) -> _Result | None: ...


class Pool(IntEnum):
    """What a traced call asked for. The order is that of `Pool` in sampler.h."""

    PYTHON = 0
    MALLOC = 1
    MAPPING = 2
    SHARED = 3
    THREAD = 4
    DESCRIPTOR = 5
    DEVICE = 6  # a GPU's memory, which has its own tracer
    PROCESS = 7
    FOLLOWED = 8  # not a sample: an object or a call that stepping.c follows


class Moment(NamedTuple):
    seconds: float
    step: int = 0
    cycle: int = 0  # rollouts, epochs or iterations completed
    work: int = 0  # the same for all steps that are made from one call stack; 0 if unknown


class Line(NamedTuple):
    """What can be blamed: a line of Python or, for a thread with no frames, a native library."""

    file: str
    line: int = 0
    function: str = ""


class WarmUp(NamedTuple):
    """How long growth may go on and still be taken for warm-up."""

    recurrences: float  # until it has come at this many different steps
    seconds: float  # or, while no step passes, until it has lasted this long


# It takes three rises to tell a leak from warm-up. Most loading is over within a minute.
ORDINARY = WarmUp(3, 60.0)
# A healthy run compiles at its first step, its last short batch and its first evaluation.
COMPILING = WarmUp(6, 60.0)
IMPORTING = WarmUp(math.inf, math.inf)


class Source(NamedTuple):
    """The allocations of one line that pass through one innermost frame."""

    pool: Pool
    line: Line
    inner: Line
    warm_up: WarmUp = ORDINARY


class Sample(NamedTuple):
    line: Line
    size: int
    bytes: float  # how many bytes of allocations this sample represents
    is_object: bool  # allocated by Python or NumPy, not by other native code
    may_be_owned: bool = False  # a Python object may own it: torch or an extension made it
    is_from_compiler: bool = False
    iteration: int = 0  # the iteration in which a device's block was allocated


@dataclass(frozen=True)
class Reading:
    moment: Moment
    vitals: Vitals
    traced: Mapping[Source, float] | None = None  # live bytes allocated since the trace began
    sample_bytes: int = 0  # how many bytes one sample represents
    is_fresh_start: bool = False  # discard the earlier readings, which were start-up
    is_between_steps: bool = False
    room_bytes: int | None = None  # what is left for this process under its limit
    modules: int = 0  # how many have been imported
    has_other_allocator: bool = False  # malloc is not glibc's


@dataclass(frozen=True)
class Holder:
    """A container, buffer or autograd graph that keeps growing memory alive."""

    name: str
    type: str
    path: tuple[tuple[str, str], ...] = ()
    shares: Mapping[Line, float] = field(default_factory=dict)  # its sampled bytes, by line
    length: int | None = None
    grew: bool | None = None  # during the inspection; None if nothing was allocated meanwhile
    entries_per_second: float | None = None
    entries_per_step: float | None = None
    deep_bytes: int | None = None
    shared_bytes: int = 0  # the part of `deep_bytes` that something else keeps alive too
    filled: float | None = None  # the part of its capacity in use, if it has one
    entry_types: tuple[str, ...] = ()
    owns_native: bool = False  # its entries own memory that cannot be seen from Python
    is_buffer: bool = False
    is_chain: bool = False  # the head of a linked list
    is_opaque: bool = False  # only native code can see its entries
    is_native_container: bool = False  # one object, whose native pointers lead to the memory
    is_library_local: bool = False  # a local variable of a function in a package
    has_graph: bool = False
    on_device: bool = False
    steps: tuple[int, ...] = ()  # the path steps that lead to it, as indexes
    owner_modules: tuple[str, ...] = ()  # of the library objects that contain it
    packages: tuple[Package, ...] = ()  # the installed packages of those modules
    stored_at: tuple[Site, ...] = ()  # the user's lines that add to it


@dataclass(frozen=True)
class PreallocatedBuffer:
    """Memory of a fixed size whose pages are taken as they are first written or read."""

    name: str
    type: str
    bytes: int
    resident_bytes: int
    path: tuple[tuple[str, str], ...] = ()
    owner_types: tuple[str, ...] = ()


# A line loses memory if no pointer leads to this share of its blocks.
LEAST_LOST = 0.1


@dataclass(frozen=True)
class Blocks:
    """A line's sampled bytes that stayed alive throughout a heap inspection."""

    object_bytes: float = 0  # Python objects, and the data of arrays
    native_bytes: float = 0
    garbage_bytes: float = 0  # the part that only reference cycles hold
    lost_bytes: float = 0  # the part that a scan found no pointer to
    variables_bytes: float = 0  # the part that a library's variables lead to

    @property
    def bytes(self) -> float:
        return self.object_bytes + self.native_bytes

    @property
    def is_lost(self) -> bool:
        """A share is enough, since one stale pointer can make much lost memory look kept."""
        return self.lost_bytes > LEAST_LOST * self.bytes

    @property
    def is_kept_by_a_variable(self) -> bool:
        return self.variables_bytes > self.bytes / 2


class KeeperKind(IntEnum):
    """The order is that of `KeeperKind` in scan.c."""

    NOTHING = 0
    PYTHON_OBJECT = 1
    VARIABLE = 2  # of a native library
    OTHER_MEMORY = 3  # such as a stack or a private pool, where the pointer may be stale


class Keeper(NamedTuple):
    """Where the shortest chain of pointers to a block begins."""

    kind: KeeperKind
    node: int = 0  # of the Python object
    variable: int = 0  # its address
    package: Package | None = None  # that has the variable
    objects: tuple[tuple[int, str], ...] = ()  # the C++ objects on the way: a number and a class


class NativeHolder(NamedTuple):
    """The native part of the path to a line's memory."""

    classes: tuple[str, ...] = ()  # of C++ objects, the nearest first
    variable: str = ""  # "library: name", if the path begins at one
    package: Package | None = None


class CalledPackages(NamedTuple):
    """The packages whose code a line of the user's calls into, innermost first."""

    native: tuple[Package, ...] = ()
    python: tuple[Package, ...] = ()


class Call(NamedTuple):
    """A call that was seen to keep an object or to take pages, or that is handed an object."""

    site: Site
    context: str = ""  # the user's code near the call
    extension: str = ""  # the native library or module that is called, if known
    package: Package | None = None  # the package of `extension`
    called_package: Package | None = None  # the package that the user's line calls, if another


class Cycle(NamedTuple):
    name: str
    package: Package | None = None  # the package that defines the class in the cycle


@dataclass(frozen=True)
class Inspection:
    """What a heap inspection found: two views of the heap, a moment apart, and the traced lines."""

    sites: Mapping[Line, Site] = field(default_factory=dict)
    blocks: Mapping[Line, Blocks] = field(default_factory=dict)
    holders: tuple[Holder, ...] = ()
    reserves: tuple[PreallocatedBuffer, ...] = ()
    context: Mapping[Line, str] = field(default_factory=dict)  # the user's code near each line
    # From each line's main stacks.
    frames: Mapping[Line, frozenset[Frame]] = field(default_factory=dict)
    beneath: Mapping[Line, CalledPackages] = field(default_factory=dict)
    keepers: tuple[Call, ...] = ()  # calls that add references to lost objects, commonest first
    handed_to: tuple[Call, ...] = ()  # calls that are given the lost objects
    touching: Call | None = None  # the call that first writes a private pool's pages
    native_holders: Mapping[Line, NativeHolder] = field(default_factory=dict)
    users_lines: Mapping[str, Site] = field(default_factory=dict)  # by a cause's `users_code`
    cycle: Cycle | None = None
    has_samples: bool = False  # false under tracemalloc, which gives no addresses
    complete: bool = False  # the whole heap was copied, so "no holder" means there is none
    collector_enabled: bool = True
    exit_handlers_grew: bool = False
    garbage_types: tuple[str, ...] = ()
    garbage_share: float = 0  # the count of objects in garbage, over that of all the others
    garbage_extensions: frozenset[str] = frozenset()  # modules whose objects pile up in garbage
    commonest_thread: str | None = None
    commonest_descriptor: str | None = None


@dataclass(frozen=True)
class ObjectCounts:
    """A census of the objects that the collector tracks."""

    total: int
    diff: int | None
    growing: tuple[tuple[str, int], ...]  # each growing type's change since the last census


@dataclass(frozen=True)
class LineStat:
    """One line in a tracemalloc snapshot, and its change since the one before."""

    file: str
    line: int
    bytes: int
    blocks: int
    bytes_diff: int
    blocks_diff: int
