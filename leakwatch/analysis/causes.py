"""Known causes: how to recognise each, what it is and how to fix it. `libraries/` has more."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

from leakwatch.analysis.evidence import Evidence
from leakwatch.libraries import LIBRARIES
from leakwatch.libraries.common_causes import NEVER_RESET
from leakwatch.libraries.library import HELD, Cause
from leakwatch.report import Finding


def _always(evidence: Evidence) -> bool:
    return True


def _in_holder(evidence: Evidence, pattern: str, or_owner: bool = False) -> bool:
    """Searches the holder's last attribute and the keys after it, each written `name <type>`.

    What lies further up says nothing of it: `callbacks[0].history` is no list of callbacks.
    """
    path = evidence.holder.path if evidence.holder else ()
    last = max((at for at, (name, _) in enumerate(path) if name.startswith(".")), default=0)
    steps = path[max(last - or_owner, 0) :]
    return any(re.search(pattern, f"{name} <{kind}>") for name, kind in steps)


def _has_entries(evidence: Evidence, types: Collection[str]) -> bool:
    return bool(evidence.holder and set(evidence.holder.entry_types).intersection(types))


def _has_a_sign_of(cause: Cause, evidence: Evidence) -> bool:
    calls = [f"{frame.file}:{frame.function}:" for frame in evidence.frames]
    function = next((site.native or "" for site in evidence.sites), "").partition(": ")[2]
    owners = (name.rpartition(".")[2] for name in cause.owners)
    return (
        any(f"/{call}{':' * (':' in call)}" in each for call in cause.calls for each in calls)
        or _has_entries(evidence, cause.entries)
        or any(_in_holder(evidence, rf"\b{name}\b", or_owner=True) for name in owners)
        or function.startswith(cause.native)
        or (evidence.inspection.commonest_descriptor or "").startswith(cause.descriptors)
    )


# The first that applies is used, so the general descriptions come last.
CAUSES: tuple[tuple[Callable[[Evidence], bool], Cause], ...] = (
    (
        lambda it: bool(it.holder and it.holder.has_graph),
        Cause(
            "autograd graph",
            HELD,
            "A kept tensor still has its autograd graph, and so everything it was computed from.",
            "Keep `tensor.detach()` or `tensor.item()`, and detach recurrent state between updates.",
        ),
    ),
    *((partial(_has_a_sign_of, cause), cause) for each in LIBRARIES for cause in each.causes),
    (
        lambda it: _in_holder(
            it, r"(?i)^\W*\w*(hooks|handlers|listeners|callbacks|subscribers)\W* <"
        ),
        Cause(
            "hooks",
            HELD,
            "A hook or handler is added again and again and never removed.",
            "Add it once, or remove the old one before adding the next.",
        ),
    ),
    (
        lambda it: it.holder is None and it.inspection.exit_handlers_grew,
        Cause(
            "exit handlers",
            ("retained", "unowned"),
            "`atexit.register` is called again and again, and keeps each function and its object.",
            "Call `atexit.unregister` when the object is closed, or register one function once.",
            kind="retained",
        ),
    ),
    (
        lambda it: _in_holder(
            it, r"(?i)_lru_cache_wrapper|^\W*\w*(cache|memo(?!r))\w*\W* <\w*dict>"
        ),
        Cause(
            "unbounded cache",
            HELD,
            "A cache has no size limit, and its keys do not repeat.",
            "Give it a limit, as in `lru_cache(maxsize=1024)`, and keep `self` out of its keys.",
        ),
    ),
    (
        lambda it: _in_holder(it, r"<\w*Queue>", or_owner=True),
        Cause(
            "backlog",
            HELD,
            "A queue is filled faster than it is emptied.",
            "Give it a `maxsize`, so that the producer waits, or make the consumer faster.",
        ),
    ),
    (
        lambda it: _in_holder(it, r"(Metrics?|Meter|Accumulator|Statistics|Score|AUROC)>", True),
        NEVER_RESET,
    ),
    (
        lambda it: (
            _has_entries(it, ["builtins.traceback"])
            or ("traceback" in it.inspection.garbage_types and it.inspection.collector_enabled)
        ),
        Cause(
            "exceptions",
            ("retained", "garbage"),
            "Caught exceptions are kept, and each keeps its frames and all their locals.",
            "Keep `str(error)` or the formatted traceback, not the exception.",
        ),
    ),
    (
        lambda it: not it.inspection.collector_enabled,
        Cause(
            "collector disabled",
            ("garbage",),
            "Reference cycles{types} pile up because the garbage collector is disabled.",
            "Call `gc.enable()`, or `gc.collect()` now and then, or break the cycle.",
        ),
    ),
    (
        _always,
        Cause(
            "cycles",
            ("garbage",),
            "The collector is on but is not reaching these reference cycles{types}: "
            "it runs by the count of objects, not by their size.",
            "Break the cycle, with a `weakref` for instance, or call `gc.collect()` now and then.",
        ),
    ),
    (
        lambda it: bool(it.holder and it.holder.is_chain),
        Cause(
            "chain",
            ("retained",),
            "Each new {type} refers to the one before it, so that all of them stay alive.",
            "Build each from the original, or drop the reference to the one before.",
        ),
    ),
    (
        lambda it: it.holder is not None and not it.is_bounded,
        Cause(
            "container",
            HELD,
            "This {type} keeps growing and nothing trims it.",
            "Remove entries once they are used, or cap it, as `deque(maxlen=...)` does.",
        ),
    ),
    (
        lambda it: it.holder is not None,
        Cause(
            "capped container",
            ("filling", "gpu"),
            "This {type} is filling up to its capacity, and stops growing there.",
            "Nothing, if it fits; otherwise lower its capacity.",
        ),
    ),
    (
        _always,
        Cause(
            "retained",
            ("retained",),
            "Python objects made here stay alive; their holder was not found.",
            "Look at where this line's result is stored.",
        ),
    ),
    (
        _always,
        Cause(
            "lost reference",
            ("unowned",),
            "Nothing in Python refers to these objects: native code holds them or lost count of them.",
            "Look for a missing `Py_DECREF` in the extension that this line calls or feeds.",
        ),
    ),
    (
        _always,
        Cause(
            "native",
            ("native",),
            "Native code allocates this memory and keeps it; no Python object was found to own it.",
            "Call the library's close or free function for what this makes, or make it once.",
        ),
    ),
    (
        _always,
        Cause(
            "threads",
            ("threads",),
            "Threads are started and never end{thread}.",
            "Start the thread or pool once, or stop and join it when its work is done.",
        ),
    ),
    (
        _always,
        Cause(
            "descriptors",
            ("descriptors",),
            "Files or sockets are opened and never closed{descriptor}.",
            "Close each one, best in a `with` block.",
        ),
    ),
    (
        _always,
        Cause(
            "processes",
            ("processes",),
            "Child processes are started and never end.",
            "Close each env, pool or loader before making the next, and wait for its processes.",
        ),
    ),
    (
        _always,
        Cause(
            "preallocated buffer",
            ("filling",),
            "Memory that was allocated in advance takes its pages as it is first written.",
            "Nothing, if it fits; otherwise make the buffer smaller.",
        ),
    ),
    (
        _always,
        Cause(
            "allocator arenas",
            ("allocator",),
            "The program has freed this memory, but the allocator's arenas have not returned it.",
            "Set `MALLOC_ARENA_MAX=2`, call `malloc_trim` now and then, or preload jemalloc.",
        ),
    ),
    (
        _always,
        Cause(
            "copy on write",
            ("copy_on_write",),
            "This forked worker copies its parent's pages: using a Python object writes to it.",
            "Keep the data in NumPy arrays or tensors, not in lists or dicts of Python objects.",
        ),
    ),
    (
        _always,
        Cause(
            "mapped file",
            ("mapped",),
            "Pages of a mapped file count as resident once read, and the kernel can take them back.",
            "Nothing: this cannot exhaust memory.",
        ),
    ),
    (
        lambda it: not it.is_bounded,
        Cause(
            "shared segments",
            ("shared",),
            "Shared memory is mapped again and again and never released.",
            "Close and unlink each segment once it is used, or reuse one.",
        ),
    ),
    (
        _always,
        Cause(
            "shared memory",
            ("shared",),
            "Pages of shared memory count in every process that touches them, but exist once.",
            "Nothing, if the segment fits.",
        ),
    ),
    (
        _always,
        Cause(
            "device memory",
            ("gpu",),
            "Allocated device memory keeps growing; no Python container was found to grow with it.",
            "Look for tensors kept by a cache, a hook or a compiled function.",
        ),
    ),
    (
        _always,
        Cause(
            "unexplained",
            ("unexplained",),
            "Memory in use keeps rising, and no traced line accounts for it.",
            "Run this part alone, under `leakwatch run` or a native heap profiler.",
        ),
    ),
)


def recognise(evidence: Evidence) -> Cause:
    return next(cause for fits, cause in CAUSES if evidence.kind in cause.kinds and fits(evidence))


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
