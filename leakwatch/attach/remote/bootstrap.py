"""What the new thread runs in the other process: it loads leakwatch, and has the function called.

This file travels as text, since that process may have no leakwatch. At first it imports only what is
built into Python, since the program may have a module of any other name.
"""

import _frozen_importlib as machinery
import _frozen_importlib_external as file_machinery
import _functools  # type: ignore[import-not-found]
import _thread
import atexit
import marshal
import posix
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

DISTRIBUTION = "leakwatch-ml"
PYTHON = sys.version_info[:2]
# Positions in a request, and its states. starter.c has them too.
STATE, IS_WITHDRAWN, REASON, CONTENT = 0, 1, 2, 4096
WAITING, TAKEN, STARTED, FAILED = range(4)

# Standard modules that leakwatch never imports, and whose names a project may well use.
NEVER_IMPORTED = frozenset(
    {"chunk", "cmd", "code", "mailbox", "pipes", "profile", "sched", "this", "trace", "wave"}
)
_EXIT_PATIENCE_SECONDS = 3.0

_one_at_a_time = _thread.allocate_lock()
_pid = posix.getpid()


class _Refusal(Exception):
    pass


def run(request: memoryview, data_start: int, resume_collections: "Callable[[], None]") -> None:
    """starter.c calls this, and keeps the request's memory until it returns."""
    global _one_at_a_time, _pid
    if _pid != posix.getpid():  # a forked child may have inherited the lock while it was held
        _one_at_a_time, _pid = _thread.allocate_lock(), posix.getpid()
    with _one_at_a_time:
        if not request[IS_WITHDRAWN]:
            _Entrance(request, resume_collections, *marshal.loads(request[data_start:])).enter()


class _Entrance:
    def __init__(
        self,
        request: memoryview,
        resume_collections: "Callable[[], None]",
        function: str,
        argument: str,
        main_thread_id: int,
        python: "tuple[int, int]",
        version: str,
        files: "dict[str, str]",
    ) -> None:
        self._request, self._argument, self._main_thread_id = request, argument, main_thread_id
        self._module, _, self._function = function.partition(":")
        self._python, self._version, self._files = python, version, files
        self._resume_collections = resume_collections
        self._guard, self._is_done = _ImportGuard(), _thread.allocate_lock()

    def enter(self) -> None:
        """Imports only enough to start a thread of leakwatch's own, which does the rest."""
        self._is_done.acquire()
        try:
            if not all(name in sys.modules for name in (*self._files, self._module)):
                self._guard.begin()
                _check_nothing_is_hidden()
            self._guard.check_is_not_exiting()
            self._import_leakwatch()
            if not _import("leakwatch.support.background").start_thread(self._finish):
                raise _Refusal("It is exiting, or may not start another thread.")
            self._is_done.acquire()
        except BaseException as error:  # noqa: BLE001 - it is told to whoever asked
            self._fail(error)
            self._guard.end()

    def _import_leakwatch(self) -> None:
        file = self._files["leakwatch"]
        uses_its_own = "leakwatch" in sys.modules or self._python != PYTHON
        if uses_its_own:
            _check_its_own_leakwatch(file, self._version)
        _import_threading(self._main_thread_id)
        if "leakwatch" not in sys.modules:
            self._guard.loads_leakwatch = True
            _import("leakwatch") if uses_its_own else _import_from("leakwatch", file)
            _stop_listening()

    def _finish(self) -> None:
        function = None
        try:
            self._resume_collections()  # this thread sets off none
            self._guard.cover_this_thread()
            for name, file in self._files.items():
                if name in sys.modules or self._python != PYTHON or _find(name):
                    _import(name)
                else:
                    _import_from(name, file)
            module = _import(self._module)
            self._guard.check_is_not_exiting()
            function = getattr(module, self._function)
        except BaseException as error:  # noqa: BLE001 - it is told to whoever asked
            self._fail(error)
        _hide_from_threading()
        self._guard.end()
        if function and not self._request[IS_WITHDRAWN]:
            self._request[STATE] = STARTED
        else:
            function = None
        self._is_done.release()  # the request's memory may go now
        try:
            if function:
                function(self._argument)
        except BaseException:  # noqa: BLE001 - Python would print it in the program's output
            return
        finally:
            _hide_from_threading()

    def _fail(self, error: BaseException) -> None:
        is_ours = isinstance(error, _Refusal)
        reason = str(error) if is_ours else f"Importing it failed: {type(error).__name__}: {error}"
        text = reason.encode(errors="replace")[: CONTENT - REASON]
        self._request[REASON : REASON + len(text)] = text
        self._request[STATE] = FAILED


class _ImportGuard:
    """Keeps our imports from harming a program that forks or exits meanwhile."""

    def __init__(self) -> None:
        self._threads: set[int] = set()
        self.loads_leakwatch = self._has_held_up_exit = False

    def begin(self) -> None:
        self._threads.add(_thread.get_ident())
        self._in_child = _functools.partial(self._abandon)
        posix.register_at_fork(after_in_child=self._in_child)
        # Python ends our thread as it exits, and would then wait for ever for an import lock of ours.
        self._is_importing = _thread.allocate_lock()
        self._is_importing.acquire()
        atexit.register(self._at_exit)

    def _at_exit(self) -> None:
        self._has_held_up_exit = True
        self._is_importing.acquire(True, _EXIT_PATIENCE_SECONDS)

    def check_is_not_exiting(self) -> None:
        """Exit handlers that we register from now on would not run, and they make the exit safe."""
        if self._has_held_up_exit or getattr(sys.modules.get("threading"), "_SHUTTING_DOWN", False):
            raise _Refusal("It is exiting.")

    def cover_this_thread(self) -> None:
        if self._threads:
            self._threads.add(_thread.get_ident())

    def end(self) -> None:
        if self._threads:
            self._is_importing.release()
            atexit.unregister(self._at_exit)
            # A fork hook cannot be removed. This one now runs no Python code, in which a signal
            # handler's exception would be lost.
            self._in_child.__setstate__((int, (), None, None))
            self._threads.clear()

    def _abandon(self) -> None:
        """A forked child lacks our threads, and would wait for ever for a module that they had begun."""
        if self.loads_leakwatch:
            _stop_listening()
        locks = machinery._module_locks  # type: ignore[attr-defined]
        for name, reference in list(locks.items()):
            if (lock := reference()) and lock.owner in (
                None,
                *self._threads,
            ):  # or about to be ours
                del locks[name]
                spec = getattr(sys.modules.get(name), "__spec__", None)
                if getattr(spec, "_initializing", False):
                    _forget(name)
        self.end()


def _stop_listening() -> None:
    """`import leakwatch` hooks Python's allocator, to wait for an invitation from a run."""
    if leave := getattr(sys.modules.get("leakwatch.attach.entry"), "leave", None):
        leave()


def _forget(module: str) -> None:
    """And its submodules, which its next import would otherwise not get as attributes. Those of
    leakwatch stay, since they have set hooks."""
    for name in list(sys.modules):
        if name == module or (name.startswith(f"{module}.") and not name.startswith("leakwatch.")):
            del sys.modules[name]


def _import(name: str) -> "Any":
    return machinery._gcd_import(name)  # type: ignore[attr-defined]


def _find(name: str) -> "Any":
    """The spec of a module that the program could import. A mere folder of that name is not one."""
    spec = machinery._find_spec(name, None)  # type: ignore[attr-defined]
    return spec if spec and spec.origin else None


def _import_from(name: str, file: str) -> None:
    with machinery._ModuleLockManager(name):  # type: ignore[attr-defined]
        if name not in sys.modules:
            spec = file_machinery.spec_from_file_location(name, file)
            machinery._load_unlocked(spec)  # type: ignore[attr-defined]


def _import_threading(main_thread_id: int) -> None:
    """`threading` takes the thread that imports it for the main one. Nobody sees it until that is put right."""
    with machinery._ModuleLockManager("threading"):  # type: ignore[attr-defined]
        if "threading" in sys.modules:
            return
        spec = _find("threading")
        threading: Any = machinery.module_from_spec(spec)
        spec.loader.exec_module(threading)
        main = threading._main_thread
        main._ident, main._native_id = main_thread_id, posix.getpid()
        threading._active.clear()
        threading._active[main_thread_id] = main
        if PYTHON < (3, 13):  # the lock that it has would be released as this thread ends
            main._tstate_lock = _thread.allocate_lock()
            main._tstate_lock.acquire()
            threading._shutdown_locks.clear()
        sys.modules["threading"] = threading


def _hide_from_threading() -> None:
    """It lists any thread that asks for `current_thread`, as psutil does while it is imported."""
    sys.modules["threading"]._active.pop(_thread.get_ident(), None)


def _folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def _entries(folder: str) -> "list[str]":
    try:
        return posix.listdir(folder or ".")
    except (OSError, TypeError, ValueError):  # anything may be on `sys.path`
        return []


def _check_nothing_is_hidden() -> None:
    """We must neither run a module of the program's in place of a standard one, nor take its name."""
    standard = _folder_of(sys.modules["encodings"].__path__[0])
    folders = sys.path[: sys.path.index(standard)] if standard in sys.path else []
    script = (getattr(sys, "argv", None) or [""])[0]
    if script.endswith(".py") and not hasattr(sys.modules.get("__main__"), "__file__"):
        folders.append(_folder_of(script))  # Python is starting, and will put this first
    names = sys.stdlib_module_names - NEVER_IMPORTED - set(sys.builtin_module_names)
    for folder in folders:
        for entry in _entries(folder):
            name, _, ending = entry.partition(".")
            path = f"{folder or '.'}/{entry}"
            is_module = ending in ("py", "pyc") or entry.endswith(".so")
            if name in names and (is_module or "__init__.py" in _entries(path)):
                raise _Refusal(
                    f"Its {path} hides the standard module {name}, which leakwatch may need. "
                    "Rename that, or start the program with `leakwatch run`."
                )


def _check_its_own_leakwatch(our_file: str, our_version: str) -> None:
    spec = getattr(sys.modules.get("leakwatch"), "__spec__", None) or _find("leakwatch")
    install = f"{sys.executable} -m pip install {DISTRIBUTION}=={our_version}"
    if not spec:
        raise _Refusal(f"Its Python {PYTHON[0]}.{PYTHON[1]} has no leakwatch. Run `{install}`.")
    if spec.origin == our_file:
        return
    prefix, suffix = DISTRIBUTION.replace("-", "_") + "-", ".dist-info"
    versions = (
        entry.removeprefix(prefix).removesuffix(suffix)
        for folder in (_folder_of(_folder_of(spec.origin)), *sys.path)
        for entry in _entries(folder)
        if entry.startswith(prefix) and entry.endswith(suffix)
    )
    if (version := next(versions, "unknown")) != our_version:
        again = ", and start the program again" if "leakwatch" in sys.modules else ""
        raise _Refusal(
            f"Its leakwatch is version {version}, and this one is {our_version}. Run `{install}`{again}."
        )
