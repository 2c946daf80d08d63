"""Fork hooks that do not swallow an exception of the program's, as Python's own would."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial

from leakwatch.support.extension import AVAILABLE, native


def register_at_fork(**hooks: Callable[[], object]) -> None:
    """Like `os.register_at_fork`. A hook must catch nothing, and be safe to run again from its start."""
    if AVAILABLE:
        hooks = {moment: partial(native.run_fork_hook, hook) for moment, hook in hooks.items()}
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)
