"""A process's mappings, each with what the kernel counts in it. See "smaps" in the kernel's proc.rst."""

from __future__ import annotations

import os
import re

from leakwatch.model.readings import KIB
from leakwatch.model.usage import Region
from leakwatch.probes import procfs
from leakwatch.support.files import read_bytes
from leakwatch.support.masking import masked

_HEADING = re.compile(rb"(?m)^([0-9a-f]+)-([0-9a-f]+) (\S{4}) \S+ (\S+ \d+) *(.*)\n")
_FIGURE = re.compile(rb"\n(Rss|Pss|Shared_Clean|Shared_Dirty|Anonymous|Swap|SwapPss): +([1-9]\d*)")


def read_regions(pid: int) -> list[Region]:
    """Those with any pages. Slow: the kernel visits every page."""
    try:
        _, *parts = _HEADING.split(read_bytes(f"/proc/{pid}/smaps"))
    except OSError:  # another user's process shows only its totals, as all do on other systems
        status = procfs.read_status(pid) or procfs.Status(0, 0, 0)
        return [
            Region(0, 0, "private", anonymous_bytes=status.anonymous_bytes),
            Region(0, 0, "code", file_bytes=status.file_bytes or 0),
            Region(0, 0, "shared", file_bytes=status.shared_bytes or 0),
        ]
    rows = list(zip(*[iter(parts)] * 6, strict=True))
    programs = {row[4] for row in rows if b"x" in row[2]}
    return [
        _region(int(start, 16), int(end, 16), file_id, path, path in programs, figures)
        for start, end, _, file_id, path, text in rows
        if (figures := {name: int(amount) * KIB for name, amount in _FIGURE.findall(text)})
    ]


def _region(
    start: int, end: int, file_id: bytes, path: bytes, is_code: bool, figures: dict[bytes, int]
) -> Region:
    rss, pss, anonymous, dirty, clean, swap, own_swap = (
        figures.get(name, 0)
        for name in b"Rss Pss Anonymous Shared_Dirty Shared_Clean Swap SwapPss".split()
    )
    name = os.fsdecode(path)
    region = Region(start, end, "private")
    if name.startswith(procfs.SHARED_MEMORY_PATHS):
        region, swap, own_swap = region._replace(kind="shared"), 0, 0
    elif name.startswith("/"):
        region = region._replace(kind="code" if is_code else "file")
    inherited = min(anonymous, dirty + clean * (region.kind == "private"))
    # The kernel gives one proportional figure, which is shared out among the pages that others have too.
    common = dirty + clean
    share = (pss - (rss - common)) / common if common else 1
    common_in_file = common - inherited
    return region._replace(
        path=masked(name.removesuffix(" (deleted)")),
        file_id=file_id.decode(),
        anonymous_bytes=anonymous + swap,
        inherited_bytes=inherited + swap - own_swap,
        file_bytes=rss - anonymous,
        proportional_inherited_bytes=round(share * inherited),
        proportional_file_bytes=round(rss - anonymous - common_in_file * (1 - share)),
    )


def fork_family(pid: int) -> int:
    """The nearest of a process and its ancestors that ran a program of its own. Only the processes
    that were forked from that one can have anonymous pages in common."""
    family = (pid, *procfs.ancestors(pid))
    return next((each for each in family if not procfs.is_forked(each)), pid)
