"""Describes what a process's threads run, and what its descriptors and mappings point to."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from collections import Counter

from leakwatch.model.readings import Inspection
from leakwatch.probes import code, procfs
from leakwatch.report import Kind
from leakwatch.support.extension import AVAILABLE, native
from leakwatch.support.masking import masked


def commonest_thread() -> str | None:
    """The function that most threads were started to run."""
    outermost = {
        thread: f"{function.rpartition('<locals>.')[2]}()"
        for thread, file, function, _ in (native.list_frames() if AVAILABLE else ())
        if file != threading.__file__ and not file.startswith(code.OURS)
    }
    return next(
        (name for name, count in Counter(outermost.values()).most_common(1) if count > 2), None
    )


def commonest_descriptor(pid: int) -> str | None:
    """The commonest target. Paths that differ only in numbers are grouped, and then those in one folder."""
    targets = []
    with contextlib.suppress(OSError):
        for entry in os.listdir(f"/proc/{pid}/fd")[-2000:]:
            with contextlib.suppress(OSError):
                target = os.readlink(f"/proc/{pid}/fd/{entry}").removesuffix(" (deleted)")
                targets.append(re.sub(r"^(socket|pipe):.*", r"\1s", target))
    for pattern in (r"$^", r"\d+(?=[^/]*$)", r"(?<=/)[^/]*$"):
        for name, count in Counter(re.sub(pattern, "*", each) for each in targets).most_common(1):
            if count > len(targets) / 3:
                return masked(name)
    return None


def inspect_from_outside(kind: Kind, pid: int) -> Inspection:
    if kind in ("mapped", "shared"):
        return Inspection(reserves=procfs.mapped_reserves(pid, shared=kind == "shared"))
    if kind == "descriptors":
        return Inspection(commonest_descriptor=commonest_descriptor(pid))
    return Inspection()
