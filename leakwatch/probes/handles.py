"""What this process's threads run and what its descriptors point to."""

from __future__ import annotations

import contextlib
import os
import re
import threading
import types
from collections import Counter


def commonest_thread() -> str | None:
    names: Counter[str] = Counter()
    for thread in threading.enumerate():
        target = vars(thread).get("_target")
        named = type(target) in (types.FunctionType, types.MethodType)
        names[f"{target.__qualname__}()" if named else f"{type(thread).__name__}.run()"] += 1  # type: ignore[union-attr]
    name, count = names.most_common(1)[0]
    return name if count > 2 else None


def commonest_descriptor(pid: int) -> str | None:
    """Paths that differ only in their numbers count as one; failing that, those in one folder."""
    targets = []
    with contextlib.suppress(OSError):
        for entry in os.listdir(f"/proc/{pid}/fd")[-2000:]:
            with contextlib.suppress(OSError):
                target = os.readlink(f"/proc/{pid}/fd/{entry}").removesuffix(" (deleted)")
                targets.append(re.sub(r"^(socket|pipe):.*", r"\1s", target))
    for pattern in (r"$^", r"\d+(?=[^/]*$)", r"(?<=/)[^/]*$"):
        for name, count in Counter(re.sub(pattern, "*", each) for each in targets).most_common(1):
            if count > len(targets) / 3:
                return name
    return None
