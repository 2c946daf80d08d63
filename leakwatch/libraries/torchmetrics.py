from leakwatch.libraries.library import HELD, Cause, Library

NEVER_RESET = Cause(
    "state never reset",
    HELD,
    "A metric or accumulator keeps every update and is never reset.",
    "Call its `reset()` after each epoch or episode, or keep a running total instead.",
    calls=("torchmetrics/",),
)

LIBRARY = Library("torchmetrics", causes=(NEVER_RESET,))
