"""Known causes: how to recognise each, what it is and how to fix it. `libraries/` has more."""

from __future__ import annotations

import re
from dataclasses import replace

from leakwatch.analysis.evidence import Evidence
from leakwatch.analysis.growth import Growth
from leakwatch.libraries import LIBRARIES
from leakwatch.libraries.common_causes import NEVER_RESET
from leakwatch.libraries.library import HELD, Cause
from leakwatch.readings import Blocks, Holder, Inspection, Line, Moment
from leakwatch.report import Finding

# The first that applies is used, so the general descriptions come last.
CAUSES = (
    Cause(
        "autograd graph",
        HELD,
        "A kept tensor still has its autograd graph, and so everything it was computed from.",
        "Keep `tensor.detach()` or `tensor.item()`, and detach recurrent state between updates.",
        facts=("holds a graph",),
    ),
    *(cause for library in LIBRARIES for cause in library.causes),
    Cause(
        "hooks",
        HELD,
        "A hook or handler is added again and again and never removed.",
        "Add it once, or remove the old one before adding the next.",
        holder=r"(?i)^\W*\w*(hooks|handlers|listeners|callbacks|subscribers)\W* <",
    ),
    Cause(
        "exit handlers",
        ("retained", "unowned"),
        "`atexit.register` is called again and again, and keeps each function and its object.",
        "Call `atexit.unregister` when the object is closed, or register one function once.",
        kind="retained",
        facts=("exit handlers grew",),
    ),
    Cause(
        "unbounded cache",
        HELD,
        "A cache has no size limit, and its keys do not repeat.",
        "Give it a limit, as in `lru_cache(maxsize=1024)`, and keep `self` out of its keys.",
        holder=r"(?i)_lru_cache_wrapper|^\W*\w*(cache|memo(?!r))\w*\W* <\w*dict>",
    ),
    Cause(
        "backlog",
        HELD,
        "A queue is filled faster than it is emptied.",
        "Give it a `maxsize`, so that the producer waits, or make the consumer faster.",
        owner=r"<\w*Queue>",
    ),
    NEVER_RESET._replace(owner=r"(Metrics?|Meter|Accumulator|Statistics|Score|AUROC)>"),
    Cause(
        "exceptions",
        ("retained", "garbage"),
        "Caught exceptions are kept, and each keeps its frames and all their locals.",
        "Keep `str(error)` or the formatted traceback, not the exception.",
        entries=("builtins.traceback",),
        facts=("tracebacks in garbage",),
    ),
    Cause(
        "collector disabled",
        ("garbage",),
        "Reference cycles{types} pile up because the garbage collector is disabled.",
        "Call `gc.enable()`, or `gc.collect()` now and then, or break the cycle.",
        facts=("collector is off",),
    ),
    Cause(
        "cycles",
        ("garbage",),
        "The collector is on but is not reaching these reference cycles{types}: "
        "it runs by the count of objects, not by their size.",
        "Break the cycle, with a `weakref` for instance, or call `gc.collect()` now and then.",
    ),
    Cause(
        "chain",
        ("retained",),
        "Each new {type} refers to the one before it, so that all of them stay alive.",
        "Build each from the original, or drop the reference to the one before.",
        facts=("holds a chain",),
    ),
    Cause(
        "capped container",
        ("filling", "gpu"),
        "This {type} is filling up to its capacity, and stops growing there.",
        "Nothing, if it fits; otherwise lower its capacity.",
        facts=("has a cap",),
    ),
    Cause(
        "longer tensor",
        ("gpu",),
        "A tensor on the device is replaced by a longer one again and again.",
        "Gather the pieces on the host, as `.cpu()` gives them, and join them once at the end.",
        facts=("holds a buffer",),
    ),
    Cause(
        "device tensors",
        ("gpu",),
        "This {type} keeps gaining tensors that stay on the device, and nothing trims it.",
        "Remove entries once they are used, or keep copies on the host, as `.cpu()` and `.item()` give.",
        facts=("has a holder",),
    ),
    Cause(
        "device cycles",
        ("gpu",),
        "Tensors are left in reference cycles, and the collector does not run when the device fills.",
        "Break the cycle, with a `weakref` for instance, or call `gc.collect()` now and then.",
        facts=("is garbage",),
    ),
    Cause(
        "container",
        ("retained",),
        "This {type} keeps growing and nothing trims it.",
        "Remove entries once they are used, or cap it, as `deque(maxlen=...)` does.",
        facts=("has a holder",),
    ),
    Cause(
        "retained",
        ("retained",),
        "Python objects made here stay alive; their holder was not found.",
        "Look at where this line's result is stored.",
    ),
    Cause(
        "lost reference",
        ("unowned",),
        "Nothing in Python refers to these objects: native code holds them or lost count of them.",
        "Look for a missing `Py_DECREF` in the extension that this line calls or feeds.",
    ),
    Cause(
        "native",
        ("native",),
        "Native code allocates this memory and keeps it; no Python object was found to own it.",
        "Call the library's close or free function for what this makes, or make it once.",
    ),
    Cause(
        "threads",
        ("threads",),
        "Threads are started and never end{thread}.",
        "Start the thread or pool once, or stop and join it when its work is done.",
    ),
    Cause(
        "descriptors",
        ("descriptors",),
        "Files or sockets are opened and never closed{descriptor}.",
        "Close each one, best in a `with` block.",
    ),
    Cause(
        "processes",
        ("processes",),
        "Child processes are started and never end.",
        "Close each env, pool or loader before making the next, and wait for its processes.",
    ),
    Cause(
        "preallocated buffer",
        ("filling",),
        "Memory that was allocated in advance takes its pages as it is first written.",
        "Nothing, if it fits; otherwise make the buffer smaller.",
    ),
    Cause(
        "allocator arenas",
        ("allocator",),
        "The program has freed this memory, but the allocator's arenas have not returned it.",
        "Set `MALLOC_ARENA_MAX=2`, call `malloc_trim` now and then, or preload jemalloc.",
    ),
    Cause(
        "copy on write",
        ("copy_on_write",),
        "This forked worker copies its parent's pages: using a Python object writes to it.",
        "Keep the data in NumPy arrays or tensors, not in lists or dicts of Python objects.",
    ),
    Cause(
        "mapped file",
        ("mapped",),
        "Pages of a mapped file count as resident once read, and the kernel can take them back.",
        "Nothing: this cannot exhaust memory.",
    ),
    Cause(
        "shared segments",
        ("shared",),
        "Shared memory is mapped again and again and never released.",
        "Close and unlink each segment once it is used, or reuse one.",
        facts=("has lines",),
    ),
    Cause(
        "shared memory",
        ("shared",),
        "Pages of shared memory count in every process that touches them, but exist once.",
        "Nothing, if the segment fits.",
    ),
    Cause(
        "device memory",
        ("gpu",),
        "Allocated device memory keeps growing; no Python container was found to grow with it.",
        "Look for tensors kept by a cache, a hook or a compiled function.",
    ),
    Cause(
        "unexplained",
        ("unexplained",),
        "Memory in use keeps rising, and no traced line accounts for it.",
        "Run this part alone, under `leakwatch run` or a native heap profiler.",
    ),
)


def recognise(evidence: Evidence) -> Cause:
    return next(each for each in CAUSES if evidence.kind in each.kinds and _fits(each, evidence))


def _fits(cause: Cause, evidence: Evidence) -> bool:
    holder, seen = evidence.holder, evidence.inspection
    facts = {
        "has lines": evidence.lines,
        "has a holder": holder,
        "has a cap": holder and holder.filled,
        "holds a graph": holder and holder.has_graph and not _has_it_directly(holder, evidence),
        "is garbage": any(
            seen.blocks[line].garbage_bytes for line in evidence.lines & seen.blocks.keys()
        ),
        "holds a buffer": holder and holder.is_buffer,
        "holds a chain": holder and holder.is_chain,
        "exit handlers grew": seen.exit_handlers_grew and not holder,
        "collector is off": not seen.collector_enabled,
        "tracebacks in garbage": "traceback" in seen.garbage_types and seen.collector_enabled,
    }
    # What lies above the last attribute says nothing: `callbacks[0].history` is no list of callbacks.
    path = [f"{name} <{kind}>" for name, kind in holder.path] if holder else []
    last = max((at for at, step in enumerate(path) if step.startswith(".")), default=0)
    calls = [f"{frame.file}:{frame.function}" for frame in evidence.frames]
    function = next((site.native or "" for site in evidence.sites), "").partition(": ")[2]
    signs = [
        *(facts[name] for name in cause.facts),
        *(any(f"/{call}" in each for each in calls) for call in cause.calls),
        *(holder and name in holder.entry_types for name in cause.entries),
        *(function.startswith(name) for name in cause.native),
        *((seen.commonest_descriptor or "").startswith(name) for name in cause.descriptors),
        *(
            any(re.search(pattern, step) for step in path[first:])
            for pattern, first in ((cause.holder, last), (cause.owner, max(last - 1, 0)))
            if pattern
        ),
    ]
    return not signs or any(signs)


def _has_it_directly(holder: Holder, evidence: Evidence) -> bool:
    """On a device, a graph that has been run backward keeps nothing, and the tensors are the growth."""
    is_collection = evidence.kind == "gpu" and holder.length
    return bool(is_collection) and (holder.deep_bytes or 0) > evidence.growth.amount / 2


def cause_of_holding(holder: Holder | None, is_garbage: bool, amount: int) -> tuple[str, str]:
    """The cause and the fix of a leak that filled a device too soon to be judged."""
    line, growth = Line(""), Growth(Moment(0.0), Moment(0.0), 0, amount, 0)
    seen = Inspection(blocks={line: Blocks(garbage_bytes=amount * is_garbage)})
    evidence = Evidence("gpu", growth, frozenset([line]), holder=holder, inspection=seen)
    found = describe(Finding("undecided", "gpu"), recognise(evidence), evidence)
    return found.cause or "", found.fix or ""


def describe(finding: Finding, known: Cause, evidence: Evidence) -> Finding:
    seen = evidence.inspection
    types = ", ".join(seen.garbage_types[:3])
    cause = known.cause.format(
        type=evidence.holder and evidence.holder.type,
        types=types and f" (of {types})",
        thread=f"; most run {seen.commonest_thread}" if seen.commonest_thread else "",
        descriptor=f"; most are {seen.commonest_descriptor}" if seen.commonest_descriptor else "",
    )
    return replace(finding, cause=cause, fix=known.fix)
