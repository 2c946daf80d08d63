from array import array
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from types import CodeType
from typing import Any, TypeVar

_Result = TypeVar("_Result")

def arm(interval_bytes: int, lease_seconds: float, /) -> None:
    """Start an empty trace, with one sample per `interval_bytes` allocated on average."""

def renew(interval_bytes: int, lease_seconds: float, /) -> bool:
    """Extend the trace's lease and hook new libraries. False if the trace has missed calls."""

def disarm() -> None:
    """Drop the trace and take the hooks out."""

def unhook_child() -> None:
    """In a fork hook: drop the trace, and take the parent's hooks out of the import tables."""

def search_new_libraries() -> None:
    """Look for the functions that a new library has brought, such as C++'s `new`, and hook them."""

def start_thread(function: Callable[[], object], /) -> bool:
    """Start a thread that is never sampled and never sets off a collection. False if it cannot."""

def call_while_idle(wait: Callable[..., _Result], arguments: tuple[Any, ...], /) -> _Result:
    """Call a function that blocks. Meanwhile this thread's wrappers on Python's allocator are off."""

def run_fork_hook(hook: Callable[[], object], /) -> None:
    """Call the hook. If the program's exception interrupts it, call it again, and raise after the fork."""

def start_listening(link: bytes, on_ring: Callable[[], object], /) -> None:
    """Run `on_ring` once, as a thread of ours, when this process allocates and that link exists."""

def stop_listening() -> None: ...

class Steps:
    """A step count that the flight recorder can read without the GIL."""

    step: int

def start_recording(spool: bytes, at_once: bool, /) -> None:
    """Open the coarse table, and save records in this folder. The thread starts at once, or on a rise."""

def stop_recording() -> None: ...
def keep_records(folder: bytes, from_bytes: int, /) -> None:
    """Save records in this folder too, while RSS is at least so large."""

def follow_steps(steps: Steps | None, /) -> None:
    """Set where the recorder reads the step. With None, it reads the spool's clock file."""

def set_borrowing(is_borrowing: bool, /) -> None:
    """From True to False, the recorder takes no new height for the program's peak. Calls may nest."""

def hash_stack() -> int:
    """A number that is the same whenever the calling thread is within the same calls."""

def record_now() -> bytes:
    """A record of this moment. Empty if the coarse table is not open."""

def record_of_peak(above_bytes: int, /) -> bytes:
    """The record with the highest RSS so far. Empty unless that is above the given one."""

def take_fullest_record() -> bytes:
    """The record whose sites had the most so far. Empty if that has been taken already."""

def open_high(path: str | PathLike[str], flags: int, /) -> int:
    """Like `os.open`, but with a high descriptor that the program is unlikely to be given next."""

def counters() -> tuple[int, int, int, int]:
    """Samples taken, times the table was thinned, samples dropped, and the interval."""

def own_footprint() -> tuple[int, int]:
    """The address space that our tables, copies and stacks take, and how many threads we have."""

def take_new_segments() -> list[int]:
    """The inodes of the files in /dev/shm that this process has made and mapped since the last call."""

def can_unwind() -> bool:
    """False once the kernel has refused to read a native stack for us."""

def symbol(address: int, /) -> tuple[bytes, int, bytes]:
    """The path and start of the library that has this address, and the exported function. Empty if unknown."""

def live_sites(of_devices: bool = False, /) -> bytes:
    """Three doubles for each site with live samples: its index, bytes and samples."""

def live_blocks(of_devices: bool = False, /) -> bytes:
    """A `Block` of sampler.h for each live sample."""

def site(index: int, of_devices: bool = False, /) -> tuple[int, bytes, bytes, int]:
    """A site's pool, frame indexes (uint32, innermost first), native caller (uint64) and a number.

    For a site with no frames, the number is the site at which Python most often ran next, or -1. A
    device's site has a label in place of its caller (see cuda.c), and its first iteration as the
    number.
    """

def native_stack(site: int, number: int = 0, /) -> bytes:
    """Return addresses (uint64), innermost first and then zeros: the stack of that number, or the
    commonest among the site's live blocks, or else its caller alone."""

def start_stepping(seconds: float, makers: bytes, types: bytes, layouts: Sequence[Any], /) -> None:
    """Examine the main thread after each call that it makes, until that has cost `seconds`.

    With `makers` (frame indexes, uint32), follow new objects of these types (sorted addresses,
    uint64) whenever one of those frames has allocated. With none, count the pages that each call
    writes.
    """

def stepping_progress() -> tuple[bool, float]:
    """Whether stepping is still running, and the bytes of the new pages seen so far."""

def finish_stepping() -> tuple[list[tuple[int, float, bytes]], list[tuple[int, int, bytes, int]]]:
    """The calls, numbered from 1, and the objects that were followed to the end.

    A call is its site, its pages' bytes and its native stacks' numbers (uint16). An object is its
    block, its serial number, the calls that kept it (uint16) and the call that last had it, or 0.
    """

def frame(index: int, of_devices: bool = False, /) -> tuple[str, int, str]:
    """A frame's file, line and function."""

def has_device_hooks() -> bool:
    """Whether torch's CUDA allocator is hooked, so that the device table gets its blocks."""

def device_totals(starts_anew: bool, /) -> list[tuple[Any, ...]]:
    """For each device that has been used, the fields of a `DeviceTotals` in device_memory.py."""

def device_bytes_since_failure() -> int:
    """The sum of all allocations, on any device, since the allocator last refused one."""

def device_peak_version(device: int, /) -> tuple[int, int]:
    """The peak's bytes, and a number that rises with each event of the iteration that had it."""

def device_peak_events(device: int, /) -> tuple[int, int, int, bytes, bytes]:
    """The peak's bytes and iteration, and how many of the events lead up to it; an `Event` of
    cuda_events.c for each; and a `Block` for each that was live after the last, on any device."""

def device_generation(may_renumber: bool, /) -> int:
    """A number that changes when sites are renumbered, which is done to drop many unused ones."""

def device_shape(number: int, /) -> tuple[bytes, int] | None:
    """The sizes (int64) and element type for a device block's `shape`. Another may have replaced it."""

def mark_module_call(code: CodeType, /) -> None:
    """Attribute each device block to the first argument of the innermost call of this code."""

def call_at_next_device_allocation(function: Callable[[], object], /) -> None:
    """Call `function` once, on the main thread. It replaces any function that is still waiting."""

def small_object_stats() -> bytes | None:
    """The text of `sys._debugmallocstats()`, or None if pymalloc is not in use."""

def start_tracemalloc(
    start: Callable[[int], object], frames: int, most_blocks: int, seconds: float, /
) -> None:
    """Calls tracemalloc's `start`, unless there is a subinterpreter. The session leaves out the raw
    allocator and any later subinterpreter, has about `most_blocks` traces at most, and takes no more
    once it has cost so many seconds. With 0 for `most_blocks` it has neither limit."""

def count_objects(seconds: float, /) -> list[tuple[str, int]] | None:
    """How many objects the collector tracks of each type, by name. None if it takes longer."""

def list_functions(file: str, /) -> list[tuple[CodeType, str]]:
    """The code of each function that was compiled from this file, and its globals' `__file__`."""

def list_modules(modules: Mapping[str, Any], /) -> list[tuple[str, str]]:
    """The name and file of each module that has one."""

def list_frames() -> list[tuple[int, str, str, int]]:
    """The thread, file, function and line of every running frame, each thread's innermost first."""

def copy_heap(
    modules: Mapping[str, Any],
    users: list[str],
    layouts: Sequence[Any],
    seconds: float,
    most_bytes: int,
    of_coarse_table: bool,
    pages: tuple[Any, Any] | None,
    is_users_only: bool,
    /,
) -> tuple[bytes, bytes, bytes, bytes, bytes, bytes, bytes, bytes, tuple[Any, Any], bool]:
    """Buffers of `Node`, `Edge`, `Block`, `Hit`, `DeviceTensor`, `Handle` and, twice, `Buffer`; types
    and roots; and whether it is whole.

    A type is its address, module, name and bases; whether it is a heap type, is made by native code
    and has `__del__`; and its instances' size. A root is its node, kind and name and, for a frame,
    its thread, depth, code's address, file and module's file.
    """

def follow(
    modules: Mapping[str, Any],
    layouts: Sequence[Any],
    roots: Sequence[Any],
    steps: Sequence[Any],
    question: Callable[[Any], Any] = ...,
    /,
) -> Any:
    """For each step of the paths, a `LiveObject`'s fields or None. With `question`, which must be
    native code that returns plain data, return its answer about the last step's object instead."""

def scan_pointers(
    maps_path: bytes,
    sought: array[int],
    handles: array[int],
    addresses: memoryview,
    sizes: array[int],
    seconds: float,
    most_bytes: int,
    weighing: tuple[
        tuple[Any, Any], bytes, memoryview[float], bytes, tuple[int, int, int], tuple[int, ...]
    ] = ...,
    /,
) -> Any:
    """An `Answer` of scan.c for each sought block. `maps_path` leads to the list of mappings.

    `sought`, in order of address, and `handles` are arrays of `Given`. `addresses` are those of a
    heap copy, and `sizes` (uint32) those of the instances of each of its types.

    With `weighing`, as in scan.h, it also returns the variables' totals, the free bytes, and whether
    it had the time to finish.
    """

def read_own_memory(address: int, size: int, /) -> bytes:
    """Up to 1 KiB. It is cut short where nothing is mapped."""

def count_graph_nodes(grad_fn_of: Callable[[Any], Any], most: int, tensor: Any, /) -> int: ...
