"""Where the walk starts: the locals of running functions and the globals of modules."""

from __future__ import annotations

import sys
import threading
import types
from itertools import accumulate, chain, repeat, starmap, takewhile
from typing import Any, NamedTuple

from leakwatch.probes import code
from leakwatch.probes.extension import AVAILABLE, native
from leakwatch.probes.holders.shapes import is_users_module, namespace_of
from leakwatch.probes.holders.uncollected import uncollected

_FUNCTION_FRAME = 0x1  # inspect.CO_OPTIMIZED
_PREFIXES = {
    id(types.GeneratorType): "gi",
    id(types.CoroutineType): "cr",
    id(types.AsyncGeneratorType): "ag",
}


class Root(NamedTuple):
    is_local: bool
    name: str  # of the function or module
    is_users: bool
    place: tuple[int, int] | None = None  # a frame's thread and depth


def find_roots() -> dict[Root, dict[str, Any]]:
    roots = {
        Root(False, name, is_users_module(name)): namespace
        for name, namespace in _namespaces(ours=False).items()
    }
    known = {*map(id, roots.values()), *own_namespaces()}
    main = threading.main_thread().ident
    for thread, frames in sorted(_stacks().items(), key=lambda item: item[0] != main):
        for depth, frame in enumerate(frames):
            file = frame.f_code.co_filename
            if file == code.BY_VALUE:
                file = str(frame.f_globals.get("__file__", file))
            holds_subject = file.startswith(code.CHECKS) and not file.endswith("checker.py")
            if file.startswith(code.OURS) and not holds_subject:
                continue
            is_users = code.is_users(file) or file == "<string>" or holds_subject
            if frame.f_code.co_flags & _FUNCTION_FRAME:
                roots[Root(True, frame.f_code.co_name, is_users, (thread, depth))] = _locals(frame)
            if is_users and id(frame.f_globals) not in known:  # run by exec, or sent by cloudpickle
                known.add(id(frame.f_globals))
                roots[Root(False, "__main__", True, (thread, depth))] = frame.f_globals
    return roots


def resumable_name(obj: object) -> str:
    """The function's name, if this is a generator or coroutine of the user's."""
    prefix = _PREFIXES.get(id(type(obj)))
    program = getattr(obj, f"{prefix}_code") if prefix else None
    return str(program.co_name) if program and code.is_users(program.co_filename) else ""


def resumable_locals(obj: object) -> dict[str, Any]:
    """Such an object's locals. The collector gives no names, and while it runs, no values."""
    if not resumable_name(obj):
        return {}
    frame = uncollected(getattr, obj, f"{_PREFIXES[id(type(obj))]}_frame")
    return _locals(frame) if frame else {}


def is_running(obj: object) -> bool:
    prefix = _PREFIXES.get(id(type(obj)))
    return prefix is not None and bool(getattr(obj, f"{prefix}_running"))


def own_namespaces() -> set[int]:
    """The ids of leakwatch's globals, which any of its functions leads to."""
    return set(map(id, _namespaces(ours=True).values()))


def _namespaces(ours: bool) -> dict[str, dict[str, Any]]:
    """Modules' globals by name. `sys.modules` may hold anything, and None blocks an import."""
    return {
        name: namespace_of(module)
        for name, module in sys.modules.copy().items()
        if issubclass(type(module), types.ModuleType)
        and (name.partition(".")[0] == "leakwatch") == ours
    }


def _stacks() -> dict[int, list[types.FrameType]]:
    """Each thread's frames, outermost first, but for those of `find_roots` and this function:
    a frame that refers to itself would keep every other one alive until a collection.

    One C call takes them all. If another thread ran meanwhile, a generator of its could yield, and
    would then lead to no caller.
    """
    innermost: dict[int, Any] = {}
    sources = chain(starmap(sys._current_frames, [()]), [{threading.get_ident(): sys._getframe(2)}])
    # For each frame, `accumulate` gives frame, frame.f_back, frame.f_back.f_back and so on.
    links = map(chain, zip(chain.from_iterable([innermost.values()])), repeat(repeat("f_back")))
    outwards = map(takewhile, repeat(bool), map(accumulate, links, repeat(getattr)))
    stages = chain(filter(None, map(innermost.update, sources)), map(list, outwards))
    stacks = uncollected(list, stages)
    return {thread: frames[::-1] for thread, frames in zip(innermost, stacks, strict=True)}


def _locals(frame: types.FrameType) -> dict[str, Any]:
    program = frame.f_code
    names = (*program.co_varnames, *program.co_cellvars, *program.co_freevars)
    if sys.version_info >= (3, 11):  # an argument that is also a cell has one slot
        names = tuple(dict.fromkeys(names))
    if AVAILABLE:
        return dict(zip(names, native.frame_locals(frame), strict=True))
    view = uncollected(getattr, frame, "f_locals")
    values = dict(view)
    # Before 3.13 that is a copy left on the frame, which would keep the values alive. It is
    # emptied unless the user holds it too: the other three references are the frame's and ours.
    if type(view) is dict and sys.getrefcount(view) == 3:
        for name in names:
            view.pop(name, None)
    return values
