"""The form in which knowledge of a library is kept. Files are paths within `site-packages`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from leakwatch.report import Frame, Kind, Resource

HELD: tuple[Kind, ...] = ("retained", "gpu")
ALLOCATED: tuple[Kind, ...] = ("retained", "native", "unowned")


class StepMethod(NamedTuple):
    """A method that the library calls once for each step, or each cycle, of training."""

    module: str
    owner: str
    method: str
    steps_attribute: str | None = None  # of the owner, where one call stands for several steps
    ends_cycle: bool = False


class Cap(NamedTuple):
    """A container that keeps its own count, with the attributes for that count and its limit."""

    type: str
    count_attribute: str
    limit_attribute: str


class Cause(NamedTuple):
    """A known cause of growth. Any one of its signs is enough, and one with none always applies."""

    name: str
    kinds: tuple[Kind, ...]
    cause: str
    fix: str
    calls: tuple[str, ...] = ()  # on the stack: a folder, or "file:function"
    entries: tuple[str, ...] = ()  # classes of the holder's entries
    holder: str = ""  # a pattern for the holder's attribute or keys, each written `name <type>`
    owner: str = ""  # the same, for those or the object that has them
    facts: tuple[str, ...] = ()  # as `analysis.causes` names them
    native: tuple[str, ...] = ()  # namespaces of the native function that allocates
    descriptors: tuple[str, ...] = ()  # how the path of most open descriptors begins
    kind: Kind | None = None  # for a cache whose Python side the copy of the heap cannot reach
    ceiling_bytes: int | None = None
    # It applies only where a package is at fault: this one or, if it is empty, any.
    package: str | None = None


class ShellCache(NamedTuple):
    """Where an interactive shell keeps objects unasked. Under any of its names it is one holder."""

    name: str
    type: str
    aliases: str  # a pattern for the variables and attributes that lead to those objects
    cause: str
    fix: str


class KnownLeak(NamedTuple):
    """A leak in some releases of a package. With signs, one of them must be seen."""

    package: str
    first: str  # the oldest release that is known to have it
    fixed: str  # the first that does not
    link: str
    what: str  # it completes "a known leak: ..."
    kinds: tuple[Kind, ...]
    signs: tuple[
        str, ...
    ] = ()  # parts of the line, of a frame of either stack, or of the holder's name


class ErrorText(NamedTuple):
    """How the library says that it has run out. It may have the groups amount, unit and device."""

    pattern: str
    resource: Resource = "memory"


Situation = Literal[
    "batch", "longer batch", "other phase", "evaluation", "graphs", "gathering", "held", "one tensor",
    "model", "optimizer", "working copy", "fragmentation", "neighbours",
]  # fmt: skip


class Remedy(NamedTuple):
    """What to change when a device is full. `{freed}` in the text is about how much that frees."""

    situation: Situation
    text: str
    calls: tuple[str, ...] = ()  # it applies only within one of these, each "file:function"


class Models(NamedTuple):
    """How to tell the roles of a device's memory apart."""

    parameter_types: tuple[str, ...]
    module_types: tuple[str, ...]
    optimizer_types: tuple[str, ...]
    state_copies: Mapping[str, int]  # how many times an optimizer's state has its parameters' size
    optimizer_files: tuple[str, ...]
    call_files: tuple[str, ...]  # with `call_names`, where a module is called
    call_names: tuple[str, ...]
    training_flag: str  # a module's attribute
    buffer_files: tuple[str, ...]  # those that allocate buffers which only native code holds
    workspace_sizes: tuple[int, ...]
    workspace_name: str = ""  # what to call a block of one of those sizes


def is_within(stack: Iterable[Frame], places: Iterable[str]) -> bool:
    """Each place is a folder, a file or "file:function"."""
    text = "".join(f"{frame.file}:{frame.function}\n" for frame in stack)
    return any(f"/{place}\n" in text if ":" in place else f"/{place}" in text for place in places)


class Library(NamedTuple):
    package: str
    step_methods: tuple[StepMethod, ...] = ()
    compiler_files: tuple[str, ...] = ()
    compiler_binaries: tuple[str, ...] = ()  # parts of their names
    compile_seconds: float | None = None  # how long a first compilation can take, if over a minute
    generated_files: tuple[str, ...] = ()  # parts of the names of files that it writes and runs
    caps: tuple[Cap, ...] = ()
    rollout_types: tuple[str, ...] = ()  # what it gathers during a cycle, and then lets go
    array_types: tuple[str, ...] = ()
    array_binaries: tuple[str, ...] = ()  # those that allocate its arrays, on threads of their own
    opaque_types: tuple[str, ...] = ()  # containers whose entries only its native code can see
    graph_binaries: tuple[str, ...] = ()  # those that allocate its autograd graphs
    daemons: tuple[tuple[str, int], ...] = ()  # programs, with the bytes that they take over time
    causes: tuple[Cause, ...] = ()
    errors: tuple[ErrorText, ...] = ()
    loader_files: tuple[str, ...] = ()  # where weights are made, or put on a device
    remedies: tuple[Remedy, ...] = ()
    # A module, and its function that says whether the library is compiling the running code.
    compile_checks: tuple[tuple[str, str], ...] = ()
    user_code_files: tuple[str, ...] = ()  # prefixes of its made-up file names for the user's code
    wrapper_functions: tuple[str, ...] = ()  # patterns for its native allocators and constructors
    object_binaries: tuple[str, ...] = ()  # their blocks count as the data of Python objects
    owned_binaries: tuple[str, ...] = ()  # their blocks may belong to a Python object
    progress_bar_modules: tuple[str, ...] = ()  # once loaded, they may leave a line unfinished
    redrawing_modules: tuple[str, ...] = ()  # once loaded, they may erase the rows above the cursor
    stream_proxy_attributes: tuple[str, ...] = ()  # mark a stream that prints above its own bars
    # A module, and its list of file patterns that the library leaves out when it uploads a folder.
    upload_ignore_lists: tuple[tuple[str, str], ...] = ()
