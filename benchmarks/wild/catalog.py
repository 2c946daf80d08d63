"""The leaks that leakwatch was designed on, and the sets to choose from."""

from benchmarks.wild.case import Case
from benchmarks.wild.catalog_held_out import HELD_OUT

DESIGN = [
    Case(
        "numpy_eye",
        "https://github.com/numpy/numpy/issues/30508",
        "numpy",
        "2.4.0",
        "2.4.1",
        "Upgrade: assignment through `.flat` lost an iterator.",
    ),
]

SETS = {"design": DESIGN, "held-out": HELD_OUT, "all": [*DESIGN, *HELD_OUT]}
