"""Known causes: how to recognise each, what it is and how to fix it. `libraries/` has more."""

from __future__ import annotations

import re
from dataclasses import replace

from leakwatch.analysis.leaks.blame import Blame, blame
from leakwatch.analysis.leaks.evidence import Evidence
from leakwatch.analysis.leaks.growth import Growth
from leakwatch.analysis.leaks.known_leaks import normalised, with_known_leak
from leakwatch.libraries import LIBRARIES
from leakwatch.libraries.common_causes import NEVER_RESET, PRELOAD
from leakwatch.libraries.known_leaks import KNOWN_LEAKS
from leakwatch.libraries.library import HELD, Cause
from leakwatch.model.readings import Blocks, Call, Holder, Inspection, Line, Moment
from leakwatch.report import Finding, Package, Site

_NOT_YOURS = "Nothing in your code was found to keep this: "
_REPORT = "report it upstream with the stacks in leakwatch's report"

_ADDRESSES = frozenset(
    ["builtins.int", "ctypes.c_void_p", "_ctypes._SimpleCData", "_ctypes._CData"]
)
_TRY_REMAKING = (
    "Close or remake the object that this line uses now and then, to see if the memory goes with "
    "it; if not, run this part in a process that is replaced from time to time."
)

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
        "a package's container",
        ("retained",),
        _NOT_YOURS + "{package} adds to this {type} of its own, and nothing trims it.",
        "Now and then, {empty}; or look for a setting of {package} that limits it.",
        package="",
    ),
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
        "memo",
        ("retained",),
        "A pickler remembers every object that has passed through it, so as to write each only once.",
        "Make a new one for each record, or call its `clear_memo()` after each.",
        holder=r"<(P|Unp)ickler>",
    ),
    Cause(
        "unbounded cache",
        HELD,
        "A cache has no size limit that memory allows, and its keys do not repeat.",
        "Give it a limit, as in `lru_cache(maxsize=1024)`, and keep `self` out of its keys.",
        holder="<_lru_cache_wrapper>",
    ),
    Cause(
        "dict as a cache",
        HELD,
        "A cache has no size limit, and its keys do not repeat.",
        "Give it a limit, and remove its oldest entry when it is full.",
        holder=r"(?i)^\W*\w*(cache|memo(?!r))\w*\W* <\w*dict>",
    ),
    Cause(
        "tasks",
        ("retained",),
        "Tasks pile up, and each keeps its locals or its result.",
        "Let each task finish, or cancel it, and then remove it.",
        entries=("_asyncio.Task",),
    ),
    Cause(
        "addresses",
        ("retained",),
        "This {type} keeps gaining addresses of native memory that has not been freed.",
        "Call the library's close or free function on each entry once it is used, and remove it.",
        facts=("holds addresses",),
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
        "a package's cycles",
        ("garbage",),
        _NOT_YOURS
        + "{package} leaves reference cycles{types}, which the collector is not reaching.",
        "Call `gc.collect()` after each is dropped, since it runs by the count of objects and not by "
        "their size.",
        package="",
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
        "Nothing, if it fits; otherwise lower the capacity of this {type}.",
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
        "inside a package's object",
        ("native",),
        "This {type} of {package} grows inside, in native code, as it is used.",
        "Now and then, {remake}; or look for a setting or a method that limits what it keeps.",
        facts=("grows inside unasked",),
        package="",
    ),
    Cause(
        "inside an object",
        ("native", "retained"),
        "This {type} keeps all that is added to it, in native code.",
        "Remove entries once they are used; or now and then, {remake}.",
        facts=("grows inside",),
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
        "a package's variable",
        ("native", "unowned"),
        "{package} keeps this itself, in {keeper}; it is not lost.",
        "Release what this line makes with the library's own call, or make it once and reuse it; "
        "if it is a cache, look for the setting or the function that limits it.",
        facts=("is kept unasked",),
        package="",
    ),
    Cause(
        "a library's variable",
        ("native", "unowned"),
        "Native code keeps this, in {keeper}; it is not lost.",
        "Release what this line makes or adds with the library's own call, or make it once.",
        facts=("is kept by a variable",),
    ),
    Cause(
        "held or lost",
        ("unowned",),
        "Nothing in Python refers to these objects, and {lost}; it cannot be told whether native "
        "code still keeps them.",
        _TRY_REMAKING,
        facts=("may be kept",),
    ),
    Cause(
        "a package's lost reference",
        ("unowned",),
        _NOT_YOURS + "nothing in Python refers to these objects, and {lost}.",
        "{upgrade}; if its newest release does this too, " + _REPORT + ".",
        package="",
    ),
    Cause(
        "lost among several",
        ("unowned",),
        _NOT_YOURS + "nothing in Python refers to these objects, and {lost}.",
        "Upgrade each of those, or leave out one call at a time to see which it is.",
        facts=("has several suspects",),
    ),
    Cause(
        "lost reference",
        ("unowned",),
        "Nothing in Python refers to these objects, and {lost}.",
        "Look for a missing `Py_DECREF` in {extension}.",
    ),
    Cause(
        "a package's lost memory",
        ("native",),
        "No pointer leads to this memory any more: native code in {package} has lost it.",
        "{upgrade}; if its newest release does this too, " + _REPORT + ".",
        facts=("is lost by the library",),
        package="",
    ),
    Cause(
        "lost memory",
        ("native",),
        "No pointer leads to this memory any more, so nothing can free it.",
        "Call the library's close or free function before you drop what this line makes; "
        "if it makes nothing, add the missing `free` to the library.",
        facts=("is lost",),
    ),
    Cause(
        "native",
        ("native",),
        "Native code {takes}; it cannot be told what keeps it, or whether it is lost.",
        _TRY_REMAKING,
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
        "a package's processes",
        ("processes",),
        _NOT_YOURS + "{package} starts new worker processes while the old ones live on.",
        "Turn off its persistent workers, or use none.",
        package="",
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
        "pinned holes",
        ("allocator",),
        "The small blocks that this {type} keeps land among large ones that are freed, so the "
        "allocator can neither reuse that memory nor return it.",
        "Keep plain Python numbers, as `.item()` or `.tolist()` give, or write into one array that "
        "is made in advance.",
        facts=("has a holder",),
    ),
    Cause(
        "another allocator's holes",
        ("allocator",),
        "The program has freed this memory, but the allocator has not returned it.",
        "Have it return memory sooner: `MALLOC_CONF=dirty_decay_ms:0,muzzy_decay_ms:0` for "
        "jemalloc, or `TCMALLOC_AGGRESSIVE_DECOMMIT=t` for tcmalloc.",
        facts=("has another allocator",),
    ),
    Cause(
        "allocator arenas",
        ("allocator",),
        "The program has freed this memory, but the allocator's arenas have not returned it.",
        PRELOAD,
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
        "rising peaks",
        ("unexplained",),
        "Memory comes back after each cycle, but each cycle needs more than the one before.",
        "Cap whatever gets longer from cycle to cycle, such as an episode, a sequence or a batch.",
        facts=("is of the peaks",),
    ),
    Cause(
        "unexplained",
        ("unexplained",),
        "Memory in use keeps rising, and no traced line accounts for it.",
        "Run this part alone, under `leakwatch run` or a native heap profiler.",
    ),
)


def recognise(evidence: Evidence) -> Cause:
    found = blame(evidence)
    return next(it for it in CAUSES if evidence.kind in it.kinds and _fits(it, evidence, found))


def _fits(cause: Cause, evidence: Evidence, found: Blame) -> bool:
    holder, seen = evidence.holder, evidence.inspection
    at_fault = found.package and normalised(found.package.name)
    if cause.package is not None and not (at_fault and cause.package in ("", at_fault)):
        return False
    is_not_the_calls_own = evidence.is_lost or evidence.is_kept_by_a_variable
    if cause.has_an_end and cause.calls and is_not_the_calls_own:
        return False
    if cause.users_code and cause.users_code not in seen.users_lines:
        return False
    grows_inside = holder and holder.is_native_container
    facts = {
        "is lost": evidence.is_lost,
        "may be kept": not evidence.is_lost,
        "is lost by the library": evidence.is_lost and not found.is_users_handle,
        "is kept by a variable": evidence.is_kept_by_a_variable,
        "is kept unasked": evidence.is_kept_by_a_variable and not found.was_asked_to_keep,
        "grows inside": grows_inside,
        "grows inside unasked": grows_inside and not found.was_asked_to_keep,
        "is of the peaks": evidence.is_of_peaks,
        "has another allocator": evidence.has_other_allocator,
        "has several suspects": len(found.suspects) > 1,
        "has lines": evidence.lines,
        "has a holder": holder,
        "holds addresses": holder
        and holder.owns_native
        and not holder.filled
        and holder.entry_types
        and _ADDRESSES.issuperset(holder.entry_types),
        "has a cap": holder and holder.filled,
        "holds a graph": holder
        and holder.has_graph
        and not _holds_the_tensors_itself(holder, evidence),
        "is garbage": any(
            seen.blocks[line].garbage_bytes for line in evidence.lines & seen.blocks.keys()
        ),
        "holds a buffer": holder and holder.is_buffer,
        "holds a chain": holder and holder.is_chain,
        "exit handlers grew": seen.exit_handlers_grew and not holder,
        "collector is off": not seen.collector_enabled,
        "tracebacks in garbage": "traceback" in seen.garbage_types and seen.collector_enabled,
    }
    # Match only from the path's last attribute on: `callbacks[0].history` is not a list of callbacks.
    path = [f"{name} <{kind}>" for name, kind in holder.path] if holder else []
    last = max((at for at, step in enumerate(path) if step.startswith(".")), default=0)
    calls = [f"{frame.file}:{frame.function}" for frame in evidence.frames]
    native = [
        name for site in evidence.sites[:1] for name in (site.native or "", *site.native_stack)
    ]
    functions = [name.partition(": ")[2] for name in native]
    signs = [
        *(facts[name] for name in cause.facts),
        *(any(f"/{call}" in each for each in calls) for call in cause.calls),
        *(holder and name in holder.entry_types for name in cause.entries),
        *(any(function.startswith(name) for function in functions) for name in cause.native),
        *(
            any(name in each for each in evidence.native_holder.classes)
            for name in cause.native_holders
        ),
        *((seen.commonest_descriptor or "").startswith(name) for name in cause.descriptors),
        *(
            any(re.search(pattern, step) for step in path[first:])
            for pattern, first in ((cause.holder, last), (cause.owner, max(last - 1, 0)))
            if pattern
        ),
    ]
    return not signs or any(signs)


def _holds_the_tensors_itself(holder: Holder, evidence: Evidence) -> bool:
    """Whether the holder's own tensors are the growth. After `backward`, their graphs keep little."""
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
    found, seen = blame(evidence), evidence.inspection
    placeholders, sites = _placeholders(evidence, found), finding.sites
    is_kept = evidence.is_kept_by_a_variable or evidence.holder
    to_edit = seen.users_lines.get(known.users_code)
    if (
        to_edit and known.has_an_end
    ):  # the line that sets its size says more than the one that fills it
        sites = (to_edit, *sites)
    to_edit = to_edit or next((site for site in sites if site.action == "stores"), None)
    finding = replace(
        finding,
        cause=known.cause.format(**placeholders),
        fix=_from_its_line(known.fix.format(**placeholders), to_edit, sites),
        sites=sites,
        native_holder=_native_holder(evidence) or None,
        lost=True if evidence.is_lost else False if is_kept and evidence.kind == "native" else None,
        package=None if known.package is None else found.package,
        cycle=seen.cycle.name if seen.cycle and evidence.kind == "garbage" else None,
    )
    involved = [found.package, *evidence.beneath.python] if found.package else []
    return with_known_leak(finding, involved, KNOWN_LEAKS)


def _from_its_line(fix: str, to_edit: Site | None, sites: tuple[Site, ...]) -> str:
    """Begins with the line to edit, if that is not the finding's first."""
    if not (to_edit and to_edit.file) or fix.startswith("Nothing"):
        return fix
    if any((site.file, site.line) == (to_edit.file, to_edit.line) for site in sites[:1]):
        return fix
    file = re.split(r"[/\\]", to_edit.file)[-1]
    return f"At {file}:{to_edit.line}, {fix[0].lower()}{fix[1:]}"


def _native_holder(evidence: Evidence) -> str:
    """The nearest C++ object that has the memory, and the library's variable that leads to it."""
    classes, variable, _ = evidence.native_holder
    if not (evidence.is_kept_by_a_variable or evidence.kind == "native"):
        return ""
    return ", under ".join(filter(None, [*classes[:1], variable * (not evidence.holder)]))


def _placeholders(evidence: Evidence, found: Blame) -> dict[str, object]:
    """The values for the `{placeholders}` in a cause's text."""
    seen, holder = evidence.inspection, evidence.holder
    types = f"through `{seen.cycle.name}`" if seen.cycle else ", ".join(seen.garbage_types[:3])
    upgrade = found.package and f"{found.package.name} from {found.package.version}"
    if found.through:
        upgrade = f"{upgrade}, or {_named(found.through)}, through which you call it"
    calls = [found.keeping_call] if found.keeping_call else found.suspects
    return {
        "type": holder and holder.type,
        "types": types and (f" ({types})" if seen.cycle else f" (of {types})"),
        "thread": f"; most run {seen.commonest_thread}" if seen.commonest_thread else "",
        "descriptor": (seen.commonest_descriptor and f"; most are {seen.commonest_descriptor}")
        or "",
        "package": found.package and _named(found.package),
        "upgrade": f"Upgrade {upgrade}",
        "keeper": _native_holder(evidence),
        "empty": holder and _how_emptied(holder),
        "remake": holder and f"make a new `{_known_name(holder)}`, or a new owner for it",
        "takes": "allocates this memory"
        if evidence.lines
        else "takes this memory for a pool of its own",
        "lost": _how_lost(found),
        "extension": next(
            (it.extension for it in calls), "the extension that this line calls or feeds"
        ),
    }


def _named(package: Package) -> str:
    return f"{package.name} {package.version}"


def _known_name(holder: Holder) -> str:
    """Its path, as far as that has Python names."""
    return holder.name.partition(" (local")[0].partition(".<")[0]


def _how_emptied(holder: Holder) -> str:
    name = _known_name(holder)
    if ".<" in holder.name:  # native code may point into it
        return f"remake `{name}`, or its owner"
    if holder.type == "_lru_cache_wrapper":
        return f"call `{name}.cache_clear()`"
    if name.rpartition(".")[2].startswith("_"):  # its library may not survive its being emptied
        return f"remake the owner of `{name}`"
    return f"empty `{name}`, or remake its owner"


def _how_lost(found: Blame) -> str:
    def name(call: Call) -> str:
        return _named(call.package) if call.package else call.extension

    if found.keeping_call:
        return f"in this call to {name(found.keeping_call)} they gain a reference that is never released"
    if found.suspects:
        return f"they were handed to {' and '.join(map(name, found.suspects))}, which may have lost count of them"
    return f"{_named(found.package) if found.package else 'native code'} holds them or lost count of them"
