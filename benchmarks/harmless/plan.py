"""Which suites are run, and which of their tests may differ."""

import importlib.util
import pkgutil
import re
import runpy
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.harmless.program import COMMAND, IMPORT_FIRST, WATCH_FIRST
from benchmarks.harmless.settings import GVISOR, PLAIN
from benchmarks.stress.builds import ASSERTIONS, SANITIZERS

EVERY_WAY = (WATCH_FIRST, IMPORT_FIRST, COMMAND)


class Suite(NamedTuple):
    kind: str  # one of `runners.KINDS`
    name: str
    ways: tuple[str, ...] = (WATCH_FIRST,)
    setting: str = PLAIN

    def __str__(self):
        return f"{self.setting}:{self.name}" if self.setting else self.name


QUICK_CPYTHON = """
    generators coroutines asyncgen yield_from gc finalization weakref frame sys_settrace sys_setprofile
""".split()  # noqa: SIM905
OTHER_CPYTHON = """
    weakset threading thread threading_local queue signal subprocess fork1 io fileio monitoring
    trace tracemalloc cprofile bdb pdb exceptions asyncio
    multiprocessing_fork multiprocessing_forkserver multiprocessing_spawn
""".split()  # noqa: SIM905
QUICK_NUMPY = ["numpy._core.tests.test_regression", "numpy.lib.tests.test_io"]
NUMPY = ["numpy._core.tests", "numpy.lib.tests", "numpy.random.tests", "numpy.linalg.tests"]
# It switches stacks under the interpreter, and so tries the reading of frames as nothing else does.
GREENLET = "greenlet.tests"
QUICK_GREENLET = "greenlet.tests.test_generator_nested"
GEVENT = "gevent.tests"
QUICK_GEVENT = ("test__monkey_fork_atomic", "test__monkey_sigchld", "test__threading")
# Those of gevent's that look up outside names or test the network, and those that start other suites.
GEVENT_LEFT_OUT = re.compile(
    "ares|dns|resolver|getaddrinfo|socket|ssl|server|wsgi|backdoor|greenness|makefile_ref|"
    "test__hub$|example|doctests|monkey_patching"
)
# The pinned releases are for Python 3.11 and later.
LIBRARIES = ("polars", "pyarrow", "duckdb") if sys.version_info >= (3, 11) else ()
FORKS, QUICK_FORKS = 500, 40

COUNTS_OBJECTS = "it counts the objects that all threads make, and the watch's threads make some"
NEEDS_ONE_THREAD = "it expects that no other thread allocates between two of its lines"
RACES_A_THREAD = "it gives a thread 3 ms to finish ending, which a busy machine can miss"
COUNTS_STACKS = "it counts `sys._current_frames()`, which has the watch's threads too"
COUNTS_REFERENCES = "it counts the references to the number 1, which all threads share"
MAY_DIFFER = {
    "test.test_gc.GCTests.test_get_count*": COUNTS_OBJECTS,
    "test.test_gc.GCTests.test_get_objects_arguments": COUNTS_OBJECTS,
    "test.test_gc.GCTogglingTests.*": COUNTS_OBJECTS,
    "test.test_tracemalloc.TestTracemallocEnabled.test_new_reference": NEEDS_ONE_THREAD,
    "test.test_tracemalloc.TestTracemallocEnabled.test_snapshot": NEEDS_ONE_THREAD,
    "greenlet.tests.test_leaks.TestLeaks.test_issue251*": COUNTS_OBJECTS,
    "greenlet.tests.test_greenlet.TestRepr.test_main_from_other_thread": RACES_A_THREAD,
    "gevent.tests.test__monkey_module_run.TestRun.test_threadpool_in_patched_after*": COUNTS_STACKS,
    "numpy._core.tests.test_dtype.*.test_structured_object_item_setting*": COUNTS_REFERENCES,
}


def _modules(name):
    """Each test module at or under a name, so that none runs for long or has a large heap."""
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError:
        return []
    if spec is None or not spec.submodule_search_locations:
        return [name] * bool(spec)
    found = pkgutil.iter_modules(spec.submodule_search_locations)
    return [f"{name}.{each.name}" for each in found if each.name.startswith("test_")] or [name]


def _gevent(is_short):
    """Also without the modules that gevent itself lists as flaky or failing on this platform."""
    known = runpy.run_module(f"{GEVENT}.known_failures")
    unreliable = {
        Path(it.split()[-1]).stem for it in known["FAILING_TESTS"] + known["IGNORED_TESTS"]
    }
    for module in _modules(GEVENT):
        name = module.rpartition(".")[2]
        if name in unreliable or GEVENT_LEFT_OUT.search(name):
            continue
        if is_short and name not in QUICK_GEVENT:
            continue
        source = Path(importlib.util.find_spec(module).origin).read_text()
        if re.search(r"^class ", source, re.MULTILINE) and "main()" in source:
            yield Suite("forking-unittest-once", module, (IMPORT_FIRST,) if is_short else EVERY_WAY)
        else:  # importing a script runs it
            yield Suite("script", module, (WATCH_FIRST, COMMAND))


def _cpython(names, ways=(WATCH_FIRST,)):
    """There are none where the interpreter ships none, as conda-forge's does."""
    return [Suite("unittest", it, ways) for name in names for it in _modules(f"test.test_{name}")]


def _selection(setting, is_short):
    """A little of each part, for a setting that is slow."""
    # GCC 12's AddressSanitizer leaves its own locks held in a forked child, even in a bare run.
    can_fork = setting != SANITIZERS
    kind, forks = ("forking-unittest", QUICK_FORKS) if can_fork else ("unittest", 0)
    suites = [Suite("lifetimes", "0-5", (COMMAND,)), Suite(kind, QUICK_GREENLET)]
    if not is_short:
        # The others start programs and wait for threads, with limits that gVisor misses even bare.
        greenlet = [QUICK_GREENLET] if setting == GVISOR else _modules(GREENLET)
        suites = [
            Suite("lifetimes", "0-25", (WATCH_FIRST, COMMAND)),
            *(Suite(kind, name, (IMPORT_FIRST,)) for name in greenlet),
            *(
                Suite(kind, f"{GEVENT}.{name}", EVERY_WAY)
                for name in ("test__local", "test__event")
            ),
            *(Suite("library", f"{name}-{forks}", EVERY_WAY) for name in LIBRARIES),
            *(Suite("pytest", name) for name in QUICK_NUMPY),
            *_cpython(QUICK_CPYTHON),
        ]
    return [suite._replace(setting=setting) for suite in suites]


def parts(is_short):
    """The suites by the name of their part."""
    both = (WATCH_FIRST,) if is_short else (WATCH_FIRST, COMMAND)
    numpy = QUICK_NUMPY if is_short else NUMPY
    seeds = range(0, 25 if is_short else 200, 25)
    # The short form has the order that is the harder for fork handlers.
    ways, forks = ((IMPORT_FIRST,), QUICK_FORKS) if is_short else (EVERY_WAY, FORKS)
    return {
        "cpython": _cpython(QUICK_CPYTHON, both) + _cpython([] if is_short else OTHER_CPYTHON),
        "numpy": [Suite("pytest", each) for name in numpy for each in _modules(name)],
        "lifetimes": [Suite("lifetimes", f"{first}-{first + 25}", both) for first in seeds],
        "greenlet": [Suite("forking-unittest", each, ways) for each in _modules(GREENLET)],
        "gevent": list(_gevent(is_short)),
        **{name: [Suite("library", f"{name}-{forks}", ways)] for name in LIBRARIES},
        **{setting: _selection(setting, is_short) for setting in (GVISOR, SANITIZERS, ASSERTIONS)},
    }
