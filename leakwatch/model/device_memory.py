"""A device's memory as plain data: its totals, and its state when an allocation failed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from leakwatch.model.readings import Holder, Source
from leakwatch.model.shapes import Shape
from leakwatch.report import Device, Frame, Role, Site

# These four are in place of a holder.
GARBAGE = "reference cycles that have not been collected"
TRACEBACK = "the traceback of an earlier error"
CACHE = "the cache of keys and values"
WORKSPACE = "cuBLAS's workspace"
EXPANDABLE = "expandable segments"  # one of the allocator's modes
LEAST_VOCABULARY = 1000
Floors = Sequence[tuple[float, int]]  # iterations, each with the least that was allocated in it


class Stretch(NamedTuple):
    """Some iterations in a row."""

    iteration: int  # the first
    lowest_bytes: int
    highest_bytes: int
    step: int  # of the first; negative if it is not known


class DeviceTotals(NamedTuple):
    """One device's totals. An iteration is a step or, until one is counted, a backward pass."""

    number: int
    allocated_bytes: int
    reserved_bytes: int
    highest_bytes: int
    highest_step: int  # negative if it is not known
    # These three are since the last reading.
    lowest_lately_bytes: int
    highest_lately_bytes: int
    has_run_a_model: bool
    survived_bytes: int  # the highest of the earlier iterations in which nothing failed
    iteration: int
    iterations_made: int  # leaving out the backward passes before the first step
    latest_floors: Floors
    spread_floors: Floors  # of equal stretches of the whole run
    refused_site: int  # negative unless an allocation has failed in this iteration
    refused_shape: int = 0  # its number
    stretches: Sequence[Stretch] = ()  # those of `spread_floors`


class DeviceReading(NamedTuple):
    framework: str  # its module
    device: Device
    totals: DeviceTotals | None = None  # None without the allocator's hooks

    @property
    def key(self) -> tuple[str, str]:
        """Two frameworks may give one device the same name."""
        return self.framework, self.device.name


@dataclass(frozen=True, eq=False)
class Caller:
    """One stack that allocates on a device, in one module."""

    source: Source
    stack: tuple[Frame, ...]  # innermost first
    device_number: int = 0
    module_address: int = 0  # of the innermost that was being called
    is_in_backward: bool = False
    first_iteration: int = 0


class Block(NamedTuple):
    bytes: int
    caller: Caller
    iteration: int = 0  # in which it was made
    shape: Shape | None = None  # of the tensor that it was made for
    is_workspace: bool = False  # cuBLAS's


class Owned(NamedTuple):
    """A block that a Python object leads to."""

    bytes: int
    role: Role | None
    holder: str | None
    has_graph: bool = False
    shape: Shape | None = None  # of the first tensor that has it
    viewed_bytes: int | None = None  # how much of it the program's tensors show
    is_input: bool = False  # of the model's present call
    owner: int = 0  # the same for the blocks of one model, or of one optimizer
    is_trainable: bool = False
    is_updated: bool = False  # by an optimizer


class Layer(NamedTuple):
    kind: str  # its class
    weight_bytes: int
    is_stacked: bool  # it is one of several of its class in a list of modules


class Model(NamedTuple):
    layers: Sequence[Layer]  # in the order in which they were added, and as a rule are run
    vocabulary: int = 0  # the width of its outputs, if that is far more than its own
    is_trainable: bool = True
    is_updated: bool = True


class Place(NamedTuple):
    """Where a module is."""

    model: int  # its address
    layer: int | None  # None for a module that only has layers within it


class Optimizer(NamedTuple):
    type: str
    settings: Mapping[str, float]  # those that are numbers or flags
    weight_bytes: int  # of the parameters that it updates
    elements: int


@dataclass(frozen=True)
class Owners:
    """What a copy of the heap says of a device's blocks."""

    blocks: Mapping[int, Owned] = field(default_factory=dict)  # by address
    holders: Mapping[str, Holder] = field(default_factory=dict)  # by name
    # The holder with the most autograd nodes, outside any model's call.
    graph_holder: str | None = None
    modules: Mapping[int, str] = field(default_factory=dict)  # names, by address
    evaluating: frozenset[int] = frozenset()  # the modules that are not in training mode
    unmoved_bytes: int = 0  # of the parameters that are still on the host
    models: Mapping[int, Model] = field(default_factory=dict)  # by address
    places: Mapping[int, Place] = field(default_factory=dict)  # by each module's address
    optimizers: Sequence[Optimizer] = ()
    settings: Mapping[str, float] = field(default_factory=dict)  # by the names in `libraries/`
    inputs: Sequence[Shape] = ()  # of the model's present call
    failed_pass_holder: str | None = None  # a traceback that keeps an autograd graph
    leftovers: tuple[str, ...] = (GARBAGE,)  # holders whose tensors the program has done with
    given_bytes: Mapping[int, int] = field(
        default_factory=dict
    )  # to each running module, by address


class Segment(NamedTuple):
    """Memory that the allocator has from the driver, and can give back only as a whole."""

    free_bytes: Sequence[int]  # of each piece
    addresses: Sequence[int]  # of its blocks in use
    is_for_a_graph: bool = False  # in a captured graph's private pool


@dataclass(frozen=True)
class Failure:
    device: Device
    time: float
    requested_bytes: int | None
    free_bytes: int | None = None  # on the device, outside the allocator
    at: Site | None = None
    caller: Caller | None = None  # of the block that was refused
    totals: DeviceTotals | None = None  # None without the allocator's hooks
    blocks: Mapping[int, Block] = field(default_factory=dict)  # made since the watch began
    sites: Mapping[Source, Site] = field(default_factory=dict)
    segments: Sequence[Segment] = ()
    owners: Owners | None = None
    requested_shape: Shape | None = None
    allocator: str | None = None  # its mode, if it is known and not the default
    device_count: int = 1
    earlier_blocks: frozenset[int] = frozenset()  # those that were there at the last failure too
    has_unwound: bool = False  # the error was seen only once it had ended the run
