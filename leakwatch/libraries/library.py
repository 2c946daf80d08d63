"""The record types for what is known of a library. Files are paths within `site-packages`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from leakwatch.report import Frame, Kind, Resource

HELD: tuple[Kind, ...] = ("retained", "gpu")
ALLOCATED: tuple[Kind, ...] = ("retained", "native", "unowned")


class StepMethod(NamedTuple):
    """A method that the library calls once for each step, or each cycle, of training."""

    module: str
    owner: str
    method: str
    steps_attribute: str | None = None  # the owner's count of steps per call, if not 1
    ends_cycle: bool = False


class StateMethod(NamedTuple):
    """A method that runs when an optimizer's state comes back from a compiled step, which itself
    runs no Python. It counts only for that very class, and not while a function is being traced."""

    module: str
    owner: str
    method: str  # it may be inherited, a class method or a static method
    ignored_callers: tuple[str, ...] = ()  # functions that call it for another reason than a step
    rank: int = 0  # those of one rank add up, and the lowest rank that is called silences the rest


class Cap(NamedTuple):
    """A capped container type, with the attributes that hold its count and its limit."""

    type: str
    count_attribute: str
    limit_attribute: str


class Cause(NamedTuple):
    """A known cause of growth. It applies if any of its signs, `calls` to `descriptors`, is seen,
    or if it has none."""

    name: str
    kinds: tuple[Kind, ...]
    cause: str
    fix: str
    calls: tuple[str, ...] = ()  # a folder or "file:function" on the stack
    entries: tuple[str, ...] = ()  # classes of the holder's entries
    holder: str = ""  # a pattern for the holder's attribute or keys, each written `name <type>`
    owner: str = ""  # like `holder`, but it may also match the object that has the attribute
    modules: tuple[str, ...] = ()  # prefixes of the module of an object that contains the holder
    facts: tuple[str, ...] = ()  # keys of `facts` in analysis/leaks/causes.py
    native: tuple[str, ...] = ()  # namespaces of the native function that allocates
    native_holders: tuple[str, ...] = ()  # parts of the names of the C++ objects that keep it
    descriptors: tuple[str, ...] = ()  # prefixes of the commonest open descriptor's path
    kind: Kind | None = None  # the kind to report, where the heap copy cannot reach a cache
    ceiling_bytes: int | None = None
    has_an_end: bool = False  # it is meant to grow, up to a size that cannot be read
    # A pattern for the call that the fix changes. If set, the user's code must have it.
    users_code: str = ""
    # If set, the cause applies only when this package is at fault. "" means any package.
    package: str | None = None


class ShellCache(NamedTuple):
    """A place where an interactive shell keeps objects unasked. All its aliases count as one holder."""

    name: str
    type: str
    aliases: str  # a pattern for the variables and attributes that lead to those objects
    cause: str
    fix: str


class KnownLeak(NamedTuple):
    """A leak in some releases of a package. If it has signs, one of them must be seen."""

    package: str
    first: str  # the oldest release that is known to have it
    fixed: str  # the first release without it
    link: str
    what: str  # completes the sentence "a known leak, where ..."
    kinds: tuple[Kind, ...]
    signs: tuple[str, ...] = ()  # text in the source line, in a frame, or in the holder's name


class ErrorText(NamedTuple):
    """A pattern for the library's out-of-memory error, with optional groups amount, unit and device."""

    pattern: str
    resource: Resource = "memory"


class Remedy(NamedTuple):
    """A library's wording of one fix for a full device. `analysis/oom/device_advice.py` lists the fixes.

    The text may have `{holder}`, the fix's `{value}`, the present `{batch}`, `{length}` or `{side}`,
    and `{times}`, which is how often the value goes into the batch. With no text, the fix cannot be
    made there.
    """

    fix: str
    text: str
    calls: tuple[str, ...] = ()  # if given, one of these places must be on the stack
    holder: str = ""  # a pattern for the name of what the fix is about
    variant: str | None = None  # if given, it is for this form of the fix alone


class Setting(NamedTuple):
    """An option that bears on a device's memory, and that is a number or a flag of some object."""

    name: str
    type: str
    attribute: str
    calls: tuple[str, ...] = ()  # if given, it counts only within one of these places


class OptimizerKind(NamedTuple):
    """Its memory by default, in multiples of the parameters that it updates."""

    states: int
    working: int  # during its step
    can_fuse: bool = False


class Models(NamedTuple):
    """How to recognise a framework's parameters, modules and optimizers in a device's memory."""

    parameter_types: tuple[str, ...]
    module_types: tuple[str, ...]
    stack_types: tuple[str, ...]  # modules that only hold others, in order
    wrapped_names: tuple[str, ...]  # under which a wrapper has the module that the user made
    float32_modules: tuple[str, ...]  # in the names of those that mixed precision leaves alone
    training_flag: str  # the module attribute that says whether it is training
    optimizer_types: tuple[str, ...]
    optimizers: Mapping[str, OptimizerKind]
    defaults_attribute: str  # an optimizer's dict of its settings
    settings_with_state: tuple[str, ...]  # those that each add a copy to its state
    optimizer_files: tuple[str, ...]
    call_files: tuple[str, ...]  # with `call_names`, the frames that call a module
    call_names: tuple[str, ...]
    backward_files: tuple[str, ...]
    checkpoint_files: tuple[str, ...]
    compiled_types: tuple[str, ...]  # the modules that a compiler makes of the user's
    compiled_training_files: tuple[str, ...]  # where a compiled pass runs that saves for backward
    loss_files: tuple[str, ...]
    fused_attention_call: str
    buffer_files: tuple[str, ...]  # files that allocate buffers which only native code holds
    bucket_files: tuple[str, ...]  # those that allocate the buckets for exchanging gradients
    buckets_name: str


def is_within(stack: Iterable[Frame], places: Iterable[str]) -> bool:
    """Whether a stack passes through any of these places: a folder, a file, "file:function", or
    ":function" in any file."""
    text = "".join(f"{frame.file}:{frame.function}\n" for frame in stack)
    starts = (place if place.startswith(":") else f"/{place}" for place in places)
    return any(start + "\n" * (":" in start) in text for start in starts)


class Library(NamedTuple):
    package: str
    is_utility: bool = False  # a report gives its version only if it has a line of it
    step_methods: tuple[StepMethod, ...] = ()
    state_methods: tuple[StateMethod, ...] = ()
    # For `state_methods`: a module, and its function that is false while code is being traced.
    untraced_check: tuple[str, str] | None = None
    compiler_files: tuple[str, ...] = ()
    compiler_binaries: tuple[str, ...] = ()  # parts of its compiler's native libraries' names
    compile_seconds: float | None = None  # the longest first compilation, if over a minute
    generated_files: tuple[str, ...] = ()  # parts of the names of the code that it generates
    caps: tuple[Cap, ...] = ()
    rollout_types: tuple[str, ...] = ()  # what it gathers during a cycle and then releases
    model_types: tuple[str, ...] = ()  # the bases of its models, which are named as a whole
    array_types: tuple[str, ...] = ()
    array_binaries: tuple[str, ...] = ()  # native libraries that allocate its arrays
    opaque_types: tuple[str, ...] = ()  # containers whose entries only its native code can see
    graph_binaries: tuple[str, ...] = ()  # native libraries that allocate its autograd graphs
    daemons: tuple[tuple[str, int], ...] = ()  # its services, and how many bytes each may grow
    launchers: tuple[str, ...] = ()  # commands and modules that only start its ranks
    store_mappings: tuple[str, ...] = ()  # parts of the paths of memory that a whole node shares
    causes: tuple[Cause, ...] = ()
    errors: tuple[ErrorText, ...] = ()
    loader_files: tuple[str, ...] = ()  # where weights are made, or put on a device
    gathering_files: tuple[str, ...] = ()  # where an evaluation's outputs are joined
    cache_files: tuple[str, ...] = ()  # where attention's keys and values are cached
    float32_files: tuple[str, ...] = ()  # where a softmax is in float32 whatever its input
    fused_attention_files: tuple[str, ...] = ()
    chunked_loss_files: tuple[str, ...] = ()  # where a pass begins that never has all its logits
    settings: tuple[Setting, ...] = ()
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
