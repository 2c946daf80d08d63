"""What Python imports as it starts under `leakwatch run`. It begins the watch, and leaves
`sys.path` and the names of modules to the program.

It imports only what Python has loaded already, since the program may have a module of any other name.
"""

import _signal  # type: ignore[import-not-found]
import os
import sys


def _before_the_standard_library() -> "list[str]":
    standard = os.path.dirname(os.__file__)
    return sys.path[: sys.path.index(standard)] if standard in sys.path else []


def _script_folder() -> str:
    script = sys.argv[0]
    if script in ("", "-", "-c", "-m"):
        return "."
    return script if os.path.isdir(script) else os.path.dirname(os.path.realpath(script))


def _hidden_by_the_program() -> "set[str]":
    """The standard modules that the program's folder, or PYTHONPATH, has a module of its own for."""
    return {
        name
        for place in (_script_folder(), *_before_the_standard_library())
        if os.path.isdir(place) and os.access(place, os.R_OK)
        for entry in os.listdir(place)
        for name in [entry.partition(".")[0]]
        if name in sys.stdlib_module_names
        and (entry != name or os.path.exists(os.path.join(place, entry, "__init__.py")))
    }


def _is_subinterpreter() -> bool:
    """The main interpreter's watch covers the whole process. Only that one may set up signals."""
    try:
        _signal.set_wakeup_fd(_signal.set_wakeup_fd(-1))
    except ValueError:
        return True
    return False


def _begin_privately() -> None:
    """We get the standard modules, whatever hides them. Afterwards the program still gets its own
    in their place, and its own copy of any dependency of ours that can be loaded twice."""
    hidden, loaded, path = _hidden_by_the_program(), set(sys.modules), sys.path[:]
    # psutil finds itself through `sys.modules`.
    shared = (sys.stdlib_module_names | {"leakwatch", "psutil"}) - hidden
    first = len(_before_the_standard_library())
    standard = first + 2  # its Python modules, and its extensions
    sys.path[:] = path[first:standard] + path[:first] + path[standard:]
    try:
        from leakwatch.startup.begin import begin

        begin(hides_modules=bool(hidden))
    except ImportError:  # a Python without leakwatch is watched from outside
        pass
    finally:
        sys.path[:] = path
        for name in sys.modules.keys() - loaded:
            if name.partition(".")[0] not in shared and not name.startswith("_"):
                del sys.modules[name]


_here = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _here]
sys.path_importer_cache.pop(_here, None)
del sys.modules["sitecustomize"]
try:
    # The one that this hides. `site` expects the error if there is none.
    __import__("sitecustomize")
finally:
    # A Python before 3.10 is watched from outside.
    if hasattr(sys, "stdlib_module_names") and not _is_subinterpreter():
        _begin_privately()
