"""Which suites are run, and which of their tests may differ."""

import importlib.util
import pkgutil
from typing import NamedTuple


class Suite(NamedTuple):
    kind: str  # the function of suite.py that runs it
    name: str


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

COUNTS_OBJECTS = "it counts the objects that all threads make, and the watch's threads make some"
NEEDS_ONE_THREAD = "it expects that no other thread allocates between two of its lines"
RACES_A_THREAD = "it gives a thread 3 ms to finish ending, which a busy machine can miss"
MAY_DIFFER = {
    "test.test_gc.GCTests.test_get_count*": COUNTS_OBJECTS,
    "test.test_gc.GCTests.test_get_objects_arguments": COUNTS_OBJECTS,
    "test.test_gc.GCTogglingTests.*": COUNTS_OBJECTS,
    "test.test_tracemalloc.TestTracemallocEnabled.test_new_reference": NEEDS_ONE_THREAD,
    "test.test_tracemalloc.TestTracemallocEnabled.test_snapshot": NEEDS_ONE_THREAD,
    "greenlet.tests.test_leaks.TestLeaks.test_issue251*": COUNTS_OBJECTS,
    "greenlet.tests.test_greenlet.TestRepr.test_main_from_other_thread": RACES_A_THREAD,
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


def suites(is_short):
    """CPython's own are left out where the interpreter ships none, as conda-forge's does."""
    cpython = [f"test.test_{name}" for name in QUICK_CPYTHON + OTHER_CPYTHON * (not is_short)]
    numpy = QUICK_NUMPY if is_short else NUMPY
    seeds = range(0, 25 if is_short else 200, 25)
    return [
        *(Suite("unittest", each) for name in [*cpython, GREENLET] for each in _modules(name)),
        *(Suite("pytest", each) for name in numpy for each in _modules(name)),
        *(Suite("lifetimes", f"{first}-{first + 25}") for first in seeds),
    ]
