"""Finds the CPython in another process, and checks that it is one that we know. This only reads."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass

from leakwatch.attach.remote import layouts
from leakwatch.attach.remote.elf import Image
from leakwatch.attach.remote.errors import CannotEnter, NotPython
from leakwatch.attach.remote.layouts import LAYOUTS, Layout
from leakwatch.attach.remote.process import Mapping, Process

__all__ = ["CannotEnter", "Interpreter", "NotPython", "find_interpreter"]

_PYTHON = re.compile(r"(lib)?python[\d.]*[a-z]*(\.so.*)?( \(deleted\))?$")
_C_LIBRARY = re.compile(r"lib(c|dl)(-[\d.]+)?\.so")
_RELEASE_CANDIDATE = 0xC  # the layout may still change in an alpha or a beta
# More than any program has. The list may change as we follow it, so the walk needs an end.
_MOST_THREADS = 100_000


@dataclass(frozen=True)
class Interpreter:
    pid: int
    start_ticks: int
    version: tuple[int, int]
    machine: int  # the processor, as ELF numbers it
    main_thread_id: int  # as `threading.get_ident` gives it
    # The rest are addresses in that process.
    runtime: int
    queue: int
    breaker: int  # the word that makes the interpreter look at its queue
    dlopen: int
    dlsym: int
    spare_code: tuple[range, ...]

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.version]


def find_interpreter(pid: int) -> Interpreter:
    with contextlib.closing(Process(pid)) as process, process.explaining_errors():
        return interpreter_in(process)


def interpreter_in(process: Process) -> Interpreter:
    files: dict[str, list[Mapping]] = {}
    for mapping in process.mappings():
        files.setdefault(mapping.path, []).append(mapping)
    if any(os.path.basename(path).startswith("libpypy") for path in files):
        raise _unsupported(process, "PyPy")
    pythons = _images(process, files, _PYTHON, process.executable() if files else "")
    version = _version(process, pythons)
    layout, runtime = LAYOUTS[version], _symbol(pythons, "_PyRuntime")
    check_is_running(process, runtime, layout)
    state = process.pointer(runtime + layout.main_interpreter)
    main_thread_id = process.pointer(runtime + layout.main_thread_id)
    if not _is_laid_out_as_expected(process, version, runtime, state):
        raise _unsupported(process, "a build of Python whose memory is laid out in another way")
    if version >= (3, 14) and not _allows_debugging(process, runtime, state):
        raise CannotEnter(
            f"Process {process.pid} forbids attaching, by PYTHON_DISABLE_REMOTE_DEBUG or "
            "-X disable-remote-debug. Start it without that, or with `leakwatch run`."
        )
    owner = (
        _main_thread(process, runtime + layout.main_thread_id, state)
        if version >= (3, 13)
        else state
    )
    c_libraries = _images(process, files, _C_LIBRARY)
    dlopen, dlsym = _symbol(c_libraries, "dlopen"), _symbol(c_libraries, "dlsym")
    if not (dlopen and dlsym):
        raise _unsupported(process, "a Python that does not use glibc")
    return Interpreter(
        pid=process.pid,
        start_ticks=process.start_ticks(),
        version=version,
        machine=pythons[0].machine,
        main_thread_id=main_thread_id,
        runtime=runtime,
        queue=state + layout.queue,
        breaker=owner + layout.breaker,
        dlopen=dlopen,
        dlsym=dlsym,
        spare_code=tuple(each for image in pythons + c_libraries for each in image.spare_code()),
    )


def check_is_running(process: Process, runtime: int, layout: Layout) -> None:
    if process.pointer(runtime + layout.finalizing):
        raise CannotEnter(f"Process {process.pid} is exiting.")
    if not process.integer(runtime + layout.initialized):
        raise NotPython(f"Python has not started yet in process {process.pid}. Try again.")


def _unsupported(process: Process, what: str) -> CannotEnter:
    return CannotEnter(
        f"Process {process.pid} runs {what}. leakwatch can enter the usual builds of CPython 3.10 to 3.14."
    )


def _images(
    process: Process, files: dict[str, list[Mapping]], name: re.Pattern[str], program: str = ""
) -> list[Image]:
    """The program comes first, as it does when the loader looks for a symbol."""
    images = []
    for path in sorted(files, key=lambda path: path != program):
        if path == program or name.match(os.path.basename(path)):
            with contextlib.suppress(ValueError):
                images.append(Image(process, files[path]))
    return images


def _symbol(images: list[Image], name: str) -> int:
    """0 if none of them has it."""
    return next((address for image in images if (address := image.symbol(name))), 0)


def _version(process: Process, images: list[Image]) -> tuple[int, int]:
    if not _symbol(images, "Py_IsInitialized"):
        raise NotPython(f"Process {process.pid} does not run Python.")
    if address := _symbol(images, "Py_Version"):  # from 3.11
        release, _, minor, major = process.read(address, 4)
    elif _symbol(images, "Py_NewRef"):  # from 3.10
        release, minor, major = 0xF0, 10, 3
    else:
        raise _unsupported(process, "a Python older than 3.10")
    if (major, minor) not in LAYOUTS:
        raise _unsupported(process, f"Python {major}.{minor}")
    if release >> 4 < _RELEASE_CANDIDATE:
        raise _unsupported(process, f"an alpha or beta of Python {major}.{minor}")
    if _symbol(images, "_Py_MergeZeroLocalRefcount"):
        raise _unsupported(process, "a free-threaded build of Python")
    if _symbol(images, "_Py_NegativeRefcount") or _symbol(images, "PyModule_Create2TraceRefs"):
        raise _unsupported(process, "a debug build of Python")
    return major, minor


def _is_laid_out_as_expected(
    process: Process, version: tuple[int, int], runtime: int, state: int
) -> bool:
    layout = LAYOUTS[version]
    queue = state + layout.queue
    if process.pointer(state + layout.runtime) != runtime:
        return False
    if not all(index < layout.slots for index in process.unpack("II", queue + layout.first)):
        return False
    if version >= (3, 13):
        return process.integer(queue + layouts.QUEUE_LIMIT) == layout.slots
    lock = process.pointer(queue + layout.lock)
    flags = (lock, queue + layout.to_do, state + layout.breaker)  # the lock is a semaphore
    return lock != 0 and all(process.integer(flag) in (0, 1) for flag in flags)


def _allows_debugging(process: Process, runtime: int, state: int) -> bool:
    return process.integer(state + process.pointer(runtime + layouts.REMOTE_DEBUG_OFFSET)) == 1


def _main_thread(process: Process, id_address: int, state: int) -> int:
    """The address of its PyThreadState."""
    thread_id, noted = process.unpack("QQ", id_address)  # the runtime notes it after the id

    def is_wanted(thread: int) -> bool:
        return (
            process.pointer(thread + layouts.THREAD_ID) == thread_id
            and process.pointer(thread + layouts.THREAD_INTERPRETER) == state
        )

    if noted and is_wanted(noted):
        return noted
    # The note is out of date in a child that another thread has forked.
    thread = process.pointer(state + layouts.FIRST_THREAD)
    for _ in range(_MOST_THREADS):
        if not thread:
            break
        if is_wanted(thread):
            return thread
        thread = process.pointer(thread + layouts.NEXT_THREAD)
    raise CannotEnter(f"The main thread of process {process.pid} was not found. Try again.")
