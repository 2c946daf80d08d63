"""Causes that several libraries share. Each library adds the signs by which to recognise its own."""

from leakwatch.libraries.library import ALLOCATED, HELD, Cause

KEPT_MODELS = Cause(
    "models",
    HELD,
    "A model or layer is built again and again, and each one is kept.",
    "Keep the scores or saved weights instead.",
)
RECOMPILING = Cause(
    "recompiling",
    ALLOCATED,
    "A jitted function is compiled again and again, and every version is cached.",
    "Jit it once, outside the loop, and keep its shapes and static arguments fixed.",
    kind="retained",
)
NEVER_RESET = Cause(
    "state never reset",
    HELD,
    "A metric or accumulator keeps every update and is never reset.",
    "Keep a running total instead, or empty it now and then.",
)
GROWING_MODEL = Cause(
    "growing model",
    ("native",),
    "A boosted model gains trees in each round, as it is meant to, and stops with the last round.",
    "Nothing, if it fits; otherwise use fewer rounds or smaller trees.",
    kind="filling",
    has_an_end=True,
)
PRELOAD = (
    "Start Python with another allocator, as with `LD_PRELOAD=libtcmalloc_minimal.so.4` from the "
    "system's tcmalloc package."
)
