"""Known causes, as data: how to recognise each, what it is and how to fix it."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from leakwatch.readings import Holding, Inspection
from leakwatch.report import Finding, Frame, Kind


@dataclass(frozen=True)
class Evidence:
    finding: Finding
    holding: Holding | None = None
    frames: frozenset[Frame] = frozenset()
    inspection: Inspection = field(default_factory=Inspection)

    def in_stack(self, pattern: str) -> bool:
        return any(re.search(pattern, f"{each.file}:{each.function}") for each in self.frames)

    def in_holder(self, pattern: str, or_owner: bool = False) -> bool:
        """Searches the holder's last attribute and the keys after it, each written `name <type>`.

        What lies further up says nothing of it: `callbacks[0].history` is no list of callbacks.
        """
        path = self.holding.path if self.holding else ()
        last = max((at for at, (name, _) in enumerate(path) if name.startswith(".")), default=0)
        steps = path[max(last - or_owner, 0) :]
        return any(re.search(pattern, f"{name} <{kind}>") for name, kind in steps)

    def in_native(self, pattern: str) -> bool:
        return any(re.search(pattern, site.native or "") for site in self.finding.sites[:1])

    def in_entries(self, pattern: str) -> bool:
        types = self.holding.entry_types if self.holding else ()
        return any(re.search(pattern, name) for name in types)


@dataclass(frozen=True)
class Cause:
    name: str
    kinds: tuple[Kind, ...]
    applies: Callable[[Evidence], bool]
    cause: str
    fix: str
    kind: Kind | None = None  # for a cache whose Python side the copy of the heap cannot reach


def _always(evidence: Evidence) -> bool:
    return True


_HELD: tuple[Kind, ...] = ("retained", "gpu")
_ALLOCATED: tuple[Kind, ...] = ("retained", "native", "unowned")

# The first that applies is used, so the general descriptions come last.
CAUSES = (
    Cause(
        "autograd graph",
        _HELD,
        lambda it: bool(it.holding and it.holding.has_graph),
        "A kept tensor still has its autograd graph, and so everything it was computed from.",
        "Keep `tensor.detach()` or `tensor.item()`, and detach recurrent state between updates.",
    ),
    Cause(
        "figures",
        _ALLOCATED,
        lambda it: it.in_holder(r"\bGcf\b", or_owner=True) or it.in_entries(r"FigureManager"),
        "pyplot keeps every figure until it is closed.",
        "Call `plt.close(figure)` once the figure is saved or logged.",
    ),
    Cause(
        "models",
        _HELD,
        lambda it: it.in_entries(r"^(keras\..*\.(Model|Layer)|torch\.nn\..*\.Module)$"),
        "A model or layer is built again and again, and each one is kept.",
        "Keep the scores or saved weights instead, and with Keras call `clear_session()` too.",
    ),
    Cause(
        "retracing",
        _ALLOCATED,
        lambda it: it.in_stack(r"/tracing_compilation\.py:_create_concrete_function$"),
        "A `tf.function` is traced again and again, and every trace is kept.",
        "Define it once, outside the loop, and pass tensors of one shape, not Python values.",
        kind="retained",
    ),
    Cause(
        "recompiling",
        _ALLOCATED,
        lambda it: it.in_stack(r"/jax/_src/(compiler|pjit)\.py:.*(compile|cache_miss)|/_dynamo/"),
        "A jitted function is compiled again and again, and every version is cached.",
        "Jit it once, outside the loop, and keep its shapes and static arguments fixed.",
        kind="retained",
    ),
    Cause(
        "kernel cache",
        ("native",),
        lambda it: it.in_native(r": (Xbyak|dnnl::impl)::"),
        "oneDNN caches a compiled kernel for each new input shape, up to 1,024 of them.",
        "Nothing, if it fits; otherwise use fewer shapes, or set `ONEDNN_PRIMITIVE_CACHE_CAPACITY`.",
        kind="filling",
    ),
    Cause(
        "graph growth",
        _ALLOCATED,
        lambda it: it.in_stack(r"/tensorflow/python/framework/ops\.py:_create_(op_internal|c_op)$"),
        "The TensorFlow graph grows: ops are added to it inside the loop.",
        "Build every op before the loop, and call `graph.finalize()` to catch the next one.",
        kind="retained",
    ),
    Cause(
        "hooks",
        _HELD,
        lambda it: it.in_holder(
            r"(?i)^\W*\w*(hooks|handlers|listeners|callbacks|subscribers)\W* <"
        ),
        "A hook or handler is added again and again and never removed.",
        "Add it once, or remove the old one before adding the next.",
    ),
    Cause(
        "exit handlers",
        ("retained", "unowned"),
        lambda it: it.holding is None and it.inspection.exit_handlers_grew,
        "`atexit.register` is called again and again, and keeps each function and its object.",
        "Call `atexit.unregister` when the object is closed, or register one function once.",
        kind="retained",
    ),
    Cause(
        "unbounded cache",
        _HELD,
        lambda it: it.in_holder(r"(?i)_lru_cache_wrapper|^\W*\w*(cache|memo(?!r))\w*\W* <\w*dict>"),
        "A cache has no size limit, and its keys do not repeat.",
        "Give it a limit, as in `lru_cache(maxsize=1024)`, and keep `self` out of its keys.",
    ),
    Cause(
        "backlog",
        _HELD,
        lambda it: it.in_holder(r"<\w*Queue>", or_owner=True),
        "A queue is filled faster than it is emptied.",
        "Give it a `maxsize`, so that the producer waits, or make the consumer faster.",
    ),
    Cause(
        "state never reset",
        _HELD,
        lambda it: (
            it.in_holder(r"(Metrics?|Meter|Accumulator|Statistics|Score|AUROC)>", or_owner=True)
            or it.in_stack(r"/torchmetrics/|/keras/src/metrics/")
        ),
        "A metric or accumulator keeps every update and is never reset.",
        "Call its `reset()` after each epoch or episode, or keep a running total instead.",
    ),
    Cause(
        "exceptions",
        ("retained", "garbage"),
        lambda it: (
            it.in_entries(r"^builtins\.traceback$")
            or ("traceback" in it.inspection.garbage_types and it.inspection.collector_enabled)
        ),
        "Caught exceptions are kept, and each keeps its frames and all their locals.",
        "Keep `str(error)` or the formatted traceback, not the exception.",
    ),
    Cause(
        "collector disabled",
        ("garbage",),
        lambda it: not it.inspection.collector_enabled,
        "Reference cycles{types} pile up because the garbage collector is disabled.",
        "Call `gc.enable()`, or `gc.collect()` now and then, or break the cycle.",
    ),
    Cause(
        "cycles",
        ("garbage",),
        _always,
        "The collector is on but is not reaching these reference cycles{types}: "
        "it runs by the count of objects, not by their size.",
        "Break the cycle, with a `weakref` for instance, or call `gc.collect()` now and then.",
    ),
    Cause(
        "chain",
        ("retained",),
        lambda it: bool(it.holding and it.holding.is_chain),
        "Each new {type} refers to the one before it, so that all of them stay alive.",
        "Build each from the original, or drop the reference to the one before.",
    ),
    Cause(
        "container",
        _HELD,
        lambda it: it.holding is not None and it.finding.verdict == "leak",
        "This {type} keeps growing and nothing trims it.",
        "Remove entries once they are used, or cap it, as `deque(maxlen=...)` does.",
    ),
    Cause(
        "capped container",
        ("filling", "gpu"),
        lambda it: it.holding is not None,
        "This {type} is filling up to its capacity, and stops growing there.",
        "Nothing, if it fits; otherwise lower its capacity.",
    ),
    Cause(
        "retained",
        ("retained",),
        _always,
        "Python objects made here stay alive; their holder was not found.",
        "Look at where this line's result is stored.",
    ),
    Cause(
        "lost reference",
        ("unowned",),
        _always,
        "Nothing in Python refers to these objects: native code holds them or lost count of them.",
        "Look for a missing `Py_DECREF` in the extension that this line calls or feeds.",
    ),
    Cause(
        "native",
        ("native",),
        _always,
        "Native code allocates this memory and never frees it, and no Python object owns it.",
        "Call the library's close or free function for what this makes, or make it once.",
    ),
    Cause(
        "threads",
        ("threads",),
        _always,
        "Threads are started and never end{thread}.",
        "Start the thread or pool once, or stop and join it when its work is done.",
    ),
    Cause(
        "shared tensors",
        ("descriptors",),
        lambda it: (it.inspection.commonest_descriptor or "").startswith("/dev/shm/torch_"),
        "Tensors from worker processes are kept, and each keeps its shared memory open.",
        "Keep `tensor.clone()` or `tensor.tolist()` in place of what the loader gives.",
    ),
    Cause(
        "descriptors",
        ("descriptors",),
        _always,
        "Files or sockets are opened and never closed{descriptor}.",
        "Close each one, best in a `with` block.",
    ),
    Cause(
        "processes",
        ("processes",),
        _always,
        "Child processes are started and never end.",
        "Close each env, pool or loader before making the next, and wait for its processes.",
    ),
    Cause(
        "preallocated buffer",
        ("filling",),
        _always,
        "Memory that was allocated in advance takes its pages as it is first written.",
        "Nothing, if it fits; otherwise make the buffer smaller.",
    ),
    Cause(
        "allocator arenas",
        ("allocator",),
        _always,
        "The program has freed this memory, but the allocator's arenas have not returned it.",
        "Set `MALLOC_ARENA_MAX=2`, call `malloc_trim` now and then, or preload jemalloc.",
    ),
    Cause(
        "copy on write",
        ("copy_on_write",),
        _always,
        "This forked worker copies its parent's pages: using a Python object writes to it.",
        "Keep the data in NumPy arrays or tensors, not in lists or dicts of Python objects.",
    ),
    Cause(
        "mapped file",
        ("mapped",),
        _always,
        "Pages of a mapped file count as resident once read, and the kernel can take them back.",
        "Nothing: this cannot exhaust memory.",
    ),
    Cause(
        "shared segments",
        ("shared",),
        lambda it: it.finding.verdict == "leak",
        "Shared memory is mapped again and again and never released.",
        "Close and unlink each segment once it is used, or reuse one.",
    ),
    Cause(
        "shared memory",
        ("shared",),
        _always,
        "Pages of shared memory count in every process that touches them, but exist once.",
        "Nothing, if the segment fits.",
    ),
    Cause(
        "device memory",
        ("gpu",),
        _always,
        "Allocated device memory keeps growing, and no Python container of tensors does.",
        "Look for tensors kept by a cache, a hook or a compiled function.",
    ),
    Cause(
        "unexplained",
        ("unexplained",),
        _always,
        "Memory in use keeps rising, and no traced line accounts for it.",
        "Run this part alone, under `leakwatch run` or a native heap profiler.",
    ),
)


def recognise(evidence: Evidence) -> Cause:
    kind = evidence.finding.kind
    return next(cause for cause in CAUSES if kind in cause.kinds and cause.applies(evidence))


def describe(evidence: Evidence) -> Finding:
    known, seen = recognise(evidence), evidence.inspection
    types = ", ".join(seen.garbage_types[:3])
    cause = known.cause.format(
        type=evidence.holding and evidence.holding.type,
        types=types and f" (of {types})",
        thread=f"; most run {seen.commonest_thread}" if seen.commonest_thread else "",
        descriptor=f"; most are {seen.commonest_descriptor}" if seen.commonest_descriptor else "",
    )
    kind = known.kind or evidence.finding.kind
    verdict = "bounded" if kind == "filling" else evidence.finding.verdict
    return replace(evidence.finding, verdict=verdict, kind=kind, cause=cause, fix=known.fix)
