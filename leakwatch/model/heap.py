"""A process's objects as plain data: a copy of the heap, and what is seen along paths through it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, IntFlag
from typing import Literal, NamedTuple

from leakwatch.libraries.library import ShellCache
from leakwatch.model.readings import Keeper
from leakwatch.model.shapes import Shape

# Past this many nodes an autograd graph is not counted any further.
MOST_GRAPH_NODES = 30_000

Owner = Literal["user", "library", "leakwatch"]


class RootKind(IntEnum):
    """The order is that of `RootKind` in heap.h."""

    MODULE = 0
    LOCALS = 1  # of a running function
    TEMPORARIES = 2  # its unfinished results and loop iterators, among which some are stale
    GLOBALS = 3  # of running code that belongs to no module
    GARBAGE = 4  # an object in a cycle, whose address is in place of a code's


class Root(NamedTuple):
    kind: RootKind
    name: str  # of the module or function
    thread: int = 0
    depth: int = 0  # of the frame, from the outermost
    code_address: int = 0
    owner: Owner = "user"

    @property
    def is_local(self) -> bool:
        return self.kind in (RootKind.LOCALS, RootKind.TEMPORARIES)


@dataclass(frozen=True)
class ObjectType:
    name: str
    lineage: tuple[str, ...] = ()  # the type and its bases, each with its module
    role: Literal["value", "container", "buffer", "class", "module", "other"] = "other"
    owner: Owner = "library"
    owns_native: bool = False  # memory or a handle that Python cannot see
    is_unsized: bool = False  # an array whose library must be asked for its size
    is_opaque: bool = False  # a container whose entries only native code can see
    overhead_bytes: int = 0  # the native objects behind each one, whatever its size
    address: int = 0

    @property
    def module(self) -> str:
        return self.lineage[0].rpartition(".")[0] if self.lineage else ""

    @property
    def is_instance(self) -> bool:
        """Of a class that says something, as a function or a bound method does not."""
        return self.role == "other" and self.module not in ("builtins", "functools")


class Flag(IntFlag):
    """As in copy.c."""

    CAPPED = 1  # a ring or a cache with a limit
    LIKE_LOCALS = 2  # a dict with the key "self", such as SB3's `callback.locals`
    LARGE_BUFFER = 4
    HAS_GRAPH = 8
    ON_DEVICE = 16


class Hit(NamedTuple):
    """A sampled block that is a node's object, or that one of the object's words points to."""

    address: int
    node: int
    is_the_object: bool


class DeviceTensor(NamedTuple):
    """A node whose buffer is on a device. Addresses are those of whole storages, and 0 for none.

    A tensor that wraps others, as a sharded one does, has no data.
    """

    data: int
    bytes: int
    gradient_data: int
    gradient_bytes: int
    identity: int  # of the native tensor
    gradient_identity: int
    node: int
    device: int
    is_trainable: bool
    shape: Shape | None


@dataclass(frozen=True)
class HeapCopy:
    """A node is an object, or a frame's variables. A number or string is one only if it is large or
    sampled; otherwise its bytes are shared among those that refer to it."""

    # One item for each node.
    addresses: memoryview  # in the lowest 48 bits
    types: memoryview  # indexes of `object_types`
    references: memoryview  # as the object itself counts them, in the lowest 24 bits
    lengths: memoryview
    flags: memoryview
    sizes: memoryview[float]  # in bytes, with the buffer that it owns
    first_edges: memoryview  # and one more item, where the last node's edges end
    # One item for each edge.
    targets: memoryview
    positions: memoryview  # the slot, index or entry in which the parent has it

    object_types: Sequence[ObjectType]  # the first two are for locals and for temporaries
    roots: Sequence[tuple[int, Root]]  # each with its node; the main thread's frames come first
    hits: Sequence[Hit] = ()
    is_whole: bool = True  # False if it was cut short, or was meant to have only a part
    was_cut_short: bool = False  # for time or memory
    device_tensors: Sequence[DeviceTensor] = ()
    handles: Sequence[
        int
    ] = ()  # ints that may be addresses: each inverted, and then its owner's node
    instance_sizes: Sequence[int] = ()  # the fixed part, for each of `object_types`
    # In a weighed copy, rows of `Buffer` in copy.h: those in the process's own pages, and the others.
    own_buffers: bytes = b""
    shared_buffers: bytes = b""


class Step(NamedTuple):
    """One reference along a path."""

    parent: int  # an index of the roots followed by the steps
    type: ObjectType
    position: int = 0
    address: int = 0
    is_settings: bool = False  # a dict whose numbers are read as an instance's are


class Paths(NamedTuple):
    roots: Sequence[Root]
    steps: Sequence[Step]  # each after its parent

    def leading_to(self, index: int) -> Paths:
        """The one path that ends with this step."""
        steps, at = [], len(self.roots) + index
        while at >= len(self.roots):
            steps.append(self.steps[at - len(self.roots)])
            at = steps[-1].parent
        renumbered = [step._replace(parent=n) for n, step in enumerate(reversed(steps))]
        return Paths([self.roots[at]], renumbered)


NO_PATHS = Paths((), ())


class Link(IntEnum):
    """How a parent refers to a child. The order is that of `Link` in follow.c."""

    UNNAMED = 0
    ATTRIBUTE = 1  # or a local variable
    KEY = 2
    INDEX = 3
    NAMESPACE = 4  # the child is its parent's `__dict__`
    CLOSURE_CELL = 5


class Members(NamedTuple):
    """What an instance and its class have that may tell a buffer's count and cap."""

    numbers: Mapping[str, float]
    lengths: Mapping[str, int]
    methods: Sequence[Sequence[str]]  # the names that each method uses, if `len` is among them


@dataclass(frozen=True)
class LiveObject:
    """Where a step leads in the live heap."""

    address: int
    link: Link = Link.UNNAMED
    # The name, key or index. A key that is no plain value is a list of its type's name and address.
    label: object = None
    length: int | None = None
    capacity: int | None = None
    buffer_bytes: int | None = None
    data_address: int = 0
    on_device: bool = False
    has_graph: bool = False
    function: str = ""  # of a generator or coroutine of the user's
    members: Members | None = None
    shell_cache: ShellCache | None = None  # if this is one of the names of a shell's cache
    element_type: str | None = None  # of an array, or of a container whose entries are alike
    shape: tuple[int, ...] | None = None  # of an array


@dataclass
class Contents:
    """What lies at and beneath a step."""

    bytes: float = 0
    own_bytes: float = 0  # those that nothing else keeps alive
    length: int = 0  # how many entries a container had when its bytes were counted
    hits: int = 0  # how many samples
    native_hits: int = 0  # how many of those only native pointers lead to
    samples: list[int] = field(default_factory=list)  # those that lie beneath no further step
    entry_types: tuple[str, ...] = ()
    unsized_arrays: int = 0  # which `bytes` leaves out
    owns_native: bool = False
    has_graph: bool = False
    on_device: bool = False


@dataclass(frozen=True)
class Survey:
    """The few paths through a heap that are worth following, and what else its copy has to tell."""

    paths: Paths = NO_PATHS
    contents: Sequence[Contents] = ()  # one for each step
    ranks: Sequence[int] = ()  # likewise, in the copy's tree
    is_whole: bool = False
    reached: frozenset[int] = frozenset()  # the samples that some name leads to
    in_garbage: frozenset[int] = frozenset()  # those that only cycles hold
    garbage_types: tuple[str, ...] = ()
    garbage_extensions: frozenset[str] = frozenset()
    garbage_share: float = 0  # as in `Inspection`
    garbage_bytes: float = 0
    keepers: Mapping[int, Keeper] = field(
        default_factory=dict
    )  # of the samples that were scanned for
    cycles: Sequence[Paths] = ()  # a few alike, since the collector may take one at any time
